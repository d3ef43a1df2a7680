/* Arrays and checks for cases that run unchanged on every back end. Nothing here, and no reference
 * in a case, uses the library's own maths. */
#ifndef TESTS_HARNESS_H
#define TESTS_HARNESS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "moekit/moekit.h"

#define LENGTH(list) ((int64_t)(sizeof(list) / sizeof(__typeof__(*(list)))))
#define FOR(index, count) for (int64_t index = 0; (index) < (count); (index)++)
/* An options struct, by its type and fields. */
#define OPTIONS(type, ...) (&(type){.size = sizeof(type), __VA_ARGS__})

typedef enum { F32, F16, BF16, F64, E4M3, I32, I64, U8, BOOL } type;

typedef enum { TIGHT, PADDED, SHIFTED, RAGGED, COLUMN_MAJOR } layout;

typedef struct array {
    moekit_tensor tensor;
    int64_t rows, cols, shape[3], strides[3];
    type type;
    bool is_output; /* of the next call */
    char *host, *before, *device;
    size_t bytes;
    struct array *next;
} array;

/* An input is zeros. An output is poison between guard bytes. Both last until the case ends. */
array *input(type element, int64_t rows, int64_t cols, layout arrangement);
array *output(type element, int64_t rows, int64_t cols, layout arrangement);
array *listed(type element, int64_t rows, int64_t cols, const double *values);
array *noise(type element, int64_t rows, int64_t cols, layout arrangement, double spread);
/* Drawn from a few thousand values, which is much quicker. */
array *coarse_noise(type element, int64_t rows, int64_t cols, layout arrangement, double spread);
/* An input with `count` of a's rows, and its number of matrices if it is a stack. */
array *copy_rows(const array *a, int64_t first, int64_t count, layout arrangement);
array *as_stack(array *a, int64_t matrices);
void *scratch(int64_t count, size_t size);

static inline const moekit_tensor *tensor(const array *a) { return a ? &a->tensor : NULL; }
double get(const array *a, int64_t row, int64_t col);
void set(array *a, int64_t row, int64_t col, double value);
/* To nearest even; e4m3 saturates. */
double round_to(type element, double value);
/* The relative error of one rounding. */
double unit_error(type element);

/* variants.c. A null name is the best real one. */
bool use_variant(const char *name);
bool is_emulated(const char *name);
/* Whether the variant has products of bfloat16 pairs for long runs, and of integers. */
extern bool has_tiles, has_amx, rounds_tokens;

/* stack.c. These surround each call. */
void limit_stack(void);
void free_stack(void);

extern char running[]; /* the case, its variation and the back end */
extern bool on_gpu;
extern bool adapts_layers; /* false as each case begins */
extern moekit_context context;
array *give_workspace(size_t bytes);

/* Each runs one call, then checks that only its outputs' elements changed. */
#define RUN(call) (upload(), finish(call, MOEKIT_OK, "", __FILE__, __LINE__))
#define REFUSED(call, status, words) (upload(), finish(call, status, words, __FILE__, __LINE__))
/* On the GPU, the call is captured in a graph, which then runs. */
#define RUN_CAPTURED(call)                                                                         \
    (upload(), begin_capture(), finish(replay(call), MOEKIT_OK, "", __FILE__, __LINE__))
void begin_capture(void);
moekit_status replay(moekit_status status);
void upload(void);
void finish(moekit_status status, moekit_status expected, const char *words, const char *file,
            int line);
void free_arrays(void);

/* NaN matches only NaN. A failure ends the case. */
#define EXPECT(a, row, col, expected, tolerance)                                                   \
    expect(get(a, row, col), expected, tolerance, #a, row, col, __FILE__, __LINE__)
#define EXPECT_ALL(a, ...)                                                                         \
    expect_all(a, (const double[]){__VA_ARGS__}, LENGTH(((const double[]){__VA_ARGS__})), #a,      \
               __FILE__, __LINE__)
#define EXPECT_SAME(a, b)                                                                          \
    FOR(r_, (a)->rows)                                                                             \
        FOR(c_, (a)->cols) EXPECT(a, r_, c_, get(b, r_, c_), 0)
#define REQUIRE(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, "%s", #condition))
void expect(double got, double expected, double tolerance, const char *name, int64_t row,
            int64_t col, const char *file, int line);
void expect_all(const array *a, const double *values, int64_t count, const char *name,
                const char *file, int line);
_Noreturn void fail(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Adds to what a failure prints about the case. */
void describe(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Every back end must produce exactly these bits, NaN payloads aside. */
void same_everywhere(const array *a);

/* Seeded by the case's variation. */
int64_t below(int64_t bound);
double normal(void);
static inline bool chance(int64_t one_in) { return below(one_in) == 0; }
#define PICK(...)                                                                                  \
    (((const int64_t[]){__VA_ARGS__})[below(LENGTH(((const int64_t[]){__VA_ARGS__})))])
static inline type any_float(void) { return (type)below(3); }
static inline type any_int(void) { return chance(2) ? I32 : I64; }
static inline layout any_layout(void) {
    return (layout)PICK(TIGHT, TIGHT, TIGHT, PADDED, SHIFTED, RAGGED);
}
static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

#endif
