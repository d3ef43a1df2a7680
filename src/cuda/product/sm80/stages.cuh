/* The shapes of the sm80 product's tiles, and filling their stages. */
#pragma once

#include "cuda/product/sm80/fragments.cuh"

enum { MK_ROW_PITCH = 2 * MK_DEPTH };

template <bool SHORT> struct mk_tile_shape {
    /* Runs are cut, and products skipped, in steps of RUN_STEP rows. */
    static constexpr int HALF = SHORT ? 32 : 64, ROWS = SHORT ? 16 : 128,
                         RUN_STEP = SHORT ? 16 : 32;
    /* On an H100 two blocks for long runs fit together, and one's epilogue hides behind the other's
     * products. Three for short runs do, and each alone has enough bytes on their way to draw its
     * share of the memory's bandwidth. */
    static constexpr int BLOCKS = SHORT ? 3 : 2, BYTES = MK_TABLE_BYTES + ((SHORT ? 72 : 96) << 10);
    /* Codes for short runs come in deeper stages, so that a stage is as many bytes. */
    MK_INLINE constexpr int depth(int bits) { return SHORT ? MK_DEPTH * 16 / bits : MK_DEPTH; }
    static_assert(mk_sums_end(ROWS, 2 * HALF) <= BYTES && BYTES <= MK_MOST_SHARED_BYTES);
    static_assert(ROWS >= MK_SHORTEST_RUN_LIMIT && ROWS <= MK_THREADS);
};

/* After the table come the stages: two halves of weights, and a panel of rows for each slice of 64
 * inputs. A weight has BITS_, and SPARE bytes are left after the last stage. */
template <bool SHORT, int BITS_, bool TRANSPOSED, int SPARE = 0>
struct mk_stages : mk_tile_shape<SHORT> {
    using tile = mk_tile_shape<SHORT>;
    static constexpr bool BY_OUTPUTS = TRANSPOSED, UNPACKS = false;
    static constexpr int BITS = BITS_, DEPTH = tile::depth(BITS), SLICES = DEPTH / MK_DEPTH;
    /* No two warps decode the same codes. */
    static constexpr int WARPS_ACROSS = SHORT || BITS < 16 ? 4 : 2,
                         WARP_OUTPUTS = 2 * tile::HALF / WARPS_ACROSS,
                         M = WARP_OUTPUTS / MK_FRAGMENT;
    static constexpr int PITCH = (BY_OUTPUTS ? tile::HALF : DEPTH) * BITS / 8,
                         HALF_BYTES = tile::HALF * DEPTH * BITS / 8,
                         SLICE_BYTES = tile::ROWS * MK_ROW_PITCH,
                         STAGE = 2 * HALF_BYTES + SLICES * SLICE_BYTES;
    static constexpr int FIRST = MK_TABLE_BYTES, STAGES = (tile::BYTES - FIRST - SPARE) / STAGE,
                         LAST = FIRST + (STAGES - 1) * STAGE;
    static_assert(STAGES >= 3);
};

/* The rows that a thread copies. */
template <typename S> using mk_own_rows = int[S::ROWS / MK_PASS_ROWS];

template <typename S> MK_DEVICE uint32_t mk_next_stage(uint32_t stage) {
    return stage == S::LAST ? S::FIRST : stage + S::STAGE;
}

template <typename S> MK_DEVICE int mk_warp_output() {
    return threadIdx.x / 32 % S::WARPS_ACROSS * S::WARP_OUTPUTS;
}

/* Each operand is copied by one of two calls: with WHOLE if its unit is a piece, else without. */
template <typename S, bool WHOLE>
MK_DEVICE void mk_copy_weights(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                               uint32_t stage, int position) {
    if constexpr (S::UNPACKS) {
        if (!WHOLE && position < t.end)
            S::unpack(p, tile, stage, position >= t.more_at, mk_input_at(t, position));
        return;
    }
    if (!WHOLE && !MK_UNLIKELY(t.weight_unit < MK_PIECE && position < t.end)) return;
    const mk_panel panels[] = {mk_weight_panel(p, t, 0, S::BY_OUTPUTS, S::BITS, position),
                               mk_weight_panel(p, t, 1, S::BY_OUTPUTS, S::BITS, position)};
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t target = stage + half * S::HALF_BYTES;
        const mk_panel &panel = panels[half];
        if constexpr (WHOLE) {
            mk_copy_pieces<S::HALF_BYTES, S::PITCH, true>(target, panel, nullptr, t.weight_unit);
        } else {
            mk_copy_panel(target, S::HALF_BYTES, S::PITCH, panel, MK_NO_TABLE, t.weight_unit);
        }
    }
}

template <typename S, bool WHOLE, int ROWS = S::ROWS>
MK_DEVICE void mk_copy_rows(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                            const mk_own_rows<S> &own, uint32_t stage, int position) {
    if (!WHOLE && !MK_UNLIKELY(t.row_unit < MK_PIECE && position < t.end)) return;
#pragma unroll
    for (int slice = 0; slice < S::SLICES; slice++) {
        const uint32_t target = stage + 2 * S::HALF_BYTES + slice * S::SLICE_BYTES;
        const mk_panel panel = mk_row_panel(p, t, tile, 2, position + slice * MK_DEPTH);
        if constexpr (WHOLE) {
            mk_copy_pieces<ROWS * MK_ROW_PITCH, MK_ROW_PITCH>(target, panel, own, t.row_unit);
        } else {
            mk_copy_panel(target, ROWS * MK_ROW_PITCH, MK_ROW_PITCH, panel, 0, t.row_unit);
        }
    }
}

/* Starts all stages but the last. The weights go first, as they need not wait for the rows. */
template <typename S>
MK_DEVICE void mk_fill_stages(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                              mk_own_rows<S> &own) {
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++) {
        mk_copy_weights<S, true>(p, t, tile, S::FIRST + i * S::STAGE, i * S::DEPTH);
        mk_copy_weights<S, false>(p, t, tile, S::FIRST + i * S::STAGE, i * S::DEPTH);
    }
    mk_list_rows(p, t, tile);
    mk_read_table(0, own);
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++) {
        mk_copy_rows<S, true>(p, t, tile, own, S::FIRST + i * S::STAGE, i * S::DEPTH);
        mk_copy_rows<S, false>(p, t, tile, own, S::FIRST + i * S::STAGE, i * S::DEPTH);
        mk_commit_copies();
    }
}
