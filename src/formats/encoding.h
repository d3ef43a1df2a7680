/* The vocabulary that formats are encoded in. All of it gives the same bits on every back end. */
#ifndef MK_FORMATS_ENCODING_H
#define MK_FORMATS_ENCODING_H

#include "formats/matrix.h"
#include "math/small_floats.h"

enum { MK_INFINITY_BITS = 0x7f800000 };

/* One group's weights, or one block's where blocks hold their scales, and where the results go. */
typedef struct {
    const char *values;
    uint8_t *codes;
    int32_t count, index;
    mk_scales scales;     /* of its line */
    uint8_t *zero_points; /* likewise, or null */
    float global_scale;
    int32_t largest; /* as mk_larger_magnitude gives it */
} mk_group_to_encode;

MK_INLINE void mk_no_encoder(mk_type type, const mk_group_to_encode *g) { (void)type, (void)g; }

/* As mk_block_scale takes it. */
MK_INLINE int32_t mk_larger_magnitude(int32_t largest, float value) {
    const int32_t magnitude = (int32_t)(mk_bits(value) & INT32_MAX);
    return magnitude > largest ? magnitude : largest;
}

MK_INLINE float mk_magnitude_or_nan(int32_t largest) {
    return largest < MK_INFINITY_BITS ? mk_from_bits((uint32_t)largest) : NAN;
}

/* A scale of zero or NaN gets codes of zero. */
MK_INLINE float mk_in_steps(float value, float step) { return step > 0 ? value / step : 0; }

MK_INLINE float mk_between(float value, float least, float most) {
    return value < least ? least : value > most ? most : value;
}

/* To nearest even, for magnitudes below 2^22: float32 has no fraction bits at 1.5 * 2^23. */
MK_INLINE float mk_round_small(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

/* In any float type or UE8M0. Returns the scale as it was stored. */
MK_INLINE float mk_store_scale(const mk_scales *row, int32_t group, float scale) {
    if (mk_has_16_bits(row)) {
        mk_store_float(row->type, row->data, group, scale);
    } else {
        mk_set_scale(row, 0, group, scale);
    }
    return mk_scale_in_row(row, group);
}

MK_INLINE void mk_encode_e2m1(mk_type type, const mk_group_to_encode *g, float step) {
    for (int64_t i = 0; i < g->count / 2; i++)
        g->codes[i] =
            (uint8_t)(mk_to_e2m1(mk_in_steps(mk_load_float(type, g->values, 2 * i), step)) |
                      mk_to_e2m1(mk_in_steps(mk_load_float(type, g->values, 2 * i + 1), step))
                          << 4);
}

#endif
