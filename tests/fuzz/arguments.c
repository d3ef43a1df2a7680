#include "arguments.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TENSORS = 64, MOST_BYTES = 1 << 20, MOST_DIMENSIONS = 4 };

typedef struct {
    moekit_tensor tensor;
    int64_t shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
    char *memory, *before;
    size_t bytes;
} argument;

static argument arguments[MOST_TENSORS];
static int argument_count;
static const uint8_t *next, *end;
static uint32_t noise;
static void *workspace;

void begin_input(const uint8_t *bytes, size_t count) {
    next = bytes;
    end = bytes + count;
    noise = (uint32_t)below(256);
}

int64_t below(int64_t bound) { return next < end ? *next++ % bound : 0; }

static bool rarely(void) { return below(256) >= 250; }

int64_t number(int64_t usual) {
    static const int64_t ODD[] = {0,
                                  1,
                                  -1,
                                  2,
                                  127,
                                  128,
                                  256,
                                  257,
                                  4096,
                                  4097,
                                  65537,
                                  INT32_MAX,
                                  INT32_MIN,
                                  (int64_t)1 << 31,
                                  (int64_t)1 << 32,
                                  (int64_t)1 << 45,
                                  INT64_MAX,
                                  INT64_MIN};
    if (!rarely()) return usual;
    return below(2) ? (int64_t)((uint64_t)usual + (uint64_t)below(3) - 1)
                    : ODD[below(sizeof ODD / sizeof *ODD)];
}

float real(float usual) {
    return rarely() ? (const float[]){NAN, INFINITY, -1, 0, 1e-42F, 3e38F}[below(6)] : usual;
}

/* Never more than the truth, which the library would rightly believe. */
size_t struct_size(size_t usual) { return rarely() ? (size_t)below((int64_t)usual) : usual; }

moekit_dtype dtype_of(type element) {
    static const moekit_dtype ALL[] = {{MOEKIT_FLOAT, 32, 1},      {MOEKIT_FLOAT, 16, 1},
                                       {MOEKIT_BFLOAT, 16, 1},     {MOEKIT_FLOAT, 64, 1},
                                       {MOEKIT_INT, 32, 1},        {MOEKIT_INT, 64, 1},
                                       {MOEKIT_UINT, 8, 1},        {MOEKIT_BOOL, 8, 1},
                                       {MOEKIT_FLOAT8_E4M3, 8, 1}, {MOEKIT_FLOAT8_E8M0, 8, 1}};
    if (!rarely()) return ALL[element];
    return below(4)
               ? ALL[below(TYPES)]
               : (moekit_dtype){(uint8_t)below(16), (uint8_t)(8 * below(9)), (uint16_t)below(3)};
}

static uint32_t next_noise(void) { return (noise = noise * 1664525 + 1013904223) >> 8; }

/* What is too large to allocate gets a null pointer, so it must be refused, or be empty. */
static void allocate(argument *a) {
    moekit_tensor *t = &a->tensor;
    double lowest = 0, highest = 0, dense = 1, size = t->dtype.bits / 8.0;
    for (int d = t->ndim - 1; d >= 0; dense *= (double)a->shape[d--]) {
        const double reach =
            ((double)a->shape[d] - 1) * (t->strides ? (double)a->strides[d] : dense);
        if (a->shape[d] < 1) return;
        lowest += fmin(reach, 0);
        highest += fmax(reach, 0);
    }
    if ((highest - lowest + 1) * size > MOST_BYTES || dense > MOST_BYTES || size < 1) return;
    const size_t skew = rarely();
    a->bytes = (size_t)((highest - lowest + 1) * size) + skew;
    t->byte_offset = (uint64_t)(-lowest * size) + skew;
    const argument *other = &arguments[rarely() ? below(argument_count) : a - arguments];
    if (other != a && other->memory && other->bytes >= a->bytes) {
        t->data = other->memory + other->bytes - a->bytes;
        a->bytes = 0;
        return;
    }
    t->data = a->memory = malloc(a->bytes);
    for (size_t i = 0; i < a->bytes; i++) a->memory[i] = (char)next_noise();
}

