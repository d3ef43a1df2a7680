/* What the operations over experts' matrices share: checks, the workspace, and its pieces. */
#ifndef MK_OPS_GROUPED_H
#define MK_OPS_GROUPED_H

#include "core/carry.h"
#include "ops/ops.h"

enum { MK_MOST_COLUMNS = 1 << 24 };

/* quantization.c */

/* What messages call some matrices, and the things that go with them. */
typedef struct {
    const char *matrices, *quantization, *format, *scales, *global_scales, *zero_points, *halves;
} mk_matrix_names;

#define MK_MATRIX_NAMES(name, owner)                                                               \
    {                                                                                              \
        name, owner "quantization", owner "format", owner "scales", owner "global scales",         \
            owner "zero points", owner "halves"                                                    \
    }

typedef struct {
    moekit_quantization given;
    mk_format format; /* the first with that number; a float's if there is no quantization */
    const mk_matrix_names *names;
    unsigned use; /* flags for the check of each tensor */
} mk_quantization;

/* From either of the options that can give it. */
mk_quantization mk_read_quantization(mk_call *call, const mk_matrix_names *names,
                                     const moekit_quantization *given, const moekit_tensor *scales);
/* Completes checked weights. If they are in halves they become the first, or are refused where
 * `second_half` is null. */
void mk_check_quantization(mk_call *call, const mk_quantization *q, mk_weights *w,
                           mk_weights *second_half);

/* matrices.c */

MK_INLINE mk_format mk_float_format(mk_type type) {
    return type == MK_BF16 ? MK_FORMAT_BF16 : type == MK_F16 ? MK_FORMAT_F16 : MK_FORMAT_F32;
}

mk_weights mk_check_float_matrices(mk_call *call, const char *name, const moekit_tensor *tensor,
                                   unsigned spec);
/* Experts' matrices for rows of this type. */
mk_weights mk_check_weights(mk_call *call, const moekit_tensor *tensor, mk_type rows,
                            const mk_quantization *q, bool transposed);
void mk_check_weights_shape(mk_call *call, const char *name, const mk_weights *w, bool transposed,
                            int64_t experts, int64_t outputs, int64_t inputs);
/* These two outputs are optional, and all zeros when absent. */
mk_weights mk_check_weight_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                    const mk_weights *like, bool transposed);
mk_matrix mk_check_bias_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                 int64_t experts, int64_t outputs);

/* grouped_rows.c */

/* Rows that come in FP8. They take the type of the call's `results`, or in a query the widest. */
typedef struct {
    const moekit_tensor *results;
    const char *name; /* of the results */
    bool given;
    mk_matrix codes;
    mk_scales scales;
} mk_coded_rows;

/* With scales it completes `coded`, and returns a matrix without data. */
mk_matrix mk_check_grouped_rows(mk_call *call, const moekit_tensor *rows, unsigned spec,
                                const moekit_tensor *scales, mk_coded_rows *coded);
/* A piece's rows as floats. Coded ones are decoded into the buffer. */
mk_rows mk_grouped_rows(mk_call *call, const mk_kernels *kernels, mk_matrix rows,
                        const mk_coded_rows *coded, const mk_groups *piece, mk_matrix buffer);
/* Whether products with these weights could take their rows in FP8. Rows that come as floats then
 * need a buffer. */
bool mk_may_code_rows(moekit_device device, bool quantize_tokens, const mk_weights *w);
/* Codes and scales in a buffer that has room for the rows as floats, or nothing if they do not fit.
 */
mk_fp8_rows mk_fp8_in(mk_matrix buffer);
/* Makes these the product's source, if it takes them. */
bool mk_offer_codes(const mk_call *call, const mk_kernels *kernels, mk_product *p,
                    const mk_fp8_rows *rows);
/* Gives a forward product its piece's rows, in FP8 if it takes that. `fp8` then describes them. */
void mk_give_grouped_rows(mk_call *call, const mk_kernels *kernels, mk_product *p, mk_matrix rows,
                          const mk_coded_rows *coded, mk_matrix buffer, mk_fp8_rows *fp8);
