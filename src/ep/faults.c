/* Putting a recorded fault into words. */
#include <stdio.h>

#include "ep/group.h"

const char *mk_kind_name(int kind) {
    static const char *const NAMES[] = {[MK_DISPATCH] = "dispatch",
                                        [MK_RESTORE] = "restore",
                                        [MK_COMBINE] = "combine",
                                        [MK_BACKWARD] = "combine_backward",
                                        [MK_RETURN_DOTS] = "combine_backward",
                                        [MK_BARRIER] = "barrier",
                                        [MK_REFUSE] = "refuse",
                                        [MK_CLOSE] = "close"};
    return mk_within(kind, MK_CLOSE + 1) ? NAMES[kind] : "an unknown call";
}

static const char *differing_option(int32_t form) {
    if (form & (MK_FOR_EXPERTS | MK_FOR_GRADIENTS))
        return "its call: dispatch, expert_ffn, or that one's backward pass";
    if (form >= MK_PIECES) return "the number of pieces, which mapped GPUs need to be given";
    if (form & (MK_NEEDS_TOKENS | MK_NEEDS_WEIGHTS)) return "which gradients it needs";
    if (form >= MK_ROW_TYPE) return "the type of x";
    if (form & MK_BORROWED) return "borrowing";
    if (form & MK_SUMMED) return "sum_per_rank";
    return form & MK_WITH_WEIGHTS ? "whether weights go out with the rows"
                                  : "FP8, or the format of its scales";
}

static void describe(mk_call *call, const mk_ep_group *g, mk_fault f) {
    static const char *const AWAITED[] = {[MK_OPENED] = "begin the call",
                                          [MK_WEIGHTS_SENT] = "send its weights",
                                          [MK_SUMS_READY] = "sum its rows",
                                          [MK_DONE] = "finish moving rows"};
    const char *name = mk_kind_name(f.kind);
    const moekit_status wrong = MOEKIT_ERROR_VALUE;
    switch (f.code) {
    case MK_LATE:
        if (g->watch->complaint)
            mk_fail(call, MOEKIT_ERROR_ENGINE, "%s: waiting for rank %d: %s", name, f.rank,
                    g->watch->complaint);
        if (g->watch->peer_has_left)
            mk_fail(call, MOEKIT_ERROR_TIMEOUT,
                    "%s: rank %d waited for rank %d, which has left the group", name, g->rank,
                    f.rank);
        mk_fail(call, MOEKIT_ERROR_TIMEOUT, "%s: rank %d waited %g s for rank %d to %s", name,
                g->rank, (double)g->timeout_ns * 1e-9, f.rank, AWAITED[f.value]);
        break;
    case MK_TOO_MANY_TOKENS:
        mk_fail(call, MOEKIT_ERROR_LIMIT, "%s: rank %d has %d tokens, but max_tokens is %d", name,
                f.rank, f.value, g->max_tokens);
        break;
    case MK_TOO_MANY_ROWS:
        mk_fail(call, MOEKIT_ERROR_LIMIT, "%s: rank %d would receive %d rows, but max_rows is %d",
                name, f.rank, f.value, g->max_rows);
        break;
    case MK_BAD_HANDLE:
        mk_fail(call, wrong,
                "%s: rank %d's handle is not from a dispatch of this group, or of another number "
                "of tokens",
                name, f.rank);
        break;
    case MK_SHORT_ROWS:
        mk_fail(call, wrong, "%s: rank %d has too few rows: its handle needs %d", name, f.rank,
                f.value);
        break;
    case MK_OTHER_KIND:
        mk_fail(call, wrong, "%s: rank %d called %s instead", name, f.rank, mk_kind_name(f.value));
        break;
    case MK_OTHER_FORM:
        mk_fail(call, wrong, "%s: rank %d differs from rank %d in %s", name, f.rank, g->rank,
                differing_option(f.value));
        break;
    case MK_OTHER_HANDLE:
        mk_fail(call, wrong, "%s: ranks %d and %d have handles of different dispatches", name,
                f.rank, g->rank);
        break;
    case MK_BAD_SOURCES:
        mk_fail(
            call, wrong,
            "sources: no row is from rank %d, token %d, slot %d, which that rank's ids send here",
            f.rank, f.value / g->top_k, f.value % g->top_k);
        break;
    default:
        mk_fail(call, wrong, "%s: rank %d refused its arguments; its own error says why", name,
                f.rank);
    }
}

void mk_report_fault(mk_call *call, moekit_ep *ep) {
    mk_fault *fault = ep->shape.group.fault;
    if (__atomic_load_n(&fault->code, __ATOMIC_ACQUIRE) <= MK_NO_FAULT) return;
    describe(call, &ep->shape.group, *fault);
    fault->code = MK_NO_FAULT;
}

void mk_mark_as_left(const moekit_ep *ep, int peer) {
    const mk_ep_group *g = &ep->shape.group;
    if (mk_on_cpu(ep) && ep->windows[peer])
        __atomic_store_n(mk_flag(g, ep->windows[peer], g->rank) + 1, 1, __ATOMIC_RELEASE);
}

void mk_break_group(const mk_call *call, moekit_ep *ep) {
    if (ep->failure) return;
    for (int peer = 0; peer < ep->engine.ranks; peer++) mk_mark_as_left(ep, peer);
    ep->failure = call->status;
    snprintf(ep->failure_message, sizeof ep->failure_message, "%s", moekit_last_error());
}
