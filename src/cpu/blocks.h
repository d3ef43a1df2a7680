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

MK_INLINE void mk_store_codes(char *row, int64_t col, int64_t length, const vf *block,
                              float scale) {
    char short_block[MK_BLOCK], *codes = length < MK_BLOCK ? short_block : row + col;
    float inverse = 1.0F / scale;
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v += 4) {
        vu four[4];
        MK_UNROLL for (int i = 0; i < 4; i++) four[i] = mk_to_e4m3(block[v + i] * inverse);
        vu_store_four_u8(codes + v * MK_LANES, four);
    }
    if (isnan(scale)) memset(codes, MK_E4M3_NAN, MK_BLOCK);
    if (length < MK_BLOCK) memcpy(row + col, codes, (size_t)length);
}

/* In the form that mk_block_scale takes. */
MK_INLINE int32_t mk_largest(const vf *values, int64_t vectors) {
    vi largest = vi_set(0);
    for (int64_t v = 0; v < vectors; v++) largest = vi_max(largest, (vi)vf_bits(vf_abs(values[v])));
    return vi_max_lane(largest);
}

MK_INLINE void mk_quantize_block(const vf *block, const mk_matrix *codes, const mk_scales *scales,
                                 int64_t row, int64_t col, int64_t length) {
    float scale = mk_block_scale(scales, mk_largest(block, MK_BLOCK_VECTORS));
    mk_set_scale(scales, row, col / MK_BLOCK, scale);
    mk_store_codes(mk_row(codes, row), col, length, block, scale);
}

#endif
