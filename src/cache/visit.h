/* How a layer's sequence in src/ops meets the cache. It runs as ever, on kernels that the cache
 * lends it: their products find the experts, and take in the workers' rows. */
#ifndef MK_CACHE_VISIT_H
#define MK_CACHE_VISIT_H

#include "cache/turn.h"
#include "ops/ffn.h"

typedef struct {
    moekit_cache *cache; /* null without one */
    const struct mk_cached_layer *cached, *next;
    moekit_direction direction, next_direction;
    const mk_kernels *own;
    mk_kernels lent;
    const char *gate_up, *down; /* by which products are known */
    int64_t waves;              /* so far */
    int buffer;                 /* of the next one */
    mk_weights landed_down;
    mk_landing landing;
    bool has_decided, holds_turn;
    mk_turn turn;
} mk_visit;

/* Finds the layer among the cache's, if it has one. */
void mk_check_cached_layer(mk_call *call, mk_layer *layer, const moekit_tensor *gate_up,
                           const moekit_tensor *down);

/* Returns the kernels to run a checked layer on, and changes its ids, matrices and biases to what
 * those read. Without a cache, it returns the same kernels. */
const mk_kernels *mk_enter_cache(mk_visit *visit, mk_call *call, const mk_kernels *kernels,
                                 mk_layer *layer, const mk_workspace *workspace,
                                 moekit_direction direction);
void mk_leave_cache(mk_visit *visit, mk_call *call);

/* waves.c */

/* Notes the wave that came ahead for this turn, and the one that it will fetch for the next. */
void mk_plan_waves(mk_visit *visit, bool may_run_on);
void mk_product_in_waves(mk_visit *visit, mk_call *call, const mk_product *p);
void mk_end_waves(mk_visit *visit, mk_call *call);

/* costs.c */

/* Whether the link brings an expert's second matrix sooner than the workers would run all of it. */
bool mk_splitting_pays(const moekit_cache *cache, const struct mk_cached_layer *layer);
mk_costs mk_costs_of(const moekit_cache *cache, const mk_layer *layer, const mk_turn *turn);

#endif
