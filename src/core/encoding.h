/* From float weights to codes in groups, by the recipes of moekit/weights.h. A back end calls
 * mk_set_matrix_scale for each expert if the format has one, and then mk_encode_group for each
 * group. Include the lane vocabulary with one lane first. */
#ifndef MK_CORE_ENCODING_H
#define MK_CORE_ENCODING_H

#include "core/product.h"
#include "math/e4m3.h"

enum { MK_INFINITY_BITS = 0x7f800000 };

MK_INLINE const char *mk_line_of(const mk_weights *w, int64_t expert, int64_t line) {
    return w->data + expert * w->expert_stride + line * w->output_stride;
}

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

MK_INLINE uint8_t mk_encode_e4m3(float value) {
    return (uint8_t)(isnan(value) ? MK_E4M3_NAN : mk_to_e4m3(mk_between(value, -448, 448)));
}

/* Returns the scale as it was stored. */
MK_INLINE float mk_store_scale(mk_format format, const mk_scales *row, int32_t group, float scale) {
    if (format == MK_FORMAT_NVFP4) {
        ((uint8_t *)row->data)[group] = mk_encode_e4m3(scale);
    } else if (row->type == MK_F16 || row->type == MK_BF16) {
        mk_store_float(row->type, row->data, group, scale);
    } else {
        mk_set_scale(row, 0, group, scale);
    }
    return mk_scale_of_block(format, row, group);
}

MK_INLINE bool mk_has_matrix_scale(const mk_weights *w) {
    return w->global_scales || w->scales.row_stride == 0;
}

MK_INLINE void mk_set_matrix_scale(const mk_weights *w, int64_t expert, int32_t largest) {
    if (w->global_scales) {
        const float scale = mk_magnitude_or_nan(largest) / (448 * 6);
        w->global_scales[expert * w->global_stride] = scale == 0 ? 1 : scale;
    } else {
        const mk_scales row = mk_scales_of_line(w->format, w, expert, 0);
        mk_store_scale(w->format, &row, 0, mk_block_scale(&row, largest));
    }
}

/* Adding a quarter carries 1.75 and above into the exponent, from which 2 is then taken. */
MK_INLINE float mk_mxfp4_scale(int32_t largest) {
    if (largest >= MK_INFINITY_BITS) return NAN;
    return mk_from_bits((uint32_t)mk_max(((largest + (1 << 21)) >> 23) - 2, 0) << 23);
}

/* One group's weights, and where its results go. */
typedef struct {
    const char *values;
    uint8_t *codes;
    int32_t count, index;
    mk_scales scales; /* of its line */
    int32_t largest;
} mk_group_to_encode;

MK_INLINE void mk_encode_fp8(mk_type type, const mk_group_to_encode *g) {
    const float scale = g->scales.row_stride == 0
                            ? mk_scale_of_block(MK_FORMAT_FP8_GROUPS, &g->scales, 0)
                            : mk_store_scale(MK_FORMAT_FP8_GROUPS, &g->scales, g->index,
                                             mk_block_scale(&g->scales, g->largest)),
                multiplier = 1 / scale;
    for (int32_t i = 0; i < g->count; i++)
        g->codes[i] = mk_encode_e4m3(mk_load_float(type, g->values, i) * multiplier);
}

MK_INLINE void mk_encode_e2m1(mk_type type, const mk_group_to_encode *g, float step) {
    for (int64_t i = 0; i < g->count / 2; i++)
        g->codes[i] =
            (uint8_t)(mk_to_e2m1(mk_in_steps(mk_load_float(type, g->values, 2 * i), step)) |
                      mk_to_e2m1(mk_in_steps(mk_load_float(type, g->values, 2 * i + 1), step))
                          << 4);
}

MK_INLINE uint32_t mk_to_int4(float steps, float zero) {
    return (uint32_t)(int32_t)(mk_round_small(mk_between(steps, -zero, 15 - zero)) + zero);
}

MK_INLINE void mk_encode_int4(mk_type type, const mk_group_to_encode *g, uint8_t *zero_points) {
    float least = 0, most = 0, zero = MK_INT4_ZERO;
    for (int32_t i = 0; zero_points && i < g->count; i++) {
        const float value = mk_load_float(type, g->values, i);
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    const float largest = mk_magnitude_or_nan(g->largest),
                wanted = zero_points && !isnan(largest) ? most / 15 - least / 15 : largest / 7.5F,
                step = mk_store_scale(MK_FORMAT_INT4, &g->scales, g->index, wanted);
    if (zero_points) {
        zero_points[g->index] = (uint8_t)mk_to_int4(mk_in_steps(-least, step), 0);
        zero = zero_points[g->index];
    }
    for (int64_t i = 0; i < g->count / 2; i++)
        g->codes[i] =
            (uint8_t)(mk_to_int4(mk_in_steps(mk_load_float(type, g->values, 2 * i), step), zero) |
                      mk_to_int4(mk_in_steps(mk_load_float(type, g->values, 2 * i + 1), step), zero)
                          << 4);
}

/* `type` is that of the values. */
MK_INLINE void mk_encode_group(mk_type type, const mk_weight_cast_args *args, int64_t expert,
                               int32_t line, int32_t group) {
    const mk_weights *w = &args->codes;
    const int64_t first = (int64_t)group << w->group_shift;
    mk_group_to_encode g = {mk_line_of(&args->values, expert, line) + first * mk_size(type),
                            (uint8_t *)mk_line_of(w, expert, line) +
                                first * mk_traits(w->format).bits / 8,
                            (int32_t)mk_min(w->inputs - first, (int64_t)1 << w->group_shift),
                            group,
                            mk_scales_of_line(w->format, w, expert, line),
                            0};
    for (int32_t i = 0; i < g.count; i++)
        g.largest = mk_larger_magnitude(g.largest, mk_load_float(type, g.values, i));
    if (w->format == MK_FORMAT_FP8_GROUPS) {
        mk_encode_fp8(type, &g);
    } else if (w->format == MK_FORMAT_INT4) {
        mk_encode_int4(type, &g, mk_zero_points_of_line(w, expert, line));
    } else {
        const float global = mk_global_scale(w, expert),
                    wanted = w->format == MK_FORMAT_MXFP4
                                 ? mk_mxfp4_scale(g.largest)
                                 : mk_magnitude_or_nan(g.largest) / 6 / global;
        mk_encode_e2m1(type, &g, mk_store_scale(w->format, &g.scales, group, wanted) * global);
    }
}

#endif
