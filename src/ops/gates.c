/* The operations that steer or shed load: the balancing bias and the capacity gates. */
#include "ops/ops.h"

moekit_status moekit_balance_bias(const moekit_tensor *bias, const moekit_tensor *counts,
                                  float rate, const moekit_tensor *new_bias,
                                  const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_check_finite(&call, "rate", rate);
    mk_balance_bias_args args = {.rate = rate};
    args.bias = mk_check_vector(&call, "bias", bias, MK_TYPE(MK_F32) | MK_IN_PLACE, MK_ANY);
    mk_check_limit(&call, "bias", "experts", args.bias.cols, 1, MOEKIT_MAX_EXPERTS);
    args.counts = mk_check_vector(&call, "counts", counts, MK_INTS, args.bias.cols);
    args.new_bias = mk_check_vector(&call, "new_bias", new_bias,
                                    MK_TYPE(MK_F32) | MK_IN_PLACE | MK_OUTPUT, args.bias.cols);
    mk_check_counts(&call, &args.counts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels) kernels->balance_bias(&call, &args);
    return call.status;
}

moekit_status moekit_random_routing(const moekit_tensor *ids, const moekit_tensor *weights,
                                    const moekit_tensor *draws, const moekit_tensor *kept_ids,
                                    const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    const unsigned reals = MK_FLOATS | MK_TYPE(MK_F64);
    mk_random_routing_args args = {.ids = mk_check_matrix(&call, "ids", ids, MK_INTS, MK_ANY, 2)};
    int64_t tokens = args.ids.rows;
    mk_check_slots(&call, "ids", tokens, 2);
    args.weights = mk_check_matrix(&call, "weights", weights, reals, tokens, 2);
    args.draws = mk_check_vector(&call, "draws", draws, reals, tokens);
    args.kept_ids =
        mk_check_matrix(&call, "kept_ids", kept_ids, MK_TYPE(args.ids.type) | MK_OUTPUT, tokens, 2);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && tokens) kernels->random_routing(&call, &args);
    return call.status;
}

size_t moekit_drop_workspace_size(int64_t tokens, int64_t top_k, int64_t num_experts) {
    return mk_whole_plan_size(tokens, top_k, num_experts);
}

moekit_status moekit_drop(const moekit_tensor *ids, int64_t num_experts, int64_t capacity,
                          const moekit_drop_options *options, const moekit_tensor *kept_ids,
                          const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_drop_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_matrix given = mk_check_matrix(&call, "ids", ids, MK_INTS, MK_ANY, MK_ANY);
    mk_check_slots(&call, "ids", given.rows, given.cols);
    mk_check_limit(&call, "num_experts", "experts", num_experts, 1, MOEKIT_MAX_EXPERTS);
    mk_check_range(&call, "capacity", capacity, 0, INT64_MAX);
    mk_drop_args args = {.capacity = capacity};
    args.weights = mk_check_matrix(&call, "weights", known.weights, MK_FLOATS | MK_OPTIONAL,
                                   given.rows, given.cols);
    args.capacities =
        mk_check_vector(&call, "capacities", known.capacities, MK_INTS | MK_OPTIONAL, num_experts);
    args.kept_ids = mk_check_matrix(&call, "kept_ids", kept_ids, MK_TYPE(given.type) | MK_OUTPUT,
                                    given.rows, given.cols);
    int32_t *workspace =
        mk_check_workspace(&call, moekit_drop_workspace_size(given.rows, given.cols, num_experts));
    mk_check_ids(&call, "ids", &given, num_experts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && given.rows) {
        args.plan = mk_plan_in_workspace(workspace, given, (int32_t)num_experts);
        kernels->plan(&call, &args.plan);
        kernels->drop(&call, &args);
    }
    return call.status;
}

moekit_status moekit_share_capacity(const moekit_tensor *counts, const moekit_tensor *capacities,
                                    const moekit_tensor *granted, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_share_capacity_args args = {
        .counts = mk_check_matrix(&call, "counts", counts, MK_INTS, MK_ANY, MK_ANY)};
    args.capacities = mk_check_vector(&call, "capacities", capacities, MK_INTS, args.counts.cols);
    args.granted = mk_check_matrix(&call, "granted", granted, MK_TYPE(args.counts.type) | MK_OUTPUT,
                                   args.counts.rows, args.counts.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.granted.data) kernels->share_capacity(&call, &args);
    return call.status;
}
