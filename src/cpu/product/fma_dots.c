/* The microkernel of fused multiply-adds for weights whose inputs are contiguous. Each sum is a
 * vector of partial sums along the inputs, and its lanes are added at the end.
 *
 *     short runs   STREAMS outputs by PASS_ROWS rows at a time, decoded in registers
 *     long runs    BAND outputs by CHUNK inputs are decoded into L1, once for all the rows, and
 *                  multiplied in register tiles of TILE_OUTPUTS by TILE_ROWS
 *
 * Both add the same products in the same order. */
#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

#ifdef MK_BUILD_AVX2
enum { TILE_OUTPUTS = 3, TILE_ROWS = 4 };
#else
enum { TILE_OUTPUTS = 4, TILE_ROWS = 6 };
#endif
enum { STREAMS = 4, PASS_ROWS = 2, MOST_PASSES = 4, BAND = 2 * TILE_OUTPUTS, CHUNK = 512 };
enum { CHUNK_VECTORS = CHUNK / MK_LANES, PAGE = 4096 };
enum { BAND_SUMS = 8 }; /* BAND, rounded up to a power of two */
_Static_assert(MK_RUN_ROWS % TILE_ROWS == 0, "a run cut in whole steps is within the limit");

static bool takes(const mk_product *product, int32_t rows) {
    (void)rows;
    return !product->weights.by_outputs;
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const mk_weights *w = &product->weights;
    MK_SIMD(mk_widen_rows)
    (product->source.matrix.type, rows, count, w->inputs, !MK_DECODER[w->format].keeps_order,
     packed);
}

MK_INLINE const vf *packed_row(const mk_panel *p, int64_t row) {
    return (const vf *)(p->packed + row * mk_packed_row_bytes(p->weights->inputs));
}

/* How many cache lines the streams take in a step, if that is no more than one each. */
MK_INLINE int fetches(int64_t step_bytes) {
    return (int)mk_clamp(STREAMS * step_bytes / 64, 1, STREAMS);
}

/* The outputs that a short run is multiplied with, and what is fetched meanwhile. */
typedef struct {
    mk_line_scales scales[STREAMS];
    vf sums[MOST_PASSES * PASS_ROWS][STREAMS];
    mk_patch patch;
    mk_fetcher fetcher;
    int64_t fetches_apart; /* bytes between those of one step */
    bool scales_sums;
} streams;

/* Takes the whole steps of the patch. Spare streams repeat its last line. The streams take turns
 * vector by vector, since a step's chain of dependent instructions would fill the scheduler. */
MK_INLINE void add_streams(mk_format format, int count, const mk_panel *p, mk_lines l, streams *s,
                           int row) {
    const int64_t first = s->patch.first, end = first + s->patch.count / MK_STEP * MK_STEP;
    const int together = mk_code_bits(format) == 4 ? 2 : STREAMS; /* as registers allow */
    const char *lines[STREAMS];
    const vf *rows[PASS_ROWS];
    vf sums[PASS_ROWS][STREAMS];
    mk_fetcher fetcher = s->fetcher;
    const int64_t apart = s->fetches_apart;
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        lines[i] = mk_codes_at(format, &l, s->patch.first_line + mk_min(i, s->patch.lines - 1), 0);
        MK_UNROLL for (int r = 0; r < count; r++) sums[r][i] = s->sums[row + r][i];
    }
    MK_UNROLL for (int r = 0; r < count; r++) rows[r] = packed_row(p, row + r);
    for (int64_t at = first; at < end; at += MK_STEP) {
        const mk_step_groups groups = mk_groups_at(format, &l, first, at);
        const int64_t offset = mk_bytes_of_codes(format, at);
        mk_step steps[STREAMS];
        mk_unpacked unpacked[STREAMS];
        MK_UNROLL for (int i = 0; i < fetches(mk_bytes_of_codes(format, MK_STEP)); i++)
            mk_prefetch_near((const char *)fetcher.next, i * apart);
        fetcher.next += fetcher.pace;
        MK_UNROLL for (int some = 0; some < STREAMS; some += together) {
            MK_UNROLL for (int i = some; i < some + together; i++) {
                steps[i] = (mk_step){lines[i] + offset, &s->scales[i], groups};
                mk_unpack_step(format, steps[i], &unpacked[i]);
            }
            MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
                MK_UNROLL for (int i = some; i < some + together; i++) {
                    const vf weights = vf_decode(format, steps[i], &unpacked[i], v);
                    MK_UNROLL for (int r = 0; r < count; r++) {
                        const vf *x = (const vf *)((const float *)rows[r] + at);
                        sums[r][i] = vf_fma(weights, x[v], sums[r][i]);
                        MK_IN_REGISTER(sums[r][i]);
                    }
                }
            }
        }
    }
    s->fetcher = fetcher;
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        MK_UNROLL for (int r = 0; r < count; r++) s->sums[row + r][i] = sums[r][i];
    }
}

