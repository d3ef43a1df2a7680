/* The epilogue warps of Hopper's grouped product: its three epilogues, from the results in shared
 * memory. A line of results is a row, with 16 octets of outputs. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/tiles.cuh"

template <int TYPE, typename P>
MK_DEVICE void mk_store_tile(const mk_product &p, const mk_tile &tile, P at, int &parity,
                             int panels) {
    const int col = panels * MK_PANEL * tile.block;
    MK_FOR_DEPOSITS(start, tile.count, at, parity)
    mk_store_results<TYPE, false>(at, mk_row(&p.target, tile.first + start) + 2 * col,
                                  p.target.stride, tile.count - start,
                                  min((int)p.target.cols - col, panels * MK_PANEL), false);
}

/* A thread makes one octet of the target, from two of results if it is gated. */
template <int TYPE, typename P>
MK_DEVICE void mk_activate_tile(const mk_product &p, const mk_schedule &s, const mk_tile &tile,
                                P at, int &parity) {
    const int across_bits = p.recipe.gated ? 3 : 4, thread = at.epilogue_thread(),
              octet = thread & ((1 << across_bits) - 1),
              col = 8 * ((tile.block << across_bits) + octet),
              first = p.recipe.interleaved ? 2 * octet : octet,
              second = first + (p.recipe.interleaved ? 1 : 8);
    const int kept_row = mk_kept_row(p, s.tokens.slots, tile.first);
    MK_FOR_DEPOSITS(start, tile.count, at, parity) {
        const int lines = col < p.target.cols ? min(tile.count - start, at.DEPOSIT) : 0;
#pragma unroll 1
        for (int line = thread >> across_bits; line < lines;
             line += at.epilogue_threads() >> across_bits) {
            mk_halves<TYPE> sums = {mk_result<TYPE>(at, line, first)};
            if (p.recipe.gated) sums.second = mk_result<TYPE>(at, line, second);
            mk_activate_octet(p, tile.first + start + line, kept_row + start + line, col, sums);
        }
    }
}

/* Half a warp has a row. The preactivation comes from memory: it is called into L2 a few passes
 * ahead, and into registers one pass ahead. */
template <int TYPE, typename P>
MK_DEVICE void mk_differentiate_tile(const mk_product &p, const mk_schedule &s, const mk_tile &tile,
                                     P at, int &parity) {
    constexpr int PASSES_AHEAD = 4;
    const int pass_lines = at.epilogue_threads() / 16, octet = at.epilogue_thread() % 16,
              own = at.epilogue_thread() / 16, col = 2 * MK_PANEL * tile.block + 8 * octet,
              width = p.weights.outputs, count = col < width ? tile.count : 0;
    const int2 cols = mk_half_columns(p.recipe, width, col);
    const int fetched_col = octet % 2 && p.recipe.gated ? cols.y : cols.x;
    const auto prefetch = [&](int line) {
        if (line < count)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(
                mk_pack_at<TYPE, 8>(p.preactivation, tile.first + line, fetched_col)));
    };
    const auto load = [&](int line) {
        return mk_load_halves<TYPE>(p.preactivation, p.recipe, width, tile.first + line, col,
                                    line < count);
    };
    /* Each lane looks up the weight for one of 16 passes. Few warps take more for a deposit. */
    const auto weight_of = [&](int start) {
        return mk_weight_of_row(s.tokens, p.slot_weights,
                                tile.first + min(start + octet * pass_lines + own, tile.count - 1));
    };
    for (int pass = 1; pass < PASSES_AHEAD; pass++) prefetch(own + pass * pass_lines);
    mk_halves<TYPE> next = load(own);
    const float early_weights = weight_of(0), late_weights = weight_of(at.DEPOSIT);
    const float further[] = {P::UNPACKS ? weight_of(16 * pass_lines) : 0,
                             P::UNPACKS ? weight_of(at.DEPOSIT + 16 * pass_lines) : 0};
    MK_FOR_DEPOSITS(start, tile.count, at, parity) {
        const float factor = TYPE == MK_F16 ? mk_shared<float>(at.result_factor(octet / 2)) : 1;
        const int end = min(tile.count, start + at.DEPOSIT);
#pragma unroll 1
        for (int pass = 0, first = start; first < end; pass++, first += pass_lines) {
            const int line = first + own;
            const bool live = line < min(end, count);
            const mk_octet<TYPE> results = mk_result<TYPE>(at, min(line, end - 1) - start, octet);
            const mk_halves<TYPE> preactivation = next;
            next = load(min(first + pass_lines, end) + own);
            prefetch(line + PASSES_AHEAD * pass_lines);
            const float held = P::UNPACKS && pass >= 16 ? (start ? further[1] : further[0])
                               : start                  ? late_weights
                                                        : early_weights,
                        weight = __shfl_sync(MK_WARP, held, pass, 16);
            float sums[8], dot = 0;
            if (live) {
                mk_unpack(results, sums);
#pragma unroll
                for (float &sum : sums) sum *= factor;
                dot =
                    mk_differentiate_octet(p, tile.first + line, col, sums, preactivation, weight);
            }
            dot = mk_team_sum<MK_DOT_COLUMNS / 8>(dot);
            if (p.dots.data && live && col % MK_DOT_COLUMNS == 0)
                mk_floats(&p.dots, tile.first + line)[col / MK_DOT_COLUMNS] = dot;
        }
    }
}

template <int TYPE, bool MAY_DIFFERENTIATE, typename P>
MK_DEVICE void mk_finish_tile(const mk_tiled_product &a, const mk_tile &tile, P at, int &parity) {
    if (a.p.epilogue == MK_STORE) {
        mk_store_tile<TYPE>(a.p, tile, at, parity, a.panels);
    } else if (a.p.epilogue == MK_ACTIVATE) {
        mk_activate_tile<TYPE>(a.p, a.schedule, tile, at, parity);
    } else if constexpr (MAY_DIFFERENTIATE) {
        mk_differentiate_tile<TYPE>(a.p, a.schedule, tile, at, parity);
    }
}

template <int TYPE, bool MAY_DIFFERENTIATE, typename P>
MK_DEVICE void mk_finish_tiles(const mk_tiled_product &a, P at) {
    int parity = 0;
    mk_note_lone_rows(a.schedule, at.epilogue_thread(), at.epilogue_threads());
    MK_FOR_TILES(tile, at)
    mk_finish_tile<TYPE, MAY_DIFFERENTIATE>(a, mk_own_tile(tile, at), at, parity);
}
