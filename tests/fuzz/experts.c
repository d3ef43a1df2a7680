/* The experts' products, forward and backward. */
#include "operations.h"

typedef struct {
    type element;
    bool transposed;
    int64_t format; /* of a quantization, or -1 to go without one */
    moekit_format listed;
} form;

static form any_packed(bool transposed) {
    int64_t formats = 0;
    while (moekit_format_at(formats).name) formats++;
    const moekit_format listed = moekit_format_at(below(formats));
    return (form){listed.format == MOEKIT_FP8 ? E4M3 : U8, transposed, listed.format, listed};
}

static int64_t some_blocks(form f, int64_t count) {
    return f.listed.block_weights > 32 ? f.listed.block_weights : 32 * count;
}

static form any_form(void) {
    if (below(3) == 0) {
        const form f = any_packed(below(4) == 0);
        if (below(8)) H = some_blocks(f, 1 + H % 3);
        return f;
    }
    const type element = below(3) == 0 ? E4M3 : F == F32 ? (type)below(3) : F;
    return (form){element, below(2), -1, {.block_weights = 1, .block_bytes = 1}};
}

static int64_t any_width(form f, int64_t bound) {
    return f.element == U8 && below(8) ? some_blocks(f, 1) : 1 + below(bound);
}

static const moekit_tensor *matrices(form f, int64_t outputs, int64_t inputs) {
    return stack(f.element, E, f.transposed ? inputs : outputs,
                 (f.transposed ? outputs : inputs) * f.listed.block_bytes / f.listed.block_weights);
}

static const moekit_tensor *scales_of(form f, int64_t outputs, int64_t inputs) {
    if (f.element != E4M3 || (f.format >= 0 && below(64))) return NULL;
    return scales(E * blocks(f.transposed ? inputs : outputs), f.transposed ? outputs : inputs);
}

static const moekit_quantization *quantization(moekit_quantization *q, form f, int64_t outputs,
                                               int64_t inputs) {
    if (f.format < 0) return NULL;
    const int64_t lines = f.transposed ? inputs : outputs, length = inputs + outputs - lines;
    const bool is_fp8 = f.format == MOEKIT_FP8, is_int4 = f.format == MOEKIT_INT4,
               is_nvfp4 = f.format == MOEKIT_NVFP4;
    const int64_t bands = is_fp8 && below(2) ? 1 + below(2) : lines,
                  groups = is_nvfp4                          ? length / 16
                           : (is_fp8 || is_int4) && below(2) ? 1
                                                             : length / 32;
    const type element = is_nvfp4 ? E4M3 : is_int4 || (is_fp8 && below(2)) ? (type)below(3) : U8;
    *q = *OPTIONS(moekit_quantization, number(f.format),
                  f.listed.has_scales || !below(64) ? stack(element, E, bands, groups) : NULL,
                  is_nvfp4 || !below(64) ? MAYBE(matrix(F32, E, 1 + !below(3))) : NULL,
                  is_int4 || !below(64) ? MAYBE(stack(U8, E, bands, groups)) : NULL,
                  number(below(3) - 1));
    return q;
}

static const moekit_tensor *gradient(form f, int64_t outputs, int64_t inputs) {
    return below(8) < (f.element == E4M3 || f.element == U8 ? 1 : 6) ? matrices(f, outputs, inputs)
                                                                     : NULL;
}

static const moekit_lora *adapter(moekit_lora *lora, int64_t rank, int64_t outputs,
                                  int64_t inputs) {
    if (below(2)) return NULL;
    *lora = *OPTIONS(moekit_lora, stack(F32, E, rank, inputs), stack(F, E, outputs, rank), 2);
    return lora;
}

static size_t budget(void) { return below(2) ? SIZE_MAX : (size_t)number(below(256) << 8); }

/* Now and then a batch has enough rows for pieces, and then short ones. */
static void stretch_batch(void) {
    if (below(8)) return;
    T = 260 + 2 * below(128);
    H %= 10;
}

