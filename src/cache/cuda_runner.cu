/* The cache on a GPU. Only single blocks ever wait, and all counters are in device memory, so that
 * a graph can replay a turn. Kernels copy from pinned memory, as only the device knows what to. */
#include <cuda/atomic>

#include "cache/order.cuh"
#include "cache/pinning.cuh"

enum { SQUAD = 128, SMALL_CREW = 256, LARGE_CREW = 1024 };

#define MK_STEP MK_DEVICE
#define MK_EACH(i, count) for (int i = threadIdx.x, end_ = (count); i < end_; i += blockDim.x)
#define MK_EACH_ITEM(i, count)                                                                     \
    for (int64_t i = mk_thread_index(), end_ = (count); i < end_; i += gridDim.x * blockDim.x)
#define MK_EACH_ROW(i, count)                                                                      \
    for (int64_t i = mk_thread_index() / SQUAD, end_ = (count); i < end_;                          \
         i += gridDim.x * blockDim.x / SQUAD)

using with_host = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;
using on_device = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

struct mk_team {
    int rank, size;
};

MK_STEP void mk_crew_barrier() { __syncthreads(); }
MK_STEP bool mk_is_leader() { return threadIdx.x == 0; }
MK_STEP int32_t mk_add(int32_t *sum, int32_t value) { return atomicAdd(sum, value); }

MK_STEP void mk_add_count(unsigned long long *count, int32_t value) {
    if (value) atomicAdd(count, value);
}

/* All of a batch's loads are on their way before the first store. They go past L1, which may hold
 * what the workers wrote for an earlier job. */
template <typename Word, int BATCH>
MK_DEVICE void copy_words(mk_team team, char *target, const char *source, int64_t bytes) {
    const int64_t count = bytes / sizeof(Word);
#pragma unroll 1
    for (int64_t first = team.rank; first < count; first += BATCH * team.size) {
        Word words[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * team.size < count)
                words[i] = __ldcg((const Word *)source + first + i * team.size);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i * team.size < count) ((Word *)target)[first + i * team.size] = words[i];
        }
    }
}

static __device__ __noinline__ void copy_unaligned(mk_team team, char *target, const char *source,
                                                   int64_t bytes) {
    if (((int64_t)target | (int64_t)source | bytes) % 4 == 0)
        return copy_words<uint32_t, 8>(team, target, source, bytes);
    copy_words<uint8_t, 8>(team, target, source, bytes);
}

MK_STEP void mk_copy_together(mk_team team, char *target, const char *source, int64_t bytes) {
    const int64_t whole = ((int64_t)target | (int64_t)source) % 16 ? 0 : bytes & ~15;
    copy_words<uint4, 4>(team, target, source, whole);
    if (whole < bytes) copy_unaligned(team, target + whole, source + whole, bytes - whole);
}

MK_STEP void mk_copy_row(char *target, const char *source, int64_t bytes) {
    mk_copy_together({(int)threadIdx.x % SQUAD, SQUAD}, target, source, bytes);
}

MK_STEP uint32_t mk_acquire(uint32_t *flag) {
    return with_host(*flag).load(cuda::memory_order_acquire);
}

MK_STEP void mk_release(uint32_t *flag, uint32_t value) {
    with_host(*flag).store(value, cuda::memory_order_release);
}

MK_STEP bool mk_try_lock(uint32_t *lock) {
    return !on_device(*lock).exchange(1, cuda::memory_order_acquire);
}

MK_STEP void mk_unlock(uint32_t *lock) { on_device(*lock).store(0, cuda::memory_order_release); }

MK_STEP bool mk_is_late(int64_t *since, int64_t timeout_ns) {
    int64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (!*since) *since = now;
    return now - *since >= timeout_ns;
}

#include "cache/handoff.h"
#include "cache/moves.h"

/* The next kernel starts only once this one has the lock. Idle behind it, its blocks could keep out
 * the work that the lock waits for. */
