/* What a back end offers for the experts: one grouped product, one product for the weights'
 * gradients, and a few small steps around them. src/ops puts them in order. */
#ifndef MK_CORE_PRODUCT_H
#define MK_CORE_PRODUCT_H

#include "core/kernels.h"
#include "formats/formats.h"

/* Which expert has which rows. Kernels work on one piece of the rows, and number rows from the
 * piece's first: `slots`, and every matrix with a row for each row, begin there. */
struct mk_groups {
    mk_matrix offsets; /* [E + 1], of all pieces; on the GPU they may hold anything */
    int32_t experts, all_rows;
    int32_t first_row, rows; /* the piece */
    /* Where rows stand for a plan's slots: each row's token * top_k + slot. */
    const int32_t *slots;
    int32_t top_k;
    /* If the back end `skips_plan`, a few tokens come without offsets or slots. Each slot is then a
     * row alone, of its expert in lone_ids. The first product then fills the plan's `lone_rows`. */
    mk_matrix lone_ids;
    int32_t *lone_rows;
    /* The back end's own: scratch of the size it asked for, aligned to 128 bytes, and a note of
     * what that holds, which is 0 for each new piece. */
    char *scratch;
    int32_t scratch_state, scratch_progress;
    bool accumulates; /* no gradient is overwritten */
};

/* What a back end sizes its scratch by. It must not shrink as a size grows. */
typedef struct {
    int64_t experts, rows; /* of a piece */
    int64_t tokens;        /* that the piece's rows may be gathered from */
    int64_t longest_row;   /* of any source or target */
    bool backward;
} mk_scratch_sizes;

/* What a piece does to a sum over all of an expert's rows. */
typedef enum { MK_LEAVE, MK_OVERWRITE, MK_ADD } mk_update;

/* An expert's rows in a piece. One without any rows is overwritten by the piece where they would
 * be. */
typedef struct {
    int32_t first, count;
    mk_update update;
} mk_group;

MK_INLINE int64_t mk_clamp(int64_t value, int64_t least, int64_t most) {
    return mk_min(mk_max(value, least), most);
}

/* One expert may have all rows, without data for its offsets. */
MK_INLINE bool mk_is_one_group(const mk_groups *groups) {
    return !groups->offsets.data && !groups->lone_rows;
}

MK_INLINE int64_t mk_offset_of(const mk_groups *groups, int32_t expert) {
    return groups->offsets.data ? mk_get_int(&groups->offsets, 0, expert)
                                : expert * groups->all_rows;
}

MK_INLINE mk_group mk_group_of(const mk_groups *groups, int32_t expert) {
    const int64_t begin = mk_clamp(mk_offset_of(groups, expert), 0, groups->all_rows),
                  end = mk_clamp(mk_offset_of(groups, expert + 1), begin, groups->all_rows),
                  first = mk_clamp(begin - groups->first_row, 0, groups->rows),
                  count = mk_clamp(end - groups->first_row, 0, groups->rows) - first;
    mk_group group = {(int32_t)first, (int32_t)count, MK_LEAVE};
    if (count) group.update = begin < groups->first_row ? MK_ADD : MK_OVERWRITE;
    const int64_t stop = (int64_t)groups->first_row + groups->rows;
    if (begin == end && begin >= groups->first_row && (begin < stop || stop == groups->all_rows))
        group.update = MK_OVERWRITE;
    if (groups->accumulates) group.update = count ? MK_ADD : MK_LEAVE;
    return group;
}

/* An expert's rows are cut into the fewest runs of up to `limit`, all about as long, in whole steps
 * but for the last. */
MK_INLINE int32_t mk_run_length(int32_t rows, int32_t limit, int32_t step) {
    const uint32_t runs = ((uint32_t)rows + (uint32_t)limit - 1) / (uint32_t)limit;
    if (rows == 0) return limit;
    const uint32_t even_share = ((uint32_t)rows + runs - 1) / runs;
    return (int32_t)((even_share + (uint32_t)step - 1) / (uint32_t)step) * step;
}

MK_INLINE int64_t mk_most_runs(int64_t rows, int64_t experts, int64_t limit) {
    return mk_min(rows, rows / limit + experts);
}

typedef struct {
    mk_matrix matrix;
    bool gathered; /* the matrix holds tokens, and row r is the token of slots[r] */
} mk_rows;

/* Rows in FP8, with a scale for each MK_BLOCK columns. */
struct mk_fp8_rows {
    mk_matrix codes;
    mk_scales scales;
};

/* One of an adapter's two factors: `scale` times a matrix [rank, length] for each expert. */
typedef struct {
    char *data;
    int64_t expert_stride, rank_stride, stride; /* bytes, any at all */
    mk_type type;
    int32_t rank, length;
    float scale;
} mk_factor;

enum { MK_RANK_STEP = 16 };

/* A low-rank term: each row's sums gain its line of `rows` times its expert's factor, rounded to
 * the rows' type. They do so after any global scale and before the bias. The factor's scale is 1,
 * and its length is all outputs, as the bias counts them. */
typedef struct {
    mk_matrix rows; /* [rows, rank]; on the GPU, 16-bit lines end in zeros up to MK_RANK_STEP */
    mk_factor factor;
} mk_term;

