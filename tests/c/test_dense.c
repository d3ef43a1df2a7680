/* What the drop-in layers need: dense matrices, plans from masks and chunks, and Paddle's FP8. */
#include "cases.h"

void dense_random(int variation) {
    const int64_t tokens = variation == 0 ? 0 : PICK(1, 5, 70), top_k = PICK(1, 3, 8, 40),
                  experts = PICK(1, 7, 32, 33, 300);
    const type from = chance(3) ? I32 : any_float(), to = from == I32 ? I32 : any_float();
    const bool bitmap = chance(2);
    const double nothing = from == I32 ? -1 : 0;
    array *ids = random_ids(tokens, top_k, experts),
          *values = input(from, tokens, top_k, any_layout());
    FOR(token, tokens)
        FOR(slot, top_k) set(values, token, slot, (double)below(999));
    array *dense = output(to, tokens, experts, any_layout());
    array *mask =
        output(bitmap ? U8 : BOOL, tokens, bitmap ? ceil_div(experts, 8) : experts, any_layout());
    RUN(moekit_to_dense(tensor(ids), tensor(values), experts, tensor(dense), tensor(mask),
                        &context));
    array *back = output(to == I32 ? I32 : F32, tokens, top_k, any_layout());
    RUN(moekit_from_dense(tensor(dense), tensor(ids), tensor(back), &context));
    FOR(token, tokens) {
        FOR(e, bitmap ? 8 * mask->cols : experts) {
            int64_t last = -1;
            FOR(slot, top_k)
                if (e < experts && get(ids, token, slot) == (double)e) last = slot;
            REQUIRE((bitmap ? (int)get(mask, token, e / 8) >> e % 8 & 1
                            : (int)get(mask, token, e)) == (last >= 0));
            const double value = last < 0 ? nothing : get(values, token, last);
            if (e < experts) EXPECT(dense, token, e, to == I32 ? value : round_to(to, value), 0);
        }
        FOR(slot, top_k) {
            const int64_t id = (int64_t)get(ids, token, slot);
            EXPECT(back, token, slot, id >= 0 && id < experts ? get(dense, token, id) : nothing, 0);
        }
    }
}

static void check_mask_plan(const array *mask, const plan *p, int64_t align) {
    int64_t row = 0, *owners = scratch(p->slots->cols, sizeof *owners);
    FOR(e, mask->cols) {
        EXPECT(p->offsets, 0, e, (double)row, 0);
        FOR(token, mask->rows) {
            const bool chosen = get(mask, token, e) != 0, fits = chosen && row < p->slots->cols;
            EXPECT(p->rows, token, e, fits ? (double)row : chosen ? MOEKIT_LOST_ROW : -1, 0);
            if (fits) owners[row] = token * mask->cols + e + 1;
            row += chosen;
        }
        row = ceil_div(row, align) * align;
    }
    EXPECT(p->offsets, 0, mask->cols, (double)row, 0);
    FOR(r, p->slots->cols) EXPECT(p->slots, 0, r, (double)owners[r] - 1, 0);
}

/* A packed row map must move what the map itself moves. */
static void check_packed(const plan *p) {
    const int64_t tokens = p->rows->rows, experts = p->rows->cols,
                  cells = experts < 2 ? 2 : experts, hidden = PICK(3, 16), count = p->slots->cols;
    array *row_weights = noise(F32, 1, count, TIGHT, 1), *rows = output(I32, tokens, cells, TIGHT),
          *weights = output(F32, tokens, cells, TIGHT);
    RUN(moekit_pack_row_map(tensor(p->rows), tensor(row_weights), tensor(rows), tensor(weights),
                            &context));
    const moekit_plan_tensors packed =
        *OPTIONS(moekit_plan_tensors, .rows = tensor(rows), .slots = tensor(p->slots));
    array *x = noise(BF16, tokens, hidden, TIGHT, 1);
    FOR(token, tokens) set(x, token, 0, -0.0);
    array *moved = output(BF16, count, hidden, TIGHT);
    RUN(moekit_permute(tensor(x), &packed, NULL, tensor(moved), &context));
    FOR(row, count)
        FOR(col, hidden) {
            const int64_t slot = (int64_t)get(p->slots, 0, row);
            EXPECT(moved, row, col, slot < 0 ? 0 : get(x, slot / experts, col), 0);
        }
    array *y = output(BF16, tokens, hidden, TIGHT);
    RUN(moekit_combine(tensor(moved), &packed, NULL, NULL, tensor(y), &context));
    array *grad_rows = output(BF16, count, hidden, TIGHT),
          *dots = output(F32, tokens, cells, TIGHT);
    RUN(moekit_combine_backward(tensor(x), tensor(moved), &packed, NULL, tensor(grad_rows),
                                tensor(dots), &context));
    EXPECT_SAME(grad_rows, moved);
    FOR(token, tokens) {
        int64_t used = 0;
        bool lost = false;
        double square = 0;
        FOR(col, hidden) square += get(x, token, col) * get(x, token, col);
        FOR(e, experts) {
            const double row = get(p->rows, token, e);
            if (row == -1) continue;
            lost |= row < 0;
            EXPECT(rows, token, used, row, 0);
            EXPECT(weights, token, used, row < 0 ? 0 : get(row_weights, 0, (int64_t)row), 0);
            EXPECT(dots, token, used, row < 0 ? NAN : square, 1e-5 * square);
            used++;
        }
        for (int64_t cell = used; cell < cells; cell++) {
            EXPECT(rows, token, cell, MOEKIT_NO_MORE_ROWS, 0);
            EXPECT(weights, token, cell, 0, 0);
            EXPECT(dots, token, cell, 0, 0);
        }
        FOR(col, hidden)
            EXPECT(y, token, col, lost ? NAN : round_to(BF16, (double)used * get(x, token, col)),
                   0);
        REQUIRE(lost || (signbit(get(y, token, 0)) != 0) == (used == 1));
    }
}

