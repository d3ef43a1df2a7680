#include "experts.h"

int64_t expert_of_slot(const layer *l, int64_t token, int64_t slot) {
    int64_t id = (int64_t)get(l->ids, token, slot);
    if (l->expert_map)
        id = id < 0 || id >= l->expert_map->cols ? -1 : (int64_t)get(l->expert_map, 0, id);
    return id < l->problem.experts ? id : -1;
}

bool is_lost(const layer *l, int64_t token, int64_t slot) {
    double id = get(l->ids, token, slot);
    if (l->expert_map) {
        const double entries = (double)l->expert_map->cols;
        if (id < 0 || id >= entries) return id != -1 && id != entries;
        id = get(l->expert_map, 0, (int64_t)id);
    }
    return id < -1 || id > (double)l->problem.experts;
}

static void spoil_ids(layer *l) {
    const int64_t experts = l->problem.experts;
    if (l->expert_map) set(l->expert_map, 0, 0, bad_id(l->expert_map, experts));
    FOR(i, 1 + l->ids->rows / 9) {
        const int64_t token = below(l->ids->rows), slot = below(l->ids->cols);
        const double id = bad_id(l->ids, l->expert_map ? l->expert_map->cols : experts);
        set(l->ids, token, slot, l->expert_map && chance(2) ? 0 : id);
    }
}

/* With a map, expert e has the id 2 * (E - e) - 1, and the even ids are left out. */
static void draw_ids(layer *l) {
    const problem *p = &l->problem;
    int64_t used = 0;
    FOR(e, p->experts) used += p->counts[e];
    const int64_t tokens = ceil_div(used + (p->exact_fit ? 0 : PICK(0, 1, used / 4)), p->top_k);
    l->rows = tokens * p->top_k;
    int64_t *experts = scratch(l->rows, sizeof *experts), filled = 0;
    FOR(e, p->experts + 1)
        FOR(i, e < p->experts ? p->counts[e] : l->rows - used) {
            const int64_t place = below(filled + 1);
            experts[filled++] = experts[place];
            experts[place] = e < p->experts ? e : -1;
        }
    if (chance(4)) {
        l->expert_map = input(any_int(), 1, 2 * p->experts, TIGHT);
        FOR(id, 2 * p->experts) {
            const int64_t expert = id % 2 ? p->experts - (id + 1) / 2 : -1;
            set(l->expert_map, 0, id, (double)expert);
        }
    }
    const type element = any_int();
    l->ids = input(element, tokens, p->top_k, any_layout());
    FOR(slot, l->rows) {
        const int64_t e = experts[slot];
        int64_t id = e < 0 ? PICK(-1, p->experts) : e;
        if (l->expert_map) id = e < 0 ? 2 * below(p->experts + 1) : 2 * (p->experts - e) - 1;
        set(l->ids, slot / p->top_k, slot % p->top_k, (double)id);
    }
}

static void draw_routes(layer *l) {
    draw_ids(l);
    if (l->problem.bad_ids) spoil_ids(l);
    const type element = any_float();
    if (!chance(6)) l->weights = coarse_noise(element, l->ids->rows, l->ids->cols, any_layout(), 1);
    if (chance(3))
        l->shared = coarse_noise(l->style.element, l->ids->rows, l->problem.inputs,
                                 l->style.arrangement, 1);
    l->weights_on_input = chance(4) && !l->problem.quantizes && !l->problem.scales_sums;
    describe(", T %d%s%s%s%s", (int)l->ids->rows, l->weights ? "" : ", no weights",
             l->shared ? ", shared" : "", l->expert_map ? ", map" : "",
             l->weights_on_input ? ", weights on input" : "");
}

