/* expert_ffn and experts, forward and backward. The GPU gets sizes at the edges of its tiles: 128
 * outputs by up to 256 rows, in stages of 64 inputs. The CPU, which runs each case four times, gets
 * smaller ones at the edges of its own. */
#include "experts.h"

static int64_t any_top_k(void) { return PICK(0, 0, 1, 2, 3, 4); }

static void expect_same_gradients(const layer_gradients *a, const layer_gradients *b) {
    expect_same_bits(a->x, b->x, "repeated gradients.x");
    expect_same_bits(a->weights, b->weights, "repeated gradients.weights");
    expect_same_bits(a->gate_up_bias, b->gate_up_bias, "repeated gradients.gate_up_bias");
    expect_same_bits(a->down_bias, b->down_bias, "repeated gradients.down_bias");
    const matrices *pairs[][2] = {
        {&a->gate_up, &b->gate_up}, {&a->up, &b->up}, {&a->down, &b->down}};
    FOR(i, LENGTH(pairs))
        if (pairs[i][0]->turned == pairs[i][1]->turned)
            expect_same_bits(pairs[i][0]->values, pairs[i][1]->values,
                             "repeated matrices' gradient");
}

void check_layer(problem p, int variation) {
    p.invariant = chance(p.in_pieces ? 2 : 4) && !p.quantizes;
    const layer l = random_layer(&p, variation);
    const unsigned pieces = p.in_pieces ? IN_PIECES : 0;
    layer_outputs outputs[3];
    outputs[0] = run_forward(&l, KEEPING | pieces);
    outputs[1] = run_forward(&l, pieces | (chance(2) ? IN_PLACE : 0));
    use_one_thread(true);
    outputs[2] = run_forward(&l, KEEPING | CAPTURED);
    use_one_thread(false);
    check_forward(&l, outputs, 3);
    const bool invariant = p.invariant || !(on_gpu || has_tiles);
    if (invariant) expect_same_bits(outputs[1].y, outputs[2].y, "y without a preactivation");
    if (invariant || !pieces) {
        expect_same_bits(outputs[0].y, outputs[2].y, "repeated y");
        expect_same_bits(outputs[0].preactivation, outputs[2].preactivation,
                         "repeated preactivation");
    }

    array *kept = outputs[0].preactivation;
    int64_t used = l.ids ? 0 : first_row_of(l.offsets, p.experts, l.rows);
    FOR(token, l.x->rows)
        FOR(slot, p.top_k) used += expert_of_slot(&l, token, slot) >= 0;
    for (int64_t row = used; row < l.rows; row++)
        FOR(col, l.outputs) set(kept, row, col, row % 3 ? NAN : INFINITY);
    layer_gradients gradients[3];
    gradients[0] = run_backward(&l, kept, pieces);
    gradients[1] = run_backward(&l, kept, pieces | SOME_GRADIENTS);
    use_one_thread(true);
    gradients[2] = run_backward(&l, kept, CAPTURED);
    use_one_thread(false);
    check_backward(&l, kept, gradients, 3);
    if (!pieces) expect_same_gradients(&gradients[0], &gradients[2]);
}

void ffn_awkward_sizes(int variation) {
    problem p = {.experts = PICK(1, 3, 7)};
    p.inputs = PICK(1, 7, 33, 130);
    p.outputs = PICK(1, 5, 49, 131);
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, PICK(1, 2, 9, on_gpu ? 150 : 200 / p.experts / 3));
    check_layer(p, variation);
}

void ffn_whole_packs(int variation) {
    problem p = {.experts = PICK(1, 2, 4), .tidy = true};
    p.inputs = PICK(8, 64, 80, 128, on_gpu ? 336 : 144);
    p.outputs = PICK(8, 48, 64, 144, on_gpu ? 272 : 16);
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, on_gpu ? PICK(3, 40, 130, 600 / p.experts) : PICK(3, 20));
    check_layer(p, variation);
}

/* Long rows, which a back end may share out when there is little else to do. */
void ffn_one_token(int variation) {
    problem p = {.experts = PICK(1, 3, 4), .tidy = variation % 4 != 3, .exact_fit = true};
    const bool deep = chance(2);
    p.inputs = (deep ? PICK(272, on_gpu ? 1040 : 528) : PICK(16, 144)) + !p.tidy;
    p.outputs = (deep ? PICK(16, 64) : PICK(128, on_gpu ? 1104 : 592)) + !p.tidy;
    p.top_k = PICK(1, 2, 8, 10);
    p.counts = scratch(p.experts, sizeof *p.counts);
    const int64_t used = chance(3) ? 1 + below(p.top_k) : p.top_k;
    FOR(slot, used) p.counts[below(p.experts)]++;
    check_layer(p, variation);
}

