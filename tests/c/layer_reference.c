/* The layer in float64, an expert at a time, with the roundings that the library documents. */
#include "experts.h"

typedef struct {
    int64_t token, slot, row;
    double weight;
} member;

/* One expert's rows and matrices, and room for one row's steps. */
typedef struct {
    const layer *l;
    bool backward;
    int64_t hidden, width, count, end_row;
    member *members;
    double *first_by_output, *first_by_input, *down_by_output, *down_by_input;
    estimates x, preactivation, activated, result;
    adapter_walk first_lora, down_lora;
} walk;

static walk begin_walk(const layer *l, bool backward) {
    walk w = {
        .l = l, .backward = backward, .hidden = l->problem.inputs, .width = l->problem.outputs};
    w.members = scratch(l->rows, sizeof *w.members);
    w.first_by_output = scratch(l->outputs * w.hidden, sizeof(double));
    w.first_by_input = scratch(l->outputs * w.hidden, sizeof(double));
    w.down_by_output = scratch(w.width * w.hidden, sizeof(double));
    w.down_by_input = scratch(w.width * w.hidden, sizeof(double));
    w.x = zeros(w.hidden);
    w.preactivation = part_of(zeros(l->outputs + l->kept_ranks), 0, l->outputs);
    w.activated = zeros(w.width);
    w.result = zeros(w.hidden);
    w.first_lora = begin_adapter(&l->gate_up_lora, l->x->type);
    w.down_lora = begin_adapter(&l->down_lora, l->x->type);
    return w;
}

/* Experts must be entered in order. */
static void enter_expert(walk *w, int64_t expert) {
    const layer *l = w->l;
    w->count = 0;
    if (l->ids) {
        FOR(token, l->ids->rows)
            FOR(slot, l->ids->cols)
                if (expert_of_slot(l, token, slot) == expert)
                    w->members[w->count++] = (member){
                        token, slot, w->end_row++, l->weights ? get(l->weights, token, slot) : 1};
    } else {
        w->end_row = first_row_of(l->offsets, expert + 1, l->rows);
        for (int64_t row = first_row_of(l->offsets, expert, l->rows); row < w->end_row; row++)
            w->members[w->count++] = (member){row, 0, row, 1};
    }
    enter_adapter(&w->first_lora, expert);
    enter_adapter(&w->down_lora, expert);
    if (!w->count) return;
    style first = l->style;
    first.in_fp8 &= !(first.nibbles && l->coded_x.codes); /* those rows are not rounded again */
    decode_expert(&l->gate_up, &first, w->backward, expert, w->first_by_output, w->first_by_input,
                  l->outputs);
    if (l->up.values)
        decode_expert(&l->up, &first, w->backward, expert,
                      w->first_by_output + w->width * w->hidden, w->first_by_input + w->width,
                      l->outputs);
    decode_expert(&l->down, &l->style, w->backward, expert, w->down_by_output, w->down_by_input,
                  w->hidden);
}

static void read_input(const walk *w, const member *m) {
    read_exact(w->l->x, m->token, w->x);
    FOR(i, w->l->weights_on_input ? w->hidden : 0)
        w->x.values[i] = round_to(w->l->x->type, (float)(m->weight * w->x.values[i]));
}

/* An ungated activation ignores what this gives for an up. */
static int64_t column(const walk *w, int64_t i, bool up) {
    if (!is_gated(&w->l->activation)) return i;
    return w->l->activation.interleaved ? 2 * i + up : i + up * w->width;
}

/* Float32 formulas are good to a few ulps of the result, or of its inputs' product. */
static double formula_variance(double value, double up) {
    return squared(1e-6 * value) + squared(3e-7 * (fabs(up) + 1));
}

/* The library's preactivation is one of the two ends that the estimate's range rounds to. */
static void activate(const walk *w) {
    const type element = w->l->x->type;
    const estimates h = w->preactivation;
    FOR(i, w->width) {
        double ends[2][2], least = INFINITY, most = -INFINITY;
        FOR(up, 2)
            FOR(end, 2) {
                const int64_t col = column(w, i, up);
                ends[up][end] =
                    round_to(element, h.values[col] + (end ? 3 : -3) * sqrt(h.variances[col]));
            }
        FOR(g, ends[0][0] == ends[0][1] ? 1 : 2)
            FOR(u, ends[1][0] == ends[1][1] ? 1 : 2) {
                const double value =
                    reference_activation(&w->l->activation, ends[0][g], ends[1][u]);
                least = fmin(least, value);
                most = fmax(most, value);
            }
        w->activated.values[i] = (least + most) / 2;
        w->activated.variances[i] =
            squared((most - least) / 2) + formula_variance(most, ends[1][0]);
    }
}

