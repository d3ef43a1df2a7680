/* What becomes of a tile of sums. */
#ifndef MK_CPU_PRODUCT_EPILOGUE_H
#define MK_CPU_PRODUCT_EPILOGUE_H

#include "cpu/kernels.h"

enum { MK_WIDEST_TILE = 512 };

/* A run of one expert's rows by some columns of the result. A row of sums has a second part at
 * column `second`, if the product has `more` or a gated activation: the sums over the further
 * inputs, or the ups. Interleaved outputs simply go on through both parts. */
typedef struct {
    int32_t expert, first_row, rows, first_col, cols;
    float *sums;
    int64_t stride, second; /* floats */
} mk_tile;

void MK_SIMD(mk_cpu_epilogue)(const mk_product *product, const mk_tile *tile);

#endif
