/* The one list of cases, each with its number of seeded variations, and what their files share. */
#ifndef TESTS_CASES_H
#define TESTS_CASES_H

#include "harness.h"

// clang-format off
#define CASES(X) \
    X(route_random, 260) \
    X(route_models, 45) \
    X(route_non_finite, 1) \
    X(route_order, 1) \
    X(route_tiny_scores, 4) \
    X(route_last_expert_wins, 12) \
    X(route_score_sweep, 3) \
    X(route_backward_random, 120) \
    X(plan_random, 120) \
    X(plan_large, 8) \
    X(plan_small_examples, 1) \
    X(plan_invalid_ids, 3) \
    X(permute_random, 120) \
    X(combine_random, 120) \
    X(combine_backward_random, 80) \
    X(rows_small_examples, 1) \
    X(rows_last_of_many, 2) \
    X(rows_corrupt_plan, 4) \
    X(route_permute_random, 120) \
    X(quantize_random, 100) \
    X(quantize_every_16_bit_value, 2) \
    X(dequantize_every_code, 3) \
    X(fp8_small_examples, 1) \
    X(quantize_weights_random, 72) \
    X(dequantize_weights_random, 48) \
    X(dequantize_weights_every_code, 2) \
    X(dequantize_gguf, 36) \
    X(quantize_gguf, 24) \
    X(formats_are_listed, 1) \
    X(weights_refusals, 1) \
    X(activate_random, 160) \
    X(activate_backward_random, 120) \
    X(losses_random, 80) \
    X(losses_small_examples, 1) \
    X(drop_random, 60) \
    X(gates_random, 24) \
    X(dense_random, 40) \
    X(mask_plans_random, 40) \
    X(chunks_random, 20) \
    X(quantize_by_multiplier, 40) \
    X(faults_in_given_ids, 40) \
    X(faults_in_counts, 6) \
    X(faults_pass_the_gates, 1) \
    X(faults_reach_dense_matrices, 6) \
    X(faults_in_chunks, 6) \
    X(grouped_awkward_sizes, 60) \
    X(grouped_whole_packs, 48) \
    X(grouped_without_offsets, 48) \
    X(grouped_run_lengths, 24) \
    X(grouped_many_tiles, 12) \
    X(grouped_pieces, 12) \
    X(grouped_quantized, 72) \
    X(grouped_quantized_runs, 90) \
    X(grouped_gguf, 96) \
    X(grouped_gguf_invariant, 12) \
    X(grouped_fp8_cores, 36) \
    X(grouped_nibbles_spread_scales, 32) \
    X(grouped_long_lines, 28) \
    X(grouped_rounded_tokens, 40) \
    X(grouped_gguf_rounded_tokens, 60) \
    X(large_products_stream, 2) \
    X(grouped_every_code, 18) \
    X(grouped_batch_invariant, 18) \
    X(grouped_router_invariant, 12) \
    X(grouped_float32_router, 24) \
    X(ffn_awkward_sizes, 96) \
    X(ffn_whole_packs, 72) \
    X(ffn_one_token, 36) \
    X(ffn_long_lines, 24) \
    X(ffn_lone_token, 192) \
    X(ffn_lone_token_split, 100) \
    X(ffn_lone_token_passes, 42) \
    X(ffn_lone_token_scaled_sums, 36) \
    X(grouped_lone_token_ranges, 8) \
    X(ffn_few_tokens, 54) \
    X(ffn_gguf_few_rows, 72) \
    X(ffn_gguf_rounded_tokens, 24) \
    X(ffn_without_offsets, 12) \
    X(ffn_few_rows, 24) \
    X(ffn_run_lengths, 24) \
    X(ffn_many_tiles, 12) \
    X(ffn_long_runs, 8) \
    X(ffn_pieces, 36) \
    X(ffn_many_pieces, 2) \
    X(ffn_quantized, 72) \
    X(ffn_quantized_whole_packs, 96) \
    X(ffn_mixed_formats, 72) \
    X(ffn_mixed_batch_invariant, 12) \
    X(ffn_fp8_cores, 45) \
    X(ffn_nibbles, 70) \
    X(ffn_nibbles_in_fp8, 72) \
    X(ffn_quantized_batch_invariant, 18) \
    X(ffn_many_experts, 6) \
    X(ffn_non_finite, 24) \
    X(ffn_bad_ids, 48) \
    X(ffn_bad_offsets, 12) \
    X(ffn_empty, 12) \
    X(ffn_float16_range, 3) \
    X(ffn_batch_invariant, 24) \
    X(ffn_adapted, 150) \
    X(ffn_adapted_batch_invariant, 18) \
    X(ffn_adapted_tiles, 108) \
    X(ffn_adapted_idle_experts, 36) \
    X(ffn_adapter_refusals, 1) \
    X(ffn_halves_of_one_tensor, 2) \
    X(ffn_workspace_sizes, 1) \
    X(ffn_refusals, 1) \
    X(layer_has_its_steps_bits, 36) \
    X(layer_gradients_are_slopes, 24) \
    X(layer_refusals, 1) \
    X(grouped_refusals, 1) \
    X(grouped_bad_offsets, 6) \
    X(refusals, 1) \
    X(struct_sizes, 1) \
    X(scratchpads_have_one_holder, 1) \
    X(gpu_request_without_gpu, 1) \
    X(dlpack_layout, 1)