/* Likewise, its code is one of those of the two ends. */
static void round_to_fp8(estimates e, bool by_rows) {
    const int64_t length = by_rows ? e.count : 128;
    /* The tensor cores hold a sum for a whole block, and truncate it at every step. */
    const double of_sum = FP8_SUM_VARIANCE * squared(fmax((double)length / 256, 1));
    for (int64_t first = 0; first < e.count; first += length) {
        const estimates block =
            part_of(e, first, e.count - first < length ? e.count - first : length);
        double largest = 1e-4;
        FOR(i, block.count) largest = fmax(largest, fabs(block.values[i]));
        const double scale = by_rows ? exp2(ceil(log2(largest / 448))) : largest / 448;
        FOR(i, block.count) {
            const double value = block.values[i],
                         stray = 3 * sqrt(block.variances[i]) + (by_rows ? 0 : 1e-5) * fabs(value),
                         least = scale * round_to(E4M3, fmax((value - stray) / scale, -448)),
                         most = scale * round_to(E4M3, fmin((value + stray) / scale, 448));
            block.values[i] = (least + most) / 2;
            block.variances[i] = squared((most - least) / 2) + of_sum * squared(value);
        }
    }
}

/* Before its row's scale is known, it is rounded to its type. */
static void round_activation(const walk *w) {
    const estimates e = w->activated;
    FOR(i, e.count) {
        const double stray = 3 * sqrt(e.variances[i]),
                     least = round_to(w->l->x->type, e.values[i] - stray),
                     most = round_to(w->l->x->type, e.values[i] + stray);
        e.values[i] = (least + most) / 2;
        e.variances[i] = squared((most - least) / 6);
    }
}

void round_row_to_fp8(estimates e) { round_to_fp8(e, true); }

static void expect_unused_rows(const layer *l, const array *preactivation, int64_t end_row) {
    const estimates nothing = zeros(l->outputs);
    const int64_t first_row = l->ids ? 0 : first_row_of(l->offsets, 0, l->rows);
    FOR(row, l->rows)
        if (row < first_row || row >= end_row) EXPECT_ROW(preactivation, row, nothing);
}

/* A token's slots with one expert stray alike, so their errors add and not their variances. */
static int count_repeats(const walk *w, const member *m) {
    int repeats = 0;
    FOR(i, w->count) repeats += w->members[i].token == m->token;
    return repeats;
}

/* A grouped row is its own token, and is rounded only once. */
static void add_to_token(const walk *w, estimates sums, const member *m, double weight,
                         double rounding) {
    if (w->l->ids) add_rounding(w->l->x->type, w->result);
    const int repeats = count_repeats(w, m);
    FOR(i, w->hidden) w->result.variances[i] *= repeats;
    add_scaled(part_of(sums, m->token * w->hidden, w->hidden), weight, w->result, rounding);
}

/* Gives NaN to each token that has a lost slot and, if they are given, to the slot's weight. */
static void lose_slots(const layer *l, estimates tokens, double *weights) {
    FOR(slot, l->problem.bad_ids ? l->rows : 0) {
        const int64_t token = slot / l->problem.top_k, hidden = l->x->cols;
        if (!is_lost(l, token, slot % l->problem.top_k)) continue;
        FOR(col, hidden) tokens.values[token * hidden + col] = NAN;
        if (weights) weights[slot] = NAN;
    }
}

