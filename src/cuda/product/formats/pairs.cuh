/* Arithmetic on two 16-bit floats in a word, which is how tensor cores take weights. */
#pragma once

#include "core/product.h"
#include "cuda/packs.cuh"

constexpr uint32_t MK_PAIR_SIGNS = 0x80008000;

/* a * b + c, subnormals included. */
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

/* For scales that 16 bits cannot hold. */
template <int TYPE> MK_DEVICE uint32_t mk_scale_in_f32(uint32_t pair, float first, float second) {
    float values[2];
    mk_unpack(mk_pack<TYPE, 2>{pair}, values);
    return mk_round_pair<TYPE>(values[0] * first, values[1] * second);
}

/* A group's scale and zero point, as a decoder has prepared them. Few need the second word. */
struct mk_scale_words {
    uint32_t scale, offsets;
};

/* What a decoder has, unless it says otherwise. decoders.cuh describes these. */
struct mk_decoder_defaults {
    static constexpr int BITS = 4, LEAST_GROUP = 32, SCALE_TYPE = MK_GENERAL;
    static constexpr bool HAS_ZERO_POINTS = false, HAS_OFFSETS = false, HAS_SHORTCUT = false;
    static constexpr bool HAS_FIXED_GROUPS = false, HAS_FAR_PAIRS = false;
    static constexpr float SUM_FACTOR = 1;
};
