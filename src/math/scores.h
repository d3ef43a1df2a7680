/* From logits to scores, weights and their derivatives, over the lane vocabulary. */
#ifndef MK_MATH_SCORES_H
#define MK_MATH_SCORES_H

#include <float.h>

#include "math/functions.h"
#include "math/recipes.h"

/* Every sum of scores has one order: term i joins partial sum i % 32, in ascending i, and then the
 * upper half of the partial sums is added to the lower until one is left. Zero terms change
 * nothing, so a short sum may skip steps. */
enum { MK_PARTIALS = 32 };

/* A running maximum starts here, so that a logit of -inf minus the peak is -inf, never NaN. */
#define MK_LOWEST_PEAK (-FLT_MAX)

/* Below this, sigmoid(z) and softplus(z) round to e^z. */
#define MK_TINY_LOGIT (-20.0F)

/* What a softmax score needs to know of its whole row. */
typedef struct {
    vf peak, inverse_sum;
} mk_softmax;

/* A row of -inf sums to 0, and its scores stay 0. */
MK_INLINE vf mk_inverse_sum(vf sum) { return vf_select(sum == 0.0F, sum, 1.0F / sum); }

MK_INLINE vf mk_score(int32_t score, vf logit, mk_softmax row) {
    if (score == MOEKIT_SCORE_SOFTMAX) return mk_exp(logit - row.peak) * row.inverse_sum;
    return score == MOEKIT_SCORE_SIGMOID ? mk_sigmoid(logit) : vf_sqrt(mk_softplus(logit));
}

/* The score times a factor that depends only on `peak`, the largest logit of those being
 * normalised together, and keeps the largest score from underflowing. */
MK_INLINE vf mk_relative_score(int32_t score, vf logit, vf peak) {
    if (score == MOEKIT_SCORE_SOFTMAX) return mk_exp(logit - peak);
    mk_softmax unused = {peak, peak};
    vf plain = mk_score(score, logit, unused);
    vi tiny = peak < MK_TINY_LOGIT;
    if (__builtin_expect(!vi_any(tiny), 1)) return plain;
    return vf_select(tiny, mk_exp((logit - peak) * (score == MOEKIT_SCORE_SIGMOID ? 1.0F : 0.5F)),
                     plain);
}

/* A chosen expert's score, ready for mk_share. A slot without an expert has a logit of -inf. */
MK_INLINE vf mk_slot_score(const mk_weighting *rule, vf logit, vf peak, mk_softmax row) {
    if (mk_needs_whole_row(rule)) return mk_score(MOEKIT_SCORE_SOFTMAX, logit, row);
    /* With a peak of 0, sigmoid and softplus are not rescaled. */
    return mk_relative_score(rule->score, logit, mk_is_scale_free(rule) ? peak : vf_set(0.0F));
}

/* The weight before scaling; `sum` is over the token's slots. */
MK_INLINE vf mk_share(const mk_weighting *rule, vf score, vf sum) {
    if (!rule->normalize) return score;
    vf divisor = sum + rule->epsilon;
    return score / vf_select(divisor == 0.0F, vf_set(1.0F), divisor);
}

/* d ln(score) / d logit, leaving out the term that softmax spreads over the whole row. Working
 * with logarithms keeps gradients finite however small the scores are. */
MK_INLINE vf mk_log_slope(int32_t score, vf logit) {
    if (score == MOEKIT_SCORE_SOFTMAX) return vf_set(1.0F);
    if (score == MOEKIT_SCORE_SIGMOID) return mk_sigmoid(-logit);
    vf floored = vf_at_least(logit, vf_set(MK_TINY_LOGIT));
    return 0.5F * mk_sigmoid(floored) / mk_softplus(floored);
}

/* d loss / d ln(score) for one slot; `mean` is the sum of share * grad over the token's slots. */
MK_INLINE vf mk_log_gradient(const mk_weighting *rule, vf share, vf grad, vf mean) {
    return share * (rule->normalize ? grad - mean : grad) * rule->scale;
}

/* A group's rank, from the ranks of its two best keys. */
MK_INLINE vi mk_group_rank(int32_t group_score, vi best, vi second) {
    return group_score == MOEKIT_GROUP_MAX ? best
                                           : mk_rank(mk_key_of_rank(best) + mk_key_of_rank(second));
}

/* A group's rank, in every lane, from all its keys' ranks: the `group_score` best, summed best
 * first. */
MK_INLINE vi mk_rank_of_group(int32_t group_score, const int32_t *ranks, int size) {
    vf sum = vf_set(0.0F);
    int64_t ceiling = INT64_MAX;
    for (int left = group_score == MOEKIT_GROUP_TOP2 ? 2 : group_score; left > 0;) {
        int32_t best = MK_RANK_NONE, ties = 0;
        for (int i = 0; i < size; i++) {
            // NOLINTNEXTLINE(clang-analyzer-core*): it cannot see vectors fill the ranks
            if (ranks[i] >= ceiling || ranks[i] < best) continue;
            ties = ranks[i] == best ? ties + 1 : 1;
            best = ranks[i];
        }
        for (; ties > 0 && left > 0; ties--, left--) sum = sum + mk_key_of_rank(vi_set(best));
        ceiling = best;
    }
    return mk_rank(sum);
}

#endif
