/* The steps of core/carry.h. A column stays with one thread, which keeps its steps in order. */
#include "core/carry.h"
#include "cuda/kernels.cuh"

enum { THREADS = 256, MOST_BLOCKS = 1024 };

static __global__ void __launch_bounds__(THREADS) carry(MK_PARAMETER mk_carry_args args) {
    const mk_matrix &first = args.gradient.first;
    mk_start_one_ahead();
    const mk_crossers crossers = mk_find_crossers(&args);
    if (args.piece.rows && crossers.coming < 0 && crossers.going < 0) return;
    for (int64_t line = blockIdx.x; line < mk_carry_lines(&args); line += gridDim.x) {
        for (int number = 0; number < MK_CARRY_STEPS; number++) {
            const mk_carry_step step = mk_carry_step_of(&args, crossers, line, number);
            for (int col = threadIdx.x; step.gradient && col < first.cols; col += THREADS) {
                float sum = mk_load_float(first.type, step.gradient, col);
                if (!step.is_first) sum += mk_load_float(first.type, step.carry, col);
                if (!step.is_last) {
                    mk_store_float(first.type, step.carry, col, sum);
                    sum -= mk_load_float(first.type, step.carry, col);
                    sum = isfinite(sum) ? sum : 0;
                }
                mk_store_float(first.type, step.gradient, col, sum);
            }
        }
    }
}

void mk_cuda_carry(mk_call *call, const mk_carry_args *args) {
    mk_launch(call, carry, {mk_min(mk_carry_lines(args), MOST_BLOCKS), THREADS}, *args);
}
