/* The host's side of a round: running actions and steps in order, and sending messages. */
#include <stdio.h>

#include "ep/group.h"

bool mk_flush(mk_call *call, moekit_ep *ep) {
    if (ep->due) ep->runner->act(call, &ep->round, ep->due);
    ep->due = 0;
    if (mk_on_cpu(ep)) mk_report_fault(call, ep);
    return !call->status;
}

void mk_act(mk_call *call, moekit_ep *ep, unsigned actions) {
    unsigned first = actions & -actions;
    if (ep->due >= first) mk_flush(call, ep);
    ep->due |= actions;
}

void mk_step(mk_call *call, moekit_ep *ep, unsigned steps) {
    const mk_round *r = &ep->round;
    const unsigned by_own_slot = MK_MAKE_KEYS | MK_ROUTE_SLOTS | MK_ADDRESS_SLOTS | MK_FIND_RESULTS;
    int64_t items = (int64_t)r->tokens * r->group.top_k;
    if (steps & ~by_own_slot) items = mk_max(items, r->group.max_rows);
    if (mk_flush(call, ep) && items) ep->runner->step(call, r, steps, items);
}

static void add_transfer(moekit_ep *ep, int64_t peer, const void *send, int64_t send_bytes,
                         void *receive, int64_t receive_bytes) {
    if (send_bytes || receive_bytes)
        ep->transfers[ep->transfer_count++] =
            (moekit_transfer){peer, send, (size_t)send_bytes, receive, (size_t)receive_bytes};
}

void mk_add_transfers(mk_call *call, moekit_ep *ep, int measure, bool back, const void *send,
                      void *receive, int64_t item_bytes) {
    for (int peer = 0; ep->sends_messages && !call->status && peer < ep->engine.ranks; peer++) {
        if (ep->windows[peer]) continue;
        mk_traffic t = ep->traffic[peer * MK_MEASURES + measure];
        if (back) t = (mk_traffic){t.got_start, t.got, t.sent_start, t.sent, 0};
        add_transfer(ep, peer, (const char *)send + t.sent_start * item_bytes, t.sent * item_bytes,
                     (char *)receive + t.got_start * item_bytes, t.got * item_bytes);
    }
}

void mk_start_transfers(mk_call *call, moekit_ep *ep) {
    const mk_ep_group *g = &ep->shape.group;
    if (!ep->sends_messages) return;
    /* NCCL cannot tell which peer is late, so each sends its flag after its messages. */
    for (int peer = 0; !mk_on_cpu(ep) && peer < g->ranks; peer++) {
        if (!ep->windows[peer])
            add_transfer(ep, peer, &g->control->stamp, sizeof(uint64_t),
                         mk_flag(g, g->window, peer), sizeof(uint64_t));
    }
    if (!mk_flush(call, ep)) ep->transfer_count = 0;
    if (!ep->transfer_count) return;
    const char *complaint =
        ep->engine.start(ep->engine.state, ep->transfers, ep->transfer_count, call->context.stream);
    if (complaint)
        mk_fail(call, MOEKIT_ERROR_ENGINE, "%s: starting messages: %s",
                mk_kind_name(ep->round.header.kind), complaint);
}

/* Lists the message peers whose flags are behind this rank's. */
static void name_laggards(mk_call *call, const moekit_ep *ep, char *names, size_t size) {
    const mk_ep_group *g = &ep->shape.group;
    uint64_t stamp = 0, flag = 0;
    ep->runner->copy(call, &stamp, &g->control->stamp, sizeof stamp, false);
    names[0] = 0;
    for (int peer = 0; peer < g->ranks; peer++) {
        if (ep->windows[peer]) continue;
        ep->runner->copy(call, &flag, mk_flag(g, g->window, peer), sizeof flag, false);
        size_t used = strlen(names);
        if (flag < stamp)
            snprintf(names + used, size - used, "%srank %d", used ? " or " : "", peer);
    }
    if (!names[0]) snprintf(names, size, "its own messages to be taken");
}

void mk_finish_transfers(mk_call *call, moekit_ep *ep) {
    const mk_ep_group *g = &ep->shape.group;
    const bool started = ep->transfer_count && !call->status;
    ep->transfer_count = 0;
    if (!started) return;
    const int32_t nobody = -2;
    int32_t late = nobody;
    const char *name = mk_kind_name(ep->round.header.kind);
    const char *complaint =
        ep->engine.finish(ep->engine.state, (double)g->timeout_ns * 1e-9, &late);
    if (!complaint) return;
    char names[96];
    snprintf(names, sizeof names, "rank %d", late);
    if (late == -1) name_laggards(call, ep, names, sizeof names);
    if (late == nobody)
        mk_fail(call, MOEKIT_ERROR_ENGINE, "%s: waiting for messages: %s", name, complaint);
    mk_fail(call, MOEKIT_ERROR_TIMEOUT, "%s: rank %d waited up to %g s for %s: %s", name, g->rank,
            (double)g->timeout_ns * 1e-9, names, complaint);
}

void mk_open_round(mk_call *call, moekit_ep *ep, unsigned then) {
    const mk_ep_group *g = &ep->shape.group;
    mk_act(call, ep, MK_POST);
    for (int peer = 0; ep->sends_messages && peer < g->ranks; peer++) {
        if (!ep->windows[peer])
            add_transfer(ep, peer, mk_header_of(g, g->window, g->rank), g->header_bytes,
                         mk_header_of(g, g->window, peer), g->header_bytes);
    }
    mk_start_transfers(call, ep);
    mk_finish_transfers(call, ep);
    mk_act(call, ep, MK_MEET | then);
    if (!ep->sends_messages || !mk_flush(call, ep)) return;
    /* The sizes of messages must be on the host. */
    if (ep->round.route)
        ep->runner->copy(call, ep->traffic, mk_traffic_with(&ep->round, 0),
                         sizeof *ep->traffic * MK_MEASURES * (size_t)g->ranks, true);
    mk_report_fault(call, ep);
}

int32_t mk_largest_value(mk_call *call, moekit_ep *ep) {
    const mk_ep_group *g = &ep->shape.group;
    const char *headers = g->window + g->at.headers;
    int32_t largest = 0;
    if (!mk_flush(call, ep)) return 0;
    if (ep->headers) {
        ep->runner->copy(call, ep->headers, headers, (size_t)g->ranks * (size_t)g->header_bytes,
                         true);
        headers = ep->headers;
    }
    for (int64_t peer = 0; peer < g->ranks; peer++)
        largest = (int32_t)mk_max(largest,
                                  ((const mk_header *)(headers + peer * g->header_bytes))->value);
    return largest;
}