template <unsigned STEPS>
static __global__ void __launch_bounds__(LARGE_CREW) run_steps(MK_PARAMETER mk_turn turn) {
    if constexpr (STEPS & MK_DECIDE) {
        extern __shared__ int4 memory[];
        __shared__ mk_tally tally;
        if (threadIdx.x == 0) mk_prefetch(turn.control);
        if (threadIdx.x == 1) mk_prefetch(turn.tables.epoch);
        if (threadIdx.x * 8 < turn.tables.experts) {
            mk_prefetch(turn.tables.slots + threadIdx.x * 8);
            mk_prefetch(turn.tables.heat + threadIdx.x * 8);
        }
        mk_wait_for_inputs();
        if (mk_is_leader()) mk_begin_turn(&turn, &tally);
        __syncthreads();
        mk_let_next_start();
        mk_decide(&turn, (char *)memory, &tally);
    } else {
        mk_start_by_grid_size();
    }
    mk_hand_off(&turn, STEPS);
}

/* Sixteen blocks fill the link, and leave the products the other multiprocessors. */
enum { LINK_BLOCKS = 16, HIT_BLOCKS = 64, MOVERS = 256 };

static __global__ void __launch_bounds__(MOVERS) upload_experts(MK_PARAMETER mk_upload u) {
    mk_start_one_ahead();
    mk_upload_experts({(int)mk_thread_index(), (int)gridDim.x * MOVERS}, &u);
}

/* This runs beside the products. It needs only the decision, which the upload waited for before it
 * let anything start; the first fence empties L1. The first layer of the grid is a crew, and the
 * others are movers. The next product reads what those wrote before its own wait. */
static __global__ void __launch_bounds__(2 * MOVERS, 3)
    land_misses(MK_PARAMETER mk_turn turn, MK_PARAMETER mk_landing l) {
    __threadfence();
    if (blockIdx.y == 0) {
        mk_let_next_start();
        mk_hand_off(&turn, MK_AWAIT | MK_RECEIVE);
        return mk_wait_for_inputs();
    }
    if (threadIdx.x < MOVERS)
        mk_land_experts({(int)((blockIdx.y - 1) * MOVERS + threadIdx.x), LINK_BLOCKS * MOVERS},
                        &turn, &l);
    __threadfence();
}

static __global__ void __launch_bounds__(MOVERS) fill_stage(MK_PARAMETER mk_wave wave) {
    mk_wait_for_inputs();
    const bool takes_hits = blockIdx.x >= LINK_BLOCKS;
    mk_fill_stage({(int)mk_thread_index() - takes_hits * LINK_BLOCKS * MOVERS,
                   (takes_hits ? HIT_BLOCKS : LINK_BLOCKS) * MOVERS},
                  &wave, takes_hits);
}

static __global__ void note_arrival(mk_control *control, uint32_t wave) {
    mk_wait_for_inputs();
    mk_release(&control->streamed, wave);
}

template <unsigned STEPS>
static void launch(mk_call *call, const mk_turn *t, mk_launch_shape shape) {
    mk_launch(call, run_steps<STEPS>, shape, *t);
}

/* One crew copies a few rows sooner than another launch would. */
static void run(mk_call *call, mk_holdings *, const mk_turn *t, unsigned steps) {
    const int64_t slots = t->ids.rows * t->ids.cols;
    const bool is_small = slots <= 64;
    const mk_launch_shape deciders = {1, slots <= 16 ? SMALL_CREW : LARGE_CREW,
                                      (size_t)t->tables.experts * MK_DECISION_BYTES},
                          copiers = {2 * LINK_BLOCKS, LARGE_CREW / 2}, alone = {1, 32};
    if (steps == MK_COUNT_HITS) {
        launch<MK_COUNT_HITS>(call, t, is_small ? alone : copiers);
    } else if (steps == (MK_DECIDE | MK_SEND | MK_POST) && is_small) {
        launch<MK_DECIDE | MK_SEND | MK_POST>(call, t, deciders);
    } else if (steps == (MK_AWAIT | MK_RECEIVE | MK_RELEASE) && is_small) {
        launch<MK_AWAIT | MK_RECEIVE | MK_RELEASE>(call, t, {1, LARGE_CREW});
    } else {
        if (steps & MK_DECIDE) launch<MK_DECIDE>(call, t, deciders);
        if (steps & MK_SEND) launch<MK_SEND>(call, t, copiers);
        if (steps & MK_POST) launch<MK_POST>(call, t, alone);
        if (steps & MK_AWAIT) launch<MK_AWAIT>(call, t, alone);
        if (steps & MK_RECEIVE) launch<MK_RECEIVE>(call, t, copiers);
        if (steps & MK_RELEASE) launch<MK_RELEASE>(call, t, alone);
    }
}

