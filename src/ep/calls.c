/* Dispatch, combine and their kin: from their arguments to a round. */
#include <inttypes.h>

#include "ep/group.h"

enum { HANDLE_INPUT = MK_TYPE(MK_I32) | MK_CONTIGUOUS, HANDLE_OUTPUT = HANDLE_INPUT | MK_OUTPUT };

static void check_tokens(mk_call *call, moekit_ep *ep, const char *name, int64_t tokens) {
    mk_round *r = &ep->round;
    r->tokens = (int32_t)mk_min(tokens, INT32_MAX);
    if (call->status || tokens <= r->group.max_tokens) return;
    r->header.refusal = MK_TOO_MANY_TOKENS;
    r->header.value = r->tokens;
    mk_fail(call, MOEKIT_ERROR_LIMIT, "%s: rank %d has %" PRId64 " tokens, but max_tokens is %d",
            name, r->group.rank, tokens, r->group.max_tokens);
}

static void check_ids(mk_call *call, moekit_ep *ep, const moekit_tensor *ids) {
    ep->round.ids = mk_check_matrix(call, "ids", ids, MK_INTS, MK_ANY, ep->shape.group.top_k);
    check_tokens(call, ep, "ids", ep->round.ids.rows);
    mk_check_ids(call, "ids", &ep->round.ids, ep->shape.group.experts);
}

static void check_handle(mk_call *call, moekit_ep *ep, const moekit_ep_handle *handle) {
    mk_round *r = &ep->round;
    const int64_t local = ep->shape.local_experts;
    const unsigned optional = HANDLE_OUTPUT | MK_OPTIONAL;
    moekit_ep_handle h;
    if (!handle) mk_fail(call, MOEKIT_ERROR_VALUE, "handle: expected a handle, got null");
    mk_read_struct(call, "handle", handle, &h, sizeof h);
    r->route =
        mk_check_ints(call, "handle.route", h.route, mk_plans(r) ? HANDLE_OUTPUT : HANDLE_INPUT,
                      mk_route_length(&r->group));
    if (!mk_plans(r)) return;
    r->counts = mk_check_ints(call, "handle.counts", h.counts, HANDLE_OUTPUT, local);
    r->offsets = mk_check_ints(call, "handle.offsets", h.offsets, HANDLE_OUTPUT, local + 1);
    r->cumulative =
        mk_check_ints(call, "handle.cumulative", h.cumulative, optional, local * r->group.ranks);
    r->invalid = mk_check_ints(call, "handle.invalid", h.invalid, optional, 1);
    r->sources = (int32_t *)mk_check_matrix(call, "handle.sources", h.sources, optional,
                                            r->group.max_rows, 3)
                     .data;
    if (h.sources && r->header.kind == MK_RESTORE)
        mk_fail(call, MOEKIT_ERROR_VALUE, "handle.sources: expected null, as sources are given");
}

/* `flags` may be MK_OUTPUT, and the formats that the scales may have. */
static mk_ep_rows check_rows(mk_call *call, const moekit_ep *ep, const char *name,
                             const moekit_tensor *values, const moekit_tensor *scales,
                             unsigned flags, int64_t count) {
    const unsigned types = scales ? MK_CODES : MK_TYPE(ep->shape.type);
    mk_ep_rows rows = {.values = mk_check_matrix(call, name, values, types | (flags & MK_OUTPUT),
                                                 count, ep->shape.hidden)};
    if (scales && ep->shape.type == MK_I32)
        mk_fail(call, MOEKIT_ERROR_DTYPE, "%s: a group for int32 rows takes no FP8", name);
    if (scales)
        rows.scales = mk_check_scales(call, name[0] == 'x' ? "x's scales" : "rows' scales", scales,
                                      flags, rows.values.rows, ep->shape.hidden);
    return rows;
}

void mk_travel_as(moekit_ep *ep, const mk_ep_rows *rows) {
    if (!rows->scales.blocks) return;
    mk_type format = rows->scales.type == MK_E8M0 ? MK_U8 : rows->scales.type;
    ep->round.header.form |= MK_FP8 | (int32_t)format * MK_SCALE_TYPE;
    ep->round.stride = ep->shape.fp8_stride;
}

