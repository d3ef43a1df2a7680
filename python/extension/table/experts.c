/* The experts' products, forward and backward. */
#include "table.h"

/* A larger batch runs in pieces. */
#define WORKSPACE_BUDGET ((size_t)1 << 30)

enum { OPERAND = DIFFERENTIABLE | AUTOCAST };

// clang-format off
#define GRAD_Y TENSOR("grad_y", grad_y, .flags = DIFFERENTIABLE)
#define PREACTIVATION TENSOR("preactivation", ffn.preactivation, .flags = DIFFERENTIABLE)
#define PRODUCT_INPUTS \
    TENSOR("rows", rows, .flags = OPERAND), \
    TENSOR("matrices", matrices, .flags = OPERAND | STACK), \
    TENSOR("offsets", offsets, .flags = OPTIONAL), \
    TENSOR("matrices_scales", quantization.scales, .flags = OPTIONAL, .label = "matrices' scales"), \
    TENSOR("bias", product.bias, .flags = OPTIONAL | OPERAND), \
    FLAG("transposed", product.transposed), \
    FLAG("batch_invariant", product.batch_invariant)
#define SLOTS \
    TENSOR("x", x, .flags = OPERAND), \
    TENSOR("ids", ids), \
    TENSOR("weights", weights, .flags = OPTIONAL | DIFFERENTIABLE)
#define GROUPED_ROWS TENSOR("rows", x, .flags = OPERAND), TENSOR("offsets", offsets, .flags = OPTIONAL)
#define EXPERTS \
    TENSOR("gate_up", gate_up, .flags = OPERAND | STACK), \
    TENSOR("down", down, .flags = OPERAND | STACK), \
    TENSOR("gate_up_scales", quantization.scales, .flags = OPTIONAL, .label = "gate_up's scales"), \
    TENSOR("down_scales", of_down.scales, .flags = OPTIONAL, .label = "down's scales"), \
    TENSOR("gate_up_bias", ffn.gate_up_bias, .flags = OPTIONAL | OPERAND), \
    TENSOR("down_bias", ffn.down_bias, .flags = OPTIONAL | OPERAND)
#define FORM FLAG("transposed", ffn.transposed), ACTIVATION_OPTIONS
#define KEEPS FLAG("keeps_preactivation", keeps_preactivation)
#define UPS \
    TENSOR("up", ffn.up, .flags = LATER | OPTIONAL | OPERAND | STACK), \
    TENSOR("up_scales", of_up.scales, .flags = LATER | OPTIONAL, .label = "up's scales")
#define INVARIANCE FLAG("batch_invariant", ffn.batch_invariant, .flags = LATER)
#define SLOT_OPTIONS \
    TENSOR("expert_map", ffn.expert_map, .flags = LATER | OPTIONAL), \
    FLAG("weights_on_input", ffn.weights_on_input, .flags = LATER)
// NOLINTBEGIN(bugprone-macro-parentheses): `field` and `options` name members
#define FORMAT_OF(name, owner, field) \
    FORMAT(name "_format", field.format, .flags = LATER | OPTIONAL), \
    TENSOR(name "_global_scales", field.global_scales, .flags = LATER | OPTIONAL, \
           .label = owner " global scales"), \
    TENSOR(name "_zero_points", field.zero_points, .flags = LATER | OPTIONAL, \
           .label = owner " zero points")
#define HALVES(name, field) INTEGER(name "_halves", field.halves, .flags = LATER | OPTIONAL)
#define PRODUCT_FORMAT FORMAT_OF("matrices", "matrices'", quantization)
#define EXPERT_FORMATS \
    FORMAT_OF("gate_up", "gate_up's", quantization), \
    FORMAT_OF("down", "down's", of_down), \
    FORMAT_OF("up", "up's", of_up)
