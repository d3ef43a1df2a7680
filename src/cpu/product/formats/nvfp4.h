/* NVFP4: MXFP4's codes under e4m3 scales. */
#ifndef MK_CPU_PRODUCT_FORMATS_NVFP4_H
#define MK_CPU_PRODUCT_FORMATS_NVFP4_H

#include "cpu/product/formats/mxfp4.h"

MK_INLINE void mk_read_nvfp4_scales(const mk_lines *l, const mk_patch *p, mk_group_range g,
                                    mk_line_scales *target) {
    mk_read_groups(MK_E4M3, l, p, g, target);
}

MK_INLINE void mk_unpack_nvfp4(mk_step s, mk_unpacked *u) { mk_unpack_e2m1(s.codes, 1, u->e2m1); }

MK_INLINE vf vf_from_nvfp4(mk_step s, const mk_unpacked *u, int v) {
    return vf_from_e2m1(u->e2m1, v) * vf_of_groups(s.line->scales, s.groups, v);
}

#define MK_NVFP4_DECODER(X)                                                                        \
    X(MK_FORMAT_NVFP4, mk_read_nvfp4_scales, mk_unpack_nvfp4, vf_from_nvfp4, .unit = 1,            \
      .to_bf16 = MK_FROM_NIBBLES, .nibbles = &MK_E2M1_TABLE)

#endif
