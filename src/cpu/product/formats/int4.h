/* INT4, with or without zero points. */
#ifndef MK_CPU_PRODUCT_FORMATS_INT4_H
#define MK_CPU_PRODUCT_FORMATS_INT4_H

#include "cpu/product/formats/scales.h"

static const mk_nibble_table MK_INT4_TABLE = {
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, MK_INT4_ZERO, NULL, MK_INT4_ZERO, 1};

MK_INLINE void mk_read_zero_points(const mk_lines *l, int64_t line, mk_group_range g,
                                   float *target) {
    if (!l->zero_points) {
        for (int64_t i = 0; i <= g.count; i += MK_LANES)
            vf_store(MK_F32, (char *)target, i, vf_set(MK_INT4_ZERO));
        return;
    }
    const uint8_t *row = l->zero_points + line * l->weights->zero_points.line_stride + g.first;
    int64_t i = 0;
    for (; i + MK_LANES <= g.count; i += MK_LANES)
        vf_store(MK_F32, (char *)target, i, vf_from_ints((vi)vu_load_u8(row + i)));
    for (; i < g.count; i++) target[i] = row[i];
    target[g.count] = 0;
}

MK_INLINE void mk_read_int4_scales(const mk_lines *l, const mk_patch *p, mk_group_range g,
                                   mk_line_scales *target) {
    MK_BY_FLOAT_TYPE(mk_read_groups, l->scales.type, l, p, g, target);
    for (int64_t i = 0; (l->zero_points || !l->knows_plain_zero) && i < p->lines; i++)
        mk_read_zero_points(l, p->first_line + i, g, target[i].zero_points);
}

MK_INLINE void mk_unpack_int4(mk_step s, mk_unpacked *u) {
#if MK_LANES == 16
    const int64_t group = s.groups.of_half[0];
    if (s.groups.of_half[1] == group) {
        const vf values = vf_load(MK_F32, (const char *)MK_INT4_TABLE.values, 0);
        mk_look_up_nibbles(s.codes, (values - s.line->zero_points[group]) * s.line->scales[group],
                           u->weights);
        return;
    }
#endif
    MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
        const vu bytes = vu_load_u8(s.codes + v / 2 * MK_LANES);
        const vf value = vf_from_ints((vi)(v % 2 ? bytes >> 4 : bytes & 15));
        u->weights[v] = (value - vf_of_groups(s.line->zero_points, s.groups, v)) *
                        vf_of_groups(s.line->scales, s.groups, v);
    }
}

MK_INLINE vf vf_from_int4(mk_step s, const mk_unpacked *u, int v) {
    (void)s;
    return u->weights[v];
}

#define MK_INT4_DECODER(X)                                                                         \
    X(MK_FORMAT_INT4, mk_read_int4_scales, mk_unpack_int4, vf_from_int4, .unit = 1,                \
      .to_bf16 = MK_FROM_NIBBLES, .nibbles = &MK_INT4_TABLE)

#endif
