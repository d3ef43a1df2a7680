/* Decoding weights' codes in plain C. This lists what an instruction set defines for that.
 *
 * A step of MK_STEP neighbouring codes becomes pairs of vectors. A pair stands for 2 * MK_LANES
 * neighbours: its first vector has the even ones, and its second the odd ones. */
#ifndef MK_CPU_PRODUCT_CODES_PORTABLE_H
#define MK_CPU_PRODUCT_CODES_PORTABLE_H

#include "core/formats.h"
#include "cpu/simd.h"

#define MK_STEP 2

/* Gives 1/256 of each value, which is what a code's bits mean when they are moved into a float16:
 * the two types then have their subnormals in the same place. */
MK_INLINE void vf_decode_e4m3(const char *codes, vf step[2]) {
    for (int i = 0; i < 2; i++) step[i] = mk_decode_e4m3((uint8_t)codes[i]) * 0x1p-8F;
}

MK_INLINE void vf_decode_e2m1(const char *codes, vf step[2]) {
    for (int i = 0; i < 2; i++) step[i] = mk_from_e2m1(mk_get_nibble(codes, i));
}

MK_INLINE vf vf_from_ints(vi x) { return (float)x; }

#endif
