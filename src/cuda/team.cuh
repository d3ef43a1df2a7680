/* A team is L neighbouring lanes that share one token or one FP8 block. Every lane of the warp must
 * call these together. */
#pragma once

#include "cuda/launch.cuh"
#include "math/scalar.h"

MK_INLINE constexpr int mk_log2_ceil(int n) { return n <= 1 ? 0 : 1 + mk_log2_ceil((n + 1) / 2); }

template <typename T> MK_DEVICE T mk_partner(T value, int distance) {
    return __shfl_xor_sync(MK_WARP, value, distance);
}

template <int L> MK_DEVICE bool mk_team_any(bool flag) {
    return __ballot_sync(MK_WARP, flag) >> (threadIdx.x & (32 - L)) & MK_WARP >> (32 - L);
}

/* Ignores NaN. */
template <int L> MK_DEVICE float mk_team_max(float value) {
#pragma unroll
    for (int distance = L / 2; distance > 0; distance /= 2)
        value = fmaxf(value, mk_partner(value, distance));
    return value;
}

template <int L> MK_DEVICE int mk_team_max(int value) {
#pragma unroll
    for (int distance = L % 32 / 2; distance > 0; distance /= 2)
        value = max(value, mk_partner(value, distance));
    return L == 32 ? __reduce_max_sync(MK_WARP, value) : value;
}

/* Folds the upper half onto the lower. */
template <int L, typename T> MK_DEVICE T mk_team_sum(T value) {
#pragma unroll
    for (int distance = L / 2; distance > 0; distance /= 2) value += mk_partner(value, distance);
    return value;
}

/* For every thread of the block, in a fixed order. */
template <typename T> MK_DEVICE T mk_block_sum(T value) {
    __shared__ T by_warp[32];
    unsigned lane = threadIdx.x % 32;
    value = mk_team_sum<32>(value);
    __syncthreads();
    if (lane == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return mk_team_sum<32>(lane < blockDim.x / 32 ? by_warp[lane] : T(0));
}
