/* The whole layer: forward against its steps, which have cases of their own, and backward against
 * differences of the forward pass. */
#include "experts.h"

enum { ROUTER, BIAS, GATE_UP, DOWN, SHARED_GATE_UP, SHARED_DOWN, GATE, X, INPUTS };
enum { E = 5, K = 2, H = 24, WIDTH = 8, SHARED_WIDTH = 76 };

typedef struct {
    array *in[INPUTS]; /* null for what the layer lacks */
    array *logits, *ids, *weights, *y;
    moekit_route_options route;
    moekit_ffn_options experts, of_shared;
    moekit_shared_expert shared;
    moekit_layer_options options;
    int64_t tokens;
} whole;

static array *like_input(int which, type element, int64_t tokens, bool is_output) {
    const int64_t shapes[INPUTS][3] = {{0, E, H},
                                       {0, 1, E},
                                       {E, 2 * WIDTH, H},
                                       {E, H, WIDTH},
                                       {1, 2 * SHARED_WIDTH, H},
                                       {1, H, SHARED_WIDTH},
                                       {0, 1, H},
                                       {0, tokens, H}};
    const int64_t *s = shapes[which], rows = (s[0] ? s[0] : 1) * s[1];
    array *a = is_output ? output(element, rows, s[2], TIGHT)
                         : noise(element, rows, s[2], which == X ? any_layout() : TIGHT,
                                 which == X ? 1 : 0.25);
    return s[0] ? as_stack(a, s[0]) : a;
}

static void draw_layer(whole *w, int variation, type element, int64_t tokens) {
    *w = (whole){.tokens = tokens};
    const bool wide_router = chance(4);
    FOR(i, INPUTS)
        w->in[i] = like_input((int)i, i == ROUTER && wide_router ? F32 : element, tokens, false);
    if (chance(3)) w->in[BIAS] = NULL;
    if (variation % 3 < 2) w->in[GATE] = NULL;
    if (variation % 3 < 1) w->in[SHARED_GATE_UP] = w->in[SHARED_DOWN] = NULL;
    w->route =
        *OPTIONS(moekit_route_options, .score = (int32_t)below(3), .unnormalized = chance(2));
    w->experts = w->of_shared = *OPTIONS(moekit_ffn_options, .batch_invariant = 1);
    w->shared = *OPTIONS(moekit_shared_expert, tensor(w->in[SHARED_GATE_UP]),
                         tensor(w->in[SHARED_DOWN]), &w->of_shared, tensor(w->in[GATE]));
    w->options = *OPTIONS(moekit_layer_options, &w->route, &w->experts,
                          w->in[SHARED_DOWN] ? &w->shared : NULL, tensor(w->in[BIAS]),
                          .float32_logits = chance(2));
}

static type logit_type(const whole *w) {
    return w->options.float32_logits ? F32 : w->in[ROUTER]->type;
}

#define INPUTS_OF(w)                                                                               \
    tensor((w)->in[X]), tensor((w)->in[ROUTER]), tensor((w)->in[GATE_UP]), tensor((w)->in[DOWN]),  \
        K, &(w)->options

static void prepare_forward(whole *w, bool keeps) {
    const type element = w->in[X]->type;
    w->y = output(element, w->tokens, H, any_layout());
    w->options.logits =
        tensor(w->logits = keeps ? output(logit_type(w), w->tokens, E, TIGHT) : NULL);
    w->options.ids = tensor(w->ids = keeps ? output(I32, w->tokens, K, TIGHT) : NULL);
    w->options.weights = tensor(w->weights = keeps ? output(F32, w->tokens, K, TIGHT) : NULL);
    w->experts.preactivation =
        keeps ? tensor(output(element, w->tokens * K, 2 * WIDTH, TIGHT)) : NULL;
    w->of_shared.preactivation = keeps && w->in[SHARED_DOWN]
                                     ? tensor(output(element, w->tokens, 2 * SHARED_WIDTH, TIGHT))
                                     : NULL;
    give_awkward_workspace(
        moekit_layer_workspace_size(INPUTS_OF(w), MOEKIT_FORWARD, chance(2) ? 0 : SIZE_MAX));
}

static void forward(whole *w, bool keeps) {
    prepare_forward(w, keeps);
    RUN_CAPTURED(moekit_layer(INPUTS_OF(w), tensor(w->y), &context));
}

