#include "cpu/parallel.h"

#include <stdatomic.h>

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

static void run_in_grains(const mk_call *call, int64_t count, int64_t cost, int64_t least,
                          moekit_task task, const void *args) {
    int64_t grain = mk_max(LEAST_NANOSECONDS / mk_max(cost, 1) + 1, least);
    if (count < 2 * grain) {
        task(0, count, (void *)args);
    } else if (call->context.parallel_for) {
        call->context.parallel_for(call->context.pool, count, grain, task, (void *)args);
    } else {
        run_on_default_threads(count, grain, task, (void *)args);
    }
}

void mk_parallel(const mk_call *call, int64_t count, int64_t cost, moekit_task task,
                 const void *args) {
    run_in_grains(call, count, cost, 1, task, args);
}

typedef struct {
    mk_scratchpad_task task;
    const void *args;
    size_t bytes;
} scratchpad_work;

static void run_stretch(int64_t begin, int64_t end, void *argument) {
    const scratchpad_work *w = argument;
    void *scratchpad = mk_take_scratchpad(w->bytes);
    w->task(begin, end, w->args, scratchpad);
    mk_give_back_scratchpad(scratchpad);
}

void mk_parallel_with_scratchpad(const mk_call *call, int64_t count, int64_t cost, int64_t least,
                                 size_t bytes, mk_scratchpad_task task, const void *args) {
    run_in_grains(call, count, cost, least, run_stretch, &(scratchpad_work){task, args, bytes});
}

enum { MOST_LOTS = 2048 };

/* A lot is a range of items, which whoever takes it first runs. The flags order nothing else: the
 * parallel call's return does. */
typedef struct {
    scratchpad_work of_lot;
    int64_t items, lots;
    atomic_bool is_all_taken, is_taken[MOST_LOTS];
} shared_work;

static void run_if_free(shared_work *w, int64_t lot, void *scratchpad) {
    if (atomic_load_explicit(&w->is_taken[lot], memory_order_relaxed) ||
        atomic_exchange_explicit(&w->is_taken[lot], true, memory_order_relaxed))
        return;
    w->of_lot.task(w->items * lot / w->lots, w->items * (lot + 1) / w->lots, w->of_lot.args,
                   scratchpad);
}

static void run_and_steal(int64_t begin, int64_t end, void *argument) {
    shared_work *w = argument;
    if (atomic_load_explicit(&w->is_all_taken, memory_order_relaxed)) return;
    void *scratchpad = mk_take_scratchpad(w->of_lot.bytes);
    for (int64_t lot = begin; lot < end; lot++) run_if_free(w, lot, scratchpad);
    for (int64_t lot = begin - 1; lot >= 0; lot--) run_if_free(w, lot, scratchpad);
    for (int64_t lot = w->lots - 1; lot >= end; lot--) run_if_free(w, lot, scratchpad);
    mk_give_back_scratchpad(scratchpad);
    atomic_store_explicit(&w->is_all_taken, true, memory_order_relaxed);
}

void mk_parallel_stealing(const mk_call *call, int64_t count, int64_t cost, size_t bytes,
                          mk_scratchpad_task task, const void *args) {
    if (!count) return;
    shared_work w = {{task, args, bytes}, count, mk_min(count, MOST_LOTS), false, {0}};
    mk_parallel(call, w.lots, cost * (count / w.lots), run_and_steal, &w);
}