/* Around the CPU's widest tiles: those of short runs, whose weights' outputs are contiguous. */
void ffn_long_lines(int variation) {
    problem p = {.experts = 2, .tidy = true, .exact_fit = true, .transposed = variation % 4 != 3};
    const int64_t wide = PICK(2880, 3072, 3072 + 96);
    p.inputs = chance(4) ? wide : 32;
    p.outputs = wide + 32 - p.inputs;
    p.top_k = PICK(0, 2);
    p.counts = (int64_t[]){PICK(1, 2), PICK(0, 1, 6, 7)};
    check_layer(p, variation);
}

/* Lines long enough for several warps to share, ragged ones, and an expert with many rows. */
void ffn_gguf_few_rows(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's kernels");
    problem p = {.experts = 10,
                 .tidy = true,
                 .exact_fit = true,
                 .streams = true,
                 .coding = (coding)(AS_GGUF + variation)};
    p.inputs = in_blocks(p.coding, PICK(32, 288, 1056, 2336));
    p.outputs = in_blocks(p.coding, p.inputs > 300 ? 32 : PICK(32, 96, 544));
    p.top_k = PICK(0, 1);
    p.counts = scratch(p.experts, sizeof *p.counts);
    p.counts[below(p.experts)] = PICK(1, 2, 9, 17);
    p.counts[below(p.experts)]++;
    const layer l = random_layer(&p, variation);
    const layer_outputs output = run_forward(&l, chance(2) ? CAPTURED : IN_PLACE);
    check_forward(&l, &output, 1);
}

void ffn_without_offsets(int variation) {
    problem p = {
        .experts = 1, .inputs = 48, .outputs = 32, .exact_fit = true, .without_offsets = true};
    p.counts = (int64_t[]){PICK(1, 9, 70)};
    check_layer(p, variation);
}

/* Few rows an expert on average, though one may have many. */
void ffn_few_rows(int variation) {
    problem p = {.experts = on_gpu ? PICK(12, 40, 150) : 12, .tidy = true};
    p.inputs = on_gpu && p.experts < 40 ? 336 : PICK(16, 80);
    p.outputs = on_gpu && p.experts < 150 ? 80 : 32;
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, PICK(1, 8, 17, 33));
    if (chance(2)) p.counts[below(p.experts)] = 4 * p.experts;
    check_layer(p, variation);
}

void ffn_run_lengths(int variation) {
    static const int64_t LONGEST[] = {64, 136, 264, 528};
    const int64_t longest = on_gpu ? LONGEST[variation % 4] : 104;
    problem p = {.experts = on_gpu ? (longest > 264 ? 9 : longest / 8) : 5, .tidy = true};
    p.inputs = on_gpu ? PICK(16, 80) : 16;
    p.outputs = on_gpu ? PICK(16, 80) : 16;
    p.top_k = any_top_k();
    p.counts = stepped_counts(p.experts, longest);
    check_layer(p, variation);
}

/* More tiles than multiprocessors, so that blocks go round their stages and take further tiles. */
void ffn_many_tiles(int variation) {
    const bool wide = variation % 2;
    problem p = {.experts = on_gpu ? 48 : 3, .tidy = true};
    p.inputs = wide ? 400 : 32;
    p.outputs = wide ? 32 : 272;
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, on_gpu ? 60 : 20);
    p.counts[below(p.experts)] = on_gpu ? 530 : 50;
    check_layer(p, variation);
}

/* Many rows an expert by many outputs, for which Hopper gathers tokens ahead of the products. */
void ffn_long_runs(int variation) {
    const int64_t many = on_gpu ? 784 : 48;
    problem p = {.experts = 2, .tidy = true};
    p.inputs = variation % 2 ? many : 16;
    p.outputs = variation % 2 ? 16 : many;
    p.top_k = PICK(1, 2, 4);
    p.counts = (int64_t[]){300 + below(40), 500 + below(40)};
    check_layer(p, variation);
}

void ffn_pieces(int variation) {
    problem p = {.experts = PICK(1, 3, 9), .tidy = variation % 4 != 0, .in_pieces = true};
    p.inputs = (on_gpu ? PICK(16, 80) : 16) + !p.tidy;
    p.outputs = (on_gpu ? PICK(16, 80) : 16) + 3 * !p.tidy;
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, 900 / p.experts);
    p.counts[below(p.experts)] = 257 + below(800);
    check_layer(p, variation);
}

