/* Multiplying a stage of 16-bit rows, with the bits of the other loops unless by words. GROUP is
 * the least that the weights may have. The lanes of a quad each load a quarter of a stage's scales,
 * a stage ahead: of one line, and of one half of the stage. */
#pragma once

#include "cuda/product/sm90/nibbles/lines.cuh"
#include "cuda/product/sm90/words.cuh"

template <int TYPE, typename D, int GROUP = D::LEAST_GROUP, bool HAS_ZERO_POINTS = false>
struct mk_exact_stages {
    static constexpr int SLICES = 4,
                         LONGEST_RUN = MK_GOES_BY_WORDS<D> ? MK_LONGEST_RUN_BY_WORDS : 80,
                         FIRST_PIECE = 0, OWN = MK_NIBBLE_DEPTH / 2 / GROUP;
    static constexpr bool IS_EXACT = true, BY_WORDS = MK_GOES_BY_WORDS<D>,
                          HAS_SHORTCUT = D::HAS_SHORTCUT && !HAS_ZERO_POINTS;
    using decoder = D;
    static constexpr mk_type TYPE_OF_SCALES = (mk_type)D::SCALE_TYPE;
    static_assert(D::BITS == 4 && !D::HAS_OFFSETS, "a scale is one word");

    mk_line_scales<HAS_ZERO_POINTS> own;
    uint32_t scales[OWN], zero_points[OWN];
    bool is_shortcut;

    __device__ __forceinline__ mk_exact_stages(uint32_t) {}

    __device__ __forceinline__ void load_scales(const mk_nibble_args &a, int input) {
        const unsigned first = input + threadIdx.x % MK_QUAD / 2 * OWN * GROUP;
        const bool is_joined = OWN >= 4 && a.joined_bytes;
        const auto load = [&](mk_type type, const char *line, int i) {
            return D::HAS_FIXED_GROUPS
                       ? mk_load_group(a, type, line, first / GROUP, i)
                       : mk_load_group(a, type, line, (first + i * GROUP) >> a.group_shift);
        };
        if constexpr (OWN >= 4) {
            if (is_joined)
                mk_load_groups(a, TYPE_OF_SCALES, own.scales,
                               D::HAS_FIXED_GROUPS ? first / GROUP : first >> a.group_shift,
                               scales[0], scales[1]);
        }
        if (!is_joined) {
#pragma unroll
            for (int i = 0; i < OWN; i++) scales[i] = load(TYPE_OF_SCALES, own.scales, i);
        }
#pragma unroll
        for (int i = 0; i < OWN; i++)
            zero_points[i] = HAS_ZERO_POINTS ? load(MK_U8, own.zero_points, i) : MK_INT4_ZERO;
    }

    __device__ __forceinline__ void receive_scales(const mk_nibble_args &a) {
        if (OWN >= 4 && a.joined_bytes) {
            const uint64_t joined = (uint64_t)scales[1 % OWN] << 32 | scales[0];
            const int bits = 8 * (int)mk_size(TYPE_OF_SCALES);
#pragma unroll
            for (int i = 0; i < OWN; i++)
                scales[i] =
                    joined >> bits * (D::HAS_FIXED_GROUPS ? i : i * GROUP >> a.group_shift) &
                    ((1 << bits) - 1);
        }
        /* A warpgroup's products must be the very same instructions. */
        if constexpr (HAS_SHORTCUT) {
            bool allowed = true;
#pragma unroll
            for (const uint32_t scale : scales) allowed &= D::allows_shortcut(scale);
            is_shortcut = mk_all_in_warpgroup(allowed);
        }
    }

    __device__ __forceinline__ void begin_tile(const mk_nibble_args &a, const mk_tile &tile,
                                               uint32_t scale_table) {
        own.turn_to(a, tile, scale_table, mk_thread() % 2);
        load_scales(a, 0);
        receive_scales(a);
    }

    template <int N, bool IS_SHORTCUT>
    __device__ __forceinline__ void multiply_as(const mk_nibble_args &a, int left, int next_input,
                                                uint32_t codes, uint64_t rows,
                                                float (&sums)[N / 2]) {
        constexpr int BATCH = 4, STEPS = MK_NIBBLE_DEPTH / 16;
        uint32_t words[OWN], by[2], stored[BATCH / 2][2][4];
        const auto read = [&](int first) {
            if (BY_WORDS) mk_read_matrices(codes ^ 8 * first, stored[0][0]);
#pragma unroll
            for (int i = 0; !BY_WORDS && i < BATCH / 2; i++)
                mk_read_piece(codes, first / 2 + i, stored[i]);
        };
        read(0);
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            if constexpr (IS_SHORTCUT) {
                words[i] = D::prepare_shortcut(scales[i]);
            } else {
                words[i] =
                    D::prepare(mk_scale_from_bits(TYPE_OF_SCALES, scales[i]), zero_points[i]).scale;
            }
        }
        load_scales(a, next_input);
#pragma unroll
        for (int first = 0; first < STEPS; first += BATCH) {
            if (first == STEPS / 2 && left <= MK_NIBBLE_DEPTH / 2) break;
            uint4 weights[BATCH];
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                const int step = first + j, group = 16 * step / GROUP;
#pragma unroll
                for (int i = 0; 16 * step % GROUP == 0 && i < 2; i++)
                    by[i] = __shfl_sync(MK_WARP, words[group % OWN], group / OWN * 2 + i, MK_QUAD);
                const auto pair = [&](int i, int word) {
                    const uint32_t eight = stored[j / 2][i][j % 2 * 2 + word];
                    if constexpr (IS_SHORTCUT)
                        return D::shortcut(eight, threadIdx.x % MK_QUAD, by[i]);
                    return D::pair(eight, threadIdx.x % MK_QUAD, {by[i]});
                };
                if constexpr (BY_WORDS)
                    weights[j] = mk_decode_octets<D, IS_SHORTCUT>(
                        {stored[0][0][j & 2], stored[0][0][(j & 2) + 1]}, j % 2, {by[0], by[1]});
                else
                    weights[j] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
            }
            if (first + BATCH < STEPS) read(first + BATCH);
            mk_begin_products();
#pragma unroll
            for (int j = 0; j < BATCH; j++)
                mk_wgmma<TYPE, MK_DECODED, N>(sums, 0, weights[j],
                                              mk_describe_step(rows, first + j), true);
            mk_commit_products();
            N <= 48 && first % 8 == 0 ? mk_await_products<1>() : mk_await_products();
        }
    }

    /* `left` inputs begin with this stage. The next stage may be the next block's first. */
    template <int N>
    __device__ __forceinline__ void multiply(const mk_nibble_args &a, int left, int next_input,
                                             uint32_t codes, uint64_t rows, float (&sums)[N / 2]) {
        if (HAS_SHORTCUT && is_shortcut) {
            multiply_as<N, HAS_SHORTCUT>(a, left, next_input, codes, rows, sums);
        } else {
            multiply_as<N, false>(a, left, next_input, codes, rows, sums);
        }
    }

    template <int COUNT> __device__ __forceinline__ void end_block(float (&)[COUNT]) {}
};
