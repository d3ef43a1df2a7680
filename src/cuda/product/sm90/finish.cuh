/* The finishers of Hopper's grouped product: its three epilogues, from the results in shared memory.
 * A line of results is a row, with 16 octets of outputs. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/pipeline.cuh"

MK_INLINE bool mk_is_gated(const mk_product &p) {
    return p.epilogue == MK_ACTIVATE && p.recipe.gated;
}

template <int TYPE, int LIMIT>
MK_DEVICE void mk_store_tile(const mk_product &p, const mk_tile &tile, mk_pipeline<LIMIT> at,
                             int &parity) {
    const int col = 2 * MK_PANEL * tile.block;
    MK_FOR_DEPOSITS(start, tile.count, at, parity)
    mk_store_results<TYPE>(at, mk_row(&p.target, tile.first + start) + 2 * col, p.target.stride,
                           tile.count - start, (int)p.target.cols - col, false);
}

/* A thread makes one octet of the target, from two of results if it is gated. */
template <int TYPE, int LIMIT>
MK_DEVICE void mk_activate_tile(const mk_product &p, const mk_schedule &s, const mk_tile &tile,
                                mk_pipeline<LIMIT> at, int &parity) {
    const int across_bits = p.recipe.gated ? 3 : 4, thread = threadIdx.x - at.FIRST_FINISHER,
              octet = thread & ((1 << across_bits) - 1),
              col = 8 * ((tile.block << across_bits) + octet),
              first = p.recipe.interleaved ? 2 * octet : octet,
              second = first + (p.recipe.interleaved ? 1 : 8);
    const int kept_row = mk_kept_row(p, s.tokens.slots, tile.first);
    MK_FOR_DEPOSITS(start, tile.count, at, parity) {
        const int lines = col < p.target.cols ? min(tile.count - start, at.DEPOSIT) : 0;
#pragma unroll 1
        for (int line = thread >> across_bits; line < lines; line += at.FINISHERS >> across_bits) {
            mk_halves<TYPE> sums = {mk_result<TYPE>(at, line, first)};
            if (p.recipe.gated) sums.second = mk_result<TYPE>(at, line, second);
            mk_activate_octet(p, tile.first + start + line, kept_row + start + line, col, sums);
        }
    }
}

/* Half a warp has a row. The preactivation comes from memory: it is called into L2 a few passes
 * ahead, and into registers one pass ahead. */
template <int TYPE, int LIMIT>
MK_DEVICE void mk_differentiate_tile(const mk_product &p, const mk_schedule &s, const mk_tile &tile,
                                     mk_pipeline<LIMIT> at, int &parity) {
    constexpr int PASS = mk_pipeline<LIMIT>::FINISHERS / 16, AHEAD = 6 * PASS;
#if MK_WIDEST < 256
    static_assert(mk_pipeline<LIMIT>::DEPOSIT <= 16 * PASS, "a lane has the weight of one row");
#endif
    const int thread = threadIdx.x - at.FIRST_FINISHER, octet = thread % 16, own = thread / 16,
              col = 2 * MK_PANEL * tile.block + 8 * octet, width = p.weights.outputs;
    const int count = col < width ? tile.count : 0;
    const auto prefetch = [&](int line) {
        const int2 cols = mk_half_columns(p.recipe, width, col);
        const char *row = mk_row(&p.preactivation, tile.first + line);
        if (line < count && (octet % 2 == 0 || p.recipe.gated))
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row + 2 * (octet % 2 ? cols.y : cols.x)));
    };
    const auto load = [&](int line) {
        return mk_load_halves<TYPE>(p.preactivation, p.recipe, width, tile.first + line, col,
                                    line < count);
    };
    const auto weight_of = [&](int line) {
        return mk_weight_of_row(s.tokens, p.slot_weights, tile.first + min(line, tile.count - 1));
    };
    for (int line = own + PASS; line < AHEAD; line += PASS) prefetch(line);
    mk_halves<TYPE> next = load(own);
    const float early_weights = weight_of(octet * PASS + own),
                late_weights = weight_of(at.DEPOSIT + octet * PASS + own);
    MK_FOR_DEPOSITS(start, tile.count, at, parity) {
        const float factor = TYPE == MK_F16 ? mk_shared<float>(at.result_factor(octet / 2)) : 1;
#pragma unroll 1
        for (int pass = 0; pass * PASS < min(tile.count - start, at.DEPOSIT); pass++) {
            const int line = start + pass * PASS + own;
            const mk_halves<TYPE> preactivation = next;
            next = load(line + PASS);
            prefetch(line + AHEAD);
            const float weight = __shfl_sync(MK_WARP, start ? late_weights : early_weights, pass, 16);
            float sums[8], dot = 0;
            if (line < count) {
                mk_unpack(mk_result<TYPE>(at, line - start, octet), sums);
#pragma unroll
                for (float &sum : sums) sum *= factor;
                dot = mk_differentiate_octet(p, tile.first + line, col, sums, preactivation, weight);
            }
            dot = mk_team_sum<MK_DOT_COLUMNS / 8>(dot);
            if (p.dots.data && line < count && col % MK_DOT_COLUMNS == 0)
                mk_floats(&p.dots, tile.first + line)[col / MK_DOT_COLUMNS] = dot;
        }
    }
}
