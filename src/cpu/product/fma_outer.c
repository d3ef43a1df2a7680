/* The microkernel of fused multiply-adds for weights whose outputs are contiguous. Lanes are
 * outputs, and each sum takes its inputs in order, as outer products.
 *
 *     short runs   a step of outputs by STREAMS inputs by up to SHORT_RUN rows, decoded in
 * registers long runs    WIDTH outputs by DEPTH inputs are decoded into L1, once for all the rows,
 * and multiplied in register tiles of TILE_VECTORS by TILE_ROWS
 *
 * The ups begin at any output, so a panel is widened to begin with a whole step. */
#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

enum { TILE_VECTORS = MK_LANES == 4 ? 4 : 2, TILE_ROWS = 6, TILE_WIDTH = TILE_VECTORS * MK_LANES };
enum { STREAMS = 8, SHORT_RUN = 2, WIDTH = 64, DEPTH = 64 };
_Static_assert(MK_STEP % TILE_WIDTH == 0 && MK_STEP <= MK_PANEL_SLACK, "tiles fit the sums");
_Static_assert(MK_BLOCK % STREAMS == 0, "the streams are in one tile of FP8");

typedef struct {
    const mk_panel *panel;
    int64_t inputs, first, count; /* the last two are outputs */
} task;

static bool takes(const mk_product *product, int32_t rows) {
    (void)rows;
    return product->weights.by_outputs;
}

static void pack(const mk_weights *w, mk_type type, const char *const *rows, int32_t count,
                 char *packed) {
    MK_SIMD(mk_widen_rows)(type, rows, count, w->inputs, false, packed);
}

MK_INLINE const float *packed_row(const task *t, int64_t row) {
    return (const float *)(t->panel->packed + row * mk_packed_row_bytes(t->inputs));
}

MK_INLINE vf *sums_at(const task *t, int64_t row, int64_t output) {
    return (vf *)(mk_sums_row(t->panel, row) + output);
}

/* Takes whole steps only, of STREAMS inputs from `input` on. */
MK_INLINE void stream_inputs(mk_format format, int count, const task *t, const mk_lines *l,
                             int64_t input, int64_t ahead) {
    const float *rows[SHORT_RUN];
    vf *targets[SHORT_RUN], sums[SHORT_RUN][MK_STEP_VECTORS], step[MK_STEP_VECTORS];
    mk_step_scales scales = {0};
    const int64_t depth = mk_min(t->inputs - input, STREAMS), first = t->first;
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(t, r) + input;
        targets[r] = sums_at(t, r, 0);
    }
    for (int64_t at = first, end = first + t->count; at < end; at += MK_STEP) {
        MK_UNROLL for (int r = 0; r < count; r++) {
            MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) sums[r][v] = targets[r][v];
        }
        if (!mk_has_groups(format) && (at == first || mk_begins_group(format, l, at)))
            mk_read_scales(format, l, input, at, true, &scales);
        const char *codes = mk_codes_at(format, l, input, at);
        for (int64_t i = 0; i < depth; i++, codes += l->stride) {
            mk_prefetch(codes, ahead);
            if (mk_has_groups(format)) mk_read_scales(format, l, input + i, at, true, &scales);
            mk_decode_step(format, codes, &scales, step);
            MK_UNROLL for (int r = 0; r < count; r++) {
                MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) sums[r][v] =
                    vf_fma(step[v], vf_set(rows[r][i]), sums[r][v]);
            }
        }
        MK_UNROLL for (int r = 0; r < count; r++) {
            MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) targets[r][v] = sums[r][v];
            targets[r] += MK_STEP_VECTORS;
        }
    }
}

MK_INLINE void multiply_short_run(mk_format format, const task *t, mk_lines lines) {
    const int64_t ahead = mk_lines_ahead(mk_code_bytes(format, t->count), STREAMS) * lines.stride;
    for (int64_t input = 0; input < t->inputs; input += STREAMS) {
        if (t->panel->rows == 1) {
            stream_inputs(format, 1, t, &lines, input, ahead);
        } else {
            stream_inputs(format, 2, t, &lines, input, ahead);
        }
    }
}

