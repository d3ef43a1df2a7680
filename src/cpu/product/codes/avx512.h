/* The words of portable.h for AVX-512. */
#ifndef MK_CPU_PRODUCT_CODES_AVX512_H
#define MK_CPU_PRODUCT_CODES_AVX512_H

#include "cpu/product/codes/x86.h"

#define MK_STEP 32

MK_INLINE void vf_decode_e4m3(const char *codes, vf step[2]) {
    step[0] = _mm512_cvtph_ps(mk_e4m3_as_f16(codes, false));
    step[1] = _mm512_cvtph_ps(mk_e4m3_as_f16(codes, true));
}

/* The permutation reads only the low four bits of an index. */
MK_INLINE void vf_decode_e2m1(const char *codes, vf step[2]) {
    const vf values = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    const vu bytes = vu_load_u8(codes);
    step[0] = _mm512_permutexvar_ps((__m512i)bytes, values);
    step[1] = _mm512_permutexvar_ps((__m512i)(bytes >> 4), values);
}

#endif