static void draw_experts(layer *l, int variation) {
    const problem *p = &l->problem;
    moekit_activate_options *a = &l->activation;
    *a = (moekit_activate_options){.size = sizeof *a,
                                   .activation = chance(3) ? 0 : variation % ACTIVATIONS};
    a->interleaved = is_gated(a) && chance(3);
    if (chance(3)) {
        a->limit = 1.5F;
        a->alpha = 1.702F;
        a->up_offset = 1;
    }
    draw_limits(a);
    const bool apart = is_gated(a) && !a->interleaved && chance(3);
    describe(", activation %d%s%s%s", a->activation, a->interleaved ? ", interleaved" : "",
             a->limit ? ", clamped" : "", apart ? ", up apart" : "");
    l->outputs = is_gated(a) ? 2 * p->outputs : p->outputs;
    style s = l->style;
    const type first = weights_type(&s);
    s.may_halve = is_gated(a) && !a->interleaved && !apart;
    l->gate_up = random_matrices(&s, first, p->experts, apart ? p->outputs : l->outputs, p->inputs);
    s.may_halve = false;
    if (apart) l->up = matrices_like(&s, &l->gate_up);
    s.coded &= !chance(4);
    l->down = random_matrices(&s, weights_type(&s), p->experts, p->inputs, p->outputs);
    l->gate_up_bias = random_bias(p, l->outputs);
    l->down_bias = random_bias(p, p->inputs);
    const int64_t adapted = adapts_layers ? PICK(1, 2, 3, 3, 3) : 0;
    if (adapted & 1) l->gate_up_lora = random_adapter(p, &s, l->outputs, p->inputs);
    if (adapted & 2) l->down_lora = random_adapter(p, &s, p->inputs, p->outputs);
    const int64_t ranks = l->gate_up_lora.rank + l->down_lora.rank;
    if (ranks && p->top_k && !(p->tidy && ranks % 8) && !chance(6)) l->kept_ranks = ranks;
}

/* A token that would bring an expert a row that is not finite brings nothing to the others. */
static bool isolate_token(layer *l, int64_t token) {
    bool used = false, sick = false;
    FOR(slot, l->ids->cols) {
        const int64_t expert = expert_of_slot(l, token, slot);
        used |= expert >= 0;
        sick |= expert >= 0 && expert == l->sick_expert;
    }
    FOR(slot, sick ? l->ids->cols : 0)
        if (expert_of_slot(l, token, slot) != l->sick_expert) set(l->ids, token, slot, -1);
    return sick || !used;
}

static bool is_healthy_row(const layer *l, int64_t row) {
    const double at = (double)row;
    if (at < get(l->offsets, 0, 0) || at >= get(l->offsets, 0, l->problem.experts)) return false;
    return l->sick_expert < 0 || at < get(l->offsets, 0, l->sick_expert) ||
           at >= get(l->offsets, 0, l->sick_expert + 1);
}

layer random_layer(const problem *p, int variation) {
    layer l = {.problem = *p, .style = begin_problem(p, variation)};
    l.sick_expert = p->non_finite ? below(p->experts) : -1;
    draw_experts(&l, variation);
    if (p->top_k) {
        draw_routes(&l);
    } else {
        l.offsets = offsets_of(p, &l.rows);
    }
    const int64_t tokens = l.ids ? l.ids->rows : l.rows;
    l.x = coarse_noise(l.style.element, tokens, p->inputs, l.style.arrangement, 1);
    l.grad_y = coarse_noise(l.style.element, tokens, p->inputs, l.style.arrangement, 1);
    FOR(token, tokens) {
        if (l.ids ? !isolate_token(&l, token) : is_healthy_row(&l, token)) continue;
        poison_row(l.x, token);
        poison_row(l.grad_y, token);
    }
    if (p->coding && !l.ids && chance(2)) l.coded_x = code_rows(p, &l.x);
    return l;
}

