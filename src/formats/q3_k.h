/* GGUF's Q3_K: 32 bytes of third bits, 64 of 2-bit codes as in Q2_K, 12 with each strip's 6-bit
 * scale less 32, and their float16 unit. Codes are less 4. */
#ifndef MK_FORMATS_Q3_K_H
#define MK_FORMATS_Q3_K_H

#include "formats/q2_k.h"

MK_INLINE mk_affine mk_q3_k_scale(mk_strip s) {
    const uint32_t low = mk_byte_at(s, 96 + s.index % 8) >> s.index / 8 * 4 & 15,
                   high = mk_byte_at(s, 104 + s.index % 4) >> s.index / 4 * 2 & 3;
    return mk_scaled_by(mk_f16_at(s, 108) * (float)((int32_t)(low | high << 4) - 32));
}

MK_KERNEL_INLINE mk_values mk_q3_k_values(mk_strip s) {
    const mk_codes third = mk_field_at(s, s.index % 2 * MK_STRIP, s.index / 2, 1);
    return mk_as_centred(mk_quarter_bytes_at(s, 32) | third << 2, 4);
}

#endif
MK_FORMAT(MK_FORMAT_Q3_K, mk_q3_k_scale, mk_q3_k_values, mk_no_encoder, .name = "q3_k",
          .number = MOEKIT_GGUF + 11, .code = MK_U8, .block_weights = 256, .block_bytes = 110,
          .group = 16)
