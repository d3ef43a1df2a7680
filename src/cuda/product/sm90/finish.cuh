/* The epilogue warps of Hopper's grouped product: its three epilogues, from the results in shared
 * memory. A line of results is a row, with 16 octets of outputs. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/differentiate.cuh"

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

template <int TYPE, bool MAY_DIFFERENTIATE, typename P>
MK_DEVICE void mk_finish_tile(const mk_tiled_product &a, const mk_tile &tile, P at, int &parity) {
    if (a.p.epilogue == MK_STORE) {
        mk_store_tile<TYPE>(a.p, tile, at, parity, a.panels);
    } else if (a.p.epilogue == MK_ACTIVATE) {
        mk_activate_tile<TYPE>(a.p, a.schedule, tile, at, parity);
        mk_report_tile(a.schedule, tile, at.epilogue_thread(), at.epilogue_threads());
    } else if constexpr (MAY_DIFFERENTIATE) {
        mk_differentiate_tile<TYPE>(a, tile, at, parity);
    }
}

template <int TYPE, bool MAY_DIFFERENTIATE, typename P>
MK_DEVICE void mk_finish_tiles(const mk_tiled_product &a, P at) {
    int parity = 0;
    mk_note_lone_rows(a.schedule, at.epilogue_thread(), at.epilogue_threads());
    MK_FOR_TILES(tile, at)
    mk_finish_tile<TYPE, MAY_DIFFERENTIATE>(a, mk_own_tile(tile, at), at, parity);
}
