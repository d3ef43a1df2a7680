#include "moekit/mpi.h"

#include "launched.h"

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    (void)t;
    return moekit_ep_create_mpi(MPI_COMM_WORLD, options, ep);
}

/* The sum is too large to be sent at once, so the other ranks need rank 0 to keep at it. */
static void progress_during_a_wait(tester *t) {
    static float sums[1 << 18];
    const moekit_ep_options options =
        SIZED(moekit_ep_options, .num_experts = 1, .top_k = 1, .hidden = 1, .dtype = F32);
    moekit_ep *ep = NULL;
    MPI_Request request;
    SUCCEEDS(t, create(t, &options, &ep));
    MPI_Iallreduce(MPI_IN_PLACE, sums, 1 << 18, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
    if (t->rank) MPI_Wait(&request, MPI_STATUS_IGNORE);
    const moekit_status status = moekit_ep_refuse(ep, NULL);
    if (!t->rank) MPI_Wait(&request, MPI_STATUS_IGNORE);
    SUCCEEDS(t, status);
    SUCCEEDS(t, moekit_ep_close(ep, NULL));
}

int main(int argc, char **argv) {
    moekit_ep *ep = NULL;
    tester t = {0};
    REQUIRE(&t, create(&t, NULL, &ep) == MOEKIT_ERROR_ENGINE &&
                    strstr(moekit_last_error(), "not initialised"));
    t = join_world(MOEKIT_CPU);
    t.create = create;
    if (argc > 1 && strcmp(argv[1], "refusals") == 0) progress_during_a_wait(&t);
    run_case(&t, argv + 1);
    return MPI_Finalize();
}
