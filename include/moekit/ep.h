/* Expert parallelism: dispatch sends tokens to the ranks that own their experts, and combine brings
 * the results home.
 *
 * Sizes: P ranks, L experts on this rank, T tokens on this rank, R rows that a rank can receive.
 *
 * Calls that take a group are collective: every rank makes the same ones in the same order, from
 * one thread at a time, and on the GPU in one stream order. Ranks may hold any number of tokens up
 * to `max_tokens`, or none.
 *
 * Errors. A rank that refuses its arguments tells the others, so the call fails on all of them and
 * the group stays usable. Two refusals send nothing, and the rank may simply call again:
 * MOEKIT_ERROR_LAYOUT, and a call out of turn (before moekit_ep_wait, or while rows are borrowed).
 * After MOEKIT_ERROR_TIMEOUT, _ENGINE or _CUDA a group can only be closed. A CPU rank that waits
 * for a mapped one in that state, or for one that has closed, gets MOEKIT_ERROR_TIMEOUT at once.
 *
 * GPU ranks that map each other's windows never wait on the host, and their calls can be captured
 * in a CUDA graph. There a call that fails because of another rank returns MOEKIT_OK and delivers
 * nothing: counts are zero, and y and the gradients are NaN (-1 in int32). moekit_ep_check reports
 * it. If a later call sees it first, that call reports it, and the group can only be closed.
 */
#ifndef MOEKIT_EP_H
#define MOEKIT_EP_H

#include "moekit/core.h"

#define MOEKIT_MAX_RANKS 1024

/* One rank's end of a group. Besides moekit_ep_create_local, each engine's header (mpi.h,
 * openshmem.h, nccl.h, nvshmem.h) has a function that creates one, and engine.h takes your own. */
typedef struct moekit_ep moekit_ep;

/* All but `max_sms` and `timeout` must be the same on every rank. */
typedef struct moekit_ep_options {
    size_t size;
    int64_t num_experts, top_k, hidden;
    int64_t max_tokens; /* on any one rank, in one call */
    int64_t max_rows;   /* R; 0 means the worst case, where one rank gets every slot */
    int64_t align;      /* each local expert starts at a multiple of this; 0 means 1 */
    /* Integers [P, most experts on a rank] on the CPU: each rank's experts, with -1 in unused
     * cells. An expert may stand in n places; token t of rank r then goes to number (t + r) % n of
     * them. Null gives each rank a run of E / P experts, and the first E % P ranks one more. */
    const moekit_tensor *placement;
    int64_t window_ranks; /* only runs of this many ranks share windows; 0 means all that can */
    double timeout;       /* seconds for any one wait; 0 means 300 */
    moekit_dtype dtype;   /* of rows that are not FP8: a float type or int32 */
    int32_t max_sms;      /* multiprocessors for the kernels that move rows; 0 means all */
} moekit_ep_options;

typedef struct moekit_ep_sizes {
    size_t size;
    int64_t window_bytes;  /* all the memory that a rank allocates on its device */
    int64_t rows;          /* R */
    int64_t local_experts; /* L */
    int64_t route_length;  /* of a handle's `route` */
} moekit_ep_sizes;

/* What a dispatch leaves for the experts, and for any number of later combines. All int32 and
 * contiguous. Rows are ordered by local expert, source rank, token, slot. */
typedef struct moekit_ep_handle {
    size_t size;
    const moekit_tensor *route;   /* [route_length], opaque: the only one that combine reads */
    const moekit_tensor *counts;  /* [L]: each local expert's rows, without padding */
    const moekit_tensor *offsets; /* [L + 1]: each one's first row; then the end of the last */
    /* Optional: */
    const moekit_tensor *sources;    /* [R, 3]: a row's rank, token and slot; -1s for padding */
    const moekit_tensor *cumulative; /* [L, P]: running total of rows, by expert and source rank */
    const moekit_tensor *invalid;    /* [1]: on the GPU, this rank's ids out of range */
} moekit_ep_handle;

typedef struct moekit_ep_dispatch_options {
    size_t size;
    const moekit_tensor *x_scales;   /* x is FP8 with these scales, which travel with the rows */
    const moekit_tensor *row_scales; /* output; without x_scales, x is quantised on the way */
    int32_t power_of_two;            /* non-zero: round new float32 scales up to a power of two */
    int32_t defer;                   /* non-zero: only start; see moekit_ep_wait */
} moekit_ep_dispatch_options;

typedef struct moekit_ep_combine_options {
    size_t size;
    const moekit_tensor *row_scales; /* rows are FP8 with these scales */
    /* Non-zero: each rank sums a token's rows first and returns one. That saves bytes but rounds
     * twice, so the bits depend on the placement. */
    int32_t sum_per_rank;
    int32_t defer;
} moekit_ep_combine_options;

/* The sizes of one rank of a group, before or after it is created. Not collective. */
MOEKIT_API moekit_status moekit_ep_measure(const moekit_ep_options *options, int64_t rank,
                                           int64_t ranks, moekit_ep_sizes *sizes);

