/* Making a group from an engine, and closing it. */
#include <inttypes.h>
#include <stdlib.h>

#include "ep/group.h"

/* What ranks compare. The first is whether a rank has failed. */
static const char *const TERMS[] = {
    "status",       "window layout (are the moekit versions equal?)",
    "num_experts",  "top_k",
    "hidden",       "max_tokens",
    "align",        "dtype",
    "placement",    "max_rows",
    "window_ranks", "device"};
enum {
    TERM_COUNT = sizeof TERMS / sizeof *TERMS,
    LAYOUT = 1,
    DTYPE = 7,
    PLACEMENT = 8,
    DEVICE = 11
};

static void check_engine(mk_call *call, const char *doing, const char *complaint) {
    if (complaint) mk_fail(call, MOEKIT_ERROR_ENGINE, "%s: %s", doing, complaint);
}

static void compare_term(mk_call *call, int term, int rank, const int64_t *mine,
                         const int64_t *theirs) {
    if (mine[term] == theirs[term]) return;
    if (term == LAYOUT || term == DTYPE || term == PLACEMENT || term == DEVICE) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected the same on every rank, but rank %d differs", TERMS[term], rank);
    } else {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected the same on every rank, got %" PRId64 " here and %" PRId64
                " on rank %d",
                TERMS[term], mine[term], theirs[term], rank);
    }
}

/* Runs even after a failure, to tell the other ranks. Says whether the engine still works. */
static bool agree(mk_call *call, const moekit_engine *engine, const mk_shape *s) {
    const mk_ep_group *g = &s->group;
    const int64_t mine[TERM_COUNT] = {call->status, s->window_bytes, g->experts,
                                      g->top_k,     s->hidden,       g->max_tokens,
                                      g->align,     s->type,         (int64_t)s->placement_hash,
                                      g->max_rows,  s->window_ranks, engine->device.type};
    int64_t(*all)[TERM_COUNT] = calloc((size_t)engine->ranks, sizeof mine);
    const char *complaint =
        all ? engine->gather(engine->state, mine, all, sizeof mine) : "out of memory";
    check_engine(call, "creating a group", complaint);
    for (int rank = 0; !complaint && rank < engine->ranks; rank++) {
        if (all[rank][0])
            mk_fail(call, (moekit_status)all[rank][0],
                    "rank %d could not create its end of the group; its own error says why", rank);
    }
    /* The layout comes last, since any other difference changes it too. */
    for (int term = LAYOUT + 1; !complaint && term <= TERM_COUNT; term++) {
        for (int rank = 0; rank < engine->ranks; rank++)
            compare_term(call, term == TERM_COUNT ? LAYOUT : term, rank, mine, all[rank]);
    }
    free(all);
    return !complaint;
}

const mk_runner *mk_find_runner(mk_call *call, moekit_device device) {
    mk_check_range(call, "device.type", device.type, MOEKIT_CPU, MOEKIT_CUDA);
    call->device = device.type == MOEKIT_CPU ? (moekit_device){MOEKIT_CPU, 0} : device;
    if (!mk_backend(call)) return NULL;
#ifdef MOEKIT_WITH_CUDA
    if (device.type == MOEKIT_CUDA) return &mk_cuda_runner;
#endif
    return &mk_cpu_runner;
}

static void free_end(mk_call *call, moekit_ep *ep) {
    if (!ep) return;
    if (ep->shape.group.fault) ep->runner->free_fault(call, ep->shape.group.fault);
    free(ep->windows);
    free(ep->traffic);
    free(ep->transfers);
    free(ep->headers);
    free(ep);
}

static moekit_ep *allocate_end(mk_call *call, const moekit_engine *engine, const mk_shape *shape) {
    const mk_runner *runner = mk_find_runner(call, engine->device);
    if (!runner) return NULL;
    const size_t ranks = (size_t)engine->ranks;
    moekit_ep *ep = malloc(sizeof *ep);
    if (ep) {
        *ep = (moekit_ep){.engine = *engine,
                          .shape = *shape,
                          .runner = runner,
                          .windows = calloc(ranks, sizeof *ep->windows),
                          .traffic = calloc(ranks * MK_MEASURES, sizeof *ep->traffic),
                          .transfers =
                              calloc(ranks * MOEKIT_TRANSFERS_A_PEER, sizeof *ep->transfers)};
        ep->engine.device = call->device;
        ep->watch = (mk_watch){.poll = engine->poll, .state = engine->state};
        ep->shape.group.watch = &ep->watch;
        ep->shape.group.fault = runner->allocate_fault(call);
        if (ep->shape.group.fault) *ep->shape.group.fault = (mk_fault){0};
    }
    if (!ep || !ep->windows || !ep->traffic || !ep->transfers)
        check_engine(call, "creating a group", "out of memory");
    return ep;
}

static void open_windows(mk_call *call, moekit_ep *ep) {
    const moekit_engine *e = &ep->engine;
    const int64_t run = ep->shape.window_ranks;
    check_engine(call, "allocating a window",
                 e->open(e->state, (size_t)ep->shape.window_bytes, (void **)ep->windows));
    for (int peer = 0; peer < e->ranks; peer++) {
        if (run && peer / run != e->rank / run) ep->windows[peer] = NULL;
        if ((uintptr_t)ep->windows[peer] % MOEKIT_WINDOW_ALIGNMENT ||
            (peer == e->rank && !ep->windows[peer]))
            mk_fail(call, MOEKIT_ERROR_ENGINE, "the engine gave rank %d no aligned window", peer);
        if (ep->windows[peer]) continue;
        ep->sends_messages = true;
        if (!e->start || !e->finish)
            mk_fail(call, MOEKIT_ERROR_ENGINE,
                    "rank %d's window is not mapped, and this engine sends no messages", peer);
    }
    if (!ep->sends_messages || mk_on_cpu(ep)) return;
    ep->headers = calloc((size_t)e->ranks, (size_t)ep->shape.group.header_bytes);
    if (!ep->headers) check_engine(call, "creating a group", "out of memory");
}

