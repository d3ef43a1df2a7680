/* INT4: codes of 0 to 15, two a byte. Float scales for groups, and any zero points, lie apart. */
#ifndef MK_FORMATS_INT4_H
#define MK_FORMATS_INT4_H

#include "formats/encoding.h"
#include "formats/strip.h"

enum { MK_INT4_ZERO = 8 }; /* the zero point, where none is stored */

MK_INLINE int32_t mk_int4_zero_point(const mk_weights *w, int64_t expert, int32_t line,
                                     int32_t at) {
    const uint8_t *zeros = mk_zero_points_of_line(w, expert, line);
    return zeros ? zeros[at >> w->group_shift] : MK_INT4_ZERO;
}

MK_INLINE mk_affine mk_int4_scale(mk_strip s) {
    return mk_affine_of(mk_scale_of_group(s), 0,
                        (float)mk_int4_zero_point(s.w, s.expert, s.line, s.first));
}

MK_KERNEL_INLINE mk_values mk_int4_values(mk_strip s) {
    return mk_as_centred(mk_nibbles_at(s, 0), 0);
}

MK_INLINE uint32_t mk_to_int4(float steps, float zero) {
    return (uint32_t)(int32_t)(mk_round_small(mk_between(steps, -zero, 15 - zero)) + zero);
}

MK_INLINE void mk_int4_encode(mk_type type, const mk_group_to_encode *g) {
    float least = 0, most = 0, zero = MK_INT4_ZERO;
    for (int32_t i = 0; g->zero_points && i < g->count; i++) {
        const float value = mk_load_float(type, g->values, i);
        least = value < least ? value : least;
        most = value > most ? value : most;
    }
    const float largest = mk_magnitude_or_nan(g->largest),
                wanted =
                    g->zero_points && !isnan(largest) ? most / 15 - least / 15 : largest / 7.5F,
                step = mk_store_scale(&g->scales, g->index, wanted);
    if (g->zero_points) {
        g->zero_points[g->index] = (uint8_t)mk_to_int4(mk_in_steps(-least, step), 0);
        zero = g->zero_points[g->index];
    }
    for (int64_t i = 0; i < g->count / 2; i++)
        g->codes[i] =
            (uint8_t)(mk_to_int4(mk_in_steps(mk_load_float(type, g->values, 2 * i), step), zero) |
                      mk_to_int4(mk_in_steps(mk_load_float(type, g->values, 2 * i + 1), step), zero)
                          << 4);
}

#endif
MK_FORMAT(MK_FORMAT_INT4, mk_int4_scale, mk_int4_values, mk_int4_encode, .name = "int4",
          .number = MOEKIT_INT4, .code = MK_U8, .block_weights = 2, .block_bytes = 1,
          .scale_types = MK_FLOAT_TYPES, .features = MK_ZERO_POINTS | MK_ENCODES)
