/* A product's low-rank term for 16-bit rows, as further steps of mma.sync on a warp's sums. Those
 * lie alike after mma.sync and after wgmma: a lane has two outputs, and of each eight rows the pair
 * lane % 4. So all main loops share this, and give the same bits.
 *
 * Of a step's 16 ranks a lane has four neighbours, in both operands. */
#pragma once

#include "core/factors.h"
#include "cuda/packs.cuh"
#include "cuda/product/mma.cuh"

MK_DEVICE int mk_own_rank(int first_rank) { return first_rank + threadIdx.x % 4 * 4; }

/* Keeps the work on an address here: before a wait, or out of each of its uses. */
MK_DEVICE const char *mk_settle(const void *address) {
    asm volatile("" : "+l"(address));
    return (const char *)address;
}

/* Outputs and ranks past the last repeat it. A term's strides within an expert have 32 bits. */
MK_DEVICE const char *mk_term_output_at(const mk_factor &f, int expert, int output) {
    return mk_settle(f.data + expert * f.expert_stride +
                     (int64_t)min(output, f.length - 1) * (int)f.stride);
}

MK_DEVICE const char *mk_term_rank_at(const mk_factor &f, const char *output, int rank) {
    return output + (int64_t)min(rank, f.rank - 1) * (int)f.rank_stride;
}

/* All loads go out before any is used. */
template <int COUNT, typename Address>
MK_DEVICE void mk_load_factor_bits(mk_type type, Address address, uint32_t (&bits)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const char *at = address(i);
        __builtin_assume(__isGlobal(at));
        bits[i] = type == MK_F32 ? *(const uint32_t *)at : *(const uint16_t *)at;
    }
}

MK_DEVICE float mk_factor_value(mk_type type, uint32_t bits) {
    return type == MK_F16 ? mk_from_f16((uint16_t)bits)
                          : mk_from_bits(bits << (type == MK_F32 ? 0 : 16));
}

template <int COUNT, typename Address>
MK_DEVICE void mk_load_factor_values(mk_type type, Address address, float (&values)[COUNT]) {
    uint32_t bits[COUNT];
    mk_load_factor_bits(type, address, bits);
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = mk_factor_value(type, bits[i]);
}

/* A lane's share of a step's left operand, as it is stored: four ranks of each output. */
MK_DEVICE void mk_load_term_bits(const mk_factor &f, int expert, int2 outputs, int first_rank,
                                 uint32_t (&bits)[8]) {
    const char *first = mk_term_output_at(f, expert, outputs.x),
               *second = mk_term_output_at(f, expert, outputs.y);
    mk_load_factor_bits(
        f.type,
        [&](int i) {
            return mk_term_rank_at(f, i < 4 ? first : second, mk_own_rank(first_rank) + i % 4);
        },
        bits);
}

template <int TYPE>
MK_DEVICE uint4 mk_term_weights(const mk_factor &f, const uint32_t (&bits)[8], int first_rank) {
    float v[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        /* Converted in any case: under a branch, the rows' loads would wait for it. */
        const float value = mk_factor_value(f.type, bits[i]);
        v[i] = mk_own_rank(first_rank) + i % 4 < f.rank ? value : 0;
    }
    return {mk_round_pair<TYPE>(v[0], v[1]), mk_round_pair<TYPE>(v[4], v[5]),
            mk_round_pair<TYPE>(v[2], v[3]), mk_round_pair<TYPE>(v[6], v[7])};
}

template <int TYPE>
MK_DEVICE uint4 mk_term_weights(const mk_factor &f, int expert, int2 outputs, int first_rank) {
    uint32_t bits[8];
    mk_load_term_bits(f, expert, outputs, first_rank, bits);
    return mk_term_weights<TYPE>(f, bits, first_rank);
}

MK_DEVICE uint2 mk_term_rows(const mk_term &t, int row, int first_rank) {
    const uint2 *at = (const uint2 *)mk_pack_at<MK_BF16, 4>(t.rows, row, mk_own_rank(first_rank));
    __builtin_assume(__isGlobal(at));
    return *at;
}

/* For a tile that begins, and will add its term when it ends. A warp has 16 neighbouring outputs,
 * so a lane for each rank finds them in one line if those are contiguous. */
MK_DEVICE void mk_prefetch_term(const mk_term &t, int expert, int output, int first_row, int rows) {
    const auto prefetch = [](const char *at) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
    };
#pragma unroll 1
    for (int rank = 0; rank < t.factor.rank; rank += MK_RANK_STEP) {
        prefetch(mk_term_rank_at(t.factor, mk_term_output_at(t.factor, expert, output),
                                 rank + threadIdx.x % 16));
        prefetch(mk_row(&t.rows, first_row + min((int)threadIdx.x, rows - 1)) + 2 * rank);
    }
}

/* The sums are of COUNT * 2 rows. Those past the last of `rows` repeat it. */
template <int TYPE, int COUNT>
MK_DEVICE void mk_add_term(const mk_term &t, int expert, int2 outputs, int first_row, int rows,
                           float (&sums)[COUNT], int first_rank = 0) {
    const char *first = mk_settle(mk_row(&t.rows, first_row));
    const uint32_t stride = (uint32_t)t.rows.stride;
#pragma unroll 1
    for (int rank = first_rank; rank < t.factor.rank; rank += MK_RANK_STEP) {
        const uint4 weights = mk_term_weights<TYPE>(t.factor, expert, outputs, rank);
        /* Offsets that did not depend on the rank would all be kept in registers. */
        const uint32_t last = (rows - 1) * stride + 2 * mk_own_rank(rank);
        uint32_t at = threadIdx.x % 32 / 4 * stride + 2 * mk_own_rank(rank);
#pragma unroll
        for (int i = 0; i < COUNT; i += 4, at += 8 * stride) {
            const uint2 *line = (const uint2 *)(first + (at = min(at, last)));
            __builtin_assume(__isGlobal(line));
            float4 s = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
            mk_mma<TYPE>(s, weights, *line);
            sums[i] = s.x, sums[i + 1] = s.y, sums[i + 2] = s.z, sums[i + 3] = s.w;
        }
    }
}
