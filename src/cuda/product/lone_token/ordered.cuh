/* A lone token's sums, with the bits of the other loops'. */
#pragma once

#include "cuda/product/lone_token/sums.cuh"

/* Stands in for a decoder. */
struct mk_no_decoding : mk_decoder_defaults {
    static constexpr int BITS = 16;
    MK_DEVICE uint32_t pair(uint32_t stored, int, mk_scale_words) { return stored; }
};

/* With so few warps, as much of a stage as registers hold is read before any is used. */
template <int TYPE, typename D> struct mk_ordered_sums {
    using decoder = D;
    static constexpr int PARTS = D::BITS == 4 ? 2 : 1, BYTES = MK_LINE_SHARE / PARTS,
                         STEPS = 8 * BYTES / D::BITS / MK_FRAGMENT,
                         SCALE_STEPS = MK_LONE_GROUP<D> / MK_FRAGMENT;

    float4 sums = {};

    /* Of each eight weights: the lane's pair, or all 4-bit codes. */
    MK_DEVICE void read_codes(uint32_t stored, uint32_t (&codes)[2][2 * STEPS]) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * BYTES / MK_PIECE; i++) {
            const int j = i % 2, piece = i / 2;
            const uint32_t at = stored + piece * MK_PIECE +
                                (8 * j + mk_place_of_line<D>(lane / MK_QUAD)) * MK_LONE_PITCH;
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
    }

    template <typename Release>
    __device__ __forceinline__ void add(const mk_lone_args &a, const mk_lone_stage &stage,
                                        Release release) {
        mk_lone_scales<D> scales = {};
        if constexpr (D::BITS < 16) scales.template read<false>(a, stage);
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            alignas(16) uint32_t codes[2][2 * STEPS];
            uint4 token[STEPS / 2]; /* in every column of the right operand */
            read_codes(stage.codes + part * BYTES, codes);
#pragma unroll
            for (int i = 0; i < STEPS / 2; i++) {
                const int octet = 2 * (stage.number * PARTS + part) * STEPS + 4 * i;
                token[i] = mk_load_matrices<false>(stage.token +
                                                   (octet + threadIdx.x % 32 / 8) * MK_PIECE);
            }
            if (part == PARTS - 1) release();
            uint32_t factors[STEPS / SCALE_STEPS][2] = {};
#pragma unroll
            for (int i = 0; D::BITS < 16 && i < 2 * STEPS / SCALE_STEPS; i++) {
                const int group = part * STEPS / SCALE_STEPS + i / 2;
                factors[i / 2][i % 2] = __shfl_sync(MK_WARP, scales.words[i % 2][group / MK_QUAD],
                                                    group % MK_QUAD, MK_QUAD);
            }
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
    }

    __device__ __forceinline__ float2 total() const { return {sums.x, sums.z}; }
};
