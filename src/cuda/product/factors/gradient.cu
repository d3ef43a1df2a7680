/* The gradient of an adapter's factor from 16-bit rows, on any card. Memory sets the pace, so both
 * sides go straight into registers. A block has 16 ranks by 64 columns of one expert, and its warps
 * take turns at 32 rows. Their sums are then added in order.
 *
 * Of each 16 rows a lane has four neighbours, and of those octet lane / 4, and ranks 2 * (lane / 4)
 * and one more. Product j takes column j of every octet. */
#include "cuda/product/epilogue.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/mma.cuh"

enum { WARPS = 4, THREADS = 32 * WARPS, TURN = 32, COLUMNS = 64 };

struct launch_args {
    mk_weight_gradient g;
    mk_groups groups;
    mk_token_finder tokens;
    int rank_steps, blocks;
};

/* The lower or the upper halves of two words. */
MK_DEVICE uint32_t pair_of(uint32_t first, uint32_t second, int half) {
    return __byte_perm(first, second, half ? 0x7632 : 0x5410);
}

template <int TYPE, bool WHOLE>
MK_DEVICE void add_rows(const launch_args &a, const mk_group &group, int rank, int col,
                        float4 (&sums)[8]) {
    const int lane = threadIdx.x % 32;
    const mk_rows &wide = a.g.of_inputs;
    const auto row_at = [&](int first) {
        return first + lane < group.count
                   ? mk_source_row(a.tokens, wide, group.first + first + lane)
                   : 0;
    };
    int next = row_at(threadIdx.x / 32 * TURN);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * TURN; first < group.count; first += WARPS * TURN) {
        mk_octet<TYPE> x[TURN / 4];
        uint32_t u[TURN / 4];
#pragma unroll
        for (int i = 0; i < TURN / 4; i++) {
            const int line = i / 4 * 16 + lane % 4 * 4 + i % 4;
            const bool live = first + line < group.count;
            x[i] = mk_load_octet<TYPE, WHOLE>(wide.matrix, __shfl_sync(MK_WARP, next, line), col,
                                              live && col < wide.matrix.cols);
            u[i] = mk_load<TYPE, 2>(a.g.of_outputs.matrix, group.first + first + line, rank, live)
                       .words[0];
        }
        next = row_at(first + WARPS * TURN);
#pragma unroll
        for (int i = 0; i < TURN / 4; i += 4) {
            const uint4 left = {pair_of(u[i], u[i + 1], 0), pair_of(u[i], u[i + 1], 1),
                                pair_of(u[i + 2], u[i + 3], 0), pair_of(u[i + 2], u[i + 3], 1)};
#pragma unroll
            for (int j = 0; j < 8; j++)
                mk_mma<TYPE>(sums[j], left,
                             {pair_of(x[i].words[j / 2], x[i + 1].words[j / 2], j % 2),
                              pair_of(x[i + 2].words[j / 2], x[i + 3].words[j / 2], j % 2)});
        }
    }
}

template <int TYPE, bool WHOLE>
static __global__ void __launch_bounds__(THREADS, 5) factor_gradient(MK_PARAMETER launch_args a) {
    __shared__ float shares[WARPS][MK_RANK_STEP][COLUMNS + 1];
    const mk_weights &w = a.g.gradient;
    const int lane = threadIdx.x % 32, first_rank = blockIdx.x % a.rank_steps * MK_RANK_STEP,
              first_col = blockIdx.x / a.rank_steps % a.blocks * COLUMNS,
              expert = blockIdx.x / a.rank_steps / a.blocks;
    mk_start_one_ahead();
    const mk_group group = mk_group_of(&a.groups, expert);
    if (group.update == MK_LEAVE) return;
    float4 sums[8] = {};
    add_rows<TYPE, WHOLE>(a, group, first_rank + lane / 4 * 2, first_col + lane / 4 * 8, sums);
#pragma unroll
    for (int j = 0; j < 8; j++) {
        float *own = &shares[threadIdx.x / 32][lane / 4 * 2][lane % 4 * 16 + j];
        own[0] = sums[j].x;
        own[8] = sums[j].y;
        own[COLUMNS + 1] = sums[j].z;
        own[COLUMNS + 1 + 8] = sums[j].w;
    }
    __syncthreads();
#pragma unroll
    for (int i = threadIdx.x; i < MK_RANK_STEP * COLUMNS; i += THREADS) {
        const int rank = w.by_outputs ? i % MK_RANK_STEP : i / COLUMNS,
                  col = w.by_outputs ? i / MK_RANK_STEP : i % COLUMNS;
        if (first_rank + rank >= w.outputs || first_col + col >= w.inputs) continue;
        float *target = (float *)(w.data + expert * w.expert_stride +
                                  (first_rank + rank) * w.output_stride +
                                  (first_col + col) * w.input_stride),
              total = group.update == MK_ADD ? *target : 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) total += shares[warp][rank][col];
        *target = total;
    }
}

template <int TYPE> static auto kernel_for(const mk_matrix &wide) {
    return mk_fits_packs(wide, 8) ? factor_gradient<TYPE, true> : factor_gradient<TYPE, false>;
}

void mk_factor_gradient(mk_call *call, const mk_weight_gradient &g) {
    const mk_matrix &wide = g.of_inputs.matrix;
    const launch_args a = {g, *g.groups, mk_make_token_finder(g.groups),
                           (int)mk_ceil_div(g.gradient.outputs, MK_RANK_STEP),
                           (int)mk_ceil_div(g.gradient.inputs, COLUMNS)};
    const int64_t blocks = (int64_t)g.groups->experts * a.rank_steps * a.blocks;
    mk_check_tiles(call, blocks);
    mk_launch(call, wide.type == MK_BF16 ? kernel_for<MK_BF16>(wide) : kernel_for<MK_F16>(wide),
              {blocks, THREADS}, a);
}
