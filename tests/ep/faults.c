/* Ranks that are wrong, late or gone. The last rank is the odd one out. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "ep/group.h"
#include "support.h"

enum { TOKENS = 4, HIDDEN = 8 };

typedef struct {
    tester *t;
    moekit_ep *ep;
    moekit_ep_sizes sizes;
    matrix *x, *ids, *rows, *y;
    handle h;
} layer;

static bool is_odd(const tester *t) { return t->rank == t->ranks - 1; }

static moekit_ep_options usual_options(const tester *t, double timeout) {
    return SIZED(moekit_ep_options, .num_experts = t->ranks, .top_k = 1, .hidden = HIDDEN,
                 .max_tokens = TOKENS, .max_rows = TOKENS + 1, .window_ranks = t->window_ranks,
                 .timeout = timeout, .dtype = F32);
}

/* Every token goes to the next rank. */
static void set_tokens(layer *l, int64_t tokens) {
    tester *t = l->t;
    fill(l->x = make(t, F32, tokens, HIDDEN, false), (uint64_t)t->rank);
    l->y = make(t, F32, tokens, HIDDEN, false);
    l->ids = make(t, I32, tokens, 1, false);
    FOR(token, tokens) *ints(l->ids, token) = (t->rank + 1) % t->ranks;
    l->rows = make(t, F32, l->sizes.rows, HIDDEN, false);
    l->h = make_handle(t, &l->sizes);
}

static layer make_layer(tester *t, double timeout) {
    const moekit_ep_options options = usual_options(t, timeout);
    layer l = {.t = t, .sizes = {.size = sizeof l.sizes}};
    SUCCEEDS(t, moekit_ep_measure(&options, t->rank, t->ranks, &l.sizes));
    SUCCEEDS(t, t->create(t, &options, &l.ep));
    set_tokens(&l, TOKENS);
    return l;
}

static moekit_status checked(layer *l, moekit_status status) {
    return status ? status : moekit_ep_check(l->ep, &l->t->context);
}

static moekit_status dispatch_to(layer *l, const moekit_tensor *rows, bool defer) {
    return checked(l, moekit_ep_dispatch(l->ep, given(l->x), given(l->ids),
                                         &SIZED(moekit_ep_dispatch_options, .defer = defer),
                                         &l->h.tensors, rows, &l->t->context));
}

static moekit_status dispatch(layer *l) { return dispatch_to(l, given(l->rows), false); }

static moekit_status combine_from(layer *l, const moekit_tensor *rows, const handle *h,
                                  bool summed) {
    return checked(l, moekit_ep_combine(l->ep, rows, &h->tensors, NULL,
                                        &SIZED(moekit_ep_combine_options, .sum_per_rank = summed),
                                        given(l->y), &l->t->context));
}

static moekit_status combine(layer *l) { return combine_from(l, given(l->rows), &l->h, false); }

static void check_tokens_came_home(const layer *l) {
    FOR(token, TOKENS) REQUIRE(l->t, same_row(l->y, token, l->x, token));
}

static void round_trip(layer *l) {
    set_tokens(l, TOKENS);
    SUCCEEDS(l->t, dispatch(l));
    SUCCEEDS(l->t, combine(l));
    check_tokens_came_home(l);
}

/* `words` may hold a %d for the odd rank's number. */
static bool error_says(const tester *t, const char *words) {
    char expected[120];
    snprintf(expected, sizeof expected, words, t->ranks - 1);
    return strstr(moekit_last_error(), expected);
}

#define FAILS(t, call, status, words) REQUIRE(t, (call) == (status) && error_says(t, words))

static void mismatched_options(tester *t) {
    const char *const words[] = {"hidden: expected the same", "max_tokens: expected the same",
                                 "dtype: expected the same",
                                 is_odd(t) ? "top_k: expected 1 to" : "rank %d could not create"};
    FOR(change, 4) {
        moekit_ep_options options = usual_options(t, 20);
        options.hidden += is_odd(t) && change == 0;
        options.max_tokens += is_odd(t) && change == 1;
        options.dtype = is_odd(t) && change == 2 ? I32 : F32;
        options.top_k -= is_odd(t) && change == 3;
        moekit_ep *ep = NULL;
        FAILS(t, t->create(t, &options, &ep), MOEKIT_ERROR_VALUE, words[change]);
        REQUIRE(t, !ep);
    }
}

