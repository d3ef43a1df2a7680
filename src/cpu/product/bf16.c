/* The microkernel for bfloat16 tokens, over the blocks of tiles.h. A block's right operand has
 * pairs of inputs side by side, so it is whichever has its inputs apart, and no weight is
 * transposed:
 *
 *                            left                 right                 sums
 *     inputs contiguous      weights, in place    tokens, packed        [outputs, rows]
 *     outputs contiguous     tokens, packed       weights, two lines    [rows, outputs]
 *
 * Quantised weights are decoded a patch at a time, once for all the rows. While AMX multiplies one
 * patch, the vector units decode the next. */
#include "cpu/product/bf16_operands.h"

_Static_assert(MK_STEP == MK_TILE_DEPTH && MK_STEP == MK_TWO_TILES, "a step is a tile deep");
enum { LONGEST_RUN = MK_TILES_BEAT_VECTORS ? MK_LONG_RUN_ROWS : 2 * MK_RUN_ROWS };
_Static_assert(LONGEST_RUN % MK_TILE == 0, "a run cut in whole tiles is within the limit");
/* For fewer rows, multiplying the shared loop's float32 costs less than splitting it in two. */
enum { LEAST_SHARED_ROWS = 7 };

/* Codes with a decoder have at most 4 bits of precision, and so has a scale of one byte. */
static int parts_of_weight(const mk_weights *w) {
    if (w->format == MK_FORMAT_BF16 || mk_has_long_fp8_groups(w)) return 1; /* exact codes alone */
    const bool is_short = mk_size(w->scales.type) == 1 || w->scales.type == MK_I32;
    return mk_has_decoder(w->format) && is_short ? 1 : 2;
}

static const mk_weights *last_matrix(const mk_product *p) {
    return p->more.data ? &p->more : &p->weights;
}

/* A lookup leaves its weights in an order of its own, and both matrices meet the same tokens. */
static bool looks_up_nibbles(const mk_product *p) {
    return MK_DECODER[p->weights.format].nibbles && MK_DECODER[last_matrix(p)->format].nibbles;
}

static bool takes(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights, *last = last_matrix(product);
    if (product->source.matrix.type != MK_BF16) return false;
    if (!MK_TILES_BEAT_VECTORS && (parts_of_weight(w) > 1 || parts_of_weight(last) > 1))
        return false;
    if (product->batch_invariant) return MK_TILES_BEAT_VECTORS;
    if (!mk_has_decoder(w->format) || !mk_has_decoder(last->format))
        return rows >= LEAST_SHARED_ROWS;
    if (product->quantize_tokens && looks_up_nibbles(product) &&
        rows <= MK_MOST_INTEGER_ROWS * parts_of_weight(w))
        return false;
    if (!w->by_outputs) return rows >= MK_LEAST_TILE_ROWS;
    return rows >= (w->format == MK_FORMAT_BF16 ? MK_LEAST_PLAIN_LEFT_ROWS : MK_LEAST_LEFT_ROWS);
}

/* Stores a tile of tokens as the left operand, or transposed as the right one. */
MK_INLINE void pack_tile(bool is_left, bool for_nibbles, vf square[MK_TILE], int64_t count,
                         char *target) {
    if (is_left) {
        MK_UNROLL for (int i = 0; i < MK_TILE; i++) {
            if (i < count) vf_store(MK_F32, target, i * MK_LANES, square[i]);
        }
        return;
    }
    if (for_nibbles) {
        MK_UNROLL for (int i = 0; i < MK_TILE; i++) square[i] =
            vf_from_bits(vu_in_nibble_order(vf_bits(square[i])));
    }
    vf_transpose(square);
    /* Short rows are overwritten in part by the next. */
    MK_UNROLL for (int i = 0; i < MK_TILE; i++) vf_store(MK_F32, target, i * count, square[i]);
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const mk_weights *w = &product->weights;
    const bool is_left = w->by_outputs, for_nibbles = looks_up_nibbles(product);
    const int64_t step = tokens_of(w, packed, count).step, bytes = 2 * (int64_t)w->inputs;
    for (int32_t row = 0; row < count; row += MK_TILE) {
        const char *sources[MK_TILE]; /* spare ones repeat the last */
        for (int i = 0; i < MK_TILE; i++) sources[i] = rows[mk_min(row + i, count - 1)];
        for (int64_t at = 0; at < bytes; at += MK_TILE_BYTES, packed += step) {
            vf square[MK_TILE], ends[MK_TILE];
            const bool is_whole = at + MK_TILE_BYTES <= bytes;
            for (int i = 0; !is_whole && i < MK_TILE; i++) {
                ends[i] = vf_set(0);
                memcpy(&ends[i], sources[i] + at, (size_t)(bytes - at));
            }
            MK_UNROLL for (int i = 0; i < MK_TILE; i++) square[i] =
                is_whole ? vf_load(MK_F32, sources[i] + at, 0) : ends[i];
            for (int i = 0; i < MK_TILE; i++)
                mk_prefetch(packed, (4 * MK_TILE + i) * MK_TILE_BYTES);
            pack_tile(is_left, for_nibbles, square, step / MK_TILE_BYTES, packed);
        }
    }
}

static void multiply(const mk_panel *panel) {
    mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    if (lines.to_bf16 == MK_FROM_NIBBLES && !looks_up_nibbles(panel->product))
        lines.to_bf16 = MK_FROM_FLOAT32;
    lines.knows_plain_zero = lines.to_bf16 == MK_FROM_NIBBLES && !panel->weights->by_outputs;
    mk_tile_setting callers;
    mk_begin_tiles(&callers);
    if (panel->weights->by_outputs) {
        MK_TILES(mk_multiply_windows)(panel, &lines, parts_of_weight(panel->weights));
    } else {
        MK_TILES(mk_multiply_bands)(panel, &lines, parts_of_weight(panel->weights));
    }
    mk_end_tiles(&callers);
}

const mk_microkernel MK_TILES(mk_bf16) = {MK_TILE, LONGEST_RUN, takes,
                                          pack,    multiply,    MK_TILES(mk_sum_outer_products)};
