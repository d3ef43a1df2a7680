/* What the experts' calls refuse, which overlaps they allow, and the sizes of their workspaces. */
#include "experts.h"

enum { T = 6, K = 2, E = 3, H = 16, WIDTH = 8 };
enum { VALUE = MOEKIT_ERROR_VALUE, DTYPE = MOEKIT_ERROR_DTYPE, LAYOUT = MOEKIT_ERROR_LAYOUT };
#define REFUSES(call, status, words) REFUSED(call, (moekit_status)(status), words)

static const moekit_tensor *in(type element, int64_t rows, int64_t cols) {
    return tensor(input(element, rows, cols, TIGHT));
}

static const moekit_tensor *out(type element, int64_t rows, int64_t cols) {
    return tensor(output(element, rows, cols, TIGHT));
}

static const moekit_tensor *stack(type element, int64_t rows, int64_t cols) {
    return tensor(as_stack(output(element, E * rows, cols, TIGHT), E));
}

static void forward_refusals(void) {
    array *ids = input(I32, T, K, TIGHT);
    const moekit_tensor *x = in(BF16, T, H), *y = out(BF16, T, H), *gate = stack(BF16, WIDTH, H),
                        *gate_up = stack(BF16, 2 * WIDTH, H), *down = stack(BF16, H, WIDTH),
                        *halves = stack(F16, WIDTH, H), *codes = stack(E4M3, WIDTH, H),
                        *scales = in(F32, E, 1), *none = in(I32, 1, 0),
                        *map = tensor(listed(I32, 1, 2, (double[]){0, 7})),
                        *offsets = in(I32, 1, E + 1),
                        *turned =
                            as_given(&(matrices){as_stack(input(BF16, E * H, WIDTH, TIGHT), E),
                                                 NULL, WIDTH, H, false, true, NULL, NULL});
    give_workspace(1 << 20);
#define FFN(first, result, ...)                                                                    \
    moekit_expert_ffn(x, tensor(ids), NULL, first, down, OPTIONS(moekit_ffn_options, __VA_ARGS__), \
                      result, &context)
#define ACTIVATION(...) .activation = OPTIONS(moekit_activate_options, __VA_ARGS__)
    REFUSES(FFN(gate, y, 0), VALUE, "gate_up: expected shape [3, 16, 16], got [3, 8, 16]");
    REFUSES(FFN(gate_up, y, .transposed = 1), VALUE, "down: expected shape [3, 16, 16]");
    REFUSES(FFN(gate_up, y, ACTIVATION(.activation = ACTIVATIONS)), VALUE,
            "activation: expected 0 to 9");
    REFUSES(FFN(gate_up, y, ACTIVATION(.activation = MOEKIT_SITU)), VALUE,
            "limit: expected a positive number for situ");
    REFUSES(FFN(gate_up, y, ACTIVATION(.up_limit = -1)), VALUE, "up_limit: expected a positive");
    REFUSES(FFN(halves, y, .up = gate), DTYPE, "gate_up: expected bfloat16, got float16");
    REFUSES(FFN(gate, y, .up = halves), DTYPE, "up: expected bfloat16, got float16");
    REFUSES(FFN(gate, y, .up = gate_up), VALUE, "up: expected shape [3, 8, 16], got [3, 16, 16]");
    REFUSES(FFN(gate, y, .up = turned), LAYOUT, "up: expected dimension 2 to be contiguous");
    REFUSES(FFN(gate, y, ACTIVATION(.interleaved = 1), .up = gate), VALUE, "up: expected none");
    REFUSES(FFN(gate, y, ACTIVATION(.activation = MOEKIT_RELU), .up = gate), VALUE, "ungated");
    REFUSES(FFN(codes, y, .gate_up_scales = scales, .up = codes), VALUE,
            "up: expected codes, as gate_up has, got floats");
    REFUSES(FFN(gate_up, y, .up_scales = scales), VALUE, "up's scales: expected none without up");
    REFUSES(FFN(gate_up, y, .expert_map = none), VALUE, "expert_map: expected 1 to");
    REFUSES(FFN(gate_up, y, .preactivation = y), VALUE, "preactivation: expected shape [12, 16]");

    moekit_tensor backwards = *x;
    backwards.byte_offset += (uint64_t)(T - 1) * H * 2;
    backwards.strides = (int64_t[]){-H, 1};
    REFUSES(FFN(gate_up, &backwards, 0), VALUE, "y: overlaps x in memory");
#define EXPERTS(bounds, ...)                                                                       \
    moekit_experts(x, bounds, gate_up, down, OPTIONS(moekit_ffn_options, __VA_ARGS__), y, &context)
    REFUSES(EXPERTS(offsets, .shared = x), VALUE, "shared: expected none with grouped rows");
    REFUSES(EXPERTS(offsets, .expert_map = map), VALUE, "expert_map: expected none");
    REFUSES(EXPERTS(offsets, .weights_on_input = 1), VALUE, "weights_on_input: expected 0");
    REFUSES(EXPERTS(offsets, .preactivation = x), VALUE, "preactivation: overlaps rows");
    REFUSES(EXPERTS(map, 0), VALUE, "offsets: expected shape [4], got [1, 2]");
    if (!on_gpu) {
        REFUSES(FFN(gate_up, y, .expert_map = map), VALUE,
                "expert_map: expected ids from -1 to 3, got 7 at index 1");
        set(ids, 2, 1, 4);
        REFUSES(FFN(gate_up, y, 0), VALUE, "ids: expected ids from -1 to 3, got 4 at token 2");
        set(ids, 2, 1, 0);
    }
    give_workspace(
        moekit_ffn_workspace_size(x, tensor(ids), gate_up, down, NULL, MOEKIT_FORWARD, 0) - 1);
    REFUSES(FFN(gate_up, y, 0), VALUE, "workspace: expected at least");
}

