/* Checks of experts' matrices and of their gradients. */
#include <inttypes.h>

#include "ops/grouped.h"

/* The weights in a line of so many elements. Where weights share bytes, strips and groups of a
 * fixed length must be whole. */
static int64_t count_weights(mk_call *call, const char *name, mk_format format, int64_t elements) {
    const mk_format_traits t = mk_traits(format);
    const int64_t step = mk_max(mk_max(t.block_weights, t.group), MK_LEAST_GROUP),
                  bytes = mk_code_bytes(format, step);
    if (t.block_weights == 1) return elements;
    if (elements % bytes)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected rows of whole blocks of %s, which have %" PRId64
                " weights in %" PRId64 " bytes, got %" PRId64 " bytes",
                name, t.name, step, bytes, elements);
    return mk_min(elements / bytes, INT32_MAX) * step;
}

/* A float's `format` stands for whichever the tensor has. */
static mk_weights check_stack(mk_call *call, const char *name, const moekit_tensor *tensor,
                              unsigned spec, mk_format format, bool transposed) {
    mk_stack s = mk_check_stack(call, name, tensor, spec);
    if (!mk_is_packed(format)) format = mk_float_format(s.type);
    s.shape[2] = count_weights(call, name, format, s.shape[2]);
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
    return check_stack(call, name, tensor, spec, MK_FORMAT_F32, false);
}

mk_weights mk_check_weights(mk_call *call, const moekit_tensor *tensor, mk_type rows,
                            const mk_quantization *q, bool transposed) {
    const unsigned plain = rows == MK_F32 ? MK_FLOATS : MK_TYPE(rows),
                   codes = MK_TYPE(MK_U8) | MK_TYPE(mk_traits(q->format).code) |
                           (mk_has(q->format, MK_TILES) ? 0 : MK_CONTIGUOUS);
    return check_stack(call, q->names->matrices, tensor,
                       (mk_is_packed(q->format) ? codes : plain) | q->use, q->format, transposed);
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
    if (mk_is_packed(like->format))
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected null, as quantised matrices have no gradient, got a tensor", name);
    const mk_weights gradient =
        check_stack(call, name, tensor, MK_TYPE(mk_traits(like->format).code) | MK_OUTPUT,
                    like->format, transposed);
    mk_check_weights_shape(call, name, &gradient, transposed, like->experts, like->outputs,
                           like->inputs);
    return gradient;
}

mk_matrix mk_check_bias_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                 int64_t experts, int64_t outputs) {
    return mk_check_matrix(call, name, tensor, MK_TYPE(MK_F32) | MK_OUTPUT | MK_OPTIONAL, experts,
                           outputs);
}
