/* The microkernel for long runs of GGUF's types on AMX, if tokens may be rounded. Both they and
 * the weights become bfloat16, which keeps more of a product than int8 tokens do. Sums then stay in
 * their tiles, which integer ones would leave at every scale.
 *
 * While the tiles multiply a patch by the last rows, the next patch takes its place. */
#include "cpu/product/tiles.h"
#include "cpu/product/gguf/patch.h"

_Static_assert((int)MK_BAND == MK_TWO_TILES && (int)MK_TOKEN_BLOCK == MK_TILE_DEPTH,
               "a group of a band is a block's step");

/* For fewer, dots.c is faster. */
enum { LEAST_ROWS = 14 };

static bool takes(const mk_product *product, int32_t rows) {
    return product->quantize_tokens && mk_has_gguf_decoders(product) && !product->batch_invariant &&
           rows >= LEAST_ROWS;
}

/* Group by group, each with all the rows. A tile's spare rows hold what follows. */
MK_INLINE void pack_row(mk_type type, const char *row, int64_t inputs, int64_t count,
                        char *packed) {
    for (int64_t at = 0; at < inputs; at += MK_TILE_DEPTH, packed += count * MK_TILE_BYTES) {
        if (type == MK_BF16) {
            memcpy(packed, row + 2 * at, MK_TILE_BYTES);
            continue;
        }
        vf pair[2];
        vf_unzip(vf_load(type, row, at), vf_load(type, row, at + MK_LANES), &pair[0], &pair[1]);
        vf_store_pair(MK_BF16, packed, 0, pair);
    }
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    for (int64_t row = 0; row < count; row++)
        MK_BY_FLOAT_TYPE(pack_row, product->source.matrix.type, rows[row], product->weights.inputs,
                         count, packed + row * MK_TILE_BYTES);
}

typedef struct {
    vu pairs[MK_PATCH_GROUPS][MK_BAND_VECTORS][MK_TILE];
    mk_code_patch codes;
} band;
MK_FITS_STATE(band);

/* In each lane, the bytes that `mask` has are those of `from` that `places` names. */
MK_INLINE vu vu_move_bytes(vu others, uint64_t mask, vu from, uint32_t places) {
    const vu lanes = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
    return (vu)_mm512_mask_shuffle_epi8((__m512i)others, mask * 0x1111111111111111, (__m512i)from,
                                        (__m512i)(lanes * 0x04040404 + places));
}

/* A code is put in the byte of a float32 that makes it `base` plus the code. Weights are truncated
 * after growing by 3/8 to 3/4 of their last place, which rounds them at no cost. */
MK_INLINE void convert_group(mk_group_kind kind, float zero, const mk_code_group *g, vu *pairs) {
    const float base = kind.is_wide ? 0x1p15F : 0x1p7F, growth = 1 + 0x3p-10F;
    const vu bases = vf_bits(vf_set(base));
    const int words = MK_BLOCK_WORDS / kind.parts;
    MK_UNROLL for (int part = 0; part < kind.parts; part++) {
        /* In 15 bits, so that the offset is exact and zeros stay zeros. */
        const vf scale = vf_from_bits(vf_bits(g->scales[part] * growth) & ~0x1ffU);
        vf offset = scale * -(base + zero);
        if (kind.has_minima) offset = vf_fma(g->minima[part], vf_set(-growth), offset);
        MK_UNROLL for (int j = part * words; j < (part + 1) * words; j++) {
            const vu codes = g->codes[j];
            vu weights[4];
            MK_UNROLL for (int i = 0; i < 4; i++) {
                const int place = kind.is_wide ? 1 : 2;
                const vu raised = i == place
                                      ? (codes & 255U << 8 * i) | bases
                                      : vu_move_bytes(bases, 1U << place, codes, i * MK_EVERY_BYTE);
                weights[i] = vf_bits(vf_fma(vf_from_bits(raised), scale, offset));
            }
            pairs[2 * j] = vu_move_bytes(weights[1], 3, weights[0], 0x0302);
            pairs[2 * j + 1] = vu_move_bytes(weights[3], 3, weights[2], 0x0302);
        }
    }
}

