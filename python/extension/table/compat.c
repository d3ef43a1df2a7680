/* The operations that only moekit.compat uses. */
#include "table.h"

/* In the order of `element`. */
static const char *const DENSE_TYPES[] = {"", "float32", "float16", "bfloat16", "int32", NULL};
enum { NO_MASK, BYTEMAP, BITMAP };
static const char *const MASK_TYPES[] = {"", "bool", "uint8", NULL};

static size experts_of(call *c, const arguments *a) {
    return within(NUMBER(c, a->num_experts), MOEKIT_MAX_EXPERTS);
}

static void plan_exactly_outputs(call *c, arguments *a) {
    add_plan(c, like(a->ids), experts_of(c, a),
             within(NUMBER(c, a->planning.rows), MOEKIT_MAX_ROWS));
}

static size_t plan_exactly_workspace(arguments *a) {
    return moekit_plan_workspace_size(leading_size(a->ids), last_size(a->ids), a->num_experts);
}

static moekit_status plan_exactly(arguments *a, const moekit_context *context) {
    a->planning.has_rows = 1;
    return moekit_plan(a->ids, a->num_experts, &a->planning, &a->plan, context);
}

static void to_dense_outputs(call *c, arguments *a) {
    const shape tokens = leading(c, a->ids, 1);
    const size experts = experts_of(c, a);
    if (a->values) add_output(c, &a->dense, then(tokens, experts), (element)a->dtype);
    if (a->mask_dtype == BYTEMAP) add_output(c, &a->mask, then(tokens, experts), BOOL);
    if (a->mask_dtype == BITMAP)
        add_output(c, &a->mask, then(tokens, divided_up(c, experts, exactly(8))), UINT8);
}

static moekit_status to_dense(arguments *a, const moekit_context *context) {
    return moekit_to_dense(a->ids, a->values, a->num_experts, a->dense, a->mask, context);
}

static void from_dense_outputs(call *c, arguments *a) {
    add_output(c, &a->values, like(a->ids), element_of(a->dense) == INT32 ? INT32 : FLOAT32);
}

static moekit_status from_dense(arguments *a, const moekit_context *context) {
    return moekit_from_dense(a->dense, a->ids, a->values, context);
}

static void pack_row_map_outputs(call *c, arguments *a) {
    /* max(E, 2) is E + 2 - min(E, 2). */
    const size experts = dimension(c, a->row_map, -1), two = exactly(2),
               extra = plus(c, two, times(c, least(c, experts, two), exactly(-1)));
    const shape slots = then(leading(c, a->row_map, 1), plus(c, experts, extra));
    add_output(c, &a->rows, slots, INT32);
    if (a->values) add_output(c, &a->weights, slots, FLOAT32);
}

static moekit_status pack_row_map(arguments *a, const moekit_context *context) {
    return moekit_pack_row_map(a->row_map, a->values, a->rows, a->weights, context);
}

static void plan_chunks_outputs(call *c, arguments *a) {
    const size rows = within(NUMBER(c, a->row_count), MOEKIT_MAX_ROWS);
    add_output(c, &a->plan.rows, matrix(rows, exactly(1)), INT32);
    add_output(c, &a->plan.slots, vector(rows), INT32);
}

static moekit_status plan_chunks(arguments *a, const moekit_context *context) {
    return moekit_plan_chunks(a->sizes, a->order, &a->plan, context);
}

/* The memory of a tensor, seen as another matrix. */
typedef struct {
    moekit_tensor tensor;
    int64_t shape[2], strides[2];
} matrix_view;

static const moekit_tensor *view_as(matrix_view *v, const moekit_tensor *t, int64_t rows,
                                    int64_t cols, int64_t down, int64_t across) {
    *v = (matrix_view){*t, {rows, cols}, {down, across}};
    v->tensor.ndim = 2;
    v->tensor.shape = v->shape;
    v->tensor.strides = v->strides;
    return &v->tensor;
}

static void quantize_by_multiplier_outputs(call *c, arguments *a) {
    const bool turns = a->quantize.transpose, packed = a->scale_format == SCALES_UE8M0_PACKED;
    const size rows = dimension(c, a->x, turns ? -1 : -2),
               cols = dimension(c, a->x, turns ? -2 : -1),
               down = divided_up(c, rows, NUMBER(c, a->quantize.block_rows)),
               across = divided_up(c, cols, exactly(packed ? 4 * BLOCK : BLOCK));
    add_output(c, &a->codes, matrix(rows, cols), CODES);
    add_output(c, &a->scales, a->transpose_scales ? matrix(across, down) : matrix(down, across),
               packed ? INT32 : FLOAT32);
}

static moekit_status quantize_by_multiplier(arguments *a, const moekit_context *context) {
    const moekit_tensor *scales = a->scales;
    matrix_view view;
    if (a->transpose_scales)
        scales =
            view_as(&view, scales, last_size(scales), leading_size(scales), 1, last_size(scales));
    a->quantize.by_multiplier = 1;
    a->quantize.power_of_two = is_power_of_two(a);
    return moekit_quantize(a->x, &a->quantize, a->codes, scales, context);
}

