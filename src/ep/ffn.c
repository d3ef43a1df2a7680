/* The forward pass of a group's experts. A group has one round in flight, so with messages a piece
 * is multiplied in two halves, one during each of its neighbours' rounds:
 *
 *     rounds    dispatch 0 |            dispatch 1 | combine 0   dispatch 2 | combine 1  ...
 *     experts              | first of 0, rest of 0 | first of 1, rest of 1  | first of 2 ...
 */
#include "ep/ffn.h"

/* MPI moves large messages only while it is called, so on the CPU a half has several slices. */
enum { CPU_SLICES = 4 };

void mk_begin_piece_round(mk_ep_ffn *f, const mk_ep_piece *piece, mk_kind kind) {
    mk_reset_round(f->ep, kind);
    mk_round *r = &f->ep->round;
    r->continues = f->has_begun;
    f->has_begun = true;
    r->tokens = (int32_t)piece->tokens;
    r->row_count = r->group.max_rows;
    r->stride = f->x.cols * mk_size(f->x.type);
    r->route = mk_ints(&piece->route, 0);
}

void mk_start_piece_dispatch(mk_ep_ffn *f, mk_ep_piece *piece, int64_t number) {
    moekit_ep *ep = f->ep;
    mk_round *r = &ep->round;
    const bool tells_host = mk_tells_host(ep);
    piece->number = number;
    piece->first_token = mk_min(number * f->piece_tokens, f->x.rows);
    piece->tokens = mk_min(f->piece_tokens, f->x.rows - piece->first_token);
    mk_begin_piece_round(f, piece, MK_DISPATCH);
    r->counts = mk_ints(&piece->counts, 0);
    r->offsets = mk_ints(&piece->offsets, 0);
    r->ids = mk_tokens_of_piece(f->ids, piece);
    r->weights = mk_tokens_of_piece(f->weights, piece);
    r->header.form = f->form | (tells_host ? 0 : (int32_t)f->pieces * MK_PIECES);
    if (piece->rows.values.data == r->group.window + r->group.at.rows)
        r->header.form |= MK_BORROWED;
    ep->in.values = mk_tokens_of_piece(f->x, piece);
    ep->out = piece->rows;
    mk_travel_as(ep, &ep->out);
    r->header.value = tells_host && !number ? (int32_t)f->pieces : 0;
    mk_start_round(f->call, ep);
    if (mk_flush(f->call, ep) && r->header.value) f->pieces = ep->most_pieces;
}

void mk_finish_piece_dispatch(mk_ep_ffn *f, mk_ep_piece *piece) {
    const moekit_ep *ep = f->ep;
    mk_finish_round(f->call, f->ep);
    if (f->call->status) return;
    if (mk_on_cpu(ep)) {
        piece->row_count = mk_ints(&piece->offsets, 0)[ep->shape.local_experts];
    } else if (ep->sends_messages) {
        const mk_traffic last = ep->traffic[(ep->engine.ranks - 1) * MK_MEASURES + MK_SLOTS];
        piece->row_count = last.got_start + last.got;
    }
}

void mk_start_piece_combine(mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix rows,
                            mk_matrix weights, mk_matrix start, mk_matrix y) {
    moekit_ep *ep = f->ep;
    if (f->call->status) return;
    mk_begin_piece_round(f, piece, MK_COMBINE);
    ep->round.weights = mk_tokens_of_piece(weights, piece);
    ep->in.values = rows;
    ep->out.values = mk_tokens_of_piece(y, piece);
    ep->start = mk_tokens_of_piece(start, piece);
    mk_start_round(f->call, ep);
    mk_flush(f->call, ep);
}

