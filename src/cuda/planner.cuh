/* Placing a tile of slots with one thread block: a stable counting sort in shared memory.
 *
 * A tile is WARPS warps with ITEMS slots a lane. Each warp counts its run of slots per expert in
 * its own 16-bit cells; a slot's position among equal ids in its warp comes from ballots. Summing
 * over the warps and then over the experts turns that into row numbers. No step depends on which
 * thread comes first.
 */
#pragma once

#include "core/kernels.h"
#include "cuda/team.cuh"

enum { MK_PLAN_THREADS = 512, MK_PLANNER_WORDS = 36 };

struct mk_planner_shape {
    int width; /* experts, rounded up to a multiple of four */
    int id_bits;
    bool dense_int32;
};

static inline mk_planner_shape mk_shape_planner(const mk_plan_args *args) {
    return {(args->experts + 3) & ~3, mk_log2_ceil(args->experts),
            args->ids.type == MK_I32 && args->ids.stride == 4 * args->ids.cols && !args->from_mask};
}

struct mk_planner {
    int *warp_sums, *invalid;
    int *offsets;    /* [width] */
    uint32_t *cells; /* [WARPS / 2][width]: two warps share a word */
};

MK_INLINE int mk_planner_words(int width, int warps) {
    return MK_PLANNER_WORDS + (1 + warps / 2) * width;
}

MK_DEVICE void mk_clear_words(void *words, int count) {
    for (int i = threadIdx.x; i < count / 4; i += blockDim.x) ((int4 *)words)[i] = {};
}

/* The memory must be cleared before it is used. */
MK_DEVICE mk_planner mk_make_planner(int *memory, int width) {
    return {memory, memory + 32, memory + MK_PLANNER_WORDS,
            (uint32_t *)memory + MK_PLANNER_WORDS + width};
}

MK_DEVICE uint16_t &mk_cell(const mk_planner &planner, int width, int expert) {
    int warp = threadIdx.x / 32;
    return ((uint16_t *)planner.cells)[2 * (warp / 2 * width + expert) + warp % 2];
}

/* A thread's slots are first, first + 32, ... below `end`. */
template <int ITEMS> struct mk_tile_slots {
    unsigned first, end;
    int experts[ITEMS], positions[ITEMS];
};

template <int WARPS, int ITEMS>
MK_DEVICE mk_tile_slots<ITEMS> mk_find_slots(unsigned tile_start, unsigned slot_count) {
    return {tile_start + threadIdx.x / 32 * ITEMS * 32 + threadIdx.x % 32,
            min(tile_start + WARPS * ITEMS * 32, slot_count)};
}

/* Goes past the L1 cache, as place_parts reads the ids without the wait that would refresh it. */
template <int ITEMS>
MK_DEVICE void mk_load_experts(const mk_plan_args &args, const mk_planner_shape &shape,
                               mk_tile_slots<ITEMS> &mine) {
    if (!MK_UNLIKELY(!shape.dense_int32)) {
        const int *ids = (const int *)args.ids.data + mine.first;
#pragma unroll
        for (int i = 0; i < ITEMS; i++)
            mine.experts[i] = mine.first + 32 * i < mine.end ? __ldcg(ids + 32 * i) : -1;
            /* This is mk_expert, in 32 bits. */
#pragma unroll
        for (int &id : mine.experts)
            id = id == args.experts                          ? MK_NO_EXPERT
                 : (unsigned)id + 1 > (unsigned)args.experts ? MK_INVALID_EXPERT
                                                             : id;
        return;
    }
    int64_t ids[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        unsigned slot = mine.first + 32 * i, top_k = (unsigned)args.ids.cols;
        const char *row = mk_row(&args.ids, slot / top_k);
        ids[i] = slot >= mine.end          ? -1
                 : args.ids.type == MK_I32 ? __ldcg((const int *)row + slot % top_k)
                 : args.ids.type == MK_I64 ? __ldcg((const long long *)row + slot % top_k)
                                           : __ldcg((const unsigned char *)row + slot % top_k);
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        const unsigned slot = mine.first + 32 * i;
        if (args.from_mask)
            ids[i] = ids[i] && slot < mine.end ? (int)(slot % (unsigned)args.experts) : -1;
        mine.experts[i] = mk_expert(ids[i], args.experts);
    }
}

template <int FIRST, int COUNT> MK_DEVICE unsigned mk_agree_on_bits(int expert) {
    unsigned peers = MK_WARP;
#pragma unroll
    for (int bit = FIRST; bit < FIRST + COUNT; bit++) {
        asm volatile("{ .reg .pred p; .reg .b32 b; and.b32 b, %1, %2; setp.ne.b32 p, b, 0; "
                     "vote.sync.ballot.b32 b, p, -1; @!p not.b32 b, b; and.b32 %0, %0, b; }"
                     : "+r"(peers)
                     : "r"(expert), "r"(1 << bit));
    }
    return peers;
}

/* The lanes that hold the same expert as this one. */
MK_DEVICE unsigned mk_peers(int expert, int id_bits) {
    unsigned peers = __ballot_sync(MK_WARP, expert >= 0) & mk_agree_on_bits<0, 4>(expert);
    if (id_bits > 4) peers &= mk_agree_on_bits<4, 5>(expert);
    if (MK_UNLIKELY(id_bits > 9))
        peers &= mk_agree_on_bits<9, mk_log2_ceil(MK_PLAN_MOST_KEYS) - 9>(expert);
    return peers;
}

