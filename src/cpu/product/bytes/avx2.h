/* Dot products of bytes for AVX2. This lists what an instruction set defines for bytes.h. */
#ifndef MK_CPU_PRODUCT_BYTES_AVX2_H
#define MK_CPU_PRODUCT_BYTES_AVX2_H

#include "cpu/simd.h"

#define MK_BYTES(name) name##_avx2

/* Lane i of words[j] is word j of the 16 bytes at the i-th stride. */
MK_INLINE void vu_load_lines(const char *first, int64_t stride, vu words[4]) {
    const char *fifth = first + 4 * stride;
    MK_OPAQUE(first);
    MK_OPAQUE(fifth);
    __m256i blocks[4];
    MK_UNROLL for (int i = 0; i < 4; i++) blocks[i] =
        _mm256_loadu2_m128i((const void *)(fifth + i * stride), (const void *)(first + i * stride));
    const __m256i early[2] = {_mm256_unpacklo_epi32(blocks[0], blocks[1]),
                              _mm256_unpacklo_epi32(blocks[2], blocks[3])},
                  late[2] = {_mm256_unpackhi_epi32(blocks[0], blocks[1]),
                             _mm256_unpackhi_epi32(blocks[2], blocks[3])};
    words[0] = (vu)_mm256_unpacklo_epi64(early[0], early[1]);
    words[1] = (vu)_mm256_unpackhi_epi64(early[0], early[1]);
    words[2] = (vu)_mm256_unpacklo_epi64(late[0], late[1]);
    words[3] = (vu)_mm256_unpackhi_epi64(late[0], late[1]);
}

/* The same at a stride of 16. */
MK_INLINE void vu_load_blocks(const char *codes, vu words[4]) { vu_load_lines(codes, 16, words); }

/* Each byte of `nibbles` is under 16. */
MK_INLINE vu vu_look_up_bytes(const uint8_t table[16], vu nibbles) {
    return (vu)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)nibbles);
}

MK_INLINE vf vf_permute(vf x, vi lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }

/* Adds the four products of each lane's bytes: the first from 0 to 127, the second signed. Sums
 * start as zero bits, and only vi_finish_dots knows their form. Here a lane is two 16-bit sums,
 * which may wrap on the way if they fit in the end. */
MK_INLINE vi vi_add_dots(vi sums, vu small, vu signed_bytes) {
    return (vi)_mm256_add_epi16((__m256i)sums,
                                _mm256_maddubs_epi16((__m256i)small, (__m256i)signed_bytes));
}

MK_INLINE vi vi_finish_dots(vi sums) {
    return (vi)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

/* For weights of all 8 bits, which are their signed values plus MK_WIDE_ZERO. These sums are plain
 * integers. No token is -128. */
enum { MK_WIDE_ZERO = 0 };
MK_INLINE vi vi_add_wide_dots(vi sums, vu weights, vu tokens) {
    const __m256i w = (__m256i)weights;
    return sums + vi_finish_dots((vi)_mm256_maddubs_epi16(_mm256_abs_epi8(w),
                                                          _mm256_sign_epi8((__m256i)tokens, w)));
}

#endif
