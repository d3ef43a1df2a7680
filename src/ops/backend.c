#include "cpu/cpu.h"
#include "ops/ops.h"

#ifdef MOEKIT_WITH_CUDA
#include "cuda/backend.h"
#endif

const mk_kernels *mk_backend(mk_call *call) {
    if (call->status || call->checks_only) return NULL;
    if (call->device.type == MOEKIT_CPU) return mk_cpu_backend(call);
#ifdef MOEKIT_WITH_CUDA
    return mk_cuda_backend(call);
#else
    mk_fail(call, MOEKIT_ERROR_NO_GPU,
            "cuda:%d: no GPU support; moekit was built without it, as %s", call->device.index,
            MOEKIT_WITHOUT_CUDA);
    return NULL;
#endif
}

size_t mk_scratch_size(moekit_device device, const mk_scratch_sizes *sizes) {
    if (device.type == MOEKIT_CPU) return mk_cpu_scratch_size(sizes);
#ifdef MOEKIT_WITH_CUDA
    return mk_cuda_scratch_size(sizes);
#else
    return 0;
#endif
}

moekit_status moekit_synchronize(moekit_device device, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_check_range(&call, "device.type", device.type, MOEKIT_CPU, MOEKIT_CUDA);
    call.device = device;
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && kernels->synchronize) kernels->synchronize(&call);
    return call.status;
}
