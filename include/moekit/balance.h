/* Keeping the experts' load even: counts, losses, the balancing bias and capacity gates.
 * A mask is bool or integer [T], with zero for a padding token. Counts are int32 or int64.
 *
 * On the GPU, an id out of range spoils its sequence's counts: they get high bits, which put them
 * below -2^20. The balance loss and the balancing bias refuse a negative count on the CPU, and give
 * NaN for it on the GPU. */
#ifndef MOEKIT_BALANCE_H
#define MOEKIT_BALANCE_H

#include "moekit/route.h"

/* ids: [T, k].  mask: optional.  counts: contiguous int32 [S, E].
 * The tokens are S equal sequences; each row of counts gets one sequence's slots per expert. */
MOEKIT_API moekit_status moekit_count(const moekit_tensor *ids, const moekit_tensor *mask,
                                      const moekit_tensor *counts, const moekit_context *context);

typedef struct moekit_loss_options {
    size_t size;
    const moekit_tensor *mask;
    int64_t score; /* MOEKIT_SCORE_*, for the balance loss */
} moekit_loss_options;

/* Workspace bytes for the four loss functions. The z-loss has one sequence. */
MOEKIT_API size_t moekit_loss_workspace_size(int64_t tokens, int64_t sequences);

/* logits: float [T, E].  counts: [S, E], from moekit_count or summed over ranks.
 * loss: float32 [1].
 *
 * For each of the S sequences, E * sum over experts of (share of its counts) * (mean score), with
 * each token's scores normalised over all experts; then the mean over the sequences that have a
 * real token. It is 1 for an even load and 0 without tokens. */
MOEKIT_API moekit_status moekit_balance_loss(const moekit_tensor *logits,
                                             const moekit_tensor *counts,
                                             const moekit_loss_options *options,
                                             const moekit_tensor *loss,
                                             const moekit_context *context);

/* grad_loss: float [1].  grad_logits: like logits. */
MOEKIT_API moekit_status moekit_balance_loss_backward(const moekit_tensor *grad_loss,
                                                      const moekit_tensor *logits,
                                                      const moekit_tensor *counts,
                                                      const moekit_loss_options *options,
                                                      const moekit_tensor *grad_logits,
                                                      const moekit_context *context);

/* The mean over real tokens of logsumexp(logits)^2. */
MOEKIT_API moekit_status moekit_z_loss(const moekit_tensor *logits,
                                       const moekit_loss_options *options,
                                       const moekit_tensor *loss, const moekit_context *context);

MOEKIT_API moekit_status moekit_z_loss_backward(const moekit_tensor *grad_loss,
                                                const moekit_tensor *logits,
                                                const moekit_loss_options *options,
                                                const moekit_tensor *grad_logits,
                                                const moekit_context *context);

/* Loss-free balancing: new_bias = bias + rate * sign(mean count - count), comparing in integers.
 * bias, new_bias: float32 [E], and they may be the same tensor.  counts: [E]. */
MOEKIT_API moekit_status moekit_balance_bias(const moekit_tensor *bias, const moekit_tensor *counts,
                                             float rate, const moekit_tensor *new_bias,
                                             const moekit_context *context);

/* GShard's gate: copies ids, with -1 in the second slot where 2 * its weight < the token's draw.
 * ids, kept_ids: [T, 2] of one type.  weights: [T, 2] and draws: [T], float or float64.
 * The comparison is exact, and NaN keeps the id. An id below -1 is always kept. */
MOEKIT_API moekit_status moekit_random_routing(const moekit_tensor *ids,
                                               const moekit_tensor *weights,
                                               const moekit_tensor *draws,
                                               const moekit_tensor *kept_ids,
                                               const moekit_context *context);

typedef struct moekit_drop_options {
    size_t size;
    const moekit_tensor *weights;    /* float [T, k]: drop the lowest (NaN first), not the latest */
    const moekit_tensor *capacities; /* counts [E], in place of the one capacity */
} moekit_drop_options;

MOEKIT_API size_t moekit_drop_workspace_size(int64_t tokens, int64_t top_k, int64_t num_experts);

/* Copies ids, with -1 for the slots past each expert's capacity and for slots without an expert.
 * ids, kept_ids: [T, k] of one type. Among equal weights the earliest slots stay. A negative
 * capacity counts as 0. On the GPU, an id out of range, or one whose expert's capacity is a spoiled
 * count, becomes -2, and so is out of range for the next operation. */
MOEKIT_API moekit_status moekit_drop(const moekit_tensor *ids, int64_t num_experts,
                                     int64_t capacity, const moekit_drop_options *options,
                                     const moekit_tensor *kept_ids, const moekit_context *context);

/* Serves W workers in order from each expert's capacity: granted = min(count, what is left).
 * counts, granted: [W, E] of one type.  capacities: counts [E]. A negative number counts as 0,
 * but a spoiled count is copied. */
MOEKIT_API moekit_status moekit_share_capacity(const moekit_tensor *counts,
                                               const moekit_tensor *capacities,
                                               const moekit_tensor *granted,
                                               const moekit_context *context);

#endif
