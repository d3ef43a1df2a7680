/* One 8-bit or 4-bit float at a time. */
#ifndef MK_MATH_SMALL_FLOATS_H
#define MK_MATH_SMALL_FLOATS_H

#include "math/element.h"

MK_INLINE float mk_decode_e4m3(uint32_t code) {
    const uint32_t magnitude = code & 0x7f;
    const float value = magnitude == 0x7f ? NAN
                        : magnitude < 8   ? (float)magnitude * 0x1p-9F
                                          : mk_from_bits((magnitude << 20) + ((127 - 7) << 23));
    return mk_from_bits(mk_bits(value) | (code & 0x80) << 24);
}

/* Saturates, and rounds as mk_to_e4m3 does. */
MK_INLINE uint8_t mk_encode_e4m3(float value) {
    const float magnitude = fabsf(value) < 448 ? fabsf(value) : 448;
    const uint32_t least = (127 - 6) << 23,
                   power = (uint32_t)mk_max(mk_bits(magnitude) & 0x7f800000, least),
                   steps = mk_bits(magnitude + mk_from_bits(power + (20 << 23))) & 0x7f;
    return (uint8_t)(isnan(value) ? 0x7f
                                  : (steps + ((power - least) >> 20)) | mk_bits(value) >> 31 << 7);
}

/* Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 negates. From 1 on, the code's two
 * exponent bits and its fraction bit line up with float32's. */
MK_INLINE float mk_from_e2m1(uint32_t code) {
    const uint32_t magnitude = code & 7, half = (127 - 1) << 23;
    return mk_from_bits((code & 8) << 28 |
                        (magnitude < 2 ? magnitude * half : (magnitude << 22) + half));
}

/* Saturates. A tie goes to the even code, which is why > and >= take turns. */
MK_INLINE uint32_t mk_to_e2m1(float value) {
    const float a = fabsf(value);
    return mk_bits(value) >> 31 << 3 |
           (uint32_t)((a > 0.25F) + (a >= 0.75F) + (a > 1.25F) + (a >= 1.75F) + (a > 2.5F) +
                      (a >= 3.5F) + (a > 5));
}

#endif
