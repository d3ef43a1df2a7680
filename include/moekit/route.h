/* Choosing each token's experts and their weights. */
#ifndef MOEKIT_ROUTE_H
#define MOEKIT_ROUTE_H

#include "moekit/core.h"

enum { MOEKIT_SCORE_SOFTMAX = 0, MOEKIT_SCORE_SIGMOID = 1, MOEKIT_SCORE_SQRT_SOFTPLUS = 2 };
enum { MOEKIT_GROUP_TOP2 = 0, MOEKIT_GROUP_MAX = 1 };

typedef struct moekit_route_options {
    size_t size;
    const moekit_tensor *bias;      /* float [E], added to the scores for the choice alone */
    const moekit_tensor *mask;      /* bool or integer [T]; zero marks a padding token */
    const moekit_tensor *given_ids; /* ids [T, k] to weigh, in place of a choice */
    int32_t score;                  /* MOEKIT_SCORE_* */
    int32_t unnormalized;           /* non-zero: do not divide by the sum of the chosen scores */
    int32_t groups;                 /* equal runs of experts; 0 means 1 */
    int32_t top_groups;             /* how many of them a token may use; 0 means 1 */
    int32_t group_score;            /* a group scores the sum of this many best keys; 0 means 2 */
    int32_t has_scale;              /* non-zero: multiply the weights by `scale` */
    float scale;
    float epsilon;    /* added to the normalising sum, like DeepSeek's 1e-20 */
    int64_t by_logit; /* non-zero, without a bias: keys stay logits even with groups */
} moekit_route_options;

/* logits: float [T, E].  ids: int32 [T, k].  weights: float32 [T, k].
 *
 * An expert's key is its logit or, with a bias or groups, its float32 score plus its bias. The ids
 * are k distinct experts of the best groups, by descending key and then ascending id; NaN ranks
 * last, and -0 equals +0. Groups rank the same way.
 *
 * The weights are the unbiased scores, normalised (however tiny they are) and then scaled. A NaN
 * among a token's keys makes all its weights NaN; a row of -inf gets zeros. A padding token gets
 * ids -1 and weights 0.
 *
 * Given ids are copied to `ids`, with -1 for no expert: such a slot weighs 0 and stays out of the
 * sum. The bias and groups then play no part. On the GPU, an id out of range is copied as -2, and
 * counts like a NaN among the token's keys. */
MOEKIT_API moekit_status moekit_route(const moekit_tensor *logits, int64_t top_k,
                                      const moekit_route_options *options, const moekit_tensor *ids,
                                      const moekit_tensor *weights, const moekit_context *context);

/* grad_weights: float [T, k].  ids: as moekit_route gave them.  grad_logits: like logits.
 * Takes the forward call's options; only the score, normalising, scale and mask matter.
 * On the GPU, an id out of range makes its token's whole gradient NaN. */
MOEKIT_API moekit_status moekit_route_backward(const moekit_tensor *grad_weights,
                                               const moekit_tensor *logits,
                                               const moekit_tensor *ids,
                                               const moekit_route_options *options,
                                               const moekit_tensor *grad_logits,
                                               const moekit_context *context);

#endif
