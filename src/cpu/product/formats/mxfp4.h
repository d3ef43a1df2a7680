/* MXFP4. Its scale is a power of two, and goes into the table that codes are looked up in. */
#ifndef MK_CPU_PRODUCT_FORMATS_MXFP4_H
#define MK_CPU_PRODUCT_FORMATS_MXFP4_H

#include "cpu/product/formats/scales.h"

static const uint8_t MK_RAISED_E2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
static const mk_nibble_table MK_E2M1_TABLE = {{MK_E2M1_VALUES}, 0, MK_RAISED_E2M1, 12, 0.5F};

MK_INLINE void mk_read_mxfp4_scales(const mk_lines *l, const mk_patch *p, mk_group_range g,
                                    mk_line_scales *target) {
    mk_read_groups(MK_E8M0, l, p, g, target);
}

MK_INLINE void mk_unpack_mxfp4(mk_step s, mk_unpacked *u) {
    // NOLINTNEXTLINE(clang-analyzer-core*): as for vf_of_groups
    mk_unpack_e2m1(s.codes, s.line->scales[s.groups.of_half[0]], u->e2m1);
}

MK_INLINE vf vf_from_mxfp4(mk_step s, const mk_unpacked *u, int v) {
    (void)s;
    return vf_from_e2m1(u->e2m1, v);
}

#define MK_MXFP4_DECODER(X)                                                                        \
    X(MK_FORMAT_MXFP4, mk_read_mxfp4_scales, mk_unpack_mxfp4, vf_from_mxfp4, .unit = 1,            \
      .to_bf16 = MK_FROM_NIBBLES, .nibbles = &MK_E2M1_TABLE)

#endif
