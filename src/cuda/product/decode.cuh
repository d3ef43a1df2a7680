/* From stored codes to the 16-bit floats that tensor cores take. A weight is its code's value times
 * its block's scale, rounded to the rows' type, so every main loop multiplies the same numbers. A
 * global scale goes on the sums. */
#pragma once

#include "core/product.h"
#include "cuda/packs.cuh"

constexpr uint32_t MK_PAIR_SIGNS = 0x80008000;

/* Whether rows of this type can hold every scale. One 16-bit multiplication then gives a pair of
 * weights. Wide scales take a detour through float32. */
MK_INLINE bool mk_has_narrow_scales(const mk_weights &w, mk_type rows) {
    if (!w.data) return true;
    if (w.format == MK_FORMAT_MXFP4) return rows == MK_BF16;
    return w.format == MK_FORMAT_NVFP4 || (w.format == MK_FORMAT_INT4 && w.scales.type == rows);
}

/* a * b + c, on two 16-bit floats each, subnormals included. */
template <int TYPE> MK_DEVICE uint32_t mk_fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
    if (TYPE == MK_BF16) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    } else {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    }
    return a;
}

template <int TYPE> MK_DEVICE uint32_t mk_multiply_pairs(uint32_t a, uint32_t b) {
    return mk_fma_pairs<TYPE>(a, b, MK_PAIR_SIGNS);
}

/* One half of a word in both. Written so, it costs a multiplication's operand nothing. */
template <bool HIGH> MK_DEVICE uint32_t mk_twice(uint32_t word) {
    if (HIGH) {
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }"
            : "+r"(word));
    } else {
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }"
            : "+r"(word));
    }
    return word;
}

template <int TYPE> MK_DEVICE uint32_t mk_scale_widely(uint32_t pair, float first, float second) {
    float values[2];
    mk_unpack(mk_pack<TYPE, 2>{pair}, values);
    return mk_round_pair<TYPE>(values[0] * first, values[1] * second);
}

/* INT4 takes a byte into both halves of a word, and keeps the low code in one and the high code in
 * the other. In float16 they are then added to 1024 and 64. In bfloat16 they are subnormals, which
 * the largest power of two leaves too small by this factor, so the scale makes up for it. */
template <int TYPE> constexpr float MK_INT4_SHRINK = TYPE == MK_BF16 ? 64 : 1;

/* What takes the zero point away. */
template <int TYPE> MK_DEVICE float mk_int4_offset(int zero_point) {
    return TYPE == MK_BF16 ? (float)zero_point * -0x1p-6F : -(float)(1024 + zero_point);
}

/* The two codes in one byte of a word, with an offset for each. */
template <int TYPE> MK_DEVICE uint32_t mk_int4_pair(uint32_t word, int byte, uint32_t offsets) {
    uint32_t pair = __byte_perm(word, 0, 0x1111 * byte);
    if (TYPE == MK_BF16) return mk_fma_pairs<TYPE>(pair & 0x00f0000f, 0x7d007f00, offsets);
    asm("lop3.b32 %0, %0, 0x00f0000f, %1, 0xea;" : "+r"(pair) : "r"(0x54006400)); /* (a & b) | c */
    constexpr uint32_t ONES = 0x3c003c00, FROM_1024_TO_64 = 0x63800000;
    return mk_fma_pairs<TYPE>(pair, ONES, mk_fma_pairs<TYPE>(offsets, ONES, FROM_1024_TO_64));
}

/* Without zero points, one instruction can take away 8 and scale, as 8 times a scale is exact. It
 * needs the scale times 2^133 and 2^129, so that must be below this. For bfloat16. */
constexpr float MK_FUSED_INT4_LIMIT = 0x1p-5F;

MK_DEVICE uint32_t mk_fused_int4_factors(float scale) {
    const float large = scale * 0x1p127F;
    return mk_round_pair<MK_BF16>(large * 64, large * 4);
}

