/* FP8 block scales: their formula and their formats in memory. */
#ifndef MK_MATH_SCALES_H
#define MK_MATH_SCALES_H

#include "math/element.h"

enum { MK_BLOCK = 128 };

/* Type MK_F32, one UE8M0 byte (MK_U8, MK_E8M0) or four (MK_I32). All zeros when absent. */
typedef struct {
    char *data;
    int64_t blocks;
    int64_t row_stride, col_stride; /* bytes */
    mk_type type;
    bool power_of_two;
    float epsilon, most_multiplier; /* the latter is set for Paddle's formula */
} mk_scales;

/* `largest` is the greatest of the block's float32 bit patterns without their signs, so that NaN
 * and infinity come out on top. */
MK_INLINE float mk_block_scale(const mk_scales *scales, int32_t largest) {
    const int32_t floor = (int32_t)mk_bits(1e-4F);
    uint32_t bits = mk_bits(mk_from_bits((uint32_t)(largest > floor ? largest : floor)) / 448.0F);
    if (scales->power_of_two) bits = (bits + 0x7fffff) & 0x7f800000;
    return mk_from_bits(largest >= 0x7f800000 ? 0x7fffffff : bits);
}

/* Paddle's formula, where `largest` leaves NaN out. The scale is one over this. */
MK_INLINE float mk_block_multiplier(const mk_scales *scales, int32_t largest) {
    float bound = fmaxf(mk_from_bits((uint32_t)largest), scales->epsilon);
    float multiplier = bound == 0 ? 1 : 448.0F / bound;
    if (isinf(multiplier)) multiplier = scales->most_multiplier;
    return scales->power_of_two ? mk_from_bits(mk_bits(multiplier) & 0x7f800000) : multiplier;
}

MK_INLINE char *mk_scale_address(const mk_scales *scales, int64_t row, int64_t block) {
    char *start = scales->data + row * scales->row_stride;
    if (scales->type != MK_I32) return start + block * scales->col_stride;
    return start + (block >> 2) * scales->col_stride + (block & 3);
}

/* The extra bit turns exponent 0 into the subnormal 2^-127, and exponent 255 into NaN. */
MK_INLINE float mk_from_e8m0(uint32_t byte) {
    return mk_from_bits(byte << 23 | (byte == 0 || byte == 255 ? 1U << 22 : 0));
}

MK_INLINE float mk_get_scale(const mk_scales *scales, int64_t row, int64_t block) {
    const char *address = mk_scale_address(scales, row, block);
    if (scales->type == MK_F32) return *(const float *)address;
    return mk_from_e8m0(*(const uint8_t *)address);
}

MK_INLINE void mk_set_scale(const mk_scales *scales, int64_t row, int64_t block, float scale) {
    char *address = mk_scale_address(scales, row, block);
    if (scales->type == MK_F32) {
        *(float *)address = scale;
        return;
    }
    *(uint8_t *)address = (uint8_t)(mk_bits(scale) >> 23);
    if (scales->type == MK_I32 && block == scales->blocks - 1) {
        for (int spare = 1; spare + (block & 3) < 4; spare++) address[spare] = 0;
    }
}

#endif