static void prepare_window(mk_call *call, moekit_ep *ep) {
    if (call->status) return;
    mk_shape draft = ep->shape;
    char *image = calloc(1, (size_t)draft.prepared_bytes);
    if (!image) {
        check_engine(call, "creating a group", "out of memory");
        return;
    }
    mk_divide_window(&draft, image);
    mk_write_placement(&draft);
    memcpy(draft.group.peers, ep->windows, (size_t)draft.group.ranks * sizeof *ep->windows);
    mk_divide_window(&ep->shape, ep->windows[draft.group.rank]);
    ep->runner->copy(call, ep->shape.group.window, image, (size_t)draft.prepared_bytes, false);
    ep->shape.placement = (mk_matrix){0}; /* the caller's */
    free(image);
}

static void describe_buffers(moekit_ep *ep) {
    const mk_shape *s = &ep->shape;
    const int64_t rows = s->group.at.rows, scales = rows + s->scales_offset;
    const int64_t plain = s->hidden * mk_size(s->type), blocks = mk_ceil_div(s->hidden, MK_BLOCK);
    const struct {
        mk_type type;
        int64_t start, cols, stride;
    } parts[MK_LOANS] = {
        [MOEKIT_EP_ROWS] = {s->type, rows, s->hidden, plain},
        [MOEKIT_EP_OUTPUT] = {s->type, s->group.at.output, s->hidden, plain},
        [MOEKIT_EP_CODES] = {MK_E4M3, rows, s->hidden, s->fp8_stride},
        [MOEKIT_EP_SCALES_FLOAT32] = {MK_F32, scales, blocks, s->fp8_stride},
        [MOEKIT_EP_SCALES_UE8M0] = {MK_U8, scales, blocks, s->fp8_stride},
        [MOEKIT_EP_SCALES_PACKED] = {MK_I32, scales, mk_ceil_div(blocks, 4), s->fp8_stride}};
    for (int i = 0; i < MK_LOANS; i++) {
        int64_t *shape = ep->buffer_shapes[i], *strides = ep->buffer_strides[i];
        shape[0] = s->group.max_rows;
        shape[1] = parts[i].cols;
        strides[0] = parts[i].stride / mk_size(parts[i].type);
        strides[1] = 1;
        ep->buffers[i] = (moekit_tensor){s->group.window + parts[i].start,
                                         ep->engine.device,
                                         2,
                                         mk_dtype(parts[i].type),
                                         shape,
                                         strides,
                                         0};
    }
}

const moekit_tensor *moekit_ep_buffer(const moekit_ep *ep, int32_t which) {
    return ep && mk_within(which, MK_LOANS) ? &ep->buffers[which] : NULL;
}

moekit_status moekit_ep_create(const moekit_engine *engine, const moekit_ep_options *options,
                               moekit_ep **ep) {
    mk_call call;
    mk_begin(&call, NULL);
    moekit_engine e;
    mk_read_struct(&call, "engine", engine, &e, sizeof e);
    mk_check_limit(&call, "engine.ranks", "ranks", e.ranks, 1, MOEKIT_MAX_RANKS);
    if (!e.gather || !e.open || !e.close)
        mk_fail(&call, MOEKIT_ERROR_VALUE, "engine: expected gather, open and close functions");
    if (!e.gather || !e.open || !e.close) return call.status;
    bool together = !call.status;
    if (!ep) mk_fail(&call, MOEKIT_ERROR_VALUE, "ep: expected a pointer, got null");
    mk_shape shape = mk_check_shape(&call, options, e.rank, e.ranks);
    moekit_ep *end = allocate_end(&call, &e, &shape);
    together = together && agree(&call, &e, &shape);
    if (end && !call.status) {
        open_windows(&call, end);
        prepare_window(&call, end);
        together = agree(&call, &e, &shape); /* also keeps all ranks out of unprepared windows */
    }
    if (!ep || !end || call.status) {
        free_end(&call, end);
        e.close(e.state, together);
        return call.status;
    }
    describe_buffers(end);
    *ep = end;
    return MOEKIT_OK;
}

moekit_status moekit_ep_close(moekit_ep *ep, const moekit_context *context) {
    if (!ep) return MOEKIT_OK;
    mk_call call;
    mk_begin(&call, context);
    if (call.status) return call.status;
    call.device = ep->engine.device;
    bool together = ep->engine.closes_together && !ep->failure;
    if (!ep->failure && ep->deferred) mk_finish_round(&call, ep);
    if (together) mk_announce(&call, ep, (mk_header){.kind = MK_CLOSE});
    mk_mark_as_left(ep, ep->engine.rank);
    if (!ep->engine.closes_together && !ep->failure) mk_await_readers(&call, ep);
    /* Kernels that are still queued use the window. */
    moekit_status waited = moekit_synchronize(call.device, context);
    if (!ep->failure) mk_report_fault(&call, ep);
    ep->engine.close(ep->engine.state, together && !call.status && !waited);
    free_end(&call, ep);
    return waited ? waited : call.status;
}
