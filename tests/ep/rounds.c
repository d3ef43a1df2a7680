/* Random groups run random rounds, back to back. The order of rows is worked out here with plain
 * loops, and their bits come from the operations of a single rank, on the CPU. */
#include <stdio.h>

#include "support.h"

enum { MOST_RANKS = 8, MOST_PLACES = 48, ROUNDS_A_GROUP = 100, REPLAYS = 4 };

typedef struct {
    tester *t;
    moekit_ep *ep;
    moekit_ep_options options;
    moekit_ep_sizes sizes;
    int places, owners[MOST_PLACES], experts[MOST_PLACES];
    void *graphs[2];
} group;

/* One rank's side of a round. `results` has a row for each slot: what its expert will answer. */
typedef struct {
    int64_t tokens;
    matrix *ids, *places, *x, *weights, *results, *grad_y;
    matrix *codes, *scales, *result_codes, *result_scales;
} party;

typedef struct {
    bool borrow, in_place, sends_fp8, quantizes, returns_fp8, summed, weighted, defer, restore,
        backward, ragged, graph;
    int scale_format;
    party of[MOST_RANKS];
    handle h;
    matrix *sources; /* as expected, or as shuffled for a restore */
    int64_t end;
    uint64_t delays;
} trip;

static void place_experts(group *g, uint64_t *seed) {
    const int ranks = g->t->ranks, experts = (int)g->options.num_experts;
    g->places = 0;
    if (draw(seed, 2)) {
        FOR(rank, ranks)
            FOR(i, experts / ranks + (rank < experts % ranks)) {
                g->owners[g->places] = (int)rank;
                g->experts[g->places] = g->places;
                g->places++;
            }
        return;
    }
    const int64_t cells = experts + draw(seed, 6);
    matrix *table = make(g->t, I32, ranks, cells, false);
    FOR(rank, ranks)
        FOR(cell, cells) ints(table, rank)[cell] = -1;
    FOR(cell, cells)
        ints(table, draw(seed, ranks))[cell] =
            (int32_t)(cell < experts ? experts - 1 - cell : draw(seed, 2) % experts);
    FOR(rank, ranks)
        FOR(cell, cells) {
            if (ints(table, rank)[cell] < 0) continue;
            g->owners[g->places] = (int)rank;
            g->experts[g->places++] = ints(table, rank)[cell];
        }
    g->options.placement = on_cpu(table);
}

static int place_of(const group *g, int64_t rank, int64_t token, int32_t id) {
    int found[MOST_PLACES], count = 0;
    FOR(place, g->places)
        if (g->experts[place] == id) found[count++] = (int)place;
    return count ? found[(token + rank) % count] : -1;
}

static matrix *make_scales(const group *g, const trip *r, int64_t rows) {
    const int64_t blocks = (g->options.hidden + 127) / 128;
    const moekit_dtype formats[] = {F32, U8, I32};
    return make(g->t, formats[r->scale_format], rows,
                r->scale_format == 2 ? (blocks + 3) / 4 : blocks, r->ragged);
}

static void quantize(const group *g, const trip *r, const matrix *x, matrix **codes,
                     matrix **scales) {
    *codes = make(g->t, E4M3, x->shape[0], x->shape[1], r->ragged);
    *scales = make_scales(g, r, x->shape[0]);
    SUCCEEDS(g->t,
             moekit_quantize(on_cpu(x), NULL, on_cpu(*codes), on_cpu(*scales), &g->t->context));
}

