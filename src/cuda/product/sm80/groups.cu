/* The grouped product with mma.sync, for quantised weights whose scales come in small groups.
 *
 * Tiles and stages are those of product.cu, and the warps stand as for FP8 tiles in codes.cuh.
 * Codes become exact 16-bit floats in registers. Where their scales go depends on which way groups
 * run:
 *
 *     along the inputs     on the float32 sum of each 16 or 32 inputs
 *     along the outputs    into the weights, as two bfloat16 parts unless they are powers of two
 *
 * Either way a sum takes the same instructions whatever the tile, so its bits do not depend on the
 * batch. */
#include <type_traits>

#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/codes.cuh"
#include "cuda/product/sm80/nibbles.cuh"
#include "cuda/product/sm80/scales.cuh"

template <int TYPE_, bool SHORT, mk_format FORMAT_, bool BY_OUTPUTS> struct loop {
    static constexpr int TYPE = TYPE_;
    static constexpr mk_format FORMAT = FORMAT_;
    static constexpr bool IS_INT4 = FORMAT == MK_FORMAT_INT4;
    using table = std::conditional_t<
        BY_OUTPUTS, mk_scales_of_weights<SHORT, IS_INT4>,
        mk_scales_of_sums<TYPE, SHORT, IS_INT4, FORMAT == MK_FORMAT_NVFP4 ? 16 : 32>>;
    using stages =
        mk_stages<SHORT, FORMAT == MK_FORMAT_FP8_GROUPS ? 8 : 4, BY_OUTPUTS, sizeof(table)>;
};

template <typename L, typename S = typename L::stages>
MK_DEVICE void add_scaling_sums(float4 (&sums)[S::M][S::ROWS / 8],
                                const uint4 (&weights)[S::M][MK_STEPS],
                                const typename L::table &table, const mk_weights &w, int input,
                                uint32_t rows, int count) {
    constexpr int SPANS = L::table::SPANS;
    float2 scales[SPANS][S::M];
#pragma unroll
    for (int i = 0; i < SPANS * S::M; i++)
        scales[i / S::M][i % S::M] = table.scales_at(w, input + i / S::M * (MK_DEPTH / SPANS),
                                                     mk_warp_output<S>() + i % S::M * MK_FRAGMENT);
    mk_add_slice<L::TYPE, S>(sums, weights, scales, rows, count);
}

/* A fused multiply-add gives exactly what the high part's rounding lost. */
MK_DEVICE void scale_pair(uint32_t codes, uint32_t high_scale, uint32_t low_scale, uint32_t &high,
                          uint32_t &low) {
    high = mk_fma_pairs<MK_BF16>(codes, high_scale, MK_PAIR_SIGNS);
    low = mk_fma_pairs<MK_BF16>(codes, low_scale,
                                mk_fma_pairs<MK_BF16>(codes, high_scale, high ^ MK_PAIR_SIGNS));
}

template <typename L, typename S = typename L::stages>
MK_DEVICE void
add_scaling_weights(float4 (&sums)[S::M][S::ROWS / 8], const uint4 (&codes)[S::M][MK_STEPS],
                    const typename L::table &table, int input, uint32_t rows, int count) {
    constexpr int PARTS = L::FORMAT == MK_FORMAT_MXFP4 ? 1 : 2;
#pragma unroll
    for (int step = 0; step < MK_STEPS; step++) {
        uint4 parts[2][S::M];
#pragma unroll
        for (int i = 0; i < S::M; i++) {
            const int at = input + step * MK_FRAGMENT,
                      first = mk_warp_output<S>() + i * MK_FRAGMENT;
            const uint4 c = codes[i][step], high = table.words_at(table.highs, at, first),
                        low = table.words_at(table.lows, at, first);
            scale_pair(c.x, high.x, low.x, parts[0][i].x, parts[1][i].x);
            scale_pair(c.y, high.y, low.y, parts[0][i].y, parts[1][i].y);
            scale_pair(c.z, high.z, low.z, parts[0][i].z, parts[1][i].z);
            scale_pair(c.w, high.w, low.w, parts[0][i].w, parts[1][i].w);
        }
#pragma unroll
        for (int row = 0; row < S::ROWS; row += MK_FRAGMENT) {
            if (row && row % S::RUN_STEP == 0 && row >= count) break;
            uint4 right[1];
            mk_load_fragments<false, MK_ROW_PITCH, 0>(right, rows + row * MK_ROW_PITCH,
                                                      mk_aim<false, MK_ROW_PITCH>(false, 0), step);
#pragma unroll
            for (int i = 0; i < PARTS * S::M; i++) {
                const uint4 &left = parts[i / S::M][i % S::M];
                mk_mma<MK_BF16>(sums[i % S::M][row / 8], left, {right[0].x, right[0].y});
                mk_mma<MK_BF16>(sums[i % S::M][row / 8 + 1], left, {right[0].z, right[0].w});
            }
        }
    }
}

