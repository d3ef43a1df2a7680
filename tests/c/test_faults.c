/* Input that the CPU refuses and a GPU cannot: what it concerns is NaN, and all else is right.
 * Plans, and the experts' calls, have theirs beside their other cases. */
#include "cases.h"

static void need_gpu(void) {
    if (!on_gpu) skip("the CPU refuses this input");
}

double bad_id(const array *ids, int64_t experts) {
    return (double)PICK(-2, -9, experts + 1, ids->type == I64 ? INT64_C(1) << 32 : INT32_MIN);
}

void expect_all_nan(const array *a) {
    FOR(row, a ? a->rows : 0)
        FOR(col, a->cols) EXPECT(a, row, col, NAN, 0);
}

typedef struct {
    array *ids, *weights, *grad_logits;
} routed;

static routed route_both_ways(const routing *r, const array *grad) {
    const int64_t tokens = r->logits->rows;
    const routed out = {output(I32, tokens, r->top_k, TIGHT), output(F32, tokens, r->top_k, TIGHT),
                        NULL};
    RUN(moekit_route(tensor(r->logits), r->top_k, &r->options, tensor(out.ids), tensor(out.weights),
                     &context));
    array *grad_logits = output(r->logits->type, tokens, r->logits->cols, TIGHT);
    RUN(moekit_route_backward(tensor(grad), tensor(r->logits), tensor(out.ids), &r->options,
                              tensor(grad_logits), &context));
    return (routed){out.ids, out.weights, grad_logits};
}

void faults_in_given_ids(int variation) {
    need_gpu();
    routing r = random_routing(variation % 2 ? 3 : 70);
    const int64_t tokens = r.logits->rows, experts = r.logits->cols;
    array *ids = random_ids(tokens, r.top_k, experts);
    r.options.given_ids = tensor(ids);
    const array *grad = noise(F32, tokens, r.top_k, TIGHT, 1);
    const routed good = route_both_ways(&r, grad);
    const int64_t bad_token = below(tokens), bad_slot = below(r.top_k);
    set(ids, bad_token, bad_slot, bad_id(ids, experts));
    const routed bad = route_both_ways(&r, grad);
    FOR(token, tokens) {
        const bool spoiled = token == bad_token && !is_padding(r.mask, token);
        FOR(slot, r.top_k) {
            const double id = spoiled && slot == bad_slot ? -2 : get(good.ids, token, slot);
            EXPECT(bad.ids, token, slot, id, 0);
            EXPECT(bad.weights, token, slot,
                   spoiled && id != -1 ? NAN : get(good.weights, token, slot), 0);
        }
        FOR(e, experts)
            EXPECT(bad.grad_logits, token, e, spoiled ? NAN : get(good.grad_logits, token, e), 0);
    }
}

/* The last sequence's counts have a negative one. */
static void check_negative_counts(const array *counts, int64_t length) {
    const int64_t sequences = counts->rows, experts = counts->cols, tokens = sequences * length;
    const array *logits = noise(F32, tokens, experts, TIGHT, 1), *one = noise(F32, 1, 1, TIGHT, 1),
                *bias = noise(F32, 1, experts, TIGHT, 1),
                *last = copy_rows(counts, sequences - 1, 1, TIGHT);
    const moekit_status status = on_gpu ? MOEKIT_OK : MOEKIT_ERROR_VALUE;
    const char *words = "counts: expected at least 0";
    array *loss = output(F32, 1, 1, TIGHT);
    give_workspace(moekit_loss_workspace_size(tokens, sequences));
    REFUSED(moekit_balance_loss(tensor(logits), tensor(counts), NULL, tensor(loss), &context),
            status, words);
    array *grad = output(F32, tokens, experts, TIGHT);
    give_workspace(moekit_loss_workspace_size(tokens, sequences));
    REFUSED(moekit_balance_loss_backward(tensor(one), tensor(logits), tensor(counts), NULL,
                                         tensor(grad), &context),
            status, words);
    array *new_bias = output(F32, 1, experts, TIGHT);
    REFUSED(moekit_balance_bias(tensor(bias), tensor(last), 0.5F, tensor(new_bias), &context),
            status, words);
    if (!on_gpu) return;
    expect_all_nan(loss);
    expect_all_nan(new_bias);
    FOR(token, tokens)
        FOR(e, experts) REQUIRE(!isnan(get(grad, token, e)) == (token < tokens - length));
}

void faults_in_counts(int variation) {
    const int64_t sequences = 1 + variation % 3, length = variation < 3 ? 5 : 700,
                  experts = PICK(2, 8, 600);
    array *counts = input(any_int(), sequences, experts, TIGHT);
    FOR(sequence, sequences)
        FOR(e, experts) set(counts, sequence, e, 3);
    set(counts, sequences - 1, below(experts), -1);
    check_negative_counts(counts, length);
    if (!on_gpu) return;

    array *ids = random_ids(sequences * length, 3, experts);
    set(ids, ids->rows - 1 - below(length), below(3), bad_id(ids, experts));
    counts = output(I32, sequences, experts, TIGHT);
    RUN(moekit_count(tensor(ids), NULL, tensor(counts), &context));
    FOR(sequence, sequences)
        FOR(e, experts) {
            const double count = get(counts, sequence, e);
            REQUIRE(sequence == sequences - 1 ? count < -0x1p20 : count >= 0);
        }
    check_negative_counts(counts, length);
    /* Summed in int32 over any number of ranks, some stay negative. */
    for (uint32_t ranks = 1; ranks <= MOEKIT_MAX_RANKS; ranks++) {
        uint32_t signs = 0;
        FOR(e, 2) signs |= ranks * (uint32_t)(int32_t)get(counts, sequences - 1, e);
        REQUIRE(signs >> 31);
    }
}

