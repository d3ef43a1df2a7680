/* Which weights and rows a tile multiplies, in the sm80 and the float32 main loops. Each block of
 * threads has one tile.
 *
 * A product's tile has two halves of outputs. They are neighbours, or some gates and their ups. */
#pragma once

#include "cuda/product/schedule.cuh"
#include "cuda/product/sm80/panels.cuh"

/* What the host works out for a product. */
struct mk_tiling {
    mk_schedule schedule;
    int blocks;                /* of outputs */
    int weight_unit, row_unit; /* see mk_copy_unit */
    /* A main loop's position runs from 0 to `end`: through the inputs of `weights`, and from
     * `more_at`, a whole number of stages, through any further inputs in `more`. */
    int more_at, end;
    int bits; /* of a code */
};

/* Whether most experts' rows will fit one run of 16. */
static inline bool mk_has_short_runs(const mk_groups &groups) {
    return groups.lone_rows || groups.rows <= (int64_t)12 * groups.experts;
}

static inline mk_tiling mk_make_tiling(mk_call *call, const mk_product &p, int half_outputs,
                                       int depth, int run_limit, int run_step) {
    const mk_weights &w = p.weights;
    const mk_matrix &source = p.source.matrix;
    const int64_t width = p.epilogue == MK_DIFFERENTIATE ? w.outputs : p.target.cols,
                  length = w.by_outputs ? mk_ups_lie_apart(p) ? width : w.outputs : w.inputs,
                  bytes = length * mk_code_bits(w.format) / 8;
    const auto unit_of = [&](const mk_weights &each) {
        return mk_copy_unit((int64_t)each.data | each.expert_stride | bytes, mk_line_stride(&each));
    };
    const bool has_more_inputs = p.more.data && p.epilogue != MK_ACTIVATE;
    const int more_at = has_more_inputs ? (int)mk_round_up(w.inputs, depth) : INT32_MAX;
    const mk_tiling tiling = {
        mk_schedule_runs(call, p.groups, run_limit, run_step),
        (int)mk_ceil_div(width, mk_is_gated(p) ? half_outputs : 2 * half_outputs),
        (int)mk_min(unit_of(w), unit_of(p.more.data ? p.more : w)),
        mk_copy_unit((int64_t)source.data | w.inputs * mk_size(source.type), source.stride),
        more_at,
        has_more_inputs ? more_at + w.inputs : w.inputs,
        mk_code_bits(w.format)};
    mk_check_tiles(call, tiling.schedule.most_runs * tiling.blocks);
    return tiling;
}

/* Where a half's weights begin. These are kept in the table, as main loops have no registers to
 * spare. */
struct alignas(16) mk_origin {
    const char *data;
    int64_t stride;
    int outputs; /* how many the matrix has from here on */
    int first;
    /* Its outputs lie in up to two blocks, and each of those has a row of scales. */
    mk_type scale_type;
    int64_t scale_stride;
    const char *scales[2];
};

MK_DEVICE mk_origin *mk_origin_of(bool past_more_at, int half) {
    static_assert(4 * MK_THREADS + 4 * sizeof(mk_origin) <= MK_TABLE_BYTES);
    return mk_shared_at<mk_origin>(4 * MK_THREADS) + 2 * past_more_at + half;
}

template <bool MAY_SHARE_BYTES>
MK_DEVICE void mk_find_origin(const mk_product &p, const mk_tile &tile, int half_outputs,
                              bool past_more_at, int half, bool shares_bytes) {
    const bool apart = mk_ups_lie_apart(p), of_more = apart ? half && p.more.data : past_more_at;
    const mk_weights w = of_more ? mk_weights(p.more) : mk_weights(p.weights);
    const int width = apart ? (int)p.target.cols : w.outputs,
              col = (apart ? tile.block : 2 * tile.block + half) * half_outputs,
              first = apart && half && !of_more ? width + col : col;
    mk_origin &origin = *mk_origin_of(past_more_at, half);
    origin.data =
        w.data + tile.expert * w.expert_stride +
        (MAY_SHARE_BYTES && w.by_outputs && shares_bytes ? first / 2 : first) * w.output_stride;
    origin.stride = mk_line_stride(&w);
    origin.outputs = width - col;
    if (!p.weights.scales.data) return;
    const bool down = w.scales_by_outputs; /* the inputs then go down a column */
    const int64_t row =
        (int64_t)tile.expert * (((down ? w.inputs : w.outputs) + MK_BLOCK - 1) / MK_BLOCK);
    origin.first = first;
    origin.scale_type = down && w.scales.type == MK_I32 ? MK_U8 : w.scales.type;
    origin.scale_stride = down ? w.scales.row_stride : w.scales.col_stride;
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int block = min(first + i * MK_BLOCK, w.outputs - 1) / MK_BLOCK;
        origin.scales[i] = mk_scale_address(&w.scales, down ? row : row + block, down ? block : 0);
    }
}

