/* From a lone token's stage to the tensor cores, with the arithmetic of decode.cuh. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/lone_token/stages.cuh"

/* A lane's share of a stage. With so few warps, all of it is read before any is used. The lanes of
 * a quad each prepare a quarter of its scales, as words: float32, or a 16-bit factor in the high
 * half, with INT4's offset in the low one. */
template <int TYPE, mk_line_format FORMAT> struct mk_lone_operands {
    static constexpr int STEPS = FORMAT == MK_FLOAT_LINES ? 4 : FORMAT == MK_E4M3_LINES ? 8 : 16;
    static constexpr int SCALE_STEPS = FORMAT == MK_NVFP4_LINES ? 1 : 2,
                         OWN_SCALES = FORMAT == MK_FLOAT_LINES ? 1 : STEPS / SCALE_STEPS / MK_QUAD;

    alignas(16) uint32_t
        codes[2][2 * STEPS]; /* of each eight weights: the lane's pair, or all 4-bit codes */
    uint4 token[STEPS / 2];  /* in every column of the right operand */
    uint32_t words[2][OWN_SCALES];

    __device__ __forceinline__ void read_scales(const mk_lone_args &a, const mk_scale_copier &from,
                                                int stage) {
        const mk_weights &w = a.p.weights;
        const mk_type type = FORMAT == MK_E4M3_LINES    ? w.scales.type
                             : FORMAT == MK_MXFP4_LINES ? MK_E8M0
                             : FORMAT == MK_NVFP4_LINES ? MK_E4M3
                                                        : (mk_type)TYPE;
        const int size = (int)(FORMAT == MK_E4M3_LINES ? w.scales.col_stride : mk_size(type));
        const auto group = [&](int i) {
            const int own = i % OWN_SCALES * MK_QUAD + threadIdx.x % MK_QUAD;
            return min((stage * STEPS + own * SCALE_STEPS) * MK_FRAGMENT >> w.group_shift,
                       a.groups - 1);
        };
        const auto address = [&](int i) {
            return mk_shared_at<char>(from.scales_at[i / OWN_SCALES] + group(i) * size);
        };
        float scales[2 * OWN_SCALES];
        mk_load_scales(type, address, scales);
#pragma unroll
        for (int i = 0; i < 2 * OWN_SCALES; i++) {
            uint32_t &word = words[i / OWN_SCALES][i % OWN_SCALES];
            if constexpr (FORMAT == MK_INT4_LINES) {
                const int zero_point =
                    w.zero_points.data
                        ? *mk_shared_at<uint8_t>(from.zero_points_at[i / OWN_SCALES] + group(i))
                        : MK_INT4_ZERO;
                word = mk_round_pair<TYPE>(mk_int4_offset<TYPE>(zero_point),
                                           scales[i] * MK_INT4_SHRINK<TYPE>);
            } else if constexpr (FORMAT == MK_NVFP4_LINES) {
                word = mk_round_pair<TYPE>(0, scales[i] * (MK_E2M1_SHRINK<TYPE> / MK_NVFP4_SHRINK));
            } else {
                word = mk_bits(scales[i]);
            }
        }
    }

    __device__ __forceinline__ void read(uint32_t stored, uint32_t token_at, int stage) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * MK_LINE_SHARE / MK_PIECE; i++) {
            const int j = i % 2, piece = i / 2;
            const uint32_t at =
                stored + (8 * j + lane / MK_QUAD) * MK_LONE_PITCH + piece * MK_PIECE;
            if constexpr (FORMAT == MK_FLOAT_LINES) {
                if (piece % 4 == 0)
                    *(uint4 *)&codes[j][piece] =
                        mk_load_matrices<false>(stored + (8 * j + lane % 8) * MK_LONE_PITCH +
                                                (piece + lane / 8) * MK_PIECE);
            } else if constexpr (FORMAT == MK_E4M3_LINES) {
                codes[j][2 * piece] = *mk_shared_at<uint16_t>(at + lane % MK_QUAD * 2);
                codes[j][2 * piece + 1] = *mk_shared_at<uint16_t>(at + lane % MK_QUAD * 2 + 8);
            } else {
                *(uint4 *)&codes[j][4 * piece] = *mk_shared_at<uint4>(at);
            }
        }
#pragma unroll
        for (int i = 0; i < STEPS / 2; i++)
            token[i] = mk_load_matrices<false>(token_at +
                                               ((stage * STEPS / 2 + i) * 4 + lane / 8) * MK_PIECE);
    }

    MK_DEVICE uint32_t pair(uint32_t stored, uint32_t word) {
        const int byte = threadIdx.x % MK_QUAD;
        const float wide = mk_from_bits(word);
        if constexpr (FORMAT == MK_FLOAT_LINES) {
            return stored;
        } else if constexpr (FORMAT == MK_E4M3_LINES) {
            const float2 two = mk_from_e4m3_pair(stored);
            return mk_round_pair<TYPE>(two.x * wide, two.y * wide);
        } else if constexpr (FORMAT == MK_MXFP4_LINES && TYPE == MK_F16) {
            return mk_scale_widely<TYPE>(mk_e2m1_pair<TYPE>(stored, byte), wide, wide);
        } else {
            const uint32_t two =
                FORMAT == MK_INT4_LINES    ? mk_int4_pair<TYPE>(stored, byte, mk_twice<false>(word))
                : FORMAT == MK_NVFP4_LINES ? mk_shrunk_e2m1_pair<TYPE>(stored, byte)
                                           : mk_e2m1_pair<TYPE>(stored, byte);
            return mk_multiply_pairs<TYPE>(two, mk_twice<true>(word));
        }
    }

    __device__ __forceinline__ void multiply(float4 &sums) const {
        uint32_t factors[STEPS / SCALE_STEPS][2] = {};
#pragma unroll
        for (int i = 0; FORMAT != MK_FLOAT_LINES && i < 2 * STEPS / SCALE_STEPS; i++)
            factors[i / 2][i % 2] =
                __shfl_sync(MK_WARP, words[i % 2][i / 2 / MK_QUAD], i / 2 % MK_QUAD, MK_QUAD);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const auto of = [&](int j, int half) {
                return pair(codes[j][2 * step + half], factors[step / SCALE_STEPS][j]);
            };
            const uint4 &t = token[step / 2];
            mk_mma<TYPE>(sums, {of(0, 0), of(1, 0), of(0, 1), of(1, 1)},
                         step % 2 ? uint2{t.z, t.w} : uint2{t.x, t.y});
        }
    }
};
