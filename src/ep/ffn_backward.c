/* The backward pass of a group's experts. For each piece, the tokens go out again, and then y's
 * gradient with the weights. To their owner the rows are tokens with one slot each, so its work is
 * moekit_expert_ffn_backward, whose gradients of tokens and weights then come home. */
#include "ep/ffn.h"
#include "ops/grouped.h"

typedef struct {
    moekit_ffn_gradients asked;
    mk_matrix grad_y, grad_x, grad_weights;
    mk_weights matrices[3];
    mk_matrix biases[2];
    mk_adapter_gradients factors[2];
} gradients_of_call;

static void differentiate(const mk_ep_ffn *f, const mk_ep_piece *piece,
                          const gradients_of_call *g) {
    mk_call *call = f->call;
    const mk_ep_group *group = &f->ep->shape.group;
    const int64_t count = piece->row_count;
    if (call->status || !f->outputs) return;
    mk_matrix preactivation = mk_kept_preactivation(f, piece);
    if (!preactivation.data) {
        preactivation = f->spare_preactivation;
        mk_multiply_piece(f, piece, preactivation, 0, count);
    }
    mk_row_tokens t;
    mk_view_as_tokens(f, piece, &t);
    mk_view kept, incoming, for_rows, dots;
    moekit_ffn_options options = f->experts;
    options.preactivation =
        mk_view_matrix(&kept, call->device, mk_first_rows(preactivation, count));
    moekit_ffn_gradients wanted = g->asked;
    wanted.accumulate |= piece->number > 0;
    if (wanted.x)
        wanted.x = mk_view_matrix(&for_rows, call->device, mk_first_rows(piece->results, count));
    if (wanted.weights)
        wanted.weights = mk_view_matrix(&dots, call->device,
                                        (mk_matrix){(char *)group->dots, count, 1, 4, MK_F32});
    mk_view_matrix(&incoming, call->device,
                   mk_first_rows(mk_window_rows(f, group->at.rows), count));
    MK_NESTED(call, mk_expert_ffn_backward(&incoming.tensor, &t.x.tensor, &t.ids.tensor,
                                           &t.weights.tensor, f->gate_up, f->down, &options,
                                           &wanted, mk_caller_of_experts(f)));
    if (!f->is_rehearsal) mk_check_between_rounds(f);
}

static void send_gradient(mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix grad_y) {
    moekit_ep *ep = f->ep;
    if (f->call->status) return;
    mk_begin_piece_round(f, piece, MK_BACKWARD);
    ep->round.header.form = MK_BORROWED | MK_WITH_WEIGHTS;
    ep->round.weights = mk_tokens_of_piece(f->weights, piece);
    ep->in.values = mk_tokens_of_piece(grad_y, piece);
    ep->out.values = mk_window_rows(f, ep->shape.group.at.rows);
    mk_start_round(f->call, ep);
    mk_finish_round(f->call, ep);
}

/* Three roundings of a sum cost less than twice one. With more pieces, every second is carried. */
static void carry(const mk_ep_ffn *f, int64_t number, const gradients_of_call *g) {
    const bool is_last = number + 1 == f->pieces;
    if (f->call->status || f->pieces <= 3 || (number % 2 == 0 && !is_last)) return;
    char *place = f->carries.data;
    for (const mk_weights *w = g->matrices; w < g->matrices + 3; w++) {
        if (!w->data || !mk_carry_bytes(w)) continue;
        mk_backend(f->call)->carry(
            f->call,
            &(mk_carry_args){mk_as_stored(*w), place, .is_first = number == 1, .is_last = is_last});
        mk_check_between_rounds(f);
        if (f->call->status) return;
        place += w->experts * mk_carry_bytes(w);
    }
}