static void backward_refusals(void) {
    const moekit_tensor *x = in(BF16, T, H), *grad_y = in(BF16, T, H), *ids = in(I32, T, K),
                        *gate_up = stack(BF16, 2 * WIDTH, H), *down = stack(BF16, H, WIDTH),
                        *codes = stack(E4M3, H, WIDTH), *floats = stack(F32, H, WIDTH),
                        *grad_down = stack(BF16, H, WIDTH), *grad_weights = out(F32, T, K),
                        *bias = out(BF16, E, H), *offsets = in(I32, 1, E + 1),
                        *scales = in(F32, E, 1);
    moekit_ffn_options options = {.size = sizeof options};
    give_workspace(1 << 20);
#define BACKWARD(second, ...)                                                                      \
    moekit_expert_ffn_backward(grad_y, x, ids, NULL, gate_up, second, &options,                    \
                               OPTIONS(moekit_ffn_gradients, __VA_ARGS__), &context)
    REFUSES(BACKWARD(down, 0), VALUE, "preactivation: expected a tensor, got null");
    options.preactivation = in(BF16, (int64_t)T * K, 2 * WIDTH);
    REFUSES(BACKWARD(down, .x = grad_y), VALUE, "gradients.x: overlaps grad_y");
    REFUSES(BACKWARD(down, .x = x), VALUE, "gradients.x: overlaps x");
    REFUSES(BACKWARD(down, .down = down), VALUE, "gradients.down: overlaps down");
    REFUSES(BACKWARD(down, .down = floats), DTYPE,
            "gradients.down: expected bfloat16, got float32");
    REFUSES(BACKWARD(down, .gate_up = grad_down), VALUE, "gradients.gate_up: expected shape");
    REFUSES(BACKWARD(down, .up = grad_down), VALUE, "gradients.up: expected null without up");
    REFUSES(BACKWARD(down, .down_bias = bias), DTYPE, "gradients.down_bias: expected float32");
    moekit_tensor broadcast = *grad_down;
    broadcast.strides = (int64_t[]){0, WIDTH, 1};
    REFUSES(BACKWARD(down, .down = &broadcast), LAYOUT, "whose elements do not overlap");
    options.down_scales = scales;
    REFUSES(BACKWARD(codes, .down = grad_down), VALUE,
            "gradients.down: expected null, as quantised");
    options = (moekit_ffn_options){.size = sizeof options, .preactivation = x};
    REFUSES(moekit_experts_backward(grad_y, x, offsets, gate_up, down, &options, NULL, &context),
            VALUE, "gradients: expected a struct, got null");
    REFUSES(moekit_experts_backward(grad_y, x, offsets, gate_up, down, &options,
                                    OPTIONS(moekit_ffn_gradients, .weights = grad_weights),
                                    &context),
            VALUE, "gradients.weights: expected null with grouped rows");
}

