/* A plan that fits one tile takes one launch. A larger one takes two: count each part, then let
 * every block add up the counts before its own part and place it. */
#include "cuda/kernels.cuh"
#include "cuda/planner.cuh"
#include "math/items.h"

extern __shared__ int4 shared_memory[];

/* More blocks than one only help to write the padding's -1s. */
static __global__ void __launch_bounds__(MK_PLAN_THREADS) plan_one_tile(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape, unsigned rows_a_block) {
    mk_planner planner = mk_prepare_planner((int *)shared_memory, shape);
    unsigned begin = blockIdx.x * rows_a_block, end = min(begin + rows_a_block, (unsigned)args.row_count);
    __syncthreads();
    mk_start();
    mk_plan_one_tile(args, planner, shape, mk_load_tile(args, shape, 0), blockIdx.x ? nullptr : args.rows, args.slots, begin, end);
}

/* A part's row of the workspace: its counts, then its invalid ids. */
static __global__ void __launch_bounds__(MK_PLAN_THREADS) count_parts(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape) {
    int *counts = (int *)shared_memory, stride = mk_plan_part_stride(args.experts);
    for (int i = threadIdx.x; i < stride; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    /* In this order, place_parts starts only once the ids are ready, and may read them at once. */
    mk_wait_for_inputs();
    mk_let_next_start();
    int64_t begin = (int64_t)blockIdx.x * shape.part_slots, end = mk_min(begin + shape.part_slots, args.slot_count);
    for (int64_t first = begin + threadIdx.x; first < end; first += MK_PLAN_ITEMS * MK_PLAN_THREADS) {
        int experts[MK_PLAN_ITEMS];
#pragma unroll
        for (int i = 0; i < MK_PLAN_ITEMS; i++) experts[i] = first + i * MK_PLAN_THREADS < end ? mk_load_expert(args, first + i * MK_PLAN_THREADS) : MK_NO_EXPERT;
#pragma unroll
        for (int i = 0; i < MK_PLAN_ITEMS; i++) {
            if (experts[i] != MK_NO_EXPERT) atomicAdd(counts + (experts[i] < 0 ? shape.width : experts[i]), 1);
        }
    }
    for (int64_t row = mk_thread_index(); row < args.row_count; row += gridDim.x * MK_PLAN_THREADS) args.slots[row] = -1;
    __syncthreads();
    for (int i = threadIdx.x; blockIdx.x < shape.parts && i < stride; i += blockDim.x) args.part_counts[blockIdx.x * stride + i] = counts[i];
}

MK_DEVICE void add_to(int4 &sum, int4 more) { sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w}; }

MK_DEVICE void add_atomically(int *target, int4 more) {
    atomicAdd(target, more.x);
    atomicAdd(target + 1, more.y);
    atomicAdd(target + 2, more.z);
    atomicAdd(target + 3, more.w);
}

/* Threads split the parts as well as the experts, so that all the loads are in flight together. */
MK_DEVICE void sum_parts(const mk_plan_args &args, const mk_planner &planner, const mk_planner_shape &shape) {
    int quads = shape.width / 4, stride = mk_plan_part_stride(args.experts);
    int crews = max(min(MK_PLAN_THREADS / quads, (shape.parts + 3) / 4), 1);
    int invalid = blockIdx.x == 0 && threadIdx.x < shape.parts ? args.part_counts[threadIdx.x * stride + shape.width] : 0;
    for (int job = threadIdx.x; job < crews * quads; job += MK_PLAN_THREADS) {
        int quad = job % quads;
        int4 total = {}, before = {};
        for (int first = job / quads; first < shape.parts; first += 8 * crews) {
            int4 counts[8] = {};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                if (first + i * crews < shape.parts) counts[i] = ((const int4 *)(args.part_counts + (first + i * crews) * stride))[quad];
            }
#pragma unroll
            for (int i = 0; i < 8; i++) {
                add_to(total, counts[i]);
                if (first + i * crews < blockIdx.x) add_to(before, counts[i]);
            }
        }
        add_atomically(planner.offsets + 4 * quad, total);
        add_atomically(planner.before + 4 * quad, before);
    }
    if (invalid) atomicAdd(planner.invalid, invalid);
    __syncthreads();
}

