/* One FP8 block of a row, held as float32 vectors with zeros past its length. */
#ifndef MK_CPU_BLOCKS_H
#define MK_CPU_BLOCKS_H

#include "cpu/simd.h"
#include "math/scales.h"

enum { MK_BLOCK_VECTORS = MK_BLOCK / MK_LANES };

MK_INLINE void mk_load_block(mk_type type, const char *row, int64_t col, int64_t length,
                             vf *block) {
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v++)
        block[v] = vf_load_some(type, row, col + v * MK_LANES, length - v * MK_LANES);
}

MK_INLINE void mk_store_block(mk_type type, char *row, int64_t col, int64_t length,
                              const vf *block) {
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v++)
        vf_store_some(type, row, col + v * MK_LANES, length - v * MK_LANES, block[v]);
}

/* What a block's values are multiplied by, and what is stored. */
typedef struct {
    float multiplier, scale;
    bool marks_nan; /* the scale says nothing of NaN, so each code must */
} mk_scaling;

MK_INLINE void mk_store_codes(char *row, int64_t col, int64_t length, const vf *block,
                              mk_scaling by) {
    char short_block[MK_BLOCK], *codes = length < MK_BLOCK ? short_block : row + col;
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v += 4) {
        vu four[4];
        MK_UNROLL for (int i = 0; i < 4; i++) {
            const vf scaled = block[v + i] * by.multiplier;
            four[i] = mk_to_e4m3(scaled);
            if (by.marks_nan)
                four[i] = (vu)vi_select(vf_is_nan(scaled), vi_set(MK_E4M3_NAN), (vi)four[i]);
        }
        vu_store_four_u8(codes + v * MK_LANES, four);
    }
    if (isnan(by.scale)) memset(codes, MK_E4M3_NAN, MK_BLOCK);
    if (length < MK_BLOCK) memcpy(row + col, codes, (size_t)length);
}

MK_INLINE mk_scaling mk_usual_scaling(const mk_scales *scales, const vf *values, int64_t vectors) {
    vi largest = vi_set(0);
    for (int64_t v = 0; v < vectors; v++) largest = vi_max(largest, (vi)vf_bits(vf_abs(values[v])));
    const float scale = mk_block_scale(scales, vi_max_lane(largest));
    return (mk_scaling){1.0F / scale, scale, false};
}

MK_INLINE mk_scaling mk_find_scaling(const mk_scales *scales, const vf *values, int64_t vectors) {
    if (!scales->most_multiplier) return mk_usual_scaling(scales, values, vectors);
    vf largest = vf_set(0);
    for (int64_t v = 0; v < vectors; v++)
        largest = vf_select(vf_abs(values[v]) > largest, vf_abs(values[v]), largest);
    const float multiplier = mk_block_multiplier(scales, vi_max_lane((vi)vf_bits(largest)));
    return (mk_scaling){multiplier, 1.0F / multiplier, true};
}

MK_INLINE void mk_quantize_block(const vf *block, const mk_matrix *codes, const mk_scales *scales,
                                 int64_t row, int64_t col, int64_t length) {
    const mk_scaling by = mk_find_scaling(scales, block, MK_BLOCK_VECTORS);
    mk_set_scale(scales, row, col / MK_BLOCK, by.scale);
    mk_store_codes(mk_row(codes, row), col, length, block, by);
}

#endif
