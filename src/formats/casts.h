/* Whole matrices to and from their codes, in the steps that back ends share out. To encode, a back
 * end calls mk_set_matrix_scale for each expert if there is one, and then mk_encode_group. */
#ifndef MK_FORMATS_CASTS_H
#define MK_FORMATS_CASTS_H

#include "core/product.h"

MK_INLINE bool mk_has_matrix_scale(const mk_weights *w) {
    return w->global_scales || (w->scales.data && w->scales.row_stride == 0);
}

MK_INLINE void mk_set_matrix_scale(const mk_weights *w, int64_t expert, int32_t largest) {
    if (w->global_scales) {
        const float scale = mk_magnitude_or_nan(largest) / mk_traits(w->format).global_range;
        w->global_scales[expert * w->global_stride] = scale == 0 ? 1 : scale;
    } else {
        const mk_scales row = mk_scale_row_of(w, expert, 0);
        mk_store_scale(&row, 0, mk_block_scale(&row, largest));
    }
}

MK_INLINE int32_t mk_groups_to_encode(const mk_weights *w) {
    return ((w->inputs - 1) >> w->group_shift) + 1;
}

/* `type` is that of the values. */
MK_INLINE void mk_encode_group(mk_type type, const mk_weight_cast_args *args, int64_t expert,
                               int32_t line, int32_t group) {
    const mk_weights *w = &args->codes;
    const int64_t first = (int64_t)group << w->group_shift;
    mk_group_to_encode g = {
        mk_line_of(&args->values, expert, line) + first * mk_size(type),
        (uint8_t *)mk_line_of(w, expert, line) + mk_code_bytes(w->format, first),
        (int32_t)mk_min(w->inputs - first, (int64_t)1 << w->group_shift),
        group,
        mk_traits(w->format).scale_types ? mk_scale_row_of(w, expert, line) : w->scales,
        mk_zero_points_of_line(w, expert, line),
        mk_global_scale(w, expert),
        0};
    for (int32_t i = 0; i < g.count; i++)
        g.largest = mk_larger_magnitude(g.largest, mk_load_float(type, g.values, i));
#define MK_FORMAT(name, scale, values, encode, ...)                                                \
    if (w->format == (name)) encode(type, &g);
#include "formats/list.h"
}

/* A thread's share of one strip of a line in memory. */
MK_KERNEL_INLINE void mk_dequantize_strip(const mk_weight_cast_args *args, int32_t expert,
                                          int32_t line, int32_t first) {
    const mk_weights *w = &args->codes;
    const mk_type type = mk_traits(args->values.format).code;
    float weights[MK_SHARE] = {0};
    mk_decode_weights(w, expert, line, first, weights);
    for (int j = 0; j < MK_SHARE; j++) {
        const int32_t at = first + mk_place_in_strip(j);
        if (at < mk_line_length(w))
            mk_store_float(type, mk_line_of(&args->values, expert, w->by_outputs ? at : line),
                           w->by_outputs ? line : at, weights[j] * mk_global_scale(w, expert));
    }
}

#endif
