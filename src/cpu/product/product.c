/* The grouped product's driver. Each expert's rows are cut into runs, and a batch of runs is
 * gathered and packed into the scratch. Then a task takes one tile: a run by some of the result's
 * columns, from the microkernel's sums to the epilogue. */
#include "cpu/product/decode.h"
#include "cpu/product/epilogue.h"
#include "cpu/product/groups.h"
#include "cpu/product/microkernel.h"

/* An odd number of cache lines between rows of sums keeps them out of each other's cache sets. */
enum { BATCH_RUNS = 512, USUAL_TILE = 128, SUMS_GAP = MK_PANEL_SLACK + 16 };
/* Weights whose outputs are contiguous take tiles as wide as this many sums allow, as memory gives
 * whole lines fastest. Past WIDE_TILE, they must leave enough tiles to share among threads. */
enum { MOST_SUMS = 32 * (2048 + SUMS_GAP), WIDE_TILE = 512, ENOUGH_TILES = 32, LEAST_SHARE = 256 };
/* A run of up to this many rows takes about as long as reading its weights, if they are floats. */
enum { SHORT_RUN = 6 };
_Static_assert(MK_PANEL_STEP % MK_DOT_COLUMNS == 0, "a tile holds whole parts of the dots");
_Static_assert(MK_LONG_RUN_ROWS *(USUAL_TILE + SUMS_GAP) <= MOST_SUMS, "a usual tile fits");

typedef struct {
    char state[MK_STATE_BYTES];
    float sums[MOST_SUMS];
} scratchpad;
MK_FITS_SCRATCHPAD(scratchpad);
_Static_assert(MK_STATE_BYTES % 64 == 0, "the sums are aligned");
MK_FITS_STATE(float[2 * MK_WIDEST_TILE]);

typedef struct {
    int32_t expert, first;
    int16_t count;
    int16_t rows_before;  /* in the batch */
    int16_t runs_before;  /* in its turn */
    int16_t runs_in_turn; /* set for the first of them */
    const mk_microkernel *microkernel;
} run;
_Static_assert(MK_BATCH_ROWS <= INT16_MAX, "counts are short, as a batch lies on the stack");

typedef struct {
    const mk_product *product;
    int64_t packed_row;  /* bytes for one matrix's inputs */
    int32_t input_parts; /* 2 if `more` holds further inputs */
    bool has_ups;
    int32_t sums_parts;             /* 2 with ups or `more` */
    int32_t cols, tile_cols, tiles; /* the last is for each run */
    int32_t run_count, rows;
    int32_t sums_rows; /* enough for any run */
    run runs[BATCH_RUNS];
} batch;

static char *packed_run(const batch *b, const run *r, int part) {
    return b->product->groups->scratch +
           (r->rows_before * b->input_parts + part * r->count) * b->packed_row;
}

static void pack_runs(int64_t begin, int64_t end, void *argument) {
    const batch *b = argument;
    const mk_product *p = b->product;
    const mk_type type = p->source.matrix.type;
    const char *rows[MK_LONG_RUN_ROWS];
    for (const run *r = b->runs + begin; r < b->runs + end; r++) {
        if (r > b->runs && r->rows_before == r[-1].rows_before) continue;
        for (int part = 0; part < b->input_parts; part++) {
            for (int32_t i = 0; i < r->count; i++)
                rows[i] = mk_source_row(p->groups, &p->source, r->first + i) +
                          part * mk_size(type) * p->weights.inputs;
            r->microkernel->pack(p, rows, r->count, packed_run(b, r, part));
        }
    }
}

static void multiply_tile(const batch *b, const run *r, const mk_tile *tile) {
    const mk_product *p = b->product;
    const int32_t spread = b->has_ups && p->recipe.interleaved ? 2 : 1;
    mk_panel panel = {.state = tile->state,
                      .product = p,
                      .weights = &p->weights,
                      .expert = r->expert,
                      .first_output = spread * tile->first_col,
                      .outputs = spread * tile->cols,
                      .rows = r->count,
                      .packed = packed_run(b, r, 0),
                      .sums = tile->sums,
                      .sums_stride = tile->stride};
    /* If the tile has all the gates, the ups follow them in memory. */
    const bool is_joined = b->has_ups && spread == 1 && !p->more.data && tile->cols == b->cols &&
                           tile->second == b->cols;
    if (is_joined) panel.outputs *= 2;
    r->microkernel->multiply(&panel);
    if (is_joined) return;
    if (p->more.data) {
        panel.weights = &p->more;
        panel.packed = packed_run(b, r, b->input_parts - 1);
    } else if (b->has_ups && spread == 1) {
        panel.first_output += b->cols;
    } else {
        return;
    }
    panel.sums += tile->second;
    r->microkernel->multiply(&panel);
}

