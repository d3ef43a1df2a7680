/* permute, combine and route_permute. */
#include "cases.h"

static int64_t any_width(void) { return PICK(0, 1, 9, 17, 64, 128, 136, 272, 512, 2052, 2880); }

static plan random_plan(int variation) {
    int64_t tokens = variation % 30 == 0 ? 0 : PICK(1, 2, 5, 37),
            top_k = PICK(1, 2, 3, 4, 8, 10, 19), experts = PICK(1, 3, 8);
    moekit_plan_options options = random_plan_options(tokens * top_k, experts);
    options.align = options.align > 4 ? 16 : options.align;
    options.has_rows = variation % 3 == 1; /* and so some slots are lost */
    options.rows = options.has_rows ? tokens * top_k * 2 / 3 : 0;
    return make_plan(random_ids(tokens, top_k, experts), experts, &options);
}

static int64_t token_of(const plan *p, int64_t row) {
    int64_t slot = (int64_t)get(p->slots, 0, row);
    return slot < 0 ? -1 : slot / p->rows->cols;
}

static void expect_permuted(const array *rows, const array *x, const plan *p) {
    FOR(row, rows->rows) {
        int64_t token = token_of(p, row);
        FOR(col, rows->cols) EXPECT(rows, row, col, token < 0 ? 0 : get(x, token, col), 0);
    }
    same_everywhere(rows);
}

static void expect_permuted_fp8(fp8 rows, fp8 x, const plan *p) {
    expect_permuted(rows.codes, x.codes, p);
    FOR(row, rows.codes->rows)
        FOR(block, ceil_div(rows.codes->cols, 128)) {
            int64_t token = token_of(p, row);
            REQUIRE(get_scale(rows.scales, row, 128 * block) ==
                    (token < 0 ? 1 : get_scale(x.scales, token, 128 * block)));
        }
    same_everywhere(rows.scales);
}

void permute_random(int variation) {
    plan p = random_plan(variation);
    int64_t width = any_width(), count = p.slots->cols;
    type element = variation % 8 == 1 ? I32 : any_float();
    array *x = noise(element, p.rows->rows, width, any_layout(), 100);
    if (variation % 2) {
        array *rows = output(element, count, width, any_layout());
        RUN(moekit_permute(tensor(x), &p.tensors, NULL, tensor(rows), &context));
        expect_permuted(rows, x, &p);
        return;
    }
    fp8 source = quantized(x), carried = fp8_outputs_like(source, count);
    RUN(moekit_permute(
        tensor(source.codes), &p.tensors,
        OPTIONS(moekit_permute_options, tensor(source.scales), tensor(carried.scales), 0),
        tensor(carried.codes), &context));
    expect_permuted_fp8(carried, source, &p);
    fp8 fused = fp8_outputs_like(source, count);
    RUN(moekit_permute(
        tensor(x), &p.tensors,
        OPTIONS(moekit_permute_options, NULL, tensor(fused.scales), source.power_of_two),
        tensor(fused.codes), &context));
    expect_permuted_fp8(fused, source, &p);
}

/* Padding rows and the weights of empty slots are NaN: reading one shows. */
static array *expert_rows(const plan *p, type element, int64_t width) {
    array *rows = noise(element, p->slots->cols, width, any_layout(), element == I32 ? 5e8 : 3);
    FOR(row, rows->rows)
        FOR(col, element != I32 && token_of(p, row) < 0 ? width : 0) set(rows, row, col, NAN);
    return rows;
}

static array *slot_weights(const plan *p) {
    if (chance(4)) return NULL;
    type element = (type)PICK(F32, F32, F16, BF16);
    array *weights = noise(element, p->rows->rows, p->rows->cols, any_layout(), 1);
    FOR(token, weights->rows)
        FOR(slot, weights->cols) {
            if (get(p->rows, token, slot) < 0) set(weights, token, slot, NAN);
        }
    return weights;
}

static double reference_sum(const array *rows, const array *scales, const plan *p,
                            const array *weights, int64_t token, int64_t col) {
    double sum = 0;
    FOR(slot, p->rows->cols) {
        int64_t row = (int64_t)get(p->rows, token, slot);
        if (row == MOEKIT_LOST_ROW) return NAN;
        if (row < 0) continue;
        double weight = weights ? get(weights, token, slot) : 1,
               value = get(rows, row, col) * (scales ? get_scale(scales, row, col) : 1);
        sum = rows->type == I32 ? fma(weight, value, sum)
                                : fmaf((float)weight, (float)value, (float)sum);
    }
    return sum;
}

