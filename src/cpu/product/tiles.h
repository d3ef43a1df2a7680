/* Products of bfloat16 pairs, by AMX's tiles or by AVX-512's dot instruction. Both read subnormal
 * operands as zeros and flush subnormal sums, so their bits are not those of fused multiply-adds.
 */
#ifndef MK_CPU_PRODUCT_TILES_H
#define MK_CPU_PRODUCT_TILES_H

#include "cpu/product/fetch.h"
#include "cpu/product/microkernel.h"
#include "cpu/simd.h"

/* A tile has 16 rows of 64 bytes, and a block is up to two tiles by two. */
enum { MK_TILE = 16, MK_TILE_BYTES = 64, MK_TILE_DEPTH = 32, MK_TWO_TILES = 2 * MK_TILE };
_Static_assert(MK_TILE == MK_LANES && MK_TILE == (int)MK_PANEL_ROW_STEP,
               "a tile's row is a vector");

/*     sums[i][j] += the sum over k of left[i][k] * right[k / 2][j][k % 2]
 *
 * Rows and columns are read and written up to a multiple of MK_TILE. What the spare ones hold
 * reaches no other sum. */
typedef struct {
    float *sums;
    const char *left, *right;
    int64_t sums_stride, left_stride, right_stride; /* bytes */
    int64_t rows, cols;                             /* up to MK_TWO_TILES */
    int64_t depth;                                  /* a multiple of MK_TILE_DEPTH */
    int64_t fetches;                                /* for each MK_TILE_DEPTH */
    bool is_fresh;                                  /* the sums start from zero */
} mk_block;

/* These define mk_add_block(block, fetcher), which runs between mk_begin_tiles and mk_end_tiles. */
#ifdef MK_BUILD_AMX
#include "cpu/product/tiles/amx.h"
#else
#include "cpu/product/tiles/avx512bf16.h"
#endif

bool MK_TILES(mk_sum_outer_products)(const mk_outer_products *products);

#endif
