/* The layer in float64, with the roundings that the library documents. */
#include "cuda/backend.h"

#include "cases.h"

typedef struct {
    array *values, *scales, *bias;
    int64_t outputs, inputs;
    bool transposed, turned_by_strides;
} matrices;

static matrices make_matrices(type element, int64_t experts, int64_t outputs, int64_t inputs,
                              const matrices *like, bool coded, layout arrangement) {
    matrices m = *like;
    const bool turned = m.transposed != m.turned_by_strides;
    const int64_t rows = turned ? inputs : outputs, cols = turned ? outputs : inputs;
    m.outputs = outputs;
    m.inputs = inputs;
    m.values = as_stack(noise(coded ? E4M3 : element, experts * rows, cols, arrangement,
                              coded ? 30 : 1 / sqrt((double)inputs)),
                        experts);
    m.bias = chance(2) ? noise(any_float(), experts, outputs, any_layout(), 0.5) : NULL;
    m.scales = NULL;
    if (coded) {
        const int64_t bands = ceil_div(m.transposed ? inputs : outputs, 128);
        m.scales =
            input(F32, experts * bands, ceil_div(m.transposed ? outputs : inputs, 128), TIGHT);
        FOR(i, m.scales->rows)
            FOR(j, m.scales->cols)
                set(m.scales, i, j, (double)(1 + below(4)) / 80 / sqrt((double)inputs));
    }
    return m;
}

static const moekit_tensor *as_given(const matrices *m) {
    if (!m->turned_by_strides) return tensor(m->values);
    const array *a = m->values;
    moekit_tensor *turned = scratch(1, sizeof *turned);
    int64_t *sizes = scratch(6, sizeof *sizes);
    FOR(i, 3) {
        sizes[i] = a->shape[i ? 3 - i : 0];
        sizes[3 + i] = a->strides[i ? 3 - i : 0];
    }
    *turned = a->tensor;
    turned->shape = sizes;
    turned->strides = sizes + 3;
    return turned;
}

static double *decode_expert(const matrices *m, int64_t expert) {
    double *w = scratch(m->outputs * m->inputs, sizeof *w);
    FOR(out, m->outputs)
        FOR(in, m->inputs) {
            double value = m->transposed != m->turned_by_strides
                               ? get(m->values, expert * m->inputs + in, out)
                               : get(m->values, expert * m->outputs + out, in);
            const int64_t row = m->transposed ? in : out,
                          bands = ceil_div(m->transposed ? m->inputs : m->outputs, 128);
            w[out * m->inputs + in] = m->scales ? value * get(m->scales, expert * bands + row / 128,
                                                              (m->transposed ? out : in) / 128)
                                                : value;
        }
    return w;
}

static void multiply(const matrices *m, const double *w, int64_t expert, const double *x,
                     double *y) {
    FOR(out, m->outputs) {
        double sum = m->bias ? get(m->bias, expert, out) : 0;
        FOR(in, m->inputs) sum += w[out * m->inputs + in] * x[in];
        y[out] = sum;
    }
}

static double activation(const moekit_activate_options *o, const double *h, int64_t width,
                         int64_t i) {
    const double limit = o->limit ? o->limit : INFINITY,
                 g = fmin(h[o->interleaved ? 2 * i : i], limit);
    if (o->activation == MOEKIT_RELU2) return g > 0 ? g * g : 0;
    const double u =
        fmax(fmin(h[o->interleaved ? 2 * i + 1 : width + i], limit), -limit) + o->up_offset;
    if (o->activation == MOEKIT_SWIGLU) return u * g / (1 + exp(-(o->alpha ? o->alpha : 1) * g));
    return u * g / 2 *
           (1 + (o->activation == MOEKIT_GEGLU
                     ? erf(g / sqrt(2))
                     : tanh(sqrt(2 / M_PI) * (g + 0.044715 * g * g * g))));
}

