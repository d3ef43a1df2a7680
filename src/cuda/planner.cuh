/* Placing a tile of slots with one thread block: a stable counting sort in shared memory.
 *
 * Each warp takes a run of slots and counts them per expert in its own row of `cells`; a slot's
 * position among equal ids in its warp comes from ballots. Summing down the rows and then across
 * the experts turns that into row numbers. No step depends on which thread comes first.
 */
#pragma once

#include "core/kernels.h"
#include "cuda/team.cuh"

enum { MK_PLAN_THREADS = 512, MK_PLAN_ITEMS = 4 };

struct mk_planner_shape {
    int warps, items; /* a tile is this many warps with this many slots a lane */
    int width;        /* experts, rounded up to a multiple of four */
    int id_bits;
    int parts, part_slots; /* with several parts, a block has one, made of whole tiles */
};

struct mk_planner {
    int *offsets; /* [width]; with several parts, first the totals */
    int *before;  /* [width]: slots in earlier tiles */
    int *warp_sums, *invalid;
    uint16_t *cells; /* [warps + 1][width]; the last row gets the tile's counts */
};

enum { MK_PLANNER_WORDS = 36 };

MK_INLINE int mk_planner_bytes(const mk_planner_shape &shape) {
    return ((2 * shape.width + MK_PLANNER_WORDS) * 4 + (shape.warps + 1) * shape.width * 2 + 15) & ~15;
}

/* The smallest tile that holds `slots`, or the largest there is. */
static inline mk_planner_shape mk_shape_planner(int experts, int64_t slots) {
    const int cell_budget = 24 << 10;
    int width = (experts + 3) & ~3;
    int warps = (int)mk_max(mk_min(mk_min(mk_ceil_div(slots, 32), TUNE("PWARPS", MK_PLAN_THREADS / 32)), cell_budget / width), 1);
    int items = (int)mk_max(mk_min(mk_ceil_div(slots, 32 * warps), MK_PLAN_ITEMS), 1);
    return {warps, items, width, mk_log2_ceil(experts), 1, 32 * warps * items};
}

MK_DEVICE void mk_clear_cells(const mk_planner &planner, const mk_planner_shape &shape) {
    for (int i = threadIdx.x; i < shape.warps * shape.width / 4; i += blockDim.x) ((uint2 *)planner.cells)[i] = {};
}

/* Needs a barrier before it is used. */
MK_DEVICE mk_planner mk_prepare_planner(int *memory, const mk_planner_shape &shape) {
    int *words = memory + 2 * shape.width;
    mk_planner planner = {memory, memory + shape.width, words, words + 32, (uint16_t *)(words + MK_PLANNER_WORDS)};
    for (int i = threadIdx.x; i < (2 * shape.width + MK_PLANNER_WORDS) / 4; i += blockDim.x) ((int4 *)memory)[i] = {};
    mk_clear_cells(planner, shape);
    return planner;
}

/* Goes past the L1 cache, as place_parts reads the ids without the wait that would refresh it. */
MK_DEVICE int mk_load_expert(const mk_plan_args &args, unsigned slot) {
    const mk_matrix &ids = args.ids;
    unsigned top_k = (unsigned)ids.cols, token = ids.stride == top_k * (ids.type == MK_I32 ? 4 : 8) ? 0 : slot / top_k;
    const char *row = mk_row(&ids, token);
    slot -= token * top_k;
    return mk_expert(ids.type == MK_I32 ? __ldcg((const int *)row + slot) : __ldcg((const long long *)row + slot), args.experts);
}

/* A thread's slots are first, first + 32, ...; `count` of them exist. */
struct mk_tile_slots {
    unsigned first;
    int count, experts[MK_PLAN_ITEMS], positions[MK_PLAN_ITEMS];
};

/* `routed`, unless null, holds the ids in shared memory. */
MK_DEVICE mk_tile_slots mk_load_tile(const mk_plan_args &args, const mk_planner_shape &shape, unsigned tile_start, const int32_t *routed = nullptr) {
    int warp = threadIdx.x / 32;
    mk_tile_slots mine;
    mine.first = tile_start + warp * shape.items * 32 + threadIdx.x % 32;
    mine.count = warp < shape.warps && mine.first < args.slot_count ? min((args.slot_count - mine.first + 31) / 32, shape.items) : 0;
#pragma unroll
    for (int i = 0; i < MK_PLAN_ITEMS; i++) mine.experts[i] = i >= mine.count ? MK_NO_EXPERT : routed ? routed[mine.first + 32 * i] : mk_load_expert(args, mine.first + 32 * i);
    return mine;
}

/* The lanes that hold the same expert as this one. */
MK_DEVICE unsigned mk_peers(int expert, int id_bits) {
#ifdef MATCH //TUNE
    return __match_any_sync(MK_WARP, expert); //TUNE
#endif //TUNE
    unsigned peers = __ballot_sync(MK_WARP, expert >= 0);
#pragma unroll
    for (int bit = 0; bit < mk_log2_ceil(MOEKIT_MAX_EXPERTS); bit++) {
        if (bit % 3 == 0 && bit >= id_bits) break;
        bool set = expert >> bit & 1;
        peers &= __ballot_sync(MK_WARP, set) ^ (set ? 0 : MK_WARP);
    }
    return peers;
}

