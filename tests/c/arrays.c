#include <stdlib.h>
#include <string.h>

#include "harness.h"

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { GUARD = 256 };

static const struct {
    moekit_dtype dtype;
    int fraction_bits, exponent_bits;
} FORMATS[] = {
    [F32] = {{MOEKIT_FLOAT, 32, 1}, 23, 8},      [F16] = {{MOEKIT_FLOAT, 16, 1}, 10, 5},
    [BF16] = {{MOEKIT_BFLOAT, 16, 1}, 7, 8},     [F64] = {{MOEKIT_FLOAT, 64, 1}, 52, 11},
    [E4M3] = {{MOEKIT_FLOAT8_E4M3, 8, 1}, 3, 4}, [I32] = {{MOEKIT_INT, 32, 1}, 0, 0},
    [I64] = {{MOEKIT_INT, 64, 1}, 0, 0},         [U8] = {{MOEKIT_UINT, 8, 1}, 0, 0},
    [BOOL] = {{MOEKIT_BOOL, 8, 1}, 0, 0},
};

static array *arrays;

static size_t size_of(type element) { return FORMATS[element].dtype.bits / 8; }
static int bias_of(type element) { return (1 << (FORMATS[element].exponent_bits - 1)) - 1; }
double unit_error(type element) { return ldexp(1, -FORMATS[element].fraction_bits - 1); }

static double decode(type element, uint32_t bits) {
    int width = FORMATS[element].fraction_bits, top = (1 << FORMATS[element].exponent_bits) - 1;
    int fraction = (int)bits & ((1 << width) - 1), exponent = (int)(bits >> width) & top;
    double value = ldexp(fraction + (exponent ? 1 << width : 0),
                         (exponent ? exponent : 1) - bias_of(element) - width);
    if (exponent == top && element != E4M3) value = fraction ? NAN : INFINITY;
    if (exponent == top && element == E4M3 && fraction == 7) value = NAN;
    return bits >> (FORMATS[element].dtype.bits - 1) ? -value : value;
}

static double decode_quickly(type element, uint16_t bits) {
    static float tables[E4M3 + 1][1 << 16];
    float *known = &tables[element][bits];
    if (*known == 0) *known = (float)decode(element, bits);
    return *known;
}

static uint32_t encode(type element, double value) {
    int width = FORMATS[element].fraction_bits, least = 1 - bias_of(element);
    uint32_t sign = 1U << (FORMATS[element].dtype.bits - 1);
    if (isnan(value)) return sign - 1;
    uint32_t most = element == E4M3 ? sign - 2 : sign - (1U << width);
    double magnitude = fmin(fabs(value), 1e60);
    int exponent = magnitude < ldexp(1, least) ? least : ilogb(magnitude);
    double bits = ldexp(exponent - least, width) + nearbyint(ldexp(magnitude, width - exponent));
    return (signbit(value) ? sign : 0) | (uint32_t)fmin(bits, most);
}

double round_to(type element, double value) {
    return element == F32 ? (float)value : decode(element, encode(element, value));
}

static size_t offset_of(const array *a, int64_t row, int64_t col) {
    return a->tensor.byte_offset +
           (size_t)(row * a->strides[1] + col * a->strides[2]) * size_of(a->type);
}

double get(const array *a, int64_t row, int64_t col) {
    const void *at = a->host + offset_of(a, row, col);
    switch (a->type) {
    case F32: return *(const float *)at;
    case F64: return *(const double *)at;
    case I32: return *(const int32_t *)at;
    case I64: return (double)*(const int64_t *)at;
    case F16:
    case BF16: return decode_quickly(a->type, *(const uint16_t *)at);
    case E4M3: return decode_quickly(E4M3, *(const uint8_t *)at);
    default: return *(const uint8_t *)at;
    }
}

