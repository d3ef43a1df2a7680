/* GGUF's Q4_0: a float16 scale, and 16 bytes of nibbles less 8. */
#ifndef MK_FORMATS_Q4_0_H
#define MK_FORMATS_Q4_0_H

#include "formats/strip.h"

MK_INLINE mk_affine mk_q4_0_scale(mk_strip s) { return mk_scaled_by(mk_f16_at(s, 0)); }

MK_KERNEL_INLINE mk_values mk_q4_0_values(mk_strip s) {
    return mk_as_centred(mk_half_bytes_at(s, 2), 8);
}

#endif
MK_FORMAT(MK_FORMAT_Q4_0, mk_q4_0_scale, mk_q4_0_values, mk_no_encoder, .name = "q4_0",
          .number = MOEKIT_GGUF + 2, .code = MK_U8, .block_weights = 32, .block_bytes = 18,
          .group = 32)
