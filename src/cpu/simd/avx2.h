/* The vocabulary of portable.h for AVX2 with FMA and F16C. */
#ifndef MK_CPU_SIMD_AVX2_H
#define MK_CPU_SIMD_AVX2_H

#include <immintrin.h>

#define MK_LANES 8
#define MK_SIMD(name) name##_avx2

#include "cpu/simd/vector.h"

MK_INLINE vi vi_select(vi mask, vi yes, vi no) {
    return (vi)_mm256_blendv_ps((vf)no, (vf)yes, (vf)mask);
}
MK_INLINE bool vi_any(vi mask) { return _mm256_movemask_ps((vf)mask) != 0; }
MK_INLINE vi vi_max(vi a, vi b) { return (vi)_mm256_max_epi32((__m256i)a, (__m256i)b); }
MK_INLINE vi vi_min(vi a, vi b) { return (vi)_mm256_min_epi32((__m256i)a, (__m256i)b); }
MK_INLINE vf vf_sqrt(vf x) { return _mm256_sqrt_ps(x); }
MK_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
/* With a NaN, these instructions return their second operand. */
MK_INLINE vf vf_at_least(vf x, vf bound) { return _mm256_max_ps(bound, x); }
MK_INLINE vf vf_at_most(vf x, vf bound) { return _mm256_min_ps(bound, x); }

MK_INLINE __m128i mk_narrow(vu x) {
    return _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                            _mm256_extracti128_si256((__m256i)x, 1));
}

MK_INLINE vu vu_load_u8(const void *source) {
    return (vu)_mm256_cvtepu8_epi32(_mm_loadu_si64(source));
}
MK_INLINE vu vu_load_u16(const void *source) {
    return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(source));
}
MK_INLINE vf vf_load_f16(const void *source) { return _mm256_cvtph_ps(_mm_loadu_si128(source)); }
MK_INLINE void vu_store_four_u8(void *target, const vu x[4]) {
    __m256i low = _mm256_packus_epi32((__m256i)x[0], (__m256i)x[1]),
            high = _mm256_packus_epi32((__m256i)x[2], (__m256i)x[3]);
    const vi order = {0, 4, 1, 5, 2, 6, 3, 7}; /* packing works within each half */
    _mm256_storeu_si256(
        target, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), (__m256i)order));
}
MK_INLINE void vu_store_u16(void *target, vu x) { _mm_storeu_si128(target, mk_narrow(x)); }
MK_INLINE void vf_store_f16(void *target, vf x) {
    _mm_storeu_si128(target, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

MK_INLINE void vf_zip(vf a, vf b, vf *low, vf *high) {
    vf first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
    *low = _mm256_permute2f128_ps(first, second, 0x20);
    *high = _mm256_permute2f128_ps(first, second, 0x31);
}

MK_INLINE void vf_unzip(vf low, vf high, vf *a, vf *b) {
    vf first = _mm256_permute2f128_ps(low, high, 0x20),
       second = _mm256_permute2f128_ps(low, high, 0x31);
    *a = _mm256_shuffle_ps(first, second, 0x88);
    *b = _mm256_shuffle_ps(first, second, 0xdd);
}

MK_INLINE void mk_stream_line(char *target, const char *source) {
    _mm256_stream_si256((void *)target, _mm256_loadu_si256((const void *)source));
    _mm256_stream_si256((void *)(target + 32), _mm256_loadu_si256((const void *)(source + 32)));
}

MK_INLINE void mk_stream_fence(void) { _mm_sfence(); }

#endif
