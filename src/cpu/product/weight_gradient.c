/* The gradient of the experts' matrices. A line is a contiguous row of the gradient, be that an
 * output's or an input's. A task sums a tile of LINES x COLUMNS over all of one expert's rows, in
 * order: it widens DEPTH rows of both sides, and adds their outer products in register tiles of FEW
 * lines by VECTORS vectors. */
#include "cpu/kernels.h"
#include "cpu/product/epilogue.h"
#include "cpu/product/groups.h"
#include "cpu/product/microkernel.h"

enum { LINES = MK_GRADIENT_LINES, COLUMNS = MK_GRADIENT_COLUMNS, DEPTH = 48, FEW = 6 };
#ifdef MK_BUILD_AVX2
enum { VECTORS = 2 };
#else
enum { VECTORS = 4 };
#endif
enum { STRIP = VECTORS * MK_LANES };
_Static_assert(LINES % FEW == 0 && LINES % MK_LANES == 0 && COLUMNS % STRIP == 0, "whole tiles");

typedef struct {
    const mk_groups *groups;
    const mk_rows *of_lines, *of_columns;
    mk_matrix first_expert; /* [lines, columns] */
    int64_t expert_stride, tiles_down, tiles_across, tiles;
    bool streams;
} job;

typedef struct {
    _Alignas(64) float sums[LINES][COLUMNS];
    _Alignas(64) float of_lines[DEPTH][LINES];
    _Alignas(64) float of_columns[COLUMNS / STRIP][DEPTH][STRIP];
    _Alignas(64) char packed_lines[LINES * MK_GRADIENT_DEPTH * 2];
    int64_t first_line, lines, first_col, cols;
    bool has_same_lines;
} tile;
MK_FITS_SCRATCHPAD(tile);

/* Register tiles are whole, so rows are filled up with zeros. */
MK_INLINE void widen_rows(mk_type type, const job *j, tile *t, int64_t first, int64_t depth,
                          int64_t end) {
    const int64_t size = mk_size(type), lines = t->lines, cols = t->cols;
    for (int64_t r = 0; r < depth; r++) {
        const char *down = mk_source_row(j->groups, j->of_lines, first + r) + t->first_line * size,
                   *across =
                       mk_source_row(j->groups, j->of_columns, first + r) + t->first_col * size;
        for (int64_t i = 0; i < mk_round_up(lines, FEW); i += MK_LANES)
            vf_store(MK_F32, (char *)t->of_lines[r], i, vf_load_some(type, down, i, lines - i));
        for (int64_t i = 0; i < mk_round_up(cols, STRIP); i += MK_LANES)
            vf_store(MK_F32, (char *)t->of_columns[i / STRIP][r], i % STRIP,
                     vf_load_some(type, across, i, cols - i));
        if (first + r + DEPTH >= end) continue;
        /* These rows lie too far apart for the hardware to foresee the next ones. */
        down = mk_source_row(j->groups, j->of_lines, first + r + DEPTH) + t->first_line * size;
        across = mk_source_row(j->groups, j->of_columns, first + r + DEPTH) + t->first_col * size;
        for (int64_t at = 0; at < lines * size; at += 64) __builtin_prefetch(down + at, 0, 2);
        for (int64_t at = 0; at < cols * size; at += 64) __builtin_prefetch(across + at, 0, 2);
    }
}

MK_INLINE void add_outer_products(tile *t, int64_t line, int64_t col, int64_t depth, bool fresh) {
    vf sums[FEW][VECTORS], across[VECTORS];
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        MK_UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] =
            fresh ? vf_set(0) : vf_load(MK_F32, (char *)t->sums[line + i], col + v * MK_LANES);
    }
    for (int64_t r = 0; r < depth; r++) {
        MK_UNROLL for (int v = 0; v < VECTORS; v++) across[v] =
            vf_load(MK_F32, (char *)t->of_columns[col / STRIP][r], v * MK_LANES);
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            const vf down = vf_set(t->of_lines[r][line + i]);
            MK_UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] =
                vf_fma(down, across[v], sums[i][v]);
        }
    }
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        MK_UNROLL for (int v = 0; v < VECTORS; v++)
            vf_store(MK_F32, (char *)t->sums[line + i], col + v * MK_LANES, sums[i][v]);
    }
}

