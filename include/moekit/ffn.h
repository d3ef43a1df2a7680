/* The experts themselves: a whole layer from tokens and their routes. */
#ifndef MOEKIT_FFN_H
#define MOEKIT_FFN_H

#include "moekit/activation.h"

/* I is an expert's width, and N is 2 * I, or I if the activation is ungated. */
typedef struct moekit_ffn_options {
    size_t size;
    const moekit_activate_options *activation;     /* without weights or scales; null is SwiGLU */
    const moekit_tensor *gate_up_bias, *down_bias; /* float [E, N] and [E, H] */
    /* The matrix is FP8, with one float32 or UE8M0 scale for each 128 x 128 tile: for gate_up,
     * [E, ceil(N / 128), ceil(H / 128)], or with those two swapped if `transposed`. */
    const moekit_tensor *gate_up_scales, *down_scales;
    const moekit_tensor *shared; /* [T, H], of x's type: what each token's sum starts from */
    /* Output, [T * k, N] of x's type: the activation's input, which a backward pass needs. Its rows
     * are those of moekit_plan without options, and zeros past the last. */
    const moekit_tensor *preactivation;
    int64_t transposed; /* non-zero: gate_up is [E, H, N] and down is [E, I, H] */
} moekit_ffn_options;

/* Workspace bytes for x of this device and type. `width` is I. */
MOEKIT_API size_t moekit_expert_ffn_workspace_size(moekit_device device, moekit_dtype dtype,
                                                   int64_t tokens, int64_t top_k,
                                                   int64_t num_experts, int64_t hidden,
                                                   int64_t width);

/* x, y: float [T, H].  ids: [T, k].  weights: float [T, k], or null for ones.
 * gate_up: [E, N, H] and down: [E, H, I], of x's type or FP8. In each, either of the last two
 * dimensions may be the contiguous one.
 *
 *     h    = activate(gate_up[e] x[t] + gate_up_bias[e]), for a slot with expert e
 *     y[t] = shared[t] + the sum over slots of weight * (down[e] h + down_bias[e])
 *
 * Products accumulate in float32. Their results and the activation's are rounded to x's type, and
 * the sum is moekit_combine's. The bits repeat from run to run, but may differ between back ends
 * and between batch sizes. Tokens are read where they lie, so no permuted copy is made. */
MOEKIT_API moekit_status moekit_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                                           const moekit_tensor *weights,
                                           const moekit_tensor *gate_up, const moekit_tensor *down,
                                           const moekit_ffn_options *options,
                                           const moekit_tensor *y, const moekit_context *context);

#endif
