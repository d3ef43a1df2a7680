#include <inttypes.h>

#include "core/products.h"
#include "ops/ops.h"

enum { MOST_COLUMNS = 1 << 24, ALIGNMENT = 128 };

/* Bytes from the workspace's first aligned address. */
typedef struct {
    int64_t plan, runs, activated, results, preactivation, widened, end;
} parts;

static parts divide_workspace(bool on_cpu, int64_t size, int64_t tokens, int64_t top_k,
                              int64_t experts, int64_t hidden, int64_t width) {
    const int64_t slots = tokens * top_k;
    const int64_t widened =
        mk_max(tokens * mk_widened_length(hidden), slots * mk_widened_length(width));
    parts p = {0};
    p.runs = mk_round_up((int64_t)mk_whole_plan_size(tokens, top_k, experts), ALIGNMENT);
    p.activated = p.runs + mk_round_up((mk_most_runs(slots, experts, MK_SHORTEST_RUN_LIMIT) + 1) *
                                           (int64_t)sizeof(mk_run),
                                       ALIGNMENT);
    p.results = p.activated + mk_round_up(slots * width * size, ALIGNMENT);
    p.preactivation = p.results + mk_round_up(slots * hidden * size, ALIGNMENT);
    p.widened = p.preactivation + on_cpu * mk_round_up(2 * slots * width * size, ALIGNMENT);
    p.end = p.widened + on_cpu * widened * (int64_t)sizeof(float);
    return p;
}

size_t moekit_expert_ffn_workspace_size(moekit_device device, moekit_dtype dtype, int64_t tokens,
                                        int64_t top_k, int64_t num_experts, int64_t hidden,
                                        int64_t width) {
    /* Sizes past the limits need none, as they are refused. */
    if (tokens < 1 || top_k < 1 || top_k > MOEKIT_MAX_TOP_K || tokens > MOEKIT_MAX_ROWS / top_k ||
        num_experts < 1 || num_experts > MOEKIT_MAX_EXPERTS || hidden < 1 ||
        hidden > MOST_COLUMNS || width < 1 || width > MOST_COLUMNS)
        return 0;
    const bool on_cpu = mk_plain_device(device).type == MOEKIT_CPU;
    const parts p = divide_workspace(on_cpu, dtype.bits == 32 ? 4 : 2, tokens, top_k, num_experts,
                                     hidden, width);
    return (size_t)(p.end + ALIGNMENT);
}

static void expect_shape(mk_call *call, const char *name, const moekit_tensor *t, bool transposed,
                         int64_t experts, int64_t outputs, int64_t inputs) {
    const int64_t rows = transposed ? inputs : outputs, cols = transposed ? outputs : inputs;
    if (call->status || (t->shape[0] == experts && t->shape[1] == rows && t->shape[2] == cols))
        return;
    mk_fail(call, MOEKIT_ERROR_VALUE,
            "%s: expected shape [%" PRId64 ", %" PRId64 ", %" PRId64 "], got [%" PRId64 ", %" PRId64
            ", %" PRId64 "]",
            name, experts, rows, cols, t->shape[0], t->shape[1], t->shape[2]);
}

static mk_matrices check_matrices(mk_call *call, const char *name, const moekit_tensor *tensor,
                                  bool transposed, unsigned types) {
    const mk_stack s = mk_check_stack(call, name, tensor, types);
    const int out = transposed ? 2 : 1, in = 3 - out;
    mk_check_limit(call, name, "experts", s.shape[0], 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, name, "outputs", s.shape[out], 1, MOST_COLUMNS);
    mk_check_limit(call, name, "inputs", s.shape[in], 1, MOST_COLUMNS);
    return (mk_matrices){.data = s.data,
                         .type = s.type == MK_U8 ? MK_E4M3 : s.type,
                         .experts = (int32_t)s.shape[0],
                         .outputs = (int32_t)s.shape[out],
                         .inputs = (int32_t)s.shape[in],
                         .expert_stride = s.strides[0],
                         .output_stride = s.strides[out],
                         .input_stride = s.strides[in],
                         .transposed = s.strides[in] != mk_size(s.type),
                         .scales_transposed = transposed};
}

static void check_extras(mk_call *call, mk_matrices *m, const char *scales_name,
                         const moekit_tensor *scales, const char *bias_name,
                         const moekit_tensor *bias) {
    const int64_t rows = m->scales_transposed ? m->inputs : m->outputs,
                  cols = m->scales_transposed ? m->outputs : m->inputs;
    m->scales = mk_check_scales(call, scales_name, scales, MK_OPTIONAL,
                                m->experts * mk_ceil_div(rows, MK_BLOCK), cols);
    m->bias =
        mk_check_matrix(call, bias_name, bias, MK_FLOATS | MK_OPTIONAL, m->experts, m->outputs);
}

