/* Finding the GPU, and launching on it. */
#include <nvtx3/nvToolsExt.h>

#include "cuda/backend.h"
#include "cuda/kernels.cuh"

enum { MAX_DEVICES = 256, DEFAULT_SHARED_BYTES = 40 << 10, MOST_SHARED_BYTES = 90 << 10 };
enum { UNSEEN = 0, IN_TURN = 1, OVERLAPPING = 2 };

/* How each device's kernels may be launched. Threads that race here store the same value. */
static int launch_modes[MAX_DEVICES];
static mk_facts facts[MAX_DEVICES];

mk_facts mk_device_facts(const mk_call *call) { return facts[call->device.index]; }

static __global__ void probe() {}

bool mk_succeeded(mk_call *call, cudaError_t error, moekit_status status, const char *what) {
    if (error == cudaSuccess) return true;
    cudaGetLastError();
    mk_fail(call, status, "cuda:%d: %s: %s", call->device.index, what, cudaGetErrorString(error));
    return false;
}

int mk_enter_device(mk_call *call) {
    int previous = call->device.index;
    cudaError_t error = cudaGetDevice(&previous);
    if (!error && previous != call->device.index) error = cudaSetDevice(call->device.index);
    mk_succeeded(call, error, MOEKIT_ERROR_NO_GPU, "no usable GPU");
    return previous;
}

void mk_leave_device(const mk_call *call, int previous) {
    if (previous != call->device.index) cudaSetDevice(previous);
}

static void inspect_device(mk_call *call) {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) || driver == 0) {
        mk_fail(call, MOEKIT_ERROR_NO_GPU, "cuda:%d: no GPU, as no NVIDIA driver is installed",
                call->device.index);
        return;
    }
    int previous = mk_enter_device(call);
    cudaFuncAttributes code;
    if (!call->status && mk_succeeded(call, cudaFuncGetAttributes(&code, probe),
                                      MOEKIT_ERROR_NO_GPU, "no kernels for this GPU")) {
        int device = call->device.index, major = 0, minor = 0;
        cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
        cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
        cudaDeviceGetAttribute(&facts[device].multiprocessors, cudaDevAttrMultiProcessorCount,
                               device);
        cudaDeviceGetAttribute(&facts[device].shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device);
        facts[device].capability = 10 * major + minor;
        /* What counts is whether the code that this card runs has mk_wait_for_inputs in it. */
        __atomic_store_n(&launch_modes[call->device.index],
                         code.ptxVersion >= 90 ? OVERLAPPING : IN_TURN, __ATOMIC_RELEASE);
    }
    mk_leave_device(call, previous);
}

static int launch_mode(const mk_call *call) {
    return __atomic_load_n(&launch_modes[call->device.index], __ATOMIC_ACQUIRE);
}

/* Raising a kernel's limit of shared memory costs a good part of a launch, so each thread remembers
 * the latest that it raised. A slot is chosen by the kernel's address. */
static thread_local struct {
    const void *kernel;
    int device;
} raised[31];

static cudaError_t launch_large(const mk_call *call, const cudaLaunchConfig_t &config,
                                const void *kernel, int limit, bool leaves_room,
                                void **parameters) {
    auto &slot = raised[(uintptr_t)kernel % (sizeof raised / sizeof *raised)];
    if (slot.kernel == kernel && slot.device == call->device.index) {
        const cudaError_t error = cudaLaunchKernelExC(&config, kernel, parameters);
        if (error != cudaErrorInvalidValue) return error;
        cudaGetLastError(); /* a new context has the old limit */
    }
    if (const cudaError_t error =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit))
        return error;
    if (leaves_room)
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared);
    slot = {kernel, call->device.index};
    return cudaLaunchKernelExC(&config, kernel, parameters);
}

