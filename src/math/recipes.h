/* The checked options that select a formula. */
#ifndef MK_MATH_RECIPES_H
#define MK_MATH_RECIPES_H

#include "math/element.h"
#include "moekit/activation.h"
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

/* An ungated activation has the kind of its gated twin, if there is one. Its ups count as zeros and
 * its up_offset is 1, so one formula serves both. */
typedef struct {
    int32_t kind; /* MOEKIT_SWIGLU to MOEKIT_RELU */
    bool gated, interleaved;
    float limit, alpha, up_offset;
} mk_activation;

#endif
