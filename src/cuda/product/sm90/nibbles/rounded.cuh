/* Multiplying a stage of FP8 rows by MXFP4 weights. Scaling the sums of every group would take as
 * long as the products, so a group's scale goes into its weights, which become e4m3, and a row has
 * one scale. A line's weights are in units of its `top`, an exponent that rises whenever a scale
 * passes it. They are exact down to scales 2^12 times smaller than the largest so far.
 *
 * A lane decodes one whole group of each slice. rows.cu puts the rows' codes in the order that this
 * gives the weights. */
#pragma once

#include "cuda/product/sm90/nibbles/lines.cuh"

enum { MK_LONGEST_ROUNDED_ROW = 32768 };

/* Writes the rows into `codes`, and each one's float32 scale behind its last slice. */
void mk_round_rows(mk_call *call, const mk_matrix &rows, const mk_matrix &codes);

template <int TYPE> struct mk_rounded_stages {
    /* From the last of the STEPS_DOWN on, every weight is 0. */
    static constexpr int SLICES = 2, LONGEST_RUN = 128, FIRST_PIECE = 1, HEADROOM = 2,
                         STEPS_DOWN = 20, TABLE_BYTES = 8 * STEPS_DOWN + 4 * 4 * LONGEST_RUN;
    static constexpr bool IS_EXACT = false, BY_WORDS = false;
    static constexpr float AT_TOP = 64; /* what a weight of 1 becomes; 6 times that fits e4m3 */

    /* The eight magnitudes for each step down from the top; then each consumer's rows' scales. */
    uint32_t table;
    mk_line_scales<false> own;
    int next[SLICES][2], tops[2];

    __device__ __forceinline__ mk_rounded_stages(uint32_t own_table) : table(own_table) {
        if (threadIdx.x < STEPS_DOWN) {
            const float unit = AT_TOP * mk_from_e8m0(127 - threadIdx.x),
                        values[] = {0,        unit / 2, unit,     1.5F * unit,
                                    2 * unit, 3 * unit, 4 * unit, 6 * unit};
            mk_shared<mk_pack<MK_E4M3, 8>>(table + 8 * threadIdx.x) =
                mk_make_pack<MK_E4M3, 8>(values);
        }
        asm volatile("bar.sync 5, %0;" ::"n"((int)MK_NIBBLE_CONSUMERS) : "memory");
    }

    __device__ __forceinline__ uint32_t row_scale_at(int row) const {
        return table + 8 * STEPS_DOWN + 4 * (mk_thread() / 128 * LONGEST_RUN + row);
    }

    __device__ __forceinline__ void load_scales(const mk_nibble_args &a, int input) {
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++)
            next[i / 2][i % 2] =
                mk_load_group(a, MK_E8M0, own.scales + i % 2 * (int)a.p.weights.scales.row_stride,
                              (unsigned)input / 32 + threadIdx.x % MK_QUAD, i / 2 * MK_QUAD);
    }

    __device__ __forceinline__ void receive_scales(const mk_nibble_args &) {}

    __device__ __forceinline__ void begin_tile(const mk_nibble_args &a, const mk_tile &tile,
                                               uint32_t scale_table) {
        const int thread = mk_thread(), row = thread % 128;
        own.turn_to(a, tile, scale_table, 0);
        load_scales(a, 0);
        tops[0] = tops[1] = 0;
        const int source_row =
            mk_source_row(a.schedule.tokens, a.p.source, tile.first + min(row, tile.count - 1));
        mk_sync_warpgroup(thread / 128); /* the last tile's scales have been read */
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(row_scale_at(row)),
                     "l"(mk_pack_at<MK_E4M3, 4>(a.source, source_row, a.source.cols))
                     : "memory");
    }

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
        if (!has_sums) return;
#pragma unroll
        for (int i = 0; i < COUNT; i++) sums[i] *= factors[i / 2 % 2];
    }

    /* A permutation looks up four magnitudes. Another brings each code's sign to the top of a byte.
     */
    MK_DEVICE uint2 decode(uint32_t word, uint2 magnitudes) {
        uint2 found;
        asm("{ .reg .b32 m; and.b32 m, %4, 0x77777777; prmt.b32 %0, %2, %3, m; shr.u32 m, m, 16; "
            "prmt.b32 %1, %2, %3, m; }"
            : "=&r"(found.x), "=r"(found.y)
            : "r"(magnitudes.x), "r"(magnitudes.y), "r"(word));
        return {found.x | (__byte_perm(word << 4, word, 0x5140) & 0x80808080),
                found.y | (__byte_perm(word << 4, word, 0x7362) & 0x80808080)};
    }

    template <int N>
    __device__ __forceinline__ void multiply(const mk_nibble_args &a, int left, int next_input,
                                             uint32_t codes, uint64_t rows, float (&sums)[N / 2]) {
        constexpr int BATCH = N <= 96 ? 4 : 2;
        if (__any_sync(MK_WARP, max(next[0][0], next[1][0]) > tops[0] ||
                                    max(next[0][1], next[1][1]) > tops[1]))
            raise_tops(sums, left < a.p.weights.inputs);
        uint32_t entries[SLICES][2];
#pragma unroll
        for (int i = 0; i < 2 * SLICES; i++)
            entries[i / 2][i % 2] = 8 * min(tops[i % 2] - next[i / 2][i % 2], STEPS_DOWN - 1);
        load_scales(a, next_input);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            if (slice && left <= slice * MK_LINE) break;
            const uint2 magnitudes[] = {mk_read_two(table + entries[slice][0]),
                                        mk_read_two(table + entries[slice][1])};
            uint32_t stored[2][4];
            mk_read_piece(codes, 4 * slice, stored);
#pragma unroll
            for (int first = 0; first < 4; first += BATCH) {
                uint4 weights[BATCH];
#pragma unroll
                for (int j = 0; j < BATCH; j++) {
                    const uint2 low = decode(stored[0][first + j], magnitudes[0]),
                                high = decode(stored[1][first + j], magnitudes[1]);
                    weights[j] = {low.x, high.x, low.y, high.y};
                }
                mk_pin(sums);
                mk_begin_products();
#pragma unroll
                for (int j = 0; j < BATCH; j++)
                    mk_wgmma<MK_E4M3, MK_DECODED, N>(
                        sums, 0, weights[j], mk_describe_step(rows, 4 * slice + first + j), true);
                mk_commit_products();
                mk_await_products();
                mk_pin(sums);
            }
        }
    }

    template <int COUNT> __device__ __forceinline__ void end_block(float (&sums)[COUNT]) {
        const float units[] = {mk_from_e8m0(tops[0]) / AT_TOP, mk_from_e8m0(tops[1]) / AT_TOP};
        const uint32_t first = row_scale_at(mk_thread() % MK_QUAD * 2);
        tops[0] = tops[1] = 0;
        asm volatile("cp.async.wait_all;" ::: "memory");
        mk_sync_warpgroup(mk_thread() / 128);
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const float2 of_rows = mk_shared<float2>(first + 8 * i);
#pragma unroll
            for (int j = 0; j < 4; j++)
                sums[i + j] = sums[i + j] * units[j / 2] * (j % 2 ? of_rows.y : of_rows.x);
        }
    }
};
