/* The consumers of stages that hold two panels of 16-bit weights, and then the run's rows. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm90/differentiate.cuh"

/* While one consumer waits for its products and frees the stage, the other keeps the tensor cores
 * busy. */
template <int TYPE, mk_form FORM, int N, typename P>
MK_DEVICE void mk_multiply_stages(P at, mk_cursor &c, mk_depositor<P::LIMIT> &results, int half,
                                  int steps, float (&sums)[N / 2]) {
    uint4 unused = {};
    int step = 0;
#pragma unroll 1
    do {
        mk_await_stage(at, c);
        const uint64_t weights = mk_describe(at.stage(c.stage) + half * MK_PANEL_BYTES),
                       rows = mk_describe(at.stage(c.stage) + 2 * MK_PANEL_BYTES);
        mk_begin_products();
        mk_wgmma<TYPE, FORM, N>(sums, weights, unused, rows, true);
        mk_commit_products();
        mk_deposit_held<true>(at, results, step + 1 == steps);
        mk_await_products();
        mk_free_stage(at, c.stage);
        mk_advance(c, at.ring);
    } while (++step < steps);
    mk_pin(sums);
}

/* Divides the warp's sums by a power of two, which it returns, so that all finite ones of the run's
 * rows are within float16's range. */
template <int COUNT> MK_DEVICE float mk_bring_into_range(float (&sums)[COUNT], int rows) {
    const int left = rows - 2 * (threadIdx.x % 4);
    float largest = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        /* Adding 0 times itself turns an infinity into NaN, which fmaxf passes over. */
        if (i < COUNT - 8 || i / 4 * 8 + i % 2 < left)
            largest = fmaxf(largest, fabsf(fmaf(sums[i], 0, sums[i])));
    }
    const int excess = (__reduce_max_sync(MK_WARP, (int)mk_bits(largest)) >> 23) - (127 + 14);
    if (excess <= 0) return 1;
#pragma unroll
    for (float &sum : sums) sum *= mk_from_bits((127 - excess) << 23);
    return mk_from_bits((127 + excess) << 23);
}

/* Global scales go on the sums. Where `more` has further inputs, the sums so far are first brought
 * to its scale. */
MK_DEVICE float mk_factor_after_part(const mk_tiled_product &a, const mk_tile &tile, int half,
                                     int steps_left) {
    const float first = mk_nonzero_global_scale(*mk_source_of_panel(a, tile.block, half).weights,
                                                tile.expert),
                last = a.steps > a.steps_of_part ? mk_nonzero_global_scale(a.p.more, tile.expert)
                                                 : first;
    return steps_left ? (first == last ? 1 : first / last) : last * a.sum_factor;
}

/* Leaves the rounded sums in `results`, and returns what they are to be multiplied by. */
template <int TYPE, mk_form FORM, int N, typename P>
MK_DEVICE float mk_multiply_tile(const mk_tiled_product &a, const mk_tile &tile, P at, mk_cursor &c,
                                 mk_depositor<P::LIMIT> &results, int half,
                                 const float (&biases)[2]) {
    float sums[N / 2] = {}, factor = 1;
    if constexpr (P::UNPACKS) {
#pragma unroll 1
        for (int left = a.steps; left > 0;) {
            mk_multiply_stages<TYPE, FORM, N>(at, c, results, half, a.steps_of_part, sums);
            const float by = mk_factor_after_part(a, tile, half, left -= a.steps_of_part);
#pragma unroll
            for (int i = 0; by != 1 && i < N / 2; i++) sums[i] *= by;
        }
    } else {
        mk_multiply_stages<TYPE, FORM, N>(at, c, results, half, a.steps, sums);
    }
    mk_add_tile_term<TYPE>(a, tile, half, sums);
    if (a.p.bias.data) {
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] += biases[i / 2 % 2];
    }
    if (TYPE == MK_F16 && a.p.epilogue == MK_DIFFERENTIATE)
        factor = mk_bring_into_range(sums, tile.count);
    mk_round_sums<TYPE>(results, sums);
    return factor;
}

template <int TYPE, mk_form FORM, typename P>
MK_DEVICE void mk_multiply_panels(const mk_tiled_product &a, P at, int half) {
    const mk_matrix &bias = a.p.bias;
    mk_depositor<P::LIMIT> results = {};
    mk_cursor c;
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = mk_own_tile(shared_tile, at);
        const int rows = tile.count,
                  output = mk_first_output(a, tile.block, half) + mk_lane_output();
        float biases[2] = {}, factor = 1;
#pragma unroll
        for (int i = 0; bias.data && i < 2; i++)
            biases[i] = mk_get_float(&bias, tile.expert, min(output + 8 * i, (int)bias.cols - 1));
        mk_prefetch_tile_term(a, tile, half);
        switch ((rows + MK_RUN_STEP - 1) / MK_RUN_STEP) {
#define CASE(n)                                                                                    \
    case n / MK_RUN_STEP:                                                                          \
        if constexpr (n <= P::LIMIT) {                                                             \
            factor = mk_multiply_tile<TYPE, FORM, n>(a, tile, at, c, results, half, biases);       \
            break;                                                                                 \
        }
            MK_WIDTHS(CASE)
#undef CASE
        default: __builtin_unreachable();
        }
        const bool helps = P::UNPACKS && a.consumers_help && rows > at.DEPOSIT;
        if (helps) mk_differentiate_held<TYPE>(a, tile, at, results, factor);
        mk_deposit<TYPE, true>(at, results, helps ? at.DEPOSIT : rows, factor);
    }
    mk_deposit_held<true>(at, results, true);
}