void mk_view_as_tokens(const mk_ep_ffn *f, const mk_ep_piece *piece, mk_row_tokens *tokens) {
    mk_call *call = f->call;
    const int64_t count = piece->row_count;
    const mk_kernels *kernels = f->is_rehearsal || !count ? NULL : mk_backend(call);
    const bool is_coded = piece->rows.scales.blocks;
    const mk_matrix x = mk_first_rows(is_coded ? f->decoded : piece->rows.values, count);
    if (kernels && is_coded)
        kernels->dequantize(call, &(mk_cast_args){.x = x,
                                                  .codes = mk_first_rows(piece->rows.values, count),
                                                  .scales = piece->rows.scales,
                                                  .matrix_rows = count});
    if (kernels)
        kernels->block_experts(call, &(mk_block_experts_args){mk_ints(&piece->counts, 0),
                                                              mk_ints(&piece->offsets, 0),
                                                              mk_ints(&f->row_experts, 0), 1, count,
                                                              (int32_t)piece->counts.cols});
    mk_view_matrix(&tokens->x, call->device, x);
    mk_view_matrix(&tokens->ids, call->device,
                   f->is_rehearsal ? mk_harmless_ids(count, 1)
                                   : mk_first_rows(f->row_experts, count));
    mk_view_matrix(&tokens->weights, call->device,
                   (mk_matrix){(char *)f->ep->shape.group.row_weights, count, 1, 4, MK_F32});
}

mk_matrix mk_kept_preactivation(const mk_ep_ffn *f, const mk_ep_piece *piece) {
    const int64_t rows = f->ep->shape.group.max_rows;
    if ((piece->number + 1) * rows > f->preactivation.rows) return (mk_matrix){0};
    return mk_some_rows(f->preactivation, piece->number * rows, rows);
}

static void convert_rows(mk_matrix target, mk_matrix source) {
    for (int64_t row = 0; row < source.rows; row++) {
        for (int64_t col = 0; col < source.cols; col++)
            mk_store_float(target.type, mk_row(&target, row), col, mk_get_float(&source, row, col));
    }
}

/* On the CPU. */
static void multiply_widened(const mk_ep_ffn *f, const mk_ep_piece *piece, int64_t first,
                             int64_t end) {
    mk_call *call = f->call;
    mk_row_tokens t;
    mk_view_as_tokens(f, piece, &t);
    do {
        const int64_t count = mk_min(end - first, f->widened.rows);
        const mk_matrix rows = mk_first_rows(f->widened, count),
                        weights = {(char *)(f->ep->shape.group.row_weights + first), count, 1, 4,
                                   MK_F32};
        mk_view_matrix(&t.x, call->device, rows);
        mk_view_matrix(&t.weights, call->device, weights);
        mk_view_matrix(&t.ids, call->device,
                       f->is_rehearsal ? mk_harmless_ids(count, 1)
                                       : mk_some_rows(f->row_experts, first, count));
        if (!f->is_rehearsal) convert_rows(rows, mk_some_rows(piece->rows.values, first, count));
        MK_NESTED(call,
                  mk_expert_ffn(&t.x.tensor, &t.ids.tensor,
                                f->experts.weights_on_input ? &t.weights.tensor : NULL, f->gate_up,
                                f->down, &f->experts, &t.x.tensor, mk_caller_of_experts(f)));
        if (f->is_rehearsal || call->status) return;
        convert_rows(mk_some_rows(piece->results, first, count), rows);
        first += count;
    } while (first < end);
}

void mk_multiply_piece(const mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix preactivation,
                       int64_t first, int64_t end) {
    mk_call *call = f->call;
    if (call->status || !f->outputs || (first == end && !f->is_rehearsal)) return;
    if (f->widens) {
        multiply_widened(f, piece, first, end);
        return;
    }
    mk_view kept, results, rows, scales, offsets;
    moekit_ffn_options options = f->experts;
    if (preactivation.data)
        options.preactivation =
            mk_view_matrix(&kept, call->device, mk_first_rows(preactivation, end));
    mk_view_matrix(&results, call->device, mk_first_rows(piece->results, end));
    if (options.weights_on_input) {
        mk_row_tokens t;
        mk_view_as_tokens(f, piece, &t);
        MK_NESTED(call, mk_expert_ffn(&t.x.tensor, &t.ids.tensor, &t.weights.tensor, f->gate_up,
                                      f->down, &options, &results.tensor, mk_caller_of_experts(f)));
        return;
    }
    const mk_scales *s = &piece->rows.scales;
    if (s->blocks)
        options.row_scales = mk_view_matrix(
            &scales, call->device, (mk_matrix){s->data, end, s->blocks, s->row_stride, s->type});
    mk_view_matrix(&rows, call->device, mk_first_rows(piece->rows.values, end));
    mk_view_matrix(&offsets, call->device,
                   f->is_rehearsal ? mk_harmless_ids(1, piece->offsets.cols) : piece->offsets);
    call->status = mk_experts((mk_experts_part){.first_row = first, .keeps_unused = true},
                              &rows.tensor, &offsets.tensor, f->gate_up, f->down, &options,
                              &results.tensor, mk_caller_of_experts(f));
}