/* Fills the cells and the slots' positions within their warp. Ends with a barrier. */
template <int WARPS, int ITEMS>
MK_DEVICE void mk_count_tile(const mk_planner &planner, const mk_planner_shape &shape,
                             mk_tile_slots<ITEMS> &mine) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int expert = mine.experts[i];
        uint16_t &cell = mk_cell(planner, shape.width, expert);
        int seen = i && expert >= 0 ? cell : 0;
        unsigned peers = mk_peers(expert, shape.id_bits);
        int earlier = __popc(peers & ((1U << threadIdx.x % 32) - 1));
        mine.positions[i] = seen + earlier;
        if (i) __syncwarp();
        if (expert >= 0 && earlier == 0) cell = seen + __popc(peers);
        if (i + 1 < ITEMS) __syncwarp();
    }
    __syncthreads();
}

/* Turns an expert's cells into each warp's first position, and returns its count in the tile. */
template <int WARPS> MK_DEVICE int mk_sum_cells(const mk_planner &planner, int width, int expert) {
    uint32_t pairs[WARPS / 2], before = 0;
#pragma unroll
    for (int i = 0; i < WARPS / 2; i++) pairs[i] = planner.cells[i * width + expert];
#pragma unroll
    for (int i = 0; i < WARPS / 2; i++) {
        /* Both halves of `before` hold the count so far; the product adds low half to high. */
        uint32_t through = pairs[i] * 0x10001 + before;
        planner.cells[i * width + expert] = through - pairs[i];
        before = __byte_perm(through, 0, 0x3232);
    }
    return before & 0xffff;
}

/* `start` plus the values of this thread and all before it. Adds the block's total to `start`.
 * Two calls need a barrier between them. */
MK_DEVICE int mk_running_sum(const mk_planner &planner, int value, int &start, bool one_warp) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        asm volatile("{ .reg .pred p; .reg .b32 earlier; shfl.sync.up.b32 earlier|p, %0, %1, 0, "
                     "-1; @p add.s32 %0, %0, earlier; }"
                     : "+r"(value)
                     : "r"(distance));
    }
    if (one_warp) return value;
    if (lane == 31) planner.warp_sums[warp] = value;
    __syncthreads();
    int sum = planner.warp_sums[lane];
    value += start + __reduce_add_sync(MK_WARP, lane < warp ? sum : 0);
    start += __reduce_add_sync(MK_WARP, sum);
    return value;
}

/* From the experts' totals (in the cells, or if WARPS is 0, in `offsets`) to their offsets. Block 0
 * writes them out. Ends with a barrier. */
template <int WARPS>
MK_DEVICE void mk_lay_out(const mk_plan_args &args, const mk_planner &planner, int width) {
    int start = 0, first = 0;
#pragma unroll 1
    do {
        int expert = first + threadIdx.x, total = 0;
        bool live = expert < args.experts;
        if constexpr (WARPS > 0) {
            if (live) total = mk_sum_cells<WARPS>(planner, width, expert);
        } else {
            if (live) total = planner.offsets[expert];
        }
        int kept = min(total, args.capacity), span = mk_plan_span(&args, kept);
        int end = mk_running_sum(planner, live ? span : 0, start, args.experts <= 32);
        if (live) planner.offsets[expert] = end - span;
        __syncthreads();
        if (live && blockIdx.x == 0) {
            args.counts[expert] = kept;
            args.offsets[expert + 1] = end;
        }
        first += blockDim.x;
    } while (MK_UNLIKELY(first < args.experts));
}

MK_DEVICE void mk_finish_plan(const mk_plan_args &args, const mk_planner &planner) {
    if (blockIdx.x != 0 || threadIdx.x != blockDim.x - 1) return;
    args.offsets[0] = 0;
    if (args.invalid) *args.invalid = *planner.invalid;
}

/* A whole plan that fits one tile. Every block works it all out, and writes `slots` for those of
 * the rows [begin, begin + count) that are in use, and `rows` unless that is null. */
template <int WARPS, int ITEMS>
MK_DEVICE void mk_plan_one_tile(const mk_plan_args &args, const mk_planner &planner,
                                const mk_planner_shape &shape, mk_tile_slots<ITEMS> mine,
                                int32_t *rows, int32_t *slots, unsigned begin, unsigned count) {
    mk_count_tile<WARPS>(planner, shape, mine);
    mk_lay_out<WARPS>(args, planner, shape.width);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int expert = mine.experts[i], slot = mine.first + 32 * i;
        int position =
            expert < 0 ? INT32_MAX : mk_cell(planner, shape.width, expert) + mine.positions[i];
        const int offset = planner.offsets[max(expert, 0)];
        const bool kept = position < args.capacity;
        const int row = kept && position < args.row_count - offset ? offset + position
                                                                   : mk_no_row(expert, kept);
        if (rows && slot < mine.end) rows[slot] = row;
        if (row - begin < count) slots[row] = slot;
    }
    mk_finish_plan(args, planner);
}
