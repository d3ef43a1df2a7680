/* A plan that fits one tile takes one launch. A larger one takes two: count each part, then let
 * every block add up the counts before its own part and place it. */
#include "cuda/kernels.cuh"
#include "cuda/planner.cuh"
#include "math/items.h"

extern __shared__ int4 shared_memory[];

enum { THREADS = MK_PLAN_THREADS, MOST_BLOCKS = 128, FILL = 4 };

/* More blocks than one only help to write the padding: each thread marks up to FILL rows. */
template <int WARPS, int ITEMS>
static __global__ void __launch_bounds__(THREADS)
    plan_one_tile(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape) {
    mk_planner planner = mk_make_planner((int *)shared_memory, shape.width);
    mk_tile_slots<ITEMS> mine = mk_find_slots<WARPS, ITEMS>(0, args.slot_count);
    unsigned begin = blockIdx.x * FILL * blockDim.x,
             count = min(FILL * blockDim.x, args.row_count - begin);
    if (shape.dense_int32 && 32 * threadIdx.x < args.slot_count)
        mk_prefetch((const int *)args.ids.data + 32 * threadIdx.x);
    mk_clear_words(shared_memory, mk_planner_words(shape.width, WARPS));
    __syncthreads();
    mk_start();
    mk_load_experts(args, shape, mine);
#pragma unroll
    for (int i = 0; i < FILL; i++) {
        if (threadIdx.x + i * blockDim.x < count)
            args.slots[begin + threadIdx.x + i * blockDim.x] = -1;
    }
    int invalid = 0;
#pragma unroll
    for (int expert : mine.experts) invalid += expert == MK_INVALID_EXPERT;
    if (MK_UNLIKELY(invalid)) atomicAdd(planner.invalid, invalid);
    mk_plan_one_tile<WARPS>(args, planner, shape, mine, blockIdx.x ? nullptr : args.rows,
                            args.slots, begin, count);
}

/* A block has one part, made of whole tiles. */
struct parts {
    int count, slots;
};

/* A part's row of the workspace: its counts, then its invalid ids. */
static __global__ void __launch_bounds__(THREADS)
    count_parts(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape, parts cut) {
    constexpr int ITEMS = 4;
    int *counts = (int *)shared_memory, stride = mk_plan_part_stride(args.experts);
    const int64_t begin = (int64_t)blockIdx.x * cut.slots,
                  end = mk_min(begin + cut.slots, args.slot_count);
    if (shape.dense_int32 && begin + 32 * threadIdx.x < end)
        mk_prefetch((const int *)args.ids.data + begin + 32 * threadIdx.x);
    mk_clear_words(counts, stride);
    __syncthreads();
    /* So place_parts starts only once the ids are ready, and may read them at once. */
    mk_start_one_ahead();
#pragma unroll 1
    for (int64_t start = begin; start < end; start += ITEMS * THREADS) {
        mk_tile_slots<ITEMS> mine = mk_find_slots<THREADS / 32, ITEMS>(start, end);
        mk_load_experts(args, shape, mine);
#pragma unroll
        for (int expert : mine.experts) {
            if (expert != MK_NO_EXPERT) atomicAdd(counts + (expert < 0 ? shape.width : expert), 1);
        }
    }
#pragma unroll 1
    for (unsigned row = mk_thread_index(); row < args.row_count; row += gridDim.x * THREADS)
        args.slots[row] = -1;
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; blockIdx.x < cut.count && i < stride; i += THREADS)
        args.part_counts[blockIdx.x * stride + i] = counts[i];
}

MK_DEVICE void add_to(int4 &sum, int4 more) {
    sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
}

MK_DEVICE void add_atomically(int *target, int4 more) {
    atomicAdd(target, more.x);
    atomicAdd(target + 1, more.y);
    atomicAdd(target + 2, more.z);
    atomicAdd(target + 3, more.w);
}

/* Leaves the experts' totals in planner.offsets. Threads split the parts as well as the experts, so
 * that all the loads are in flight together. This is where place_parts waits. */
