/* A layer's backward pass, for every back end. A piece is a range of rows, so that most experts'
 * gradients are made at once. Its transient buffer holds in turn the rows of y's gradient, of x and
 * of x's gradient. */
#include "cache/visit.h"
#include "ops/ffn.h"
#include "ops/steps.h"

typedef struct {
    mk_matrix x, weights, gate_up_bias, down_bias;
    mk_weights gate_up, up, down;
    mk_adapter_gradients gate_up_lora, down_lora;
    bool accumulate;
} layer_gradients;

typedef struct {
    mk_call *call;
    const mk_kernels *kernels;
    mk_layer layer;
    mk_workspace workspace;
    mk_matrix grad_y;
    layer_gradients grad;
    mk_plan_args plan;                       /* of the whole batch, with tokens */
    mk_matrix input_weights, result_weights; /* the slots' weights are at most one of these */
} backward;

static layer_gradients check_gradients(mk_call *call, const mk_layer *layer,
                                       const moekit_ffn_gradients *gradients) {
    moekit_ffn_gradients given;
    if (!gradients) mk_fail(call, MOEKIT_ERROR_VALUE, "gradients: expected a struct, got null");
    mk_read_struct(call, "gradients", gradients, &given, sizeof given);
    if (given.weights && !layer->top_k)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "gradients.weights: expected null with grouped rows, got a tensor");
    if (given.up && !layer->options.up)
        mk_fail(call, MOEKIT_ERROR_VALUE, "gradients.up: expected null without up, got a tensor");
    if (layer->options.cache && (given.gate_up || given.up || given.down))
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "cache: expected frozen matrices, got a request for their gradients");
    const bool transposed = layer->options.transposed;
    const unsigned output = MK_OUTPUT | MK_OPTIONAL;
    layer_gradients g;
    g.accumulate = given.accumulate != 0;
    g.x = mk_check_matrix(call, "gradients.x", given.x, MK_TYPE(layer->x.type) | output,
                          layer->x.rows, layer->x.cols);
    g.weights = mk_check_matrix(call, "gradients.weights", given.weights, MK_TYPE(MK_F32) | output,
                                layer->x.rows, layer->top_k);
    g.gate_up = mk_check_weight_gradient(call, "gradients.gate_up", given.gate_up, &layer->gate_up,
                                         transposed);
    g.up = mk_check_weight_gradient(call, "gradients.up", given.up, &layer->up, transposed);
    g.down = mk_check_weight_gradient(call, "gradients.down", given.down, &layer->down, transposed);
    g.gate_up_bias = mk_check_bias_gradient(call, "gradients.gate_up_bias", given.gate_up_bias,
                                            layer->down.experts, layer->outputs);
    g.down_bias = mk_check_bias_gradient(call, "gradients.down_bias", given.down_bias,
                                         layer->down.experts, layer->x.cols);
    g.gate_up_lora =
        mk_check_adapter_gradients(call, &MK_GATE_UP_LORA, &layer->gate_up_lora,
                                   layer->down.experts, given.gate_up_a, given.gate_up_b);
    g.down_lora = mk_check_adapter_gradients(call, &MK_DOWN_LORA, &layer->down_lora,
                                             layer->down.experts, given.down_a, given.down_b);
    return g;
}

static bool wants_either(const mk_adapter_gradients *g) { return g->a.data || g->b.data; }

static bool goes_through_gate_up(const backward *b) {
    return b->grad.x.data || (b->grad.weights.data && b->layer.options.weights_on_input);
}

static mk_adapter_steps adapter_steps(const backward *b, mk_groups *piece) {
    return (mk_adapter_steps){b->call, b->kernels,      &b->workspace,
                              piece,   b->layer.x.type, b->layer.options.batch_invariant};
}

static mk_matrix transient(const backward *b, const mk_groups *piece) {
    return mk_buffer(&b->workspace, MK_TRANSIENT, piece->rows, b->layer.x.cols, b->layer.x.type);
}

/* The piece's rows of a matrix that is shaped like x, for products with this many outputs in all.
 */
static mk_rows rows_like_x(const backward *b, const mk_groups *piece, mk_matrix m,
                           mk_matrix weights, int64_t outputs, const mk_product *first) {
    if (!b->layer.top_k) return mk_dense(mk_rows_of_piece(m, piece));
    return mk_token_rows(
        b->call, b->kernels,
        &(mk_gather_args){piece, mk_plan_rows(&b->plan), m, weights, transient(b, piece)}, outputs,
        first);
}

