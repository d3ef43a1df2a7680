/* The words of avx2.h for AVX-512 with VNNI. */
#ifndef MK_CPU_PRODUCT_BYTES_VNNI_H
#define MK_CPU_PRODUCT_BYTES_VNNI_H

#include "cpu/product/bytes/lines.h"

#define MK_BYTES(name) name##_vnni

MK_INLINE void vu_load_lines(const mk_lane_lines *l, int at, vu words[4]) {
    __m512i lines[4];
    MK_UNROLL for (int i = 0; i < 4; i++) {
#define MK_QUARTER(q) _mm_loadu_si128(mk_in_line(l, 4 * (q) + i, at))
        lines[i] = _mm512_inserti32x4(_mm512_castsi128_si512(MK_QUARTER(0)), MK_QUARTER(1), 1);
        lines[i] = _mm512_inserti32x4(lines[i], MK_QUARTER(2), 2);
        lines[i] = _mm512_inserti32x4(lines[i], MK_QUARTER(3), 3);
    }
    const __m512i early[2] = {_mm512_unpacklo_epi32(lines[0], lines[1]),
                              _mm512_unpacklo_epi32(lines[2], lines[3])},
                  late[2] = {_mm512_unpackhi_epi32(lines[0], lines[1]),
                             _mm512_unpackhi_epi32(lines[2], lines[3])};
    words[0] = (vu)_mm512_unpacklo_epi64(early[0], early[1]);
    words[1] = (vu)_mm512_unpackhi_epi64(early[0], early[1]);
    words[2] = (vu)_mm512_unpacklo_epi64(late[0], late[1]);
    words[3] = (vu)_mm512_unpackhi_epi64(late[0], late[1]);
}

MK_INLINE void vu_load_blocks(const char *codes, vu words[4]) {
    vf even[2], odd[2], parts[4];
    MK_UNROLL for (int i = 0; i < 2; i++) vf_unzip(
        vf_load(MK_F32, codes, 32 * i), vf_load(MK_F32, codes, 32 * i + 16), &even[i], &odd[i]);
    vf_unzip(even[0], even[1], &parts[0], &parts[2]);
    vf_unzip(odd[0], odd[1], &parts[1], &parts[3]);
    MK_UNROLL for (int j = 0; j < 4; j++) words[j] = vf_bits(parts[j]);
}

MK_INLINE vu vu_look_up_bytes(const uint8_t table[16], vu nibbles) {
    return (vu)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                   (__m512i)nibbles);
}

MK_INLINE vf vf_permute(vf x, vi lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }

MK_INLINE vi vi_add_dots(vi sums, vu small, vu signed_bytes) {
    return (vi)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)small, (__m512i)signed_bytes);
}

MK_INLINE vi vi_finish_dots(vi sums) { return sums; }

enum { MK_WIDE_ZERO = 128 };
MK_INLINE vi vi_add_wide_dots(vi sums, vu weights, vu tokens) {
    return vi_add_dots(sums, weights, tokens);
}

#endif
