/* What an instruction set supplies to the grouped product: how a run of rows is packed, and the
 * packed run times some outputs of one expert. Weights are read where they lie. */
#ifndef MK_CPU_PRODUCT_MICROKERNEL_H
#define MK_CPU_PRODUCT_MICROKERNEL_H

#include "core/product.h"

/* A run of 48 rows of float32 stays in L2, as does a long one of bfloat16 where there are tiles. A
 * batch of runs is packed at once, and then multiplied. */
enum { MK_RUN_ROWS = 48, MK_LONG_RUN_ROWS = 160, MK_BATCH_ROWS = 1024 };

/* Panels are a multiple of MK_PANEL_STEP outputs wide, but for the matrix's last. */
enum { MK_PANEL_STEP = 64, MK_PANEL_SLACK = 32 };

/* Room for a packed row: float32 in an odd number of 128-byte steps, so that rows read side by side
 * do not compete for cache sets. */
MK_INLINE int64_t mk_packed_row_bytes(int64_t inputs) {
    return (mk_ceil_div(inputs, 32) | 1) * 128;
}

/* Tiles read up to 15 rows of bfloat16 past a run, so the scratch goes on for this many. */
enum { MK_SPARE_ROWS = 7 };

/* A microkernel keeps what is large in this part of its thread's scratchpad. For short runs the
 * stack has room, and there the compiler's code is 2 to 5% faster. */
enum { MK_STATE_BYTES = 132 << 10 };
#define MK_FITS_STATE(type)                                                                        \
    _Static_assert(sizeof(type) <= MK_STATE_BYTES, "too large for the state")

typedef struct {
    void *state; /* MK_STATE_BYTES, aligned to 64, with any contents */
    const mk_product *product;
    const mk_weights *weights; /* one of the product's */
    int32_t expert, first_output, outputs, rows;
    const char *packed;
    /* The result, [rows, outputs], with rows aligned to 64 bytes. They may be written up to a
     * multiple of MK_PANEL_STEP, and MK_PANEL_SLACK further, and so may the rows up to a multiple
     * of the microkernel's `row_step`. */
    float *sums;
    int64_t sums_stride; /* floats */
} mk_panel;

MK_INLINE float *mk_sums_row(const mk_panel *p, int64_t row) {
    return p->sums + row * p->sums_stride;
}

/* A tile of a weight gradient: the sum over a group's rows of the outer products of two sides. */
enum { MK_GRADIENT_LINES = 96, MK_GRADIENT_COLUMNS = 128, MK_GRADIENT_DEPTH = 160 };
typedef struct {
    const mk_groups *groups;
    mk_group group;
    const mk_rows *of_lines, *of_columns;
    int64_t first_line, lines, first_col, cols;
    float (*sums)[MK_GRADIENT_COLUMNS];
    /* The microkernel's own: MK_GRADIENT_DEPTH rows of the lines' side in bfloat16. It still holds
     * what the call before left there if that had the same group and lines. */
    char *packed_lines;
    bool has_same_lines;
} mk_outer_products;

/* A row's sums must not depend on the other rows, nor on how outputs are cut into panels. */
typedef struct {
    int32_t row_step, longest_run; /* runs are best a multiple of the first */
    /* Whether it suits an expert with this many rows. With `batch_invariant`, the answer must be
     * the same for any number. */
    bool (*takes)(const mk_product *product, int32_t rows);
    /* Takes the weights' number of inputs from each row, in an order that suits both matrices. */
    void (*pack)(const mk_product *product, const char *const *rows, int32_t count, char *packed);
    void (*multiply)(const mk_panel *panel);
    /* Optional. False if it leaves this tile to fused multiply-adds. */
    bool (*sum_outer_products)(const mk_outer_products *products);
} mk_microkernel;

/* The variant's list, best first and ended by null. One of them takes any product. */
const mk_microkernel *const *mk_cpu_microkernels(void);

/* While the tests set this, it stands in for that list. */
extern const mk_microkernel *const *mk_cpu_emulated_microkernels;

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

#endif
