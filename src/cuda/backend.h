/* The CUDA back end, as the operations see it. */
#ifndef MK_CUDA_BACKEND_H
#define MK_CUDA_BACKEND_H

#include "core/product.h"

#ifdef __cplusplus
extern "C" {
#endif

const mk_kernels *mk_cuda_backend(mk_call *call);

size_t mk_cuda_scratch_size(const mk_scratch_sizes *sizes);

/* Makes Hopper run the products that other cards do, as MOEKIT_GPU=sm80 does. */
extern bool mk_cuda_avoids_wgmma;
/* For tests: positive to run sm90/nibbles, its rounding and its slabs wherever they can, and
 * negative for nowhere. */
extern int mk_cuda_forced_nibbles;

/* For tests: whether the first GPU is a Hopper, and the kinds of main loop that this thread's
 * products have run on since it last asked. */
bool mk_cuda_has_wgmma(void);
enum {
    MK_RAN_SM90 = 1,
    MK_RAN_SM80 = 2,
    MK_RAN_FLOAT32 = 4,
    MK_RAN_GENERAL = 8,
    MK_RAN_SM90_DECODING = 16,
    MK_RAN_SM80_DECODING = 32,
    MK_RAN_SM90_FP8 = 64,
    MK_RAN_FEW_ROWS = 128,
    MK_RAN_LONE_TOKEN = 256,
    MK_RAN_FEW_OUTPUTS = 512,
    MK_RAN_FLOAT32_FEW_OUTPUTS = 1024,
    MK_RAN_SM90_UNPACKING = 2048,
    MK_RAN_SM80_UNPACKING = 4096,
    MK_RAN_SM80_STRIPS = 8192,
    MK_RAN_SM80_STREAMS = 16384,
    MK_RAN_SM90_NIBBLES = 32768,
    MK_RAN_SM90_NIBBLES_FP8 = 65536
};
unsigned mk_cuda_take_kernels(void);

#ifdef __cplusplus
}
#endif
#endif
