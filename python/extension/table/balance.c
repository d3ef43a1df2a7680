/* Keeping the experts' load even. */
#include <inttypes.h>

#include "table.h"

// clang-format off
/* Without counts, it is the z-loss. */
#define LOSS_INPUTS \
    TENSOR("logits", logits, .flags = DIFFERENTIABLE), \
    TENSOR("counts", counts, .flags = OPTIONAL), \
    CHOICE("score", loss.score, .choices = SCORES), \
    TENSOR("mask", loss.mask, .flags = OPTIONAL)
// clang-format on

static void count_outputs(call *c, arguments *a) {
    const size experts = NUMBER(c, a->num_experts);
    /* C sees it only as the output's size. */
    if (!experts.symbol && (experts.value < 1 || experts.value > MOEKIT_MAX_EXPERTS))
        complain(c, "num_experts: expected 1 to %d, got %" PRId64, MOEKIT_MAX_EXPERTS,
                 experts.value);
    const shape sequences = a->per_sequence && a->ids->ndim > 2 ? leading(c, a->ids, 2) : scalar();
    add_output(c, &a->counts, then(sequences, experts), INT32);
}

static moekit_status count(arguments *a, const moekit_context *context) {
    return moekit_count(a->ids, a->mask, a->counts, context);
}

static void loss_outputs(call *c, arguments *a) { add_output(c, &a->result, scalar(), FLOAT32); }

static size_t loss_workspace(arguments *a) {
    return moekit_loss_workspace_size(leading_size(a->logits), leading_size(a->counts));
}

static moekit_status loss(arguments *a, const moekit_context *context) {
    if (!a->counts) return moekit_z_loss(a->logits, &a->loss, a->result, context);
    return moekit_balance_loss(a->logits, a->counts, &a->loss, a->result, context);
}

static void like_logits(call *c, arguments *a) { add_like(c, &a->result, a->logits); }

static moekit_status loss_backward(arguments *a, const moekit_context *context) {
    if (!a->counts)
        return moekit_z_loss_backward(a->grad_y, a->logits, &a->loss, a->result, context);
    return moekit_balance_loss_backward(a->grad_y, a->logits, a->counts, &a->loss, a->result,
                                        context);
}

static void like_bias(call *c, arguments *a) { add_like(c, &a->result, a->bias); }

static moekit_status balance_bias(arguments *a, const moekit_context *context) {
    return moekit_balance_bias(a->bias, a->counts, a->rate, a->result, context);
}

static void like_ids(call *c, arguments *a) { add_like(c, &a->result, a->ids); }

static moekit_status random_routing(arguments *a, const moekit_context *context) {
    return moekit_random_routing(a->ids, a->weights, a->draws, a->result, context);
}

static size_t drop_workspace(arguments *a) {
    return moekit_drop_workspace_size(leading_size(a->ids), last_size(a->ids), a->num_experts);
}

static moekit_status drop(arguments *a, const moekit_context *context) {
    return moekit_drop(a->ids, a->num_experts, a->capacity, &a->drop, a->result, context);
}

static void like_counts(call *c, arguments *a) { add_like(c, &a->result, a->counts); }

static moekit_status share_capacity(arguments *a, const moekit_context *context) {
    return moekit_share_capacity(a->counts, a->capacities, a->result, context);
}

// clang-format off
const operation BALANCE_OPERATIONS[] = {
    {"count", PARAMETERS(
        TENSOR("ids", ids),
        INTEGER("num_experts", num_experts),
        TENSOR("mask", mask, .flags = OPTIONAL),
        FLAG("per_sequence", per_sequence)),
     count_outputs, .run = count},
    {"loss", PARAMETERS(LOSS_INPUTS), loss_outputs, .run = loss, loss_workspace},
    {"loss_backward", PARAMETERS(LOSS_INPUTS, TENSOR("grad_loss", grad_y, .flags = DIFFERENTIABLE)),
     like_logits, .run = loss_backward, loss_workspace},
    {"balance_bias", PARAMETERS(TENSOR("bias", bias), TENSOR("counts", counts), REAL("rate", rate)),
     like_bias, .run = balance_bias},
    {"random_routing", PARAMETERS(
        TENSOR("ids", ids),
        TENSOR("weights", weights),
        TENSOR("draws", draws)),
     like_ids, .run = random_routing},
    {"drop", PARAMETERS(
        TENSOR("ids", ids),
        INTEGER("num_experts", num_experts),
        INTEGER("capacity", capacity),
        TENSOR("capacities", drop.capacities, .flags = OPTIONAL, .label = "capacity"),
        TENSOR("weights", drop.weights, .flags = OPTIONAL)),
     like_ids, .run = drop, drop_workspace},
    {"share_capacity", PARAMETERS(TENSOR("counts", counts), TENSOR("capacities", capacities)),
     like_counts, .run = share_capacity},
    {0}};
// clang-format on
