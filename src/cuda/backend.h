/* The CUDA back end, as the operations see it. */
#ifndef MK_CUDA_BACKEND_H
#define MK_CUDA_BACKEND_H

#include "core/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

const mk_kernels *mk_cuda_backend(mk_call *call);

/* For tests: makes Hopper run the products that other cards do. */
extern bool mk_cuda_avoids_wgmma;

#ifdef __cplusplus
}
#endif
#endif
