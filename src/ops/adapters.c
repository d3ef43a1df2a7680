#include "ops/adapters.h"

#include <inttypes.h>

#define NAMES(matrix)                                                                              \
    {                                                                                              \
        matrix "_lora", matrix "_lora's a", matrix "_lora's b", matrix "_lora's scale",            \
            "gradients." matrix "_a", "gradients." matrix "_b"                                     \
    }

const mk_adapter_names MK_GATE_UP_LORA = NAMES("gate_up"), MK_DOWN_LORA = NAMES("down");

/* `along` is the dimension that has the length. */
static mk_factor check_factor(mk_call *call, const char *name, const mk_stack *s, int along,
                              const int64_t shape[3], float scale) {
    if (memcmp(s->shape, shape, sizeof s->shape) != 0)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected shape [%" PRId64 ", %" PRId64 ", %" PRId64 "], got [%" PRId64
                ", %" PRId64 ", %" PRId64 "]",
                name, shape[0], shape[1], shape[2], s->shape[0], s->shape[1], s->shape[2]);
    if (call->status) return (mk_factor){0};
    return (mk_factor){.data = s->data,
                       .expert_stride = s->strides[0],
                       .rank_stride = s->strides[3 - along],
                       .stride = s->strides[along],
                       .type = s->type,
                       .rank = (int32_t)shape[3 - along],
                       .length = (int32_t)shape[along],
                       .scale = scale};
}

mk_adapter mk_check_adapter(mk_call *call, const mk_adapter_names *names, const moekit_lora *given,
                            int64_t experts, int64_t outputs, int64_t inputs) {
    mk_adapter adapter = {0};
    if (!given) return adapter;
    moekit_lora lora;
    mk_read_struct(call, names->adapter, given, &lora, sizeof lora);
    const float scale = (float)lora.scale;
    mk_check_finite(call, names->scale, scale);
    const mk_stack a = mk_check_stack(call, names->a, lora.a, MK_FLOATS | MK_ANY_STRIDES),
                   b = mk_check_stack(call, names->b, lora.b, MK_FLOATS | MK_ANY_STRIDES);
    const int64_t rank = a.shape[1];
    mk_check_limit(call, names->a, "ranks", rank, 1, MOEKIT_MAX_LORA_RANK);
    adapter.a = check_factor(call, names->a, &a, 2, (int64_t[]){experts, rank, inputs}, scale);
    adapter.b = check_factor(call, names->b, &b, 1, (int64_t[]){experts, outputs, rank}, scale);
    return adapter;
}

static mk_weights check_gradient(mk_call *call, const char *name, const moekit_tensor *tensor,
                                 const mk_factor *factor, int64_t experts, bool transposed) {
    if (tensor && !factor->rank)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected null without that adapter, got a tensor",
                name);
    const mk_weights like = {.format = MK_FORMAT_F32,
                             .experts = (int32_t)experts,
                             .outputs = factor->rank,
                             .inputs = factor->length};
    return mk_check_weight_gradient(call, name, tensor, &like, transposed);
}

mk_adapter_gradients mk_check_adapter_gradients(mk_call *call, const mk_adapter_names *names,
                                                const mk_adapter *adapter, int64_t experts,
                                                const moekit_tensor *a, const moekit_tensor *b) {
    mk_adapter_gradients g;
    g.a = check_gradient(call, names->grad_a, a, &adapter->a, experts, false);
    g.b = check_gradient(call, names->grad_b, b, &adapter->b, experts, true);
    return g;
}

/* An odd number of 128-byte steps, so that a factor's lines do not compete for cache sets. */
static int64_t staged_line(const mk_factor *factor, mk_type type) {
    return (mk_ceil_div(factor->length * mk_size(type), 128) | 1) * 128;
}

static int64_t projected_line(int64_t rank, mk_type type) {
    return mk_round_up(rank, MK_RANK_STEP) * mk_size(type);
}

static int64_t count_parts(const mk_factor *factor) {
    return mk_ceil_div(factor->length, MK_SLAB) * mk_round_up(factor->rank, MK_RANK_STEP);
}

void mk_add_adapter_needs(mk_needs *needs, const mk_adapter *adapter, mk_type type) {
    const int64_t rank = adapter->a.rank,
                  line = mk_max(staged_line(&adapter->a, type), staged_line(&adapter->b, type));
    needs->staged_bytes = mk_max(needs->staged_bytes, needs->experts * rank * line);
    int64_t *bytes = needs->row_bytes;
    bytes[MK_OF_INPUTS] = mk_max(bytes[MK_OF_INPUTS], projected_line(rank, type));
    if (!needs->backward) return;
    bytes[MK_OF_GRADIENTS] = bytes[MK_OF_INPUTS];
    if (needs->device.type != MOEKIT_CPU && type != MK_F32)
        bytes[MK_SLAB_SUMS] =
            mk_max(bytes[MK_SLAB_SUMS], count_parts(&adapter->b) * mk_size(MK_F32));
}

