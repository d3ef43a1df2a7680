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
_Static_assert(MK_TILE == MK_LANES, "a tile's row is a vector");

/* Bytes from a tile's row to the next, to the block's other tile, and to the next step's tile. */
typedef struct {
    const char *data;
    int64_t stride, apart, step;
} mk_operand;

MK_INLINE mk_operand mk_left_operand(const void *data, int64_t stride) {
    return (mk_operand){data, stride, MK_TILE * stride, MK_TILE_BYTES};
}

MK_INLINE mk_operand mk_right_operand(const void *data, int64_t stride) {
    return (mk_operand){data, stride, MK_TILE_BYTES, MK_TILE * stride};
}

/*     sums[i][j] += the sum over k of left[i][k] * right[k / 2][j][k % 2]
 *
 * Rows and columns are read and written up to a multiple of MK_TILE. What the spare ones hold
 * reaches no other sum. */
typedef struct {
    float *sums;
    int64_t sums_stride; /* bytes */
    mk_operand left, right;
    int64_t rest;       /* if the left operand is a sum of two parts, bytes to the second */
    int64_t rows, cols; /* up to MK_TWO_TILES */
    int64_t steps;      /* of MK_TILE_DEPTH; at least one */
    int64_t fetches;    /* for each step of each part */
    bool is_fresh;      /* the sums start from zero */
    /* The block before, or the next, has the same sums, which may stay in registers between. */
    bool follows, is_followed;
    /* The operand is not read again soon, so it should push nothing out of L1. */
    bool left_passes, right_passes;
} mk_block;

typedef struct {
    _Alignas(64) uint8_t palette;
    uint8_t first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} mk_tile_setting;

/* These define what follows, for use between mk_begin_tiles and mk_end_tiles. Where
 * MK_TILES_BEAT_VECTORS, the vector units are free for other work after each half of a step.
 *
 *     mk_begin_block(block, fetcher)
 *     mk_add_step(block, step, part, fetcher)    for each step in order, and each of its parts
 *     mk_add_half_step(block, step, part, half)  or this for both halves, where tiles fetch nothing
 *     mk_end_block(block)
 */
#ifdef MK_BUILD_AMX
#include "cpu/product/tiles/amx.h"
#else
#include "cpu/product/tiles/avx512bf16.h"
#endif

/* For a left operand of one part. */
MK_INLINE void mk_add_block(const mk_block *b, mk_fetcher *fetcher) {
    mk_begin_block(b, fetcher);
    for (int64_t step = 0; step < b->steps; step++) mk_add_step(b, step, 0, fetcher);
    mk_end_block(b);
}

bool MK_TILES(mk_sum_outer_products)(const mk_outer_products *products);

#endif