void check_forward(const layer *l, const layer_outputs *outputs, int count) {
    walk w = begin_walk(l, false);
    const bool in_fp8 = l->style.in_fp8, by_rows = in_fp8 && l->problem.nibbles;
    const fp8 coded_x = in_fp8 && !l->coded_x.codes ? plainly_quantized(l->x) : l->coded_x;
    const estimates y = zeros(l->x->rows * w.hidden);
    bool *sick = scratch(l->x->rows, sizeof *sick);
    FOR(token, l->x->rows) read_exact(l->shared, token, part_of(y, token * w.hidden, w.hidden));
    FOR(expert, l->problem.experts) {
        enter_expert(&w, expert);
        for (const member *m = w.members; m < w.members + w.count; m++) {
            sick[m->token] = expert == l->sick_expert;
            if (sick[m->token]) continue;
            in_fp8 && !by_rows ? read_for_fp8_cores(coded_x, m->token, w.x) : read_input(&w, m);
            if (by_rows && !l->coded_x.codes) round_row_to_fp8(w.x);
            read_exact(l->gate_up_bias, expert, w.preactivation);
            add_rounding(F32, w.preactivation);
            add_product(w.preactivation, w.x, w.first_by_input);
            add_term(&w.first_lora, false, w.preactivation, w.x);
            FOR(run, count) EXPECT_ROW(outputs[run].preactivation, m->row, w.preactivation);
            if (in_fp8) read_exact(outputs->preactivation, m->row, w.preactivation);
            activate(&w);
            if (by_rows) round_activation(&w);
            in_fp8 ? round_to_fp8(w.activated, by_rows) : add_rounding(l->x->type, w.activated);
            read_exact(l->down_bias, expert, w.result);
            add_product(w.result, w.activated, w.down_by_input);
            add_term(&w.down_lora, false, w.result, w.activated);
            add_to_token(&w, y, m, l->weights_on_input ? 1 : m->weight, 0);
        }
    }
    lose_slots(l, y, NULL);
    FOR(run, count) {
        expect_unused_rows(l, outputs[run].preactivation, w.end_row);
        FOR(token, l->x->rows)
            if (!sick[token])
                EXPECT_ROW(outputs[run].y, token, part_of(y, token * w.hidden, w.hidden));
    }
}

typedef struct {
    estimates grad_y, grad_activated, grad_preactivation; /* of a row */
    estimates gate_up, down, gate_up_bias, down_bias;     /* of an expert */
    estimates x, weights;                                 /* of all tokens */
    double expert_rounding, token_rounding;
} sums;

static void add_dot(estimates sum, estimates a, estimates b) {
    FOR(i, a.count) {
        sum.values[0] += a.values[i] * b.values[i];
        sum.variances[0] += a.variances[i] * squared(b.values[i]) +
                            b.variances[i] * squared(a.values[i]) +
                            squared(3e-6 * a.values[i] * b.values[i]);
    }
}

/* From the preactivation, which is exact, to `activated` and the preactivation's gradient. */
static void differentiate(const walk *w, const sums *s, double weight) {
    const moekit_activate_options *options = &w->l->activation;
    FOR(i, w->width) {
        const double gate = w->preactivation.values[column(w, i, false)],
                     up = w->preactivation.values[column(w, i, true)],
                     incoming = weight * s->grad_activated.values[i];
        w->activated.values[i] = reference_activation(options, gate, up);
        w->activated.variances[i] = formula_variance(w->activated.values[i], up);
        FOR(of_up, is_gated(options) ? 2 : 1) {
            const double slope = reference_slope(options, gate, up, of_up);
            const int64_t col = column(w, i, of_up);
            s->grad_preactivation.values[col] = incoming * slope;
            s->grad_preactivation.variances[col] =
                squared(weight * slope) * s->grad_activated.variances[i] +
                squared(incoming) * formula_variance(slope, 2 * up + copysign(1, up));
        }
    }
    add_rounding(w->l->x->type, s->grad_preactivation);
}

