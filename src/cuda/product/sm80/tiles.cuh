/* Which weights and rows a tile multiplies, in the sm80 and the float32 main loops. Each block of
 * threads has one tile.
 *
 * A product's tile has two halves of outputs. They are neighbours, or some gates and their ups. */
#pragma once

#include "cuda/packs.cuh"
#include "cuda/product/schedule.cuh"
#include "cuda/product/sm80/panels.cuh"

/* What the host works out for a product. */
struct mk_tiling {
    mk_schedule schedule;
    int blocks;                /* of outputs */
    int weight_unit, row_unit; /* see mk_copy_unit */
    bool packed;               /* the epilogue's octets are aligned */
};

MK_INLINE bool mk_is_gated(const mk_product &p) {
    return p.epilogue == MK_ACTIVATE && p.recipe.gated;
}

MK_INLINE bool mk_ups_lie_apart(const mk_product &p) {
    return mk_is_gated(p) && !p.recipe.interleaved;
}

/* A main loop runs once for the inputs of `weights`, and once for any further ones in `more`. */
MK_INLINE int mk_count_parts(const mk_product &p) {
    return p.more.data && p.epilogue != MK_ACTIVATE ? 2 : 1;
}

MK_INLINE int64_t mk_line_stride(const mk_weights &w) {
    return w.by_outputs ? w.input_stride : w.output_stride;
}

static inline bool mk_aligns_octets(mk_matrix m) {
    m.cols = 0; /* a last, short octet is the epilogue's business */
    return !m.data || mk_fits_packs(m, 8);
}

static inline mk_tiling mk_make_tiling(mk_call *call, const mk_product &p, int half_outputs,
                                       int run_limit, int run_step) {
    const mk_weights &w = p.weights;
    const mk_matrix &source = p.source.matrix;
    const int64_t width = p.epilogue == MK_DIFFERENTIATE ? w.outputs : p.target.cols,
                  length = w.by_outputs ? mk_ups_lie_apart(p) ? width : w.outputs : w.inputs,
                  bytes = length * mk_traits(w.format).bits / 8;
    const auto unit_of = [&](const mk_weights &each) {
        return mk_copy_unit((int64_t)each.data | each.expert_stride | bytes, mk_line_stride(each));
    };
    const bool has_ups_at_width = p.preactivation.data && p.recipe.gated && !p.recipe.interleaved;
    const mk_tiling tiling = {
        mk_schedule_runs(call, p.groups, run_limit, run_step),
        (int)mk_ceil_div(width, mk_is_gated(p) ? half_outputs : 2 * half_outputs),
        (int)mk_min(unit_of(w), unit_of(p.more.data ? p.more : w)),
        mk_copy_unit((int64_t)source.data | w.inputs * mk_size(source.type), source.stride),
        mk_aligns_octets(p.target) && mk_aligns_octets(p.preactivation) &&
            mk_aligns_octets(p.activated) && !(has_ups_at_width && width % 8)};
    mk_check_tiles(call, tiling.schedule.most_runs * tiling.blocks);
    return tiling;
}

/* A block without a tile gets a count of 0. One with a tile may read its weights at once, and the
 * rest after mk_list_rows. */
MK_DEVICE mk_tile mk_start_tile(const mk_tiling &tiling) {
    const mk_schedule &s = tiling.schedule;
    if (!s.settled) {
        mk_start_one_ahead();
        mk_note_lone_rows(s, threadIdx.x, MK_THREADS);
    }
    /* Both loads go out together, so the entry may be one that the list does not use. */
    const unsigned run = blockIdx.x / tiling.blocks, runs = mk_count_runs(s);
    const mk_band band = mk_band_of_run(s, run);
    const mk_tile tile = run < runs ? mk_tile_in_band(band, blockIdx.x, tiling.blocks) : mk_tile{};
    if (tile.count <= 0) mk_start_one_ahead();
    return tile;
}

/* Waits for the rows, and fills the table with where they lie. */
MK_DEVICE void mk_list_rows(const mk_product &p, const mk_tiling &tiling, const mk_tile &tile) {
    mk_start_one_ahead();
    mk_shared_at<int>(0)[threadIdx.x] = mk_source_row(
        tiling.schedule.tokens, p.source, tile.first + min((int)threadIdx.x, tile.count - 1));
    __syncthreads();
}

struct mk_half {
    const char *data;
    int64_t stride;
    int first, outputs; /* its first output in the matrix, and how many may follow from there */
    bool of_more;
};

MK_DEVICE mk_half mk_half_of_tile(const mk_product &p, const mk_tile &tile, int part, int half,
                                  int half_outputs) {
    const mk_weights &w = p.weights, &more = p.more;
    const bool apart = mk_ups_lie_apart(p), of_more = apart ? half && more.data : part;
    const int width = apart ? (int)p.target.cols : w.outputs,
              col = (apart ? tile.block : 2 * tile.block + half) * half_outputs,
              first = apart && half && !of_more ? width + col : col;
    return {(of_more ? more.data : w.data) +
                tile.expert * (of_more ? more.expert_stride : w.expert_stride) +
                first * (of_more ? more.output_stride : w.output_stride),
            of_more ? mk_line_stride(more) : mk_line_stride(w), first, width - col, of_more};
}

/* The panels of the stage that begins at `input`. */
MK_DEVICE mk_panel mk_weight_panel(const mk_product &p, const mk_half &half, bool by_outputs,
                                   int bits, int input) {
    const int inputs = p.weights.inputs - input;
    if (by_outputs)
        return {half.data + input * half.stride, half.stride, inputs, half.outputs * bits / 8};
    return {half.data + input * bits / 8, half.stride, half.outputs, inputs * bits / 8};
}

MK_DEVICE mk_panel mk_row_panel(const mk_product &p, const mk_tile &tile, int part, int size,
                                int input) {
    const mk_matrix &m = p.source.matrix;
    return {m.data + (part * p.weights.inputs + input) * size, m.stride, tile.count,
            (p.weights.inputs - input) * size};
}

/* The scales of one output, which stands in for any past the matrix's end. */
struct mk_scale_line {
    mk_scales scales;
    int64_t row, col;
};

MK_DEVICE mk_scale_line mk_scales_of_output(const mk_product &p, const mk_tile &tile,
                                            const mk_half &half, int output) {
    const mk_weights &w = p.weights;
    const int block = min(half.first + output, w.outputs - 1) / MK_BLOCK,
              rows = ((w.scales_by_outputs ? w.inputs : w.outputs) + MK_BLOCK - 1) / MK_BLOCK;
    return {half.of_more ? p.more.scales : w.scales,
            (int64_t)tile.expert * rows + (w.scales_by_outputs ? 0 : block),
            w.scales_by_outputs ? block : 0};
}

MK_DEVICE float mk_scale_of_input(const mk_product &p, const mk_scale_line &line, int input) {
    const int block = min(input, p.weights.inputs - 1) / MK_BLOCK;
    const bool down = p.weights.scales_by_outputs;
    return mk_get_scale(&line.scales, line.row + (down ? block : 0), line.col + (down ? 0 : block));
}