static void expect_logits(const whole *w) {
    FOR(token, w->tokens) {
        FOR(expert, E) {
            double sum = w->in[BIAS] ? get(w->in[BIAS], 0, expert) : 0;
            FOR(i, H) sum += get(w->in[X], token, i) * get(w->in[ROUTER], expert, i);
            EXPECT(w->logits, token, expert, sum, 1e-5 + unit_error(logit_type(w)) * fabs(sum));
        }
    }
}

static array *shared_by_steps(const whole *w) {
    const type element = w->in[X]->type;
    array *ids = input(I32, w->tokens, 1, TIGHT), *weights = NULL;
    if (w->in[GATE]) {
        array *logits = output(element, w->tokens, 1, TIGHT);
        const array *gate = as_stack(copy_rows(w->in[GATE], 0, 1, TIGHT), 1);
        give_workspace(1 << 19);
        RUN(moekit_grouped_mm(tensor(w->in[X]), tensor(gate), NULL,
                              OPTIONS(moekit_grouped_mm_options, .batch_invariant = 1),
                              tensor(logits), &context));
        ids = output(I32, w->tokens, 1, TIGHT);
        weights = output(F32, w->tokens, 1, TIGHT);
        RUN(moekit_route(
            tensor(logits), 1,
            OPTIONS(moekit_route_options, .score = MOEKIT_SCORE_SIGMOID, .unnormalized = 1),
            tensor(ids), tensor(weights), &context));
    }
    array *result = output(element, w->tokens, H, TIGHT);
    give_workspace(1 << 19);
    RUN(moekit_expert_ffn(tensor(w->in[X]), tensor(ids), tensor(weights), w->shared.gate_up,
                          w->shared.down, OPTIONS(moekit_ffn_options, .batch_invariant = 1),
                          tensor(result), &context));
    return result;
}

void layer_has_its_steps_bits(int variation) {
    whole w;
    draw_layer(&w, variation, any_float(), PICK(0, 1, 7, 300));
    forward(&w, false);
    const array *without_outputs = w.y;
    forward(&w, true);
    EXPECT_SAME(w.y, without_outputs);
    expect_logits(&w);
    array *ids = output(I32, w.tokens, K, TIGHT), *weights = output(F32, w.tokens, K, TIGHT);
    RUN(moekit_route(tensor(w.logits), K, &w.route, tensor(ids), tensor(weights), &context));
    EXPECT_SAME(w.ids, ids);
    EXPECT_SAME(w.weights, weights);
    const array *shared = w.in[SHARED_DOWN] ? shared_by_steps(&w) : NULL;
    array *y = output(w.y->type, w.tokens, H, TIGHT);
    give_workspace(1 << 19);
    RUN(moekit_expert_ffn(
        tensor(w.in[X]), tensor(ids), tensor(weights), tensor(w.in[GATE_UP]), tensor(w.in[DOWN]),
        OPTIONS(moekit_ffn_options, .shared = tensor(shared), .batch_invariant = 1), tensor(y),
        &context));
    EXPECT_SAME(w.y, y);
}

static double dot(const array *a, const array *b) {
    double sum = 0;
    FOR(row, a->rows)
        FOR(col, a->cols) sum += get(a, row, col) * get(b, row, col);
    return sum;
}

static array *moved_in_float32(const array *a, const array *direction, double step) {
    array *moved = input(F32, a->rows, a->cols, TIGHT);
    FOR(row, a->rows)
        FOR(col, a->cols)
            set(moved, row, col,
                get(a, row, col) + (direction ? step * get(direction, row, col) : 0));
    return a->tensor.ndim == 3 ? as_stack(moved, a->shape[0]) : moved;
}

