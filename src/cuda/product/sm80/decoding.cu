/* The grouped product with mma.sync, for 16-bit rows and quantised weights.
 *
 * Tiles and stages are those of product.cu, but the four warps stand side by side. Each decodes its
 * own outputs' codes into registers, 32 inputs at a time. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/codes.cuh"
#include "cuda/product/sm80/scales.cuh"

/* Which way codes and groups run. FP8's tiles count as groups of inputs either way. */
enum layout { BY_INPUTS, TILES_BY_OUTPUTS, BY_OUTPUTS };

template <int TYPE_, bool SHORT, int BITS, layout LAYOUT> struct loop {
    static constexpr int TYPE = TYPE_;
    using table = mk_scale_table<SHORT, LAYOUT == BY_OUTPUTS>;
    using stages = mk_stages<SHORT, BITS, LAYOUT != BY_INPUTS, sizeof(table)>;
};

/* The 32 inputs from `within` on, of the stage that begins at `input`. */
template <typename L, typename S = typename L::stages>
MK_DEVICE void decode(uint4 (&weights)[2], uint32_t (&nans)[2], const mk_product &p,
                      const typename L::table &table, bool narrow, uint32_t stage, int input,
                      int within, int output) {
    const int2 places[] = {table.place_of(p.weights, input + within, output),
                           table.place_of(p.weights, input + within + MK_FRAGMENT, output)};
    if constexpr (S::BITS == 8) {
        mk_decode_bytes<L::TYPE, S>(weights, nans, stage, within, output);
    } else {
        mk_decode_nibbles<L::TYPE, S>(weights, p.weights.format == MK_FORMAT_INT4, stage, within,
                                      output,
                                      [&](int step) { return table.offsets_at(places[step]); });
    }
    if (S::BITS == 4 && narrow) {
        table.template scale<L::TYPE, true>(weights[0], places[0]);
        table.template scale<L::TYPE, true>(weights[1], places[1]);
    } else {
        table.template scale<L::TYPE, false>(weights[0], places[0]);
        table.template scale<L::TYPE, false>(weights[1], places[1]);
    }
}

template <int TYPE, typename S>
MK_DEVICE void add_products(float4 (&sums)[S::M][S::ROWS / 8], const uint4 (&weights)[S::M][2],
                            uint32_t stage, int within, int count) {
    const uint32_t rows = stage + 2 * S::HALF_BYTES + within / MK_DEPTH * S::SLICE_BYTES,
                   aim = mk_aim<false, MK_ROW_PITCH>(false, 0);
#pragma unroll
    for (int row = 0; row < S::ROWS; row += MK_FRAGMENT) {
        if (row && row % S::RUN_STEP == 0 && row >= count) break;
#pragma unroll
        for (int step = 0; step < 2; step++) {
            uint4 right[1];
            mk_load_fragments<false, MK_ROW_PITCH, 0>(right, rows + row * MK_ROW_PITCH, aim,
                                                      within % MK_DEPTH / MK_FRAGMENT + step);
#pragma unroll
            for (int i = 0; i < S::M; i++) {
                mk_mma<TYPE>(sums[i][row / 8], weights[i][step], {right->x, right->y});
                mk_mma<TYPE>(sums[i][row / 8 + 1], weights[i][step], {right->z, right->w});
            }
        }
    }
}

/* Whether rows of this type can hold every scale, so that one 16-bit multiplication gives a pair of
 * weights. */
MK_DEVICE bool has_narrow_scales(const mk_weights &w, int rows) {
    return !w.data || w.scales.type == rows || w.scales.type == MK_E4M3 ||
           (mk_size(w.scales.type) == 1 && rows == MK_BF16);
}

template <typename S>
MK_DEVICE void store_sums(const float4 (&sums)[S::M][S::ROWS / 8], const uint32_t (&nans)[S::M][2],
                          float factor) {
#pragma unroll
    for (int i = 0; i < S::M; i++) {
        const int output = mk_warp_output<S>() + i * MK_FRAGMENT + threadIdx.x % 32 / 4 * 2;
        const float even = mk_saw_nan(nans[i][0]) ? NAN : factor,
                    odd = mk_saw_nan(nans[i][1]) ? NAN : factor;
#pragma unroll
        for (int j = 0; j < S::ROWS / 8; j++) {
            const int line = 8 * j + threadIdx.x % 4 * 2;
            const float4 sum = sums[i][j];
            *(float2 *)mk_sum_at<2 * S::HALF>(line, output) = {sum.x * even, sum.z * odd};
            *(float2 *)mk_sum_at<2 * S::HALF>(line + 1, output) = {sum.y * even, sum.w * odd};
        }
    }
}

