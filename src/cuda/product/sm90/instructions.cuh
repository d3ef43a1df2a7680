/* Hopper's barriers and copies. Shared addresses are 32-bit offsets. */
#pragma once

#include <cuda.h>

#include "cuda/launch.cuh"

MK_DEVICE void mk_init_barrier(uint32_t barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

MK_DEVICE void mk_arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* One arrival, for all that the warp's lanes have read or written. */
MK_DEVICE void mk_arrive_as_warp(uint32_t barrier) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) mk_arrive(barrier);
}

/* The same place in one block of the cluster. */
MK_DEVICE uint32_t mk_in_block(uint32_t address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

MK_DEVICE void mk_arrive_in_block(uint32_t barrier, int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mk_in_block(barrier, rank))
                 : "memory");
}

MK_DEVICE void mk_arrive_expecting(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

/* Arrives once this thread's small copies have landed. */
MK_DEVICE void mk_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Stores in another block, and arrives there once that has landed. */
MK_DEVICE void mk_send(uint32_t target, int4 words, uint32_t barrier, int rank) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%1], 16; st.async.weak.shared::"
                 "cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                     mk_in_block(target, rank)),
                 "r"(mk_in_block(barrier, rank)), "r"(words.x), "r"(words.y), "r"(words.z),
                 "r"(words.w)
                 : "memory");
}

/* Waits for the end of the phase with this parity. A fresh barrier has ended phase 1. */
MK_DEVICE void mk_await_phase(uint32_t barrier, int parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra "
                 "AGAIN; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

MK_DEVICE bool mk_phase_has_ended(uint32_t barrier, int parity) {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, "
        "0, p; }"
        : "=r"(ended)
        : "r"(barrier), "r"(parity)
        : "memory");
    return ended;
}

/* For the 128 threads of a warpgroup. Barrier 0 is __syncthreads'. */
MK_DEVICE void mk_sync_warpgroup(int warpgroup) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");
}

MK_DEVICE bool mk_all_in_warpgroup(bool holds) {
    uint32_t all;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; bar.red.and.pred p, %1, 128, p; selp.b32 "
                 "%0, 1, 0, p; }"
                 : "=r"(all)
                 : "r"(1 + threadIdx.x / 128), "r"((int)holds));
    return __all_sync(MK_WARP, all); /* or the compiler would expect lanes to differ */
}

MK_DEVICE void mk_sync_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/* Copies 16 bytes if `live`, and otherwise writes zeros. */
MK_DEVICE void mk_copy_16(uint32_t target, const void *source, bool live) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global.L2::256B [%0], "
                 "[%1], 16, p; }" ::"r"(target),
                 "l"(source), "r"((int)live)
                 : "memory");
}

MK_DEVICE void mk_copy_8(uint32_t target, const void *source, bool live) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global.L2::256B [%0], "
                 "[%1], 8, p; }" ::"r"(target),
                 "l"(source), "r"((int)live)
                 : "memory");
}

/* With a predicate, where the compiler would branch. */
MK_DEVICE void mk_store_if(bool wanted, void *target, uint4 words) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            (int)wanted),
        "l"(target), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
}

/* True in one lane of a whole warp. Under this test, a bulk copy takes its operands from the warp's
 * uniform registers at once; under any other, the compiler loops over the lanes. */
MK_DEVICE bool mk_elect() {
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

/* Lets the tensor cores see what small copies and plain stores wrote. */
MK_DEVICE void mk_fence_for_products() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

MK_DEVICE void mk_prefetch_map(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* Calls the whole 16-byte pieces of a range into L2. */
MK_DEVICE void mk_prefetch_range(const char *data, int bytes) {
    const int skipped = -(int)(uintptr_t)data & 15, whole = (bytes - skipped) & -16;
    if (whole > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data + skipped),
                     "r"(whole));
}

MK_DEVICE void mk_prefetch_box(const CUtensorMap *map, int3 corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map),
                 "r"(corner.x), "r"(corner.y), "r"(corner.z));
}

MK_DEVICE void mk_copy_box(uint32_t target, const CUtensorMap *map, int3 corner, uint32_t barrier,
                           uint64_t policy = MK_EVICT_NORMALLY) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::"
                 "cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
                 "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Whole 16-byte pieces, which the barrier's phase then waits for too. */
MK_DEVICE void mk_copy_range(uint32_t target, const char *source, int bytes, uint32_t barrier) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2; cp.async.bulk.shared::cluster.global."
                 "mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
                 "l"(source), "r"(bytes), "r"(barrier)
                 : "memory");
}

/* To the same place in both blocks of a pair, each with its own barrier. */
MK_DEVICE void mk_copy_box_to_pair(uint32_t target, const CUtensorMap *map, int3 corner,
                                   uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes."
                 "multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
                 "l"(map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier),
                 "h"((uint16_t)3)
                 : "memory");
}

/* Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8. */
template <bool TRANSPOSES> MK_DEVICE void mk_store_matrices(uint32_t target, uint4 words) {
#define MK_STMATRIX(modifier)                                                                      \
    asm volatile("stmatrix.sync.aligned.x4" modifier                                               \
                 ".m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),                         \
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)                            \
                 : "memory")
    if (TRANSPOSES)
        MK_STMATRIX(".trans");
    else
        MK_STMATRIX("");
#undef MK_STMATRIX
}

MK_DEVICE void mk_read_matrices(uint32_t source, uint32_t (&w)[4]) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(source));
}

template <typename T> MK_DEVICE T &mk_shared(uint32_t address) {
    return *(T *)__cvta_shared_to_generic(address);
}

/* The compiler may split a plain read, where its words are used far apart. */
MK_DEVICE uint2 mk_read_two(uint32_t address) {
    uint2 w;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(w.x), "=r"(w.y) : "r"(address));
    return w;
}

MK_DEVICE void mk_read_four(uint32_t address, uint32_t (&w)[4]) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
}

/* Every warp of a warpgroup calls the same one. */
template <int COUNT> MK_DEVICE void mk_take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> MK_DEVICE void mk_give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
