/* GGUF's Q5_0: a float16 scale, 32 fifth bits, and 16 bytes of nibbles. Codes are less 16. */
#ifndef MK_FORMATS_Q5_0_H
#define MK_FORMATS_Q5_0_H

#include "formats/strip.h"

MK_INLINE mk_affine mk_q5_0_scale(mk_strip s) { return mk_scaled_by(mk_f16_at(s, 0)); }

MK_KERNEL_INLINE mk_values mk_q5_0_values(mk_strip s) {
    return mk_as_centred(mk_half_bytes_at(s, 6) | mk_flags_at(s, 2 + 2 * s.index) << 4, 16);
}

#endif
MK_FORMAT(MK_FORMAT_Q5_0, mk_q5_0_scale, mk_q5_0_values, mk_no_encoder, .name = "q5_0",
          .number = MOEKIT_GGUF + 6, .code = MK_U8, .block_weights = 32, .block_bytes = 22,
          .group = 32)
