/* 4-bit codes. Byte i of a line holds code 2i in its low nibble, and code 2i + 1 in its high one.
 */
#ifndef MK_MATH_NIBBLES_H
#define MK_MATH_NIBBLES_H

#include "math/element.h"

enum { MK_INT4_ZERO = 8 }; /* the zero point, where none is stored */

MK_INLINE uint32_t mk_get_nibble(const char *line, int32_t index) {
    return (uint32_t)((const uint8_t *)line)[index >> 1] >> (index & 1) * 4 & 15;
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
