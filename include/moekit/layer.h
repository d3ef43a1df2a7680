/* A whole layer: the router's product, the choice of experts, the experts, and a shared expert. */
#ifndef MOEKIT_LAYER_H
#define MOEKIT_LAYER_H

#include "moekit/ffn.h"
#include "moekit/route.h"

/* An expert that every token goes through, with a width of its own. */
typedef struct moekit_shared_expert {
    size_t size;
    const moekit_tensor *gate_up, *down; /* as for moekit_experts, with E = 1 */
    const moekit_ffn_options *options;   /* likewise; the preactivation is [T, N] */
    /* Optional, [1, H] like a router: a token's result is multiplied by sigmoid(gate x). */
    const moekit_tensor *gate;
} moekit_shared_expert;

typedef struct moekit_layer_options {
    size_t size;
    const moekit_route_options *route;
    /* With a shared expert, `shared` must be null. `batch_invariant` holds for the whole layer. */
    const moekit_ffn_options *experts;
    const moekit_shared_expert *shared_expert;
    const moekit_tensor *router_bias; /* float [E], added to the logits */
    /* Optional outputs of a forward pass, as moekit_route takes them. A backward pass needs them.
     */
    const moekit_tensor *logits, *ids, *weights;
    /* Non-zero, or if the router's type is not x's: the logits are float32. Else they have x's. */
    int64_t float32_logits;
} moekit_layer_options;

/* The outputs of a backward pass. Each may be null, and is then not computed. */
typedef struct moekit_layer_gradients {
    size_t size;
    const moekit_tensor *x, *router, *shared_gate;       /* each like its input */
    const moekit_tensor *router_bias;                    /* float32 [E] */
    const moekit_ffn_gradients *experts, *shared_expert; /* without `x` and `weights` */
} moekit_layer_gradients;

/* Workspace bytes, as moekit_grouped_mm_workspace_size gives them. Only the experts go in pieces.
 */
MOEKIT_API size_t moekit_layer_workspace_size(const moekit_tensor *x, const moekit_tensor *router,
                                              const moekit_tensor *gate_up,
                                              const moekit_tensor *down, int64_t top_k,
                                              const moekit_layer_options *options,
                                              moekit_direction direction, size_t budget);

/* x, y: float [T, H], which may be the very same tensor.  router: float [E, H], with either
 * dimension contiguous, and with an `expert_map` a row for each of its entries instead.
 * The bits are those of moekit_grouped_mm with one expert for the logits,
 * then moekit_route, then moekit_expert_ffn with the shared expert's result as `shared`. */
MOEKIT_API moekit_status moekit_layer(const moekit_tensor *x, const moekit_tensor *router,
                                      const moekit_tensor *gate_up, const moekit_tensor *down,
                                      int64_t top_k, const moekit_layer_options *options,
                                      const moekit_tensor *y, const moekit_context *context);

/* grad_y: like y.  grad_logits: like the logits, from any loss on them; or null. The other
 * arguments are the forward call's, with the logits, ids, weights and preactivations that it wrote.
 * The gradient of x is rounded after each of its terms: experts, router, shared expert, gate. */
MOEKIT_API moekit_status moekit_layer_backward(
    const moekit_tensor *grad_y, const moekit_tensor *grad_logits, const moekit_tensor *x,
    const moekit_tensor *router, const moekit_tensor *gate_up, const moekit_tensor *down,
    int64_t top_k, const moekit_layer_options *options, const moekit_layer_gradients *gradients,
    const moekit_context *context);

#endif
