/* What a back end provides: checked arguments, and a table of kernels that take them.
 * A kernel whose outputs are all empty is not called. */
#ifndef MK_CORE_KERNELS_H
#define MK_CORE_KERNELS_H

#include "core/call.h"
#include "math/recipes.h"
#include "moekit/plan.h"

typedef struct {
    mk_matrix logits, bias, mask, given_ids, ids, weights;
    mk_weighting rule;
    int32_t experts, top_k, groups, top_groups, group_score;
    bool by_score; /* keys are scores plus biases, not logits */
} mk_route_args;

typedef struct {
    mk_matrix grad_weights, logits, mask, ids, grad_logits;
    mk_weighting rule;
} mk_route_backward_args;

/* A plan cuts the slots into at most MK_PLAN_PARTS runs and counts each in a row of the workspace:
 * E counts, rounded up to a multiple of four, then four more words. Up to MK_PLAN_LEAST_PART slots
 * need no workspace. */
enum { MK_PLAN_PARTS = 128, MK_PLAN_LEAST_PART = 512 };
/* A dispatch plans with a key for each rank besides the experts. This many fit in shared memory. */
enum { MK_PLAN_MOST_KEYS = MOEKIT_MAX_EXPERTS + 256 };
MK_INLINE int32_t mk_plan_part_stride(int32_t experts) { return (experts + 7) & ~3; }
MK_INLINE int64_t mk_plan_most_parts(int64_t slots) {
    return mk_min(mk_ceil_div(slots, MK_PLAN_LEAST_PART), MK_PLAN_PARTS);
}

typedef struct {
    mk_matrix ids;
    int32_t *counts, *offsets, *rows, *slots, *invalid, *part_counts;
    int32_t experts, slot_count, row_count, align;
    int32_t capacity; /* INT32_MAX for none */
    bool fixed;
    bool from_mask; /* slot j has expert j where `ids` is non-zero */
} mk_plan_args;

/* The rows that an expert spans, given how many slots it keeps. */
MK_INLINE int32_t mk_plan_span(const mk_plan_args *args, int32_t kept) {
    uint32_t align = (uint32_t)args->align,
             last = (uint32_t)(args->fixed ? args->capacity : kept) + align - 1;
    if (__builtin_expect((align & (align - 1)) != 0, 0)) return (int32_t)(last - last % align);
    return (int32_t)(last & ~(align - 1));
}

/* The entry of `rows` for a slot that gets no row. It is `kept` if it has an expert, and is within
 * that one's capacity. */
MK_INLINE int32_t mk_no_row(int32_t expert, bool kept) {
    return kept || expert == MK_INVALID_EXPERT ? MOEKIT_LOST_ROW : -1;
}

/* A plan as the operations that follow it see it. */
typedef struct {
    mk_matrix rows; /* [T, k] */
    const int32_t *slots;
    int32_t row_count;
} mk_places;

MK_INLINE bool mk_is_row(const mk_places *places, int32_t row) {
    return (uint32_t)row < (uint32_t)places->row_count;
}

/* The weight's gradient of a slot that has no row. */
MK_INLINE float mk_rowless_gradient(int32_t row) { return row == MOEKIT_LOST_ROW ? NAN : 0; }

/* The bits of a row that has no slot: zeros for padding, and if it is lost, NaN in any float type.
 */
MK_INLINE uint32_t mk_slotless_word(int32_t slot) { return slot == MOEKIT_LOST_ROW ? ~0U : 0; }

/* Padding is shared out with the tokens: "token" t also clears the padding among rows t * k to
 * t * k + k - 1, and extra tokens past the last cover the remaining rows. */
MK_INLINE int64_t mk_tokens_with_padding(const mk_places *places) {
    return mk_max(places->rows.rows, mk_ceil_div(places->row_count, places->rows.cols));
}

typedef struct {
    const int32_t *counts, *offsets;
    int32_t *block_experts;
    int64_t block, blocks;
    int32_t experts;
} mk_block_experts_args;

typedef struct {
    mk_matrix x, rows;
    mk_scales x_scales, row_scales;
    mk_places places;
} mk_permute_args;

