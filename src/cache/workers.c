/* No thread has a fixed part in a job. Whoever sees it first leads it, whoever is running takes a
 * share of each loop, and a loop ends when its shares are done. An idle worker keeps yielding, so
 * on a contested core it loses its time then, and not with a share in hand. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for the affinity */
#include "cache/workers.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "cache/clock.h"

/* Workers spin for longer than a model takes between two tokens. Then all sleep, and the first
 * looks for jobs between naps, which lengthen after a second. */
enum { SPIN_NS = 20000000, SHORT_NAP_NS = 100000, DROWSY_NS = 1000000000, LONG_NAP_NS = 2000000 };
enum { LOOKS_A_YIELD = 64, HEAD_START_LOOKS = 40 };

struct mk_workers {
    _Alignas(128) atomic_int shares_left; /* of the loop; taking one publishes the next four */
    int64_t shares, count;
    moekit_task task;
    void *argument;
    _Alignas(128) atomic_int shares_done;
    _Alignas(128) atomic_uint led; /* the last job that has a leader */
    atomic_uint alarms;            /* counts reasons to stay awake */
    atomic_int sleepers;
    atomic_bool stops;
    _Alignas(128) atomic_int arrivals;
    mk_mailbox *mailbox;
    char *scratch;
    pthread_mutex_t lock;
    pthread_cond_t roused;
    int32_t thread_count, started;
    pthread_t threads[MK_MOST_WORKERS];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool take_share(mk_workers *w) {
    if (atomic_load_explicit(&w->shares_left, memory_order_relaxed) <= 0) return false;
    const int64_t share = atomic_fetch_sub_explicit(&w->shares_left, 1, memory_order_acquire) - 1;
    if (share < 0) return false;
    w->task(w->count * share / w->shares, w->count * (share + 1) / w->shares, w->argument);
    atomic_fetch_add_explicit(&w->shares_done, 1, memory_order_release);
    return true;
}

static void run_loop(void *pool, int64_t count, int64_t grain, moekit_task task, void *argument) {
    enum { PATIENCE = 4096, SHARES_A_GRAIN = 4 }; /* a grain allows for waking a thread */
    mk_workers *w = pool;
    const int shares = (int)mk_min(mk_min(count, SHARES_A_GRAIN * count / grain), w->thread_count);
    w->shares = shares;
    w->count = count;
    w->task = task;
    w->argument = argument;
    atomic_store_explicit(&w->shares_done, 0, memory_order_relaxed);
    atomic_store_explicit(&w->shares_left, shares, memory_order_release);
    while (take_share(w)) {
    }
    for (int64_t looks = 0; atomic_load_explicit(&w->shares_done, memory_order_acquire) < shares;) {
        if (++looks > PATIENCE) sched_yield();
        relax();
    }
}

void mk_rouse_workers(mk_workers *w) {
    w->alarms++;
    if (!w->sleepers) return;
    pthread_mutex_lock(&w->lock);
    pthread_cond_broadcast(&w->roused);
    pthread_mutex_unlock(&w->lock);
}

/* The last leader gets a head start, as its caches make it a microsecond quicker. */
static bool lead_job(mk_workers *w, unsigned *own_last) {
    unsigned last = atomic_load_explicit(&w->led, memory_order_acquire);
    const uint32_t posted = __atomic_load_n(&w->mailbox->posted, __ATOMIC_ACQUIRE);
    if (posted == last) return false;
    for (int looks = 0; looks < HEAD_START_LOOKS && *own_last != last; looks++) {
        if (atomic_load_explicit(&w->led, memory_order_relaxed) != last) return false;
        relax();
    }
    if (!atomic_compare_exchange_strong(&w->led, &last, posted)) return false;
    *own_last = posted;
    mk_rouse_workers(w);
    mk_run_job(&w->mailbox->job, w->scratch, run_loop, w);
    __atomic_store_n(&w->mailbox->done, posted, __ATOMIC_RELEASE);
    return true;
}

/* An alarm counts before it looks for sleepers, and a sleeper the other way round, so one of the
 * two sees the other. */
static void sleep_until_alarm(mk_workers *w, unsigned alarms, int64_t nap_ns) {
    const int64_t end = mk_nanoseconds() + nap_ns;
    const struct timespec deadline = {end / 1000000000, end % 1000000000};
    pthread_mutex_lock(&w->lock);
    w->sleepers++;
    if (w->alarms == alarms && nap_ns) pthread_cond_timedwait(&w->roused, &w->lock, &deadline);
    while (w->alarms == alarms && !nap_ns) pthread_cond_wait(&w->roused, &w->lock);
    w->sleepers--;
    pthread_mutex_unlock(&w->lock);
}

static void *work(void *state) {
    mk_workers *w = state;
    const bool keeps_watch = w->arrivals++ == 0;
    unsigned alarms = 0, own_last = 0;
    for (int64_t last_alarm = mk_nanoseconds() - SPIN_NS;;) {
        const unsigned latest = w->alarms;
        if (w->stops) return NULL;
        const int64_t now = mk_nanoseconds();
        if (latest != alarms) last_alarm = now;
        alarms = latest;
        if (now - last_alarm >= SPIN_NS) {
            const int64_t nap = now - last_alarm < DROWSY_NS ? SHORT_NAP_NS : LONG_NAP_NS;
            if (!take_share(w) && !lead_job(w, &own_last))
                sleep_until_alarm(w, alarms, keeps_watch ? nap : 0);
            continue;
        }
        for (int looks = 0; looks < LOOKS_A_YIELD; looks++) {
            if (take_share(w) || lead_job(w, &own_last)) looks = 0;
            relax();
        }
        sched_yield();
    }
}

mk_workers *mk_start_workers(mk_call *call, int32_t count, mk_mailbox *mailbox, char *scratch) {
    mk_workers *w = call->status ? NULL : aligned_alloc(_Alignof(mk_workers), sizeof *w);
    if (!w) {
        mk_fail(call, MOEKIT_ERROR_ENGINE, "out of host memory");
        return NULL;
    }
    *w = (mk_workers){.mailbox = mailbox, .scratch = scratch, .thread_count = count};
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&w->roused, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&w->lock, NULL);
    /* Threads inherit the mask, and signals such as Ctrl-C are for the program's own. */
    sigset_t others, before;
    sigfillset(&others);
    sigdelset(&others, SIGSEGV);
    sigdelset(&others, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &others, &before);
    while (w->started < count && !pthread_create(&w->threads[w->started], NULL, work, w))
        w->started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (w->started == count) return w;
    mk_fail(call, MOEKIT_ERROR_ENGINE, "threads: could start %d of %d", w->started, count);
    mk_stop_workers(w);
    return NULL;
}

void mk_stop_workers(mk_workers *w) {
    if (!w) return;
    w->stops = true;
    mk_rouse_workers(w);
    for (int32_t i = 0; i < w->started; i++) pthread_join(w->threads[i], NULL);
    pthread_cond_destroy(&w->roused);
    pthread_mutex_destroy(&w->lock);
    free(w);
}

/* A container's quota, which spinning threads would use up. */
static int64_t cores_of_quota(void) {
    char line[64] = "", *rest = NULL;
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file) return INT32_MAX;
    const int64_t quota = fgets(line, sizeof line, file) ? strtoll(line, &rest, 10) : 0,
                  period = quota > 0 ? strtoll(rest, NULL, 10) : 0;
    fclose(file);
    return period > 0 ? quota / period : INT32_MAX;
}

/* The rest are for the program itself and its neighbours. More than 32 gain nothing from memory. */
int32_t mk_usual_workers(void) {
    cpu_set_t allowed;
    const int64_t cores =
        mk_min(sched_getaffinity(0, sizeof allowed, &allowed) ? CPU_SETSIZE : CPU_COUNT(&allowed),
               cores_of_quota());
    return (int32_t)mk_clamp(cores - mk_ceil_div(3 * cores, 16), 1, 32);
}
