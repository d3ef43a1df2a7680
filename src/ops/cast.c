#include <inttypes.h>

#include "ops/ops.h"

static moekit_quantize_options read_options(mk_call *call, const moekit_quantize_options *options) {
    moekit_quantize_options known;
    mk_read_struct(call, "options", options, &known, sizeof known);
    if (known.block_rows != 0 && known.block_rows != 1 && known.block_rows != MK_BLOCK) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "block_rows: expected 1 or %d, got %" PRId64, MK_BLOCK,
                known.block_rows);
    }
    return known;
}

/* A checked tensor seen as a stack of matrices. */
typedef struct {
    int64_t matrices, rows;
} stack;

static stack as_stack(mk_call *call, const char *name, const moekit_tensor *tensor) {
    stack s = {1, 1};
    if (call->status || tensor->ndim < 2) return s;
    s.rows = tensor->shape[tensor->ndim - 2];
    /* An empty tensor's other sizes have not been multiplied yet. */
    int64_t elements = mk_max(tensor->shape[tensor->ndim - 1], 1);
    for (int d = 0; d < tensor->ndim - 2; d++) {
        if (__builtin_mul_overflow(elements, tensor->shape[d], &elements)) {
            mk_fail(call, MOEKIT_ERROR_LIMIT, "%s: its sizes overflow", name);
            return (stack){1, 1};
        }
        s.matrices *= tensor->shape[d];
    }
    return s;
}

static int64_t scale_rows(stack s, bool tiles) {
    return s.matrices * (tiles ? mk_ceil_div(s.rows, MK_BLOCK) : s.rows);
}

moekit_status moekit_quantize(const moekit_tensor *x, const moekit_quantize_options *options,
                              const moekit_tensor *codes, const moekit_tensor *scales,
                              const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_quantize_options known = read_options(&call, options);
    mk_cast_args args = {.tiles = known.block_rows == MK_BLOCK, .transpose = known.transpose != 0};
    args.x = mk_check_matrix(&call, "x", x, MK_FLOATS, MK_ANY, MK_ANY);
    stack in = as_stack(&call, "x", x), out = {in.matrices, args.transpose ? args.x.cols : in.rows};
    int64_t cols = args.transpose ? in.rows : args.x.cols;
    args.matrix_rows = in.rows;
    args.codes =
        mk_check_matrix(&call, "codes", codes, MK_CODES | MK_OUTPUT, out.matrices * out.rows, cols);
    args.scales =
        mk_check_scales(&call, "scales", scales, MK_OUTPUT, scale_rows(out, args.tiles), cols);
    args.scales.power_of_two |= known.power_of_two != 0;
    if (!(known.epsilon >= 0) || isinf(known.epsilon) || (known.epsilon && !known.by_multiplier))
        mk_fail(&call, MOEKIT_ERROR_VALUE,
                "epsilon: expected 0 or, with Paddle's formula, a finite positive number, got %g",
                known.epsilon);
    args.scales.epsilon = known.epsilon;
    args.scales.most_multiplier = known.by_multiplier ? mk_from_bf16(0x7f7f) : 0;
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.codes.data) kernels->quantize(&call, &args);
    return call.status;
}

moekit_status moekit_dequantize(const moekit_tensor *codes, const moekit_tensor *scales,
                                const moekit_quantize_options *options, const moekit_tensor *x,
                                const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_cast_args args = {.tiles = read_options(&call, options).block_rows == MK_BLOCK};
    args.codes = mk_check_matrix(&call, "codes", codes, MK_CODES, MK_ANY, MK_ANY);
    stack in = as_stack(&call, "codes", codes);
    args.matrix_rows = in.rows;
    args.scales =
        mk_check_scales(&call, "scales", scales, 0, scale_rows(in, args.tiles), args.codes.cols);
    args.x =
        mk_check_matrix(&call, "x", x, MK_FLOATS | MK_OUTPUT, args.codes.rows, args.codes.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.x.data) kernels->dequantize(&call, &args);
    return call.status;
}