void combine_random(int variation) {
    plan p = random_plan(variation);
    type element = variation % 8 == 1 ? I32 : any_float();
    array *rows = expert_rows(&p, element, any_width()), *weights = slot_weights(&p),
          *scales = NULL;
    if (variation % 4 == 2) {
        fp8 pair = quantized(rows);
        rows = pair.codes;
        scales = pair.scales;
    }
    array *y = output(element, p.rows->rows, rows->cols, any_layout());
    RUN(moekit_combine(tensor(rows), &p.tensors, tensor(weights),
                       OPTIONS(moekit_combine_options, tensor(scales)), tensor(y), &context));
    FOR(token, y->rows)
        FOR(col, y->cols) {
            double sum = reference_sum(rows, scales, &p, weights, token, col);
            EXPECT(y, token, col,
                   element == I32 ? (isnan(sum) ? 0 : trunc(fmax(fmin(sum, INT32_MAX), INT32_MIN)))
                                  : round_to(element, sum),
                   0);
        }
    same_everywhere(y);
}

void combine_backward_random(int variation) {
    plan p = random_plan(variation);
    type element = any_float();
    array *rows = expert_rows(&p, element, any_width()), *weights = slot_weights(&p);
    array *grad_y = noise(element, p.rows->rows, rows->cols, any_layout(), 1);
    array *grad_rows = output(element, rows->rows, rows->cols, any_layout());
    array *grad_weights = output(F32, p.rows->rows, p.rows->cols, any_layout());
    RUN(moekit_combine_backward(tensor(grad_y), tensor(rows), &p.tensors, tensor(weights),
                                tensor(grad_rows), tensor(grad_weights), &context));
    FOR(row, rows->rows)
        FOR(col, token_of(&p, row) < 0 ? rows->cols : 0) EXPECT(grad_rows, row, col, 0, 0);
    FOR(token, p.rows->rows)
        FOR(slot, p.rows->cols) {
            int64_t row = (int64_t)get(p.rows, token, slot);
            double dot = 0, size = 0, weight = weights ? get(weights, token, slot) : 1;
            FOR(col, row < 0 ? 0 : rows->cols) {
                double grad = get(grad_y, token, col);
                EXPECT(grad_rows, row, col, round_to(element, (float)(weight * grad)), 0);
                dot += grad * get(rows, row, col);
                size += fabs(grad * get(rows, row, col));
            }
            /* A float32 sum, in any order. */
            EXPECT(grad_weights, token, slot, row == MOEKIT_LOST_ROW ? NAN : dot, 1e-6 * size);
        }
}

void rows_small_examples(int variation) {
    (void)variation;
    plan p = make_plan(listed(I32, 2, 2, (double[]){0, -1, 1, 0}), 2, NULL);
    array *x = listed(F32, 2, 1, (double[]){1, 2}), *rows = output(F32, 4, 1, TIGHT);
    RUN(moekit_permute(tensor(x), &p.tensors, NULL, tensor(rows), &context));
    EXPECT_ALL(rows, 1, 2, 2, 0);

    p = make_plan(listed(I32, 1, 2, (double[]){-1, 0}), 1, NULL);
    array *weights = listed(F32, 1, 2, (double[]){7, 0.25}), *y = output(BF16, 1, 1, TIGHT);
    rows = listed(BF16, 2, 1, (double[]){2, NAN});
    RUN(moekit_combine(tensor(rows), &p.tensors, tensor(weights), NULL, tensor(y), &context));
    EXPECT_ALL(y, 0.5);

    p = make_plan(listed(I32, 1, 3, (double[]){0, 1, 2}), 3, NULL);
    rows = listed(BF16, 3, 1, (double[]){256, 1, 1});
    FOR(repeat, 100) {
        y->is_output = true;
        set(y, 0, 0, NAN);
        RUN(moekit_combine(tensor(rows), &p.tensors, NULL, NULL, tensor(y), &context));
        EXPECT_ALL(y, 258);
    }
}

