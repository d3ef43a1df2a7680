/* Usage: ep_threads cpu|cuda RANKS CASE [ROUNDS]. Ranks are spread over all the GPUs there are. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

enum { MOST_RANKS = 8, SKIPPED = 77 };

static pthread_barrier_t everyone;
static moekit_device devices[MOST_RANKS];
static moekit_ep *ends[MOST_RANKS];
static char **arguments;

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    devices[t->rank] = t->device;
    pthread_barrier_wait(&everyone);
    if (t->rank == 0) SUCCEEDS(t, moekit_ep_create_local(options, t->ranks, devices, ends));
    pthread_barrier_wait(&everyone);
    *ep = ends[t->rank];
    return MOEKIT_OK;
}

static void *run_rank(void *t) {
    run_case(t, arguments);
    return NULL;
}

int main(int argc, char **argv) {
    const int ranks = argc > 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    if (ranks < 1 || ranks > MOST_RANKS) return 2;
    const bool on_gpu = strcmp(argv[1], "cuda") == 0;
    /* Ranks that share a GPU must not wait for one kernel to load, or queue behind each other. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
    if (on_gpu && moekit_synchronize((moekit_device){MOEKIT_CUDA, 0}, NULL)) {
        printf("%s\n", moekit_last_error());
        return SKIPPED;
    }
    static tester testers[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    arguments = argv + 3;
    pthread_barrier_init(&everyone, NULL, (unsigned)ranks);
    for (int rank = 0; rank < ranks; rank++) {
        testers[rank] = (tester){.rank = rank,
                                 .ranks = ranks,
                                 .device = {on_gpu ? MOEKIT_CUDA : MOEKIT_CPU, 0},
                                 .create = create,
                                 .one_creator = true};
        pthread_create(&threads[rank], NULL, run_rank, &testers[rank]);
    }
    FOR(rank, ranks) pthread_join(threads[rank], NULL);
    return 0;
}