static moekit_ffn_options options_of(const layer *l, const array *preactivation) {
    return (moekit_ffn_options){.size = sizeof(moekit_ffn_options),
                                .activation = &l->activation,
                                .gate_up_bias = tensor(l->gate_up_bias),
                                .down_bias = tensor(l->down_bias),
                                .gate_up_scales = scales_alone(&l->gate_up),
                                .down_scales = scales_alone(&l->down),
                                .shared = tensor(l->shared),
                                .preactivation = tensor(preactivation),
                                .transposed = l->style.transposed,
                                .up = as_given(&l->up),
                                .up_scales = scales_alone(&l->up),
                                .expert_map = tensor(l->expert_map),
                                .weights_on_input = l->weights_on_input,
                                .batch_invariant = l->problem.invariant,
                                .gate_up_quantization = quantization_of(&l->gate_up),
                                .up_quantization = quantization_of(&l->up),
                                .down_quantization = quantization_of(&l->down),
                                .row_scales = tensor(l->coded_x.scales),
                                .quantize_tokens = l->problem.quantizes || l->problem.scales_sums,
                                .gate_up_lora = l->gate_up_lora.given,
                                .down_lora = l->down_lora.given};
}

static const array *given_x(const layer *l) { return l->coded_x.codes ? l->coded_x.codes : l->x; }

static void give_layer_workspace(const layer *l, const moekit_ffn_options *options,
                                 moekit_direction direction, unsigned how) {
    const moekit_tensor *gate_up = as_given(&l->gate_up), *down = as_given(&l->down);
    size_t size = moekit_ffn_workspace_size(tensor(given_x(l)), tensor(l->ids), gate_up, down,
                                            options, direction, SIZE_MAX);
    if (how & IN_PIECES)
        size = moekit_ffn_workspace_size(tensor(given_x(l)), tensor(l->ids), gate_up, down, options,
                                         direction, chance(2) ? 0 : size / 2);
    give_awkward_workspace(size);
    describe("; %s %u", direction == MOEKIT_FORWARD ? "forward" : "backward", how);
}

static moekit_status forward(const layer *l, const array *x, const moekit_ffn_options *options,
                             const array *y) {
    const moekit_tensor *gate_up = as_given(&l->gate_up), *down = as_given(&l->down);
    return l->ids ? moekit_expert_ffn(tensor(x), tensor(l->ids), tensor(l->weights), gate_up, down,
                                      options, tensor(y), &context)
                  : moekit_experts(tensor(x), given_offsets(&l->problem, l->offsets), gate_up, down,
                                   options, tensor(y), &context);
}

static bool suits_lone_token(const layer *l, const matrices *m) {
    if (l->problem.coding >= AS_ANY) return false;
    if (!l->problem.tidy || m->transposed || m->turned || (m->scales && m->inputs % 32))
        return false;
    if (!m->coded || m->coded->how == AS_NVFP4) return true;
    return m->coded->group >= 32 &&
           (m->coded->how != AS_INT4 || m->coded->scales->type == l->style.element);
}

static style style_of_forward(const layer *l, unsigned how) {
    const matrices *gate = &l->gate_up, *up = &l->up;
    style s = l->style;
    s.keeps = how & KEEPING;
    s.few_tokens =
        l->ids && l->ids->rows <= 16 && !(how & KEEPING) && !(l->weights_on_input && l->weights);
    const bool alike = !up->scales || !gate->scales ||
                       (up->scales->type == gate->scales->type &&
                        (!up->coded || !up->coded->zero_points == !gate->coded->zero_points));
    s.suits_lone = s.few_tokens &&
                   (l->ids->rows == 1 || (l->rows <= l->problem.experts && l->rows <= 24)) &&
                   alike && suits_lone_token(l, gate) && suits_lone_token(l, &l->down);
    return s;
}

/* An adapter keeps a product off a router's kernels, and for float32 rows adds products. */
static bool has_usual_products(const layer *l) {
    const bool is_adapted = l->gate_up_lora.rank || l->down_lora.rank;
    return l->rows > 0 && !(is_adapted && (l->problem.without_offsets || l->x->type == F32));
}