MK_DEVICE uint32_t mk_fused_int4_pair(uint32_t word, int byte, uint32_t factors) {
    constexpr uint32_t MINUS_2_TO_MINUS_126 = 0x80808080;
    return mk_fma_pairs<MK_BF16>(
        __byte_perm(word, 0, 0x1111 * byte) & 0x00f0000f, factors,
        mk_multiply_pairs<MK_BF16>(mk_twice<true>(factors), MINUS_2_TO_MINUS_126));
}

/* Moved into place, a 4-bit float's bits are its value over this. */
template <int TYPE> constexpr float MK_E2M1_SHRINK = TYPE == MK_BF16 ? 0x1p126F : 0x1p14F;

/* Each code goes to the top of a half's low byte, and its sign all over the high one. */
template <int TYPE> MK_DEVICE uint32_t mk_shrunk_e2m1_pair(uint32_t word, int byte) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(word << 4), "r"(word), "r"(0xc480 + 0x1111 * byte));
    return TYPE == MK_BF16 ? pair << 2 & 0x81c081c0 : pair << 5 & 0x8e008e00;
}

template <int TYPE> MK_DEVICE uint32_t mk_e2m1_pair(uint32_t word, int byte) {
    return mk_multiply_pairs<TYPE>(mk_shrunk_e2m1_pair<TYPE>(word, byte),
                                   TYPE == MK_BF16 ? 0x7e807e80 : 0x74007400);
}

/* NVFP4's weights are multiplied this much too small, which loses nothing. Its largest scale then
 * has room for MK_E2M1_SHRINK. */
constexpr float MK_NVFP4_SHRINK = 256;

/* What sums are to be multiplied by. */
MK_DEVICE float mk_factor_of_sums(const mk_weights &w, int expert) {
    return w.format == MK_FORMAT_NVFP4 ? MK_NVFP4_SHRINK * mk_global_scale(&w, expert) : 1;
}

/* For cards that cannot convert e4m3: from codes in bytes 1 and 3. Moved into place, a code's bits
 * are its value times 2^-120 (0x7b80 undoes that) or 2^-8 (0x5c00). That misses the NaN code, which
 * is noted in `nans`: only its magnitude carries into the sign when 1 is added. */
template <int TYPE> MK_DEVICE uint32_t mk_e4m3_pair(uint32_t two, uint32_t &nans) {
    const uint32_t magnitudes = two & 0x7f007f00;
    nans |= magnitudes + 0x01000100;
    return mk_multiply_pairs<TYPE>((two & MK_PAIR_SIGNS) | magnitudes >> (TYPE == MK_BF16 ? 4 : 1),
                                   TYPE == MK_BF16 ? 0x7b807b80 : 0x5c005c00);
}

/* Over the four lanes that share an output. */
MK_DEVICE bool mk_saw_nan(uint32_t nans) { return mk_team_any<4>(nans & MK_PAIR_SIGNS); }

/* The scales at address(0) and so on. All loads go out before the first is used, so that they share
 * one wait; for that, none may be under a condition of its own. */
template <int COUNT, typename Address>
MK_DEVICE void mk_load_scales(mk_type type, Address address, float (&scales)[COUNT]) {
    uint32_t stored[COUNT];
    const auto load = [&](auto element) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) stored[i] = *(const decltype(element) *)address(i);
    };
    const auto convert = [&](auto to_float) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) scales[i] = to_float(stored[i]);
    };
    if (type == MK_F32) {
        load(uint32_t{});
        convert([](uint32_t bits) { return mk_from_bits(bits); });
    } else if (type == MK_BF16 || type == MK_F16) {
        load(uint16_t{});
        type == MK_F16 ? convert([](uint32_t bits) { return mk_from_f16((uint16_t)bits); })
                       : convert([](uint32_t bits) { return mk_from_bits(bits << 16); });
    } else {
        load(uint8_t{});
        type == MK_E4M3 ? convert([](uint32_t bits) { return mk_from_e4m3_pair(bits).x; })
                        : convert([](uint32_t bits) { return mk_from_e8m0(bits); });
    }
}
