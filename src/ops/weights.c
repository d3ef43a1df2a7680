/* Quantising experts' matrix, and the way back. */
#include "ops/grouped.h"

static const mk_matrix_names NAMES = MK_MATRIX_NAMES("codes", "");

typedef struct {
    mk_weight_cast_args halves[2];
    int count;
} cast;

static cast check_cast(mk_call *call, const moekit_tensor *matrix, const moekit_tensor *codes,
                       const moekit_quantization *quantization, bool quantizes) {
    if (!quantization)
        mk_fail(call, MOEKIT_ERROR_VALUE, "quantization: expected a struct, got null");
    mk_quantization q = mk_read_quantization(call, &NAMES, quantization, NULL);
    if (quantizes && !mk_has(q.format, MK_ENCODES))
        mk_fail(call, MOEKIT_ERROR_VALUE, "format: expected one that moekit can make, got %s",
                mk_traits(q.format).name);
    q.use = quantizes ? MK_OUTPUT | MK_CONTIGUOUS : 0;
    cast c = {0};
    mk_weight_cast_args *first = &c.halves[0], *second = &c.halves[1];
    first->values = mk_check_float_matrices(
        call, "matrix", matrix, MK_FLOATS | MK_CONTIGUOUS | (quantizes ? 0 : MK_OUTPUT));
    first->codes = mk_check_weights(call, codes, MK_F32, &q, false);
    mk_check_weights_shape(call, "matrix", &first->values, false, first->codes.experts,
                           first->codes.outputs, first->codes.inputs);
    q.use &= ~(unsigned)MK_CONTIGUOUS;
    mk_check_quantization(call, &q, &first->codes, &second->codes);
    c.count = second->codes.data ? 2 : 1;
    if (c.count == 2) {
        first->values.outputs = first->codes.outputs;
        second->values = first->values;
        second->values.data += first->values.outputs * first->values.output_stride;
    }
    return c;
}

static mk_matrix matrix_of(const mk_weights *w, int64_t expert) {
    return (mk_matrix){w->data + expert * w->expert_stride, w->outputs, w->inputs, w->output_stride,
                       mk_traits(w->format).code};
}

/* By moekit_quantize's kernel. */
static void quantize_tiles(mk_call *call, const mk_kernels *kernels,
                           const mk_weight_cast_args *args) {
    const mk_weights *w = &args->codes;
    for (int64_t expert = 0; expert < w->experts && !call->status; expert++)
        kernels->quantize(call,
                          &(mk_cast_args){.x = matrix_of(&args->values, expert),
                                          .codes = matrix_of(w, expert),
                                          .scales = mk_scales_of_line(w->format, w, expert, 0),
                                          .matrix_rows = w->outputs,
                                          .tiles = true});
}

moekit_status moekit_quantize_weights(const moekit_tensor *matrix, const moekit_tensor *codes,
                                      const moekit_quantization *quantization,
                                      const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    const cast c = check_cast(&call, matrix, codes, quantization, true);
    const mk_kernels *kernels = mk_backend(&call);
    for (int half = 0; kernels && half < c.count; half++) {
        if (!mk_has(c.halves[half].codes.format, MK_TILES)) {
            kernels->quantize_weights(&call, &c.halves[half]);
        } else {
            quantize_tiles(&call, kernels, &c.halves[half]);
        }
    }
    return call.status;
}

moekit_status moekit_dequantize_weights(const moekit_tensor *codes,
                                        const moekit_quantization *quantization,
                                        const moekit_tensor *matrix,
                                        const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    const cast c = check_cast(&call, matrix, codes, quantization, false);
    const mk_kernels *kernels = mk_backend(&call);
    for (int half = 0; kernels && half < c.count; half++)
        kernels->dequantize_weights(&call, &c.halves[half]);
    return call.status;
}