void set(array *a, int64_t row, int64_t col, double value) {
    void *at = a->host + offset_of(a, row, col);
    switch (a->type) {
    case F32: *(float *)at = (float)value; break;
    case F64: *(double *)at = value; break;
    case I32: *(int32_t *)at = (int32_t)value; break;
    case I64: *(int64_t *)at = (int64_t)value; break;
    case F16:
    case BF16: *(uint16_t *)at = (uint16_t)encode(a->type, value); break;
    case E4M3: *(uint8_t *)at = (uint8_t)encode(E4M3, value); break;
    default: *(uint8_t *)at = (uint8_t)value;
    }
}

/* Inputs end with their last element, so that the sanitizers see any read past it. */
static array *make(type element, int64_t rows, int64_t cols, layout arrangement, size_t guard) {
    array *a = calloc(1, sizeof *a);
    REQUIRE(a);
    int64_t stride = arrangement == PADDED ? cols + 16 : arrangement == RAGGED ? cols + 3 : cols;
    *a = (array){.rows = rows,
                 .cols = cols,
                 .shape = {1, rows, cols},
                 .strides = {0, stride, 1},
                 .type = element,
                 .is_output = guard,
                 .next = arrays};
    arrays = a;
    if (arrangement == COLUMN_MAJOR) {
        a->strides[1] = 1;
        a->strides[2] = ceil_div(rows, 4) * 4;
    }
    a->tensor = (moekit_tensor){NULL,
                                {on_gpu ? MOEKIT_CUDA : MOEKIT_CPU, 0},
                                2,
                                FORMATS[element].dtype,
                                a->shape + 1,
                                a->strides + 1,
                                guard + (arrangement == SHIFTED ? size_of(element) : 0)};
    if (rows == 0 || cols == 0) return a;
    a->bytes = offset_of(a, rows - 1, cols - 1) + size_of(element) + guard;
    a->tensor.data = a->host = malloc(a->bytes);
    a->before = malloc(a->bytes);
    REQUIRE(a->host && a->before);
    /* NaN for floats, and no row or id for integers. */
    memset(a->host, element <= E4M3 ? 0xff : 0x5a, a->bytes);
#ifdef WITH_CUDA
    if (on_gpu) REQUIRE(cudaMalloc((void **)&a->device, a->bytes) == cudaSuccess);
    if (on_gpu) a->tensor.data = a->device;
#endif
    return a;
}

array *output(type element, int64_t rows, int64_t cols, layout arrangement) {
    return make(element, rows, cols, arrangement, GUARD);
}

array *input(type element, int64_t rows, int64_t cols, layout arrangement) {
    array *a = make(element, rows, cols, arrangement, 0);
    FOR(row, rows)
        FOR(col, cols) memset(a->host + offset_of(a, row, col), 0, size_of(element));
    return a;
}

array *listed(type element, int64_t rows, int64_t cols, const double *values) {
    array *a = make(element, rows, cols, TIGHT, 0);
    FOR(row, rows)
        FOR(col, cols) set(a, row, col, values[row * cols + col]);
    return a;
}

array *noise(type element, int64_t rows, int64_t cols, layout arrangement, double spread) {
    array *a = make(element, rows, cols, arrangement, 0);
    FOR(row, rows)
        FOR(col, cols) set(a, row, col, spread * normal());
    return a;
}

array *coarse_noise(type element, int64_t rows, int64_t cols, layout arrangement, double spread) {
    enum { BITS = 12, DRAWS = 5 };
    if (rows * cols <= 1 << BITS) return noise(element, rows, cols, arrangement, spread);
    const array *pool = noise(element, 1, 1 << BITS, TIGHT, spread);
    array *a = make(element, rows, cols, arrangement, 0);
    const size_t size = size_of(element);
    int64_t draws = 0;
    FOR(row, rows)
        FOR(col, cols) {
            draws = col % DRAWS ? draws >> BITS : below((int64_t)1 << BITS * DRAWS);
            memcpy(a->host + offset_of(a, row, col), pool->host + draws % (1 << BITS) * size, size);
        }
    return a;
}

