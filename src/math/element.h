/* Element types, and reading or writing one element of a matrix. */
#ifndef MK_MATH_ELEMENT_H
#define MK_MATH_ELEMENT_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define MK_INLINE static __host__ __device__ __forceinline__
#define MK_KERNEL_INLINE static __device__ __forceinline__ /* not for the host of a GPU */
#else
#ifdef __F16C__
#include <immintrin.h>
#endif
#define MK_INLINE static inline __attribute__((always_inline, unused))
#define MK_KERNEL_INLINE MK_INLINE
#endif

typedef enum {
    MK_F32,
    MK_F16,
    MK_BF16,
    MK_F64,
    MK_I32,
    MK_I64,
    MK_U8,
    MK_BOOL,
    MK_E4M3,
    MK_E8M0
} mk_type;

/* A checked tensor. An optional one that was left out is all zeros. A vector is one row. */
typedef struct {
    char *data;
    int64_t rows, cols;
    int64_t stride; /* bytes from row to row */
    mk_type type;
} mk_matrix;

MK_INLINE int64_t mk_min(int64_t a, int64_t b) { return a < b ? a : b; }
MK_INLINE int64_t mk_max(int64_t a, int64_t b) { return a > b ? a : b; }
MK_INLINE int64_t mk_ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }
MK_INLINE int64_t mk_round_up(int64_t a, int64_t b) { return mk_ceil_div(a, b) * b; }

MK_INLINE int64_t mk_size(mk_type type) {
    if (type == MK_F32 || type == MK_I32) return 4;
    if (type == MK_F16 || type == MK_BF16) return 2;
    return type == MK_F64 || type == MK_I64 ? 8 : 1;
}

MK_INLINE int64_t mk_row_bytes(const mk_matrix *m) { return m->cols * mk_size(m->type); }
MK_INLINE char *mk_row(const mk_matrix *m, int64_t row) { return m->data + row * m->stride; }
MK_INLINE int32_t *mk_ints(const mk_matrix *m, int64_t row) { return (int32_t *)mk_row(m, row); }
MK_INLINE float *mk_floats(const mk_matrix *m, int64_t row) { return (float *)mk_row(m, row); }

MK_INLINE uint32_t mk_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

MK_INLINE float mk_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

MK_INLINE float mk_from_bf16(uint16_t bits) { return mk_from_bits((uint32_t)bits << 16); }

MK_INLINE uint16_t mk_to_bf16(float value) {
#ifdef __CUDA_ARCH__
    return __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    uint32_t bits = mk_bits(value);
    return isnan(value) ? 0x7fff : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
#endif
}

MK_INLINE float mk_from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#elif defined(__F16C__) && !defined(__CUDACC__)
    return _cvtsh_ss(bits);
#else
    uint32_t sign = (uint32_t)(bits & 0x8000) << 16, magnitude = bits & 0x7fffU;
    if (magnitude < 0x400) return mk_from_bits(sign | mk_bits((float)magnitude * 0x1p-24F));
    uint32_t rebias = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
    return mk_from_bits(sign | ((magnitude << 13) + (rebias << 23)));
#endif
}

MK_INLINE uint16_t mk_to_f16(float value) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    if (isnan(value)) return 0x7fff;
    uint32_t sign = mk_bits(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (magnitude >= 65520.0F) return (uint16_t)(sign | 0x7c00);
    /* Adding 2^13 times the value's power of two rounds it to ten fraction bits, and leaves the
     * count of float16 steps in the sum's low bits. */
    const uint32_t least = (127 - 14) << 23;
    uint32_t power = (uint32_t)mk_max(mk_bits(magnitude) & 0x7f800000, least);
    uint32_t anchor = power + (13 << 23);
    uint32_t steps = mk_bits(magnitude + mk_from_bits(anchor)) - anchor;
    return (uint16_t)(sign | (steps + ((power - least) >> 13)));
#endif
}

MK_INLINE float mk_load_float(mk_type type, const char *row, int64_t col) {
    if (type == MK_F32) return ((const float *)row)[col];
    uint16_t bits = ((const uint16_t *)row)[col];
    return type == MK_BF16 ? mk_from_bf16(bits) : mk_from_f16(bits);
}

MK_INLINE void mk_store_float(mk_type type, char *row, int64_t col, float value) {
    if (type == MK_F32) {
        ((float *)row)[col] = value;
    } else {
        ((uint16_t *)row)[col] = type == MK_BF16 ? mk_to_bf16(value) : mk_to_f16(value);
    }
}

MK_INLINE float mk_get_float(const mk_matrix *m, int64_t row, int64_t col) {
    return mk_load_float(m->type, mk_row(m, row), col);
}

MK_INLINE int64_t mk_get_int(const mk_matrix *m, int64_t row, int64_t col) {
    const char *data = mk_row(m, row);
    if (m->type == MK_I32) return ((const int32_t *)data)[col];
    return m->type == MK_I64 ? ((const int64_t *)data)[col] : ((const uint8_t *)data)[col];
}

/* For int32 and int64 matrices. */
MK_INLINE void mk_set_int(const mk_matrix *m, int64_t row, int64_t col, int64_t value) {
    if (m->type == MK_I32) {
        mk_ints(m, row)[col] = (int32_t)value;
    } else {
        ((int64_t *)mk_row(m, row))[col] = value;
    }
}

/* Optional weights are ones when absent. */
MK_INLINE float mk_get_weight(const mk_matrix *weights, int64_t row, int64_t col) {
    return weights->data ? mk_get_float(weights, row, col) : 1.0F;
}

MK_INLINE bool mk_is_padding(const mk_matrix *mask, int64_t token) {
    return mask->data && mk_get_int(mask, 0, token) == 0;
}

enum { MK_NO_EXPERT = -1, MK_INVALID_EXPERT = -2 };

/* An id as an expert's number, or one of the two values above. */
MK_INLINE int32_t mk_expert(int64_t id, int64_t experts) {
    if ((uint64_t)id < (uint64_t)experts) return (int32_t)id;
    return id == -1 || id == experts ? MK_NO_EXPERT : MK_INVALID_EXPERT;
}

#endif
