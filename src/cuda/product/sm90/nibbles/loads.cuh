/* The warps that fill the stages of the 4-bit product: the producer, and three for the rows. */
#pragma once

#include "cuda/product/sm90/nibbles/lines.cuh"
#include "cuda/product/sm90/words.cuh"

struct mk_nibble_shape {
    static constexpr bool IS_NARROW = true;
    static constexpr int THREADS = 640, GATHERERS = 96, SCALERS = 0;
    static constexpr int CONSUMER_REGISTERS = 112, OTHER_REGISTERS = 32;
    static constexpr int RESULT_LINES = 0, FREEING_LANES = 1;
    MK_DEVICE int writers(const mk_ring &ring) { return ring.gathers ? 32 : 1; }
};

using mk_nibble_pipeline = mk_pipeline<mk_nibble_shape, MK_NIBBLE_CONSUMERS>;

enum { MK_ROW_WARPS = mk_nibble_shape::GATHERERS / 32 };

MK_DEVICE int mk_blocks_in(const mk_nibble_args &a, const mk_tile &tile) {
    return min(a.tile_blocks, a.all_blocks - tile.block * a.tile_blocks);
}

/* A consumer's loads take a few bytes from each line, and would wait for memory every time. */
MK_DEVICE void mk_prefetch_scales(const mk_panel_source &from, int expert, int lines) {
    constexpr int LONGEST_LINE = 2048;
    const mk_weights &w = *from.weights;
    const int64_t stride = w.scales.row_stride;
    lines = min(lines, w.outputs - from.first);
    if (lines > 0 && stride > 0 && stride <= LONGEST_LINE)
        mk_prefetch_range(w.scales.data + expert * w.scales_stride + from.first * stride,
                          (lines - 1) * (int)stride + (int)(w.scales.blocks * w.scales.col_stride));
}

MK_DEVICE uint32_t mk_table_of(const mk_nibble_args &a, mk_nibble_pipeline at, unsigned turn) {
    return at.scales() + (turn & (a.tables - 1)) * a.table_bytes;
}

struct mk_nibble_tiles : mk_tile_list {
    const mk_nibble_args &all;
    mk_nibble_pipeline at;
    mutable unsigned turn = ~0U;

    __device__ mk_band look_up(unsigned number) const {
        return all.by_slabs ? mk_band_of_run(a.schedule, number % (total / a.blocks))
                            : mk_tile_list::look_up(number);
    }
    __device__ bool find(const mk_band &band, unsigned number, mk_tile &tile) const {
        if (!all.by_slabs) return mk_tile_list::find(band, number, tile);
        tile = mk_tile_in_band(band, 0, 1);
        tile.block = number / (total / a.blocks);
        return true;
    }
    struct copies {
        int steps, expert, block;
    };
    __device__ copies prepare(const mk_tile &tile) const {
        const int blocks = mk_blocks_in(all, tile), block = tile.block * all.tile_blocks;
        turn++;
#pragma unroll 1
        for (int side = 0; all.tables < 2 && side <= all.lie_apart; side++)
            if (mk_elect())
                mk_prefetch_scales(mk_source_of_panel<MK_SIDE>(a, block, side), tile.expert,
                                   blocks * all.block_lines);
        return {blocks * a.steps, tile.expert, block};
    }
    __device__ void load_table(const copies &of) const {
        const uint32_t barrier = at.table_full(turn % 2);
#pragma unroll 1
        for (int side = 0; side <= all.lie_apart; side++) {
            const auto [w, first] = mk_source_of_panel<MK_SIDE>(a, of.block, side);
            const int lines = min(all.tile_blocks * all.block_lines, w->outputs - first),
                      bytes = lines * (int)w->scales.row_stride;
            mk_copy_range(mk_table_of(all, at, turn) + side * all.side_bytes,
                          mk_scale_row_of(w, of.expert, first).data, bytes, barrier);
        }
        mk_arrive(barrier);
    }
    __device__ void load(const copies &of, int step, int stage) const {
        const int later = mk_token_of_slot(all.by_steps, step), within = step - later * a.steps;
        const bool is_end = within < all.end_steps || within >= a.steps - all.end_steps;
        if (all.tables && step == (turn && all.tables == 1 ? a.ring.stages - 1 : 0)) load_table(of);
        mk_arrive_expecting(at.full(stage), MK_NIBBLE_CODES);
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const bool in_more = side && mk_has_ups_in_more(a.p);
            const int first = mk_source_of_panel<MK_SIDE>(a, of.block + later, side).first;
            mk_copy_box(at.stage(stage) + side * MK_SIDE * MK_LINE,
                        is_end    ? &all.ends[in_more]
                        : in_more ? &a.more
                                  : &a.weights,
                        {within * MK_LINE, first, of.expert}, at.full(stage), a.weight_policy);
        }
    }
};

