/* What AVX2 and AVX-512 share. */
#ifndef MK_CPU_PRODUCT_CODES_X86_H
#define MK_CPU_PRODUCT_CODES_X86_H

#include "cpu/simd.h"

#define MK_STEP 32

typedef __m256i mk_e4m3_part; /* float16 */

/* A signed code times 128 is "s s eeee mmm 0000000". Adding 128 flips the second s only if the
 * seven bits under it are all set, as in NaN; so the exclusive or leaves that bit set for NaN
 * alone. */
MK_INLINE void mk_unpack_e4m3(const char *codes, mk_e4m3_part parts[2]) {
    const __m256i bytes = _mm256_loadu_si256((const void *)codes);
    MK_UNROLL for (int odd = 0; odd < 2; odd++) {
        const __m256i moved = _mm256_maddubs_epi16(_mm256_set1_epi16(odd ? INT16_MIN : 128), bytes),
                      carried = _mm256_add_epi16(moved, _mm256_set1_epi16(128));
        parts[odd] = _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
#if MK_LANES == 8
        /* On Zen 3, widening takes half a cycle from memory and two from a register's top. */
        __asm__ volatile("" : "+m"(parts[odd]));
#endif
    }
}

/* A quicker way, which takes NaN for 480. The largest codes, unsigned and signed, show whether
 * there was one. */
typedef struct {
    __m256i largest[2];
} mk_e4m3_watch;

MK_INLINE void mk_unpack_finite_e4m3(const char *codes, mk_e4m3_part parts[2], mk_e4m3_watch *w) {
    const __m256i bytes = _mm256_loadu_si256((const void *)codes),
                  mask = _mm256_set1_epi16(~0x407f);
    w->largest[0] = _mm256_max_epu8(w->largest[0], bytes);
    w->largest[1] = _mm256_max_epi8(w->largest[1], bytes);
    parts[0] = _mm256_and_si256(_mm256_maddubs_epi16(_mm256_set1_epi16(128), bytes), mask);
    parts[1] = _mm256_and_si256(_mm256_srai_epi16(bytes, 1), mask);
#if MK_LANES == 8
    __asm__ volatile("" : "+m"(parts[0]), "+m"(parts[1]));
#endif
}

MK_INLINE bool mk_saw_nan(const mk_e4m3_watch *w) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi8(w->largest[0], _mm256_set1_epi8(-1)) |
                                _mm256_cmpeq_epi8(w->largest[1], _mm256_set1_epi8(127)));
}

MK_INLINE vf vf_from_e4m3(const mk_e4m3_part parts[2], int v) {
    return vf_load_f16((const uint16_t *)&parts[v % 2] + v / 2 * MK_LANES);
}

#endif
