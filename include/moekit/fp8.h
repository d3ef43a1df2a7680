/* Block-scaled FP8.
 *
 * Codes are e4m3fn (or uint8 holding those bits). Each run of 128 along a row has a scale; the last
 * run may be short, so a row has B = ceil(H / 128) scales. In float32,
 *
 *     scale = max(largest magnitude, 1e-4) / 448
 *     code  = x * (1 / scale), rounded to nearest even, saturating
 *
 * A block that holds a NaN or an infinity gets a NaN scale and NaN codes (0x7f) throughout.
 *
 * The scales' dtype gives their format:
 *
 *     float32       [T, B]
 *     uint8, e8m0   [T, B]            UE8M0: byte b is 2^(b - 127), and 255 is NaN
 *     int32         [T, ceil(B / 4)]  four UE8M0 bytes, lowest first; spare bytes are 0
 *
 * UE8M0 scales are rounded up to a power of two before the codes are made. Both strides of a scales
 * tensor are free, so it may be column-major.
 *
 * `by_multiplier` selects Paddle's formula instead, in which NaN affects only its own code:
 *
 *     a     = max(largest magnitude that is not NaN, epsilon)
 *     m     = 448 / a, or 1 if a is 0; rounded down to a power of two where scales would go up
 *     code  = x * m,  scale = 1 / m
 *
 * An m that overflows becomes the largest bfloat16, or in moekit_activate the largest float32.
 */
#ifndef MOEKIT_FP8_H
#define MOEKIT_FP8_H

#include "moekit/core.h"

typedef struct moekit_quantize_options {
    size_t size;
    int64_t block_rows;    /* 1 (or 0), or 128: one scale for each 128 x 128 tile */
    int32_t power_of_two;  /* non-zero: round float32 scales up to a power of two */
    int32_t transpose;     /* non-zero: quantise x with its last two dimensions swapped */
    int32_t by_multiplier; /* non-zero: Paddle's formula */
    float epsilon;         /* of that formula */
} moekit_quantize_options;

/* x: float [..., M, H].  codes: [..., M, H].  scales: [..., ceil(M / block_rows), B].
 * With `transpose`, M and H trade places in both outputs. Tiles never span two matrices. */
MOEKIT_API moekit_status moekit_quantize(const moekit_tensor *x,
                                         const moekit_quantize_options *options,
                                         const moekit_tensor *codes, const moekit_tensor *scales,
                                         const moekit_context *context);

/* x = code * scale in float32, rounded to x's float type. Only `block_rows` matters in options. */
MOEKIT_API moekit_status moekit_dequantize(const moekit_tensor *codes, const moekit_tensor *scales,
                                           const moekit_quantize_options *options,
                                           const moekit_tensor *x, const moekit_context *context);

#endif