template <typename L>
MK_DEVICE void multiply(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    using S = typename L::stages;
    auto &table = *mk_shared_at<typename L::table>(S::LAST + S::STAGE);
    const bool narrow = has_narrow_scales(p.weights, L::TYPE) && has_narrow_scales(p.more, L::TYPE);
    mk_own_rows<S> rows;
    mk_fill_stages<S>(p, t, tile, rows);
    float4 sums[S::M][S::ROWS / 8] = {};
    uint32_t nans[S::M][2] = {}, stage = S::FIRST, vacant = S::LAST;
#pragma unroll 1
    for (int position = 0; position < t.end; position += S::DEPTH) {
        const int input = mk_input_at(t, position), ahead = position + (S::STAGES - 1) * S::DEPTH;
        if (table.is_used_up(p.weights, input)) {
            __syncthreads();
            table.template fill<L::TYPE>(p, tile, position >= t.more_at, input);
            if (S::BITS == 4 && position == t.more_at)
                mk_scale_sums(sums, mk_nonzero_global_scale(p.weights, tile.expert) /
                                        mk_nonzero_global_scale(p.more, tile.expert));
        }
        mk_await_copies<S::STAGES - 2>(); /* whose barrier also hands over the table */
        mk_copy_weights<S, false>(p, t, tile, vacant, ahead);
        mk_copy_rows<S, false>(p, t, tile, rows, vacant, ahead);
        mk_read_table(0, rows); /* there are no registers to keep them in */
        mk_copy_weights<S, true>(p, t, tile, vacant, ahead);
        mk_copy_rows<S, true>(p, t, tile, rows, vacant, ahead);
        mk_commit_copies();
#pragma unroll(S::M == 1 ? 4 : 1)
        for (int within = 0; within < S::DEPTH; within += 32) {
            uint4 weights[S::M][2];
#pragma unroll
            for (int i = 0; i < S::M; i++)
                decode<L>(weights[i], nans[i], p, table, narrow, stage, input, within,
                          mk_warp_output<S>() + i * MK_FRAGMENT);
            add_products<L::TYPE, S>(sums, weights, stage, within, tile.count);
        }
        vacant = stage;
        stage = mk_next_stage<S>(stage);
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    const mk_column last =
        mk_column_in_tile(p, tile, S::HALF, t.end > p.weights.inputs, mk_warp_output<S>());
    store_sums<S>(
        sums, nans,
        mk_nonzero_global_scale(*last.weights, tile.expert) *
            (p.weights.format == MK_FORMAT_NVFP4 ? mk_nvfp4_decoder<L::TYPE>::SUM_FACTOR : 1));
}

/* One kernel has several main loops, as its epilogues take longest to compile. */
template <int TYPE, bool SHORT>
static __global__ void __launch_bounds__(MK_THREADS, mk_tile_shape<SHORT>::BLOCKS)
    sm80_decoding_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    constexpr int HALF = mk_tile_shape<SHORT>::HALF;
    const mk_tile tile = mk_start_tile<true>(p, t, HALF);
    if (!tile.count) return;
    const mk_weights &w = p.weights;
    if (t.bits == 4) {
        w.by_outputs ? multiply<loop<TYPE, SHORT, 4, BY_OUTPUTS>>(p, t, tile)
                     : multiply<loop<TYPE, SHORT, 4, BY_INPUTS>>(p, t, tile);
    } else if (!w.by_outputs) {
        multiply<loop<TYPE, SHORT, 8, BY_INPUTS>>(p, t, tile);
    } else if (w.format == MK_FORMAT_FP8) {
        multiply<loop<TYPE, SHORT, 8, TILES_BY_OUTPUTS>>(p, t, tile);
    } else {
        multiply<loop<TYPE, SHORT, 8, BY_OUTPUTS>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

/* Where groups run along the outputs, the ups must begin with a fragment. */
bool mk_sm80_decoding_takes(const mk_product &p) {
    constexpr mk_format TAKEN[] = {MK_FORMAT_FP8, MK_FORMAT_FP8_GROUPS, MK_FORMAT_MXFP4,
                                   MK_FORMAT_NVFP4, MK_FORMAT_INT4};
    bool is_taken = false;
    for (const mk_format format : TAKEN) is_taken |= format == p.weights.format;
    if (!is_taken || !mk_has_one_format(&p)) return false;
    return !p.weights.by_outputs || mk_has(p.weights.format, MK_TILES) || !mk_ups_lie_apart(p) ||
           p.more.data || p.target.cols % MK_FRAGMENT == 0;
}

template <bool SHORT> static void launch(mk_call *call, const mk_product &p) {
    using S = mk_tile_shape<SHORT>;
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, S::depth(mk_code_bits(p.weights.format)),
                                       S::ROWS, S::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_decoding_product<MK_BF16, SHORT>
                                              : sm80_decoding_product<MK_F16, SHORT>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, S::BYTES}, p, t);
}

void mk_sm80_decoding_product(mk_call *call, const mk_product &p) {
    (mk_has_short_runs(*p.groups) ? launch<true> : launch<false>)(call, p);
}
