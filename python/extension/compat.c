/* The operations that only moekit.compat uses. _dense_operations.py declares their arguments. */
#include "calls.h"

static moekit_status plan_exactly(reader *r) {
    const moekit_tensor *ids = read_input(r, "routing map");
    const int64_t experts = read_int(r, "num_experts");
    moekit_plan_options options = {
        .size = sizeof options, .align = read_positive(r, "alignment"), .has_rows = 1};
    options.rows = read_int(r, "rows");
    options.from_mask = read_flag(r);
    const moekit_plan_tensors result = read_plan_outputs(r);
    give_workspace(r, moekit_plan_workspace_size(leading_size(ids), last_size(ids), experts));
    return CALL(r, moekit_plan(ids, experts, &options, &result, &r->context));
}

static moekit_status to_dense(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids"), *values = read_input(r, "values");
    const int64_t experts = read_int(r, "num_experts");
    skip(r); /* dtype */
    skip(r); /* mask */
    const moekit_tensor *dense = values ? read_output(r) : NULL, *mask = read_output(r);
    return CALL(r, moekit_to_dense(ids, values, experts, dense, mask, &r->context));
}

static moekit_status from_dense(reader *r) {
    const moekit_tensor *dense = read_input(r, "dense"), *ids = read_input(r, "ids"),
                        *values = read_output(r);
    return CALL(r, moekit_from_dense(dense, ids, values, &r->context));
}

static moekit_status pack_row_map(reader *r) {
    const moekit_tensor *row_map = read_input(r, "row map"),
                        *row_weights = read_input(r, "probabilities");
    const moekit_tensor *rows = read_output(r), *weights = read_output(r);
    return CALL(r, moekit_pack_row_map(row_map, row_weights, rows, weights, &r->context));
}

static moekit_status plan_chunks(reader *r) {
    const moekit_tensor *sizes = read_input(r, "split_sizes"),
                        *order = read_input(r, "sorted_index");
    skip(r); /* rows */
    moekit_plan_tensors plan = {.size = sizeof plan, .rows = read_output(r)};
    plan.slots = read_output(r);
    return CALL(r, moekit_plan_chunks(sizes, order, &plan, &r->context));
}

/* The memory of a tensor, seen as another matrix. */
typedef struct {
    moekit_tensor tensor;
    int64_t shape[2], strides[2];
} matrix_view;

static const moekit_tensor *view_as(matrix_view *v, const moekit_tensor *t, int64_t rows,
                                    int64_t cols, int64_t down, int64_t across) {
    *v = (matrix_view){*t, {rows, cols}, {down, across}};
    v->tensor.ndim = 2;
    v->tensor.shape = v->shape;
    v->tensor.strides = v->strides;
    return &v->tensor;
}

static moekit_status quantize_by_multiplier(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_quantize_options options = {
        .size = sizeof options, .by_multiplier = 1, .epsilon = read_float(r, "epsilon")};
    options.power_of_two = read_power_of_two(r);
    options.block_rows = read_positive(r, "block_rows");
    options.transpose = read_flag(r);
    const bool turned = read_flag(r);
    const moekit_tensor *codes = read_output(r), *scales = read_output(r);
    matrix_view view;
    if (turned && scales)
        scales =
            view_as(&view, scales, last_size(scales), leading_size(scales), 1, last_size(scales));
    return CALL(r, moekit_quantize(x, &options, codes, scales, &r->context));
}

static moekit_status swiglu_by_multiplier(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_activate_options options = {
        .size = sizeof options, .weights = read_input(r, "prob"), .by_multiplier = 1};
    options.power_of_two = read_flag(r);
    const moekit_tensor *y = read_output(r);
    options.scales = read_output(r);
    return CALL(r, moekit_activate(x, &options, y, &r->context));
}

static bool is_contiguous(const moekit_tensor *t) {
    int64_t step = 1;
    for (int d = t->ndim - 1; d >= 0 && t->strides; step *= t->shape[d--]) {
        if (t->shape[d] > 1 && t->strides[d] != step) return false;
    }
    return true;
}

/* Contiguous scales have a row for each token, of any length that is enough, or else run on from
 * token to token without padding. Whatever fits neither is left for C to refuse. */
static moekit_status dequantize_flat(reader *r) {
    const moekit_tensor *codes = read_input(r, "x"), *scales = read_input(r, "x_scale"),
                        *x = read_output(r);
    matrix_view view;
    if (scales && scales->dtype.bits == 32 && is_contiguous(scales)) {
        const int64_t tokens = leading_size(codes), blocks = (last_size(codes) + 127) / 128;
        const int64_t in_a_word = scales->dtype.code == MOEKIT_INT ? 4 : 1,
                      width = last_size(scales) * in_a_word;
        const bool has_rows = scales->ndim > 1 && leading_size(scales) == tokens;
        if (has_rows ? width >= blocks : leading_size(scales) * width >= tokens * blocks) {
            scales = view_as(&view, scales, tokens, blocks, has_rows ? width : blocks, 1);
            if (in_a_word == 4) view.tensor.dtype = (moekit_dtype){MOEKIT_UINT, 8, 1};
        }
    }
    return CALL(r, moekit_dequantize(codes, scales, NULL, x, &r->context));
}

// clang-format off
#define OPERATIONS(X) \
    X(plan_exactly) X(to_dense) X(from_dense) X(pack_row_map) X(plan_chunks) \
    X(quantize_by_multiplier) X(swiglu_by_multiplier) X(dequantize_flat)
// clang-format on
OPERATIONS(WRAP)

PyMethodDef compat_methods[] = {OPERATIONS(METHOD){0}};