static void upload(mk_call *call, const mk_upload *u) {
    mk_launch(call, upload_experts, {LINK_BLOCKS, MOVERS}, *u);
}

static void land(mk_call *call, const mk_turn *t, const mk_landing *l) {
    mk_launch_shape shape = {1, 2 * MOVERS};
    shape.layers = 1 + LINK_BLOCKS;
    shape.leaves_room = true;
    mk_launch(call, land_misses, shape, *t, *l);
}

/* A product that started first would hold every multiprocessor, and keep the next wave waiting. */
static __global__ void give_way(int nanoseconds) {
    mk_wait_for_inputs();
    for (int64_t since = 0; !mk_is_late(&since, nanoseconds);) {
    }
}

static void fill(mk_call *call, mk_holdings *h, const mk_wave *wave, int buffer, bool catches_up) {
    enum { LONG_PRODUCT_ROWS = 16, HEAD_START_NS = 10000 };
    void *stream = call->context.stream;
    call->context.stream = mk_branch_off(call, h, buffer, catches_up);
    mk_launch(call, fill_stage, {LINK_BLOCKS + (wave->ahead ? 0 : HIT_BLOCKS), MOVERS}, *wave);
    if (wave->ahead) mk_launch(call, note_arrival, {1, 1}, wave->control, wave->ahead);
    call->context.stream = stream;
    if (wave->ahead) return;
    mk_join_branch(call, h);
    if (wave->groups.rows > LONG_PRODUCT_ROWS * wave->groups.experts)
        mk_launch(call, give_way, {1, 1}, (int)HEAD_START_NS);
}

static char *allocate(mk_call *call, size_t bytes) {
    char *memory = nullptr;
    if (call->status || !cudaMalloc(&memory, bytes)) return memory;
    size_t free = 0, total = 0;
    cudaMemGetInfo(&free, &total);
    cudaGetLastError();
    mk_fail(call, MOEKIT_ERROR_ENGINE,
            "memory: expected at most the %zu bytes that are free on cuda:%d, got %zu", free,
            call->device.index, bytes);
    return nullptr;
}

static void open_holdings(mk_call *call, mk_holdings *h, size_t pool, size_t tables,
                          size_t pinned) {
    const int previous = mk_enter_device(call);
    h->pool = allocate(call, pool);
    h->tables = allocate(call, tables);
    if (!call->status && cudaHostAlloc(&h->pinned, pinned, cudaHostAllocMapped))
        mk_refuse_pinning(call, pinned);
    mk_open_order(call, h);
    mk_leave_device(call, previous);
}

/* The driver may be gone already, as the process ends. */
static void close_holdings(mk_call *call, mk_holdings *h) {
    const int previous = mk_enter_device(call);
    mk_close_order(h);
    cudaFree(h->pool);
    cudaFree(h->tables);
    cudaFreeHost(h->pinned);
    cudaGetLastError();
    mk_leave_device(call, previous);
}

static void settle(mk_call *call) {
    MK_CUDA(call, "waiting for the device", cudaDeviceSynchronize());
}

static void copy(mk_call *call, void *target, const void *source, size_t bytes) {
    MK_CUDA(call, "copying",
            source ? cudaMemcpy(target, source, bytes, cudaMemcpyDefault)
                   : cudaMemset(target, 0, bytes));
    settle(call);
}

const mk_cache_runner mk_cuda_cache_runner = {open_holdings,
                                              close_holdings,
                                              mk_cuda_pin,
                                              mk_cuda_unpin,
                                              mk_cuda_link_rate,
                                              settle,
                                              copy,
                                              mk_begin_in_order,
                                              mk_end_in_order,
                                              run,
                                              upload,
                                              land,
                                              fill,
                                              mk_vacate};
