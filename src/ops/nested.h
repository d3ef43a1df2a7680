/* For operations that are made of others: tensors to hand them, and a share of the workspace. */
#ifndef MK_OPS_NESTED_H
#define MK_OPS_NESTED_H

#include "ops/steps.h"

/* It points into itself, so it is filled where it stays. */
typedef struct {
    moekit_tensor tensor;
    int64_t shape[3], strides[3];
} mk_view;

static inline const moekit_tensor *mk_view_matrix(mk_view *view, moekit_device device,
                                                  mk_matrix m) {
    *view = (mk_view){{m.data, device, 2, mk_dtype(m.type), view->shape, view->strides, 0},
                      {m.rows, m.cols},
                      {m.stride / mk_size(m.type), 1}};
    return &view->tensor;
}

/* Ids or offsets that pass the CPU's check of their values, for a rehearsal, in which no kernel
 * reads them. */
static inline mk_matrix mk_harmless_ids(int64_t tokens, int64_t top_k) {
    static const int32_t ZEROS[MOEKIT_MAX_EXPERTS + 1];
    return (mk_matrix){(char *)ZEROS, tokens, top_k, 0, MK_I32};
}

/* Buffers at a workspace's start. Without a `base`, this only adds up their sizes. */
typedef struct {
    char *base;
    int64_t used;
} mk_arena;

static inline mk_matrix mk_take_matrix(mk_arena *arena, int64_t rows, int64_t cols, mk_type type) {
    const mk_matrix m = {arena->base ? arena->base + arena->used : NULL, rows, cols,
                         cols * mk_size(type), type};
    arena->used += mk_round_up(rows * m.stride, 128);
    return m;
}

/* Checks that the workspace has `own` bytes and returns them. `rest` gets what follows. */
static inline mk_arena mk_split_workspace(mk_call *call, int64_t own, moekit_context *rest) {
    char *base = mk_check_workspace(call, (size_t)own);
    *rest = call->context;
    rest->size = sizeof *rest;
    if (call->status || !base) return (mk_arena){0};
    rest->workspace = base + own;
    rest->workspace_size -= (size_t)own;
    return (mk_arena){base, 0};
}

static inline size_t mk_budget_after(size_t budget, int64_t own) {
    return budget > (size_t)own ? budget - (size_t)own : 0;
}

static inline size_t mk_larger(size_t a, size_t b) { return a > b ? a : b; }

/* Makes another operation's call, unless this one has failed. */
#define MK_NESTED(call, operation) ((call)->status = (call)->status ? (call)->status : (operation))

#endif
