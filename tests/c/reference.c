/* Routing and activations the plain way, in float64, and random routing problems. */
#include "cases.h"

void read_row(const array *a, int64_t row, double *values) {
    FOR(col, a->cols) values[col] = get(a, row, col);
}

double log_sum_exp(const double *logs, int64_t count) {
    double peak = -1e300, sum = 0;
    FOR(i, count) peak = fmax(peak, logs[i]);
    FOR(i, count) sum += exp(logs[i] - peak);
    return peak + log(sum);
}

static double softplus(double z) { return fmax(z, 0) + log1p(exp(-fabs(z))); }

void log_scores(int score, const double *logits, int64_t experts, double *logs) {
    double log_sum = score == MOEKIT_SCORE_SOFTMAX ? log_sum_exp(logits, experts) : 0;
    FOR(e, experts) {
        double z = logits[e];
        if (score == MOEKIT_SCORE_SOFTMAX) logs[e] = log_sum == -INFINITY ? z : z - log_sum;
        if (score == MOEKIT_SCORE_SIGMOID) logs[e] = -softplus(-z);
        if (score == MOEKIT_SCORE_SQRT_SOFTPLUS) logs[e] = isnan(z) ? z : log(softplus(z)) / 2;
    }
}

void reference_weights(const moekit_route_options *options, const double *logits, int64_t experts,
                       const int64_t *ids, int64_t top_k, double *weights) {
    double logs[MOEKIT_MAX_EXPERTS], chosen[MOEKIT_MAX_TOP_K + 1];
    log_scores(options->score, logits, experts, logs);
    FOR(slot, top_k) chosen[slot] = ids[slot] < 0 ? -INFINITY : logs[ids[slot]];
    chosen[top_k] = log((double)options->epsilon);
    double log_sum = options->unnormalized ? 0 : log_sum_exp(chosen, top_k + 1);
    FOR(slot, top_k)
        weights[slot] = chosen[slot] == -INFINITY ? 0
                                                  : exp(chosen[slot] - log_sum) *
                                                        (options->has_scale ? options->scale : 1);
}

array *random_mask(int64_t tokens) {
    if (!chance(3)) return NULL;
    array *mask = input((type)PICK(BOOL, U8, I32, I64), 1, tokens, TIGHT);
    FOR(token, tokens) set(mask, 0, token, !chance(3));
    return mask;
}

bool is_padding(const array *mask, int64_t token) { return mask && get(mask, 0, token) == 0; }

static int64_t at_most(int64_t value, int64_t bound) { return value < bound ? value : bound; }

routing random_routing(int64_t tokens) {
    int64_t experts = PICK(1, 3, 8, 8, 16, 20, 32, 60, 64, 128, 128, 160, 256, 256, 384, 512, 1024,
                           1025, 2304, 4096),
            groups = PICK(1, 1, 1, 2, 3, 4, 5, 8, 8, 16, 64);
    if (experts % groups) groups = 1;
    routing r = {.options = {.size = sizeof r.options, .groups = (int32_t)groups}};
    r.options.top_groups = 1 + (int32_t)below(groups);
    r.options.group_score = (int32_t)PICK(0, 0, 1, 2, 3, 5);
    r.options.score = (int32_t)below(3);
    r.options.unnormalized = chance(3);
    r.options.epsilon = chance(5) ? 1e-20F : chance(8) ? 0.25F : 0;
    r.options.has_scale = chance(2);
    r.options.scale = r.options.has_scale ? 2.5F : 0;
    r.top_k = at_most(PICK(1, 2, 2, 4, 6, 8, 8, 10, 16, 20, 33, 64, 256),
                      experts / groups * r.options.top_groups);
    type element = any_float();
    r.logits = noise(element, tokens, experts, any_layout(), 2);
    if (chance(2)) r.bias = noise((type)PICK(F32, F32, F32, BF16), 1, experts, TIGHT, 0.05);
    r.mask = random_mask(tokens);
    if (chance(6)) r.given_ids = random_ids(tokens, r.top_k, experts);
    r.options.by_logit = !r.bias && chance(3);
    r.options.bias = tensor(r.bias);
    r.options.mask = tensor(r.mask);
    r.options.given_ids = tensor(r.given_ids);
    return r;
}

void draw_limits(moekit_activate_options *options) {
    if (options->activation >= MOEKIT_SWIGLU_STEP && options->limit == 0) options->limit = 1.25F;
    if (chance(3)) options->up_limit = chance(3) ? INFINITY : 2.5F;
}

static double soft_cap(double value, double cap) {
    return isinf(cap) ? value : cap * tanh(value / cap);
}

double reference_activation(const moekit_activate_options *options, double gate, double up) {
    const double limit = options->limit == 0 ? INFINITY : options->limit,
                 alpha = options->alpha == 0 ? 1 : options->alpha, g = gate > limit ? limit : gate,
                 up_limit = options->up_limit == 0 ? limit : options->up_limit,
                 sigmoid = 1 / (1 + exp(-alpha * gate)),
                 clamped = fabs(up) > up_limit ? copysign(up_limit, up) : up,
                 u = is_gated(options) ? clamped + options->up_offset : 1;
    switch (options->activation) {
    case MOEKIT_SWIGLU:
    case MOEKIT_SILU: return g / (1 + exp(-alpha * g)) * u;
    case MOEKIT_GEGLU:
    case MOEKIT_GELU: return g * erfc(-g / sqrt(2)) / 2 * u;
    case MOEKIT_GEGLU_TANH:
    case MOEKIT_GELU_TANH:
        return g * (1 + tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))) / 2 * u;
    case MOEKIT_SWIGLU_STEP: return (gate * sigmoid > limit ? limit : gate * sigmoid) * u;
    case MOEKIT_SITU:
        return soft_cap(gate, limit) * sigmoid * (soft_cap(up, up_limit) + options->up_offset);
    case MOEKIT_RELU: return g < 0 ? 0 : g;
    default: return g < 0 ? 0 : g * g;
    }
}

/* By a difference towards zero, so that a value at the limit counts as inside. It stops at ReLU's
 * corner, where the slope is 0. */
double reference_slope(const moekit_activate_options *options, double gate, double up, bool of_up) {
    const double value = reference_activation(options, gate, up);
    if (of_up) {
        const double step = copysign(1e-7, up);
        return (value - reference_activation(options, gate, up - step)) / step;
    }
    const double step = gate == 0 ? 1e-7 : copysign(fmin(1e-7, fabs(gate)), gate);
    return (value - reference_activation(options, gate - step, up)) / step;
}