/* Consumers have no time for a fence at every stage. So the warps take turns at whole stages, and
 * each waits for its own copies and fences for them. Eight lanes copy a row. */
template <typename Stages>
MK_DEVICE void mk_gather_rows(const mk_nibble_args &a, mk_nibble_pipeline at, int warp) {
    constexpr int SLICES = Stages::SLICES, OWN_ROWS = (Stages::LONGEST_RUN + 31) / 32, LINES = 4,
                  SLICE_BYTES = 8 * MK_LINE;
    const int lane = threadIdx.x % 32, piece = lane % 8,
              row_bytes = (int)a.source.cols * SLICES / 2;
    mk_cursor c = {warp};
    int step = warp;
    MK_FOR_TILES(tile, at) {
        const int steps = mk_blocks_in(a, tile) * a.steps;
        uint32_t rows[OWN_ROWS];
#pragma unroll
        for (int i = 0; i < OWN_ROWS; i++)
            rows[i] = mk_source_row(a.schedule.tokens, a.p.source,
                                    tile.first + min(32 * i + lane, tile.count - 1));
#pragma unroll 1
        for (; step < steps; step += MK_ROW_WARPS) {
            const int byte =
                (step - mk_token_of_slot(a.by_steps, step) * a.steps) * SLICES * MK_LINE +
                16 * piece;
            const char *source = a.source.data + byte;
            uint32_t target = at.stage(c.stage) + MK_NIBBLE_CODES + mk_swizzled(lane / 8, piece);
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
#pragma unroll 1
            for (int first = 0; first < tile.count; first += 8, target += SLICES * SLICE_BYTES) {
                uint32_t own = rows[0];
#pragma unroll
                for (int i = 1; i < OWN_ROWS; i++) own = first < 32 * i ? own : rows[i];
#pragma unroll
                for (int i = 0; i < 8; i += LINES) {
                    const char *row =
                        source + (uint64_t)__shfl_sync(MK_WARP, own, first + i + lane / 8) *
                                     (uint32_t)a.source.stride;
#pragma unroll
                    for (int slice = 0; slice < SLICES; slice++)
                        mk_copy_16((target ^ 16 * i) + i * MK_LINE + slice * SLICE_BYTES,
                                   row + slice * MK_LINE, byte + slice * MK_LINE < row_bytes);
                }
            }
            asm volatile("cp.async.wait_all;" ::: "memory");
            if constexpr (Stages::BY_WORDS) {
                __syncwarp();
#pragma unroll 1
                for (int first = 0; first < tile.count; first += 8)
                    mk_order_by_words(at.stage(c.stage) + MK_NIBBLE_CODES +
                                          first * SLICES * MK_LINE,
                                      SLICE_BYTES, Stages::decoder::HAS_FAR_PAIRS);
            }
            mk_fence_for_products();
            mk_arrive(at.full(c.stage));
#pragma unroll
            for (int i = 0; i < MK_ROW_WARPS; i++) mk_advance(c, a.ring);
        }
        step -= steps;
    }
}

/* Rounded rows that follow one another come by bulk copies, a box for each eight. */
template <typename Stages>
MK_DEVICE void mk_copy_rows(const mk_nibble_args &a, mk_nibble_pipeline at) {
    constexpr int BOX_BYTES = Stages::SLICES * 8 * MK_LINE;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const int boxes = (tile.count + 7) / 8;
#pragma unroll 1
        for (int left = mk_blocks_in(a, tile) * a.steps, step = 0; left; left--) {
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            if (mk_elect()) {
                mk_arrive_expecting(at.full(c.stage), boxes * BOX_BYTES);
#pragma unroll 1
                for (int box = 0; box < boxes; box++)
                    mk_copy_box(at.stage(c.stage) + MK_NIBBLE_CODES + box * BOX_BYTES, &a.rows,
                                {0, tile.first + 8 * box, step * Stages::SLICES}, at.full(c.stage));
            }
            mk_advance(c, a.ring);
            if (++step == a.steps) step = 0;
        }
    }
}

/* Counts each slab's stored tiles, for the combine. That takes a fence, for which consumers have no
 * time; but they read a tile only once they have stored the one before. Two warps take turns. */
MK_DEVICE void mk_report_slabs(const mk_nibble_args &a, mk_nibble_pipeline at, unsigned warp) {
    int slab = 0;
    for (unsigned turn = 0;; turn++) {
        const mk_tile tile = mk_await_tile(at, turn);
        if (a.by_slabs && turn && turn % 2 == warp) {
            mk_await_phase(at.tile_read(turn % MK_TILE_RING), turn / MK_TILE_RING % 2);
            if (threadIdx.x % 32 == 0)
                asm volatile(
                    "red.release.gpu.global.add.u32 [%0], 1;" ::"l"(a.schedule.list->slabs + slab)
                    : "memory");
        }
        if (tile.expert == MK_NO_MORE_TILES) return;
        slab = tile.block;
    }
}
