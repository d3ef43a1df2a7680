#include "cases.h"

array *random_ids(int64_t tokens, int64_t top_k, int64_t experts) {
    type element = any_int();
    array *ids = input(element, tokens, top_k, any_layout());
    int64_t used = chance(4) ? 1 + below(experts < 3 ? experts : 3) : experts,
            gaps = PICK(3, 20, 1 << 30);
    FOR(token, tokens)
        FOR(slot, top_k)
            set(ids, token, slot,
                (double)(chance(gaps) ? PICK(-1, experts) : experts - 1 - below(used)));
    return ids;
}

moekit_plan_options random_plan_options(int64_t slots, int64_t experts) {
    moekit_plan_options options = {.size = sizeof options,
                                   .align = PICK(0, 1, 1, 3, 4, experts > 64 ? 2 : 128)};
    options.has_capacity = chance(3);
    options.capacity = options.has_capacity ? below(2 * slots / experts + 3) : 0;
    options.fixed = options.has_capacity && chance(2);
    return options;
}

plan plan_outputs(int64_t tokens, int64_t top_k, int64_t experts,
                  const moekit_plan_options *options) {
    int64_t rows = -1;
    REQUIRE(moekit_plan_rows(tokens, top_k, experts, options, &rows) == MOEKIT_OK);
    plan p = {output(I32, 1, experts, TIGHT),    output(I32, 1, experts + 1, SHIFTED),
              output(I32, tokens, top_k, TIGHT), output(I32, 1, rows, TIGHT),
              output(I32, 1, 1, TIGHT),          {0}};
    p.tensors = *OPTIONS(moekit_plan_tensors, tensor(p.counts), tensor(p.offsets), tensor(p.rows),
                         tensor(p.slots), tensor(p.invalid));
    give_workspace(moekit_plan_workspace_size(tokens, top_k, experts));
    return p;
}

plan make_plan(const array *ids, int64_t experts, const moekit_plan_options *options) {
    plan p = plan_outputs(ids->rows, ids->cols, experts, options);
    RUN(moekit_plan(tensor(ids), experts, options, &p.tensors, &context));
    return p;
}

static void check_block_experts(const plan *p, const array *ids, int64_t block) {
    array *experts = output(I32, 1, ceil_div(p->slots->cols, block), TIGHT);
    RUN(moekit_block_experts(&p->tensors, block, tensor(experts), &context));
    FOR(i, experts->cols) {
        int64_t slot = (int64_t)get(p->slots, 0, i * block);
        EXPECT(experts, 0, i, slot < 0 ? -1 : get(ids, slot / ids->cols, slot % ids->cols), 0);
    }
}

static void check_plan(const array *ids, int64_t experts, const moekit_plan_options *options) {
    plan p = make_plan(ids, experts, options);
    int64_t align = options->align ? options->align : 1, top_k = ids->cols,
            slots = ids->rows * top_k;
    int64_t capacity = options->has_capacity ? options->capacity : slots,
            full = ceil_div(capacity, align) * align;
    int64_t rows = (slots + (slots < experts ? slots : experts) * (align - 1)) / align * align;
    REQUIRE(p.slots->cols == (options->fixed || (options->has_capacity && experts * full < rows)
                                  ? experts * full
                                  : rows));

    int64_t *counts = scratch(experts, sizeof *counts),
            *starts = scratch(experts + 1, sizeof *starts),
            *owners = scratch(p.slots->cols, sizeof *owners);
    int64_t *positions = scratch(slots, sizeof *positions), invalid = 0;
    FOR(slot, slots) {
        int64_t id = (int64_t)get(ids, slot / top_k, slot % top_k);
        invalid += id < -1 || id > experts;
        positions[slot] = id >= 0 && id < experts && counts[id] < capacity ? counts[id]++ : -1;
    }
    FOR(e, experts)
        starts[e + 1] = starts[e] + (options->fixed ? full : ceil_div(counts[e], align) * align);
    FOR(e, experts) EXPECT(p.counts, 0, e, (double)counts[e], 0);
    FOR(e, experts + 1) EXPECT(p.offsets, 0, e, (double)starts[e], 0);
    FOR(slot, slots) {
        int64_t row = positions[slot] < 0
                          ? -1
                          : starts[(int64_t)get(ids, slot / top_k, slot % top_k)] + positions[slot];
        const double id = get(ids, slot / top_k, slot % top_k);
        const bool lost = id < -1 || id > (double)experts;
        EXPECT(p.rows, slot / top_k, slot % top_k, lost ? MOEKIT_LOST_ROW : (double)row, 0);
        if (row >= 0) owners[row] = slot + 1;
    }
    FOR(row, p.slots->cols) EXPECT(p.slots, 0, row, (double)owners[row] - 1, 0);
    EXPECT_ALL(p.invalid, (double)invalid);
    check_block_experts(&p, ids, chance(2) ? 1 : align);
}

void plan_random(int variation) {
    int64_t tokens = variation % 30 == 0 ? 0 : PICK(1, 2, 16, 65, 128, 257, 1000),
            top_k = PICK(1, 2, 8, 10, 33), experts = PICK(1, 3, 8, 33, 128, 384, 512, 1025, 4096);
    moekit_plan_options options = random_plan_options(tokens * top_k, experts);
    check_plan(random_ids(tokens, top_k, experts), experts, &options);
}

void plan_large(int variation) {
    int64_t experts = (int64_t[]){8, 256, 513, 4096}[variation % 4],
            tokens = variation < 4 ? 16385 : 70001;
    moekit_plan_options options = random_plan_options(tokens * 8, experts);
    check_plan(random_ids(tokens, 8, experts), experts, &options);
}

void plan_small_examples(int variation) {
    (void)variation;
    plan p = make_plan(listed(I64, 2, 2, (double[]){0, -1, 1, 0}), 2, NULL);
    EXPECT_ALL(p.counts, 2, 1);
    EXPECT_ALL(p.rows, 0, -1, 2, 1);
    EXPECT_ALL(p.slots, 0, 3, 2, -1);

    p = make_plan(listed(I32, 4, 2, (double[]){0, 1, 1, 0, 0, 1, 0, 1}), 2,
                  OPTIONS(moekit_plan_options, .capacity = 8, .has_capacity = 1));
    EXPECT_ALL(p.counts, 4, 4);
}

void plan_invalid_ids(int variation) {
    int64_t tokens = (int64_t[]){3, 200, 5000}[variation];
    array *ids = input(I64, tokens, 2, TIGHT);
    set(ids, 1, 1, 9);
    set(ids, 2, 0, -2);
    set(ids, tokens - 1, 1, 0x1p32 + 1);
    if (on_gpu) {
        check_plan(ids, 8, OPTIONS(moekit_plan_options, .align = 4));
    } else {
        plan p = plan_outputs(tokens, 2, 8, NULL);
        REFUSED(moekit_plan(tensor(ids), 8, NULL, &p.tensors, &context), MOEKIT_ERROR_VALUE,
                "ids: expected ids from -1 to 8, got 9 at token 1, slot 1");
    }
}
