/* Several callers share a cache, with random batches, forward and backward. On a GPU each has its
 * own stream, and replays some calls from graphs. Every result is held against resident experts'.
 *
 * Usage: cache_turns [cpu|cuda] [ROUNDS] [eager] */
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "moekit/moekit.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#define ON_GPU(call) REQUIRE(device.type != MOEKIT_CUDA || (call) == cudaSuccess)
#else
#define ON_GPU(call)
#endif

#define FOR(index, count) for (int64_t index = 0; (index) < (count); (index)++)
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

/* Experts this large are worth the workers' time even for one token. */
enum { LAYERS = 4, EXPERTS = 24, HIDDEN = 256, WIDTH = 128, TOP_K = 3, MOST_TOKENS = 512 };
enum { CALLERS = 2, WORKSPACE = 16 << 20 };
enum { EXPERT_BYTES = 3 * HIDDEN * WIDTH * 2, ALL_BYTES = LAYERS * EXPERTS * EXPERT_BYTES };
static const moekit_dtype BF16 = {MOEKIT_BFLOAT, 16, 1}, I32 = {MOEKIT_INT, 32, 1};

static moekit_device device = {MOEKIT_CPU, 0};
static bool uses_graphs;

static _Noreturn void fail(int line, const char *condition) {
    printf("FAILED at line %d: %s (%s)\n", line, condition, moekit_last_error());
    _Exit(1);
}

static uint32_t below(uint64_t *state, uint32_t bound) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 33) % bound;
}

/* On the CPU, the two tensors are one. */
typedef struct {
    moekit_tensor host, there;
    int64_t shape[3];
} array;

static size_t bytes_of(const array *a) {
    return (size_t)(a->shape[0] * a->shape[1] * a->shape[2] * a->host.dtype.bits / 8);
}

static void make(array *a, moekit_dtype dtype, int64_t count, int64_t rows, int64_t cols) {
    *a =
        (array){{NULL, {MOEKIT_CPU, 0}, 3, dtype, a->shape, NULL, 0}, .shape = {count, rows, cols}};
    REQUIRE(a->host.data = calloc(bytes_of(a), 1));
    a->there = a->host;
    a->there.device = device;
    ON_GPU(cudaMalloc(&a->there.data, bytes_of(a)));
}

static void drop(array *a) {
    ON_GPU(cudaFree(a->there.data));
    free(a->host.data);
}

static void copy(const array *a, bool to_device, void *stream) {
    (void)a, (void)to_device, (void)stream;
    ON_GPU(cudaMemcpyAsync(to_device ? a->there.data : a->host.data,
                           to_device ? a->host.data : a->there.data, bytes_of(a), cudaMemcpyDefault,
                           stream));
    ON_GPU(cudaStreamSynchronize(stream));
}

/* Of either sign, from 2^exponent to twice that. */
static void fill(array *a, uint64_t *state, int exponent, void *stream) {
    FOR(i, (int64_t)bytes_of(a) / 2) {
        const uint32_t bits = below(state, 256);
        ((uint16_t *)a->host.data)[i] =
            (uint16_t)(bits >> 7 << 15 | (127 + exponent) << 7 | bits % 128);
    }
    copy(a, true, stream);
}

