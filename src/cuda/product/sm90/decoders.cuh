/* From a stage of codes and a table of scales to a multiplier's left operand. Every instruction
 * here counts: at the memory's pace, a lane has time for about eight for each pair of 4-bit
 * weights. */
#pragma once

#include "cuda/product/sm90/scalers.cuh"

/* The last three are for marked tables. MXFP4 is then enlarged by its second factors, a group at a
 * time, and INT4 is fused. ONCE has one group for all the steps that are decoded together. */
enum mk_scaling { MK_USUAL, MK_ENLARGED, MK_FUSED, MK_FUSED_ONCE };

/* A lane has two outputs, and of each 8 inputs the pair lane % 4. */
template <int TYPE, mk_decoder DECODER, int DEPTH> struct mk_stage_decoder {
    static constexpr bool TURNED = DECODER == MK_TURNED_E4M3;
    static constexpr int BITS = DECODER == MK_WIDE_E4M3 || TURNED ? 8 : 4,
                         PITCH = TURNED ? MK_PANEL : DEPTH * BITS / 8;

    uint32_t codes;           /* the stage, plus place_of the lane's first output */
    uint32_t words;           /* that output's scale for the stage's first input */
    const int *scale_offsets; /* from there to that of each 16 inputs */

    MK_DEVICE uint32_t place_of(int output) {
        const int pair = threadIdx.x % 4;
        if (TURNED) /* a pair's two lines have one swizzle, which repeats every eight */
            return (output / MK_PANEL * DEPTH + 2 * pair) * PITCH + (output % MK_PANEL ^ 16 * pair);
        return output * PITCH + output * PITCH / 128 % (PITCH / 16) * 16 +
               (BITS == 8 ? 2 * pair : 0);
    }

    __device__ __forceinline__ uint32_t words_of(int step) const {
        constexpr int LINE = MK_GROUP_ENTRIES * 4;
        if (DECODER == MK_MXFP4) return words + step / 2 * LINE;
        if (DECODER == MK_NVFP4) return words + step * LINE;
        return step ? words + scale_offsets[step] : words;
    }

    /* For 32 inputs: words of eight codes, or of FP8 only the lane's pairs. */
    __device__ __forceinline__ void read_codes(uint32_t (&stored)[4], int output, int part) const {
        const auto piece = [&](int index) { return (codes ^ 16 * index) + output * 8 * PITCH; };
        if constexpr (BITS == 4) {
            mk_read_four(piece(part), stored);
        } else if constexpr (TURNED) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint32_t at = codes + (32 * part + 8 * i) * PITCH + 8 * output;
                stored[i] =
                    __byte_perm(mk_shared<uint8_t>(at), mk_shared<uint8_t>(at + PITCH), 0x40);
            }
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                stored[i] = mk_shared<uint16_t>(piece(2 * part + i / 2) + i % 2 * 8);
        }
    }

    template <mk_scaling SCALING>
    __device__ __forceinline__ uint32_t pair(uint32_t stored, uint32_t word, int output,
                                             int step) const {
        const float wide = mk_from_bits(word);
        const int byte = threadIdx.x % 4;
        if constexpr (DECODER == MK_MXFP4 || DECODER == MK_NVFP4) {
            return mk_multiply_pairs<TYPE>(mk_shrunk_e2m1_pair<TYPE>(stored, byte),
                                           mk_twice<true>(word));
        } else if constexpr (SCALING == MK_FUSED || SCALING == MK_FUSED_ONCE) {
            return mk_fused_int4_pair(stored, byte, word);
        } else if constexpr (DECODER == MK_INT4) {
            return mk_multiply_pairs<TYPE>(mk_int4_pair<TYPE>(stored, byte, mk_twice<false>(word)),
                                           mk_twice<true>(word));
        } else if constexpr (DECODER == MK_WIDE_E2M1) {
            return mk_scale_widely<TYPE>(mk_e2m1_pair<TYPE>(stored, byte), wide, wide);
        } else if constexpr (DECODER == MK_WIDE_INT4) {
            const uint32_t both = mk_shared<uint32_t>(mk_offsets_of(words_of(step))),
                           offsets = output ? mk_twice<true>(both) : mk_twice<false>(both);
            return mk_scale_widely<TYPE>(mk_int4_pair<TYPE>(stored, byte, offsets), wide, wide);
        } else {
            const float2 values = mk_from_e4m3_pair(stored);
            return mk_round_pair<TYPE>(values.x * wide, values.y * wide);
        }
    }

    /* The steps of 16 inputs from `first` on. */
    template <mk_scaling SCALING, int STEPS>
    __device__ __forceinline__ void decode(uint4 (&weights)[STEPS], int first) const {
        constexpr int SCALE_STEPS = SCALING == MK_FUSED_ONCE                    ? STEPS
                                    : DECODER == MK_MXFP4 || DECODER == MK_INT4 ? 2
                                                                                : 1;
        uint32_t low[4], high[4];
        uint2 scales;
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            const int step = first + i, early = i % 2 * 2;
            if (i % 2 == 0) {
                read_codes(low, 0, step / 2);
                read_codes(high, 1, step / 2);
            }
            if (i % SCALE_STEPS == 0) scales = mk_read_two(words_of(step));
            weights[i] = {pair<SCALING>(low[early], scales.x, 0, step),
                          pair<SCALING>(high[early], scales.y, 1, step),
                          pair<SCALING>(low[early + 1], scales.x, 0, step),
                          pair<SCALING>(high[early + 1], scales.y, 1, step)};
        }
        const auto enlarge = [](uint32_t two, uint32_t word) {
            return mk_multiply_pairs<TYPE>(two, mk_twice<false>(word));
        };
        for (uint4 &w : weights)
            if (SCALING == MK_ENLARGED)
                w = {enlarge(w.x, scales.x), enlarge(w.y, scales.y), enlarge(w.z, scales.x),
                     enlarge(w.w, scales.y)};
    }
};
