/* The microkernel for GGUF's types and tokens that may be rounded to int8. A patch is decoded to
 * bytes once, and then meets all the rows, four inputs of a token at a time. */
#include "cpu/product/gguf/patch.h"

enum { TILE_ROWS = MK_LANES == 16 ? 8 : 4 };

/* A run is packed group by group, each with all the rows. */
enum { WORDS = sizeof(mk_token_group) / sizeof(int32_t) };
_Static_assert(WORDS % MK_LANES == 0, "a group is whole vectors");
_Static_assert(sizeof(mk_token_group) <= MK_TOKEN_BLOCK * sizeof(float), "a packed row has room");

static bool takes(const mk_product *product, int32_t rows) {
    (void)rows;
    return product->quantize_tokens && mk_has_gguf_decoders(product);
}

/* The words of a mk_token_group, with a block in each lane. */
static void round_blocks(const mk_product *product, const vf *values, vf words[WORDS]) {
    enum { HALF = MK_BLOCK_WORDS / 2 };
    mk_token_blocks blocks;
    mk_round_token_blocks(false, values, &blocks);
    for (int j = 0; j < MK_BLOCK_WORDS; j++) *words++ = vf_from_bits(blocks.codes[j]);
    for (int matrix = 0; matrix < 2; matrix++) {
        const mk_format format =
            matrix && product->more.data ? product->more.format : product->weights.format;
        const int32_t zero = MK_GGUF[format].zero;
        const vi late = vi_dots_with(zero, blocks.negated + HALF, HALF);
        *words++ = (vf)(mk_kind_of(format).parts == 2
                            ? vi_dots_with(zero, blocks.negated, HALF)
                            : vi_dots_with(zero, blocks.negated, MK_BLOCK_WORDS));
        *words++ = (vf)late;
    }
    const vi early = vi_finish_dots(vi_dots_with(1, blocks.negated, HALF)),
             late = vi_finish_dots(vi_dots_with(1, blocks.negated + HALF, HALF));
    *words++ = blocks.scales;
    *words++ = blocks.scales * vf_from_ints(early + late);
    *words++ = blocks.scales * vf_from_ints(early);
    *words = blocks.scales * vf_from_ints(late);
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const int64_t inputs = product->weights.inputs, groups = inputs / MK_TOKEN_BLOCK;
    for (int32_t row = 0; row < count; row++) {
        for (int64_t first = 0; first < groups; first += MK_LANES) {
            vf values[MK_TOKEN_BLOCK], words[WORDS];
            MK_BY_FLOAT_TYPE(mk_read_token_blocks, product->source.matrix.type, rows[row],
                             first * MK_TOKEN_BLOCK, 0, inputs, values);
            round_blocks(product, values, words);
            mk_token_group *target = (mk_token_group *)packed + first * count + row;
            for (int at = 0; at < WORDS; at += MK_LANES) {
                vf_transpose(words + at);
                for (int64_t i = 0; i < mk_min(groups - first, MK_LANES); i++)
                    vf_store(MK_F32, (char *)(target + i * count), at, words[at + i]);
            }
        }
    }
}

MK_INLINE void add_part(int count, mk_group_kind kind, const mk_code_patch *patch, int64_t g,
                        int part, const mk_token_group *x, int matrix, mk_row_sums *restrict sums) {
    const int words = MK_BLOCK_WORDS / kind.parts;
    vi dots[TILE_ROWS][MK_BAND_VECTORS];
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) dots[r][v] =
            vi_set(x[r].starts[matrix][part]);
    }
    MK_UNROLL for (int j = part * words; j < (part + 1) * words; j++) {
        vu weights[MK_BAND_VECTORS];
        MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) {
            weights[v] = patch->groups[v][g].codes[j];
            MK_IN_REGISTER(weights[v]);
        }
        MK_UNROLL for (int r = 0; r < count; r++) {
            const vu tokens = (vu)vi_set(x[r].codes[j]);
            MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) {
                dots[r][v] = vi_add_codes(kind, dots[r][v], weights[v], tokens);
                MK_IN_REGISTER(dots[r][v]);
            }
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < MK_BAND_VECTORS; v++) sums[r][v] =
            vf_add_part(kind, sums[r][v], dots[r][v], &patch->groups[v][g], x + r, part);
    }
}

MK_INLINE void add_tile(int count, mk_group_kind kind, mk_walk *walk, const mk_code_patch *patch,
                        int row, mk_row_sums *restrict sums) {
    const mk_panel *p = walk->panel;
    const int64_t rows = p->rows, groups = walk->groups, stride = walk->stride;
    const int matrix = mk_matrix_of(p);
    const mk_token_group *x = (const mk_token_group *)p->packed + walk->first_group * rows + row;
    uintptr_t fetched = walk->fetched, pace = walk->step_pace;
    for (int64_t g = 0; g < groups; g++, x += rows) {
        mk_fetch_band(&fetched, pace, stride);
        MK_UNROLL for (int part = 0; part < kind.parts; part++)
            add_part(count, kind, patch, g, part, x, matrix, sums);
    }
    walk->fetched = fetched;
}

MK_INLINE void add_tiles(mk_group_kind kind, mk_walk *walk, mk_band *b) {
    for (int row = 0, rows = walk->panel->rows, count; row < rows; row += count) {
        count = mk_next_tile(rows - row, TILE_ROWS);
        MK_BY_COUNT(add_tile, count, TILE_ROWS, kind, walk, &b->patch, row, b->sums + row);
    }
}

static void add_patch(mk_walk *walk, mk_band *b) {
    const mk_group_kind kind = mk_kind_of(walk->panel->weights->format);
    MK_BY_KIND(add_tiles, kind, walk, b);
}

static void multiply(const mk_panel *p) {
    enum { DECODING_IN_ROWS = 4 }; /* about what it costs */
    if (p->rows == 1) {
        MK_BYTES(mk_multiply_row)(p);
        return;
    }
    int tiles = 1;
    for (int left = p->rows; (left -= mk_next_tile(left, TILE_ROWS));) tiles++;
    const int64_t share = 16 * p->rows / (p->rows + DECODING_IN_ROWS);
    MK_BYTES(mk_multiply_by_patches)(mk_begin_walk(p, tiles, share), add_patch);
}

const mk_microkernel MK_BYTES(mk_gguf_dots) = {TILE_ROWS, MK_BAND_ROWS, takes,
                                               pack,      multiply,     NULL};
