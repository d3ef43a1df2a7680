#include "cases.h"

typedef struct {
    array *x, *weights;
    int64_t width;
    moekit_activate_options options;
} problem;

static problem random_problem(int variation) {
    problem p = {.width = PICK(1, 9, 17, 128, 136, 272, 768),
                 .options = {.size = sizeof p.options, .activation = variation % ACTIVATIONS}};
    int64_t rows = variation % 31 == 0 ? 0 : PICK(1, 3, 70);
    bool plain = variation % 7 == 0; /* bfloat16 without options has kernels of its own */
    type element = plain ? BF16 : any_float();
    p.x = noise(element, rows, is_gated(&p.options) ? 2 * p.width : p.width,
                plain ? TIGHT : any_layout(), variation % 3 ? 2 : 8);
    if (plain && p.options.activation < MOEKIT_SWIGLU_STEP) return p;
    p.weights = chance(2) ? noise(any_float(), rows, 1, TIGHT, 1) : NULL;
    p.options.weights = tensor(p.weights);
    p.options.interleaved = chance(2);
    if (chance(2)) p.options.limit = 3;
    if (chance(3)) {
        p.options.alpha = 1.702F;
        p.options.up_offset = 1;
    }
    draw_limits(&p.options);
    return p;
}

static int64_t column(const problem *p, int64_t col, bool up) {
    if (!is_gated(&p->options)) return col;
    return p->options.interleaved ? 2 * col + up : col + up * p->width;
}

/* One rounding to the type, and a few float32 ulps of the result or of its inputs' product. */
static double tolerance(type element, double value, double size) {
    return (unit_error(element) + 1e-6) * fabs(value) + 2e-7 * size + 6e-8;
}

void activate_random(int variation) {
    problem p = random_problem(variation);
    if (p.x->rows > 1) set(p.x, 1, below(p.x->cols), NAN);
    array *y = output(p.x->type, p.x->rows, p.width, any_layout());
    RUN(moekit_activate(tensor(p.x), &p.options, tensor(y), &context));
    FOR(row, y->rows)
        FOR(col, p.width) {
            double gate = get(p.x, row, column(&p, col, false)),
                   up = get(p.x, row, column(&p, col, true));
            double value = reference_activation(&p.options, gate, up) *
                           (p.weights ? get(p.weights, row, 0) : 1);
            EXPECT(y, row, col, value, tolerance(y->type, value, fabs(up) + 1));
        }
    same_everywhere(y);

    /* The FP8 output is exactly the float32 result, quantised. */
    array *wide = input(F32, p.x->rows, p.x->cols, TIGHT),
          *exact = output(F32, y->rows, p.width, TIGHT);
    FOR(row, wide->rows)
        FOR(col, wide->cols) set(wide, row, col, get(p.x, row, col));
    RUN(moekit_activate(tensor(wide), &p.options, tensor(exact), &context));
    fp8 expected = quantized(exact), fused = fp8_outputs_like(expected, y->rows);
    p.options.scales = tensor(fused.scales);
    p.options.power_of_two = expected.power_of_two;
    RUN(moekit_activate(tensor(p.x), &p.options, tensor(fused.codes), &context));
    EXPECT_SAME(fused.codes, expected.codes);
    EXPECT_SAME(fused.scales, expected.scales);
    same_everywhere(exact);
}

void activate_backward_random(int variation) {
    problem p = random_problem(variation);
    array *grad_y = noise(p.x->type, p.x->rows, p.width, any_layout(), 1);
    array *grad_x = output(p.x->type, p.x->rows, p.x->cols, any_layout());
    array *grad_weights = chance(2) ? output(F32, 1, p.x->rows, TIGHT) : NULL;
    RUN(moekit_activate_backward(tensor(grad_y), tensor(p.x), &p.options, tensor(grad_x),
                                 tensor(grad_weights), &context));
    FOR(row, p.x->rows) {
        double weight = p.weights ? get(p.weights, row, 0) : 1, dot = 0, dot_size = 0;
        FOR(col, p.width) {
            double gate = get(p.x, row, column(&p, col, false)),
                   up = get(p.x, row, column(&p, col, true));
            double grad = get(grad_y, row, col), value = reference_activation(&p.options, gate, up);
            FOR(of_up, is_gated(&p.options) ? 2 : 1) {
                double slope = grad * weight * reference_slope(&p.options, gate, up, of_up);
                EXPECT(grad_x, row, column(&p, col, of_up), slope,
                       tolerance(grad_x->type, slope, 10 * fabs(grad * weight) * (fabs(up) + 2)));
            }
            dot += grad * value;
            dot_size += fabs(grad * value);
        }
        if (grad_weights) EXPECT(grad_weights, 0, row, dot, 2e-6 * dot_size + 1e-6);
    }
}
