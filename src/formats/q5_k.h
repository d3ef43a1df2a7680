/* GGUF's Q5_K: Q4_K with 32 bytes of fifth bits before the nibbles. */
#ifndef MK_FORMATS_Q5_K_H
#define MK_FORMATS_Q5_K_H

#include "formats/q4_k.h"

MK_KERNEL_INLINE mk_values mk_q5_k_values(mk_strip s) {
    const mk_codes fifth = mk_field_at(s, 16 + s.index % 2 * MK_STRIP, s.index / 2, 1);
    return mk_as_unsigned(mk_field_at(s, 48 + mk_q4_k_offset(s), mk_q4_k_shift(s), 4) | fifth << 4);
}

#endif
MK_FORMAT(MK_FORMAT_Q5_K, mk_q4_k_scale, mk_q5_k_values, mk_no_encoder, .name = "q5_k",
          .number = MOEKIT_GGUF + 13, .code = MK_U8, .block_weights = 256, .block_bytes = 176,
          .group = 32, .features = MK_MINIMA)
