/* The layers of test_ffn.c once more, with adapters, which so meet every main loop and format. */
#include "experts.h"

typedef void (*layer_case)(int variation);

/* A case's own variations come round at a pace that is prime to their cycles. */
static void adapt(const layer_case *cases, int64_t count, int variation) {
    adapts_layers = true;
    cases[variation % count]((int)(variation / count * 5 + variation % count));
}

void ffn_adapted(int variation) {
    static const layer_case CASES[] = {ffn_awkward_sizes,
                                       ffn_whole_packs,
                                       ffn_one_token,
                                       ffn_without_offsets,
                                       ffn_pieces,
                                       ffn_quantized,
                                       ffn_quantized_whole_packs,
                                       ffn_mixed_formats,
                                       ffn_non_finite,
                                       ffn_empty};
    adapt(CASES, LENGTH(CASES), variation);
}

void ffn_adapted_batch_invariant(int variation) {
    static const layer_case CASES[] = {ffn_batch_invariant, ffn_quantized_batch_invariant,
                                       ffn_mixed_batch_invariant};
    adapt(CASES, LENGTH(CASES), variation);
}

void ffn_adapted_tiles(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's kernels");
    static const layer_case CASES[] = {ffn_lone_token,   ffn_few_tokens, ffn_gguf_few_rows,
                                       ffn_run_lengths,  ffn_many_tiles, ffn_long_runs,
                                       ffn_many_experts, ffn_few_rows,   ffn_bad_ids};
    adapt(CASES, LENGTH(CASES), variation);
}

/* As in decoding, most experts have no rows. */
void ffn_adapted_idle_experts(int variation) {
    adapts_layers = true;
    problem p = {.experts = PICK(4, 21, 70), .inputs = PICK(16, 37), .outputs = PICK(8, 50)};
    p.top_k = PICK(0, 1);
    p.counts = scratch(p.experts, sizeof *p.counts);
    const int64_t rows = 1 + below(p.experts / 4);
    FOR(row, rows) p.counts[below(p.experts)]++;
    check_layer(p, variation);
}

void ffn_adapter_refusals(int variation) {
    (void)variation;
    const array *x = input(F32, 3, 4, TIGHT), *ids = input(I32, 3, 1, TIGHT),
                *gate_up = as_stack(input(F32, 2 * 10, 4, TIGHT), 2),
                *down = as_stack(input(F32, 2 * 4, 5, TIGHT), 2),
                *a = as_stack(input(F32, 2 * 3, 4, TIGHT), 2),
                *b = as_stack(input(F32, 2 * 10, 3, TIGHT), 2),
                *integers = as_stack(input(I32, 2 * 3, 4, TIGHT), 2),
                *wide = as_stack(input(F32, 2 * (MOEKIT_MAX_LORA_RANK + 1), 4, TIGHT), 2),
                *kept = input(F32, 3, 10, TIGHT), *y = output(F32, 3, 4, TIGHT);
    give_workspace(1 << 20);
#define LORA(...) OPTIONS(moekit_lora, __VA_ARGS__)
#define FORWARD(...)                                                                               \
    moekit_expert_ffn(tensor(x), tensor(ids), NULL, tensor(gate_up), tensor(down),                 \
                      OPTIONS(moekit_ffn_options, __VA_ARGS__), tensor(y), &context)
    const moekit_lora *fitting = LORA(.a = tensor(a), .b = tensor(b), .scale = 1);
    REFUSED(FORWARD(.down_lora = fitting), MOEKIT_ERROR_VALUE,
            "down_lora's a: expected shape [2, 3, 5], got [2, 3, 4]");
    REFUSED(FORWARD(.gate_up_lora = LORA(.a = tensor(a), .b = tensor(a))), MOEKIT_ERROR_VALUE,
            "gate_up_lora's b: expected shape [2, 10, 3], got [2, 3, 4]");
    REFUSED(FORWARD(.gate_up_lora = LORA(.a = tensor(a))), MOEKIT_ERROR_VALUE,
            "gate_up_lora's b: expected a tensor");
    REFUSED(FORWARD(.gate_up_lora = LORA(.a = tensor(integers), .b = tensor(b))),
            MOEKIT_ERROR_DTYPE, "gate_up_lora's a");
    REFUSED(FORWARD(.gate_up_lora = LORA(.a = tensor(wide), .b = tensor(b))), MOEKIT_ERROR_LIMIT,
            "gate_up_lora's a");
    REFUSED(FORWARD(.gate_up_lora = LORA(.a = tensor(a), .b = tensor(b), .scale = NAN)),
            MOEKIT_ERROR_VALUE, "gate_up_lora's scale");
#define BACKWARD(...)                                                                              \
    moekit_expert_ffn_backward(                                                                    \
        tensor(x), tensor(x), tensor(ids), NULL, tensor(gate_up), tensor(down),                    \
        OPTIONS(moekit_ffn_options, .gate_up_lora = fitting, .preactivation = tensor(kept)),       \
        OPTIONS(moekit_ffn_gradients, __VA_ARGS__), &context)
    REFUSED(BACKWARD(.down_a = tensor(a)), MOEKIT_ERROR_VALUE,
            "gradients.down_a: expected null without that adapter");
    REFUSED(BACKWARD(.gate_up_b = tensor(b)), MOEKIT_ERROR_VALUE, "overlap");
}
