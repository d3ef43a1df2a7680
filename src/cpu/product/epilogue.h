/* What becomes of a tile of sums. */
#ifndef MK_CPU_PRODUCT_EPILOGUE_H
#define MK_CPU_PRODUCT_EPILOGUE_H

#include "cpu/kernels.h"

enum { MK_WIDEST_TILE = 3072 };

/* A run of one expert's rows by some columns of the result. A row of sums has a second part at
 * column `second`, if the product has `more` or a gated activation: the sums over the further
 * inputs, or the ups. Interleaved outputs simply go on through both parts. */
typedef struct {
    int32_t expert, first_row, rows, first_col, cols;
    float *sums;
    int64_t stride, second; /* floats */
    void *state;            /* the microkernel's, where the epilogue then rounds a row of sums */
} mk_tile;

/* Rounds sums two vectors at a time, if that is quicker for the type. Says how many it took. */
MK_INLINE int64_t mk_round_pairs(mk_type type, const float *sums, int64_t count, char *target) {
    int64_t done = 0;
    for (; type == MK_BF16 && done + 2 * MK_LANES <= count; done += 2 * MK_LANES) {
        vf pair[2];
        vf_load_pair(MK_F32, (const char *)sums, done, pair);
        vf_unzip(pair[0], pair[1], &pair[0], &pair[1]);
        vf_store_pair(type, target, done, pair);
    }
    return done;
}

/* Adds the term of these outputs to the columns of the tile that begin at `sums`. */
void MK_SIMD(mk_cpu_add_term)(const mk_term *term, const mk_tile *tile, float *sums,
                              int64_t first_output, int64_t outputs);
void MK_SIMD(mk_cpu_epilogue)(const mk_product *product, const mk_tile *tile);

#endif
