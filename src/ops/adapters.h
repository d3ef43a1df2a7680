/* Low-rank adapters: their checks, and the steps that a layer's two passes share.
 *
 *     forward    u = scale * a x       the product gains b u
 *     backward   v = scale * b' g      the product gains a' v
 *                gradient of a = the sum of v x',  gradient of b = the sum of g u'
 */
#ifndef MK_OPS_ADAPTERS_H
#define MK_OPS_ADAPTERS_H

#include "core/factors.h"
#include "ops/grouped.h"

/* Both have the scale. Without an adapter, their rank is 0. */
typedef struct {
    mk_factor a, b;
    mk_matrix kept; /* optional: each slot's u, in the last columns of the preactivation */
} mk_adapter;

/* Each is optional, and has the rank as its outputs. */
typedef struct {
    mk_weights a, b;
} mk_adapter_gradients;

typedef struct {
    const char *adapter, *a, *b, *scale, *grad_a, *grad_b;
} mk_adapter_names;

extern const mk_adapter_names MK_GATE_UP_LORA, MK_DOWN_LORA;

mk_adapter mk_check_adapter(mk_call *call, const mk_adapter_names *names, const moekit_lora *given,
                            int64_t experts, int64_t outputs, int64_t inputs);
mk_adapter_gradients mk_check_adapter_gradients(mk_call *call, const mk_adapter_names *names,
                                                const mk_adapter *adapter, int64_t experts,
                                                const moekit_tensor *a, const moekit_tensor *b);
void mk_add_adapter_needs(mk_needs *needs, const mk_adapter *adapter, mk_type type);

/* Factors take turns in one buffer. So do the u, and the v. */
typedef struct {
    mk_call *call;
    const mk_kernels *kernels;
    const mk_workspace *workspace;
    mk_groups *piece;
    mk_type type;
    bool batch_invariant;
} mk_adapter_steps;

/* These give u. The second takes it from `kept`, times the slots' weights if there are any. */
mk_matrix mk_project_inputs(const mk_adapter_steps *steps, const mk_adapter *adapter,
                            mk_rows inputs);
mk_matrix mk_recall_projection(const mk_adapter_steps *steps, const mk_adapter *adapter,
                               mk_matrix plan_rows, mk_matrix weights);
bool mk_can_recall(const mk_adapter *adapter, mk_matrix weights);
/* `kept` has a row for each slot of the places. */
void mk_keep_projection(const mk_adapter_steps *steps, mk_matrix u, mk_places places,
                        mk_matrix kept);
/* Gives v. With u, it sums the gradient of b too. */
mk_matrix mk_project_gradient(const mk_adapter_steps *steps, const mk_adapter *adapter,
                              mk_rows incoming, const mk_matrix *u, const mk_weights *of_b);
/* The term that multiplies a projection by the other factor. */
mk_term mk_term_of(const mk_adapter_steps *steps, mk_matrix projection, const mk_factor *other);
/* Sums a projection's outer products with the rows that the other factor has its length from. */
void mk_sum_factor_gradient(const mk_adapter_steps *steps, mk_matrix projection, mk_rows rows,
                            const mk_weights *gradient);

#endif
