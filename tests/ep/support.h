/* What one rank of a test needs. Every rank can make every other rank's data, from seeds. */
#ifndef TESTS_EP_SUPPORT_H
#define TESTS_EP_SUPPORT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "moekit/moekit.h"

#define FOR(index, count) for (int64_t index = 0; (index) < (count); (index)++)
#define SIZED(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

typedef struct tester tester;
struct tester {
    int rank, ranks;
    moekit_device device;
    /* Collective. */
    moekit_status (*create)(tester *, const moekit_ep_options *, moekit_ep **);
    bool one_creator; /* all ends are made from one set of options */
    bool sends_messages;
    int64_t window_ranks;

    moekit_context context;
    char place[64];
    char *arena;
    size_t used;
};

/* Arguments: CASE [ROUNDS [WINDOW-RANKS]], where CASE is rounds, refusals, late or gone. A failure
 * ends the process, as does the end of a case after which the ranks cannot wait for each other. */
void run_case(tester *t, char **arguments);
void random_rounds(tester *t, int64_t rounds);
void random_experts(tester *t, int64_t rounds);
void refusals(tester *t);
void late_rank(tester *t);
void missing_rank(tester *t);

#define REQUIRE(t, condition) ((condition) ? (void)0 : fail(t, __FILE__, __LINE__, #condition))
#define SUCCEEDS(t, call) REQUIRE(t, (call) == MOEKIT_OK)
_Noreturn void fail(const tester *t, const char *file, int line, const char *condition);

extern const moekit_dtype F32, F16, BF16, I32, U8, E4M3;

/* In memory that host and device both reach. `tensor` is labelled with the rank's device. */
typedef struct {
    moekit_tensor tensor, on_cpu;
    int64_t shape[2], strides[2], row_bytes;
} matrix;

enum { POISON = 0x7b };

/* Filled with POISON, and gone when `used` is wound back. `ragged` rows are not aligned. */
matrix *make(tester *t, moekit_dtype dtype, int64_t rows, int64_t cols, bool ragged);
char *row_of(const matrix *m, int64_t row);
static inline int32_t *ints(const matrix *m, int64_t row) { return (int32_t *)row_of(m, row); }
static inline const moekit_tensor *given(const matrix *m) { return m ? &m->tensor : NULL; }
static inline const moekit_tensor *on_cpu(const matrix *m) { return m ? &m->on_cpu : NULL; }
bool same_row(const matrix *a, int64_t a_row, const matrix *b, int64_t b_row);
bool row_is(const matrix *m, int64_t row, int byte);
/* Eighths from -8 to 8, which every float type holds and whose dot products are exact. */
void fill(matrix *m, uint64_t seed);

/* Between a matrix and the first rows of a buffer of the window. */
void read_buffer(tester *t, matrix *target, const moekit_tensor *buffer);
void write_buffer(tester *t, const moekit_tensor *buffer, const matrix *source);

typedef struct {
    matrix *route, *counts, *offsets, *sources, *cumulative, *invalid;
    moekit_ep_handle tensors;
} handle;

handle make_handle(tester *t, const moekit_ep_sizes *sizes);

/* Spreads ranks over the GPUs, and returns how many of those there are. */
int take_gpu(tester *t);

uint64_t mix(uint64_t a, uint64_t b);
static inline int64_t draw(uint64_t *state, int64_t bound) {
    return (int64_t)((*state = mix(*state, 1)) % (uint64_t)bound);
}
void pause_for(double seconds);

/* On the GPU, the calls between these two are captured in `*graph` if that is null, and the graph
 * is launched. With no `graph`, they just run. */
bool begin_replayable(tester *t, void **graph);
void end_replayable(tester *t, void **graph, bool captured);
void forget_graph(void **graph);

#endif
