/* The microkernel of fused multiply-adds for weights whose outputs are contiguous. Lanes are
 * outputs, and each sum takes its inputs in order, as outer products.
 *
 *     short runs   a step of outputs by STREAMS inputs by PASS_ROWS rows, decoded in registers
 *     long runs    WIDTH outputs by DEPTH inputs are decoded into L1, once for all the rows, and
 *                  multiplied in register tiles of up to TILE_VECTORS by TILE_ROWS
 *
 * The ups begin at any output, so a panel is widened to begin with a whole step. */
#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

#ifdef MK_BUILD_AVX2
enum { MOST_SUMS = 12 };
#else
enum { MOST_SUMS = 24 };
#endif
enum { TILE_VECTORS = 4, TILE_ROWS = 6, TILE_WIDTH = TILE_VECTORS * MK_LANES };
enum { STREAMS = 8, PASS_ROWS = 2, MOST_PASSES = 4, WIDTH = 64, DEPTH = 64, WIDEST_WINDOW = 2048 };
_Static_assert(MK_STEP % MK_PAIR == 0 && MK_STEP <= MK_PANEL_SLACK, "tiles fit the sums");

typedef struct {
    void *state;
    const char *packed;
    float *sums;
    int64_t packed_stride, sums_stride;
    int32_t rows;
    int64_t inputs, first, count; /* the last two are outputs */
} task;

static bool takes(const mk_product *product, int32_t rows) {
    (void)rows;
    return product->weights.by_outputs;
}

static void pack(const mk_product *product, const char *const *rows, int32_t count, char *packed) {
    const mk_weights *w = &product->weights;
    MK_SIMD(mk_widen_rows)(product->source.matrix.type, rows, count, w->inputs, false, packed);
}

MK_INLINE const float *packed_row(const task *t, int64_t row) {
    return (const float *)(t->packed + row * t->packed_stride);
}

MK_INLINE vf *sums_at(const task *t, int64_t row, int64_t output) {
    return (vf *)(t->sums + row * t->sums_stride + output);
}

/* The inputs that a short run is multiplied with. */
typedef struct {
    mk_line_scales scales[STREAMS];
    mk_patch patch; /* of whole steps */
} streams;

/* Each stream fetches along its line, and from the panel's edge on, along its next one. */
MK_INLINE int64_t bytes_ahead(mk_format format, const mk_lines *l, const mk_patch *p, int64_t at) {
    const int64_t width = mk_bytes_of_codes(format, p->count),
                  ahead = mk_min(width, 4096 / STREAMS);
    const bool wraps = mk_bytes_of_codes(format, at - p->first) + ahead >= width;
    return wraps ? ahead - width + STREAMS * l->stride : ahead;
}

MK_INLINE void add_step(mk_format format, int count, const task *t, const mk_lines *l,
                        const streams *s, int64_t at, int row) {
    const mk_step_groups groups = mk_groups_at(format, l, s->patch.first, at);
    const char *codes = mk_codes_at(format, l, s->patch.first_line, at);
    const int64_t ahead = bytes_ahead(format, l, &s->patch, at);
    const float *rows[PASS_ROWS];
    vf *targets[PASS_ROWS], sums[PASS_ROWS][MK_STEP_VECTORS];
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(t, row + r) + s->patch.first_line;
        targets[r] = sums_at(t, row + r, at - t->first);
        MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) sums[r][v] = targets[r][v];
    }
    for (int64_t i = 0; i < s->patch.lines; i++, codes += l->stride) {
        const mk_step step = {codes, &s->scales[i], groups};
        mk_unpacked unpacked;
        mk_prefetch_near(codes, ahead);
        mk_unpack_step(format, step, &unpacked);
        MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
            const vf weights = vf_decode(format, step, &unpacked, v);
            MK_UNROLL for (int r = 0; r < count; r++) sums[r][v] =
                vf_fma(weights, vf_set(rows[r][i]), sums[r][v]);
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) targets[r][v] = sums[r][v];
    }
}

MK_INLINE void add_streams(mk_format format, task t, mk_lines l, const streams *s) {
    const int rows = t.rows;
    for (int64_t at = s->patch.first, end = at + s->patch.count; at < end; at += MK_STEP) {
        int row = 0;
        for (; row + PASS_ROWS <= rows; row += PASS_ROWS) add_step(format, 2, &t, &l, s, at, row);
        if (row < rows) add_step(format, 1, &t, &l, s, at, row);
    }
}

static void multiply_short_run(const task *t, const mk_lines *l, int64_t count) {
    streams s;
    for (int64_t input = 0; input < t->inputs; input += STREAMS) {
        s.patch = (mk_patch){input, mk_min(t->inputs - input, STREAMS), t->first, count};
        MK_SIMD(mk_read_scales)(l, &s.patch, s.scales);
#define ADD(name, ...)                                                                             \
    if (l->format == (name)) add_streams(name, *t, *l, &s);
        MK_DECODERS(ADD)
    }
}

typedef struct {
    vf weights[DEPTH][WIDTH / MK_LANES];
    mk_patch patch;
    mk_fetcher fetcher;
} block;
MK_FITS_STATE(block);