void mask_plans_random(int variation) {
    const int64_t tokens = variation == 0 ? 0 : PICK(1, 9, 140), experts = PICK(1, 8, 21, 300),
                  one_in = PICK(1, 2, experts, 1 + experts / 8);
    array *mask = input((type)PICK(BOOL, U8, I32, I64), tokens, experts, any_layout());
    int64_t ones = 0;
    FOR(token, tokens)
        FOR(e, experts) {
            set(mask, token, e, chance(one_in));
            ones += get(mask, token, e) != 0;
        }
    const moekit_plan_options options = {.size = sizeof options,
                                         .align = PICK(1, 1, 4),
                                         .rows = PICK(ones, ones / 2, 2 * ones + 5),
                                         .has_rows = 1,
                                         .from_mask = 1};
    const plan p = make_plan(mask, experts, &options);
    check_mask_plan(mask, &p, options.align);
    check_packed(&p);
}

void chunks_random(int variation) {
    const int64_t chunks = variation == 0 ? 0 : PICK(1, 4, 300);
    array *sizes = input(any_int(), 1, chunks, TIGHT), *order = input(any_int(), 1, chunks, TIGHT);
    int64_t *starts = scratch(chunks + 1, sizeof *starts), row = 0;
    FOR(i, chunks) {
        const int64_t other = below(i + 1), size = chance(3) ? 0 : below(chunks > 4 ? 9 : 600);
        set(order, 0, i, get(order, 0, other));
        set(order, 0, other, (double)i);
        set(sizes, 0, i, (double)size);
        starts[i + 1] = starts[i] + size;
    }
    const int64_t count = starts[chunks] + PICK(0, 3);
    array *rows = output(I32, count, 1, TIGHT), *slots = output(I32, 1, count, TIGHT);
    const moekit_plan_tensors *p =
        OPTIONS(moekit_plan_tensors, .rows = tensor(rows), .slots = tensor(slots));
    RUN(moekit_plan_chunks(tensor(sizes), tensor(order), p, &context));
    FOR(i, chunks + 1) {
        const int64_t chunk = i < chunks ? (int64_t)get(order, 0, i) : chunks;
        for (int64_t token = starts[chunk]; token < (i < chunks ? starts[chunk + 1] : count);
             token++, row++) {
            EXPECT(rows, token, 0, (double)row, 0);
            EXPECT(slots, 0, row, (double)token, 0);
        }
    }
    if (on_gpu || chunks < 2) return;
    set(order, 0, 0, get(order, 0, 1));
    REFUSED(moekit_plan_chunks(tensor(sizes), tensor(order), p, &context), MOEKIT_ERROR_VALUE,
            "twice");
}

void quantize_by_multiplier(int variation) {
    const int64_t rows = PICK(1, 3, 130), cols = PICK(4, 128, 136, 640),
                  block_rows = PICK(1, 1, 128);
    const moekit_quantize_options options = {.size = sizeof options,
                                             .block_rows = block_rows,
                                             .power_of_two = variation % 2,
                                             .by_multiplier = 1,
                                             .epsilon = chance(3) ? 0.5F : 0};
    array *x = noise(chance(2) ? BF16 : F32, rows, cols, any_layout(), 1);
    const double sizes[] = {1, 0, 1e-38, 1e30, 1e-3}, size = sizes[variation % 5];
    FOR(row, rows)
        FOR(col, cols)
            set(x, row, col, chance(900) ? (chance(2) ? NAN : -INFINITY) : size * get(x, row, col));
    array *codes = output(E4M3, rows, cols, any_layout()),
          *scales = output(F32, ceil_div(rows, block_rows), ceil_div(cols, 128), TIGHT);
    RUN(moekit_quantize(tensor(x), &options, tensor(codes), tensor(scales), &context));
    FOR(band, scales->rows)
        FOR(block, scales->cols) {
            const int64_t top = band * block_rows, left = block * 128,
                          height = rows - top < block_rows ? rows - top : block_rows,
                          width = cols - left < 128 ? cols - left : 128;
            float bound = options.epsilon;
            FOR(i, height)
                FOR(j, width) bound = fmaxf(bound, fabsf((float)get(x, top + i, left + j)));
            float multiplier = bound == 0 ? 1 : 448 / bound;
            if (isinf(multiplier)) multiplier = 0x1.fep127F;
            if (options.power_of_two && multiplier > 0) multiplier = ldexpf(1, ilogbf(multiplier));
            EXPECT(scales, band, block, 1 / multiplier, 0);
            FOR(i, height)
                FOR(j, width)
                    EXPECT(codes, top + i, left + j,
                           round_to(E4M3, (float)get(x, top + i, left + j) * multiplier), 0);
        }
}