static mk_rows rows_of_x(const backward *b, const mk_groups *piece, int64_t outputs) {
    const mk_layer *layer = &b->layer;
    if (layer->top_k) return rows_like_x(b, piece, layer->x, b->input_weights, outputs, NULL);
    return mk_grouped_rows(b->call, b->kernels, layer->x, &layer->coded, piece,
                           transient(b, piece));
}

static mk_matrix grad_preactivation(const backward *b, const mk_groups *piece) {
    return mk_buffer(&b->workspace, MK_GRAD_PREACTIVATION, piece->rows, b->layer.outputs,
                     b->layer.x.type);
}

static mk_matrix dots(const backward *b, const mk_groups *piece) {
    if (!b->grad.weights.data || b->layer.options.weights_on_input) return (mk_matrix){0};
    return mk_buffer(&b->workspace, MK_DOTS, piece->rows,
                     mk_ceil_div(b->layer.down.inputs, MK_DOT_COLUMNS), MK_F32);
}

/* Leaves the gradient of the preactivation, and the dots. */
static void through_down(const backward *b, mk_groups *piece) {
    const mk_layer *layer = &b->layer;
    const layer_gradients *g = &b->grad;
    const bool activates = g->down.data || wants_either(&g->down_lora);
    const mk_matrix activated = activates ? mk_buffer(&b->workspace, MK_WEIGHTED, piece->rows,
                                                      layer->down.inputs, layer->x.type)
                                          : (mk_matrix){0};
    const bool needed = g->x.data || g->weights.data || g->gate_up.data || g->up.data ||
                        g->gate_up_bias.data || wants_either(&g->gate_up_lora) || activates;
    mk_product product = {.groups = piece,
                          .weights = mk_transposed(layer->down),
                          .epilogue = MK_DIFFERENTIATE,
                          .recipe = layer->recipe,
                          .target = grad_preactivation(b, piece),
                          .preactivation = mk_rows_of_piece(layer->preactivation, piece),
                          .slot_weights = b->result_weights,
                          .activated = activated,
                          .dots = dots(b, piece),
                          .batch_invariant = layer->options.batch_invariant};
    const mk_rows grad_y = product.source =
        rows_like_x(b, piece, b->grad_y, (mk_matrix){0},
                    (int64_t)layer->down.inputs * (needed + !!g->down.data), &product);
    const mk_adapter_steps steps = adapter_steps(b, piece);
    const mk_adapter *adapter = &layer->down_lora;
    /* An adapter's steps are bound by memory, and tokens are fewer than the copies of them. */
    const mk_rows incoming = adapter->a.rank && layer->top_k ? (mk_rows){b->grad_y, true} : grad_y;
    const mk_weights *of_b = &g->down_lora.b;
    const bool recalls = of_b->data && mk_can_recall(adapter, b->result_weights);
    mk_matrix u = {0}, v = {0};
    if (recalls)
        u = mk_recall_projection(&steps, adapter, mk_plan_rows(&b->plan), b->result_weights);
    if (needed && adapter->a.rank)
        v = mk_project_gradient(&steps, adapter, incoming, recalls ? &u : NULL, of_b);
    product.term = mk_term_of(&steps, v, &adapter->a);
    if (needed && piece->rows) b->kernels->product(b->call, &product);
    mk_sum_factor_gradient(&steps, v, mk_dense(activated), &g->down_lora.a);
    if (of_b->data && !recalls)
        mk_sum_factor_gradient(&steps, mk_project_inputs(&steps, adapter, mk_dense(activated)),
                               incoming, of_b);
    if (g->down.data)
        b->kernels->weight_gradient(
            b->call, &(mk_weight_gradient){piece, grad_y, mk_dense(activated), g->down});
    if (g->down_bias.data)
        b->kernels->bias_gradient(
            b->call, &(mk_bias_gradient_args){piece, grad_y, b->result_weights, g->down_bias});
}

/* This and the next return the projection that the gradient of x needs, if there is an adapter. */
static mk_matrix to_first_adapter(const backward *b, mk_groups *piece, mk_rows inputs) {
    const mk_adapter_steps steps = adapter_steps(b, piece);
    const mk_adapter *adapter = &b->layer.gate_up_lora;
    const mk_adapter_gradients *g = &b->grad.gate_up_lora;
    const mk_matrix none = {0};
    if (!adapter->a.rank || !(wants_either(g) || goes_through_gate_up(b))) return none;
    const mk_matrix u = !g->b.data ? none
                        : mk_can_recall(adapter, none)
                            ? mk_recall_projection(&steps, adapter, mk_plan_rows(&b->plan), none)
                            : mk_project_inputs(&steps, adapter, inputs);
    const mk_matrix v = mk_project_gradient(&steps, adapter, mk_dense(grad_preactivation(b, piece)),
                                            g->b.data ? &u : NULL, &g->b);
    mk_sum_factor_gradient(&steps, v, inputs, &g->a);
    return v;
}

