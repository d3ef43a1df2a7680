/* From a lone token's stage to the tensor cores. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/lone_token/stages.cuh"

/* Stands in for a decoder. */
struct mk_no_decoding : mk_decoder_defaults {
    static constexpr int BITS = 16;
    MK_DEVICE uint32_t pair(uint32_t stored, int, mk_scale_words) { return stored; }
};

/* The least group that a decoder may have here. */
template <typename D> constexpr int MK_LONE_GROUP = D::BITS == 8 ? 32 : D::LEAST_GROUP;

/* A lane's share of a stage. With so few warps, all of it is read before any is used. The lanes of
 * a quad each prepare a quarter of its scales. */
template <int TYPE, typename D> struct mk_lone_operands {
    static constexpr bool HAS_SCALES = D::BITS < 16;
    static constexpr int STEPS = 8 * MK_LINE_SHARE / D::BITS / MK_FRAGMENT,
                         SCALE_STEPS = MK_LONE_GROUP<D> / MK_FRAGMENT,
                         OWN_SCALES = HAS_SCALES ? STEPS / SCALE_STEPS / MK_QUAD : 1;
    static_assert(!D::HAS_OFFSETS, "a scale is one word");

    alignas(16) uint32_t
        codes[2][2 * STEPS]; /* of each eight weights: the lane's pair, or all 4-bit codes */
    uint4 token[STEPS / 2];  /* in every column of the right operand */
    uint32_t words[2][OWN_SCALES];

    __device__ __forceinline__ void read_scales(const mk_lone_args &a, const mk_scale_copier &from,
                                                int stage) {
        const mk_weights &w = a.p.weights;
        const mk_type type = mk_scale_type<D>(w);
        const int size = (int)(D::SCALE_TYPE == MK_GENERAL ? w.scales.col_stride : mk_size(type));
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
        const bool has_zero_points = D::HAS_ZERO_POINTS && w.zero_points.data;
#pragma unroll
        for (int i = 0; i < 2 * OWN_SCALES; i++) {
            const int zero_point =
                has_zero_points
                    ? *mk_shared_at<uint8_t>(from.zero_points_at[i / OWN_SCALES] + group(i))
                    : MK_INT4_ZERO;
            words[i / OWN_SCALES][i % OWN_SCALES] = D::prepare(scales[i], zero_point).scale;
        }
    }

    __device__ __forceinline__ void read(uint32_t stored, uint32_t token_at, int stage) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * MK_LINE_SHARE / MK_PIECE; i++) {
            const int j = i % 2, piece = i / 2;
            const uint32_t at =
                stored + (8 * j + lane / MK_QUAD) * MK_LONE_PITCH + piece * MK_PIECE;
            if constexpr (D::BITS == 16) {
                if (piece % 4 == 0)
                    *(uint4 *)&codes[j][piece] =
                        mk_load_matrices<false>(stored + (8 * j + lane % 8) * MK_LONE_PITCH +
                                                (piece + lane / 8) * MK_PIECE);
            } else if constexpr (D::BITS == 8) {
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

    __device__ __forceinline__ void multiply(float4 &sums) const {
        uint32_t factors[STEPS / SCALE_STEPS][2] = {};
#pragma unroll
        for (int i = 0; HAS_SCALES && i < 2 * STEPS / SCALE_STEPS; i++)
            factors[i / 2][i % 2] =
                __shfl_sync(MK_WARP, words[i % 2][i / 2 / MK_QUAD], i / 2 % MK_QUAD, MK_QUAD);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const auto of = [&](int j, int half) {
                return D::pair(codes[j][2 * step + half], threadIdx.x % MK_QUAD,
                               {factors[step / SCALE_STEPS][j]});
            };
            const uint4 &t = token[step / 2];
            mk_mma<TYPE>(sums, {of(0, 0), of(1, 0), of(0, 1), of(1, 1)},
                         step % 2 ? uint2{t.z, t.w} : uint2{t.x, t.y});
        }
    }
};