static void add_member(const walk *w, const sums *s, int64_t expert, const member *m) {
    const layer *l = w->l;
    const type element = l->x->type;
    const double weight = l->weights_on_input ? 1 : m->weight;
    const estimates grad_weight = part_of(s->weights, m->token * l->problem.top_k + m->slot, 1);
    read_exact(l->grad_y, m->token, s->grad_y);
    clear(s->grad_activated);
    add_product(s->grad_activated, s->grad_y, w->down_by_output);
    add_term(&w->down_lora, true, s->grad_activated, s->grad_y);
    add_rounding(element, s->grad_activated);
    differentiate(w, s, weight);

    clear(w->result);
    add_product(w->result, s->grad_preactivation, w->first_by_output);
    add_term(&w->first_lora, true, w->result, s->grad_preactivation);
    add_to_token(w, s->x, m, l->weights_on_input ? m->weight : 1, s->token_rounding);
    if (l->weights_on_input) {
        read_exact(l->x, m->token, w->x);
        add_dot(grad_weight, w->x, w->result);
    } else if (l->ids) {
        read_exact(l->down_bias, expert, w->result);
        add_dot(grad_weight, s->grad_y, w->result);
        add_dot(grad_weight, s->grad_activated, w->activated);
    }

    FOR(i, w->width) {
        w->activated.values[i] *= weight;
        w->activated.variances[i] *= weight * weight;
    }
    add_rounding(element, w->activated);
    read_input(w, m);
    if (!is_packed(&l->down)) add_outer(s->down, s->grad_y, w->activated, s->expert_rounding);
    if (!is_packed(&l->gate_up))
        add_outer(s->gate_up, w->x, s->grad_preactivation, s->expert_rounding);
    add_factor_gradients(&w->down_lora, w->activated, s->grad_y, count_repeats(w, m));
    add_factor_gradients(&w->first_lora, w->x, s->grad_preactivation, count_repeats(w, m));
    add_scaled(s->down_bias, weight, s->grad_y, 0);
    add_scaled(s->gate_up_bias, 1, s->grad_preactivation, 0);
}

static void expect_expert(const walk *w, const sums *s, int64_t expert, const layer_gradients *g) {
    expect_gradient(&g->gate_up, expert, s->gate_up, true, 0, "gradients.gate_up");
    expect_gradient(&g->up, expert, s->gate_up, true, w->width, "gradients.up");
    expect_gradient(&g->down, expert, s->down, false, 0, "gradients.down");
    expect_factor_gradients(&w->first_lora, expert, g->gate_up_lora);
    expect_factor_gradients(&w->down_lora, expert, g->down_lora);
    EXPECT_ROW(g->gate_up_bias, expert, s->gate_up_bias);
    EXPECT_ROW(g->down_bias, expert, s->down_bias);
}

static type coarsest_type(const layer *l) {
    const type first = l->gate_up.values->type, second = l->down.values->type;
    return first == BF16 || second == BF16 ? BF16 : first == F16 || second == F16 ? F16 : F32;
}

void check_backward(const layer *l, const array *preactivation, const layer_gradients *gradients,
                    int count) {
    walk w = begin_walk(l, true);
    const int64_t tokens = l->x->rows, top_k = l->problem.top_k;
    sums s = {.grad_y = zeros(w.hidden),
              .grad_activated = zeros(w.width),
              .grad_preactivation = zeros(l->outputs),
              .gate_up = zeros(w.hidden * l->outputs),
              .down = zeros(w.hidden * w.width),
              .gate_up_bias = zeros(l->outputs),
              .down_bias = zeros(w.hidden),
              .x = zeros(tokens * w.hidden),
              .weights = zeros(l->rows)};
    if (l->problem.in_pieces) s.token_rounding = (double)top_k * squared(unit_error(l->x->type));
    bool *sick = scratch(tokens, sizeof *sick);
    FOR(expert, l->problem.experts) {
        enter_expert(&w, expert);
        FOR(i, w.count) sick[w.members[i].token] = expert == l->sick_expert;
        if (expert == l->sick_expert && w.count) continue;
        if (l->problem.in_pieces) s.expert_rounding = rounding_in_pieces(coarsest_type(l));
        const estimates of_expert[] = {s.gate_up, s.down, s.gate_up_bias, s.down_bias};
        FOR(i, LENGTH(of_expert)) clear(of_expert[i]);
        FOR(i, w.count) {
            read_exact(preactivation, w.members[i].row, w.preactivation);
            add_member(&w, &s, expert, &w.members[i]);
        }
        FOR(run, count) expect_expert(&w, &s, expert, &gradients[run]);
    }
    lose_slots(l, s.x, s.weights.values);
    FOR(run, count)
        FOR(token, tokens) {
            if (sick[token]) continue;
            EXPECT_ROW(gradients[run].x, token, part_of(s.x, token * w.hidden, w.hidden));
            EXPECT_ROW(gradients[run].weights, token, part_of(s.weights, token * top_k, top_k));
        }
}