static mk_factor stage(const mk_adapter_steps *steps, const mk_factor *factor, bool is_projected) {
    const mk_type type = steps->type;
    const int64_t line = staged_line(factor, type);
    const mk_staging staging = {steps->piece,
                                *factor,
                                {steps->workspace->staged, factor->rank * line, line, mk_size(type),
                                 type, factor->rank, factor->length, 1},
                                is_projected};
    if (steps->kernels->skips_staging && steps->kernels->skips_staging(&staging)) return *factor;
    steps->kernels->stage_factor(steps->call, &staging);
    return staging.to;
}

static mk_weights as_weights(const mk_factor *staged, int32_t experts) {
    return (mk_weights){.data = staged->data,
                        .format = mk_float_format(staged->type),
                        .experts = experts,
                        .outputs = staged->rank,
                        .inputs = staged->length,
                        .expert_stride = staged->expert_stride,
                        .output_stride = staged->rank_stride,
                        .input_stride = staged->stride};
}

static mk_matrix projection_in(const mk_adapter_steps *steps, int buffer, int64_t rank) {
    return (mk_matrix){steps->workspace->buffers[buffer], steps->piece->rows, rank,
                       projected_line(rank, steps->type), steps->type};
}

static mk_matrix project(const mk_adapter_steps *steps, mk_rows source, const mk_factor *factor,
                         int buffer, const mk_weight_gradient *alongside) {
    const mk_kernels *kernels = steps->kernels;
    const mk_matrix target = projection_in(steps, buffer, factor->rank);
    if (target.rows) {
        const mk_projection p = {
            steps->piece,
            source,
            stage(steps, factor, true),
            target,
            alongside,
            mk_buffer(steps->workspace, MK_SLAB_SUMS, target.rows, count_parts(factor), MK_F32)};
        if (kernels->project && kernels->project(steps->call, &p)) return target;
        kernels->product(steps->call,
                         &(mk_product){.groups = p.groups,
                                       .source = source,
                                       .weights = as_weights(&p.factor, p.groups->experts),
                                       .target = target,
                                       .batch_invariant = steps->batch_invariant});
    }
    if (alongside) kernels->weight_gradient(steps->call, alongside);
    return target;
}

mk_matrix mk_project_inputs(const mk_adapter_steps *steps, const mk_adapter *adapter,
                            mk_rows inputs) {
    return project(steps, inputs, &adapter->a, MK_OF_INPUTS, NULL);
}

mk_matrix mk_project_gradient(const mk_adapter_steps *steps, const mk_adapter *adapter,
                              mk_rows incoming, const mk_matrix *u, const mk_weights *of_b) {
    const mk_weight_gradient sum = {steps->piece, mk_dense(u ? *u : (mk_matrix){0}), incoming,
                                    *of_b};
    return project(steps, incoming, &adapter->b, MK_OF_GRADIENTS, u ? &sum : NULL);
}

/* To move projections, each slot counts as a token with one slot. */
static mk_matrix one_to_a_row(mk_matrix slots) {
    return (mk_matrix){slots.data, slots.rows * slots.cols, 1, mk_size(slots.type), slots.type};
}

void mk_keep_projection(const mk_adapter_steps *steps, mk_matrix u, mk_places places,
                        mk_matrix kept) {
    places.rows = one_to_a_row(places.rows);
    steps->kernels->combine(steps->call,
                            &(mk_combine_args){.rows = u, .y = kept, .places = places});
}

bool mk_can_recall(const mk_adapter *adapter, mk_matrix weights) {
    return adapter->kept.data && (!weights.data || weights.stride == mk_row_bytes(&weights));
}

mk_matrix mk_recall_projection(const mk_adapter_steps *steps, const mk_adapter *adapter,
                               mk_matrix plan_rows, mk_matrix weights) {
    const mk_matrix u = projection_in(steps, MK_OF_INPUTS, adapter->a.rank);
    mk_groups piece = *steps->piece;
    piece.top_k = 1;
    steps->kernels->gather(steps->call, &(mk_gather_args){&piece, one_to_a_row(plan_rows),
                                                          adapter->kept, one_to_a_row(weights), u});
    return u;
}

mk_term mk_term_of(const mk_adapter_steps *steps, mk_matrix projection, const mk_factor *other) {
    if (!other->rank || !projection.rows) return (mk_term){0};
    mk_factor unscaled = *other;
    unscaled.scale = 1;
    return (mk_term){projection, stage(steps, &unscaled, false)};
}

void mk_sum_factor_gradient(const mk_adapter_steps *steps, mk_matrix projection, mk_rows rows,
                            const mk_weights *gradient) {
    if (gradient->data)
        steps->kernels->weight_gradient(
            steps->call,
            &(mk_weight_gradient){steps->piece, mk_dense(projection), rows, *gradient});
}
