/* Experts' matrices in the formats that checkpoints ship in. They are read where they lie.
 *
 * Codes stand for a float tensor [E, N, K], in which
 *
 *     weight = (the code's value - zero point) * scale * global scale
 *
 *     format  codes                    scales                               group
 *     FP8     e4m3 or uint8 [E, N, K]  float32 or UE8M0                     128 x 128
 *                                      float or UE8M0                       any, or the matrix
 *     MXFP4   E2M1, uint8 [E, N, K/2]  UE8M0                                32
 *     NVFP4   E2M1, uint8 [E, N, K/2]  e4m3 or uint8                        16
 *     INT4    0-15, uint8 [E, N, K/2]  float                                any
 *
 * Byte i holds code 2i in its low nibble, and code 2i + 1 in its high one; K is then a multiple of
 * 16. E2M1 codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and bit 3 negates. UE8M0 is as in fp8.h.
 *
 * The scales' shape gives the group, by the first of these that fits:
 *
 *     [E, ceil(N/128), ceil(K/128)]        FP8 tiles, in any format and strides of fp8.h
 *     [E, 2 * ceil(N/256), ceil(K/128)]    the same, in halves
 *     [E, N, K/group]                      a power of two from 16 on, or K; FP8 may also have
 *                                          [E, N, ceil(K/128)], as moekit_quantize makes it
 *     [E, 1, 1], or in halves [E, 2, 1]    FP8, for the whole matrix
 *
 * Except with tiles, the last dimension of codes, scales and zero points must be contiguous.
 *
 * Halves are gates and ups that were quantised apart and then joined: the first N/2 rows, and the
 * rest. They cannot be transposed or interleaved. Where both forms of tiles have one shape, as for
 * N = 448, `halves` must say which is meant.
 *
 * GGUF's types are uint8 [E, N, bytes]: each row's blocks as the file has them, at any address.
 * Their scales are in the blocks, and the weights are those that ggml decodes.
 */
#ifndef MOEKIT_WEIGHTS_H
#define MOEKIT_WEIGHTS_H

#include "moekit/core.h"

/* A GGUF type is MOEKIT_GGUF plus the number that the file gives it, such as 12 for Q4_K. */
enum { MOEKIT_FP8 = 0, MOEKIT_MXFP4 = 1, MOEKIT_NVFP4 = 2, MOEKIT_INT4 = 3, MOEKIT_GGUF = 256 };

typedef struct moekit_format {
    const char *name; /* in lower case, such as "q4_k"; it lasts as long as the library */
    int64_t format;
    int64_t block_weights, block_bytes; /* a row of codes is whole blocks */
    int32_t has_scales;                 /* in a tensor of their own */
    int32_t can_quantize;
} moekit_format;

/* The formats that this library reads, from index 0 on. Past the last, the name is null. */
MOEKIT_API moekit_format moekit_format_at(int64_t index);

/* What goes with a tensor of codes. */
typedef struct moekit_quantization {
    size_t size;
    int64_t format;
    const moekit_tensor *scales;        /* null for GGUF's types */
    const moekit_tensor *global_scales; /* NVFP4: float32 [E], or [E, 2] for halves; null for 1 */
    const moekit_tensor *zero_points;   /* INT4: uint8, shaped like the scales; null for 8 */
    int64_t halves; /* 1 if quantised in halves, -1 if whole, or 0 to leave it to the shapes */
} moekit_quantization;

/* matrix: float [E, N, K]. Writes the codes and each tensor of `quantization`, whose types and
 * shapes say what to make. With a the largest magnitude that a scale covers, in float32:
 *
 *     FP8     fp8.h's scale
 *     MXFP4   a quarter of the power of two at or below a, once a is rounded to 2 bits, ties up
 *     NVFP4   global scale = a / (448 * 6), or 1 if that is 0;  scale = a / 6 / global scale
 *     INT4    a / 7.5; with zero points, a 15th of the range that holds the weights and 0
 *     GGUF    Q4_K, Q6_K and Q8_0: of some scales near the range's, that with the least squared
 * error
 *
 * A scale is rounded to its type, and each weight then gets the nearest code, ties to even. A scale
 * that covers a NaN or an infinity is NaN. All back ends give the same bits. */
MOEKIT_API moekit_status moekit_quantize_weights(const moekit_tensor *matrix,
                                                 const moekit_tensor *codes,
                                                 const moekit_quantization *quantization,
                                                 const moekit_context *context);

/* matrix: float [E, N, K]. The formula above in float32, from left to right, and then rounded. */
MOEKIT_API moekit_status moekit_dequantize_weights(const moekit_tensor *codes,
                                                   const moekit_quantization *quantization,
                                                   const moekit_tensor *matrix,
                                                   const moekit_context *context);

#endif