/* The rehearsal has checked them, overlaps included. */
static void find_experts_gradients(const mk_ep_ffn *f, gradients_of_call *g) {
    const moekit_tensor *matrices[] = {g->asked.gate_up, g->asked.up, g->asked.down},
                        *biases[] = {g->asked.gate_up_bias, g->asked.down_bias};
    if (!f->outputs) return;
    mk_call query;
    mk_begin(&query, NULL);
    for (int i = 0; i < 3; i++)
        g->matrices[i] = mk_check_weight_gradient(&query, "gradients", matrices[i], &f->matrices[i],
                                                  f->experts.transposed);
    for (int i = 0; i < 2; i++)
        g->biases[i] = mk_check_bias_gradient(
            &query, "gradients", biases[i], f->ep->shape.local_experts, i ? f->x.cols : f->outputs);
    const int64_t experts = f->ep->shape.local_experts;
    g->factors[0] = mk_check_adapter_gradients(&query, &MK_GATE_UP_LORA, &f->adapters[0], experts,
                                               g->asked.gate_up_a, g->asked.gate_up_b);
    g->factors[1] = mk_check_adapter_gradients(&query, &MK_DOWN_LORA, &f->adapters[1], experts,
                                               g->asked.down_a, g->asked.down_b);
}

static void run_piece(mk_ep_ffn *f, int64_t number, const gradients_of_call *g) {
    mk_ep_piece *piece = &f->in_turn[0];
    const mk_matrix none = {0};
    mk_start_piece_dispatch(f, piece, number);
    mk_finish_piece_dispatch(f, piece);
    send_gradient(f, piece, g->grad_y);
    differentiate(f, piece, g);
    carry(f, number, g);
    if (g->asked.x) {
        mk_start_piece_combine(f, piece, piece->results, none, none, g->grad_x);
        mk_finish_round(f->call, f->ep);
    }
    if (g->asked.weights && !f->call->status)
        mk_return_dots(f->call, f->ep, mk_tokens_of_piece(g->grad_weights, piece));
}

moekit_status moekit_ep_expert_ffn_backward(moekit_ep *ep, const moekit_tensor *grad_y,
                                            const moekit_tensor *x, const moekit_tensor *ids,
                                            const moekit_tensor *weights,
                                            const moekit_tensor *gate_up, const moekit_tensor *down,
                                            const moekit_ep_ffn_options *options,
                                            const moekit_ffn_gradients *gradients,
                                            const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_DISPATCH)) return call.status;
    mk_ep_ffn f = {.call = &call, .ep = ep, .is_rehearsal = true};
    mk_check_ep_ffn(&f, x, ids, weights, gate_up, down, options, MOEKIT_BACKWARD);
    gradients_of_call g = {0};
    if (!gradients) mk_fail(&call, MOEKIT_ERROR_VALUE, "gradients: expected a struct, got null");
    mk_read_struct(&call, "gradients", gradients, &g.asked, sizeof g.asked);
    g.asked.size = sizeof g.asked;
    const unsigned like_x = MK_TYPE(f.x.type), output = MK_OUTPUT | MK_OPTIONAL;
    g.grad_y = mk_check_matrix(&call, "grad_y", grad_y, like_x, f.x.rows, f.x.cols);
    g.grad_x =
        mk_check_matrix(&call, "gradients.x", g.asked.x, like_x | output, f.x.rows, f.x.cols);
    g.grad_weights =
        mk_check_matrix(&call, "gradients.weights", g.asked.weights,
                        MK_TYPE(MK_F32) | MK_CONTIGUOUS | output, f.x.rows, f.ids.cols);
    f.form |= (g.asked.x ? MK_NEEDS_TOKENS : 0) | (g.asked.weights ? MK_NEEDS_WEIGHTS : 0);
    mk_take_ep_workspace(&f, MOEKIT_BACKWARD);
    differentiate(&f, &f.in_turn[0], &g);
    if (call.status) return mk_refuse(&call, ep);
    f.is_rehearsal = false;
    find_experts_gradients(&f, &g);
    for (int64_t number = 0; number < f.pieces && !call.status; number++) run_piece(&f, number, &g);
    for (int i = 0; i < 3; i++) mk_spoil_if_abandoned(&call, ep, mk_as_stored(g.matrices[i]));
    for (int i = 0; i < 2; i++) {
        mk_spoil_if_abandoned(&call, ep, (mk_matrices){g.biases[i], 1, 0});
        mk_spoil_if_abandoned(&call, ep, mk_as_stored(g.factors[i].a));
        mk_spoil_if_abandoned(&call, ep, mk_as_stored(g.factors[i].b));
    }
    return mk_leave(&call, ep);
}
