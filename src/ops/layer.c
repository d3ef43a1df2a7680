/* A whole layer's forward pass. */
#include "ops/layer.h"

void mk_add_rows(const mk_moe *moe, mk_matrix start, mk_matrix source, mk_matrix target) {
    if (!moe->kernels || moe->call->status || !target.rows) return;
    const mk_places same_rows = {moe->rows, mk_ints(&moe->slots, 0), (int32_t)target.rows};
    moe->kernels->combine(
        moe->call,
        &(mk_combine_args){.rows = source, .y = target, .places = same_rows, .start = start});
}

const moekit_tensor *mk_router_input(const mk_moe *moe, const mk_branch *branch, mk_view *view) {
    if (branch->logit_type == moe->tokens.type) return moe->x;
    mk_matrix wide = moe->wide;
    wide.rows = moe->tokens.rows;
    mk_add_rows(moe, (mk_matrix){0}, moe->tokens, wide);
    return mk_view_matrix(view, moe->call->device, wide);
}

const moekit_tensor *mk_route_branch(const mk_moe *moe, const mk_branch *branch, mk_view *view) {
    const moekit_grouped_mm_options product = {.size = sizeof product,
                                               .bias = branch->bias,
                                               .batch_invariant = branch->options.batch_invariant};
    const moekit_tensor *input = mk_router_input(moe, branch, view);
    MK_NESTED(moe->call,
              mk_grouped_mm(input, branch->router, NULL, &product, branch->logits, moe->caller));
    MK_NESTED(moe->call, mk_route(branch->logits, branch->top_k, &branch->route, branch->ids,
                                  branch->weights, moe->caller));
    if (moe->kernels) return branch->ids;
    return mk_view_matrix(view, moe->call->device,
                          mk_harmless_ids(moe->tokens.rows, branch->top_k));
}

static void run_branch(const mk_moe *moe, const mk_branch *b, const moekit_tensor *y) {
    if (!b->router) {
        MK_NESTED(moe->call, mk_experts((mk_experts_part){0}, moe->x, NULL, b->gate_up, b->down,
                                        &b->options, y, moe->caller));
        return;
    }
    mk_view view;
    const moekit_tensor *ids = mk_route_branch(moe, b, &view);
    MK_NESTED(moe->call, mk_expert_ffn(moe->x, ids, b->weights, b->gate_up, b->down, &b->options, y,
                                       moe->caller));
}

static void forward(mk_moe *moe, const void *y) {
    if (!moe->shared.gate_up) {
        run_branch(moe, &moe->routed, y);
        return;
    }
    mk_view start;
    moe->routed.options.shared = mk_view_matrix(&start, moe->call->device, moe->extra);
    run_branch(moe, &moe->shared, &start.tensor);
    run_branch(moe, &moe->routed, y);
    moe->routed.options.shared = NULL;
}

moekit_status moekit_layer(const moekit_tensor *x, const moekit_tensor *router,
                           const moekit_tensor *gate_up, const moekit_tensor *down, int64_t top_k,
                           const moekit_layer_options *options, const moekit_tensor *y,
                           const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_moe moe = {.call = &call};
    mk_check_moe(&moe, x, router, gate_up, down, top_k, options, MOEKIT_FORWARD);
    mk_check_matrix(&call, "y", y, MK_TYPE(moe.tokens.type) | MK_IN_PLACE | MK_OUTPUT,
                    moe.tokens.rows, moe.tokens.cols);
    return mk_run_moe(&moe, MOEKIT_FORWARD, forward, y);
}
