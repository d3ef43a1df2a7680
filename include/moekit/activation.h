/* The activation between an expert's two matrix products. */
#ifndef MOEKIT_ACTIVATION_H
#define MOEKIT_ACTIVATION_H

#include "moekit/core.h"

/* With g = min(gate, limit), u = clamp(up, -up_limit, up_limit) + up_offset,
 * s(v) = sigmoid(alpha * v) and cap(v, c) = c * tanh(v / c): */
enum {
    MOEKIT_SWIGLU = 0,     /* g * s(g) * u */
    MOEKIT_GEGLU = 1,      /* gelu(g) * u */
    MOEKIT_GEGLU_TANH = 2, /* the same, with gelu's tanh form */
    /* These five are ungated, so x has no up half. */
    MOEKIT_RELU2 = 3,     /* max(g, 0)^2 */
    MOEKIT_RELU = 4,      /* max(g, 0) */
    MOEKIT_SILU = 5,      /* g * s(g) */
    MOEKIT_GELU = 6,      /* gelu(g) */
    MOEKIT_GELU_TANH = 7, /* gelu's tanh form */
    /* These two are gated, and need a limit. */
    MOEKIT_SWIGLU_STEP = 8, /* min(gate * s(gate), limit) * u */
    MOEKIT_SITU = 9         /* cap(gate, limit) * s(gate) * (cap(up, up_limit) + up_offset) */
};

typedef struct moekit_activate_options {
    size_t size;
    const moekit_tensor *weights; /* float [R]: multiplies each row of the result */
    const moekit_tensor *scales;  /* output: y is FP8, quantised from float32, with these scales */
    int32_t activation;
    int32_t interleaved;  /* non-zero: gate and up alternate; otherwise gate is the first half */
    int32_t power_of_two; /* non-zero: round float32 scales up to a power of two */
    float limit;          /* 0 means none */
    float alpha;          /* 0 means 1 */
    float up_offset;
    int64_t by_multiplier; /* non-zero: Paddle's FP8 formula (fp8.h), with an epsilon of 0 */
    float up_limit;        /* 0 means the same as limit, and infinity none */
} moekit_activate_options;

/* x: float [R, 2 * I], or [R, I] if ungated.  y: [R, I], of x's type or FP8.
 * Works in float32 and rounds once. */
MOEKIT_API moekit_status moekit_activate(const moekit_tensor *x,
                                         const moekit_activate_options *options,
                                         const moekit_tensor *y, const moekit_context *context);

/* grad_y: [R, I] and grad_x: like x, both of x's type.  grad_weights: float32 [R], or null.
 * Takes the forward call's options and ignores their scales. A value exactly at its limit still
 * passes its gradient. */
MOEKIT_API moekit_status moekit_activate_backward(
    const moekit_tensor *grad_y, const moekit_tensor *x, const moekit_activate_options *options,
    const moekit_tensor *grad_x, const moekit_tensor *grad_weights, const moekit_context *context);

#endif