// clang-format on

#define DECLARE(name, variations) void name(int variation);
CASES(DECLARE)

_Noreturn void skip(const char *reason);

/* reference.c: routing and activations in float64. */
typedef struct {
    array *logits, *bias, *mask, *given_ids;
    int64_t top_k;
    moekit_route_options options;
} routing;

routing random_routing(int64_t tokens);
array *random_mask(int64_t tokens);
bool is_padding(const array *mask, int64_t token);
/* The logarithm of each expert's score, so that tiny ones survive. */
void log_scores(int score, const double *logits, int64_t experts, double *logs);
double log_sum_exp(const double *logs, int64_t count);
void reference_weights(const moekit_route_options *options, const double *logits, int64_t experts,
                       const int64_t *ids, int64_t top_k, double *weights);
void read_row(const array *a, int64_t row, double *values);
enum { ACTIVATIONS = MOEKIT_SITU + 1 };
/* Sets the limits that the activation needs, and sometimes gives the ups their own. */
void draw_limits(moekit_activate_options *options);
static inline bool is_gated(const moekit_activate_options *options) {
    return options->activation < MOEKIT_RELU2 || options->activation > MOEKIT_GELU_TANH;
}
double reference_activation(const moekit_activate_options *options, double gate, double up);
double reference_slope(const moekit_activate_options *options, double gate, double up, bool of_up);

/* test_plan.c */
typedef struct {
    array *counts, *offsets, *rows, *slots, *invalid;
    moekit_plan_tensors tensors;
} plan;

array *random_ids(int64_t tokens, int64_t top_k, int64_t experts);
moekit_plan_options random_plan_options(int64_t slots, int64_t experts);
plan plan_outputs(int64_t tokens, int64_t top_k, int64_t experts,
                  const moekit_plan_options *options);
plan make_plan(const array *ids, int64_t experts, const moekit_plan_options *options);

/* test_faults.c */
double bad_id(const array *ids, int64_t experts);
/* Of an array that may be absent. */
void expect_all_nan(const array *a);

/* test_fp8.c */
typedef struct {
    array *codes, *scales;
    bool power_of_two;
} fp8;

/* In a random scale format and layout. */
fp8 fp8_outputs(int64_t rows, int64_t scale_rows, int64_t cols);
fp8 fp8_outputs_like(fp8 model, int64_t rows);
fp8 quantized(const array *x);
/* With float32 scales that are not rounded up. */
fp8 plainly_quantized(const array *x);
double get_scale(const array *scales, int64_t row, int64_t col);

#endif
