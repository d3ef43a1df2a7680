/* Checks of experts' matrices, of their gradients and of the offsets that group their rows. */
#include <inttypes.h>

#include "ops/grouped.h"

static mk_format format_of(mk_type type) {
    const mk_type code = type == MK_U8 ? MK_E4M3 : type;
    int format = 0;
    while (format < MK_FORMAT_FP8 && mk_traits((mk_format)format).code != code) format++;
    return (mk_format)format;
}

static mk_weights check_stack(mk_call *call, const char *name, const moekit_tensor *tensor,
                              unsigned spec, bool transposed) {
    const mk_stack s = mk_check_stack(call, name, tensor, spec);
    const int out = transposed ? 2 : 1, in = 3 - out;
    mk_check_limit(call, name, "experts", s.shape[0], 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, name, "outputs", s.shape[out], 1, MK_MOST_COLUMNS);
    mk_check_limit(call, name, "inputs", s.shape[in], 1, MK_MOST_COLUMNS);
    if (call->status) return (mk_weights){0};
    return (mk_weights){.data = s.data,
                        .format = format_of(s.type),
                        .experts = (int32_t)s.shape[0],
                        .outputs = (int32_t)s.shape[out],
                        .inputs = (int32_t)s.shape[in],
                        .expert_stride = s.strides[0],
                        .output_stride = s.strides[out],
                        .input_stride = s.strides[in],
                        .by_outputs = s.strides[in] != mk_size(s.type),
                        .scales_by_outputs = transposed};
}

mk_weights mk_check_weights(mk_call *call, const char *name, const moekit_tensor *tensor,
                            mk_type rows, bool scaled, bool transposed) {
    const unsigned plain = rows == MK_F32 ? MK_FLOATS : MK_TYPE(rows);
    return check_stack(call, name, tensor, scaled ? MK_CODES : plain, transposed);
}

void mk_check_weights_shape(mk_call *call, const char *name, const mk_weights *w, bool transposed,
                            int64_t experts, int64_t outputs, int64_t inputs) {
    if (w->experts == experts && w->outputs == outputs && w->inputs == inputs) return;
    mk_fail(call, MOEKIT_ERROR_VALUE,
            "%s: expected shape [%" PRId64 ", %" PRId64 ", %" PRId64 "], got [%d, %d, %d]", name,
            experts, transposed ? inputs : outputs, transposed ? outputs : inputs, w->experts,
            transposed ? w->inputs : w->outputs, transposed ? w->outputs : w->inputs);
}

void mk_check_weight_scales(mk_call *call, const char *name, const moekit_tensor *scales,
                            mk_weights *w) {
    const mk_format_traits traits = mk_traits(w->format);
    if (!traits.scale_types) return;
    const int64_t rows = w->scales_by_outputs ? w->inputs : w->outputs,
                  cols = w->scales_by_outputs ? w->outputs : w->inputs;
    w->scales = mk_check_scales(call, name, scales, traits.scale_types,
                                w->experts * mk_ceil_div(rows, MK_BLOCK), cols);
    w->scales_stride = mk_ceil_div(rows, MK_BLOCK) * w->scales.row_stride;
    w->group_shift = __builtin_ctz(MK_BLOCK);
}

mk_weights mk_check_weight_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                    const mk_weights *like, bool transposed) {
    if (!tensor) return (mk_weights){0};
    const mk_format_traits traits = mk_traits(like->format);
    if (traits.scale_types)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected null, as quantised matrices have no gradient, got a tensor", name);
    const mk_weights gradient =
        check_stack(call, name, tensor, MK_TYPE(traits.code) | MK_OUTPUT, transposed);
    mk_check_weights_shape(call, name, &gradient, transposed, like->experts, like->outputs,
                           like->inputs);
    return gradient;
}

mk_matrix mk_check_bias_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                 int64_t experts, int64_t outputs) {
    return mk_check_matrix(call, name, tensor, MK_TYPE(MK_F32) | MK_OUTPUT | MK_OPTIONAL, experts,
                           outputs);
}

mk_matrix mk_check_grouped_rows(mk_call *call, const moekit_tensor *rows, unsigned spec) {
    const mk_matrix m = mk_check_matrix(call, "rows", rows, MK_FLOATS | spec, MK_ANY, MK_ANY);
    mk_check_limit(call, "rows", "rows", m.rows, 0, MOEKIT_MAX_ROWS);
    return m;
}

mk_matrix mk_check_offsets(mk_call *call, const moekit_tensor *offsets, int64_t experts) {
    const mk_matrix m = mk_check_vector(call, "offsets", offsets, MK_INTS, experts + 1);
    if (call->device.type != MOEKIT_CPU) return m;
    for (int64_t i = 0, least = 0; i <= experts && !call->status; i++) {
        const int64_t offset = mk_get_int(&m, 0, i);
        if (offset < least)
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "offsets: expected at least %" PRId64 " at index %" PRId64 ", got %" PRId64,
                    least, i, offset);
        least = offset;
    }
    return m;
}
