#include "moekit/mpi.h"

#include "launched.h"

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    (void)t;
    return moekit_ep_create_mpi(MPI_COMM_WORLD, options, ep);
}

int main(int argc, char **argv) {
    (void)argc;
    moekit_ep *ep = NULL;
    tester t = {0};
    REQUIRE(&t, create(&t, NULL, &ep) == MOEKIT_ERROR_ENGINE &&
                    strstr(moekit_last_error(), "not initialised"));
    t = join_world(MOEKIT_CPU);
    t.create = create;
    run_case(&t, argv + 1);
    return MPI_Finalize();
}
