/* A decode batch in one launch. Blocks cannot wait for each other cheaply, so every block routes
 * and plans the whole batch for itself, in shared memory, and then moves its share of the rows. */
#include "cuda/kernels.cuh"
#include "cuda/planner.cuh"
#include "cuda/router.cuh"
#include "cuda/scatter.cuh"

enum { THREADS = MK_PLAN_THREADS, MOST_ROWS = 4096, MOST_BLOCKS = 128 };

struct layer {
    mk_route_args route;
    mk_router_shape router;
    mk_plan_args plan;
    mk_planner_shape planner;
    mk_permute_args permute;
    mk_items items;
    bool quantizes;
};

template <int L, int Q, bool BY_SCORE> static __global__ void __launch_bounds__(THREADS) route_permute(MK_PARAMETER layer args) {
    extern __shared__ int4 planner_memory[];
    __shared__ mk_router_memory<L> router_memory[THREADS / L];
    __shared__ int32_t ids[THREADS], rows[THREADS], slots[MOST_ROWS];
    const int token = threadIdx.x / L, lane = threadIdx.x % L, tokens = (int)args.route.logits.rows, top_k = args.route.top_k;
    const mk_item first_item = mk_item_at(args.items, mk_thread_index());
    mk_planner planner = mk_prepare_planner((int *)planner_memory, args.planner);
    mk_prepare_router(router_memory[token], lane);
    mk_start();

    int64_t first_byte = first_item.index * 16 * (args.quantizes ? mk_size(args.permute.x.type) : 1);
    if (first_item.row < tokens && first_byte < mk_row_bytes(args.permute.x)) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(mk_row(&args.permute.x, first_item.row) + first_byte));
    }
    if (threadIdx.x / 32 * (32 / L) < tokens) {
        mk_choice choice = mk_route_token<L, Q, BY_SCORE>(args.route, args.router, min(token, tokens - 1), lane, router_memory[token]);
        if (token < tokens && lane < top_k) {
            ids[token * top_k + lane] = choice.id;
            if (blockIdx.x == 0) mk_store_choice(args.route, token, lane, choice);
        }
    }
    __syncthreads();

    const mk_plan_args &plan = args.plan;
    mk_plan_one_tile(plan, planner, args.planner, mk_load_tile(plan, args.planner, 0, ids), rows, slots, 0, plan.row_count);
    __syncthreads();

    mk_permute_args permute = args.permute;
    permute.places.rows.data = (char *)rows;
    permute.places.slots = slots;
    for (int64_t first = blockIdx.x * blockDim.x; first < args.items.count; first += gridDim.x * blockDim.x) {
        mk_item item = mk_item_at(args.items, first + threadIdx.x);
        if (args.quantizes && permute.x.type == MK_BF16) {
            mk_quantize_item<MK_BF16, 2>(permute, item);
        } else if (args.quantizes && permute.x.type == MK_F16) {
            mk_quantize_item<MK_F16, 2>(permute, item);
        } else if (args.quantizes) {
            mk_quantize_item<MK_F32, 2>(permute, item);
        } else if (permute.row_scales.data) {
            mk_copy_item<mk_wide_piece, true, 2>(permute, item);
        } else {
            mk_copy_item<mk_wide_piece, false, L < 16 ? L : 8>(permute, item);
        }
    }
    for (int i = (int)mk_thread_index(); i < plan.slot_count; i += gridDim.x * blockDim.x) plan.rows[i] = rows[i];
    for (int i = (int)mk_thread_index(); i < plan.row_count; i += gridDim.x * blockDim.x) plan.slots[i] = slots[i];
}

bool mk_cuda_route_permute(mk_call *call, const mk_route_args *route, const mk_plan_args *plan, const mk_permute_args *permute) {
    mk_scatter_shape scatter = mk_shape_scatter(permute);
    layer args = {*route, mk_shape_router(route, true), *plan, mk_shape_planner(plan->experts, plan->slot_count), *permute, scatter.items, scatter.quantizes};
    void (*kernel)(layer) = nullptr;
#define CHOOSE(L, Q) if (args.router.lanes == (L) && args.router.quads == (Q)) kernel = route->by_score ? route_permute<L, Q, true> : route_permute<L, Q, false>;
    MK_SMALL_ROUTERS(CHOOSE) MK_WARP_ROUTERS(CHOOSE)
#undef CHOOSE
    int64_t routing_threads = route->logits.rows * args.router.lanes;
    if (!kernel || !scatter.wide || routing_threads > THREADS || plan->row_count > MOST_ROWS || !TUNE("FUSE", 1)) return false;
    int threads = (int)mk_min(mk_round_up(mk_max(routing_threads, mk_min(plan->experts, TUNE("FTHREADS", 512))), 128), THREADS);
    mk_launch(call, kernel, {mk_min(mk_ceil_div(args.items.count, threads), MOST_BLOCKS), threads, (size_t)mk_planner_bytes(args.planner)}, args);
    return true;
}
