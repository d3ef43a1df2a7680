/* The experts of a group in one collective call: dispatch, this rank's experts, and combine.
 * ep.h has the rules for such calls, and ffn.h the experts' arguments.
 *
 * A rank cuts its tokens into even pieces of at most `max_tokens`, so it may have any number. Where
 * all ranks map each other, the experts read their rows in the window and write there. Otherwise
 * one piece's messages travel while another's rows are multiplied.
 *
 * If a later piece fails, as by sending a rank more than `max_rows`, the call fails on all ranks
 * with the earlier pieces' outputs written. On mapped GPUs the other outputs are then NaN.
 *
 * An id out of range is an error on the CPU, on all ranks. On the GPU it makes that token's row
 * NaN, in y and in the gradient of x, and likewise the gradient of the slot's weight.
 */
#ifndef MOEKIT_EP_FFN_H
#define MOEKIT_EP_FFN_H

#include "moekit/ep.h"
#include "moekit/ffn.h"

#define MOEKIT_MAX_PIECES 65536

typedef struct moekit_ep_ffn_options {
    size_t size;
    /* For this rank's L experts, without `expert_map` or `row_scales`. The preactivation is
     * [n * R, N], and holds the first n pieces' in no stated order; a backward pass computes those
     * of any further pieces again, or all if it is null. */
    const moekit_ffn_options *experts;
    /* At least this many. Ranks may differ, and then run as many as the one with most. Mapped GPUs
     * never tell the host, so there a difference is an error: set what the largest batch needs. */
    int64_t pieces;
    /* Non-zero: tokens travel in FP8. The experts see what moekit_dequantize gives for
     * moekit_quantize's codes, and the gradient of x is the gradient of that. */
    int32_t fp8;
    int32_t power_of_two; /* non-zero: round their scales up to a power of two */
} moekit_ep_ffn_options;

/* Workspace bytes, as moekit_grouped_mm_workspace_size gives them. They follow from the group's
 * sizes, and not from the number of tokens. Not collective. */
MOEKIT_API size_t moekit_ep_ffn_workspace_size(const moekit_ep *ep, const moekit_tensor *x,
                                               const moekit_tensor *gate_up,
                                               const moekit_tensor *down,
                                               const moekit_ep_ffn_options *options,
                                               moekit_direction direction, size_t budget);

/* As moekit_expert_ffn, where ids name all ranks' experts. With `batch_invariant`, y has that
 * call's bits. x has one float type on all ranks, no wider than the group's, whose `align` is 1.
 * On the CPU, without `fp8` or a preactivation, a rank's matrices may have any float type. If that
 * is not x's, the rank multiplies in float32, which spares a small batch their cast. */
MOEKIT_API moekit_status moekit_ep_expert_ffn(
    moekit_ep *ep, const moekit_tensor *x, const moekit_tensor *ids, const moekit_tensor *weights,
    const moekit_tensor *gate_up, const moekit_tensor *down, const moekit_ep_ffn_options *options,
    const moekit_tensor *y, const moekit_context *context);

/* As moekit_expert_ffn_backward. It sends the tokens again, so that no rows need be kept. All ranks
 * or none ask for the gradient of x, and likewise of the weights, which must be contiguous. The
 * experts' gradients are sums over all ranks' tokens. However many the pieces, rounding costs them
 * less than twice what it costs in one; for that, the workspace has room for 16-bit ones. With
 * `weights_on_input`, each slot's term of x's gradient is rounded before the sum. */
MOEKIT_API moekit_status moekit_ep_expert_ffn_backward(
    moekit_ep *ep, const moekit_tensor *grad_y, const moekit_tensor *x, const moekit_tensor *ids,
    const moekit_tensor *weights, const moekit_tensor *gate_up, const moekit_tensor *down,
    const moekit_ep_ffn_options *options, const moekit_ffn_gradients *gradients,
    const moekit_context *context);

#endif