static void check_ffn(int64_t tokens, int64_t experts, int64_t hidden, int64_t width, bool tidy) {
    const type element = tidy ? (type)PICK(BF16, BF16, F16) : any_float();
    const layout arrangement = tidy ? (layout)PICK(TIGHT, PADDED) : any_layout();
    const int64_t top_k = PICK(1, 2, 3);
    moekit_activate_options act = {.size = sizeof act, .activation = (int32_t)PICK(0, 0, 1, 2, 3)};
    act.interleaved = act.activation != MOEKIT_RELU2 && chance(3);
    if (chance(3))
        act = *OPTIONS(moekit_activate_options, .interleaved = act.interleaved, .limit = 1.5F,
                       .alpha = 1.702F, .up_offset = 1);
    matrices model = {.transposed = chance(3)};
    model.turned_by_strides = chance(6);
    const bool coded = chance(4);
    const matrices up =
        make_matrices(element, experts, act.activation == MOEKIT_RELU2 ? width : 2 * width, hidden,
                      &model, coded, arrangement);
    const matrices down =
        make_matrices(element, experts, hidden, width, &model, coded, arrangement);
    array *x = noise(element, tokens, hidden, arrangement, 1),
          *ids = random_ids(tokens, top_k, experts);
    array *weights = chance(5) ? NULL : noise(any_float(), tokens, top_k, any_layout(), 1);
    array *shared = chance(3) ? noise(element, tokens, hidden, arrangement, 1) : NULL;
    array *y[2],
        *kept = chance(2) ? output(element, tokens * top_k, up.outputs, arrangement) : NULL;
    const moekit_ffn_options options = {
        sizeof options,      &act,           tensor(up.bias), tensor(down.bias), tensor(up.scales),
        tensor(down.scales), tensor(shared), tensor(kept),    model.transposed};
    FOR(run, 2) {
        y[run] = output(element, tokens, hidden, arrangement);
        if (kept) kept->is_output = true;
        give_workspace(moekit_expert_ffn_workspace_size(x->tensor.device, x->tensor.dtype, tokens,
                                                        top_k, experts, hidden, width));
        RUN(moekit_expert_ffn(tensor(x), tensor(ids), tensor(weights), as_given(&up),
                              as_given(&down), &options, tensor(y[run]), &context));
    }
    EXPECT_SAME(y[0], y[1]);

    double *sums = scratch(tokens * hidden, sizeof *sums), *sizes = scratch(tokens, sizeof *sizes);
    double *in = scratch(hidden, sizeof *in), *h = scratch(up.outputs, sizeof *h),
           *a = scratch(width, sizeof *a);
    const double unit = unit_error(element) + 1e-6; /* float32 sums add a little */
    int64_t row = 0;
    FOR(e, experts) {
        const double *first = decode_expert(&up, e), *second = decode_expert(&down, e);
        FOR(token, tokens)
            FOR(slot, top_k) {
                if (get(ids, token, slot) != (double)e) continue;
                read_row(x, token, in);
                multiply(&up, first, e, in, h);
                FOR(i, kept ? up.outputs : 0) EXPECT(kept, row, i, h[i], unit * fabs(h[i]) + 1e-5);
                FOR(i, up.outputs) h[i] = round_to(element, h[i]);
                double square = 0;
                FOR(i, width) {
                    a[i] = round_to(element, activation(&act, h, width, i));
                    square += a[i] * a[i] / (double)width;
                }
                multiply(&down, second, e, a, in);
                const double weight = weights ? get(weights, token, slot) : 1;
                FOR(i, hidden) sums[token * hidden + i] += weight * round_to(element, in[i]);
                sizes[token] += fabs(weight) * (sqrt(square) + 0.5);
                row++;
            }
    }
    for (; kept && row < kept->rows; row++)
        FOR(i, kept->cols) EXPECT(kept, row, i, 0, 0);
    /* A rounding may fall the other way, by one step of a value a few times the typical size. */
    FOR(token, tokens)
        FOR(i, hidden) {
            const double expected = sums[token * hidden + i] + (shared ? get(shared, token, i) : 0);
            EXPECT(y[0], token, i, expected, unit * (fabs(expected) + 8 * sizes[token]) + 1e-7);
        }
}

void ffn_awkward_sizes(int variation) {
    const int64_t tokens = variation == 0 ? 0 : PICK(1, 1, 2, 9, 70), experts = PICK(1, 3, 7),
                  hidden = PICK(1, 7, 33, 130), width = PICK(1, 5, 49, 131);
    check_ffn(tokens, experts, hidden, width, false);
}

/* For the tuned GPU kernels: runs of every length, and more items than multiprocessors. */
void ffn_whole_packs(int variation) {
    const int64_t tokens =
        on_gpu ? PICK(1, 1, 5, 40, 1 + below(300), 300 + below(700)) : PICK(1, 5, 60);
    const int64_t experts = PICK(1, 2, 4, on_gpu ? 40 : 3),
                  hidden = PICK(8, 64, 208, on_gpu ? 592 : 144),
                  width = PICK(8, 48, 144, on_gpu ? 272 : 16);
#ifdef WITH_CUDA
    mk_cuda_avoids_wgmma = variation % 3 == 2;
#else
    (void)variation;
#endif
    check_ffn(tokens, experts, hidden, width, true);
}
