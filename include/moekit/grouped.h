/* One matrix product for each expert, over rows that are already grouped by expert.
 *
 * Offsets are int32 or int64 [E + 1], as in a plan: expert e has the rows from offsets[e] up to
 * offsets[e + 1], cut off at R. Rows of no expert are never read, and their results are zeros.
 * Offsets that are negative or that fall are an error on the CPU. The GPU cannot refuse without a
 * wait: there they make every output NaN, gradients included. With one expert that has all rows,
 * they may be null.
 *
 * Matrices have the rows' type, or any float type if the rows are float32, and either of their last
 * two dimensions may be the contiguous one. Or they are the codes of weights.h, and the result is
 * that of the decoded weights; for 16-bit rows the GPU rounds those to the rows' type. With
 * `quantize_tokens`, a forward product over codes may round its rows to 8 bits: the CPU does for
 * 4-bit and GGUF's codes, and Hopper for FP8, MXFP4 and INT4. Hopper may then also round an MXFP4
 * group whose scale is under 2^-12 of its line's largest, or drop an INT4 group under 2^-40, and
 * AMX may round both sides to bfloat16. Any GPU may put FP8 weights' scales on the sums.
 *
 * With `row_scales`, the rows are FP8 as in fp8.h. They stand for what moekit_dequantize gives in
 * the type of `out` or `grad_out`, and are decoded a piece at a time, used or not. A product
 * that would round its rows to FP8 takes them as they are.
 *
 * Products accumulate in float32 and are rounded once to the rows' type. Their bits repeat from run
 * to run, but may differ between back ends. With `batch_invariant`, a row's result has the same
 * bits whatever the other rows, the alignment and the workspace are.
 */
#ifndef MOEKIT_GROUPED_H
#define MOEKIT_GROUPED_H

#include "moekit/weights.h"

typedef enum moekit_direction { MOEKIT_FORWARD = 0, MOEKIT_BACKWARD = 1 } moekit_direction;

typedef struct moekit_grouped_mm_options {
    size_t size;
    const moekit_tensor *bias;   /* float [E, N] */
    const moekit_tensor *scales; /* short for a quantization with these FP8 scales alone */
    int32_t transposed;          /* non-zero: the matrices are [E, K, N] */
    int32_t batch_invariant;
    const moekit_quantization *quantization; /* of the matrices as stored, if `transposed` too */
    const moekit_tensor *row_scales;
    int64_t quantize_tokens;
} moekit_grouped_mm_options;

/* Workspace bytes for a call with these arguments, of which only devices, types and shapes are
 * read. A call takes whatever workspace it is given, and runs in pieces if that does not hold the
 * whole batch. This returns what the whole batch needs or, if that is more than `budget`, what the
 * fewest pieces within the budget need. A budget of 0 gives the least that a call accepts, and
 * SIZE_MAX the most that it can use. Shapes that would be refused give 0. */
MOEKIT_API size_t moekit_grouped_mm_workspace_size(const moekit_tensor *rows,
                                                   const moekit_tensor *matrices,
                                                   const moekit_grouped_mm_options *options,
                                                   moekit_direction direction, size_t budget);

/* rows: float [R, K].  matrices: [E, N, K].  out: [R, N], of the rows' type.
 *
 *     out[r] = matrices[e] rows[r] + bias[e], for a row of expert e */
MOEKIT_API moekit_status moekit_grouped_mm(const moekit_tensor *rows, const moekit_tensor *matrices,
                                           const moekit_tensor *offsets,
                                           const moekit_grouped_mm_options *options,
                                           const moekit_tensor *out, const moekit_context *context);

/* grad_out: like out. Each gradient may be null.  grad_rows: [R, K], of its type.  grad_bias:
 * float32 [E, N]. grad_matrices: like matrices, which must not be codes; an expert without rows
 * gets zeros. */
MOEKIT_API moekit_status moekit_grouped_mm_backward(
    const moekit_tensor *grad_out, const moekit_tensor *rows, const moekit_tensor *matrices,
    const moekit_tensor *offsets, const moekit_grouped_mm_options *options,
    const moekit_tensor *grad_rows, const moekit_tensor *grad_matrices,
    const moekit_tensor *grad_bias, const moekit_context *context);

#endif
