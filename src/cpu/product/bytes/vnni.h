/* The words of avx2.h for AVX-512 with VNNI. */
#ifndef MK_CPU_PRODUCT_BYTES_VNNI_H
#define MK_CPU_PRODUCT_BYTES_VNNI_H

#include "cpu/simd.h"

#define MK_INTEGER_MICROKERNEL mk_integer_vnni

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

#endif
