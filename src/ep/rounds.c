/* Each kind of call as a sequence of actions, steps, row movements and messages.
 *
 * Going out, a slot's tag always travels. Its row goes straight to its place if the owner is mapped
 * and has lent its buffers. Otherwise one copy of the token goes to the owner's inbox, and the
 * owner copies it to each of its rows.
 *
 * Coming back, a rank reads its results from each mapped owner's window, and from its own inbox for
 * the other owners. */
#include "ep/group.h"

/* Rows like `model`, as they lie in a part of the window. */
static mk_ep_rows in_window(const moekit_ep *ep, const mk_ep_rows *model, int64_t start,
                            int64_t count) {
    char *data = ep->shape.group.window + start;
    mk_ep_rows rows = {{data, count, model->values.cols, ep->round.stride, model->values.type},
                       model->scales};
    if (!rows.scales.blocks) return rows;
    rows.scales.data = data + ep->shape.scales_offset;
    rows.scales.row_stride = ep->round.stride;
    rows.scales.col_stride = mk_size(rows.scales.type);
    return rows;
}

static const mk_kernels *kernels_for(mk_call *call, moekit_ep *ep, const mk_matrix *work) {
    return mk_flush(call, ep) && work->data ? mk_backend(call) : NULL;
}

static void fetch_rows(mk_call *call, moekit_ep *ep, mk_ep_rows source, mk_ep_rows target,
                       const int32_t *count) {
    const mk_fetch_args args = {source.values, target.values,        source.scales,
                                target.scales, ep->shape.group.from, {count, ep->shape.max_sms}};
    const mk_kernels *kernels = kernels_for(call, ep, &source.values);
    if (kernels && target.values.data && target.values.rows) kernels->fetch(call, &args);
}

/* Each of y's first `*count` rows becomes the sum of `terms` rows like `model`, at the addresses
 * that a step has listed. */
static void sum_rows(mk_call *call, moekit_ep *ep, mk_ep_rows model, int64_t terms,
                     mk_matrix weights, mk_matrix y, const int32_t *count) {
    const mk_combine_args args = {.rows = model.values,
                                  .row_scales = model.scales,
                                  .fp8 = model.scales.blocks > 0,
                                  .weights = weights,
                                  .y = y,
                                  .places = {.rows = {.rows = y.rows, .cols = terms}},
                                  .addresses = ep->shape.group.addresses,
                                  .scales_offset = ep->shape.scales_offset,
                                  .reach = {count, ep->shape.max_sms},
                                  .start = ep->start};
    const mk_kernels *kernels = kernels_for(call, ep, &y);
    if (kernels && y.rows) kernels->sum(call, &args);
}

static void plan_keys(mk_call *call, moekit_ep *ep) {
    const mk_ep_group *g = &ep->shape.group;
    const int32_t cols = 2 * g->top_k, count = ep->round.tokens * cols;
    const mk_plan_args args = {
        .ids = {count ? (char *)g->keys : NULL, ep->round.tokens, cols, 4 * cols, MK_I32},
        .counts = g->key_counts,
        .offsets = g->key_offsets,
        .rows = g->key_rows,
        .slots = g->key_slots,
        .invalid = g->key_invalid,
        .part_counts = g->plan_workspace,
        .experts = g->places + g->ranks,
        .slot_count = count,
        .row_count = count,
        .align = 1,
        .capacity = INT32_MAX};
    mk_step(call, ep, MK_MAKE_KEYS);
    const mk_kernels *kernels = mk_backend(call);
    if (kernels) kernels->plan(call, &args);
}

static void send_tags(mk_call *call, moekit_ep *ep) {
    const mk_ep_group *g = &ep->shape.group;
    mk_add_transfers(call, ep, MK_SLOTS, false, g->outgoing_tags, mk_tags(g, g->window),
                     sizeof(mk_tag));
}

