/* A decoder's far pairs on Hopper. A lane reads one word of each 32 codes, and not a byte of all
 * four. The rows must then have their terms in that order, which gives sums other bits. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm90/pipeline.cuh"

template <typename D> struct mk_by_far_pairs : D { static_assert(D::HAS_FAR_PAIRS); };
template <typename D> constexpr bool MK_IS_FAR = false;
template <typename D> constexpr bool MK_IS_FAR<mk_by_far_pairs<D>> = true;

/* A warp reorders eight swizzled lines in each of the slices. Word q of piece i of each 32 terms
 * gets the terms 8 q + i and 8 q + i + 4. Odd lines begin with their second half, which is in the
 * other banks. */
template <int SLICES> MK_DEVICE void mk_order_for_far_pairs(uint32_t lines, uint32_t slice_bytes) {
    const int lane = threadIdx.x % 32;
    const uint32_t from = lines + mk_swizzled(lane / 4, lane % 8),
                   to = lines + mk_swizzled(lane % 8, lane % 2 * 4 + lane / 8);
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
        uint32_t w[2][4];
#pragma unroll
        for (int i = 0; i < 2; i++) mk_read_four((from ^ 64 * i) + slice * slice_bytes, w[i]);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++)
            mk_store_matrices<false>(
                (to ^ 64 * i) + slice * slice_bytes,
                {__byte_perm(w[i][0], w[i][2], 0x5410), __byte_perm(w[i][0], w[i][2], 0x7632),
                 __byte_perm(w[i][1], w[i][3], 0x5410), __byte_perm(w[i][1], w[i][3], 0x7632)});
    }
}

/* Lane l gives the address of line l % 8 of matrix l / 8. */
MK_DEVICE void mk_read_matrices(uint32_t address, uint32_t (&w)[4]) {
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "r"(address));
}

/* Half of 32 codes, from a word of both of a lane's lines. */
template <typename D, bool IS_SHORTCUT>
MK_DEVICE uint4 mk_decode_far_step(const uint32_t *words, int half, uint2 by) {
    const auto of = [&](int line, int pair) {
        return D::template far_pair<IS_SHORTCUT>(words[line], 2 * half + pair, line ? by.y : by.x);
    };
    return {of(0, 0), of(1, 0), of(0, 1), of(1, 1)};
}
