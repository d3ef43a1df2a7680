/* The one list of activations. A new one is a number in moekit/activation.h and a row here; if its
 * curve is new, also an arm of mk_gate_curve in math/curves.h. */
#ifndef MK_MATH_ACTIVATIONS_H
#define MK_MATH_ACTIVATIONS_H

#include <stdbool.h>

#include "moekit/activation.h"

/* What is done to the gate. X also gets the further arguments. */
#define MK_CURVES(X, ...)                                                                          \
    X(MK_SWISH, __VA_ARGS__)                                                                       \
    X(MK_GELU, __VA_ARGS__)                                                                        \
    X(MK_GELU_TANH, __VA_ARGS__)                                                                   \
    X(MK_RELU2, __VA_ARGS__)                                                                       \
    X(MK_RELU, __VA_ARGS__)                                                                        \
    X(MK_CLAMPED_SWISH, __VA_ARGS__)                                                               \
    X(MK_SOFT_CAPPED_SWISH, __VA_ARGS__)

/* Number, name, whether it is gated, and curve. */
#define MK_ACTIVATIONS(X)                                                                          \
    X(MOEKIT_SWIGLU, "swiglu", true, MK_SWISH)                                                     \
    X(MOEKIT_GEGLU, "geglu", true, MK_GELU)                                                        \
    X(MOEKIT_GEGLU_TANH, "geglu_tanh", true, MK_GELU_TANH)                                         \
    X(MOEKIT_RELU2, "relu2", false, MK_RELU2)                                                      \
    X(MOEKIT_RELU, "relu", false, MK_RELU)                                                         \
    X(MOEKIT_SILU, "silu", false, MK_SWISH)                                                        \
    X(MOEKIT_GELU, "gelu", false, MK_GELU)                                                         \
    X(MOEKIT_GELU_TANH, "gelu_tanh", false, MK_GELU_TANH)                                          \
    X(MOEKIT_SWIGLU_STEP, "swiglu_step", true, MK_CLAMPED_SWISH)                                   \
    X(MOEKIT_SITU, "situ", true, MK_SOFT_CAPPED_SWISH)

#define MK_CURVE_NAME(curve, unused) curve,
enum { MK_CURVES(MK_CURVE_NAME, 0) };

/* Sets, as bits: the gated activations, and the curves that one of them has. */
#define MK_IF_GATED(number, name, gated, curve) | (gated) << (number)
#define MK_CURVE_IF_GATED(number, name, gated, curve) | (gated) << (curve)
#define MK_ONE_MORE(number, name, gated, curve) +1 // NOLINT(bugprone-macro-parentheses)
enum {
    MK_ACTIVATION_COUNT = 0 MK_ACTIVATIONS(MK_ONE_MORE),
    MK_GATED_ACTIVATIONS = 0 MK_ACTIVATIONS(MK_IF_GATED),
    MK_GATED_CURVES = 0 MK_ACTIVATIONS(MK_CURVE_IF_GATED)
};

#endif
