/* One product over grouped rows, forward and backward. */
#include "ops/grouped.h"

#include "ops/steps.h"

static const mk_matrix_names NAMES = MK_MATRIX_NAMES("matrices", "");

typedef struct {
    moekit_grouped_mm_options options;
    mk_matrix rows, bias;
    mk_coded_rows coded;
    mk_weights weights, second_half; /* the latter is optional */
    int64_t outputs;
} operands;

static operands check_operands(mk_call *call, const moekit_tensor *rows,
                               const moekit_tensor *matrices,
                               const moekit_grouped_mm_options *options, const char *name,
                               const moekit_tensor *results) {
    operands o = {.coded = {.results = results, .name = name}};
    mk_read_struct(call, "options", options, &o.options, sizeof o.options);
    const bool transposed = o.options.transposed;
    const mk_quantization q =
        mk_read_quantization(call, &NAMES, o.options.quantization, o.options.scales);
    o.rows = mk_check_grouped_rows(call, rows, 0, o.options.row_scales, &o.coded);
    o.weights = mk_check_weights(call, matrices, o.rows.type, &q, transposed);
    o.outputs = o.weights.outputs;
    mk_check_weights_shape(call, "matrices", &o.weights, transposed, o.weights.experts, o.outputs,
                           o.rows.cols);
    mk_check_quantization(call, &q, &o.weights, &o.second_half);
    o.bias = mk_check_matrix(call, "bias", o.options.bias, MK_FLOATS | MK_OPTIONAL,
                             o.weights.experts, o.outputs);
    return o;
}

static mk_needs needs_of(const mk_call *call, const operands *o, bool backward) {
    const bool casts =
        o->coded.given ||
        (!backward && mk_may_code_rows(call->device, o->options.quantize_tokens, &o->weights));
    return (mk_needs){.device = call->device,
                      .backward = backward,
                      .experts = o->weights.experts,
                      .rows = o->rows.rows,
                      .longest_row = mk_max(o->outputs, o->weights.inputs),
                      .row_bytes = {casts ? mk_row_bytes(&o->rows) : 0},
                      .carry_bytes = backward ? mk_carry_bytes(&o->weights) : 0};
}

static mk_matrix buffer_of(const operands *o, const mk_workspace *workspace,
                           const mk_groups *piece) {
    return mk_buffer(workspace, 0, piece->rows, o->rows.cols, o->rows.type);
}

size_t moekit_grouped_mm_workspace_size(const moekit_tensor *rows, const moekit_tensor *matrices,
                                        const moekit_grouped_mm_options *options,
                                        moekit_direction direction, size_t budget) {
    mk_call call;
    mk_begin(&call, NULL);
    call.shapes_only = true;
    mk_check_range(&call, "direction", direction, MOEKIT_FORWARD, MOEKIT_BACKWARD);
    const operands o = check_operands(&call, rows, matrices, options, NULL, NULL);
    const mk_needs needs = needs_of(&call, &o, direction == MOEKIT_BACKWARD);
    return call.status ? 0 : mk_workspace_size(&needs, budget);
}

moekit_status mk_grouped_mm(const moekit_tensor *rows, const moekit_tensor *matrices,
                            const moekit_tensor *offsets, const moekit_grouped_mm_options *options,
                            const moekit_tensor *out, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_grouped_mm");
    const operands o = check_operands(&call, rows, matrices, options, "out", out);
    const int64_t all_rows = o.rows.rows;
    const mk_matrix bounds = mk_check_offsets(&call, offsets, o.weights.experts),
                    target = mk_check_matrix(&call, "out", out, MK_TYPE(o.rows.type) | MK_OUTPUT,
                                             all_rows, o.outputs);
    const mk_needs needs = needs_of(&call, &o, false);
    const mk_workspace workspace = mk_take_workspace(&call, &needs);
    const mk_kernels *kernels = mk_backend(&call);
    if (!kernels || !all_rows) return call.status;

    for (int64_t first = 0; first < all_rows && !call.status; first += workspace.piece_rows) {
        mk_groups piece = mk_piece(&workspace, bounds, all_rows, first);
        const int64_t width = o.weights.outputs;
        const mk_matrix results = mk_rows_of_piece(target, &piece);
        mk_product product = {.groups = &piece,
                              .weights = o.weights,
                              .bias = mk_some_columns(o.bias, 0, width),
                              .target = mk_some_columns(results, 0, width),
                              .batch_invariant = o.options.batch_invariant,
                              .may_be_router = true,
                              .quantize_tokens = o.options.quantize_tokens};
        mk_fp8_rows fp8;
        mk_give_grouped_rows(&call, kernels, &product, o.rows, &o.coded,
                             buffer_of(&o, &workspace, &piece), &fp8);
        kernels->product(&call, &product);
        if (!o.second_half.data) continue;
        product.weights = o.second_half;
        product.bias = mk_some_columns(o.bias, width, width);
        product.target = mk_some_columns(results, width, width);
        kernels->product(&call, &product);
    }
    mk_clear_unused(&call, kernels, bounds, target);
    return call.status;
}

