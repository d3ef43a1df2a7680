/* The scales and zero points of a patch of weights, whatever their type and shape. */
#include "cpu/product/scales.h"
#include "cpu/product/decode.h"

typedef struct {
    int64_t first, count;
} groups;

MK_INLINE float scale_at(mk_type type, const char *row, int64_t group) {
    if (type == MK_E4M3) return mk_decode_e4m3((uint8_t)row[group]);
    if (type != MK_E8M0) return mk_load_float(type, row, group);
    return mk_from_e8m0((uint8_t)row[group]);
}

/* The last vector overlaps the one before, so as to end with the patch. */
MK_INLINE void read_groups(mk_type type, const mk_lines *l, const mk_patch *p, groups g,
                           mk_line_scales *target) {
    const int64_t stride = l->scales.row_stride, last = g.count - MK_LANES;
    const char *row = l->scales.data + p->first_line * stride + g.first * mk_size(type);
    for (const mk_line_scales *end = target + p->lines; target < end; target++, row += stride) {
        mk_prefetch(row, 16 * stride);
        if (last < 0) {
            for (int64_t i = 0; i < g.count; i++) target->scales[i] = scale_at(type, row, i);
            continue;
        }
        for (int64_t i = 0; i < last; i += MK_LANES)
            vf_store(MK_F32, (char *)target->scales, i, vf_load_scales(type, row, i));
        vf_store(MK_F32, (char *)target->scales, last, vf_load_scales(type, row, last));
    }
}

static void read_tiles(const mk_lines *l, const mk_patch *p, groups g, mk_line_scales *target) {
    for (int64_t i = 0; i < p->lines; i++) {
        const int64_t band = (p->first_line + i) / MK_BLOCK;
        if (i && (p->first_line + i) % MK_BLOCK) {
            for (int64_t j = 0; j < g.count; j += MK_LANES)
                vf_store(MK_F32, (char *)target[i].scales, j,
                         vf_load(MK_F32, (const char *)target[i - 1].scales, j));
            continue;
        }
        for (int64_t j = 0; j < g.count; j++)
            target[i].scales[j] = l->crosses_scales ? mk_get_scale(&l->scales, g.first + j, band)
                                                    : mk_get_scale(&l->scales, band, g.first + j);
    }
}

static void read_zero_points(const mk_lines *l, int64_t line, groups g, float *target) {
    if (!l->zero_points) {
        for (int64_t i = 0; i <= g.count; i += MK_LANES)
            vf_store(MK_F32, (char *)target, i, vf_set(MK_INT4_ZERO));
        return;
    }
    const uint8_t *row = l->zero_points + line * l->zero_points_stride + g.first;
    int64_t i = 0;
    for (; i + MK_LANES <= g.count; i += MK_LANES)
        vf_store(MK_F32, (char *)target, i, vf_from_ints((vi)vu_load_u8(row + i)));
    for (; i < g.count; i++) target[i] = row[i];
    target[g.count] = 0;
}

void MK_SIMD(mk_read_scales)(const mk_lines *l, const mk_patch *patch, mk_line_scales *target) {
    if (!mk_is_packed(l->format)) return;
    const int64_t first = patch->first >> l->group_shift,
                  last = (mk_min(patch->first + patch->count, l->length) - 1) >> l->group_shift;
    const groups g = {first, last - first + 1};
    const mk_type type = l->scales.type;
    if (l->format == MK_FORMAT_FP8) {
        read_tiles(l, patch, g, target);
    } else if (l->format == MK_FORMAT_NVFP4) {
        read_groups(MK_E4M3, l, patch, g, target);
    } else if (mk_size(type) == 1) {
        read_groups(MK_E8M0, l, patch, g, target);
    } else {
        MK_BY_FLOAT_TYPE(read_groups, type, l, patch, g, target);
    }
    for (int64_t i = 0; i < patch->lines; i++) {
        target[i].scales[g.count] = 0; /* for a last step's half that is past the line's end */
        if (l->format == MK_FORMAT_INT4 && (l->zero_points || !l->knows_plain_zero))
            read_zero_points(l, patch->first_line + i, g, target[i].zero_points);
    }
}
