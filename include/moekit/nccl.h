/* Expert parallelism over NCCL 2.18 or later, for GPUs that cannot map each other's memory.
 * Link moekit_nccl. */
#ifndef MOEKIT_NCCL_H
#define MOEKIT_NCCL_H

#include <nccl.h>

#include "moekit/ep.h"

/* Collective over `comm`, a blocking communicator, from which it splits its own. The sizes of
 * messages must be known on the host, so every call of this group waits for its stream. */
MOEKIT_API moekit_status moekit_ep_create_nccl(ncclComm_t comm, const moekit_ep_options *options,
                                               moekit_ep **ep);

#endif