static void refused_dispatches(layer *l) {
    tester *t = l->t;
    set_tokens(l, TOKENS + is_odd(t));
    FAILS(t, dispatch(l), MOEKIT_ERROR_LIMIT, "rank %d has 5 tokens, but max_tokens is 4");
    REQUIRE(t, row_is(l->rows, 0, POISON));
    round_trip(l);

    set_tokens(l, TOKENS);
    FOR(token, TOKENS) *ints(l->ids, token) = t->ranks - 1;
    FAILS(t, dispatch(l), MOEKIT_ERROR_LIMIT, "rank %d would receive");
    REQUIRE(t, row_is(l->rows, 0, POISON));
    round_trip(l);

    l->x->shape[1] -= is_odd(t);
    FAILS(t, dispatch(l), MOEKIT_ERROR_VALUE,
          is_odd(t) ? "x: expected shape [4, 8]" : "rank %d refused its arguments");
    round_trip(l);

    FAILS(
        t,
        dispatch_to(l, is_odd(t) ? moekit_ep_buffer(l->ep, MOEKIT_EP_ROWS) : given(l->rows), false),
        MOEKIT_ERROR_VALUE, "in borrowing");
    FAILS(t, dispatch_to(l, moekit_ep_buffer(l->ep, MOEKIT_EP_OUTPUT), false), MOEKIT_ERROR_VALUE,
          "rows: lies in the group's window");
    round_trip(l);
}

static void refused_combines(layer *l) {
    tester *t = l->t;
    const handle older = l->h;
    set_tokens(l, TOKENS);
    SUCCEEDS(t, dispatch(l));
    FAILS(t, combine_from(l, given(l->rows), is_odd(t) ? &older : &l->h, false), MOEKIT_ERROR_VALUE,
          "different dispatches");
    FAILS(t, combine_from(l, given(l->rows), &l->h, is_odd(t)), MOEKIT_ERROR_VALUE,
          "in sum_per_rank");
    l->rows->shape[0] -= 2 * is_odd(t);
    FAILS(t, combine(l), MOEKIT_ERROR_VALUE, "rank %d has too few rows: its handle needs 4");
    l->rows->shape[0] += 2 * is_odd(t);
    const handle blank = make_handle(t, &l->sizes);
    FAILS(t, combine_from(l, given(l->rows), is_odd(t) ? &blank : &l->h, false), MOEKIT_ERROR_VALUE,
          "rank %d's handle is not from");
    const bool are_mapped_gpus = t->device.type == MOEKIT_CUDA && !t->sends_messages;
    REQUIRE(t, row_is(l->y, 0, are_mapped_gpus ? 0xff : POISON)); /* NaN, or untouched */
    SUCCEEDS(t, combine(l));
    check_tokens_came_home(l);
    FAILS(t, is_odd(t) ? combine(l) : dispatch(l), MOEKIT_ERROR_VALUE,
          is_odd(t) ? "called dispatch instead" : "rank %d called combine instead");
    round_trip(l);

    handle rebuilt = make_handle(t, &l->sizes);
    rebuilt.tensors.sources = NULL;
    ints(l->h.sources, 2)[1] = 1;
    FAILS(t,
          checked(l, moekit_ep_restore(l->ep, given(l->ids), given(l->h.sources), &rebuilt.tensors,
                                       &t->context)),
          MOEKIT_ERROR_VALUE, "token 2, slot 0");
    round_trip(l);
}

static void refusals_of_the_caller(layer *l) {
    tester *t = l->t;
    const moekit_tensor *borrowed = moekit_ep_buffer(l->ep, MOEKIT_EP_ROWS);
    SUCCEEDS(t, dispatch_to(l, borrowed, false));
    if (is_odd(t)) {
        SUCCEEDS(t, moekit_ep_refuse(l->ep, &t->context));
    } else {
        FAILS(t, combine_from(l, borrowed, &l->h, false), MOEKIT_ERROR_VALUE, "rank %d refused");
    }
    round_trip(l);

    SUCCEEDS(t, checked(l, moekit_ep_barrier(l->ep, &t->context)));
    if (is_odd(t)) {
        SUCCEEDS(t, moekit_ep_refuse(l->ep, &t->context));
    } else {
        FAILS(t, checked(l, moekit_ep_barrier(l->ep, &t->context)), MOEKIT_ERROR_VALUE,
              "barrier: rank %d refused");
    }
    round_trip(l);

    /* The call has two rounds, and the odd rank is in the first alone. */
    const matrix *weights = make(t, F32, TOKENS, 1, false);
    FAILS(t,
          checked(l, moekit_ep_combine_backward(
                         l->ep, given(l->x), given(l->rows), &l->h.tensors, given(weights),
                         given(make(t, F32, l->sizes.rows, HIDDEN, false)),
                         is_odd(t) ? NULL : given(make(t, F32, TOKENS, 1, false)), &t->context)),
          MOEKIT_ERROR_VALUE, is_odd(t) ? "grad_weights: expected a tensor" : "rank %d refused");
    round_trip(l);
    if (t->device.type != MOEKIT_CPU) return;

    t->context.size -= is_odd(t);
    FAILS(t, dispatch(l), MOEKIT_ERROR_VALUE, is_odd(t) ? "context.size" : "rank %d refused");
    t->context.size += is_odd(t);
    round_trip(l);

    handle rebuilt = make_handle(t, &l->sizes);
    rebuilt.tensors.sources = NULL;
    ints(l->h.sources, 2)[1] -= is_odd(t);
    FAILS(
        t,
        moekit_ep_restore(l->ep, given(l->ids), given(l->h.sources), &rebuilt.tensors, &t->context),
        MOEKIT_ERROR_VALUE, is_odd(t) ? "token 2, slot 0" : "rank %d refused");
    round_trip(l);
}

