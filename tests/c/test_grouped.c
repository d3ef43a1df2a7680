/* grouped_mm, forward and backward. With one product and one rounding, these are the sharpest
 * checks of the main loops. Sizes are chosen as in test_ffn.c. */
#include "experts.h"

typedef struct {
    problem problem;
    style style;
    matrices matrices;
    array *rows, *grad_out, *offsets, *bias;
    fp8 coded_rows; /* optional: given in place of the rows */
} product;

typedef struct {
    array *out, *grad_rows, *grad_bias;
    matrices grad_matrices;
} results;

static product random_product(const problem *p, int variation) {
    product m = {.problem = *p, .style = begin_problem(p, variation)};
    m.style.may_halve = true;
    const style *s = &m.style;
    int64_t rows;
    m.offsets = offsets_of(p, &rows);
    m.matrices = random_matrices(s, weights_type(s), p->experts, p->outputs, p->inputs);
    m.bias = random_bias(p, p->outputs);
    m.rows = coarse_noise(s->element, rows, p->inputs, s->arrangement, 1);
    m.grad_out = coarse_noise(s->element, rows, p->outputs, s->arrangement, 1);
    FOR(row, rows) {
        if (row >= first_row_of(m.offsets, 0, rows) &&
            row < first_row_of(m.offsets, p->experts, rows))
            continue;
        poison_row(m.rows, row);
        poison_row(m.grad_out, row);
    }
    if (p->coding && chance(3)) m.coded_rows = code_rows(p, &m.rows);
    return m;
}

static const moekit_tensor *given_rows(const product *m) {
    return tensor(m->coded_rows.codes ? m->coded_rows.codes : m->rows);
}

static moekit_grouped_mm_options prepare(const product *m, moekit_direction direction,
                                         unsigned how) {
    const moekit_grouped_mm_options options = {.size = sizeof options,
                                               .bias = tensor(m->bias),
                                               .scales = scales_alone(&m->matrices),
                                               .transposed = m->style.transposed,
                                               .batch_invariant = m->problem.invariant,
                                               .quantization = quantization_of(&m->matrices),
                                               .row_scales = tensor(m->coded_rows.scales),
                                               .quantize_tokens = m->problem.quantizes};
    give_awkward_workspace(moekit_grouped_mm_workspace_size(given_rows(m), as_given(&m->matrices),
                                                            &options, direction,
                                                            how & IN_PIECES ? 0 : SIZE_MAX));
    describe("; %s %u", direction == MOEKIT_FORWARD ? "forward" : "backward", how);
    return options;
}

static array *multiply(const product *m, unsigned how) {
    array *out = output(m->rows->type, m->rows->rows, m->problem.outputs, m->style.arrangement);
    const moekit_grouped_mm_options options = prepare(m, MOEKIT_FORWARD, how);
    RUN(moekit_grouped_mm(given_rows(m), as_given(&m->matrices),
                          given_offsets(&m->problem, m->offsets), &options, tensor(out), &context));
    expect_kernels(&m->problem, &m->style, false, out->rows > 0);
    return out;
}

static results run_both(const product *m, unsigned how) {
    const layout arrangement = m->style.arrangement;
    const int64_t wanted = how & SOME_GRADIENTS ? below(8) : 7;
    results r = {.out = multiply(m, how)};
    if (wanted & 1) r.grad_rows = output(m->rows->type, m->rows->rows, m->rows->cols, arrangement);
    if (wanted & 2) r.grad_matrices = gradient_of(&m->matrices, arrangement);
    if (wanted & 4) r.grad_bias = output(F32, m->problem.experts, m->problem.outputs, arrangement);
    const moekit_grouped_mm_options options = prepare(m, MOEKIT_BACKWARD, how);
    RUN_CAPTURED(moekit_grouped_mm_backward(
        tensor(m->grad_out), given_rows(m), as_given(&m->matrices),
        given_offsets(&m->problem, m->offsets), &options, tensor(r.grad_rows),
        as_given(&r.grad_matrices), tensor(r.grad_bias), &context));
    expect_kernels(&m->problem, &m->style, true, m->rows->rows > 0 && r.grad_rows);
    return r;
}