/* More tokens than a grid's second dimension holds; then enough bytes to bypass the cache. */
void rows_last_of_many(int variation) {
    int64_t tokens = variation ? 12000 : 65536, width = variation ? 300 : 8;
    array *ids = input(I32, tokens, 1, TIGHT), *x = noise(F32, tokens, width, TIGHT, 1);
    FOR(token, tokens) set(ids, token, 0, (double)below(8));
    plan p = make_plan(ids, 8, NULL);
    array *rows = output(F32, tokens, width, TIGHT);
    RUN(moekit_permute(tensor(x), &p.tensors, NULL, tensor(rows), &context));
    array *y = output(F32, tokens, width, TIGHT);
    RUN(moekit_combine(tensor(rows), &p.tensors, NULL, NULL, tensor(y), &context));
    EXPECT_SAME(y, x);
}

/* Row numbers out of range count as no row. */
void rows_corrupt_plan(int variation) {
    plan p = make_plan(listed(I32, 2, 2, (double[]){0, 1, 1, 0}), 2, NULL);
    FOR(slot, 2) set(p.rows, 0, slot, (double[]){4, INT32_MAX, -2, INT32_MIN}[variation]);
    array *x = noise(F32, 2, 8, TIGHT, 1), *rows = output(F32, 4, 8, TIGHT);
    RUN(moekit_permute(tensor(x), &p.tensors, NULL, tensor(rows), &context));
    array *y = output(F32, 2, 8, TIGHT);
    RUN(moekit_combine(tensor(rows), &p.tensors, NULL, NULL, tensor(y), &context));
    FOR(col, 8) {
        EXPECT(y, 0, col, 0, 0);
        EXPECT(y, 1, col, 2 * get(x, 1, col), 0);
    }
}

void route_permute_random(int variation) {
    routing r = random_routing(variation % 40 == 0 ? 0 : PICK(1, 1, 2, 7, 16, 17, 70));
    int64_t tokens = r.logits->rows, experts = r.logits->cols,
            width = r.top_k > 16 ? 16 : PICK(17, 128, 272, 1024);
    moekit_plan_options options = random_plan_options(tokens * r.top_k, experts);
    options.fixed &= experts < 100;
    options.has_rows = variation % 7 == 3;
    options.rows = options.has_rows ? tokens * r.top_k / 2 : 0;
    type element = any_float();
    array *x = noise(element, tokens, width, chance(8) ? SHIFTED : TIGHT, 1);
    array *ids = output(I32, tokens, r.top_k, TIGHT),
          *weights = output(F32, tokens, r.top_k, TIGHT);
    RUN(moekit_route(tensor(r.logits), r.top_k, &r.options, tensor(ids), tensor(weights),
                     &context));
    plan separate = make_plan(ids, experts, &options);
    bool fp8_in = variation % 4 == 0, fp8_out = variation % 2 == 0;
    fp8 source = fp8_out ? quantized(x) : (fp8){0};

    plan fused = plan_outputs(tokens, r.top_k, experts, &options);
    array *fused_ids = output(I32, tokens, r.top_k, any_layout());
    array *fused_weights = output(F32, tokens, r.top_k, any_layout());
    fp8 rows = fp8_out ? fp8_outputs_like(source, fused.slots->cols)
                       : (fp8){.codes = output(element, fused.slots->cols, width, TIGHT)};
    RUN(moekit_route_permute(
        tensor(fp8_in ? source.codes : x), tensor(r.logits), r.top_k, &r.options, &options,
        OPTIONS(moekit_permute_options, fp8_in ? tensor(source.scales) : NULL, tensor(rows.scales),
                source.power_of_two),
        tensor(fused_ids), tensor(fused_weights), &fused.tensors, tensor(rows.codes), &context));
    EXPECT_SAME(fused_ids, ids);
    EXPECT_SAME(fused_weights, weights);
    EXPECT_SAME(fused.counts, separate.counts);
    EXPECT_SAME(fused.offsets, separate.offsets);
    EXPECT_SAME(fused.rows, separate.rows);
    EXPECT_SAME(fused.slots, separate.slots);
    EXPECT_ALL(fused.invalid, 0);
    if (fp8_out) {
        expect_permuted_fp8(rows, source, &fused);
    } else {
        expect_permuted(rows.codes, x, &fused);
    }
}
