/* One MoE layer of Qwen3's size: route, plan, permute, experts, combine. Each expert here is an
 * activation without weights; a real one has a matrix product on either side of it. */
#include <math.h>
#include <stdbool.h>
#include <time.h>

#include "memory.h"

enum {
    TOKENS = 2048,
    EXPERTS = 128,
    TOP_K = 8,
    HIDDEN = 2048,
    ROWS = TOKENS * TOP_K,
    REPEATS = 10
};

static float host_logits[TOKENS][EXPERTS], host_x[TOKENS][HIDDEN], host_y[TOKENS][HIDDEN];
static moekit_tensor logits, x, ids, weights, counts, offsets, slot_rows, row_slots, rows, results,
    y;
static moekit_plan_tensors plan = {sizeof plan, &counts, &offsets, &slot_rows, &row_slots, NULL};
static moekit_context context = {.size = sizeof context};

static moekit_status run_route(void) {
    return moekit_route(&logits, TOP_K, NULL, &ids, &weights, &context);
}
static moekit_status run_plan(void) { return moekit_plan(&ids, EXPERTS, NULL, &plan, &context); }
static moekit_status run_permute(void) { return moekit_permute(&x, &plan, NULL, &rows, &context); }

static moekit_status run_experts(void) {
    moekit_activate_options options = {.size = sizeof options, .activation = MOEKIT_RELU2};
    return moekit_activate(&rows, &options, &results, &context);
}

static moekit_status run_combine(void) {
    return moekit_combine(&results, &plan, &weights, NULL, &y, &context);
}

static moekit_status run_copy(void) {
    copy(results.data, rows.data, sizeof(float) * ROWS * HIDDEN);
    return MOEKIT_OK;
}

static moekit_tensor matrix(uint8_t code, int64_t height, int64_t width) {
    static int64_t shapes[16][2], used;
    int64_t *shape = shapes[used++];
    shape[0] = height;
    shape[1] = width;
    return (moekit_tensor){
        allocate(4 * (size_t)(height * width)), device, 2, {code, 32, 1}, shape, NULL, 0};
}

static void check(moekit_status status) {
    if (status == MOEKIT_OK) return;
    fprintf(stderr, "moekit: %s\n", moekit_last_error());
    exit(1);
}

static double seconds_when_idle(void) {
    check(moekit_synchronize(device, &context));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

/* `words` is how many 4-byte elements the stage must read and write. */
static void measure(const char *name, moekit_status (*stage)(void), double words) {
    check(stage());
    double start = seconds_when_idle();
    for (int i = 0; i < REPEATS; i++) check(stage());
    double seconds = (seconds_when_idle() - start) / REPEATS;
    printf("  %-12s %10.1f us %8.1f GB/s\n", name, seconds * 1e6, 4 * words / seconds / 1e9);
}

/* The same layer as a plain loop; returns the largest difference from moekit's answer. */
static double compare_with_plain_loop(void) {
    static int32_t host_ids[TOKENS][TOP_K];
    static float host_weights[TOKENS][TOP_K];
    copy(host_ids, ids.data, sizeof host_ids);
    copy(host_weights, weights.data, sizeof host_weights);
    copy(host_y, y.data, sizeof host_y);
    double worst = 0;
    for (int t = 0; t < TOKENS; t++) {
        bool taken[EXPERTS] = {false};
        double scores[TOP_K], sum = 0;
        for (int j = 0; j < TOP_K; j++) {
            int best = -1;
            for (int e = 0; e < EXPERTS; e++) {
                if (!taken[e] && (best < 0 || host_logits[t][e] > host_logits[t][best])) best = e;
            }
            if (best != host_ids[t][j]) return INFINITY;
            taken[best] = true;
            sum += scores[j] = exp((double)host_logits[t][best]);
        }
        for (int j = 0; j < TOP_K; j++)
            worst = fmax(worst, fabs(scores[j] / sum - host_weights[t][j]));
        for (int h = 0; h < HIDDEN; h++) {
            double positive = fmax(host_x[t][h], 0), expected = 0;
            for (int j = 0; j < TOP_K; j++) expected += scores[j] / sum * positive * positive;
            worst = isnan(host_y[t][h]) ? INFINITY : fmax(worst, fabs(expected - host_y[t][h]));
        }
    }
    return worst;
}

int main(void) {
    if (moekit_synchronize(device, &context) != MOEKIT_OK) {
        printf("Using the CPU (%s).\n", moekit_last_error());
        device = (moekit_device){MOEKIT_CPU, 0};
        check(moekit_synchronize(device, &context));
    }
    printf("moekit %s on %s: %d tokens of %d floats, top %d of %d experts\n", moekit_version(),
           device.type == MOEKIT_CUDA ? "the GPU" : moekit_cpu_variant(), TOKENS, HIDDEN, TOP_K,
           EXPERTS);

    /* The caller owns all memory, the workspace too. */
    logits = matrix(MOEKIT_FLOAT, TOKENS, EXPERTS);
    x = matrix(MOEKIT_FLOAT, TOKENS, HIDDEN);
    ids = matrix(MOEKIT_INT, TOKENS, TOP_K);
    weights = matrix(MOEKIT_FLOAT, TOKENS, TOP_K);
    counts = matrix(MOEKIT_INT, 1, EXPERTS);
    offsets = matrix(MOEKIT_INT, 1, EXPERTS + 1);
    slot_rows = matrix(MOEKIT_INT, TOKENS, TOP_K);
    row_slots = matrix(MOEKIT_INT, 1, ROWS);
    rows = matrix(MOEKIT_FLOAT, ROWS, HIDDEN);
    results = matrix(MOEKIT_FLOAT, ROWS, HIDDEN);
    y = matrix(MOEKIT_FLOAT, TOKENS, HIDDEN);
    context.workspace_size = moekit_plan_workspace_size(TOKENS, TOP_K, EXPERTS);
    context.workspace = allocate(context.workspace_size);

    for (int t = 0; t < TOKENS; t++) {
        for (int e = 0; e < EXPERTS; e++)
            host_logits[t][e] = 3 * sinf((float)((t + 1) * (e + 7) * e));
        for (int h = 0; h < HIDDEN; h++) host_x[t][h] = sinf((float)(t * HIDDEN + h));
    }
    copy(logits.data, host_logits, sizeof host_logits);
    copy(x.data, host_x, sizeof host_x);

    measure("route", run_route, TOKENS * (EXPERTS + 2.0 * TOP_K));
    measure("plan", run_plan, 3.0 * ROWS);
    measure("permute", run_permute, (double)(TOKENS + ROWS) * HIDDEN);
    measure("experts", run_experts, 2.0 * ROWS * HIDDEN);
    measure("combine", run_combine, (double)(TOKENS + ROWS) * HIDDEN);
    measure("plain copy", run_copy, 2.0 * ROWS * HIDDEN);

    double worst = compare_with_plain_loop();
    printf("%s a plain loop: the largest difference is %.1e\n",
           worst < 1e-5 ? "Matches" : "DOES NOT MATCH", worst);
    return worst < 1e-5 ? 0 : 1;
}
