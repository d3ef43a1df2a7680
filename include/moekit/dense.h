/* Between slots [T, k] and matrices with a column for each expert, [T, E], which is how
 * TransformerEngine and Paddle hold routes. */
#ifndef MOEKIT_DENSE_H
#define MOEKIT_DENSE_H

#include "moekit/plan.h"

/* ids: [T, k].  values: float or int32 [T, k].  dense: [T, E], any float for floats, or int32.
 * Each slot's value goes to its expert's column; the last slot wins a repeated id. The other
 * columns get 0, or -1 for int32, so a plan's rows become an expert-wise row map. On the GPU, an id
 * out of range makes all its token's columns NaN, or MOEKIT_LOST_ROW. It has no bit in the mask.
 *
 * mask, optional: bool [T, E], or uint8 [T, ceil(E / 8)] with expert e in bit e % 8 of byte e / 8.
 * Values and dense may both be null. */
MOEKIT_API moekit_status moekit_to_dense(const moekit_tensor *ids, const moekit_tensor *values,
                                         int64_t num_experts, const moekit_tensor *dense,
                                         const moekit_tensor *mask, const moekit_context *context);

/* The way back, and so the gradient: values[t, j] = dense[t, ids[t, j]], or 0 (-1 for int32).
 * On the GPU, an id out of range gives NaN, or MOEKIT_LOST_ROW. */
MOEKIT_API moekit_status moekit_from_dense(const moekit_tensor *dense, const moekit_tensor *ids,
                                           const moekit_tensor *values,
                                           const moekit_context *context);

/* row_map: int32 [T, E], each expert's row for the token, or a negative number.
 * rows: int32 [T, max(E, 2)]: those rows by ascending expert, then MOEKIT_NO_MORE_ROWS. As a plan's
 * `rows` it moves the same data as the map would, in time that depends only on the rows in use.
 * MOEKIT_LOST_ROW is packed like a row.
 * Optional: row_weights, float [R], and weights, float32 like `rows`, which gets each row's. A row
 * past R is then lost. */
MOEKIT_API moekit_status moekit_pack_row_map(const moekit_tensor *row_map,
                                             const moekit_tensor *row_weights,
                                             const moekit_tensor *rows,
                                             const moekit_tensor *weights,
                                             const moekit_context *context);

/* A plan that reorders chunks of R rows, each row being a token with one slot. sizes, order:
 * integers [C]. Chunk i of the permuted rows is chunk order[i] of the tokens, and rows past the
 * last chunk stay in place. Writes the plan's `rows` [R, 1] and `slots` [R]. Sizes that are
 * negative or add up to more than R, or an order that is no permutation, are an error on the CPU;
 * on the GPU they make all `rows` and `slots` MOEKIT_LOST_ROW, so that rows moved either way are
 * NaN. */
MOEKIT_API moekit_status moekit_plan_chunks(const moekit_tensor *sizes, const moekit_tensor *order,
                                            const moekit_plan_tensors *plan,
                                            const moekit_context *context);

#endif
