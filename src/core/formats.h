/* How experts' weights are stored: one row of the table for each format, and a matrix in one. */
#ifndef MK_CORE_FORMATS_H
#define MK_CORE_FORMATS_H

#include "math/element.h"
#include "math/nibbles.h"
#include "math/scales.h"

#define MK_E8M0_TYPES (1U << MK_U8 | 1U << MK_E8M0)
#define MK_FLOAT_TYPES (1U << MK_F32 | 1U << MK_F16 | 1U << MK_BF16)
#define MK_FP8_SCALE_TYPES (1U << MK_F32 | MK_E8M0_TYPES | 1U << MK_I32)

/* A weight is its code's value, less any zero point, times the scale of its block, times any global
 * scale of its expert. Blocks are described as the matrix is stored, in lines: a line is an
 * output's weights, unless `scales_by_outputs`.
 *
 * MK_FORMAT_FP8 has tiles, and either dimension of its codes may be contiguous. In the formats
 * after it a block is a group of neighbours in one line, and the line's codes, scales and zero
 * points are each contiguous. Where the table gives no length, each matrix has its own
 * `group_shift`. */
// clang-format off
#define MK_FORMATS(X) \
    /* name                 code     bits  a block's lines, length  scale types */ \
    X(MK_FORMAT_F32,        MK_F32,  32,   0,              0,        0) \
    X(MK_FORMAT_F16,        MK_F16,  16,   0,              0,        0) \
    X(MK_FORMAT_BF16,       MK_BF16, 16,   0,              0,        0) \
    X(MK_FORMAT_FP8,        MK_E4M3, 8,    MK_BLOCK,       MK_BLOCK, MK_FP8_SCALE_TYPES) \
    X(MK_FORMAT_FP8_GROUPS, MK_E4M3, 8,    1,              0,        MK_FLOAT_TYPES | MK_E8M0_TYPES) \
    X(MK_FORMAT_MXFP4,      MK_U8,   4,    1,              32,       MK_E8M0_TYPES) \
    X(MK_FORMAT_NVFP4,      MK_U8,   4,    1,              16,       1U << MK_E4M3) \
    X(MK_FORMAT_INT4,       MK_U8,   4,    1,              0,        MK_FLOAT_TYPES)
// clang-format on

/* A group is a power of two from 16 weights on, or the whole line. Only FP8's last may be short. */
enum { MK_LEAST_GROUP = 16, MK_WHOLE_LINE_SHIFT = 30 };

#define MK_FORMAT_NAME(name, ...) name,
typedef enum { MK_FORMATS(MK_FORMAT_NAME) MK_FORMAT_COUNT } mk_format;
#undef MK_FORMAT_NAME

typedef struct {
    mk_type code;
    int32_t bits, block_lines, block_length;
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

MK_INLINE bool mk_has_groups(mk_format format) { return mk_traits(format).block_lines == 1; }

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
    /* Bytes. Along a line of 4-bit codes the stride is 1, for two weights; such a line has a
     * multiple of MK_LEAST_GROUP weights. */
    int64_t expert_stride, output_stride, input_stride;
    bool by_outputs;        /* outputs are contiguous, not inputs */
    bool scales_by_outputs; /* lines run along the outputs; with groups, the same as by_outputs */
    int32_t group_shift;    /* weight i of a line is in block i >> group_shift */
    mk_scales scales;       /* of expert 0; a row stride of 0 gives all lines one scale */
    int64_t scales_stride;  /* bytes from expert to expert */
    mk_zero_points zero_points; /* optional, for INT4 */
    float *global_scales;       /* optional, for NVFP4 */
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

/* From here on, `format` repeats the weights', so that callers can make it a constant. */

/* The scales of one line, as row 0. */
MK_INLINE mk_scales mk_scales_of_line(mk_format format, const mk_weights *w, int64_t expert,
                                      int32_t line) {
    mk_scales row = w->scales;
    row.data += expert * w->scales_stride +
                (mk_has_groups(format) ? line : line / MK_BLOCK) * row.row_stride;
    return row;
}

MK_INLINE float mk_decode_e4m3(uint32_t code) {
    const uint32_t magnitude = code & 0x7f;
    const float value = magnitude == 0x7f ? NAN
                        : magnitude < 8   ? (float)magnitude * 0x1p-9F
                                          : mk_from_bits((magnitude << 20) + ((127 - 7) << 23));
    return mk_from_bits(mk_bits(value) | (code & 0x80) << 24);
}

MK_INLINE float mk_scale_of_block(mk_format format, const mk_scales *row, int32_t block) {
    if (format == MK_FORMAT_NVFP4) return mk_decode_e4m3(((const uint8_t *)row->data)[block]);
    if (format != MK_FORMAT_FP8 && (row->type == MK_F16 || row->type == MK_BF16))
        return mk_load_float(row->type, row->data, block);
    return mk_get_scale(row, 0, block);
}

/* Without the global scale. */
MK_INLINE float mk_weight_scale(mk_format format, const mk_weights *w, int64_t expert,
                                int32_t output, int32_t input) {
    if (!mk_traits(format).scale_types) return 1;
    const bool turned = w->scales_by_outputs;
    const mk_scales row = mk_scales_of_line(format, w, expert, turned ? input : output);
    return mk_scale_of_block(format, &row, (turned ? output : input) >> w->group_shift);
}

MK_INLINE uint8_t *mk_zero_points_of_line(const mk_weights *w, int64_t expert, int32_t line) {
    const mk_zero_points *z = &w->zero_points;
    return z->data ? (uint8_t *)z->data + expert * z->expert_stride + line * z->line_stride : NULL;
}

MK_INLINE int32_t mk_zero_point_at(const mk_weights *w, int64_t expert, int32_t output,
                                   int32_t input) {
    const uint8_t *zeros = mk_zero_points_of_line(w, expert, w->by_outputs ? input : output);
    return zeros ? zeros[(w->by_outputs ? output : input) >> w->group_shift] : MK_INT4_ZERO;
}

/* A product may apply this to its sums instead of its weights. */
MK_INLINE float mk_global_scale(const mk_weights *w, int64_t expert) {
    return w->global_scales ? w->global_scales[expert * w->global_stride] : 1;
}

/* One weight: the plain statement of every format, which faster decoders must agree with. */
MK_INLINE float mk_weight_at(mk_format format, const mk_weights *w, int64_t expert, int32_t output,
                             int32_t input) {
    const mk_format_traits traits = mk_traits(format);
    const char *matrix = w->data + expert * w->expert_stride;
    const float scale = mk_weight_scale(format, w, expert, output, input);
    if (traits.bits != 4) {
        const char *code = matrix + output * w->output_stride + input * w->input_stride;
        return traits.scale_types ? mk_decode_e4m3(*(const uint8_t *)code) * scale
                                  : mk_load_float(traits.code, code, 0);
    }
    const int32_t line = w->by_outputs ? input : output, index = w->by_outputs ? output : input;
    const uint32_t code =
        mk_get_nibble(matrix + line * (w->by_outputs ? w->input_stride : w->output_stride), index);
    if (format != MK_FORMAT_INT4) return mk_from_e2m1(code) * scale * mk_global_scale(w, expert);
    return (float)((int32_t)code - mk_zero_point_at(w, expert, output, input)) * scale;
}

#endif