static array *filled(type element, int64_t rows, int64_t cols, double value) {
    array *a = input(element, rows, cols, TIGHT);
    FOR(row, rows)
        FOR(col, cols) set(a, row, col, value);
    return a;
}

/* Every row adds 1 to each of its expert's gradients, so a sum soon dwarfs what a piece adds. */
void ffn_many_pieces(int variation) {
    enum { EXPERTS = 4, SIDE = 8, ROWS = 60000 };
    const double bounds[] = {0, 300, 300, 41000, ROWS};
    const type element = variation ? F16 : BF16;
    const moekit_tensor *ones = tensor(filled(element, ROWS, SIDE, 1)),
                        *offsets = tensor(listed(I32, 1, EXPERTS + 1, bounds)),
                        *w =
                            tensor(as_stack(filled(element, EXPERTS * SIDE, SIDE, 0.125), EXPERTS));
    const moekit_activate_options relu = {sizeof relu, .activation = MOEKIT_RELU};
    const moekit_ffn_options options = {sizeof options, &relu, .preactivation = ones};
    array *grads[2];
    FOR(i, 2) grads[i] = as_stack(output(element, EXPERTS * SIDE, SIDE, TIGHT), EXPERTS);
    const moekit_ffn_gradients wanted = {sizeof wanted, .gate_up = tensor(grads[0]),
                                         .down = tensor(grads[1])};
    give_workspace(moekit_ffn_workspace_size(ones, NULL, w, w, &options, MOEKIT_BACKWARD, 0));
    RUN(moekit_experts_backward(ones, ones, offsets, w, w, &options, &wanted, &context));
    FOR(i, 2 * EXPERTS * SIDE * SIDE) {
        const int64_t row = i / 2 / SIDE;
        const double count = bounds[row / SIDE + 1] - bounds[row / SIDE];
        EXPECT(grads[i % 2], row, i / 2 % SIDE, count, 2 * unit_error(element) * count);
    }
}

void ffn_quantized(int variation) {
    problem p = {.experts = PICK(1, 3),
                 .coding = (coding)(AS_TILES + variation % CODINGS),
                 .in_pieces = chance(8)};
    const bool any_size = p.coding < AS_MXFP4;
    p.inputs = p.in_pieces ? 32 : PICK(32, 64, 96, any_size ? 130 : 160);
    p.outputs = p.in_pieces ? 32 : PICK(32, 64, any_size ? 49 : 96, 192);
    /* The GPU holds the scales of up to 1024 inputs at a time, or of more in larger groups. */
    if (on_gpu && !p.in_pieces && variation % 5 == 0) p.inputs = 1024 + 96;
    p.top_k = any_top_k();
    p.counts = random_counts(p.experts, p.in_pieces ? 300 : PICK(1, 2, 9, on_gpu ? 150 : 20));
    check_layer(p, variation);
}

void ffn_quantized_whole_packs(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's tiles");
    const bool lone = variation % 4 == 0;
    problem p = {.experts = PICK(1, 4, 9),
                 .tidy = true,
                 .exact_fit = lone,
                 .coding = (coding)(AS_TILES + variation / 4 % CODINGS)};
    p.inputs = PICK(64, 160, lone ? 2304 + 32 : 288);
    p.outputs = p.inputs > 300 ? 64 : PICK(32, 96, 256);
    p.top_k = lone ? PICK(1, 8) : any_top_k();
    p.counts = lone ? scratch(p.experts, sizeof *p.counts)
                    : random_counts(p.experts, PICK(3, 30, 130, 900 / p.experts));
    FOR(slot, lone ? p.top_k : 0) p.counts[below(p.experts)]++;
    check_layer(p, variation);
}

/* Gate, up and down each have a format of their own. */
void ffn_mixed_formats(int variation) {
    const bool lone = variation % 6 == 0;
    problem p = {.experts = PICK(1, 4), .tidy = chance(2), .exact_fit = lone, .coding = AS_ANY};
    p.inputs = PICK(32, 96, 256, on_gpu ? 768 : 256);
    p.outputs = p.inputs > 200 && !on_gpu ? 32 : PICK(32, 192, 256);
    p.top_k = lone ? p.experts : any_top_k();
    p.counts = random_counts(p.experts, on_gpu ? PICK(3, 30, 500 / p.experts) : PICK(2, 14));
    FOR(e, lone ? p.experts : 0) p.counts[e] = 1;
    check_layer(p, variation);
}

