/* Decoding weights' codes in plain C. This lists what an instruction set defines for that.
 *
 * A step of MK_STEP neighbouring codes becomes pairs of vectors. A pair stands for 2 * MK_LANES
 * neighbours: its first vector has the even ones, and its second the odd ones. */
#ifndef MK_CPU_PRODUCT_CODES_PORTABLE_H
#define MK_CPU_PRODUCT_CODES_PORTABLE_H

#include "cpu/product/codes/table.h"
#include "cpu/simd.h"
#include "formats/formats.h"

#define MK_STEP 2

/* A step's even or odd codes. */
typedef float mk_e4m3_part, mk_e2m1_part;

/* Gives 1/256 of each value, which is what a code's bits mean when they are moved into a float16:
 * the two types then have their subnormals in the same place. */
MK_INLINE void mk_unpack_e4m3(const char *codes, mk_e4m3_part parts[2]) {
    for (int i = 0; i < 2; i++) parts[i] = mk_decode_e4m3((uint8_t)codes[i]) * 0x1p-8F;
}
MK_INLINE vf vf_from_e4m3(const mk_e4m3_part parts[2], int v) { return parts[v]; }

/* Gives each value times `power`, which is an E8M0 scale's value. */
MK_INLINE void mk_unpack_e2m1(const char *codes, float power, mk_e2m1_part parts[2]) {
    for (int i = 0; i < 2; i++) parts[i] = mk_from_e2m1((uint8_t)*codes >> 4 * i & 15) * power;
}
MK_INLINE vf vf_from_e2m1(const mk_e2m1_part parts[2], int v) { return parts[v]; }

/* Nothing is saved here by leaving NaN to the caller, as x86.h does. */
typedef char mk_e4m3_watch;
#define mk_unpack_finite_e4m3(codes, parts, watch) mk_unpack_e4m3(codes, parts)
#define mk_saw_nan(watch) ((void)(watch), false)

#endif
