/* Expert parallelism over NVSHMEM, for GPUs that map each other's memory. Link moekit_nvshmem. */
#ifndef MOEKIT_NVSHMEM_H
#define MOEKIT_NVSHMEM_H

#include "moekit/ep.h"

/* Collective over all PEs, once NVSHMEM is initialised, with this PE's GPU current. The window
 * comes from the symmetric heap, and nvshmem_ptr must reach every PE. */
MOEKIT_API moekit_status moekit_ep_create_nvshmem(const moekit_ep_options *options, moekit_ep **ep);

#endif
