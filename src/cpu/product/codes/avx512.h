/* The words of portable.h for AVX-512. */
#ifndef MK_CPU_PRODUCT_CODES_AVX512_H
#define MK_CPU_PRODUCT_CODES_AVX512_H

#include "cpu/product/codes/table.h"
#include "cpu/product/codes/x86.h"

typedef vf mk_e2m1_part;

/* The permutation reads only the low four bits of an index. */
MK_INLINE void mk_look_up_nibbles(const char *codes, vf values, vf parts[2]) {
    const vu bytes = vu_load_u8(codes);
    parts[0] = _mm512_permutexvar_ps((__m512i)bytes, values);
    parts[1] = _mm512_permutexvar_ps((__m512i)(bytes >> 4), values);
}

MK_INLINE void mk_unpack_e2m1(const char *codes, float power, mk_e2m1_part parts[2]) {
    mk_look_up_nibbles(codes, (vf){MK_E2M1_VALUES} * power, parts);
}

MK_INLINE vf vf_from_e2m1(const mk_e2m1_part parts[2], int v) { return parts[v]; }

#endif
