/* The protocol on the GPU. Its actions run in one block, the only one that ever waits for another
 * rank, and they keep their counters in device memory, so that a graph can replay them. */
#include <cuda/atomic>
#include <pthread.h>

#include "cuda/launch.cuh"
#include "ep/runner.h"

#define MK_STEP MK_DEVICE
#define MK_EACH(i, count) for (int i = threadIdx.x, end_ = (count); i < end_; i += blockDim.x)
#define MK_EACH_ITEM(i, count)                                                                     \
    for (int64_t i = mk_thread_index(), end_ = (count); i < end_; i += gridDim.x * blockDim.x)

template <typename T> using shared_by_all = cuda::atomic_ref<T, cuda::thread_scope_system>;

MK_STEP void mk_crew_barrier() { __syncthreads(); }
MK_STEP bool mk_is_leader() { return threadIdx.x == 0; }
MK_STEP void mk_store_least(unsigned long long *least, unsigned long long value) {
    atomicMin(least, value);
}

/* Release is cumulative: it also covers what the block wrote before its barrier, and what the
 * kernels before this one wrote. */
MK_STEP void mk_release(uint64_t *flag, uint64_t value) {
    shared_by_all<uint64_t>(*flag).store(value, cuda::memory_order_release);
}

/* The host ignores a negative code, which marks a fault that is being written. */
MK_STEP void mk_publish_fault(mk_fault *target, mk_fault fault) {
    if (atomicCAS(&target->code, MK_NO_FAULT, -1) != MK_NO_FAULT) return;
    target->kind = fault.kind;
    target->rank = fault.rank;
    target->value = fault.value;
    shared_by_all<int32_t>(target->code).store(fault.code, cuda::memory_order_release);
}

MK_STEP bool mk_await_flag(const mk_ep_group *g, int peer, uint64_t value, int64_t *deadline) {
    uint64_t *flag = mk_flag(g, g->window, peer);
    for (bool late = false;
         shared_by_all<uint64_t>(*flag).load(cuda::memory_order_acquire) < value;) {
        if (late) return false;
        int64_t now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        if (!*deadline) *deadline = now + g->timeout_ns;
        late = now > *deadline;
    }
    return true;
}

#include "ep/control.h"
#include "ep/steps.h"

enum { CREW = 256, STEP_THREADS = 128, MOST_STEP_BLOCKS = 1024 };

/* With all its bits set, a float of any type is NaN. */
MK_DEVICE void fill_with_nan(const mk_matrix &m, int64_t offset, int64_t row, int first, int step) {
    uint16_t *halves = (uint16_t *)(mk_row(&m, row) + offset);
    for (int64_t i = first; i < mk_row_bytes(&m) / 2; i += step) halves[i] = UINT16_MAX;
}

MK_DEVICE void spoil(const mk_round &r, bool is_abandoned) {
    const mk_matrix &first = r.output.first;
    if (!first.data) return;
    for (int64_t i = 0; is_abandoned && i < r.output.count * first.rows; i++)
        fill_with_nan(first, i / first.rows * r.output.stride, i % first.rows, threadIdx.x, CREW);
    if (is_abandoned || !r.route || !mk_head(&r)->invalid) return;
    const int slots_a_row = r.header.kind == MK_RETURN_DOTS ? 1 : r.group.top_k;
    MK_EACH(i, r.group.control->live.slots) {
        if (mk_slot_routes(&r)[i].owner == MK_INVALID_EXPERT)
            fill_with_nan(first, 0, i / slots_a_row, 0, 1);
    }
}

/* The next kernel starts only after the waits. Idle behind them, its blocks could keep out the work
 * of other streams, or of the very ranks that this one waits for. */
static __global__ void __launch_bounds__(CREW)
    run_actions(MK_PARAMETER mk_round round, unsigned actions) {
    __shared__ mk_key_sums sums;
    mk_wait_for_inputs();
    const bool goes_on = mk_run_actions(&round, actions, &sums);
    if (actions & MK_SPOIL) spoil(round, !goes_on);
    if (goes_on || !round.route || !mk_plans(&round)) return;
    /* The host has not seen the failure, and the experts that it queued must find nothing to do. */
    const mk_ep_group &g = round.group;
    const int local = g.first_places[g.rank + 1] - g.first_places[g.rank];
    MK_EACH(i, local) round.counts[i] = 0;
    MK_EACH(i, local + 1) round.offsets[i] = 0;
    MK_EACH(i, round.cumulative ? local * g.ranks : 0) round.cumulative[i] = 0;
    if (mk_is_leader()) mk_head(&round)->extents.tokens = -1;
}