static void check_results(const product *m, const results *runs, int count) {
    const int64_t inputs = m->problem.inputs, outputs = m->problem.outputs, rows = m->rows->rows;
    double *by_output = scratch(inputs * outputs, sizeof(double)),
           *by_input = scratch(inputs * outputs, sizeof(double)),
           *unused = scratch(inputs * outputs, sizeof(double));
    const bool in_fp8 = m->style.in_fp8;
    const fp8 coded_rows =
        in_fp8 && !m->coded_rows.codes ? plainly_quantized(m->rows) : m->coded_rows;
    const estimates x = zeros(inputs), grad_out = zeros(outputs), out = zeros(outputs),
                    grad_x = zeros(inputs), grad_matrix = zeros(inputs * outputs),
                    grad_bias = zeros(outputs);
    FOR(row, rows)
        FOR(run, count) {
            if (row >= first_row_of(m->offsets, 0, rows) &&
                row < first_row_of(m->offsets, m->problem.experts, rows))
                continue;
            EXPECT_ROW(runs[run].out, row, out);
            EXPECT_ROW(runs[run].grad_rows, row, grad_x);
        }
    FOR(expert, m->problem.experts) {
        const int64_t first = first_row_of(m->offsets, expert, rows),
                      end = first_row_of(m->offsets, expert + 1, rows);
        const double rounding =
            m->problem.in_pieces ? rounding_in_pieces(m->matrices.values->type) : 0;
        decode_expert(&m->matrices, &m->style, true, expert, by_output, by_input, outputs);
        if (in_fp8)
            decode_expert(&m->matrices, &m->style, false, expert, unused, by_input, outputs);
        clear(grad_matrix);
        clear(grad_bias);
        for (int64_t row = first; row < end; row++) {
            in_fp8 ? read_for_fp8_cores(coded_rows, row, x) : read_exact(m->rows, row, x);
            read_exact(m->grad_out, row, grad_out);
            read_exact(m->bias, expert, out);
            add_rounding(F32, out);
            add_product(out, x, by_input);
            clear(grad_x);
            add_product(grad_x, grad_out, by_output);
            if (!is_packed(&m->matrices)) add_outer(grad_matrix, grad_out, x, rounding);
            add_scaled(grad_bias, 1, grad_out, 0);
            FOR(run, count) {
                EXPECT_ROW(runs[run].out, row, out);
                EXPECT_ROW(runs[run].grad_rows, row, grad_x);
            }
        }
        FOR(run, count) {
            expect_gradient(&runs[run].grad_matrices, expert, grad_matrix, false, 0,
                            "grad_matrices");
            EXPECT_ROW(runs[run].grad_bias, expert, grad_bias);
        }
    }
}

static void check_product(problem p, int variation) {
    p.invariant = chance(3) && !p.quantizes;
    const product m = random_product(&p, variation);
    results runs[2];
    runs[0] = run_both(&m, p.in_pieces ? IN_PIECES : 0);
    use_one_thread(true);
    runs[1] = run_both(&m, SOME_GRADIENTS);
    use_one_thread(false);
    check_results(&m, runs, 2);
    if (!p.in_pieces || p.invariant || !(on_gpu || has_tiles))
        expect_same_bits(runs[0].out, runs[1].out, "repeated out");
}

void grouped_awkward_sizes(int variation) {
    problem p = {.experts = PICK(1, 3, 7), .exact_fit = variation < 3};
    p.inputs = PICK(1, 7, 33, 130, 261);
    p.outputs = PICK(1, 5, 49, 131);
    p.counts = random_counts(p.experts, PICK(1, 2, 9, on_gpu ? 200 : 100 / p.experts));
    FOR(e, p.exact_fit ? p.experts : 0) p.counts[e] = 0;
    check_product(p, variation);
}

