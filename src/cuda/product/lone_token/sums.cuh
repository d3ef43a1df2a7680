/* What the ways to multiply a lone token's stages share. Each is a struct of a lane's sums, with
 *
 *     decoder
 *     add(a, stage, release)   calls `release` once it has read the stage's codes
 *     total()                  of the lane's two lines
 */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/lone_token/stages.cuh"

/* In shared memory. */
struct mk_lone_stage {
    int number;
    uint32_t codes, token; /* the latter is whole */
    mk_scale_table table;
};

/* The least group that a decoder may have here. */
template <typename D> constexpr int MK_LONE_GROUP = D::BITS == 8 ? 32 : D::LEAST_GROUP;

/* Each of a quad's lanes prepares every fourth of a stage's groups, for both of its lines. */
template <typename D> struct mk_lone_scales {
    static constexpr int GROUP = MK_LONE_GROUP<D>, INPUTS = 8 * MK_LINE_SHARE / D::BITS,
                         OWN = D::BITS < 16 ? INPUTS / GROUP / MK_QUAD : 1;
    static_assert(!D::HAS_OFFSETS, "a scale is one word");

    uint32_t words[2][OWN];

    /* Whether they are prepared for the decoder's shortcut. */
    template <bool TRIES_SHORTCUT>
    __device__ __forceinline__ bool read(const mk_lone_args &a, const mk_lone_stage &at) {
        const mk_weights &w = a.p.weights;
        const mk_type type = mk_scale_type<D>(w);
        const int size = (int)(D::SCALE_TYPE == MK_GENERAL ? w.scales.col_stride : mk_size(type));
        const auto group = [&](int i) {
            const int own = i % OWN * MK_QUAD + threadIdx.x % MK_QUAD;
            return min((at.number * INPUTS + own * GROUP) >> w.group_shift, a.groups - 1);
        };
        const auto address = [&](int i) {
            return mk_shared_at<char>(at.table.scales[i / OWN] + group(i) * size);
        };
        const bool has_zero_points = D::HAS_ZERO_POINTS && w.zero_points.data;
        if constexpr (TRIES_SHORTCUT) {
            bool allowed = !has_zero_points;
#pragma unroll
            for (int i = 0; i < 2 * OWN; i++) {
                const uint32_t stored = mk_load_scale_bits(type, address(i));
                allowed &= D::allows_shortcut(stored);
                words[i / OWN][i % OWN] = D::prepare_shortcut(stored);
            }
            if (__all_sync(MK_WARP, allowed)) return true;
        }
        float scales[2 * OWN];
        mk_load_scales(type, address, scales);
#pragma unroll
        for (int i = 0; i < 2 * OWN; i++) {
            const int zero_point =
                has_zero_points ? *mk_shared_at<uint8_t>(at.table.zero_points[i / OWN] + group(i))
                                : MK_INT4_ZERO;
            words[i / OWN][i % OWN] = D::prepare(scales[i], zero_point).scale;
        }
        return false;
    }
};
