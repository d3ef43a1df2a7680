/* Scores on the CPU. Routing works on a tile of tokens, one a lane, so that choosing and summing
 * never cross lanes; passes over a token's whole row put its experts in the lanes instead. */
#ifndef MK_CPU_SCORES_H
#define MK_CPU_SCORES_H

#include "cpu/simd.h"

#include "math/scores.h"

/* Lanes past the last expert get -inf, whose score is 0. */
MK_INLINE vf mk_load_logits(const mk_matrix *logits, int64_t token, int64_t expert) {
    const char *row = mk_row(logits, token);
    if (expert + MK_LANES <= logits->cols) return vf_load(logits->type, row, expert);
    mk_lanes tail = {.floats = vf_set(-INFINITY)};
    for (int64_t e = expert; e < logits->cols; e++)
        tail.f[e - expert] = mk_load_float(logits->type, row, e);
    return tail.floats;
}

/* A token's largest logit, in every lane. */
MK_INLINE vf mk_row_peak(const mk_matrix *logits, int64_t token) {
    vi peak = mk_rank(vf_set(MK_LOWEST_PEAK));
    for (int64_t e = 0; e < logits->cols; e += MK_LANES)
        peak = vi_max(peak, mk_rank(mk_load_logits(logits, token, e)));
    return mk_key_of_rank(vi_set(vi_max_lane(peak)));
}

/* Folds `count` partial sums, a lane's token each, in the order of math/scores.h. */
MK_INLINE vf mk_fold(vf *partials, int count) {
    for (int half = MK_PARTIALS / 2; half > 0; half /= 2) {
        for (int i = half; i < count && i < 2 * half; i++) partials[i - half] += partials[i];
    }
    return partials[0];
}

MK_INLINE vf mk_sum_slots(const vf *terms, int count) {
    vf partials[MK_PARTIALS];
    partials[0] = vf_set(0);
    for (int i = 0; i < count; i++)
        partials[i % MK_PARTIALS] =
            i < MK_PARTIALS ? terms[i] : partials[i % MK_PARTIALS] + terms[i];
    return mk_fold(partials, count);
}

typedef struct {
    int64_t first;
    int count;
} mk_tile;

MK_INLINE int64_t mk_tiles(int64_t tokens) { return mk_ceil_div(tokens, MK_LANES); }

MK_INLINE mk_tile mk_tile_at(int64_t index, int64_t tokens) {
    return (mk_tile){index * MK_LANES, (int)mk_min(tokens - index * MK_LANES, MK_LANES)};
}

MK_INLINE mk_softmax mk_tile_softmax(const mk_matrix *logits, mk_tile tile) {
    enum { VECTORS = MK_PARTIALS / MK_LANES };
    mk_lanes peaks = {0};
    vf partials[VECTORS][MK_LANES] = {0};
    for (int lane = 0; lane < tile.count; lane++) {
        mk_lanes peak = {.floats = mk_row_peak(logits, tile.first + lane)};
        peaks.f[lane] = peak.f[0];
        for (int64_t e = 0; e < logits->cols; e += MK_LANES) {
            partials[e / MK_LANES % VECTORS][lane] +=
                mk_exp(mk_load_logits(logits, tile.first + lane, e) - peak.floats);
        }
    }
    vf by_token[MK_PARTIALS];
    for (int v = 0; v < VECTORS; v++) vf_transpose(partials[v]);
    memcpy(by_token, partials, sizeof by_token);
    return (mk_softmax){peaks.floats, mk_inverse_sum(mk_fold(by_token, MK_PARTIALS))};
}

/* A slot of each token in the tile: its expert, or a negative number for none. */
MK_INLINE vi mk_load_experts(const mk_matrix *ids, const mk_matrix *mask, mk_tile tile, int slot,
                             int64_t experts) {
    mk_lanes lanes = {.ints = vi_set(MK_NO_EXPERT)};
    for (int lane = 0; lane < tile.count; lane++) {
        int64_t token = tile.first + lane;
        if (!mk_is_padding(mask, token))
            lanes.i[lane] = mk_expert(mk_get_int(ids, token, slot), experts);
    }
    return lanes.ints;
}

MK_INLINE vf mk_gather_logits(const mk_matrix *logits, mk_tile tile, vi experts) {
    mk_lanes ids = {.ints = experts}, chosen = {.floats = vf_set(-INFINITY)};
    for (int lane = 0; lane < tile.count; lane++) {
        if (ids.i[lane] >= 0) chosen.f[lane] = mk_get_float(logits, tile.first + lane, ids.i[lane]);
    }
    return chosen.floats;
}

/* Each slot's weight before scaling, from its logit. */
MK_INLINE void mk_slot_shares(const mk_weighting *rule, mk_softmax softmax, int top_k,
                              const vf *logits, vf *shares) {
    vf peak = vf_set(MK_LOWEST_PEAK);
    for (int slot = 0; slot < top_k; slot++)
        peak = vf_select(logits[slot] > peak, logits[slot], peak);
    for (int slot = 0; slot < top_k; slot++)
        shares[slot] = mk_slot_score(rule, logits[slot], peak, softmax);
    vf sum = mk_sum_slots(shares, top_k);
    for (int slot = 0; slot < top_k; slot++) shares[slot] = mk_share(rule, shares[slot], sum);
}

#endif
