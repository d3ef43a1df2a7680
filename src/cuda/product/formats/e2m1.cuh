/* The decoders of MXFP4 and NVFP4. */
#pragma once

#include "cuda/product/formats/pairs.cuh"

/* Moved into place, a 4-bit float's bits are its value over this. */
template <int TYPE> constexpr float MK_E2M1_SHIFT = TYPE == MK_BF16 ? 0x1p126F : 0x1p14F;

/* Each code goes to the top of a half's low byte, and its sign all over the high one. */
template <int TYPE> MK_DEVICE uint32_t mk_shifted_e2m1_pair(uint32_t word, int byte) {
    uint32_t pair;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(pair)
        : "r"(word << 4), "r"(word), "r"(0xc480 + 0x1111 * byte));
    return TYPE == MK_BF16 ? pair << 2 & 0x81c081c0 : pair << 5 & 0x8e008e00;
}

template <int TYPE> MK_DEVICE uint32_t mk_e2m1_pair(uint32_t word, int byte) {
    return mk_multiply_pairs<TYPE>(mk_shifted_e2m1_pair<TYPE>(word, byte),
                                   TYPE == MK_BF16 ? 0x7e807e80 : 0x74007400);
}

/* A scale's float32 has its bfloat16 in the high half. One of up to 2 can also undo the shift. */
template <int TYPE> struct mk_mxfp4_decoder : mk_decoder_defaults {
    static constexpr int SCALE_TYPE = MK_E8M0;
    static constexpr bool HAS_FIXED_GROUPS = true, HAS_SHORTCUT = TYPE == MK_BF16;

    static bool takes(const mk_weights &w) { return w.format == MK_FORMAT_MXFP4; }
    MK_DEVICE mk_scale_words prepare(float scale, int) { return {mk_bits(scale)}; }
    MK_DEVICE uint32_t pair(uint32_t stored, int byte, mk_scale_words by) {
        const uint32_t values = mk_e2m1_pair<TYPE>(stored, byte);
        const float scale = mk_from_bits(by.scale);
        return TYPE == MK_BF16 ? mk_multiply_pairs<TYPE>(values, mk_twice<true>(by.scale))
                               : mk_scale_in_f32<TYPE>(values, scale, scale);
    }

    MK_DEVICE bool allows_shortcut(uint32_t exponent) { return exponent <= 128; }
    MK_DEVICE uint32_t prepare_shortcut(uint32_t exponent) { return (exponent + 126) << 23; }
    MK_DEVICE uint32_t shortcut(uint32_t stored, int byte, uint32_t word) {
        return mk_multiply_pairs<TYPE>(mk_shifted_e2m1_pair<TYPE>(stored, byte),
                                       mk_twice<true>(word));
    }
};

/* Weights are left 256 times too small, which loses nothing. The largest scale then has room to
 * undo the shift. */
template <int TYPE> struct mk_nvfp4_decoder : mk_decoder_defaults {
    static constexpr int LEAST_GROUP = 16, SCALE_TYPE = MK_E4M3;
    static constexpr bool HAS_FIXED_GROUPS = true;
    static constexpr float SUM_FACTOR = 256;

    static bool takes(const mk_weights &w) { return w.format == MK_FORMAT_NVFP4; }
    MK_DEVICE mk_scale_words prepare(float scale, int) {
        return {mk_round_pair<TYPE>(0, scale * (MK_E2M1_SHIFT<TYPE> / SUM_FACTOR))};
    }
    MK_DEVICE uint32_t pair(uint32_t stored, int byte, mk_scale_words by) {
        return mk_multiply_pairs<TYPE>(mk_shifted_e2m1_pair<TYPE>(stored, byte),
                                       mk_twice<true>(by.scale));
    }
};
