/* The sm80 product's main loop for 16-bit weights. Its warps stand in two rows, which take turns
 * with the run's fragments, or for short runs in one. */
#pragma once

#include "cuda/product/sm80/stages.cuh"

template <typename S> MK_DEVICE int mk_warp_row() {
    return threadIdx.x / 32 / S::WARPS_ACROSS * MK_FRAGMENT;
}

template <typename S, int N>
MK_DEVICE void mk_load_step(uint4 (&weights)[S::M], uint4 (&rows)[N], uint32_t stage, int step) {
    const int output = mk_warp_output<S>();
    mk_load_fragments<S::BY_OUTPUTS, S::PITCH, MK_FRAGMENT>(
        weights, stage + output / S::HALF * S::HALF_BYTES,
        mk_aim<S::BY_OUTPUTS, S::PITCH>(true, output % S::HALF), step);
    mk_load_fragments<false, MK_ROW_PITCH, S::RUN_STEP>(
        rows, stage + 2 * S::HALF_BYTES, mk_aim<false, MK_ROW_PITCH>(false, mk_warp_row<S>()),
        step);
}

/* For a tile whose sums do not fit shared memory at once. The copies let the compiler read each
 * argument once, and not again after every store. */
template <int TYPE, int COLS>
static __device__ __noinline__ void mk_finish_rows(const mk_product *p, const mk_tiling *t,
                                                   mk_tile rows) {
    mk_product q;
    q.weights.outputs = p->weights.outputs;
    q.bias = p->bias;
    q.epilogue = p->epilogue;
    q.recipe = p->recipe;
    q.target = p->target;
    q.preactivation = p->preactivation;
    q.kept_rows = p->kept_rows;
    q.slot_weights = p->slot_weights;
    q.activated = p->activated;
    q.dots = p->dots;
    mk_finish_tile<TYPE, COLS>(q, *t, rows);
}

/* For a run of up to N fragments a warp. Fragments are loaded a step ahead, so the wait for the
 * next stage comes before this one's last step, and this one can then be filled again. */
template <int TYPE, typename S, int N>
MK_DEVICE void mk_add_stages(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                             const mk_own_rows<S> &own) {
    constexpr int ROWS = N * S::RUN_STEP, LAST_STEP = MK_STEPS - 1;
    constexpr bool AT_ONCE = S::REFILLS_AT_ONCE;
    if constexpr (ROWS > S::FEWEST_ROWS) {
        if (tile.count <= ROWS - S::RUN_STEP) return mk_add_stages<TYPE, S, N - 1>(p, t, tile, own);
    }
    float4 sums[S::M][2 * N] = {};
    uint4 weights[2][S::M], rows[2][N];
    uint32_t stage = S::FIRST, vacant = S::LAST;
    mk_await_copies<S::AHEAD - 1>();
    mk_load_step<S>(weights[0], rows[0], stage, 0);
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += MK_DEPTH) {
        const int ahead = position + S::AHEAD * MK_DEPTH;
        const auto copy_unaligned = [&] {
            mk_copy_weights<S, false>(p, t, vacant, ahead);
            mk_copy_rows<S, false, ROWS>(p, t, tile, own, vacant, ahead);
        };
        if (!AT_ONCE) copy_unaligned();
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            if (step == LAST_STEP) {
                if (!AT_ONCE) mk_commit_copies();
                mk_await_copies<S::STAGES - 2>();
                vacant = stage;
                stage = mk_next_stage<S>(stage);
            }
            mk_load_step<S>(weights[~step & 1], rows[~step & 1], stage, (step + 1) % MK_STEPS);
            if (step == (AT_ONCE ? LAST_STEP : 0)) mk_copy_weights<S, true>(p, t, vacant, ahead);
            if (step == (AT_ONCE ? LAST_STEP : 1))
                mk_copy_rows<S, true, ROWS>(p, t, tile, own, vacant, ahead);
            mk_multiply_fragments<TYPE>(sums, weights[step & 1], rows[step & 1]);
        }
        if (AT_ONCE) {
            copy_unaligned();
            mk_commit_copies();
        }
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    if constexpr (S::ROWS_OF_SUMS == S::ROWS) {
        mk_store_sums<2 * S::HALF, S::RUN_STEP>(sums, mk_warp_row<S>(), mk_warp_output<S>());
    } else {
#pragma unroll
        for (int row = 0; row < ROWS; row += S::ROWS_OF_SUMS) {
            if (row >= tile.count) break;
            if (row) __syncthreads();
            mk_store_sums<2 * S::HALF, S::RUN_STEP>(sums, mk_warp_row<S>(), mk_warp_output<S>(),
                                                    row / S::RUN_STEP,
                                                    S::ROWS_OF_SUMS / S::RUN_STEP);
            mk_finish_rows<TYPE, 2 * S::HALF>(&p, &t,
                                              {tile.expert, tile.first + row,
                                               min(tile.count - row, S::ROWS_OF_SUMS), tile.block});
        }
    }
}

/* Leaves the sums for mk_finish_tile if they all fit, and otherwise finishes the tile. */
template <int TYPE, typename S>
MK_DEVICE void mk_multiply_values(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    mk_own_rows<S> own;
    mk_fill_stages<S>(p, t, tile, own, S::AHEAD);
    mk_add_stages<TYPE, S, S::ROWS / S::RUN_STEP>(p, t, tile, own);
}
