/* Host memory that a GPU reads where it lies. */
#pragma once

#include "cuda/launch.cuh"

/* Makes a CUDA call on the call's device, unless the call has failed. */
#define MK_CUDA(call, what, expression)                                                            \
    do {                                                                                           \
        if ((call)->status) break;                                                                 \
        const int previous_ = mk_enter_device(call);                                               \
        mk_succeeded(call, expression, MOEKIT_ERROR_CUDA, what);                                   \
        mk_leave_device(call, previous_);                                                          \
    } while (0)

char *mk_cuda_pin(mk_call *call, char *memory, size_t bytes);
void mk_cuda_unpin(mk_call *call, char *memory, size_t bytes);
float mk_cuda_link_rate(const mk_call *call);
/* Fails the call with CUDA's last error. */
void mk_refuse_pinning(mk_call *call, size_t bytes);
