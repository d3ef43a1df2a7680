/* One layer of experts in ggml, with the back end of GGML_BACKEND_PATH and without. ggml's time is
 * the better of its plain and its repacked weights. A single expert is a dense layer.
 * Usage: speed THREADS HIDDEN,WIDTH,EXPERTS,TOP_K TYPE,... TOKENS,... */
#include <math.h>
#include <time.h>

#include "../../tests/llama/graph.h"

enum { PLAIN, REPACKED, OURS, RIVALS };

static ggml_backend_t backends[RIVALS];
static int threads;

/* One thread is timed by its processor time, which other programs disturb less. */
static double now(void) {
    struct timespec t;
    clock_gettime(threads == 1 ? CLOCK_THREAD_CPUTIME_ID : CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec * 1e3 + (double)t.tv_nsec * 1e-6;
}

/* The first of the CPU's extra buffer types that takes the layer, as llama.cpp chooses. */
static ggml_backend_buffer_type_t repacking_type(const layer_shape *s) {
    ggml_backend_t cpu = backends[PLAIN];
    ggml_backend_buffer_type_t *type = ((ggml_backend_dev_get_extra_bufts_t)function_of(
        cpu, "ggml_backend_dev_get_extra_bufts"))(ggml_backend_get_device(cpu));
    for (; *type; type++) {
        struct ggml_context *c = new_context();
        const layer_weights w = declare_weights(c, s);
        w.down->buffer = ggml_backend_buft_alloc_buffer(*type, 0);
        const layer_graph g = build_layer(c, s, &w);
        node *ids =
            s->flags & DENSE ? NULL : ggml_new_tensor_2d(c, GGML_TYPE_I32, s->top_k, s->tokens);
        const bool takes =
            ggml_backend_supports_op(cpu, project(c, w.down, NULL, g.activated, ids));
        ggml_backend_buffer_free(w.down->buffer), ggml_free(c);
        if (takes) break;
    }
    return *type;
}

/* The rivals take turns, each time with new routes. Gives each one's median. */
static void race(const layer_shape *s, const layer_weights *weights, double *medians) {
    enum { MOST_ROUNDS = 31 };
    const int rounds = s->tokens * 8 / threads > 256 ? 3 : s->tokens > 8 ? 5 : MOST_ROUNDS;
    struct ggml_context *c = new_context();
    layer_graph graphs[RIVALS];
    for (int r = 0; r < RIVALS; r++)
        if (weights[r].up) graphs[r] = build_layer(c, s, &weights[r]);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(c, backends[PLAIN]);
    ggml_backend_buffer_clear(buffer, 0);
    double times[RIVALS][MOST_ROUNDS];
    uint64_t state = 2;
    for (int round = 0; round < rounds; round++) {
        for (int r = 0; r < RIVALS; r++) {
            double time = INFINITY;
            if (weights[r].up) {
                fill(&state, graphs[r].x, 1), fill(&state, graphs[r].weights, 1);
                fill_ranking(&state, graphs[r].ranking);
                const double start = now();
                if (ggml_backend_graph_compute(backends[r], graphs[r].graph)) exit(1);
                time = now() - start;
            }
            int place = round;
            for (; place && times[r][place - 1] > time; place--)
                times[r][place] = times[r][place - 1];
            times[r][place] = time;
        }
    }
    for (int r = 0; r < RIVALS; r++) medians[r] = times[r][rounds / 2];
    ggml_backend_buffer_free(buffer), ggml_free(c);
}

static void time_type(layer_shape s, const char *sizes) {
    ggml_backend_buffer_type_t homes[] = {ggml_backend_cpu_buffer_type(), repacking_type(&s)};
    struct ggml_context *contexts[OURS] = {0};
    ggml_backend_buffer_t buffers[OURS] = {0};
    layer_weights weights[RIVALS] = {0};
    for (int r = PLAIN; r < OURS && homes[r]; r++) {
        weights[r] = declare_weights(contexts[r] = new_context(), &s);
        buffers[r] = ggml_backend_alloc_ctx_tensors_from_buft(contexts[r], homes[r]);
        uint64_t state = 1;
        for (node *n = ggml_get_first_tensor(contexts[r]); n;
             n = ggml_get_next_tensor(contexts[r], n))
            fill(&state, n, 0.05f);
    }
    weights[OURS] = weights[PLAIN];
    printf("%-7s", ggml_type_name(s.up));
    for (char *rest = (char *)sizes; *rest; rest += *rest == ',') {
        s.tokens = strtol(rest, &rest, 10);
        if (s.tokens < 1) exit(2);
        double times[RIVALS];
        race(&s, weights, times);
        printf(" | %d: %.3f ms, %.2fx", (int)s.tokens, times[OURS],
               fmin(times[PLAIN], times[REPACKED]) / times[OURS]);
    }
    printf("\n"), fflush(stdout);
    for (int r = PLAIN; r < OURS; r++) ggml_backend_buffer_free(buffers[r]), ggml_free(contexts[r]);
}

static void log_all_but_debugging(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level != GGML_LOG_LEVEL_DEBUG) fputs(text, stderr);
}

int main(int count, char **arguments) {
    int hidden, width, experts, top_k;
    if (count != 5 || sscanf(arguments[1], "%d", &threads) != 1 || threads < 1 ||
        sscanf(arguments[2], "%d,%d,%d,%d", &hidden, &width, &experts, &top_k) != 4) {
        fprintf(stderr, "usage: speed THREADS HIDDEN,WIDTH,EXPERTS,TOP_K TYPE,... TOKENS,...\n");
        return 2;
    }
    ggml_log_set(log_all_but_debugging, NULL);
    ggml_backend_load_all();
    for (int r = 0; r < RIVALS; r++) {
        backends[r] = ggml_backend_init_by_name(r == OURS ? "MOEKIT" : "CPU", NULL);
        if (!backends[r]) return fprintf(stderr, "speed: set GGML_BACKEND_PATH\n"), 2;
        set_threads(backends[r], threads);
    }
    for (char *name = strtok(arguments[3], ","); name; name = strtok(NULL, ",")) {
        enum ggml_type type = 0;
        while (type < GGML_TYPE_COUNT && strcmp(ggml_type_name(type), name) != 0) type++;
        if (type == GGML_TYPE_COUNT) return fprintf(stderr, "speed: no type %s\n", name), 2;
        time_type((layer_shape){hidden, width, experts, top_k, 1, type, type, type, SWIGLU,
                                experts == 1 ? DENSE : 0},
                  arguments[4]);
    }
    return 0;
}
