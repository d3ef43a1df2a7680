#include "moekit/nccl.h"

#include <stdio.h>

#include "launched.h"

static ncclComm_t world;

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    (void)t;
    return moekit_ep_create_nccl(world, options, ep);
}

int main(int argc, char **argv) {
    (void)argc;
    tester t = join_world(MOEKIT_CUDA);
    t.create = create;
    t.sends_messages = true;
    /* NCCL lets ranks share a GPU only if it takes them for different machines. */
    char machine[32];
    snprintf(machine, sizeof machine, "machine%d", t.rank);
    if (take_gpu(&t) < t.ranks) setenv("NCCL_HOSTID", machine, 1);
    ncclUniqueId id;
    if (t.rank == 0) REQUIRE(&t, !ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    REQUIRE(&t, !ncclCommInitRank(&world, t.ranks, id, t.rank));
    run_case(&t, argv + 1);
    ncclCommDestroy(world);
    return MPI_Finalize();
}