#define ROW_SCALES TENSOR("row_scales", scales, .flags = LATER | OPTIONAL, .label = "rows' scales")
#define RESULT_TYPE DTYPE("dtype", dtype, .flags = LATER | OPTIONAL, .choices = FLOATS)
#define ROUNDING(options) FLAG("quantize_tokens", options.quantize_tokens, .flags = LATER)
#define FACTOR(name, letter, field) \
    TENSOR(name "_" #letter, field.letter, .flags = LATER | OPTIONAL | DIFFERENTIABLE | STACK, \
           .label = name "_lora's " #letter)
#define ADAPTER(name, field) \
    FACTOR(name, a, field), FACTOR(name, b, field), \
    REAL(name "_lora_scale", field.scale, .flags = LATER | OPTIONAL, .label = name "_lora's scale")
// NOLINTEND(bugprone-macro-parentheses)
/* A backward operation has an output for each of its `needs_` flags that is set, in their order. */
#define NEEDS_OF_EXPERTS \
    FLAG("needs_gate_up", needs.gate_up), \
    FLAG("needs_up", needs.up), \
    FLAG("needs_down", needs.down), \
    FLAG("needs_gate_up_bias", needs.gate_up_bias), \
    FLAG("needs_down_bias", needs.down_bias)
#define NEEDS_OF_FACTORS \
    FLAG("needs_gate_up_a", needs.factors[0], .flags = LATER), \
    FLAG("needs_gate_up_b", needs.factors[1], .flags = LATER), \
    FLAG("needs_down_a", needs.factors[2], .flags = LATER), \
    FLAG("needs_down_b", needs.factors[3], .flags = LATER)
// clang-format on

static size outputs_of(call *c, const arguments *a, const moekit_tensor *matrices,
                       bool transposed) {
    if (!is_stack(c, matrices)) return exactly(0);
    return transposed ? weights_in_row(c, matrices, &a->quantization) : dimension(c, matrices, 1);
}

static const moekit_quantization *if_given(const moekit_quantization *q) {
    return q->scales || q->format || q->global_scales || q->zero_points ? q : NULL;
}

/* FP8 rows take the type that is asked for, or else that of matrices which are floats. */
static element result_type(call *c, const arguments *a, const moekit_tensor *rows,
                           const moekit_tensor *matrices) {
    if (a->scales)
        return a->dtype || if_given(&a->quantization) ? decoded(a) : element_of(matrices);
    if (a->dtype && (element)a->dtype != element_of(rows))
        complain(c, "dtype: expected None or the rows' own, as they are not FP8, got %s",
                 FLOATS[a->dtype]);
    return element_of(rows);
}

static const moekit_grouped_mm_options *product_options(arguments *a) {
    a->product.quantization = if_given(&a->quantization);
    a->product.row_scales = a->scales;
    return &a->product;
}

static bool is_turned(const moekit_tensor *t) {
    return t->ndim == 3 && t->strides && t->strides[1] == 1 && t->strides[2] != 1;
}

static void add_stack(call *c, const moekit_tensor **field, const moekit_tensor *t, bool turned) {
    add_like(c, field, t)->layout = turned ? TURNED : ROW_MAJOR;
}

static void add_sums(call *c, const moekit_tensor **field, const moekit_tensor *t) {
    if (t) add_output(c, field, like(t), FLOAT32);
}

static void product_outputs(call *c, arguments *a) {
    const size outputs = outputs_of(c, a, a->matrices, a->product.transposed);
    add_output(c, &a->y, then(leading(c, a->rows, 1), outputs),
               result_type(c, a, a->rows, a->matrices));
}

static size_t product_workspace(arguments *a) {
    return moekit_grouped_mm_workspace_size(a->rows, a->matrices, product_options(a),
                                            a->grad_y ? MOEKIT_BACKWARD : MOEKIT_FORWARD,
                                            WORKSPACE_BUDGET);
}

static moekit_status product(arguments *a, const moekit_context *context) {
    return moekit_grouped_mm(a->rows, a->matrices, a->offsets, product_options(a), a->y, context);
}

static void product_backward_outputs(call *c, arguments *a) {
    if (a->needs.x) add_output(c, &a->grad_rows, like(a->rows), element_of(a->grad_y));
    if (a->needs.matrices) add_stack(c, &a->grad_matrices, a->matrices, is_turned(a->matrices));
    if (a->needs.bias) add_sums(c, &a->grad_bias, a->product.bias);
}

static moekit_status product_backward(arguments *a, const moekit_context *context) {
    return moekit_grouped_mm_backward(a->grad_y, a->rows, a->matrices, a->offsets,
                                      product_options(a), a->grad_rows, a->grad_matrices,
                                      a->grad_bias, context);
}

/* A group's piece has room for the most rows that could arrive, which grows with the ranks. So it
 * keeps about twice the rows that one rank would, and backward computes the other pieces again. */
static size preactivation_rows(call *c, arguments *a) {
    if (!c->operation->collective) return count_of(c, a->ids ? like(a->ids) : leading(c, a->x, 1));
    const size pieces =
        a->ep_ffn.pieces ? NUMBER(c, a->ep_ffn.pieces)
                         : divided_up(c, count_of(c, leading(c, a->x, 1)), NUMBER(c, a->capacity));
    enum { ALWAYS_AFFORDABLE = 8192 };
    const size slots = count_of(c, like(a->ids)), each = NUMBER(c, a->row_count),
               affordable = plus(c, plus(c, slots, slots), exactly(ALWAYS_AFFORDABLE));
    return times(c, least(c, within(pieces, MOEKIT_MAX_PIECES), divided(c, affordable, each)),
                 each);
}

/* The adapters' columns of the preactivation, if its rows stay aligned with them. */
static size kept_ranks(call *c, const arguments *a) {
    const moekit_tensor *factors[] = {a->gate_up_lora.a, a->down_lora.a};
    size ranks = exactly(0);
    for (int i = 0; i < 2 && a->ids && !c->operation->collective; i++) {
        if (factors[i] && factors[i]->ndim == 3)
            ranks = plus(c, ranks, dimension(c, factors[i], 1));
    }
    /* Arithmetic, as the ranks may be symbols: all of them if 8 divides them, and else none. */
    const size eight = exactly(8),
               rest = plus(c, ranks, times(c, divided(c, ranks, eight), exactly(-8)));
    return times(c, ranks, plus(c, exactly(1), times(c, least(c, rest, exactly(1)), exactly(-1))));
}

static void ffn_outputs(call *c, arguments *a) {
    const element type = result_type(c, a, a->x, a->gate_up);
    add_output(c, &a->y, like(a->x), type);
    if (!a->keeps_preactivation) return;
    const size rows = preactivation_rows(c, a),
               outputs = outputs_of(c, a, a->gate_up, a->ffn.transposed);
    const size width = a->ffn.up ? plus(c, outputs, outputs) : outputs;
    add_output(c, &a->ffn.preactivation, matrix(rows, plus(c, width, kept_ranks(c, a))), type);
}

static void ffn_backward_outputs(call *c, arguments *a) {
    moekit_ffn_gradients *grads = &a->gradients;
    /* C takes gates and ups in one layout, so a pair that differs is copied to the usual one. */
    const bool turned = is_turned(a->gate_up) && (!a->ffn.up || is_turned(a->ffn.up));
    if (a->needs.x) add_output(c, &grads->x, like(a->x), element_of(a->grad_y));
    if (a->needs.weights) add_sums(c, &grads->weights, a->ids);
    if (a->needs.gate_up) add_stack(c, &grads->gate_up, a->gate_up, turned);
    if (a->needs.up && a->ffn.up) add_stack(c, &grads->up, a->ffn.up, turned);
    if (a->needs.down) add_stack(c, &grads->down, a->down, is_turned(a->down));
    if (a->needs.gate_up_bias) add_sums(c, &grads->gate_up_bias, a->ffn.gate_up_bias);
    if (a->needs.down_bias) add_sums(c, &grads->down_bias, a->ffn.down_bias);
    const moekit_tensor *factors[] = {a->gate_up_lora.a, a->gate_up_lora.b, a->down_lora.a,
                                      a->down_lora.b},
                        **fields[] = {&grads->gate_up_a, &grads->gate_up_b, &grads->down_a,
                                      &grads->down_b};
    /* Sums are made fastest along a factor's length, which is b's last dimension but one. */
    for (int i = 0; i < 4; i++) {
        if (a->needs.factors[i] && factors[i] && is_stack(c, factors[i]))
            add_output(c, fields[i], like(factors[i]), FLOAT32)->layout =
                i % 2 ? TURNED : ROW_MAJOR;
    }
}

static const moekit_lora *if_adapted(const moekit_lora *lora) {
    return lora->a || lora->b ? lora : NULL;
}

static const moekit_ffn_options *ffn_options(arguments *a) {
    a->ffn.activation = &a->activate;
    a->ffn.gate_up_quantization = if_given(&a->quantization);
    a->ffn.up_quantization = if_given(&a->of_up);
    a->ffn.down_quantization = if_given(&a->of_down);
    a->ffn.row_scales = a->scales;
    a->ffn.gate_up_lora = if_adapted(&a->gate_up_lora);
    a->ffn.down_lora = if_adapted(&a->down_lora);
    return &a->ffn;
}

static size_t ffn_workspace(arguments *a) {
    return moekit_ffn_workspace_size(a->x, a->ids, a->gate_up, a->down, ffn_options(a),
                                     a->grad_y ? MOEKIT_BACKWARD : MOEKIT_FORWARD,
                                     WORKSPACE_BUDGET);
}

static moekit_status expert_ffn(arguments *a, const moekit_context *context) {
    return moekit_expert_ffn(a->x, a->ids, a->weights, a->gate_up, a->down, ffn_options(a), a->y,
                             context);
}

static moekit_status expert_ffn_backward(arguments *a, const moekit_context *context) {
    return moekit_expert_ffn_backward(a->grad_y, a->x, a->ids, a->weights, a->gate_up, a->down,
                                      ffn_options(a), &a->gradients, context);
}

static moekit_status experts(arguments *a, const moekit_context *context) {
    return moekit_experts(a->x, a->offsets, a->gate_up, a->down, ffn_options(a), a->y, context);
}

static moekit_status experts_backward(arguments *a, const moekit_context *context) {
    return moekit_experts_backward(a->grad_y, a->x, a->offsets, a->gate_up, a->down, ffn_options(a),
                                   &a->gradients, context);
}

/* The router has the type of x. */
static void layer_outputs(call *c, arguments *a) {
    add_like(c, &a->y, a->x);
    if (!a->returns_routing) return;
    const shape tokens = leading(c, a->x, 1),
                slots = then(tokens, within(NUMBER(c, a->top_k), MOEKIT_MAX_TOP_K));
    add_output(c, &a->layer.logits, then(tokens, dimension(c, a->router, 0)), element_of(a->x));
    add_output(c, &a->layer.ids, slots, INT32);
    add_output(c, &a->layer.weights, slots, FLOAT32);
}

static const moekit_layer_options *layer_options(arguments *a) {
    a->layer.size = sizeof a->layer;
    a->layer.route = route_options(a);
    a->layer.experts = ffn_options(a);
    return &a->layer;
}

static size_t layer_workspace(arguments *a) {
    return moekit_layer_workspace_size(a->x, a->router, a->gate_up, a->down, a->top_k,
                                       layer_options(a), MOEKIT_FORWARD, WORKSPACE_BUDGET);
}

static moekit_status layer(arguments *a, const moekit_context *context) {
    return moekit_layer(a->x, a->router, a->gate_up, a->down, a->top_k, layer_options(a), a->y,
                        context);
}

static const moekit_ep_ffn_options *group_options(arguments *a) {
    a->ep_ffn.experts = ffn_options(a);
    a->ep_ffn.fp8 = a->scale_format != NO_SCALES;
    a->ep_ffn.power_of_two = is_power_of_two(a);
    return &a->ep_ffn;
}

static size_t group_workspace(arguments *a) {
    return moekit_ep_ffn_workspace_size(group_of(a), a->x, a->gate_up, a->down, group_options(a),
                                        a->grad_y ? MOEKIT_BACKWARD : MOEKIT_FORWARD,
                                        WORKSPACE_BUDGET);
}

static moekit_status group_ffn(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_expert_ffn(group_of(a), a->x, a->ids, a->weights, a->gate_up,
                                              a->down, group_options(a), a->y, context));
}