static void sum_rows(const job *j, tile *t, mk_group group) {
    const int64_t end = (int64_t)group.first + group.count;
    if (!group.count) memset(t->sums, 0, (size_t)t->lines * sizeof *t->sums);
    for (int64_t first = group.first; first < end; first += DEPTH) {
        const int64_t depth = mk_min(end - first, DEPTH);
        MK_BY_FLOAT_TYPE(widen_rows, j->of_lines->matrix.type, j, t, first, depth, end);
        for (int64_t col = 0; col < t->cols; col += STRIP) {
            for (int64_t line = 0; line < t->lines; line += FEW)
                add_outer_products(t, line, col, depth, first == group.first);
        }
    }
}

static bool sum_by_microkernel(const job *j, tile *t, mk_group group) {
    const mk_outer_products products = {
        j->groups,    group,   j->of_lines, j->of_columns,   t->first_line,    t->lines,
        t->first_col, t->cols, t->sums,     t->packed_lines, t->has_same_lines};
    for (const mk_microkernel *const *m = mk_cpu_microkernels(); *m; m++) {
        if ((*m)->sum_outer_products && (*m)->sum_outer_products(&products)) return true;
    }
    return false;
}

MK_INLINE void store_tile(mk_type type, const job *j, const tile *t, int64_t expert, bool adds) {
    const int64_t cols = t->cols;
    for (int64_t line = 0; line < t->lines; line++) {
        char *target = mk_row(&j->first_expert, t->first_line + line) + expert * j->expert_stride +
                       t->first_col * mk_size(type);
        _Alignas(64) char rounded[COLUMNS * sizeof(float)];
        char *place = j->streams && !adds ? rounded : target;
        const float *sums = t->sums[line];
        for (int64_t i = adds ? 0 : mk_round_pairs(type, sums, cols, place); i < cols;
             i += MK_LANES) {
            vf sum = vf_load(MK_F32, (const char *)sums, i);
            if (adds) sum += vf_load_some(type, target, i, cols - i);
            vf_store_some(type, place, i, cols - i, sum);
        }
        if (place != target) mk_stream(target, place, cols * mk_size(type));
    }
}

/* Tiles go to threads a few at a time, since neighbours can share their packed lines. */
enum { TOGETHER = 4 };

static void run_tiles(int64_t begin, int64_t end, const void *argument, void *scratchpad) {
    const job *j = argument;
    tile *t = scratchpad;
    for (int64_t index = begin * TOGETHER; index < mk_min(end * TOGETHER, j->tiles); index++) {
        const int64_t tile_row = index / j->tiles_across, expert = tile_row / j->tiles_down;
        const mk_group group = mk_group_of(j->groups, (int32_t)expert);
        if (group.update == MK_LEAVE) continue;
        t->has_same_lines = index > begin * TOGETHER && index % j->tiles_across;
        t->first_line = tile_row % j->tiles_down * LINES;
        t->first_col = index % j->tiles_across * COLUMNS;
        t->lines = mk_min(j->first_expert.rows - t->first_line, LINES);
        t->cols = mk_min(j->first_expert.cols - t->first_col, COLUMNS);
        if (!sum_by_microkernel(j, t, group)) sum_rows(j, t, group);
        MK_BY_FLOAT_TYPE(store_tile, j->first_expert.type, j, t, expert, group.update == MK_ADD);
    }
    if (j->streams) mk_stream_fence();
}

void MK_SIMD(mk_cpu_weight_gradient)(mk_call *call, const mk_weight_gradient *args) {
    const bool transposed = args->gradient.by_outputs;
    const mk_weights w = transposed ? mk_transposed(args->gradient) : args->gradient;
    const int64_t down = mk_ceil_div(w.outputs, LINES), across = mk_ceil_div(w.inputs, COLUMNS);
    const bool is_aligned =
        ((uintptr_t)w.data | (uintptr_t)(w.output_stride | w.expert_stride)) % 64 == 0;
    const job j = {
        .groups = args->groups,
        .of_lines = transposed ? &args->of_inputs : &args->of_outputs,
        .of_columns = transposed ? &args->of_outputs : &args->of_inputs,
        .first_expert = {w.data, w.outputs, w.inputs, w.output_stride, mk_traits(w.format).code},
        .expert_stride = w.expert_stride,
        .tiles_down = down,
        .tiles_across = across,
        .tiles = w.experts * down * across,
        .streams = is_aligned && mk_streams_rows((int64_t)w.experts * w.outputs,
                                                 w.inputs * mk_size(mk_traits(w.format).code))};
    const int64_t elements = TOGETHER * mk_min(w.outputs, LINES) * mk_min(w.inputs, COLUMNS);
    mk_parallel_stealing(call, mk_ceil_div(j.tiles, TOGETHER),
                         elements * (args->groups->rows / w.experts + 8) / 32, sizeof(tile),
                         run_tiles, &j);
}