static party make_party(const group *g, const trip *r, int64_t rank, int64_t tokens,
                        uint64_t seed) {
    tester *t = g->t;
    const int64_t k = g->options.top_k, hidden = g->options.hidden,
                  experts = g->options.num_experts;
    const int64_t choice = draw(&seed, 4) ? experts : 1 + draw(&seed, 2) % experts; /* skew */
    party p = {.tokens = tokens, .ids = make(t, I32, tokens, k, r->ragged)};
    p.places = make(t, I32, tokens, k, false);
    p.weights = r->weighted ? make(t, F32, tokens, k, r->ragged) : NULL;
    FOR(token, tokens)
        FOR(slot, k) {
            const int64_t none[] = {-1, experts};
            ints(p.ids, token)[slot] =
                (int32_t)(draw(&seed, 8) ? draw(&seed, choice) : none[draw(&seed, 2)]);
            ints(p.places, token)[slot] = place_of(g, rank, token, ints(p.ids, token)[slot]);
            if (p.weights)
                ((float *)row_of(p.weights, token))[slot] = (float)draw(&seed, 100000) / 77777;
        }
    fill(p.x = make(t, g->options.dtype, tokens, hidden, r->ragged), mix(seed, 1));
    fill(p.grad_y = make(t, g->options.dtype, tokens, hidden, r->ragged), mix(seed, 2));
    fill(p.results = make(t, g->options.dtype, tokens * k, hidden, false), mix(seed, 3));
    if (r->sends_fp8) quantize(g, r, p.x, &p.codes, &p.scales);
    if (r->returns_fp8) quantize(g, r, p.results, &p.result_codes, &p.result_scales);
    return p;
}

/* Rounds of one `form` allocate the same memory, so that a graph of one can replay the next. */
static trip make_round(const group *g, uint64_t form, uint64_t seed, bool may_borrow) {
    const bool floats = g->options.dtype.code != MOEKIT_INT;
    trip r = {.delays = mix(seed, 99 + (uint64_t)g->t->rank)};
    r.borrow = draw(&form, 2) && may_borrow;
    r.in_place = !draw(&form, 3);
    r.sends_fp8 = !draw(&form, 3) && floats;
    r.quantizes = draw(&form, 2) && r.sends_fp8;
    r.returns_fp8 = !draw(&form, 6) && floats;
    r.summed = !draw(&form, 4) && !r.returns_fp8;
    r.weighted = draw(&form, 4);
    r.defer = draw(&form, 2);
    r.restore = !draw(&form, 5) && !r.borrow;
    r.backward = draw(&form, 2) && floats && !r.returns_fp8;
    r.ragged = !draw(&form, 4);
    r.scale_format = (int)draw(&form, 3);
    FOR(rank, g->t->ranks) {
        const int64_t most = g->options.max_tokens,
                      counts[] = {0, most, draw(&form, most + 1), most};
        r.of[rank] = make_party(g, &r, rank, counts[draw(&form, 4)], mix(seed, (uint64_t)rank));
    }
    return r;
}

static void dawdle(trip *r) {
    if (!draw(&r->delays, 12)) pause_for(1e-6 * (double)draw(&r->delays, 400));
}

static void finish(const group *g, trip *r, void **graph, bool called) {
    if (called && !graph) dawdle(r);
    if (called) SUCCEEDS(g->t, moekit_ep_wait(g->ep, &g->t->context));
    end_replayable(g->t, graph, called);
    SUCCEEDS(g->t, moekit_ep_check(g->ep, &g->t->context));
}

static void add_source(trip *r, int64_t rank, int64_t token, int64_t slot) {
    memcpy(ints(r->sources, r->end++), (int32_t[]){(int32_t)rank, (int32_t)token, (int32_t)slot},
           12);
}

static void check_handle(const group *g, trip *r) {
    tester *t = g->t;
    int64_t local = 0, total = 0;
    r->end = 0;
    FOR(place, g->places) {
        if (g->owners[place] != t->rank) continue;
        const int64_t start = r->end;
        REQUIRE(t, ints(r->h.offsets, 0)[local] == start);
        FOR(rank, t->ranks) {
            FOR(token, r->of[rank].tokens)
                FOR(slot, g->options.top_k)
                    if (ints(r->of[rank].places, token)[slot] == place)
                        add_source(r, rank, token, slot);
            REQUIRE(t, ints(r->h.cumulative, local)[rank] == total + r->end - start);
        }
        total += r->end - start;
        REQUIRE(t, ints(r->h.counts, 0)[local++] == r->end - start);
        while (r->end % g->options.align) add_source(r, -1, -1, -1);
    }
    REQUIRE(t, local == g->sizes.local_experts && ints(r->h.offsets, 0)[local] == r->end);
    REQUIRE(t, *ints(r->h.invalid, 0) == 0);
}