static moekit_status group_ffn_backward(arguments *a, const moekit_context *context) {
    return count_turn(a, moekit_ep_expert_ffn_backward(group_of(a), a->grad_y, a->x, a->ids,
                                                       a->weights, a->gate_up, a->down,
                                                       group_options(a), &a->gradients, context));
}

// clang-format off
/* A new option of the experts goes at the end of these, and so reaches every row that has them. */
#define NEWER_OPTIONS \
    UP_LIMIT, HALVES("gate_up", quantization), HALVES("down", of_down), HALVES("up", of_up), \
    ADAPTER("gate_up", gate_up_lora), ADAPTER("down", down_lora)
#define NEWER_PRODUCT_OPTIONS HALVES("matrices", quantization)
#define FFN_FORWARD SLOTS, AFTER_SLOTS
#define AFTER_SLOTS \
    EXPERTS, \
    TENSOR("shared", ffn.shared, .flags = OPTIONAL | OPERAND), \
    FORM, KEEPS, UPS, SLOT_OPTIONS, INVARIANCE, EXPERT_FORMATS, ROUNDING(ffn), NEWER_OPTIONS
#define FFN_BACKWARD \
    GRAD_Y, PREACTIVATION, \
    FLAG("needs_x", needs.x), \
    FLAG("needs_weights", needs.weights), \
    NEEDS_OF_EXPERTS, SLOTS, EXPERTS, FORM, UPS, SLOT_OPTIONS, INVARIANCE, EXPERT_FORMATS, \
    NEWER_OPTIONS, NEEDS_OF_FACTORS
