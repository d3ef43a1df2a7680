/* The backward epilogue of Hopper's grouped product. Half a warp has a row.
 *
 * It takes 230 to 480 instructions an octet, and beside the tensor cores a warp issues one in four
 * cycles. Where the epilogue warps would fall behind, they get a tile's first deposit only. The
 * consumers do the rest themselves, before they deposit that. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/tiles.cuh"

/* A thread's place in each of some rows. */
struct mk_column {
    const char *first;
    uint32_t stride;

    __device__ __forceinline__ mk_column(const mk_matrix &m, int first_row, int byte)
        : first(mk_settle(mk_row(&m, first_row) + byte)), stride((uint32_t)m.stride) {}
    __device__ __forceinline__ char *at(int line) const {
        char *address = (char *)first + (uint64_t)(uint32_t)line * stride;
        __builtin_assume(__isGlobal(address));
        return address;
    }
};

template <int TYPE> MK_DEVICE void mk_store_if(bool wanted, void *target, mk_octet<TYPE> octet) {
    mk_store_if(wanted, target, {octet.words[0], octet.words[1], octet.words[2], octet.words[3]});
}

/* The rows of one deposit, which `await` waits for. `thread` has PASSES of them in hand, and the
 * next are on their way. */
template <int TYPE, int PASSES, bool CLAMPS, typename P, typename Await>
MK_DEVICE void mk_differentiate_rows(const mk_tiled_product &a, const mk_activation &recipe,
                                     const mk_tile &rows, P at, int thread, int threads,
                                     Await await) {
    const mk_product &p = a.p;
    const int pass_lines = threads / 16, octet = thread % 16, own = thread / 16,
              col = 2 * MK_PANEL * rows.block + 8 * octet, width = p.weights.outputs,
              count = col < width ? rows.count : 0, last = rows.count - 1,
              byte = 2 * mk_half_columns(recipe, width, min(col, width - 8)).x,
              to_second = recipe.gated ? 2 * mk_half_columns(recipe, width, 0).y : 0;
    const mk_column kept(p.preactivation, rows.first, byte), target(p.target, rows.first, byte);
    const auto load = [&](int line) {
        const char *first = kept.at(min(line, last));
        return mk_halves<TYPE>{*(const mk_octet<TYPE> *)first,
                               recipe.gated ? *(const mk_octet<TYPE> *)(first + to_second)
                                            : mk_octet<TYPE>{}};
    };
    /* Each lane looks up the weight for one of 16 passes. Few warps take more for a deposit. */
    const auto weight_of = [&](int pass) {
        return mk_weight_of_row(a.schedule.tokens, p.slot_weights,
                                rows.first + min((pass + octet) * pass_lines + own, last));
    };
#pragma unroll 1
    for (int line = own; line <= last; line += pass_lines)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(kept.at(line) + octet % 2 * to_second));
    const float early = weight_of(0), late = 16 * pass_lines < at.DEPOSIT ? weight_of(16) : 0;
    mk_halves<TYPE> next[PASSES];
#pragma unroll
    for (int i = 0; i < PASSES; i++) next[i] = load(own + i * pass_lines);
    await();
    const float factor = TYPE == MK_F16 ? mk_shared<float>(at.result_factor(octet / 2)) : 1;
#pragma unroll 1
    for (int pass = 0; pass * pass_lines <= last; pass += PASSES) {
        const auto line_of = [&](int i) { return (pass + i) * pass_lines + own; };
        mk_halves<TYPE> now[PASSES];
        float dots[PASSES];
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            now[i] = next[i];
            next[i] = load(line_of(PASSES + i));
        }
        __syncwarp(); /* or those loads would sink to their use */
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const int line = line_of(i);
            const bool live = line < count;
            const float weight = __shfl_sync(MK_WARP, pass < 16 ? early : late, pass + i, 16);
            float sums[8];
            mk_unpack(mk_result<TYPE>(at, min(line, last), octet), sums);
#pragma unroll
            for (float &sum : sums) sum *= factor;
            const mk_derivatives<TYPE, CLAMPS> found(recipe, sums, now[i], weight);
            mk_store_if(live, target.at(line), found.grads.first);
            mk_store_if(live && recipe.gated, target.at(line) + to_second, found.grads.second);
            mk_store_if(live && p.activated.data,
                        mk_pack_at<TYPE, 8>(p.activated, rows.first + line, col),
                        found.activated(weight));
            dots[i] = count ? found.dot : 0;
        }
#pragma unroll
        for (float &dot : dots) dot = mk_team_sum<MK_DOT_COLUMNS / 8>(dot);
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            if (p.dots.data && line_of(i) < count && col % MK_DOT_COLUMNS == 0)
                *(float *)mk_pack_at<MK_F32, 1>(p.dots, rows.first + line_of(i),
                                                col / MK_DOT_COLUMNS) = dots[i];
        }
    }
}

/* Plain SwiGLU has a loop of its own, with no branch in it. */
template <int TYPE, int PASSES, typename P, typename Await>
MK_DEVICE void mk_differentiate_deposit(const mk_tiled_product &a, mk_tile rows, int start, P at,
                                        int thread, int threads, Await await) {
    rows.first += start;
    rows.count = min(rows.count - start, at.DEPOSIT);
    const mk_activation &r = a.p.recipe;
    if (r.curve == MK_SWISH && r.gated && !r.interleaved && r.alpha == 1 &&
        fminf(r.gate_limit, r.up_limit) == INFINITY) {
        const mk_activation plain = {MK_SWISH, true, false, INFINITY, INFINITY, 1, r.up_offset};
        mk_differentiate_rows<TYPE, PASSES, false>(a, plain, rows, at, thread, threads, await);
    } else {
        mk_differentiate_rows<TYPE, 1, true>(a, r, rows, at, thread, threads, await);
    }
}

/* The epilogue warps' part. */
template <int TYPE, typename P>
MK_DEVICE void mk_differentiate_tile(const mk_tiled_product &a, const mk_tile &tile, P at,
                                     int &parity) {
#pragma unroll 1
    for (int start = 0; start < (a.consumers_help ? 1 : tile.count); start += at.DEPOSIT) {
        mk_differentiate_deposit<TYPE, 1>(a, tile, start, at, at.epilogue_thread(),
                                          at.epilogue_threads(),
                                          [&] { mk_await_phase(at.results_full(), parity); });
        mk_free_results(at, parity);
    }
}

/* The consumers' part, of a tile that has one. */
template <int TYPE, typename P>
MK_DEVICE void mk_differentiate_held(const mk_tiled_product &a, const mk_tile &tile, P at,
                                     const mk_depositor<P::LIMIT> &results, float factor) {
    const auto meet = [] { asm volatile("bar.sync 5, %0;" ::"n"((int)MK_CONSUMERS) : "memory"); };
    mk_await_phase(at.results_empty(), results.parity);
    mk_put_factor<TYPE>(at, factor);
    mk_put_held<true>(at, results);
    mk_differentiate_deposit<TYPE, 2>(a, tile, at.DEPOSIT, at, threadIdx.x, MK_CONSUMERS, meet);
    meet();
}