static mk_matrix to_gate_up(const backward *b, mk_groups *piece) {
    const mk_layer *layer = &b->layer;
    const layer_gradients *g = &b->grad;
    const mk_matrix incoming = grad_preactivation(b, piece);
    const int64_t outputs = (int64_t)layer->gate_up.outputs * (!!g->gate_up.data + !!g->up.data) +
                            (wants_either(&g->gate_up_lora) ? MK_RANK_STEP : 0);
    const mk_rows inputs = outputs ? rows_of_x(b, piece, outputs) : (mk_rows){0};
    mk_matrix part = incoming;
    part.cols = layer->gate_up.outputs;
    if (g->gate_up.data)
        b->kernels->weight_gradient(
            b->call, &(mk_weight_gradient){piece, mk_dense(part), inputs, g->gate_up});
    if (g->up.data) {
        if (part.data) part.data += mk_row_bytes(&part);
        b->kernels->weight_gradient(b->call,
                                    &(mk_weight_gradient){piece, mk_dense(part), inputs, g->up});
    }
    if (g->gate_up_bias.data)
        b->kernels->bias_gradient(b->call, &(mk_bias_gradient_args){.groups = piece,
                                                                    .source = mk_dense(incoming),
                                                                    .gradient = g->gate_up_bias});
    return to_first_adapter(b, piece, inputs);
}

static void through_gate_up(const backward *b, mk_groups *piece, mk_matrix projection,
                            mk_matrix target) {
    const mk_layer *layer = &b->layer;
    const mk_adapter_steps steps = adapter_steps(b, piece);
    b->kernels->product(
        b->call, &(mk_product){.groups = piece,
                               .source = mk_dense(grad_preactivation(b, piece)),
                               .weights = mk_transposed(layer->gate_up),
                               .more = layer->up.data ? mk_transposed(layer->up) : layer->up,
                               .term = mk_term_of(&steps, projection, &layer->gate_up_lora.a),
                               .target = target,
                               .batch_invariant = layer->options.batch_invariant});
}

static void to_tokens(const backward *b, mk_groups *piece, mk_matrix projection) {
    const mk_layer *layer = &b->layer;
    const layer_gradients *g = &b->grad;
    const bool on_input = layer->options.weights_on_input;
    const mk_matrix rows = transient(b, piece), plan_rows = mk_plan_rows(&b->plan);
    if (goes_through_gate_up(b)) through_gate_up(b, piece, projection, rows);
    if (g->weights.data) {
        mk_slot_gradient_args args = {.groups = piece,
                                      .plan_rows = plan_rows,
                                      .ids = b->plan.ids,
                                      .dots = dots(b, piece),
                                      .gradient = g->weights};
        if (on_input) {
            args.tokens = layer->x;
            args.by_row = rows;
        } else if (layer->down_bias.data) {
            args.tokens = b->grad_y;
            args.by_expert = layer->down_bias;
        }
        b->kernels->slot_gradient(b->call, &args);
    }
    if (g->x.data)
        b->kernels->combine(b->call,
                            &(mk_combine_args){.rows = rows,
                                               .weights = b->input_weights,
                                               .y = g->x,
                                               .places = {plan_rows, piece->slots, piece->rows},
                                               .start = piece->first_row ? g->x : (mk_matrix){0},
                                               .first_row = piece->first_row});
}

/* Without rows there is one empty piece, which zeroes the parameters' gradients. */
static void run_pieces(const backward *b, mk_matrix offsets) {
    const mk_layer *layer = &b->layer;
    int64_t first = 0;
    do {
        mk_groups piece = mk_piece(&b->workspace, offsets, layer->rows, first);
        piece.accumulates = b->grad.accumulate;
        piece.top_k = (int32_t)layer->top_k;
        piece.slots = layer->top_k ? b->plan.slots + first : NULL;
        through_down(b, &piece);
        const mk_matrix projection = to_gate_up(b, &piece);
        char *carry = b->workspace.carry;
        carry = mk_carry_piece(b->call, b->kernels, &b->workspace, &piece, &b->grad.gate_up, carry);
        carry = mk_carry_piece(b->call, b->kernels, &b->workspace, &piece, &b->grad.up, carry);
        mk_carry_piece(b->call, b->kernels, &b->workspace, &piece, &b->grad.down, carry);
        if (layer->top_k) {
            to_tokens(b, &piece, projection);
        } else if (b->grad.x.data) {
            through_gate_up(b, &piece, projection, mk_rows_of_piece(b->grad.x, &piece));
        }
        first += b->workspace.piece_rows;
    } while (first < layer->rows && !b->call->status);
}

