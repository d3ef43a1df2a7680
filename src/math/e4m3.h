/* FP8 codes, over the lane vocabulary. */
#ifndef MK_MATH_E4M3_H
#define MK_MATH_E4M3_H

#include "math/element.h"

enum { MK_E4M3_NAN = 0x7f, MK_E4M3_LEAST_NORMAL = (127 - 6) << 23 };

MK_INLINE vu mk_to_e4m3(vf x) {
    /* Adding 2^20 times the value's power of two rounds it to three fraction bits, and leaves the
     * count of e4m3 steps in the sum's low bits. */
    vf magnitude = vf_at_most(vf_abs(x), vf_set(448.0F));
    vu power = (vu)vi_max((vi)vf_bits(magnitude) & 0x7f800000, vi_set(MK_E4M3_LEAST_NORMAL));
    vu anchor = power + (20 << 23);
    vu steps = vf_bits(magnitude + vf_from_bits(anchor)) - anchor;
    vu code =
        (steps + ((power - (uint32_t)MK_E4M3_LEAST_NORMAL) >> 20)) | (vf_bits(x) >> 24 & 0x80);
    return (vu)vi_select(vf_is_nan(x), vi_set(MK_E4M3_NAN), (vi)code);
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
