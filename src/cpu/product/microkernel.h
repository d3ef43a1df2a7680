/* What an instruction set supplies to the grouped product: how a run of rows is packed, and the
 * packed run times some outputs of one expert. Weights are read where they lie. */
#ifndef MK_CPU_PRODUCT_MICROKERNEL_H
#define MK_CPU_PRODUCT_MICROKERNEL_H

#include "core/product.h"

/* A run of 48 rows stays in L2. A batch of runs is packed at once, and then multiplied. */
enum { MK_RUN_ROWS = 48, MK_BATCH_ROWS = 1024 };

/* Panels are a multiple of MK_PANEL_STEP outputs wide, but for the matrix's last. */
enum { MK_PANEL_STEP = 64, MK_PANEL_SLACK = 32 };

/* Room for a packed row: float32 in an odd number of 128-byte steps, so that rows read side by side
 * do not compete for cache sets. */
MK_INLINE int64_t mk_packed_row_bytes(int64_t inputs) {
    return (mk_ceil_div(inputs, 32) | 1) * 128;
}

typedef struct {
    const mk_weights *weights;
    int32_t expert, first_output, outputs, rows;
    const char *packed;
    /* The result, [rows, outputs], with rows aligned to 64 bytes. They may be written up to a
     * multiple of MK_PANEL_STEP, and MK_PANEL_SLACK further. */
    float *sums;
    int64_t sums_stride; /* floats */
} mk_panel;

MK_INLINE float *mk_sums_row(const mk_panel *p, int64_t row) {
    return p->sums + row * p->sums_stride;
}

/* A row's sums must not depend on the other rows, nor on how outputs are cut into panels. */
typedef struct {
    int32_t row_step; /* runs are best a multiple of this */
    /* Whether it suits an expert with this many rows. With `batch_invariant`, the answer must be
     * the same for any number. */
    bool (*takes)(const mk_product *product, int32_t rows);
    /* Takes the weights' number of inputs from each row. */
    void (*pack)(const mk_weights *weights, mk_type type, const char *const *rows, int32_t count,
                 char *packed);
    void (*multiply)(const mk_panel *panel);
} mk_microkernel;

/* The variant's list, best first. One of them takes any product. */
const mk_microkernel *const *mk_cpu_microkernels(void);

/* Rows are covered by register tiles of the full height, and then of 4, 3, 2 or 1. */
MK_INLINE int mk_next_tile(int rows, int height) {
    return rows >= height ? height : rows > 4 ? 3 : rows;
}

/* Calls an inline function with its first argument, a result of mk_next_tile, made a constant. */
#define MK_BY_COUNT(function, count, height, ...)                                                  \
    ((count) == (height)            ? function(height, __VA_ARGS__)                                \
     : (height) > 4 && (count) == 4 ? function(4, __VA_ARGS__)                                     \
     : (count) == 3                 ? function(3, __VA_ARGS__)                                     \
     : (count) == 2                 ? function(2, __VA_ARGS__)                                     \
                                    : function(1, __VA_ARGS__))

/* How many lines ahead to fetch, in whole groups, when this many bytes of each are read. 4 KiB
 * cover the memory's latency. */
MK_INLINE int64_t mk_lines_ahead(int64_t bytes, int64_t group) {
    return mk_ceil_div(4096, mk_max(bytes, 1) * group) * group;
}

#endif
