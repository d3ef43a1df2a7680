/* A whole layer as two branches. The shared expert is one with a single expert, and its gate is
 * that branch's router. Every step is another operation, so a back end needs nothing for it. */
#ifndef MK_OPS_LAYER_H
#define MK_OPS_LAYER_H

#include "ops/nested.h"

typedef struct {
    const moekit_tensor *gate_up, *down;         /* null if there is no such branch */
    const moekit_tensor *router, *bias;          /* [1, E, H] and [1, E]; each may be null */
    const moekit_tensor *logits, *ids, *weights; /* the caller's, or in the workspace */
    moekit_route_options route;
    moekit_ffn_options options;
    int64_t experts, top_k;
    mk_type logit_type;
    mk_view views[5];
} mk_branch;

typedef struct {
    mk_call *call;
    moekit_context context; /* of the steps */
    mk_caller caller;
    const mk_kernels *kernels; /* null in a rehearsal */
    const moekit_tensor *x;
    mk_matrix tokens;
    mk_branch routed, shared;
    /* In the workspace. A plan of one expert gives rows that count up. */
    mk_matrix counts, offsets, unused_offsets, rows, slots;
    mk_matrix wide;  /* x, and then its gradient, in float32 */
    mk_matrix extra; /* like x: the shared expert's result, or a term of x's gradient */
    mk_matrix grad_weights, grad_logits;
} mk_moe;

void mk_check_moe(mk_moe *moe, const moekit_tensor *x, const moekit_tensor *router,
                  const moekit_tensor *gate_up, const moekit_tensor *down, int64_t top_k,
                  const moekit_layer_options *options, moekit_direction direction);
/* A matrix [E, H] as a stack of one, or a vector [E] as a row. Null stays null. */
const moekit_tensor *mk_check_router(mk_call *call, const char *name, const moekit_tensor *router,
                                     unsigned spec, int64_t experts, int64_t hidden, mk_view *view);
const moekit_tensor *mk_check_router_bias(mk_call *call, const char *name,
                                          const moekit_tensor *bias, unsigned spec, int64_t experts,
                                          mk_view *view);

/* Divides the workspace, rehearses the steps, and then runs them. */
moekit_status mk_run_moe(mk_moe *moe, moekit_direction direction,
                         void (*steps)(mk_moe *, const void *), const void *argument);

/* target = start + source, for any two float types if there is no start. */
void mk_add_rows(const mk_moe *moe, mk_matrix start, mk_matrix source, mk_matrix target);
/* What the branch's router multiplies: x, or x in float32. */
const moekit_tensor *mk_router_input(const mk_moe *moe, const mk_branch *branch, mk_view *view);
/* Writes the branch's logits, ids and weights. Returns the ids to hand on. */
const moekit_tensor *mk_route_branch(const mk_moe *moe, const mk_branch *branch, mk_view *view);

#endif