static int64_t sums_stride(const batch *b) { return b->sums_parts * b->tile_cols + SUMS_GAP; }

/* `width` is a multiple of MK_PANEL_STEP, and may reach past the last column. */
static void run_tile(const batch *b, const run *r, int64_t first_col, int64_t width,
                     scratchpad *pad) {
    const mk_tile tile = {.expert = r->expert,
                          .first_row = r->first,
                          .rows = r->count,
                          .first_col = (int32_t)first_col,
                          .cols = (int32_t)mk_min(b->cols - first_col, width),
                          .sums = pad->sums,
                          .stride = sums_stride(b),
                          .second = width,
                          .state = pad->state};
    multiply_tile(b, r, &tile);
    MK_SIMD(mk_cpu_epilogue)(b->product, &tile);
}

static void run_tiles(int64_t begin, int64_t end, const void *argument, void *pad) {
    const batch *b = argument;
    for (int64_t index = begin; index < end; index++) {
        /* An expert's runs take each tile in turn, so all but the first find its weights in L2. */
        const run *first = &b->runs[index / b->tiles];
        first -= first->runs_before;
        const int64_t turn = index - (first - b->runs) * b->tiles;
        const run *r = first + turn % first->runs_in_turn;
        run_tile(b, r, turn / first->runs_in_turn * b->tile_cols, b->tile_cols, pad);
    }
}

/* Takes a range of all the runs' steps of columns, in as few tiles as fit. */
static void run_steps(int64_t begin, int64_t end, const void *argument, void *pad) {
    const batch *b = argument;
    const int64_t of_run = mk_ceil_div(b->cols, MK_PANEL_STEP);
    while (begin < end) {
        const int64_t first = begin % of_run, left = mk_min(end - begin, of_run - first),
                      steps = mk_ceil_div(left, mk_ceil_div(left * MK_PANEL_STEP, b->tile_cols));
        run_tile(b, &b->runs[begin / of_run], first * MK_PANEL_STEP, steps * MK_PANEL_STEP, pad);
        begin += steps;
    }
}

/* A few short runs are not cut beforehand, which would narrow their tiles for threads that may not
 * be there. They cost alike, so no thread need take over another's. */
static bool is_cut_by_threads(const batch *b) {
    const mk_weights *w = &b->product->weights;
    return w->by_outputs && !mk_is_packed(w->format) && b->run_count < ENOUGH_TILES &&
           b->sums_rows <= SHORT_RUN;
}

static int64_t widest_tile(const batch *b) {
    const mk_weights *w = &b->product->weights;
    /* A small dense matrix would otherwise leave threads idle. */
    const bool is_small = (int64_t)b->cols * b->run_count < ENOUGH_TILES * USUAL_TILE;
    if (!w->by_outputs) return is_small ? MK_PANEL_STEP : USUAL_TILE / b->sums_parts;
    /* The scales of a line of gates and ups are read at once. */
    const int64_t most = mk_is_packed(w->format) ? MK_LONGEST_PATCH / 2 : MK_WIDEST_TILE,
                  room = (MOST_SUMS / b->sums_rows - SUMS_GAP) / b->sums_parts,
                  tiles = is_cut_by_threads(b) ? 1 : ENOUGH_TILES,
                  share = mk_clamp((int64_t)b->cols * b->run_count / tiles, WIDE_TILE, most);
    return mk_min(room, share) / MK_PANEL_STEP * MK_PANEL_STEP;
}

