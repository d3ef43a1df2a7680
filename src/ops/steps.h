/* The operations that others are made of. Each is the public one, which it is named after, and can
 * also end after its checks. So a sequence of them can be refused before any has written. */
#ifndef MK_OPS_STEPS_H
#define MK_OPS_STEPS_H

#include "ops/ops.h"

typedef struct {
    const moekit_context *context;
    bool checks_only;
} mk_caller;

static inline void mk_begin_for(mk_call *call, mk_caller caller, const char *operation) {
    mk_begin_named(call, caller.context, operation);
    call->checks_only = caller.checks_only;
}

/* All zeros is the whole operation. */
typedef struct {
    int64_t first_row;
    bool keeps_unused; /* rows of no expert are left alone */
} mk_experts_part;

moekit_status mk_route(const moekit_tensor *logits, int64_t top_k,
                       const moekit_route_options *options, const moekit_tensor *ids,
                       const moekit_tensor *weights, mk_caller caller);
moekit_status mk_route_backward(const moekit_tensor *grad_weights, const moekit_tensor *logits,
                                const moekit_tensor *ids, const moekit_route_options *options,
                                const moekit_tensor *grad_logits, mk_caller caller);
moekit_status mk_grouped_mm(const moekit_tensor *rows, const moekit_tensor *matrices,
                            const moekit_tensor *offsets, const moekit_grouped_mm_options *options,
                            const moekit_tensor *out, mk_caller caller);
moekit_status mk_grouped_mm_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                                     const moekit_tensor *matrices, const moekit_tensor *offsets,
                                     const moekit_grouped_mm_options *options,
                                     const moekit_tensor *grad_rows,
                                     const moekit_tensor *grad_matrices,
                                     const moekit_tensor *grad_bias, mk_caller caller);
moekit_status mk_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                            const moekit_tensor *weights, const moekit_tensor *gate_up,
                            const moekit_tensor *down, const moekit_ffn_options *options,
                            const moekit_tensor *y, mk_caller caller);
moekit_status mk_expert_ffn_backward(const moekit_tensor *grad_y, const moekit_tensor *x,
                                     const moekit_tensor *ids, const moekit_tensor *weights,
                                     const moekit_tensor *gate_up, const moekit_tensor *down,
                                     const moekit_ffn_options *options,
                                     const moekit_ffn_gradients *gradients, mk_caller caller);
moekit_status mk_experts(mk_experts_part part, const moekit_tensor *rows,
                         const moekit_tensor *offsets, const moekit_tensor *gate_up,
                         const moekit_tensor *down, const moekit_ffn_options *options,
                         const moekit_tensor *out, mk_caller caller);
moekit_status mk_experts_backward(const moekit_tensor *grad_out, const moekit_tensor *rows,
                                  const moekit_tensor *offsets, const moekit_tensor *gate_up,
                                  const moekit_tensor *down, const moekit_ffn_options *options,
                                  const moekit_ffn_gradients *gradients, mk_caller caller);

#endif
