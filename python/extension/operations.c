/* One function for each C operation. Arguments come in the order in which _operations.py declares
 * them. */
#include "calls.h"

static const char *const SCORES[] = {"softmax", "sigmoid", "sqrt_softplus", NULL};
static const char *const ACTIVATIONS[] = {"swiglu", "geglu", "geglu_tanh", "relu2", NULL};

static void read_weighting(reader *r, moekit_route_options *options) {
    options->score = read_choice(r, "score", SCORES);
    options->unnormalized = !read_flag(r);
    options->has_scale = 1;
    options->scale = read_float(r, "scale");
    options->epsilon = read_float(r, "epsilon");
    options->mask = read_input(r, "mask");
}

/* "max", or "top" and a number, which "_logits" may follow. */
static void read_group_score(reader *r, moekit_route_options *options) {
    static const char *const USUAL[] = {"top2", "max", NULL};
    const char *text = peek_text(r);
    char *rest = NULL;
    long keys = strncmp(text, "top", 3) == 0 ? strtol(text + 3, &rest, 10) : 0;
    options->by_logit = keys > 0 && strcmp(rest, "_logits") == 0;
    if (keys > 0 && keys <= MOEKIT_MAX_TOP_K && (options->by_logit || !*rest)) {
        options->group_score = (int32_t)keys;
        skip(r);
    } else {
        options->group_score = read_choice(r, "group_score", USUAL);
    }
}

static moekit_route_options read_route_options(reader *r) {
    moekit_route_options options = SIZED(moekit_route_options);
    read_weighting(r, &options);
    options.bias = read_input(r, "bias");
    options.groups = read_positive(r, "groups");
    options.top_groups = read_positive(r, "top_groups");
    read_group_score(r, &options);
    options.given_ids = read_input(r, "ids");
    return options;
}

static moekit_plan_options read_plan_options(reader *r) {
    moekit_plan_options options = SIZED(moekit_plan_options);
    options.align = read_positive(r, "align");
    options.has_capacity = !read_none(r);
    options.capacity = options.has_capacity ? read_int(r, "capacity") : 0;
    options.fixed = read_flag(r);
    return options;
}

moekit_plan_tensors read_plan_outputs(reader *r) {
    moekit_plan_tensors plan = SIZED(moekit_plan_tensors);
    plan.counts = read_output(r);
    plan.offsets = read_output(r);
    plan.rows = read_output(r);
    plan.slots = read_output(r);
    plan.invalid = read_output(r);
    return plan;
}

static moekit_plan_tensors read_places(reader *r) {
    moekit_plan_tensors plan = SIZED(moekit_plan_tensors);
    plan.rows = read_input(r, "plan.rows");
    plan.slots = read_input(r, "plan.slots");
    return plan;
}

/* Reads scale_format and column_major. */
static bool read_scale_options(reader *r) {
    bool power_of_two = read_power_of_two(r);
    skip(r);
    return power_of_two;
}

static moekit_activate_options read_activation(reader *r) {
    moekit_activate_options options = SIZED(moekit_activate_options);
    options.activation = read_choice(r, "activation", ACTIVATIONS);
    options.interleaved = read_flag(r);
    options.limit = read_none(r) ? 0 : read_nonzero(r, "limit");
    options.alpha = read_nonzero(r, "alpha");
    options.up_offset = read_float(r, "up_offset");
    return options;
}

static moekit_activate_options read_activate_options(reader *r) {
    moekit_activate_options options = read_activation(r);
    options.weights = read_input(r, "weights");
    return options;
}

static moekit_status route(reader *r) {
    const moekit_tensor *logits = read_input(r, "logits");
    int64_t top_k = read_int(r, "top_k");
    moekit_route_options options = read_route_options(r);
    const moekit_tensor *weights = read_output(r), *ids = read_output(r);
    return CALL(r, moekit_route(logits, top_k, &options, ids, weights, &r->context));
}

static moekit_status route_backward(reader *r) {
    const moekit_tensor *grad = read_input(r, "grad_weights"), *logits = read_input(r, "logits"),
                        *ids = read_input(r, "ids");
    moekit_route_options options = SIZED(moekit_route_options);
    read_weighting(r, &options);
    const moekit_tensor *grad_logits = read_output(r);
    return CALL(r, moekit_route_backward(grad, logits, ids, &options, grad_logits, &r->context));
}

static moekit_status plan(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids");
    int64_t experts = read_int(r, "num_experts");
    moekit_plan_options options = read_plan_options(r);
    moekit_plan_tensors result = read_plan_outputs(r);
    give_workspace(r, moekit_plan_workspace_size(leading_size(ids), last_size(ids), experts));
    return CALL(r, moekit_plan(ids, experts, &options, &result, &r->context));
}

