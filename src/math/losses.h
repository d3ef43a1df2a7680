/* One token's part in a loss, over the lane vocabulary. */
#ifndef MK_MATH_LOSSES_H
#define MK_MATH_LOSSES_H

#include "math/scores.h"

/* An expert's gradient is its share of the scores * (its count + shift) * log slope. */
typedef struct {
    float value, inverse_sum, shift;
} mk_loss_term;

/* `sum` is of the token's relative scores, and `dot` of those times the counts, which are all 0
 * for the z-loss. */
MK_INLINE mk_loss_term mk_make_loss_term(bool balance, float peak, float sum, float dot) {
    float inverse_sum = sum == 0 ? 0 : 1 / sum;
    float mean_count = dot * inverse_sum, log_sum = balance ? 0 : peak + logf(sum);
    mk_loss_term term = {balance ? mean_count : log_sum * log_sum, inverse_sum,
                         balance ? -mean_count : 2 * log_sum};
    return term;
}

MK_INLINE vf mk_loss_gradient(const mk_loss_term *term, int32_t score, vf logit, vf relative_score,
                              vf count) {
    return relative_score * term->inverse_sum * (count + term->shift) * mk_log_slope(score, logit);
}

#endif
