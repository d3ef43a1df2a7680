#include "ops/ops.h"

enum { PLAN_INPUT = MK_TYPE(MK_I32) | MK_CONTIGUOUS, PLAN_OUTPUT = PLAN_INPUT | MK_OUTPUT };

static mk_plan_args check_sizes(mk_call *call, const char *name, int64_t tokens, int64_t top_k,
                                int64_t experts, const moekit_plan_options *options) {
    moekit_plan_options known;
    mk_read_struct(call, "options", options, &known, sizeof known);
    int64_t align = known.align ? known.align : 1;
    (known.from_mask ? mk_check_columns : mk_check_slots)(call, name, tokens, top_k);
    if (known.from_mask) mk_check_range(call, "the mask's columns", top_k, experts, experts);
    mk_check_limit(call, "rows", "rows", known.rows, 0, MOEKIT_MAX_ROWS);
    if (!known.has_rows && known.rows)
        mk_fail(call, MOEKIT_ERROR_VALUE, "has_rows: expected non-zero, as rows is set");
    mk_check_limit(call, "num_experts", "experts", experts, 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, "align", "rows", align, 1, MOEKIT_MAX_ROWS);
    mk_check_range(call, "capacity", known.capacity, 0, INT64_MAX);
    if (!known.has_capacity && known.capacity)
        mk_fail(call, MOEKIT_ERROR_VALUE, "has_capacity: expected non-zero, as capacity is set");
    if (!known.has_capacity && known.fixed)
        mk_fail(call, MOEKIT_ERROR_VALUE, "fixed: needs a capacity, and got none");
    if (call->status) return (mk_plan_args){0};

    int64_t slots = tokens * top_k,
            rows = (slots + mk_min(slots, experts) * (align - 1)) / align * align;
    /* One past the limit is as good as any larger capacity, and cannot overflow. */
    int64_t capacity =
        mk_min(known.has_capacity ? known.capacity : INT64_MAX, (int64_t)MOEKIT_MAX_ROWS + 1);
    int64_t full = experts * mk_round_up(capacity, align);
    rows = known.fixed ? full : mk_min(rows, full);
    mk_check_limit(call, known.fixed ? "capacity" : "align", "rows with padding", rows, 0,
                   MOEKIT_MAX_ROWS);
    return (mk_plan_args){.experts = (int32_t)experts,
                          .slot_count = (int32_t)slots,
                          .row_count = (int32_t)(known.has_rows ? known.rows : rows),
                          .align = (int32_t)align,
                          .capacity = (int32_t)mk_min(capacity, INT32_MAX),
                          .fixed = known.fixed != 0,
                          .from_mask = known.from_mask != 0};
}

moekit_status moekit_plan_rows(int64_t tokens, int64_t top_k, int64_t num_experts,
                               const moekit_plan_options *options, int64_t *rows) {
    mk_call call;
    mk_begin(&call, NULL);
    mk_plan_args args = check_sizes(&call, "tokens and top_k", tokens, top_k, num_experts, options);
    if (!rows) {
        mk_fail(&call, MOEKIT_ERROR_VALUE, "rows: expected a pointer, got null");
    } else if (!call.status) {
        *rows = args.row_count;
    }
    return call.status;
}

size_t moekit_plan_workspace_size(int64_t tokens, int64_t top_k, int64_t num_experts) {
    if (tokens < 1 || top_k < 1 || num_experts < 1) return 0;
    int64_t parts =
        mk_plan_most_parts(mk_min(tokens, MOEKIT_MAX_ROWS) * mk_min(top_k, MOEKIT_MAX_EXPERTS));
    int64_t stride = mk_plan_part_stride((int32_t)mk_min(num_experts, MOEKIT_MAX_EXPERTS));
    return parts == 1 ? 0 : (size_t)(parts * stride) * sizeof(int32_t);
}

/* A plan's own workspace, then its counts, offsets, rows and slots. */
size_t mk_whole_plan_size(int64_t tokens, int64_t top_k, int64_t num_experts) {
    if (tokens < 1 || top_k < 1 || num_experts < 1) return 0;
    int64_t slots = mk_min(tokens, MOEKIT_MAX_ROWS) * mk_min(top_k, MOEKIT_MAX_TOP_K);
    int64_t words = 2 * mk_min(num_experts, MOEKIT_MAX_EXPERTS) + 1 + 2 * slots;
    return moekit_plan_workspace_size(tokens, top_k, num_experts) + (size_t)words * sizeof(int32_t);
}

