/* Tiles of a weight gradient, in the sm80 and the float32 main loops. The gradient is taken as it
 * lies in memory, and each block of threads has one square of an expert's.
 *
 * A band of tiles goes down the lines together, so that its share of the operand `across` stays in
 * L2 while the operand `down` streams past. */
#pragma once

#include "cuda/product/sm80/finish.cuh"

enum { MK_SQUARE = 128, MK_BAND_SQUARES = 16 };

struct mk_operand {
    mk_rows rows;
    int length, squares, unit;
};

struct mk_gradient_tiling {
    mk_groups groups;
    mk_token_finder tokens;
    mk_operand across, down; /* one gives the gradient's columns, the other its lines */
    mk_matrix gradient;      /* the first expert's */
    int64_t expert_stride;
    bool packed; /* it is whole aligned octets of the rows' type */
};

struct mk_square {
    mk_group group;
    int expert, line, col;
};

static inline mk_operand mk_make_operand(const mk_rows &rows, int length) {
    const mk_matrix &m = rows.matrix;
    return {rows, length, (int)mk_ceil_div(length, MK_SQUARE),
            mk_copy_unit((int64_t)m.data | length * mk_size(m.type), m.stride)};
}

static inline void mk_launch_squares(mk_call *call, void (*kernel)(mk_gradient_tiling),
                                     size_t shared_bytes, const mk_weight_gradient &g) {
    const mk_weights &w = g.gradient;
    const mk_operand outputs = mk_make_operand(g.of_outputs, w.outputs),
                     inputs = mk_make_operand(g.of_inputs, w.inputs),
                     &across = w.by_outputs ? outputs : inputs,
                     &down = w.by_outputs ? inputs : outputs;
    const mk_matrix gradient = {w.data, down.length, across.length, mk_line_stride(&w),
                                mk_traits(w.format).code};
    const mk_gradient_tiling tiling = {*g.groups,
                                       mk_make_token_finder(g.groups),
                                       across,
                                       down,
                                       gradient,
                                       w.expert_stride,
                                       gradient.type == g.of_inputs.matrix.type &&
                                           mk_fits_packs(gradient, 8) && w.expert_stride % 16 == 0};
    const int64_t tiles = (int64_t)g.groups->experts * across.squares * down.squares;
    mk_check_tiles(call, tiles);
    mk_launch(call, kernel, {tiles, MK_THREADS, shared_bytes, shared_bytes}, tiling);
}

MK_DEVICE mk_square mk_start_square(const mk_gradient_tiling &t) {
    const unsigned each = t.across.squares * t.down.squares, number = blockIdx.x % each,
                   band_size = MK_BAND_SQUARES * t.down.squares, within = number % band_size,
                   first = number / band_size * MK_BAND_SQUARES,
                   band_width = min(t.across.squares - first, (unsigned)MK_BAND_SQUARES);
    const int expert = (int)(blockIdx.x / each);
    mk_start_one_ahead();
    return {mk_group_of(&t.groups, expert), expert, (int)(within / band_width) * MK_SQUARE,
            (int)(first + within % band_width) * MK_SQUARE};
}

/* The slot of the group's row, if an operand is gathered and there is such a row. */
MK_DEVICE int mk_slot_in_group(const mk_gradient_tiling &t, const mk_group &group, int row) {
    const bool wanted = (t.across.rows.gathered || t.down.rows.gathered) && row < group.count;
    return wanted ? mk_slot_of_row(t.tokens, group.first + row) : 0;
}

/* From the group's row `row` and the operand's column `col` on. */
MK_DEVICE mk_panel mk_operand_panel(const mk_operand &operand, const mk_group &group, int row,
                                    int col, int size) {
    const mk_matrix &m = operand.rows.matrix;
    return {mk_row(&m, operand.rows.gathered ? 0 : (int64_t)group.first + row) + col * size,
            m.stride, group.count - row, (operand.length - col) * size};
}

template <int PACK> MK_DEVICE void mk_update_as(const mk_gradient_tiling &t, const mk_square &s) {
    constexpr int LANES = MK_SQUARE / 8;
    const int within = threadIdx.x % LANES * 8, col = s.col + within,
              lines = col < t.across.length ? min(t.down.length - s.line, MK_SQUARE) : 0;
    mk_matrix gradient = t.gradient;
    gradient.data += s.expert * t.expert_stride;
#pragma unroll(PACK == MK_GENERAL ? 1 : 4)
    for (int line = threadIdx.x / LANES; line < lines; line += MK_THREADS / LANES) {
        float sums[8], old[8];
        mk_read_sums<MK_SQUARE>(line, within, sums);
        if (MK_UNLIKELY(s.group.update == MK_ADD)) {
            mk_unpack(mk_load<PACK, 8>(gradient, s.line + line, col), old);
#pragma unroll
            for (int i = 0; i < 8; i++) sums[i] += old[i];
        }
        mk_store(gradient, s.line + line, col, mk_make_pack<PACK, 8>(sums));
    }
}

/* Once each thread has stored its sums. */
template <int TYPE>
MK_DEVICE void mk_finish_square(const mk_gradient_tiling &t, const mk_square &square) {
    __syncthreads();
    if (t.packed) {
        mk_update_as<TYPE>(t, square);
    } else {
        mk_update_as<MK_GENERAL>(t, square);
    }
}
