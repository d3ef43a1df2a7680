#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { ARENA = 16 << 20 };

const moekit_dtype F32 = {MOEKIT_FLOAT, 32, 1}, F16 = {MOEKIT_FLOAT, 16, 1},
                   BF16 = {MOEKIT_BFLOAT, 16, 1}, I32 = {MOEKIT_INT, 32, 1},
                   U8 = {MOEKIT_UINT, 8, 1}, E4M3 = {MOEKIT_FLOAT8_E4M3, 8, 1};

void fail(const tester *t, const char *file, int line, const char *condition) {
    printf("FAILED on rank %d of %d, %s\n  %s:%d: %s\n  last error: %s\n", t->rank, t->ranks,
           t->place, file, line, condition, moekit_last_error());
    fflush(stdout);
    _Exit(1);
}

uint64_t mix(uint64_t a, uint64_t b) {
    uint64_t x = a * 0x9e3779b97f4a7c15U + b + 1;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93U;
    return x ^ x >> 29;
}

void pause_for(double seconds) {
    const struct timespec length = {(time_t)seconds,
                                    (long)(1e9 * (seconds - (double)(time_t)seconds))};
    nanosleep(&length, NULL);
}

static void *take(tester *t, size_t bytes) {
    char *start = t->arena + t->used;
    t->used += (bytes + 63) / 64 * 64;
    REQUIRE(t, t->used <= ARENA);
    return memset(start, POISON, bytes);
}

matrix *make(tester *t, moekit_dtype dtype, int64_t rows, int64_t cols, bool ragged) {
    const int64_t size = dtype.bits / 8, stride = cols + ragged;
    matrix *m = take(t, sizeof *m);
    char *data = take(t, (size_t)((rows * stride + ragged) * size));
    *m = (matrix){.shape = {rows, cols}, .strides = {stride, 1}, .row_bytes = cols * size};
    m->tensor = (moekit_tensor){data + ragged * size, t->device, 2, dtype, m->shape, m->strides, 0};
    m->on_cpu = m->tensor;
    m->on_cpu.device = (moekit_device){MOEKIT_CPU, 0};
    return m;
}

static int64_t pitch(const moekit_tensor *tensor) {
    return tensor->strides[0] * tensor->dtype.bits / 8;
}

char *row_of(const matrix *m, int64_t row) {
    return (char *)m->tensor.data + row * pitch(&m->tensor);
}

bool same_row(const matrix *a, int64_t a_row, const matrix *b, int64_t b_row) {
    return a->row_bytes == b->row_bytes &&
           memcmp(row_of(a, a_row), row_of(b, b_row), (size_t)a->row_bytes) == 0;
}

bool row_is(const matrix *m, int64_t row, int byte) {
    FOR(i, m->row_bytes)
        if ((uint8_t)row_of(m, row)[i] != byte) return false;
    return true;
}

void fill(matrix *m, uint64_t seed) {
    const moekit_dtype dtype = m->tensor.dtype;
    FOR(row, m->shape[0]) {
        char *data = row_of(m, row);
        FOR(col, m->shape[1]) {
            const int64_t eighths = draw(&seed, 129) - 64;
            const union {
                float value;
                uint32_t bits;
            } x = {(float)eighths / 8};
            const uint32_t half =
                x.bits ? (x.bits >> 16 & 0x8000) | (((x.bits & INT32_MAX) >> 13) - (112 << 10)) : 0;
            if (dtype.bits == 32) {
                ((uint32_t *)data)[col] =
                    dtype.code == MOEKIT_INT ? (uint32_t)(eighths * 300007) : x.bits;
            } else {
                ((uint16_t *)data)[col] =
                    (uint16_t)(dtype.code == MOEKIT_BFLOAT ? x.bits >> 16 : half);
            }
        }
    }
}

static void copy_rows(tester *t, const moekit_tensor *target, const moekit_tensor *source,
                      const matrix *size) {
    if (t->device.type == MOEKIT_CPU) {
        FOR(row, size->shape[0])
            memcpy((char *)target->data + row * pitch(target),
                   (char *)source->data + row * pitch(source), (size_t)size->row_bytes);
        return;
    }
#ifdef WITH_CUDA
    REQUIRE(t, !cudaMemcpy2DAsync(target->data, pitch(target), source->data, pitch(source),
                                  size->row_bytes, size->shape[0], cudaMemcpyDefault,
                                  t->context.stream));
    REQUIRE(t, !cudaStreamSynchronize(t->context.stream));
#endif
}