/* For the kernels of expert parallelism, whose amount of work only the device knows. */
typedef struct {
    const int32_t *count; /* of the tokens or rows to work on */
    int64_t max_sms;      /* 0 for all */
} mk_reach;

/* `sum` differs from `combine` in finding its rows at `addresses` (null for none), with any scales
 * `scales_offset` bytes behind them. It takes only types and alignment from `rows` and
 * `row_scales`, and only sizes from `places`. */
typedef struct {
    mk_matrix rows, weights, y;
    mk_scales row_scales;
    mk_places places;
    bool fp8;
    char *const *addresses;
    int64_t scales_offset;
    mk_reach reach;
    mk_matrix start;   /* optional, like y: what the sums of rows that are not FP8 start from */
    int32_t first_row; /* the plan's number for row 0 of `rows`; the places count from there */
} mk_combine_args;

/* A slot's row, or null. */
MK_INLINE char *mk_combine_source(const mk_combine_args *args, int64_t token, int64_t slot) {
    if (args->addresses) return args->addresses[token * args->places.rows.cols + slot];
    const int32_t row =
        (int32_t)((uint32_t)mk_ints(&args->places.rows, token)[slot] - (uint32_t)args->first_row);
    return mk_is_row(&args->places, row) ? mk_row(&args->rows, row) : NULL;
}

MK_INLINE bool mk_is_lost(const mk_combine_args *args, int64_t token, int64_t slot) {
    return !args->addresses && mk_ints(&args->places.rows, token)[slot] == MOEKIT_LOST_ROW;
}

/* Such a sum starts from -0, to which adding any number gives that number. */
MK_INLINE bool mk_is_copy(const mk_combine_args *args, int64_t token) {
    if (args->addresses || args->weights.data || args->places.rows.cols < 2) return false;
    const int32_t *rows = mk_ints(&args->places.rows, token);
    return rows[1] == MOEKIT_NO_MORE_ROWS && mk_is_row(&args->places, rows[0]);
}

/* Column `col` of a token's sum of int32 rows. */
MK_INLINE int32_t mk_combine_ints(const mk_combine_args *args, int64_t token, int64_t col) {
    double sum = 0;
    for (int64_t slot = 0; slot < args->places.rows.cols; slot++) {
        const int32_t *row = (const int32_t *)mk_combine_source(args, token, slot);
        if (row)
            sum = fma((double)mk_get_weight(&args->weights, token, slot), (double)row[col], sum);
        if (mk_is_lost(args, token, slot)) sum = NAN;
    }
    return isnan(sum) ? 0 : (int32_t)fmax(fmin(sum, (double)INT32_MAX), (double)INT32_MIN);
}

/* Writes each token to its k addresses (null for none), quantising it if only the rows have scales.
 * Each address gets the layout of the first of `rows` and `row_scales`. */
typedef struct {
    mk_matrix x, rows;
    mk_scales x_scales, row_scales;
    char *const *addresses;
    int64_t top_k, copies; /* about how many of a token's addresses are in use */
    mk_reach reach;
} mk_spread_args;

enum { MK_ZERO_ROW = -1, MK_KEEP_ROW = -2 };

/* Row i of the target becomes row from[i] of the source, or one of the two above. */
typedef struct {
    mk_matrix source, target;
    mk_scales source_scales, target_scales;
    const int32_t *from;
    mk_reach reach;
} mk_fetch_args;

typedef struct {
    mk_matrix grad_y, rows, weights, grad_rows, grad_weights;
    mk_places places;
} mk_combine_backward_args;

/* For both directions. */
typedef struct {
    mk_matrix x, codes;
    mk_scales scales;
    int64_t matrix_rows; /* x is a stack of matrices of this many rows */
    bool tiles, transpose;
} mk_cast_args;

MK_INLINE int64_t mk_scale_row(const mk_cast_args *args, int64_t row) {
    if (!args->tiles) return row;
    return row / args->matrix_rows * mk_ceil_div(args->matrix_rows, MK_BLOCK) +
           row % args->matrix_rows / MK_BLOCK;
}

