/* Trains a MoE layer, router and experts, to imitate another one. moekit makes every gradient; the
 * loss and the optimiser are plain loops on the host. */
#include <math.h>

#include "support.h"

enum { TOKENS = 256, EXPERTS = 4, TOP_K = 2, HIDDEN = 16, WIDTH = 32, STEPS = 600 };
enum { ROUTER, GATE_UP, DOWN, PARAMETERS };

static const moekit_dtype FLOAT32 = {MOEKIT_FLOAT, 32, 1}, INT32 = {MOEKIT_INT, 32, 1};

/* The router is one group's matrix, so that grouped_mm serves for its product too. */
static const int64_t SHAPES[PARAMETERS][3] = {
    {1, EXPERTS, HIDDEN}, {EXPERTS, 2 * (int64_t)WIDTH, HIDDEN}, {EXPERTS, HIDDEN, WIDTH}};
enum { LARGEST = EXPERTS * 2 * WIDTH * HIDDEN };

static moekit_tensor teacher[PARAMETERS], student[PARAMETERS], gradients[PARAMETERS];
static moekit_tensor x, one_group, logits, ids, weights, preactivation, y;
static moekit_tensor grad_y, grad_weights, grad_logits;
static const moekit_ffn_options options = {.size = sizeof options, .preactivation = &preactivation};
static moekit_context context = {.size = sizeof context};

static void forward(const moekit_tensor *layer) {
    check(moekit_grouped_mm(&x, &layer[ROUTER], &one_group, NULL, &logits, &context));
    check(moekit_route(&logits, TOP_K, NULL, &ids, &weights, &context));
    check(moekit_expert_ffn(&x, &ids, &weights, &layer[GATE_UP], &layer[DOWN], &options, &y,
                            &context));
}

/* Nothing comes before this layer, so the gradient of x is not asked for. */
static void backward(const moekit_tensor *layer) {
    const moekit_ffn_gradients wanted = {.size = sizeof wanted,
                                         .weights = &grad_weights,
                                         .gate_up = &gradients[GATE_UP],
                                         .down = &gradients[DOWN]};
    check(moekit_expert_ffn_backward(&grad_y, &x, &ids, &weights, &layer[GATE_UP], &layer[DOWN],
                                     &options, &wanted, &context));
    check(moekit_route_backward(&grad_weights, &logits, &ids, NULL, &grad_logits, &context));
    check(moekit_grouped_mm_backward(&grad_logits, &x, &layer[ROUTER], &one_group, NULL, NULL,
                                     &gradients[ROUTER], NULL, &context));
}

static size_t count_of(const moekit_tensor *t) {
    return (size_t)(t->shape[0] * t->shape[1] * t->shape[2]);
}

static void randomize(const moekit_tensor *t, float size) {
    static float values[LARGEST];
    _Static_assert(TOKENS * HIDDEN <= LARGEST, "the tokens fit too");
    for (size_t i = 0; i < count_of(t); i++) values[i] = size * noise();
    copy(t->data, values, count_of(t) * sizeof(float));
}

/* RMSprop. */
static void update(int parameter, float rate) {
    static float values[LARGEST], slopes[LARGEST], mean_squares[PARAMETERS][LARGEST];
    const size_t count = count_of(&student[parameter]);
    copy(values, student[parameter].data, count * sizeof(float));
    copy(slopes, gradients[parameter].data, count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        float *mean_square = &mean_squares[parameter][i];
        *mean_square += (slopes[i] * slopes[i] - *mean_square) / 10;
        values[i] -= rate * slopes[i] / (sqrtf(*mean_square) + 1e-8F);
    }
    copy(student[parameter].data, values, count * sizeof(float));
}

/* On new tokens. Returns the squared error as a share of the target's square. */
static double train_step(float rate) {
    static float target[TOKENS * HIDDEN], errors[TOKENS * HIDDEN];
    randomize(&x, 1);
    forward(teacher);
    copy(target, y.data, sizeof target);
    forward(student);
    copy(errors, y.data, sizeof errors);
    double loss = 0, size = 0;
    for (int i = 0; i < TOKENS * HIDDEN; i++) {
        errors[i] -= target[i];
        loss += errors[i] * errors[i];
        size += target[i] * target[i];
    }
    copy(grad_y.data, errors, sizeof errors);
    backward(student);
    for (int parameter = 0; parameter < PARAMETERS; parameter++) update(parameter, rate);
    return loss / size;
}

static void make_tensors(void) {
    for (int i = 0; i < PARAMETERS; i++) {
        const int64_t *shape = SHAPES[i];
        teacher[i] = tensor(FLOAT32, shape[0], shape[1], shape[2], NULL);
        student[i] = tensor(FLOAT32, shape[0], shape[1], shape[2], NULL);
        gradients[i] = tensor(FLOAT32, shape[0], shape[1], shape[2], NULL);
        randomize(&teacher[i], i == ROUTER ? 1 : 0.4F);
        randomize(&student[i], 0.2F);
    }
    x = tensor(FLOAT32, 1, TOKENS, HIDDEN, NULL);
    one_group = tensor(INT32, 1, 1, 2, (int32_t[]){0, TOKENS});
    logits = tensor(FLOAT32, 1, TOKENS, EXPERTS, NULL);
    ids = tensor(INT32, 1, TOKENS, TOP_K, NULL);
    weights = tensor(FLOAT32, 1, TOKENS, TOP_K, NULL);
    preactivation = tensor(FLOAT32, TOKENS, TOP_K, 2 * WIDTH, NULL);
    y = tensor(FLOAT32, 1, TOKENS, HIDDEN, NULL);
    grad_y = tensor(FLOAT32, 1, TOKENS, HIDDEN, NULL);
    grad_weights = tensor(FLOAT32, 1, TOKENS, TOP_K, NULL);
    grad_logits = tensor(FLOAT32, 1, TOKENS, EXPERTS, NULL);
}

static void need_workspace(size_t bytes) {
    if (bytes > context.workspace_size) context.workspace_size = bytes;
}

/* One workspace serves all calls. A batch that needed more than the budget would run in pieces. */
static void make_workspace(size_t budget) {
    for (moekit_direction way = MOEKIT_FORWARD; way <= MOEKIT_BACKWARD; way++) {
        need_workspace(moekit_grouped_mm_workspace_size(&x, &student[ROUTER], NULL, way, budget));
        need_workspace(moekit_ffn_workspace_size(&x, &ids, &student[GATE_UP], &student[DOWN],
                                                 &options, way, budget));
    }
    context.workspace = allocate(context.workspace_size);
}

int main(void) {
    choose_device();
    printf("moekit %s on %s: training top %d of %d experts, and their router\n", moekit_version(),
           device.type == MOEKIT_CUDA ? "the GPU" : moekit_cpu_variant(), TOP_K, EXPERTS);
    make_tensors();
    make_workspace((size_t)1 << 30);
    double loss = 0;
    for (int step = 0; step <= STEPS; step++) {
        loss = train_step(0.02F * (float)(STEPS - step) / STEPS);
        if (step % 100 == 0) printf("step %3d: loss %.4f\n", step, loss);
    }
    printf("%s\n", loss < 0.2 ? "The layer has learnt." : "THE LAYER HAS NOT LEARNT.");
    return loss < 0.2 ? 0 : 1;
}