void ffn_refusals(int variation) {
    (void)variation;
    forward_refusals();
    backward_refusals();
}

void grouped_refusals(int variation) {
    (void)variation;
    const moekit_tensor *rows = in(F16, T, H), *square = stack(F16, H, H),
                        *narrow = stack(F16, H, WIDTH), *floats = stack(F32, H, H),
                        *codes = stack(E4M3, H, H), *y = out(F16, T, H),
                        *offsets = in(I64, 1, E + 1), *scales = in(F32, E, 2);
    give_workspace(1 << 20);
#define MM(matrices, result, ...)                                                                  \
    moekit_grouped_mm(rows, matrices, offsets, OPTIONS(moekit_grouped_mm_options, __VA_ARGS__),    \
                      result, &context)
    REFUSES(MM(narrow, y, 0), VALUE, "matrices: expected shape [3, 16, 16], got [3, 16, 8]");
    REFUSES(MM(narrow, y, .transposed = 1), VALUE, "out: expected shape [6, 8], got [6, 16]");
    REFUSES(MM(rows, y, 0), VALUE, "matrices: expected three dimensions, got 2");
    REFUSES(MM(floats, y, 0), DTYPE, "matrices: expected float16, got float32");
    REFUSES(MM(codes, y, .scales = scales), VALUE, "scales: expected shape [3, 1], got [3, 2]");
    REFUSES(MM(square, y, .bias = scales), VALUE, "bias: expected shape [3, 16], got [3, 2]");
    REFUSES(MM(square, rows, 0), VALUE, "out: overlaps rows in memory");
    REFUSES(
        moekit_grouped_mm_backward(rows, rows, square, offsets, NULL, y, square, NULL, &context),
        VALUE, "grad_matrices: overlaps matrices in memory");
}

static moekit_tensor half_of(const array *a, bool transposed, int half) {
    moekit_tensor t = a->tensor;
    const int cut = transposed ? 2 : 1;
    t.shape = scratch(3, sizeof *t.shape);
    FOR(d, 3) t.shape[d] = d == cut ? a->shape[d] / 2 : a->shape[d];
    t.byte_offset += (uint64_t)(half * t.shape[cut] * a->strides[cut] * t.dtype.bits / 8);
    return t;
}

/* Gate and up as views of one tensor, and their gradients too: the same as not cutting it. */
void ffn_halves_of_one_tensor(int variation) {
    const bool transposed = variation;
    const int64_t rows = transposed ? H : 4 * WIDTH, cols = transposed ? 4 * WIDTH : H;
    const array *gate_up = as_stack(noise(F32, E * rows, cols, TIGHT, 1), E);
    const moekit_tensor *x = tensor(noise(F32, T, H, TIGHT, 1)),
                        *offsets = tensor(listed(I32, 1, E + 1, (double[]){0, 2, 2, T})),
                        *down = tensor(as_stack(noise(F32, (int64_t)E * H, H, TIGHT, 1), E));
    moekit_ffn_options options = {.size = sizeof options,
                                  .preactivation = tensor(noise(F32, T, 4 * WIDTH, TIGHT, 1)),
                                  .transposed = transposed};
    const array *whole = as_stack(output(F32, E * rows, cols, TIGHT), E);
    give_workspace(1 << 20);
    RUN(moekit_experts_backward(x, x, offsets, tensor(gate_up), down, &options,
                                OPTIONS(moekit_ffn_gradients, .gate_up = tensor(whole)), &context));
    const array *halves = as_stack(output(F32, E * rows, cols, TIGHT), E);
    const moekit_tensor gate = half_of(gate_up, transposed, 0),
                        up = half_of(gate_up, transposed, 1),
                        grad_gate = half_of(halves, transposed, 0),
                        grad_up = half_of(halves, transposed, 1);
    options.up = &up;
    give_workspace(1 << 20);
    REFUSES(moekit_experts_backward(
                x, x, offsets, &gate, down, &options,
                OPTIONS(moekit_ffn_gradients, .gate_up = &grad_up, .up = &grad_up), &context),
            VALUE, "gradients.up: overlaps gradients.gate_up");
    RUN(moekit_experts_backward(
        x, x, offsets, &gate, down, &options,
        OPTIONS(moekit_ffn_gradients, .gate_up = &grad_gate, .up = &grad_up), &context));
    EXPECT_SAME(halves, whole);
}

