/* The protocol on the CPU, where the calling thread is the whole crew. */
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "ep/runner.h"
#include "moekit/engine.h"

#define MK_STEP static inline
#define MK_EACH(i, count) for (int64_t i = 0, end_ = (count); (i) < end_; (i)++)
#define MK_EACH_ITEM MK_EACH

MK_STEP void mk_crew_barrier(void) {}
MK_STEP bool mk_is_leader(void) { return true; }

MK_STEP void mk_store_least(unsigned long long *least, unsigned long long value) {
    if (value < *least) *least = value;
}

MK_STEP void mk_release(uint64_t *flag, uint64_t value) {
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

MK_STEP void mk_publish_fault(mk_fault *target, mk_fault fault) {
    if (!target->code) *target = fault;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static uint64_t acquire(const uint64_t *word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

/* A rank that closes in good order marks only its own window, as the others' may be gone. That one
 * is safe to read once this rank has written a header to it. */
static bool has_left(const mk_ep_group *g, int64_t peer, uint64_t awaited) {
    return acquire(mk_flag(g, g->window, peer) + 1) ||
           (awaited % MK_PHASES == MK_OPENED && acquire(mk_flag(g, g->peers[peer], peer) + 1));
}

/* Spins for a rank that is about to arrive, yields to one that needs this core, and then sleeps. */
MK_STEP bool mk_await_flag(const mk_ep_group *g, int64_t peer, uint64_t value, int64_t *deadline) {
    enum { SPIN_NS = 3000, POLL_NS = 1000000, YIELD_NS = 20000000, NAP_NS = 100000 };
    const uint64_t *flag = mk_flag(g, g->window, peer);
    mk_watch *watch = g->watch;
    for (int64_t polled = 0; acquire(flag) < value;) {
        if (watch->complaint || watch->peer_has_left) return false;
        int64_t now = nanoseconds();
        if (!*deadline) *deadline = now + g->timeout_ns;
        if (now > *deadline) return acquire(flag) >= value;
        int64_t waited = now - (*deadline - g->timeout_ns);
        if (waited > polled + POLL_NS) {
            polled = waited;
            watch->peer_has_left = has_left(g, peer, value) && acquire(flag) < value;
            if (watch->poll && (watch->complaint = watch->poll(watch->state))) return false;
        }
        if (waited > YIELD_NS) {
            nanosleep(&(struct timespec){0, NAP_NS}, NULL);
        } else if (waited > SPIN_NS) {
            sched_yield();
        }
    }
    return true;
}

#include "ep/control.h"
#include "ep/steps.h"

static void act(mk_call *call, const mk_round *round, unsigned actions) {
    mk_key_sums sums;
    if (!call->status) mk_run_actions(round, actions, &sums);
}

static void step(mk_call *call, const mk_round *round, unsigned steps, int64_t items) {
    (void)items;
    const mk_round local = *round; /* so that stores to the lists cannot change it */
    if (!call->status) mk_run_steps(&local, steps);
}

static void copy(mk_call *call, void *target, const void *source, size_t bytes, bool in_order) {
    (void)in_order;
    if (!call->status) memcpy(target, source, bytes);
}

static void *allocate(mk_call *call, size_t bytes) {
    if (call->status) return NULL;
    void *memory = aligned_alloc(MOEKIT_WINDOW_ALIGNMENT,
                                 (size_t)mk_round_up((int64_t)bytes, MOEKIT_WINDOW_ALIGNMENT));
    if (!memory) mk_fail(call, MOEKIT_ERROR_ENGINE, "out of memory, asking for %zu bytes", bytes);
    return memory;
}

static void release(mk_call *call, void *memory) {
    (void)call;
    free(memory);
}

static mk_fault *allocate_fault(mk_call *call) { return allocate(call, sizeof(mk_fault)); }
static void free_fault(mk_call *call, mk_fault *fault) { release(call, fault); }

const mk_runner mk_cpu_runner = {.act = act,
                                 .step = step,
                                 .copy = copy,
                                 .allocate = allocate,
                                 .free = release,
                                 .allocate_fault = allocate_fault,
                                 .free_fault = free_fault};
