/* From panels to the tensor cores and back: ldmatrix, mma.sync and the layout of their registers.
 *
 * A fragment is 16 x 16 elements of either operand. The left operand's 16 become a tile's columns
 * and the right one's its lines. The other 16 are a step along the stage's depth. */
#pragma once

#include "cuda/product/sm80/finish.cuh"

enum { MK_FRAGMENT = 16, MK_DEPTH = 64, MK_STEPS = MK_DEPTH / MK_FRAGMENT };

/* Where a lane points ldmatrix, for the first step of the fragment that begins at `first`. Each 8
 * lanes give the lines of one 8 x 8 quarter, in the order in which mma.sync wants them. In a
 * TRANSPOSED panel the lines go down the depth. */
template <bool TRANSPOSED, int PITCH> MK_DEVICE uint32_t mk_aim(bool is_left, int first) {
    const int low = threadIdx.x & 8, high = threadIdx.x / 2 & 8, line = threadIdx.x % 8,
              wide = first + (is_left ? low : high), deep = is_left ? high : low;
    return mk_swizzle(
        TRANSPOSED ? (deep + line) * PITCH + 2 * wide : (wide + line) * PITCH + 2 * deep, PITCH);
}

template <bool TRANSPOSED> MK_DEVICE uint4 mk_load_matrices(uint32_t aim) {
    uint4 words;
#define MK_LOAD(order)                                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0,%1,%2,%3}, [%4];"          \
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)                      \
                 : "r"(mk_shared_address(aim))                                                     \
                 : "memory")
    if constexpr (TRANSPOSED) {
        MK_LOAD(".trans");
    } else {
        MK_LOAD("");
    }
#undef MK_LOAD
    return words;
}

/* N fragments, SPACING apart. Moving along a line is an XOR, which commutes with the swizzle; so in
 * a TRANSPOSED panel the first fragment must begin at a multiple of N * SPACING. */
template <bool TRANSPOSED, int PITCH, int SPACING, int N>
MK_DEVICE void mk_load_fragments(uint4 (&fragments)[N], uint32_t panel, uint32_t aim, int step) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        const int wide = i * SPACING, deep = step * MK_FRAGMENT;
        fragments[i] = mk_load_matrices<TRANSPOSED>(panel + (aim ^ 2 * (TRANSPOSED ? wide : deep)) +
                                                    (TRANSPOSED ? deep : wide) * PITCH);
    }
}

/* sums[i][j] is for left fragment i and half j % 2 of right fragment j / 2. The order snakes, so
 * that each instruction shares an operand with the one before it. */
template <int TYPE, int M, int N>
MK_DEVICE void mk_multiply_fragments(float4 (&sums)[M][2 * N], const uint4 (&left)[M],
                                     const uint4 (&right)[N]) {
#pragma unroll
    for (int i = 0; i < M; i++) {
#pragma unroll
        for (int turn = 0; turn < 2 * N; turn++) {
            const int j = i % 2 ? 2 * N - 1 - turn : turn;
            const uint4 &f = right[j / 2];
            mk_mma<TYPE>(sums[i][j], left[i], j % 2 ? uint2{f.z, f.w} : uint2{f.x, f.y});
        }
    }
}

template <int M, int N> MK_DEVICE void mk_scale_sums(float4 (&sums)[M][N], float factor) {
#pragma unroll
    for (int i = 0; i < M * N; i++) {
        float4 &s = sums[i / N][i % N];
        s = {s.x * factor, s.y * factor, s.z * factor, s.w * factor};
    }
}

/* A warp's sums, for the epilogue. Its right fragments were SPACING apart. */
template <int COLS, int SPACING, int M, int HALVES>
MK_DEVICE void mk_store_sums(const float4 (&sums)[M][HALVES], int first_line, int first_col) {
#pragma unroll
    for (int j = 0; j < HALVES; j++) {
#pragma unroll
        for (int i = 0; i < M; i++) {
            float *at = mk_sum_at<COLS>(first_line + threadIdx.x % 4 * 2,
                                        first_col + i * MK_FRAGMENT + threadIdx.x % 32 / 4) +
                        (j / 2 * SPACING + j % 2 * 8) * (COLS + 4);
            at[0] = sums[i][j].x;
            at[COLS + 4] = sums[i][j].y;
            at[8] = sums[i][j].z;
            at[COLS + 4 + 8] = sums[i][j].w;
        }
    }
}
