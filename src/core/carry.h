/* A 16-bit gradient that is summed over many pieces. Left to itself, it would be rounded at its
 * full size for each. So between pieces the sum moves to a carry of the same type, and the gradient
 * keeps only what that could not hold. The next piece adds to this remainder, and is rounded at its
 * own size. */
#ifndef MK_CORE_CARRY_H
#define MK_CORE_CARRY_H

#include "core/product.h"

/* Float matrices as memory holds them. */
typedef struct {
    mk_matrix first;
    int64_t count, stride;
} mk_matrices;

MK_INLINE mk_matrices mk_as_stored(mk_weights gradient) {
    const mk_weights w = gradient.by_outputs ? mk_transposed(gradient) : gradient;
    const mk_matrices stored = {
        {w.data, w.outputs, w.inputs, w.output_stride, mk_traits(w.format).code},
        w.experts,
        w.expert_stride};
    return stored;
}

/* Of the carry for one expert; 0 if its gradient needs none, or it has no gradient. */
MK_INLINE int64_t mk_carry_bytes(const mk_weights *w) {
    const bool is_16_bit = w->format == MK_FORMAT_BF16 || w->format == MK_FORMAT_F16;
    return is_16_bit ? (int64_t)2 * w->outputs * w->inputs : 0;
}

struct mk_carry_args {
    mk_matrices gradient;
    char *carry;
    /* A piece of rows that was just added. It concerns only the experts that cross its two ends,
     * which take turns in one carry. Without rows, each expert has a carry of its own. */
    mk_groups piece;
    int64_t piece_rows;     /* of each but the last */
    bool is_first, is_last; /* of the carries without rows */
};

MK_INLINE int64_t mk_carry_lines(const mk_carry_args *args) {
    return args->gradient.first.rows * (args->piece.rows ? 1 : args->gradient.count);
}

/* A sum over so few pieces is no less exact without the carry's last rounding. */
enum { MK_MOST_UNCARRIED_PIECES = 3 };

/* The expert that has rows on both sides of this boundary and needs the carry, or -1. */
MK_INLINE int32_t mk_expert_across(const mk_carry_args *args, int64_t row) {
    const mk_groups *groups = &args->piece;
    int32_t low = 0, high = groups->experts;
    while (high - low > 1) {
        const int32_t middle = (low + high) / 2;
        if (mk_offset_of(groups, middle) < row) {
            low = middle;
        } else {
            high = middle;
        }
    }
    const int64_t first = mk_offset_of(groups, low),
                  end = mk_min(mk_offset_of(groups, low + 1), groups->all_rows);
    const bool crosses =
        first < row && row < end &&
        (end - 1) / args->piece_rows - first / args->piece_rows >= MK_MOST_UNCARRIED_PIECES;
    return crosses && row > 0 ? low : -1;
}

/*     sum      = gradient + carry, or only the gradient if `is_first`
 *     carry    = sum, unless `is_last`
 *     gradient = sum - carry; but 0 if that is not finite, and the sum itself if `is_last` */
typedef struct {
    char *gradient, *carry; /* a line of each; the former is null if there is nothing to do */
    bool is_first, is_last;
} mk_carry_step;

enum { MK_CARRY_STEPS = 2 };

/* The experts that cross a piece's two ends. Finding them takes longer than a line's steps. */
typedef struct {
    int32_t coming, going;
} mk_crossers;

MK_INLINE mk_crossers mk_find_crossers(const mk_carry_args *args) {
    const mk_groups *piece = &args->piece;
    mk_crossers found = {-1, -1};
    if (!piece->rows) return found;
    found.coming = mk_expert_across(args, piece->first_row);
    found.going = mk_expert_across(args, (int64_t)piece->first_row + piece->rows);
    return found;
}

/* A line's steps must be taken in order. */
MK_INLINE mk_carry_step mk_carry_step_of(const mk_carry_args *args, mk_crossers crossers,
                                         int64_t line, int number) {
    const mk_matrix *first = &args->gradient.first;
    mk_carry_step step = {NULL, args->carry + line * mk_row_bytes(first), args->is_first,
                          args->is_last};
    int64_t expert = number ? -1 : line / first->rows;
    if (args->piece.rows) {
        expert = !number                             ? crossers.coming
                 : crossers.going == crossers.coming ? -1
                                                     : crossers.going;
        step.is_first = number > 0;
        step.is_last = expert != crossers.going;
    }
    if (expert >= 0)
        step.gradient = mk_row(first, line % first->rows) + expert * args->gradient.stride;
    return step;
}

#endif
