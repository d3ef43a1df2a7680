/* Checks of a layer's inputs, and the workspace that it needs. */
#include <inttypes.h>

#include "cache/visit.h"
#include "ops/ffn.h"

static void refuse_option(mk_call *call, const char *name, bool given, const char *reason) {
    if (given) mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none %s, got one", name, reason);
}

static const mk_matrix_names GATE_UP = MK_MATRIX_NAMES("gate_up", "gate_up's "),
                             UP = MK_MATRIX_NAMES("up", "up's "),
                             DOWN = MK_MATRIX_NAMES("down", "down's ");

static void check_up(mk_call *call, mk_layer *layer) {
    const moekit_ffn_options *o = &layer->options;
    const mk_weights *gate = &layer->gate_up, *up = &layer->up;
    const mk_quantization q = mk_read_quantization(call, &UP, o->up_quantization, o->up_scales);
    refuse_option(call, "up's scales", mk_is_packed(q.format) && !o->up, "without up");
    if (!o->up) return;
    refuse_option(call, "up", !layer->recipe.gated, "with an ungated activation");
    refuse_option(call, "up", layer->recipe.interleaved, "with an interleaved gate_up");
    const bool is_packed = mk_is_packed(gate->format);
    if (mk_is_packed(q.format) != is_packed)
        mk_fail(call, MOEKIT_ERROR_VALUE, "up: expected %s, as gate_up has, got %s",
                is_packed ? "codes" : "floats", is_packed ? "floats" : "codes");
    if (!is_packed) mk_check_dtype(call, "up", o->up->dtype, MK_TYPE(mk_traits(gate->format).code));
    layer->up = mk_check_weights(call, o->up, layer->x.type, &q, o->transposed);
    mk_check_weights_shape(call, "up", up, o->transposed, gate->experts, gate->outputs,
                           gate->inputs);
    mk_check_quantization(call, &q, &layer->up, NULL);
    if (up->by_outputs != gate->by_outputs)
        mk_fail(call, MOEKIT_ERROR_LAYOUT,
                "up: expected dimension %d to be contiguous, as in gate_up, got the other",
                gate->by_outputs == (o->transposed != 0) ? 2 : 1);
}

static void check_experts(mk_call *call, mk_layer *layer, const moekit_tensor *gate_up,
                          const moekit_tensor *down) {
    const moekit_ffn_options *o = &layer->options;
    moekit_activate_options activation;
    mk_read_struct(call, "activation", o->activation, &activation, sizeof activation);
    if (activation.weights || activation.scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "activation: expected no weights or scales");
    layer->recipe = mk_check_activation(call, &activation);
    const mk_type type = layer->x.type;
    const mk_quantization first = mk_read_quantization(call, &GATE_UP, o->gate_up_quantization,
                                                       o->gate_up_scales),
                          second = mk_read_quantization(call, &DOWN, o->down_quantization,
                                                        o->down_scales);
    const moekit_device device = call->device;
    const char *first_tensor = call->first_tensor;
    if (o->cache) call->device = (moekit_device){0}; /* its matrices are elsewhere */
    layer->gate_up = mk_check_weights(call, gate_up, type, &first, o->transposed);
    layer->down = mk_check_weights(call, down, type, &second, o->transposed);
    const int64_t experts = layer->gate_up.experts, hidden = layer->x.cols,
                  width = layer->down.inputs;
    layer->outputs = layer->recipe.gated ? 2 * width : width;
    mk_check_weights_shape(call, "down", &layer->down, o->transposed, experts, hidden, width);
    mk_check_weights_shape(call, "gate_up", &layer->gate_up, o->transposed, experts,
                           o->up ? width : layer->outputs, hidden);
    const bool ups_follow = layer->recipe.gated && !layer->recipe.interleaved && !o->up;
    mk_check_quantization(call, &first, &layer->gate_up, ups_follow ? &layer->up : NULL);
    mk_check_quantization(call, &second, &layer->down, NULL);
    check_up(call, layer);
    call->device = device;
    call->first_tensor = first_tensor;
    layer->gate_up_bias = mk_check_matrix(call, "gate_up_bias", o->gate_up_bias,
                                          MK_FLOATS | MK_OPTIONAL, experts, layer->outputs);
    layer->down_bias =
        mk_check_matrix(call, "down_bias", o->down_bias, MK_FLOATS | MK_OPTIONAL, experts, hidden);
    layer->gate_up_lora =
        mk_check_adapter(call, &MK_GATE_UP_LORA, o->gate_up_lora, experts, layer->outputs, hidden);
    layer->down_lora = mk_check_adapter(call, &MK_DOWN_LORA, o->down_lora, experts, hidden, width);
}