moekit_status layer(void) {
    stretch_batch();
    const moekit_activate_options a = activation();
    const form f = any_form();
    const bool routed = below(3), backward = below(2), gated = is_gated(&a),
               apart = below(8) < (gated && !a.interleaved ? 4 : 1),
               of_tokens = routed || !below(16);
    const int64_t width = any_width(f, T > 256 ? 4 : 20), outputs = gated ? 2 * width : width,
                  first = apart ? width : outputs, rows = routed ? T * K : T;
    const bool coded_rows = !below(routed ? 64 : 3);
    const form of_up = f.format >= 0 && !below(3) ? any_packed(f.transposed) : f;
    moekit_quantization q[3];
    moekit_lora adapters[2];
    const int64_t rank = 1 + below(20);
    const moekit_ffn_options o = *OPTIONS(
        moekit_ffn_options, &a, MAYBE(matrix(F, E, outputs)), MAYBE(matrix(F32, E, H)),
        scales_of(f, first, H), scales_of(f, H, width), of_tokens ? MAYBE(matrix(F, T, H)) : NULL,
        backward || below(2) ? matrix(F, rows, outputs + (below(4) ? 0 : 2 * rank)) : NULL,
        f.transposed, apart ? matrices(of_up, width, H) : NULL,
        apart ? scales_of(of_up, width, H) : NULL,
        of_tokens ? MAYBE(indices(1, E + below(3), E, true)) : NULL, of_tokens ? CHOICE(2) : 0,
        CHOICE(2), quantization(&q[0], f, first, H),
        apart ? quantization(&q[1], of_up, width, H) : NULL, quantization(&q[2], f, H, width),
        coded_rows ? scales(T, H) : NULL, CHOICE(2), adapter(&adapters[0], rank, outputs, H),
        adapter(&adapters[1], rank, H, width));
    const moekit_tensor *x = matrix(coded_rows ? E4M3 : F, T, H),
                        *ids = routed ? indices(T, K, E, true) : NULL,
                        *bounds = routed ? NULL : offsets(E, T),
                        *weights = MAYBE(matrix(F32, T, K)), *gate_up = matrices(f, first, H),
                        *down = matrices(f, H, width), *y = below(4) ? matrix(F, T, H) : x;
    const size_t bytes =
        below(8) ? moekit_ffn_workspace_size(x, ids, gate_up, down, &o,
                                             (moekit_direction)number(backward), budget())
                 : moekit_expert_ffn_workspace_size((moekit_device){MOEKIT_CPU, 0}, dtype_of(F),
                                                    number(T), number(K), number(E), number(H),
                                                    number(width));
    if (!backward)
        return routed
                   ? moekit_expert_ffn(x, ids, weights, gate_up, down, &o, y, context_with(bytes))
                   : moekit_experts(x, bounds, gate_up, down, &o, y, context_with(bytes));
    const moekit_ffn_gradients g = *OPTIONS(
        moekit_ffn_gradients, MAYBE(matrix(F, T, H)), of_tokens ? MAYBE(matrix(F32, T, K)) : NULL,
        gradient(f, first, H), apart ? gradient(f, width, H) : NULL, gradient(f, H, width),
        MAYBE(matrix(F32, E, outputs)), MAYBE(matrix(F32, E, H)),
        .gate_up_b = o.gate_up_lora ? MAYBE(stack(F32, E, outputs, rank)) : NULL,
        .down_a = o.down_lora ? MAYBE(stack(F32, E, rank, width)) : NULL);
    return routed
               ? moekit_expert_ffn_backward(y, x, ids, weights, gate_up, down, &o, &g,
                                            context_with(bytes))
               : moekit_experts_backward(y, x, bounds, gate_up, down, &o, &g, context_with(bytes));
}