static moekit_status block_experts(reader *r) {
    moekit_plan_tensors places = read_places(r);
    places.counts = read_input(r, "plan.counts");
    places.offsets = read_input(r, "plan.offsets");
    int64_t block = read_int(r, "block");
    const moekit_tensor *experts = read_output(r);
    return CALL(r, moekit_block_experts(&places, block, experts, &r->context));
}

static moekit_permute_options read_permute_options(reader *r) {
    moekit_permute_options options = SIZED(moekit_permute_options);
    options.x_scales = read_input(r, "x's scales");
    options.power_of_two = read_scale_options(r);
    return options;
}

static moekit_status permute(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_permute_options options = read_permute_options(r);
    moekit_plan_tensors places = read_places(r);
    const moekit_tensor *rows = read_output(r);
    options.row_scales = read_output(r);
    return CALL(r, moekit_permute(x, &places, &options, rows, &r->context));
}

static moekit_status route_permute(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_permute_options permuting = read_permute_options(r);
    const moekit_tensor *logits = read_input(r, "logits");
    int64_t top_k = read_int(r, "top_k");
    moekit_route_options routing = read_route_options(r);
    moekit_plan_options planning = read_plan_options(r);
    const moekit_tensor *weights = read_output(r), *ids = read_output(r);
    moekit_plan_tensors result = read_plan_outputs(r);
    const moekit_tensor *rows = read_output(r);
    permuting.row_scales = read_output(r);
    give_workspace(r, moekit_plan_workspace_size(leading_size(logits), top_k, last_size(logits)));
    return CALL(r, moekit_route_permute(x, logits, top_k, &routing, &planning, &permuting, ids,
                                        weights, &result, rows, &r->context));
}

static moekit_status combine(reader *r) {
    const moekit_tensor *rows = read_input(r, "rows");
    moekit_combine_options options = {sizeof options, read_input(r, "rows' scales")};
    moekit_plan_tensors places = read_places(r);
    const moekit_tensor *weights = read_input(r, "weights");
    skip(r); /* dtype */
    const moekit_tensor *y = read_output(r);
    return CALL(r, moekit_combine(rows, &places, weights, &options, y, &r->context));
}

static moekit_status combine_backward(reader *r) {
    const moekit_tensor *grad_y = read_input(r, "grad_y"), *rows = read_input(r, "rows");
    moekit_plan_tensors places = read_places(r);
    const moekit_tensor *weights = read_input(r, "weights"), *grad_rows = read_output(r),
                        *grad_weights = read_output(r);
    return CALL(r, moekit_combine_backward(grad_y, rows, &places, weights, grad_rows, grad_weights,
                                           &r->context));
}

static moekit_status quantize(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_quantize_options options = SIZED(moekit_quantize_options);
    options.power_of_two = read_scale_options(r);
    options.block_rows = read_positive(r, "block_rows");
    options.transpose = read_flag(r);
    const moekit_tensor *codes = read_output(r), *scales = read_output(r);
    return CALL(r, moekit_quantize(x, &options, codes, scales, &r->context));
}

static moekit_status dequantize(reader *r) {
    const moekit_tensor *codes = read_input(r, "codes"), *scales = read_input(r, "scales");
    moekit_quantize_options options = {.size = sizeof options,
                                       .block_rows = read_positive(r, "block_rows")};
    skip(r); /* dtype */
    const moekit_tensor *x = read_output(r);
    return CALL(r, moekit_dequantize(codes, scales, &options, x, &r->context));
}

static moekit_status activate(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_activate_options options = read_activate_options(r);
    options.power_of_two = read_scale_options(r);
    const moekit_tensor *y = read_output(r);
    options.scales = read_output(r);
    return CALL(r, moekit_activate(x, &options, y, &r->context));
}

static moekit_status activate_backward(reader *r) {
    const moekit_tensor *grad_y = read_input(r, "grad_y"), *x = read_input(r, "x");
    moekit_activate_options options = read_activate_options(r);
    const moekit_tensor *grad_x = read_output(r), *grad_weights = read_output(r);
    return CALL(r,
                moekit_activate_backward(grad_y, x, &options, grad_x, grad_weights, &r->context));
}

