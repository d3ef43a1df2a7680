#include "moekit/openshmem.h"

#include <shmem.h>

#include "support.h"

static moekit_status create(tester *t, const moekit_ep_options *options, moekit_ep **ep) {
    (void)t;
    return moekit_ep_create_openshmem(options, ep);
}

int main(int argc, char **argv) {
    (void)argc;
    shmem_init();
    tester t = {
        .rank = shmem_my_pe(), .ranks = shmem_n_pes(), .device = {MOEKIT_CPU, 0}, .create = create};
    run_case(&t, argv + 1);
    shmem_finalize();
    return 0;
}
