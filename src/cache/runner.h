/* What the cache needs from a device. These do nothing once the call has failed, but for `close`
 * and `unpin`. */
#ifndef MK_CACHE_RUNNER_H
#define MK_CACHE_RUNNER_H

#include "cache/turn.h"

enum { MK_STAGE_BUFFERS = 2 };
/* Bytes a nanosecond that 16 lanes of PCIe 5 carried. */
enum { MK_FASTEST_LINK = 45 };

/* A cache's memory, and what orders the work on it. */
typedef struct {
    char *pool, *tables; /* on the device */
    char *pinned;
    void *own; /* the runner's */
} mk_holdings;

typedef struct {
    /* After a failure, `close` frees what it got. */
    void (*open)(mk_call *, mk_holdings *, size_t pool, size_t tables, size_t pinned);
    void (*close)(mk_call *, mk_holdings *);
    /* Returns where the device finds the memory. Each pin that succeeded needs its unpin. */
    char *(*pin)(mk_call *, char *memory, size_t bytes);
    void (*unpin)(mk_call *, char *memory, size_t bytes);
    /* Bytes a nanosecond, by the kind of link. */
    float (*link_rate)(const mk_call *);
    /* These wait for all work on the device. A copy goes either way, and from null gives zeros. */
    void (*settle)(mk_call *);
    void (*copy)(mk_call *, void *target, const void *source, size_t bytes);

    /* Around a turn. The first says whether work may run on after the call, unlike in a graph. */
    bool (*begin)(mk_call *, mk_holdings *);
    void (*end)(mk_call *, mk_holdings *);
    void (*run)(mk_call *, mk_holdings *, const mk_turn *, unsigned steps);
    void (*upload)(mk_call *, const mk_upload *);
    /* Brings the split misses: their matrices, and meanwhile the workers' rows, which it awaits. */
    void (*land)(mk_call *, const mk_turn *, const mk_landing *);
    /* Fills a buffer, beside the call's other work. It follows the buffer's last `vacate`, and if
     * `catches_up`, all that work. Later work follows it, unless the wave is ahead of its turn. */
    void (*fill)(mk_call *, mk_holdings *, const mk_wave *, int buffer, bool catches_up);
    void (*vacate)(mk_call *, mk_holdings *, int buffer);
} mk_cache_runner;

#ifdef __cplusplus
extern "C" {
#endif
extern const mk_cache_runner mk_cpu_cache_runner, mk_cuda_cache_runner;
#ifdef __cplusplus
}
#endif

#endif
