/* Activations and their derivatives, over the lane vocabulary. `kind` repeats the recipe's, so that
 * callers can make it a constant. */
#ifndef MK_MATH_ACTIVATION_H
#define MK_MATH_ACTIVATION_H

#include "math/functions.h"
#include "math/recipes.h"

typedef struct {
    vf value, slope;
} mk_curve;

/* Of g * sigmoid(f(g)), given the sigmoid and f's slope. */
MK_INLINE mk_curve mk_swish_curve(vf g, vf sigmoid, vf inner_slope) {
    mk_curve curve;
    curve.value = g * sigmoid;
    curve.slope = vf_fma(curve.value * (1.0F - sigmoid), inner_slope, sigmoid);
    return curve;
}

MK_INLINE mk_curve mk_gate_curve(int32_t kind, float alpha, vf g) {
    mk_curve curve;
    if (kind == MOEKIT_RELU2) {
        vf positive = vf_at_least(g, vf_set(0.0F));
        curve.value = positive * positive;
        curve.slope = positive + positive;
    } else if (kind == MOEKIT_RELU) {
        curve.value = vf_select(g <= 0.0F, vf_set(0.0F), g);
        curve.slope = vf_select(g <= 0.0F, vf_set(0.0F), vf_set(1.0F));
    } else if (kind == MOEKIT_GEGLU) {
        vf bell = mk_exp(-0.5F * g * g), cdf = mk_normal_cdf(g, bell);
        curve.value = g * cdf;
        curve.slope = vf_fma(g * 0.39894228F, bell, cdf);
    } else {
        /* (1 + tanh(v)) / 2 is sigmoid(2v), so the tanh form is SwiGLU with a cubic inside. */
        const float linear = 1.59576912F, cubic = linear * 0.044715F;
        bool swish = kind == MOEKIT_SWIGLU;
        vf factor = swish ? vf_set(alpha) : mk_horner(g * g, vf_set(cubic), linear);
        vf inner_slope = swish ? factor : mk_horner(g * g, vf_set(3 * cubic), linear);
        curve = mk_swish_curve(g, mk_sigmoid(g * factor), inner_slope);
    }
    return curve;
}

MK_INLINE void mk_clamp_halves(const mk_activation *recipe, vf *gate, vf *up) {
    vf limit = vf_set(recipe->limit);
    *gate = vf_at_most(*gate, limit);
    *up = vf_at_least(vf_at_most(*up, limit), -limit);
}

MK_INLINE vf mk_up_factor(int32_t kind, const mk_activation *recipe, vf up) {
    return kind >= MOEKIT_RELU2 ? vf_set(1.0F) : up + recipe->up_offset;
}

/* Of halves that are already clamped. */
MK_INLINE vf mk_activate(int32_t kind, const mk_activation *recipe, vf gate, vf up) {
    return mk_gate_curve(kind, recipe->alpha, gate).value * mk_up_factor(kind, recipe, up);
}

typedef struct {
    vf gate, up, weight;
    vf result; /* of the activation itself */
} mk_activation_grads;

/* `curve` is that of the clamped gate. As in PyTorch, a value exactly at the limit still passes its
 * gradient. */
MK_INLINE mk_activation_grads mk_grads_on_curve(int32_t kind, const mk_activation *recipe,
                                                mk_curve curve, vf grad, vf gate, vf up,
                                                float weight) {
    vf g = gate, u = up;
    mk_clamp_halves(recipe, &g, &u);
    vf factor = mk_up_factor(kind, recipe, u), weighted = grad * weight, zero = vf_set(0.0F);
    mk_activation_grads grads;
    grads.gate = vf_select(gate > recipe->limit, zero, weighted * curve.slope * factor);
    grads.up = vf_select(vf_abs(up) > recipe->limit, zero, weighted * curve.value);
    grads.weight = grad * curve.value * factor;
    grads.result = curve.value * factor;
    return grads;
}

MK_INLINE mk_activation_grads mk_activate_backward(int32_t kind, const mk_activation *recipe,
                                                   vf grad, vf gate, vf up, float weight) {
    const mk_curve curve =
        mk_gate_curve(kind, recipe->alpha, vf_at_most(gate, vf_set(recipe->limit)));
    return mk_grads_on_curve(kind, recipe, curve, grad, gate, up, weight);
}

#endif
