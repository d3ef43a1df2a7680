/* The lanes of the instruction set being compiled for, and row access over them. */
#ifndef MK_CPU_SIMD_H
#define MK_CPU_SIMD_H

#if defined(MK_BUILD_AVX512)
#include "cpu/simd/avx512.h"
#elif defined(MK_BUILD_AVX2)
#include "cpu/simd/avx2.h"
#elif defined(MK_BUILD_NEON)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif

#include "math/e4m3.h"

#define MK_UNROLL _Pragma("GCC unroll 16")

/* The first pins a vector in a register here, where the compiler's own order of work would spill.
 * The second is vf_fma in place, for tiles that leave no register for GCC's copies. */
#if (defined(__AVX512F__) && MK_LANES == 16) || (defined(__AVX2__) && MK_LANES == 8)
#define MK_IN_REGISTER(x) __asm__ volatile("" : "+v"(x))
#define MK_ADD_PRODUCT(sum, a, b)                                                                  \
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define MK_IN_REGISTER(x) (void)0
#define MK_ADD_PRODUCT(sum, a, b) ((sum) = vf_fma(a, b, sum))
#endif

/* Calls an inline function with its first argument, a float type, made a constant. */
#define MK_BY_FLOAT_TYPE(function, type, ...)                                                      \
    ((type) == MK_BF16  ? function(MK_BF16, __VA_ARGS__)                                           \
     : (type) == MK_F16 ? function(MK_F16, __VA_ARGS__)                                            \
                        : function(MK_F32, __VA_ARGS__))

typedef union {
    vf floats;
    vi ints;
    float f[MK_LANES];
    int32_t i[MK_LANES];
} mk_lanes;

/* `type` is a float type or MK_E4M3. */
MK_INLINE vf vf_load(mk_type type, const char *row, int64_t col) {
    const char *source = row + col * mk_size(type);
    if (type == MK_BF16) return vf_from_bits(vu_load_u16(source) << 16);
    if (type == MK_F16) return vf_load_f16(source);
    if (type == MK_E4M3) return mk_from_e4m3(vu_load_u8(source));
    vf x;
    memcpy(&x, source, sizeof x);
    return x;
}

/* Leaves the result in the upper halves. */
MK_INLINE vu vf_round_to_bf16(vf x) {
    vu bits = vf_bits(x);
    return (vu)vi_select(vf_is_nan(x), vi_set(INT32_MAX), (vi)(bits + 0x7fff + (bits >> 16 & 1)));
}

MK_INLINE void vf_store(mk_type type, char *row, int64_t col, vf x) {
    char *target = row + col * mk_size(type);
    if (type == MK_BF16) {
        vu_store_u16(target, vf_round_to_bf16(x) >> 16);
    } else if (type == MK_F16) {
        vf_store_f16(target, x);
    } else {
        memcpy(target, &x, sizeof x);
    }
}

/* The same, touching at most `count` elements (maybe none); the other lanes load as zeros. */
MK_INLINE vf vf_load_some(mk_type type, const char *row, int64_t col, int64_t count) {
    if (__builtin_expect(count >= MK_LANES, 1)) return vf_load(type, row, col);
    mk_lanes copy = {0};
    if (count > 0) memcpy(&copy, row + col * mk_size(type), (size_t)(count * mk_size(type)));
    return vf_load(type, (const char *)&copy, 0);
}

MK_INLINE void vf_store_some(mk_type type, char *row, int64_t col, int64_t count, vf x) {
    if (__builtin_expect(count >= MK_LANES, 1)) {
        vf_store(type, row, col, x);
    } else if (count > 0) {
        mk_lanes copy;
        vf_store(type, (char *)&copy, 0, x);
        memcpy(row + col * mk_size(type), &copy, (size_t)count % MK_LANES * (size_t)mk_size(type));
    }
}

/* Two vectors' worth of elements, in an order that only vf_store_pair knows. For work that treats
 * all elements alike, this saves bfloat16 every shuffle. */
MK_INLINE void vf_load_pair(mk_type type, const char *row, int64_t col, vf pair[2]) {
    if (type == MK_BF16) {
        vu words = vf_bits(vf_load(MK_F32, row + 2 * col, 0));
        pair[0] = vf_from_bits(words << 16);
        pair[1] = vf_from_bits(words & 0xffff0000);
    } else {
        pair[0] = vf_load(type, row, col);
        pair[1] = vf_load(type, row, col + MK_LANES);
    }
}