void mk_check_between_rounds(const mk_ep_ffn *f) {
    if (f->call->status) mk_break_group(f->call, f->ep);
}

static void multiply(const mk_ep_ffn *f, const mk_ep_piece *piece, int64_t first, int64_t end,
                     bool is_sending) {
    const moekit_engine *engine = &f->ep->engine;
    const int64_t slices =
        is_sending && engine->poll && mk_on_cpu(f->ep) && !f->experts.weights_on_input ? CPU_SLICES
                                                                                       : 1;
    for (int64_t slice = 0; slice < slices && !f->call->status; slice++) {
        mk_multiply_piece(f, piece, mk_kept_preactivation(f, piece),
                          first + (end - first) * slice / slices,
                          first + (end - first) * (slice + 1) / slices);
        const char *complaint = slice + 1 < slices ? engine->poll(engine->state) : NULL;
        if (complaint) mk_fail(f->call, MOEKIT_ERROR_ENGINE, "expert_ffn: sending: %s", complaint);
        mk_check_between_rounds(f);
    }
}

static void start_combine(mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix y) {
    mk_start_piece_combine(f, piece, piece->results,
                           f->experts.weights_on_input ? (mk_matrix){0} : f->weights, f->shared, y);
}

static void run_in_turn(mk_ep_ffn *f, mk_matrix y) {
    mk_ep_piece *piece = &f->in_turn[0];
    for (int64_t number = 0; number < f->pieces && !f->call->status; number++) {
        mk_start_piece_dispatch(f, piece, number);
        mk_finish_piece_dispatch(f, piece);
        multiply(f, piece, 0, piece->row_count, false);
        start_combine(f, piece, y);
        mk_finish_round(f->call, f->ep);
    }
}

static void run_overlapped(mk_ep_ffn *f, mk_matrix y) {
    mk_start_piece_dispatch(f, &f->in_turn[0], 0);
    mk_finish_piece_dispatch(f, &f->in_turn[0]);
    for (int64_t number = 0; number < f->pieces && !f->call->status; number++) {
        mk_ep_piece *piece = &f->in_turn[number % 2], *other = &f->in_turn[1 - number % 2];
        const bool is_last = number + 1 == f->pieces;
        /* Weights on the input lie in the window, until the next dispatch finishes. */
        const bool at_once = is_last || f->experts.weights_on_input;
        const int64_t middle = !number ? 0 : at_once ? piece->row_count : piece->row_count / 2;
        if (number) {
            start_combine(f, other, y);
            multiply(f, piece, 0, middle, true);
            mk_finish_round(f->call, f->ep);
        }
        if (!is_last && !f->call->status) mk_start_piece_dispatch(f, other, number + 1);
        multiply(f, piece, middle, piece->row_count, !is_last);
        if (!is_last) mk_finish_piece_dispatch(f, other);
    }
    start_combine(f, &f->in_turn[(f->pieces - 1) % 2], y);
    mk_finish_round(f->call, f->ep);
}

moekit_status moekit_ep_expert_ffn(moekit_ep *ep, const moekit_tensor *x, const moekit_tensor *ids,
                                   const moekit_tensor *weights, const moekit_tensor *gate_up,
                                   const moekit_tensor *down, const moekit_ep_ffn_options *options,
                                   const moekit_tensor *y, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_DISPATCH)) return call.status;
    mk_ep_ffn f = {.call = &call, .ep = ep, .is_rehearsal = true};
    mk_check_ep_ffn(&f, x, ids, weights, gate_up, down, options, MOEKIT_FORWARD);
    const mk_matrix target = mk_check_matrix(
        &call, "y", y, MK_TYPE(f.x.type) | MK_IN_PLACE | MK_OUTPUT, f.x.rows, f.x.cols);
    mk_take_ep_workspace(&f, MOEKIT_FORWARD);
    const mk_ep_piece *first = &f.in_turn[0];
    mk_multiply_piece(&f, first, mk_kept_preactivation(&f, first), 0, first->row_count);
    if (call.status) return mk_refuse(&call, ep);
    f.is_rehearsal = false;
    (ep->sends_messages ? run_overlapped : run_in_turn)(&f, target);
    return mk_leave(&call, ep);
}
