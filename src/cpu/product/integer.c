/* The microkernel for 4-bit weights and tokens that may be rounded to int8, in blocks of 32 inputs.
 *
 * A lane is a block, so a span of MK_LANES blocks needs no shuffle of scales, and one conversion to
 * float32 for all its 32 products a lane:
 *
 *     words[j], lane i    inputs 8j to 8j + 7 of block i: the even ones in the low nibbles
 *     codes[2j + odd]     the token's bytes for those nibbles
 *
 * A line's last span ends with the line. Where it overlaps the one before, the token's are zeros.
 */
#include "cpu/product/bytes.h"
#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

enum { BLOCK_SHIFT = 5, BLOCK = MK_TOKEN_BLOCK, SPAN = MK_LANES * BLOCK };
_Static_assert(1 << BLOCK_SHIFT == BLOCK, "the shift is a block's");
enum { TILE_ROWS = 6, BAND = 8 };

/* Offsets stay within this. */
enum { LARGEST_OFFSET = 16 };
_Static_assert(BLOCK / 2 * LARGEST_OFFSET * 127 <= INT16_MAX, "AVX2's 16-bit sums fit in the end");

typedef struct {
    vu codes[8];
    vi starts[2];      /* of the dots of each group: what takes the offset out again */
    vf scales, totals; /* the latter are sums of codes, for zero points */
} packed_span;
_Static_assert(2 * sizeof(packed_span) <= SPAN * sizeof(float), "a packed row has room");

MK_INLINE int groups_in_block(mk_format format) {
    return mk_traits(format).group == BLOCK / 2 ? 2 : 1;
}
MK_INLINE int64_t span_start(int64_t span, int64_t inputs) {
    return mk_min(span * SPAN, inputs - SPAN);
}

static bool takes(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights;
    (void)rows;
    const mk_nibble_table *table = MK_DECODER[w->format].nibbles;
    return product->quantize_tokens && table && table->offset <= LARGEST_OFFSET &&
           mk_has_one_format(product) && !w->by_outputs && w->inputs >= SPAN &&
           w->inputs % BLOCK == 0 && (int64_t)groups_in_block(w->format) << w->group_shift >= BLOCK;
}

static void quantize_span(mk_format format, const vf values[BLOCK], packed_span *span) {
    const int32_t offset = MK_DECODER[format].nibbles->offset;
    const int words = MK_BLOCK_WORDS / groups_in_block(format);
    mk_token_blocks blocks;
    mk_round_token_blocks(true, values, &blocks);
    memcpy(span->codes, blocks.codes, sizeof span->codes);
    span->starts[0] = vi_dots_with(offset, blocks.negated, words);
    span->starts[1] = vi_dots_with(offset, blocks.negated + words, MK_BLOCK_WORDS - words);
    span->scales = blocks.scales;
    span->totals = vf_from_ints(vi_finish_dots(vi_dots_with(1, blocks.codes, MK_BLOCK_WORDS)));
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const mk_weights *w = &product->weights;
    packed_span *span = (packed_span *)packed;
    for (int32_t row = 0; row < count; row++) {
        for (int64_t i = 0; i * SPAN < w->inputs; i++) {
            vf values[BLOCK];
            MK_BY_FLOAT_TYPE(mk_read_token_blocks, product->source.matrix.type, rows[row],
                             span_start(i, w->inputs), i * SPAN, w->inputs, values);
            quantize_span(w->format, values, span++);
        }
    }
}

/* Some outputs by some spans, for a tile of rows. */
typedef struct {
    mk_line_scales scales[BAND];
    vf sums[TILE_ROWS][BAND];
    mk_patch patch;
    int64_t first_span, end_span, spans; /* the last is a row's */
    const packed_span *rows;
    int64_t ahead; /* bytes */
} band;

