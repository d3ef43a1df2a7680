/* The vocabulary of portable.h for AVX-512 F, BW, DQ and VL. */
#ifndef MK_CPU_SIMD_AVX512_H
#define MK_CPU_SIMD_AVX512_H

#include <immintrin.h>

#define MK_LANES 16
#define MK_SIMD(name) name##_avx512

#include "cpu/simd/vector.h"

/* Written bitwise, which compilers fold with the comparison into a masked move. */
MK_INLINE vi vi_select(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }
MK_INLINE bool vi_any(vi mask) { return _mm512_movepi32_mask((__m512i)mask) != 0; }
MK_INLINE vi vi_max(vi a, vi b) { return (vi)_mm512_max_epi32((__m512i)a, (__m512i)b); }
MK_INLINE vi vi_min(vi a, vi b) { return (vi)_mm512_min_epi32((__m512i)a, (__m512i)b); }
MK_INLINE vf vf_sqrt(vf x) { return _mm512_sqrt_ps(x); }
MK_INLINE vf vf_fma(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
/* With a NaN, these instructions return their second operand. */
MK_INLINE vf vf_at_least(vf x, vf bound) { return _mm512_max_ps(bound, x); }
MK_INLINE vf vf_at_most(vf x, vf bound) { return _mm512_min_ps(bound, x); }

MK_INLINE vu vu_load_u8(const void *source) {
    return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(source));
}
MK_INLINE vu vu_load_u16(const void *source) {
    return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(source));
}
MK_INLINE vf vf_load_f16(const void *source) { return _mm512_cvtph_ps(_mm256_loadu_si256(source)); }
MK_INLINE void vu_store_four_u8(void *target, const vu x[4]) {
    __m512i low = _mm512_packus_epi32((__m512i)x[0], (__m512i)x[1]),
            high = _mm512_packus_epi32((__m512i)x[2], (__m512i)x[3]);
    const vi order = {0, 4, 8,  12, 1, 5, 9,  13,
                      2, 6, 10, 14, 3, 7, 11, 15}; /* packing works within each quarter */
    _mm512_storeu_si512(target,
                        _mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, high)));
}
MK_INLINE void vu_store_u16(void *target, vu x) {
    _mm256_storeu_si256(target, _mm512_cvtepi32_epi16((__m512i)x));
}
MK_INLINE void vf_store_f16(void *target, vf x) {
    _mm256_storeu_si256(target, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

MK_INLINE void vf_zip(vf a, vf b, vf *low, vf *high) {
    const vi lanes = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = _mm512_permutex2var_ps(a, (__m512i)lanes, b);
    *high = _mm512_permutex2var_ps(a, (__m512i)(lanes + 8), b);
}

MK_INLINE void vf_unzip(vf low, vf high, vf *a, vf *b) {
    const vi lanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    *a = _mm512_permutex2var_ps(low, (__m512i)lanes, high);
    *b = _mm512_permutex2var_ps(low, (__m512i)(lanes + 1), high);
}

MK_INLINE void mk_stream_line(char *target, const char *source) {
    _mm512_stream_si512((void *)target, _mm512_loadu_si512(source));
}
MK_INLINE void mk_stream_fence(void) { _mm_sfence(); }

#endif
