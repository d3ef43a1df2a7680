/* The epilogue of the sm80 and the float32 main loops. They leave a tile's float32 sums in shared
 * memory, where the stages were, and threads take them from there an octet at a time. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm80/tiles.cuh"
#include "cuda/product/term.cuh"

MK_INLINE constexpr int mk_sums_end(int lines, int cols) {
    return MK_TABLE_BYTES + lines * (cols + 4) * 4;
}

/* Lines are 4 sums longer than COLS, so that the 8 columns by 4 even lines that a warp stores at
 * once fill the 32 banks. From column 32 of every 64 on, an octet's quads trade places, so that the
 * first quads of 8 octets do too. */
template <int COLS> MK_DEVICE float *mk_sum_at(int line, int col) {
    return mk_shared_at<float>(MK_TABLE_BYTES) + line * (COLS + 4) + (col ^ (col >> 3 & 4));
}

template <int COLS> MK_DEVICE void mk_read_sums(int line, int col, float (&sums)[8]) {
    const float4 quads[] = {*(const float4 *)mk_sum_at<COLS>(line, col),
                            *(const float4 *)mk_sum_at<COLS>(line, col + 4)};
    memcpy(sums, quads, sizeof sums);
}

template <int COLS>
MK_DEVICE int mk_output_in_tile(const mk_product &p, const mk_tile &tile, int col) {
    constexpr int HALF = COLS / 2;
    return mk_ups_lie_apart(p) ? tile.block * HALF + col % HALF + col / HALF * (int)p.target.cols
                               : tile.block * COLS + col;
}

/* A warp takes 16 columns at a time, back into the form that mma.sync left them in. */
template <int TYPE, int COLS>
MK_DEVICE void mk_add_term_to_tile(const mk_product &p, const mk_tile &tile) {
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int col = threadIdx.x / 32 * 16 + lane / 4; col < COLS; col += MK_THREADS / 2) {
        const int2 outputs = {mk_output_in_tile<COLS>(p, tile, col),
                              mk_output_in_tile<COLS>(p, tile, col + 8)};
#pragma unroll 1
        for (int rank = 0; rank < p.term.factor.rank; rank += MK_RANK_STEP) {
            const uint4 weights = mk_term_weights<TYPE>(p.term.factor, tile.expert, outputs, rank);
#pragma unroll 2
            for (int line = 0; line < tile.count; line += 8) {
                float *low = mk_sum_at<COLS>(line + lane % 4 * 2, col), *high = low + COLS + 4;
                float4 sums = {low[0], high[0], low[8], high[8]};
                mk_mma<TYPE>(
                    sums, weights,
                    mk_term_rows(p.term, tile.first + min(line + lane / 4, tile.count - 1), rank));
                low[0] = sums.x, high[0] = sums.y, low[8] = sums.z, high[8] = sums.w;
            }
        }
    }
}

/* For float32 rows. A thread has a column. */
template <int COLS> MK_DEVICE void mk_add_float_term(const mk_product &p, const mk_tile &tile) {
    constexpr int RANKS = 8;
    const mk_factor &f = p.term.factor;
    const int col = threadIdx.x % COLS,
              output = min(mk_output_in_tile<COLS>(p, tile, col), f.length - 1);
#pragma unroll 1
    for (int first = 0; first < f.rank; first += RANKS) {
        float weights[RANKS];
        mk_load_factor_values(
            f.type,
            [&](int i) {
                return mk_factor_at(&f, tile.expert, min(first + i, f.rank - 1), output);
            },
            weights);
#pragma unroll 2
        for (int line = threadIdx.x / COLS; line < tile.count; line += MK_THREADS / COLS) {
            float row[RANKS], &sum = *mk_sum_at<COLS>(line, col);
            mk_unpack(mk_load<MK_F32, RANKS>(p.term.rows, tile.first + line, first), row);
#pragma unroll
            for (int i = 0; i < RANKS; i++)
                sum = first + i < f.rank ? fmaf(weights[i], row[i], sum) : sum;
        }
    }
}

/* The bias of the tile's column `col`, or -0, which changes no sum. */
template <int COLS>
MK_DEVICE float mk_bias_in_tile(const mk_product &p, const mk_tile &tile, int col) {
    const int output = mk_output_in_tile<COLS>(p, tile, col);
    return p.bias.data && output < p.bias.cols ? mk_get_float(&p.bias, tile.expert, output) : -0.0F;
}

/* To store or activate, the table holds the columns' biases. */
MK_DEVICE mk_octet<MK_F32> mk_biases_at(int col) {
    return *mk_shared_at<mk_octet<MK_F32>>(4 * col);
}

template <int TYPE, int COLS>
MK_DEVICE mk_octet<TYPE> mk_round_sums(int line, int col, const mk_octet<MK_F32> &biases) {
    float sums[8];
    mk_read_sums<COLS>(line, col, sums);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += mk_from_bits(biases.words[i]);
    return mk_make_pack<TYPE, 8>(sums);
}

