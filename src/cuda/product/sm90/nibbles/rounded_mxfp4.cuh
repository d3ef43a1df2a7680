/* MXFP4 as e4m3. Scaling the sums of every group would take as long as the products, so a group's
 * scale goes into its weights. A line's are in units of its `top`, an exponent that rises whenever
 * a scale passes it. They are exact down to scales 2^12 times smaller than the largest so far. */
#pragma once

#include "cuda/product/sm90/nibbles/rounded.cuh"

struct mk_mxfp4_in_fp8 {
    /* From the last of the STEPS_DOWN on, every weight is 0. */
    static constexpr int SLICES = MK_ROUNDED_SLICES, HEADROOM = 2, STEPS_DOWN = 20;
    static constexpr float AT_TOP = 64; /* what a weight of 1 becomes; 6 times that fits e4m3 */
    static_assert(MK_ROW_SCALE_BYTES + 8 * STEPS_DOWN <= MK_ROUNDING_BYTES);

    uint32_t table; /* the eight magnitudes for each step down from the top */
    mk_line_scales<false> own;
    int next[SLICES][2], tops[2];

    __device__ __forceinline__ mk_mxfp4_in_fp8(uint32_t own_table) : table(own_table) {
        if (threadIdx.x < STEPS_DOWN) {
            const float unit = AT_TOP * mk_from_e8m0(127 - threadIdx.x),
                        values[] = {0,        unit / 2, unit,     1.5F * unit,
                                    2 * unit, 3 * unit, 4 * unit, 6 * unit};
            mk_shared<mk_pack<MK_E4M3, 8>>(table + 8 * threadIdx.x) =
                mk_make_pack<MK_E4M3, 8>(values);
        }
        asm volatile("bar.sync 5, %0;" ::"n"((int)MK_NIBBLE_CONSUMERS) : "memory");
    }

    __device__ __forceinline__ void turn_to(const mk_nibble_args &a, const mk_tile &tile,
                                            uint32_t scale_table) {
        own.turn_to(a, tile, scale_table, 0);
    }

    __device__ __forceinline__ void load_scales(const mk_nibble_args &a, int input) {
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++)
            next[i / 2][i % 2] =
                mk_load_group(a, MK_E8M0, own.scales + i % 2 * (int)a.p.weights.scales.row_stride,
                              (unsigned)input / 32 + threadIdx.x % MK_QUAD, i / 2 * MK_QUAD);
    }

    __device__ __forceinline__ void begin_block() { tops[0] = tops[1] = 0; }
    __device__ __forceinline__ float unit(int i) const { return mk_from_e8m0(tops[i]) / AT_TOP; }

    /* An exponent of 255 is NaN, and stays the top. */
    template <int COUNT>
    __device__ __forceinline__ void raise_tops(float (&sums)[COUNT], bool has_sums) {
        float factors[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int most = mk_team_max<MK_QUAD>(max(next[0][i], next[1][i])),
                      top = most > tops[i] ? max(most, min(most + HEADROOM, 254)) : tops[i];
            factors[i] = mk_from_bits(max(127 + tops[i] - top, 0) << 23);
            tops[i] = top;
        }
        if (has_sums) mk_scale_lines(sums, factors);
    }

    struct stage {
        uint32_t entries[SLICES][2];
    };

    template <int COUNT>
    __device__ __forceinline__ stage begin_stage(float (&sums)[COUNT], bool has_sums) {
        if (__any_sync(MK_WARP, max(next[0][0], next[1][0]) > tops[0] ||
                                    max(next[0][1], next[1][1]) > tops[1]))
            raise_tops(sums, has_sums);
        stage s;
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++)
            s.entries[i / 2][i % 2] = 8 * min(tops[i % 2] - next[i / 2][i % 2], STEPS_DOWN - 1);
        return s;
    }

    /* A permutation looks up four magnitudes. Another brings each code's sign to the top of a byte.
     */
    struct decoder {
        uint2 magnitudes[2];

        __device__ __forceinline__ uint2 operator()(uint32_t word, int line) const {
            uint2 found;
            asm("{ .reg .b32 m; and.b32 m, %4, 0x77777777; prmt.b32 %0, %2, %3, m; "
                "shr.u32 m, m, 16; prmt.b32 %1, %2, %3, m; }"
                : "=&r"(found.x), "=r"(found.y)
                : "r"(magnitudes[line].x), "r"(magnitudes[line].y), "r"(word));
            return {found.x | (__byte_perm(word << 4, word, 0x5140) & 0x80808080),
                    found.y | (__byte_perm(word << 4, word, 0x7362) & 0x80808080)};
        }
    };

    template <int COUNT>
    __device__ __forceinline__ decoder begin_slice(const stage &s, int slice, uint32_t (&)[2][4],
                                                   float (&)[COUNT]) const {
        return {
            {mk_read_two(table + s.entries[slice][0]), mk_read_two(table + s.entries[slice][1])}};
    }
};
