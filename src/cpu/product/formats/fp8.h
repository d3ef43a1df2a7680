/* FP8, with scales for tiles or for groups. */
#ifndef MK_CPU_PRODUCT_FORMATS_FP8_H
#define MK_CPU_PRODUCT_FORMATS_FP8_H

#include "cpu/product/formats/scales.h"

MK_INLINE void mk_read_tiles(const mk_lines *l, const mk_patch *p, mk_group_range g,
                             mk_line_scales *target) {
    const bool crosses = l->weights->by_outputs != l->weights->scales_by_outputs;
    for (int64_t i = 0; i < p->lines; i++) {
        const int64_t row = (p->first_line + i) / MK_BLOCK;
        if (i && (p->first_line + i) % MK_BLOCK) {
            for (int64_t j = 0; j < g.count; j += MK_LANES)
                vf_store(MK_F32, (char *)target[i].scales, j,
                         vf_load(MK_F32, (const char *)target[i - 1].scales, j));
            continue;
        }
        for (int64_t j = 0; j < g.count; j++)
            target[i].scales[j] = crosses ? mk_get_scale(&l->scales, g.first + j, row)
                                          : mk_get_scale(&l->scales, row, g.first + j);
    }
}

/* In a walk from line `start` on, whether the `count` lines before these had the same scales, as
 * most do in a tile. */
MK_INLINE bool mk_repeats_scales(const mk_lines *l, int64_t start, int64_t first_line, int count) {
    return l->format == MK_FORMAT_FP8 && l->length <= MK_LONGEST_PATCH && first_line > start &&
           (first_line - count) / MK_BLOCK == (first_line + count - 1) / MK_BLOCK;
}

/* Then a scale costs least on the sums over MK_BLOCK inputs. */
MK_INLINE bool mk_has_long_fp8_groups(const mk_weights *w) {
    return (w->format == MK_FORMAT_FP8 || w->format == MK_FORMAT_FP8_GROUPS) && !w->by_outputs &&
           1 << w->group_shift >= MK_BLOCK;
}

MK_INLINE void mk_unpack_fp8(mk_step s, mk_unpacked *u) { mk_unpack_e4m3(s.codes, u->e4m3); }

MK_INLINE vf vf_from_fp8(mk_step s, const mk_unpacked *u, int v) {
    return vf_from_e4m3(u->e4m3, v) * vf_of_groups(s.line->scales, s.groups, v);
}

#define MK_FP8_DECODERS(X)                                                                         \
    X(MK_FORMAT_FP8, mk_read_tiles, mk_unpack_fp8, vf_from_fp8, .unit = 256,                       \
      .to_bf16 = MK_FROM_E4M3)                                                                     \
    X(MK_FORMAT_FP8_GROUPS, mk_read_any_groups, mk_unpack_fp8, vf_from_fp8, .unit = 256,           \
      .to_bf16 = MK_FROM_E4M3)

#endif