void grouped_whole_packs(int variation) {
    problem p = {.experts = PICK(1, 2, 4), .tidy = true};
    p.inputs = PICK(8, 64, 72, 256, on_gpu ? 592 : 144);
    p.outputs = PICK(8, 128, 136, 256, on_gpu ? 400 : 16);
    p.counts = random_counts(p.experts, on_gpu ? PICK(3, 40, 130, 700 / p.experts) : PICK(3, 20));
    check_product(p, variation);
}

void grouped_without_offsets(int variation) {
    problem p = {.experts = 1, .tidy = variation % 4, .exact_fit = true, .without_offsets = true};
    p.inputs = PICK(8, 264, on_gpu ? 4096 + 64 : 72);
    p.outputs = PICK(8, 40, p.tidy ? 16 : 1);
    p.counts = (int64_t[]){PICK(1, 1, 3, 4, 5, 16, 17, 300)};
    p.in_pieces = p.counts[0] > 256 && chance(2);
    check_product(p, variation);
}

void grouped_run_lengths(int variation) {
    static const int64_t LONGEST[] = {64, 136, 264, 528};
    const int64_t longest = on_gpu ? LONGEST[variation % 4] : variation % 4 ? 104 : 168;
    problem p = {.experts = on_gpu ? (longest > 264 ? 12 : longest / 8) : 13, .tidy = true};
    p.inputs = on_gpu ? PICK(16, 80) : 16;
    p.outputs = on_gpu ? PICK(48, 144) : 16;
    p.counts = stepped_counts(p.experts, longest);
    check_product(p, variation);
}

/* Odd and even numbers of tiles along the outputs, and more tiles than multiprocessors. */
void grouped_many_tiles(int variation) {
    const bool deep = variation % 2;
    problem p = {.experts = on_gpu ? 48 : 2, .tidy = true};
    p.inputs = deep ? PICK(272, 400) : 80;
    p.outputs = deep ? 144 : PICK(272, 528);
    p.counts = random_counts(p.experts, on_gpu ? PICK(12, 80, 80) : 12);
    if (chance(2)) p.counts[below(p.experts)] = on_gpu ? 530 : 50;
    check_product(p, variation);
}

void grouped_pieces(int variation) {
    problem p = {.experts = PICK(1, 3, 9), .tidy = variation % 4 != 0, .in_pieces = true};
    p.inputs = PICK(16, 80) + !p.tidy;
    p.outputs = 16 + 3 * !p.tidy;
    p.counts = random_counts(p.experts, 900 / p.experts);
    p.counts[below(p.experts)] = 257 + below(1500);
    check_product(p, variation);
}

void grouped_quantized(int variation) {
    problem p = {.experts = PICK(1, 3),
                 .coding = (coding)(AS_TILES + variation % CODINGS),
                 .in_pieces = chance(8)};
    const bool any_size = p.coding < AS_MXFP4;
    p.inputs = p.in_pieces ? 32 : PICK(32, 96, 256, any_size ? 7 : 64, any_size ? 261 : 160);
    p.outputs = p.in_pieces ? 32 : PICK(32, 128, any_size ? 5 : 96, any_size ? 130 : 160);
    p.counts = random_counts(p.experts, p.in_pieces ? 400 : PICK(1, 2, 9, on_gpu ? 200 : 60));
    check_product(p, variation);
}

/* Every width of Hopper's instructions, for each decoder, and several tiles for a block. */
void grouped_quantized_runs(int variation) {
    if (!on_gpu) skip("these sizes are for the GPU's tiles");
    static const int64_t LONGEST[] = {8, 32, 104, 168, 264};
    const int64_t longest = LONGEST[variation % 5];
    problem p = {.experts = longest < 100 ? 72 : longest / 4,
                 .tidy = true,
                 .coding = (coding)(AS_TILES + variation / 5 % CODINGS)};
    /* In long runs, Hopper also takes lines of codes that end 8 bytes off. */
    const int64_t odd = longest < 100 || p.coding == AS_MXFP4 ? 160
                        : p.coding < AS_MXFP4                 ? 168
                                                              : 176;
    p.inputs = PICK(32, 160, 320, odd);
    p.outputs = p.inputs == 32 ? PICK(544, 384) : PICK(32, 160);
    p.counts = longest == 8 ? random_counts(p.experts, 3) : stepped_counts(p.experts, longest);
    if (chance(2)) p.counts[below(p.experts)] += 40;
    check_product(p, variation);
}

