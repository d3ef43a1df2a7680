/* The experts themselves: a whole layer from tokens and their routes, or from grouped rows.
 * grouped.h describes offsets, the matrices' types and layouts, `batch_invariant`,
 * `quantize_tokens` and `row_scales`. */
#ifndef MOEKIT_FFN_H
#define MOEKIT_FFN_H

#include "moekit/activation.h"
#include "moekit/grouped.h"

#define MOEKIT_MAX_LORA_RANK 1024

/* A low-rank adapter of matrices with N outputs and K inputs. Expert e's product becomes
 *
 *     matrix[e] x + b[e] (scale * a[e] x)
 *
 * and no sum of matrices is ever formed. scale * a, b and the part in brackets are rounded to x's
 * type, and the two terms are added in float32. On the GPU, such a product ignores
 * `quantize_tokens`. */
typedef struct moekit_lora {
    size_t size;
    /* [E, r, K] and [E, N, r], even if `transposed`; of any float type, and with any strides. */
    const moekit_tensor *a, *b;
    double scale;
} moekit_lora;

typedef struct moekit_cache moekit_cache;

/* I is an expert's width, and N is 2 * I, or I if the activation is ungated. */
typedef struct moekit_ffn_options {
    size_t size;
    const moekit_activate_options *activation;     /* without weights or scales; null is SwiGLU */
    const moekit_tensor *gate_up_bias, *down_bias; /* float [E, N] and [E, H] */
    /* Each is short for a quantization, below, with these FP8 scales alone. */
    const moekit_tensor *gate_up_scales, *down_scales;
    const moekit_tensor *shared; /* [T, H], of x's type: what each token's sum starts from */
    /* [T * k, N] of x's type: the activation's input, which a forward pass writes and a backward
     * pass reads. Its rows are those of moekit_plan without options, and zeros past the last.
     * With tokens and outside a group, it may have a further column for each of the adapters'
     * ranks, which spares the backward pass two readings of all rows. */
    const moekit_tensor *preactivation;
    int64_t transposed; /* non-zero: gate_up is [E, H, N] and down is [E, I, H] */
    /* The ups as a tensor of their own, with their scales if FP8. Then gate_up holds the gates
     * alone, and the two have one shape and contiguous dimension, and one float type or any two
     * formats of codes. Not for `interleaved`. */
    const moekit_tensor *up, *up_scales;
    /* int32 or int64 [G]: ids name G experts, of which id g is this call's expert expert_map[g], or
     * is left out if that is -1. */
    const moekit_tensor *expert_map;
    int32_t weights_on_input; /* non-zero: a slot's weight multiplies its token, not its result */
    int32_t batch_invariant;
    /* For each matrix that is codes. They describe it as it is stored, if `transposed` too. */
    const moekit_quantization *gate_up_quantization, *up_quantization, *down_quantization;
    const moekit_tensor *row_scales; /* only with grouped rows */
    int64_t quantize_tokens;
    /* With `up`, the first has the gates' outputs and then the ups'. */
    const moekit_lora *gate_up_lora, *down_lora;
    moekit_cache *cache; /* of matrices in host memory, with tokens: see cache.h */
} moekit_ffn_options;

/* The outputs of a backward pass. Each may be null, and is then not computed. */
typedef struct moekit_ffn_gradients {
    size_t size;
    const moekit_tensor *x;       /* like x, or like the rows */
    const moekit_tensor *weights; /* float32 [T, k]; 0 for a slot without an expert */
    /* Like their matrices, which must not be codes. An expert without rows gets zeros. */
    const moekit_tensor *gate_up, *up, *down;
    const moekit_tensor *gate_up_bias, *down_bias; /* float32 [E, N] and [E, H] */
    int64_t accumulate; /* non-zero: add to the gradients of matrices, biases and factors */
    /* Of the adapters' factors: float32, with either of the last two dimensions contiguous. */
    const moekit_tensor *gate_up_a, *gate_up_b, *down_a, *down_b;
} moekit_ffn_gradients;

/* Workspace bytes for any call of this file, as moekit_grouped_mm_workspace_size gives them. For
 * moekit_experts, x is the rows and ids is null. */
MOEKIT_API size_t moekit_ffn_workspace_size(const moekit_tensor *x, const moekit_tensor *ids,
                                            const moekit_tensor *gate_up, const moekit_tensor *down,
                                            const moekit_ffn_options *options,
                                            moekit_direction direction, size_t budget);

/* Enough for moekit_expert_ffn to take the whole batch at once, from the sizes alone, for x of this
 * device and type, and without adapters. `width` is I. */
MOEKIT_API size_t moekit_expert_ffn_workspace_size(moekit_device device, moekit_dtype dtype,
                                                   int64_t tokens, int64_t top_k,
                                                   int64_t num_experts, int64_t hidden,
                                                   int64_t width);

/* x, y: float [T, H].  ids: [T, k].  weights: float [T, k], or null for ones.
 * gate_up: [E, N, H].  down: [E, H, I].  y may be the very same tensor as x or as `shared`.
 *
 *     h    = activate(gate_up[e] x[t] + gate_up_bias[e]), for a slot with expert e
 *     y[t] = shared[t] + the sum over slots of weight * (down[e] h + down_bias[e])
 *
 * Both products and the activation are rounded to x's type, as is weight * x[t] with
 * `weights_on_input`, and the sum is moekit_combine's. On the GPU, a token gets NaN if one of its
 * ids, or that id's entry in the map, is out of range. */
MOEKIT_API moekit_status moekit_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                                           const moekit_tensor *weights,
                                           const moekit_tensor *gate_up, const moekit_tensor *down,
                                           const moekit_ffn_options *options,
                                           const moekit_tensor *y, const moekit_context *context);

/* grad_y: like y, and also the gradient of `shared`, which is not read. The other arguments are the
 * forward call's, with the preactivation that it wrote. In pieces, a token's gradient is rounded
 * once for each piece that holds one of its k rows. An expert's error does not grow with the
 * pieces. A slot whose id is out of range makes the gradients of its weight and its token NaN, and
 * adds to no expert's. */
MOEKIT_API moekit_status moekit_expert_ffn_backward(
    const moekit_tensor *grad_y, const moekit_tensor *x, const moekit_tensor *ids,
    const moekit_tensor *weights, const moekit_tensor *gate_up, const moekit_tensor *down,
    const moekit_ffn_options *options, const moekit_ffn_gradients *gradients,
    const moekit_context *context);

/* rows, out: float [R, H], which may be the very same tensor. The preactivation is [R, N].
 * `shared`, `expert_map` and `weights_on_input` concern tokens, and are refused.
 *
 *     out[r] = down[e] activate(gate_up[e] rows[r] + gate_up_bias[e]) + down_bias[e] */
MOEKIT_API moekit_status moekit_experts(const moekit_tensor *rows, const moekit_tensor *offsets,
                                        const moekit_tensor *gate_up, const moekit_tensor *down,
                                        const moekit_ffn_options *options, const moekit_tensor *out,
                                        const moekit_context *context);

/* As moekit_expert_ffn_backward, without a gradient of weights. */
MOEKIT_API moekit_status moekit_experts_backward(
    const moekit_tensor *grad_out, const moekit_tensor *rows, const moekit_tensor *offsets,
    const moekit_tensor *gate_up, const moekit_tensor *down, const moekit_ffn_options *options,
    const moekit_ffn_gradients *gradients, const moekit_context *context);

#endif