MK_INLINE void add_tile(int count, int vectors, const task *t, block *b, int64_t output, int row) {
    const float *rows[TILE_ROWS];
    vf sums[TILE_ROWS][TILE_VECTORS], weights[TILE_VECTORS];
    const int64_t col = b->patch.first - t->first + output;
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(t, row + r) + b->patch.first_line;
        MK_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = sums_at(t, row + r, col)[v];
    }
    const vf *line = b->weights[0] + output / MK_LANES;
    mk_fetcher fetcher = b->fetcher;
    for (int64_t pair = 0, end = b->patch.lines; pair < end; pair += 2) {
        mk_fetch_next_in_window(&fetcher);
        MK_UNROLL for (int i = 0; i < 2; i++, line += WIDTH / MK_LANES) {
            MK_UNROLL for (int v = 0; v < vectors; v++) weights[v] = line[v];
            MK_UNROLL for (int r = 0; r < count; r++) {
                const vf x = vf_set(rows[r][pair + i]);
                MK_UNROLL for (int v = 0; v < vectors; v++)
                    MK_ADD_PRODUCT(sums[r][v], weights[v], x);
            }
        }
    }
    b->fetcher = fetcher;
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < vectors; v++) sums_at(t, row + r, col)[v] = sums[r][v];
    }
}

/* The widest tiles whose sums fit the registers, and then pairs of vectors. */
MK_INLINE void add_tiles(int count, const task *t, block *b, int row) {
    const int64_t wide = count * TILE_VECTORS <= MOST_SUMS ? b->patch.count / TILE_WIDTH : 0;
    for (int64_t i = 0; i < wide; i++) add_tile(count, TILE_VECTORS, t, b, i * TILE_WIDTH, row);
    for (int64_t output = wide * TILE_WIDTH; output < b->patch.count; output += MK_PAIR)
        add_tile(count, 2, t, b, output, row);
}

/* Takes some outputs a window of DEPTH lines at a time, and fetches the next. */
static void multiply_windows(const task *t, const mk_lines *l, int64_t first, int64_t end) {
    block *b = t->state;
    const int64_t tiles = mk_ceil_div(t->rows, TILE_ROWS) *
                          mk_ceil_div(end - first, MOST_SUMS / TILE_ROWS * MK_LANES);
    for (int64_t input = 0; input < t->inputs; input += DEPTH) {
        const mk_patch window = {input, mk_min(t->inputs - input, DEPTH), first, end - first};
        b->fetcher = mk_fetcher_after(l, &window, t->inputs);
        /* A tile fetches once for two lines, and the last step along a line may be short. */
        b->fetcher.pace =
            (uintptr_t)mk_min(mk_ceil_div(2 * (int64_t)b->fetcher.width + 128, tiles), 64);
        /* An odd last line's partner meets a row's zeros, and adding -0 changes no bit. */
        for (int v = 0; window.lines % 2 && v < WIDTH / MK_LANES; v++)
            b->weights[window.lines][v] = vf_set(-0.0F);
        for (int64_t at = first; at < end; at += WIDTH) {
            b->patch = (mk_patch){input, window.lines, at, mk_min(end - at, WIDTH)};
            MK_SIMD(mk_decode)(l, b->patch, b->weights[0], WIDTH / MK_LANES);
            for (int row = 0, count; row < t->rows; row += count) {
                count = mk_next_tile(t->rows - row, TILE_ROWS);
                MK_BY_COUNT(add_tiles, count, TILE_ROWS, t, b, row);
            }
        }
    }
}

/* Takes the outputs from `first` on, in windows that are narrow enough to stay in L2. */
static void multiply_long_run(const task *t, const mk_lines *l, int64_t first) {
    for (int64_t left = t->first + t->count - first, width; left > 0;
         left -= width, first += width) {
        width = mk_min(mk_round_up(left / mk_ceil_div(left, WIDEST_WINDOW), WIDTH), left);
        multiply_windows(t, l, first, first + width);
    }
}

static void multiply(const mk_panel *panel) {
    const mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    const int64_t skipped = panel->first_output % MK_STEP;
    const task t = {.state = panel->state,
                    .packed = panel->packed,
                    .sums = panel->sums,
                    .packed_stride = mk_packed_row_bytes(panel->weights->inputs),
                    .sums_stride = panel->sums_stride,
                    .rows = panel->rows,
                    .inputs = panel->weights->inputs,
                    .first = panel->first_output - skipped,
                    .count = mk_round_up(skipped + panel->outputs, MK_STEP)};
    for (int row = 0; row < t.rows; row++)
        memset(sums_at(&t, row, 0), 0, (size_t)t.count * sizeof(float));
    /* Plain floats cost less to widen again for each pass than to store. */
    int64_t streamed = 0;
    if (mk_has_decoder(lines.format) &&
        t.rows <= PASS_ROWS * (mk_is_packed(lines.format) ? 1 : MOST_PASSES))
        streamed = t.first + t.count > lines.length ? t.count - MK_STEP : t.count;
    if (streamed) multiply_short_run(&t, &lines, streamed);
    multiply_long_run(&t, &lines, t.first + streamed);
    for (int row = 0; row < panel->rows; row++)
        MK_SIMD(mk_finish_sums)(&lines, mk_sums_row(panel, row), skipped, panel->outputs);
}

const mk_microkernel MK_SIMD(mk_fma_outer) = {TILE_ROWS, MK_RUN_ROWS, takes, pack, multiply, NULL};
