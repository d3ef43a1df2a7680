/* The decoder of FP8. */
#pragma once

#include "cuda/product/formats/pairs.cuh"

template <int TYPE> struct mk_e4m3_decoder : mk_decoder_defaults {
    static constexpr int BITS = 8, LEAST_GROUP = 16;

    static bool takes(const mk_weights &w) {
        return w.format == MK_FORMAT_FP8 || w.format == MK_FORMAT_FP8_GROUPS;
    }
    MK_DEVICE mk_scale_words prepare(float scale, int) { return {mk_bits(scale)}; }
    MK_DEVICE uint32_t pair(uint32_t stored, int, mk_scale_words by) {
        const float2 values = mk_from_e4m3_pair(stored);
        const float scale = mk_from_bits(by.scale);
        return mk_round_pair<TYPE>(values.x * scale, values.y * scale);
    }
};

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
MK_DEVICE bool mk_saw_nan(uint32_t nans) { return mk_team_any<MK_QUAD>(nans & MK_PAIR_SIGNS); }
