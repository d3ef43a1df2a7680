/* The value of each scale byte, for decode.h. */
#include <math.h>
#include <stdint.h>

#define FOUR(f, i) f(i), f((i) + 1), f((i) + 2), f((i) + 3)
#define SIXTEEN(f, i) FOUR(f, i), FOUR(f, (i) + 4), FOUR(f, (i) + 8), FOUR(f, (i) + 12)
#define QUARTER(f, i)                                                                              \
    SIXTEEN(f, i), SIXTEEN(f, (i) + 16), SIXTEEN(f, (i) + 32), SIXTEEN(f, (i) + 48)
#define ALL_BYTES(f) QUARTER(f, 0), QUARTER(f, 64), QUARTER(f, 128), QUARTER(f, 192)

/* As mk_get_scale. */
#define E8M0(byte) ((uint32_t)(byte) << 23 | ((byte) % 255 ? 0 : 1U << 22))
const uint32_t mk_e8m0_bits[256] = {ALL_BYTES(E8M0)};

/* In units of 2^-10, a normal code is 8 + fraction shifted by its exponent. */
#define UNITS(byte) ((byte) % 128 < 8 ? (byte) % 8 * 2 : (8 + (byte) % 8) << ((byte) >> 3) % 16)
#define E4M3(byte) ((byte) % 128 == 127 ? NAN : (float)UNITS(byte) / ((byte) < 128 ? 1024 : -1024))
const float mk_e4m3_values[256] = {ALL_BYTES(E4M3)};
