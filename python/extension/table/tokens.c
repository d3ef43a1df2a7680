/* The token path: route, plan, permute, activate, combine, and the FP8 casts. */
#include "table.h"

const char *const SCORES[] = {"softmax", "sigmoid", "sqrt_softplus", NULL};
const char *const SCALE_FORMATS[] = {"", "float32", "float32_pow2", "ue8m0", "ue8m0_packed", NULL};
#define NAME(number, name, gated, curve) [number] = (name),
const char *const ACTIVATIONS[MK_ACTIVATION_COUNT + 1] = {MK_ACTIVATIONS(NAME)};
/* In the order of `element`. */
const char *const FLOATS[] = {"", "float32", "float16", "bfloat16", NULL};

// clang-format off
#define ROUTE_INPUTS TENSOR("logits", logits, .flags = DIFFERENTIABLE), ROUTE_OPTIONS
#define PLAN_OPTIONS \
    POSITIVE("align", planning.align), \
    INTEGER("capacity", planning.capacity, .flags = OPTIONAL), \
    FLAG("fixed", planning.fixed)
#define PLACES \
    TENSOR("plan_rows", plan.rows, .label = "plan.rows"), \
    TENSOR("slots", plan.slots, .label = "plan.slots")
#define SCALE_OPTIONS(optional) \
    CHOICE("scale_format", scale_format, .flags = (optional), .choices = SCALE_FORMATS), \
    FLAG("column_major", column_major)
#define PERMUTE_INPUTS \
    TENSOR("x", x, .flags = DIFFERENTIABLE), \
    TENSOR("scales", permute.x_scales, .flags = OPTIONAL, .label = "x's scales"), \
    SCALE_OPTIONS(OPTIONAL)
#define ACTIVATE_INPUTS \
    TENSOR("x", x, .flags = DIFFERENTIABLE), \
    ACTIVATION_OPTIONS, \
    TENSOR("weights", activate.weights, .flags = OPTIONAL | DIFFERENTIABLE)
// clang-format on

static void add_scales(call *c, const moekit_tensor **field, shape s, element type) {
    add_output(c, field, s, type)->layout = c->arguments.column_major ? COLUMN_MAJOR : ROW_MAJOR;
}

/* Scales in the call's format, for rows of `columns` codes. */
static void add_new_scales(call *c, const moekit_tensor **field, shape rows, size columns) {
    const int32_t format = c->arguments.scale_format;
    const bool packed = format == SCALES_UE8M0_PACKED;
    const element unpacked = format == SCALES_UE8M0 ? UINT8 : FLOAT32;
    add_scales(c, field, then(rows, divided_up(c, columns, exactly(packed ? 4 * BLOCK : BLOCK))),
               packed ? INT32 : unpacked);
}

static shape slots_of(call *c, const arguments *a) {
    return then(leading(c, a->logits, 1), within(NUMBER(c, a->top_k), MOEKIT_MAX_TOP_K));
}

/* Weights before ids: torch.library.opcheck cannot handle an integer first output. */
static void route_outputs(call *c, arguments *a) {
    const shape slots = slots_of(c, a);
    add_output(c, &a->weights, slots, FLOAT32);
    add_output(c, &a->ids, slots, INT32);
}

const moekit_route_options *route_options(arguments *a) {
    a->route.unnormalized = !a->normalize;
    a->route.has_scale = 1;
    a->route.group_score = a->group_score % BY_LOGIT;
    a->route.by_logit = a->group_score / BY_LOGIT;
    return &a->route;
}

static moekit_status route(arguments *a, const moekit_context *context) {
    return moekit_route(a->logits, a->top_k, route_options(a), a->ids, a->weights, context);
}

static void route_backward_outputs(call *c, arguments *a) { add_like(c, &a->result, a->logits); }

static moekit_status route_backward(arguments *a, const moekit_context *context) {
    return moekit_route_backward(a->grad_weights, a->logits, a->ids, route_options(a), a->result,
                                 context);
}

void add_plan(call *c, shape slots, size experts, size rows) {
    moekit_plan_tensors *plan = &c->arguments.plan;
    add_output(c, &plan->counts, vector(experts), INT32);
    add_output(c, &plan->offsets, vector(plus(c, experts, exactly(1))), INT32);
    add_output(c, &plan->rows, slots, INT32);
    add_output(c, &plan->slots, vector(rows), INT32);
    add_output(c, &plan->invalid, scalar(), INT32);
}

