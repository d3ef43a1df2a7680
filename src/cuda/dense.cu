#include "cuda/kernels.cuh"
#include "cuda/team.cuh"
#include "math/dense.h"

/* L lanes have a token. Its scattered writes meet the cleared row in L2. */
template <int L> static __global__ void to_dense(MK_PARAMETER mk_dense_args a) {
    const int64_t token = mk_thread_index() / L;
    const int lane = threadIdx.x % L;
    mk_start_by_grid_size();
    if (token < a.ids.rows) {
        mk_clear_dense(&a.dense, token, lane, L);
        mk_clear_dense(&a.mask, token, lane, L);
    }
    __syncwarp();
    const bool fault = token < a.ids.rows && mk_fill_dense(&a.ids, &a.values, a.experts, &a.dense,
                                                           &a.mask, token, lane, L);
    __syncwarp();
    if (MK_UNLIKELY(mk_team_any<L>(fault)) && a.dense.data) {
        for (int col = lane; col < a.dense.cols; col += L)
            mk_copy_cell(&a.dense, token, col, &a.values, MK_INVALID_EXPERT);
    }
}

void mk_cuda_to_dense(mk_call *call, const mk_dense_args *args) {
    const int lanes = args->experts <= 32 ? 4 : 32;
    mk_launch(call, lanes == 4 ? to_dense<4> : to_dense<32>, mk_cover(args->ids.rows * lanes),
              *args);
}

static __global__ void from_dense(MK_PARAMETER mk_dense_args a, MK_PARAMETER mk_items slots) {
    const mk_item slot = mk_item_at(slots, mk_thread_index());
    mk_start();
    if (slot.row < a.ids.rows)
        mk_copy_cell(&a.values, slot.row, slot.index, &a.dense,
                     mk_expert(mk_get_int(&a.ids, slot.row, slot.index), a.experts));
}

void mk_cuda_from_dense(mk_call *call, const mk_dense_args *args) {
    const mk_items slots = mk_make_items(args->ids.rows, args->ids.cols);
    mk_launch(call, from_dense, mk_cover(slots.count), *args, slots);
}

/* A warp has a token, and reads BATCH times 32 of its experts at once. */
static __global__ void pack_row_map(MK_PARAMETER mk_pack_args a) {
    constexpr int BATCH = 8;
    const int64_t token = mk_thread_index() / 32;
    const int lane = threadIdx.x % 32, experts = (int)a.row_map.cols;
    mk_start_by_grid_size();
    if (token >= a.rows.rows) return;
    int count = 0;
    for (int first = 0; first < experts; first += 32 * BATCH) {
        int rows[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            rows[i] = first + 32 * i + lane < experts
                          ? mk_ints(&a.row_map, token)[first + 32 * i + lane]
                          : -1;
#pragma unroll
        for (int row : rows) {
            const unsigned live = __ballot_sync(MK_WARP, mk_is_row_or_lost(row));
            if (mk_is_row_or_lost(row))
                mk_ints(&a.rows, token)[count + __popc(live & ((1U << lane) - 1))] = row;
            count += __popc(live);
        }
    }
    __syncwarp();
    for (int cell = lane; cell < a.rows.cols; cell += 32)
        mk_set_packed(&a.rows, &a.weights, &a.row_weights, token, cell,
                      cell < count ? mk_ints(&a.rows, token)[cell] : MOEKIT_NO_MORE_ROWS);
}

void mk_cuda_pack_row_map(mk_call *call, const mk_pack_args *args) {
    mk_launch(call, pack_row_map, mk_cover(args->rows.rows * 32), *args);
}

/* Whether the CPU would take them. For the whole block. */
MK_DEVICE bool are_chunks_valid(const mk_chunk_args &a) {
    __shared__ unsigned seen[MOEKIT_MAX_EXPERTS / 32];
    for (int i = threadIdx.x; i < MOEKIT_MAX_EXPERTS / 32; i += blockDim.x) seen[i] = 0;
    __syncthreads();
    long long total = 0;
    for (int i = threadIdx.x; i < a.order.cols; i += blockDim.x) {
        const uint64_t size = mk_get_int(&a.sizes, 0, i), chunk = mk_get_int(&a.order, 0, i);
        const unsigned bit = 1U << chunk % 32;
        const bool valid = size <= (uint64_t)a.row_count && chunk < (uint64_t)a.order.cols &&
                           !(atomicOr(&seen[chunk / 32], bit) & bit);
        total += valid ? (long long)size : a.row_count + 1LL;
    }
    return mk_block_sum(total) <= a.row_count;
}

/* Block i has the i-th chunk of the output, and the last block the rows that stay. */
static __global__ void plan_chunks(MK_PARAMETER mk_chunk_args a) {
    mk_start();
    if (MK_UNLIKELY(!are_chunks_valid(a))) {
        for (int64_t row = mk_thread_index(); row < a.row_count; row += gridDim.x * blockDim.x)
            a.rows[row] = a.slots[row] = MOEKIT_LOST_ROW;
        return;
    }
    const bool stays = blockIdx.x == a.order.cols;
    const int64_t chunk = stays ? a.order.cols : mk_get_int(&a.order, 0, blockIdx.x);
    long long from = 0, to = 0;
    for (int i = threadIdx.x; i < a.order.cols; i += blockDim.x) {
        if (i < chunk) from += mk_get_int(&a.sizes, 0, i);
        if (i < blockIdx.x) to += mk_get_int(&a.sizes, 0, mk_get_int(&a.order, 0, i));
    }
    from = mk_block_sum(from);
    to = mk_block_sum(to);
    const int64_t size = stays ? a.row_count - from : mk_get_int(&a.sizes, 0, chunk);
    for (int64_t j = threadIdx.x; j < size; j += blockDim.x) {
        a.rows[from + j] = (int32_t)(to + j);
        a.slots[to + j] = (int32_t)(from + j);
    }
}

void mk_cuda_plan_chunks(mk_call *call, const mk_chunk_args *args) {
    mk_launch(call, plan_chunks, {args->order.cols + 1, 256}, *args);
}
