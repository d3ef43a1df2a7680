/* Experts that stay in host memory, and a pool on the device that holds the useful ones.
 *
 * A call of moekit_expert_ffn or moekit_layer, forward or backward, that has the cache among its
 * options takes one of the cache's layers as its matrices: the same codes, scales and zero points,
 * where they lie in host memory. All else is on the cache's device, biases and adapters too.
 *
 * Experts in the pool run on the device. Of the others, the cache's threads compute some while the
 * device fetches the rest. The device decides, so a call still allocates nothing, waits for
 * nothing, and can be captured in a CUDA graph. With `batch_invariant`, with adapters, with a
 * preactivation to keep, and backward, every expert runs on the device. `batch_invariant` then
 * gives the bits of resident experts. Otherwise the bits follow from the cache's arguments and the
 * calls since it was made or cleared, and never from timing. Cached matrices have no gradients.
 *
 * Calls may come from any threads and streams, and run in the order in which they, or their graphs,
 * were launched. Launch no such graph while another thread is in a call. If a call waits longer
 * than the timeout, the tokens that it concerns are NaN, and the cache's next call on the host
 * fails with MOEKIT_ERROR_TIMEOUT. The one after that may succeed. */
#ifndef MOEKIT_CACHE_H
#define MOEKIT_CACHE_H

#include "moekit/ffn.h"

/* As moekit_expert_ffn takes them. Of the options, only `up` and what goes with codes are read. */
typedef struct moekit_cache_layer {
    const moekit_tensor *gate_up, *down;
    const moekit_ffn_options *options;
} moekit_cache_layer;

enum { MOEKIT_NO_THREADS = -1 };

typedef struct moekit_cache_options {
    size_t size;
    /* That compute misses. 0 takes most of the cores, and MOEKIT_NO_THREADS fetches every miss. */
    int64_t threads;
    double timeout; /* seconds; 0 is 10 */
} moekit_cache_options;

/* Of forward passes. */
typedef struct moekit_cache_counts {
    int64_t hits, misses; /* slots whose expert was in the pool, or was not */
    int64_t uploads;      /* experts that were brought in to stay */
} moekit_cache_counts;

/* `layers` come in the order of a forward pass, and may differ in shape and format. Their memory is
 * pinned where it lies, and must outlast the cache. Each expert's elements must lie together.
 * `memory` is the pool's bytes, to which alignment and tables add a little. It must hold twice one
 * expert's largest matrix. If it holds all experts, they are copied at once, and calls then cost
 * what resident experts' do. */
MOEKIT_API moekit_status moekit_cache_create(const moekit_cache_layer *layers, int64_t count,
                                             size_t memory, moekit_device device,
                                             const moekit_cache_options *options,
                                             moekit_cache **cache);

/* The next three wait for all work on the device. This one also reports a timeout. */
MOEKIT_API moekit_status moekit_cache_count(moekit_cache *cache, moekit_cache_counts *counts);

/* Makes the cache as new, which it needs after its matrices were written to. Graphs stay valid. */
MOEKIT_API moekit_status moekit_cache_clear(moekit_cache *cache);

/* Ends the threads, frees the pool and unpins the matrices. No call may be under way, and no graph
 * that holds one may be replayed afterwards. Null is allowed. */
MOEKIT_API void moekit_cache_destroy(moekit_cache *cache);

#endif
