/* The words of portable.h for AVX2. */
#ifndef MK_CPU_PRODUCT_CODES_AVX2_H
#define MK_CPU_PRODUCT_CODES_AVX2_H

#include "cpu/product/codes/x86.h"

#define MK_STEP 32

#define MK_BOTH_HALVES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

MK_INLINE void vf_decode_e4m3(const char *codes, vf step[4]) {
    MK_UNROLL for (int odd = 0; odd < 2; odd++) {
        /* On Zen 3, widening takes half a cycle from memory and two from a register's top. */
        __m256i halves = mk_e4m3_as_f16(codes, odd);
        __asm__("" : "+m"(halves));
        step[odd] = vf_load_f16(&halves);
        step[2 + odd] = vf_load_f16((const char *)&halves + 16);
    }
}

/* Looks up the two bytes of each code's bfloat16. Lane i of the pairs comes from bytes i and 8 + i,
 * so those are put side by side first: once for their low nibbles, and once for their high ones. */
MK_INLINE void vf_decode_e2m1(const char *codes, vf step[4]) {
    const __m256i order = _mm256_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 0, 8, 1, 9, 2, 10, 3, 11, //
                                           4, 12, 5, 13, 6, 14, 7, 15, 4, 12, 5, 13, 6, 14, 7, 15),
                  low_bytes = MK_BOTH_HALVES(0, 0, -128, -64, 0, 64, -128, -64, //
                                             0, 0, -128, -64, 0, 64, -128, -64),
                  high_bytes = MK_BOTH_HALVES(0, 63, 63, 63, 64, 64, 64, 64, //
                                              -128, -65, -65, -65, -64, -64, -64, -64);
    const vu bytes = (vu)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)codes)), order);
    const __m256i nibbles = (__m256i)(bytes >> (vu){0, 0, 4, 4, 0, 0, 4, 4} & 0x0f0f0f0f),
                  low = _mm256_shuffle_epi8(low_bytes, nibbles),
                  high = _mm256_shuffle_epi8(high_bytes, nibbles);
    const vu words[2] = {(vu)_mm256_unpacklo_epi8(low, high), (vu)_mm256_unpackhi_epi8(low, high)};
    MK_UNROLL for (int odd = 0; odd < 2; odd++) {
        step[odd] = vf_from_bits(words[odd] << 16);
        step[2 + odd] = vf_from_bits(words[odd] & 0xffff0000);
    }
}

#endif
