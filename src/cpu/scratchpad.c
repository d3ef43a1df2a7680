#include "cpu/scratchpad.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* Under AddressSanitizer, what was not asked for is out of bounds. */
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes) ((void)(start), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

/* Like a stack, these take memory only where they are touched, and the lowest free one is taken. */
enum { COUNT = MK_SCRATCHPAD_COUNT };
static _Alignas(4096) char scratchpads[COUNT][MK_SCRATCHPAD_BYTES];

/* A flag has a cache line to itself. The last users are only hints, and seldom change. Thread-local
 * ones would be allocated on first use in a library that was loaded late. */
static struct { _Alignas(64) atomic_bool is_taken; } flags[COUNT];
static _Atomic uintptr_t last_users[COUNT];

static bool try_to_take(int index) {
    return !atomic_load_explicit(&flags[index].is_taken, memory_order_relaxed) &&
           !atomic_exchange_explicit(&flags[index].is_taken, true, memory_order_acquire);
}

static int take(uintptr_t self) {
    for (int i = 0; i < COUNT; i++) {
        const uintptr_t user = atomic_load_explicit(&last_users[i], memory_order_relaxed);
        if (!user) break;
        if (user == self && try_to_take(i)) return i;
    }
    for (;; sched_yield()) {
        for (int i = 0; i < COUNT; i++) {
            if (!try_to_take(i)) continue;
            atomic_store_explicit(&last_users[i], self, memory_order_relaxed);
            return i;
        }
    }
}

void *mk_take_scratchpad(size_t bytes) {
    char *scratchpad = scratchpads[take((uintptr_t)pthread_self())];
    ASAN_UNPOISON_MEMORY_REGION(scratchpad, bytes);
    ASAN_POISON_MEMORY_REGION(scratchpad + bytes, MK_SCRATCHPAD_BYTES - bytes);
    return scratchpad;
}

void mk_give_back_scratchpad(void *scratchpad) {
    const ptrdiff_t index = ((char *)scratchpad - (char *)scratchpads) / MK_SCRATCHPAD_BYTES;
    atomic_store_explicit(&flags[index].is_taken, false, memory_order_release);
}

/* The threads that held any are gone in a forked child. */
static void free_all(void) {
    for (int i = 0; i < COUNT; i++) flags[i].is_taken = false;
}
__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, free_all); }