/* The same for FP8 in long groups, whose scale multiplies each block's sum and not each weight. */
MK_INLINE void add_fp8_streams(int count, const mk_panel *p, mk_lines l, streams *s, int row) {
    const int64_t first = s->patch.first, end = first + s->patch.count / MK_STEP * MK_STEP;
    const char *lines[STREAMS];
    const float *rows[PASS_ROWS];
    mk_fetcher fetcher = s->fetcher;
    const int64_t apart = s->fetches_apart, wrap = STREAMS * l.stride - end;
    MK_UNROLL for (int i = 0; i < STREAMS; i++) lines[i] =
        mk_codes_at(MK_FORMAT_FP8, &l, s->patch.first_line + mk_min(i, s->patch.lines - 1), 0);
    MK_UNROLL for (int r = 0; r < count; r++) rows[r] = (const float *)packed_row(p, row + r);
    mk_e4m3_watch watch = {0};
    for (int64_t at = first; at < end;) {
        const int64_t group = mk_groups_at(MK_FORMAT_FP8_GROUPS, &l, first, at).of_half[0];
        vf dots[PASS_ROWS][STREAMS] = {0};
        /* Decoding leaves too few instructions in flight to hide L2's latency. */
        const int64_t soon = at + 2 * MK_BLOCK + (at + 2 * MK_BLOCK < end ? 0 : wrap);
        MK_UNROLL for (int i = 0; i < 2 * STREAMS; i++)
            mk_prefetch_near(lines[i / 2], soon + i % 2 * 64);
        for (const int64_t stop = mk_min(at + MK_BLOCK, end); at < stop; at += MK_STEP) {
            mk_e4m3_part parts[STREAMS][2];
            MK_UNROLL for (int i = 1; i < fetches(MK_STEP); i++)
                mk_prefetch((const char *)fetcher.next, i * apart);
            mk_fetch_next(&fetcher);
            MK_UNROLL for (int i = 0; i < STREAMS; i++)
                mk_unpack_finite_e4m3(lines[i] + at, parts[i], &watch);
            MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
                MK_UNROLL for (int i = 0; i < STREAMS; i++) {
                    const vf codes = vf_from_e4m3(parts[i], v);
                    MK_UNROLL for (int r = 0; r < count; r++) {
                        dots[r][i] = vf_fma(codes, ((const vf *)(rows[r] + at))[v], dots[r][i]);
                        MK_IN_REGISTER(dots[r][i]);
                    }
                }
            }
        }
        MK_UNROLL for (int i = 0; i < STREAMS; i++) {
            MK_UNROLL for (int r = 0; r < count; r++) s->sums[row + r][i] =
                vf_fma(dots[r][i], vf_set(s->scales[i].scales[group]), s->sums[row + r][i]);
        }
    }
    s->fetcher = fetcher;
    for (int i = 0; mk_saw_nan(&watch) && i < STREAMS; i++) {
        const size_t bytes = (size_t)(end - first);
        if (!memchr(lines[i] + first, 0x7f, bytes) && !memchr(lines[i] + first, 0xff, bytes))
            continue;
        for (int r = 0; r < count; r++) s->sums[row + r][i] = vf_set(NAN);
    }
}