/* Checks what the two calls share, after the layer. False if the call has failed. */
static bool prepare(backward *b, const char *name, const moekit_tensor *grad_y,
                    const moekit_ffn_gradients *gradients) {
    const mk_matrix *x = &b->layer.x;
    b->grad_y = mk_check_matrix(b->call, name, grad_y, MK_TYPE(x->type), x->rows, x->cols);
    b->grad = check_gradients(b->call, &b->layer, gradients);
    b->workspace = mk_take_layer_workspace(b->call, &b->layer, MOEKIT_BACKWARD);
    b->kernels = mk_backend(b->call);
    return b->kernels != NULL;
}

moekit_status mk_expert_ffn_backward(const moekit_tensor *grad_y, const moekit_tensor *x,
                                     const moekit_tensor *ids, const moekit_tensor *weights,
                                     const moekit_tensor *gate_up, const moekit_tensor *down,
                                     const moekit_ffn_options *options,
                                     const moekit_ffn_gradients *gradients, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_expert_ffn_backward");
    backward b = {.call = &call};
    mk_check_routed_layer(&call, &b.layer, x, ids, weights, gate_up, down, options,
                          MOEKIT_BACKWARD);
    if (!prepare(&b, "grad_y", grad_y, gradients)) return call.status;

    mk_visit visit;
    b.kernels = mk_enter_cache(&visit, &call, b.kernels, &b.layer, &b.workspace, MOEKIT_BACKWARD);
    *(b.layer.options.weights_on_input ? &b.input_weights : &b.result_weights) = b.layer.weights;
    b.plan = mk_plan_in_workspace(b.workspace.whole_plan,
                                  mk_local_ids(&call, b.kernels, &b.layer, &b.workspace),
                                  b.layer.down.experts);
    b.kernels->plan(&call, &b.plan);
    run_pieces(&b, mk_plan_offsets(&b.plan));
    mk_leave_cache(&visit, &call);
    return call.status;
}

moekit_status moekit_expert_ffn_backward(const moekit_tensor *grad_y, const moekit_tensor *x,
                                         const moekit_tensor *ids, const moekit_tensor *weights,
                                         const moekit_tensor *gate_up, const moekit_tensor *down,
                                         const moekit_ffn_options *options,
                                         const moekit_ffn_gradients *gradients,
                                         const moekit_context *context) {
    return mk_expert_ffn_backward(grad_y, x, ids, weights, gate_up, down, options, gradients,
                                  (mk_caller){.context = context});
}

moekit_status mk_experts_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                                  const moekit_tensor *offsets, const moekit_tensor *gate_up,
                                  const moekit_tensor *down, const moekit_ffn_options *options,
                                  const moekit_ffn_gradients *gradients, mk_caller caller) {
    mk_call call;
    mk_begin_for(&call, caller, "moekit_experts_backward");
    backward b = {.call = &call};
    mk_check_grouped_layer(&call, &b.layer, rows, offsets, gate_up, down, options, grad_out,
                           MOEKIT_BACKWARD);
    if (!prepare(&b, "grad_out", grad_out, gradients)) return call.status;

    run_pieces(&b, b.layer.offsets);
    const layer_gradients *g = &b.grad;
    if (b.layer.offsets.data)
        b.kernels->clear_unused(&call, &(mk_clear_args){b.layer.offsets,
                                                        g->x,
                                                        {g->gate_up, g->up, g->down},
                                                        {g->gate_up_bias, g->down_bias}});
    for (int i = 0; i < 2 && b.layer.offsets.data; i++) {
        const mk_adapter_gradients *factors = i ? &g->down_lora : &g->gate_up_lora;
        if (wants_either(factors))
            b.kernels->clear_unused(&call, &(mk_clear_args){.offsets = b.layer.offsets,
                                                            .gradients = {factors->a, factors->b}});
    }
    return call.status;
}

moekit_status moekit_experts_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                                      const moekit_tensor *offsets, const moekit_tensor *gate_up,
                                      const moekit_tensor *down, const moekit_ffn_options *options,
                                      const moekit_ffn_gradients *gradients,
                                      const moekit_context *context) {
    return mk_experts_backward(grad_out, rows, offsets, gate_up, down, options, gradients,
                               (mk_caller){.context = context});
}
