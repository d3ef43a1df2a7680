/* A lone token's sums of 4-bit weights, in another order than the other loops'. A lane multiplies
 * whole groups, the ones whose scales it prepared, which takes a quarter of the reads and no
 * exchange. Columns 2 q and 2 q + 1 of the right operand have octet q of each group, so that one
 * read brings the token for all four. Each octet has sums of its own, of which only those count. */
#pragma once

#include "cuda/product/formats/octets.cuh"
#include "cuda/product/lone_token/sums.cuh"

template <int TYPE, typename D> struct mk_nibble_sums {
    using decoder = D;
    static constexpr int GROUP = MK_LONE_GROUP<D>, OWN = mk_lone_scales<D>::OWN, OCTETS = GROUP / 8;
    static_assert(D::BITS == 4 && OCTETS <= MK_QUAD);

    struct alignas(4 * OCTETS) group {
        uint32_t octets[OCTETS];
    };

    float4 sums[OCTETS] = {};

    template <bool IS_SHORTCUT>
    __device__ __forceinline__ void multiply(const group (&codes)[2][OWN],
                                             const uint4 (&token)[OWN],
                                             const mk_lone_scales<D> &scales) {
#pragma unroll
        for (int step = 0; step < 2 * OWN * OCTETS; step++) {
            const int octet = step % OCTETS, half = step / OCTETS % 2, i = step / OCTETS / 2;
            const uint4 t = mk_pair_octet(token[i], D::HAS_FAR_PAIRS);
            mk_mma<TYPE>(sums[octet],
                         mk_decode_octets<D, IS_SHORTCUT>(
                             {codes[0][i].octets[octet], codes[1][i].octets[octet]}, half,
                             {scales.words[0][i], scales.words[1][i]}),
                         half ? uint2{t.z, t.w} : uint2{t.x, t.y});
        }
    }

    template <typename Release>
    __device__ __forceinline__ void add(const mk_lone_args &a, const mk_lone_stage &stage,
                                        Release release) {
        const int lane = threadIdx.x % 32;
        group codes[2][OWN];
        uint4 token[OWN];
        mk_lone_scales<D> scales;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const int own = i * MK_QUAD + lane % MK_QUAD,
                      input = stage.number * scales.INPUTS + own * GROUP;
#pragma unroll
            for (int j = 0; j < 2; j++) {
                const int line = 8 * j + mk_place_of_line<D>(lane / MK_QUAD);
                codes[j][i] = mk_shared_at<group>(stage.codes + line * MK_LONE_PITCH)[own];
            }
            token[i] = mk_shared_at<uint4>(stage.token + 2 * input)[lane / 8 % OCTETS];
        }
        const bool is_shortcut = scales.template read<D::HAS_SHORTCUT>(a, stage);
        release();
        is_shortcut ? multiply<D::HAS_SHORTCUT>(codes, token, scales)
                    : multiply<false>(codes, token, scales);
    }

    __device__ __forceinline__ float2 total() const {
        float2 own = {};
#pragma unroll
        for (int i = 0; i < OCTETS; i++)
            own = threadIdx.x % MK_QUAD == i ? float2{sums[i].x, sums[i].z} : own;
        return {mk_team_sum<MK_QUAD>(own.x), mk_team_sum<MK_QUAD>(own.y)};
    }
};
