#include "cases.h"

/* A token's part in the loss, before dividing by the numbers of tokens and sequences. */
static double reference_term(const array *counts, int64_t sequence, int score, const double *logits,
                             int64_t experts) {
    if (!counts) return pow(log_sum_exp(logits, experts), 2);
    double logs[MOEKIT_MAX_EXPERTS], slots = 0, term = 0;
    log_scores(score, logits, experts, logs);
    double log_sum = log_sum_exp(logs, experts);
    FOR(e, experts) {
        slots += get(counts, sequence, e);
        term += get(counts, sequence, e) * exp(logs[e] - log_sum);
    }
    return slots == 0 ? 0 : (double)experts * term / slots;
}

/* The balance loss, or without counts the z-loss; gradients by central differences. */
static array *check_loss(const array *logits, const array *counts, const array *mask, int score) {
    int64_t tokens = logits->rows, experts = logits->cols, sequences = counts ? counts->rows : 1,
            length = tokens / sequences;
    moekit_loss_options options = {sizeof options, tensor(mask), score};
    array *loss = output(F32, 1, 1, TIGHT), *grad_loss = listed(F32, 1, 1, (double[]){3});
    give_workspace(moekit_loss_workspace_size(tokens, sequences));
    RUN(counts
            ? moekit_balance_loss(tensor(logits), tensor(counts), &options, tensor(loss), &context)
            : moekit_z_loss(tensor(logits), &options, tensor(loss), &context));
    array *grad = output(logits->type, tokens, experts, any_layout());
    give_workspace(moekit_loss_workspace_size(tokens, sequences));
    RUN(counts ? moekit_balance_loss_backward(tensor(grad_loss), tensor(logits), tensor(counts),
                                              &options, tensor(grad), &context)
               : moekit_z_loss_backward(tensor(grad_loss), tensor(logits), &options, tensor(grad),
                                        &context));

    double *real = scratch(sequences, sizeof *real), live = 0, total = 0, row[MOEKIT_MAX_EXPERTS];
    FOR(token, tokens) real[token / length] += !is_padding(mask, token);
    FOR(sequence, sequences) live += real[sequence] > 0;
    FOR(token, tokens) {
        int64_t sequence = token / length;
        double factor = is_padding(mask, token) ? 0 : 1 / (real[sequence] * live), step = 1e-4;
        read_row(logits, token, row);
        double term = reference_term(counts, sequence, score, row, experts);
        total += factor * term;
        FOR(e, experts) REQUIRE(isfinite(get(grad, token, e)));
        FOR(probe, 3) {
            int64_t e = probe ? below(experts) : experts - 1;
            row[e] += step;
            double above = reference_term(counts, sequence, score, row, experts);
            row[e] -= 2 * step;
            double slope = 3 * factor *
                           (above - reference_term(counts, sequence, score, row, experts)) /
                           (2 * step);
            row[e] += step;
            EXPECT(grad, token, e, slope,
                   (unit_error(grad->type) + 1e-5) * fabs(slope) + 2e-6 * factor * (term + 1) +
                       3e-8);
        }
    }
    EXPECT(loss, 0, 0, total, 2e-6 * total + 1e-7);
    return loss;
}

static array *check_count(const array *ids, const array *mask, int64_t sequences, int64_t experts) {
    array *expected = input(I64, sequences, experts, any_layout()),
          *counts = output(I32, sequences, experts, TIGHT);
    FOR(token, ids->rows)
        FOR(slot, is_padding(mask, token) ? 0 : ids->cols) {
            int64_t id = (int64_t)get(ids, token, slot), sequence = token / (ids->rows / sequences);
            if (id >= 0 && id < experts)
                set(expected, sequence, id, get(expected, sequence, id) + 1);
        }
    RUN(moekit_count(tensor(ids), tensor(mask), tensor(counts), &context));
    EXPECT_SAME(counts, expected);
    return chance(2) ? counts : expected;
}

void losses_random(int variation) {
    int64_t sequences = PICK(1, 1, 3, 5), experts = PICK(1, 3, 8, 60, 128, 1025);
    int64_t tokens = variation % 20 == 0 ? 0 : sequences * PICK(1, 2, 19, experts > 8 ? 40 : 2500);
    type element = any_float();
    array *logits = noise(element, tokens, experts, any_layout(), 2), *mask = random_mask(tokens);
    FOR(e, tokens ? experts : 0) set(logits, 0, e, get(logits, 0, e) - 150);
    array *counts =
        check_count(random_ids(tokens, 1 + below(8), experts), mask, sequences, experts);
    check_loss(logits, counts, mask, variation % 3);
    check_loss(logits, NULL, mask, 0);
}

void losses_small_examples(int variation) {
    (void)variation;
    array *logits = input(F32, 4, 2, TIGHT), *ids = input(I32, 4, 1, TIGHT);
    FOR(token, 4) set(logits, token, 0, log(9));
    array *loss = check_loss(logits, check_count(ids, NULL, 1, 2), NULL, MOEKIT_SCORE_SOFTMAX);
    EXPECT(loss, 0, 0, 1.8, 1e-6);
    loss = check_loss(logits, listed(I32, 1, 2, (double[]){2, 2}), NULL, MOEKIT_SCORE_SIGMOID);
    EXPECT(loss, 0, 0, 1, 1e-6);
}

