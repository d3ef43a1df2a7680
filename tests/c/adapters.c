/* Random adapters for a layer, and their terms and gradients in float64. */
#include "experts.h"

bool adapts_layers;

/* Its three dimensions lie in memory in any order, and now and then none is contiguous. */
static drawn_factor random_factor(const problem *p, type element, int64_t rank, int64_t length,
                                  bool is_second) {
    static const int ORDERS[][3] = {{0, 1, 2}, {0, 2, 1}, {1, 2, 0}, {1, 0, 2}, {2, 0, 1}};
    const int *order = ORDERS[chance(2) ? 2 * is_second : below(LENGTH(ORDERS))];
    const int64_t shape[] = {p->experts, is_second ? length : rank, is_second ? rank : length},
                  step = chance(8) ? 2 : 1;
    drawn_factor f = {.is_second = is_second, .step = step, .order = order};
    f.values = coarse_noise(element, shape[order[0]] * shape[order[1]], step * shape[order[2]],
                            p->tidy ? TIGHT : any_layout(), 1 / sqrt((double)shape[2]));
    int64_t *sizes = scratch(6, sizeof *sizes);
    FOR(d, 3) sizes[d] = shape[d];
    sizes[3 + order[2]] = step;
    sizes[3 + order[1]] = f.values->tensor.strides[0];
    sizes[3 + order[0]] = f.values->tensor.strides[0] * shape[order[1]];
    f.tensor = scratch(1, sizeof *f.tensor);
    *f.tensor = f.values->tensor;
    f.tensor->ndim = 3;
    f.tensor->shape = sizes;
    f.tensor->strides = sizes + 3;
    return f;
}

adapter random_adapter(const problem *p, const style *s, int64_t outputs, int64_t inputs) {
    adapter l = {.rank = chance(12) ? PICK(65, 256) : PICK(1, 3, 8, 16, 16, 24, 32)};
    const type element = chance(2) ? F32 : chance(2) ? s->element : any_float();
    l.a = random_factor(p, element, l.rank, inputs, false);
    l.b = random_factor(p, chance(6) ? any_float() : element, l.rank, outputs, true);
    l.given = scratch(1, sizeof *l.given);
    *l.given = *OPTIONS(moekit_lora, .a = l.a.tensor, .b = l.b.tensor,
                        .scale = (double)PICK(4, 4, 3, 8, -5) / 4);
    describe(", adapter of rank %d for %d outputs", (int)l.rank, (int)outputs);
    return l;
}

static int64_t length_of(const drawn_factor *f) { return f->tensor->shape[f->is_second ? 1 : 2]; }

static double value_of(const drawn_factor *f, int64_t expert, int64_t rank, int64_t index) {
    const int64_t at[] = {expert, f->is_second ? index : rank, f->is_second ? rank : index};
    return get(f->values, at[f->order[0]] * f->tensor->shape[f->order[1]] + at[f->order[1]],
               f->step * at[f->order[2]]);
}

static factor_walk begin_factor(const drawn_factor *f, int64_t rank) {
    const int64_t count = rank * length_of(f);
    return (factor_walk){scratch(count, sizeof(double)), scratch(count, sizeof(double)),
                         zeros(rank), zeros(count)};
}

adapter_walk begin_adapter(const adapter *l, type element) {
    if (!l->rank) return (adapter_walk){.adapter = l};
    return (adapter_walk){l, element, begin_factor(&l->a, l->rank), begin_factor(&l->b, l->rank)};
}

static void enter_factor(const adapter_walk *w, const drawn_factor *f, const factor_walk *to,
                         int64_t expert) {
    const int64_t ranks = w->adapter->rank, length = length_of(f);
    clear(to->gradient);
    FOR(rank, ranks)
        FOR(i, length) {
            const double value = value_of(f, expert, rank, i);
            to->expanding[rank * length + i] = round_to(w->element, value);
            to->projecting[i * ranks + rank] =
                round_to(w->element, (float)(value * w->adapter->given->scale));
        }
}

void enter_adapter(const adapter_walk *w, int64_t expert) {
    if (!w->adapter->rank) return;
    enter_factor(w, &w->adapter->a, &w->a, expert);
    enter_factor(w, &w->adapter->b, &w->b, expert);
}

static void project(const adapter_walk *w, const factor_walk *f, estimates in) {
    clear(f->projection);
    add_product(f->projection, in, f->projecting);
    add_rounding(w->element, f->projection);
}

void add_term(const adapter_walk *w, bool backward, estimates out, estimates in) {
    if (!w->adapter->rank) return;
    const factor_walk *first = backward ? &w->b : &w->a, *second = backward ? &w->a : &w->b;
    project(w, first, in);
    add_product(out, first->projection, second->expanding);
}

static void add_to_gradient(estimates sum, estimates projection, estimates row, int repeats) {
    add_outer(sum, projection, row, 0);
    FOR(rank, projection.count)
        FOR(i, row.count)
            sum.variances[rank * row.count + i] +=
                repeats * projection.variances[rank] * squared(row.values[i]) +
                (repeats - 1) * row.variances[i] * squared(projection.values[rank]);
}

void add_factor_gradients(const adapter_walk *w, estimates inputs, estimates incoming,
                          int repeats) {
    if (!w->adapter->rank) return;
    project(w, &w->a, inputs);
    add_rounding(w->element, w->a.projection); /* if it was kept, with its slot's weight */
    project(w, &w->b, incoming);
    add_to_gradient(w->a.gradient, w->b.projection, inputs, repeats);
    add_to_gradient(w->b.gradient, w->a.projection, incoming, repeats);
}

matrices factor_gradient(const adapter *l, bool of_second, layout arrangement) {
    if (!l->rank) return (matrices){0};
    const drawn_factor *f = of_second ? &l->b : &l->a;
    array like = {.type = F32, .shape = {f->tensor->shape[0]}};
    return gradient_of(&(matrices){.values = &like,
                                   .outputs = l->rank,
                                   .inputs = length_of(f),
                                   .transposed = of_second,
                                   .turned = of_second && chance(2)},
                       arrangement);
}

void expect_factor_gradients(const adapter_walk *w, int64_t expert, const matrices gradients[2]) {
    expect_gradient(&gradients[0], expert, w->a.gradient, false, 0, "the gradient of a");
    expect_gradient(&gradients[1], expert, w->b.gradient, false, 0, "the gradient of b");
}
