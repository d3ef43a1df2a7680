#include <stdlib.h>

#include "cases.h"

typedef struct {
    float key;
    int id;
    bool eligible;
} entry;

typedef struct {
    array *ids, *weights;
} choice;

static int best_first(const void *left, const void *right) {
    const entry *a = left, *b = right;
    if (a->eligible != b->eligible) return a->eligible ? -1 : 1;
    if (!isnan(a->key) != !isnan(b->key)) return isnan(a->key) ? 1 : -1;
    if (a->key > b->key || a->key < b->key) return a->key > b->key ? -1 : 1;
    return a->id < b->id ? -1 : 1;
}

static void mark_groups(const moekit_route_options *options, entry *entries, int64_t experts) {
    int64_t size = experts / options->groups;
    entry groups[MOEKIT_MAX_GROUPS];
    FOR(g, options->groups) {
        entry *members = entries + g * size;
        qsort(members, (size_t)size, sizeof *members, best_first);
        groups[g] = (entry){0, (int)g, true};
        FOR(i, options->group_score ? options->group_score : 2)
            groups[g].key += i < size ? members[i].key : 0;
    }
    qsort(groups, (size_t)options->groups, sizeof *groups, best_first);
    FOR(rank, options->groups)
        FOR(i, size) entries[groups[rank].id * size + i].eligible = rank < options->top_groups;
}

/* Returns whether a key is NaN. */
static bool reference_ids(const routing *r, int64_t token, const double *logits, int64_t *ids) {
    int64_t experts = r->logits->cols;
    bool by_score = !r->given_ids && (r->bias || (r->options.groups > 1 && !r->options.by_logit)),
         has_nan = false;
    double logs[MOEKIT_MAX_EXPERTS];
    entry entries[MOEKIT_MAX_EXPERTS];
    log_scores(r->options.score, logits, experts, logs);
    FOR(e, experts) {
        float key = by_score ? (float)exp(logs[e]) + (float)(r->bias ? get(r->bias, 0, e) : 0)
                             : (float)logits[e];
        entries[e] = (entry){key, (int)e, true};
        has_nan |= isnan(key) != 0;
    }
    if (r->options.groups > 1) mark_groups(&r->options, entries, experts);
    qsort(entries, (size_t)experts, sizeof *entries, best_first);
    FOR(slot, r->top_k) {
        ids[slot] = r->given_ids ? (int64_t)get(r->given_ids, token, slot) : entries[slot].id;
        if (ids[slot] == experts || is_padding(r->mask, token)) ids[slot] = -1;
    }
    return has_nan;
}

static choice run_route(const routing *r, layout arrangement) {
    choice c = {output(I32, r->logits->rows, r->top_k, arrangement), NULL};
    c.weights = output(F32, r->logits->rows, r->top_k, arrangement);
    RUN(moekit_route(tensor(r->logits), r->top_k, &r->options, tensor(c.ids), tensor(c.weights),
                     &context));
    same_everywhere(c.ids);
    same_everywhere(c.weights);
    return c;
}

static choice check_route(const routing *r) {
    choice c = run_route(r, any_layout());
    FOR(token, r->logits->rows) {
        double logits[MOEKIT_MAX_EXPERTS], weights[MOEKIT_MAX_TOP_K];
        int64_t ids[MOEKIT_MAX_TOP_K];
        read_row(r->logits, token, logits);
        bool has_nan = reference_ids(r, token, logits, ids);
        reference_weights(&r->options, logits, r->logits->cols, ids, r->top_k, weights);
        FOR(slot, r->top_k) {
            EXPECT(c.ids, token, slot, (double)ids[slot], 0);
            /* Subtracting the peak in float32 costs up to 1e-6; scores under e^-87 become 0. */
            EXPECT(c.weights, token, slot,
                   ids[slot] < 0 ? 0
                   : has_nan     ? NAN
                                 : weights[slot],
                   3e-6 * weights[slot] + 1e-37);
        }
    }
    return c;
}

static routing plain(array *logits, int64_t top_k, int score) {
    return (routing){.logits = logits,
                     .top_k = top_k,
                     .options = {.size = sizeof(moekit_route_options), .score = score}};
}

/* Ties, signed zeros, -inf and NaN, each in a few rows. */
static void add_trouble(array *logits) {
    FOR(token, logits->rows) {
        int64_t kind = below(16);
        FOR(e, logits->cols) {
            double z = get(logits, token, e);
            if (kind == 0) z = trunc(z / 2);
            if (kind == 1) z = chance(2) ? 0.0 : -0.0;
            if ((kind == 2 && !chance(8)) || kind == 3) z = -INFINITY;
            if ((kind == 4 && chance(logits->cols / 2 + 1)) || (kind == 5 && !chance(8))) z = NAN;
            set(logits, token, e, z);
        }
    }
}