static bool comes_before(const array *weights, int64_t top_k, int64_t a, int64_t b) {
    double first = weights ? get(weights, a / top_k, a % top_k) : 0,
           second = weights ? get(weights, b / top_k, b % top_k) : 0;
    if (!isnan(first) != !isnan(second)) return isnan(second);
    return first > second || (!(first < second) && a < b);
}

void drop_random(int variation) {
    int64_t tokens = variation % 20 == 0 ? 0 : PICK(1, 9, 100, 420), top_k = PICK(1, 2, 5),
            experts = PICK(1, 3, 8, 130), slots = tokens * top_k;
    int64_t capacity = below(slots / experts + 2);
    array *ids = random_ids(tokens, top_k, experts), *weights = NULL, *capacities = NULL;
    if (variation % 3) {
        type element = any_float();
        weights = noise(element, tokens, top_k, any_layout(), 1);
        FOR(token, tokens) {
            if (chance(2)) set(weights, token, 0, chance(9) ? NAN : trunc(normal()));
        }
    }
    if (chance(3)) {
        capacities = input(any_int(), 1, experts, TIGHT);
        FOR(e, experts) set(capacities, 0, e, (double)below(capacity + 3) - 1);
    }
    array *kept = output(ids->type, tokens, top_k, any_layout());
    give_workspace(moekit_drop_workspace_size(tokens, top_k, experts));
    RUN(moekit_drop(tensor(ids), experts, capacity,
                    OPTIONS(moekit_drop_options, tensor(weights), tensor(capacities)), tensor(kept),
                    &context));
    FOR(slot, slots) {
        double id = get(ids, slot / top_k, slot % top_k), ahead = 0;
        FOR(other, slots)
            ahead += get(ids, other / top_k, other % top_k) == id &&
                     comes_before(weights, top_k, other, slot);
        bool stays = id >= 0 && id < (double)experts &&
                     ahead < (capacities ? get(capacities, 0, (int64_t)id) : (double)capacity);
        EXPECT(kept, slot / top_k, slot % top_k, stays ? id : -1, 0);
    }
}

static void check_random_routing(int64_t tokens, type element) {
    array *ids = random_ids(tokens, 2, 8), *weights = noise(element, tokens, 2, any_layout(), 1),
          *draws = noise(element, 1, tokens, TIGHT, 1);
    FOR(token, tokens) {
        if (chance(4)) set(draws, 0, token, chance(3) ? NAN : 2 * get(weights, token, 1));
    }
    array *kept = output(ids->type, tokens, 2, any_layout());
    RUN(moekit_random_routing(tensor(ids), tensor(weights), tensor(draws), tensor(kept), &context));
    FOR(token, tokens)
        FOR(slot, 2)
            EXPECT(kept, token, slot,
                   slot && 2 * get(weights, token, 1) < get(draws, 0, token)
                       ? -1
                       : get(ids, token, slot),
                   0);
}

static void check_share_capacity(int64_t workers, int64_t experts) {
    type element = any_int();
    array *counts = input(element, workers, experts, any_layout()),
          *capacities = input(any_int(), 1, experts, TIGHT);
    FOR(e, experts) {
        set(capacities, 0, e, (double)below(20) - 1);
        FOR(worker, workers) set(counts, worker, e, (double)below(9));
    }
    array *granted = output(element, workers, experts, any_layout());
    RUN(moekit_share_capacity(tensor(counts), tensor(capacities), tensor(granted), &context));
    FOR(e, experts) {
        double asked = 0;
        FOR(worker, workers) {
            EXPECT(granted, worker, e,
                   fmin(get(counts, worker, e), fmax(0, get(capacities, 0, e) - asked)), 0);
            asked += get(counts, worker, e);
        }
    }
}

/* Counts so large that float32 could not tell them apart. */
static void check_balance_bias(int64_t experts) {
    array *counts = input(any_int(), 1, experts, TIGHT), *bias = noise(F32, 1, experts, TIGHT, 1),
          *nudged = output(F32, 1, experts, TIGHT);
    double total = 0;
    FOR(e, experts) {
        set(counts, 0, e, 1e9 + (double)(e % 3));
        total += get(counts, 0, e);
    }
    RUN(moekit_balance_bias(tensor(bias), tensor(counts), 0.125F, tensor(nudged), &context));
    FOR(e, experts) {
        double gap = total / (double)experts - get(counts, 0, e);
        EXPECT(nudged, 0, e, (float)(get(bias, 0, e) + 0.125 * ((gap > 0) - (gap < 0))), 0);
    }
    bias->is_output = true;
    RUN(moekit_balance_bias(tensor(bias), tensor(counts), 0.125F, tensor(bias), &context));
    EXPECT_SAME(bias, nudged);
}

void gates_random(int variation) {
    check_random_routing(variation < 4 ? 0 : PICK(1, 70, 9000), (type)(variation % 4));
    check_share_capacity(variation % 5, PICK(1, 8, 300));
    check_balance_bias(PICK(1, 3, 128, 4096));
}
