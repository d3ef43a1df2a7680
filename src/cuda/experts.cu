/* The experts on the GPU: plan, cut each expert's rows into runs, and two products. */
#include "cuda/backend.h"
#include "cuda/kernels.cuh"
#include "cuda/planner.cuh"
#include "cuda/product.cuh"

bool mk_cuda_avoids_wgmma;

enum { THREADS = 256, CLEARING_BLOCKS = 128 };

/* Block 0 lists the runs. All blocks clear the unused rows of a preactivation that is kept. */
static __global__ void list_runs(MK_PARAMETER mk_ffn_args args, int limit, int step) {
    __shared__ int memory[MK_PLANNER_WORDS];
    const mk_plan_args &plan = args.plan;
    if (threadIdx.x < MK_PLANNER_WORDS) memory[threadIdx.x] = 0;
    __syncthreads();
    mk_start_one_ahead();
    int total = 0;
    for (int first = 0; blockIdx.x == 0 && first < plan.experts; first += THREADS) {
        const int expert = first + threadIdx.x,
                  rows = expert < plan.experts ? plan.counts[expert] : 0;
        const int offset = rows ? plan.offsets[expert] : 0,
                  length = mk_run_length(rows, limit, step);
        const int count = (int)(((unsigned)rows + length - 1) / length);
        mk_run *runs =
            args.runs + mk_running_sum(mk_make_planner(memory, 0), count, total, false) - count;
        for (int i = 0; i < count; i++)
            runs[i] = {expert, offset + i * length, min(rows - i * length, length), 0};
        __syncthreads();
    }
    if (mk_thread_index() == 0) *args.run_count = total;
    const mk_matrix &kept = args.preactivation;
    for (int64_t row = (int64_t)plan.offsets[plan.experts] + blockIdx.x; row < kept.rows;
         row += gridDim.x) {
        for (int col = threadIdx.x; col < kept.cols; col += THREADS)
            mk_store_float(kept.type, mk_row(&kept, row), col, 0);
    }
}

void mk_cuda_experts(mk_call *call, const mk_ffn_args *args) {
    const mk_plan_args &plan = args->plan;
    mk_product up = {args->gate_up,
                     args->x,
                     args->activated,
                     args->preactivation,
                     args->recipe,
                     true,
                     (int32_t)plan.ids.cols,
                     (uint64_t)mk_ceil_div((int64_t)1 << 40, plan.ids.cols),
                     plan.slots,
                     args->runs,
                     args->run_count};
    if (args->x.rows == 1 && !args->keeps_preactivation) {
        up.lone_ids = plan.ids;
        up.lone_rows = plan.rows;
    }
    mk_product down = up;
    down.w = args->down;
    down.source = args->activated;
    down.target = args->combine.rows;
    down.preactivation = {};
    down.activates = false;

    const bool hopper = !mk_cuda_avoids_wgmma && up.w.type == down.w.type &&
                        mk_hopper_takes(call, up) && mk_hopper_takes(call, down);
    const int limit = hopper
                          ? mk_hopper_run_limit(plan.slot_count, plan.experts, up.w.type == MK_E4M3)
                          : mk_mma_run_limit(plan.slot_count, plan.experts);
    up.most_runs = down.most_runs =
        up.lone_rows ? plan.slot_count : mk_most_runs(plan.slot_count, plan.experts, limit);
    /* Work items are counted in 32 bits. */
    mk_check_limit(call, "ids", "runs of rows times blocks of outputs",
                   up.most_runs * mk_ceil_div(mk_max(up.w.outputs, down.w.outputs), 32), 0,
                   INT32_MAX);
    if (!up.lone_rows) {
        mk_cuda_plan(call, &plan);
        mk_launch(call, list_runs, {args->keeps_preactivation ? CLEARING_BLOCKS : 1, THREADS},
                  *args, limit, hopper ? MK_HOPPER_RUN_STEP : MK_MMA_RUN_STEP);
    }
    const auto multiply = hopper ? mk_hopper_multiply : mk_mma_multiply;
    multiply(call, up, limit);
    multiply(call, down, limit);
}