void ffn_fp8_cores(int variation) {
    if (!on_gpu) skip("the CPU keeps tokens exact for FP8 weights");
    problem p = {.tidy = true, .quantizes = true, .coding = (coding)(AS_TILES + variation / 3 % 3)};
    const int64_t usual = PICK(24, 110, 800);
    p.experts = usual > 110 ? 1 : PICK(1, 3, 6);
    p.inputs = PICK(32, 160, 288);
    p.outputs = p.coding == AS_TILES ? PICK(128, 256, 384, 96, 192, 288) : PICK(32, 160, 256);
    p.top_k = any_top_k();
    p.in_pieces = !p.top_k && chance(2);
    p.non_finite = p.experts > 1 && chance(3);
    p.counts = counts_for_fp8(p.experts, usual);
    check_layer(p, variation);
}

void ffn_many_experts(int variation) {
    problem p = {.experts = variation < 3 ? 1025 : MOEKIT_MAX_EXPERTS, .tidy = true};
    p.inputs = p.outputs = 8;
    p.top_k = variation % 2 ? 0 : 4;
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(row, 800) p.counts[below(p.experts)]++;
    p.counts[p.experts - 1] = 70;
    check_layer(p, variation);
}

/* One expert's rows are NaN or infinite, as unused rows always are. */
void ffn_non_finite(int variation) {
    problem p = {.experts = PICK(2, 3, 5), .tidy = variation % 4 != 0, .non_finite = true};
    p.inputs = PICK(16, 80) + !p.tidy;
    p.outputs = PICK(16, 48) + !p.tidy;
    p.top_k = PICK(0, 1, 2);
    p.in_pieces = chance(3);
    p.counts = random_counts(p.experts, p.in_pieces ? 200 : PICK(9, 90));
    check_layer(p, variation);
}

/* A third have one token, which needs no plan. */
void ffn_bad_ids(int variation) {
    if (!on_gpu) skip("the CPU refuses these ids");
    const bool lone = variation >= 32;
    problem p = {.top_k = PICK(2, 3, 9), .tidy = variation % 4 != 0, .bad_ids = true};
    p.experts = lone ? p.top_k : PICK(3, 12);
    p.inputs = PICK(32, 96) + !p.tidy;
    p.outputs = PICK(32, 64) + !p.tidy;
    p.exact_fit = lone;
    p.in_pieces = !lone && variation % 2;
    p.counts = random_counts(p.experts, p.in_pieces ? 200 : 9);
    FOR(e, p.experts) p.counts[e] = lone ? 1 : p.counts[e] + 1;
    check_layer(p, variation);
}

void ffn_bad_offsets(int variation) {
    if (!on_gpu) skip("the CPU refuses these offsets");
    problem p = {.experts = variation % 4 ? 3 : 300, .tidy = variation % 2};
    p.inputs = 32 + !p.tidy;
    p.outputs = 16 + !p.tidy;
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(e, p.experts) p.counts[e] = 600 / p.experts;
    const layer l = random_layer(&p, variation);
    const int64_t at = PICK(0, p.experts - 1, p.experts);
    set(l.offsets, 0, at, at ? get(l.offsets, 0, at - 1) - 1 : -1);
    const unsigned pieces = variation < 6 ? 0 : IN_PIECES;
    const layer_outputs out = run_forward(&l, KEEPING | pieces);
    const layer_gradients g =
        run_backward(&l, out.preactivation, pieces | (chance(2) ? SOME_GRADIENTS : 0));
    const array *all[] = {
        out.y,         out.preactivation, g.x,        g.gate_up.values, g.up.values,
        g.down.values, g.gate_up_bias,    g.down_bias};
    FOR(i, LENGTH(all)) expect_all_nan(all[i]);
}

/* No tokens, and then tokens without any expert. */
void ffn_empty(int variation) {
    problem p = {.experts = PICK(1, 3), .inputs = 16, .outputs = 32, .tidy = chance(2)};
    p.top_k = variation % 2 ? 2 : 0;
    p.counts = scratch(p.experts, sizeof *p.counts);
    p.exact_fit = variation < 6;
    check_layer(p, variation);
}

