/* Octets on Hopper, for short runs. A lane has one word of each 32 codes, so the rows need their
 * terms in that order. From 48 rows on, ordering them costs more than it saves. */
#pragma once

#include "cuda/product/formats/octets.cuh"
#include "cuda/product/sm90/pipeline.cuh"

enum { MK_LONGEST_RUN_BY_WORDS = 32 };

template <typename D>
constexpr bool MK_MAY_GO_BY_WORDS = D::BITS == 4 && D::LEAST_GROUP >= 32 && !D::HAS_OFFSETS;

/* A decoder that does. */
template <typename D> struct mk_by_words : D {};
template <typename D> constexpr bool MK_GOES_BY_WORDS = false;
template <typename D> constexpr bool MK_GOES_BY_WORDS<mk_by_words<D>> = true;

/* A warp orders eight swizzled lines in each of four slices. Of each 32 terms, octet q's pair i
 * becomes word q of piece i. Odd lines begin with their second half, which is in the other banks.
 */
MK_DEVICE void mk_order_by_words(uint32_t lines, uint32_t slice_bytes, bool has_far_pairs) {
    const int lane = threadIdx.x % 32;
    const uint32_t from = lines + mk_swizzled(lane / 4, lane % 8),
                   to = lines + mk_swizzled(lane % 8, lane % 2 * 4 + lane / 8);
#pragma unroll
    for (int slice = 0; slice < 4; slice++) {
        uint32_t w[2][4];
#pragma unroll
        for (int i = 0; i < 2; i++) mk_read_four((from ^ 64 * i) + slice * slice_bytes, w[i]);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2; i++)
            mk_store_matrices<false>(
                (to ^ 64 * i) + slice * slice_bytes,
                mk_pair_octet({w[i][0], w[i][1], w[i][2], w[i][3]}, has_far_pairs));
    }
}