typedef struct {
    vf weights[DEPTH][WIDTH / MK_LANES];
    mk_patch patch;
    /* Each tile fetches one cache line of each line of the next patch. */
    const char *codes;
    int64_t ahead, stride;
} block;

MK_INLINE void add_tile(int count, const task *t, const block *b, int64_t output, int row) {
    const float *rows[TILE_ROWS];
    vf sums[TILE_ROWS][TILE_VECTORS], weights[TILE_VECTORS], *targets[TILE_ROWS];
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(t, row + r) + b->patch.first_line;
        targets[r] = sums_at(t, row + r, b->patch.first - t->first + output);
        MK_UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = targets[r][v];
    }
    const vf *line = b->weights[0] + output / MK_LANES;
    for (int64_t i = 0, ahead = b->ahead; i < b->patch.lines; i++, ahead += b->stride) {
        mk_prefetch(b->codes, ahead);
        MK_UNROLL for (int v = 0; v < TILE_VECTORS; v++) weights[v] = line[v];
        line += WIDTH / MK_LANES;
        MK_UNROLL for (int r = 0; r < count; r++) {
            const vf x = vf_set(rows[r][i]);
            MK_UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] =
                vf_fma(weights[v], x, sums[r][v]);
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        MK_UNROLL for (int v = 0; v < TILE_VECTORS; v++) targets[r][v] = sums[r][v];
    }
}

static void add_block(const task *t, const mk_lines *l, block *b) {
    const int64_t bytes = mk_code_bytes(l->format, b->patch.count);
    int64_t fetched = 0;
    b->codes = mk_codes_at(l->format, l, b->patch.first_line, b->patch.first);
    for (int row = 0, count; row < t->panel->rows; row += count) {
        count = mk_next_tile(t->panel->rows - row, TILE_ROWS);
        for (int64_t output = 0; output < b->patch.count; output += TILE_WIDTH, fetched += 64) {
            const bool fetches = fetched < bytes + 64;
            b->ahead = fetches ? DEPTH * l->stride + mk_min(fetched, bytes - 1) : 0;
            b->stride = fetches ? l->stride : 0;
            MK_BY_COUNT(add_tile, count, TILE_ROWS, t, b, output, row);
        }
    }
}

/* Takes the outputs from `first` on. */
static void multiply_long_run(const task *t, const mk_lines *l, int64_t first) {
    block b;
    const int64_t end = t->first + t->count;
    for (int64_t input = 0; first < end && input < t->inputs; input += DEPTH) {
        for (int64_t at = first; at < end; at += WIDTH) {
            b.patch =
                (mk_patch){input, mk_min(t->inputs - input, DEPTH), at, mk_min(end - at, WIDTH)};
            MK_SIMD(mk_decode)(l, b.patch, b.weights[0], WIDTH / MK_LANES);
            add_block(t, l, &b);
        }
    }
}

static void multiply(const mk_panel *panel) {
    const mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    const int64_t skipped = panel->first_output % MK_STEP;
    const task all = {panel, panel->weights->inputs, panel->first_output - skipped,
                      mk_round_up(skipped + panel->outputs, MK_STEP)};
    for (int row = 0; row < panel->rows; row++)
        memset(mk_sums_row(panel, row), 0, (size_t)all.count * sizeof(float));
    task streamed = all;
    if (all.first + all.count > lines.length) streamed.count -= MK_STEP;
    if (panel->rows > SHORT_RUN) streamed.count = 0;
#define MULTIPLY(name, ...)                                                                        \
    if (streamed.count && lines.format == (name)) multiply_short_run(name, &streamed, lines);
    MK_FORMATS(MULTIPLY)
    multiply_long_run(&all, &lines, all.first + streamed.count);
    for (int row = 0; row < panel->rows; row++)
        MK_SIMD(mk_finish_sums)(&lines, mk_sums_row(panel, row), skipped, panel->outputs);
}

const mk_microkernel MK_SIMD(mk_fma_outer) = {TILE_ROWS, takes, pack, multiply};
