#include "ops/ops.h"

static mk_matrix check_weights(mk_call *call, const moekit_tensor *weights,
                               const mk_places *places) {
    return mk_check_matrix(call, "weights", weights, MK_FLOATS | MK_OPTIONAL, places->rows.rows,
                           places->rows.cols);
}

moekit_status moekit_combine(const moekit_tensor *rows, const moekit_plan_tensors *plan,
                             const moekit_tensor *weights, const moekit_combine_options *options,
                             const moekit_tensor *y, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_combine_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_combine_args args = {.places = mk_check_places(&call, plan),
                            .fp8 = known.row_scales != NULL};
    args.rows =
        mk_check_matrix(&call, "rows", rows, args.fp8 ? MK_CODES : MK_FLOATS | MK_TYPE(MK_I32),
                        args.places.row_count, MK_ANY);
    args.row_scales = mk_check_scales(&call, "rows' scales", known.row_scales, MK_OPTIONAL,
                                      args.rows.rows, args.rows.cols);
    args.weights = check_weights(&call, weights, &args.places);
    args.y =
        mk_check_matrix(&call, "y", y, (args.fp8 ? MK_FLOATS : MK_TYPE(args.rows.type)) | MK_OUTPUT,
                        args.places.rows.rows, args.rows.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.y.data) kernels->combine(&call, &args);
    return call.status;
}

moekit_status moekit_combine_backward(const moekit_tensor *grad_y, const moekit_tensor *rows,
                                      const moekit_plan_tensors *plan, const moekit_tensor *weights,
                                      const moekit_tensor *grad_rows,
                                      const moekit_tensor *grad_weights,
                                      const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_combine_backward_args args = {.places = mk_check_places(&call, plan)};
    int64_t tokens = args.places.rows.rows;
    args.rows = mk_check_matrix(&call, "rows", rows, MK_FLOATS, args.places.row_count, MK_ANY);
    unsigned type = MK_TYPE(args.rows.type);
    args.grad_y = mk_check_matrix(&call, "grad_y", grad_y, type, tokens, args.rows.cols);
    args.weights = check_weights(&call, weights, &args.places);
    args.grad_rows = mk_check_matrix(&call, "grad_rows", grad_rows, type | MK_OUTPUT,
                                     args.rows.rows, args.rows.cols);
    args.grad_weights = mk_check_matrix(&call, "grad_weights", grad_weights,
                                        MK_TYPE(MK_F32) | MK_OUTPUT, tokens, args.places.rows.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && (args.grad_rows.data || args.grad_weights.data))
        kernels->combine_backward(&call, &args);
    return call.status;
}
