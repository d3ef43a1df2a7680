/* Dot products of bytes for AVX2, with or without AVX-VNNI. This lists what an instruction set
 * defines for bytes.h. */
#ifndef MK_CPU_PRODUCT_BYTES_AVX2_H
#define MK_CPU_PRODUCT_BYTES_AVX2_H

#include "cpu/product/bytes/lines.h"

/* Half h of lines[i] is 16 bytes of line 4h + i. */
MK_INLINE void vu_load_halves(const mk_lane_lines *l, int at, vu lines[4]) {
    MK_UNROLL for (int i = 0; i < 4; i++) lines[i] =
        (vu)_mm256_loadu2_m128i(mk_in_line(l, 4 + i, at), mk_in_line(l, i, at));
}

/* Lane i of words[j] is word j of 16 bytes of line i. */
MK_INLINE void vu_load_lines(const mk_lane_lines *l, int at, vu words[4]) {
    __m256i blocks[4];
    vu_load_halves(l, at, (vu *)blocks);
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
MK_INLINE void vu_load_blocks(const char *codes, vu words[4]) {
    const mk_lane_lines blocks = mk_lane_lines_at(codes, 16);
    vu_load_lines(&blocks, 0, words);
}

MK_INLINE vu vu_load_twice(const void *source) {
    return (vu)_mm256_broadcastsi128_si256(_mm_loadu_si128(source));
}

/* Each byte of `nibbles` is under 16. */
MK_INLINE vu vu_look_up_bytes(const uint8_t table[16], vu nibbles) {
    return (vu)_mm256_shuffle_epi8((__m256i)vu_load_twice(table), (__m256i)nibbles);
}

MK_INLINE vf vf_permute(vf x, vi lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }

#ifndef MK_BUILD_AVXVNNI
#define MK_BYTES(name) name##_avx2
enum { MK_HAS_SHORT_SUMS = true };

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

#else
#define MK_BYTES(name) name##_avxvnni
enum { MK_HAS_SHORT_SUMS = false, MK_WIDE_ZERO = 128 };

MK_INLINE vi vi_add_dots(vi sums, vu small, vu signed_bytes) {
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)small, (__m256i)signed_bytes);
}

MK_INLINE vi vi_finish_dots(vi sums) { return sums; }

MK_INLINE vi vi_add_wide_dots(vi sums, vu weights, vu tokens) {
    return vi_add_dots(sums, weights, tokens);
}
#endif

/* Optional, where it costs less to transpose a single row's dots than its weights: adds each line's
 * dots, made from vu_load_halves, to the lane that vu_load_lines gives that line. */
#define MK_FOLDS_DOTS
MK_INLINE vi vi_fold_dots(bool are_wide, vi sums, const vi dots[4]) {
#define MK_ADD(a, b)                                                                               \
    (MK_HAS_SHORT_SUMS && !are_wide ? _mm256_add_epi16(a, b) : _mm256_add_epi32(a, b))
    const __m256i *d = (const __m256i *)dots,
                  early =
                      MK_ADD(_mm256_unpacklo_epi32(d[0], d[1]), _mm256_unpackhi_epi32(d[0], d[1])),
                  late =
                      MK_ADD(_mm256_unpacklo_epi32(d[2], d[3]), _mm256_unpackhi_epi32(d[2], d[3])),
                  all = MK_ADD(_mm256_unpacklo_epi64(early, late),
                               _mm256_unpackhi_epi64(early, late));
    return (vi)MK_ADD((__m256i)sums, all);
}

#endif