/* Lines of one block and of many, ragged tiles of outputs, and runs of every kernel's lengths. */
void grouped_gguf(int variation) {
    problem p = {.experts = PICK(1, 3),
                 .tidy = chance(2),
                 .coding = (coding)(AS_GGUF + variation),
                 .transposed = chance(8)};
    const bool deep = chance(2);
    p.inputs = in_blocks(p.coding, deep ? PICK(288, on_gpu ? 1312 : 544) : PICK(32, 96));
    p.outputs = in_blocks(AS_ANY, deep ? PICK(32, 96) : PICK(160, 256, on_gpu ? 512 : 64));
    p.counts = random_counts(p.experts, on_gpu ? PICK(2, 12, 70, 300) : PICK(1, 2, 9, 40));
    check_product(p, variation);
}

void grouped_fp8_cores(int variation) {
    if (!on_gpu) skip("the CPU keeps tokens exact for FP8 weights");
    problem p = {.tidy = true,
                 .quantizes = true,
                 .in_pieces = chance(6),
                 .coding = (coding)(AS_TILES + variation / 3 % 3)};
    const int64_t usual = PICK(24, 110, 800);
    p.experts = usual > 110 ? PICK(1, 2) : PICK(1, 4, 40);
    p.inputs = p.experts > 4 ? 32 : PICK(32, 160, 672);
    p.outputs = p.inputs > 200 ? PICK(16, 144) : PICK(128, 272, 512, 800);
    p.counts = counts_for_fp8(p.experts, usual);
    check_product(p, variation);
}

/* Kernels read scales up to 4096 weights at a time, and decode for long runs in smaller patches. */
void grouped_long_lines(int variation) {
    problem p = {.experts = 3, .tidy = true, .coding = (coding)(variation % (CODINGS + 1))};
    const int turn = variation / (CODINGS + 1);
    p.inputs = turn % 2 ? 32 : 4096 + 64;
    p.outputs = turn % 2 ? 1024 + 96 : 32;
    p.counts = (int64_t[]){1 + variation % 3, 2 + variation % 2 * 5, turn < 2 ? 17 : 40};
    check_product(p, variation);
}

/* Of the first expert's rows. */
static void check_smaller_batches(const product *m, const array *out, int variation) {
    static const int64_t PARTS[] = {1, 1, 2, 7, 17, 40, 100};
    FOR(i, LENGTH(PARTS)) {
        const int64_t first = below(m->problem.counts[0] - PARTS[i]);
        product part = *m;
        part.coded_rows = (fp8){0};
        part.style.arrangement = (layout)((i + variation) % 4);
        part.problem.tidy &= part.style.arrangement <= PADDED;
        part.rows = copy_rows(m->rows, first, PARTS[i], part.style.arrangement);
        part.offsets = listed(I32, 1, 3, (double[]){0, (double)PARTS[i], (double)PARTS[i]});
        if (chance(2)) part.matrices = moved_matrices(&m->matrices, part.style.arrangement);
        expect_same_bits(multiply(&part, 0), copy_rows(out, first, PARTS[i], TIGHT),
                         "out of a smaller batch");
    }
}

