#include <inttypes.h>

#include "ops/steps.h"

mk_matrix mk_check_logits(mk_call *call, const moekit_tensor *logits) {
    mk_matrix m = mk_check_matrix(call, "logits", logits, MK_FLOATS, MK_ANY, MK_ANY);
    mk_check_limit(call, "logits", "experts", m.cols, 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, "logits", "tokens", m.rows, 0, MOEKIT_MAX_ROWS);
    return m;
}

static mk_weighting check_weighting(mk_call *call, const moekit_route_options *options) {
    mk_check_range(call, "score", options->score, MOEKIT_SCORE_SOFTMAX, MOEKIT_SCORE_SQRT_SOFTPLUS);
    float scale = options->has_scale ? options->scale : 1.0F;
    mk_check_finite(call, "scale", scale);
    if (!options->has_scale && options->scale != 0)
        mk_fail(call, MOEKIT_ERROR_VALUE, "has_scale: expected non-zero, as scale is %g",
                options->scale);
    if (!isfinite(options->epsilon) || options->epsilon < 0) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "epsilon: expected a finite number of at least 0, got %g",
                options->epsilon);
    }
    return (mk_weighting){options->score, !options->unnormalized, options->epsilon, scale};
}

/* Returns how many experts a token can choose from. */
static int32_t check_groups(mk_call *call, const moekit_route_options *options,
                            mk_route_args *args) {
    args->groups = options->groups ? options->groups : 1;
    args->top_groups = options->top_groups ? options->top_groups : 1;
    mk_check_limit(call, "groups", "groups", args->groups, 1, MOEKIT_MAX_GROUPS);
    mk_check_range(call, "top_groups", args->top_groups, 1, args->groups);
    mk_check_range(call, "group_score", options->group_score, 0, MOEKIT_MAX_TOP_K);
    if (options->by_logit && options->bias)
        mk_fail(call, MOEKIT_ERROR_VALUE, "bias: expected none, as keys are logits");
    if (call->status) return 0;
    if (args->experts % args->groups) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "groups: expected a divisor of the %d experts, got %d",
                args->experts, args->groups);
    }
    int32_t size = args->experts / args->groups, eligible = size * args->top_groups;
    int32_t keys = (int32_t)mk_min(options->group_score ? options->group_score : 2, size);
    args->by_score = options->bias || (args->groups > 1 && !options->by_logit);
    if (args->top_groups == args->groups) args->groups = args->top_groups = 1;
    args->group_score = keys == 2 || args->groups == 1 ? MOEKIT_GROUP_TOP2 : keys;
    return eligible;
}

mk_route_args mk_check_route(mk_call *call, const moekit_tensor *logits, int64_t top_k,
                             const moekit_route_options *options, const moekit_tensor *ids,
                             const moekit_tensor *weights) {
    moekit_route_options known;
    mk_read_struct(call, "options", options, &known, sizeof known);
    mk_route_args args = {.logits = mk_check_logits(call, logits), .top_k = (int32_t)top_k};
    int64_t tokens = args.logits.rows;
    args.experts = (int32_t)args.logits.cols;
    args.rule = check_weighting(call, &known);
    int32_t eligible = check_groups(call, &known, &args);
    if (!known.given_ids && (top_k < 1 || top_k > eligible)) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "top_k: expected 1 to %d, the number of eligible experts, got %" PRId64, eligible,
                top_k);
    }
    mk_check_slots(call, "top_k", tokens, top_k);
    args.bias = mk_check_vector(call, "bias", known.bias, MK_FLOATS | MK_OPTIONAL, args.experts);
    args.mask = mk_check_vector(call, "mask", known.mask, MK_MASKS | MK_OPTIONAL, tokens);
    args.given_ids =
        mk_check_matrix(call, "given ids", known.given_ids, MK_INTS | MK_OPTIONAL, tokens, top_k);
    args.ids = mk_check_matrix(call, "ids", ids, MK_TYPE(MK_I32) | MK_OUTPUT, tokens, top_k);
    args.weights =
        mk_check_matrix(call, "weights", weights, MK_TYPE(MK_F32) | MK_OUTPUT, tokens, top_k);
    mk_check_ids(call, "given ids", &args.given_ids, args.experts);
    return args;
}

moekit_status mk_route(const moekit_tensor *logits, int64_t top_k,
                       const moekit_route_options *options, const moekit_tensor *ids,
                       const moekit_tensor *weights, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_route");
    mk_route_args args = mk_check_route(&call, logits, top_k, options, ids, weights);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.ids.data) kernels->route(&call, &args);
    return call.status;
}

moekit_status moekit_route(const moekit_tensor *logits, int64_t top_k,
                           const moekit_route_options *options, const moekit_tensor *ids,
                           const moekit_tensor *weights, const moekit_context *context) {
    return mk_route(logits, top_k, options, ids, weights, (mk_caller){.context = context});
}

moekit_status mk_route_backward(const moekit_tensor *grad_weights, const moekit_tensor *logits,
                                const moekit_tensor *ids, const moekit_route_options *options,
                                const moekit_tensor *grad_logits, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_route_backward");
    moekit_route_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_route_backward_args args = {.logits = mk_check_logits(&call, logits)};
    int64_t tokens = args.logits.rows, experts = args.logits.cols;
    args.rule = check_weighting(&call, &known);
    args.ids = mk_check_matrix(&call, "ids", ids, MK_INTS, tokens, MK_ANY);
    mk_check_slots(&call, "ids", tokens, args.ids.cols);
    args.grad_weights =
        mk_check_matrix(&call, "grad_weights", grad_weights, MK_FLOATS, tokens, args.ids.cols);
    args.mask = mk_check_vector(&call, "mask", known.mask, MK_MASKS | MK_OPTIONAL, tokens);
    args.grad_logits = mk_check_matrix(&call, "grad_logits", grad_logits,
                                       MK_TYPE(args.logits.type) | MK_OUTPUT, tokens, experts);
    mk_check_ids(&call, "ids", &args.ids, experts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.grad_logits.data) kernels->route_backward(&call, &args);
    return call.status;
}

moekit_status moekit_route_backward(const moekit_tensor *grad_weights, const moekit_tensor *logits,
                                    const moekit_tensor *ids, const moekit_route_options *options,
                                    const moekit_tensor *grad_logits,
                                    const moekit_context *context) {
    return mk_route_backward(grad_weights, logits, ids, options, grad_logits,
                             (mk_caller){.context = context});
}
