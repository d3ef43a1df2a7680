/* GGUF's Q4_K: the float16 units of scales and minima, 12 bytes with a 6-bit scale and minimum for
 * each group of 32, and 128 bytes of nibbles.
 *
 *     bytes       low bits                          high bits
 *     4 to 7      six: scales 0 to 3                two: the top of scales 4 to 7
 *     8 to 11     six: minima 0 to 3                two: the top of minima 4 to 7
 *     12 to 15    four: the rest of scales 4 to 7   four: the rest of minima 4 to 7 */
#ifndef MK_FORMATS_Q4_K_H
#define MK_FORMATS_Q4_K_H

#include "formats/fitting.h"
#include "formats/strip.h"

/* Two groups are unpacked at once, which a caller that has both then does only once. */
MK_INLINE mk_affine mk_q4_k_scale(mk_strip s) {
    const int32_t at = s.index / 4 % 2 * 2, shift = s.index / 2 % 2 * 8;
    const uint32_t low = mk_two_bytes_at(s, 4 + at) | mk_two_bytes_at(s, 8 + at) << 16,
                   rests = mk_two_bytes_at(s, 12 + at),
                   both = s.index < 8
                              ? low & 0x3f3f3f3f
                              : (low >> 2 & 0x30303030) | ((rests | rests << 12) & 0x0f0f0f0f);
    return mk_affine_of(mk_f16_at(s, 0) * (float)(both >> shift & 63),
                        mk_f16_at(s, 2) * (float)(both >> (16 + shift) & 63), 0);
}

/* Two groups share 32 bytes. */
MK_INLINE int32_t mk_q4_k_offset(mk_strip s) { return s.index / 4 * 32 + s.index % 2 * MK_STRIP; }
MK_INLINE int32_t mk_q4_k_shift(mk_strip s) { return s.index / 2 % 2 * 4; }

MK_KERNEL_INLINE mk_values mk_q4_k_values(mk_strip s) {
    return mk_field_values(s, 16 + mk_q4_k_offset(s), mk_q4_k_shift(s), 4);
}

/* Tries scales about the one that spans a group, each with minima about the one that centres it. */
MK_INLINE void mk_q4_k_search(mk_fit *f, mk_fit_shape shape) {
    const float per_scale = mk_inverse_or_zero(15 * f->scale_unit),
                per_minimum = mk_inverse_or_zero(f->minimum_unit);
    for (int finer = -1; finer <= 4; finer++) {
        for (int shift = -2; shift <= 2; shift++) {
            mk_multiples tried;
            for (int32_t g = 0; g < shape.groups; g++) {
                const float scale = mk_nearest(
                                (f->most[g] - f->least[g]) * per_scale - (float)finer, 0, 63),
                            centring =
                                7.5F * scale * f->scale_unit - (f->most[g] + f->least[g]) / 2;
                tried.scales[g] = scale;
                tried.minima[g] = mk_nearest(centring * per_minimum + (float)shift, 0, 63);
            }
            mk_try_fit(f, shape, &tried);
        }
    }
}

MK_INLINE void mk_q4_k_encode(mk_type type, const mk_group_to_encode *g) {
    const mk_fit_shape shape = {8, 32, 0, 15};
    mk_fit f;
    mk_begin_fit(&f, shape, type, g->values);
    float widest = 0, deepest = 0;
    for (int i = 0; i < shape.groups; i++) {
        widest = fmaxf(widest, f.most[i] - f.least[i]);
        deepest = fmaxf(deepest, 0 - f.least[i]);
    }
    f.scale_unit = mk_unit_at_least(widest / (15 * 63));
    f.minimum_unit = mk_unit_at_least(deepest / 63);
    if (mk_gives_up(&f, g, 144, 0)) return;
    mk_q4_k_search(&f, shape);
    int8_t codes[256];
    mk_fitted_codes(&f, shape, codes);
    mk_store_f16(g->codes, f.scale_unit);
    mk_store_f16(g->codes + 2, f.minimum_unit);
    for (int i = 0; i < 4; i++) {
        const int scale = (int)f.best.scales[4 + i], minimum = (int)f.best.minima[4 + i];
        g->codes[4 + i] = (uint8_t)((int)f.best.scales[i] | scale >> 4 << 6);
        g->codes[8 + i] = (uint8_t)((int)f.best.minima[i] | minimum >> 4 << 6);
        g->codes[12 + i] = (uint8_t)((scale & 15) | (minimum & 15) << 4);
    }
    for (int i = 0; i < 128; i++)
        g->codes[16 + i] = (uint8_t)(codes[i + i / 32 * 32] | codes[i + i / 32 * 32 + 32] << 4);
}

#endif
MK_FORMAT(MK_FORMAT_Q4_K, mk_q4_k_scale, mk_q4_k_values, mk_q4_k_encode, .name = "q4_k",
          .number = MOEKIT_GGUF + 12, .code = MK_U8, .block_weights = 256, .block_bytes = 144,
          .group = 32, .features = MK_MINIMA | MK_ENCODES)