mk_plan_args mk_plan_in_workspace(int32_t *workspace, mk_matrix ids, int32_t experts) {
    int32_t slots = (int32_t)(ids.rows * ids.cols);
    mk_plan_args plan = {.ids = ids,
                         .part_counts = workspace,
                         .experts = experts,
                         .slot_count = slots,
                         .row_count = slots,
                         .align = 1,
                         .capacity = INT32_MAX};
    plan.counts =
        workspace + moekit_plan_workspace_size(ids.rows, ids.cols, experts) / sizeof(int32_t);
    plan.offsets = plan.counts + experts;
    plan.rows = plan.offsets + experts + 1;
    plan.slots = plan.rows + slots;
    return plan;
}

moekit_plan_tensors mk_read_plan(mk_call *call, const moekit_plan_tensors *plan) {
    moekit_plan_tensors known;
    if (!plan) mk_fail(call, MOEKIT_ERROR_VALUE, "plan: expected a plan, got null");
    mk_read_struct(call, "plan", plan, &known, sizeof known);
    return known;
}

mk_plan_args mk_check_plan(mk_call *call, mk_matrix ids, int64_t num_experts,
                           const moekit_plan_options *options, const moekit_plan_tensors *plan) {
    mk_plan_args args = check_sizes(call, "ids", ids.rows, ids.cols, num_experts, options);
    moekit_plan_tensors known = mk_read_plan(call, plan);
    args.ids = ids;
    args.counts = mk_check_ints(call, "plan.counts", known.counts, PLAN_OUTPUT, args.experts);
    args.offsets =
        mk_check_ints(call, "plan.offsets", known.offsets, PLAN_OUTPUT, args.experts + 1);
    args.rows =
        (int32_t *)mk_check_matrix(call, "plan.rows", known.rows, PLAN_OUTPUT, ids.rows, ids.cols)
            .data;
    args.slots = mk_check_ints(call, "plan.slots", known.slots, PLAN_OUTPUT, args.row_count);
    args.invalid = mk_check_ints(call, "plan.invalid", known.invalid, PLAN_OUTPUT | MK_OPTIONAL, 1);
    args.part_counts =
        mk_check_workspace(call, moekit_plan_workspace_size(ids.rows, ids.cols, num_experts));
    return args;
}

mk_places mk_check_places(mk_call *call, const moekit_plan_tensors *plan) {
    moekit_plan_tensors known = mk_read_plan(call, plan);
    mk_matrix rows = mk_check_matrix(call, "plan.rows", known.rows, PLAN_INPUT, MK_ANY, MK_ANY);
    mk_matrix slots = mk_check_vector(call, "plan.slots", known.slots, PLAN_INPUT, MK_ANY);
    mk_check_columns(call, "plan.rows", rows.rows, rows.cols);
    mk_check_limit(call, "plan.slots", "rows", slots.cols, 0, MOEKIT_MAX_ROWS);
    return (mk_places){rows, (const int32_t *)slots.data, (int32_t)slots.cols};
}

moekit_status moekit_plan(const moekit_tensor *ids, int64_t num_experts,
                          const moekit_plan_options *options, const moekit_plan_tensors *plan,
                          const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_plan_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_matrix checked_ids = mk_check_matrix(&call, known.from_mask ? "mask" : "ids", ids,
                                            known.from_mask ? MK_MASKS : MK_INTS, MK_ANY, MK_ANY);
    mk_plan_args args = mk_check_plan(&call, checked_ids, num_experts, options, plan);
    if (!known.from_mask) mk_check_ids(&call, "ids", &args.ids, num_experts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels) kernels->plan(&call, &args);
    return call.status;
}

moekit_status moekit_block_experts(const moekit_plan_tensors *plan, int64_t block,
                                   const moekit_tensor *experts, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_plan_tensors known = mk_read_plan(&call, plan);
    mk_places places = mk_check_places(&call, plan);
    mk_matrix counts = mk_check_vector(&call, "plan.counts", known.counts, PLAN_INPUT, MK_ANY);
    mk_check_limit(&call, "plan.counts", "experts", counts.cols, 1, MOEKIT_MAX_EXPERTS);
    mk_check_range(&call, "block", block, 1, INT64_MAX);
    if (call.status) return call.status;
    mk_block_experts_args args = {.counts = mk_ints(&counts, 0),
                                  .block = block,
                                  .blocks = mk_ceil_div(places.row_count, block),
                                  .experts = (int32_t)counts.cols};
    args.offsets = mk_check_ints(&call, "plan.offsets", known.offsets, PLAN_INPUT, counts.cols + 1);
    args.block_experts = mk_check_ints(&call, "experts", experts, PLAN_OUTPUT, args.blocks);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.blocks) kernels->block_experts(&call, &args);
    return call.status;
}