/* y . grad_y + logits . grad_logits in float32, with one input moved and the ids held. */
static double loss_at(const whole *w, int which, const array *direction, double step,
                      const array *grad_y, const array *grad_logits) {
    whole moved = *w;
    FOR(i, INPUTS)
        if (w->in[i]) moved.in[i] = moved_in_float32(w->in[i], i == which ? direction : NULL, step);
    moved.route.given_ids = tensor(w->ids);
    moved.shared =
        *OPTIONS(moekit_shared_expert, tensor(moved.in[SHARED_GATE_UP]),
                 tensor(moved.in[SHARED_DOWN]), &moved.of_shared, tensor(moved.in[GATE]));
    moved.options = *OPTIONS(moekit_layer_options, &moved.route, &moved.experts,
                             w->in[SHARED_DOWN] ? &moved.shared : NULL, tensor(moved.in[BIAS]));
    forward(&moved, true);
    return dot(moved.y, grad_y) + (grad_logits ? dot(moved.logits, grad_logits) : 0);
}

void layer_gradients_are_slopes(int variation) {
    whole w;
    const type element = variation % 2 ? F32 : F16;
    draw_layer(&w, variation, element, PICK(0, 1, 6, 6));
    forward(&w, true);
    const array *grad_y = noise(element, w.tokens, H, any_layout(), 1),
                *grad_logits = chance(2) ? noise(logit_type(&w), w.tokens, E, TIGHT, 1) : NULL;
    array *grads[INPUTS] = {NULL};
    FOR(i, INPUTS)
        if (w.in[i] && !chance(6))
            grads[i] = like_input((int)i, i == BIAS ? F32 : w.in[i]->type, w.tokens, true);
    const moekit_ffn_gradients of_shared =
        *OPTIONS(moekit_ffn_gradients, .gate_up = tensor(grads[SHARED_GATE_UP]),
                 .down = tensor(grads[SHARED_DOWN]));
    give_awkward_workspace(moekit_layer_workspace_size(INPUTS_OF(&w), MOEKIT_BACKWARD, SIZE_MAX));
    RUN_CAPTURED(moekit_layer_backward(
        tensor(grad_y), tensor(grad_logits), INPUTS_OF(&w),
        OPTIONS(moekit_layer_gradients, tensor(grads[X]), tensor(grads[ROUTER]),
                tensor(grads[GATE]), tensor(grads[BIAS]),
                OPTIONS(moekit_ffn_gradients, .gate_up = tensor(grads[GATE_UP]),
                        .down = tensor(grads[DOWN])),
                w.in[SHARED_DOWN] ? &of_shared : NULL),
        &context));
    FOR(i, INPUTS) {
        if (!grads[i]) continue;
        const array *direction = noise(F32, grads[i]->rows, grads[i]->cols, TIGHT, 1);
        const double step = 1.0 / 512,
                     slope = (loss_at(&w, (int)i, direction, step, grad_y, grad_logits) -
                              loss_at(&w, (int)i, direction, -step, grad_y, grad_logits)) /
                             (2 * step);
        /* A slope is about the gradient's norm. Both float16 and this step are good to 1% of that.
         */
        expect(dot(grads[i], direction), slope, 0.01 * sqrt(dot(grads[i], grads[i])) + 0.002,
               "slope", i, 0, __FILE__, __LINE__);
    }
}

/* The harness checks that a refused call has written nothing, though its first steps were sound. */
void layer_refusals(int variation) {
    whole w;
    draw_layer(&w, variation + 2, BF16, 3);
    prepare_forward(&w, true);
    const array *down = w.in[DOWN];
#define LAYER moekit_layer(INPUTS_OF(&w), tensor(w.y), &context)
    w.in[DOWN] = w.in[GATE_UP];
    REFUSED(LAYER, MOEKIT_ERROR_VALUE, "down: expected shape");
    w.in[DOWN] = (array *)down;
    w.experts.shared = tensor(w.in[X]);
    REFUSED(LAYER, MOEKIT_ERROR_VALUE, "shared: expected none with a shared expert");
    w.experts.shared = NULL;
    w.experts.expert_map = tensor(input(I32, 1, 7, TIGHT));
    REFUSED(LAYER, MOEKIT_ERROR_VALUE, "router: expected a row for each of expert_map's 7 entries");
    w.experts.expert_map = NULL;
    w.shared.gate = tensor(w.in[ROUTER]);
    REFUSED(LAYER, MOEKIT_ERROR_VALUE, "shared_expert.gate: expected shape [1, 24], got [5, 24]");
    w.in[ROUTER] = w.in[GATE];
    REFUSED(LAYER, MOEKIT_ERROR_VALUE, "router: expected shape [5, 24], got [1, 24]");
}
