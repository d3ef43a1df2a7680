/* A message is one-sided. The receiver puts where it wants it, and a flag; the sender then puts the
 * data, fences and puts a flag of its own. Flags count messages, and are never reset. */
#include "moekit/openshmem.h"

#include <sched.h>
#include <shmem.h>

#include "engines.h"

/* Written by one peer. It asks for message n + 3 only once message n has arrived. */
typedef struct {
    long places[MOEKIT_TRANSFERS_A_PEER], asked, delivered;
} mailbox;

typedef struct {
    long asked, sent;
} tally;

/* In the symmetric heap. */
typedef struct {
    char mine[MK_MOST_GATHERED];
    mailbox from[];
} post_office;

typedef struct {
    int rank, ranks;
    post_office *office;
    char *window;
    int64_t count;
    moekit_transfer transfers[MOEKIT_MAX_RANKS * MOEKIT_TRANSFERS_A_PEER];
    tally with[MOEKIT_MAX_RANKS];
} engine;

static const char *gather(void *state, const void *mine, void *all, size_t bytes) {
    engine *e = state;
    memcpy(e->office->mine, mine, bytes);
    shmem_barrier_all();
    for (int rank = 0; rank < e->ranks; rank++)
        shmem_getmem((char *)all + rank * bytes, e->office->mine, bytes, rank);
    shmem_barrier_all();
    return NULL;
}

static const char *open_windows(void *state, size_t bytes, void **windows) {
    engine *e = state;
    e->window = shmem_align(MOEKIT_WINDOW_ALIGNMENT, bytes);
    if (!e->window) return "the symmetric heap is too small; raise SHMEM_SYMMETRIC_SIZE";
    for (int rank = 0; rank < e->ranks; rank++)
        windows[rank] = rank == e->rank ? e->window : shmem_ptr(e->window, rank);
    return NULL;
}

/* Sends what the peers have asked for. Returns a peer that has yet to ask, or -1. */
static int send_what_is_asked(engine *e) {
    int waiting_for = -1;
    bool held_up[MOEKIT_MAX_RANKS];
    memset(held_up, 0, (size_t)e->ranks);
    for (moekit_transfer *t = e->transfers; t < e->transfers + e->count; t++) {
        if (!t->send_bytes) continue;
        const int peer = (int)t->peer;
        mailbox *theirs = &e->office->from[peer];
        long *sent = &e->with[peer].sent;
        held_up[peer] = held_up[peer] || !shmem_long_test(&theirs->asked, SHMEM_CMP_GT, *sent);
        if (held_up[peer]) {
            waiting_for = peer;
            continue;
        }
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        shmem_putmem(e->window + theirs->places[*sent % MOEKIT_TRANSFERS_A_PEER], t->send,
                     t->send_bytes, peer);
        shmem_fence();
        shmem_long_p(&e->office->from[e->rank].delivered, ++*sent, peer);
        t->send_bytes = 0;
    }
    return waiting_for;
}

static const char *start(void *state, const moekit_transfer *transfers, int64_t count,
                         void *stream) {
    (void)stream;
    engine *e = state;
    mailbox *mine = &e->office->from[e->rank];
    memcpy(e->transfers, transfers, (size_t)count * sizeof *transfers);
    e->count = count;
    for (const moekit_transfer *t = transfers; t < transfers + count; t++) {
        if (!t->receive_bytes) continue;
        long *asked = &e->with[t->peer].asked;
        shmem_long_p(&mine->places[*asked % MOEKIT_TRANSFERS_A_PEER],
                     (char *)t->receive - e->window, (int)t->peer);
        shmem_fence();
        shmem_long_p(&mine->asked, ++*asked, (int)t->peer);
    }
    send_what_is_asked(e);
    return NULL;
}

static const char *finish(void *state, double seconds, int32_t *late) {
    engine *e = state;
    const double deadline = mk_seconds() + seconds;
    for (;; sched_yield()) {
        int waiting_for = send_what_is_asked(e);
        for (int peer = 0; peer < e->ranks && waiting_for < 0; peer++) {
            if (!shmem_long_test(&e->office->from[peer].delivered, SHMEM_CMP_GE,
                                 e->with[peer].asked))
                waiting_for = peer;
        }
        if (waiting_for < 0) break;
        if (mk_seconds() < deadline) continue;
        *late = waiting_for;
        return "no answer";
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    shmem_quiet(); /* or the last flags could sit here while this rank computes */
    return NULL;
}

static void close_engine(void *state, int32_t together) {
    engine *e = state;
    if (together && e->window) shmem_free(e->window);
    if (together) shmem_free(e->office);
    free(e);
}

moekit_status moekit_ep_create_openshmem(const moekit_ep_options *options, moekit_ep **ep) {
    const int ranks = shmem_n_pes();
    post_office *office = shmem_calloc(1, sizeof *office + (size_t)ranks * sizeof(mailbox));
    if (!office) return mk_cannot_create("the symmetric heap is full");
    engine *e = calloc(1, sizeof *e);
    if (!e) return mk_cannot_create("out of memory");
    e->rank = shmem_my_pe();
    e->ranks = ranks;
    e->office = office;
    const moekit_engine functions = {.size = sizeof functions,
                                     .state = e,
                                     .rank = e->rank,
                                     .ranks = ranks,
                                     .device = {MOEKIT_CPU, 0},
                                     .gather = gather,
                                     .open = open_windows,
                                     .start = start,
                                     .finish = finish,
                                     .close = close_engine,
                                     .closes_together = true};
    return moekit_ep_create(&functions, options, ep);
}
