/* Where products' kernels differ: rounded tokens, and special codes in products. */
#include <string.h>

#include "experts.h"

static array *multiply(const array *rows, const coded *c, bool quantize_tokens, bool invariant) {
    const array *offsets = listed(I32, 1, 2, (double[]){0, (double)rows->rows});
    array *out = output(rows->type, rows->rows, c->lines, TIGHT);
    const moekit_grouped_mm_options options = {.size = sizeof options,
                                               .batch_invariant = invariant,
                                               .quantization = &c->quantization,
                                               .quantize_tokens = quantize_tokens};
    give_awkward_workspace(moekit_grouped_mm_workspace_size(tensor(rows), tensor(c->codes),
                                                            &options, MOEKIT_FORWARD, SIZE_MAX));
    RUN(moekit_grouped_mm(tensor(rows), tensor(c->codes), tensor(offsets), &options, tensor(out),
                          &context));
    return out;
}

/* Each block of 32 has its own unit, of which one element has 127. The others have a whole number,
 * so that int8 loses nothing, or are up to `stray` units off. */
static array *rows_in_units(type element, int64_t count, int64_t inputs, double stray,
                            array **whole) {
    array *rows = input(element, count, inputs, any_layout());
    *whole = input(element, count, inputs, TIGHT);
    FOR(row, count)
        FOR(block, inputs / 32) {
            const double unit = chance(20) ? 0 : ldexp(chance(2) ? 1 : -1, -(int)below(4) - 6);
            const int64_t top = below(32), same = chance(8);
            FOR(i, 32) {
                const double units = i == top || same ? 127 : (double)(below(253) - 126);
                const double off = units == 127 ? 0 : stray * (double)(below(3) - 1);
                set(*whole, row, 32 * block + i, unit * units);
                set(rows, row, 32 * block + i, unit * (units + off));
            }
        }
    return rows;
}

/* GGUF's first lines each repeat one of these, which give every type its largest and least code. */
static const uint8_t EXTREME_BYTES[] = {0xff, 0x00, 0x77, 0x80, 0x7f};

static void check_rounded_product(const coded *c, type element, int64_t count, bool rounds) {
    const int64_t inputs = c->length, outputs = c->lines;
    double *by_input = scratch(inputs * outputs, sizeof(double));
    FOR(out, outputs)
        FOR(in, inputs) by_input[in * outputs + out] = weight_of(c, 0, out, in);

    /* Bfloat16 has no bits for fractions of a unit. */
    array *whole,
        *rows = rows_in_units(element, count, inputs, element == BF16 ? 0 : 0.375, &whole);
    const int64_t sick = count > 2 ? below(count) : -1;
    if (sick >= 0) set(rows, sick, below(inputs), chance(2) ? NAN : INFINITY);
    const array *results[] = {multiply(rows, c, true, false), multiply(rows, c, true, true)};
    const estimates x = zeros(inputs), sums = zeros(outputs);
    FOR(row, count)
        FOR(invariant, 2) {
            const bool in_bfloat16 = c->gguf && has_amx && !invariant && count >= 14;
            read_exact(rounds && !in_bfloat16 ? whole : rows, row, x);
            FOR(side, in_bfloat16 ? 2 : 0) add_rounding(BF16, x);
            clear(sums);
            add_product(sums, x, by_input);
            /* Equal terms round alike, so there the errors themselves add up, not their squares. */
            FOR(out, c->gguf ? LENGTH(EXTREME_BYTES) : 0) {
                double magnitude = 0;
                FOR(in, inputs) magnitude += fabs(by_input[in * outputs + out] * x.values[in]);
                const double unit = in_bfloat16 ? 2.5 * 0x1p-8 : (double)inputs * 0x1p-24;
                sums.variances[out] = squared(unit * magnitude / 3);
            }
            if (row != sick) EXPECT_ROW(results[invariant], row, sums);
            FOR(out, row == sick ? outputs : 0)
                REQUIRE(!isfinite(get(results[invariant], row, out)));
        }
    expect_same_bits(multiply(copy_rows(rows, count - 1, 1, any_layout()), c, true, true),
                     copy_rows(results[1], count - 1, 1, TIGHT), "out of one row");
}