MK_DEVICE void sum_parts(const mk_plan_args &args, const mk_planner &planner, int width,
                         int part_count, int *slots_before) {
    const int quads = width / 4, stride = mk_plan_part_stride(args.experts);
    const int crews = max(min(THREADS / quads, (part_count + 7) / 8), 1),
              crew = threadIdx.x / quads;
    const int first_quad = crew < crews ? threadIdx.x - crew * quads : quads;
    mk_start();
    int invalid = blockIdx.x == 0 && threadIdx.x < part_count
                      ? args.part_counts[threadIdx.x * stride + width]
                      : 0;
#pragma unroll 1
    for (int quad = first_quad; quad < quads; quad += THREADS) {
        int4 total = {}, before = {};
#pragma unroll 1
        for (int first = crew; first < part_count; first += 8 * crews) {
            int4 counts[8] = {};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (first + i * crews < part_count)
                    counts[i] =
                        ((const int4 *)args.part_counts)[(first + i * crews) * (stride / 4) + quad];
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                add_to(total, counts[i]);
                if (first + i * crews < blockIdx.x) add_to(before, counts[i]);
            }
        }
        add_atomically(planner.offsets + 4 * quad, total);
        add_atomically(slots_before + 4 * quad, before);
    }
    if (MK_UNLIKELY(invalid)) atomicAdd(planner.invalid, invalid);
    __syncthreads();
}

/* After the planner's memory. */
struct sorter {
    int *before; /* [width]: an expert's slots in earlier tiles */
    int *starts; /* [width + 4]: where they begin in `sorted` */
    int *sorted; /* [tile]: expert << 16 | slot within the tile */
};

MK_INLINE int sorter_words(int width, int warps, int tile) {
    return mk_planner_words(width, warps) + 2 * width + 4 + tile;
}

/* With the tile sorted, neighbouring threads write neighbouring rows' slots. Scattered four-byte
 * writes would take longer than all the rest. */
template <int WARPS, int ITEMS>
MK_DEVICE void sort_tile(const mk_plan_args &args, const mk_planner &planner,
                         const mk_planner_shape &shape, const sorter &s, mk_tile_slots<ITEMS> &mine,
                         unsigned tile_start) {
    mk_count_tile<WARPS>(planner, shape, mine);
#pragma unroll 1
    for (int first = 0, start = 0; first < args.experts; first += THREADS) {
        int expert = first + threadIdx.x,
            count = expert < args.experts ? mk_sum_cells<WARPS>(planner, shape.width, expert) : 0;
        int end = mk_running_sum(planner, count, start, args.experts <= 32);
        if (expert < args.experts) s.starts[expert + 1] = end;
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int expert = mine.experts[i];
        if (expert < 0) continue;
        mine.positions[i] += mk_cell(planner, shape.width, expert);
        s.sorted[s.starts[expert] + mine.positions[i]] =
            expert << 16 | (mine.first + 32 * i - tile_start);
    }
}

template <int WARPS, int ITEMS>
static __global__ void __launch_bounds__(THREADS, 1)
    place_parts(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape, parts cut) {
    constexpr int TILE = 32 * WARPS * ITEMS;
    const mk_planner planner = mk_make_planner((int *)shared_memory, shape.width);
    int *rest = (int *)shared_memory + mk_planner_words(shape.width, WARPS);
    const sorter s = {rest, rest + shape.width, rest + 2 * shape.width + 4};
    const unsigned begin = blockIdx.x * cut.slots, end = min(begin + cut.slots, args.slot_count);
#pragma unroll 1
    for (unsigned start = begin; start < end; start += TILE) {
        mk_tile_slots<ITEMS> mine = mk_find_slots<WARPS, ITEMS>(start, end);
        mk_load_experts(args, shape, mine);
        if (start == begin) {
            mk_clear_words(shared_memory, sorter_words(shape.width, WARPS, 0));
        } else {
            __syncthreads();
            for (int e = threadIdx.x; e < args.experts; e += THREADS)
                s.before[e] += s.starts[e + 1] - s.starts[e];
            mk_clear_words(planner.cells, WARPS / 2 * shape.width);
        }
        __syncthreads();
        sort_tile<WARPS>(args, planner, shape, s, mine, start);
        if (start == begin) {
            sum_parts(args, planner, shape.width, cut.count, s.before);
            mk_lay_out<0>(args, planner, shape.width);
        } else {
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < ITEMS; i++) {
            int expert = max(mine.experts[i], 0), position = s.before[expert] + mine.positions[i],
                row = planner.offsets[expert] + position;
            const bool kept = mine.experts[i] >= 0 && position < args.capacity;
            if (mine.first + 32 * i < mine.end)
                args.rows[mine.first + 32 * i] =
                    kept && row < args.row_count ? row : mk_no_row(mine.experts[i], kept);
        }
        const int placed = s.starts[args.experts];
#pragma unroll
        for (int first = 0; first < TILE; first += THREADS) {
            int i = first + threadIdx.x, entry = i < placed ? s.sorted[i] : 0, expert = entry >> 16;
            int position = s.before[expert] + i - s.starts[expert],
                row = planner.offsets[expert] + position;
            if (i < placed && position < args.capacity && row < args.row_count)
                args.slots[row] = start + (entry & 0xffff);
        }
    }
    mk_finish_plan(args, planner);
}

