/* A group's experts against moekit_expert_ffn with all of them, which each rank runs for itself. */
#include <math.h>
#include <stdio.h>

#include "support.h"

enum { EXPERTS = 6, TOP_K = 2, HIDDEN = 40, WIDTH = 8, MOST = 5, MOST_PIECES = 3 };

typedef struct {
    moekit_tensor tensor;
    int64_t shape[3];
} stack;

/* Experts `first` to `first + count` of a matrix with all their rows. */
static const moekit_tensor *some_of(stack *s, matrix *all, int64_t first, int64_t count) {
    const int64_t rows = all->shape[0] / EXPERTS;
    *s = (stack){all->tensor, {count, rows, all->shape[1]}};
    s->tensor = (moekit_tensor){
        row_of(all, first * rows), all->tensor.device, 3, all->tensor.dtype, s->shape, NULL, 0};
    return &s->tensor;
}

typedef struct {
    matrix *x, *ids, *weights, *shared, *grad_y;
} batch;

static matrix *filled(tester *t, moekit_dtype dtype, int64_t rows, int64_t cols, uint64_t seed) {
    matrix *m = make(t, dtype, rows, cols, false);
    fill(m, seed);
    return m;
}

static batch batch_of(tester *t, moekit_dtype dtype, int rank, uint64_t round) {
    uint64_t seed = mix(round, (uint64_t)rank);
    const int64_t tokens = draw(&seed, MOST * MOST_PIECES + 1);
    batch b = {filled(t, dtype, tokens, HIDDEN, seed), make(t, I32, tokens, TOP_K, false),
               filled(t, F32, tokens, TOP_K, seed + 1), filled(t, dtype, tokens, HIDDEN, seed + 2),
               filled(t, dtype, tokens, HIDDEN, seed + 3)};
    FOR(token, tokens)
        FOR(slot, TOP_K) ints(b.ids, token)[slot] = (int32_t)draw(&seed, EXPERTS + 1) - 1;
    return b;
}

static moekit_context with_workspace(tester *t, size_t bytes) {
    moekit_context context = t->context;
    context.workspace = row_of(make(t, U8, 1, (int64_t)bytes, false), 0);
    context.workspace_size = bytes;
    return context;
}

typedef struct {
    matrix *y, *x, *weights, *down;
} results;

static results make_results(tester *t, const batch *b, matrix *grad_down) {
    const moekit_dtype dtype = b->x->tensor.dtype;
    const int64_t tokens = b->x->shape[0];
    return (results){make(t, dtype, tokens, HIDDEN, false), make(t, dtype, tokens, HIDDEN, false),
                     make(t, F32, tokens, TOP_K, false), grad_down};
}

/* Adds to the gradient of down, unless it is the first. */
static results run_alone(tester *t, const batch *b, matrix *gate_up, matrix *down,
                         matrix *grad_down, bool is_first) {
    stack s[3];
    const results r = make_results(t, b, grad_down);
    const moekit_tensor *first = some_of(&s[0], gate_up, 0, EXPERTS),
                        *second = some_of(&s[1], down, 0, EXPERTS);
    const moekit_ffn_options options =
        SIZED(moekit_ffn_options, .shared = given(b->shared), .batch_invariant = 1,
              .preactivation =
                  given(make(t, b->x->tensor.dtype, b->x->shape[0] * TOP_K, 2 * WIDTH, false)));
    const moekit_context context = with_workspace(t, 1 << 18);
    SUCCEEDS(t, moekit_expert_ffn(given(b->x), given(b->ids), given(b->weights), first, second,
                                  &options, given(r.y), &context));
    SUCCEEDS(t, moekit_expert_ffn_backward(
                    given(b->grad_y), given(b->x), given(b->ids), given(b->weights), first, second,
                    &options,
                    &SIZED(moekit_ffn_gradients, given(r.x), given(r.weights),
                           .down = some_of(&s[2], grad_down, 0, EXPERTS), .accumulate = !is_first),
                    &context));
    return r;
}

static void expect_close(tester *t, const matrix *got, const matrix *expected, int64_t first,
                         int64_t count) {
    for (int64_t row = first * HIDDEN; row < (first + count) * HIDDEN; row++) {
        const float *a = (float *)row_of(got, row), *b = (float *)row_of(expected, row);
        /* Terms reach 10^6, and are added in another order. */
        FOR(col, WIDTH) REQUIRE(t, fabsf(a[col] - b[col]) <= 4 + 1e-4F * fabsf(b[col]));
    }
}