void read_buffer(tester *t, matrix *target, const moekit_tensor *buffer) {
    copy_rows(t, &target->tensor, buffer, target);
}

void write_buffer(tester *t, const moekit_tensor *buffer, const matrix *source) {
    copy_rows(t, buffer, &source->tensor, source);
}

handle make_handle(tester *t, const moekit_ep_sizes *sizes) {
    const int64_t local = sizes->local_experts;
    handle h = {.route = make(t, I32, 1, sizes->route_length, false)};
    h.counts = make(t, I32, 1, local, false);
    h.offsets = make(t, I32, 1, local + 1, false);
    h.sources = make(t, I32, sizes->rows, 3, false);
    h.cumulative = make(t, I32, local, t->ranks, false);
    h.invalid = make(t, I32, 1, 1, false);
    h.tensors = SIZED(moekit_ep_handle, given(h.route), given(h.counts), given(h.offsets),
                      given(h.sources), given(h.cumulative), given(h.invalid));
    return h;
}

#ifdef WITH_CUDA
bool begin_replayable(tester *t, void **graph) {
    if (graph && !*graph)
        REQUIRE(t, !cudaStreamBeginCapture(t->context.stream, cudaStreamCaptureModeThreadLocal));
    return !graph || !*graph;
}

void end_replayable(tester *t, void **graph, bool captured) {
    if (!graph) return;
    if (captured) {
        cudaGraph_t calls;
        REQUIRE(t, !cudaStreamEndCapture(t->context.stream, &calls));
        REQUIRE(t, !cudaGraphInstantiate((cudaGraphExec_t *)graph, calls, 0));
        cudaGraphDestroy(calls);
    }
    REQUIRE(t, !cudaGraphLaunch(*graph, t->context.stream));
}

void forget_graph(void **graph) {
    if (*graph) cudaGraphExecDestroy(*graph);
    *graph = NULL;
}

int take_gpu(tester *t) {
    int gpus = 0;
    REQUIRE(t, !cudaGetDeviceCount(&gpus));
    t->device.index = t->rank % gpus;
    REQUIRE(t, !cudaSetDevice(t->device.index));
    return gpus;
}

static void enter_gpu(tester *t) {
    take_gpu(t);
    REQUIRE(t,
            !cudaHostAlloc((void **)&t->arena, ARENA, cudaHostAllocPortable | cudaHostAllocMapped));
    REQUIRE(t,
            !cudaStreamCreateWithFlags((cudaStream_t *)&t->context.stream, cudaStreamNonBlocking));
}
#else
bool begin_replayable(tester *t, void **graph) { return (void)t, !graph; }
void end_replayable(tester *t, void **graph, bool captured) { REQUIRE(t, !graph && captured); }
void forget_graph(void **graph) { *graph = NULL; }
static void enter_gpu(tester *t) { REQUIRE(t, !"built with CUDA"); }
#endif

/* The ranks are the parallelism here, and ThreadSanitizer does not understand OpenMP. */
static void on_this_thread(void *pool, int64_t count, int64_t grain, moekit_task task,
                           void *argument) {
    (void)pool, (void)grain;
    task(count / 2, count, argument);
    task(0, count / 2, argument);
}

void run_case(tester *t, char **arguments) {
    const char *name = arguments[0] ? arguments[0] : "";
    const int64_t rounds = arguments[0] && arguments[1] ? strtol(arguments[1], NULL, 10) : 0;
    t->window_ranks = rounds && arguments[2] ? strtol(arguments[2], NULL, 10) : 0;
    t->sends_messages |= t->window_ranks && t->window_ranks < t->ranks;
    t->context = SIZED(moekit_context, .parallel_for = on_this_thread);
    snprintf(t->place, sizeof t->place, "%s", name);
    if (t->device.type == MOEKIT_CUDA) {
        enter_gpu(t);
    } else {
        t->arena = aligned_alloc(64, ARENA);
    }
    const bool late = strcmp(name, "late") == 0, gone = strcmp(name, "gone") == 0;
    if (late) {
        late_rank(t);
    } else if (gone) {
        missing_rank(t);
    } else if (strcmp(name, "refusals") == 0) {
        refusals(t);
    } else {
        REQUIRE(t, strcmp(name, "rounds") == 0 && rounds > 0);
        random_rounds(t, rounds);
        random_experts(t, 4 + rounds / 50);
    }
    if (t->device.type == MOEKIT_CPU) free(t->arena);
    printf("rank %d passed\n", t->rank);
    fflush(stdout);
    if ((late || gone) && !t->one_creator) _Exit(0);
}
