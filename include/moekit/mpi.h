/* Expert parallelism over MPI, for tensors on the CPU. Link moekit_mpi. */
#ifndef MOEKIT_MPI_H
#define MOEKIT_MPI_H

#include <mpi.h>

#include "moekit/ep.h"

/* Collective over `comm`, which it duplicates. Ranks of one node share windows, and the others send
 * messages. */
MOEKIT_API moekit_status moekit_ep_create_mpi(MPI_Comm comm, const moekit_ep_options *options,
                                              moekit_ep **ep);

#endif