void faults_pass_the_gates(int variation) {
    (void)variation;
    const array *ids = listed(I64, 3, 2, (double[]){0, -2, 1, 0, 9, 1});
    const array *weights = input(F32, 3, 2, TIGHT), *draws = listed(F32, 1, 3, (double[]){1, 1, 1});
    array *kept = output(I64, 3, 2, TIGHT);
    RUN(moekit_random_routing(tensor(ids), tensor(weights), tensor(draws), tensor(kept), &context));
    EXPECT_ALL(kept, 0, -2, 1, -1, 9, -1);

    const array *counts = listed(I32, 2, 2, (double[]){INT32_MIN + 2.0, -1, 3, 3}),
                *capacities = listed(I32, 1, 2, (double[]){2, 2});
    array *granted = output(I32, 2, 2, TIGHT);
    RUN(moekit_share_capacity(tensor(counts), tensor(capacities), tensor(granted), &context));
    EXPECT_ALL(granted, INT32_MIN + 2.0, 0, 2, 2);
    if (!on_gpu) return;

    FOR(spoiled, 2) {
        const array *own = spoiled ? copy_rows(granted, 0, 1, TIGHT) : NULL;
        kept = output(I64, 3, 2, TIGHT);
        give_workspace(moekit_drop_workspace_size(3, 2, 2));
        RUN(moekit_drop(tensor(ids), 2, 1, OPTIONS(moekit_drop_options, NULL, tensor(own)),
                        tensor(kept), &context));
        spoiled ? EXPECT_ALL(kept, -2, -2, -1, -2, -2, -1) : EXPECT_ALL(kept, 0, -2, 1, -1, -2, -1);
    }
}

void faults_reach_dense_matrices(int variation) {
    const int64_t experts = variation % 2 ? 5 : 70;
    const type element = (type[]){I32, F32, BF16}[variation / 2];
    const double fault = element == I32 ? (double)MOEKIT_LOST_ROW : NAN,
                 nothing = element == I32 ? -1 : 0;
    const array *ids = listed(I32, 3, 2, (double[]){0, (double)experts, 0, -2, 0, -1}),
                *values = listed(element, 3, 2, (double[]){7, 8, 7, 8, 7, fault});
    array *sevens = input(element, 3, experts, TIGHT);
    FOR(token, 3)
        FOR(e, experts) set(sevens, token, e, 7);
    array *dense = output(element, 3, experts, any_layout());
    const moekit_status status = on_gpu ? MOEKIT_OK : MOEKIT_ERROR_VALUE;
    REFUSED(moekit_to_dense(tensor(ids), tensor(values), experts, tensor(dense), NULL, &context),
            status, "got -2 at token 1, slot 1");
    array *back = output(element, 3, 2, any_layout());
    REFUSED(moekit_from_dense(tensor(sevens), tensor(ids), tensor(back), &context), status,
            "got -2 at token 1, slot 1");
    FOR(token, on_gpu ? 3 : 0) {
        FOR(e, experts) EXPECT(dense, token, e, token == 1 ? fault : e ? nothing : 7, 0);
        FOR(slot, 2) EXPECT(back, token, slot, !slot ? 7 : token == 1 ? fault : nothing, 0);
    }
}

void faults_in_chunks(int variation) {
    enum { ROWS = 700 };
    static const double SIZES[][3] = {{1, -1, 5}, {400, 300, 1}, {0x1p32, 1, 1}, {1, 2, 3}},
                        ORDERS[][3] = {{2, 0, 1}, {2, 0, 2}, {2, 0, 3}, {-1, 0, 1}};
    const array *sizes = listed(I64, 1, 3, SIZES[variation < 3 ? variation : 3]),
                *order = listed(I32, 1, 3, ORDERS[variation < 3 ? 0 : variation - 2]);
    array *rows = output(I32, ROWS, 1, TIGHT), *slots = output(I32, 1, ROWS, TIGHT);
    const moekit_plan_tensors *p =
        OPTIONS(moekit_plan_tensors, .rows = tensor(rows), .slots = tensor(slots));
    REFUSED(moekit_plan_chunks(tensor(sizes), tensor(order), p, &context),
            on_gpu ? MOEKIT_OK : MOEKIT_ERROR_VALUE, variation < 3 ? "sizes" : "order");
    FOR(row, on_gpu ? 0 : ROWS) { /* as if a GPU had made the plan */
        set(rows, row, 0, MOEKIT_LOST_ROW);
        set(slots, 0, row, MOEKIT_LOST_ROW);
    }
    const type element = (type)(variation % 3);
    const int64_t width = variation % 2 ? 16 : 5;
    const array *x = noise(element, ROWS, width, TIGHT, 1);
    array *moved = output(element, ROWS, width, TIGHT);
    RUN(moekit_permute(tensor(x), p, NULL, tensor(moved), &context));
    expect_all_nan(moved);
    array *y = output(element, ROWS, width, TIGHT);
    RUN(moekit_combine(tensor(x), p, NULL, NULL, tensor(y), &context));
    expect_all_nan(y);
    array *grad_rows = output(element, ROWS, width, TIGHT), *dots = output(F32, ROWS, 1, TIGHT);
    RUN(moekit_combine_backward(tensor(x), tensor(x), p, NULL, tensor(grad_rows), tensor(dots),
                                &context));
    expect_all_nan(grad_rows);
    expect_all_nan(dots);
}