void route_random(int variation) {
    routing r = random_routing(variation % 40 == 0 ? 0 : PICK(1, 2, 7, 17, 35));
    add_trouble(r.logits);
    check_route(&r);
}

/* Real families, at batch sizes on both sides of each change of kernel. */
void route_models(int variation) {
    enum { SOFTMAX, SIGMOID, SOFTPLUS };
    static const struct {
        int experts, top_k, score, unnormalized, biased, groups, top_groups, group_score;
    } FAMILIES[] = {
        {8, 2, SOFTMAX, 0, 0, 1, 1, 0},                   /* Mixtral */
        {128, 8, SOFTMAX, 0, 0, 1, 1, 0},                 /* Qwen3 */
        {512, 10, SOFTMAX, 0, 0, 1, 1, 0},                /* Qwen3-Next */
        {64, 8, SOFTMAX, 1, 0, 1, 1, 0},                  /* OLMoE */
        {160, 6, SOFTMAX, 1, 0, 8, 3, MOEKIT_GROUP_MAX},  /* DeepSeek-V2 */
        {256, 8, SIGMOID, 0, 1, 8, 4, MOEKIT_GROUP_TOP2}, /* DeepSeek-V3 */
        {384, 8, SIGMOID, 0, 1, 1, 1, 0},                 /* Kimi-K2 */
        {160, 8, SIGMOID, 0, 1, 1, 1, 0},                 /* GLM-4.5 */
        {256, 6, SOFTPLUS, 0, 1, 1, 1, 0},                /* DeepSeek-V4 */
        {128, 4, SOFTMAX, 0, 0, 1, 1, 0},                 /* gpt-oss */
        {16, 1, SIGMOID, 1, 0, 1, 1, 0},                  /* Llama 4 */
        {32, 8, SOFTMAX, 0, 0, 1, 1, 0},                  /* Granite */
        {64, 6, SOFTMAX, 0, 1, 1, 1, 0},                  /* ERNIE-4.5 */
        {128, 6, SIGMOID, 0, 1, 1, 1, 0},                 /* Nemotron-H */
        {8, 1, SOFTMAX, 1, 0, 1, 1, 0},                   /* Switch */
    };
    int64_t i = variation % LENGTH(FAMILIES), round = variation / LENGTH(FAMILIES);
    routing r = plain(
        noise(round == 2 ? BF16 : F32, round == 0 ? 100 : 2101, FAMILIES[i].experts, TIGHT, 1),
        FAMILIES[i].top_k, FAMILIES[i].score);
    if (round == 2) add_trouble(r.logits);
    r.bias = FAMILIES[i].biased ? noise(F32, 1, FAMILIES[i].experts, TIGHT, 0.02) : NULL;
    r.options.bias = tensor(r.bias);
    r.options.unnormalized = FAMILIES[i].unnormalized;
    r.options.groups = FAMILIES[i].groups;
    r.options.top_groups = FAMILIES[i].top_groups;
    r.options.group_score = FAMILIES[i].group_score;
    check_route(&r);
}

void route_non_finite(int variation) {
    (void)variation;
    routing r = plain(noise(F32, 4, 8, TIGHT, 1), 4, MOEKIT_SCORE_SOFTMAX);
    FOR(e, 8) {
        set(r.logits, 0, e, NAN);
        set(r.logits, 1, e, -INFINITY);
    }
    set(r.logits, 2, 5, INFINITY);
    choice c = check_route(&r);
    FOR(slot, 4) {
        EXPECT(c.ids, 0, slot, (double)slot, 0);
        EXPECT(c.ids, 1, slot, (double)slot, 0);
        EXPECT(c.weights, 1, slot, 0, 0);
    }
    EXPECT(c.ids, 2, 0, 5, 0);

    r = plain(listed(F32, 1, 4, (double[]){1, -INFINITY, -INFINITY, -INFINITY}), 2,
              MOEKIT_SCORE_SOFTMAX);
    c = run_route(&r, TIGHT);
    EXPECT_ALL(c.ids, 0, 1);
    EXPECT_ALL(c.weights, 1, 0);
}

void route_order(int variation) {
    (void)variation;
    routing r = plain(input(F32, 1, 4, TIGHT), 2, MOEKIT_SCORE_SIGMOID);
    r.options.bias = tensor(listed(F32, 1, 4, (double[]){-1, -1, -2, -2}));
    r.options.groups = 2;
    choice c = run_route(&r, TIGHT);
    EXPECT_ALL(c.ids, 0, 1);

    r = plain(listed(F32, 1, 3, (double[]){20, 25, 30}), 1, MOEKIT_SCORE_SIGMOID);
    c = run_route(&r, TIGHT);
    EXPECT_ALL(c.ids, 2);

    for (int64_t tokens = 1; tokens <= 1000; tokens *= 1000) {
        r = plain(noise(F32, tokens, 384, TIGHT, 1), 8, MOEKIT_SCORE_SOFTMAX);
        FOR(e, 384) set(r.logits, tokens / 2, e, 0.5);
        c = run_route(&r, TIGHT);
        FOR(slot, 8) EXPECT(c.ids, tokens / 2, slot, (double)slot, 0);
    }
}