/* Tiled and transposed quantising work on 128 x 128 tiles of x. */
typedef struct {
    int64_t row, col, rows, cols;
} mk_window;

typedef struct {
    mk_window x, codes;
    int64_t scale_row; /* of a scale for the whole tile */
} mk_cast_tile;

MK_INLINE int64_t mk_cast_tiles(const mk_cast_args *args) {
    return args->x.rows / args->matrix_rows * mk_ceil_div(args->matrix_rows, MK_BLOCK) *
           mk_ceil_div(args->x.cols, MK_BLOCK);
}

MK_INLINE mk_cast_tile mk_cast_tile_at(const mk_cast_args *args, int64_t index) {
    int64_t height = args->matrix_rows, width = args->x.cols;
    int64_t down = mk_ceil_div(height, MK_BLOCK), across = mk_ceil_div(width, MK_BLOCK);
    int64_t band = index / across, matrix = band / down;
    int64_t row = (band - matrix * down) * MK_BLOCK, col = (index - band * across) * MK_BLOCK;
    mk_window x = {matrix * height + row, col, mk_min(height - row, MK_BLOCK),
                   mk_min(width - col, MK_BLOCK)};
    mk_window turned = {matrix * width + col, row, x.cols, x.rows};
    mk_cast_tile tile = {x, args->transpose ? turned : x,
                         args->transpose ? matrix * across + col / MK_BLOCK : band};
    return tile;
}

/* For both directions: backward reads y as the gradient. */
typedef struct {
    mk_matrix x, weights, y, grad_x, grad_weights;
    mk_scales scales;
    mk_activation recipe;
} mk_activate_args;

typedef struct {
    mk_matrix ids, mask, counts;
} mk_count_args;

/* For both losses (the z-loss has no counts) in both directions (forward has no grad_logits). */
typedef struct {
    mk_matrix logits, counts, mask, grad_loss, grad_logits;
    float *loss;
    float *factors; /* workspace [S]: what a sequence's terms are multiplied by; 0 if it has none */
    float *terms;   /* workspace [T] */
    int32_t sequences, length, score;
} mk_loss_args;

MK_INLINE float mk_loss_factor(const mk_loss_args *args, int64_t tokens, double slots) {
    if (tokens == 0) return 0;
    if (!args->counts.data) return 1.0F / (float)tokens;
    /* Without slots every term is 0 already. */
    return (float)((double)args->logits.cols / ((double)tokens * (slots < 1 ? 1 : slots)));
}

typedef struct {
    mk_matrix bias, counts, new_bias;
    float rate;
} mk_balance_bias_args;

typedef struct {
    mk_matrix ids, weights, draws, kept_ids;
} mk_random_routing_args;

typedef struct {
    mk_plan_args plan; /* of the ids, in the workspace, already run */
    mk_matrix weights, capacities, kept_ids;
    int64_t capacity;
} mk_drop_args;

MK_INLINE int32_t mk_drop_capacity(const mk_drop_args *args, int32_t expert) {
    int64_t capacity =
        args->capacities.data ? mk_get_int(&args->capacities, 0, expert) : args->capacity;
    return (int32_t)mk_min(mk_max(capacity, 0), INT32_MAX);
}

typedef struct {
    mk_matrix counts, capacities, granted;
} mk_share_capacity_args;

/* For both directions. */
typedef struct {
    mk_matrix ids, values, dense, mask;
    int32_t experts;
} mk_dense_args;

typedef struct {
    mk_matrix row_map, row_weights, rows, weights;
} mk_pack_args;

typedef struct {
    mk_matrix sizes, order;
    int32_t *rows, *slots, row_count;
} mk_chunk_args;

