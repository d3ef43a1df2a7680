/* GGUF's Q5_1: a float16 scale and what is added, 32 fifth bits, and 16 bytes of nibbles. */
#ifndef MK_FORMATS_Q5_1_H
#define MK_FORMATS_Q5_1_H

#include "formats/strip.h"

MK_INLINE mk_affine mk_q5_1_scale(mk_strip s) {
    return mk_affine_of(mk_f16_at(s, 0), -mk_f16_at(s, 2), 0);
}

MK_KERNEL_INLINE mk_values mk_q5_1_values(mk_strip s) {
    return mk_as_unsigned(mk_half_bytes_at(s, 8) | mk_flags_at(s, 4 + 2 * s.index) << 4);
}

#endif
MK_FORMAT(MK_FORMAT_Q5_1, mk_q5_1_scale, mk_q5_1_values, mk_no_encoder, .name = "q5_1",
          .number = MOEKIT_GGUF + 7, .code = MK_U8, .block_weights = 32, .block_bytes = 24,
          .group = 32, .features = MK_MINIMA)
