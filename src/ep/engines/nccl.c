/* Messages run on a stream of the engine's own, so that the caller's work overlaps them and a rank
 * that never answers does not block the caller's stream. */
#include "moekit/nccl.h"

#include <sched.h>

#include "engines.h"

typedef struct {
    ncclComm_t comm;
    int rank, ranks, device;
    cudaStream_t stream;
    cudaEvent_t packed;
    char *scratch, *window;
} engine;

#define TRY_CUDA(call)                                                                             \
    do {                                                                                           \
        cudaError_t error_ = (call);                                                               \
        if (error_) return cudaGetErrorString(error_);                                             \
    } while (0)
#define TRY_NCCL(call)                                                                             \
    do {                                                                                           \
        ncclResult_t error_ = (call);                                                              \
        if (error_) return ncclGetErrorString(error_);                                             \
    } while (0)

/* Returns the device to go back to. */
static int switch_device(int device) {
    int previous = device;
    cudaGetDevice(&previous);
    if (previous != device) cudaSetDevice(device);
    return previous;
}

static const char *post(engine *e, const moekit_transfer *transfers, int64_t count) {
    ncclResult_t error = ncclGroupStart();
    for (const moekit_transfer *t = transfers; t < transfers + count && !error; t++) {
        if (t->send_bytes)
            error = ncclSend(t->send, t->send_bytes, ncclUint8, (int)t->peer, e->comm, e->stream);
        if (t->receive_bytes && !error)
            error =
                ncclRecv(t->receive, t->receive_bytes, ncclUint8, (int)t->peer, e->comm, e->stream);
    }
    TRY_NCCL(ncclGroupEnd());
    TRY_NCCL(error);
    return NULL;
}

/* By sends, which also connects every pair now: connecting has no deadline. */
static const char *gather(void *state, const void *mine, void *all, size_t bytes) {
    engine *e = state;
    moekit_transfer transfers[MOEKIT_MAX_RANKS];
    char *own = e->scratch + e->rank * bytes;
    int count = 0;
    for (int peer = 0; peer < e->ranks; peer++) {
        if (peer != e->rank)
            transfers[count++] =
                (moekit_transfer){peer, own, bytes, e->scratch + peer * bytes, bytes};
    }
    TRY_CUDA(cudaMemcpyAsync(own, mine, bytes, cudaMemcpyHostToDevice, e->stream));
    const char *complaint = post(e, transfers, count);
    if (complaint) return complaint;
    TRY_CUDA(cudaMemcpyAsync(all, e->scratch, e->ranks * bytes, cudaMemcpyDeviceToHost, e->stream));
    TRY_CUDA(cudaStreamSynchronize(e->stream));
    return NULL;
}

static const char *open_window(void *state, size_t bytes, void **windows) {
    engine *e = state;
    TRY_CUDA(cudaMalloc((void **)&e->window, bytes));
    windows[e->rank] = e->window;
    return NULL;
}

static const char *start(void *state, const moekit_transfer *transfers, int64_t count,
                         void *stream) {
    engine *e = state;
    const int previous = switch_device(e->device);
    cudaError_t error = cudaEventRecord(e->packed, stream);
    if (!error) error = cudaStreamWaitEvent(e->stream, e->packed, 0);
    const char *complaint = error ? cudaGetErrorString(error) : post(e, transfers, count);
    switch_device(previous);
    return complaint;
}

static const char *finish(void *state, double seconds, int32_t *late) {
    engine *e = state;
    const double deadline = mk_seconds() + seconds;
    cudaError_t progress;
    while ((progress = cudaStreamQuery(e->stream)) == cudaErrorNotReady) {
        ncclResult_t error = ncclSuccess;
        ncclCommGetAsyncError(e->comm, &error);
        if (error || mk_seconds() > deadline) {
            *late = -1;
            return error ? ncclGetErrorString(error) : "no answer";
        }
        sched_yield();
    }
    TRY_CUDA(progress);
    return NULL;
}

static void close_engine(void *state, int32_t together) {
    engine *e = state;
    const int previous = switch_device(e->device);
    /* Aborting ends a kernel that still waits for a peer, which freeing would wait for. */
    if (e->comm) (together ? ncclCommDestroy : ncclCommAbort)(e->comm);
    cudaFree(e->window);
    cudaFree(e->scratch);
    if (e->packed) cudaEventDestroy(e->packed);
    if (e->stream) cudaStreamDestroy(e->stream);
    switch_device(previous);
    free(e);
}

static const char *set_up(engine *e, ncclComm_t comm) {
    TRY_NCCL(ncclCommUserRank(comm, &e->rank));
    TRY_NCCL(ncclCommCount(comm, &e->ranks));
    TRY_NCCL(ncclCommSplit(comm, 0, e->rank, &e->comm, NULL));
    TRY_CUDA(cudaStreamCreateWithFlags(&e->stream, cudaStreamNonBlocking));
    TRY_CUDA(cudaEventCreateWithFlags(&e->packed, cudaEventDisableTiming));
    TRY_CUDA(cudaMalloc((void **)&e->scratch, (size_t)e->ranks * MK_MOST_GATHERED));
    return NULL;
}

moekit_status moekit_ep_create_nccl(ncclComm_t comm, const moekit_ep_options *options,
                                    moekit_ep **ep) {
    int device = 0;
    if (!comm || ncclCommCuDevice(comm, &device))
        return mk_cannot_create("expected an NCCL communicator");
    engine *e = calloc(1, sizeof *e);
    if (!e) return mk_cannot_create("out of memory");
    e->device = device;
    const int previous = switch_device(device);
    const char *complaint = set_up(e, comm);
    const moekit_engine functions = {.size = sizeof functions,
                                     .state = e,
                                     .rank = e->rank,
                                     .ranks = e->ranks,
                                     .device = {MOEKIT_CUDA, device},
                                     .gather = gather,
                                     .open = open_window,
                                     .start = start,
                                     .finish = finish,
                                     .close = close_engine,
                                     .closes_together = true};
    if (complaint) close_engine(e, false);
    moekit_status status =
        complaint ? mk_cannot_create(complaint) : moekit_ep_create(&functions, options, ep);
    switch_device(previous);
    return status;
}