mk_matrix mk_check_offsets(mk_call *call, const moekit_tensor *offsets, int64_t experts);

/* workspace.c */

/* The last buffers are for adapters. */
enum { MK_OF_INPUTS = 4, MK_OF_GRADIENTS, MK_SLAB_SUMS, MK_BUFFERS };

/* Every piece reads its experts' weights again, so a batch is cut no finer than it takes to bring
 * pieces down to this many rows. */
enum { MK_FINEST_PIECE = 256 };

/* What a call keeps in its workspace. */
typedef struct {
    moekit_device device;
    bool backward;
    int64_t experts, rows, longest_row;
    int64_t top_k;                 /* 0 if the rows come grouped, and need no plan */
    int64_t row_bytes[MK_BUFFERS]; /* of the buffers, which have a row for each row of a piece */
    int64_t carry_bytes;           /* for one expert's gradients, if there are many pieces */
    int64_t staged_bytes;          /* for an adapter's factor */
} mk_needs;

typedef struct {
    /* Of each piece but the last. A forward pass with plans cuts between tokens, and plans each
     * piece; it has room for the whole plan only if there are several. */
    int64_t piece_rows;
    int32_t *local_ids, *whole_plan, *piece_plan;
    char *buffers[MK_BUFFERS], *staged, *scratch;
    char *carry; /* null with few pieces */
} mk_workspace;

size_t mk_workspace_size(const mk_needs *needs, size_t budget);
/* Divides the call's workspace for the fewest pieces that it allows. */
mk_workspace mk_take_workspace(mk_call *call, const mk_needs *needs);
mk_matrix mk_buffer(const mk_workspace *workspace, int index, int64_t rows, int64_t cols,
                    mk_type type);

/* The piece that begins at `first_row`. */
MK_INLINE mk_groups mk_piece(const mk_workspace *workspace, mk_matrix offsets, int64_t all_rows,
                             int64_t first_row) {
    return (mk_groups){.offsets = offsets,
                       .experts = (int32_t)offsets.cols - 1,
                       .all_rows = (int32_t)all_rows,
                       .first_row = (int32_t)first_row,
                       .rows = (int32_t)mk_min(workspace->piece_rows, all_rows - first_row),
                       .scratch = workspace->scratch};
}

/* Follows a piece's sum into a gradient that may be absent. Returns where the next carry lies. */
MK_INLINE char *mk_carry_piece(mk_call *call, const mk_kernels *kernels,
                               const mk_workspace *workspace, const mk_groups *piece,
                               const mk_weights *gradient, char *carry) {
    if (!carry || !gradient->data || !mk_carry_bytes(gradient)) return carry;
    kernels->carry(call, &(mk_carry_args){mk_as_stored(*gradient), carry, .piece = *piece,
                                          .piece_rows = workspace->piece_rows});
    return carry + mk_carry_bytes(gradient);
}

/* A matrix that is absent or empty stays so. */
MK_INLINE mk_matrix mk_some_rows(mk_matrix m, int64_t first, int64_t count) {
    if (!m.data) return m;
    return (mk_matrix){mk_row(&m, first), count, m.cols, m.stride, m.type};
}

MK_INLINE mk_matrix mk_some_columns(mk_matrix m, int64_t first, int64_t count) {
    if (!m.data) return m;
    return (mk_matrix){m.data + first * mk_size(m.type), m.rows, count, m.stride, m.type};
}

MK_INLINE mk_matrix mk_rows_of_piece(mk_matrix m, const mk_groups *piece) {
    return mk_some_rows(m, piece->first_row, piece->rows);
}

MK_INLINE void mk_clear_unused(mk_call *call, const mk_kernels *kernels, mk_matrix offsets,
                               mk_matrix target) {
    if (offsets.data && target.data)
        kernels->clear_unused(call, &(mk_clear_args){.offsets = offsets, .target = target});
}

MK_INLINE mk_rows mk_dense(mk_matrix m) { return (mk_rows){m, false}; }

#endif