static void check_preactivation(mk_call *call, mk_layer *layer, moekit_direction direction) {
    const unsigned use = direction == MOEKIT_FORWARD ? MK_OUTPUT | MK_OPTIONAL : 0;
    const moekit_tensor *given = layer->options.preactivation;
    const int64_t outputs = layer->outputs, first = layer->gate_up_lora.a.rank,
                  second = layer->down_lora.a.rank;
    const bool keeps_more = layer->top_k && given && given->ndim == 2 && given->shape &&
                            given->shape[1] == outputs + first + second;
    const mk_matrix whole =
        mk_check_matrix(call, "preactivation", given, MK_TYPE(layer->x.type) | use, layer->rows,
                        outputs + (keeps_more ? first + second : 0));
    layer->preactivation = mk_some_columns(whole, 0, outputs);
    if (keeps_more && first) layer->gate_up_lora.kept = mk_some_columns(whole, outputs, first);
    if (keeps_more && second)
        layer->down_lora.kept = mk_some_columns(whole, outputs + first, second);
}

static void check_map(mk_call *call, mk_layer *layer) {
    const int64_t experts = layer->down.experts;
    layer->expert_map =
        mk_check_vector(call, "expert_map", layer->options.expert_map, MK_INTS, MK_ANY);
    mk_check_limit(call, "expert_map", "entries", layer->expert_map.cols, 1, MK_MOST_COLUMNS);
    if (call->device.type != MOEKIT_CPU) return;
    for (int64_t id = 0; id < layer->expert_map.cols && !call->status; id++) {
        const int64_t local = mk_get_int(&layer->expert_map, 0, id);
        if (mk_expert(local, experts) == MK_INVALID_EXPERT)
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "expert_map: expected ids from -1 to %" PRId64 ", got %" PRId64
                    " at index %" PRId64,
                    experts, local, id);
    }
}

static void begin_layer(mk_call *call, mk_layer *layer, const moekit_ffn_options *options) {
    *layer = (mk_layer){0};
    mk_read_struct(call, "options", options, &layer->options, sizeof layer->options);
}

static void check_tokens(mk_call *call, mk_layer *layer, const moekit_tensor *x,
                         const moekit_tensor *ids) {
    refuse_option(call, "row_scales", layer->options.row_scales, "with tokens");
    layer->x = mk_check_matrix(call, "x", x, MK_FLOATS | MK_IN_PLACE, MK_ANY, MK_ANY);
    layer->ids = mk_check_matrix(call, "ids", ids, MK_INTS, layer->x.rows, MK_ANY);
    mk_check_slots(call, "ids", layer->x.rows, layer->ids.cols);
    layer->top_k = layer->ids.cols;
    layer->rows = layer->ids.rows * layer->top_k;
}

static void check_rows(mk_call *call, mk_layer *layer, const moekit_tensor *rows) {
    const moekit_ffn_options *o = &layer->options;
    refuse_option(call, "shared", o->shared, "with grouped rows");
    refuse_option(call, "cache", o->cache, "with grouped rows");
    refuse_option(call, "expert_map", o->expert_map, "with grouped rows");
    if (o->weights_on_input)
        mk_fail(call, MOEKIT_ERROR_VALUE, "weights_on_input: expected 0 with grouped rows, got %d",
                o->weights_on_input);
    layer->x = mk_check_grouped_rows(call, rows, MK_IN_PLACE, o->row_scales, &layer->coded);
    layer->rows = layer->x.rows;
}

void mk_check_routed_layer(mk_call *call, mk_layer *layer, const moekit_tensor *x,
                           const moekit_tensor *ids, const moekit_tensor *weights,
                           const moekit_tensor *gate_up, const moekit_tensor *down,
                           const moekit_ffn_options *options, moekit_direction direction) {
    begin_layer(call, layer, options);
    check_tokens(call, layer, x, ids);
    layer->weights = mk_check_matrix(call, "weights", weights, MK_FLOATS | MK_OPTIONAL,
                                     layer->x.rows, layer->top_k);
    check_experts(call, layer, gate_up, down);
    check_preactivation(call, layer, direction);
    const bool mapped = layer->options.expert_map;
    if (mapped) check_map(call, layer);
    mk_check_ids(call, "ids", &layer->ids, mapped ? layer->expert_map.cols : layer->down.experts);
    mk_check_cached_layer(call, layer, gate_up, down);
}

