/* A vector of the scales of neighbouring groups, as float32. */
#ifndef MK_CPU_PRODUCT_SCALES_H
#define MK_CPU_PRODUCT_SCALES_H

#include "cpu/simd.h"

/* `type` is a float type, MK_E4M3 or MK_E8M0. */
MK_INLINE vf vf_load_scales(mk_type type, const char *row, int64_t group) {
    if (type != MK_E8M0) return vf_load(type, row, group);
    /* As in mk_from_e8m0, bytes 0 and 255 get a fraction bit. Only they are 0 or 1 after adding 1.
     */
    const vu bytes = vu_load_u8(row + group);
    return vf_from_bits(bytes << 23 | ((((bytes + 1) & 254) - 1) >> 31 << 22));
}

#endif
