/* A vector of gates and one of ups, in a row of an activation's input that gives `width` results.
 * At most `count` of each are touched. An ungated row's ups load as zeros. */
#ifndef MK_CPU_HALVES_H
#define MK_CPU_HALVES_H

#include "cpu/simd.h"
#include "math/recipes.h"

MK_INLINE void mk_load_halves(mk_type type, const mk_activation *recipe, int64_t width,
                              const char *row, int64_t col, int64_t count, vf *gate, vf *up) {
    if (recipe->interleaved) {
        vf_unzip(vf_load_some(type, row, 2 * col, 2 * count),
                 vf_load_some(type, row, 2 * col + MK_LANES, 2 * count - MK_LANES), gate, up);
        return;
    }
    *gate = vf_load_some(type, row, col, count);
    *up = recipe->gated ? vf_load_some(type, row, width + col, count) : vf_set(0);
}

MK_INLINE void mk_store_halves(mk_type type, const mk_activation *recipe, int64_t width, char *row,
                               int64_t col, int64_t count, vf gate, vf up) {
    if (recipe->interleaved) {
        vf low, high;
        vf_zip(gate, up, &low, &high);
        vf_store_some(type, row, 2 * col, 2 * count, low);
        vf_store_some(type, row, 2 * col + MK_LANES, 2 * count - MK_LANES, high);
        return;
    }
    vf_store_some(type, row, col, count, gate);
    if (recipe->gated) vf_store_some(type, row, width + col, count, up);
}

#endif
