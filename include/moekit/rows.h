/* Moving rows to their experts and back. fp8.h describes codes and scales. */
#ifndef MOEKIT_ROWS_H
#define MOEKIT_ROWS_H

#include "moekit/plan.h"
#include "moekit/route.h"

typedef struct moekit_permute_options {
    size_t size;
    const moekit_tensor *x_scales;   /* x is FP8 with these scales, which travel with the rows */
    const moekit_tensor *row_scales; /* output; without x_scales, x is quantised on the way */
    int64_t power_of_two;            /* non-zero: round new float32 scales up to a power of two */
} moekit_permute_options;

typedef struct moekit_combine_options {
    size_t size;
    const moekit_tensor *row_scales; /* rows are FP8 with these scales */
} moekit_combine_options;

/* x: float, int32 or FP8 [T, H].  rows: [R, H], of x's type or FP8.
 * Copies each token to its slots' rows. Padding rows get zeros, and scales of 1.
 * The gradient of x is moekit_combine of the rows' gradient, without weights. */
MOEKIT_API moekit_status moekit_permute(const moekit_tensor *x, const moekit_plan_tensors *plan,
                                        const moekit_permute_options *options,
                                        const moekit_tensor *rows, const moekit_context *context);

/* rows: float, int32 or FP8 [R, H].  weights: float [T, k], or null for ones.
 * y: [T, H], of the rows' type, or any float for FP8 rows.
 *
 * Adds weight * row in slot order, by fused multiply-adds in float32, and rounds once. A row that
 * no slot names is never read, a token without rows gets zeros, and one with a lost row gets NaN.
 * Int32 rows sum in float64 and truncate, saturating, with 0 for NaN. */
MOEKIT_API moekit_status moekit_combine(const moekit_tensor *rows, const moekit_plan_tensors *plan,
                                        const moekit_tensor *weights,
                                        const moekit_combine_options *options,
                                        const moekit_tensor *y, const moekit_context *context);

/* grad_y: [T, H] and grad_rows: [R, H], of the rows' float type.  grad_weights: float32 [T, k].
 * Padding rows and slots without a row get zeros, but a lost slot NaN. Null weights mean ones. */
MOEKIT_API moekit_status moekit_combine_backward(
    const moekit_tensor *grad_y, const moekit_tensor *rows, const moekit_plan_tensors *plan,
    const moekit_tensor *weights, const moekit_tensor *grad_rows, const moekit_tensor *grad_weights,
    const moekit_context *context);

/* moekit_route, moekit_plan and moekit_permute, with the same results. A decode batch takes one
 * GPU launch. Needs the workspace of moekit_plan. */
MOEKIT_API moekit_status moekit_route_permute(
    const moekit_tensor *x, const moekit_tensor *logits, int64_t top_k,
    const moekit_route_options *route_options, const moekit_plan_options *plan_options,
    const moekit_permute_options *permute_options, const moekit_tensor *ids,
    const moekit_tensor *weights, const moekit_plan_tensors *plan, const moekit_tensor *rows,
    const moekit_context *context);

#endif