static void start_going_out(mk_call *call, moekit_ep *ep) {
    const mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    const bool plans = mk_plans(r), has_rows = r->header.kind != MK_RESTORE;
    if (plans) plan_keys(call, ep);
    mk_act(call, ep, MK_BEGIN);
    mk_open_round(call, ep, plans ? MK_LAY_OUT : 0);
    if (r->header.value) ep->most_pieces = mk_largest_value(call, ep);
    mk_step(call, ep,
            (plans ? MK_ROUTE_SLOTS : 0) | MK_ADDRESS_SLOTS |
                (g->align > 1 || !plans ? MK_CLEAR_ROWS : 0));
    const mk_ep_rows travelling = in_window(ep, &ep->out, g->at.inbox, g->inbox_rows);
    const mk_spread_args args = {ep->in.values,
                                 travelling.values,
                                 ep->in.scales,
                                 travelling.scales,
                                 g->addresses,
                                 g->top_k,
                                 r->header.form & MK_BORROWED ? g->top_k
                                                              : mk_min(g->top_k, g->ranks),
                                 {&g->control->live.tokens, ep->shape.max_sms}};
    const mk_kernels *kernels = kernels_for(call, ep, &args.x);
    if (kernels) kernels->spread(call, &args);
    mk_act(call, ep, MK_SIGNAL(MK_DONE));
    send_tags(call, ep);
    if (has_rows)
        mk_add_transfers(call, ep, MK_COPIES, false, g->window + g->at.output,
                         travelling.values.data, r->stride);
    mk_start_transfers(call, ep);
}

static void finish_going_out(mk_call *call, moekit_ep *ep) {
    const mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    mk_finish_transfers(call, ep);
    mk_act(call, ep, MK_AWAIT(MK_DONE));
    if (r->header.kind == MK_RESTORE) {
        mk_step(call, ep, MK_CLEAR_SUMS | MK_LIST_COPIES);
        mk_step(call, ep, MK_READ_SOURCES);
        mk_step(call, ep, MK_FOLLOW_SOURCES);
        return;
    }
    mk_step(call, ep, MK_LABEL_ROWS);
    if (!(r->header.form & MK_BORROWED) || ep->sends_messages || g->align > 1)
        fetch_rows(call, ep, in_window(ep, &ep->out, g->at.inbox, g->inbox_rows), ep->out,
                   &g->control->live.end);
}

/* Each owner gets the weights, and sums the rows of each copy of a token that it was sent. */
static void sum_per_rank(mk_call *call, moekit_ep *ep, mk_ep_rows spare) {
    mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    r->own_results = ep->in.values;
    mk_open_round(call, ep, 0);
    mk_step(call, ep, MK_ADDRESS_SLOTS | MK_CLEAR_SUMS);
    mk_act(call, ep, MK_SIGNAL(MK_WEIGHTS_SENT));
    send_tags(call, ep);
    mk_start_transfers(call, ep);
    mk_finish_transfers(call, ep);
    mk_act(call, ep, MK_AWAIT(MK_WEIGHTS_SENT));
    mk_step(call, ep, MK_LIST_SUMS);
    spare.values.rows = mk_min(g->inbox_rows, g->max_rows);
    const mk_matrix weights = {(char *)g->sum_weights, spare.values.rows, g->top_k, 4 * g->top_k,
                               MK_F32};
    sum_rows(call, ep, ep->in, g->top_k, weights, spare.values, &g->control->live.got[MK_COPIES]);
    mk_act(call, ep, MK_SIGNAL(MK_SUMS_READY));
}

static void start_coming_back(mk_call *call, moekit_ep *ep) {
    mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    const bool summed = r->header.form & MK_SUMMED;
    const bool in_output = ep->in.values.data == g->window + g->at.output,
               in_rows = ep->in.values.data == g->window + g->at.rows;
    const int64_t spare_start = in_output ? g->at.rows : g->at.output;
    const mk_ep_rows spare = in_window(ep, &ep->in, spare_start, g->max_rows);
    r->header.by_row = !summed && (in_output || in_rows);
    r->header.results = r->header.by_row ? ep->in.values.data - g->window : spare_start;
    mk_act(call, ep, MK_BEGIN);
    if (summed) {
        sum_per_rank(call, ep, spare);
    } else {
        if (!r->header.by_row && !ep->in.scales.blocks) r->own_results = ep->in.values;
        if (ep->sends_messages || !(r->header.by_row || (g->ranks == 1 && r->own_results.data))) {
            mk_step(call, ep, MK_LIST_RESULTS);
            fetch_rows(call, ep, ep->in, spare, &g->control->live.got[MK_SLOTS]);
        }
        /* Without messages, nothing needs the other ranks before the wait. */
        if (ep->sends_messages) {
            mk_open_round(call, ep, 0);
        } else {
            mk_act(call, ep, MK_POST);
        }
    }
    mk_add_transfers(call, ep, summed ? MK_COPIES : MK_SLOTS, true, spare.values.data,
                     g->window + g->at.inbox, r->stride);
    mk_start_transfers(call, ep);
}

