/* The GPU's loop for a few tokens, which go without a plan. */
#include "experts.h"

/* One product's lines are `deep`. */
static problem lone_problem(int variation, int64_t top_k, int64_t deep) {
    if (!on_gpu) skip("these sizes are for the GPU's kernel");
    problem p = {.top_k = top_k,
                 .tidy = true,
                 .exact_fit = true,
                 .coding = (coding)fmin(variation % (CODINGS + 6), AS_INT4)};
    const int64_t other = p.coding ? PICK(32, 96) : PICK(8, 72, 96);
    p.inputs = chance(2) ? deep : other;
    p.outputs = deep + other - p.inputs;
    /* No expert twice: the reference takes the slots' roundings to be independent. */
    p.experts = p.top_k;
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(e, p.experts) p.counts[e] = !chance(4);
    p.counts[below(p.experts)] = 1;
    return p;
}

/* Keeping the preactivation takes the usual kernels, whose bits it must have. */
void ffn_lone_token(int variation) {
    const int64_t top_k = PICK(1, 2, 2, 5, 5, 12, 13);
    problem p = lone_problem(variation, top_k, PICK(256, 1120, 2336));
    p.invariant = true;
    const layer l = random_layer(&p, variation);
    const layer_outputs outputs[] = {run_forward(&l, chance(2) ? CAPTURED : IN_PLACE),
                                     run_forward(&l, KEEPING)};
    check_forward(&l, outputs, 2);
    expect_same_bits(outputs[0].y, outputs[1].y, "y without a preactivation");
}

/* Without batch_invariant, several warps share each long line. */
void ffn_lone_token_split(int variation) {
    const int64_t top_k = PICK(1, 2, 5);
    const problem p = lone_problem(variation, top_k, PICK(2048, 2336, 3328, 7168));
    adapts_layers = variation % 7 == 0;
    const layer l = random_layer(&p, variation);
    const layer_outputs output = run_forward(&l, chance(2) ? CAPTURED : IN_PLACE);
    check_forward(&l, &output, 1);
}

/* A few tokens go without a plan too, and may share experts. */
void ffn_few_tokens(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's kernels");
    problem p = {.top_k = PICK(1, 2, 5),
                 .tidy = true,
                 .exact_fit = true,
                 .invariant = true,
                 .coding = (coding)(variation % (AS_GGUF + 1))};
    const int64_t tokens = PICK(2, 3, 4, p.top_k > 2 ? 2 : 16);
    p.inputs = PICK(256, 544);
    p.outputs = PICK(32, 96);
    p.experts = tokens * p.top_k;
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(slot, p.experts) p.counts[below(p.experts)]++;
    const layer l = random_layer(&p, variation);
    const layer_outputs outputs[] = {run_forward(&l, chance(2) ? CAPTURED : IN_PLACE),
                                     run_forward(&l, KEEPING)};
    check_forward(&l, outputs, 2);
    expect_same_bits(outputs[0].y, outputs[1].y, "y without a preactivation");
}

/* So many outputs in one of the products that a warp makes up to eight passes, and the last fewer.
 */
void ffn_lone_token_passes(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's kernel");
    problem p = {.top_k = PICK(3, 7, 7),
                 .tidy = true,
                 .exact_fit = true,
                 .invariant = variation % 4 == 0,
                 .coding = (coding)(variation % (CODINGS + 1))};
    p.scales_sums = p.coding && p.coding <= AS_FP8_MATRIX && !p.invariant && chance(2);
    const int64_t wide = PICK(1632, 4384, 7136), other = wide < 2000 ? PICK(160, 288) : 32;
    p.inputs = chance(2) ? wide : other;
    p.outputs = wide + other - p.inputs;
    p.experts = 3 * p.top_k;
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(e, p.experts) p.counts[e] = e != variation % 30;
    const layer l = random_layer(&p, variation);
    const layer_outputs output = run_forward(&l, chance(2) ? CAPTURED : IN_PLACE);
    check_forward(&l, &output, 1);
}

void ffn_lone_token_scaled_sums(int variation) {
    const int64_t top_k = PICK(1, 2, 5, 13);
    problem p = lone_problem(variation, top_k, PICK(256, 1120, 2336));
    p.coding = (coding)(AS_TILES + variation % 3);
    p.scales_sums = true;
    p.inputs = in_blocks(p.coding, p.inputs);
    p.outputs = in_blocks(p.coding, p.outputs);
    const layer l = random_layer(&p, variation);
    const layer_outputs output = run_forward(&l, chance(2) ? CAPTURED : IN_PLACE);
    check_forward(&l, &output, 1);
}

/* Scaled sums take bfloat16 tokens through float16, whatever their range. */
void grouped_lone_token_ranges(int variation) {
    if (!on_gpu) skip("this is for the GPU's kernel");
    enum { INPUTS = 416, OUTPUTS = 40 };
    static const double TOPS[] = {0x1p120, 0x1p40, 1, 0x1p-40, 0x1p-100, INFINITY, NAN, 0};
    const double top = TOPS[variation];
    const coded *c = new_coded(AS_TILES, false, 1, OUTPUTS, INPUTS, TIGHT, false);
    fill_coded(c, 1);
    array *row = input(BF16, 1, INPUTS, TIGHT), *out = output(BF16, 1, OUTPUTS, TIGHT);
    FOR(col, INPUTS) set(row, 0, col, ldexp(isfinite(top) ? top : 1, -(int)below(40)) * normal());
    set(row, 0, below(INPUTS), top);
    const moekit_grouped_mm_options options = {sizeof options, .quantization = &c->quantization,
                                               .quantize_tokens = true};
    give_awkward_workspace(moekit_grouped_mm_workspace_size(tensor(row), tensor(c->codes), &options,
                                                            MOEKIT_FORWARD, SIZE_MAX));
    RUN(moekit_grouped_mm(tensor(row), tensor(c->codes), NULL, &options, tensor(out), &context));
    const estimates x = zeros(INPUTS), sum = zeros(1);
    read_exact(row, 0, x);
    FOR(line, OUTPUTS) {
        double weights[INPUTS];
        FOR(i, INPUTS) weights[i] = weight_of(c, 0, line, i);
        clear(sum);
        add_product(sum, x, weights);
        if (isfinite(top))
            expect_line(out, 0, line, false, sum, "out", __FILE__, __LINE__);
        else
            REQUIRE(isnan(sum.values[0]) ? isnan(get(out, 0, line))
                                         : get(out, 0, line) == sum.values[0]);
    }
}
