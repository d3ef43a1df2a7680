/* An engine connects the ranks of a group. It gives each rank a window, and maps those of the other
 * ranks where it can. Ranks that map each other read and write directly; the rest send messages. */
#ifndef MOEKIT_ENGINE_H
#define MOEKIT_ENGINE_H

#include "moekit/ep.h"

#define MOEKIT_WINDOW_ALIGNMENT 128
#define MOEKIT_TRANSFERS_A_PEER 3 /* the most that one `start` has */

/* A message each way between this rank's window and a peer's. Either may be empty. */
typedef struct moekit_transfer {
    int64_t peer;
    const void *send;
    size_t send_bytes;
    void *receive;
    size_t receive_bytes;
} moekit_transfer;

/* The functions return null, or what went wrong: a text that lasts until the engine's next call. */
typedef struct moekit_engine {
    size_t size;
    void *state;
    int32_t rank, ranks;
    moekit_device device;
    /* Collective: `all` gets every rank's `bytes` (at most 256) of host memory, in rank order. */
    const char *(*gather)(void *state, const void *mine, void *all, size_t bytes);
    /* Collective, called once: allocates this rank's window, aligned and with any contents, and
     * stores each mapped window's address, its own included. Mapping must be mutual. */
    const char *(*open)(void *state, size_t bytes, void **windows);
    /* Starts transfers, after the work on `stream`. Those with one peer match in order. Both this
     * and `finish` may be null if every window is mapped. */
    const char *(*start)(void *state, const moekit_transfer *transfers, int64_t count,
                         void *stream);
    /* Waits on the host for the latest start's transfers. If they fail or the time runs out, it
     * sets `late` to a rank that it waited for; an engine for GPUs may set -1 for "some rank". */
    const char *(*finish)(void *state, double seconds, int32_t *late);
    /* Frees the state. Unless `together`, it must not wait for other ranks: they may be gone. */
    void (*close)(void *state, int32_t together);
    int64_t closes_together; /* non-zero: `close` is collective when it can be */
    /* Optional. Called about every millisecond while a CPU rank waits for a mapped one, so that the
     * engine's library can make progress. A complaint ends the wait, and the group with it. */
    const char *(*poll)(void *state);
} moekit_engine;

/* Collective. Takes over the engine, and closes it if this fails. Options that are wrong on any
 * rank, or differ between ranks, fail on all. */
MOEKIT_API moekit_status moekit_ep_create(const moekit_engine *engine,
                                          const moekit_ep_options *options, moekit_ep **ep);

#endif
