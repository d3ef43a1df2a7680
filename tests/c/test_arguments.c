/* Refusals: each names its argument, and the harness checks that it wrote nothing. */
#include <stddef.h>

#include "cases.h"

#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif

enum {
    VALUE = MOEKIT_ERROR_VALUE,
    DTYPE = MOEKIT_ERROR_DTYPE,
    LAYOUT = MOEKIT_ERROR_LAYOUT,
    LIMIT = MOEKIT_ERROR_LIMIT
};
#define REFUSES(call, status, words) REFUSED(call, (moekit_status)(status), words)

static void route_refusals(void) {
    const moekit_tensor *logits = tensor(input(F32, 4, 8, TIGHT)),
                        *ids = tensor(output(I32, 4, 2, TIGHT)),
                        *weights = tensor(output(F32, 4, 2, TIGHT));
    const moekit_tensor *integers = tensor(input(I32, 4, 8, TIGHT)),
                        *columns = tensor(input(F32, 4, 8, COLUMN_MAJOR)),
                        *wide = tensor(input(F32, 1, 4097, TIGHT));
#define ROUTE(from, top_k, ...)                                                                    \
    moekit_route(from, top_k, OPTIONS(moekit_route_options, __VA_ARGS__), ids, weights, &context)
    REFUSES(ROUTE(NULL, 2, 0), VALUE, "logits: expected a tensor, got null");
    REFUSES(ROUTE(integers, 2, 0), DTYPE,
            "logits: expected float32 or float16 or bfloat16, got int32");
    REFUSES(ROUTE(columns, 2, 0), LAYOUT,
            "logits: expected a contiguous last dimension, got shape [4, 8] with strides [1, 4]");
    REFUSES(ROUTE(wide, 2, 0), LIMIT, "logits: expected 1 to 4096 experts, got 4097");
    REFUSES(ROUTE(logits, 0, 0), VALUE, "top_k: expected 1 to 8");
    REFUSES(ROUTE(logits, 3, 0), VALUE, "ids: expected shape [4, 3], got [4, 2]");
    REFUSES(ROUTE(logits, 2, .groups = 8), VALUE, "top_k: expected 1 to 1");
    REFUSES(ROUTE(logits, 2, .groups = 3), VALUE,
            "groups: expected a divisor of the 8 experts, got 3");
    REFUSES(ROUTE(logits, 2, .groups = 2, .top_groups = 3), VALUE,
            "top_groups: expected 1 to 2, got 3");
    REFUSES(ROUTE(logits, 2, .score = 3), VALUE, "score: expected 0 to 2, got 3");
    REFUSES(ROUTE(logits, 2, .scale = 2), VALUE, "has_scale");
    REFUSES(ROUTE(logits, 2, .epsilon = -1), VALUE, "epsilon");
    REFUSES(ROUTE(logits, 2, .bias = logits), VALUE, "bias: expected shape [8], got [4, 8]");

    moekit_tensor changed = *logits;
    changed.byte_offset = 2;
    REFUSES(ROUTE(&changed, 2, 0), LAYOUT, "logits: expected 4-byte alignment");
    changed = *logits;
    changed.shape = (int64_t[]){INT64_MAX, 8};
    REFUSES(ROUTE(&changed, 2, 0), LIMIT, "logits: its sizes or strides pass");
    changed = *logits;
    changed.device = (moekit_device){MOEKIT_CUDA, 7};
    REFUSES(ROUTE(&changed, 2, 0), VALUE, "ids: expected a tensor on cuda:7, like logits");
    changed = *weights;
    changed.strides = (int64_t[]){1, 1};
    REFUSES(moekit_route(logits, 2, NULL, ids, &changed, &context), LAYOUT,
            "weights: expected an output whose elements do not overlap");
}

static void row_refusals(void) {
    array *ids = input(I32, 4, 1, TIGHT);
    plan p = make_plan(ids, 2, NULL);
    const moekit_tensor *x = tensor(input(F32, 4, 8, TIGHT)), *y = tensor(output(F32, 4, 8, TIGHT)),
                        *none = tensor(input(F32, 0, 1, TIGHT));
    const moekit_tensor *codes = tensor(input(E4M3, 4, 8, TIGHT)),
                        *scales = tensor(input(F32, 3, 1, TIGHT)),
                        *odd = tensor(input(F32, 4, 9, TIGHT));
    REFUSES(moekit_combine(x, &p.tensors, none, NULL, y, &context), VALUE,
            "weights: expected shape [4, 1], got [0, 1]");
    REFUSES(moekit_combine(codes, &p.tensors, NULL, OPTIONS(moekit_combine_options, scales), y,
                           &context),
            VALUE, "rows' scales: expected shape [4, 1], got [3, 1]");
    REFUSES(moekit_dequantize(codes, scales, NULL, y, &context), VALUE,
            "scales: expected shape [4, 1], got [3, 1]");
    REFUSES(moekit_permute(codes, &p.tensors, NULL, y, &context), DTYPE, "x: expected");
    REFUSES(moekit_permute(x, &p.tensors, NULL, x, &context), VALUE, "rows: overlaps x in memory");
    REFUSES(moekit_permute(x, NULL, NULL, y, &context), VALUE, "plan: expected a plan");
    REFUSES(moekit_activate(odd, NULL, y, &context), VALUE, "x: expected an even row length");
    REFUSES(moekit_quantize(x, OPTIONS(moekit_quantize_options, .block_rows = 64), codes, scales,
                            &context),
            VALUE, "block_rows: expected 1 or 128, got 64");
}

