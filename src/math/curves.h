/* Activations and their derivatives, over the lane vocabulary. `curve` repeats the recipe's, so
 * that callers can make it a constant. `known` may give sigmoid(alpha * the clamped gate), or be
 * null. */
#ifndef MK_MATH_CURVES_H
#define MK_MATH_CURVES_H

#include "math/functions.h"
#include "math/recipes.h"

typedef struct {
    vf value, slope;
} mk_point;

/* Of g * sigmoid(f(g)), given the sigmoid and f's slope. */
MK_INLINE mk_point mk_swish(vf g, vf sigmoid, vf inner_slope) {
    mk_point at;
    at.value = g * sigmoid;
    at.slope = vf_fma(at.value * (1.0F - sigmoid), inner_slope, sigmoid);
    return at;
}

/* cap * tanh(x / cap). Where the ratio is below 2^-12 that rounds to x, which also makes an
 * infinite cap no cap. */
MK_INLINE mk_point mk_soft_cap(const mk_cap *cap, vf x) {
    const vf ratio = x * cap->reciprocal, t = mk_tanh(ratio);
    mk_point at;
    at.value = vf_select(vf_abs(ratio) >= 0x1p-12F, t * cap->value, x);
    at.slope = vf_select(vf_abs(ratio) >= 0x1p-12F, vf_fma(-t, t, vf_set(1.0F)), vf_set(1.0F));
    return at;
}

MK_INLINE bool mk_uses_sigmoid(int32_t curve) {
    return curve == MK_SWISH || curve == MK_CLAMPED_SWISH || curve == MK_SOFT_CAPPED_SWISH;
}

MK_INLINE mk_point mk_gate_curve(int32_t curve, const vf *known, const mk_activation *recipe,
                                 vf g) {
    const vf zero = vf_set(0.0F);
    mk_point at;
    if (curve == MK_RELU2) {
        vf positive = vf_at_least(g, zero);
        at.value = positive * positive;
        at.slope = positive + positive;
    } else if (curve == MK_RELU) {
        at.value = vf_select(g <= 0.0F, zero, g);
        at.slope = vf_select(g <= 0.0F, zero, vf_set(1.0F));
    } else if (curve == MK_GELU) {
        vf bell = mk_exp(-0.5F * g * g), cdf = mk_normal_cdf(g, bell);
        at.value = g * cdf;
        at.slope = vf_fma(g * 0.39894228F, bell, cdf);
    } else if (curve == MK_GELU_TANH) {
        /* (1 + tanh(v)) / 2 is sigmoid(2v), so the tanh form is a swish with a cubic inside. */
        const float linear = 1.59576912F, cubic = linear * 0.044715F;
        at = mk_swish(g, mk_sigmoid(g * mk_horner(g * g, vf_set(cubic), linear)),
                      mk_horner(g * g, vf_set(3 * cubic), linear));
    } else {
        const vf alpha = vf_set(recipe->alpha),
                 sigmoid = known ? *known : mk_sigmoid(g * recipe->alpha);
        at = mk_swish(g, sigmoid, alpha);
        if (curve == MK_CLAMPED_SWISH) {
            at.slope = vf_select(at.value > recipe->gate_cap.value, zero, at.slope);
            at.value = vf_at_most(at.value, vf_set(recipe->gate_cap.value));
        } else if (curve == MK_SOFT_CAPPED_SWISH) {
            const mk_point capped = mk_soft_cap(&recipe->gate_cap, g);
            at.value = capped.value * sigmoid;
            at.slope = vf_fma(at.value * (1.0F - sigmoid), alpha, capped.slope * sigmoid);
        }
    }
    return at;
}

MK_INLINE mk_point mk_up_curve(int32_t curve, const mk_activation *recipe, vf up) {
    mk_point at = {up, vf_set(1.0F)};
    if (curve == MK_SOFT_CAPPED_SWISH) at = mk_soft_cap(&recipe->up_cap, up);
    at.value = mk_may_be_gated(curve) ? at.value + recipe->up_offset : vf_set(1.0F);
    return at;
}

MK_INLINE void mk_clamp_halves(const mk_activation *recipe, vf *gate, vf *up) {
    const vf up_limit = vf_set(recipe->up_limit);
    *gate = vf_at_most(*gate, vf_set(recipe->gate_limit));
    *up = vf_at_least(vf_at_most(*up, up_limit), -up_limit);
}

/* Of halves that are already clamped. */
MK_INLINE vf mk_activate(int32_t curve, const vf *known, const mk_activation *recipe, vf gate,
                         vf up) {
    return mk_gate_curve(curve, known, recipe, gate).value * mk_up_curve(curve, recipe, up).value;
}

typedef struct {
    vf gate, up, weight;
    vf result; /* of the activation itself */
} mk_activation_grads;

MK_INLINE mk_activation_grads mk_unclamped_backward(int32_t curve, const vf *known,
                                                    const mk_activation *recipe, vf grad, vf gate,
                                                    vf up, float weight) {
    const mk_point g = mk_gate_curve(curve, known, recipe, gate),
                   u = mk_up_curve(curve, recipe, up);
    const vf weighted = grad * weight;
    mk_activation_grads grads;
    grads.gate = weighted * g.slope * u.value;
    grads.up = weighted * g.value * u.slope;
    grads.weight = grad * g.value * u.value;
    grads.result = g.value * u.value;
    return grads;
}

/* A value exactly at its limit still passes its gradient. */
MK_INLINE mk_activation_grads mk_activate_backward(int32_t curve, const vf *known,
                                                   const mk_activation *recipe, vf grad, vf gate,
                                                   vf up, float weight) {
    vf clamped_gate = gate, clamped_up = up;
    mk_clamp_halves(recipe, &clamped_gate, &clamped_up);
    mk_activation_grads grads =
        mk_unclamped_backward(curve, known, recipe, grad, clamped_gate, clamped_up, weight);
    grads.gate = vf_select(gate > recipe->gate_limit, vf_set(0.0F), grads.gate);
    grads.up = vf_select(vf_abs(up) > recipe->up_limit, vf_set(0.0F), grads.up);
    return grads;
}

#endif