/* Each block's value among those of a patch's groups. */
MK_INLINE vf of_blocks(const float *values, int32_t shift, int64_t first, int64_t at) {
    static const int32_t LANES[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vf groups = vf_load(MK_F32, (const char *)values, (at >> shift) - (first >> shift));
    if (shift == BLOCK_SHIFT) return groups;
    const vi lanes = (vi)vf_bits(vf_load(MK_F32, (const char *)LANES, 0));
    return vf_permute(groups, (lanes * BLOCK + (int32_t)(at & ((1 << shift) - 1))) >> shift);
}

MK_INLINE void add_span(int count, mk_format format, const mk_lines *l, const band *b, int64_t line,
                        int64_t span, vf *sums) {
    const int groups = groups_in_block(format), vectors = 8 / groups;
    const mk_nibble_table *table = MK_DECODER[format].nibbles;
    const int64_t at = span_start(span, l->length), first = b->patch.first;
    const char *codes = mk_codes_at(format, l, b->patch.first_line + line, at);
    const packed_span *x = b->rows + span;
    const mk_line_scales *s = &b->scales[line];
    vf scales[2];
    if (groups == 2) {
        vf_load_pair(MK_F32, (const char *)s->scales, (at - first) >> 4, scales);
        vf_unzip(scales[0], scales[1], &scales[0], &scales[1]);
    } else {
        scales[0] = of_blocks(s->scales, mk_group_shift(format, l), first, at);
    }
    MK_UNROLL for (int byte = 0; byte < SPAN / 2; byte += 64) mk_prefetch(codes + byte, b->ahead);
    vu words[4];
    vu_load_blocks(codes, words);
    MK_UNROLL for (int group = 0; group < groups; group++) {
        vi dots[TILE_ROWS];
        MK_UNROLL for (int r = 0; r < count; r++) dots[r] = x[r * b->spans].starts[group];
        MK_UNROLL for (int i = 0; i < vectors; i++) {
            const int v = 4 * group + i;
            vu weights = words[v / 2] >> v % 2 * 4 & 0x0f0f0f0f;
            if (table->raised) weights = vu_look_up_bytes(table->raised, weights);
            MK_UNROLL for (int r = 0; r < count; r++) {
                dots[r] = vi_add_dots(dots[r], weights, x[r * b->spans].codes[v]);
                MK_IN_REGISTER(dots[r]);
            }
        }
        MK_UNROLL for (int r = 0; r < count; r++) {
            vf dot = vf_from_ints(vi_finish_dots(dots[r]));
            if (mk_has(format, MK_ZERO_POINTS) && l->zero_points)
                dot =
                    vf_fma(table->zero_point - of_blocks(s->zero_points, l->group_shift, first, at),
                           x[r * b->spans].totals, dot);
            sums[r] = vf_fma(dot * x[r * b->spans].scales, scales[group], sums[r]);
        }
    }
}

MK_INLINE void add_band(int count, mk_format format, mk_lines l, band *b) {
    for (int64_t line = 0; line < b->patch.lines; line++) {
        vf sums[TILE_ROWS];
        MK_UNROLL for (int r = 0; r < count; r++) sums[r] =
            b->first_span ? b->sums[r][line] : vf_set(0);
        for (int64_t span = b->first_span; span < b->end_span; span++)
            add_span(count, format, &l, b, line, span, sums);
        MK_UNROLL for (int r = 0; r < count; r++) b->sums[r][line] = sums[r];
    }
}

static void multiply_band(const mk_lines *l, band *b, int count) {
    for (b->first_span = 0; b->first_span < b->spans; b->first_span = b->end_span) {
        b->end_span = mk_min(b->first_span + MK_LONGEST_PATCH / SPAN, b->spans);
        b->patch.first = span_start(b->first_span, l->length);
        b->patch.count = span_start(b->end_span - 1, l->length) + SPAN - b->patch.first;
        MK_SIMD(mk_read_scales)(l, &b->patch, b->scales);
#define ADD(name, ...)                                                                             \
    if (l->format == (name)) MK_BY_COUNT(add_band, count, TILE_ROWS, name, *l, b);
        MK_NIBBLE_DECODERS(ADD)
    }
}

/* A tile of rows stays in L1, and after the first the panel comes from L2. */
static void multiply(const mk_panel *p) {
    const mk_lines lines = mk_lines_of(p->weights, p->expert);
    const float factor = lines.factor * MK_DECODER[lines.format].nibbles->unit;
    band b;
    b.spans = mk_ceil_div(lines.length, SPAN);
    b.ahead = mk_lines_ahead(lines.stride, 1) * lines.stride;
    for (int row = 0, count; row < p->rows; row += count) {
        count = mk_next_tile(p->rows - row, TILE_ROWS);
        b.rows = (const packed_span *)p->packed + row * b.spans;
        for (int64_t output = 0; output < p->outputs; output += BAND) {
            b.patch.first_line = p->first_output + output;
            b.patch.lines = mk_min(p->outputs - output, BAND);
            multiply_band(&lines, &b, count);
            for (int r = 0; r < count; r++) {
                for (int64_t i = b.patch.lines; i < BAND; i++) b.sums[r][i] = vf_set(0);
                vf_store_sums(BAND, b.sums[r], factor, mk_sums_row(p, row + r) + output);
            }
        }
    }
}

const mk_microkernel MK_BYTES(mk_integer) = {TILE_ROWS, MK_RUN_ROWS, takes, pack, multiply, NULL};