static __global__ void __launch_bounds__(MK_PLAN_THREADS) place_parts(MK_PARAMETER mk_plan_args args, MK_PARAMETER mk_planner_shape shape) {
    mk_planner planner = mk_prepare_planner((int *)shared_memory, shape);
    int64_t begin = (int64_t)blockIdx.x * shape.part_slots, end = mk_min(begin + shape.part_slots, args.slot_count);
    for (int64_t start = begin; start < end; start += 32 * shape.warps * shape.items) {
        mk_tile_slots mine = mk_load_tile(args, shape, start);
        if (start != begin) {
            __syncthreads();
            for (int e = threadIdx.x; e < args.experts; e += blockDim.x) planner.before[e] += mk_tile_count(planner, shape, e);
            mk_clear_cells(planner, shape);
        }
        __syncthreads();
        mk_count_tile(planner, shape, mine);
        if (start == begin) {
            mk_start();
            sum_parts(args, planner, shape);
            mk_lay_out<false>(args, planner, shape);
        } else {
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < MK_PLAN_ITEMS; i++) {
            if (i >= mine.count) break;
            int row = mk_row_of_slot(args, planner, shape, mine, i);
            args.rows[mine.first + 32 * i] = row;
            if (row >= 0) args.slots[row] = mine.first + 32 * i;
        }
    }
}

void mk_cuda_plan(mk_call *call, const mk_plan_args *args) {
    const int64_t most_blocks = 128;
    mk_planner_shape shape = mk_shape_planner(args->experts, args->slot_count);
    if (args->slot_count <= shape.part_slots) {
        int threads = (int)mk_min(mk_round_up(mk_max(32 * shape.warps, args->experts), 32), MK_PLAN_THREADS);
        threads = mk_max(threads, TUNE("PTHREADS", 32));
        int64_t rows_a_block = mk_max(TUNE("PFILL", 4) * threads, mk_ceil_div(args->row_count, most_blocks));
        mk_launch_shape grid = {mk_max(mk_ceil_div(args->row_count, rows_a_block), 1), threads, (size_t)mk_planner_bytes(shape)};
        return mk_launch(call, plan_one_tile, grid, *args, shape, (unsigned)rows_a_block);
    }
    /* Small tiles spread the scattered writes, but every block reads every part's counts. */
    int64_t most_parts = mk_min(mk_plan_most_parts(args->slot_count), TUNE("PARTS", 64));
    int64_t wanted_slots = mk_ceil_div(args->slot_count, most_parts);
    shape = mk_shape_planner(args->experts, wanted_slots);
    if (wanted_slots > shape.part_slots) wanted_slots = mk_ceil_div(args->slot_count, mk_plan_most_parts(args->slot_count));
    shape.part_slots = (int)mk_round_up(wanted_slots, shape.part_slots);
    shape.parts = (int)mk_ceil_div(args->slot_count, shape.part_slots);
    int64_t counting_blocks = mk_max(shape.parts, mk_min(args->row_count / (4 * MK_PLAN_THREADS), most_blocks));
    mk_launch(call, count_parts, {counting_blocks, MK_PLAN_THREADS, sizeof(int) * mk_plan_part_stride(args->experts)}, *args, shape);
    mk_launch(call, place_parts, {shape.parts, MK_PLAN_THREADS, (size_t)mk_planner_bytes(shape)}, *args, shape);
}

static __global__ void label_blocks(MK_PARAMETER mk_block_experts_args args) {
    int64_t i = mk_thread_index();
    mk_start();
    if (i < args.blocks) args.block_experts[i] = mk_expert_of_row(args.counts, args.offsets, args.experts, i * args.block);
}

void mk_cuda_block_experts(mk_call *call, const mk_block_experts_args *args) { mk_launch(call, label_blocks, mk_cover(args->blocks), *args); }