/* In product.h. */
typedef struct mk_groups mk_groups;
typedef struct mk_product mk_product;
typedef struct mk_fp8_rows mk_fp8_rows;
typedef struct mk_weight_gradient mk_weight_gradient;
typedef struct mk_weight_cast_args mk_weight_cast_args;
typedef struct mk_map_ids_args mk_map_ids_args;
typedef struct mk_gather_args mk_gather_args;
typedef struct mk_clear_args mk_clear_args;
typedef struct mk_bias_gradient_args mk_bias_gradient_args;
typedef struct mk_slot_gradient_args mk_slot_gradient_args;
typedef struct mk_carry_args mk_carry_args; /* in carry.h */
/* In factors.h. */
typedef struct mk_staging mk_staging;
typedef struct mk_projection mk_projection;

typedef struct {
    void (*route)(mk_call *, const mk_route_args *);
    void (*route_backward)(mk_call *, const mk_route_backward_args *);
    void (*plan)(mk_call *, const mk_plan_args *);
    void (*block_experts)(mk_call *, const mk_block_experts_args *);
    void (*permute)(mk_call *, const mk_permute_args *);
    /* Optional, and it may decline by returning false: then the three steps run one by one. */
    bool (*route_permute)(mk_call *, const mk_route_args *, const mk_plan_args *,
                          const mk_permute_args *);
    void (*combine)(mk_call *, const mk_combine_args *);
    void (*combine_backward)(mk_call *, const mk_combine_backward_args *);
    void (*quantize)(mk_call *, const mk_cast_args *);
    void (*dequantize)(mk_call *, const mk_cast_args *);
    void (*quantize_weights)(mk_call *, const mk_weight_cast_args *);
    void (*dequantize_weights)(mk_call *, const mk_weight_cast_args *);
    void (*activate)(mk_call *, const mk_activate_args *);
    void (*activate_backward)(mk_call *, const mk_activate_args *);
    void (*count)(mk_call *, const mk_count_args *);
    void (*loss)(mk_call *, const mk_loss_args *);
    void (*balance_bias)(mk_call *, const mk_balance_bias_args *);
    void (*random_routing)(mk_call *, const mk_random_routing_args *);
    void (*drop)(mk_call *, const mk_drop_args *);
    void (*share_capacity)(mk_call *, const mk_share_capacity_args *);
    void (*to_dense)(mk_call *, const mk_dense_args *);
    void (*from_dense)(mk_call *, const mk_dense_args *);
    void (*pack_row_map)(mk_call *, const mk_pack_args *);
    void (*plan_chunks)(mk_call *, const mk_chunk_args *);
    void (*product)(mk_call *, const mk_product *);
    void (*weight_gradient)(mk_call *, const mk_weight_gradient *);
    void (*bias_gradient)(mk_call *, const mk_bias_gradient_args *);
    void (*carry)(mk_call *, const mk_carry_args *);
    void (*stage_factor)(mk_call *, const mk_staging *);
    /* Optional: whether a factor had better be read where it lies. */
    bool (*skips_staging)(const mk_staging *);
    /* Optional, and it may decline by returning false: then a product does it. */
    bool (*project)(mk_call *, const mk_projection *);
    void (*slot_gradient)(mk_call *, const mk_slot_gradient_args *);
    void (*map_ids)(mk_call *, const mk_map_ids_args *);
    void (*gather)(mk_call *, const mk_gather_args *);
    /* Optional: whether to gather tokens once, ahead of products with this many outputs in all. The
     * first of those may be given, as yet without a source. */
    bool (*gathers_ahead)(const mk_call *, const mk_groups *, const mk_matrix *tokens,
                          int64_t outputs, const mk_product *);
    /* Optional: whether a product that may quantise tokens would take these rows as its source. */
    bool (*takes_codes)(const mk_call *, const mk_product *, const mk_fp8_rows *);
    void (*clear_unused)(mk_call *, const mk_clear_args *);
    /* Optional: whether these ids had better go without a plan, to a layer that begins with this
     * product. See mk_groups. */
    bool (*skips_plan)(const mk_matrix *ids, const mk_product *);
    void (*spread)(mk_call *, const mk_spread_args *);
    void (*fetch)(mk_call *, const mk_fetch_args *);
    void (*sum)(mk_call *, const mk_combine_args *);
    void (*synchronize)(mk_call *); /* optional */
} mk_kernels;

#endif