void grouped_rounded_tokens(int variation) {
    if (on_gpu) skip("the reference has the CPU's way of rounding tokens");
    static const int64_t INPUTS[] = {512, 544, 1152, 768, 4096 + 544};
    const int64_t inputs = INPUTS[variation % 5], outputs = PICK(3, 9, inputs > 2000 ? 1 : 66),
                  count = PICK(1, 2, 5, 10, inputs > 2000 ? 3 : 19);
    const type element = any_float();
    describe("type %d, %d rows, sizes %d and %d", element, (int)count, (int)inputs, (int)outputs);
    const coded *c = new_coded((coding)PICK(AS_MXFP4, AS_NVFP4, AS_INT4, AS_INT4), false, 1,
                               outputs, inputs, any_layout(), false);
    fill_coded(c, 1 / sqrt((double)inputs));
    /* With the tokens whose codes are all 127, the largest sums that there are. */
    FOR(col, c->codes->cols) set(c->codes, 0, col, (double)(variation % 2 ? 0xff : 0x77));
    check_rounded_product(c, element, count,
                          rounds_tokens && !(c->how == AS_INT4 && c->group == 16));
}

/* The units stay as they were. */
static void fill_with_extremes(const coded *c) {
    const gguf_type *t = c->gguf;
    FOR(line, LENGTH(EXTREME_BYTES))
        for (int64_t index = 0; index < c->length; index += t->weights) {
            uint8_t *block = block_of(c, line, index);
            FOR(i, t->bytes)
                if (i < t->units_at || i >= t->units_at + (t->units ? 2 * t->units : 1))
                    block[i] = EXTREME_BYTES[line];
        }
}

static const coded *gguf_matrix(coding how, int64_t outputs, int64_t inputs) {
    const coded *c = new_coded(how, false, 1, outputs, inputs, any_layout(), false);
    fill_coded(c, 1 / sqrt((double)inputs));
    fill_with_extremes(c);
    return c;
}

void grouped_gguf_rounded_tokens(int variation) {
    if (on_gpu) skip("the reference has the CPU's way of rounding tokens");
    if (!rounds_tokens) skip("this variant keeps tokens exact, as in grouped_gguf");
    const coding how = (coding)(AS_GGUF + variation % 12);
    const int64_t count = (int64_t[]){1, PICK(2, 3, 4, 7), PICK(13, 14, 21), 32,
                                      PICK(33, 70, 170)}[variation / 12],
                  inputs = in_blocks(how, count > 32 ? PICK(32, 288) : PICK(32, 288, 736, 1056)),
                  outputs = count > 32 ? PICK(32, 35, 64) : PICK(32, 45, 64, 131, 160);
    const type element = any_float();
    describe("type %d, %d rows, sizes %d and %d", element, (int)count, (int)inputs, (int)outputs);
    check_rounded_product(gguf_matrix(how, outputs, inputs), element, count, true);
}

/* Gates and ups of two types meet the same packed tokens, and get the bits that they get alone. */
void ffn_gguf_rounded_tokens(int variation) {
    if (on_gpu) skip("the GPU's kernels depend on both types");
    const int64_t count = variation < 12 ? PICK(1, 5) : 18, inputs = 256, width = PICK(32, 96);
    const coded *gates = gguf_matrix((coding)(AS_GGUF + variation % 12), width, inputs),
                *ups = gguf_matrix((coding)(AS_GGUF + below(12)), width, inputs),
                *down = gguf_matrix(AS_GGUF, inputs, width);
    array *whole, *rows = rows_in_units(F32, count, inputs, 0.375, &whole),
                  *kept = output(F32, count, 2 * width, TIGHT);
    const moekit_ffn_options options = {.size = sizeof options,
                                        .preactivation = tensor(kept),
                                        .up = tensor(ups->codes),
                                        .gate_up_quantization = &gates->quantization,
                                        .up_quantization = &ups->quantization,
                                        .down_quantization = &down->quantization,
                                        .quantize_tokens = true};
    const array *ids = input(I32, count, 1, TIGHT), *y = output(F32, count, inputs, TIGHT);
    give_awkward_workspace(moekit_ffn_workspace_size(tensor(rows), tensor(ids),
                                                     tensor(gates->codes), tensor(down->codes),
                                                     &options, MOEKIT_FORWARD, SIZE_MAX));
    RUN(moekit_expert_ffn(tensor(rows), tensor(ids), NULL, tensor(gates->codes),
                          tensor(down->codes), &options, tensor(y), &context));
    FOR(half, 2) {
        const array *alone = multiply(rows, half ? ups : gates, true, false);
        FOR(row, count)
            FOR(col, width) EXPECT(kept, row, half * width + col, get(alone, row, col), 0);
    }
}

