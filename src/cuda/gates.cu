/* Counts, the balancing bias and the capacity gates. Integer atomics repeat exactly. */
#include "cuda/kernels.cuh"
#include "cuda/team.cuh"
#include "math/cutoff.h"
#include "math/items.h"

enum { THREADS = 512, TOKENS_A_BLOCK = 512 };

static __global__ void clear_counts(MK_PARAMETER mk_matrix counts) {
    mk_start();
    if (mk_thread_index() < counts.rows * counts.cols) mk_ints(&counts, 0)[mk_thread_index()] = 0;
}

/* A block has one run of one sequence's tokens. */
static __global__ void count_runs(MK_PARAMETER mk_count_args args, MK_PARAMETER mk_items runs,
                                  int64_t length) {
    extern __shared__ int counts[];
    const mk_item run = mk_item_at(runs, blockIdx.x);
    const int experts = (int)args.counts.cols, top_k = (int)args.ids.cols,
              tokens = (int)mk_min(length - run.index * TOKENS_A_BLOCK, TOKENS_A_BLOCK);
    for (int e = threadIdx.x; e < experts; e += THREADS) counts[e] = 0;
    __syncthreads();
    mk_start();
    bool invalid = false;
    for (int slot = threadIdx.x; slot < tokens * top_k; slot += THREADS) {
        int64_t token = run.row * length + run.index * TOKENS_A_BLOCK + slot / top_k;
        int expert = mk_expert(mk_get_int(&args.ids, token, slot % top_k), experts);
        if (mk_is_padding(&args.mask, token)) continue;
        if (expert >= 0) atomicAdd(&counts[expert], 1);
        invalid |= expert == MK_INVALID_EXPERT;
    }
    invalid = __syncthreads_or(invalid);
    for (int e = threadIdx.x; e < experts; e += THREADS) {
        if (counts[e]) atomicAdd(mk_ints(&args.counts, run.row) + e, counts[e]);
        if (MK_UNLIKELY(invalid)) atomicOr(mk_ints(&args.counts, run.row) + e, mk_spoiling_bits(e));
    }
}

void mk_cuda_count(mk_call *call, const mk_count_args *args) {
    mk_launch(call, clear_counts, mk_cover(args->counts.rows * args->counts.cols), args->counts);
    int64_t length = args->ids.rows / args->counts.rows;
    if (length == 0) return;
    mk_items runs = mk_make_items(args->counts.rows, mk_ceil_div(length, TOKENS_A_BLOCK));
    mk_launch(call, count_runs, {runs.count, THREADS, sizeof(int) * args->counts.cols}, *args, runs,
              length);
}

static __global__ void balance_bias(MK_PARAMETER mk_balance_bias_args args) {
    mk_start();
    int experts = (int)args.bias.cols;
    unsigned long long total = 0;
    bool negative = false;
    for (int e = threadIdx.x; e < experts; e += THREADS) {
        const int64_t count = mk_get_int(&args.counts, 0, e);
        total += count;
        negative |= count < 0;
    }
    total = mk_block_sum(total);
    negative = __syncthreads_or(negative);
    for (int e = threadIdx.x; e < experts; e += THREADS) {
        mk_floats(&args.new_bias, 0)[e] =
            negative ? NAN
                     : mk_nudged_bias(mk_floats(&args.bias, 0)[e], args.rate,
                                      mk_get_int(&args.counts, 0, e), total, experts);
    }
}

void mk_cuda_balance_bias(mk_call *call, const mk_balance_bias_args *args) {
    mk_launch(call, balance_bias, {1, THREADS}, *args);
}

static __global__ void random_routing(MK_PARAMETER mk_random_routing_args args) {
    mk_start();
    if (mk_thread_index() < args.ids.rows)
        mk_route_randomly(&args.ids, &args.weights, &args.draws, &args.kept_ids, mk_thread_index());
}

void mk_cuda_random_routing(mk_call *call, const mk_random_routing_args *args) {
    mk_launch(call, random_routing, mk_cover(args->ids.rows), *args);
}

MK_DEVICE uint64_t least_kept_priority(const mk_matrix &weights, const int32_t *slots, int count,
                                       int capacity) {
    __shared__ int32_t histogram[MK_DIGITS];
    mk_cutoff cutoff = {0, capacity, 56};
    while (cutoff.wanted) {
        __syncthreads();
        if (threadIdx.x < MK_DIGITS) histogram[threadIdx.x] = 0;
        __syncthreads();
        for (unsigned i = threadIdx.x; i < count; i += THREADS) {
            int digit = mk_cutoff_digit(&cutoff, mk_priority(&weights, slots[i]));
            if (digit >= 0) atomicAdd(&histogram[digit], 1);
        }
        __syncthreads();
        mk_narrow_cutoff(&cutoff, histogram);
    }
    return cutoff.least;
}

/* A block an expert. They share out the slots that have no expert. */
static __global__ void __launch_bounds__(THREADS) drop(MK_PARAMETER mk_drop_args args) {
    mk_start();
    const int expert = blockIdx.x, top_k = (int)args.kept_ids.cols;
    const int32_t *slots = args.plan.slots + args.plan.offsets[expert];
    const int count = args.plan.counts[expert], capacity = mk_drop_capacity(&args, expert);
    const bool by_weight = args.weights.data && capacity > 0 && count > capacity;
    uint64_t least = by_weight ? least_kept_priority(args.weights, slots, count, capacity) : 0;
    const bool spoiled =
        args.capacities.data && mk_is_spoiled(mk_get_int(&args.capacities, 0, expert));
    const int dropped = spoiled ? MK_INVALID_EXPERT : MK_NO_EXPERT;
    for (unsigned i = threadIdx.x; i < count; i += THREADS) {
        int slot = slots[i];
        bool kept = by_weight ? mk_priority(&args.weights, slot) >= least : i < capacity;
        mk_set_int(&args.kept_ids, slot / top_k, slot % top_k, kept ? expert : dropped);
    }
    for (unsigned slot = mk_thread_index(); slot < args.plan.slot_count;
         slot += gridDim.x * THREADS) {
        const int row = args.plan.rows[slot];
        if (row < 0)
            mk_set_int(&args.kept_ids, slot / top_k, slot % top_k,
                       row == MOEKIT_LOST_ROW ? MK_INVALID_EXPERT : MK_NO_EXPERT);
    }
}

void mk_cuda_drop(mk_call *call, const mk_drop_args *args) {
    mk_launch(call, drop, {args->plan.experts, THREADS}, *args);
}

static __global__ void share_capacity(MK_PARAMETER mk_share_capacity_args args) {
    mk_start();
    if (mk_thread_index() < args.counts.cols)
        mk_share_expert(&args.counts, &args.capacities, &args.granted, mk_thread_index());
}

void mk_cuda_share_capacity(mk_call *call, const mk_share_capacity_args *args) {
    mk_launch(call, share_capacity, mk_cover(args->counts.cols), *args);
}
