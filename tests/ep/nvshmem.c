#include "moekit/nvshmem.h"

#include "launched.h"

int start_nvshmem(int rank, int ranks, void (*broadcast)(void *, int));
void stop_nvshmem(void);

static void broadcast(void *data, int bytes) {
    MPI_Bcast(data, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
}

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    (void)t;
    return moekit_ep_create_nvshmem(options, ep);
}

int main(int argc, char **argv) {
    (void)argc;
    tester t = join_world(MOEKIT_CUDA);
    t.create = create;
    take_gpu(&t);
    REQUIRE(&t, !start_nvshmem(t.rank, t.ranks, broadcast));
    run_case(&t, argv + 1);
    stop_nvshmem();
    return MPI_Finalize();
}
