/* INT4 without zero points as e4m3, for groups of whole slices. The codes are exact there, but not
 * their products with a scale. So a line's sums are in units of its latest scale, and each slice
 * begins by converting them. */
#pragma once

#include "cuda/product/sm90/nibbles/rounded.cuh"

template <int TYPE> struct mk_int4_in_fp8 {
    /* In units of a scale so much smaller than one before it, sums might overflow. Its group counts
     * as zeros. */
    static constexpr float NEGLIGIBLE = 0x1p-40F;

    mk_line_scales<false> own;
    uint32_t next; /* a quad's lanes have the scales of two slices of two lines */
    float units[2], floors[2];

    __device__ __forceinline__ mk_int4_in_fp8(uint32_t) {}

    __device__ __forceinline__ void turn_to(const mk_nibble_args &a, const mk_tile &tile,
                                            uint32_t scale_table) {
        own.turn_to(a, tile, scale_table, mk_thread() % 2);
    }

    __device__ __forceinline__ void load_scales(const mk_nibble_args &a, int input) {
        next = mk_load_group(a, (mk_type)TYPE, own.scales,
                             (input + threadIdx.x % MK_QUAD / 2 * MK_LINE) >> a.group_shift);
    }

    __device__ __forceinline__ void begin_block() {
        units[0] = units[1] = floors[0] = floors[1] = 0;
    }
    __device__ __forceinline__ float unit(int line) const { return units[line]; }

    template <int COUNT>
    __device__ __forceinline__ float begin_stage(float (&)[COUNT], bool) const {
        return mk_scale_from_bits((mk_type)TYPE, next);
    }

    /* A permutation gives 0 for a code whose top bit is set, if the table's bytes are under 128. So
     * one looks up the codes for 0 to 7, and another half of those for -8 to -1, which are even. */
    struct decoder {
        MK_DEVICE uint32_t four(uint32_t codes, uint32_t flipped) {
            uint32_t negative, positive;
            asm("prmt.b32 %0, 0x65666768, 0x5c606264, %1;" : "=r"(negative) : "r"(codes));
            asm("prmt.b32 %0, 0x44403800, 0x4e4c4a48, %1;" : "=r"(positive) : "r"(flipped));
            return 2 * negative + positive;
        }
        __device__ __forceinline__ uint2 operator()(uint32_t word, int) const {
            const uint32_t flipped = word ^ 0x88888888;
            return {four(word, flipped), four(word >> 16, flipped >> 16)};
        }
    };

    template <int COUNT>
    __device__ __forceinline__ decoder begin_slice(float own_scale, int slice,
                                                   uint32_t (&stored)[2][4], float (&sums)[COUNT]) {
        float factors[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float scale = __shfl_sync(MK_WARP, own_scale, 2 * slice + i, MK_QUAD);
            factors[i] = __fdividef(units[i], scale);
            if (MK_UNLIKELY(fabsf(scale) <= floors[i])) {
#pragma unroll
                for (uint32_t &word : stored[i]) word = 0x88888888;
                factors[i] = 1;
                scale = units[i];
            }
            floors[i] = fmaxf(floors[i], fabsf(scale) * NEGLIGIBLE);
            units[i] = scale;
        }
        mk_scale_lines(sums, factors);
        return {};
    }
};
