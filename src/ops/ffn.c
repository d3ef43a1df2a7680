/* A layer's forward pass, for every back end. */
#include "ops/ffn.h"

#include "cache/visit.h"
#include "ops/steps.h"

typedef struct {
    mk_call *call;
    const mk_kernels *kernels;
    mk_layer layer;
    mk_workspace workspace;
    mk_matrix shared, y;
    int64_t first_slot; /* of the piece under way, with tokens */
} forward;

/* An adapter reads the rows too, so they cannot be handed over as codes. */
static bool may_quantize(const forward *f, const mk_adapter *adapter) {
    return f->layer.options.quantize_tokens && !(adapter->a.rank && f->kernels->takes_codes);
}

/* As yet without a source. */
static mk_product first_product(const forward *f, mk_groups *piece, mk_matrix preactivation,
                                const int32_t *kept_rows) {
    const mk_layer *layer = &f->layer;
    return (mk_product){.groups = piece,
                        .weights = layer->gate_up,
                        .more = layer->up,
                        .bias = layer->gate_up_bias,
                        .epilogue = MK_ACTIVATE,
                        .recipe = layer->recipe,
                        .target = mk_buffer(&f->workspace, MK_ACTIVATED, piece->rows,
                                            layer->down.inputs, layer->x.type),
                        .preactivation = preactivation,
                        .kept_rows = kept_rows,
                        .batch_invariant = layer->options.batch_invariant,
                        .quantize_tokens = may_quantize(f, &layer->gate_up_lora)};
}

/* With tokens, the piece's combine says where its slots lie. */
static void run_product(const forward *f, mk_product *p, const mk_adapter *adapter,
                        const mk_combine_args *combine) {
    if (adapter->a.rank) {
        const mk_adapter_steps steps = {f->call,   f->kernels,      &f->workspace,
                                        p->groups, f->layer.x.type, p->batch_invariant};
        const mk_matrix u = mk_project_inputs(&steps, adapter, p->source);
        if (combine && adapter->kept.data)
            mk_keep_projection(&steps, u, combine->places,
                               mk_some_rows(adapter->kept, f->first_slot, p->groups->rows));
        p->term = mk_term_of(&steps, u, &adapter->b);
    }
    f->kernels->product(f->call, p);
}

/* Both products of a piece. One that takes FP8 can also hand it on. */
static void run_experts(const forward *f, mk_product first, mk_matrix target,
                        const mk_combine_args *combine) {
    mk_product second = {.groups = first.groups,
                         .source = mk_dense(first.target),
                         .weights = f->layer.down,
                         .bias = f->layer.down_bias,
                         .target = target,
                         .batch_invariant = first.batch_invariant,
                         .quantize_tokens = may_quantize(f, &f->layer.down_lora),
                         .spare = first.target,
                         .combine = f->kernels->takes_codes ? combine : NULL};
    const mk_fp8_rows activated = mk_fp8_in(first.target);
    if (first.coded_source && mk_offer_codes(f->call, f->kernels, &second, &activated))
        first.coded_target = &activated;
    first.hands_on = !f->layer.down_lora.a.rank;
    run_product(f, &first, &f->layer.gate_up_lora, combine);
    run_product(f, &second, &f->layer.down_lora, combine);
    if (combine && !second.combine) f->kernels->combine(f->call, combine);
}

static void clear_unused(const forward *f, mk_matrix offsets, mk_matrix target) {
    mk_clear_unused(f->call, f->kernels, offsets, target);
}

/* A piece is a range of tokens with a plan of its own, so each token's sum is made at once. */
static void run_tokens(const forward *f, mk_matrix ids, int64_t first, const int32_t *kept_rows) {
    const mk_layer *layer = &f->layer;
    const int64_t tokens = mk_min(f->workspace.piece_rows / layer->top_k, ids.rows - first);
    const mk_matrix weights = mk_some_rows(layer->weights, first, tokens);
    const bool on_input = layer->options.weights_on_input && weights.data;
    const mk_plan_args plan = mk_plan_in_workspace(
        f->workspace.piece_plan, mk_some_rows(ids, first, tokens), layer->down.experts);
    mk_groups piece = mk_piece(&f->workspace, mk_plan_offsets(&plan), plan.row_count, 0);
    piece.top_k = (int32_t)layer->top_k;
    mk_product product = first_product(f, &piece, layer->preactivation, kept_rows);
    if (f->kernels->skips_plan && !layer->preactivation.data && !on_input &&
        f->kernels->skips_plan(&plan.ids, &product)) {
        piece.offsets = (mk_matrix){0};
        piece.lone_ids = plan.ids;
        piece.lone_rows = plan.rows;
    } else {
        f->kernels->plan(f->call, &plan);
        piece.slots = plan.slots;
        if (!kept_rows) clear_unused(f, piece.offsets, layer->preactivation);
    }

    const mk_matrix results =
        mk_buffer(&f->workspace, MK_RESULTS, piece.rows, layer->x.cols, layer->x.type);
    const mk_matrix x = mk_some_rows(layer->x, first, tokens);
    const mk_places places = {mk_plan_rows(&plan), plan.slots, piece.rows};
    /* The results' buffer is free until the second product. */
    const mk_fp8_rows fp8 = mk_fp8_in(results);
    product.source = mk_dense(results);
    product.spare = results;
    if (!on_input && mk_offer_codes(f->call, f->kernels, &product, &fp8)) {
        f->kernels->permute(
            f->call, &(mk_permute_args){
                         .x = x, .rows = fp8.codes, .row_scales = fp8.scales, .places = places});
    } else {
        product.source = mk_token_rows(
            f->call, f->kernels,
            &(mk_gather_args){&piece, places.rows, x, on_input ? weights : (mk_matrix){0}, results},
            layer->outputs, &product);
    }
    run_experts(f, product, results,
                &(mk_combine_args){.rows = results,
                                   .weights = on_input ? (mk_matrix){0} : weights,
                                   .y = mk_some_rows(f->y, first, tokens),
                                   .places = places,
                                   .start = mk_some_rows(f->shared, first, tokens)});
}