array *copy_rows(const array *a, int64_t first, int64_t count, layout arrangement) {
    if (!a) return NULL;
    array *copy = make(a->type, count, a->cols, arrangement, 0);
    FOR(row, count)
        memcpy(copy->host + offset_of(copy, row, 0), a->host + offset_of(a, first + row, 0),
               (size_t)a->cols * size_of(a->type));
    return a->tensor.ndim == 3 ? as_stack(copy, a->shape[0]) : copy;
}

array *as_stack(array *a, int64_t matrices) {
    a->shape[0] = matrices;
    a->shape[1] = a->rows / matrices;
    a->strides[0] = a->shape[1] * a->strides[1];
    a->tensor.ndim = 3;
    a->tensor.shape = a->shape;
    a->tensor.strides = a->strides;
    return a;
}

void *scratch(int64_t count, size_t size) {
    array *a = calloc(1, sizeof *a);
    REQUIRE(a);
    *a = (array){.host = calloc((size_t)count + 1, size), .next = arrays};
    arrays = a;
    return a->host;
}

array *give_workspace(size_t bytes) {
    array *a = output(U8, 1, (int64_t)bytes, TIGHT);
    context.workspace = bytes ? (char *)a->tensor.data + GUARD : NULL;
    context.workspace_size = bytes;
    return a;
}

void begin_capture(void) {
#ifdef WITH_CUDA
    static cudaStream_t stream;
    if (!on_gpu) return;
    if (!stream) REQUIRE(cudaStreamCreate(&stream) == cudaSuccess);
    REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    context.stream = stream;
#endif
}

moekit_status replay(moekit_status status) {
#ifdef WITH_CUDA
    if (!on_gpu) return status;
    cudaStream_t stream = context.stream;
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    context.stream = NULL;
    const cudaError_t captured = cudaStreamEndCapture(stream, &graph);
    if (status) return status;
    REQUIRE(captured == cudaSuccess);
    REQUIRE(cudaGraphInstantiateWithFlags(&runnable, graph, 0) == cudaSuccess);
    REQUIRE(cudaGraphLaunch(runnable, stream) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
    cudaGraphExecDestroy(runnable);
    cudaGraphDestroy(graph);
#endif
    return status;
}

static void copy_with_gpu(const array *a, bool to_gpu) {
#ifdef WITH_CUDA
    if (a->device)
        REQUIRE(cudaMemcpy(to_gpu ? a->device : a->host, to_gpu ? a->host : a->device, a->bytes,
                           cudaMemcpyDefault) == cudaSuccess);
#else
    (void)a, (void)to_gpu;
#endif
}

void upload(void) {
    for (array *a = arrays; a; a = a->next) {
        if (a->bytes) memcpy(a->before, a->host, a->bytes);
        copy_with_gpu(a, true);
    }
    limit_stack();
}

static bool only_elements_changed(array *a, bool written) {
    int64_t run = a->strides[2] == 1 ? a->cols : 1;
    for (int64_t row = 0; written && row < a->rows; row++) {
        for (int64_t col = 0; col < a->cols; col += run)
            memcpy(a->before + offset_of(a, row, col), a->host + offset_of(a, row, col),
                   (size_t)run * size_of(a->type));
    }
    return memcmp(a->before, a->host, a->bytes) == 0;
}

void finish(moekit_status status, moekit_status expected, const char *words, const char *file,
            int line) {
    free_stack();
    if (status != expected || (status && !strstr(moekit_last_error(), words))) {
        fail(file, line, "expected status %d \"%s\", got %d \"%s\"", expected, words, status,
             status ? moekit_last_error() : "");
    }
    for (array *a = arrays; a; a = a->next) {
        copy_with_gpu(a, false);
        if (a->bytes && !only_elements_changed(a, a->is_output && !status))
            fail(file, line, "a stray write near an array of %d x %d", (int)a->rows, (int)a->cols);
        a->is_output &= status != MOEKIT_OK;
    }
}

void free_arrays(void) {
    while (arrays) {
        array *a = arrays;
        arrays = a->next;
#ifdef WITH_CUDA
        if (a->device) cudaFree(a->device);
#endif
        free(a->host);
        free(a->before);
        free(a);
    }
    context.workspace = NULL;
    context.workspace_size = 0;
}
