/* The microkernel for a few bfloat16 rows, by AVX-512's dot products of pairs along the inputs.
 *
 * A span is 64 bytes of a line. Its codes become exact bfloat16 in whatever order costs least, and
 * the tokens are packed in that order. A lane then holds neighbours of one group, so their scale
 * multiplies the lane's dot:
 *
 *                vectors    inputs of lane i, over all the vectors
 *     bfloat16   1          2i and 2i + 1
 *     FP8        2          4 of the 16 from 16 (i / 4) on
 *     4 bits     4          8i to 8i + 7; vector v has nibble v of each word
 *
 * A line's last span ends with the line. Where it overlaps the one before, the token's are zeros.
 */
#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"
#include "cpu/product/words.h"

enum { SPAN_BYTES = 64, WORDS = 32, MOST_VECTORS = 4, TILE_ROWS = 4, STREAMS = 4 };

MK_INLINE int vectors_of(mk_format format) {
    static const int VECTORS[] = {[MK_AS_STORED] = 1, [MK_FROM_E4M3] = 2, [MK_FROM_NIBBLES] = 4};
    return VECTORS[MK_DECODER[format].to_bf16];
}
MK_INLINE int64_t span_of(mk_format format) { return (int64_t)WORDS * vectors_of(format); }
MK_INLINE int64_t spans_of(const mk_weights *w) {
    return mk_ceil_div(w->inputs, span_of(w->format));
}

static bool takes(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights;
    (void)rows;
    if (product->source.matrix.type != MK_BF16 || w->by_outputs || !vectors_of(w->format) ||
        !mk_has_one_format(product))
        return false;
    if (w->format == MK_FORMAT_BF16) return w->inputs >= WORDS;
    /* An infinite weight would meet the zeros of an overlap, but then the sum is not finite anyway.
     */
    return w->inputs >= span_of(w->format) && w->inputs % MK_LEAST_GROUP == 0;
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const mk_weights *w = &product->weights;
    const int vectors = vectors_of(w->format);
    const int64_t span = span_of(w->format);
    uint16_t *target = (uint16_t *)packed;
    for (int32_t row = 0; row < count; row++) {
        for (int64_t fresh = 0; fresh < w->inputs; fresh += span, target += span) {
            const int64_t repeated = mk_max(fresh + span - w->inputs, 0);
            uint16_t x[MOST_VECTORS * WORDS];
            memset(x, 0, 2 * (size_t)repeated);
            memcpy(x + repeated, rows[row] + 2 * fresh, 2 * (size_t)(span - repeated));
            if (vectors == 1) memcpy(target, x, SPAN_BYTES);
            for (int i = 0; vectors == 2 && i < 8; i++)
                memcpy(target + i % 2 * WORDS + i / 2 * 8, x + 8 * i, 16);
            for (int i = 0; vectors == 4 && i < WORDS; i++) {
                MK_UNROLL for (int v = 0; v < 4; v++) target[v * WORDS + i] = x[4 * i + v];
            }
        }
    }
}

/* STREAMS outputs by some spans. Spare streams repeat the last line. */
typedef struct {
    mk_line_scales scales[STREAMS];
    vf sums[MK_RUN_ROWS][STREAMS];
    mk_patch patch;
    int64_t first_span, end_span, row_vectors;
    mk_fetcher fetcher;
} band;

MK_INLINE vf add_pairs(vf sums, vu a, vu b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

/* The 16 values twice over, so that the bit above a nibble does not matter. */
MK_INLINE vu table_of(mk_format format) {
    const vu twice = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
    const vf values = vf_nibble_values(format) - MK_DECODER[format].nibbles->zero_point;
    return vu_look_up_words(vf_bits(values), twice * 0x00040004 + 0x00030001);
}

MK_INLINE vf of_lanes(const float *values, vi groups) {
    return _mm512_permutexvar_ps((__m512i)groups, vf_load(MK_F32, (const char *)values, 0));
}

MK_INLINE void add_tile(int count, mk_format format, bool has_zero_points, const mk_lines *l,
                        band *b, const vu *x, int row) {
    const int vectors = vectors_of(format);
    const int32_t shift = mk_group_shift(format, l);
    const int64_t span = span_of(format), last = l->length - span, apart = b->row_vectors;
    const vi lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const vu table = vectors == 4 ? table_of(format) : (vu){0};
    const char *lines[STREAMS];
    vf sums[TILE_ROWS][STREAMS];
    mk_fetcher fetcher = b->fetcher;
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        lines[i] = mk_codes_at(format, l, b->patch.first_line + mk_min(i, b->patch.lines - 1), 0);
        MK_UNROLL for (int r = 0; r < count; r++) sums[r][i] = b->sums[row + r][i];
    }
    x += row * apart + b->first_span * vectors;
    for (int64_t s = b->first_span, end = b->end_span; s < end; s++, x += vectors) {
        const int64_t at = mk_min(s * span, last),
                      group = (at >> shift) - (b->patch.first >> shift);
        const vi groups = (lanes * 2 * vectors + (int32_t)(at & ((1 << shift) - 1))) >> shift;
        MK_UNROLL for (int i = 0; i < STREAMS; i++) {
            const vu codes = vu_load_bytes(lines[i] + mk_bytes_of_codes(format, at));
            vu words[MOST_VECTORS] = {codes};
            mk_prefetch((const char *)fetcher.next, i * fetcher.apart);
            if (i == STREAMS - 1) fetcher.next += fetcher.pace;
            if (vectors == 1) {
                MK_UNROLL for (int r = 0; r < count; r++) sums[r][i] =
                    add_pairs(sums[r][i], codes, x[r * apart]);
                continue;
            }
            if (vectors == 2) {
                vu_from_e4m3(codes, words);
            } else {
                MK_UNROLL for (int v = 0; v < vectors; v++) words[v] =
                    vu_look_up_words(table, codes >> 4 * v);
            }
            if (has_zero_points) {
                /* Whole numbers under 256 are exact in bfloat16, and so is their difference. */
                const vf lift = MK_DECODER[format].nibbles->zero_point -
                                of_lanes(b->scales[i].zero_points + group, groups);
                MK_UNROLL for (int v = 0; v < vectors; v++) words[v] =
                    vf_bits(vf_from_bits(words[v] << 16) + lift) >> 16 |
                    vf_bits(vf_from_bits(words[v] & 0xffff0000) + lift);
            }
            const vf scales = of_lanes(b->scales[i].scales + group, groups);
            MK_UNROLL for (int r = 0; r < count; r++) {
                vf dot = vf_set(0);
                MK_UNROLL for (int v = 0; v < vectors; v++) dot =
                    add_pairs(dot, words[v], x[r * apart + v]);
                sums[r][i] = vf_fma(dot, scales, sums[r][i]);
                MK_IN_REGISTER(sums[r][i]);
            }
        }
    }
    b->fetcher = fetcher;
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        MK_UNROLL for (int r = 0; r < count; r++) b->sums[row + r][i] = sums[r][i];
    }
}

