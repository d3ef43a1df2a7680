/* GGUF's Q6_K: 128 bytes of nibbles, 64 of top bits as Q2_K has its codes, each strip's int8 scale,
 * and their float16 unit. Codes are less 32. */
#ifndef MK_FORMATS_Q6_K_H
#define MK_FORMATS_Q6_K_H

#include "formats/fitting.h"
#include "formats/q2_k.h"

MK_INLINE mk_affine mk_q6_k_scale(mk_strip s) {
    return mk_scaled_by(mk_f16_at(s, 208) * (float)(int8_t)mk_byte_at(s, 192 + s.index));
}

/* Each 128 weights have 64 bytes of nibbles, and go through them twice. */
MK_KERNEL_INLINE mk_values mk_q6_k_values(mk_strip s) {
    const mk_codes low =
        mk_field_at(s, s.index / 8 * 64 + s.index % 4 * MK_STRIP, s.index / 4 % 2 * 4, 4);
    return mk_as_centred(low | mk_quarter_bytes_at(s, 128) << 4, 32);
}

/* Tries scales about the one that gives a strip's largest weight the code -32. */
MK_INLINE void mk_q6_k_encode(mk_type type, const mk_group_to_encode *g) {
    const mk_fit_shape shape = {16, 16, -32, 31};
    mk_fit f;
    mk_begin_fit(&f, shape, type, g->values);
    f.scale_unit = mk_unit_at_least(mk_from_bits((uint32_t)g->largest) / (32 * 123));
    if (mk_gives_up(&f, g, 210, 208)) return;
    const float per_scale = mk_inverse_or_zero(-32 * f.scale_unit);
    for (int coarser = -2; coarser <= 9; coarser++) {
        mk_multiples tried = {{0}, {0}};
        for (int i = 0; i < shape.groups; i++) {
            const float scale = (f.most[i] > -f.least[i] ? f.most[i] : f.least[i]) * per_scale;
            tried.scales[i] =
                mk_nearest(scale + (float)(scale < 0 ? -coarser : coarser), -128, 127);
        }
        mk_try_fit(&f, shape, &tried);
    }
    int8_t codes[256];
    mk_fitted_codes(&f, shape, codes);
    for (int i = 0; i < 256; i++) {
        const int code = codes[i] + 32;
        g->codes[i / 128 * 64 + i % 64] |= (uint8_t)((code & 15) << i / 64 % 2 * 4);
        g->codes[128 + i / 128 * 32 + i % 32] |= (uint8_t)(code >> 4 << i / 32 % 4 * 2);
    }
    for (int i = 0; i < shape.groups; i++) g->codes[192 + i] = (uint8_t)(int8_t)f.best.scales[i];
    mk_store_f16(g->codes + 208, f.scale_unit);
}

#endif
MK_FORMAT(MK_FORMAT_Q6_K, mk_q6_k_scale, mk_q6_k_values, mk_q6_k_encode, .name = "q6_k",
          .number = MOEKIT_GGUF + 14, .code = MK_U8, .block_weights = 256, .block_bytes = 210,
          .group = 16, .features = MK_ENCODES)
