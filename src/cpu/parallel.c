#include "cpu/parallel.h"

/* Waking a thread takes a few microseconds, so it should get several times that in work. */
enum { LEAST_NANOSECONDS = 12000 };

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

/* GNU OpenMP hangs in a forked child, whose threads are gone; there we stay on one thread. */
static bool forked;
static void note_fork(void) { forked = true; }
__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, note_fork);
}

static void run_on_default_threads(int64_t count, int64_t grain, moekit_task task, void *args) {
    int64_t parts = forked ? 1 : mk_min(count / grain, omp_get_max_threads());
#pragma omp parallel for if (parts > 1) schedule(static)
    for (int64_t part = 0; part < parts; part++)
        task(count * part / parts, count * (part + 1) / parts, args);
}
#else
static void run_on_default_threads(int64_t count, int64_t grain, moekit_task task, void *args) {
    (void)grain;
    task(0, count, args);
}
#endif

void mk_parallel(const mk_call *call, int64_t count, int64_t cost, moekit_task task,
                 const void *args) {
    int64_t grain = LEAST_NANOSECONDS / mk_max(cost, 1) + 1;
    if (count < 2 * grain) {
        task(0, count, (void *)args);
    } else if (call->context.parallel_for) {
        call->context.parallel_for(call->context.pool, count, grain, task, (void *)args);
    } else {
        run_on_default_threads(count, grain, task, (void *)args);
    }
}
