/* A cache as the host sees it.
 *
 * The pool is rows of slots, each with one expert of every layer, so a layer's slots are a stack
 * that the kernels read like any other. A batch with more experts than its layer has slots goes in
 * waves through the stage, which borrows the pool's end. Decoding thus has all of the pool but
 * the landing, which is its very end.
 *
 *     | layer 0 | layer 1 | ... |    slot 0
 *     | layer 0 | layer 1 | ... |    slot 1
 *     | layer 0 | la.  buffer 0 |
 *     |      buffer 1           | */
#ifndef MK_CACHE_STATE_H
#define MK_CACHE_STATE_H

#include <pthread.h>
#include <sys/types.h>

#include "cache/runner.h"
#include "cache/workers.h"
#include "moekit/cache.h"

enum { MK_PART_ALIGNMENT = 128 };

/* A layer's matrices in host memory. */
typedef struct {
    mk_shelf shelf;
    int64_t bytes[MK_PARTS];
    int32_t experts;
} mk_host_layer;

typedef struct mk_cached_layer {
    mk_host_layer given;
    mk_homes homes;
    mk_tables tables;
    int64_t expert_bytes;
} mk_cached_layer;

typedef struct {
    char *begin;
    size_t bytes;
} mk_range;

/* The wave that the last eager turn fetched ahead. */
typedef struct {
    const mk_cached_layer *layer; /* null for none */
    moekit_direction direction;
    uint32_t number;
    int buffer;
} mk_wave_ahead;

struct moekit_cache {
    moekit_device device;
    const mk_cache_runner *runner;
    mk_holdings holdings;
    pid_t process;
    int64_t timeout_ns, layer_count, range_count;
    mk_cached_layer *layers;
    mk_range *ranges; /* that are pinned */
    bool holds_all;
    int64_t longest_row; /* at least as long as any, and as a layer's two biases together */

    mk_control *control; /* at the start of the tables */
    int64_t table_bytes; /* with the control, without the biases */
    char *slot_biases, *stage, *landing, *landed_rows;
    int64_t buffer_bytes;
    int32_t landing_room; /* experts */
    float link_rate;      /* bytes a nanosecond */

    int32_t threads;
    mk_workers *workers; /* null without threads */
    mk_mailbox *mailbox; /* at the start of the pinned memory */
    char *job_arrays;    /* the rest of that */
    int64_t job_bytes;   /* of those, and as many for the workers' own */
    char *job_memory;    /* the latter, and then their scratch */

    pthread_mutex_t lock; /* for a whole call, and for the rest */
    mk_wave_ahead ahead;
    const mk_cached_layer *last_layer;
    moekit_direction last_direction;
};

/* layers.c */

/* `experts` is what gate_up has. */
mk_host_layer mk_describe_layer(mk_call *call, const moekit_tensor *gate_up,
                                const moekit_tensor *down, const moekit_ffn_options *options,
                                int64_t experts);
/* From expert to expert, in a stack of their own. */
int64_t mk_dense_stride(const mk_host_layer *layer, int part);
/* Such stacks, of these parts, from `start` on. */
mk_shelf mk_dense_shelf(const mk_host_layer *layer, int first_part, int end_part, int64_t experts,
                        char *start);
/* The same weights on another shelf. */
mk_weights mk_reshelved(mk_weights w, int matrix, const mk_host_layer *from, const mk_shelf *to,
                        int32_t experts);

/* create.c */

/* Fails the call in a forked child, or once for each timeout. */
void mk_check_health(mk_call *call, moekit_cache *cache);

#endif