template <typename L, typename S = typename L::stages>
MK_DEVICE void add_slice(float4 (&sums)[S::M][S::ROWS / 8], uint32_t (&nans)[S::M][2],
                         const typename L::table &table, const mk_weights &w, uint32_t stage,
                         int slice, int input, int count) {
    uint4 codes[S::M][MK_STEPS];
#pragma unroll
    for (int i = 0; i < S::M; i++) {
        const int first = mk_warp_output<S>() + i * MK_FRAGMENT;
        if constexpr (L::FORMAT == MK_FORMAT_FP8_GROUPS) {
            mk_decode_slice<L::TYPE, S>(codes[i], nans[i], stage, slice, first);
        } else {
            /* Two steps along the inputs are in one group. */
            mk_decode_nibbles<L::TYPE, L::IS_INT4, S>(codes[i], stage, slice, first, [&](int step) {
                return table.offsets_at(w, input + (S::BY_OUTPUTS ? step : step & 2) * MK_FRAGMENT,
                                        first);
            });
        }
    }
    const uint32_t rows = stage + 2 * S::HALF_BYTES + slice * S::SLICE_BYTES;
    if constexpr (S::BY_OUTPUTS) {
        add_scaling_weights<L>(sums, codes, table, input, rows, count);
    } else {
        add_scaling_sums<L>(sums, codes, table, w, input, rows, count);
    }
}

template <typename L>
MK_DEVICE void multiply(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    using S = typename L::stages;
    auto &table = *mk_shared_at<typename L::table>(S::LAST + S::STAGE);
    mk_own_rows<S> rows;
    mk_fill_stages<S>(p, t, tile, rows);
    float4 sums[S::M][S::ROWS / 8] = {};
    uint32_t nans[S::M][2] = {}, stage = S::FIRST, vacant = S::LAST;
#pragma unroll 1
    for (int position = 0; position < t.end; position += S::DEPTH) {
        const int input = mk_input_at(t, position), ahead = position + (S::STAGES - 1) * S::DEPTH;
        if (table.is_used_up(p.weights, input)) {
            __syncthreads();
            table.fill(p, tile, position >= t.more_at, input);
        }
        mk_await_copies<S::STAGES - 2>(); /* whose barrier also hands over the table */
        mk_copy_weights<S, false>(p, t, vacant, ahead);
        mk_copy_rows<S, false>(p, t, tile, rows, vacant, ahead);
        mk_read_table(0, rows); /* there are no registers to keep them in */
        mk_copy_weights<S, true>(p, t, vacant, ahead);
        mk_copy_rows<S, true>(p, t, tile, rows, vacant, ahead);
        mk_commit_copies();
#pragma unroll
        for (int slice = 0; slice < S::SLICES; slice++) {
            if (slice && input + slice * MK_DEPTH >= p.weights.inputs) break;
            add_slice<L>(sums, nans, table, p.weights, stage, slice, input + slice * MK_DEPTH,
                         tile.count);
        }
        vacant = stage;
        stage = mk_next_stage<S>(stage);
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    mk_store_decoded_sums<S>(sums, nans);
}

template <int TYPE, bool SHORT, bool BY_OUTPUTS>
static __global__ void __launch_bounds__(MK_THREADS, mk_tile_shape<SHORT>::BLOCKS)
    sm80_groups_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    constexpr int HALF = mk_tile_shape<SHORT>::HALF;
    const mk_tile tile = mk_start_tile<BY_OUTPUTS>(p, t, HALF);
    if (!tile.count) return;
    if (p.weights.format == MK_FORMAT_MXFP4) {
        multiply<loop<TYPE, SHORT, MK_FORMAT_MXFP4, BY_OUTPUTS>>(p, t, tile);
    } else if (p.weights.format == MK_FORMAT_NVFP4) {
        multiply<loop<TYPE, SHORT, MK_FORMAT_NVFP4, BY_OUTPUTS>>(p, t, tile);
    } else if (p.weights.format == MK_FORMAT_INT4) {
        multiply<loop<TYPE, SHORT, MK_FORMAT_INT4, BY_OUTPUTS>>(p, t, tile);
    } else {
        multiply<loop<TYPE, SHORT, MK_FORMAT_FP8_GROUPS, BY_OUTPUTS>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

bool mk_sm80_groups_takes(const mk_product &p) {
    const mk_weights &w = p.weights;
    const mk_type type = p.source.matrix.type;
    if (type == MK_F32 || !mk_traits(w.format).scale_types ||
        (p.more.data && (p.more.format != w.format || p.more.group_shift != w.group_shift)))
        return false;
    if (!w.by_outputs) return w.format == MK_FORMAT_NVFP4 || 1 << w.group_shift >= 32;
    /* Scaled weights may be out of float16's range, and ups must begin with a fragment. */
    return type == MK_BF16 &&
           (!mk_ups_lie_apart(p) || p.more.data || p.target.cols % MK_FRAGMENT == 0);
}

template <bool SHORT> static void launch(mk_call *call, const mk_product &p) {
    using S = mk_tile_shape<SHORT>;
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, S::depth(mk_traits(p.weights.format).bits),
                                       S::ROWS, S::RUN_STEP);
    mk_launch(call,
              p.weights.by_outputs              ? sm80_groups_product<MK_BF16, SHORT, true>
              : p.source.matrix.type == MK_BF16 ? sm80_groups_product<MK_BF16, SHORT, false>
                                                : sm80_groups_product<MK_F16, SHORT, false>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, true}, p, t);
}

void mk_sm80_groups_product(mk_call *call, const mk_product &p) {
    (mk_has_short_runs(*p.groups) ? launch<true> : launch<false>)(call, p);
}
