/* Whole matrices to and from their codes. */
#include "cpu/kernels.h"
#include "cpu/strips.h"

#include "formats/casts.h"

static mk_type type_of_values(const mk_weight_cast_args *args) {
    return mk_traits(args->values.format).code;
}

MK_INLINE int32_t largest_of(mk_type type, const mk_weights *values, int64_t expert) {
    int32_t largest = 0;
    for (int32_t line = 0; line < values->outputs; line++) {
        const char *row = mk_line_of(values, expert, line);
        for (int32_t i = 0; i < values->inputs; i++)
            largest = mk_larger_magnitude(largest, mk_load_float(type, row, i));
    }
    return largest;
}

static void scale_matrices(int64_t begin, int64_t end, void *argument) {
    const mk_weight_cast_args *args = argument;
    for (int64_t expert = begin; expert < end; expert++)
        mk_set_matrix_scale(
            &args->codes, expert,
            MK_BY_FLOAT_TYPE(largest_of, type_of_values(args), &args->values, expert));
}

static void encode_lines(int64_t begin, int64_t end, void *argument) {
    const mk_weight_cast_args args = *(const mk_weight_cast_args *)argument;
    const int32_t lines = args.codes.outputs;
    for (int64_t line = begin; line < end; line++) {
        for (int32_t group = 0; group < mk_groups_to_encode(&args.codes); group++)
            MK_BY_FLOAT_TYPE(mk_encode_group, type_of_values(&args), &args, line / lines,
                             (int32_t)(line % lines), group);
    }
}

void MK_SIMD(mk_cpu_quantize_weights)(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights *w = &args->codes;
    if (mk_has_matrix_scale(w))
        mk_parallel(call, w->experts, (int64_t)w->outputs * w->inputs / 2, scale_matrices, args);
    mk_parallel(call, (int64_t)w->experts * w->outputs, 3 * (int64_t)w->inputs, encode_lines, args);
}

/* Takes a line's whole strips, and returns where they end. */
MK_INLINE int32_t decode_strips(mk_format format, const mk_weight_cast_args *args, int32_t expert,
                                int32_t line) {
    const mk_type type = type_of_values(args);
    const float global_scale = mk_global_scale(&args->codes, expert);
    char *row = mk_line_of(&args->values, expert, line);
    int32_t first = 0;
    for (; first + MK_STRIP <= args->codes.inputs; first += MK_STRIP) {
        vf weights[MK_STRIP_VECTORS];
        vf_decode_strip(format, mk_strip_at(format, &args->codes, expert, line, first), weights);
        for (int v = 0; v < MK_STRIP_VECTORS; v++)
            vf_store(type, row, first + v * MK_LANES, weights[v] * global_scale);
    }
    return first;
}

static void decode_lines(int64_t begin, int64_t end, void *argument) {
    const mk_weight_cast_args args = *(const mk_weight_cast_args *)argument;
    const int32_t lines = mk_line_count(&args.codes);
    for (int64_t index = begin; index < end; index++) {
        const int32_t expert = (int32_t)(index / lines), line = (int32_t)(index % lines);
        int32_t first = 0;
#define MK_FORMAT(name, ...)                                                                       \
    if (args.codes.format == (name) && !args.codes.by_outputs)                                     \
        first = decode_strips(name, &args, expert, line);
#include "formats/list.h"
        for (; first < mk_line_length(&args.codes); first += MK_STRIP)
            mk_dequantize_strip(&args, expert, line, first);
    }
}

void MK_SIMD(mk_cpu_dequantize_weights)(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights *w = &args->codes;
    mk_parallel(call, (int64_t)w->experts * mk_line_count(w), mk_line_length(w) / 2, decode_lines,
                args);
}