static void add_patch(const mk_panel *p, const mk_lines *l, streams *s) {
    if (!mk_repeats_scales(l, p->first_output, s->patch.first_line, STREAMS)) {
        MK_SIMD(mk_read_scales)(l, &s->patch, s->scales);
        for (int64_t i = s->patch.lines; i < STREAMS; i++) s->scales[i] = s->scales[0];
    }
    for (int row = 0; row < p->rows; row += PASS_ROWS) {
        if (s->scales_sums) {
            row + 1 < p->rows ? add_fp8_streams(2, p, *l, s, row)
                              : add_fp8_streams(1, p, *l, s, row);
            continue;
        }
#define ADD(name, ...)                                                                             \
    if (l->format == (name))                                                                       \
        row + 1 < p->rows ? add_streams(name, 2, p, *l, s, row)                                    \
                          : add_streams(name, 1, p, *l, s, row);
        MK_DECODERS(ADD)
    }
}

static void add_last_step(const mk_panel *p, const mk_lines *l, streams *s) {
    const int64_t first = l->length - l->length % MK_STEP;
    vf weights[STREAMS][MK_STEP_VECTORS];
    const mk_patch last = {s->patch.first_line, s->patch.lines, first, MK_STEP};
    MK_SIMD(mk_decode)(l, last, weights[0], MK_STEP_VECTORS);
    for (int row = 0; row < p->rows; row++) {
        const vf *x = packed_row(p, row) + first / MK_LANES;
        for (int64_t i = 0; i < last.lines; i++) {
            for (int v = 0; v < MK_STEP_VECTORS; v++)
                s->sums[row][i] = vf_fma(weights[i][v], x[v], s->sums[row][i]);
        }
    }
}

static void multiply_short_run(const mk_panel *p, const mk_lines *l, bool scales_sums) {
    streams s;
    s.scales_sums = scales_sums;
    const int64_t ahead = mk_lines_ahead(l->stride, STREAMS),
                  steps = l->length / MK_STEP * mk_ceil_div(p->rows, PASS_ROWS);
    /* Memory is fastest when it is read in order within each page, and in several pages at once. */
    const int64_t stretch = STREAMS / fetches(mk_bytes_in(l, MK_STEP)) * l->stride;
    const bool in_order = stretch < PAGE;
    s.fetcher = mk_fetcher_of(in_order ? STREAMS * l->stride : stretch, steps);
    s.fetches_apart =
        in_order ? (int64_t)s.fetcher.pace / fetches(mk_bytes_in(l, MK_STEP)) : stretch;
    for (int64_t output = 0; output < p->outputs; output += STREAMS) {
        const int64_t first_line = p->first_output + output,
                      lines = mk_min(p->outputs - output, STREAMS);
        s.patch = (mk_patch){.first_line = first_line, .lines = lines};
        mk_fetch_from(&s.fetcher, l->codes, (first_line + ahead) * l->stride);
        for (int row = 0; row < p->rows; row++) {
            MK_UNROLL for (int i = 0; i < STREAMS; i++) s.sums[row][i] = vf_set(0);
        }
        for (int64_t first = 0; first < l->length; first += MK_LONGEST_PATCH) {
            s.patch.first = first;
            s.patch.count = mk_min(l->length - first, MK_LONGEST_PATCH);
            add_patch(p, l, &s);
        }
        if (l->length % MK_STEP) add_last_step(p, l, &s);
        for (int row = 0; row < p->rows; row++)
            vf_store_sums(STREAMS, s.sums[row], l->factor, mk_sums_row(p, row) + output);
    }
}

typedef struct {
    vf weights[BAND][CHUNK_VECTORS], sums[MK_RUN_ROWS][BAND_SUMS];
    int64_t first_vector, vectors; /* the chunk */
    mk_fetcher fetcher;
} band;
MK_FITS_STATE(band);