static void run_batch(mk_call *call, batch *b) {
    if (!b->run_count) return;
    const int64_t even_share = mk_ceil_div(b->cols, mk_ceil_div(b->cols, widest_tile(b))),
                  run_rows = mk_ceil_div(b->rows, b->run_count),
                  row_bytes = b->input_parts * b->packed_row;
    b->tile_cols = (int32_t)mk_round_up(even_share, MK_PANEL_STEP);
    b->tiles = (int32_t)mk_ceil_div(b->cols, b->tile_cols);
    mk_parallel(call, b->run_count, mk_cost_of_bytes(run_rows * row_bytes), pack_runs, b);
    const int64_t col_bytes = row_bytes / 2 * (1 + run_rows / 4);
    const size_t bytes = MK_STATE_BYTES + (size_t)(b->sums_rows * sums_stride(b)) * sizeof(float);
    if (is_cut_by_threads(b)) {
        mk_parallel_with_scratchpad(call, b->run_count * mk_ceil_div(b->cols, MK_PANEL_STEP),
                                    mk_cost_of_bytes(MK_PANEL_STEP * col_bytes),
                                    LEAST_SHARE / MK_PANEL_STEP, bytes, run_steps, b);
    } else {
        mk_parallel_stealing(call, (int64_t)b->run_count * b->tiles,
                             mk_cost_of_bytes(b->tile_cols * col_bytes), bytes, run_tiles, b);
    }
    b->run_count = b->rows = 0;
    b->sums_rows = 1;
}

static const mk_microkernel *choose_microkernel(const mk_product *product, int32_t rows) {
    const mk_microkernel *const *candidate = mk_cpu_microkernels();
    while (!(*candidate)->takes(product, rows)) candidate++;
    return *candidate;
}

/* Past 4096 inputs, a long run would push the weights out of L2. */
static int32_t longest_run(const mk_product *product, const mk_microkernel *microkernel) {
    return (int32_t)mk_min(microkernel->longest_run,
                           product->weights.inputs > 4096 ? 2 * MK_RUN_ROWS : MK_LONG_RUN_ROWS);
}

/* How many of an expert's runs take a tile of its weights in turn. Packed weights are so small that
 * it is cheaper to read them again than to let the rows leave L2. */
static int64_t longest_turn(const mk_product *product, int32_t length) {
    enum { ROW_BYTES_IN_L2 = 768 << 10 };
    if (!mk_is_packed(product->weights.format)) return INT32_MAX;
    return mk_max(ROW_BYTES_IN_L2 / (2 * (int64_t)length * mk_max(product->weights.inputs, 1)), 1);
}

/* As the experts of a single token do. They then share its packed row. */
static bool repeats_row(const batch *b, const run *r) {
    const mk_product *p = b->product;
    return r > b->runs && r->count == 1 && r[-1].count == 1 &&
           r->microkernel == r[-1].microkernel &&
           mk_source_row(p->groups, &p->source, r->first) ==
               mk_source_row(p->groups, &p->source, r[-1].first);
}

void MK_SIMD(mk_cpu_product)(mk_call *call, const mk_product *product) {
    batch b; /* not cleared as a whole, for the sake of a single token */
    b.product = product;
    b.packed_row = mk_packed_row_bytes(product->weights.inputs);
    b.input_parts = product->epilogue == MK_STORE && product->more.data ? 2 : 1;
    b.has_ups = product->epilogue == MK_ACTIVATE && product->recipe.gated;
    b.sums_parts = b.has_ups || product->more.data ? 2 : 1;
    b.cols = b.has_ups ? (int32_t)product->target.cols : product->weights.outputs;
    b.run_count = b.rows = 0;
    b.sums_rows = 1;
    for (int32_t expert = 0; expert < product->groups->experts; expert++) {
        const mk_group group = mk_group_of(product->groups, expert);
        if (!group.count) continue;
        const mk_microkernel *microkernel = choose_microkernel(product, group.count);
        const int32_t length =
            mk_run_length(group.count, longest_run(product, microkernel), microkernel->row_step);
        for (int64_t done = 0; done < group.count; done += length) {
            const int32_t count = (int32_t)mk_min(group.count - done, length);
            if (b.run_count == BATCH_RUNS || b.rows + count > MK_BATCH_ROWS) run_batch(call, &b);
            const int32_t before =
                done ? (int32_t)mk_min(done / length % longest_turn(product, length), b.run_count)
                     : 0;
            run *r = &b.runs[b.run_count++];
            *r = (run){expert,          group.first + (int32_t)done,
                       (int16_t)count,  (int16_t)b.rows,
                       (int16_t)before, 0,
                       microkernel};
            r[-before].runs_in_turn++;
            if (repeats_row(&b, r)) {
                r->rows_before = r[-1].rows_before;
            } else {
                b.rows += count;
            }
            b.sums_rows = (int32_t)mk_max(b.sums_rows, mk_round_up(count, microkernel->row_step));
        }
    }
    run_batch(call, &b);
}