template <int TYPE, int COLS>
MK_DEVICE void mk_store_tile(const mk_product &p, const mk_tile &tile) {
    constexpr int LANES = COLS / 8;
    const int within = threadIdx.x % LANES * 8, col = tile.block * COLS + within;
    if (col >= p.target.cols) return;
    const mk_octet<MK_F32> biases = mk_biases_at(within);
#pragma unroll 2
    for (int line = threadIdx.x / LANES; line < tile.count; line += MK_THREADS / LANES)
        mk_store_octet<false>(p.target, tile.first + line, col,
                              mk_round_sums<TYPE, COLS>(line, within, biases));
}

template <int TYPE, int COLS>
MK_DEVICE void mk_activate_tile(const mk_product &p, const mk_tile &tile, const int32_t *slots) {
    const int shift = mk_log2_ceil(COLS / 8) - p.recipe.gated, lanes = 1 << shift,
              octet = threadIdx.x & (lanes - 1), col = (tile.block * lanes + octet) * 8;
    if (col >= p.target.cols) return;
    const int2 within = mk_half_columns(p.recipe, p.recipe.gated ? COLS / 2 : 0, 8 * octet);
    const int kept_row = mk_kept_row(p, slots, tile.first);
    const mk_halves<MK_F32> biases = {mk_biases_at(within.x), mk_biases_at(within.y)};
#pragma unroll 1
    for (int line = threadIdx.x >> shift; line < tile.count; line += MK_THREADS >> shift) {
        mk_halves<TYPE> sums = {mk_round_sums<TYPE, COLS>(line, within.x, biases.first)};
        if (p.recipe.gated) sums.second = mk_round_sums<TYPE, COLS>(line, within.y, biases.second);
        mk_activate_octet<false>(p, tile.first + line, kept_row + line, col, sums);
    }
}

/* Here the table holds the rows' slot weights. */
template <int TYPE, int COLS>
MK_DEVICE void mk_differentiate_tile(const mk_product &p, const mk_tile &tile) {
    constexpr int LANES = COLS / 8, LINES = MK_THREADS / LANES;
    static_assert(COLS % MK_DOT_COLUMNS == 0, "a part of a dot product has one writer");
    const int within = threadIdx.x % LANES * 8, col = tile.block * COLS + within,
              width = p.weights.outputs, count = col < width ? tile.count : 0;
    /* The preactivation is loaded a turn ahead, so the first turn does nothing else. */
    mk_halves<TYPE> next = {};
#pragma unroll 1
    for (int first = -LINES; first < tile.count; first += LINES) {
        const int line = first + (int)threadIdx.x / LANES, row = tile.first + line;
        const mk_halves<TYPE> preactivation = next;
        next = mk_load_halves<TYPE, false>(p.preactivation, p.recipe, width, row + LINES, col,
                                           line + LINES < count);
        const bool live = line >= 0 && line < count;
        float dot = 0;
        if (live) {
            float sums[8];
            mk_read_sums<COLS>(line, within, sums);
            const float weight = mk_shared_at<float>(0)[line];
            const mk_derivatives<TYPE> found(p.recipe, sums, preactivation, weight);
            mk_store_halves<false>(p.target, p.recipe, width, row, col, found.grads);
            if (p.activated.data)
                mk_store_octet<false>(p.activated, row, col, found.activated(weight));
            dot = found.dot;
        }
        dot = mk_team_sum<MK_DOT_COLUMNS / 8>(dot);
        if (p.dots.data && live && col % MK_DOT_COLUMNS == 0)
            mk_floats(&p.dots, row)[col / MK_DOT_COLUMNS] = dot;
    }
}

/* Once each thread has stored its sums. COLS is the tile's outputs. */
template <int TYPE, int COLS>
MK_DEVICE void mk_finish_tile(const mk_product &p, const mk_tiling &tiling, const mk_tile &tile) {
    static_assert(COLS <= MK_THREADS);
    const mk_token_finder &tokens = tiling.schedule.tokens;
    const int own = threadIdx.x;
    mk_shared_at<float>(0)[own] =
        p.epilogue == MK_DIFFERENTIATE
            ? mk_weight_of_row(tokens, p.slot_weights, tile.first + min(own, tile.count - 1))
            : mk_bias_in_tile<COLS>(p, tile, own);
    __syncthreads();
    if (MK_UNLIKELY(p.term.rows.data)) {
        if constexpr (TYPE == MK_F32) {
            mk_add_float_term<COLS>(p, tile);
        } else {
            mk_add_term_to_tile<TYPE, COLS>(p, tile);
        }
        __syncthreads();
    }
    if (p.epilogue == MK_STORE) {
        mk_store_tile<TYPE, COLS>(p, tile);
    } else if (p.epilogue == MK_ACTIVATE) {
        mk_activate_tile<TYPE, COLS>(p, tile, tokens.slots);
    } else if constexpr (COLS >= MK_DOT_COLUMNS) {
        mk_differentiate_tile<TYPE, COLS>(p, tile);
    }
}
