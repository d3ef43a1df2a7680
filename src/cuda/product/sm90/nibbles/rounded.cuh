/* Multiplying a stage of FP8 rows, each with one scale, by 4-bit weights that become e4m3 exactly.
 * A lane decodes 32 neighbouring codes of each slice, and rows.cu puts the rows' codes in the order
 * that this gives the weights.
 *
 * `Weights` deals with the weights' scales. A line's sums are in its `unit`, which may change on
 * the way. */
#pragma once

#include "cuda/product/sm90/nibbles/lines.cuh"

enum { MK_LONGEST_ROUNDED_ROW = 32768, MK_LONGEST_ROUNDED_RUN = 128, MK_ROUNDED_SLICES = 2 };
/* Each consumer's rows' scales, and then what `Weights` likes. */
enum {
    MK_ROW_SCALE_BYTES = 4 * 4 * MK_LONGEST_ROUNDED_RUN,
    MK_ROUNDING_BYTES = MK_ROW_SCALE_BYTES + 256
};

/* Writes the rows into `codes`, and each one's float32 scale behind its last slice. */
void mk_round_rows(mk_call *call, const mk_matrix &rows, const mk_matrix &codes);

template <int COUNT> MK_DEVICE void mk_scale_lines(float (&sums)[COUNT], const float (&by)[2]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] *= by[i / 2 % 2];
}

template <typename Weights> struct mk_rounded_stages : Weights {
    static constexpr int SLICES = MK_ROUNDED_SLICES, LONGEST_RUN = MK_LONGEST_ROUNDED_RUN,
                         FIRST_PIECE = 1;
    static constexpr bool IS_EXACT = false, BY_WORDS = false;

    uint32_t row_scales;

    __device__ __forceinline__ mk_rounded_stages(uint32_t memory)
        : Weights(memory + MK_ROW_SCALE_BYTES), row_scales(memory) {}

    __device__ __forceinline__ uint32_t row_scale_at(int row) const {
        return row_scales + 4 * (mk_thread() / 128 * LONGEST_RUN + row);
    }

    __device__ __forceinline__ void receive_scales(const mk_nibble_args &) {}

    __device__ __forceinline__ void begin_tile(const mk_nibble_args &a, const mk_tile &tile,
                                               uint32_t scale_table) {
        const int thread = mk_thread(), row = thread % 128;
        this->turn_to(a, tile, scale_table);
        this->load_scales(a, 0);
        this->begin_block();
        const int source_row =
            mk_source_row(a.schedule.tokens, a.p.source, tile.first + min(row, tile.count - 1));
        mk_sync_warpgroup(thread / 128); /* the last tile's scales have been read */
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(row_scale_at(row)),
                     "l"(mk_pack_at<MK_E4M3, 4>(a.source, source_row, a.source.cols))
                     : "memory");
    }

    template <int N>
    __device__ __forceinline__ void multiply(const mk_nibble_args &a, int left, int next_input,
                                             uint32_t codes, uint64_t rows, float (&sums)[N / 2]) {
        constexpr int BATCH = N <= 96 ? 4 : 2;
        const auto stage = this->begin_stage(sums, left < a.p.weights.inputs);
        this->load_scales(a, next_input);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            if (slice && left <= slice * MK_LINE) break;
            uint32_t stored[2][4];
            mk_read_piece(codes, 4 * slice, stored);
            const auto decode = this->begin_slice(stage, slice, stored, sums);
#pragma unroll
            for (int first = 0; first < 4; first += BATCH) {
                uint4 weights[BATCH];
#pragma unroll
                for (int j = 0; j < BATCH; j++) {
                    const uint2 low = decode(stored[0][first + j], 0),
                                high = decode(stored[1][first + j], 1);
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
        const float units[] = {this->unit(0), this->unit(1)};
        const uint32_t first = row_scale_at(mk_thread() % MK_QUAD * 2);
        this->begin_block();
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
