/* The arguments of the experts' matrix products. */
#ifndef MK_CORE_PRODUCTS_H
#define MK_CORE_PRODUCTS_H

#include "core/kernels.h"

/* Each expert's matrix, as [outputs, inputs]. */
typedef struct {
    char *data;
    mk_type type;
    int32_t experts, outputs, inputs;
    int64_t expert_stride, output_stride, input_stride; /* bytes */
    bool transposed;                                    /* outputs are contiguous, not inputs */
    mk_scales scales; /* a row for each expert's band of 128, as the caller laid them out */
    bool scales_transposed;
    mk_matrix bias; /* [E, outputs] */
} mk_matrices;

MK_INLINE float mk_tile_scale(const mk_matrices *m, int64_t expert, int32_t output, int32_t input) {
    const int32_t bands =
        ((m->scales_transposed ? m->inputs : m->outputs) + MK_BLOCK - 1) / MK_BLOCK;
    return mk_get_scale(&m->scales,
                        expert * bands + (m->scales_transposed ? input : output) / MK_BLOCK,
                        (m->scales_transposed ? output : input) / MK_BLOCK);
}

/* A run of one expert's rows. */
typedef struct __attribute__((aligned(16))) {
    int32_t expert, first, count, unused;
} mk_run;

enum { MK_SHORTEST_RUN_LIMIT = 16 };

/* How many runs of up to `limit` rows there can be. */
MK_INLINE int64_t mk_most_runs(int64_t slots, int64_t experts, int64_t limit) {
    return mk_min(slots, slots / limit + experts);
}

/* An expert's rows are cut into the fewest runs, all about as long, in whole steps but for the
 * last. */
MK_INLINE int32_t mk_run_length(int32_t rows, int32_t limit, int32_t step) {
    const uint32_t runs = ((uint32_t)rows + (uint32_t)limit - 1) / (uint32_t)limit;
    if (rows == 0) return limit;
    const uint32_t even_share = ((uint32_t)rows + runs - 1) / runs;
    return (int32_t)((even_share + (uint32_t)step - 1) / (uint32_t)step) * step;
}

struct mk_ffn_args {
    mk_matrix x;
    mk_matrices gate_up, down;
    mk_activation recipe;
    bool keeps_preactivation;
    /* In the workspace, but for a preactivation that is kept. */
    mk_plan_args plan; /* not yet run */
    mk_matrix preactivation, activated;
    mk_combine_args combine; /* its rows are the second product's results */
    mk_run *runs;
    int32_t *run_count;
    float *widened; /* on the CPU: the tokens, or later the activated rows, as float32 */
};

enum { MK_WIDENED_STEP = 32 };

/* An odd number of steps, so that rows read side by side do not compete for cache sets. */
MK_INLINE int64_t mk_widened_length(int64_t cols) {
    return (mk_ceil_div(cols, MK_WIDENED_STEP) | 1) * MK_WIDENED_STEP;
}

#endif