/* Whose output a column of the tile is. */
struct mk_column {
    const mk_weights *weights;
    int output, outputs_left; /* the latter from it to the edge, or at most 0 past that */
};

MK_DEVICE mk_column mk_column_in_tile(const mk_product &p, const mk_tile &tile, int half_outputs,
                                      bool of_more_inputs, int col) {
    const bool apart = mk_ups_lie_apart(p), is_up = apart && col >= half_outputs,
               of_more = apart ? is_up && p.more.data : of_more_inputs;
    const mk_weights *w = of_more ? &p.more : &p.weights;
    const int width = apart ? (int)p.target.cols : w->outputs,
              output = apart ? tile.block * half_outputs + col % half_outputs
                             : tile.block * 2 * half_outputs + col;
    return {w, is_up && !of_more ? width + output : output, width - output};
}

/* A block without a tile gets a count of 0. One with a tile may copy its weights at once, and the
 * rest after mk_list_rows. MAY_SHARE_BYTES is for 4-bit codes whose outputs are contiguous. */
template <bool MAY_SHARE_BYTES = false, bool FINDS_ORIGINS = true>
MK_DEVICE mk_tile mk_start_tile(const mk_product &p, const mk_tiling &t, int half_outputs) {
    const mk_schedule &s = t.schedule;
    if (!s.settled) {
        mk_start_one_ahead();
        mk_note_lone_rows(s, threadIdx.x, MK_THREADS);
    }
    /* Both loads go out together, so the entry may be one that the list does not use. */
    const unsigned run = blockIdx.x / t.blocks, runs = mk_count_runs(s);
    const mk_band band = mk_band_of_run(s, run);
    const mk_tile tile = run < runs ? mk_tile_in_band(band, blockIdx.x, t.blocks) : mk_tile{};
    if (tile.count <= 0) {
        mk_start_one_ahead();
        return {};
    }
    if (!FINDS_ORIGINS) return tile;
    if (threadIdx.x < 4)
        mk_find_origin<MAY_SHARE_BYTES>(p, tile, half_outputs, threadIdx.x / 2, threadIdx.x % 2,
                                        t.bits == 4);
    __syncthreads();
    return tile;
}

/* Waits for the rows, and fills the table with where they lie. */
MK_DEVICE void mk_list_rows(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    mk_start_one_ahead();
    *mk_table_entry(threadIdx.x) = mk_source_row(
        t.schedule.tokens, p.source, tile.first + min((int)threadIdx.x, tile.count - 1));
    __syncthreads();
}

MK_DEVICE int mk_input_at(const mk_tiling &t, int position) {
    return position >= t.more_at ? position - t.more_at : position;
}

MK_DEVICE mk_panel mk_weight_panel(const mk_product &p, const mk_tiling &t, int half,
                                   bool by_outputs, int bits, int position) {
    const auto bytes = [&](int count) { return bits == 4 ? count >> 1 : count * (bits / 8); };
    const mk_origin &from = *mk_origin_of(position >= t.more_at, half);
    const int input = mk_input_at(t, position), inputs = p.weights.inputs - input;
    if (by_outputs)
        return {from.data + (uint32_t)input * from.stride, from.stride, inputs,
                bytes(from.outputs)};
    return {from.data + (uint32_t)bytes(input), from.stride, from.outputs, bytes(inputs)};
}

MK_DEVICE mk_panel mk_row_panel(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                                int size, int position) {
    const mk_matrix &m = p.source.matrix;
    const int input = mk_input_at(t, position), inputs = p.weights.inputs;
    const uint32_t col = position >= t.more_at ? inputs + input : input;
    return {m.data + col * size, m.stride, tile.count, (inputs - input) * size};
}

/* The scale of one of a tile's outputs. */
MK_DEVICE float mk_scale_at(const mk_product &p, const mk_tiling &t, unsigned half_outputs,
                            unsigned output, int position) {
    const mk_origin &from = *mk_origin_of(position >= t.more_at, output / half_outputs);
    const unsigned input = min(mk_input_at(t, position), p.weights.inputs - 1);
    mk_scales row = {
        (char *)from.scales[((unsigned)from.first % MK_BLOCK + output % half_outputs) / MK_BLOCK]};
    row.col_stride = from.scale_stride;
    row.type = from.scale_type;
    return mk_get_scale(&row, 0, input / MK_BLOCK);
}
