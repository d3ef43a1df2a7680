#include "cuda/kernels.cuh"
#include "cuda/router.cuh"

enum { THREADS = 128, SLOTS = MOEKIT_MAX_TOP_K / 32 };

template <int L, int Q, mk_router_rule RULE>
static __global__ void __launch_bounds__(THREADS)
    route(MK_PARAMETER mk_route_args args, MK_PARAMETER mk_router_shape shape) {
    __shared__ mk_router_memory<L> memory[THREADS / L];
    unsigned team = threadIdx.x / L, token = blockIdx.x * (THREADS / L) + team,
             last = (unsigned)args.logits.rows - 1;
    int lane = threadIdx.x % L;
    mk_prepare_router(args, min(token, last), lane, memory[team]);
    mk_start_by_grid_size();
    /* Spare teams repeat the last token, as the whole warp has to stay together. */
    mk_choice choice =
        mk_route_token<L, Q, RULE>(args, shape, min(token, last), lane, memory[team]);
    if (token <= last && lane < args.top_k) mk_store_choice(args, token, lane, choice);
}

/* Removes the best of `count` ranks and returns its index. Lane l has ranks l, l + 32, ... */
MK_DEVICE int take_best(int *ranks, int count, int lane) {
    int best = MK_RANK_NONE, index = INT32_MAX;
    for (int i = lane; i < count; i += 32) {
        if (ranks[i] <= best) continue;
        best = ranks[i];
        index = i;
    }
    index = __reduce_min_sync(MK_WARP, best == mk_team_max<32>(best) ? index : INT32_MAX);
    if (index % 32 == lane) ranks[index] = MK_RANK_NONE;
    return index;
}

MK_DEVICE void drop_worse_groups(const mk_route_args &args, int *ranks, int *group_ranks,
                                 int lane) {
    int size = args.experts / args.groups;
    __syncwarp();
    for (int group = lane; group < args.groups; group += 32)
        group_ranks[group] = mk_rank_of_group(args.group_score, ranks + group * size, size);
    for (int i = 0; i < args.top_groups; i++) take_best(group_ranks, args.groups, lane);
    __syncwarp();
    for (int e = lane; e < args.experts; e += 32) {
        if (group_ranks[e / size] != MK_RANK_NONE) ranks[e] = MK_RANK_NONE;
    }
}

/* Any shape, and given ids: a warp a token, with the ranks in shared memory. */
static __global__ void __launch_bounds__(THREADS) route_general(MK_PARAMETER mk_route_args args) {
    extern __shared__ int shared_ranks[];
    int lane = threadIdx.x % 32,
        *ranks = shared_ranks + threadIdx.x / 32 * (args.experts + args.groups);
    int64_t token = mk_thread_index() / 32;
    mk_start();
    if (token >= args.logits.rows) return;
    const char *row = mk_row(&args.logits, token);
    const bool given = args.given_ids.data, by_score = args.by_score && !given,
               padding = mk_is_padding(&args.mask, token);
    mk_softmax softmax = {};
    if (args.rule.score == MOEKIT_SCORE_SOFTMAX && (by_score || mk_needs_whole_row(&args.rule)))
        softmax = mk_row_softmax<32>(args.logits, row, lane);

    bool has_nan = false;
#pragma unroll 4
    for (int e = lane; e < args.experts; e += 32) {
        float key = mk_load_float(args.logits.type, row, e);
        if (by_score)
            key = mk_score(args.rule.score, key, softmax) +
                  (args.bias.data ? mk_get_float(&args.bias, 0, e) : 0);
        has_nan |= isnan(key);
        ranks[e] = mk_rank(key);
    }
    if (!given && args.groups > 1) drop_worse_groups(args, ranks, ranks + args.experts, lane);

    int ids[SLOTS];
    float logits[SLOTS], shares[SLOTS];
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        int left = padding ? 0 : min(args.top_k - 32 * i, 32);
        ids[i] = given && lane < left
                     ? mk_expert(mk_get_int(&args.given_ids, token, 32 * i + lane), args.experts)
                     : MK_NO_EXPERT;
        for (int j = 0; !given && j < left; j++) {
            int id = take_best(ranks, args.experts, lane);
            if (j == lane) ids[i] = id;
        }
        logits[i] = mk_slot_logit(args.logits, row, ids[i]);
        has_nan |= ids[i] == MK_INVALID_EXPERT;
    }
    has_nan = mk_team_any<32>(has_nan);
    mk_slot_shares<32>(args.rule, softmax, args.top_k, ids, logits,
                       mk_slot_peak<32>(args.rule, ids, logits), shares);
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        float weight = ids[i] == MK_NO_EXPERT ? 0 : has_nan ? NAN : shares[i] * args.rule.scale;
        if (32 * i + lane < args.top_k)
            mk_store_choice(args, token, 32 * i + lane, {weight, ids[i]});
    }
}

void mk_cuda_route(mk_call *call, const mk_route_args *args) {
    /* A whole warp finishes a token sooner; half a warp gets more tokens through. */
    int64_t tokens = args->logits.rows;
    mk_router_shape shape =
        mk_shape_router(args, args->experts > 64 && tokens <= (args->experts > 128 ? 8192 : 2048));
    void (*kernel)(mk_route_args, mk_router_shape) = nullptr;
#define CHOOSE(L, Q, RULE)                                                                         \
    if (shape.lanes == (L) && shape.quads == (Q) && shape.rule == (RULE))                          \
        kernel = route<L, Q, RULE>;
    MK_ROUTERS(CHOOSE)
#undef CHOOSE
    if (kernel)
        return mk_launch(call, kernel, {mk_ceil_div(tokens * shape.lanes, THREADS), THREADS}, *args,
                         shape);
    size_t shared_bytes = THREADS / 32 * sizeof(int) * (args->experts + args->groups);
    mk_launch(call, route_general, {mk_ceil_div(tokens * 32, THREADS), THREADS, shared_bytes},
              *args);
}