/* 131072 tokens of DeepSeek-V3. No tensor has any data. */
/* Three pieces need no carry, and a third of Mixtral's rows fit where a fifth and a carry would. */
static void expect_three_pieces(moekit_device device, moekit_dtype dtype) {
    const moekit_tensor x = {NULL, device, 2, dtype, (int64_t[]){16384, 4096}, NULL, 0},
                        ids = {NULL, device, 2, {MOEKIT_INT, 32, 1}, (int64_t[]){16384, 2},
                               NULL, 0},
                        gate_up = {NULL, device, 3, dtype, (int64_t[]){8, 28672, 4096}, NULL, 0},
                        down = {NULL, device, 3, dtype, (int64_t[]){8, 4096, 14336}, NULL, 0};
    const size_t whole = moekit_ffn_workspace_size(&x, &ids, &gate_up, &down, NULL, MOEKIT_BACKWARD,
                                                   SIZE_MAX),
                 budget = whole / 100 * 36,
                 within = moekit_ffn_workspace_size(&x, &ids, &gate_up, &down, NULL,
                                                    MOEKIT_BACKWARD, budget);
    REQUIRE(within >= whole / 3 && within <= budget);
}

void ffn_workspace_sizes(int variation) {
    (void)variation;
    const size_t GIB = (size_t)1 << 30;
    const moekit_device device = {on_gpu ? MOEKIT_CUDA : MOEKIT_CPU, 0};
    const moekit_dtype bf16 = {MOEKIT_BFLOAT, 16, 1};
    const moekit_tensor x = {NULL, device, 2, bf16, (int64_t[]){131072, 7168}, NULL, 0},
                        ids = {NULL, device, 2, {MOEKIT_INT, 32, 1}, (int64_t[]){131072, 8},
                               NULL, 0},
                        gate_up = {NULL, device, 3, bf16, (int64_t[]){256, 4096, 7168}, NULL, 0},
                        down = {NULL, device, 3, bf16, (int64_t[]){256, 7168, 2048}, NULL, 0};
#define SIZE(direction, budget)                                                                    \
    moekit_ffn_workspace_size(&x, &ids, &gate_up, &down, NULL, (moekit_direction)(direction),      \
                              budget)
    FOR(direction, 2) {
        const size_t least = SIZE(direction, 0), within = SIZE(direction, GIB);
        const size_t one_expert = direction == MOEKIT_BACKWARD ? (size_t)3 * 2048 * 7168 * 2 : 0;
        REQUIRE(least > one_expert && least < one_expert + GIB / 16);
        REQUIRE(within > GIB / 10 * 9 && within <= GIB);
        REQUIRE(SIZE(direction, within) == within && SIZE(direction, least) == least);
        REQUIRE(SIZE(direction, SIZE_MAX) > 16 * GIB);
    }
    REQUIRE(SIZE(MOEKIT_FORWARD, SIZE_MAX) ==
            moekit_expert_ffn_workspace_size(device, bf16, 131072, 8, 256, 7168, 2048));
    expect_three_pieces(device, bf16);
    REQUIRE(SIZE(2, SIZE_MAX) == 0);
    REQUIRE(moekit_ffn_workspace_size(&x, &ids, &down, &down, NULL, MOEKIT_FORWARD, GIB) == 0);
    REQUIRE(moekit_grouped_mm_workspace_size(&x, &down, NULL, MOEKIT_FORWARD, GIB) == 0);
}
