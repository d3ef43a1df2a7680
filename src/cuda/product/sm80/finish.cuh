/* The epilogue of the sm80 and the float32 main loops. They leave a tile's float32 sums in shared
 * memory, where the stages were, and threads take them from there an octet at a time. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm80/tiles.cuh"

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

/* Without a bias this gives -0, which changes no sum. */
MK_DEVICE void mk_load_bias(const mk_matrix &m, int expert, int col, float (&bias)[8]) {
#pragma unroll
    for (float &each : bias) each = -0.0F;
    if (m.data) mk_unpack(mk_load<MK_GENERAL, 8>(m, expert, col), bias);
}

/* In what follows, TYPE is the rows' type, and PACK is that or MK_GENERAL. */
template <int TYPE, int PACK, int COLS>
MK_DEVICE mk_octet<PACK> mk_round_sums(int line, int col, const float (&bias)[8]) {
    float sums[8];
    mk_read_sums<COLS>(line, col, sums);
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i] += bias[i];
    if (PACK != TYPE) mk_unpack(mk_make_pack<TYPE, 8>(sums), sums);
    return mk_make_pack<PACK, 8>(sums);
}

template <int TYPE, int PACK, int COLS>
MK_DEVICE void mk_store_tile(const mk_product &p, const mk_tile &tile) {
    constexpr int LANES = COLS / 8;
    const int within = threadIdx.x % LANES * 8, col = tile.block * COLS + within;
    if (col >= p.target.cols) return;
    float bias[8];
    mk_load_bias(p.bias, tile.expert, col, bias);
#pragma unroll(PACK == TYPE ? 4 : 1)
    for (int line = threadIdx.x / LANES; line < tile.count; line += MK_THREADS / LANES)
        mk_store(p.target, tile.first + line, col,
                 mk_round_sums<TYPE, PACK, COLS>(line, within, bias));
}

template <int TYPE, int PACK, int COLS>
MK_DEVICE void mk_activate_tile(const mk_product &p, const mk_tile &tile, const int32_t *slots) {
    const int lanes = p.recipe.gated ? COLS / 16 : COLS / 8, width = (int)p.target.cols,
              octet = threadIdx.x & (lanes - 1), col = (tile.block * lanes + octet) * 8;
    if (col >= width) return;
    const int2 within = mk_half_columns(p.recipe, COLS / 2, 8 * octet),
               cols = mk_half_columns(p.recipe, width, col);
    const int kept_row = mk_kept_row(p, slots, tile.first);
    float bias[2][8];
    mk_load_bias(p.bias, tile.expert, cols.x, bias[0]);
    mk_load_bias(p.bias, tile.expert, cols.y, bias[1]);
#pragma unroll 1
    for (int line = threadIdx.x / lanes; line < tile.count; line += MK_THREADS / lanes) {
        mk_halves<PACK> sums = {mk_round_sums<TYPE, PACK, COLS>(line, within.x, bias[0])};
        if (p.recipe.gated) sums.second = mk_round_sums<TYPE, PACK, COLS>(line, within.y, bias[1]);
        mk_activate_octet(p, tile.first + line, kept_row + line, col, sums);
    }
}

/* The table holds the rows' slot weights. */
template <int PACK, int COLS>
MK_DEVICE void mk_differentiate_tile(const mk_product &p, const mk_tile &tile) {
    constexpr int LANES = COLS / 8, LINES = MK_THREADS / LANES;
    static_assert(COLS % MK_DOT_COLUMNS == 0, "a part of a dot product has one writer");
    const int within = threadIdx.x % LANES * 8, col = tile.block * COLS + within,
              width = p.weights.outputs, count = col < width ? tile.count : 0;
    /* The preactivation is loaded a turn ahead, so the first turn does nothing else. */
    mk_halves<PACK> next = {};
#pragma unroll 1
    for (int first = -LINES; first < tile.count; first += LINES) {
        const int line = first + (int)threadIdx.x / LANES, row = tile.first + line;
        const mk_halves<PACK> preactivation = next;
        next = mk_load_halves<PACK>(p.preactivation, p.recipe, width, row + LINES, col,
                                    line + LINES < count);
        const bool live = line >= 0 && line < count;
        float dot = 0;
        if (live) {
            float sums[8];
            mk_read_sums<COLS>(line, within, sums);
#pragma unroll
            for (int i = 0; PACK == MK_GENERAL && i < 8; i++)
                if (col + i >= width) sums[i] = 0; /* an infinite row times zeros */
            dot = mk_differentiate_octet(p, row, col, sums, preactivation,
                                         mk_shared_at<float>(0)[line]);
        }
        dot = mk_team_sum<MK_DOT_COLUMNS / 8>(dot);
        if (p.dots.data && live && col % MK_DOT_COLUMNS == 0)
            mk_floats(&p.dots, row)[col / MK_DOT_COLUMNS] = dot;
    }
}

template <int TYPE, int PACK, int COLS>
MK_DEVICE void mk_finish_as(const mk_product &p, const mk_tiling &tiling, const mk_tile &tile) {
    if (p.epilogue == MK_STORE) {
        mk_store_tile<TYPE, PACK, COLS>(p, tile);
    } else if (p.epilogue == MK_ACTIVATE) {
        mk_activate_tile<TYPE, PACK, COLS>(p, tile, tiling.schedule.tokens.slots);
    } else {
        mk_differentiate_tile<PACK, COLS>(p, tile);
    }
}

/* Once each thread has stored its sums. COLS is the tile's outputs. */
template <int TYPE, int COLS>
MK_DEVICE void mk_finish_tile(const mk_product &p, const mk_tiling &tiling, const mk_tile &tile) {
    const bool differentiates = p.epilogue == MK_DIFFERENTIATE;
    if (differentiates && threadIdx.x < tile.count)
        mk_shared_at<float>(0)[threadIdx.x] =
            mk_weight_of_row(tiling.schedule.tokens, p.slot_weights, tile.first + threadIdx.x);
    __syncthreads();
    const bool is_ragged =
        tile.block == tiling.blocks - 1 && (differentiates ? p.weights.outputs : p.target.cols) % 8;
    if (tiling.packed && !is_ragged) {
        mk_finish_as<TYPE, TYPE, COLS>(p, tiling, tile);
    } else {
        mk_finish_as<TYPE, MK_GENERAL, COLS>(p, tiling, tile);
    }
}
