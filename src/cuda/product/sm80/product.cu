/* The grouped product with mma.sync, for 16-bit rows on any card.
 *
 * A block of four warps has one tile, and goes through the inputs in stages of 64, which cp.async
 * brings several ahead. The weights are the left operand.
 *
 *     long runs       half 0    half 1        short runs      half 0          half 1
 *                   64 outputs    64                        16     16       16     16
 *     rows  0..15     warp 0    warp 1        rows 0..15  warp 0 warp 1   warp 2 warp 3
 *     rows 16..31     warp 2    warp 3
 *     ... up to 128, as far as the run goes
 *
 * Every sum is one chain of instructions over the inputs in their order, whatever the tile. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/codes.cuh"

template <typename S> MK_DEVICE int warp_row() {
    return threadIdx.x / 32 / S::WARPS_ACROSS * MK_FRAGMENT;
}

template <typename S, int N>
MK_DEVICE void load_step(uint4 (&weights)[S::M], uint4 (&rows)[N], uint32_t stage, int step) {
    const int output = mk_warp_output<S>();
    mk_load_fragments<S::BY_OUTPUTS, S::PITCH, MK_FRAGMENT>(
        weights, stage + output / S::HALF * S::HALF_BYTES,
        mk_aim<S::BY_OUTPUTS, S::PITCH>(true, output % S::HALF), step);
    mk_load_fragments<false, MK_ROW_PITCH, S::RUN_STEP>(
        rows, stage + 2 * S::HALF_BYTES, mk_aim<false, MK_ROW_PITCH>(false, warp_row<S>()), step);
}

/* For a run of up to N fragments a warp. Fragments are loaded a step ahead, so the wait for the
 * next stage comes before this one's last step, and this one can then be filled again. */
template <int TYPE, typename S, int N>
MK_DEVICE void add_stages(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    constexpr int ROWS = N * S::RUN_STEP;
    if constexpr (N > 1) {
        if (tile.count <= ROWS - S::RUN_STEP) return add_stages<TYPE, S, N - 1>(p, t, tile);
    }
    float4 sums[S::M][2 * N] = {};
    uint4 weights[2][S::M], rows[2][N];
    uint32_t stage = S::FIRST;
    mk_await_copies<S::STAGES - 1>();
    load_step<S>(weights[0], rows[0], stage, 0);
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += MK_DEPTH) {
#pragma unroll
        for (int step = 0; step < MK_STEPS - 1; step++) {
            load_step<S>(weights[~step & 1], rows[~step & 1], stage, step + 1);
            mk_multiply_fragments<TYPE>(sums, weights[step & 1], rows[step & 1]);
        }
        mk_await_copies<S::STAGES - 2>();
        const int ahead = position + S::STAGES * MK_DEPTH;
        const uint32_t vacant = stage;
        stage = mk_next_stage<S>(stage);
        load_step<S>(weights[0], rows[0], stage, 0);
        mk_copy_weights<S, true>(p, t, vacant, ahead);
        mk_copy_rows<S, true, ROWS>(p, t, tile, vacant, ahead);
        mk_multiply_fragments<TYPE>(sums, weights[1], rows[1]);
        mk_copy_weights<S, false>(p, t, vacant, ahead);
        mk_copy_rows<S, false, ROWS>(p, t, tile, vacant, ahead);
        mk_commit_copies();
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    mk_store_sums<2 * S::HALF, S::RUN_STEP>(sums, warp_row<S>(), mk_warp_output<S>());
}

template <int TYPE, typename S>
MK_DEVICE void multiply_values(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    mk_fill_stages<S>(p, t, tile, S::STAGES);
    add_stages<TYPE, S, S::ROWS / S::RUN_STEP>(p, t, tile);
}

/* One kernel has the main loops for all weights, as its epilogues take longest to compile. */
template <int TYPE, bool SHORT>
static __global__ void __launch_bounds__(MK_THREADS, mk_tile_shape<SHORT>::BLOCKS)
    sm80_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    constexpr int HALF = mk_tile_shape<SHORT>::HALF;
    const mk_tile tile = mk_start_tile(p, t, HALF);
    if (!tile.count) return;
    const bool has_codes = p.weights.format == MK_FORMAT_FP8, by_outputs = p.weights.by_outputs;
    if (!has_codes && !by_outputs) {
        multiply_values<TYPE, mk_stages<SHORT, false, false>>(p, t, tile);
    } else if (!has_codes) {
        multiply_values<TYPE, mk_stages<SHORT, false, true>>(p, t, tile);
    } else if (!by_outputs) {
        mk_multiply_codes<TYPE, mk_stages<SHORT, true, false>>(p, t, tile);
    } else {
        mk_multiply_codes<TYPE, mk_stages<SHORT, true, true>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

template <bool SHORT> static void launch(mk_call *call, const mk_product &p) {
    using S = mk_tile_shape<SHORT>;
    const int depth = p.weights.format == MK_FORMAT_FP8 ? S::DEPTH_OF_CODES : MK_DEPTH;
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, depth, S::ROWS, S::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_product<MK_BF16, SHORT>
                                              : sm80_product<MK_F16, SHORT>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, true}, p, t);
}

void mk_sm80_product(mk_call *call, const mk_product &p) {
    (mk_has_short_runs(*p.groups) ? launch<true> : launch<false>)(call, p);
}