static void check_experts(mk_call *call, mk_ffn_args *args, const moekit_tensor *gate_up,
                          const moekit_tensor *down, const moekit_ffn_options *o) {
    moekit_activate_options activation;
    mk_read_struct(call, "activation", o->activation, &activation, sizeof activation);
    if (activation.weights || activation.scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "activation: expected no weights or scales");
    args->recipe = mk_check_activation(call, &activation);
    const unsigned plain = MK_TYPE(args->x.type);
    args->gate_up = check_matrices(call, "gate_up", gate_up, o->transposed,
                                   o->gate_up_scales ? MK_CODES : plain);
    args->down =
        check_matrices(call, "down", down, o->transposed, o->down_scales ? MK_CODES : plain);
    const int64_t experts = args->gate_up.experts, width = args->down.inputs;
    expect_shape(call, "down", down, o->transposed, experts, args->x.cols, width);
    expect_shape(call, "gate_up", gate_up, o->transposed, experts,
                 args->recipe.kind == MOEKIT_RELU2 ? width : 2 * width, args->x.cols);
    check_extras(call, &args->gate_up, "gate_up's scales", o->gate_up_scales, "gate_up_bias",
                 o->gate_up_bias);
    check_extras(call, &args->down, "down's scales", o->down_scales, "down_bias", o->down_bias);
}

static void lay_out(mk_ffn_args *args, char *workspace, mk_matrix ids, bool on_cpu) {
    const mk_type type = args->x.type;
    const int64_t size = mk_size(type), slots = ids.rows * ids.cols, hidden = args->x.cols,
                  width = args->down.inputs;
    const parts p =
        divide_workspace(on_cpu, size, ids.rows, ids.cols, args->down.experts, hidden, width);
    char *base = workspace + -(uintptr_t)workspace % ALIGNMENT;
    args->plan = mk_plan_in_workspace((int32_t *)(base + p.plan), ids, args->down.experts);
    args->run_count = (int32_t *)(base + p.runs);
    args->runs = (mk_run *)(base + p.runs) + 1;
    args->activated = (mk_matrix){base + p.activated, slots, width, width * size, type};
    args->combine.rows = (mk_matrix){base + p.results, slots, hidden, hidden * size, type};
    args->combine.places =
        (mk_places){{(char *)args->plan.rows, ids.rows, ids.cols, 4 * ids.cols, MK_I32},
                    args->plan.slots,
                    (int32_t)slots};
    if (!on_cpu) return;
    args->widened = (float *)(base + p.widened);
    if (!args->keeps_preactivation)
        args->preactivation = (mk_matrix){base + p.preactivation, slots, args->gate_up.outputs,
                                          args->gate_up.outputs * size, type};
}

moekit_status moekit_expert_ffn(const moekit_tensor *x, const moekit_tensor *ids,
                                const moekit_tensor *weights, const moekit_tensor *gate_up,
                                const moekit_tensor *down, const moekit_ffn_options *options,
                                const moekit_tensor *y, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    moekit_ffn_options o;
    mk_read_struct(&call, "options", options, &o, sizeof o);
    mk_ffn_args args = {.x = mk_check_matrix(&call, "x", x, MK_FLOATS, MK_ANY, MK_ANY),
                        .keeps_preactivation = o.preactivation != NULL};
    const int64_t tokens = args.x.rows, hidden = args.x.cols;
    const unsigned type = MK_TYPE(args.x.type);
    const mk_matrix slots = mk_check_matrix(&call, "ids", ids, MK_INTS, tokens, MK_ANY);
    mk_check_slots(&call, "ids", tokens, slots.cols);
    args.combine.weights =
        mk_check_matrix(&call, "weights", weights, MK_FLOATS | MK_OPTIONAL, tokens, slots.cols);
    check_experts(&call, &args, gate_up, down, &o);
    args.combine.start =
        mk_check_matrix(&call, "shared", o.shared, type | MK_OPTIONAL, tokens, hidden);
    args.combine.y = mk_check_matrix(&call, "y", y, type | MK_OUTPUT, tokens, hidden);
    args.preactivation =
        mk_check_matrix(&call, "preactivation", o.preactivation, type | MK_OUTPUT | MK_OPTIONAL,
                        tokens * slots.cols, args.gate_up.outputs);
    char *workspace = mk_check_workspace(
        &call,
        moekit_expert_ffn_workspace_size(call.device, mk_dtype(args.x.type), tokens, slots.cols,
                                         args.down.experts, hidden, args.down.inputs));
    mk_check_ids(&call, "ids", &slots, args.down.experts);
    const mk_kernels *kernels = mk_backend(&call);
    if (!kernels || !tokens) return call.status;
    lay_out(&args, workspace, slots, call.device.type == MOEKIT_CPU);
    kernels->experts(&call, &args);
    kernels->combine(&call, &args.combine);
    return call.status;
}