/* The gradient of sum(grad * weights) by central differences of the float64 reference. */
static void check_backward(const routing *r, const array *ids) {
    int64_t tokens = r->logits->rows, experts = r->logits->cols;
    type element = any_float();
    array *grad = noise(element, tokens, r->top_k, any_layout(), 1),
          *result = output(r->logits->type, tokens, experts, any_layout());
    RUN(moekit_route_backward(tensor(grad), tensor(r->logits), tensor(ids), &r->options,
                              tensor(result), &context));
    FOR(token, tokens) {
        double logits[MOEKIT_MAX_EXPERTS], above[MOEKIT_MAX_TOP_K], under[MOEKIT_MAX_TOP_K];
        int64_t chosen[MOEKIT_MAX_TOP_K];
        bool probed[MOEKIT_MAX_EXPERTS] = {0};
        read_row(r->logits, token, logits);
        FOR(slot, r->top_k) {
            chosen[slot] = is_padding(r->mask, token) || get(ids, token, slot) == (double)experts
                               ? -1
                               : (int64_t)get(ids, token, slot);
            if (chosen[slot] >= 0) probed[chosen[slot]] = slot < 12 || slot >= r->top_k - 2;
        }
        /* Probing every expert would be quadratic, so the rest are sampled. */
        FOR(i, 8) probed[below(experts)] = true;
        FOR(e, experts) {
            REQUIRE(isfinite(get(result, token, e)));
            if (!probed[e]) continue;
            const double step = 1e-4, logit = logits[e];
            logits[e] = logit + step;
            reference_weights(&r->options, logits, experts, chosen, r->top_k, above);
            logits[e] = logit - step;
            reference_weights(&r->options, logits, experts, chosen, r->top_k, under);
            logits[e] = logit;
            double slope = 0, size = 0;
            FOR(slot, r->top_k) {
                slope += get(grad, token, slot) * (above[slot] - under[slot]) / (2 * step);
                size += fabs(get(grad, token, slot)) * above[slot];
            }
            /* The terms cancel, so float32 errors scale with their size, not with the result. */
            EXPECT(result, token, e, slope,
                   fabs(slope) * unit_error(result->type) + 2e-6 * size + 1e-7);
        }
    }
}

void route_backward_random(int variation) {
    routing r = random_routing(variation % 40 == 0 ? 0 : PICK(1, 3, 18));
    check_backward(&r, r.given_ids ? r.given_ids : run_route(&r, any_layout()).ids);
}

void route_tiny_scores(int variation) {
    routing r = plain(input(F32, 1, 8, TIGHT), 8,
                      variation < 2 ? MOEKIT_SCORE_SIGMOID : MOEKIT_SCORE_SQRT_SOFTPLUS);
    FOR(e, 8) set(r.logits, 0, e, variation % 2 ? -200 : -50);
    choice c = run_route(&r, TIGHT);
    FOR(slot, 8) EXPECT(c.weights, 0, slot, 0.125, 0);
    FOR(e, 8) set(r.logits, 0, e, get(r.logits, 0, e) + normal());
    check_backward(&r, check_route(&r).ids);
}

void route_last_expert_wins(int variation) {
    int64_t experts = (int64_t[]){1, 3, 60, 384, 1025, 2304}[variation / 2];
    routing r = plain(input(F32, 1, experts, TIGHT), variation % 2 && experts >= 33 ? 33 : 1,
                      MOEKIT_SCORE_SOFTMAX);
    FOR(e, experts) set(r.logits, 0, e, (double)(e - experts) / 64);
    choice c = check_route(&r);
    EXPECT(c.ids, 0, 0, (double)experts - 1, 0);
}

/* Each score function on a fine grid over its whole range. */
void route_score_sweep(int variation) {
    enum { POINTS = 100000 };
    routing r = plain(input(F32, POINTS, 2, TIGHT), 2, variation);
    r.options.unnormalized = 1;
    FOR(i, POINTS) set(r.logits, i, 1, i % 2 ? -86.0 * (double)i / POINTS : 3 * normal());
    choice c = run_route(&r, TIGHT);
    FOR(i, POINTS) {
        double logits[2], logs[2];
        read_row(r.logits, i, logits);
        log_scores(variation, logits, 2, logs);
        double score = exp(logs[1]);
        EXPECT(c.weights, i, logits[1] <= 0, score, 8 * unit_error(F32) * score);
    }
}