static float value_of(const array *a, int64_t index) {
    const uint32_t bits = (uint32_t)((const uint16_t *)a->host.data)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A token's row may differ by four roundings of its largest element, if another back end ran it. */
static void compare(const array *got, const array *expected, bool exactly, void *stream) {
    copy(got, false, stream);
    copy(expected, false, stream);
    REQUIRE(!exactly || !memcmp(got->host.data, expected->host.data, bytes_of(got)));
    FOR(token, got->shape[1]) {
        float largest = 0;
        FOR(i, HIDDEN) largest = fmaxf(largest, fabsf(value_of(expected, token * HIDDEN + i)));
        for (int64_t i = token * HIDDEN; i < (token + 1) * HIDDEN; i++)
            REQUIRE(fabsf(value_of(got, i) - value_of(expected, i)) <= largest / 32);
    }
}

/* A replay is not to be launched during another thread's call. */
static pthread_rwlock_t launching = PTHREAD_RWLOCK_INITIALIZER;
static array gate_ups[LAYERS], downs[LAYERS], gate_up_bias, down_bias;

typedef struct {
    moekit_cache *cache;
    uint64_t state;
    int64_t rounds, slots; /* the latter with an expert, so far */
    moekit_context context;
    array workspace, x, ids, preactivation, results[LAYERS][2]; /* cached, and resident */
} caller;

/* The callers are the threads under test, and OpenMP's are unknown to ThreadSanitizer. */
static void in_turn(void *pool, int64_t count, int64_t grain, moekit_task task, void *argument) {
    (void)pool, (void)grain;
    task(0, count, argument);
}

static void run_layers(caller *c, bool is_resident, bool is_invariant, bool trains) {
    FOR(l, LAYERS) {
        const moekit_ffn_options options = {.size = sizeof options,
                                            .gate_up_bias = &gate_up_bias.there,
                                            .down_bias = &down_bias.there,
                                            .preactivation =
                                                trains ? &c->preactivation.there : NULL,
                                            .batch_invariant = is_invariant,
                                            .cache = is_resident ? NULL : c->cache};
        const moekit_tensor *gate_up = is_resident ? &gate_ups[l].there : &gate_ups[l].host,
                            *down = is_resident ? &downs[l].there : &downs[l].host,
                            *x = &c->x.there, *ids = &c->ids.there,
                            *result = &c->results[l][is_resident].there;
        const moekit_ffn_gradients gradients = {.size = sizeof gradients, .x = result};
        REQUIRE(!moekit_expert_ffn(x, ids, NULL, gate_up, down, &options, result, &c->context));
        REQUIRE(!trains || !moekit_expert_ffn_backward(x, x, ids, NULL, gate_up, down, &options,
                                                       &gradients, &c->context));
    }
}

static void run_from_graph(caller *c, bool is_invariant, bool trains) {
    ON_GPU(cudaStreamBeginCapture(c->context.stream, cudaStreamCaptureModeThreadLocal));
    run_layers(c, false, is_invariant, trains);
#ifdef WITH_CUDA
    cudaGraph_t graph = NULL;
    cudaGraphExec_t replay = NULL;
#endif
    ON_GPU(cudaStreamEndCapture(c->context.stream, &graph));
    ON_GPU(cudaGraphInstantiate(&replay, graph, 0));
    ON_GPU(pthread_rwlock_wrlock(&launching) || cudaGraphLaunch(replay, c->context.stream) ||
           pthread_rwlock_unlock(&launching));
    ON_GPU(cudaStreamSynchronize(c->context.stream));
    ON_GPU(cudaGraphExecDestroy(replay));
    ON_GPU(cudaGraphDestroy(graph));
}

static void run_round(caller *c) {
    static const int64_t SIZES[] = {1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 5, 9, 30, MOST_TOKENS};
    const int64_t tokens = SIZES[below(&c->state, sizeof SIZES / sizeof *SIZES)];
    const bool is_invariant = !below(&c->state, 4), trains = !below(&c->state, 6);
    c->x.shape[1] = c->ids.shape[1] = tokens;
    c->preactivation.shape[1] = tokens * TOP_K;
    FOR(l, LAYERS) c->results[l][0].shape[1] = c->results[l][1].shape[1] = tokens;
    fill(&c->x, &c->state, 0, c->context.stream);
    FOR(slot, tokens * TOP_K) {
        const int32_t id = (int32_t)below(&c->state, below(&c->state, 2) ? 4 : EXPERTS + 1) - 1;
        ((int32_t *)c->ids.host.data)[slot] = id;
        c->slots += id < 0 ? 0 : LAYERS;
    }
    copy(&c->ids, true, c->context.stream);
    if (below(&c->state, 2) && uses_graphs) {
        run_from_graph(c, is_invariant, trains);
    } else {
        pthread_rwlock_rdlock(&launching);
        run_layers(c, false, is_invariant, trains);
        pthread_rwlock_unlock(&launching);
    }
    run_layers(c, true, is_invariant, trains);
    FOR(l, LAYERS) compare(&c->results[l][0], &c->results[l][1], is_invariant, c->context.stream);
}

static void *call(void *state) {
    caller *c = state;
    FOR(round, c->rounds) run_round(c);
    return NULL;
}

static void begin_caller(caller *c) {
    make(&c->workspace, BF16, 1, 1, WORKSPACE / 2);
    make(&c->x, BF16, 1, MOST_TOKENS, HIDDEN);
    make(&c->ids, I32, 1, MOST_TOKENS, TOP_K);
    make(&c->preactivation, BF16, 1, (int64_t)MOST_TOKENS * TOP_K, 2L * WIDTH);
    FOR(i, 2L * LAYERS) make(&c->results[i / 2][i % 2], BF16, 1, MOST_TOKENS, HIDDEN);
    c->context = (moekit_context){sizeof c->context, NULL, c->workspace.there.data, WORKSPACE,
                                  .parallel_for = in_turn};
    ON_GPU(cudaStreamCreateWithFlags((cudaStream_t *)&c->context.stream, cudaStreamNonBlocking));
}

static void end_caller(caller *c) {
    array *arrays[] = {&c->workspace, &c->x, &c->ids, &c->preactivation};
    FOR(i, 4) drop(arrays[i]);
    FOR(i, 2L * LAYERS) drop(&c->results[i / 2][i % 2]);
    ON_GPU(cudaStreamDestroy(c->context.stream));
}

static void try_pool(size_t memory, int64_t threads, int64_t rounds) {
    moekit_cache_layer layers[LAYERS];
    FOR(l, LAYERS) layers[l] = (moekit_cache_layer){&gate_ups[l].host, &downs[l].host, NULL};
    const moekit_cache_options options = {sizeof options, threads,
                                          .timeout = device.type == MOEKIT_CPU ? 600 : 0};
    moekit_cache *cache = NULL;
    REQUIRE(!moekit_cache_create(layers, LAYERS, memory, device, &options, &cache));
    caller callers[CALLERS];
    pthread_t running[CALLERS];
    FOR(i, CALLERS) {
        callers[i] = (caller){cache, memory + (uint64_t)i, .rounds = rounds};
        begin_caller(&callers[i]);
    }
    FOR(i, CALLERS) REQUIRE(!pthread_create(&running[i], NULL, call, &callers[i]));
    FOR(i, CALLERS) pthread_join(running[i], NULL);
    moekit_cache_counts counts;
    REQUIRE(!moekit_cache_count(cache, &counts));
    printf("ok      %zu bytes and %d threads: %d hits, %d misses, %d uploads\n", memory,
           (int)threads, (int)counts.hits, (int)counts.misses, (int)counts.uploads);
    FOR(i, CALLERS) counts.hits -= callers[i].slots;
    REQUIRE(counts.hits + counts.misses == 0);
    moekit_cache_destroy(cache);
    FOR(i, CALLERS) end_caller(&callers[i]);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, BUFSIZ);
    if (argc > 1 && !strcmp(argv[1], "cuda")) device.type = MOEKIT_CUDA;
    const int64_t rounds = argc > 2 ? strtol(argv[2], NULL, 10) : 12;
    uses_graphs = argc <= 3;
    REQUIRE(!moekit_synchronize(device, NULL));
    uint64_t state = 0;
    make(&gate_up_bias, BF16, 1, EXPERTS, 2L * WIDTH);
    make(&down_bias, BF16, 1, EXPERTS, HIDDEN);
    fill(&gate_up_bias, &state, -1, NULL);
    fill(&down_bias, &state, -1, NULL);
    FOR(l, LAYERS) {
        make(&gate_ups[l], BF16, EXPERTS, 2L * WIDTH, HIDDEN);
        make(&downs[l], BF16, EXPERTS, HIDDEN, WIDTH);
        fill(&gate_ups[l], &state, -5, NULL);
        fill(&downs[l], &state, -5, NULL);
    }
    try_pool(2L * EXPERT_BYTES, 3, rounds);
    try_pool(ALL_BYTES / 4, 3, rounds);
    try_pool(ALL_BYTES / 2, 8, rounds);
    try_pool(ALL_BYTES * 7 / 8, 16, rounds);
    try_pool(ALL_BYTES / 3, MOEKIT_NO_THREADS, rounds);
    try_pool(ALL_BYTES, 0, rounds);
    FOR(l, LAYERS) drop(&gate_ups[l]), drop(&downs[l]);
    drop(&gate_up_bias);
    drop(&down_bias);
    return 0;
}
