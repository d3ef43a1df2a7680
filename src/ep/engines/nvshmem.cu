/* NVSHMEM only allocates and maps the windows. Its headers are C++, hence this file's suffix. */
#include "moekit/nvshmem.h"

#include <nvshmem_host.h>

#include "engines.h"

typedef struct {
    char *shown; /* what this rank gives to a gather */
    void *window;
} engine;

static const char *explain(cudaError_t error) { return error ? cudaGetErrorString(error) : NULL; }

static const char *gather(void *state, const void *mine, void *all, size_t bytes) {
    char *shown = ((engine *)state)->shown;
    cudaError_t error = cudaMemcpy(shown, mine, bytes, cudaMemcpyDefault);
    if (!error) error = cudaStreamSynchronize(NULL);
    nvshmem_barrier_all();
    bool mapped = true;
    for (int rank = 0; rank < nvshmem_n_pes() && mapped && !error; rank++) {
        const void *theirs = nvshmem_ptr(shown, rank);
        mapped = theirs;
        if (mapped)
            error = cudaMemcpy((char *)all + rank * bytes, theirs, bytes, cudaMemcpyDefault);
    }
    nvshmem_barrier_all();
    return mapped ? explain(error)
                  : "nvshmem_ptr does not reach every PE; use moekit_ep_create_nccl";
}

static const char *open_windows(void *state, size_t bytes, void **windows) {
    engine *e = (engine *)state;
    e->window = nvshmem_align(MOEKIT_WINDOW_ALIGNMENT, bytes);
    if (!e->window) return "the symmetric heap is too small; raise NVSHMEM_SYMMETRIC_SIZE";
    for (int rank = 0; rank < nvshmem_n_pes(); rank++) windows[rank] = nvshmem_ptr(e->window, rank);
    return NULL;
}

static void close_engine(void *state, int32_t together) {
    engine *e = (engine *)state;
    if (together && e->window) nvshmem_free(e->window);
    if (together) nvshmem_free(e->shown);
    free(e);
}

moekit_status moekit_ep_create_nvshmem(const moekit_ep_options *options, moekit_ep **ep) {
    if (nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED)
        return mk_cannot_create("NVSHMEM is not initialised");
    int device = 0;
    cudaError_t error = cudaGetDevice(&device);
    if (error) return mk_cannot_create(explain(error));
    char *shown = (char *)nvshmem_malloc(MK_MOST_GATHERED);
    if (!shown) return mk_cannot_create("the symmetric heap is full");
    engine *e = (engine *)calloc(1, sizeof *e);
    if (!e) return mk_cannot_create("out of memory");
    e->shown = shown;
    const moekit_engine functions = {.size = sizeof functions,
                                     .state = e,
                                     .rank = nvshmem_my_pe(),
                                     .ranks = nvshmem_n_pes(),
                                     .device = {MOEKIT_CUDA, device},
                                     .gather = gather,
                                     .open = open_windows,
                                     .close = close_engine,
                                     .closes_together = true};
    return moekit_ep_create(&functions, options, ep);
}