static void plan_refusals(void) {
    const moekit_tensor *ids = tensor(input(I32, 1000, 2, TIGHT));
    plan p = plan_outputs(1000, 2, 8, NULL);
#define PLAN(experts, ...)                                                                         \
    moekit_plan(ids, experts, OPTIONS(moekit_plan_options, __VA_ARGS__), &p.tensors, &context)
    REFUSES(PLAN(0, 0), VALUE, "num_experts: expected 1 to 4096");
    REFUSES(PLAN(8, .align = -1), VALUE, "align");
    REFUSES(PLAN(8, .align = 1 << 30), LIMIT, "align: expected 0 to 2147483647 rows with padding");
    REFUSES(PLAN(8, .align = 4), VALUE, "plan.slots: expected shape [2024], got [1, 2000]");
    REFUSES(PLAN(8, .fixed = 1), VALUE, "fixed: needs a capacity");
    REFUSES(PLAN(8, .capacity = INT64_MAX, .has_capacity = 1, .fixed = 1), LIMIT, "capacity");
    context.workspace_size--;
    REFUSES(PLAN(8, 0), VALUE, "workspace: expected at least");
}

void refusals(int variation) {
    (void)variation;
    route_refusals();
    row_refusals();
    plan_refusals();
}

/* Programs built against older and newer headers. */
void struct_sizes(int variation) {
    (void)variation;
    struct {
        moekit_plan_options known;
        int64_t future;
    } newer = {{.size = sizeof newer, .align = 4}, 0};
    int64_t rows = 0;
    RUN(moekit_plan_rows(1, 1, 8, &newer.known, &rows));
    REQUIRE(rows == 4);
    newer.future = 1;
    REFUSES(moekit_plan_rows(1, 1, 8, &newer.known, &rows), VALUE, "options: byte");
    moekit_plan_options older = {
        .size = offsetof(moekit_plan_options, capacity), .align = 8, .fixed = 1};
    RUN(moekit_plan_rows(1, 1, 8, &older, &rows));
    REQUIRE(rows == 8);
    older.size = 0;
    REFUSES(moekit_plan_rows(1, 1, 8, &older, &rows), VALUE, "options.size");
}

void gpu_request_without_gpu(int variation) {
    (void)variation;
    array *arguments[] = {input(F32, 1, 8, TIGHT), output(I32, 1, 2, TIGHT),
                          output(F32, 1, 2, TIGHT)};
    FOR(i, 3) arguments[i]->tensor.device = (moekit_device){MOEKIT_CUDA, 200};
    REFUSED(moekit_route(tensor(arguments[0]), 2, NULL, tensor(arguments[1]), tensor(arguments[2]),
                         &context),
            MOEKIT_ERROR_NO_GPU, "GPU");
}

void dlpack_layout(int variation) {
    (void)variation;
#ifdef DLPACK_DLPACK_H_
#define SAME_FIELD(ours, theirs)                                                                   \
    REQUIRE(offsetof(moekit_tensor, ours) == offsetof(DLTensor, theirs) &&                         \
            sizeof((moekit_tensor){0}.ours) == sizeof((DLTensor){0}.theirs))
    REQUIRE(sizeof(moekit_tensor) == sizeof(DLTensor));
    SAME_FIELD(data, data);
    SAME_FIELD(device.type, device.device_type);
    SAME_FIELD(device.index, device.device_id);
    SAME_FIELD(ndim, ndim);
    SAME_FIELD(dtype.code, dtype.code);
    SAME_FIELD(dtype.bits, dtype.bits);
    SAME_FIELD(dtype.lanes, dtype.lanes);
    SAME_FIELD(shape, shape);
    SAME_FIELD(strides, strides);
    SAME_FIELD(byte_offset, byte_offset);
    const int pairs[][2] = {{MOEKIT_CPU, kDLCPU},     {MOEKIT_CUDA, kDLCUDA},
                            {MOEKIT_INT, kDLInt},     {MOEKIT_UINT, kDLUInt},
                            {MOEKIT_FLOAT, kDLFloat}, {MOEKIT_BFLOAT, kDLBfloat}};
    FOR(i, LENGTH(pairs)) REQUIRE(pairs[i][0] == pairs[i][1]);
#else
    skip("dlpack/dlpack.h is not installed");
#endif
}
