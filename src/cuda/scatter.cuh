/* One thread's share of a permute: read a piece of a token once, and write it to all its rows. */
#pragma once

#include "core/kernels.h"
#include "cuda/packs.cuh"

/* A copy ignores types: it moves 16 aligned bytes a thread, or else 4 bytes of any row. */
typedef mk_pack<MK_E4M3, 16> mk_wide_piece;
typedef mk_pack<MK_E4M3, 4> mk_narrow_piece;

MK_DEVICE void mk_write_piece(const mk_matrix &m, int row, int64_t byte,
                              const mk_wide_piece &piece) {
    /* Marked as streaming, so that k copies of every token do not push all else out of L2. */
    __stcs((uint4 *)mk_pack_at<MK_E4M3, 16>(m, row, byte),
           {piece.words[0], piece.words[1], piece.words[2], piece.words[3]});
}

MK_DEVICE void mk_write_piece(const mk_matrix &m, int row, int64_t byte,
                              const mk_narrow_piece &piece) {
    char *target = mk_row(&m, row) + byte;
    int64_t left = mk_row_bytes(&m) - byte;
    if (left >= 4 && (uintptr_t)target % 4 == 0) return mk_store(m, row, byte, piece);
    for (int i = 0; i < mk_min(left, 4); i++) target[i] = (char)(piece.words[0] >> 8 * i);
}

MK_DEVICE void mk_read_piece(const mk_matrix &m, int64_t row, int64_t byte, mk_wide_piece &piece) {
    piece = mk_load<MK_E4M3, 16>(m, row, byte);
}

MK_DEVICE void mk_read_piece(const mk_matrix &m, int64_t row, int64_t byte,
                             mk_narrow_piece &piece) {
    const uint8_t *source = (const uint8_t *)mk_row(&m, row) + byte;
#pragma unroll
    for (int i = 0; i < 4; i++)
        piece.words[0] |= byte + i < mk_row_bytes(&m) ? (uint32_t)source[i] << 8 * i : 0;
}

MK_DEVICE void mk_prefetch_item(const mk_permute_args &args, mk_item item, int64_t item_bytes) {
    if (item.row < args.x.rows && item.index * item_bytes < mk_row_bytes(&args.x))
        mk_prefetch(mk_row(&args.x, item.row) + item.index * item_bytes);
}

/* Rows of a batch of slots, and which of the rows numbered like those slots are padding. */
template <int BATCH> struct mk_targets { int rows[BATCH], slots[BATCH]; };

template <int BATCH>
MK_DEVICE mk_targets<BATCH> mk_load_targets(const mk_places &places, int64_t token, int first) {
    int top_k = (int)places.rows.cols;
    int64_t slot = token * top_k + first;
    int own = token < places.rows.rows ? top_k - first : 0,
        watched = (int)mk_min(top_k - first, places.row_count - slot);
    mk_targets<BATCH> targets;
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        targets.rows[i] = i < own ? ((const int32_t *)places.rows.data)[slot + i] : -1;
        targets.slots[i] = i < watched ? places.slots[slot + i] : 0;
    }
    return targets;
}

template <bool FP8, typename Piece>
MK_DEVICE void mk_write_rows(const mk_permute_args &args, int row, int64_t byte, const Piece &piece,
                             float scale) {
    mk_write_piece(args.rows, row, byte, piece);
    if (FP8 && (byte & (MK_BLOCK - 1)) == 0)
        mk_set_scale(&args.row_scales, row, (uint64_t)byte / MK_BLOCK, scale);
}

/* `targets` are those of the first batch, loaded early so that they arrive with the piece. No
 * `slots` are lost in a kernel's own plan. */
template <bool FP8, bool OWN_PLAN = false, int BATCH, typename Piece>
MK_DEVICE void mk_scatter(const mk_permute_args &args, mk_targets<BATCH> targets, int64_t token,
                          int64_t byte, const Piece &piece, float scale) {
    int top_k = (int)args.places.rows.cols;
    for (int first = 0;;) {
        int lowest = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (mk_is_row(&args.places, targets.rows[i]))
                mk_write_rows<FP8>(args, targets.rows[i], byte, piece, scale);
            lowest = min(lowest, targets.slots[i]);
        }
        if (MK_UNLIKELY(lowest < 0)) {
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (targets.slots[i] < 0)
                    mk_write_rows<FP8>(args, (int)token * top_k + first + i, byte,
                                       mk_repeat<MK_E4M3, sizeof(Piece)>(
                                           OWN_PLAN ? 0 : mk_slotless_word(targets.slots[i])),
                                       1.0F);
            }
        }
        first += BATCH;
        if (first >= top_k) return;
        if (targets.rows[BATCH - 1] == MOEKIT_NO_MORE_ROWS &&
            token * top_k + first >= args.places.row_count)
            return;
        targets = mk_load_targets<BATCH>(args.places, token, first);
    }
}

template <typename Piece, bool FP8, int BATCH>
MK_DEVICE void mk_copy_item(const mk_permute_args &args, mk_item item) {
    int64_t token = item.row, byte = item.index * sizeof(Piece);
    Piece piece = {};
    float scale = 1;
    if (token < args.x.rows) mk_read_piece(args.x, token, byte, piece);
    if (FP8 && token < args.x.rows && (byte & (MK_BLOCK - 1)) == 0)
        scale = mk_get_scale(&args.x_scales, token, (uint64_t)byte / MK_BLOCK);
    mk_scatter<FP8>(args, mk_load_targets<BATCH>(args.places, token, 0), token, byte, piece, scale);
}

MK_INLINE constexpr int mk_codes_a_piece(int type) { return type == MK_GENERAL ? 4 : 16; }

/* The whole warp calls these two, also for items past the last. */
template <int TYPE, int N>
MK_DEVICE mk_pack<MK_E4M3, N> mk_quantize_pack(const mk_pack<TYPE, N> &pack,
                                               const mk_scales &format, float &scale) {
    float values[N];
    mk_unpack(pack, values);
    scale = mk_team_scale(format, values);
    const float inverse = vf_reciprocal(scale);
#pragma unroll
    for (float &value : values) value *= inverse;
    return mk_make_pack<MK_E4M3, N>(values);
}

template <int TYPE, int BATCH>
MK_DEVICE void mk_quantize_item(const mk_permute_args &args, mk_item item) {
    constexpr int N = mk_codes_a_piece(TYPE);
    int64_t token = item.row, col = item.index * N;
    mk_pack<TYPE, N> pack =
        mk_load<TYPE, N>(args.x, token, col, token < args.x.rows && col < args.x.cols);
    mk_targets<BATCH> targets = mk_load_targets<BATCH>(args.places, token, 0);
    float scale;
    const auto codes = mk_quantize_pack(pack, args.row_scales, scale);
    if (col < args.x.cols) mk_scatter<true>(args, targets, token, col, codes, scale);
}

struct mk_scatter_shape {
    mk_items items;
    bool wide, quantizes;
};

static inline mk_scatter_shape mk_shape_scatter(const mk_permute_args *args) {
    bool quantizes = args->row_scales.data && !args->x_scales.data && args->x.data;
    int n = 16 / (int)mk_size(args->rows.type);
    bool wide = mk_fits_packs(args->x, n) && mk_fits_packs(args->rows, n);
    return {mk_pack_items(mk_tokens_with_padding(&args->places), mk_row_bytes(&args->rows),
                          wide ? 16 : 4, quantizes),
            wide, quantizes};
}