static void run_round(tester *t, moekit_ep *ep, const moekit_ep_sizes *sizes, uint64_t round) {
    const moekit_dtype dtype = round % 2 ? F32 : BF16;
    const int64_t local = sizes->local_experts, spare = EXPERTS % t->ranks,
                  first = t->rank * (EXPERTS / t->ranks) + (t->rank < spare ? t->rank : spare);
    const bool mapped_gpus = t->device.type == MOEKIT_CUDA && !t->sends_messages;
    matrix *gate_up = filled(t, dtype, EXPERTS * 2 * WIDTH, HIDDEN, round),
           *down = filled(t, dtype, EXPERTS * HIDDEN, WIDTH, ~round),
           *all_grads = make(t, dtype, EXPERTS * HIDDEN, WIDTH, false);
    results expected = {0};
    FOR(rank, t->ranks) {
        const batch theirs = batch_of(t, dtype, (int)rank, round);
        const results r = run_alone(t, &theirs, gate_up, down, all_grads, rank == 0);
        if (rank == t->rank) expected = r;
    }
    const batch b = batch_of(t, dtype, t->rank, round);
    const results got = make_results(t, &b, make(t, dtype, EXPERTS * HIDDEN, WIDTH, false));
    stack s[3];
    const moekit_tensor *mine[] = {some_of(&s[0], gate_up, first, local),
                                   some_of(&s[1], down, first, local),
                                   some_of(&s[2], got.down, first, local)};
    const int64_t kept = (int64_t)(round + (uint64_t)t->rank) % (MOST_PIECES + 1);
    const moekit_ffn_options experts = SIZED(
        moekit_ffn_options, .shared = given(b.shared), .batch_invariant = 1,
        .preactivation = kept ? given(make(t, dtype, kept * sizes->rows, 2 * WIDTH, false)) : NULL);
    const moekit_ep_ffn_options options =
        SIZED(moekit_ep_ffn_options, &experts, mapped_gpus || round % 5 == 0 ? MOST_PIECES : 0);
    moekit_context contexts[2];
    FOR(direction, 2)
        contexts[direction] = with_workspace(
            t, moekit_ep_ffn_workspace_size(ep, given(b.x), mine[0], mine[1], &options,
                                            (moekit_direction)direction, round % 3 ? SIZE_MAX : 0));
    void *graph = NULL, **replays = mapped_gpus && round % 4 < 2 ? &graph : NULL;
    const bool captured = begin_replayable(t, replays);
    SUCCEEDS(t, moekit_ep_expert_ffn(ep, given(b.x), given(b.ids), given(b.weights), mine[0],
                                     mine[1], &options, given(got.y), &contexts[0]));
    SUCCEEDS(t, moekit_ep_expert_ffn_backward(
                    ep, given(b.grad_y), given(b.x), given(b.ids), given(b.weights), mine[0],
                    mine[1], &options,
                    &SIZED(moekit_ffn_gradients, given(got.x), given(got.weights), .down = mine[2]),
                    &contexts[1]));
    end_replayable(t, replays, captured);
    SUCCEEDS(t, moekit_ep_check(ep, &t->context));
    forget_graph(&graph);
    FOR(token, b.x->shape[0]) {
        REQUIRE(t, same_row(got.y, token, expected.y, token));
        REQUIRE(t, same_row(got.x, token, expected.x, token));
        REQUIRE(t, same_row(got.weights, token, expected.weights, token));
    }
    if (dtype.bits == 32) expect_close(t, got.down, all_grads, first, local);
}

void random_experts(tester *t, int64_t rounds) {
    const moekit_ep_options options =
        SIZED(moekit_ep_options, .num_experts = EXPERTS, .top_k = TOP_K, .hidden = HIDDEN,
              .max_tokens = MOST, .window_ranks = t->window_ranks, .dtype = F32);
    moekit_ep_sizes sizes = {.size = sizeof sizes};
    moekit_ep *ep = NULL;
    SUCCEEDS(t, moekit_ep_measure(&options, t->rank, t->ranks, &sizes));
    SUCCEEDS(t, t->create(t, &options, &ep));
    const size_t used = t->used;
    FOR(round, rounds) {
        snprintf(t->place, sizeof t->place, "round %d of the experts", (int)round);
        run_round(t, ep, &sizes, (uint64_t)round);
        t->used = used;
    }
    SUCCEEDS(t, moekit_ep_close(ep, &t->context));
}
