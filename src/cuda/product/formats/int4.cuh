/* The decoders of INT4. */
#pragma once

#include "cuda/product/formats/pairs.cuh"

/* A byte goes into both halves of a word, which keep the low code and the high one. In float16 they
 * are then added to 1024 and 64. In bfloat16 they are subnormals, which the largest power of two
 * leaves too small by this factor, so the scale makes up for it. */
template <int TYPE> constexpr float MK_INT4_SHIFT = TYPE == MK_BF16 ? 64 : 1;

/* What takes the zero point away. */
template <int TYPE> MK_DEVICE float mk_int4_offset(int zero_point) {
    return TYPE == MK_BF16 ? (float)zero_point * -0x1p-6F : -(float)(1024 + zero_point);
}

/* Of the low byte of each half of a word, the lower code or the upper one. */
template <bool FIRST_IS_UPPER, bool SECOND_IS_UPPER> struct mk_int4_choice {
    MK_INLINE constexpr uint32_t either(uint32_t lower, uint32_t upper) {
        return (FIRST_IS_UPPER ? upper : lower) | (SECOND_IS_UPPER ? upper : lower) << 16;
    }
    /* With an offset for each. */
    template <int TYPE> MK_DEVICE uint32_t values(uint32_t bits, uint32_t offsets) {
        if (TYPE == MK_BF16)
            return mk_fma_pairs<TYPE>(bits & either(0xf, 0xf0), either(0x7f00, 0x7d00), offsets);
        asm("lop3.b32 %0, %0, %1, %2, 0xea;" /* (a & b) | c */
            : "+r"(bits)
            : "r"(either(0xf, 0xf0)), "r"(either(0x6400, 0x5400)));
        constexpr uint32_t ONES = 0x3c003c00, FROM_1024_TO_64 = either(0, 0x6380);
        return mk_fma_pairs<TYPE>(bits, ONES, mk_fma_pairs<TYPE>(offsets, ONES, FROM_1024_TO_64));
    }
};

/* The two codes in one byte of a word. */
template <int TYPE> MK_DEVICE uint32_t mk_int4_pair(uint32_t word, int byte, uint32_t offsets) {
    return mk_int4_choice<false, true>::values<TYPE>(__byte_perm(word, 0, 0x1111 * byte), offsets);
}

/* For scales of the rows' type, each of which shares a word with its offset. With the usual zero
 * point, one instruction can take away 8 and scale, as 8 times a scale is exact. It needs the scale
 * times 2^133 and 2^129, which only bfloat16 can hold. */
template <int TYPE> struct mk_int4_decoder : mk_decoder_defaults {
    static constexpr int SCALE_TYPE = TYPE;
    static constexpr bool HAS_ZERO_POINTS = true, HAS_SHORTCUT = TYPE == MK_BF16,
                          HAS_FAR_PAIRS = true;

    static bool takes(const mk_weights &w) {
        return w.format == MK_FORMAT_INT4 && w.scales.type == TYPE &&
               1 << w.group_shift >= LEAST_GROUP;
    }
    MK_DEVICE mk_scale_words prepare(float scale, int zero_point) {
        return {mk_round_pair<TYPE>(mk_int4_offset<TYPE>(zero_point), scale * MK_INT4_SHIFT<TYPE>)};
    }
    MK_DEVICE uint32_t pair(uint32_t stored, int byte, mk_scale_words by) {
        return mk_multiply_pairs<TYPE>(mk_int4_pair<TYPE>(stored, byte, mk_twice<false>(by.scale)),
                                       mk_twice<true>(by.scale));
    }

    MK_DEVICE bool allows_shortcut(uint32_t scale) { return fabsf(mk_from_bf16(scale)) < 0x1p-5F; }
    MK_DEVICE uint32_t prepare_shortcut(uint32_t scale) {
        const float large = mk_from_bf16(scale) * 0x1p127F;
        return mk_round_pair<TYPE>(large * 64, large * 4);
    }
    MK_DEVICE uint32_t minus_eight_scales(uint32_t word) {
        constexpr uint32_t MINUS_2_TO_MINUS_126 = 0x80808080;
        return mk_multiply_pairs<TYPE>(mk_twice<true>(word), MINUS_2_TO_MINUS_126);
    }
    MK_DEVICE uint32_t shortcut(uint32_t stored, int byte, uint32_t word) {
        return mk_fma_pairs<TYPE>(__byte_perm(stored, 0, 0x1111 * byte) & 0x00f0000f, word,
                                  minus_eight_scales(word));
    }

    template <bool IS_SHORTCUT>
    MK_DEVICE uint32_t far_pair(uint32_t stored, int first, uint32_t word) {
        const uint32_t bits = first < 2 ? stored : stored >> 8, offsets = mk_twice<false>(word);
        if (IS_SHORTCUT)
            return mk_fma_pairs<TYPE>(bits & 0x000f000f << first % 2 * 4,
                                      first % 2 ? mk_twice<true>(word) : mk_twice<false>(word),
                                      minus_eight_scales(word));
        return mk_multiply_pairs<TYPE>(
            first % 2 ? mk_int4_choice<true, true>::values<TYPE>(bits, offsets)
                      : mk_int4_choice<false, false>::values<TYPE>(bits, offsets),
            mk_twice<true>(word));
    }
};

/* For any other scales. */
template <int TYPE> struct mk_general_int4_decoder : mk_decoder_defaults {
    static constexpr int LEAST_GROUP = 16;
    static constexpr bool HAS_ZERO_POINTS = true, HAS_OFFSETS = true;

    static bool takes(const mk_weights &w) { return w.format == MK_FORMAT_INT4; }
    MK_DEVICE mk_scale_words prepare(float scale, int zero_point) {
        const float offset = mk_int4_offset<TYPE>(zero_point);
        return {mk_bits(scale * MK_INT4_SHIFT<TYPE>), mk_round_pair<TYPE>(offset, offset)};
    }
    MK_DEVICE uint32_t pair(uint32_t stored, int byte, mk_scale_words by) {
        const float scale = mk_from_bits(by.scale);
        return mk_scale_in_f32<TYPE>(mk_int4_pair<TYPE>(stored, byte, by.offsets), scale, scale);
    }
};