moekit_status moekit_grouped_mm(const moekit_tensor *rows, const moekit_tensor *matrices,
                                const moekit_tensor *offsets,
                                const moekit_grouped_mm_options *options, const moekit_tensor *out,
                                const moekit_context *context) {
    return mk_grouped_mm(rows, matrices, offsets, options, out, (mk_caller){.context = context});
}

moekit_status mk_grouped_mm_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                                     const moekit_tensor *matrices, const moekit_tensor *offsets,
                                     const moekit_grouped_mm_options *options,
                                     const moekit_tensor *grad_rows,
                                     const moekit_tensor *grad_matrices,
                                     const moekit_tensor *grad_bias, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_grouped_mm_backward");
    const operands o = check_operands(&call, rows, matrices, options, "grad_out", grad_out);
    const int64_t all_rows = o.rows.rows;
    const unsigned type = MK_TYPE(o.rows.type);
    const mk_matrix bounds = mk_check_offsets(&call, offsets, o.weights.experts);
    const mk_matrix incoming =
        mk_check_matrix(&call, "grad_out", grad_out, type, all_rows, o.outputs);
    const mk_matrix for_rows = mk_check_matrix(
        &call, "grad_rows", grad_rows, type | MK_OUTPUT | MK_OPTIONAL, all_rows, o.rows.cols);
    const mk_weights for_weights = mk_check_weight_gradient(&call, "grad_matrices", grad_matrices,
                                                            &o.weights, o.options.transposed);
    const mk_matrix for_bias =
        mk_check_bias_gradient(&call, "grad_bias", grad_bias, o.weights.experts, o.outputs);
    const mk_needs needs = needs_of(&call, &o, true);
    const mk_workspace workspace = mk_take_workspace(&call, &needs);
    const mk_kernels *kernels = mk_backend(&call);
    if (!kernels) return call.status;

    /* Without rows there is one empty piece, which zeroes the parameters' gradients. */
    int64_t first = 0;
    do {
        mk_groups piece = mk_piece(&workspace, bounds, all_rows, first);
        const mk_rows source = mk_dense(mk_rows_of_piece(incoming, &piece));
        if (for_rows.data)
            kernels->product(&call,
                             &(mk_product){.groups = &piece,
                                           .source = source,
                                           .weights = mk_transposed(o.weights),
                                           .more = o.second_half.data ? mk_transposed(o.second_half)
                                                                      : o.second_half,
                                           .target = mk_rows_of_piece(for_rows, &piece),
                                           .batch_invariant = o.options.batch_invariant});
        if (for_weights.data)
            kernels->weight_gradient(
                &call,
                &(mk_weight_gradient){&piece, source,
                                      mk_grouped_rows(&call, kernels, o.rows, &o.coded, &piece,
                                                      buffer_of(&o, &workspace, &piece)),
                                      for_weights});
        mk_carry_piece(&call, kernels, &workspace, &piece, &for_weights, workspace.carry);
        if (for_bias.data)
            kernels->bias_gradient(
                &call,
                &(mk_bias_gradient_args){.groups = &piece, .source = source, .gradient = for_bias});
        first += workspace.piece_rows;
    } while (first < all_rows && !call.status);
    if (bounds.data)
        kernels->clear_unused(&call, &(mk_clear_args){bounds, for_rows, {for_weights}, {for_bias}});
    return call.status;
}

moekit_status
moekit_grouped_mm_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                           const moekit_tensor *matrices, const moekit_tensor *offsets,
                           const moekit_grouped_mm_options *options, const moekit_tensor *grad_rows,
                           const moekit_tensor *grad_matrices, const moekit_tensor *grad_bias,
                           const moekit_context *context) {
    return mk_grouped_mm_backward(grad_out, rows, matrices, offsets, options, grad_rows,
                                  grad_matrices, grad_bias, (mk_caller){.context = context});
}
