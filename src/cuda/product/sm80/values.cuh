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

/* For a run of up to N fragments a warp. Fragments are loaded a step ahead, so the wait for the
 * next stage comes before this one's last step, and this one can then be filled again. */
template <int TYPE, typename S, int N>
MK_DEVICE void mk_add_stages(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                             const mk_own_rows<S> &own) {
    constexpr int ROWS = N * S::RUN_STEP;
    if constexpr (N > 1) {
        if (tile.count <= ROWS - S::RUN_STEP) return mk_add_stages<TYPE, S, N - 1>(p, t, tile, own);
    }
    float4 sums[S::M][2 * N] = {};
    uint4 weights[2][S::M], rows[2][N];
    uint32_t stage = S::FIRST, vacant = S::LAST;
    mk_await_copies<S::STAGES - 2>();
    mk_load_step<S>(weights[0], rows[0], stage, 0);
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += MK_DEPTH) {
        const int ahead = position + (S::STAGES - 1) * MK_DEPTH;
        mk_copy_weights<S, false>(p, t, tile, vacant, ahead);
        mk_copy_rows<S, false, ROWS>(p, t, tile, own, vacant, ahead);
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            if (step == MK_STEPS - 1) {
                mk_commit_copies();
                mk_await_copies<S::STAGES - 2>();
                vacant = stage;
                stage = mk_next_stage<S>(stage);
            }
            mk_load_step<S>(weights[~step & 1], rows[~step & 1], stage, (step + 1) % MK_STEPS);
            if (step == 0) mk_copy_weights<S, true>(p, t, tile, vacant, ahead);
            if (step == 1) mk_copy_rows<S, true, ROWS>(p, t, tile, own, vacant, ahead);
            mk_multiply_fragments<TYPE>(sums, weights[step & 1], rows[step & 1]);
        }
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    if (S::UNPACKS)
        mk_scale_sums(
            sums,
            mk_global_scale(mk_column_in_tile(p, tile, S::HALF, false, mk_warp_output<S>()).weights,
                            tile.expert));
    mk_store_sums<2 * S::HALF, S::RUN_STEP>(sums, mk_warp_row<S>(), mk_warp_output<S>());
}

template <int TYPE, typename S>
MK_DEVICE void mk_multiply_values(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    mk_own_rows<S> own;
    mk_fill_stages<S>(p, t, tile, own);
    mk_add_stages<TYPE, S, S::ROWS / S::RUN_STEP>(p, t, tile, own);
}