MK_INLINE void add_tile(int count, const mk_panel *p, band *b, int output, int row) {
    const vf *rows[TILE_ROWS];
    vf sums[TILE_ROWS][TILE_OUTPUTS], weights[TILE_OUTPUTS];
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(p, row + r) + b->first_vector;
        MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) sums[r][i] = vf_set(0);
    }
    if (b->first_vector) {
        MK_UNROLL for (int r = 0; r < count; r++) {
            MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) sums[r][i] =
                b->sums[row + r][output + i];
        }
    }
    mk_fetcher fetcher = b->fetcher;
    for (int64_t pair = 0, end = b->vectors; pair < end; pair += 2) {
        mk_fetch_next(&fetcher);
        MK_UNROLL for (int v = 0; v < 2; v++) {
            MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) weights[i] =
                b->weights[output + i][pair + v];
            MK_UNROLL for (int r = 0; r < count; r++) {
                const vf x = rows[r][pair + v];
                MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++)
                    MK_ADD_PRODUCT(sums[r][i], weights[i], x);
            }
        }
    }
    b->fetcher = fetcher;
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) b->sums[row + r][output + i] = sums[r][i];
    }
}

static void add_chunk(const mk_panel *p, band *b, int64_t outputs) {
    for (int row = 0, count; row < p->rows; row += count) {
        count = mk_next_tile(p->rows - row, TILE_ROWS);
        for (int output = 0; output < outputs; output += TILE_OUTPUTS)
            MK_BY_COUNT(add_tile, count, TILE_ROWS, p, b, output, row);
    }
}

static void multiply_long_run(const mk_panel *p, const mk_lines *l) {
    band *b = p->state;
    const int64_t length = mk_round_up(l->length, MK_STEP),
                  turns =
                      length / MK_PAIR * (BAND / TILE_OUTPUTS) * mk_ceil_div(p->rows, TILE_ROWS);
    memset(b->sums, 0, (size_t)p->rows * sizeof *b->sums); /* for the spare outputs */
    b->fetcher = mk_fetcher_of(BAND * l->stride, turns);
    for (int64_t output = 0; output < p->outputs; output += BAND) {
        const int64_t first_line = p->first_output + output,
                      outputs = mk_min(p->outputs - output, BAND);
        mk_fetch_from(&b->fetcher, l->codes, (first_line + BAND) * l->stride);
        for (int64_t i = outputs; i % TILE_OUTPUTS; i++)
            memset(b->weights[i], 0, sizeof *b->weights);
        for (int64_t first = 0; first < length; first += CHUNK) {
            const mk_patch chunk = {first_line, outputs, first, mk_min(length - first, CHUNK)};
            MK_SIMD(mk_decode)(l, chunk, b->weights[0], CHUNK_VECTORS);
            b->first_vector = first / MK_LANES;
            b->vectors = chunk.count / MK_LANES;
            add_chunk(p, b, outputs);
        }
        for (int row = 0; row < p->rows; row++)
            vf_store_sums(BAND_SUMS, b->sums[row], l->factor, mk_sums_row(p, row) + output);
    }
}

static void multiply(const mk_panel *panel) {
    mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    lines.ahead = BAND * lines.stride;
    /* Plain floats cost less to widen again for each pass than to store. */
    if (mk_has_decoder(lines.format) &&
        panel->rows <= PASS_ROWS * (mk_is_packed(lines.format) ? 1 : MOST_PASSES)) {
        multiply_short_run(panel, &lines, false);
    } else {
        multiply_long_run(panel, &lines);
    }
}

const mk_microkernel MK_SIMD(mk_fma_dots) = {TILE_ROWS, MK_RUN_ROWS, takes, pack, multiply, NULL};

/* Scaling sums is faster, but its bits are not those of a long run. */
static bool takes_fp8(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights;
    return mk_has_one_format(product) && mk_has_long_fp8_groups(w) && rows <= PASS_ROWS &&
           !product->batch_invariant;
}

static void multiply_fp8(const mk_panel *panel) {
    const mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    multiply_short_run(panel, &lines, true);
}

const mk_microkernel MK_SIMD(mk_fma_fp8) = {PASS_ROWS, PASS_ROWS,    takes_fp8,
                                            pack,      multiply_fp8, NULL};