void grouped_batch_invariant(int variation) {
    problem p = {.experts = 2, .tidy = variation % 4 != 3, .exact_fit = true, .invariant = true};
    p.coding = variation < 12 ? 0 : (coding)(AS_TILES + variation % CODINGS);
    p.inputs = p.coding ? 96 : on_gpu ? 592 : 80;
    p.outputs = p.coding ? 160 : 144;
    p.counts = (int64_t[]){on_gpu ? 3000 : 110, 30};
    const product m = random_product(&p, variation);
    check_smaller_batches(&m, multiply(&m, 0), variation);
}

void grouped_gguf_invariant(int variation) {
    problem p = {.experts = 2,
                 .tidy = true,
                 .exact_fit = true,
                 .invariant = true,
                 .coding = (coding)(AS_GGUF + variation)};
    p.inputs = in_blocks(p.coding, on_gpu ? 288 : 96);
    p.outputs = on_gpu ? 160 : 32;
    p.counts = (int64_t[]){on_gpu ? 700 : 110, 30};
    const product m = random_product(&p, variation);
    check_smaller_batches(&m, multiply(&m, 0), variation);
}

/* One matrix with few outputs, and rows enough for the GPU's larger blocks. */
void grouped_router_invariant(int variation) {
    problem p = {.experts = 1,
                 .tidy = variation % 4 != 3,
                 .exact_fit = true,
                 .invariant = true,
                 .without_offsets = true};
    p.inputs = on_gpu ? PICK(72, 592) + !p.tidy : 80;
    p.outputs = p.tidy ? 136 : 75;
    p.counts = (int64_t[]){on_gpu ? PICK(500, 1900) : 110};
    const product m = random_product(&p, variation);
    const results r = {.out = multiply(&m, 0)};
    check_results(&m, &r, 1);
    check_smaller_batches(&m, r.out, variation);
}

/* Every size of the GPU's blocks comes up between the whole batch and the smaller ones. */
void grouped_float32_router(int variation) {
    problem p = {.experts = 1,
                 .tidy = variation % 4 != 3,
                 .exact_fit = true,
                 .invariant = true,
                 .in_float32 = true,
                 .without_offsets = true};
    p.inputs = on_gpu ? PICK(4, 132, 1160, 2308) + !p.tidy : 80;
    p.outputs = variation % 6 ? PICK(76, 136) + !p.tidy : 1;
    p.counts = (int64_t[]){on_gpu ? (p.inputs > 200 ? 300 : 4500) : 110};
    const product m = random_product(&p, variation);
    const results r = {.out = multiply(&m, 0)};
    check_results(&m, &r, 1);
    check_smaller_batches(&m, r.out, variation);
}

/* The CPU refuses them. The GPU gives NaN throughout. */
void grouped_bad_offsets(int variation) {
    problem p = {.experts = 6, .inputs = 64, .outputs = 80, .tidy = variation < 3};
    p.counts = stepped_counts(p.experts, 264);
    product m = random_product(&p, variation);
    const double rows = (double)m.rows->rows;
    m.offsets = variation % 2
                    ? listed(I32, 1, 7, (double[]){0, rows, 0, rows, 0, rows, 0})
                    : listed(I64, 1, 7, (double[]){-5, 0x1p40, 3, -0x1p31, 0x1p31 - 1, 1, rows});
    if (on_gpu) {
        FOR(run, 3) {
            const results r = run_both(&m, (unsigned[]){IN_PIECES, 0, SOME_GRADIENTS}[run]);
            const array *all[] = {r.out, r.grad_rows, r.grad_matrices.values, r.grad_bias};
            FOR(i, LENGTH(all)) expect_all_nan(all[i]);
        }
        return;
    }
    const moekit_grouped_mm_options options = prepare(&m, MOEKIT_FORWARD, 0);
    const array *out = output(m.rows->type, m.rows->rows, p.outputs, TIGHT);
    REFUSED(moekit_grouped_mm(tensor(m.rows), as_given(&m.matrices), tensor(m.offsets), &options,
                              tensor(out), &context),
            MOEKIT_ERROR_VALUE,
            variation % 2 ? "at index 2, got 0"
                          : "offsets: expected at least 0 at index 0, got -5");
}
