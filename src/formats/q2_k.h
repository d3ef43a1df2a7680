/* GGUF's Q2_K: 16 bytes with each strip's 4-bit scale and minimum, 64 bytes of 2-bit codes, and
 * the float16 units of scales and minima. */
#ifndef MK_FORMATS_Q2_K_H
#define MK_FORMATS_Q2_K_H

#include "formats/strip.h"

MK_INLINE mk_affine mk_q2_k_scale(mk_strip s) {
    const uint32_t both = mk_byte_at(s, s.index);
    return mk_affine_of(mk_f16_at(s, 80) * (float)(both & 15),
                        mk_f16_at(s, 82) * (float)(both >> 4), 0);
}

/* Each 128 weights have 32 bytes, and go through them four times. */
MK_KERNEL_INLINE mk_codes mk_quarter_bytes_at(mk_strip s, int32_t at) {
    return mk_field_at(s, at + s.index / 8 * 32 + s.index % 2 * MK_STRIP, s.index / 2 % 4 * 2, 2);
}

MK_KERNEL_INLINE mk_values mk_q2_k_values(mk_strip s) {
    return mk_as_unsigned(mk_quarter_bytes_at(s, 16));
}

#endif
MK_FORMAT(MK_FORMAT_Q2_K, mk_q2_k_scale, mk_q2_k_values, mk_no_encoder, .name = "q2_k",
          .number = MOEKIT_GGUF + 10, .code = MK_U8, .block_weights = 256, .block_bytes = 84,
          .group = 16, .features = MK_MINIMA)