static void swiglu_by_multiplier_outputs(call *c, arguments *a) {
    const size rows = count_of(c, leading(c, a->x, 1)),
               cols = divided(c, dimension(c, a->x, -1), exactly(2));
    add_output(c, &a->y, matrix(rows, cols), CODES);
    add_output(c, &a->activate.scales, matrix(rows, divided_up(c, cols, exactly(BLOCK))), FLOAT32);
}

static moekit_status swiglu_by_multiplier(arguments *a, const moekit_context *context) {
    a->activate.by_multiplier = 1;
    return moekit_activate(a->x, &a->activate, a->y, context);
}

static void dequantize_flat_outputs(call *c, arguments *a) {
    add_output(c, &a->x, like(a->codes), DECODED);
}

static bool is_contiguous(const moekit_tensor *t) {
    int64_t step = 1;
    for (int d = t->ndim - 1; d >= 0 && t->strides; step *= t->shape[d--]) {
        if (t->shape[d] > 1 && t->strides[d] != step) return false;
    }
    return true;
}

/* Contiguous scales have a row for each token, of any length that is enough, or else run on from
 * token to token without padding. Whatever fits neither is left for C to refuse. */
static moekit_status dequantize_flat(arguments *a, const moekit_context *context) {
    const moekit_tensor *codes = a->codes, *scales = a->scales;
    matrix_view view;
    if (scales->dtype.bits == 32 && is_contiguous(scales)) {
        const int64_t tokens = leading_size(codes), blocks = (last_size(codes) + 127) / 128;
        const int64_t in_a_word = scales->dtype.code == MOEKIT_INT ? 4 : 1,
                      width = last_size(scales) * in_a_word;
        const bool has_rows = scales->ndim > 1 && leading_size(scales) == tokens;
        if (has_rows ? width >= blocks : leading_size(scales) * width >= tokens * blocks) {
            scales = view_as(&view, scales, tokens, blocks, has_rows ? width : blocks, 1);
            if (in_a_word == 4) view.tensor.dtype = ELEMENTS[UINT8].dtype;
        }
    }
    return moekit_dequantize(codes, scales, NULL, a->x, context);
}

// clang-format off
const operation COMPAT_OPERATIONS[] = {
    {"plan_exactly", PARAMETERS(
        TENSOR("ids", ids, .label = "routing map"),
        INTEGER("num_experts", num_experts),
        POSITIVE("align", planning.align, .label = "alignment"),
        INTEGER("rows", planning.rows),
        FLAG("from_mask", planning.from_mask)),
     plan_exactly_outputs, .run = plan_exactly, plan_exactly_workspace},
    {"to_dense", PARAMETERS(
        TENSOR("ids", ids),
        TENSOR("values", values, .flags = OPTIONAL | DIFFERENTIABLE),
        INTEGER("num_experts", num_experts),
        DTYPE("dtype", dtype, .choices = DENSE_TYPES),
        DTYPE("mask", mask_dtype, .flags = OPTIONAL, .choices = MASK_TYPES)),
     to_dense_outputs, .run = to_dense},
    {"from_dense", PARAMETERS(TENSOR("dense", dense, .flags = DIFFERENTIABLE), TENSOR("ids", ids)),
     from_dense_outputs, .run = from_dense},
    {"pack_row_map", PARAMETERS(
        TENSOR("row_map", row_map, .label = "row map"),
        TENSOR("row_weights", values, .flags = OPTIONAL | DIFFERENTIABLE, .label = "probabilities")),
     pack_row_map_outputs, .run = pack_row_map},
    {"plan_chunks", PARAMETERS(
        TENSOR("sizes", sizes, .label = "split_sizes"),
        TENSOR("order", order, .label = "sorted_index"),
        INTEGER("rows", row_count)),
     plan_chunks_outputs, .run = plan_chunks},
    {"quantize_by_multiplier", PARAMETERS(
        TENSOR("x", x),
        REAL("epsilon", quantize.epsilon),
        CHOICE("scale_format", scale_format, .choices = SCALE_FORMATS),
        POSITIVE("block_rows", quantize.block_rows),
        FLAG("transpose", quantize.transpose),
        FLAG("transpose_scales", transpose_scales)),
     quantize_by_multiplier_outputs, .run = quantize_by_multiplier},
    {"swiglu_by_multiplier", PARAMETERS(
        TENSOR("x", x),
        TENSOR("weights", activate.weights, .flags = OPTIONAL, .label = "prob"),
        FLAG("power_of_two", activate.power_of_two)),
     swiglu_by_multiplier_outputs, .run = swiglu_by_multiplier},
    {"dequantize_flat", PARAMETERS(
        TENSOR("codes", codes, .label = "x"),
        TENSOR("scales", scales, .label = "x_scale")),
     dequantize_flat_outputs, .run = dequantize_flat},
    {0}};
// clang-format on
