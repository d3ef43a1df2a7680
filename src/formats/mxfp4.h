/* MXFP4: E2M1 codes, two a byte. A UE8M0 scale for each 32 lies apart. */
#ifndef MK_FORMATS_MXFP4_H
#define MK_FORMATS_MXFP4_H

#include "formats/encoding.h"
#include "formats/strip.h"

MK_INLINE mk_affine mk_mxfp4_scale(mk_strip s) {
    const uint8_t *row = (const uint8_t *)mk_scale_row_of(s.w, s.expert, s.line).data;
    return mk_scaled_by(mk_from_e8m0(row[s.first / 32]));
}

MK_KERNEL_INLINE mk_values mk_mxfp4_values(mk_strip s) { return mk_as_e2m1(mk_nibbles_at(s, 0)); }

/* Adding a quarter carries 1.75 and above into the exponent, from which 2 is then taken. */
MK_INLINE void mk_mxfp4_encode(mk_type type, const mk_group_to_encode *g) {
    const float scale =
        g->largest >= MK_INFINITY_BITS
            ? NAN
            : mk_from_bits((uint32_t)mk_max(((g->largest + (1 << 21)) >> 23) - 2, 0) << 23);
    mk_encode_e2m1(type, g, mk_store_scale(&g->scales, g->index, scale));
}

#endif
MK_FORMAT(MK_FORMAT_MXFP4, mk_mxfp4_scale, mk_mxfp4_values, mk_mxfp4_encode, .name = "mxfp4",
          .number = MOEKIT_MXFP4, .code = MK_U8, .block_weights = 2, .block_bytes = 1, .group = 32,
          .scale_types = MK_E8M0_TYPES, .features = MK_ENCODES)
