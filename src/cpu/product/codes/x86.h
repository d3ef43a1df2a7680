/* What AVX2 and AVX-512 share. */
#ifndef MK_CPU_PRODUCT_CODES_X86_H
#define MK_CPU_PRODUCT_CODES_X86_H

#include "cpu/simd.h"

/* The even or the odd ones of 32 e4m3 codes, as float16 of 1/256 their value. A signed code times
 * 128 is "s s eeee mmm 0000000". Adding 128 flips the second s only if the seven bits under it are
 * all set, as in NaN; so the exclusive or leaves that bit set for NaN alone. */
MK_INLINE __m256i mk_e4m3_as_f16(const char *codes, bool odd) {
    const __m256i moved = _mm256_maddubs_epi16(_mm256_set1_epi16(odd ? INT16_MIN : 128),
                                               _mm256_loadu_si256((const void *)codes)),
                  carried = _mm256_add_epi16(moved, _mm256_set1_epi16(128));
    return _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}

MK_INLINE vf vf_from_ints(vi x) { return __builtin_convertvector(x, vf); }

#endif