/* Adds a plan with the most rows that its options can need, and returns that number. */
static size add_largest_plan(call *c, arguments *a, shape slots, size experts) {
    const size align = NUMBER(c, a->planning.align);
    size rows = count_of(c, slots);
    experts = within(experts, MOEKIT_MAX_EXPERTS);
    if (align.symbol || align.value > 1) {
        const size padding = times(c, least(c, rows, experts), plus(c, align, exactly(-1)));
        rows = times(c, divided(c, plus(c, rows, padding), align), align);
    }
    a->planning.has_capacity = is_given(c, &a->planning.capacity);
    if (a->planning.has_capacity) {
        const size each = times(c, divided_up(c, NUMBER(c, a->planning.capacity), align), align),
                   full = times(c, experts, each);
        rows = a->planning.fixed ? full : least(c, rows, full);
    }
    rows = within(rows, MOEKIT_MAX_ROWS);
    add_plan(c, slots, experts, rows);
    return rows;
}

static void plan_outputs(call *c, arguments *a) {
    add_largest_plan(c, a, like(a->ids), NUMBER(c, a->num_experts));
}

static size_t plan_workspace(arguments *a) {
    return moekit_plan_workspace_size(leading_size(a->ids), last_size(a->ids), a->num_experts);
}

static moekit_status plan(arguments *a, const moekit_context *context) {
    return moekit_plan(a->ids, a->num_experts, &a->planning, &a->plan, context);
}

static void block_experts_outputs(call *c, arguments *a) {
    const size blocks = divided_up(c, dimension(c, a->plan.slots, -1), NUMBER(c, a->block));
    add_output(c, &a->result, vector(blocks), INT32);
}

static moekit_status block_experts(arguments *a, const moekit_context *context) {
    return moekit_block_experts(&a->plan, a->block, a->result, context);
}

void add_rows(call *c, size count, const moekit_tensor *x_scales,
              const moekit_tensor **row_scales) {
    arguments *a = &c->arguments;
    const size hidden = dimension(c, a->x, -1);
    add_output(c, &a->rows, matrix(count, hidden), a->scale_format ? CODES : element_of(a->x));
    if (a->scale_format) {
        add_new_scales(c, row_scales, vector(count), hidden);
    } else if (x_scales) {
        add_scales(c, row_scales, matrix(count, dimension(c, x_scales, -1)), element_of(x_scales));
    }
}

static void permute_outputs(call *c, arguments *a) {
    add_rows(c, dimension(c, a->plan.slots, -1), a->permute.x_scales, &a->permute.row_scales);
}

static moekit_status permute(arguments *a, const moekit_context *context) {
    a->permute.power_of_two = is_power_of_two(a);
    return moekit_permute(a->x, &a->plan, &a->permute, a->rows, context);
}

static void route_permute_outputs(call *c, arguments *a) {
    route_outputs(c, a);
    const size rows = add_largest_plan(c, a, slots_of(c, a), dimension(c, a->logits, -1));
    add_rows(c, rows, a->permute.x_scales, &a->permute.row_scales);
}

static size_t route_permute_workspace(arguments *a) {
    return moekit_plan_workspace_size(leading_size(a->logits), a->top_k, last_size(a->logits));
}

static moekit_status route_permute(arguments *a, const moekit_context *context) {
    a->permute.power_of_two = is_power_of_two(a);
    return moekit_route_permute(a->x, a->logits, a->top_k, route_options(a), &a->planning,
                                &a->permute, a->ids, a->weights, &a->plan, a->rows, context);
}

static void combine_outputs(call *c, arguments *a) {
    add_output(c, &a->y, then(leading(c, a->plan.rows, 1), dimension(c, a->rows, -1)),
               a->combine.row_scales ? decoded(a) : element_of(a->rows));
}

static moekit_status combine(arguments *a, const moekit_context *context) {
    return moekit_combine(a->rows, &a->plan, a->weights, &a->combine, a->y, context);
}

static void combine_backward_outputs(call *c, arguments *a) {
    add_like(c, &a->grad_rows, a->rows);
    add_output(c, &a->grad_weights, like(a->plan.rows), FLOAT32);
}

static moekit_status combine_backward(arguments *a, const moekit_context *context) {
    return moekit_combine_backward(a->grad_y, a->rows, &a->plan, a->weights, a->grad_rows,
                                   a->grad_weights, context);
}

static void quantize_outputs(call *c, arguments *a) {
    const bool is_row = a->x->ndim < 2, turns = a->quantize.transpose;
    const shape batch = leading(c, a->x, is_row ? 1 : 2);
    const size height = is_row ? exactly(1) : dimension(c, a->x, -2),
               width = dimension(c, a->x, -1), rows = turns ? width : height,
               columns = turns ? height : width,
               blocks = divided_up(c, rows, NUMBER(c, a->quantize.block_rows));
    const bool stays_a_row = is_row && !turns;
    add_output(c, &a->codes, then(stays_a_row ? batch : then(batch, rows), columns), CODES);
    add_new_scales(c, &a->scales, stays_a_row ? batch : then(batch, blocks), columns);
}

