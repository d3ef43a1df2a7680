/* GGUF's IQ4_NL: a float16 scale, and 16 bytes of nibbles that each pick one of 16 values. */
#ifndef MK_FORMATS_IQ4_NL_H
#define MK_FORMATS_IQ4_NL_H

#include "formats/strip.h"

MK_INLINE mk_affine mk_iq4_nl_scale(mk_strip s) { return mk_scaled_by(mk_f16_at(s, 0)); }

MK_KERNEL_INLINE mk_values mk_iq4_values_at(mk_strip s, int32_t at) {
    const mk_code_table values = {
        {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
    return mk_as_signed(mk_look_up(mk_half_bytes_at(s, at), values));
}

MK_KERNEL_INLINE mk_values mk_iq4_nl_values(mk_strip s) { return mk_iq4_values_at(s, 2); }

#endif
MK_FORMAT(MK_FORMAT_IQ4_NL, mk_iq4_nl_scale, mk_iq4_nl_values, mk_no_encoder, .name = "iq4_nl",
          .number = MOEKIT_GGUF + 20, .code = MK_U8, .block_weights = 32, .block_bytes = 18,
          .group = 32)
