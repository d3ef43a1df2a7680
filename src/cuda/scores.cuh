/* Scores on the GPU. A team of L lanes has one token; lane l holds its slots l, l + L, ... */
#pragma once

#include "cuda/team.cuh"

#include "math/scores.h"

template <int L> MK_DEVICE float mk_row_peak(const mk_matrix &logits, const char *row, int lane) {
    float peak = MK_LOWEST_PEAK;
#pragma unroll 4
    for (int e = lane; e < (int)logits.cols; e += L)
        peak = fmaxf(peak, mk_load_float(logits.type, row, e));
    return mk_team_max<L>(peak);
}

/* Sums in the order of math/scores.h. Teams under 16 lanes take rows of at most 4 L experts. */
template <int L>
MK_DEVICE mk_softmax mk_row_softmax(const mk_matrix &logits, const char *row, int lane) {
    constexpr int EACH = L < 16 ? 4 : MK_PARTIALS / L;
    float peak = mk_row_peak<L>(logits, row, lane), partials[EACH] = {};
#pragma unroll 2
    for (int first = lane; first < (int)logits.cols; first += MK_PARTIALS) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (first + i * L < (int)logits.cols)
                partials[i] += mk_exp(mk_load_float(logits.type, row, first + i * L) - peak);
        }
    }
#pragma unroll
    for (int half = EACH / 2; half > 0; half /= 2) {
#pragma unroll
        for (int i = 0; i < half; i++) partials[i] += partials[i + half];
    }
    return {peak, mk_inverse_sum(mk_team_sum<L>(partials[0]))};
}

MK_DEVICE float mk_slot_logit(const mk_matrix &logits, const char *row, int id) {
    /* Predicated loads and selects, where mk_load_float would branch. */
    float wide = id >= 0 && logits.type == MK_F32 ? ((const float *)row)[id] : -INFINITY;
    bool narrow = id >= 0 && logits.type != MK_F32;
    uint16_t bits = narrow ? ((const uint16_t *)row)[id] : 0;
    float as_bf16 = mk_from_bf16(bits), as_f16 = mk_from_f16(bits);
    return !narrow ? wide : logits.type == MK_BF16 ? as_bf16 : as_f16;
}

/* The peak that mk_slot_score needs. Sigmoid and softplus read it only to rescue tiny scores. */
template <int L, int SLOTS>
MK_DEVICE float mk_slot_peak(const mk_weighting &rule, const int (&ids)[SLOTS],
                             const float (&logits)[SLOTS]) {
    float peak = MK_LOWEST_PEAK;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) peak = fmaxf(peak, logits[i]);
    if (SLOTS == 1 && rule.score != MOEKIT_SCORE_SOFTMAX &&
        !MK_UNLIKELY(__any_sync(MK_WARP, ids[0] >= 0 && peak < MK_TINY_LOGIT)))
        return 0;
    return mk_team_max<L>(peak);
}

/* Each slot's weight before scaling; 0 for a slot without an expert. */
template <int L, int SLOTS>
MK_DEVICE void mk_slot_shares(const mk_weighting &rule, mk_softmax softmax, int top_k,
                              const int (&ids)[SLOTS], const float (&logits)[SLOTS], float peak,
                              float (&shares)[SLOTS]) {
    static_assert(SLOTS == 1 || L == MK_PARTIALS, "a lane's slots make one partial sum");
    float sum = 0;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        shares[i] = i == 0 || i * L < top_k ? mk_slot_score(&rule, logits[i], peak, softmax) : 0;
        sum = i ? sum + shares[i] : shares[i];
    }
    sum = mk_team_sum<L>(sum);
#pragma unroll
    for (int i = 0; i < SLOTS; i++) shares[i] = ids[i] < 0 ? 0 : mk_share(&rule, shares[i], sum);
}