/* The fences keep it between the tiles' instructions, which have read what it replaces. */
MK_INLINE void convert(mk_group_kind kind, float zero, band *b, int64_t g, int v) {
    __asm__ volatile("" : : : "memory");
    convert_group(kind, zero, &b->codes.groups[v][g], b->pairs[g][v]);
    __asm__ volatile("" : : : "memory");
}

/* Multiplies the patch at `now`, and converts the one at `next`. */
MK_INLINE void add_patch(mk_group_kind kind, const mk_walk *now, mk_walk *next, band *b) {
    const mk_panel *p = now->panel;
    const float zero = (float)MK_GGUF[p->weights->format].zero;
    const int64_t rows = p->rows, stride = next->stride, groups = next->groups;
    const bool stays = rows <= MK_TWO_TILES;
    uintptr_t fetched = next->fetched, pace = next->step_pace;
    mk_block block = {
        .sums_stride = p->sums_stride * (int64_t)sizeof(float),
        .left = {NULL, MK_TILE_BYTES, MK_TILE * MK_TILE_BYTES, rows * MK_TILE_BYTES},
        .right = {(const char *)b->pairs, MK_TILE_BYTES, sizeof **b->pairs, sizeof *b->pairs},
        .cols = MK_BAND,
        .steps = now->groups,
        .is_fresh = !now->first_group,
        .follows = stays,
        .is_followed = stays && !mk_ends_band(now),
        .left_passes = true};
    for (int64_t row = 0; block.steps && row < rows; row += MK_TWO_TILES) {
        block.sums = mk_sums_row(p, row) + now->output;
        block.left.data = p->packed + (now->first_group * rows + row) * MK_TILE_BYTES;
        block.rows = mk_min(rows - row, MK_TWO_TILES);
        const int64_t converted = row + MK_TWO_TILES < rows ? 0 : groups;
        mk_begin_block(&block, NULL);
        for (int64_t g = 0; g < block.steps; g++) {
            mk_add_half_step(&block, g, 0, 0);
            if (g < converted) convert(kind, zero, b, g, 1);
            mk_add_half_step(&block, g, 0, 1);
            mk_fetch_band(&fetched, pace, stride);
            if (g < converted) convert(kind, zero, b, g, 0);
        }
        mk_end_block(&block);
    }
    for (int64_t g = block.steps; g < groups; g++) {
        mk_fetch_band(&fetched, pace * (uintptr_t)mk_ceil_div(rows, MK_TWO_TILES), stride);
        for (int v = 0; v < MK_BAND_VECTORS; v++) convert(kind, zero, b, g, v);
    }
}

static void multiply(const mk_panel *p) {
    enum { SHARE = 12 };
    const mk_group_kind kind = mk_kind_of(p->weights->format);
    band *b = p->state;
    mk_walk now, next = mk_begin_walk(p, mk_ceil_div(p->rows, MK_TWO_TILES), SHARE);
    mk_tile_setting callers;
    mk_begin_tiles(&callers);
    do {
        now = next;
        MK_BYTES(mk_decode_next)(&next, &b->codes);
        MK_BY_KIND(add_patch, kind, &now, &next, b);
    } while (next.groups);
    mk_end_tiles(&callers);
    for (int64_t row = 0; now.skipped && row < p->rows; row++) {
        float *sums = mk_sums_row(p, row) + now.output;
        memmove(sums, sums + now.skipped, (size_t)(MK_BAND - now.skipped) * sizeof *sums);
    }
}

const mk_microkernel mk_gguf_tiles_amx = {MK_TILE, MK_LONG_RUN_ROWS, takes, pack, multiply, NULL};
