/* The checked options that select a formula. */
#ifndef MK_MATH_RECIPES_H
#define MK_MATH_RECIPES_H

#include "math/activations.h"
#include "math/element.h"
#include "moekit/route.h"

typedef struct {
    int32_t score;
    bool normalize;
    float epsilon, scale;
} mk_weighting;

/* Whether a factor common to a token's scores cancels out of its weights. */
MK_INLINE bool mk_is_scale_free(const mk_weighting *rule) {
    return rule->normalize && rule->epsilon == 0;
}

/* Whether the weights depend on the logits that were not chosen. */
MK_INLINE bool mk_needs_whole_row(const mk_weighting *rule) {
    return rule->score == MOEKIT_SCORE_SOFTMAX && !mk_is_scale_free(rule);
}

typedef struct {
    float value, reciprocal;
} mk_cap;

/* An ungated activation's ups count as zeros and its up_offset is 1, so one formula serves it and
 * its gated twin. */
typedef struct {
    int32_t curve;
    bool gated, interleaved;
    float gate_limit, up_limit; /* of the clamps before the curve; infinite for none */
    float alpha, up_offset;
    mk_cap gate_cap, up_cap; /* for the curves that apply the limits themselves */
} mk_activation;

MK_INLINE bool mk_may_be_gated(int32_t curve) { return MK_GATED_CURVES >> curve & 1; }

#endif
