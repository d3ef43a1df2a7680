/* Grouping slots by expert. */
#ifndef MOEKIT_PLAN_H
#define MOEKIT_PLAN_H

#include "moekit/core.h"

/* In a plan's `rows`: no row, here or in the token's later slots, so kernels may stop. With this in
 * a token's second slot, an unweighted combine is a copy, which keeps the sign of a zero. */
#define MOEKIT_NO_MORE_ROWS INT32_MIN
/* In a plan's `rows`: the slot should have had a row, but its id is out of range or there was no
 * room. Its token's sum, and its weight's gradient, are NaN. In `slots`: the row's token is
 * unknown, so a permuted row, and its gradient, are NaN (-1 in int32). */
#define MOEKIT_LOST_ROW (INT32_MIN + 1)

/* Where each slot's row lies in the permuted buffer. Rows are ordered by expert, token, slot.
 * All int32 and contiguous. Operations that take a plan read only `rows` and `slots`, and treat
 * any other number outside [0, R) as -1. */
typedef struct moekit_plan_tensors {
    size_t size;
    const moekit_tensor *counts;  /* [E]: each expert's rows, without padding */
    const moekit_tensor *offsets; /* [E + 1]: each expert's first row; then the end of the last */
    const moekit_tensor *rows;    /* [T, k]: each slot's row, -1 or MOEKIT_LOST_ROW */
    const moekit_tensor *slots;   /* [R]: each row's token * k + slot, or -1 for padding */
    const moekit_tensor *invalid; /* [1], optional: how many ids were out of range */
} moekit_plan_tensors;

typedef struct moekit_plan_options {
    size_t size;
    int64_t align;        /* every offset is a multiple of this; 0 means 1 */
    int64_t capacity;     /* an expert keeps its earliest `capacity` slots */
    int32_t has_capacity; /* non-zero: apply `capacity` */
    int32_t fixed;        /* non-zero: every expert spans the aligned capacity, used or not */
    int64_t rows;         /* R. Slots past it are lost; then the last offset is above R. */
    int32_t has_rows;     /* non-zero: apply `rows` */
    /* Non-zero: in place of ids comes a bool or integer mask [T, E]. A token's slot e has expert e
     * where that is non-zero, so the plan's `rows` is an expert-wise row map. */
    int32_t from_mask;
} moekit_plan_options;

/* R, unless given, follows from the sizes alone: T * k + min(T * k, E) * (align - 1), rounded down
 * to a multiple of align, and at most (if fixed, exactly) E times the aligned capacity. */
MOEKIT_API moekit_status moekit_plan_rows(int64_t tokens, int64_t top_k, int64_t num_experts,
                                          const moekit_plan_options *options, int64_t *rows);

/* Workspace bytes for moekit_plan and moekit_route_permute: 0 for small batches, about 2 MiB at
 * most. It never shrinks as a size grows. */
MOEKIT_API size_t moekit_plan_workspace_size(int64_t tokens, int64_t top_k, int64_t num_experts);

/* ids: [T, k]. A token may name one expert twice. */
MOEKIT_API moekit_status moekit_plan(const moekit_tensor *ids, int64_t num_experts,
                                     const moekit_plan_options *options,
                                     const moekit_plan_tensors *plan,
                                     const moekit_context *context);

/* experts: int32 [ceil(R / block)]: the expert of each block's first row, or -1 where that row is
 * padding. With block = 1 that is each row's expert. Reads the plan's counts and offsets too. */
MOEKIT_API moekit_status moekit_block_experts(const moekit_plan_tensors *plan, int64_t block,
                                              const moekit_tensor *experts,
                                              const moekit_context *context);

#endif
