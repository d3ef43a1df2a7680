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

constexpr uint32_t MK_PAIR_SIGNS = 0x80008000;

/* a * b + c, on two 16-bit floats each, subnormals included. */
template <int TYPE> MK_DEVICE uint32_t mk_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if (TYPE == MK_BF16) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
}

/* A nibble in a 16-bit float's lowest bits is its number times 2^-133 or 2^-24. The largest power
 * of two that the type has (0x7f00, 0x7800) leaves it too small by this factor. */
MK_INLINE constexpr float mk_int4_shrink(int type) { return type == MK_BF16 ? 64 : 512; }

/* From 4-bit codes at bits 0 and 16 to two 16-bit floats. INT4's are shrunk, and get `offsets`
 * added. A 4-bit float moved into place is its value times 2^-126 (0x7e80 undoes that) or 2^-14
 * (0x7400). */
template <int TYPE, bool IS_INT4>
MK_DEVICE uint32_t mk_widen_nibbles(uint32_t two, uint32_t offsets) {
    constexpr bool IS_BF16 = TYPE == MK_BF16;
    if (IS_INT4)
        return mk_fma_pairs<TYPE>(two & 0x000f000f, IS_BF16 ? 0x7f007f00 : 0x78007800, offsets);
    constexpr int SHIFT = IS_BF16 ? 6 : 9;
    return mk_fma_pairs<TYPE>((two << SHIFT & 0x00070007 << SHIFT) | (two << 12 & MK_PAIR_SIGNS),
                              IS_BF16 ? 0x7e807e80 : 0x74007400, MK_PAIR_SIGNS);
}

/* Over the four lanes that share an output. */
MK_DEVICE bool mk_saw_nan(uint32_t nans) { return mk_team_any<4>(nans & 0x80008000); }
