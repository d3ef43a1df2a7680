/* The microkernel of fused multiply-adds for weights whose inputs are contiguous. Each sum is a
 * vector of partial sums along the inputs, and its lanes are added at the end.
 *
 *     short runs   STREAMS outputs by up to SHORT_RUN rows, decoded in registers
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
enum { STREAMS = 4, SHORT_RUN = 2, BAND = 2 * TILE_OUTPUTS, CHUNK = 512 };
enum { CHUNK_VECTORS = CHUNK / MK_LANES };
_Static_assert(MK_RUN_ROWS % TILE_ROWS == 0, "a run cut in whole steps is within the limit");

static bool takes(const mk_product *product, int32_t rows) {
    (void)rows;
    return !product->weights.by_outputs;
}

static void pack(const mk_weights *w, mk_type type, const char *const *rows, int32_t count,
                 char *packed) {
    MK_SIMD(mk_widen_rows)(type, rows, count, w->inputs, mk_splits_pairs(w->format), packed);
}

MK_INLINE const vf *packed_row(const mk_panel *p, int64_t row) {
    return (const vf *)(p->packed + row * mk_packed_row_bytes(p->weights->inputs));
}

MK_INLINE void add_step(int count, const vf *weights, const vf *const *rows, int64_t vector,
                        vf *sums) {
    MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
        MK_UNROLL for (int r = 0; r < count; r++) {
            sums[r] = vf_fma(weights[v], rows[r][vector + v], sums[r]);
            MK_IN_REGISTER(sums[r]);
        }
    }
}

/* Spare streams repeat the last output. */
MK_INLINE void stream_outputs(mk_format format, int count, const mk_panel *p, const mk_lines *l,
                              int64_t output, int64_t ahead) {
    const vf *rows[SHORT_RUN];
    int64_t lines[STREAMS], at = 0, vector = 0;
    mk_step_scales scales[STREAMS];
    vf sums[STREAMS][SHORT_RUN], step[MK_STEP_VECTORS];
    MK_UNROLL for (int r = 0; r < count; r++) rows[r] = packed_row(p, r);
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        lines[i] = p->first_output + mk_min(output + i, p->outputs - 1);
        scales[i] = (mk_step_scales){0};
        MK_UNROLL for (int r = 0; r < count; r++) sums[i][r] = vf_set(0);
    }
    for (; at + MK_STEP <= l->length; at += MK_STEP, vector += MK_STEP_VECTORS) {
        MK_UNROLL for (int i = 0; i < STREAMS; i++) {
            const char *codes = mk_codes_at(format, l, lines[i], at);
            mk_prefetch(codes, ahead);
            if (mk_begins_group(format, l, at))
                mk_read_scales(format, l, lines[i], at, true, &scales[i]);
            mk_decode_step(format, codes, &scales[i], step);
            add_step(count, step, rows, vector, sums[i]);
        }
    }
    MK_UNROLL for (int i = 0; i < STREAMS; i++) {
        if (at < l->length) {
            const mk_lines copy = *l;
            vf last[MK_STEP_VECTORS];
            MK_SIMD(mk_decode)(&copy, (mk_patch){lines[i], 1, at, MK_STEP}, last, 0);
            add_step(count, last, rows, vector, sums[i]);
        }
        MK_UNROLL for (int r = 0; r < count; r++) mk_sums_row(p, r)[lines[i] - p->first_output] =
            vf_sum_lanes(sums[i][r]) * l->factor;
    }
}

MK_INLINE void multiply_short_run(mk_format format, const mk_panel *p, mk_lines lines) {
    const int64_t ahead = mk_lines_ahead(lines.stride, STREAMS) * lines.stride;
    for (int64_t output = 0; output < p->outputs; output += STREAMS) {
        if (p->rows == 1) {
            stream_outputs(format, 1, p, &lines, output, ahead);
        } else {
            stream_outputs(format, 2, p, &lines, output, ahead);
        }
    }
}

typedef struct {
    vf weights[BAND][CHUNK_VECTORS], sums[MK_RUN_ROWS][BAND];
    int64_t first_vector, vectors; /* the chunk */
    /* The next band is fetched at an even pace, during all of this one's products. */
    const char *next;
    int64_t fetched, pace;
} band;

MK_INLINE void add_tile(int count, const mk_panel *p, band *b, int output, int row) {
    const vf *rows[TILE_ROWS];
    vf sums[TILE_ROWS][TILE_OUTPUTS], weights[TILE_OUTPUTS];
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(p, row + r) + b->first_vector;
        MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) sums[r][i] = b->sums[row + r][output + i];
    }
    const char *next = b->next;
    int64_t fetched = b->fetched;
    for (int64_t pair = 0, end = b->vectors, pace = b->pace; pair < end; pair += 2) {
        mk_prefetch(next, (fetched += pace) >> 8);
        MK_UNROLL for (int v = 0; v < 2; v++) {
            MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) weights[i] =
                b->weights[output + i][pair + v];
            MK_UNROLL for (int r = 0; r < count; r++) {
                vf x = rows[r][pair + v];
                MK_IN_REGISTER(x);
                MK_UNROLL for (int i = 0; i < TILE_OUTPUTS; i++) {
                    sums[r][i] = vf_fma(weights[i], x, sums[r][i]);
                    MK_IN_REGISTER(sums[r][i]);
                }
            }
        }
    }
    b->fetched = fetched;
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
    band b;
    const int64_t length = mk_round_up(l->length, MK_STEP),
                  turns =
                      length / MK_PAIR * (BAND / TILE_OUTPUTS) * mk_ceil_div(p->rows, TILE_ROWS);
    b.pace = mk_ceil_div(BAND * l->stride * 256, turns);
    for (int64_t output = 0; output < p->outputs; output += BAND) {
        const int64_t first_line = p->first_output + output,
                      outputs = mk_min(p->outputs - output, BAND);
        memset(b.sums, 0, (size_t)p->rows * sizeof *b.sums);
        b.next = l->codes;
        b.fetched = (first_line + BAND) * l->stride * 256;
        for (int64_t i = outputs; i % TILE_OUTPUTS; i++) memset(b.weights[i], 0, sizeof *b.weights);
        for (int64_t first = 0; first < length; first += CHUNK) {
            const mk_patch chunk = {first_line, outputs, first, mk_min(length - first, CHUNK)};
            MK_SIMD(mk_decode)(l, chunk, b.weights[0], CHUNK_VECTORS);
            b.first_vector = first / MK_LANES;
            b.vectors = chunk.count / MK_LANES;
            add_chunk(p, &b, outputs);
        }
        for (int row = 0; row < p->rows; row++) {
            for (int64_t i = 0; i < outputs; i++)
                mk_sums_row(p, row)[output + i] = vf_sum_lanes(b.sums[row][i]) * l->factor;
        }
    }
}

static void multiply(const mk_panel *panel) {
    const mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    if (panel->rows > SHORT_RUN) {
        multiply_long_run(panel, &lines);
        return;
    }
#define MULTIPLY(name, ...)                                                                        \
    if (lines.format == (name)) multiply_short_run(name, panel, lines);
    MK_FORMATS(MULTIPLY)
}

const mk_microkernel MK_SIMD(mk_fma_dots) = {TILE_ROWS, takes, pack, multiply};
