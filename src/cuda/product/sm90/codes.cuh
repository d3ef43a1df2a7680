/* From a stage of codes and a table of scales to a consumer's left operand. Every instruction here
 * counts: at the memory's pace, a lane has time for about eight for each pair of 4-bit weights. */
#pragma once

#include "cuda/product/sm90/scalers.cuh"
#include "cuda/product/sm90/words.cuh"

/* The last has one group for all the steps that are decoded together. */
enum mk_scaling { MK_USUAL, MK_SHORTCUT, MK_SHORTCUT_ONCE };

/* For FP8 tiles whose outputs are contiguous. A panel then has a line for each input. */
template <int TYPE> struct mk_transposed_decoder : mk_e4m3_decoder<TYPE> {};
template <typename D> constexpr bool MK_IS_TRANSPOSED = false;
template <int TYPE> constexpr bool MK_IS_TRANSPOSED<mk_transposed_decoder<TYPE>> = true;

/* A lane has two outputs, and of each 8 inputs the pair lane % 4. */
template <typename D, int DEPTH> struct mk_stage_decoder {
    static constexpr int PITCH = MK_IS_TRANSPOSED<D> ? MK_PANEL : DEPTH * D::BITS / 8;
    static_assert(PITCH == 32 || PITCH == 64 || PITCH == MK_LINE, "bulk copies swizzle these");

    uint32_t codes;           /* the stage, plus place_of the lane's first output */
    uint32_t words;           /* that output's scale for the stage's first input */
    const int *scale_offsets; /* from there to that of each 16 inputs */

    MK_DEVICE uint32_t place_of(int output) {
        const int pair = threadIdx.x % 4;
        if (MK_GOES_BY_WORDS<D>)
            return mk_swizzled(output / 16 * 16 + threadIdx.x % 16, threadIdx.x / 16 % 2);
        if (MK_IS_TRANSPOSED<D>) /* a pair's two lines have one swizzle, which repeats every eight
                                  */
            return (output / MK_PANEL * DEPTH + 2 * pair) * PITCH + (output % MK_PANEL ^ 16 * pair);
        return output * PITCH + output * PITCH / 128 % (PITCH / 16) * 16 +
               (D::BITS == 8 ? 2 * pair : 0);
    }

    __device__ __forceinline__ uint32_t words_of(int step) const {
        if (D::HAS_FIXED_GROUPS) return words + step * 16 / D::LEAST_GROUP * MK_GROUP_ENTRIES * 4;
        return step ? words + scale_offsets[step] : words;
    }

    /* For 32 inputs: words of eight codes, or of FP8 only the lane's pairs. */
    __device__ __forceinline__ void read_codes(uint32_t (&stored)[4], int output, int part) const {
        const auto piece = [&](int index) { return (codes ^ 16 * index) + output * 8 * PITCH; };
        if constexpr (D::BITS == 4) {
            mk_read_four(piece(part), stored);
        } else if constexpr (MK_IS_TRANSPOSED<D>) {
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

    /* The steps of 16 inputs from `first` on. After each AT_ONCE, `use` gets how many are done. */
    template <mk_scaling SCALING, int AT_ONCE, int STEPS, typename Use>
    __device__ __forceinline__ void decode(uint4 (&weights)[STEPS], int first, Use use) const {
        constexpr int SCALE_STEPS = SCALING == MK_SHORTCUT_ONCE ? STEPS : D::LEAST_GROUP / 16;
        const auto pair = [](uint32_t stored, mk_scale_words by) {
            if constexpr (SCALING != MK_USUAL)
                return D::shortcut(stored, threadIdx.x % 4, by.scale);
            return D::pair(stored, threadIdx.x % 4, by);
        };
        uint32_t low[STEPS / 2][4], high[STEPS / 2][4];
        uint2 scales[STEPS] = {}, offsets[STEPS] = {};
        const auto read = [&](int i) {
            const int step = first + i;
            if (MK_GOES_BY_WORDS<D>) {
                if (i % 4 == 0) mk_read_matrices(codes ^ 8 * step, low[i / 4]);
            } else if (i % 2 == 0) {
                read_codes(low[i / 2], 0, step / 2);
                read_codes(high[i / 2], 1, step / 2);
            }
            if (i % SCALE_STEPS == 0) scales[i] = mk_read_two(words_of(step));
            if (D::HAS_OFFSETS) offsets[i] = mk_read_two(words_of(step) + MK_TABLES_BYTES);
        };
        constexpr int AHEAD = AT_ONCE < STEPS ? 2 : 0;
#pragma unroll
        for (int i = 0; i < AHEAD; i++) read(i);
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            if (i + AHEAD < STEPS) read(i + AHEAD);
            const int early = i % 2 * 2;
            const uint2 both = scales[i - i % SCALE_STEPS];
            const mk_scale_words of_low = {both.x, offsets[i].x}, of_high = {both.y, offsets[i].y};
            if constexpr (MK_GOES_BY_WORDS<D>)
                weights[i] = mk_decode_octets<D, SCALING != MK_USUAL>(
                    {low[i / 4][i & 2], low[i / 4][(i & 2) + 1]}, i % 2, both);
            else
                weights[i] = {pair(low[i / 2][early], of_low), pair(high[i / 2][early], of_high),
                              pair(low[i / 2][early + 1], of_low),
                              pair(high[i / 2][early + 1], of_high)};
            if ((i + 1) % AT_ONCE == 0) use(i + 1);
        }
    }
};
