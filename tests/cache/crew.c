/* On a GPU, a block's threads choose together in shared memory. Here a few threads do, which lets
 * ThreadSanitizer find a missing barrier. They must choose just what one thread does. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache/turn.h"

enum { CREW = 3, EXPERTS = 24, CAPACITY = 9, SAFE = 6, TOP_K = 3, MOST_SLOTS = 60, TURNS = 400 };

static _Thread_local int member, members = 1;
static pthread_barrier_t barrier;

#define MK_STEP static inline
#define MK_EACH(i, count)                                                                          \
    for (int32_t i = member, end_ = (int32_t)(count); (i) < end_; (i) += members)

MK_STEP void mk_crew_barrier(void) {
    if (members > 1) pthread_barrier_wait(&barrier);
}

MK_STEP int32_t mk_add(int32_t *sum, int32_t value) {
    return __atomic_fetch_add(sum, value, __ATOMIC_RELAXED);
}

#include "cache/policy.h"

/* All that a choice changes. */
typedef struct {
    mk_control control;
    mk_tally tally;
    int32_t slots[EXPERTS], local_ids[MOST_SLOTS], job_ids[MOST_SLOTS];
    float heat[EXPERTS];
    uint32_t epoch;
} state;

static state states[2]; /* of one thread, and of the crew */
static int32_t ids[MOST_SLOTS];
static mk_turn turn;

static int32_t below(int32_t bound) {
    static unsigned short seed[3];
    return (int32_t)(nrand48(seed) % bound);
}

static void draw_turn(void) {
    const int32_t tokens = below(2) ? 1 : 1 + below(MOST_SLOTS / TOP_K), slots = tokens * TOP_K;
    const bool has_workers = below(4), in_waves = !below(4), is_stale = !below(8),
               finds_staged = in_waves && below(2);
    for (int32_t slot = 0; slot < slots; slot++) ids[slot] = below(below(2) ? 6 : EXPERTS + 1) - 1;
    turn = (mk_turn){.ids = {(char *)ids, tokens, TOP_K, sizeof(int32_t[TOP_K]), MK_I32},
                     .in_waves = in_waves,
                     .landing = has_workers && !in_waves && below(2) ? 1 + below(EXPERTS) : 0,
                     .keep = 0.9F,
                     .gain = below(8) ? 0.1F / (float)tokens : 0,
                     .costs = {50, 15, 10, 8, (float)(10 + below(80)), 2},
                     .expected_experts = below(EXPERTS),
                     .job.results.rows = has_workers ? slots : 0};
    for (int i = 0; i < 2; i++) {
        states[i].tally = (mk_tally){.has_workers = has_workers, .finds_staged = finds_staged};
        states[i].epoch = is_stale;
    }
}

static void choose(state *s) {
    static int32_t memory[EXPERTS * MK_DECISION_BYTES / 4];
    mk_turn t = turn;
    t.control = &s->control;
    t.tables = (mk_tables){s->slots, s->heat, &s->epoch, EXPERTS, CAPACITY, SAFE};
    t.local_ids.data = (char *)s->local_ids;
    t.job.ids.data = (char *)s->job_ids;
    const mk_decision d = mk_decision_in((char *)memory, &s->tally, EXPERTS);
    mk_choose(&t, &d);
}

static void *take_part(void *number) {
    member = *(const int *)number;
    members = CREW;
    choose(&states[1]);
    return NULL;
}

int main(void) {
    int numbers[CREW], admitted = 0, uploads = 0, split = 0;
    pthread_t threads[CREW];
    pthread_barrier_init(&barrier, NULL, CREW);
    for (int round = 0; round < TURNS; round++) {
        draw_turn();
        choose(&states[0]);
        for (int i = 0; i < CREW; i++) {
            numbers[i] = i;
            if (pthread_create(&threads[i], NULL, take_part, &numbers[i])) return 2;
        }
        for (int i = 0; i < CREW; i++) pthread_join(threads[i], NULL);
        if (memcmp((const char *)&states[0], (const char *)&states[1], sizeof(state)) != 0) {
            printf("FAILED in turn %d: the crew chose otherwise\n", round);
            return 1;
        }
        admitted += states[0].tally.admitted;
        uploads += states[0].tally.uploads;
        split += turn.landing ? states[0].tally.host_count : 0;
    }
    const bool took_every_way = admitted && uploads && split;
    printf("%s %d admitted, %d other uploads, %d split misses\n",
           took_every_way ? "ok     " : "FAILED ", admitted, uploads, split);
    return !took_every_way;
}
