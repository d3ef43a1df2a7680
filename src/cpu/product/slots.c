/* The steps around the products that involve the slots' weights. */
#include "cpu/blocks.h"
#include "cpu/kernels.h"
#include "cpu/product/groups.h"

MK_INLINE void gather_row(mk_type type, const mk_gather_args *args, int64_t row) {
    const char *token = mk_source_row(args->groups, &(mk_rows){args->tokens, true}, row);
    const float weight = mk_slot_weight(args->groups, &args->slot_weights, row);
    char *target = mk_row(&args->target, row);
    for (int64_t col = 0, cols = args->target.cols; col < cols; col += MK_LANES)
        vf_store_some(type, target, col, cols - col,
                      vf_load_some(type, token, col, cols - col) * weight);
}

static void gather_rows(int64_t begin, int64_t end, void *argument) {
    const mk_gather_args *args = argument;
    for (int64_t row = begin; row < end; row++) {
        if (args->groups->slots[row] >= 0)
            MK_BY_FLOAT_TYPE(gather_row, args->target.type, args, row);
    }
}

void MK_SIMD(mk_cpu_gather)(mk_call *call, const mk_gather_args *args) {
    mk_parallel(call, args->groups->rows, mk_cost_of_bytes(2 * mk_row_bytes(&args->target)),
                gather_rows, args);
}

MK_INLINE void sum_block(mk_type type, const mk_bias_gradient_args *args, int32_t expert,
                         int64_t col) {
    const mk_group group = mk_group_of(args->groups, expert);
    if (group.update == MK_LEAVE) return;
    const int64_t length = args->gradient.cols - col;
    char *target = mk_row(&args->gradient, expert);
    vf sums[MK_BLOCK_VECTORS], block[MK_BLOCK_VECTORS];
    mk_load_block(MK_F32, target, col, group.update == MK_ADD ? length : 0, sums);
    for (int64_t row = group.first; row < (int64_t)group.first + group.count; row++) {
        const vf weight = vf_set(mk_slot_weight(args->groups, &args->slot_weights, row));
        mk_load_block(type, mk_source_row(args->groups, &args->source, row), col, length, block);
        for (int v = 0; v < MK_BLOCK_VECTORS; v++) sums[v] = vf_fma(weight, block[v], sums[v]);
    }
    mk_store_block(MK_F32, target, col, length, sums);
}

static void sum_blocks(int64_t begin, int64_t end, void *argument) {
    const mk_bias_gradient_args *args = argument;
    const int64_t blocks = mk_ceil_div(args->gradient.cols, MK_BLOCK);
    for (int64_t index = begin; index < end; index++)
        MK_BY_FLOAT_TYPE(sum_block, args->source.matrix.type, args, (int32_t)(index / blocks),
                         index % blocks * MK_BLOCK);
}

void MK_SIMD(mk_cpu_bias_gradient)(mk_call *call, const mk_bias_gradient_args *args) {
    const mk_groups *groups = args->groups;
    mk_parallel(call, groups->experts * mk_ceil_div(args->gradient.cols, MK_BLOCK),
                mk_cost_of_bytes((int64_t)4 * MK_BLOCK * (groups->rows / groups->experts + 1)),
                sum_blocks, args);
}

static float dot_rows(const mk_matrix *a, int64_t a_row, const mk_matrix *b, int64_t b_row) {
    vf sum = vf_set(0);
    for (int64_t col = 0; col < a->cols; col += MK_LANES)
        sum = vf_fma(vf_load_some(a->type, mk_row(a, a_row), col, a->cols - col),
                     vf_load_some(b->type, mk_row(b, b_row), col, a->cols - col), sum);
    return vf_sum_lanes(sum);
}

static float slot_gradient(const mk_slot_gradient_args *args, int64_t token, int64_t slot,
                           int64_t row) {
    float sum = 0;
    for (int64_t part = 0; part < args->dots.cols; part++) sum += mk_floats(&args->dots, row)[part];
    if (args->by_row.data) sum += dot_rows(&args->tokens, token, &args->by_row, row);
    if (args->by_expert.data)
        sum +=
            dot_rows(&args->tokens, token, &args->by_expert, mk_get_int(&args->ids, token, slot));
    return sum;
}

static void differentiate_tokens(int64_t begin, int64_t end, void *argument) {
    const mk_slot_gradient_args *args = argument;
    const mk_groups *piece = args->groups;
    for (int64_t token = begin; token < end; token++) {
        float *gradient = mk_floats(&args->gradient, token);
        for (int64_t slot = 0; slot < args->gradient.cols; slot++) {
            const int32_t planned = mk_ints(&args->plan_rows, token)[slot];
            const int64_t row = (int64_t)planned - piece->first_row;
            if (row >= 0 && row < piece->rows)
                gradient[slot] = slot_gradient(args, token, slot, row);
            if (row < 0 && piece->first_row == 0) gradient[slot] = mk_rowless_gradient(planned);
        }
    }
}

void MK_SIMD(mk_cpu_slot_gradient)(mk_call *call, const mk_slot_gradient_args *args) {
    mk_parallel(call, args->gradient.rows,
                args->gradient.cols *
                    (args->dots.cols + mk_cost_of_bytes(mk_row_bytes(&args->tokens))),
                differentiate_tokens, args);
}
