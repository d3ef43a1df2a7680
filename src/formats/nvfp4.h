/* NVFP4: E2M1 codes, two a byte. An e4m3 scale for each 16, and a global one, lie apart. */
#ifndef MK_FORMATS_NVFP4_H
#define MK_FORMATS_NVFP4_H

#include "formats/encoding.h"
#include "formats/strip.h"

MK_INLINE mk_affine mk_nvfp4_scale(mk_strip s) {
    const uint8_t *row = (const uint8_t *)mk_scale_row_of(s.w, s.expert, s.line).data;
    return mk_scaled_by(mk_decode_e4m3(row[s.first / 16]));
}

MK_KERNEL_INLINE mk_values mk_nvfp4_values(mk_strip s) { return mk_as_e2m1(mk_nibbles_at(s, 0)); }

MK_INLINE void mk_nvfp4_encode(mk_type type, const mk_group_to_encode *g) {
    const uint8_t scale = mk_encode_e4m3(mk_magnitude_or_nan(g->largest) / 6 / g->global_scale);
    ((uint8_t *)g->scales.data)[g->index] = scale;
    mk_encode_e2m1(type, g, mk_decode_e4m3(scale) * g->global_scale);
}

#endif
MK_FORMAT(MK_FORMAT_NVFP4, mk_nvfp4_scale, mk_nvfp4_values, mk_nvfp4_encode, .name = "nvfp4",
          .number = MOEKIT_NVFP4, .code = MK_U8, .block_weights = 2, .block_bytes = 1, .group = 16,
          .scale_types = MK_E4M3_TYPES, .features = MK_ENCODES, .global_range = 448 * 6)
