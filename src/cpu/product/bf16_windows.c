/* bf16.c's product for weights whose outputs are contiguous. The panel is taken a window of lines
 * at a time, while the next window is fetched, and a window in patches of WIDTH outputs. */
#include "cpu/product/bf16_operands.h"

typedef struct {
    vu patches[2][PATCH];
    const mk_lines *l;
    int parts, turn;
    int64_t first, fetches; /* the first output */
    mk_fetcher fetcher;
} window;
MK_FITS_STATE(window);

/* Multiplies the patch that is ready by all the rows, and decodes the next. */
static void add_wide_patch(const mk_panel *p, window *w, mk_patch ready, mk_patch next) {
    const int32_t rows = p->rows;
    const int64_t parts = w->parts, stride = w->l->stride;
    const mk_operand tokens = tokens_of(p->weights, p->packed, rows);
    const vu *weights = patch_of_turn(w->patches, w->turn);
    w->turn ^= 1;
    vu *target = patch_of_turn(w->patches, w->turn);
    const bool is_early =
        MK_TILES_BEAT_VECTORS && ready.lines && next.lines && only_needs_pairing(w->l, next);
    const char *codes =
        is_early ? mk_codes_at(MK_FORMAT_BF16, w->l, next.first_line, next.first) : NULL;
    mk_block b = {.sums_stride = p->sums_stride * (int64_t)sizeof(float),
                  .cols = MK_TWO_TILES,
                  .steps = mk_ceil_div(ready.lines, MK_STEP),
                  .fetches = w->fetches};
    const int64_t pairs = is_early ? next.lines / 2 : 0,
                  all_steps =
                      b.steps * ready.count / MK_TWO_TILES * mk_ceil_div(rows, MK_TWO_TILES);
    int64_t owed = 0; /* pairs of lines, times all_steps */
    mk_fetcher fetcher = w->fetcher;
    for (int32_t row = 0; b.steps && row < rows; row += MK_TWO_TILES) {
        b.rows = mk_min(rows - row, MK_TWO_TILES);
        b.left = from_tile(tokens, row, ready.first_line);
        for (int64_t col = 0; col < ready.count; col += MK_TWO_TILES) {
            b.sums = mk_sums_row(p, row) + ready.first - w->first + col;
            for (int part = 0; part < parts; part++) {
                b.right = mk_right_operand(weights + part * REST + col / MK_LANES,
                                           parts * REST * MK_TILE_BYTES);
                b.is_fresh = !ready.first_line && !part;
                b.follows = part;
                b.is_followed = part + 1 < parts;
                mk_begin_block(&b, &fetcher);
                for (int64_t step = 0; step < b.steps; step++) {
                    mk_add_step(&b, step, 0, &fetcher);
                    for (owed += pairs; owed > 0;
                         owed -= all_steps, codes += 2 * stride, target += REST)
                        pair_lines(codes, stride, next.count, target);
                }
                mk_end_block(&b);
            }
        }
    }
    w->fetcher = fetcher;
    if (!is_early && next.lines) decode_along_outputs(w->l, next, w->parts, target);
}

/* The ups begin at any output, so a panel is widened to begin with a whole step. */
void MK_TILES(mk_multiply_windows)(const mk_panel *p, const mk_lines *l, int parts) {
    const int64_t inputs = p->weights->inputs, skipped = p->first_output % MK_STEP,
                  first = p->first_output - skipped,
                  count = mk_round_up(skipped + p->outputs, MK_STEP);
    /* Deep windows save moving sums, and shallow ones are read faster. */
    const int64_t depth = parts == 2 || p->rows <= MK_TWO_TILES ? DEPTH / 4 : DEPTH / 2;
    const int64_t blocks = count / MK_TWO_TILES * parts * mk_ceil_div(p->rows, MK_TWO_TILES);
    window *w = p->state;
    w->l = l;
    w->parts = parts;
    w->turn = 0;
    w->first = first;
    w->fetches = mk_ceil_div(MK_STEP * mk_cache_lines(l, first, count), blocks);
    w->fetcher = (mk_fetcher){0};
    for (int32_t row = 0; !inputs && row < p->rows; row++)
        memset(mk_sums_row(p, row), 0, (size_t)count * sizeof(float));
    mk_patch ready = {0};
    for (int64_t input = 0; input < inputs; input += depth) {
        for (int64_t output = 0; output < count; output += WIDTH) {
            const mk_patch next = {input, mk_min(inputs - input, depth), first + output,
                                   mk_min(count - output, WIDTH)};
            add_wide_patch(p, w, ready, next);
            ready = next;
            if (output) continue;
            w->fetcher = mk_fetcher_after(l, &(mk_patch){input, depth, first, count}, inputs);
            w->fetcher.apart = depth / MK_STREAMS * l->stride;
        }
    }
    add_wide_patch(p, w, ready, (mk_patch){0});
    for (int32_t row = 0; row < p->rows; row++)
        MK_SIMD(mk_finish_sums)(l, mk_sums_row(p, row), skipped, p->outputs);
}
