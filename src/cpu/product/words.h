/* Codes as exact bfloat16, 32 to a vector, by AVX-512's lookups of words and bytes. */
#ifndef MK_CPU_PRODUCT_WORDS_H
#define MK_CPU_PRODUCT_WORDS_H

#include "cpu/product/codes/table.h"
#include "cpu/product/decode.h"

/* The values of the 16 codes, before any zero point or scale. */
MK_INLINE vf vf_nibble_values(mk_format format) {
    return vf_load(MK_F32, (const char *)MK_DECODER[format].nibbles->values, 0);
}

/* Only the low five bits of each index count. */
MK_INLINE vu vu_look_up_words(vu table, vu indices) {
    return (vu)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
}

/* For 32 nibbles, the indices of the upper two bytes of each one's float32 in a table: four times
 * the nibble, plus 2 and 3. Each quarter of the vector has all the codes, and takes another nibble
 * of each word, so word 8q + i is for nibble 4i + q. The later 16 nibbles point into a second
 * table.
 */
MK_INLINE vu vu_nibble_indices(const char *codes) {
    const vu later = {0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1},
             nibbles = {0, 8, 0, 8, 1, 9, 1, 9, 2, 10, 2, 10, 3, 11, 3, 11};
    /* A byte starts two bits below its nibble, modulo 64, and a lane's second word four nibbles on.
     */
    const vu starts = nibbles * 0x04040404 + 0x10100000 + 0x3e3e3e3e;
    const vu spread = (vu)_mm512_multishift_epi64_epi8(
        (__m512i)starts, _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)codes)));
    return (spread & 0x3c3c3c3c) | (later * 0x40404040 + 0x03020302);
}

/* 32 words in the order of those indices. */
MK_INLINE vu vu_in_nibble_order(vu words) {
    const vu firsts = {0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27};
    return vu_look_up_words(words, firsts * 0x00010001 + 0x00040000);
}

/* By bytes, which saves a Xeon about a tenth of the time of short runs over looking up words. */
MK_INLINE vu vu_look_up_halves(bool differ, vf early, vf late, vu indices) {
    if (!differ) return (vu)_mm512_permutexvar_epi8((__m512i)indices, (__m512i)early);
    return (vu)_mm512_permutex2var_epi8((__m512i)early, (__m512i)indices, (__m512i)late);
}

/* Of each 16 codes, words[0] has the first 8 and words[1] the others. */
MK_INLINE void vu_from_e4m3(vu codes, vu words[2]) {
    const __m512i *low = (const void *)mk_e4m3_magnitudes.low_bytes,
                  *high = (const void *)mk_e4m3_magnitudes.high_bytes;
    const __m512i lows = _mm512_permutex2var_epi8(low[0], (__m512i)codes, low[1]),
                  highs = (__m512i)((vu)_mm512_permutex2var_epi8(high[0], (__m512i)codes, high[1]) |
                                    (codes & 0x80808080));
    words[0] = (vu)_mm512_unpacklo_epi8(lows, highs);
    words[1] = (vu)_mm512_unpackhi_epi8(lows, highs);
}

MK_INLINE void vu_from_e4m3_in_order(vu codes, vu words[2]) {
    const vu order = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
    vu_from_e4m3((vu)_mm512_permutexvar_epi32((__m512i)order, (__m512i)codes), words);
}

MK_INLINE vu vu_load_bytes(const char *source) { return vf_bits(vf_load(MK_F32, source, 0)); }

#endif
