/* A layer's second product need not wait for the end of the first, whose last tiles leave many
 * multiprocessors idle. The first counts what it has stored of each run. The second starts wherever
 * a block of the first has ended, and takes a tile once its run is whole.
 *
 * No wait can hang: a kernel starts only when all blocks of the one before it have. */
#pragma once

#include "cuda/product/schedule.cuh"

/* What one block's warps add for a tile, however many they are. */
enum { MK_TILE_PROGRESS = 16 };
/* A report holds up its warp for 2 us. If that is a consumer, only long tiles gain more. */
enum { MK_LEAST_RELAYED_INPUTS = 5120 };

/* A warp that `is_ahead` reads only the runs and the weights. */
MK_DEVICE void mk_start_product(const mk_schedule &s, bool is_ahead) {
    if (s.awaited) return mk_let_next_start();
    if (!(s.settled && is_ahead)) mk_start_one_ahead();
}

/* For each of the warps that have stored a tile; `thread` counts from their first. */
MK_DEVICE void mk_report_tile(const mk_schedule &s, const mk_tile &tile, int thread, int threads) {
    if (!s.reports) return;
    __syncwarp();
    if (thread % 32 == 0)
        asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(
                         mk_progress_of(s.progress, tile.expert, tile.first)),
                     "r"(thread ? 1 : MK_TILE_PROGRESS + 1 - threads / 32)
                     : "memory");
}

MK_DEVICE void mk_await_run(const mk_schedule &s, const mk_tile &tile) {
    uint32_t progress;
    do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                     : "=r"(progress)
                     : "l"(mk_progress_of(s.progress, tile.expert, tile.first))
                     : "memory");
    } while (__any_sync(MK_WARP, progress < s.awaited));
}

/* Lets a producer's bulk copies see the run. */
MK_DEVICE void mk_fence_for_copies(const mk_schedule &s) {
    if (s.awaited) asm volatile("fence.proxy.async.global;" ::: "memory");
}
