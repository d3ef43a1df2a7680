/* GGUF's MXFP4: a byte of exponent, and 16 bytes of E2M1 codes. As in ggml, no exponent is NaN. */
#ifndef MK_FORMATS_GGUF_MXFP4_H
#define MK_FORMATS_GGUF_MXFP4_H

#include "formats/strip.h"

/* Half the scale goes with twice the values, since 2^128 is no float32. */
MK_INLINE mk_affine mk_gguf_mxfp4_scale(mk_strip s) {
    const uint32_t exponent = mk_byte_at(s, 0);
    return mk_scaled_by(mk_from_bits(exponent < 2 ? 1U << 21 << exponent : (exponent - 1) << 23));
}

MK_KERNEL_INLINE mk_values mk_gguf_mxfp4_values(mk_strip s) {
    const mk_code_table values = {{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
    return mk_as_signed(mk_look_up(mk_half_bytes_at(s, 1), values));
}

#endif
MK_FORMAT(MK_FORMAT_GGUF_MXFP4, mk_gguf_mxfp4_scale, mk_gguf_mxfp4_values, mk_no_encoder,
          .name = "gguf_mxfp4", .number = MOEKIT_GGUF + 39, .code = MK_U8, .block_weights = 32,
          .block_bytes = 17, .group = 32)