/* Inlined, its loops lose registers to the caller's, and take 3 to 20% longer. */
__attribute__((noinline)) static void add_patch(const mk_panel *p, const mk_lines *l, band *b) {
    const vu *x = (const vu *)p->packed;
    if (!mk_repeats_scales(l, p->first_output, b->patch.first_line, STREAMS)) {
        MK_SIMD(mk_read_scales)(l, &b->patch, b->scales);
        for (int64_t i = b->patch.lines; i < STREAMS; i++) b->scales[i] = b->scales[0];
    }
    for (int row = 0, count; row < p->rows; row += count) {
        count = mk_next_tile(p->rows - row, TILE_ROWS);
#define ADD(format, zero_points)                                                                   \
    MK_BY_COUNT(add_tile, count, TILE_ROWS, format, zero_points, l, b, x, row)
#define ADD_NIBBLES(name, ...)                                                                     \
    if (l->format == (name))                                                                       \
        mk_has(name, MK_ZERO_POINTS) && l->zero_points ? ADD(name, true) : ADD(name, false);
        if (l->to_bf16 == MK_AS_STORED) ADD(MK_FORMAT_BF16, false);
        if (l->to_bf16 == MK_FROM_E4M3)
            ADD(MK_FORMAT_FP8_GROUPS, false); /* a tile's line is a group */
        MK_NIBBLE_DECODERS(ADD_NIBBLES)
    }
}

/* Lines are fetched a group ahead. A Xeon reads them a quarter faster from STREAMS pages side by
 * side, and Zen 5 reads them faster in order. */
static void multiply(const mk_panel *p, bool in_order) {
    enum { PAGE = 4096 };
    const mk_lines l = mk_lines_of(p->weights, p->expert);
    const int64_t span = span_of(l.format), spans = spans_of(p->weights),
                  ahead = in_order ? mk_lines_ahead(l.stride, STREAMS)
                                   : STREAMS * mk_ceil_div(PAGE, mk_max(l.stride, 1)),
                  most_spans = l.format == MK_FORMAT_BF16 ? spans : MK_LONGEST_PATCH / span;
    const float factor = mk_global_scale(p->weights, p->expert);
    band b;
    b.row_vectors = spans * vectors_of(l.format);
    b.fetcher =
        mk_fetcher_of((in_order ? STREAMS : 1) * l.stride, spans * mk_ceil_div(p->rows, TILE_ROWS));
    b.fetcher.apart = in_order ? (int64_t)b.fetcher.pace / STREAMS : ahead / STREAMS * l.stride;
    for (int64_t output = 0; output < p->outputs; output += STREAMS) {
        b.patch.first_line = p->first_output + output;
        b.patch.lines = mk_min(p->outputs - output, STREAMS);
        const int64_t done = in_order ? 0 : b.patch.first_line % ahead; /* lines of the group */
        mk_fetch_from(&b.fetcher, l.codes,
                      (b.patch.first_line - done + ahead + done / STREAMS) * l.stride);
        for (int row = 0; row < p->rows; row++) {
            MK_UNROLL for (int i = 0; i < STREAMS; i++) b.sums[row][i] = vf_set(0);
        }
        for (b.first_span = 0; b.first_span < spans; b.first_span = b.end_span) {
            b.end_span = mk_min(b.first_span + most_spans, spans);
            b.patch.first = mk_min(b.first_span * span, l.length - span);
            b.patch.count = mk_min(b.end_span * span, l.length) - b.patch.first;
            add_patch(p, &l, &b);
        }
        for (int row = 0; row < p->rows; row++)
            vf_store_sums(STREAMS, b.sums[row], factor, mk_sums_row(p, row) + output);
    }
}

static void multiply_in_order(const mk_panel *p) { multiply(p, true); }
static void multiply_by_pages(const mk_panel *p) { multiply(p, false); }

const mk_microkernel mk_bf16_dots = {TILE_ROWS, MK_RUN_ROWS, takes, pack, multiply_in_order, NULL};
const mk_microkernel mk_bf16_dots_by_pages = {TILE_ROWS, MK_RUN_ROWS,       takes,
                                              pack,      multiply_by_pages, NULL};