static bool lies_in(const moekit_ep *ep, const mk_ep_rows *rows, int64_t start) {
    const char *data = ep->shape.group.window + start;
    const int64_t stride = ep->round.stride;
    const bool one_row = rows->values.rows == 1;
    const mk_scales *s = &rows->scales;
    if (rows->values.data != data || !(one_row || rows->values.stride == stride)) return false;
    return !s->blocks ||
           (s->data == data + ep->shape.scales_offset && (one_row || s->row_stride == stride) &&
            s->col_stride == mk_size(s->type));
}

void mk_keep_out_of_window(mk_call *call, const moekit_ep *ep, int lent) {
    const uintptr_t begin = (uintptr_t)ep->shape.group.window;
    for (int i = 0; i < call->span_count - lent; i++) {
        if (call->spans[i].end > begin &&
            call->spans[i].begin < begin + (uintptr_t)ep->shape.window_bytes)
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "%s: lies in the group's window, but is not a whole buffer on loan",
                    call->spans[i].name);
    }
}

static int tensors_in(const mk_ep_rows *rows) { return rows->scales.blocks ? 2 : 1; }

moekit_status moekit_ep_dispatch(moekit_ep *ep, const moekit_tensor *x, const moekit_tensor *ids,
                                 const moekit_ep_dispatch_options *options,
                                 const moekit_ep_handle *handle, const moekit_tensor *rows,
                                 const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_DISPATCH)) return call.status;
    mk_round *r = &ep->round;
    moekit_ep_dispatch_options o;
    mk_read_struct(&call, "options", options, &o, sizeof o);
    check_ids(&call, ep, ids);
    ep->in = check_rows(&call, ep, "x", x, o.x_scales, 0, r->tokens);
    check_handle(&call, ep, handle);
    if (o.x_scales && !o.row_scales)
        mk_fail(&call, MOEKIT_ERROR_VALUE, "rows' scales: expected a tensor, as x is FP8");
    const unsigned formats = o.x_scales ? MK_TYPE(ep->in.scales.type) : 0;
    ep->out =
        check_rows(&call, ep, "rows", rows, o.row_scales, formats | MK_OUTPUT, r->group.max_rows);
    ep->out.scales.power_of_two |= o.power_of_two != 0;
    mk_travel_as(ep, &ep->out);
    const bool borrows = lies_in(ep, &ep->out, r->group.at.rows);
    mk_keep_out_of_window(&call, ep, borrows ? tensors_in(&ep->out) : 0);
    if (call.status) return mk_refuse(&call, ep);
    r->header.form |= borrows ? MK_BORROWED : 0;
    if (mk_run_round(&call, ep, o.defer) == MOEKIT_OK && borrows) ep->loan = r->route;
    return call.status;
}

/* Sources can be judged only after the round, each rank's by itself. */
static void share_verdict(mk_call *call, moekit_ep *ep) {
    if (!call->status) {
        mk_announce(call, ep, (mk_header){.kind = MK_RESTORE});
    } else if (call->status == MOEKIT_ERROR_VALUE) {
        call->status = mk_refuse(call, ep);
    }
}

moekit_status moekit_ep_restore(moekit_ep *ep, const moekit_tensor *ids,
                                const moekit_tensor *sources, const moekit_ep_handle *handle,
                                const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_RESTORE)) return call.status;
    check_ids(&call, ep, ids);
    check_handle(&call, ep, handle);
    mk_matrix given = mk_check_matrix(&call, "sources", sources, HANDLE_INPUT, MK_ANY, 3);
    mk_keep_out_of_window(&call, ep, 0);
    if (call.status) return mk_refuse(&call, ep);
    ep->round.sources = (int32_t *)given.data;
    ep->round.row_count = (int32_t)mk_min(given.rows, ep->shape.group.max_rows);
    mk_start_round(&call, ep);
    if (!mk_flush(&call, ep)) return mk_leave(&call, ep);
    mk_finish_round(&call, ep);
    if (mk_on_cpu(ep)) share_verdict(&call, ep);
    return mk_leave(&call, ep);
}

