/* A consumer's lines of 4-bit weights. product.cu has a sketch. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm90/tiles.cuh"

enum {
    MK_NIBBLE_DEPTH = 2 * MK_LINE,
    MK_SIDE = 128, /* lines */
    MK_NIBBLE_CODES = 2 * MK_SIDE * MK_LINE,
    MK_NIBBLE_CONSUMERS = 512
};

struct mk_nibble_args : mk_tiled_product {
    mk_matrix source; /* or its FP8 codes, with each row's scale behind them */
    /* A tile is up to `tile_blocks` of all blocks, and `blocks` counts a run's tiles. */
    int all_blocks, tile_blocks;
    mk_token_finder by_steps; /* divides by a block's steps */
    int block_lines, outputs; /* of gates alone, if they `lie_apart` from the ups */
    int group_shift, groups;
    int joined_bytes; /* 4 or 8 if a lane can load a stage's scales at once, and else 0 */
    bool lie_apart, adjusts_sums; /* the latter by a factor, a term or a bias */
    int end_steps; /* at each end of a line, that go by these maps of `weights` and `more` */
    /* A tile's scales come into one of up to two tables. */
    int tables, table_bytes, side_bytes;
    bool by_slabs; /* all runs' first tiles come first, and so on */
    CUtensorMap ends[2];
};

/* Consumers have no registers for what the compiler would work out ahead of their loops. */
MK_DEVICE unsigned mk_thread() {
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* Where the 16 lines of one of a consumer's warps begin in a stage. */
MK_DEVICE int mk_first_line(const mk_nibble_args &a, unsigned consumer, unsigned warp) {
    return a.lie_apart ? warp / 2 * MK_SIDE + 32 * consumer + warp % 2 * 16
                       : MK_PANEL * consumer + 16 * warp;
}

/* A lane has this one of those and the next, so a word of results is two neighbouring outputs.
 * Neighbouring quads are four lines apart, and their halves of a line in different banks. */
MK_DEVICE int mk_line_in_warp(unsigned thread) {
    return (thread & 4) | (thread / 4 & 2) | (thread / 2 & 8);
}

MK_DEVICE int mk_lane_line(const mk_nibble_args &a) {
    const unsigned thread = mk_thread();
    return mk_first_line(a, thread / 128, thread / 32 % 4) + mk_line_in_warp(thread);
}

/* One of a stage's lines, in its matrix. Past the last two, those are repeated. */
MK_DEVICE mk_panel_source mk_source_of_line(const mk_nibble_args &a, int block, unsigned line) {
    const auto [w, first] = mk_source_of_panel<MK_SIDE>(a, block, line / MK_SIDE);
    return {w, min(first + (int)(line % MK_SIDE), a.p.weights.outputs - 2)};
}

/* The scales of one of a lane's lines, from block to block. */
template <bool HAS_ZERO_POINTS> struct mk_line_scales {
    const char *scales, *zero_points;
    int line;

    __device__ __forceinline__ void turn_to(const mk_nibble_args &a, const mk_tile &tile,
                                            uint32_t table, int which) {
        const int own_line = mk_lane_line(a), side = a.lie_apart && own_line >= MK_SIDE;
        const auto [w, first] = mk_source_of_line(a, tile.block, own_line);
        line = first;
        scales = a.table_bytes
                     ? &mk_shared<char>(table + side * a.side_bytes +
                                        (first + which -
                                         mk_source_of_panel<MK_SIDE>(a, tile.block, side).first) *
                                            (int)a.p.weights.scales.row_stride)
                     : mk_scale_row_of(w, tile.expert, first + which).data;
        if (HAS_ZERO_POINTS)
            zero_points = (const char *)mk_zero_points_of_line(w, tile.expert, first + which);
    }

    /* Gates and ups have the same strides. */
    __device__ __forceinline__ void go_to_next_block(const mk_nibble_args &a) {
        const mk_weights &w = a.p.weights;
        const int step = min(a.block_lines, w.outputs - 2 - line);
        line += step;
        scales += (int64_t)step * (int)w.scales.row_stride;
        if (HAS_ZERO_POINTS) zero_points += (int64_t)step * (int)w.zero_points.line_stride;
    }
};

/* Past a line's end it is 0, as a code of 0 less a zero point is no zero. */
MK_DEVICE uint32_t mk_load_group(const mk_nibble_args &a, mk_type type, const char *line,
                                 unsigned first, int skipped = 0) {
    uint32_t bits = 0;
#define MK_LOAD_IF(suffix) /* where the compiler would branch */                                   \
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, %2; @p ld." suffix " %0, [%3]; }"             \
                 : "+r"(bits)                                                                      \
                 : "r"(first), "r"(a.groups - skipped),                                            \
                   "l"(line + first * mk_size(type) + skipped * mk_size(type)))
    if (mk_size(type) == 1)
        MK_LOAD_IF("u8");
    else
        MK_LOAD_IF("u16");
#undef MK_LOAD_IF
    return bits;
}

/* Likewise `joined_bytes` of them. Every load costs a cycle of the cache for each line. */
MK_DEVICE void mk_load_groups(const mk_nibble_args &a, mk_type type, const char *line,
                              unsigned first, uint32_t &low, uint32_t &high) {
    low = high = 0;
    asm volatile("{ .reg .pred p, q; setp.lt.s32 p, %2, %3; setp.eq.and.s32 p|q, %4, 8, p; "
                 "@p ld.v2.b32 {%0, %1}, [%5]; @q ld.b32 %0, [%5]; }"
                 : "+r"(low), "+r"(high)
                 : "r"(first), "r"(a.groups), "r"(a.joined_bytes),
                   "l"(line + first * mk_size(type)));
}

/* 32 codes of both of a lane's lines. `own` is the first line's first piece in the stage. */
MK_DEVICE void mk_read_piece(uint32_t own, int piece, uint32_t (&words)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; i++) mk_read_four((own ^ 16 * (piece ^ i)) + i * MK_LINE, words[i]);
}

/* Eight rows have all their slices together, so that each step lies at a constant offset. */
MK_DEVICE uint64_t mk_describe_step(uint64_t rows, int step) {
    return rows + step / 4 * 8 * MK_LINE / 16 + step % 4 * 2;
}
