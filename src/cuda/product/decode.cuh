/* From stored codes to the 16-bit floats that tensor cores take. */
#pragma once

#include "cuda/team.cuh"

/* FP8 sums are scaled after this many inputs, in every kernel, so that all give the same bits. */
enum { MK_SCALED_INPUTS = 64 };

/* From e4m3 codes in bytes 1 and 3 to two 16-bit floats. Moved into place, a code's bits are its
 * value times 2^-120 in bfloat16 (0x7b80 undoes that) or 2^-8 in float16 (0x5c00). That misses the
 * NaN code, which is noted in `nans`: only its magnitude carries into the sign when 1 is added. */
template <int TYPE> MK_DEVICE uint32_t mk_widen_codes(uint32_t two, uint32_t &nans) {
    const uint32_t magnitudes = two & 0x7f007f00;
    uint32_t pair = (two & 0x80008000) | magnitudes >> (TYPE == MK_BF16 ? 4 : 1);
    if (TYPE == MK_BF16) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80), "r"(0x80008000));
    } else {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
    }
    nans |= magnitudes + 0x01000100;
    return pair;
}

/* Over the four lanes that share an output. */
MK_DEVICE bool mk_saw_nan(uint32_t nans) { return mk_team_any<4>(nans & 0x80008000); }