static moekit_status quantize(arguments *a, const moekit_context *context) {
    a->quantize.power_of_two = is_power_of_two(a);
    return moekit_quantize(a->x, &a->quantize, a->codes, a->scales, context);
}

static void dequantize_outputs(call *c, arguments *a) {
    add_output(c, &a->x, like(a->codes), decoded(a));
}

static moekit_status dequantize(arguments *a, const moekit_context *context) {
    return moekit_dequantize(a->codes, a->scales, &a->quantize, a->x, context);
}

static void activate_outputs(call *c, arguments *a) {
    const shape rows = leading(c, a->x, 1);
    const size width = divided(c, dimension(c, a->x, -1), exactly(is_gated(a) ? 2 : 1));
    add_output(c, &a->y, then(rows, width), a->scale_format ? CODES : element_of(a->x));
    if (a->scale_format) add_new_scales(c, &a->activate.scales, rows, width);
}

static moekit_status activate(arguments *a, const moekit_context *context) {
    a->activate.power_of_two = is_power_of_two(a);
    return moekit_activate(a->x, &a->activate, a->y, context);
}

static void activate_backward_outputs(call *c, arguments *a) {
    add_like(c, &a->grad_x, a->x);
    if (a->activate.weights) add_output(c, &a->grad_weights, like(a->activate.weights), FLOAT32);
}

static moekit_status activate_backward(arguments *a, const moekit_context *context) {
    return moekit_activate_backward(a->grad_y, a->x, &a->activate, a->grad_x, a->grad_weights,
                                    context);
}

// clang-format off
const operation TOKEN_OPERATIONS[] = {
    {"route", PARAMETERS(ROUTE_INPUTS), route_outputs, .run = route},
    {"route_backward", PARAMETERS(
        TENSOR("grad_weights", grad_weights, .flags = DIFFERENTIABLE),
        TENSOR("logits", logits, .flags = DIFFERENTIABLE),
        TENSOR("ids", ids),
        WEIGHTING_OPTIONS),
     route_backward_outputs, .run = route_backward},
    {"plan", PARAMETERS(TENSOR("ids", ids), INTEGER("num_experts", num_experts), PLAN_OPTIONS),
     plan_outputs, .run = plan, plan_workspace},
    {"block_experts", PARAMETERS(
        PLACES,
        TENSOR("counts", plan.counts, .label = "plan.counts"),
        TENSOR("offsets", plan.offsets, .label = "plan.offsets"),
        INTEGER("block", block)),
     block_experts_outputs, .run = block_experts},
    {"permute", PARAMETERS(PERMUTE_INPUTS, PLACES), permute_outputs, .run = permute},
    {"route_permute", PARAMETERS(PERMUTE_INPUTS, ROUTE_INPUTS, PLAN_OPTIONS),
     route_permute_outputs, .run = route_permute, route_permute_workspace},
    {"combine", PARAMETERS(
        TENSOR("rows", rows, .flags = DIFFERENTIABLE),
        TENSOR("scales", combine.row_scales, .flags = OPTIONAL, .label = "rows' scales"),
        PLACES,
        TENSOR("weights", weights, .flags = OPTIONAL | DIFFERENTIABLE),
        DTYPE("dtype", dtype, .flags = OPTIONAL, .choices = FLOATS)),
     combine_outputs, .run = combine},
    {"combine_backward", PARAMETERS(
        TENSOR("grad_y", grad_y, .flags = DIFFERENTIABLE),
        TENSOR("rows", rows, .flags = DIFFERENTIABLE),
        PLACES,
        TENSOR("weights", weights, .flags = OPTIONAL | DIFFERENTIABLE)),
     combine_backward_outputs, .run = combine_backward},
    {"quantize", PARAMETERS(
        TENSOR("x", x),
        SCALE_OPTIONS(0),
        POSITIVE("block_rows", quantize.block_rows),
        FLAG("transpose", quantize.transpose)),
     quantize_outputs, .run = quantize},
    {"dequantize", PARAMETERS(
        TENSOR("codes", codes),
        TENSOR("scales", scales),
        POSITIVE("block_rows", quantize.block_rows),
        DTYPE("dtype", dtype, .flags = OPTIONAL, .choices = FLOATS)),
     dequantize_outputs, .run = dequantize},
    {"activate", PARAMETERS(ACTIVATE_INPUTS, SCALE_OPTIONS(OPTIONAL), UP_LIMIT),
     activate_outputs, .run = activate},
    {"activate_backward", PARAMETERS(
        TENSOR("grad_y", grad_y, .flags = DIFFERENTIABLE),
        ACTIVATE_INPUTS, UP_LIMIT),
     activate_backward_outputs, .run = activate_backward},
    {0}};
// clang-format on
