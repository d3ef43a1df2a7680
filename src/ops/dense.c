#include <inttypes.h>

#include "ops/ops.h"

enum { VALUES = MK_FLOATS | MK_TYPE(MK_I32) };

static unsigned types_like(const mk_matrix *m) {
    return m->type == MK_I32 ? MK_TYPE(MK_I32) : MK_FLOATS;
}

static mk_dense_args check_slots(mk_call *call, const moekit_tensor *ids, int64_t tokens,
                                 int64_t experts) {
    mk_dense_args args = {.ids = mk_check_matrix(call, "ids", ids, MK_INTS, tokens, MK_ANY),
                          .experts = (int32_t)experts};
    mk_check_slots(call, "ids", args.ids.rows, args.ids.cols);
    mk_check_limit(call, "num_experts", "experts", experts, 1, MOEKIT_MAX_EXPERTS);
    mk_check_ids(call, "ids", &args.ids, experts);
    return args;
}

moekit_status moekit_to_dense(const moekit_tensor *ids, const moekit_tensor *values,
                              int64_t num_experts, const moekit_tensor *dense,
                              const moekit_tensor *mask, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_dense_args args = check_slots(&call, ids, MK_ANY, num_experts);
    const int64_t tokens = args.ids.rows;
    if (values || dense) {
        args.values = mk_check_matrix(&call, "values", values, VALUES, tokens, args.ids.cols);
        args.dense = mk_check_matrix(&call, "dense", dense, types_like(&args.values) | MK_OUTPUT,
                                     tokens, num_experts);
    }
    const bool bitmap = mask && mask->dtype.code == MOEKIT_UINT;
    args.mask = mk_check_matrix(&call, "mask", mask,
                                MK_TYPE(MK_BOOL) | MK_TYPE(MK_U8) | MK_OUTPUT | MK_OPTIONAL, tokens,
                                bitmap ? mk_ceil_div(num_experts, 8) : num_experts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && tokens) kernels->to_dense(&call, &args);
    return call.status;
}

moekit_status moekit_from_dense(const moekit_tensor *dense, const moekit_tensor *ids,
                                const moekit_tensor *values, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    const mk_matrix source = mk_check_matrix(&call, "dense", dense, VALUES, MK_ANY, MK_ANY);
    mk_dense_args args = check_slots(&call, ids, source.rows, source.cols);
    args.dense = source;
    args.values = mk_check_matrix(&call, "values", values, types_like(&source) | MK_OUTPUT,
                                  source.rows, args.ids.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && source.rows) kernels->from_dense(&call, &args);
    return call.status;
}

moekit_status moekit_pack_row_map(const moekit_tensor *row_map, const moekit_tensor *row_weights,
                                  const moekit_tensor *rows, const moekit_tensor *weights,
                                  const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_pack_args args = {
        .row_map = mk_check_matrix(&call, "row_map", row_map, MK_TYPE(MK_I32), MK_ANY, MK_ANY)};
    const int64_t tokens = args.row_map.rows, cells = mk_max(args.row_map.cols, 2);
    mk_check_columns(&call, "row_map", tokens, args.row_map.cols);
    args.rows = mk_check_matrix(&call, "rows", rows, MK_TYPE(MK_I32) | MK_OUTPUT, tokens, cells);
    if (row_weights || weights) {
        args.row_weights = mk_check_vector(&call, "row_weights", row_weights, MK_FLOATS, MK_ANY);
        args.weights =
            mk_check_matrix(&call, "weights", weights, MK_TYPE(MK_F32) | MK_OUTPUT, tokens, cells);
    }
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && tokens) kernels->pack_row_map(&call, &args);
    return call.status;
}

static void check_chunks(mk_call *call, const mk_chunk_args *args) {
    if (call->status || call->device.type != MOEKIT_CPU) return;
    bool seen[MOEKIT_MAX_EXPERTS] = {false};
    int64_t total = 0;
    for (int64_t i = 0; i < args->sizes.cols; i++) {
        const int64_t size = mk_get_int(&args->sizes, 0, i), chunk = mk_get_int(&args->order, 0, i);
        mk_check_range(call, "sizes", size, 0, args->row_count);
        mk_check_range(call, "order", chunk, 0, args->sizes.cols - 1);
        if (call->status) return;
        if (seen[chunk])
            mk_fail(call, MOEKIT_ERROR_VALUE, "order: names chunk %" PRId64 " twice", chunk);
        seen[chunk] = true;
        total += size;
    }
    mk_check_range(call, "sum of sizes", total, 0, args->row_count);
}

moekit_status moekit_plan_chunks(const moekit_tensor *sizes, const moekit_tensor *order,
                                 const moekit_plan_tensors *plan, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    const moekit_plan_tensors known = mk_read_plan(&call, plan);
    mk_chunk_args args = {.sizes = mk_check_vector(&call, "sizes", sizes, MK_INTS, MK_ANY)};
    mk_check_limit(&call, "sizes", "chunks", args.sizes.cols, 0, MOEKIT_MAX_EXPERTS);
    args.order = mk_check_vector(&call, "order", order, MK_INTS, args.sizes.cols);
    const mk_matrix slots =
        mk_check_vector(&call, "plan.slots", known.slots, MK_TYPE(MK_I32) | MK_OUTPUT, MK_ANY);
    mk_check_limit(&call, "plan.slots", "rows", slots.cols, 0, MOEKIT_MAX_ROWS);
    args.rows =
        mk_check_ints(&call, "plan.rows", known.rows, MK_TYPE(MK_I32) | MK_OUTPUT, slots.cols);
    args.slots = (int32_t *)slots.data;
    args.row_count = (int32_t)slots.cols;
    check_chunks(&call, &args);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.row_count) kernels->plan_chunks(&call, &args);
    return call.status;
}
