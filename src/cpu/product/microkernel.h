/* What an instruction set supplies to the grouped product: how a run of rows is packed, and the
 * packed run times some outputs of one expert. Weights are read where they lie. */
#ifndef MK_CPU_PRODUCT_MICROKERNEL_H
#define MK_CPU_PRODUCT_MICROKERNEL_H

#include "cpu/kernels.h"

/* A run of 48 rows stays in L2. A batch of runs is packed at once, and then multiplied. */
enum { MK_RUN_ROWS = 48, MK_BATCH_ROWS = 1024 };

/* Panels are this many outputs wide, or a multiple, but for the matrix's last. */
enum { MK_PANEL_STEP = 64 };

/* Room for a packed row: float32 in an odd number of 128-byte steps, so that rows read side by side
 * do not compete for cache sets. */
MK_INLINE int64_t mk_packed_row_bytes(int64_t inputs) {
    return (mk_ceil_div(inputs, 32) | 1) * 128;
}

typedef struct {
    const mk_weights *weights;
    int32_t expert, first_output, outputs, rows;
    const char *packed;
    /* The result, [rows, outputs]. Its rows may be written up to a multiple of MK_PANEL_STEP. */
    float *sums;
    int64_t sums_stride; /* floats */
} mk_panel;

/* A row's sums must not depend on the other rows, nor on how outputs are cut into panels. */
typedef struct {
    int32_t row_step; /* runs are best a multiple of this */
    /* Takes the weights' number of inputs from each row. */
    void (*pack)(const mk_weights *weights, mk_type type, const char *const *rows, int32_t count,
                 char *packed);
    void (*multiply)(const mk_panel *panel);
} mk_microkernel;

extern const mk_microkernel MK_SIMD(mk_fma_microkernel);

#endif
