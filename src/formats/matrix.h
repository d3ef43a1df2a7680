/* Experts' matrices in any format, as kernels get them. They are described as they are stored, in
 * lines: a line is an output's weights, unless `by_outputs`. */
#ifndef MK_FORMATS_MATRIX_H
#define MK_FORMATS_MATRIX_H

#include "math/element.h"
#include "math/scales.h"

typedef int32_t mk_format; /* formats.h numbers them */

/* A group is a power of two from 16 weights on, or the whole line. Only FP8's last may be short. */
enum { MK_LEAST_GROUP = 16, MK_WHOLE_LINE_SHIFT = 30 };

/* A uint8 for each group. */
typedef struct {
    char *data;
    int64_t expert_stride, line_stride;
} mk_zero_points;

/* Each expert's matrix, as [outputs, inputs]. Gates and ups that were quantised apart reach the
 * kernels as two of these. */
typedef struct {
    char *data;
    mk_format format;
    int32_t experts, outputs, inputs;
    int64_t expert_stride, output_stride, input_stride; /* bytes; 1 along a line of codes */
    bool by_outputs;                                    /* outputs are contiguous, not inputs */
    bool scales_by_outputs; /* groups run along the outputs; only tiles may differ from the codes */
    int32_t group_shift;    /* weight i of a line is in group i >> group_shift */
    /* These are absent where the blocks hold their own scales. */
    mk_scales scales;           /* of expert 0; a row stride of 0 gives all lines one scale */
    int64_t scales_stride;      /* bytes from expert to expert */
    mk_zero_points zero_points; /* optional */
    float *global_scales;       /* optional */
    int64_t global_stride;      /* floats from expert to expert */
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

MK_INLINE int32_t mk_line_count(const mk_weights *w) {
    return w->by_outputs ? w->inputs : w->outputs;
}

MK_INLINE int32_t mk_line_length(const mk_weights *w) {
    return w->by_outputs ? w->outputs : w->inputs;
}

MK_INLINE int64_t mk_line_stride(const mk_weights *w) {
    return w->by_outputs ? w->input_stride : w->output_stride;
}

MK_INLINE char *mk_line_of(const mk_weights *w, int64_t expert, int64_t line) {
    return w->data + expert * w->expert_stride + line * mk_line_stride(w);
}

/* One of an expert's rows of scales, as row 0. */
MK_INLINE mk_scales mk_scale_row_of(const mk_weights *w, int64_t expert, int32_t index) {
    mk_scales row = w->scales;
    row.data += expert * w->scales_stride + index * row.row_stride;
    return row;
}

MK_INLINE bool mk_has_16_bits(const mk_scales *row) {
    return row->type == MK_F16 || row->type == MK_BF16;
}

/* Of any float type, or UE8M0. */
MK_INLINE float mk_scale_in_row(const mk_scales *row, int32_t group) {
    return mk_has_16_bits(row) ? mk_load_float(row->type, row->data, group)
                               : mk_get_scale(row, 0, group);
}

MK_INLINE uint8_t *mk_zero_points_of_line(const mk_weights *w, int64_t expert, int32_t line) {
    const mk_zero_points *z = &w->zero_points;
    return z->data ? (uint8_t *)z->data + expert * z->expert_stride + line * z->line_stride : NULL;
}

/* Decoding leaves this out, for a product to apply to its sums. */
MK_INLINE float mk_global_scale(const mk_weights *w, int64_t expert) {
    return w->global_scales ? w->global_scales[expert * w->global_stride] : 1;
}

#endif