void mk_check_grouped_layer(mk_call *call, mk_layer *layer, const moekit_tensor *rows,
                            const moekit_tensor *offsets, const moekit_tensor *gate_up,
                            const moekit_tensor *down, const moekit_ffn_options *options,
                            const moekit_tensor *results, moekit_direction direction) {
    begin_layer(call, layer, options);
    layer->coded.results = results;
    layer->coded.name = direction == MOEKIT_FORWARD ? "out" : "grad_out";
    check_rows(call, layer, rows);
    check_experts(call, layer, gate_up, down);
    check_preactivation(call, layer, direction);
    layer->offsets = mk_check_offsets(call, offsets, layer->down.experts);
}

static mk_needs needs_of(moekit_device device, const mk_layer *layer, moekit_direction direction) {
    const int64_t size = mk_size(layer->x.type), hidden = layer->x.cols, width = layer->down.inputs;
    /* Grouped rows have their results, and their gradients, in the caller's tensors, so they need
     * this buffer only to be decoded or quantised into. */
    const bool casts = layer->coded.given ||
                       (direction == MOEKIT_FORWARD &&
                        mk_may_code_rows(device, layer->options.quantize_tokens, &layer->gate_up));
    const int64_t token_bytes = layer->top_k || casts ? hidden * size : 0;
    mk_needs needs = {.device = device,
                      .backward = direction == MOEKIT_BACKWARD,
                      .experts = layer->down.experts,
                      .rows = layer->rows,
                      .top_k = layer->top_k};
    needs.longest_row = mk_max(hidden, needs.backward ? layer->outputs : width);
    if (needs.backward) {
        needs.carry_bytes = mk_carry_bytes(&layer->gate_up) + mk_carry_bytes(&layer->up) +
                            mk_carry_bytes(&layer->down);
        needs.row_bytes[MK_GRAD_PREACTIVATION] = layer->outputs * size;
        needs.row_bytes[MK_WEIGHTED] = width * size;
        needs.row_bytes[MK_TRANSIENT] = token_bytes;
        needs.row_bytes[MK_DOTS] =
            layer->top_k ? mk_ceil_div(width, MK_DOT_COLUMNS) * mk_size(MK_F32) : 0;
    } else {
        needs.row_bytes[MK_ACTIVATED] = width * size;
        needs.row_bytes[MK_RESULTS] = token_bytes;
    }
    mk_add_adapter_needs(&needs, &layer->gate_up_lora, layer->x.type);
    mk_add_adapter_needs(&needs, &layer->down_lora, layer->x.type);
    return needs;
}

mk_workspace mk_take_layer_workspace(mk_call *call, const mk_layer *layer,
                                     moekit_direction direction) {
    if (call->status) return (mk_workspace){0};
    const mk_needs needs = needs_of(call->device, layer, direction);
    return mk_take_workspace(call, &needs);
}

size_t moekit_ffn_workspace_size(const moekit_tensor *x, const moekit_tensor *ids,
                                 const moekit_tensor *gate_up, const moekit_tensor *down,
                                 const moekit_ffn_options *options, moekit_direction direction,
                                 size_t budget) {
    mk_call call;
    mk_begin(&call, NULL);
    call.shapes_only = true;
    mk_check_range(&call, "direction", direction, MOEKIT_FORWARD, MOEKIT_BACKWARD);
    mk_layer layer;
    begin_layer(&call, &layer, options);
    if (ids) {
        check_tokens(&call, &layer, x, ids);
    } else {
        check_rows(&call, &layer, x);
    }
    check_experts(&call, &layer, gate_up, down);
    if (call.status) return 0;
    const mk_needs needs = needs_of(call.device, &layer, direction);
    return mk_workspace_size(&needs, budget);
}

size_t moekit_expert_ffn_workspace_size(moekit_device device, moekit_dtype dtype, int64_t tokens,
                                        int64_t top_k, int64_t num_experts, int64_t hidden,
                                        int64_t width) {
    /* Sizes past the limits need none, as they are refused. */
    if (tokens < 1 || top_k < 1 || top_k > MOEKIT_MAX_TOP_K || tokens > MOEKIT_MAX_ROWS / top_k ||
        num_experts < 1 || num_experts > MOEKIT_MAX_EXPERTS || hidden < 1 ||
        hidden > MK_MOST_COLUMNS || width < 1 || width > MK_MOST_COLUMNS)
        return 0;
    const mk_layer layer = {.x = {.cols = hidden, .type = dtype.bits == 32 ? MK_F32 : MK_BF16},
                            .down = {.experts = (int32_t)num_experts, .inputs = (int32_t)width},
                            .rows = tokens * top_k,
                            .top_k = top_k};
    const mk_needs needs = needs_of(mk_plain_device(device), &layer, MOEKIT_FORWARD);
    return mk_workspace_size(&needs, SIZE_MAX);
}
