/* GGUF's IQ4_XS: a float16 unit; a 6-bit scale less 32 for each group of 32, as 2 bytes of top bits
 * and 4 of nibbles; and each group's 16 bytes as in IQ4_NL. */
#ifndef MK_FORMATS_IQ4_XS_H
#define MK_FORMATS_IQ4_XS_H

#include "formats/iq4_nl.h"

MK_INLINE mk_affine mk_iq4_xs_scale(mk_strip s) {
    const int32_t group = s.index / 2;
    const uint32_t low = mk_byte_at(s, 4 + group / 2) >> group % 2 * 4 & 15,
                   high = mk_two_bytes_at(s, 2) >> 2 * group & 3;
    return mk_scaled_by(mk_f16_at(s, 0) * (float)((int32_t)(low | high << 4) - 32));
}

MK_KERNEL_INLINE mk_values mk_iq4_xs_values(mk_strip s) {
    return mk_iq4_values_at(s, 8 + s.index / 2 * 16);
}

#endif
MK_FORMAT(MK_FORMAT_IQ4_XS, mk_iq4_xs_scale, mk_iq4_xs_values, mk_no_encoder, .name = "iq4_xs",
          .number = MOEKIT_GGUF + 23, .code = MK_U8, .block_weights = 256, .block_bytes = 136,
          .group = 32)
