/* Elementary functions over the lane vocabulary, which the includer supplies (see scalar.h). */
#ifndef MK_MATH_FUNCTIONS_H
#define MK_MATH_FUNCTIONS_H

#include "math/element.h"

/* One step of Horner's rule. */
MK_INLINE vf mk_horner(vf sum, vf x, float coefficient) {
    return vf_fma(sum, x, vf_set(coefficient));
}

/* e^x = power * (1 + r * sum), for x <= 0. The power of two is 0 below -87.7. */
typedef struct {
    vf power, r, sum;
} mk_exp_parts;

MK_INLINE mk_exp_parts mk_split_exp(vf x) {
    /* x = n ln 2 + r. Adding `anchor` rounds n to an integer and leaves n + 127 in the low bits,
     * one shift away from being 2^n. The floor makes that shift give 0 at the bottom. */
    const float anchor = 0x1.8p23F + 127;
    x = vf_at_least(x, vf_set(-88.0F));
    vf anchored = vf_fma(x, vf_set(1.44269504F), vf_set(anchor));
    vf n = anchored - anchor;
    vf r = vf_fma(n, vf_set(1.90465421e-9F), vf_fma(n, vf_set(-0.693147182F), x));
    /* A minimax fit on |r| <= ln(2) / 2, with relative error 3e-9. */
    vf sum = mk_horner(vf_set(0.00138145674F), r, 0.008368738F);
    sum = mk_horner(sum, r, 0.041668389F);
    sum = mk_horner(sum, r, 0.166665211F);
    sum = mk_horner(sum, r, 0.49999994F);
    const mk_exp_parts parts = {vf_from_bits(vf_bits(anchored) << 23), r, mk_horner(sum, r, 1.0F)};
    return parts;
}

/* e^x for x <= 0, within about one ulp. */
MK_INLINE vf mk_exp(vf x) {
    const mk_exp_parts e = mk_split_exp(x);
    return mk_horner(e.sum, e.r, 1.0F) * e.power;
}

/* tanh |x| = -m / (2 + m), where m = e^(-2|x|) - 1. Near 0 the power is 1, so nothing cancels. */
MK_INLINE vf mk_tanh(vf x) {
    const mk_exp_parts e = mk_split_exp(-2.0F * vf_abs(x));
    const vf m = vf_fma(e.sum * e.r, e.power, e.power - 1.0F), t = m * vf_reciprocal(m + 2.0F);
    return vf_select(x < 0.0F, t, -t);
}

MK_INLINE vf mk_sigmoid(vf x) {
    vf small = mk_exp(-vf_abs(x));
    vf upper = vf_reciprocal(small + 1.0F);
    return vf_select(x < 0.0F, small * upper, upper);
}

/* ln(1 + e^x) = max(x, 0) + 2 atanh(s), where s = u / (2 + u) <= 1/3 and u = e^-|x|. */
MK_INLINE vf mk_softplus(vf x) {
    vf u = mk_exp(-vf_abs(x));
    vf s = u * vf_reciprocal(u + 2.0F), square = s * s;
    vf sum = mk_horner(vf_set(2.0F / 13), square, 2.0F / 11);
    sum = mk_horner(mk_horner(sum, square, 2.0F / 9), square, 2.0F / 7);
    sum = mk_horner(mk_horner(sum, square, 2.0F / 5), square, 2.0F / 3);
    return vf_fma(mk_horner(sum, square, 2.0F), s, vf_at_least(x, vf_set(0.0F)));
}

/* The standard normal distribution function; `bell` is e^(-x^2 / 2). */
MK_INLINE vf mk_normal_cdf(vf x, vf bell) {
    /* A minimax fit of tail / bell on |x| <= 13.3, with relative error 2e-7. Beyond, bell is 0. */
    vf t = vf_reciprocal(mk_horner(vf_at_most(vf_abs(x), vf_set(14.0F)), vf_set(0.3125F), 1.0F));
    vf sum = mk_horner(vf_set(0.0351436771F), t, -0.134999469F);
    sum = mk_horner(mk_horner(sum, t, 0.138906091F), t, -0.00311698974F);
    sum = mk_horner(mk_horner(sum, t, 0.104616657F), t, 0.109924249F);
    sum = mk_horner(mk_horner(sum, t, 0.124860607F), t, 0.124665298F);
    vf tail = sum * t * bell;
    return vf_select(x < 0.0F, tail, 1.0F - tail);
}

/* Ranks are integers that order like the keys they stand for, with NaN last and -0 equal to +0. */
enum { MK_RANK_NONE = INT32_MIN, MK_RANK_NAN = INT32_MIN + 1 };

MK_INLINE vi mk_flip_negative(vi bits) { return bits ^ (bits >> 31 & INT32_MAX); }

MK_INLINE vi mk_rank(vf key) {
    return vi_select(vf_is_nan(key), vi_set(MK_RANK_NAN),
                     mk_flip_negative((vi)vf_bits(key + 0.0F)));
}

MK_INLINE vf mk_key_of_rank(vi rank) { return vf_from_bits((vu)mk_flip_negative(rank)); }

#endif
