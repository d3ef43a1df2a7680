/* Hopper's loop for 4-bit weights, at the edges of its blocks of 256 outputs, its stages of 256
 * inputs and its runs. */
#include "experts.h"

static problem nibble_problem(coding how, int64_t least_inputs) {
    if (!on_gpu) skip("these sizes are for the GPU's tiles");
    problem p = {.experts = PICK(1, 3, 9), .tidy = true, .nibbles = true, .coding = how};
    const int64_t deep = PICK(256, 384, 544, 1152, 1280, 1312),
                  other = PICK(least_inputs, 160, 288);
    p.inputs = chance(2) ? deep : other;
    p.outputs = deep + other - p.inputs;
    p.top_k = PICK(0, 1, 2, 4);
    p.counts = stepped_counts(p.experts, PICK(8, 24, 64, p.experts > 3 ? 136 : 272));
    p.in_pieces = p.experts > 1 && chance(6);
    p.non_finite = p.experts > 1 && chance(5);
    return p;
}

void ffn_nibbles(int variation) {
    adapts_layers = variation % 7 == 0;
    check_layer(nibble_problem((coding)fmin(AS_MXFP4 + variation % 5, AS_INT4), 32), variation);
}

void ffn_nibbles_in_fp8(int variation) {
    problem p = nibble_problem(variation % 3 ? AS_MXFP4 : AS_INT4, 128);
    p.quantizes = true;
    p.counts[0] += 48; /* a few tokens are not rounded */
    check_layer(p, variation);
}

/* Scales that rise or fall along a line, some too large for a decoder's shortcut, and one NaN.
 * Floats may also be negative or 0. */
static void spread_scales(const coded *c, int64_t sick_line) {
    const int64_t groups = c->scales->cols;
    FOR(line, c->lines) {
        const int64_t top = PICK(-9, -9, -9, 4), rises = chance(2);
        FOR(group, groups) {
            const int64_t exponent = top - 12 * (rises ? groups - 1 - group : group) / groups;
            const double factor = 1.25 * (double)PICK(1, 1, 1, -1, 0);
            set(c->scales, line, group,
                c->scales->type == U8 ? (double)(127 + exponent) : ldexp(factor, (int)exponent));
        }
    }
    set(c->scales, sick_line, below(groups), c->scales->type == U8 ? 255 : NAN);
}

/* Each row meets one group, so a small group is not hidden by a large one. */
void grouped_nibbles_spread_scales(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's tiles");
    const problem p = {.experts = 1,
                       .inputs = PICK(640, 1408),
                       .outputs = 528,
                       .tidy = true,
                       .nibbles = true,
                       .quantizes = variation % 2 == 0,
                       .coding = variation % 4 < 2 ? AS_INT4 : AS_MXFP4};
    const style s = begin_problem(&p, variation);
    const coded *c = random_matrices(&s, s.element, 1, p.outputs, p.inputs).coded;
    const int64_t count = p.inputs / 32, sick_line = below(p.outputs);
    spread_scales(c, sick_line);
    array *rows = input(s.element, count, p.inputs, TIGHT),
          *out = output(s.element, count, p.outputs, TIGHT);
    FOR(row, count)
        FOR(col, p.inputs) set(rows, row, col, col / 32 == row ? normal() : 0);
    const moekit_grouped_mm_options options = {sizeof options, .quantization = &c->quantization,
                                               .quantize_tokens = p.quantizes};
    give_awkward_workspace(moekit_grouped_mm_workspace_size(tensor(rows), tensor(c->codes),
                                                            &options, MOEKIT_FORWARD, SIZE_MAX));
    RUN(moekit_grouped_mm(tensor(rows), tensor(c->codes), NULL, &options, tensor(out), &context));
    expect_kernels(&p, &s, false, true);
    const estimates x = zeros(p.inputs), sum = zeros(1);
    FOR(row, count) {
        read_exact(rows, row, x);
        if (s.in_fp8) round_row_to_fp8(x);
        FOR(line, p.outputs) {
            double weights[32];
            FOR(i, 32) {
                const double weight = weight_of(c, 0, line, 32 * row + i);
                weights[i] = s.in_fp8 ? weight : round_to(s.element, weight);
            }
            clear(sum);
            add_product(sum, part_of(x, 32 * row, 32), weights);
            if (line == sick_line)
                REQUIRE(isnan(get(out, row, line)));
            else
                expect_line(out, row, line, false, sum, "out", __FILE__, __LINE__);
        }
    }
}
