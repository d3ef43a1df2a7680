/* The words of portable.h for AVX2. */
#ifndef MK_CPU_PRODUCT_CODES_AVX2_H
#define MK_CPU_PRODUCT_CODES_AVX2_H

#include "cpu/product/codes/table.h"
#include "cpu/product/codes/x86.h"

typedef vu mk_e2m1_part; /* bfloat16: the first pair's in each lane's low half */

MK_INLINE __m256i mk_both_halves(const void *source) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(source));
}

/* Looks up the two bytes of each code's bfloat16. Lane i of the pairs comes from bytes i and 8 + i,
 * so those are put side by side first: once for their low nibbles, and once for their high ones. */
MK_INLINE void mk_unpack_e2m1(const char *codes, float power, mk_e2m1_part parts[2]) {
    const mk_e2m1_values *values = &mk_scaled_e2m1[mk_bits(power) >> 23];
    const __m256i order = _mm256_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 0, 8, 1, 9, 2, 10, 3, 11, //
                                           4, 12, 5, 13, 6, 14, 7, 15, 4, 12, 5, 13, 6, 14, 7, 15),
                  low_bytes = mk_both_halves(values->low_bytes),
                  high_bytes = mk_both_halves(values->high_bytes);
    const vu bytes = (vu)_mm256_shuffle_epi8(mk_both_halves(codes), order);
    const __m256i nibbles = (__m256i)(bytes >> (vu){0, 0, 4, 4, 0, 0, 4, 4} & 0x0f0f0f0f),
                  low = _mm256_shuffle_epi8(low_bytes, nibbles),
                  high = _mm256_shuffle_epi8(high_bytes, nibbles);
    parts[0] = (vu)_mm256_unpacklo_epi8(low, high);
    parts[1] = (vu)_mm256_unpackhi_epi8(low, high);
}

MK_INLINE vf vf_from_e2m1(const mk_e2m1_part parts[2], int v) {
    return vf_from_bits(v < 2 ? parts[v] << 16 : parts[v - 2] & 0xffff0000);
}

#endif
