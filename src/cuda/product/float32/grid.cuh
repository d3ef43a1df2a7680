/* How the float32 main loops lay a block's threads over a tile. */
#pragma once

#include "cuda/launch.cuh"

/* A thread's column (x) and line (y) in a grid that is ACROSS wide. Each four lanes make a square:
 * shared memory serves a warp's 16-byte reads in half the time when lanes ask in pairs. */
template <int ACROSS> MK_DEVICE int2 mk_place_in_grid() {
    const int thread = threadIdx.x;
    return {thread / 2 % ACROSS, thread / (2 * ACROSS) * 2 + thread % 2};
}