static argument *make(type element, int ndim, const int64_t *shape) {
    if (argument_count == MOST_TENSORS) abort();
    argument *a = &arguments[argument_count++];
    *a = (argument){.tensor = {.device = {rarely() ? (int32_t)below(16) : MOEKIT_CPU, 0},
                               .dtype = dtype_of(element)}};
    a->tensor.ndim = rarely() ? (int32_t)below(MOST_DIMENSIONS + 2) - 1 : ndim;
    a->tensor.shape = a->shape;
    a->tensor.strides = below(2) ? a->strides : NULL;
    uint64_t step = 1;
    for (int d = a->tensor.ndim - 1, given = ndim - 1; d >= 0; d--, given--) {
        a->shape[d] = number(given < 0 ? 1 : shape[given]);
        a->strides[d] = number((int64_t)(rarely() ? -step : step));
        step *= (uint64_t)a->shape[d] + (d == a->tensor.ndim - 1 && rarely() ? 3 : 0);
    }
    allocate(a);
    return a;
}

static const moekit_tensor *or_null(const argument *a) { return rarely() ? NULL : &a->tensor; }

const moekit_tensor *stack(type element, int64_t depth, int64_t rows, int64_t cols) {
    return or_null(make(element, 3, (int64_t[]){depth, rows, cols}));
}

const moekit_tensor *matrix(type element, int64_t rows, int64_t cols) {
    return or_null(make(element, 2, (int64_t[]){rows, cols}));
}

const moekit_tensor *vector(type element, int64_t length) {
    return or_null(make(element, 1, &length));
}

const moekit_tensor *indices(int64_t rows, int64_t cols, int64_t bound, bool may_be_wide) {
    argument *a = make(may_be_wide && below(2) ? I64 : I32, 2, (int64_t[]){rows, cols});
    const size_t size = a->tensor.dtype.bits == 64 ? 8 : 4;
    for (size_t at = 0; at + size <= a->bytes; at += size) {
        int64_t value = (int64_t)(next_noise() % ((uint32_t)bound % 100000 + 2)) - 1;
        if (at < 16) value = number(value);
        memcpy(a->memory + at, &value, size);
    }
    return or_null(a);
}

const moekit_tensor *offsets(int64_t experts, int64_t rows) {
    argument *a = make(below(2) ? I64 : I32, 1, (int64_t[]){experts + 1});
    const size_t size = a->tensor.dtype.bits == 64 ? 8 : 4;
    int64_t offset = below(2);
    for (size_t at = 0; at + size <= a->bytes; at += size) {
        const int64_t value = at < 16 || at + size == a->bytes ? number(offset) : offset;
        memcpy(a->memory + at, &value, size);
        offset += next_noise() % (2 * rows / experts + 2);
    }
    return or_null(a);
}

const moekit_context *context_with(size_t bytes) {
    static moekit_context context;
    if (bytes > (size_t)16 * MOST_BYTES) bytes = 0;
    if (rarely()) bytes = bytes * (size_t)below(8) / 8;
    free(workspace);
    workspace = bytes ? malloc(bytes) : NULL;
    context = (moekit_context){struct_size(sizeof context), NULL, workspace, bytes, NULL, NULL};
    remember_contents();
    return &context;
}

void remember_contents(void) {
    for (argument *a = arguments; a < arguments + argument_count; a++) {
        if (!a->memory) continue;
        free(a->before);
        a->before = memcpy(malloc(a->bytes), a->memory, a->bytes);
    }
}

void expect_untouched(void) {
    for (const argument *a = arguments; a < arguments + argument_count; a++) {
        if (a->before && memcmp(a->before, a->memory, a->bytes) != 0) abort();
    }
}

void free_arguments(void) {
    for (; argument_count; argument_count--) {
        free(arguments[argument_count - 1].memory);
        free(arguments[argument_count - 1].before);
    }
    free(workspace);
    workspace = NULL;
}
