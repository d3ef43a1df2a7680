/* The epilogues of the 4-bit product, which each consumer runs itself. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/nibbles/lines.cuh"

/* A lane's word i of results is of this row, counted from twice its place in the quad. */
MK_INLINE constexpr int mk_row_of_word(int i) { return i / 2 * 8 + i % 2; }

template <int TYPE> MK_DEVICE uint32_t mk_word_of_sums(const float *sums, int i) {
    return mk_round_pair<TYPE>(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
}

/* Straight from registers, as a warp's outputs are a whole sector of each row. */
struct mk_direct_store {
    char *target;
    int rows_left, cols_left;

    __device__ __forceinline__ void begin_tile(const mk_nibble_args &a, const mk_tile &tile) {
        const int row = mk_thread() % MK_QUAD * 2, col = 2 * MK_SIDE * tile.block + mk_lane_line(a);
        target = (char *)mk_pack_at<MK_BF16, 2>(a.p.target, tile.first + row, col);
        rows_left = tile.count - row;
        cols_left = a.outputs - col;
    }

    template <int TYPE, int COUNT>
    __device__ __forceinline__ void store(const mk_nibble_args &a, const float (&sums)[COUNT]) {
        const int left = cols_left > 0 ? rows_left : 0;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++)
            asm volatile(
                "{ .reg .pred p; .reg .b64 at; setp.gt.s32 p, %0, %1; mad.wide.u32 at, %2, %3, %4; "
                "@p st.global.b32 [at], %5; }" ::"r"(left),
                "r"(i < COUNT / 2 - 4 ? 0 : mk_row_of_word(i)), "r"((uint32_t)a.p.target.stride),
                "r"(mk_row_of_word(i)), "l"(target), "r"(mk_word_of_sums<TYPE>(sums, i))
                : "memory");
        target += 2 * 2 * MK_SIDE;
        cols_left -= 2 * MK_SIDE;
    }
};

/* To activate, a lane needs whole octets, so the results pass through shared memory. There is none
 * to spare: each warp puts them, 64 rows at a time, where its codes were in the last stage. */
enum { MK_STAGED_ROWS = 64 };
static_assert(MK_STAGED_ROWS * 2 * 16 == 16 * MK_LINE);

/* One of a row's eight octets. Neither every other row nor the octets share a bank. */
MK_DEVICE uint32_t mk_staged_at(const mk_nibble_args &a, unsigned thread, unsigned row,
                                unsigned octet) {
    return mk_first_line(a, thread / 128, octet / 2) * MK_LINE +
           (row ^ row / 4 % 2 ^ octet / 2) * 32 + octet % 2 * 16;
}

/* A thread makes one octet of the target, from two of sums if it is gated. */
template <int TYPE>
MK_DEVICE void mk_activate_staged(const mk_nibble_args &a, const mk_tile &rows, uint32_t stage) {
    const mk_product &p = a.p;
    const int across_bits = p.recipe.gated ? 2 : 3, thread = mk_thread(),
              octet = thread & ((1 << across_bits) - 1),
              col = 8 * (((4 * rows.block + thread / 128) << across_bits) + octet),
              gates = p.recipe.interleaved ? 2 * octet : octet,
              ups = gates + (p.recipe.interleaved ? 1 : 4),
              kept_row = mk_kept_row(p, a.schedule.tokens.slots, rows.first),
              end = col < p.target.cols ? min(rows.count, MK_STAGED_ROWS) : 0;
#pragma unroll 1
    for (int row = thread % 128 >> across_bits; row < end; row += 128 >> across_bits) {
        mk_halves<TYPE> sums = {
            mk_shared<mk_octet<TYPE>>(stage + mk_staged_at(a, thread, row, gates))};
        if (p.recipe.gated)
            sums.second = mk_shared<mk_octet<TYPE>>(stage + mk_staged_at(a, thread, row, ups));
        mk_activate_octet(p, rows.first + row, kept_row + row, col, sums);
    }
}

template <int TYPE, int COUNT>
MK_DEVICE void mk_activate_block(const mk_nibble_args &a, mk_tile rows, uint32_t stage,
                                 uint32_t (&words)[COUNT]) {
    constexpr int AT_ONCE = MK_STAGED_ROWS / 4;
    const unsigned thread = mk_thread(), line = mk_line_in_warp(thread),
                   own = stage + line % 8 * 2 +
                         mk_staged_at(a, thread, thread % MK_QUAD * 2,
                                      thread / 32 % 4 * 2 + line / 8);
    __syncwarp(); /* all lanes have read their codes */
#pragma unroll 1
    for (;; rows.first += MK_STAGED_ROWS, rows.count -= MK_STAGED_ROWS) {
#pragma unroll
        for (int i = 0; i < AT_ONCE && i < COUNT; i++)
            mk_shared<uint32_t>((own ^ i % 2 * 32) + i / 2 * 8 * 32) = words[i];
        mk_fence_for_products(); /* a bulk copy writes here next */
        mk_sync_warpgroup(thread / 128);
        mk_activate_staged<TYPE>(a, rows, stage);
        if (rows.count <= MK_STAGED_ROWS) return;
        mk_sync_warpgroup(thread / 128);
#pragma unroll
        for (int i = AT_ONCE; i < COUNT; i++) words[i - AT_ONCE] = words[i];
    }
}