static void check_weights(mk_call *call, moekit_ep *ep, const moekit_tensor *weights) {
    mk_round *r = &ep->round;
    r->weights = mk_check_matrix(call, "weights", weights, MK_FLOATS | MK_OPTIONAL, r->tokens,
                                 r->group.top_k);
}

moekit_status moekit_ep_combine(moekit_ep *ep, const moekit_tensor *rows,
                                const moekit_ep_handle *handle, const moekit_tensor *weights,
                                const moekit_ep_combine_options *options, const moekit_tensor *y,
                                const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_COMBINE)) return call.status;
    mk_round *r = &ep->round;
    moekit_ep_combine_options o;
    mk_read_struct(&call, "options", options, &o, sizeof o);
    check_handle(&call, ep, handle);
    if (ep->loan_may_lapse && !call.status && ep->loan != r->route) ep->loan = NULL;
    if (!call.status && ep->loan && ep->loan != r->route) {
        mk_fail(&call, MOEKIT_ERROR_VALUE, "handle: expected the one whose rows are borrowed");
        return call.status;
    }
    ep->out = check_rows(&call, ep, "y", y, NULL, MK_OUTPUT, MK_ANY);
    check_tokens(&call, ep, "y", ep->out.values.rows);
    check_weights(&call, ep, weights);
    ep->in = check_rows(&call, ep, "rows", rows, o.row_scales, 0, MK_ANY);
    if (o.row_scales && o.sum_per_rank)
        mk_fail(&call, MOEKIT_ERROR_VALUE,
                "sum_per_rank: expected rows that are not FP8; dequantise them first");
    mk_travel_as(ep, &ep->in);
    const bool lent = ep->loan && (lies_in(ep, &ep->in, r->group.at.rows) ||
                                   lies_in(ep, &ep->in, r->group.at.output));
    mk_keep_out_of_window(&call, ep, lent ? tensors_in(&ep->in) : 0);
    if (call.status) return mk_refuse(&call, ep);
    r->header.form |= o.sum_per_rank ? MK_SUMMED : 0;
    r->row_count = (int32_t)mk_min(ep->in.values.rows, r->group.max_rows);
    if (mk_run_round(&call, ep, o.defer) == MOEKIT_OK) ep->loan = NULL;
    return call.status;
}

moekit_status moekit_ep_combine_backward(moekit_ep *ep, const moekit_tensor *grad_y,
                                         const moekit_tensor *rows, const moekit_ep_handle *handle,
                                         const moekit_tensor *weights,
                                         const moekit_tensor *grad_rows,
                                         const moekit_tensor *grad_weights,
                                         const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    if (!mk_take_turn(&call, ep, MK_BACKWARD)) return call.status;
    mk_round *r = &ep->round;
    if (ep->shape.type == MK_I32)
        mk_fail(&call, MOEKIT_ERROR_DTYPE, "grad_y: int32 rows have no gradient");
    check_handle(&call, ep, handle);
    ep->in = check_rows(&call, ep, "grad_y", grad_y, NULL, 0, MK_ANY);
    check_tokens(&call, ep, "grad_y", ep->in.values.rows);
    check_weights(&call, ep, weights);
    ep->out = check_rows(&call, ep, "grad_rows", grad_rows, NULL, MK_OUTPUT, MK_ANY);
    const mk_matrix for_rows = ep->out.values;
    mk_matrix results = {0}, dots = {0};
    if (weights) {
        results = check_rows(&call, ep, "rows", rows, NULL, 0, ep->out.values.rows).values;
        dots =
            mk_check_matrix(&call, "grad_weights", grad_weights,
                            MK_TYPE(MK_F32) | MK_OUTPUT | MK_CONTIGUOUS, r->tokens, r->group.top_k);
    }
    mk_keep_out_of_window(&call, ep, 0);
    if (call.status) return mk_refuse(&call, ep);
    r->header.form |= weights ? MK_WITH_WEIGHTS : 0;
    r->row_count = (int32_t)mk_min(ep->out.values.rows, r->group.max_rows);
    if (mk_run_round(&call, ep, false) == MOEKIT_OK && weights)
        mk_differentiate(&call, ep, results, dots);
    mk_spoil_if_abandoned(&call, ep, (mk_matrices){for_rows, 1, 0});
    return mk_leave(&call, ep);
}