/* Ends with a barrier, after which each thread has summed the cells of experts thread, thread + blockDim.x, ... */
MK_DEVICE void mk_count_tile(const mk_planner &planner, const mk_planner_shape &shape, mk_tile_slots &mine) {
    int warp = threadIdx.x / 32;
    uint16_t *cells = planner.cells + warp * shape.width;
#pragma unroll
    for (int i = 0; i < MK_PLAN_ITEMS; i++) {
        if (warp >= shape.warps || i >= shape.items) break;
        int expert = mine.experts[i];
        unsigned peers = mk_peers(expert, shape.id_bits);
        int earlier = __popc(peers & ((1U << threadIdx.x % 32) - 1)), seen = i && expert >= 0 ? cells[expert] : 0;
        mine.positions[i] = seen + earlier;
        __syncwarp();
        if (expert >= 0 && earlier == 0) cells[expert] = seen + __popc(peers);
        __syncwarp();
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < shape.width; expert += blockDim.x) {
        uint16_t *column = planner.cells + expert;
        int total = 0;
        /* Loading a few before storing any keeps the loads from waiting on each other. */
        for (int first = 0; first < shape.warps; first += 4) {
            int counts[4];
#pragma unroll
            for (int w = 0; w < 4; w++) counts[w] = first + w < shape.warps ? column[(first + w) * shape.width] : 0;
#pragma unroll
            for (int w = 0; w < 4; w++) {
                if (first + w < shape.warps) column[(first + w) * shape.width] = total;
                total += counts[w];
            }
        }
        column[shape.warps * shape.width] = total;
    }
}

MK_DEVICE int mk_tile_count(const mk_planner &planner, const mk_planner_shape &shape, int expert) { return planner.cells[shape.warps * shape.width + expert]; }

/* From the experts' totals to their offsets. Block 0 writes them out. Ends with a barrier. */
template <bool ONE_TILE> MK_DEVICE void mk_lay_out(const mk_plan_args &args, const mk_planner &planner, const mk_planner_shape &shape) {
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, start = 0;
    for (int first = 0; first < args.experts; first += blockDim.x) {
        int expert = first + threadIdx.x;
        bool live = expert < args.experts;
        int kept = !live ? 0 : min(ONE_TILE ? mk_tile_count(planner, shape, expert) : planner.offsets[expert], args.capacity);
        int span = live ? mk_plan_span(&args, kept) : 0, end = span;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2) {
            int earlier = __shfl_up_sync(MK_WARP, end, distance);
            if (lane >= distance) end += earlier;
        }
        end += start;
        if (args.experts > 32) {
            if (lane == 31) planner.warp_sums[warp] = end - start;
            __syncthreads();
            int sum = planner.warp_sums[lane];
            end += __reduce_add_sync(MK_WARP, lane < warp ? sum : 0);
            start += __reduce_add_sync(MK_WARP, sum);
        }
        if (live) planner.offsets[expert] = end - span;
        if (live && blockIdx.x == 0) {
            args.counts[expert] = kept;
            args.offsets[expert + 1] = end;
        }
        __syncthreads();
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        args.offsets[0] = 0;
        if (args.invalid) *args.invalid = *planner.invalid;
    }
}

MK_DEVICE int mk_row_of_slot(const mk_plan_args &args, const mk_planner &planner, const mk_planner_shape &shape, const mk_tile_slots &mine, int i) {
    int expert = mine.experts[i];
    if (expert < 0) return -1;
    int position = planner.before[expert] + planner.cells[threadIdx.x / 32 * shape.width + expert] + mine.positions[i];
    return position < args.capacity ? planner.offsets[expert] + position : -1;
}

/* A whole plan that fits one tile. Every block works it all out, and writes `slots` for the rows
 * [begin, end) and, unless it is null, `rows`. */
MK_DEVICE void mk_plan_one_tile(const mk_plan_args &args, const mk_planner &planner, const mk_planner_shape &shape, mk_tile_slots mine, int32_t *rows, int32_t *slots, unsigned begin, unsigned end) {
    for (unsigned row = begin + threadIdx.x; row < end; row += blockDim.x) slots[row] = -1;
#pragma unroll
    for (int i = 0; i < MK_PLAN_ITEMS; i++) {
        if (mine.experts[i] == MK_INVALID_EXPERT) atomicAdd(planner.invalid, 1);
    }
    mk_count_tile(planner, shape, mine);
    mk_lay_out<true>(args, planner, shape);
#pragma unroll
    for (int i = 0; i < MK_PLAN_ITEMS; i++) {
        if (i >= mine.count) break;
        int row = mk_row_of_slot(args, planner, shape, mine, i);
        if (rows) rows[mine.first + 32 * i] = row;
        if ((unsigned)row >= begin && (unsigned)row < end) slots[row] = mine.first + 32 * i;
    }
}
