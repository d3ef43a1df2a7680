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

/* Spins for a rank that is about to arrive, yields to one that needs this core, and then sleeps. */
MK_STEP bool mk_await_flag(const uint64_t *flag, uint64_t value, int64_t timeout,
                           int64_t *deadline) {
    enum { SPIN_NS = 3000, YIELD_NS = 20000000, NAP_NS = 100000 };
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) < value) {
        int64_t now = nanoseconds();
        if (!*deadline) *deadline = now + timeout;
        if (now > *deadline) return __atomic_load_n(flag, __ATOMIC_ACQUIRE) >= value;
        int64_t waited = now - (*deadline - timeout);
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
