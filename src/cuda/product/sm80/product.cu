/* The grouped product with mma.sync, for 16-bit rows and weights on any card.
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
 * Whatever the tile, a sum takes the same instructions over the inputs in their order. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/values.cuh"

template <int TYPE, bool SHORT>
static __global__ void __launch_bounds__(MK_THREADS, mk_tile_shape<SHORT>::BLOCKS)
    sm80_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    constexpr int HALF = mk_tile_shape<SHORT>::HALF;
    const mk_tile tile = mk_start_tile(p, t, HALF);
    if (!tile.count) return;
    if (p.weights.by_outputs) {
        mk_multiply_values<TYPE, mk_stages<SHORT, 16, true>>(p, t, tile);
    } else {
        mk_multiply_values<TYPE, mk_stages<SHORT, 16, false>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

template <bool SHORT> static void launch(mk_call *call, const mk_product &p) {
    using S = mk_tile_shape<SHORT>;
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, MK_DEPTH, S::ROWS, S::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_product<MK_BF16, SHORT>
                                              : sm80_product<MK_F16, SHORT>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, S::BYTES}, p, t);
}

void mk_sm80_product(mk_call *call, const mk_product &p) {
    (mk_has_short_runs(*p.groups) ? launch<true> : launch<false>)(call, p);
}
