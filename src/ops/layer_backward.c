/* A whole layer's backward pass. The routed experts write the gradient of x, and the other three
 * terms are added to it. */
#include "ops/layer.h"

typedef struct {
    moekit_ffn_gradients experts;
    const moekit_tensor *router, *bias;
    mk_matrix from_loss; /* a gradient of the logits to start from */
    mk_view views[2];
} branch_gradients;

typedef struct {
    const moekit_tensor *grad_y;
    mk_matrix grad_x;
    bool needs_x;
    branch_gradients routed, shared;
} gradients_of_layer;

static void read_of_experts(mk_call *call, const char *name, const moekit_ffn_gradients *given,
                            moekit_ffn_gradients *known) {
    mk_read_struct(call, name, given, known, sizeof *known);
    known->size = sizeof *known;
    if (known->x || known->weights)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected null for x and weights, got a tensor",
                name);
}

static void check_gradients(mk_moe *moe, const moekit_layer_gradients *given,
                            gradients_of_layer *g) {
    mk_call *call = moe->call;
    const int64_t hidden = moe->tokens.cols, experts = moe->routed.experts;
    moekit_layer_gradients known;
    if (!given) mk_fail(call, MOEKIT_ERROR_VALUE, "gradients: expected a struct, got null");
    mk_read_struct(call, "gradients", given, &known, sizeof known);
    if ((known.shared_expert && !moe->shared.gate_up) || (known.shared_gate && !moe->shared.router))
        mk_fail(call, MOEKIT_ERROR_VALUE, "gradients.%s: expected null, as the layer has none",
                known.shared_gate ? "shared_gate" : "shared_expert");
    g->needs_x = known.x != NULL;
    g->grad_x = mk_check_matrix(call, "gradients.x", known.x,
                                MK_TYPE(moe->tokens.type) | MK_OUTPUT | MK_OPTIONAL,
                                moe->tokens.rows, hidden);
    g->routed.router = mk_check_router(call, "gradients.router", known.router,
                                       MK_FLOATS | MK_OUTPUT, experts, hidden, &g->routed.views[0]);
    g->routed.bias =
        mk_check_router_bias(call, "gradients.router_bias", known.router_bias,
                             MK_TYPE(MK_F32) | MK_OUTPUT, experts, &g->routed.views[1]);
    g->shared.router = mk_check_router(call, "gradients.shared_gate", known.shared_gate,
                                       MK_FLOATS | MK_OUTPUT, 1, hidden, &g->shared.views[0]);
    read_of_experts(call, "gradients.experts", known.experts, &g->routed.experts);
    read_of_experts(call, "gradients.shared_expert", known.shared_expert, &g->shared.experts);
}

static void through_router(const mk_moe *moe, const mk_branch *b, const gradients_of_layer *g,
                           const branch_gradients *wanted, const moekit_tensor *ids,
                           const moekit_tensor *grad_weights) {
    const moekit_device device = moe->call->device;
    const int64_t tokens = moe->tokens.rows;
    const bool widens = b->logit_type != moe->tokens.type;
    mk_view logits_view, input_view, term_view;
    mk_matrix grad_logits = {moe->grad_logits.data, tokens, b->experts,
                             b->experts * mk_size(b->logit_type), b->logit_type};
    mk_view_matrix(&logits_view, device, grad_logits);
    MK_NESTED(moe->call, mk_route_backward(grad_weights, b->logits, ids, &b->route,
                                           &logits_view.tensor, moe->caller));
    if (wanted->from_loss.data) {
        const mk_matrix from_weights = grad_logits;
        grad_logits.data = mk_row(&moe->grad_logits, tokens);
        mk_add_rows(moe, wanted->from_loss, from_weights, grad_logits);
        mk_view_matrix(&logits_view, device, grad_logits);
    }
    const mk_matrix term = widens ? (mk_matrix){mk_row(&moe->wide, tokens), tokens, moe->wide.cols,
                                                moe->wide.stride, MK_F32}
                                  : moe->extra;
    const moekit_grouped_mm_options product = {.size = sizeof product,
                                               .batch_invariant = b->options.batch_invariant};
    const moekit_tensor *input = mk_router_input(moe, b, &input_view);
    MK_NESTED(moe->call,
              mk_grouped_mm_backward(&logits_view.tensor, input, b->router, NULL, &product,
                                     g->needs_x ? mk_view_matrix(&term_view, device, term) : NULL,
                                     wanted->router, wanted->bias, moe->caller));
    if (g->needs_x && widens) mk_add_rows(moe, (mk_matrix){0}, term, moe->extra);
    mk_add_rows(moe, g->grad_x, moe->extra, g->grad_x);
}

static void through_branch(const mk_moe *moe, const mk_branch *b, const gradients_of_layer *g,
                           const branch_gradients *wanted) {
    const moekit_device device = moe->call->device;
    const bool is_first = b == &moe->routed,
               needs_router = b->router && (g->needs_x || wanted->router || wanted->bias);
    mk_view ids_view, x_view, weights_view;
    mk_matrix grad_weights = moe->grad_weights;
    grad_weights.cols = b->top_k;
    moekit_ffn_gradients of_experts = wanted->experts;
    if (g->needs_x)
        of_experts.x = mk_view_matrix(&x_view, device, is_first ? g->grad_x : moe->extra);
    if (needs_router) of_experts.weights = mk_view_matrix(&weights_view, device, grad_weights);
    /* The caller keeps no routes of the shared expert's gate, so they are made again. */
    const moekit_tensor *ids = is_first || !b->router ? b->ids : mk_route_branch(moe, b, &ids_view);
    MK_NESTED(moe->call,
              b->router ? mk_expert_ffn_backward(g->grad_y, moe->x, ids, b->weights, b->gate_up,
                                                 b->down, &b->options, &of_experts, moe->caller)
                        : mk_experts_backward(g->grad_y, moe->x, NULL, b->gate_up, b->down,
                                              &b->options, &of_experts, moe->caller));
    if (!is_first) mk_add_rows(moe, g->grad_x, moe->extra, g->grad_x);
    if (needs_router) through_router(moe, b, g, wanted, ids, of_experts.weights);
}

static void backward(mk_moe *moe, const void *argument) {
    const gradients_of_layer *g = argument;
    through_branch(moe, &moe->routed, g, &g->routed);
    if (moe->shared.gate_up) through_branch(moe, &moe->shared, g, &g->shared);
}

moekit_status moekit_layer_backward(const moekit_tensor *grad_y, const moekit_tensor *grad_logits,
                                    const moekit_tensor *x, const moekit_tensor *router,
                                    const moekit_tensor *gate_up, const moekit_tensor *down,
                                    int64_t top_k, const moekit_layer_options *options,
                                    const moekit_layer_gradients *gradients,
                                    const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_moe moe = {.call = &call};
    mk_check_moe(&moe, x, router, gate_up, down, top_k, options, MOEKIT_BACKWARD);
    gradients_of_layer g = {.grad_y = grad_y};
    mk_check_matrix(&call, "grad_y", grad_y, MK_TYPE(moe.tokens.type), moe.tokens.rows,
                    moe.tokens.cols);
    g.routed.from_loss = mk_check_matrix(&call, "grad_logits", grad_logits,
                                         MK_TYPE(moe.routed.logit_type) | MK_OPTIONAL,
                                         moe.tokens.rows, moe.routed.experts);
    check_gradients(&moe, gradients, &g);
    return mk_run_moe(&moe, MOEKIT_BACKWARD, backward, &g);
}
