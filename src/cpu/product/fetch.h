/* Fetching weights ahead of their use. Addresses may lie past the weights' end. */
#ifndef MK_CPU_PRODUCT_FETCH_H
#define MK_CPU_PRODUCT_FETCH_H

#include "math/element.h"

/* Into L2. */
MK_INLINE void mk_prefetch(const char *address, int64_t ahead) {
    __builtin_prefetch((const char *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

/* Into L1, for what is used soon. On Ice Lake, this saves short runs 10 to 20% of their time. */
MK_INLINE void mk_prefetch_near(const char *address, int64_t ahead) {
    __builtin_prefetch((const char *)((uintptr_t)address + (uintptr_t)ahead), 0, 3);
}

/* Whether even what is far ahead is best fetched so. On Zen 5, a row of Q4_K otherwise takes up to
 * half as long again. */
MK_INLINE bool mk_fetches_near(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* How many lines ahead to fetch, in whole groups, when this many bytes of each are read. 4 KiB
 * cover the memory's latency. */
MK_INLINE int64_t mk_lines_ahead(int64_t bytes, int64_t group) {
    return mk_ceil_div(4096, mk_max(bytes, 1) * group) * group;
}

/* Walks through a stretch of memory at an even pace, so that reading hides behind all of a kernel's
 * arithmetic, however many passes that makes. */
typedef struct {
    uintptr_t next, pace;
    uintptr_t line_end, width, stride; /* only for a window */
    int64_t apart, owed; /* only for mk_fetch_some; the first is bytes between its stretches */
} mk_fetcher;

MK_INLINE mk_fetcher mk_fetcher_of(int64_t bytes, int64_t fetches) {
    return (mk_fetcher){.pace = (uintptr_t)mk_ceil_div(bytes, mk_max(fetches, 1)),
                        .line_end = UINTPTR_MAX};
}

/* For `count` cache lines at each stride, from `offset` bytes after `start` on. */
MK_INLINE mk_fetcher mk_fetcher_of_window(const char *start, int64_t offset, int64_t count,
                                          int64_t stride) {
    const uintptr_t first = (uintptr_t)start + (uintptr_t)offset, width = 64 * (uintptr_t)count;
    return (mk_fetcher){first, 64, first + width, width, (uintptr_t)stride, 0, 0};
}

MK_INLINE void mk_fetch_from(mk_fetcher *f, const char *start, int64_t offset) {
    f->next = (uintptr_t)start + (uintptr_t)offset;
}

MK_INLINE void mk_fetch_next(mk_fetcher *f) {
    mk_prefetch((const char *)f->next, 0);
    f->next += f->pace;
}

MK_INLINE void mk_fetch_next_in_window(mk_fetcher *f) {
    mk_fetch_next(f);
    if (f->next < f->line_end) return;
    f->line_end += f->stride;
    f->next = f->line_end - f->width;
}

/* Fetches about `count` times, from stretches side by side. A Xeon's own prefetcher then works on
 * several pages at once, and a core reads half as much again as it does from one. */
enum { MK_STREAMS = 4 };
MK_INLINE void mk_fetch_some(mk_fetcher *f, int64_t count) {
    for (f->owed += count; f->owed > 0; f->owed -= MK_STREAMS) {
        for (int i = 1; i < MK_STREAMS; i++) mk_prefetch((const char *)f->next, i * f->apart);
        mk_fetch_next_in_window(f);
    }
}

#endif