#define CACHE INTEGER("cache", cache, .flags = LATER | OPTIONAL)
#define IN_A_GROUP \
    INTEGER("pieces", ep_ffn.pieces, .flags = LATER | OPTIONAL), \
    CHOICE("scale_format", scale_format, .flags = LATER | OPTIONAL, .choices = SCALE_FORMATS), \
    INTEGER("max_tokens", capacity, .flags = LATER | OPTIONAL), \
    INTEGER("max_rows", row_count, .flags = LATER | OPTIONAL), \
    INTEGER("group", group, .flags = LATER | OPTIONAL)

const operation EXPERT_OPERATIONS[] = {
    {"grouped_mm", PARAMETERS(
        PRODUCT_INPUTS, PRODUCT_FORMAT, ROW_SCALES, RESULT_TYPE, ROUNDING(product),
        NEWER_PRODUCT_OPTIONS),
     product_outputs, .run = product, product_workspace},
    {"grouped_mm_backward", PARAMETERS(
        GRAD_Y,
        FLAG("needs_rows", needs.x),
        FLAG("needs_matrices", needs.matrices),
        FLAG("needs_bias", needs.bias),
        PRODUCT_INPUTS, PRODUCT_FORMAT, ROW_SCALES, NEWER_PRODUCT_OPTIONS),
     product_backward_outputs, .run = product_backward, product_workspace},
    {"expert_ffn", PARAMETERS(FFN_FORWARD, CACHE), ffn_outputs, .run = expert_ffn, ffn_workspace},
    {"expert_ffn_backward", PARAMETERS(FFN_BACKWARD, CACHE),
     ffn_backward_outputs, .run = expert_ffn_backward, ffn_workspace},
    {"layer", PARAMETERS(
        TENSOR("x", x, .flags = OPERAND),
        TENSOR("router", router, .flags = OPERAND),
        TENSOR("router_bias", layer.router_bias, .flags = OPTIONAL | OPERAND),
        FLAG("returns_routing", returns_routing),
        ROUTE_OPTIONS, AFTER_SLOTS, CACHE),
     layer_outputs, .run = layer, layer_workspace, .eager_only = true},
    {"ep_expert_ffn", PARAMETERS(FFN_FORWARD, IN_A_GROUP),
     ffn_outputs, .run = group_ffn, group_workspace, .collective = true},
    {"ep_expert_ffn_backward", PARAMETERS(FFN_BACKWARD, ROUNDING(ffn), IN_A_GROUP),
     ffn_backward_outputs, .run = group_ffn_backward, group_workspace, .collective = true},
    {"experts", PARAMETERS(
        GROUPED_ROWS, EXPERTS, FORM, KEEPS, UPS, INVARIANCE,
        EXPERT_FORMATS, ROW_SCALES, RESULT_TYPE, ROUNDING(ffn), NEWER_OPTIONS),
     ffn_outputs, .run = experts, ffn_workspace},
    {"experts_backward", PARAMETERS(
        GRAD_Y, PREACTIVATION,
        FLAG("needs_rows", needs.x),
        NEEDS_OF_EXPERTS, GROUPED_ROWS, EXPERTS, FORM, UPS, INVARIANCE, EXPERT_FORMATS, ROW_SCALES,
        NEWER_OPTIONS, NEEDS_OF_FACTORS),
     ffn_backward_outputs, .run = experts_backward, ffn_workspace},
    {0}};
// clang-format on
