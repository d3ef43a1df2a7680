/* How experts' weights are stored: one row of the table for each format, and a matrix in one. */
#ifndef MK_CORE_FORMATS_H
#define MK_CORE_FORMATS_H

#include "math/element.h"
#include "math/scales.h"

#define MK_FP8_SCALE_TYPES (1U << MK_F32 | 1U << MK_U8 | 1U << MK_E8M0 | 1U << MK_I32)

/* A weight is its code, decoded as the code's type says, times the scale of its block. */
// clang-format off
#define MK_FORMATS(X) \
    /* name            code     bits  a block's outputs, inputs  scale types */ \
    X(MK_FORMAT_F32,   MK_F32,  32,   0,        0,               0) \
    X(MK_FORMAT_F16,   MK_F16,  16,   0,        0,               0) \
    X(MK_FORMAT_BF16,  MK_BF16, 16,   0,        0,               0) \
    X(MK_FORMAT_FP8,   MK_E4M3, 8,    MK_BLOCK, MK_BLOCK,        MK_FP8_SCALE_TYPES)
// clang-format on

#define MK_FORMAT_NAME(name, ...) name,
typedef enum { MK_FORMATS(MK_FORMAT_NAME) MK_FORMAT_COUNT } mk_format;
#undef MK_FORMAT_NAME

typedef struct {
    mk_type code;
    int32_t bits, block_outputs, block_inputs;
    unsigned scale_types; /* none if the codes are the values */
} mk_format_traits;

/* Not an array, so that device code can read it and a constant format folds away. */
MK_INLINE mk_format_traits mk_traits(mk_format format) {
    mk_format_traits traits = {MK_F32, 0, 0, 0, 0};
#define MK_FORMAT_ROW(name, ...)                                                                   \
    if (format == (name)) {                                                                        \
        const mk_format_traits row = {__VA_ARGS__};                                                \
        traits = row;                                                                              \
    }
    MK_FORMATS(MK_FORMAT_ROW)
#undef MK_FORMAT_ROW
    return traits;
}

/* Each expert's matrix, as [outputs, inputs]. */
typedef struct {
    char *data;
    mk_format format;
    int32_t experts, outputs, inputs;
    int64_t expert_stride, output_stride, input_stride; /* bytes */
    bool by_outputs;                                    /* outputs are contiguous, not inputs */
    bool scales_by_outputs;                             /* a row of scales runs along the outputs */
    mk_scales scales; /* the experts' rows of scales, one after another */
} mk_weights;

/* The same memory with outputs and inputs swapped, as a backward pass reads it. */
MK_INLINE mk_weights mk_transposed(mk_weights w) {
    mk_weights t = w;
    t.outputs = w.inputs;
    t.inputs = w.outputs;
    t.output_stride = w.input_stride;
    t.input_stride = w.output_stride;
    t.by_outputs = !w.by_outputs;
    t.scales_by_outputs = !w.scales_by_outputs;
    return t;
}

/* `format` repeats the weights', so that callers can make it a constant. */
MK_INLINE float mk_weight_scale(mk_format format, const mk_weights *w, int64_t expert,
                                int32_t output, int32_t input) {
    const mk_format_traits traits = mk_traits(format);
    if (!traits.scale_types) return 1;
    const int32_t down = traits.block_outputs, across = traits.block_inputs;
    if (w->scales_by_outputs)
        return mk_get_scale(&w->scales, expert * ((w->inputs + down - 1) / down) + input / down,
                            output / across);
    return mk_get_scale(&w->scales, expert * ((w->outputs + down - 1) / down) + output / down,
                        input / across);
}

#endif
