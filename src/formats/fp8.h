/* FP8: an e4m3 code a weight. Scales lie apart, for tiles of 128 x 128 or for groups in a line.
 * With tiles, either dimension of the codes may be contiguous. */
#ifndef MK_FORMATS_FP8_H
#define MK_FORMATS_FP8_H

#include "formats/encoding.h"
#include "formats/strip.h"

MK_INLINE mk_affine mk_fp8_tile_scale(mk_strip s) {
    const bool crosses = s.w->by_outputs != s.w->scales_by_outputs;
    const mk_scales row = mk_scale_row_of(s.w, s.expert, (crosses ? s.first : s.line) / MK_BLOCK);
    return mk_scaled_by(mk_get_scale(&row, 0, (crosses ? s.line : s.first) / MK_BLOCK));
}

MK_INLINE mk_affine mk_fp8_group_scale(mk_strip s) { return mk_scaled_by(mk_scale_of_group(s)); }

MK_KERNEL_INLINE mk_values mk_fp8_values(mk_strip s) { return mk_as_e4m3(mk_bytes_at(s, 0)); }

/* Tiles are left to moekit_quantize's kernel. */
MK_INLINE void mk_fp8_encode(mk_type type, const mk_group_to_encode *g) {
    const float scale = g->scales.row_stride == 0
                            ? mk_scale_in_row(&g->scales, 0)
                            : mk_store_scale(&g->scales, g->index,
                                             mk_block_scale(&g->scales, g->largest)),
                multiplier = 1 / scale;
    for (int32_t i = 0; i < g->count; i++)
        g->codes[i] = mk_encode_e4m3(mk_load_float(type, g->values, i) * multiplier);
}

#endif
MK_FORMAT(MK_FORMAT_FP8, mk_fp8_tile_scale, mk_fp8_values, mk_no_encoder, .name = "fp8",
          .number = MOEKIT_FP8, .code = MK_E4M3, .block_weights = 1, .block_bytes = 1,
          .group = MK_BLOCK, .scale_types = MK_FP8_SCALE_TYPES, .features = MK_TILES | MK_ENCODES)
MK_FORMAT(MK_FORMAT_FP8_GROUPS, mk_fp8_group_scale, mk_fp8_values, mk_fp8_encode, .name = "fp8",
          .number = MOEKIT_FP8, .code = MK_E4M3, .block_weights = 1, .block_bytes = 1,
          .scale_types = MK_FLOAT_TYPES | MK_E8M0_TYPES, .features = MK_MATRIX_SCALES | MK_ENCODES)