template <int WARPS, int ITEMS>
static void launch_one_tile(mk_call *call, const mk_plan_args *args) {
    mk_planner_shape shape = mk_shape_planner(args);
    int64_t threads =
        mk_max(mk_max(32 * WARPS, args->experts), mk_ceil_div(args->row_count, FILL * MOST_BLOCKS));
    threads = mk_min(mk_round_up(threads, 32), THREADS);
    mk_launch(call, plan_one_tile<WARPS, ITEMS>,
              {mk_max(mk_ceil_div(args->row_count, FILL * threads), 1), (int)threads,
               sizeof(int) * mk_planner_words(shape.width, WARPS)},
              *args, shape);
}

template <int WARPS, int ITEMS> static void launch_parts(mk_call *call, const mk_plan_args *args) {
    constexpr int TILE = 32 * WARPS * ITEMS;
    static_assert(TILE >= MK_PLAN_LEAST_PART, "the workspace has a row for each part");
    mk_planner_shape shape = mk_shape_planner(args);
    int part_slots = (int)mk_round_up(mk_ceil_div(args->slot_count, MK_PLAN_PARTS), TILE);
    parts cut = {(int)mk_ceil_div(args->slot_count, part_slots), part_slots};
    int64_t counting_blocks =
        mk_max(cut.count, mk_min(args->row_count / (FILL * THREADS), MOST_BLOCKS));
    mk_launch(call, count_parts,
              {counting_blocks, THREADS, sizeof(int) * mk_plan_part_stride(args->experts)}, *args,
              shape, cut);
    mk_launch(call, place_parts<WARPS, ITEMS>,
              {cut.count, THREADS, sizeof(int) * sorter_words(shape.width, WARPS, TILE)}, *args,
              shape, cut);
}

void mk_cuda_plan(mk_call *call, const mk_plan_args *args) {
    int64_t slots = args->slot_count;
    if (slots <= 64) return launch_one_tile<2, 1>(call, args);
    /* Sixteen warps' cells would not fit in shared memory. */
    if (args->experts > 1024)
        return slots <= 1024 ? launch_one_tile<4, 8>(call, args) : launch_parts<4, 8>(call, args);
    if (slots <= 256) return launch_one_tile<8, 1>(call, args);
    if (slots <= 1024) return launch_one_tile<16, 2>(call, args);
    if (slots <= 2048) return launch_one_tile<16, 4>(call, args);
    /* Small tiles finish sooner, but every block reads every part's counts. */
    if (slots <= 1 << 15 && args->experts <= 128) return launch_parts<16, 1>(call, args);
    if (slots <= 1 << 16) return launch_parts<16, 2>(call, args);
    if (slots * args->experts <= 1 << 25) return launch_parts<16, 4>(call, args);
    launch_parts<16, 8>(call, args);
}

static __global__ void label_blocks(MK_PARAMETER mk_block_experts_args args) {
    int64_t i = mk_thread_index();
    mk_start();
    if (i < args.blocks)
        args.block_experts[i] =
            mk_expert_of_row(args.counts, args.offsets, args.experts, i * args.block);
}

void mk_cuda_block_experts(mk_call *call, const mk_block_experts_args *args) {
    mk_launch(call, label_blocks, mk_cover(args->blocks), *args);
}
