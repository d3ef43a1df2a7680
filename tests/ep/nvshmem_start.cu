/* NVSHMEM's headers are C++, so its set-up stands apart from nvshmem.c. */
#include <nvshmem_host.h>

extern "C" int start_nvshmem(int rank, int ranks, void (*broadcast)(void *, int)) {
    nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
    nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
    if (rank == 0 && nvshmemx_get_uniqueid(&id)) return 1;
    broadcast(&id, sizeof id);
    return nvshmemx_set_attr_uniqueid_args(rank, ranks, &id, &attributes) ||
           nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes);
}

extern "C" void stop_nvshmem() { nvshmemx_hostlib_finalize(); }