/* Only the odd rank tries these, so anything that it sent would put it out of step. */
static void calls_out_of_turn(layer *l) {
    tester *t = l->t;
    const handle older = l->h;
    const moekit_tensor *borrowed = moekit_ep_buffer(l->ep, MOEKIT_EP_ROWS);
    set_tokens(l, TOKENS);
    SUCCEEDS(t, dispatch_to(l, borrowed, true));
    if (is_odd(t)) FAILS(t, combine(l), MOEKIT_ERROR_VALUE, "expected a wait for the dispatch");
    SUCCEEDS(t, moekit_ep_wait(l->ep, &t->context));
    if (is_odd(t)) {
        FAILS(t, dispatch(l), MOEKIT_ERROR_VALUE, "rows that are borrowed");
        FAILS(t, combine_from(l, borrowed, &older, false), MOEKIT_ERROR_VALUE,
              "the one whose rows are borrowed");
        l->rows->strides[1] = 2;
        FAILS(t, combine(l), MOEKIT_ERROR_LAYOUT, "rows: expected a contiguous last dimension");
    }
    SUCCEEDS(t, combine_from(l, borrowed, &l->h, false));
    check_tokens_came_home(l);
    FAILS(t, combine_from(l, borrowed, &l->h, false), MOEKIT_ERROR_VALUE,
          "not a whole buffer on loan");
    round_trip(l);
}

void refusals(tester *t) {
    REQUIRE(t, t->ranks > 1);
    if (!t->one_creator) mismatched_options(t);
    layer l = make_layer(t, 0);
    refused_dispatches(&l);
    refused_combines(&l);
    refusals_of_the_caller(&l);
    calls_out_of_turn(&l);
    SUCCEEDS(t, moekit_ep_close(l.ep, &t->context));
}

static void check_broken_and_close(layer *l) {
    FAILS(l->t, dispatch(l), MOEKIT_ERROR_TIMEOUT, "can only be closed");
    SUCCEEDS(l->t, moekit_ep_close(l->ep, &l->t->context));
    SUCCEEDS(l->t, moekit_synchronize(l->t->device, &l->t->context));
}

/* From here on only, so that no deadline passes while a busy machine sets the case up. */
static void hurry(layer *l) { l->ep->shape.group.timeout_ns = 1000000000; }

void late_rank(tester *t) {
    layer patient = make_layer(t, 0), hasty = make_layer(t, 0);
    if (is_odd(t)) pause_for(0.5);
    round_trip(&patient);
    round_trip(&hasty);
    hurry(&hasty);
    if (is_odd(t)) round_trip(&patient); /* which ends once the others have given up */
    FAILS(t, dispatch(&hasty), MOEKIT_ERROR_TIMEOUT, is_odd(t) ? " for rank " : "rank %d");
    if (!is_odd(t)) round_trip(&patient);
    check_broken_and_close(&hasty);
    SUCCEEDS(t, moekit_ep_close(patient.ep, &t->context));
}

void missing_rank(tester *t) {
    /* MPI's engine closes within the deadline that it was created with. */
    layer l = make_layer(t, 0), idle = make_layer(t, 5);
    round_trip(&l);
    SUCCEEDS(t, dispatch(&l));
    hurry(&l);
    hurry(&idle);
    if (is_odd(t)) {
        pause_for(0.2); /* for its last messages to leave */
        if (!t->one_creator) _Exit(0);
        /* A thread's end tells nobody that it closes, and would otherwise leak. */
        SUCCEEDS(t, moekit_ep_close(l.ep, &t->context));
        SUCCEEDS(t, moekit_ep_close(idle.ep, &t->context));
        pthread_exit(NULL);
    }
    const bool is_told = t->one_creator && t->device.type == MOEKIT_CPU;
    FAILS(t, combine(&l), MOEKIT_ERROR_TIMEOUT, is_told ? "rank %d, which has left" : "rank %d");
    check_broken_and_close(&l);
    /* This group has not noticed, and must not wait for ever to close. */
    const moekit_status status = moekit_ep_close(idle.ep, &t->context);
    REQUIRE(t, t->one_creator ? status == MOEKIT_OK : status >= MOEKIT_ERROR_TIMEOUT);
}
