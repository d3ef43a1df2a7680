/* For ranks that mpirun starts. */
#ifndef TESTS_EP_LAUNCHED_H
#define TESTS_EP_LAUNCHED_H

#include <mpi.h>
#include <stdlib.h>

#include "support.h"

static inline tester join_world(int32_t device_type) {
    tester t = {.device = {device_type, 0}};
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &t.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &t.ranks);
    return t;
}

#endif
