/* Reading a patch's scales where each line has a row of them. */
#ifndef MK_CPU_PRODUCT_FORMATS_SCALES_H
#define MK_CPU_PRODUCT_FORMATS_SCALES_H

#include "cpu/product/fetch.h"
#include "cpu/product/formats/lines.h"

typedef struct {
    int64_t first, count;
} mk_group_range;

MK_INLINE float mk_scale_at(mk_type type, const char *row, int64_t group) {
    if (type == MK_E4M3) return mk_decode_e4m3((uint8_t)row[group]);
    return type == MK_E8M0 ? mk_from_e8m0((uint8_t)row[group]) : mk_load_float(type, row, group);
}

MK_INLINE vf vf_load_scales(mk_type type, const char *row, int64_t group) {
    if (type != MK_E8M0) return vf_load(type, row, group);
    /* As in mk_from_e8m0, bytes 0 and 255 get a fraction bit. Only they are 0 or 1 after adding 1.
     */
    const vu bytes = vu_load_u8(row + group);
    return vf_from_bits(bytes << 23 | ((((bytes + 1) & 254) - 1) >> 31 << 22));
}

/* `type` is a float type, MK_E4M3 or MK_E8M0. The last vector overlaps the one before, so as to end
 * with the patch. */
MK_INLINE void mk_read_groups(mk_type type, const mk_lines *l, const mk_patch *p, mk_group_range g,
                              mk_line_scales *target) {
    const int64_t stride = l->scales.row_stride, last = g.count - MK_LANES;
    const char *row = l->scales.data + p->first_line * stride + g.first * mk_size(type);
    for (const mk_line_scales *end = target + p->lines; target < end; target++, row += stride) {
        mk_prefetch(row, 16 * stride);
        if (last < 0) {
            for (int64_t i = 0; i < g.count; i++) target->scales[i] = mk_scale_at(type, row, i);
            continue;
        }
        for (int64_t i = 0; i < last; i += MK_LANES)
            vf_store(MK_F32, (char *)target->scales, i, vf_load_scales(type, row, i));
        vf_store(MK_F32, (char *)target->scales, last, vf_load_scales(type, row, last));
    }
}

/* Of any float type or UE8M0. */
MK_INLINE void mk_read_any_groups(const mk_lines *l, const mk_patch *p, mk_group_range g,
                                  mk_line_scales *target) {
    if (mk_size(l->scales.type) == 1) {
        mk_read_groups(MK_E8M0, l, p, g, target);
    } else {
        MK_BY_FLOAT_TYPE(mk_read_groups, l->scales.type, l, p, g, target);
    }
}

#endif
