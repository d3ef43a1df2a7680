/* The sm80 product for large batches of 16-bit weights: product.cu's long runs, with eight warps
 * and twice the outputs. A quarter fewer bytes come from L2 for each sum, which counts on a card at
 * its power limit. There is room for two stages, and for half the sums at a time.
 *
 *                        half 0              half 1
 *                   64 outputs   64        64        64
 *     rows  0..15     warp 0   warp 1    warp 2    warp 3
 *     rows 16..31     warp 4   warp 5    warp 6    warp 7
 *     ... up to 128, as far as the run goes
 */
#define MK_THREADS 256

#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/values.cuh"

using shape = mk_tile_shape<false>;
static_assert(shape::ROWS_OF_SUMS < shape::ROWS, "the main loop finishes the tile");

template <int TYPE>
static __global__ void __launch_bounds__(MK_THREADS, shape::BLOCKS)
    sm80_wide_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    const mk_tile tile = mk_start_tile(p, t, shape::HALF);
    if (!tile.count) return;
    if (p.weights.by_outputs) {
        mk_multiply_values<TYPE, mk_stages<false, false, true>>(p, t, tile);
    } else {
        mk_multiply_values<TYPE, mk_stages<false, false, false>>(p, t, tile);
    }
}

void mk_sm80_wide_product(mk_call *call, const mk_product &p) {
    const mk_tiling t =
        mk_make_tiling(call, p, shape::HALF, MK_DEPTH, shape::ROWS, shape::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_wide_product<MK_BF16>
                                              : sm80_wide_product<MK_F16>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, shape::BYTES, true}, p, t);
}