MK_INLINE void vf_store_pair(mk_type type, char *row, int64_t col, const vf pair[2]) {
    if (type == MK_BF16) {
        vu words = vf_round_to_bf16(pair[0]) >> 16 | (vf_round_to_bf16(pair[1]) & 0xffff0000);
        memcpy(row + 2 * col, &words, sizeof words);
    } else {
        vf_store(type, row, col, pair[0]);
        vf_store(type, row, col + MK_LANES, pair[1]);
    }
}

/* Outputs this large will have left the cache when they are read, so they are written past it,
 * which saves reading every line first. */
#define MK_STREAM_BYTES ((int64_t)12 << 20)

/* Like memcpy, past the cache. Call mk_stream_fence before other threads may read. */
MK_INLINE void mk_stream(char *target, const char *source, int64_t bytes) {
    enum { LINE = 64 };
    int64_t done = mk_min((int64_t)(-(uintptr_t)target % LINE), bytes);
    if (done) memcpy(target, source, (size_t)done);
    for (; done + LINE <= bytes; done += LINE) mk_stream_line(target + done, source + done);
    if (done < bytes) memcpy(target + done, source + done, (size_t)(bytes - done));
}

/* Short rows would be mostly their ragged ends. */
MK_INLINE bool mk_streams_rows(int64_t rows, int64_t row_bytes) {
    return row_bytes >= 512 && rows * row_bytes >= MK_STREAM_BYTES;
}

MK_INLINE void mk_copy(bool stream, char *target, const char *source, int64_t bytes) {
    if (stream) {
        mk_stream(target, source, bytes);
    } else {
        memcpy(target, source, (size_t)bytes);
    }
}

MK_INLINE void mk_zero_row(const mk_matrix *m, int64_t row) {
    memset(mk_row(m, row), 0, (size_t)mk_row_bytes(m));
}

MK_INLINE void vf_transpose(vf square[MK_LANES]) {
    MK_UNROLL for (int round = 1; round < MK_LANES; round *= 2) {
        vf zipped[MK_LANES + 1];
        MK_UNROLL for (int i = 0; 2 * i < MK_LANES; i++)
            vf_zip(square[i], square[i + MK_LANES / 2], &zipped[2 * i], &zipped[2 * i + 1]);
        MK_UNROLL for (int i = 0; i < MK_LANES; i++) square[i] = zipped[i];
    }
}

/* Adds each vector's upper half to its lower, and alternates the results of the two. */
MK_INLINE vf vf_fold(vf a, vf b) {
    vf low, high;
    vf_zip(a, b, &low, &high);
    return low + high;
}

/* Lane i of the result is the sum of the lanes of x[i]. `count` is a constant power of two, up to
 * MK_LANES. The order depends on the lane count alone, so it is not for results that all back ends
 * must share. */
MK_INLINE vf vf_sum_each(int count, const vf *x) {
    vf sums[MK_LANES], odd;
    MK_UNROLL for (int i = 0; i < count; i++) sums[i] = x[i];
    MK_UNROLL for (int half = count / 2; half > 0; half /= 2) {
        MK_UNROLL for (int i = 0; i < half; i++) sums[i] = vf_fold(sums[i], sums[i + half]);
    }
    MK_UNROLL for (int n = count; n < MK_LANES; n *= 2) sums[0] = vf_fold(sums[0], sums[0]);
    MK_UNROLL for (int n = count; count > 1 && n < MK_LANES; n *= 2)
        vf_unzip(sums[0], sums[0], &sums[0], &odd);
    return sums[0];
}

MK_INLINE float vf_sum_lanes(vf x) { return (mk_lanes){.floats = vf_sum_each(1, &x)}.f[0]; }

/* target[i] = factor * vf_sum_lanes(x[i]), for a constant power of two of them. */
MK_INLINE void vf_store_sums(int count, const vf *x, float factor, float *target) {
    const int together = count < MK_LANES ? count : MK_LANES;
    MK_UNROLL for (int i = 0; i < count; i += together) {
        const vf sums = vf_sum_each(together, x + i) * factor;
        memcpy(target + i, &sums, (size_t)together * sizeof *target);
    }
}

MK_INLINE int32_t vi_max_lane(vi x) {
    mk_lanes lanes = {.ints = x};
    int32_t most = INT32_MIN;
    for (int i = 0; i < MK_LANES; i++) most = lanes.i[i] > most ? lanes.i[i] : most;
    return most;
}

#endif