static void finish_coming_back(mk_call *call, moekit_ep *ep) {
    const mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    const bool summed = r->header.form & MK_SUMMED, dots = r->header.kind == MK_RETURN_DOTS;
    mk_finish_transfers(call, ep);
    if (summed) mk_act(call, ep, MK_AWAIT(MK_SUMS_READY));
    if (!summed && !ep->sends_messages) mk_act(call, ep, MK_MEET);
    mk_step(call, ep, MK_FIND_RESULTS);
    mk_ep_rows model = in_window(ep, &ep->in, g->at.inbox, g->inbox_rows);
    /* Their alignment counts too. */
    if (!summed && r->own_results.data) model.values = r->own_results;
    sum_rows(call, ep, model, dots ? 1 : g->top_k, summed ? (mk_matrix){0} : r->weights,
             ep->out.values, dots ? &g->control->live.slots : &g->control->live.tokens);
    ep->round.output = (mk_matrices){ep->out.values, 1, 0};
    mk_act(call, ep, MK_SIGNAL(MK_DONE) | MK_SPOIL);
}

static bool comes_back(const moekit_ep *ep) {
    return ep->round.header.kind == MK_COMBINE || ep->round.header.kind == MK_RETURN_DOTS;
}

void mk_start_round(mk_call *call, moekit_ep *ep) {
    (comes_back(ep) ? start_coming_back : start_going_out)(call, ep);
}

void mk_finish_round(mk_call *call, moekit_ep *ep) {
    ep->deferred = false;
    (comes_back(ep) ? finish_coming_back : finish_going_out)(call, ep);
    mk_flush(call, ep);
}

void mk_spoil_if_abandoned(mk_call *call, moekit_ep *ep, mk_matrices output) {
    if (call->status || mk_tells_host(ep) || !output.first.data) return;
    ep->round = (mk_round){.group = ep->shape.group, .output = output};
    mk_act(call, ep, MK_SPOIL);
    mk_flush(call, ep);
}

void mk_announce(mk_call *call, moekit_ep *ep, mk_header header) {
    ep->round = (mk_round){.group = ep->shape.group, .header = header};
    mk_act(call, ep, MK_BEGIN);
    mk_open_round(call, ep, MK_SIGNAL(MK_DONE));
    mk_flush(call, ep);
}

void mk_await_readers(mk_call *call, moekit_ep *ep) {
    ep->round = (mk_round){.group = ep->shape.group, .header = {.kind = MK_CLOSE}};
    mk_act(call, ep, MK_BEGIN);
    mk_flush(call, ep);
}

void mk_return_dots(mk_call *call, moekit_ep *ep, mk_matrix grad_weights) {
    mk_round *r = &ep->round;
    r->header = (mk_header){.kind = MK_RETURN_DOTS};
    r->continues = true;
    r->stride = sizeof(float);
    r->ids = r->weights = r->own_results = (mk_matrix){0};
    ep->in = (mk_ep_rows){.values = {(char *)r->group.dots, r->row_count, 1, 4, MK_F32}};
    ep->out = (mk_ep_rows){
        .values = {grad_weights.data, grad_weights.rows * grad_weights.cols, 1, 4, MK_F32}};
    mk_start_round(call, ep);
    mk_finish_round(call, ep);
}

/* Each row of the gradient has arrived unweighted. It is multiplied with its row and scaled in
 * place, as by a combine_backward with one slot a token, and the products go home as rows of one.
 */
void mk_differentiate(mk_call *call, moekit_ep *ep, mk_matrix rows, mk_matrix grad_weights) {
    mk_round *r = &ep->round;
    const mk_ep_group *g = &r->group;
    const int32_t count = r->row_count;
    const mk_matrix dots = {(char *)g->dots, count, 1, 4, MK_F32};
    mk_combine_backward_args args = {
        .grad_y = ep->out.values,
        .rows = rows,
        .grad_rows = ep->out.values,
        .weights = {(char *)g->row_weights, count, 1, 4, MK_F32},
        .grad_weights = dots,
        .places = {{(char *)g->from, count, 1, 4, MK_I32}, g->zeros, count}};
    mk_step(call, ep, MK_PAIR_ROWS);
    const mk_kernels *kernels = kernels_for(call, ep, &rows);
    if (kernels && count) kernels->combine_backward(call, &args);
    mk_return_dots(call, ep, grad_weights);
}
