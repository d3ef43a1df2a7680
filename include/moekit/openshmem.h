/* Expert parallelism over OpenSHMEM 1.4, for tensors on the CPU. Link moekit_openshmem. */
#ifndef MOEKIT_OPENSHMEM_H
#define MOEKIT_OPENSHMEM_H

#include "moekit/ep.h"

/* Collective over all PEs, after shmem_init. The window comes from the symmetric heap. PEs that
 * shmem_ptr reaches are read and written directly, and the others by put, fence and flag. */
MOEKIT_API moekit_status moekit_ep_create_openshmem(const moekit_ep_options *options,
                                                    moekit_ep **ep);

#endif
