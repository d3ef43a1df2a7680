/* A lone token's sums of FP8 weights with `quantize_tokens`, whose scales may go on the sums. A
 * pair of codes then takes one instruction, to float16. Columns 2 q and 2 q + 1 of the right
 * operand have a stage's group q, whose scale lane q of each quad prepared. */
#pragma once

#include "cuda/product/lone_token/sums.cuh"

template <int TYPE> struct mk_fp8_sums {
    using decoder = mk_e4m3_decoder<TYPE>;
    static constexpr int GROUP = MK_LONE_GROUP<decoder>;
    static_assert(MK_QUAD * GROUP == MK_LINE_SHARE && GROUP == 2 * MK_PIECE);

    float2 sums = {};

    /* Rewrites a stage of the token as float16, and gives its unit. That is exact down to 2^-31 of
     * the largest magnitude. */
    MK_DEVICE float make_float16(mk_pack<TYPE, 8> &token) {
        constexpr int HIGHEST_EXPONENT = 14;
        if (TYPE == MK_F16) return 1;
        float values[8], largest = 0;
        mk_unpack(token, values);
#pragma unroll
        for (const float value : values) largest = fmaxf(largest, fabsf(value));
        const int exponent =
            max((int)(__reduce_max_sync(MK_WARP, mk_bits(largest)) >> 23) - HIGHEST_EXPONENT, 1);
        const float inverse = mk_from_bits((2 * 127 - exponent) << 23);
#pragma unroll
        for (int i = 0; i < 4; i++)
            token.words[i] =
                mk_round_pair<MK_F16>(values[2 * i] * inverse, values[2 * i + 1] * inverse);
        return mk_from_bits(exponent << 23);
    }

    /* A word of both of a lane's lines. */
    MK_DEVICE uint4 widen(uint32_t first, uint32_t second) {
        return {mk_widen_e4m3_pair(first), mk_widen_e4m3_pair(second),
                mk_widen_e4m3_pair(first >> 16), mk_widen_e4m3_pair(second >> 16)};
    }

    template <typename Release>
    __device__ __forceinline__ void add(const mk_lone_args &a, const mk_lone_stage &stage,
                                        Release release) {
        const int lane = threadIdx.x % 32,
                  input = stage.number * MK_LINE_SHARE + lane / 8 * GROUP + lane % MK_QUAD * 4;
        const uint2 early = *mk_shared_at<uint2>(stage.token + 2 * input),
                    late = *mk_shared_at<uint2>(stage.token + 2 * (input + MK_PIECE));
        mk_pack<TYPE, 8> token = {early.x, early.y, late.x, late.y};
        uint4 codes[MK_QUAD];
#pragma unroll
        for (int i = 0; i < MK_QUAD; i++)
            codes[i] = mk_load_matrices<false>(stage.codes + lane % 16 * MK_LONE_PITCH +
                                               lane / 16 * MK_PIECE + i * GROUP);
        mk_lone_scales<decoder> scales;
        scales.template read<false>(a, stage);
        release();
        const float unit = make_float16(token);
        float2 own = {};
#pragma unroll
        for (int i = 0; i < MK_QUAD; i++) {
            float4 part = {};
            mk_mma<MK_F16>(part, widen(codes[i].x, codes[i].y), {token.words[0], token.words[1]});
            mk_mma<MK_F16>(part, widen(codes[i].z, codes[i].w), {token.words[2], token.words[3]});
            own = lane % MK_QUAD == i ? float2{part.x, part.z} : own;
        }
        sums = {fmaf(own.x * mk_from_bits(scales.words[0][0]), unit, sums.x),
                fmaf(own.y * mk_from_bits(scales.words[1][0]), unit, sums.y)};
    }

    __device__ __forceinline__ float2 total() const {
        return {mk_team_sum<MK_QUAD>(sums.x), mk_team_sum<MK_QUAD>(sums.y)};
    }
};
