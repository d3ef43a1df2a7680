/* A whole MoE layer, with a quarter of Qwen3's experts: route, then run them. */
#include <math.h>
#include <stdbool.h>
#include <time.h>

#include "support.h"

enum {
    TOKENS = 128,
    EXPERTS = 32,
    TOP_K = 8,
    HIDDEN = 2048,
    WIDTH = 768,
    CHECKED = 4,
    REPEATS = 5
};

static const moekit_dtype BFLOAT16 = {MOEKIT_BFLOAT, 16, 1}, FLOAT32 = {MOEKIT_FLOAT, 32, 1},
                          INT32 = {MOEKIT_INT, 32, 1};

static float host_logits[TOKENS][EXPERTS];
static uint16_t host_x[TOKENS][HIDDEN], host_y[TOKENS][HIDDEN];
static uint16_t host_gate_up[EXPERTS][2 * WIDTH][HIDDEN], host_down[EXPERTS][HIDDEN][WIDTH];
static moekit_tensor logits, x, gate_up, down, ids, weights, y;
static moekit_context context = {.size = sizeof context};

static void run_layer(void) {
    check(moekit_route(&logits, TOP_K, NULL, &ids, &weights, &context));
    check(moekit_expert_ffn(&x, &ids, &weights, &gate_up, &down, NULL, &y, &context));
}

/* A bfloat16 is the upper half of a float. */
typedef union {
    float value;
    uint32_t bits;
} number;

static double widen(uint16_t bits) { return (number){.bits = (uint32_t)bits << 16}.value; }

static void fill(void *values, size_t bytes, float size) {
    for (size_t i = 0; i < bytes / 2; i++)
        ((uint16_t *)values)[i] = (uint16_t)((number){size * noise()}.bits >> 16);
}

static double seconds_when_idle(void) {
    check(moekit_synchronize(device, &context));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void add_expert(int token, int expert, double weight, double *sums) {
    for (int i = 0; i < WIDTH; i++) {
        double gate = 0, up = 0;
        for (int h = 0; h < HIDDEN; h++) {
            gate += widen(host_gate_up[expert][i][h]) * widen(host_x[token][h]);
            up += widen(host_gate_up[expert][WIDTH + i][h]) * widen(host_x[token][h]);
        }
        for (int h = 0; h < HIDDEN; h++)
            sums[h] += weight * widen(host_down[expert][h][i]) * (gate / (1 + exp(-gate)) * up);
    }
}

/* The same layer as a plain loop; returns the relative error of moekit's answer for one token. */
static double compare_with_plain_loop(int token) {
    bool taken[EXPERTS] = {false};
    double sums[HIDDEN] = {0}, total = 0, error = 0, size = 0;
    for (int j = 0; j < TOP_K; j++) {
        int best = -1;
        for (int e = 0; e < EXPERTS; e++) {
            if (!taken[e] && (best < 0 || host_logits[token][e] > host_logits[token][best]))
                best = e;
        }
        taken[best] = true;
        total += exp((double)host_logits[token][best]);
        add_expert(token, best, exp((double)host_logits[token][best]), sums);
    }
    for (int h = 0; h < HIDDEN; h++) {
        error += pow(widen(host_y[token][h]) - sums[h] / total, 2);
        size += pow(sums[h] / total, 2);
    }
    return sqrt(error / size);
}

int main(void) {
    choose_device();
    printf("moekit %s on %s: %d tokens of %d bfloat16, top %d of %d experts of width %d\n",
           moekit_version(), device.type == MOEKIT_CUDA ? "the GPU" : moekit_cpu_variant(), TOKENS,
           HIDDEN, TOP_K, EXPERTS, WIDTH);
    for (int t = 0; t < TOKENS; t++) {
        for (int e = 0; e < EXPERTS; e++) host_logits[t][e] = 3 * noise();
    }
    fill(host_x, sizeof host_x, 1);
    fill(host_gate_up, sizeof host_gate_up, 0.05F);
    fill(host_down, sizeof host_down, 0.05F);

    /* The caller owns all memory, the workspace too. */
    logits = tensor(FLOAT32, 1, TOKENS, EXPERTS, host_logits);
    x = tensor(BFLOAT16, 1, TOKENS, HIDDEN, host_x);
    gate_up = tensor(BFLOAT16, EXPERTS, 2 * WIDTH, HIDDEN, host_gate_up);
    down = tensor(BFLOAT16, EXPERTS, HIDDEN, WIDTH, host_down);
    ids = tensor(INT32, 1, TOKENS, TOP_K, NULL);
    weights = tensor(FLOAT32, 1, TOKENS, TOP_K, NULL);
    y = tensor(BFLOAT16, 1, TOKENS, HIDDEN, NULL);
    context.workspace_size =
        moekit_expert_ffn_workspace_size(device, BFLOAT16, TOKENS, TOP_K, EXPERTS, HIDDEN, WIDTH);
    context.workspace = allocate(context.workspace_size);

    run_layer();
    const double start = seconds_when_idle();
    for (int i = 0; i < REPEATS; i++) run_layer();
    const double seconds = (seconds_when_idle() - start) / REPEATS;
    printf("%.0f us a layer: %.0f GFLOP/s, and %.0f GB/s of weights\n", seconds * 1e6,
           6e-9 * TOKENS * TOP_K * HIDDEN * WIDTH / seconds,
           1e-9 * (sizeof host_gate_up + sizeof host_down) / seconds);

    copy(host_y, y.data, sizeof host_y);
    double error = 0;
    for (int token = 0; token < TOKENS; token += TOKENS / CHECKED)
        error += compare_with_plain_loop(token) / CHECKED;
    printf("%s a plain loop in double: the relative error is %.1e\n",
           error < 0.01 ? "Matches" : "DOES NOT MATCH", error);
    return error < 0.01 ? 0 : 1;
}
