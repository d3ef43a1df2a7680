/* Experts' matrices to and from their codes. */
#include "table.h"

const char *const WEIGHT_FORMATS[] = {"fp8", "mxfp4", "nvfp4", "int4", NULL};

enum { BY_GROUP, BY_ROW, BY_TENSOR };
static const char *const WHOLES[] = {"", "row", "tensor", NULL};

/* Of MXFP4 and NVFP4; INT4 has the former's by default. */
enum { MX_GROUP = 32, NV_GROUP = 16 };

bool is_stack(call *c, const moekit_tensor *matrices) {
    if (matrices->ndim != 3)
        complain(c, "%s: expected three dimensions, got %d", ((const operand *)matrices)->label,
                 matrices->ndim);
    return matrices->ndim == 3;
}

size weights_in_row(call *c, const moekit_tensor *matrices, const moekit_quantization *q) {
    const size stored = dimension(c, matrices, -1);
    return q->format == MOEKIT_FP8 ? stored : plus(c, stored, stored);
}

/* C reads the group from the scales' shape, so a group that would be read as another stops here. */
static void check_group(call *c, const arguments *a, int64_t group, size length) {
    const int64_t format = a->quantization.format;
    const char *name = WEIGHT_FORMATS[format];
    const int fixed = format == MOEKIT_MXFP4 ? MX_GROUP : format == MOEKIT_NVFP4 ? NV_GROUP : 0;
    if (fixed && a->whole)
        complain(c, "group: expected %d or None with %s, got '%s'", fixed, name, WHOLES[a->whole]);
    if (fixed && group != fixed)
        complain(c, "group: expected %d or None with %s, got %lld", fixed, name, (long long)group);
    if (format == MOEKIT_INT4 && a->whole == BY_TENSOR)
        complain(c, "group: expected a number or 'row' with int4, got 'tensor'");
    if (a->has_zero_points && format != MOEKIT_INT4)
        complain(c, "zero_points: expected False with %s, got True", name);
    if (length.symbol) return;
    if (format != MOEKIT_FP8 && length.value % NV_GROUP)
        complain(c, "matrix: expected rows of a multiple of %d with %s, got %lld",
                 fixed ? fixed : NV_GROUP, name, (long long)length.value);
    if (a->whole || group == length.value || (format == MOEKIT_FP8 && group == BLOCK)) return;
    if (group < NV_GROUP || (group & (group - 1))) {
        complain(c, "group: expected a power of two from 16 on, got %lld", (long long)group);
    } else if (length.value % group) {
        complain(c, "matrix: expected rows of whole groups of %lld, got %lld weights",
                 (long long)group, (long long)length.value);
    }
}

static element scale_type(const arguments *a, int64_t group) {
    const int64_t format = a->quantization.format;
    if (format == MOEKIT_INT4) return element_of(a->matrices);
    if (format == MOEKIT_NVFP4) return CODES;
    return !a->whole && group == MX_GROUP ? UINT8 : FLOAT32;
}

static void quantize_outputs(call *c, arguments *a) {
    if (!is_stack(c, a->matrices)) return;
    moekit_quantization *q = &a->quantization;
    const bool is_fp8 = q->format == MOEKIT_FP8, has_group = is_given(c, &a->weight_group);
    const int64_t group = has_group                   ? a->weight_group
                          : is_fp8                    ? BLOCK
                          : q->format == MOEKIT_NVFP4 ? NV_GROUP
                                                      : MX_GROUP;
    const size experts = dimension(c, a->matrices, 0), lines = dimension(c, a->matrices, 1),
               length = dimension(c, a->matrices, 2);
    check_group(c, a, group, length);
    if (c->complaint[0]) return;
    const size bands = a->whole == BY_TENSOR               ? exactly(1)
                       : is_fp8 && !has_group && !a->whole ? divided_up(c, lines, exactly(BLOCK))
                                                           : lines,
               groups = a->whole ? exactly(1)
                                 : divided_up(c, length, symbol_or(c, &a->weight_group, group));
    const shape of_scales = then(matrix(experts, bands), groups);
    add_output(c, &a->codes, then(matrix(experts, lines), divided(c, length, exactly(2 - is_fp8))),
               is_fp8 ? CODES : UINT8);
    add_output(c, &q->scales, of_scales, scale_type(a, group));
    if (q->format == MOEKIT_NVFP4) add_output(c, &q->global_scales, vector(experts), FLOAT32);
    if (a->has_zero_points) add_output(c, &q->zero_points, of_scales, UINT8);
}

static moekit_status quantize(arguments *a, const moekit_context *context) {
    return moekit_quantize_weights(a->matrices, a->codes, &a->quantization, context);
}

static void dequantize_outputs(call *c, arguments *a) {
    if (is_stack(c, a->codes))
        add_output(c, &a->matrices,
                   then(leading(c, a->codes, 1), weights_in_row(c, a->codes, &a->quantization)),
                   decoded(a));
}

static moekit_status dequantize(arguments *a, const moekit_context *context) {
    return moekit_dequantize_weights(a->codes, &a->quantization, a->matrices, context);
}

// clang-format off
const operation WEIGHT_OPERATIONS[] = {
    {"quantize_weights", PARAMETERS(
        TENSOR("matrix", matrices),
        CHOICE("format", quantization.format, .choices = WEIGHT_FORMATS),
        POSITIVE("group", weight_group, .flags = OPTIONAL),
        CHOICE("whole", whole, .flags = OPTIONAL, .choices = WHOLES, .label = "group"),
        FLAG("zero_points", has_zero_points)),
     quantize_outputs, .run = quantize},
    {"dequantize_weights", PARAMETERS(
        TENSOR("codes", codes, .flags = STACK),
        TENSOR("scales", quantization.scales),
        CHOICE("format", quantization.format, .choices = WEIGHT_FORMATS),
        TENSOR("global_scales", quantization.global_scales, .flags = OPTIONAL,
               .label = "global scales"),
        TENSOR("zero_points", quantization.zero_points, .flags = OPTIONAL, .label = "zero points"),
        DTYPE("dtype", dtype, .flags = OPTIONAL, .choices = FLOATS)),
     dequantize_outputs, .run = dequantize},
    {0}};
// clang-format on
