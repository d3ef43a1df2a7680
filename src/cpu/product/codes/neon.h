/* The words of portable.h for 64-bit Arm. Both kinds of code go through float16. */
#ifndef MK_CPU_PRODUCT_CODES_NEON_H
#define MK_CPU_PRODUCT_CODES_NEON_H

#include "cpu/simd.h"

#define MK_STEP 16

MK_INLINE void mk_widen_halves(uint16x8_t halves, int odd, vf step[4]) {
    step[odd] = vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(halves)));
    step[2 + odd] = vcvt_high_f32_f16(vreinterpretq_f16_u16(halves));
}

/* x86.h derives these bits. */
MK_INLINE void vf_decode_e4m3(const char *codes, vf step[4]) {
    const int8x8x2_t parts = vld2_s8((const int8_t *)codes);
    MK_UNROLL for (int odd = 0; odd < 2; odd++) {
        const uint16x8_t moved = vreinterpretq_u16_s16(vshll_n_s8(parts.val[odd], 7));
        mk_widen_halves(moved ^ ((moved + 128) & 0x4000), odd, step);
    }
}

MK_INLINE void vf_decode_e2m1(const char *codes, vf step[4]) {
    const uint8x16_t high_bytes = {0x00, 0x38, 0x3c, 0x3e, 0x40, 0x42, 0x44, 0x46,
                                   0x80, 0xb8, 0xbc, 0xbe, 0xc0, 0xc2, 0xc4, 0xc6};
    const uint8x8_t bytes = vld1_u8((const uint8_t *)codes);
    mk_widen_halves(vshll_n_u8(vqtbl1_u8(high_bytes, bytes & 15), 8), 0, step);
    mk_widen_halves(vshll_n_u8(vqtbl1_u8(high_bytes, bytes >> 4), 8), 1, step);
}

MK_INLINE vf vf_from_ints(vi x) { return vcvtq_f32_s32(x); }

#endif
