/* Launching kernels, and spreading a matrix over their threads. */
#pragma once

#include "core/call.h"

#define MK_DEVICE static __device__ __forceinline__
/* A kernel parameter that may be pointed to without being copied. */
#define MK_PARAMETER const __grid_constant__

constexpr unsigned MK_WARP = 0xffffffff;

struct mk_launch_shape {
    int64_t blocks;
    int threads;
    size_t shared_bytes = 0;
    size_t most_shared_bytes = 0; /* of any launch of this kernel, if not every card has so many */
    bool in_pairs = false;        /* clusters of two blocks, from sm_90 on */
    bool leaves_room = false;     /* for the next kernel's blocks, in place of more L1 cache */
    unsigned layers = 1;          /* of the grid, along y */
};

struct mk_facts {
    int capability, multiprocessors;
    int shared_bytes; /* the most for one block */
};

mk_facts mk_device_facts(const mk_call *call);

/* Fails the call unless `error` is success. */
bool mk_succeeded(mk_call *call, cudaError_t error, moekit_status status, const char *what);
/* Makes the call's device current and returns the one to go back to. */
int mk_enter_device(mk_call *call);
void mk_leave_device(const mk_call *call, int previous);

void mk_launch_packed(mk_call *call, const void *kernel, mk_launch_shape shape, void **parameters);

/* Does nothing once the call has failed. */
template <typename... Parameters>
static void mk_launch(mk_call *call, void (*kernel)(Parameters...), mk_launch_shape shape,
                      Parameters... values) {
    void *parameters[] = {&values...};
    mk_launch_packed(call, (const void *)kernel, shape, parameters);
}

/* From sm_90 on, a kernel starts while the one before it still runs, which hides the launch. So
 * every kernel must wait here before it touches global memory. Nothing may be read through
 * __restrict__ or __ldg, which would let the compiler move the read above the wait. */
MK_DEVICE void mk_wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MK_DEVICE void mk_let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* Any number of kernels may pile up behind this one, which hides all their launches. */
MK_DEVICE void mk_start() {
    mk_let_next_start();
    mk_wait_for_inputs();
}

/* Only the next kernel may start. Blocks that pile up go wherever there is room, and a grid of
 * one wave then runs unevenly. */
MK_DEVICE void mk_start_one_ahead() {
    mk_wait_for_inputs();
    mk_let_next_start();
}

MK_DEVICE void mk_start_by_grid_size() {
    if (gridDim.x < 128) mk_let_next_start();
    mk_start_one_ahead();
}

/* Safe before the wait, as all writes pass through L2. The first blocks use it to have their inputs
 * on the way from memory while the kernel before them finishes. */
MK_DEVICE void mk_prefetch(const void *address) {
    if (blockIdx.x < 1024) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

MK_DEVICE void mk_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Until all but this thread's last `pending` commits have arrived. The instruction needs a
 * constant. */
template <int MOST> MK_DEVICE void mk_await_all_but(int pending = MOST) {
    if constexpr (MOST > 0) {
        if (pending < MOST) return mk_await_all_but<MOST - 1>(pending);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(MOST) : "memory");
}

/* Policies for L2, as createpolicy gives them with a fraction of 1. */
constexpr uint64_t MK_EVICT_NORMALLY = 0x1000000000000000, MK_EVICT_FIRST = 0x12f0000000000000;

/* Tells the compiler that a value is the same in all lanes. */
template <typename T> MK_DEVICE T mk_uniform(T value) { return __shfl_sync(MK_WARP, value, 0); }

/* Keeps the compiler from working a value out again at each use. */
MK_DEVICE uint32_t mk_keep(uint32_t value) {
    asm volatile("" : "+r"(value));
    return value;
}

#define MK_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

MK_DEVICE int64_t mk_thread_index() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

/* Work items numbered row by row, so that no lane idles whatever the row length. */
struct mk_items {
    int64_t count, width;
    uint64_t inverse_width; /* times 2^64 */
};

struct mk_item {
    int64_t row, index;
};

static inline mk_items mk_make_items(int64_t rows, int64_t width) {
    return {rows * width, width, UINT64_MAX / (uint64_t)width};
}

MK_DEVICE mk_item mk_item_at(const mk_items &items, int64_t number) {
    /* The quotient comes out right or one too small. */
    int64_t row = (int64_t)__umul64hi(number, items.inverse_width),
            index = number - row * items.width;
    return index < items.width ? mk_item{row, index} : mk_item{row + 1, index - items.width};
}

/* Small work gets small blocks, to reach more multiprocessors. */
static inline mk_launch_shape mk_cover(int64_t threads, int largest_block = 256) {
    int block = threads <= 8192 ? 64 : threads <= 65536 ? 128 : largest_block;
    return {mk_ceil_div(threads, block), block};
}
