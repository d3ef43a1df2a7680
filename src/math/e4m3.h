/* FP8 codes, over the lane vocabulary. */
#ifndef MK_MATH_E4M3_H
#define MK_MATH_E4M3_H

#include "math/element.h"

enum { MK_E4M3_NAN = 0x7f, MK_E4M3_LEAST_NORMAL = (127 - 6) << 23 };

/* For |x| < 464, which is all that a block's own scale can give; so nothing has to saturate. */
MK_INLINE vu mk_to_e4m3(vf x) {
    /* Adding 2^20 times the value's power of two rounds it to three fraction bits, and leaves the
     * count of e4m3 steps in the sum's low bits. */
    vu power = (vu)vi_max((vi)vf_bits(x) & 0x7f800000, vi_set(MK_E4M3_LEAST_NORMAL));
    vu sum = vf_bits(vf_abs(x) + vf_from_bits(power + (20 << 23)));
    return ((sum + (power >> 20) - (MK_E4M3_LEAST_NORMAL >> 20)) & 0x7f) | (vf_bits(x) >> 31 << 7);
}

MK_INLINE vf mk_from_e4m3(vu code) {
    vi magnitude = (vi)(code & 0x7f);
    vf as_normal = vf_from_bits((vu)(magnitude << 20) + ((127 - 7) << 23));
    /* Read as normal, a subnormal code m is 2^-7 (1 + m/8); it stands for 2^-6 m/8. */
    vf value =
        vf_select(magnitude < 8, vf_fma(as_normal, vf_set(2.0F), vf_set(-0x1p-6F)), as_normal);
    value = vf_select(magnitude == (int32_t)MK_E4M3_NAN, vf_set(NAN), value);
    return vf_from_bits(vf_bits(value) | (code & 0x80) << 24);
}

#endif