moekit_status whole_layer(void) {
    const bool backward = below(2), keeps = backward || below(2);
    const int64_t width = 1 + below(8), wide = below(2);
    const moekit_ffn_options of_experts = *OPTIONS(moekit_ffn_options,
                                                   .preactivation =
                                                       keeps ? matrix(F, T * K, 2 * width) : NULL),
                             of_shared = *OPTIONS(moekit_ffn_options,
                                                  .preactivation = keeps ? matrix(F, T, 6) : NULL);
    const moekit_shared_expert shared =
        *OPTIONS(moekit_shared_expert, stack(F, 1, 6, H), stack(F, 1, H, 3), &of_shared,
                 MAYBE(matrix(F, 1, H)));
    const moekit_layer_options o =
        *OPTIONS(moekit_layer_options, NULL, &of_experts, MAYBE(&shared), MAYBE(vector(F32, E)),
                 keeps ? matrix(wide ? F32 : F, T, E) : NULL,
                 keeps ? indices(T, K, E, false) : NULL, keeps ? matrix(F32, T, K) : NULL, wide);
    const moekit_tensor *x = matrix(F, T, H), *router = matrix(F, E, H), *y = matrix(F, T, H),
                        *gate_up = stack(F, E, 2 * width, H), *down = stack(F, E, H, width);
    const int64_t top_k = number(K);
    const size_t bytes = moekit_layer_workspace_size(x, router, gate_up, down, top_k, &o,
                                                     (moekit_direction)number(backward), budget());
    if (!backward) return moekit_layer(x, router, gate_up, down, top_k, &o, y, context_with(bytes));
    const moekit_ffn_gradients to_experts =
                                   *OPTIONS(moekit_ffn_gradients, .down = stack(F, E, H, width)),
                               to_shared =
                                   *OPTIONS(moekit_ffn_gradients, .gate_up = stack(F, 1, 6, H));
    const moekit_layer_gradients g =
        *OPTIONS(moekit_layer_gradients, MAYBE(matrix(F, T, H)), MAYBE(matrix(F, E, H)),
                 o.shared_expert && shared.gate ? matrix(F, 1, H) : NULL, MAYBE(vector(F32, E)),
                 MAYBE(&to_experts), o.shared_expert ? &to_shared : NULL);
    return moekit_layer_backward(y, MAYBE(matrix(wide ? F32 : F, T, E)), x, router, gate_up, down,
                                 top_k, &o, &g, context_with(bytes));
}

moekit_status grouped_mm(void) {
    stretch_batch();
    const form f = any_form();
    const bool backward = below(2);
    const int64_t outputs = below(16) ? any_width(f, T > 256 ? 10 : 140) : 0;
    const bool coded_rows = !below(4);
    moekit_quantization q;
    const moekit_grouped_mm_options o =
        *OPTIONS(moekit_grouped_mm_options, MAYBE(matrix(F, E, outputs)), scales_of(f, outputs, H),
                 f.transposed, CHOICE(2), quantization(&q, f, outputs, H),
                 coded_rows ? scales(T, H) : NULL, CHOICE(2));
    const moekit_tensor *rows = matrix(coded_rows ? E4M3 : F, T, H), *w = matrices(f, outputs, H),
                        *bounds = offsets(E, T), *out = matrix(F, T, outputs);
    const size_t bytes =
        moekit_grouped_mm_workspace_size(rows, w, &o, (moekit_direction)number(backward), budget());
    if (!backward) return moekit_grouped_mm(rows, w, bounds, &o, out, context_with(bytes));
    return moekit_grouped_mm_backward(out, rows, w, bounds, &o, MAYBE(matrix(F, T, H)),
                                      gradient(f, outputs, H), MAYBE(matrix(F32, E, outputs)),
                                      context_with(bytes));
}

moekit_status cast_weights(void) {
    const int64_t lines = below(12);
    const form f = any_packed(false);
    if (below(4)) H = some_blocks(f, H / 32);
    moekit_quantization made;
    const moekit_quantization *q = quantization(&made, f, lines, H);
    const moekit_tensor *values = stack(F, E, lines, H), *codes = matrices(f, lines, H);
    return below(2) ? moekit_quantize_weights(values, codes, q, context_with(0))
                    : moekit_dequantize_weights(codes, q, values, context_with(0));
}
