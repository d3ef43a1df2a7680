/* A decode batch in one launch. Blocks cannot wait for each other cheaply, so every block routes
 * and plans the whole batch for itself, in shared memory, and then moves its share of the rows. */
#include "cuda/kernels.cuh"
#include "cuda/planner.cuh"
#include "cuda/router.cuh"
#include "cuda/scatter.cuh"

enum {
    THREADS = MK_PLAN_THREADS,
    PLAN_WARPS = 8,
    MOST_SLOTS = 32 * PLAN_WARPS,
    MOST_ROWS = 4096,
    MOST_BLOCKS = 128
};

struct layer {
    mk_route_args route;
    mk_router_shape router;
    mk_plan_args plan;
    mk_planner_shape planner;
    mk_permute_args permute;
    mk_items items;
    bool quantizes;
};

/* Out of line, so that the routers share one copy. */
static __device__ __noinline__ void move_fp8_item(const layer &args, const int32_t *rows,
                                                  const int32_t *slots, mk_item item) {
    mk_permute_args permute = args.permute;
    permute.places.rows.data = (char *)rows;
    permute.places.slots = slots;
    if (!args.quantizes) return mk_copy_item<mk_wide_piece, true, 4>(permute, item);
    if (permute.x.type == MK_BF16) return mk_quantize_item<MK_BF16, 4>(permute, item);
    if (permute.x.type == MK_F16) return mk_quantize_item<MK_F16, 4>(permute, item);
    mk_quantize_item<MK_F32, 4>(permute, item);
}

template <int L, int Q, mk_router_rule RULE>
static __global__ void __launch_bounds__(THREADS) route_permute(MK_PARAMETER layer args) {
    constexpr int BATCH = L < 16 ? L : 8;
    extern __shared__ int4 planner_memory[];
    __shared__ mk_router_memory<L> router_memory[THREADS / L];
    __shared__ int32_t ids[MOST_SLOTS], rows[MOST_SLOTS];
    __shared__ int4 slots[MOST_ROWS / 4];
    const mk_plan_args &plan = args.plan;
    const int token = threadIdx.x / L, lane = threadIdx.x % L, tokens = (int)args.route.logits.rows,
              top_k = args.route.top_k;
    const mk_planner planner = mk_make_planner((int *)planner_memory, args.planner.width);
    const bool fp8 = args.permute.row_scales.data;
    mk_item item = mk_item_at(args.items, mk_thread_index());
    mk_prefetch_item(args.permute, item, 16 * (args.quantizes ? mk_size(args.permute.x.type) : 1));
    mk_prepare_router(args.route, min(token, tokens - 1), lane, router_memory[token]);
    mk_clear_words(planner_memory, mk_planner_words(args.planner.width, PLAN_WARPS));
    for (int i = threadIdx.x; 4 * i < plan.row_count; i += blockDim.x) slots[i] = {-1, -1, -1, -1};
    mk_start();

    /* The first piece is on its way while the routing is worked out. */
    mk_wide_piece piece =
        mk_load<MK_E4M3, 16>(args.permute.x, item.row, 16 * item.index, !fp8 && item.row < tokens);
    if (threadIdx.x / 32 * (32 / L) < tokens) {
        mk_choice choice = mk_route_token<L, Q, RULE>(
            args.route, args.router, min(token, tokens - 1), lane, router_memory[token]);
        if (token < tokens && lane < top_k) {
            ids[token * top_k + lane] = choice.id;
            if (blockIdx.x == 0) mk_store_choice(args.route, token, lane, choice);
        }
    }
    __syncthreads();
    mk_tile_slots<1> mine = mk_find_slots<PLAN_WARPS, 1>(0, plan.slot_count);
    mine.experts[0] = mine.first < mine.end ? ids[mine.first] : MK_NO_EXPERT;
    mk_plan_one_tile<PLAN_WARPS>(plan, planner, args.planner, mine, rows, (int32_t *)slots, 0,
                                 plan.row_count);
    __syncthreads();

    mk_permute_args permute = args.permute;
    permute.places.rows.data = (char *)rows;
    permute.places.slots = (int32_t *)slots;
    for (int64_t first = blockIdx.x * blockDim.x;;) {
        if (MK_UNLIKELY(fp8)) {
            move_fp8_item(args, rows, (int32_t *)slots, item);
        } else {
            mk_scatter<false, true>(permute, mk_load_targets<BATCH>(permute.places, item.row, 0),
                                    item.row, 16 * item.index, piece, 1);
        }
        first += gridDim.x * blockDim.x;
        if (first >= args.items.count) break;
        item = mk_item_at(args.items, first + threadIdx.x);
        piece =
            mk_load<MK_E4M3, 16>(permute.x, item.row, 16 * item.index, !fp8 && item.row < tokens);
    }
    if (blockIdx.x != gridDim.x - 1) return;
    if (threadIdx.x < plan.slot_count) plan.rows[threadIdx.x] = rows[threadIdx.x];
#pragma unroll 1
    for (int i = threadIdx.x; i < plan.row_count; i += blockDim.x)
        plan.slots[i] = ((int32_t *)slots)[i];
}

bool mk_cuda_route_permute(mk_call *call, const mk_route_args *route, const mk_plan_args *plan,
                           const mk_permute_args *permute) {
    mk_scatter_shape scatter = mk_shape_scatter(permute);
    layer args = {*route,
                  mk_shape_router(route, true),
                  *plan,
                  mk_shape_planner(plan),
                  *permute,
                  scatter.items,
                  scatter.quantizes};
    void (*kernel)(layer) = nullptr;
#define CHOOSE(L, Q, RULE)                                                                         \
    if (args.router.lanes == (L) && args.router.quads == (Q) && args.router.rule == (RULE))        \
        kernel = route_permute<L, Q, RULE>;
    MK_DECODE_ROUTERS(CHOOSE)
#undef CHOOSE
    int64_t routing_threads = route->logits.rows * args.router.lanes;
    bool small = routing_threads <= THREADS && args.items.count <= MOST_BLOCKS * THREADS / 2 &&
                 plan->slot_count <= MOST_SLOTS && plan->row_count <= MOST_ROWS;
    if (!kernel || !scatter.wide || !small) return false;
    int64_t threads = mk_max(mk_max(routing_threads, plan->slot_count),
                             mk_max(plan->experts, args.items.count / MOST_BLOCKS));
    threads = mk_min(mk_round_up(threads, 128), THREADS);
    mk_launch(call, kernel,
              {mk_min(mk_ceil_div(args.items.count, threads), MOST_BLOCKS), (int)threads,
               sizeof(int) * mk_planner_words(args.planner.width, PLAN_WARPS)},
              args);
    return true;
}