/* What becomes of a row's float32 sums s, which include the bias. Results have the source's type.
 *
 *     MK_STORE          target = s
 *     MK_ACTIVATE       preactivation = s;  target = activate(s, rounded to the type)
 *     MK_DIFFERENTIATE  s is the gradient of the activation's result, before the slot's weight:
 *                       target = the gradient of the preactivation, given weight * s
 *                       activated = weight * activate(preactivation)
 *                       dots = s . activate(preactivation), in parts of MK_DOT_COLUMNS
 *
 * To differentiate, s may be rounded to the type's precision but not to its range: in float16 it
 * can overflow where weight * s does not. */
typedef enum { MK_STORE, MK_ACTIVATE, MK_DIFFERENTIATE } mk_epilogue;

enum { MK_DOT_COLUMNS = 64 };

/* Each row of the source times its expert's weights. Rows of no expert are left alone. */
struct mk_product {
    mk_groups *groups;
    mk_rows source;
    /* `more` is for gate and up apart, and has the shape and order of `weights`, and is packed if
     * that is. To activate, it holds further outputs: the ups. To store, it holds further inputs.
     */
    mk_weights weights, more;
    mk_matrix bias; /* optional, [E, all outputs]; never to differentiate */
    mk_term term;   /* optional, and never with `coded_source` */
    mk_epilogue epilogue;
    mk_activation recipe;
    mk_matrix target;
    mk_matrix preactivation; /* optional to activate */
    /* Optional, to activate: row r of the preactivation goes to its row kept_rows[slots[r]]. */
    const int32_t *kept_rows;
    mk_matrix slot_weights, activated, dots; /* each optional; [T, k], [rows, I] and float32 */
    bool batch_invariant;
    /* The very next step is a product of the target, on these groups, which may begin on the rows
     * that are done. */
    bool hands_on;
    /* Later steps have work that needs no product, and should start as soon as they can. */
    bool makes_way;
    /* With `batch_invariant`, only such a product may have other bits without offsets than with. */
    bool may_be_router;
    /* The product may round its source to 8 bits, in blocks of one row, if the weights are
     * quantised. With `batch_invariant`, whether it does must not depend on the rows. */
    bool quantize_tokens;
    mk_matrix spare; /* optional: as large as the source, or that itself, to round it into */
    /* Optional, if the back end `takes_codes`: these take the place of the source's and the
     * target's data. The latter needs the former, and is for activating. */
    const mk_fp8_rows *coded_source, *coded_target;
    /* Optional, if the back end `takes_codes`: the product also does this to its target, which
     * then need not hold the results. */
    const mk_combine_args *combine;
};

/* Of 4-bit weights: whether a product on FP8 tensor cores can take their scales as they are. */
MK_INLINE bool mk_is_exact_in_fp8(const mk_weights *w) {
    return w->format == MK_FORMAT_MXFP4 ||
           (w->format == MK_FORMAT_INT4 && 1 << w->group_shift >= MK_BLOCK && !w->zero_points.data);
}

/* Whether one format's own kernel could take both matrices. */
MK_INLINE bool mk_has_one_format(const mk_product *p) {
    return !p->more.data ||
           (p->more.format == p->weights.format && p->more.group_shift == p->weights.group_shift);
}

/* gradient[e] = the sum over e's rows r of of_outputs[r] (outer product) of_inputs[r], in float32,
 * and rounded to the gradient's format. At most one side is gathered; both have one type. */
struct mk_weight_gradient {
    mk_groups *groups;
    mk_rows of_outputs, of_inputs;
    mk_weights gradient; /* updated as mk_group_of says */
};

/* gradient[e] = the sum over e's rows of the slot's weight (1 if absent) times the row. */
struct mk_bias_gradient_args {
    const mk_groups *groups;
    mk_rows source;
    mk_matrix slot_weights;
    mk_matrix gradient; /* float32 [E, columns], updated as mk_group_of says */
};

/* For each slot whose row r is in the piece, the sum of whichever of these are given:
 *
 *     the parts dots[r],  tokens[t] . by_row[r],  tokens[t] . by_expert[ids[t, slot]]
 *
 * The first piece also gives mk_rowless_gradient to the slots that have no row. */
struct mk_slot_gradient_args {
    const mk_groups *groups;
    mk_matrix plan_rows, ids; /* [T, k] */
    mk_matrix dots, tokens, by_row, by_expert;
    mk_matrix gradient; /* float32 [T, k] */
};

/* local_ids = map[ids], or what mk_expert makes of an id or entry that names no expert. */
struct mk_map_ids_args {
    mk_matrix ids, map, local_ids; /* the last is int32 */
    int32_t experts;
};

/* target[r] = the slot's weight (1 if absent) times its token, for each row of an expert. */
struct mk_gather_args {
    const mk_groups *groups;
    mk_matrix plan_rows; /* [T, k] */
    mk_matrix tokens, slot_weights, target;
};

/* For both directions. The values are floats with inputs contiguous, and neither is transposed.
 * Only formats with groups are quantised this way. */
struct mk_weight_cast_args {
    mk_weights values, codes;
};

/* Follows the products, and gives zeros to the rows before offsets[0] and from offsets[E] on. If
 * the offsets are negative or fall, which only the GPU meets, all else here becomes NaN instead. */
struct mk_clear_args {
    mk_matrix offsets;
    mk_matrix target; /* of all pieces' rows; optional, like the rest */
    mk_weights gradients[3];
    mk_matrix bias_gradients[2];
};

#endif
