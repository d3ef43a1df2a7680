#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "cpu/scratchpad.h"

#include "cases.h"

enum { THREADS = MK_SCRATCHPAD_COUNT + 20 };

static atomic_int arrived, collisions;

/* Holds a scratchpad until all the threads have asked for one, so some must wait. */
static void *hold(void *mark) {
    arrived++;
    void *volatile *held = mk_take_scratchpad(sizeof *held);
    *held = mark;
    while (arrived < THREADS) sched_yield();
    collisions += *held != mark;
    mk_give_back_scratchpad((void *)held);
    return NULL;
}

void scratchpads_have_one_holder(int variation) {
    (void)variation;
    pthread_t threads[THREADS];
    char marks[THREADS];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 128 << 10);
    arrived = collisions = 0;
    int started = 0;
    while (started < THREADS && !pthread_create(&threads[started], &small, hold, marks + started))
        started++;
    arrived += THREADS - started;
    FOR(i, started) pthread_join(threads[i], NULL);
    pthread_attr_destroy(&small);
    if (started < THREADS) skip("this process may not have so many threads");
    REQUIRE(collisions == 0);
}