moekit_status mk_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                            const moekit_tensor *weights, const moekit_tensor *gate_up,
                            const moekit_tensor *down, const moekit_ffn_options *options,
                            const moekit_tensor *y, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_expert_ffn");
    forward f;
    f.call = &call;
    const mk_layer *layer = &f.layer;
    mk_check_routed_layer(&call, &f.layer, x, ids, weights, gate_up, down, options, MOEKIT_FORWARD);
    const int64_t tokens = layer->x.rows, hidden = layer->x.cols;
    const unsigned like_x = MK_TYPE(layer->x.type) | MK_IN_PLACE;
    f.shared = mk_check_matrix(&call, "shared", layer->options.shared, like_x | MK_OPTIONAL, tokens,
                               hidden);
    f.y = mk_check_matrix(&call, "y", y, like_x | MK_OUTPUT, tokens, hidden);
    f.workspace = mk_take_layer_workspace(&call, layer, MOEKIT_FORWARD);
    f.kernels = mk_backend(&call);
    if (!f.kernels || !tokens) return call.status;

    mk_visit visit;
    f.kernels = mk_enter_cache(&visit, &call, f.kernels, &f.layer, &f.workspace, MOEKIT_FORWARD);
    const mk_matrix local_ids = mk_local_ids(&call, f.kernels, layer, &f.workspace);
    const int64_t piece_tokens = f.workspace.piece_rows / layer->top_k;
    /* A preactivation that is kept has the rows of the whole batch's plan. */
    const int32_t *kept_rows = NULL;
    if (layer->preactivation.data && piece_tokens < tokens) {
        const mk_plan_args whole =
            mk_plan_in_workspace(f.workspace.whole_plan, local_ids, layer->down.experts);
        f.kernels->plan(&call, &whole);
        clear_unused(&f, mk_plan_offsets(&whole), layer->preactivation);
        kept_rows = whole.rows;
    }
    for (int64_t first = 0; first < tokens && !call.status; first += piece_tokens) {
        f.first_slot = first * layer->top_k;
        run_tokens(&f, local_ids, first, kept_rows ? kept_rows + f.first_slot : NULL);
    }
    mk_leave_cache(&visit, &call);
    return call.status;
}

moekit_status moekit_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                                const moekit_tensor *weights, const moekit_tensor *gate_up,
                                const moekit_tensor *down, const moekit_ffn_options *options,
                                const moekit_tensor *y, const moekit_context *context) {
    return mk_expert_ffn(x, ids, weights, gate_up, down, options, y,
                         (mk_caller){.context = context});
}

moekit_status mk_experts(mk_experts_part part, const moekit_tensor *rows,
                         const moekit_tensor *offsets, const moekit_tensor *gate_up,
                         const moekit_tensor *down, const moekit_ffn_options *options,
                         const moekit_tensor *out, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_experts");
    forward f;
    f.call = &call;
    const mk_layer *layer = &f.layer;
    mk_check_grouped_layer(&call, &f.layer, rows, offsets, gate_up, down, options, out,
                           MOEKIT_FORWARD);
    f.y = mk_check_matrix(&call, "out", out, MK_TYPE(layer->x.type) | MK_IN_PLACE | MK_OUTPUT,
                          layer->rows, layer->x.cols);
    f.workspace = mk_take_layer_workspace(&call, layer, MOEKIT_FORWARD);
    f.kernels = mk_backend(&call);
    if (!f.kernels || !layer->rows) return call.status;

    for (int64_t first = part.first_row; first < layer->rows && !call.status;
         first += f.workspace.piece_rows) {
        mk_groups piece = mk_piece(&f.workspace, layer->offsets, layer->rows, first);
        const mk_matrix buffer =
            mk_buffer(&f.workspace, MK_RESULTS, piece.rows, layer->x.cols, layer->x.type);
        mk_product product =
            first_product(&f, &piece, mk_rows_of_piece(layer->preactivation, &piece), NULL);
        mk_fp8_rows fp8;
        mk_give_grouped_rows(&call, f.kernels, &product, layer->x, &layer->coded, buffer, &fp8);
        run_experts(&f, product, mk_rows_of_piece(f.y, &piece), NULL);
    }
    if (part.keeps_unused) return call.status;
    clear_unused(&f, layer->offsets, layer->preactivation);
    clear_unused(&f, layer->offsets, f.y);
    return call.status;
}

moekit_status moekit_experts(const moekit_tensor *rows, const moekit_tensor *offsets,
                             const moekit_tensor *gate_up, const moekit_tensor *down,
                             const moekit_ffn_options *options, const moekit_tensor *out,
                             const moekit_context *context) {
    return mk_experts((mk_experts_part){0}, rows, offsets, gate_up, down, options, out,
                      (mk_caller){.context = context});
}
