/* Experts' matrices to and from their codes. */
#include "formats/formats.h"
#include "table.h"

moekit_format FORMATS[MK_FORMAT_COUNT + 1];
const char *FORMAT_NAMES[MK_FORMAT_COUNT + 1];

void list_formats(void) {
    for (int i = 0; i < MK_FORMAT_COUNT; i++) {
        FORMATS[i] = moekit_format_at(i);
        FORMAT_NAMES[i] = FORMATS[i].name;
    }
}

/* The traits of a format's first layout, with the features of all of them. */
static mk_format_traits traits_of(const moekit_quantization *q) {
    mk_format_traits traits = {0};
    for (mk_format format = MK_FORMAT_COUNT - 1; mk_is_packed(format); format--) {
        if (mk_traits(format).number != q->format) continue;
        const unsigned features = traits.features;
        traits = mk_traits(format);
        traits.features |= features;
    }
    return traits;
}

enum { BY_GROUP, BY_ROW, BY_TENSOR };
static const char *const WHOLES[] = {"", "row", "tensor", NULL};

enum { USUAL_GROUP = 32 }; /* where a format leaves it open, and the one that has UE8M0 scales */

bool is_stack(call *c, const moekit_tensor *matrices) {
    if (matrices->ndim != 3)
        complain(c, "%s: expected three dimensions, got %d", ((const operand *)matrices)->label,
                 matrices->ndim);
    return matrices->ndim == 3;
}

size weights_in_row(call *c, const moekit_tensor *matrices, const moekit_quantization *q) {
    const moekit_format *f = FORMATS;
    while (f->name && f->format != q->format) f++;
    const size blocks = divided(c, dimension(c, matrices, -1), exactly(f->block_bytes));
    return f->block_weights == 1 ? blocks : times(c, blocks, exactly(f->block_weights));
}

/* C reads the group from the scales' shape, so a group that would be read as another stops here. */
static void check_group(call *c, const arguments *a, const mk_format_traits *t, int64_t group,
                        size length) {
    const bool has_tiles = t->features & MK_TILES;
    const int fixed = has_tiles ? 0 : t->group, step = fixed ? fixed : MK_LEAST_GROUP;
    if (fixed && a->whole)
        complain(c, "group: expected %d or None with %s, got '%s'", fixed, t->name,
                 WHOLES[a->whole]);
    if (fixed && group != fixed)
        complain(c, "group: expected %d or None with %s, got %lld", fixed, t->name,
                 (long long)group);
    if (a->whole == BY_TENSOR && !(t->features & MK_MATRIX_SCALES))
        complain(c, "group: expected a number or 'row' with %s, got 'tensor'", t->name);
    if (length.symbol) return;
    if (t->block_weights > 1 && length.value % step)
        complain(c, "matrix: expected rows of a multiple of %d with %s, got %lld", step, t->name,
                 (long long)length.value);
    if (a->whole || group == length.value || (has_tiles && group == BLOCK)) return;
    if (group < MK_LEAST_GROUP || (group & (group - 1))) {
        complain(c, "group: expected a power of two from 16 on, got %lld", (long long)group);
    } else if (length.value % group) {
        complain(c, "matrix: expected rows of whole groups of %lld, got %lld weights",
                 (long long)group, (long long)length.value);
    }
}

static element scale_type(const arguments *a, const mk_format_traits *t, int64_t group) {
    if (t->scale_types == MK_FLOAT_TYPES) return element_of(a->matrices);
    if (t->scale_types == MK_E4M3_TYPES) return CODES;
    return !a->whole && group == USUAL_GROUP ? UINT8 : FLOAT32;
}

static void quantize_outputs(call *c, arguments *a) {
    if (!is_stack(c, a->matrices)) return;
    moekit_quantization *q = &a->quantization;
    mk_format_traits t = traits_of(q);
    const bool has_group = is_given(c, &a->weight_group);
    if (!(t.features & MK_ENCODES))
        complain(c, "format: expected one that moekit can make, got %s", t.name);
    if (a->has_zero_points && !(t.features & MK_ZERO_POINTS))
        complain(c, "zero_points: expected False with %s, got True", t.name);
    if (!t.scale_types) t.group = t.block_weights;
    const int64_t group = has_group ? a->weight_group : t.group ? t.group : USUAL_GROUP;
    const size experts = dimension(c, a->matrices, 0), lines = dimension(c, a->matrices, 1),
               length = dimension(c, a->matrices, 2);
    check_group(c, a, &t, group, length);
    if (c->complaint[0]) return;
    const size bytes =
        times(c, divided(c, length, exactly(t.block_weights)), exactly(t.block_bytes));
    add_output(c, &a->codes, then(matrix(experts, lines), bytes),
               t.code == MK_E4M3 ? CODES : UINT8);
    if (!t.scale_types) return;
    const bool in_tiles = (t.features & MK_TILES) && !has_group && !a->whole;
    const size bands = a->whole == BY_TENSOR ? exactly(1)
                       : in_tiles            ? divided_up(c, lines, exactly(BLOCK))
                                             : lines,
               groups = a->whole ? exactly(1)
                                 : divided_up(c, length, symbol_or(c, &a->weight_group, group));
    const shape of_scales = then(matrix(experts, bands), groups);
    add_output(c, &q->scales, of_scales, scale_type(a, &t, group));
    if (t.global_range != 0) add_output(c, &q->global_scales, vector(experts), FLOAT32);
    if (a->has_zero_points) add_output(c, &q->zero_points, of_scales, UINT8);
}

static moekit_status quantize(arguments *a, const moekit_context *context) {
    a->quantization.halves = -1;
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
        FORMAT("format", quantization.format),
        POSITIVE("group", weight_group, .flags = OPTIONAL),
        CHOICE("whole", whole, .flags = OPTIONAL, .choices = WHOLES, .label = "group"),
        FLAG("zero_points", has_zero_points)),
     quantize_outputs, .run = quantize},
    {"dequantize_weights", PARAMETERS(
        TENSOR("codes", codes, .flags = STACK),
        TENSOR("scales", quantization.scales, .flags = OPTIONAL),
        FORMAT("format", quantization.format),
        TENSOR("global_scales", quantization.global_scales, .flags = OPTIONAL,
               .label = "global scales"),
        TENSOR("zero_points", quantization.zero_points, .flags = OPTIONAL, .label = "zero points"),
        DTYPE("dtype", dtype, .flags = OPTIONAL, .choices = FLOATS),
        INTEGER("halves", quantization.halves, .flags = LATER | OPTIONAL)),
     dequantize_outputs, .run = dequantize},
    {0}};
// clang-format on
