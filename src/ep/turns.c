/* Whose turn it is, and what a failure does to the group. */
#include "ep/group.h"

bool mk_enter(mk_call *call, moekit_ep *ep) {
    if (!ep) mk_fail(call, MOEKIT_ERROR_VALUE, "ep: expected a group, got null");
    if (!ep || call->status) return false;
    call->device = ep->engine.device;
    call->first_tensor = "the group's windows";
    if (ep->failure)
        mk_fail(call, ep->failure, "the group can only be closed, after this error: %s",
                ep->failure_message);
    return !call->status;
}

/* Each rank would learn of a fault on the GPU at a different call, so they cannot stay in step. */
static bool enter_after_earlier_work(mk_call *call, moekit_ep *ep) {
    if (!mk_enter(call, ep)) return false;
    mk_report_fault(call, ep);
    if (call->status) mk_break_group(call, ep);
    return !call->status;
}

void mk_reset_round(moekit_ep *ep, mk_kind kind) {
    ep->round = (mk_round){.group = ep->shape.group,
                           .header = {.kind = (int32_t)kind},
                           .stride = ep->shape.hidden * mk_size(ep->shape.type)};
    ep->in = ep->out = (mk_ep_rows){0};
    ep->start = (mk_matrix){0};
}

bool mk_take_turn(mk_call *call, moekit_ep *ep, mk_kind kind) {
    /* A wrong context is refused like any argument, unless refusing needs its stream. */
    const moekit_status of_context = ep && mk_on_cpu(ep) ? call->status : MOEKIT_OK;
    if (of_context) call->status = MOEKIT_OK;
    if (!enter_after_earlier_work(call, ep) || !ep) return false;
    const bool keeps_loan = kind == MK_COMBINE || kind == MK_REFUSE;
    if (ep->deferred)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a wait for the %s that was started",
                mk_kind_name(kind), mk_kind_name(ep->round.header.kind));
    if (ep->loan && !keeps_loan && !ep->loan_may_lapse)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected the combine of the rows that are borrowed",
                mk_kind_name(kind));
    if (ep->sends_messages && ep->runner->refuse_capture) ep->runner->refuse_capture(call);
    if (call->status) return false;
    if (!keeps_loan) ep->loan = NULL;
    mk_reset_round(ep, kind);
    call->status = of_context;
    return true;
}

moekit_status mk_leave(const mk_call *call, moekit_ep *ep) {
    if (call->status >= MOEKIT_ERROR_NO_GPU) mk_break_group(call, ep);
    ep->loan_may_lapse = ep->loan && call->status;
    return call->status;
}

moekit_status mk_refuse(const mk_call *call, moekit_ep *ep) {
    if (call->status == MOEKIT_ERROR_LAYOUT) return call->status;
    mk_call telling = *call;
    telling.status = MOEKIT_OK;
    mk_header header = ep->round.header;
    if (!header.refusal) header.refusal = MK_BAD_ARGUMENTS;
    mk_announce(&telling, ep, header);
    return mk_leave(telling.status ? &telling : call, ep);
}

moekit_status mk_run_round(mk_call *call, moekit_ep *ep, bool defer) {
    mk_start_round(call, ep);
    if (defer) {
        ep->deferred = mk_flush(call, ep);
    } else {
        mk_finish_round(call, ep);
    }
    return mk_leave(call, ep);
}

moekit_status moekit_ep_refuse(moekit_ep *ep, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_REFUSE)) return call.status;
    const moekit_status status = mk_refuse(&call, ep);
    ep->loan_may_lapse = ep->loan != NULL;
    return status;
}

moekit_status moekit_ep_barrier(moekit_ep *ep, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_BARRIER)) return call.status;
    if (call.status) return mk_refuse(&call, ep);
    mk_announce(&call, ep, ep->round.header);
    return mk_leave(&call, ep);
}

moekit_status moekit_ep_wait(moekit_ep *ep, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_enter(&call, ep) || !ep->deferred) return call.status;
    mk_finish_round(&call, ep);
    return mk_leave(&call, ep);
}

moekit_status moekit_ep_check(moekit_ep *ep, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_enter(&call, ep)) return call.status;
    call.status = moekit_synchronize(call.device, context);
    /* A dispatch that was abandoned has lent nothing. */
    if (ep->shape.group.fault->code && ep->shape.group.fault->kind == MK_DISPATCH) ep->loan = NULL;
    mk_report_fault(&call, ep);
    return call.status ? mk_leave(&call, ep) : MOEKIT_OK;
}