static moekit_status expert_ffn(reader *r) {
    const moekit_tensor *x = read_input(r, "x"), *ids = read_input(r, "ids"),
                        *weights = read_input(r, "weights"), *gate_up = read_input(r, "gate_up"),
                        *down = read_input(r, "down");
    moekit_ffn_options options = {.size = sizeof options,
                                  .gate_up_scales = read_input(r, "gate_up's scales")};
    options.down_scales = read_input(r, "down's scales");
    options.gate_up_bias = read_input(r, "gate_up_bias");
    options.down_bias = read_input(r, "down_bias");
    options.shared = read_input(r, "shared");
    options.transposed = read_flag(r);
    const moekit_activate_options activation = read_activation(r);
    options.activation = &activation;
    skip(r); /* keeps_preactivation */
    const moekit_tensor *y = read_output(r);
    options.preactivation = read_output(r);
    if (x && down && down->ndim == 3)
        give_workspace(r, moekit_expert_ffn_workspace_size(
                              x->device, x->dtype, leading_size(x), last_size(ids), down->shape[0],
                              last_size(x), down->shape[options.transposed ? 1 : 2]));
    return CALL(r, moekit_expert_ffn(x, ids, weights, gate_up, down, &options, y, &r->context));
}

static moekit_status count(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids");
    read_positive(r, "num_experts");
    const moekit_tensor *mask = read_input(r, "mask");
    skip(r); /* per_sequence */
    const moekit_tensor *counts = read_output(r);
    return CALL(r, moekit_count(ids, mask, counts, &r->context));
}

typedef struct {
    const moekit_tensor *logits, *counts, *grad_loss, *result;
    moekit_loss_options options;
} loss_call;

/* Without counts, it is the z-loss. */
static loss_call read_loss(reader *r, bool backward) {
    loss_call c = {.logits = read_input(r, "logits"), .options = SIZED(moekit_loss_options)};
    c.counts = read_input(r, "counts");
    c.options.score = read_choice(r, "score", SCORES);
    c.options.mask = read_input(r, "mask");
    c.grad_loss = backward ? read_input(r, "grad_loss") : NULL;
    c.result = read_output(r);
    give_workspace(r, moekit_loss_workspace_size(leading_size(c.logits), leading_size(c.counts)));
    return c;
}

static moekit_status loss(reader *r) {
    loss_call c = read_loss(r, false);
    if (!c.counts) return CALL(r, moekit_z_loss(c.logits, &c.options, c.result, &r->context));
    return CALL(r, moekit_balance_loss(c.logits, c.counts, &c.options, c.result, &r->context));
}

static moekit_status loss_backward(reader *r) {
    loss_call c = read_loss(r, true);
    if (!c.counts)
        return CALL(
            r, moekit_z_loss_backward(c.grad_loss, c.logits, &c.options, c.result, &r->context));
    return CALL(r, moekit_balance_loss_backward(c.grad_loss, c.logits, c.counts, &c.options,
                                                c.result, &r->context));
}

static moekit_status balance_bias(reader *r) {
    const moekit_tensor *bias = read_input(r, "bias"), *counts = read_input(r, "counts");
    float rate = read_float(r, "rate");
    const moekit_tensor *new_bias = read_output(r);
    return CALL(r, moekit_balance_bias(bias, counts, rate, new_bias, &r->context));
}

static moekit_status random_routing(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids"), *weights = read_input(r, "weights"),
                        *draws = read_input(r, "draws"), *kept = read_output(r);
    return CALL(r, moekit_random_routing(ids, weights, draws, kept, &r->context));
}

static moekit_status drop(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids");
    int64_t experts = read_int(r, "num_experts"), capacity = read_int(r, "capacity");
    moekit_drop_options options = {.size = sizeof options, .capacities = read_input(r, "capacity")};
    options.weights = read_input(r, "weights");
    const moekit_tensor *kept = read_output(r);
    give_workspace(r, moekit_drop_workspace_size(leading_size(ids), last_size(ids), experts));
    return CALL(r, moekit_drop(ids, experts, capacity, &options, kept, &r->context));
}

static moekit_status share_capacity(reader *r) {
    const moekit_tensor *counts = read_input(r, "counts"),
                        *capacities = read_input(r, "capacities"), *granted = read_output(r);
    return CALL(r, moekit_share_capacity(counts, capacities, granted, &r->context));
}

// clang-format off
#define OPERATIONS(X) \
    X(route) X(route_backward) X(plan) X(block_experts) X(permute) \
    X(route_permute) X(combine) X(combine_backward) X(quantize) X(dequantize) \
    X(activate) X(activate_backward) X(count) X(loss) X(loss_backward) \
    X(balance_bias) X(random_routing) X(drop) X(share_capacity) X(expert_ffn)
// clang-format on

OPERATIONS(WRAP)

PyMethodDef operation_methods[] = {OPERATIONS(METHOD){0}};