static __global__ void __launch_bounds__(STEP_THREADS)
    run_steps(MK_PARAMETER mk_round round, unsigned steps) {
    mk_start_one_ahead();
    mk_run_steps(&round, steps);
}

static void act(mk_call *call, const mk_round *round, unsigned actions) {
    mk_launch(call, run_actions, {1, CREW}, *round, actions);
}

static void step(mk_call *call, const mk_round *round, unsigned steps, int64_t items) {
    mk_launch(call, run_steps,
              {mk_min(mk_ceil_div(items, STEP_THREADS), MOST_STEP_BLOCKS), STEP_THREADS}, *round,
              steps);
}

/* Evaluates a CUDA call on the call's device. */
#define ON_DEVICE(call, status, what, expression)                                                  \
    do {                                                                                           \
        int previous = mk_enter_device(call);                                                      \
        mk_succeeded(call, expression, status, what);                                              \
        mk_leave_device(call, previous);                                                           \
    } while (0)

static cudaError_t copy_on(cudaStream_t stream, void *target, const void *source, size_t bytes) {
    cudaError_t error = cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
    return error ? error : cudaStreamSynchronize(stream);
}

static cudaError_t copy_aside(void *target, const void *source, size_t bytes) {
    cudaStream_t stream;
    cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    if (error) return error;
    error = copy_on(stream, target, source, bytes);
    cudaStreamDestroy(stream);
    return error;
}

static void copy(mk_call *call, void *target, const void *source, size_t bytes, bool in_order) {
    if (call->status) return;
    ON_DEVICE(call, MOEKIT_ERROR_CUDA, "copying",
              in_order ? copy_on((cudaStream_t)call->context.stream, target, source, bytes)
                       : copy_aside(target, source, bytes));
}

static void *allocate(mk_call *call, size_t bytes) {
    void *memory = nullptr;
    if (!call->status)
        ON_DEVICE(call, MOEKIT_ERROR_ENGINE, "allocating a window", cudaMalloc(&memory, bytes));
    return memory;
}

static void release(mk_call *call, void *memory) {
    ON_DEVICE(call, MOEKIT_ERROR_CUDA, "freeing a window", cudaFree(memory));
}

/* Freeing pinned memory waits for every kernel on the device, also for one that waits for this
 * rank. So the few bytes are kept for the next group. */
struct fault_holder {
    mk_fault fault;
    fault_holder *next;
};
static fault_holder *spare_holders;
static pthread_mutex_t holders_lock = PTHREAD_MUTEX_INITIALIZER;

static mk_fault *allocate_fault(mk_call *call) {
    if (call->status) return nullptr;
    pthread_mutex_lock(&holders_lock);
    fault_holder *holder = spare_holders;
    if (holder) spare_holders = holder->next;
    pthread_mutex_unlock(&holders_lock);
    if (!holder)
        ON_DEVICE(
            call, MOEKIT_ERROR_ENGINE, "allocating pinned memory",
            cudaHostAlloc(&holder, sizeof *holder, cudaHostAllocPortable | cudaHostAllocMapped));
    return (mk_fault *)holder;
}

static void free_fault(mk_call *, mk_fault *fault) {
    pthread_mutex_lock(&holders_lock);
    ((fault_holder *)fault)->next = spare_holders;
    spare_holders = (fault_holder *)fault;
    pthread_mutex_unlock(&holders_lock);
}

static cudaError_t enable_access(int peer) {
    cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
    if (error != cudaErrorPeerAccessAlreadyEnabled) return error;
    cudaGetLastError();
    return cudaSuccess;
}

static void reach(mk_call *call, moekit_device peer) {
    if (!call->status && peer.index != call->device.index)
        ON_DEVICE(call, MOEKIT_ERROR_ENGINE, "mapping another GPU's memory",
                  enable_access(peer.index));
}

static void refuse_capture(mk_call *call) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    ON_DEVICE(call, MOEKIT_ERROR_CUDA, "inspecting the stream",
              cudaStreamIsCapturing((cudaStream_t)call->context.stream, &capture));
    if (capture != cudaStreamCaptureStatusNone)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "a group that sends messages waits on the host, so a CUDA graph cannot capture it");
}

const mk_runner mk_cuda_runner = {
    act, step, copy, allocate, release, allocate_fault, free_fault, reach, refuse_capture};
