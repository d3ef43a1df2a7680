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
 * That is for 16-bit weights; codes.cuh has the loop for FP8. Whatever the tile, a sum takes the
 * same instructions over the inputs in their order. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/codes.cuh"
#include "cuda/product/sm80/values.cuh"

/* One kernel has several main loops, as its epilogues take longest to compile. But for long runs,
 * the loops for codes would make those for values spill. */
enum { VALUES = 1, CODES = 2 };

template <int TYPE, bool SHORT, int LOOPS>
static __global__ void __launch_bounds__(MK_THREADS, mk_tile_shape<SHORT>::BLOCKS)
    sm80_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    constexpr int HALF = mk_tile_shape<SHORT>::HALF;
    const mk_tile tile = mk_start_tile(p, t, HALF);
    if (!tile.count) return;
    const bool has_codes = LOOPS == CODES || (LOOPS & CODES && p.weights.format == MK_FORMAT_FP8),
               by_outputs = p.weights.by_outputs;
    if (!has_codes && !by_outputs) {
        mk_multiply_values<TYPE, mk_stages<SHORT, 16, false>>(p, t, tile);
    } else if (!has_codes) {
        mk_multiply_values<TYPE, mk_stages<SHORT, 16, true>>(p, t, tile);
    } else if (!by_outputs) {
        mk_multiply_codes<TYPE, mk_stages<SHORT, 8, false>>(p, t, tile);
    } else {
        mk_multiply_codes<TYPE, mk_stages<SHORT, 8, true>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

template <bool SHORT, int LOOPS> static void launch(mk_call *call, const mk_product &p) {
    using S = mk_tile_shape<SHORT>;
    const int depth = S::depth(mk_traits(p.weights.format).bits);
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, depth, S::ROWS, S::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_product<MK_BF16, SHORT, LOOPS>
                                              : sm80_product<MK_F16, SHORT, LOOPS>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, true}, p, t);
}

void mk_sm80_product(mk_call *call, const mk_product &p) {
    if (mk_has_short_runs(*p.groups)) {
        launch<true, VALUES | CODES>(call, p);
    } else if (p.weights.format == MK_FORMAT_FP8) {
        launch<false, CODES>(call, p);
    } else {
        launch<false, VALUES>(call, p);
    }
}
