/* Checks of experts' matrices and of their gradients. */
#include <inttypes.h>

#include "ops/grouped.h"

/* Of a tensor of this type, which is codes if the quantization has scales. */
static mk_format format_of(mk_type type, const moekit_quantization *quantization) {
    static const mk_format QUANTIZED[] = {[MOEKIT_FP8] = MK_FORMAT_FP8,
                                          [MOEKIT_MXFP4] = MK_FORMAT_MXFP4,
                                          [MOEKIT_NVFP4] = MK_FORMAT_NVFP4,
                                          [MOEKIT_INT4] = MK_FORMAT_INT4};
    if (quantization && quantization->scales) return QUANTIZED[quantization->format];
    return type == MK_BF16 ? MK_FORMAT_BF16 : type == MK_F16 ? MK_FORMAT_F16 : MK_FORMAT_F32;
}

static mk_weights check_stack(mk_call *call, const char *name, const moekit_tensor *tensor,
                              unsigned spec, const moekit_quantization *quantization,
                              bool transposed) {
    mk_stack s = mk_check_stack(call, name, tensor, spec);
    const mk_format format = format_of(s.type, quantization);
    if (mk_traits(format).bits == 4) s.shape[2] *= 2;
    const int out = transposed ? 2 : 1, in = 3 - out;
    mk_check_limit(call, name, "experts", s.shape[0], 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, name, "outputs", s.shape[out], 1, MK_MOST_COLUMNS);
    mk_check_limit(call, name, "inputs", s.shape[in], 1, MK_MOST_COLUMNS);
    if (call->status) return (mk_weights){0};
    return (mk_weights){.data = s.data,
                        .format = format,
                        .experts = (int32_t)s.shape[0],
                        .outputs = (int32_t)s.shape[out],
                        .inputs = (int32_t)s.shape[in],
                        .expert_stride = s.strides[0],
                        .output_stride = s.strides[out],
                        .input_stride = s.strides[in],
                        .by_outputs = s.strides[in] != mk_size(s.type),
                        .scales_by_outputs = transposed};
}

mk_weights mk_check_float_matrices(mk_call *call, const char *name, const moekit_tensor *tensor,
                                   unsigned spec) {
    return check_stack(call, name, tensor, spec, NULL, false);
}

mk_weights mk_check_weights(mk_call *call, const moekit_tensor *tensor, mk_type rows,
                            const mk_quantization *q, bool transposed) {
    const unsigned plain = rows == MK_F32 ? MK_FLOATS : MK_TYPE(rows),
                   codes =
                       q->given.format == MOEKIT_FP8 ? MK_CODES : MK_TYPE(MK_U8) | MK_CONTIGUOUS;
    return check_stack(call, q->names->matrices, tensor, (q->given.scales ? codes : plain) | q->use,
                       &q->given, transposed);
}

void mk_check_weights_shape(mk_call *call, const char *name, const mk_weights *w, bool transposed,
                            int64_t experts, int64_t outputs, int64_t inputs) {
    if (w->experts == experts && w->outputs == outputs && w->inputs == inputs) return;
    mk_fail(call, MOEKIT_ERROR_VALUE,
            "%s: expected shape [%" PRId64 ", %" PRId64 ", %" PRId64 "], got [%d, %d, %d]", name,
            experts, transposed ? inputs : outputs, transposed ? outputs : inputs, w->experts,
            transposed ? w->inputs : w->outputs, transposed ? w->outputs : w->inputs);
}

mk_weights mk_check_weight_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                    const mk_weights *like, bool transposed) {
    if (!tensor) return (mk_weights){0};
    const mk_format_traits traits = mk_traits(like->format);
    if (traits.scale_types)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected null, as quantised matrices have no gradient, got a tensor", name);
    const mk_weights gradient =
        check_stack(call, name, tensor, MK_TYPE(traits.code) | MK_OUTPUT, NULL, transposed);
    mk_check_weights_shape(call, name, &gradient, transposed, like->experts, like->outputs,
                           like->inputs);
    return gradient;
}

mk_matrix mk_check_bias_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                 int64_t experts, int64_t outputs) {
    return mk_check_matrix(call, name, tensor, MK_TYPE(MK_F32) | MK_OUTPUT | MK_OPTIONAL, experts,
                           outputs);
}