static void check_rows(const group *g, const trip *r, const matrix *rows, const matrix *scales) {
    tester *t = g->t;
    FOR(row, g->sizes.rows) {
        const int32_t *source = ints(r->sources, row);
        REQUIRE(t, same_row(r->h.sources, row, r->sources, row));
        if (row >= r->end) {
            REQUIRE(t, r->borrow || row_is(rows, row, POISON));
        } else if (source[0] < 0) {
            REQUIRE(t, row_is(rows, row, 0));
            REQUIRE(t, !scales || (r->scale_format ? *row_of(scales, row) == 127
                                                   : *(float *)row_of(scales, row) == 1));
        } else {
            const party *p = &r->of[source[0]];
            REQUIRE(t, same_row(rows, row, scales ? p->codes : p->x, source[1]));
            REQUIRE(t, !scales || same_row(scales, row, p->scales, source[1]));
        }
    }
}

static void dispatch(group *g, trip *r) {
    tester *t = g->t;
    const party *me = &r->of[t->rank];
    const bool given_fp8 = r->sends_fp8 && !r->quantizes;
    matrix *rows = make(t, r->sends_fp8 ? E4M3 : g->options.dtype, g->sizes.rows, g->options.hidden,
                        r->ragged);
    matrix *scales = r->sends_fp8 ? make_scales(g, r, g->sizes.rows) : NULL;
    const moekit_tensor *target =
        r->borrow ? moekit_ep_buffer(g->ep, scales ? MOEKIT_EP_CODES : MOEKIT_EP_ROWS)
                  : given(rows);
    const moekit_ep_dispatch_options options = SIZED(
        moekit_ep_dispatch_options, .defer = r->defer,
        .x_scales = given_fp8 ? given(me->scales) : NULL,
        .row_scales = scales && r->borrow
                          ? moekit_ep_buffer(g->ep, MOEKIT_EP_SCALES_FLOAT32 + r->scale_format)
                          : given(scales));
    r->h = make_handle(t, &g->sizes);
    r->sources = make(t, I32, g->sizes.rows, 3, false);
    dawdle(r);
    void **graph = r->graph ? &g->graphs[0] : NULL;
    const bool calls = begin_replayable(t, graph);
    if (calls)
        SUCCEEDS(t, moekit_ep_dispatch(g->ep, given(given_fp8 ? me->codes : me->x), given(me->ids),
                                       &options, &r->h.tensors, target, &t->context));
    finish(g, r, graph, calls);
    dawdle(r);
    if (r->borrow) read_buffer(t, rows, target);
    if (r->borrow && scales) read_buffer(t, scales, options.row_scales);
    check_handle(g, r);
    check_rows(g, r, rows, scales);
}

static void shuffle_and_restore(const group *g, trip *r) {
    tester *t = g->t;
    r->h = make_handle(t, &g->sizes);
    r->h.tensors.sources = NULL;
    FOR(row, r->end) {
        int32_t *a = ints(r->sources, row), *b = ints(r->sources, draw(&r->delays, r->end));
        FOR(i, 3) {
            const int32_t kept = a[i];
            a[i] = b[i];
            b[i] = kept;
        }
    }
    SUCCEEDS(t, moekit_ep_restore(g->ep, given(r->of[t->rank].ids), given(r->sources),
                                  &r->h.tensors, &t->context));
    SUCCEEDS(t, moekit_ep_check(g->ep, &t->context));
}

/* A single rank's plan: each slot that `owner` (or -1: any rank) holds has its own row. */
static moekit_plan_tensors plan_of(const group *g, const party *p, int owner) {
    const int64_t k = g->options.top_k;
    matrix *rows = make(g->t, I32, p->tokens, k, false),
           *slots = make(g->t, I32, 1, p->tokens * k, false);
    FOR(i, p->tokens * k) {
        const int32_t place = ints(p->places, 0)[i];
        ints(rows, 0)[i] = ints(slots, 0)[i] =
            place >= 0 && (owner < 0 || g->owners[place] == owner) ? (int32_t)i : -1;
    }
    return SIZED(moekit_plan_tensors, .rows = on_cpu(rows), .slots = on_cpu(slots));
}

