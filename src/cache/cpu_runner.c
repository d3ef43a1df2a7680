/* The cache with the CPU as its device. The calling thread is the whole crew. */
#include <sched.h>
#include <stdlib.h>

#include "cache/clock.h"
#include "cache/runner.h"

#define MK_STEP static inline
#define MK_EACH(i, count) for (int32_t i = 0, end_ = (int32_t)(count); (i) < end_; (i)++)
#define MK_EACH_ITEM MK_EACH
#define MK_EACH_ROW MK_EACH

typedef int mk_team;

MK_STEP void mk_crew_barrier(void) {}
MK_STEP bool mk_is_leader(void) { return true; }
MK_STEP int32_t mk_add(int32_t *sum, int32_t value) { return (*sum += value) - value; }

MK_STEP void mk_add_count(unsigned long long *count, int32_t value) {
    __atomic_fetch_add(count, (unsigned long long)value, __ATOMIC_RELAXED);
}

MK_STEP void mk_copy_row(char *target, const char *source, int64_t bytes) {
    memcpy(target, source, (size_t)bytes);
}

MK_STEP void mk_copy_together(mk_team team, char *target, const char *source, int64_t bytes) {
    (void)team;
    mk_copy_row(target, source, bytes);
}

MK_STEP uint32_t mk_acquire(uint32_t *flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }

MK_STEP void mk_release(uint32_t *flag, uint32_t value) {
    __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

MK_STEP bool mk_try_lock(uint32_t *lock) { return !__atomic_exchange_n(lock, 1, __ATOMIC_ACQUIRE); }
MK_STEP void mk_unlock(uint32_t *lock) { mk_release(lock, 0); }

/* It also lets the awaited thread have this core. */
MK_STEP bool mk_is_late(int64_t *since, int64_t timeout_ns) {
    enum { YIELD_NS = 20000000, NAP_NS = 100000 };
    const int64_t now = mk_nanoseconds();
    if (!*since) *since = now;
    if (now - *since >= timeout_ns) return true;
    if (now - *since > YIELD_NS) nanosleep(&(struct timespec){0, NAP_NS}, NULL);
    sched_yield();
    return false;
}

#include "cache/handoff.h"
#include "cache/moves.h"

static char *allocate(mk_call *call, size_t bytes) {
    enum { ALIGNMENT = 256 };
    char *memory = call->status ? NULL : aligned_alloc(ALIGNMENT, (bytes | (ALIGNMENT - 1)) + 1);
    if (!memory) mk_fail(call, MOEKIT_ERROR_ENGINE, "memory: %zu bytes are not free", bytes);
    return memory;
}

static void open_holdings(mk_call *call, mk_holdings *h, size_t pool, size_t tables,
                          size_t pinned) {
    h->pool = allocate(call, pool);
    h->tables = allocate(call, tables);
    h->pinned = allocate(call, pinned);
    h->own = allocate(call, (size_t)MK_DECISION_BYTES * MOEKIT_MAX_EXPERTS);
}

static void close_holdings(mk_call *call, mk_holdings *h) {
    (void)call;
    free(h->pool);
    free(h->tables);
    free(h->pinned);
    free(h->own);
}

static char *pin(mk_call *call, char *memory, size_t bytes) {
    (void)call, (void)bytes;
    return memory;
}

static void unpin(mk_call *call, char *memory, size_t bytes) { pin(call, memory, bytes); }
static float link_rate(const mk_call *call) {
    (void)call;
    return MK_FASTEST_LINK;
}

static void settle(mk_call *call) { (void)call; }

static void copy(mk_call *call, void *target, const void *source, size_t bytes) {
    if (!call->status && source) memcpy(target, source, bytes);
    if (!call->status && !source) memset(target, 0, bytes);
}

static bool begin(mk_call *call, mk_holdings *h) {
    (void)call, (void)h;
    return true;
}

static void end(mk_call *call, mk_holdings *h) { (void)call, (void)h; }

static void run(mk_call *call, mk_holdings *h, const mk_turn *turn, unsigned steps) {
    if (call->status) return;
    if (steps & MK_DECIDE) {
        mk_tally tally;
        mk_begin_turn(turn, &tally);
        mk_decide(turn, h->own, &tally);
    }
    mk_hand_off(turn, steps);
}

static void upload(mk_call *call, const mk_upload *u) {
    if (!call->status) mk_upload_experts(0, u);
}

static void land(mk_call *call, const mk_turn *turn, const mk_landing *l) {
    if (call->status) return;
    mk_land_experts(0, turn, l);
    mk_hand_off(turn, MK_AWAIT | MK_RECEIVE);
}

static void fill(mk_call *call, mk_holdings *h, const mk_wave *wave, int buffer, bool catches_up) {
    (void)h, (void)buffer, (void)catches_up;
    if (call->status) return;
    mk_fill_stage(0, wave, false);
    mk_fill_stage(0, wave, true);
    if (wave->ahead) mk_release(&wave->control->streamed, wave->ahead);
}

static void vacate(mk_call *call, mk_holdings *h, int buffer) { (void)call, (void)h, (void)buffer; }

const mk_cache_runner mk_cpu_cache_runner = {open_holdings, close_holdings, pin,   unpin, link_rate,
                                             settle,        copy,           begin, end,   run,
                                             upload,        land,           fill,  vacate};
