#include "core/call.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[320];

const char *moekit_last_error(void) { return message; }

const char *moekit_version(void) { return MOEKIT_VERSION; }

void mk_fail(mk_call *call, moekit_status status, const char *format, ...) {
    if (call->status) return;
    call->status = status;
    va_list values;
    va_start(values, format);
    vsnprintf(message, sizeof message, format, values);
    va_end(values);
}

void mk_begin_named(mk_call *call, const moekit_context *context, const char *operation) {
    call->operation = operation;
    call->status = MOEKIT_OK;
    call->device = (moekit_device){0, 0};
    call->shapes_only = call->checks_only = false;
    call->span_count = 0;
    mk_read_struct(call, "context", context, &call->context, sizeof call->context);
}

void mk_read_struct(mk_call *call, const char *name, const void *given, void *known, size_t size) {
    enum { LARGEST_STRUCT = 4096 };
    memset(known, 0, size);
    if (!given) return;
    size_t given_size = *(const size_t *)given;
    if (given_size < sizeof(size_t) || given_size > LARGEST_STRUCT || given_size % sizeof(size_t)) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s.size: expected the struct's size (%zu), got %zu",
                name, size, given_size);
        return;
    }
    memcpy(known, given, given_size < size ? given_size : size);
    for (size_t i = size; i < given_size; i++) {
        if (((const char *)given)[i]) {
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "%s: byte %zu is set, but moekit " MOEKIT_VERSION " knows only the first %zu",
                    name, i, size);
        }
    }
}

void mk_check_finite(mk_call *call, const char *name, float value) {
    if (!isfinite(value))
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a finite number, got %g", name, value);
}

void mk_check_range(mk_call *call, const char *name, int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most) return;
    if (most == INT64_MAX) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected at least %" PRId64 ", got %" PRId64, name,
                least, value);
    } else {
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected %" PRId64 " to %" PRId64 ", got %" PRId64,
                name, least, most, value);
    }
}

void mk_check_limit(mk_call *call, const char *name, const char *what, int64_t value, int64_t least,
                    int64_t limit) {
    if (value >= least && value <= limit) return;
    mk_fail(call, value < least ? MOEKIT_ERROR_VALUE : MOEKIT_ERROR_LIMIT,
            "%s: expected %" PRId64 " to %" PRId64 " %s, got %" PRId64, name, least, limit, what,
            value);
}

static bool overlap(const mk_span *a, const mk_span *b) {
    if (a->end <= b->begin || b->end <= a->begin) return false;
    if (a->step != b->step || a->step == 0) return true;
    /* Different columns of one wider matrix interleave without touching. */
    const mk_span *first = a->begin < b->begin ? a : b, *second = first == a ? b : a;
    uintptr_t shift = (second->begin - first->begin) % a->step;
    return shift < first->run || shift + second->run > a->step;
}

static bool in_place(const mk_span *a, const mk_span *b) {
    return a->in_place && a->in_place == b->in_place && a->begin == b->begin && a->end == b->end;
}

void mk_check_span(mk_call *call, mk_span span) {
    for (int i = 0; i < call->span_count; i++) {
        const mk_span *other = &call->spans[i];
        if ((span.written || other->written) && overlap(&span, other) && !in_place(&span, other)) {
            mk_fail(call, MOEKIT_ERROR_VALUE, "%s: overlaps %s in memory", span.name, other->name);
        }
    }
    mk_check_limit(call, span.name, "tensors in one call", call->span_count + 1, 0, MK_MAX_SPANS);
    if (!call->status) call->spans[call->span_count++] = span;
}

void *mk_check_workspace(mk_call *call, size_t bytes) {
    if (bytes == 0 || call->status) return NULL;
    uintptr_t begin = (uintptr_t)call->context.workspace;
    size_t given = begin ? call->context.workspace_size : 0;
    if (given < bytes)
        mk_fail(call, MOEKIT_ERROR_VALUE, "workspace: expected at least %zu bytes, got %zu", bytes,
                given);
    if (begin % 16)
        mk_fail(call, MOEKIT_ERROR_VALUE, "workspace: expected 16-byte alignment, got %p",
                call->context.workspace);
    mk_check_span(call, (mk_span){"workspace", begin, begin + bytes, bytes, 0, true, 0});
    return call->context.workspace;
}

void mk_check_columns(mk_call *call, const char *name, int64_t tokens, int64_t slots) {
    mk_check_limit(call, name, "slots a token", slots, 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, name, "tokens", tokens, 0, MOEKIT_MAX_ROWS);
    if (!call->status)
        mk_check_limit(call, name, "slots in all", tokens * slots, 0, MOEKIT_MAX_ROWS);
}

void mk_check_slots(mk_call *call, const char *name, int64_t tokens, int64_t top_k) {
    mk_check_limit(call, name, "slots a token", top_k, 1, MOEKIT_MAX_TOP_K);
    mk_check_columns(call, name, tokens, top_k);
}

/* Branch-free, so that it vectorises: id + 1 is in [0, E + 1] for every acceptable id. */
static bool all_acceptable(mk_type type, const char *ids, int64_t count, int64_t experts) {
    uint32_t bad = 0;
    if (type == MK_I32) {
        for (int64_t i = 0; i < count; i++)
            bad |= ((const uint32_t *)ids)[i] + 1 > (uint32_t)experts + 1;
    } else {
        for (int64_t i = 0; i < count; i++)
            bad |= ((const uint64_t *)ids)[i] + 1 > (uint64_t)experts + 1;
    }
    return !bad;
}

void mk_check_ids(mk_call *call, const char *name, const mk_matrix *ids, int64_t experts) {
    if (call->status || call->device.type != MOEKIT_CPU || !ids->data) return;
    bool contiguous = ids->stride == mk_row_bytes(ids);
    if (contiguous && all_acceptable(ids->type, ids->data, ids->rows * ids->cols, experts)) return;
    for (int64_t token = 0; token < ids->rows; token++) {
        for (int64_t slot = 0; slot < ids->cols; slot++) {
            int64_t id = mk_get_int(ids, token, slot);
            if (mk_expert(id, experts) != MK_INVALID_EXPERT) continue;
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "%s: expected ids from -1 to %" PRId64 ", got %" PRId64 " at token %" PRId64
                    ", slot %" PRId64,
                    name, experts, id, token, slot);
            return;
        }
    }
}

void mk_check_counts(mk_call *call, const mk_matrix *counts) {
    if (call->status || call->device.type != MOEKIT_CPU || !counts->data) return;
    for (int64_t row = 0; row < counts->rows; row++) {
        for (int64_t expert = 0; expert < counts->cols; expert++) {
            const int64_t count = mk_get_int(counts, row, expert);
            if (count >= 0) continue;
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "counts: expected at least 0, got %" PRId64 " for expert %" PRId64, count,
                    expert);
            return;
        }
    }
}
