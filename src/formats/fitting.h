/* Searching for the scales of a GGUF block. Each group tries whole multiples of the block's float16
 * units, and keeps those with the least squared error. Groups lie side by side, so that compilers
 * vectorise across them and no sum changes its order. */
#ifndef MK_FORMATS_FITTING_H
#define MK_FORMATS_FITTING_H

#include "formats/encoding.h"

enum { MK_MOST_FITTED = 256, MK_MOST_FITS = 16 };

/* What the format fixes, so that callers can make it constant. */
typedef struct {
    int32_t groups, length;
    float least_code, most_code;
} mk_fit_shape;

/* A group's weights are code * scale * scale_unit - minimum * minimum_unit. */
typedef struct {
    float scales[MK_MOST_FITS], minima[MK_MOST_FITS];
} mk_multiples;

typedef struct {
    float weights[MK_MOST_FITTED];                 /* weight i of group g at i * groups + g */
    float least[MK_MOST_FITS], most[MK_MOST_FITS]; /* with 0 between them */
    float scale_unit, minimum_unit;
    mk_multiples best;
    float errors[MK_MOST_FITS];
} mk_fit;

MK_INLINE void mk_begin_fit(mk_fit *f, mk_fit_shape shape, mk_type type, const char *values) {
    memset(f, 0, sizeof *f);
    for (int32_t g = 0; g < shape.groups; g++) {
        f->errors[g] = INFINITY;
        for (int32_t i = 0; i < shape.length; i++) {
            const float weight = mk_load_float(type, values, g * shape.length + i);
            f->weights[i * shape.groups + g] = weight;
            f->least[g] = weight < f->least[g] ? weight : f->least[g];
            f->most[g] = weight > f->most[g] ? weight : f->most[g];
        }
    }
}

/* Rounds up, so that a tiny unit does not vanish. */
MK_INLINE float mk_unit_at_least(float wanted) {
    const uint16_t bits = mk_to_f16(wanted);
    return mk_from_f16((uint16_t)(bits + (mk_from_f16(bits) < wanted)));
}

/* Without volatile, ptxas takes a byte of a fresh float16 by converting its value (F2I.U8.F16). */
MK_INLINE void mk_store_f16(uint8_t *bytes, float value) {
    const volatile uint16_t bits = mk_to_f16(value);
    bytes[0] = (uint8_t)bits;
    bytes[1] = (uint8_t)(bits >> 8);
}

/* A block that float16 cannot scale decodes as NaN, like one that is not finite. */
MK_INLINE bool mk_gives_up(const mk_fit *f, const mk_group_to_encode *g, size_t block_bytes,
                           int32_t unit_at) {
    memset(g->codes, 0, block_bytes);
    if (g->largest < MK_INFINITY_BITS && f->scale_unit + f->minimum_unit < INFINITY) return false;
    mk_store_f16(g->codes + unit_at, NAN);
    return true;
}

MK_INLINE float mk_inverse_or_zero(float step) { return step != 0 ? 1 / step : 0; }

MK_INLINE float mk_nearest(float value, float least, float most) {
    return mk_round_small(mk_between(value, least, most));
}

MK_INLINE void mk_try_fit(mk_fit *f, mk_fit_shape shape, const mk_multiples *tried) {
    float steps[MK_MOST_FITS], inverses[MK_MOST_FITS], minima[MK_MOST_FITS], errors[MK_MOST_FITS];
    for (int32_t g = 0; g < shape.groups; g++) {
        steps[g] = tried->scales[g] * f->scale_unit;
        inverses[g] = mk_inverse_or_zero(steps[g]);
        minima[g] = tried->minima[g] * f->minimum_unit;
        errors[g] = 0;
    }
    for (int32_t i = 0; i < shape.length; i++) {
        for (int32_t g = 0; g < shape.groups; g++) {
            const float raised = f->weights[i * shape.groups + g] + minima[g],
                        code = mk_nearest(raised * inverses[g], shape.least_code, shape.most_code),
                        error = raised - code * steps[g];
            errors[g] += error * error;
        }
    }
    for (int32_t g = 0; g < shape.groups; g++) {
        if (!(errors[g] < f->errors[g])) continue;
        f->errors[g] = errors[g];
        f->best.scales[g] = tried->scales[g];
        f->best.minima[g] = tried->minima[g];
    }
}

/* All the block's codes, in their order. */
MK_INLINE void mk_fitted_codes(const mk_fit *f, mk_fit_shape shape, int8_t *codes) {
    for (int32_t g = 0; g < shape.groups; g++) {
        const float inverse = mk_inverse_or_zero(f->best.scales[g] * f->scale_unit),
                    minimum = f->best.minima[g] * f->minimum_unit;
        for (int32_t i = 0; i < shape.length; i++)
            codes[g * shape.length + i] =
                (int8_t)mk_nearest((f->weights[i * shape.groups + g] + minimum) * inverse,
                                   shape.least_code, shape.most_code);
    }
}

#endif