static matrix *combined_alone(const group *g, const party *p, int owner) {
    matrix *y = make(g->t, g->options.dtype, p->tokens, g->options.hidden, false);
    const moekit_plan_tensors plan = plan_of(g, p, owner);
    SUCCEEDS(g->t, moekit_combine(on_cpu(p->result_codes ? p->result_codes : p->results), &plan,
                                  on_cpu(p->weights),
                                  &SIZED(moekit_combine_options, on_cpu(p->result_scales)),
                                  on_cpu(y), &g->t->context));
    return y;
}

/* Each owner's sum stands in the first slot that it holds. */
static matrix *summed_per_rank(const group *g, const party *p) {
    const int64_t k = g->options.top_k;
    party sums = {.tokens = p->tokens,
                  .places = make(g->t, I32, p->tokens, k, false),
                  .results = make(g->t, g->options.dtype, p->tokens * k, g->options.hidden, false)};
    memset(ints(sums.places, 0), 0xff, (size_t)(p->tokens * k * 4));
    FOR(owner, g->t->ranks) {
        const matrix *sum = combined_alone(g, p, (int)owner);
        FOR(token, p->tokens)
            FOR(slot, k) {
                const int32_t place = ints(p->places, token)[slot];
                if (place < 0 || g->owners[place] != owner) continue;
                ints(sums.places, token)[slot] = place;
                memcpy(row_of(sums.results, token * k + slot), row_of(sum, token),
                       (size_t)sum->row_bytes);
                break;
            }
    }
    return combined_alone(g, &sums, -1);
}

/* The received rows' counterparts in one matrix of each rank. Padding is poison. */
static matrix *gather_by_source(const group *g, const trip *r, matrix *const *of_rank) {
    const matrix *model = of_rank[0];
    REQUIRE(g->t, model);
    matrix *rows = make(g->t, model->tensor.dtype, g->sizes.rows, model->shape[1], r->ragged);
    FOR(row, r->end) {
        const int32_t *s = ints(r->sources, row);
        if (s[0] >= 0)
            memcpy(row_of(rows, row), row_of(of_rank[s[0]], s[1] * g->options.top_k + s[2]),
                   (size_t)rows->row_bytes);
    }
    if (!r->graph && !r->in_place) rows->shape[0] = r->end;
    return rows;
}

static void backward(const group *g, trip *r, const matrix *rows) {
    tester *t = g->t;
    const party *me = &r->of[t->rank];
    matrix *of_slots[MOST_RANKS] = {NULL}, *of_weights[MOST_RANKS] = {NULL};
    FOR(rank, t->ranks) {
        const party *p = &r->of[rank];
        const moekit_plan_tensors plan = plan_of(g, p, -1);
        of_slots[rank] = make(t, g->options.dtype, p->results->shape[0], g->options.hidden, false);
        of_weights[rank] = make(t, F32, p->tokens, g->options.top_k, false);
        SUCCEEDS(t, moekit_combine_backward(on_cpu(p->grad_y), on_cpu(p->results), &plan,
                                            on_cpu(p->weights), on_cpu(of_slots[rank]),
                                            on_cpu(of_weights[rank]), &t->context));
    }
    const matrix *expected = gather_by_source(g, r, of_slots);
    matrix *grad_rows = make(t, g->options.dtype, rows->shape[0], g->options.hidden, r->ragged);
    matrix *grad_weights = make(t, F32, me->tokens, g->options.top_k, false);
    dawdle(r);
    SUCCEEDS(t, moekit_ep_combine_backward(g->ep, given(me->grad_y), given(rows), &r->h.tensors,
                                           given(me->weights), given(grad_rows),
                                           given(grad_weights), &t->context));
    SUCCEEDS(t, moekit_ep_check(g->ep, &t->context));
    FOR(row, rows->shape[0])
        REQUIRE(t, ints(r->sources, row)[0] < 0 ? row_is(grad_rows, row, 0)
                                                : same_row(grad_rows, row, expected, row));
    FOR(token, r->weighted ? me->tokens : 0)
        REQUIRE(t, same_row(grad_weights, token, of_weights[t->rank], token));
}