/* grad_y times down is 131072, past float16, until the slot's weight goes in. */
void ffn_float16_range(int variation) {
    const int64_t tokens = variation == 1 ? 100 : 1;
    const problem p = {.experts = 1, .inputs = 32, .outputs = 16, .top_k = 1, .tidy = true};
    begin_problem(&p, variation);
    const layer l = {
        .problem = p,
        .style = {.element = F16},
        .activation = {.size = sizeof l.activation},
        .gate_up = {as_stack(filled(F16, 32, 32, 0.125), 1), NULL, 32, 32, false, false, NULL,
                    NULL},
        .down = {as_stack(filled(F16, 32, 16, 0.5), 1), NULL, 32, 16, false, false, NULL, NULL},
        .x = filled(F16, tokens, 32, 1.0 / 32),
        .grad_y = filled(F16, tokens, 32, 8192),
        .ids = filled(I32, tokens, 1, 0),
        .weights = filled(F32, tokens, 1, 0.125),
        .rows = tokens,
        .outputs = 32};
    const layer_gradients g = run_backward(&l, run_forward(&l, KEEPING).preactivation, 0);
    const double activated = reference_activation(&l.activation, 0.125, 0.125);
    FOR(token, tokens) {
        FOR(col, 32) EXPECT(g.x, token, col, 4480, 0);
        EXPECT(g.weights, token, 0, 16 * 131072 * activated, 16 * 131072 * activated / 1024);
    }
}

/* Some of the batch's tokens, with everything at other addresses. */
static layer part_of_batch(const layer *l, int64_t first, int64_t tokens, layout arrangement) {
    layer part = *l;
    part.problem.tidy &= arrangement <= PADDED;
    part.style.arrangement = arrangement;
    part.rows = tokens * l->problem.top_k;
    part.x = copy_rows(l->x, first, tokens, arrangement);
    part.ids = copy_rows(l->ids, first, tokens, arrangement);
    part.weights = copy_rows(l->weights, first, tokens, arrangement);
    part.shared = copy_rows(l->shared, first, tokens, arrangement);
    if (chance(2)) {
        part.gate_up = moved_matrices(&l->gate_up, arrangement);
        part.up = moved_matrices(&l->up, arrangement);
        part.down = moved_matrices(&l->down, arrangement);
    }
    return part;
}

static void check_invariance(problem p, int64_t tokens, int variation) {
    p.counts = scratch(p.experts, sizeof *p.counts);
    FOR(slot, tokens * p.top_k) p.counts[PICK(0, 0, 0, 1, 1, 2, 3)]++;
    const layer l = random_layer(&p, variation);
    const array *y = run_forward(&l, 0).y;
    expect_same_bits(run_forward(&l, KEEPING | IN_PIECES).y, y, "y in pieces");
    static const int64_t PARTS[] = {1, 1, 1, 1, 2, 9, 33, 130, 1000};
    FOR(i, LENGTH(PARTS)) {
        if (PARTS[i] > tokens) break;
        const int64_t first = below(tokens - PARTS[i] + 1);
        const layer part = part_of_batch(&l, first, PARTS[i], (layout)((i + variation) % 4));
        describe("; %d tokens, layout %d", (int)PARTS[i], part.style.arrangement);
        const layer_outputs alone = run_forward(&part, chance(2) ? KEEPING : 0);
        if (PARTS[i] == 9) check_forward(&part, &alone, 1);
        expect_same_bits(alone.y, copy_rows(y, first, PARTS[i], TIGHT), "y of a smaller batch");
    }
}

void ffn_batch_invariant(int variation) {
    static const int64_t TOKENS[] = {16384, 40, 300, 2100};
    const int64_t tokens = on_gpu || variation < 4 ? TOKENS[variation % 4] : PICK(40, 600);
    problem p = {.experts = 4, .top_k = 2, .exact_fit = true, .invariant = true};
    p.tidy = variation % 5 != 4;
    p.inputs = tokens <= 300 ? (on_gpu ? 528 : 80) : on_gpu ? 80 : 16;
    p.outputs = tokens <= 300 ? (on_gpu ? 272 : 48) : on_gpu ? 80 : 8;
    check_invariance(p, tokens, variation);
}

void ffn_quantized_batch_invariant(int variation) {
    const problem p = {.experts = 4,
                       .inputs = 96,
                       .outputs = 32,
                       .top_k = 2,
                       .exact_fit = true,
                       .invariant = true,
                       .coding = (coding)(AS_TILES + variation / 3 % CODINGS)};
    if (!on_gpu && variation % 3) skip("these variations are for the GPU's main loops");
    check_invariance(p, on_gpu ? 1100 : 150, variation);
}

void ffn_mixed_batch_invariant(int variation) {
    const problem p = {.experts = 4,
                       .inputs = 256,
                       .outputs = on_gpu ? 256 : 32,
                       .top_k = 2,
                       .tidy = true,
                       .exact_fit = true,
                       .invariant = true,
                       .coding = AS_ANY};
    check_invariance(p, on_gpu ? 400 : 60, variation);
}
