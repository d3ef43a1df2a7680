/* For main loops in which a warp works by itself, on 16 lines of weights: eight gates and their
 * ups, or 16 outputs. A lane has the sums of two of those lines, so the epilogue needs no other
 * lane. */
#pragma once

#include "cuda/product/formats/strips.cuh"
#include "cuda/product/sm80/fragments.cuh"

/* Where eight of a warp's lines lie. */
struct mk_side {
    mk_weights weights;
    int first_col, first_line, first_output;
};

struct mk_warp_lines {
    mk_product p;
    mk_side sides[2];
    int warp_cols, col_lines; /* the target's columns for a warp, and the lines between two */
};

static inline mk_side mk_second_side(const mk_product &p) {
    const int width = (int)p.target.cols;
    if (!mk_is_gated(p)) return {p.weights, 8, 0, 0};
    if (p.recipe.interleaved) return {p.weights, 0, 1, 1};
    return p.more.data ? mk_side{p.more, 0, 0, width} : mk_side{p.weights, 0, width, width};
}

static inline mk_warp_lines mk_make_warp_lines(const mk_product &p) {
    return {p,
            {{p.weights}, mk_second_side(p)},
            mk_is_gated(p) ? MK_WARP_LINES / 2 : MK_WARP_LINES,
            mk_is_gated(p) && p.recipe.interleaved ? 2 : 1};
}

static inline bool mk_suits_warp_lines(const mk_product &p) {
    const bool is_forward =
        p.epilogue == MK_ACTIVATE ? !p.preactivation.data : p.epilogue == MK_STORE && !p.more.data;
    return is_forward && !p.weights.by_outputs && p.source.matrix.type != MK_F32 &&
           mk_fits_packs(p.source.matrix, 8);
}

/* From the side's first line. Past the target's last column, that one is repeated. */
MK_DEVICE int mk_lines_before(const mk_warp_lines &a, const mk_side &s, int col) {
    return min(s.first_col + col, (int)a.p.target.cols - 1) * a.col_lines;
}

/* Counting the ups after the gates. */
MK_DEVICE int mk_output_of(const mk_warp_lines &a, int which, int col) {
    return a.sides[which].first_output + mk_lines_before(a, a.sides[which], col);
}

MK_DEVICE int2 mk_outputs_of(const mk_warp_lines &a, int col) {
    return {mk_output_of(a, 0, col), mk_output_of(a, 1, col)};
}

/* Of a lane's two lines; or if they are a gate and its up, in the first half. */
template <int TYPE>
MK_DEVICE mk_pack<TYPE, 2> mk_results_of(const mk_warp_lines &a, int expert, int col, float2 both) {
    const mk_product &p = a.p;
    float sums[2] = {both.x, both.y};
#pragma unroll
    for (int j = 0; j < 2; j++)
        sums[j] += p.bias.data ? mk_get_float(&p.bias, expert, mk_output_of(a, j, col)) : -0.0F;
    if (p.epilogue == MK_ACTIVATE) {
        float gates[2];
        mk_unpack(mk_make_pack<TYPE, 2>(sums), gates);
        float ups[2] = {p.recipe.gated ? gates[1] : 0, 0};
        mk_activate_columns<TYPE>(p.recipe, gates, ups, sums);
    }
    return mk_make_pack<TYPE, 2>(sums);
}

MK_DEVICE void mk_store_results(const mk_product &p, int row, int col, uint32_t results) {
    uint16_t *target = (uint16_t *)mk_row(&p.target, row);
    if (col < p.target.cols) target[col] = (uint16_t)results;
    if (!mk_is_gated(p) && col + 8 < p.target.cols) target[col + 8] = results >> 16;
}