static void combine(group *g, trip *r) {
    tester *t = g->t;
    const party *me = &r->of[t->rank];
    matrix *values[MOST_RANKS] = {NULL}, *their_scales[MOST_RANKS] = {NULL};
    if (r->restore) shuffle_and_restore(g, r);
    FOR(rank, t->ranks) {
        values[rank] = r->returns_fp8 ? r->of[rank].result_codes : r->of[rank].results;
        their_scales[rank] = r->of[rank].result_scales;
    }
    const matrix *rows = gather_by_source(g, r, values),
                 *scales = r->returns_fp8 ? gather_by_source(g, r, their_scales) : NULL;
    const moekit_tensor *source = given(rows);
    if (r->borrow && !scales && (r->in_place || !r->ragged)) {
        source = moekit_ep_buffer(g->ep, r->in_place ? MOEKIT_EP_ROWS : MOEKIT_EP_OUTPUT);
        write_buffer(t, source, rows);
    }
    matrix *y = make(t, g->options.dtype, me->tokens, g->options.hidden, r->ragged);
    const moekit_ep_combine_options options =
        SIZED(moekit_ep_combine_options, given(scales), r->summed, r->defer);
    dawdle(r);
    void **graph = r->graph ? &g->graphs[1] : NULL;
    const bool calls = begin_replayable(t, graph);
    if (calls)
        SUCCEEDS(t, moekit_ep_combine(g->ep, source, &r->h.tensors, given(me->weights), &options,
                                      given(y), &t->context));
    finish(g, r, graph, calls);
    const matrix *expected = r->summed ? summed_per_rank(g, me) : combined_alone(g, me, -1);
    FOR(token, me->tokens) REQUIRE(t, same_row(y, token, expected, token));
    if (r->backward) backward(g, r, rows);
}

/* Returns how many rounds it ran: one, several replays of one graph, or two at once. */
static int64_t run_some(group *g, uint64_t seed) {
    tester *t = g->t;
    const size_t used = t->used;
    const uint64_t form = mix(seed, 1);
    const bool graph = seed % 8 == 0 && t->device.type == MOEKIT_CUDA && !t->sends_messages,
               nested = seed % 4 == 1;
    FOR(replay, graph ? REPLAYS : 1) {
        trip outer = make_round(g, form, mix(seed, 2 + (uint64_t)replay), !nested);
        outer.graph = graph;
        dispatch(g, &outer);
        if (nested) {
            trip inner = make_round(g, mix(form, 1), mix(form, 2), true);
            dispatch(g, &inner);
            combine(g, &inner);
        }
        combine(g, &outer);
        t->used = used;
    }
    FOR(i, 2) forget_graph(&g->graphs[i]);
    return graph ? REPLAYS : 1 + nested;
}

void random_rounds(tester *t, int64_t rounds) {
    REQUIRE(t, t->ranks <= MOST_RANKS);
    for (int64_t done = 0, number = 0; done < rounds; number++) {
        uint64_t seed = mix((uint64_t)number, (uint64_t)t->ranks);
        const moekit_dtype dtypes[] = {BF16, F32, F16, I32, BF16};
        const int64_t lengths[] = {144, 9, 32, 1, 260, 16, 64}, slots[] = {2, 8, 1, 3, 10, 4};
        group g = {.t = t, .sizes = {.size = sizeof g.sizes}};
        g.options = SIZED(moekit_ep_options, .top_k = slots[number % 6],
                          .hidden = lengths[number % 7], .dtype = dtypes[number % 5],
                          .window_ranks = t->window_ranks, .max_sms = (int32_t)(number % 3));
        g.options.num_experts = 1 + draw(&seed, 40);
        g.options.max_tokens = 1 + draw(&seed, 7);
        g.options.align = draw(&seed, 2) ? 1 : 2 + draw(&seed, 3);
        t->used = 0;
        place_experts(&g, &seed);
        SUCCEEDS(t, moekit_ep_measure(&g.options, t->rank, t->ranks, &g.sizes));
        SUCCEEDS(t, t->create(t, &g.options, &g.ep));
        for (const int64_t last =
                 done + (rounds < 7 * ROUNDS_A_GROUP ? rounds / 7 + 1 : ROUNDS_A_GROUP);
             done < last;) {
            snprintf(t->place, sizeof t->place, "group %d, round %d", (int)number, (int)done);
            done += run_some(&g, mix(seed, (uint64_t)done));
        }
        SUCCEEDS(t, moekit_ep_close(g.ep, &t->context));
    }
}