/* Output b has one weight that is not zero: FP8's code b, or a 4-bit float under scale byte b. */
void grouped_every_code(int variation) {
    const coding how = (coding[]){AS_FP8_MATRIX, AS_MXFP4, AS_NVFP4}[variation % 3];
    const type element = variation / 3 % 2 ? BF16 : F32;
    const coded *c = new_coded(how, false, 1, 256, 128, TIGHT, false);
    fill_coded(c, 1);
    if (c->global_scales) set(c->global_scales, 0, 0, 1);
    if (how == AS_FP8_MATRIX) set(c->scales, 0, 0, c->scales->type == U8 ? 127 : 1);
    uint8_t *codes = (uint8_t *)c->codes->host + c->codes->tensor.byte_offset,
            *scales = (uint8_t *)c->scales->host + c->scales->tensor.byte_offset;
    int64_t places[256];
    FOR(line, 256) {
        uint8_t *row = codes + line * c->codes->strides[1];
        FOR(col, c->codes->cols) row[col] = 0;
        const int64_t at = places[line] = below(128);
        if (how == AS_FP8_MATRIX) {
            row[at] = (uint8_t)line;
            continue;
        }
        row[at / 2] = (uint8_t)(below(16) << at % 2 * 4);
        FOR(col, c->scales->cols) scales[line * c->scales->strides[1] + col] = (uint8_t)line;
    }
    array *rows = input(element, (int[]){1, 17, 40}[variation / 6], 128, TIGHT);
    FOR(row, rows->rows)
        FOR(col, 128) set(rows, row, col, 1);
    const array *out = multiply(rows, c, false, false);
    FOR(row, rows->rows)
        FOR(line, 256) {
            const double weight = (float)weight_of(c, 0, line, places[line]);
            const bool may_vanish =
                (has_tiles || on_gpu) && element == BF16 && fabs(weight) < 0x1p-126;
            EXPECT(out, row, line, weight, may_vanish ? 0x1p-126 : 0);
        }
}

/* From 12 MiB on, a CPU writes aligned results past its cache. Rows end inside a cache line. */
void large_products_stream(int variation) {
    if (on_gpu) skip("only the CPU has a way of its own for large results");
    const type element = variation ? BF16 : F32;
    const int64_t count = 700, size = variation ? 2 : 4, stride = 18432 / size,
                  outputs = stride - 3;
    array *rows = input(element, count, 2, TIGHT), *matrix = input(element, outputs, 2, TIGHT);
    FOR(row, count) set(rows, row, 0, (double)(row % 13)), set(rows, row, 1, 1);
    FOR(col, outputs) set(matrix, col, 0, 1), set(matrix, col, 1, (double)(col % 239));
    char *memory = scratch(count * stride * size + 64, 1);
    memory += -(uintptr_t)memory % 64;
    moekit_tensor out = *tensor(rows);
    out.data = memory;
    out.shape = (int64_t[]){count, outputs};
    out.strides = (int64_t[]){stride, 1};
    const moekit_tensor *weights = tensor(as_stack(matrix, 1));
    give_awkward_workspace(
        moekit_grouped_mm_workspace_size(tensor(rows), weights, NULL, MOEKIT_FORWARD, SIZE_MAX));
    RUN(moekit_grouped_mm(tensor(rows), weights, NULL, NULL, &out, &context));
    FOR(row, count)
        FOR(col, stride) {
            /* Bfloat16 is the upper half of a float32. */
            const float expected = col < outputs ? (float)(row % 13 + col % 239) : 0;
            REQUIRE(!memcmp(memory + (row * stride + col) * size,
                            (const char *)&expected + 4 - size, (size_t)size));
        }
}