/* Creates all `ranks` ends of a group in this process, with no engine. Rank r lives on devices[r],
 * or on the CPU if that is null. CPU ranks need a thread each, and GPU ranks a stream each. */
MOEKIT_API moekit_status moekit_ep_create_local(const moekit_ep_options *options, int64_t ranks,
                                                const moekit_device *devices, moekit_ep **ends);

/* Frees this end. An engine whose memory is freed collectively first waits for the other ranks; if
 * one is missing, now or earlier, that memory is left to the process's end. */
MOEKIT_API moekit_status moekit_ep_close(moekit_ep *ep, const moekit_context *context);

/* x: [T, H], of the group's dtype or FP8.  ids: [T, k].  rows: [R, H], of that dtype or FP8.
 * Padding rows get zeros, and scales of 1. Rows and sources past the last offset are left alone.
 * An id out of range is an error on the CPU, on all ranks. On the GPU it gets no row; each combine
 * with this handle then gives its token NaN, and so does the gradient of the slot's weight.
 * The gradient of x is moekit_ep_combine of the rows' gradient, without weights. */
MOEKIT_API moekit_status moekit_ep_dispatch(moekit_ep *ep, const moekit_tensor *x,
                                            const moekit_tensor *ids,
                                            const moekit_ep_dispatch_options *options,
                                            const moekit_ep_handle *handle,
                                            const moekit_tensor *rows,
                                            const moekit_context *context);

/* rows: [at least the last offset, H].  weights: float [T, k], or null for ones.
 * y: [T, H], of the group's dtype. It gets the bits that moekit_combine gives on a single rank. */
MOEKIT_API moekit_status moekit_ep_combine(moekit_ep *ep, const moekit_tensor *rows,
                                           const moekit_ep_handle *handle,
                                           const moekit_tensor *weights,
                                           const moekit_ep_combine_options *options,
                                           const moekit_tensor *y, const moekit_context *context);

/* grad_y: [T, H].  rows and grad_rows: as in combine.  grad_weights: float32 [T, k].
 * If weights is null on all ranks, rows and grad_weights are ignored. */
MOEKIT_API moekit_status moekit_ep_combine_backward(
    moekit_ep *ep, const moekit_tensor *grad_y, const moekit_tensor *rows,
    const moekit_ep_handle *handle, const moekit_tensor *weights, const moekit_tensor *grad_rows,
    const moekit_tensor *grad_weights, const moekit_context *context);

/* Finishes a deferred call; without one it does nothing. A deferred call returns once this rank's
 * rows are on their way, for which the other ranks may have to begin the call too. Its tensors'
 * memory must stay as it is until this returns. */
MOEKIT_API moekit_status moekit_ep_wait(moekit_ep *ep, const moekit_context *context);

/* Stands in for a call that this rank cannot make, after a failure of the caller's own. Whichever
 * call the other ranks make fails, naming this rank, and the group stays usable. */
MOEKIT_API moekit_status moekit_ep_refuse(moekit_ep *ep, const moekit_context *context);

/* A call that moves nothing. It succeeds only if all ranks make it, so ending some work with it
 * gives a rank that fails in that work a call to refuse. */
MOEKIT_API moekit_status moekit_ep_barrier(moekit_ep *ep, const moekit_context *context);

/* Waits for the context's stream and reports what went wrong on it. Not collective. */
MOEKIT_API moekit_status moekit_ep_check(moekit_ep *ep, const moekit_context *context);

/* Builds a handle without sending rows, from the ids of an earlier dispatch and its `sources`
 * ([at least the last offset, 3], in any order). Combine then returns each row to the slot that
 * `sources` names. The handle's own `sources` must be null. */
MOEKIT_API moekit_status moekit_ep_restore(moekit_ep *ep, const moekit_tensor *ids,
                                           const moekit_tensor *sources,
                                           const moekit_ep_handle *handle,
                                           const moekit_context *context);

enum {
    MOEKIT_EP_ROWS = 0,   /* [R, H] */
    MOEKIT_EP_OUTPUT = 1, /* [R, H] */
    MOEKIT_EP_CODES = 2,  /* FP8 [R, H], in place of the rows, with one of: */
    MOEKIT_EP_SCALES_FLOAT32 = 3,
    MOEKIT_EP_SCALES_UE8M0 = 4,
    MOEKIT_EP_SCALES_PACKED = 5
};

/* A part of this rank's window, or null for an unknown `which`. When all ranks dispatch into ROWS
 * or CODES, each row is written once, straight to its place. The experts may then write to OUTPUT
 * or over ROWS, and combine reads either where it lies. The loan ends with that handle's combine,
 * which must be the group's next call. If that fails, it may be tried again or given up. */
MOEKIT_API const moekit_tensor *moekit_ep_buffer(const moekit_ep *ep, int32_t which);

#endif