void mk_launch_packed(mk_call *call, const void *kernel, mk_launch_shape shape, void **parameters) {
    mk_check_limit(call, "launch", "thread blocks", shape.blocks, 1, INT32_MAX);
    if (call->status) return;
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {2, 1, 1};
    const bool overlaps = launch_mode(call) == OVERLAPPING;
    cudaLaunchConfig_t config = {dim3((unsigned)shape.blocks, shape.layers),
                                 dim3(shape.threads),
                                 shape.shared_bytes,
                                 (cudaStream_t)call->context.stream,
                                 attributes + !overlaps,
                                 (unsigned)overlaps + shape.in_pairs};
    int previous = mk_enter_device(call);
    cudaError_t error = cudaSuccess;
    const int limit = shape.most_shared_bytes ? (int)shape.most_shared_bytes : MOST_SHARED_BYTES;
    nvtxRangePushA(call->operation);
    if (!call->status)
        error = shape.shared_bytes > DEFAULT_SHARED_BYTES || shape.leaves_room
                    ? launch_large(call, config, kernel, limit, shape.leaves_room, parameters)
                    : cudaLaunchKernelExC(&config, kernel, parameters);
    nvtxRangePop();
    mk_succeeded(call, error, MOEKIT_ERROR_CUDA, "launching a kernel");
    mk_leave_device(call, previous);
}

static void synchronize(mk_call *call) {
    int previous = mk_enter_device(call);
    if (!call->status)
        mk_succeeded(call, cudaStreamSynchronize((cudaStream_t)call->context.stream),
                     MOEKIT_ERROR_CUDA, "waiting for the stream");
    mk_leave_device(call, previous);
}

static const mk_kernels KERNELS = {
    .route = mk_cuda_route,
    .route_backward = mk_cuda_route_backward,
    .plan = mk_cuda_plan,
    .block_experts = mk_cuda_block_experts,
    .permute = mk_cuda_permute,
    .route_permute = mk_cuda_route_permute,
    .combine = mk_cuda_combine,
    .combine_backward = mk_cuda_combine_backward,
    .quantize = mk_cuda_quantize,
    .dequantize = mk_cuda_dequantize,
    .quantize_weights = mk_cuda_quantize_weights,
    .dequantize_weights = mk_cuda_dequantize_weights,
    .activate = mk_cuda_activate,
    .activate_backward = mk_cuda_activate_backward,
    .count = mk_cuda_count,
    .loss = mk_cuda_loss,
    .balance_bias = mk_cuda_balance_bias,
    .random_routing = mk_cuda_random_routing,
    .drop = mk_cuda_drop,
    .share_capacity = mk_cuda_share_capacity,
    .to_dense = mk_cuda_to_dense,
    .from_dense = mk_cuda_from_dense,
    .pack_row_map = mk_cuda_pack_row_map,
    .plan_chunks = mk_cuda_plan_chunks,
    .product = mk_cuda_product,
    .weight_gradient = mk_cuda_weight_gradient,
    .bias_gradient = mk_cuda_bias_gradient,
    .carry = mk_cuda_carry,
    .stage_factor = mk_cuda_stage_factor,
    .skips_staging = mk_cuda_skips_staging,
    .project = mk_cuda_project,
    .slot_gradient = mk_cuda_slot_gradient,
    .map_ids = mk_cuda_map_ids,
    .gather = mk_cuda_gather,
    .gathers_ahead = mk_cuda_gathers_ahead,
    .takes_codes = mk_cuda_takes_codes,
    .clear_unused = mk_cuda_clear_unused,
    .skips_plan = mk_cuda_skips_plan,
    .spread = mk_cuda_spread,
    .fetch = mk_cuda_fetch,
    .sum = mk_cuda_sum,
    .synchronize = synchronize,
};

const mk_kernels *mk_cuda_backend(mk_call *call) {
    mk_check_range(call, "device.index", call->device.index, 0, MAX_DEVICES - 1);
    if (!call->status && launch_mode(call) == UNSEEN) inspect_device(call);
    return call->status ? nullptr : &KERNELS;
}
