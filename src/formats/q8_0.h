/* GGUF's Q8_0: a float16 scale, and 32 int8 codes. */
#ifndef MK_FORMATS_Q8_0_H
#define MK_FORMATS_Q8_0_H

#include "formats/fitting.h"
#include "formats/strip.h"

MK_INLINE mk_affine mk_q8_0_scale(mk_strip s) { return mk_scaled_by(mk_f16_at(s, 0)); }

MK_KERNEL_INLINE mk_values mk_q8_0_values(mk_strip s) {
    return mk_as_signed(mk_bytes_at(s, 2 + MK_STRIP * s.index));
}

/* Scales a little above the least that fits round differently, and one of them usually better.
 * Codes leave out -128, which ggml's integer products do not expect. */
MK_INLINE void mk_q8_0_encode(mk_type type, const mk_group_to_encode *g) {
    const mk_fit_shape shape = {1, 32, -127, 127};
    mk_fit f;
    mk_begin_fit(&f, shape, type, g->values);
    const float largest = mk_from_bits((uint32_t)g->largest);
    f.scale_unit = mk_unit_at_least(largest / 126);
    if (mk_gives_up(&f, g, 34, 0)) return;
    f.scale_unit = 1;
    for (int trial = 0; trial < 4; trial++) {
        const mk_multiples tried = {{mk_unit_at_least(largest / (127 - (float)trial / 3))}, {0}};
        mk_try_fit(&f, shape, &tried);
    }
    mk_store_f16(g->codes, f.best.scales[0]);
    mk_fitted_codes(&f, shape, (int8_t *)g->codes + 2);
}

#endif
MK_FORMAT(MK_FORMAT_Q8_0, mk_q8_0_scale, mk_q8_0_values, mk_q8_0_encode, .name = "q8_0",
          .number = MOEKIT_GGUF + 8, .code = MK_U8, .block_weights = 32, .block_bytes = 34,
          .group = 32, .features = MK_ENCODES)
