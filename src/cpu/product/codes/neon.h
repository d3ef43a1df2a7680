/* The words of portable.h for 64-bit Arm. */
#ifndef MK_CPU_PRODUCT_CODES_NEON_H
#define MK_CPU_PRODUCT_CODES_NEON_H

#include "cpu/product/codes/table.h"
#include "cpu/simd.h"

#define MK_STEP 16

typedef uint16x8_t mk_e4m3_part; /* float16 */
typedef uint16x8_t mk_e2m1_part; /* bfloat16 */

/* x86.h derives these bits. */
MK_INLINE void mk_unpack_e4m3(const char *codes, mk_e4m3_part parts[2]) {
    const int8x8x2_t bytes = vld2_s8((const int8_t *)codes);
    MK_UNROLL for (int odd = 0; odd < 2; odd++) {
        const uint16x8_t moved = vreinterpretq_u16_s16(vshll_n_s8(bytes.val[odd], 7));
        parts[odd] = moved ^ ((moved + 128) & 0x4000);
    }
}

MK_INLINE vf vf_from_e4m3(const mk_e4m3_part parts[2], int v) {
    const float16x8_t halves = vreinterpretq_f16_u16(parts[v % 2]);
    return v < 2 ? vcvt_f32_f16(vget_low_f16(halves)) : vcvt_high_f32_f16(halves);
}

MK_INLINE void mk_unpack_e2m1(const char *codes, float power, mk_e2m1_part parts[2]) {
    const mk_e2m1_values *values = &mk_scaled_e2m1[mk_bits(power) >> 23];
    const uint8x8_t bytes = vld1_u8((const uint8_t *)codes);
    const uint8x16_t nibbles = vcombine_u8(bytes & 15, bytes >> 4),
                     low = vqtbl1q_u8(vld1q_u8(values->low_bytes), nibbles),
                     high = vqtbl1q_u8(vld1q_u8(values->high_bytes), nibbles);
    parts[0] = vreinterpretq_u16_u8(vzip1q_u8(low, high));
    parts[1] = vreinterpretq_u16_u8(vzip2q_u8(low, high));
}

MK_INLINE vf vf_from_e2m1(const mk_e2m1_part parts[2], int v) {
    return vf_from_bits(v < 2 ? vshll_n_u16(vget_low_u16(parts[v]), 16)
                              : vshll_high_n_u16(parts[v - 2], 16));
}

/* Nothing is saved here by leaving NaN to the caller, as x86.h does. */
typedef char mk_e4m3_watch;
#define mk_unpack_finite_e4m3(codes, parts, watch) mk_unpack_e4m3(codes, parts)
#define mk_saw_nan(watch) ((void)(watch), false)

#endif