layer_outputs run_forward(const layer *l, unsigned how) {
    const style *s = &l->style;
    const array *x = given_x(l);
    layer_outputs out = {0};
    if (how & KEEPING)
        out.preactivation = output(s->element, l->rows, l->outputs + l->kept_ranks, s->arrangement);
    moekit_ffn_options options = options_of(l, out.preactivation);
    if (!(how & IN_PLACE) || l->coded_x.codes) {
        out.y = output(s->element, x->rows, x->cols, s->arrangement);
    } else if (l->shared && chance(2)) {
        out.y = copy_rows(l->shared, 0, x->rows, s->arrangement);
        options.shared = tensor(out.y);
    } else {
        x = out.y = copy_rows(x, 0, x->rows, s->arrangement);
    }
    out.y->is_output = true;
    give_layer_workspace(l, &options, MOEKIT_FORWARD, how);
    if (how & CAPTURED) {
        RUN_CAPTURED(forward(l, x, &options, out.y));
    } else {
        RUN(forward(l, x, &options, out.y));
    }
    const style ran = style_of_forward(l, how);
    expect_kernels(&l->problem, &ran, false, has_usual_products(l));
    return out;
}

static moekit_status backward(const layer *l, const moekit_ffn_options *options,
                              const layer_gradients *g) {
    const moekit_tensor *gate_up = as_given(&l->gate_up), *down = as_given(&l->down);
    const moekit_ffn_gradients gradients = {.size = sizeof gradients,
                                            .x = tensor(g->x),
                                            .weights = tensor(g->weights),
                                            .gate_up = as_given(&g->gate_up),
                                            .up = as_given(&g->up),
                                            .down = as_given(&g->down),
                                            .gate_up_bias = tensor(g->gate_up_bias),
                                            .down_bias = tensor(g->down_bias),
                                            .gate_up_a = as_given(&g->gate_up_lora[0]),
                                            .gate_up_b = as_given(&g->gate_up_lora[1]),
                                            .down_a = as_given(&g->down_lora[0]),
                                            .down_b = as_given(&g->down_lora[1])};
    return l->ids ? moekit_expert_ffn_backward(tensor(l->grad_y), tensor(l->x), tensor(l->ids),
                                               tensor(l->weights), gate_up, down, options,
                                               &gradients, &context)
                  : moekit_experts_backward(tensor(l->grad_y), tensor(given_x(l)),
                                            given_offsets(&l->problem, l->offsets), gate_up, down,
                                            options, &gradients, &context);
}

layer_gradients run_backward(const layer *l, const array *preactivation, unsigned how) {
    const layout arrangement = l->style.arrangement;
    const int64_t experts = l->problem.experts,
                  wanted = how & SOME_GRADIENTS ? PICK(below(128), 1 << below(7)) : 127;
    layer_gradients g = {0};
    if (wanted & 1) g.x = output(l->x->type, l->x->rows, l->x->cols, arrangement);
    if (wanted & 2 && l->ids) g.weights = output(F32, l->ids->rows, l->ids->cols, any_layout());
    if (wanted & 4) g.gate_up = gradient_of(&l->gate_up, arrangement);
    if (wanted & 8) g.up = gradient_of(&l->up, arrangement);
    if (wanted & 16) g.down = gradient_of(&l->down, arrangement);
    if (wanted & 32) g.gate_up_bias = output(F32, experts, l->outputs, arrangement);
    if (wanted & 64) g.down_bias = output(F32, experts, l->x->cols, arrangement);
    FOR(i, 2) {
        if (l->gate_up_lora.rank && (wanted == 127 || chance(3)))
            g.gate_up_lora[i] = factor_gradient(&l->gate_up_lora, i, arrangement);
        if (l->down_lora.rank && (wanted == 127 || chance(3)))
            g.down_lora[i] = factor_gradient(&l->down_lora, i, arrangement);
    }
    const moekit_ffn_options options = options_of(l, preactivation);
    give_layer_workspace(l, &options, MOEKIT_BACKWARD, how);
    if (how & CAPTURED) {
        RUN_CAPTURED(backward(l, &options, &g));
    } else {
        RUN(backward(l, &options, &g));
    }
    expect_kernels(&l->problem, &l->style, true, has_usual_products(l) && g.x);
    return g;
}
