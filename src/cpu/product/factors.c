/* Adapters' factors: staging them, and adding a product's low-rank term to a tile of sums. */
#include "core/factors.h"

#include "cpu/product/epilogue.h"
#include "cpu/product/fetch.h"
#include "cpu/product/microkernel.h"

/* A task of squares writes whole cache lines. */
enum { TASK_COLUMNS = 32 };

typedef struct {
    const mk_staging *staging;
    int64_t count;
    int16_t experts[MOEKIT_MAX_EXPERTS]; /* those that have rows, in order */
} job;

/* Lines are short and may lie far apart, so each fetches the next. */
MK_INLINE void copy_line(mk_type of_source, const job *j, int64_t line, int64_t next) {
    const mk_factor from = j->staging->from, to = j->staging->to;
    const char *source = mk_factor_at(&from, j->experts[line / from.rank], line % from.rank, 0),
               *coming = mk_factor_at(&from, j->experts[next / from.rank], next % from.rank, 0);
    char *target = mk_factor_at(&to, j->experts[line / from.rank], line % from.rank, 0),
         *next_target = mk_factor_at(&to, j->experts[next / from.rank], next % from.rank, 0);
    for (int64_t i = 0; i < from.length; i += MK_LANES) {
        mk_prefetch(coming, i * mk_size(of_source));
        mk_prefetch(next_target, i * to.stride);
        vf_store(to.type, target, i,
                 vf_load_some(of_source, source, i, from.length - i) * from.scale);
    }
}

static void copy_lines(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    for (int64_t line = begin; line < end; line++)
        MK_BY_FLOAT_TYPE(copy_line, j->staging->from.type, j, line, mk_min(line + 1, end - 1));
}

MK_INLINE vf load_apart(mk_type type, const char *first, int64_t stride, int64_t count) {
    mk_lanes lanes = {0};
    for (int64_t i = 0; i < MK_LANES; i++)
        lanes.f[i] = mk_load_float(type, first + mk_min(i, count - 1) * stride, 0);
    return lanes.floats;
}

/* Some neighbouring experts of one rank, or ranks of one expert. Those `wanted` count from there.
 */
typedef struct {
    const char *source;
    char *target;
    int64_t source_step, target_step, lines, count;
    int16_t wanted[MK_LANES];
} square;

/* Turning a whole square pays only if several of its lines are wanted. */
MK_INLINE void move_square(mk_type of_source, const mk_staging *s, const square *q, int64_t cols) {
    const int64_t stride = s->from.stride;
    const bool turns = 4 * q->count > MK_LANES && q->source_step == mk_size(of_source);
    vf turned[MK_LANES];
    if (turns) {
        MK_UNROLL for (int i = 0; i < MK_LANES; i++) turned[i] =
            vf_load_some(of_source, q->source + mk_min(i, cols - 1) * stride, 0, q->lines);
        vf_transpose(turned);
    }
    for (int64_t i = 0; i < q->count; i++) {
        const int64_t line = q->wanted[i];
        const vf values =
            turns ? turned[line]
                  : load_apart(of_source, q->source + line * q->source_step, stride, cols);
        vf_store(s->to.type, q->target + line * q->target_step, 0, values * s->from.scale);
    }
}

/* One rank's squares. The next rank's lie too far off for the processor to foresee. */
static void move_experts(const job *j, int64_t rank, int64_t col) {
    const mk_staging *s = j->staging;
    const int64_t cols = mk_min(s->from.length - col, MK_LANES);
    for (int64_t next = 0; next < j->count;) {
        const int64_t first = j->experts[next] / MK_LANES * MK_LANES;
        square q = {mk_factor_at(&s->from, first, rank, col),
                    mk_factor_at(&s->to, first, rank, col),
                    s->from.expert_stride,
                    s->to.expert_stride,
                    mk_min(s->groups->experts - first, MK_LANES),
                    0,
                    {0}};
        while (next < j->count && j->experts[next] < first + MK_LANES)
            q.wanted[q.count++] = (int16_t)(j->experts[next++] - first);
        for (int64_t i = 0; i < cols; i++)
            mk_prefetch(q.source, i * s->from.stride + (rank + 1 < s->from.rank
                                                            ? s->from.rank_stride
                                                            : MK_LANES * s->from.stride -
                                                                  rank * s->from.rank_stride));
        MK_BY_FLOAT_TYPE(move_square, s->from.type, s, &q, cols);
    }
}

/* A few experts' values are picked out in the order of memory, where squares would read it as many
 * streams. On Zen 5 that keeps pace with a bare loop over the same cache lines. */
enum { PICKED_LINES = 128, PICK_AHEAD = 32 << 10 };

MK_INLINE void pick_experts(mk_type of_source, const job *j, int64_t first_rank, int64_t ranks,
                            int64_t col) {
    const mk_factor from = j->staging->from, to = j->staging->to;
    const int64_t count = j->count, cols = mk_min(from.length - col, MK_LANES),
                  bytes = ranks * j->staging->groups->experts * mk_size(of_source),
                  ahead = mk_ceil_div(PICK_AHEAD, bytes) * from.stride;
    mk_lanes lines[PICKED_LINES];
    for (int64_t i = 0; i < MK_LANES; i++) {
        for (int64_t rank = 0; rank < ranks; rank++) {
            const char *all = mk_factor_at(&from, 0, first_rank + rank, col + mk_min(i, cols - 1));
            for (int64_t each = 0; each < count; each++) {
                mk_prefetch(all, ahead + j->experts[each] * mk_size(of_source));
                lines[rank * count + each].f[i] = mk_load_float(of_source, all, j->experts[each]);
            }
        }
    }
    for (int64_t each = 0; each < count; each++) {
        for (int64_t rank = 0; rank < ranks; rank++) {
            char *target = mk_factor_at(&to, j->experts[each], first_rank + rank, col);
            mk_prefetch(target, 64);
            vf_store(to.type, target, 0, lines[rank * count + each].floats * from.scale);
        }
    }
}

static void pick_columns(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    const mk_factor *from = &j->staging->from;
    const int64_t last = mk_min(end * TASK_COLUMNS, from->length), most = PICKED_LINES / j->count;
    for (int64_t rank = 0; rank < from->rank; rank += most) {
        for (int64_t col = begin * TASK_COLUMNS; col < last; col += MK_LANES)
            MK_BY_FLOAT_TYPE(pick_experts, from->type, j, rank, mk_min(from->rank - rank, most),
                             col);
    }
}

static void move_ranks(const job *j, int64_t expert, int64_t col) {
    const mk_staging *s = j->staging;
    for (int64_t first = 0; first < s->from.rank; first += MK_LANES) {
        const int64_t lines = mk_min(s->from.rank - first, MK_LANES);
        square q = {mk_factor_at(&s->from, expert, first, col),
                    mk_factor_at(&s->to, expert, first, col),
                    s->from.rank_stride,
                    s->to.rank_stride,
                    lines,
                    lines,
                    {0}};
        for (int line = 0; line < MK_LANES; line++) q.wanted[line] = (int16_t)line;
        MK_BY_FLOAT_TYPE(move_square, s->from.type, s, &q, mk_min(s->from.length - col, MK_LANES));
    }
}

static void move_squares(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    const mk_factor *from = &j->staging->from;
    const int64_t first = begin * TASK_COLUMNS, last = mk_min(end * TASK_COLUMNS, from->length);
    if (mk_is_staged_across_experts(j->staging)) {
        for (int64_t col = first; col < last; col += MK_LANES) {
            for (int64_t rank = 0; rank < from->rank; rank++) move_experts(j, rank, col);
        }
        return;
    }
    for (int64_t i = 0; i < j->count; i++) {
        for (int64_t col = first; col < last; col += MK_LANES) move_ranks(j, j->experts[i], col);
    }
}

void MK_SIMD(mk_cpu_stage_factor)(mk_call *call, const mk_staging *staging) {
    job j; /* not cleared as a whole, for the sake of a single token */
    j.staging = staging;
    j.count = 0;
    for (int32_t expert = 0; expert < staging->groups->experts; expert++) {
        if (mk_group_of(staging->groups, expert).count) j.experts[j.count++] = (int16_t)expert;
    }
    const mk_factor *from = &staging->from;
    if (from->stride == mk_size(from->type)) {
        mk_parallel(call, j.count * from->rank, mk_cost_of_bytes(6 * (int64_t)from->length),
                    copy_lines, &j);
    } else if (j.count) {
        const bool picks = mk_is_staged_across_experts(staging) &&
                           j.count <= mk_min(staging->groups->experts / 4, PICKED_LINES);
        mk_parallel(call, mk_ceil_div(from->length, TASK_COLUMNS),
                    2 * j.count * from->rank * TASK_COLUMNS, picks ? pick_columns : move_squares,
                    &j);
    }
}

bool MK_SIMD(mk_cpu_skips_staging)(const mk_staging *staging) {
    return !staging->is_projected && staging->from.stride == mk_size(staging->from.type) &&
           staging->groups->all_rows <= staging->groups->experts;
}

/* The term is added DEPTH ranks at a time, in register tiles of FEW rows by VECTORS vectors. */
enum { DEPTH = 64, FEW = 4, VECTORS = MK_LANES == 8 ? 2 : 4, STRIP = VECTORS * MK_LANES };
_Static_assert(MK_PANEL_STEP % STRIP == 0, "a tile's sums have room for whole strips");

typedef struct {
    float rows[MK_LONG_RUN_ROWS * DEPTH], factor[DEPTH * STRIP];
} widened;
MK_FITS_STATE(widened);

MK_INLINE void widen_rows(mk_type type, const mk_matrix *rows, const mk_tile *tile, int64_t rank,
                          int64_t depth) {
    widened *w = tile->state;
    for (int64_t line = 0; line < tile->rows; line++) {
        for (int64_t i = 0; i < depth; i += MK_LANES)
            vf_store(MK_F32, (char *)w->rows, line * DEPTH + i,
                     vf_load_some(type, mk_row(rows, tile->first_row + line), rank + i, depth - i));
    }
}

/* A strip of a term's factor. The next tile's lies `ahead` outputs further on. */
typedef struct {
    const char *corner;
    int64_t rank_stride, depth, count, ahead;
    mk_type of_rows;
} strip;

/* A factor that was not staged is rounded here. */
MK_INLINE vf load_factor(mk_type of_factor, const strip *s, int64_t rank, int64_t col) {
    const char *source = s->corner + rank * s->rank_stride;
    mk_prefetch(source, (s->ahead + col) * mk_size(of_factor));
    const vf values = vf_load_some(of_factor, source, col, s->count - col);
    if (s->of_rows == of_factor || s->of_rows == MK_F32) return values;
    if (s->of_rows == MK_BF16) return vf_from_bits(vf_round_to_bf16(values) & 0xffff0000);
    mk_lanes rounded;
    vf_store(MK_F16, (char *)&rounded, 0, values);
    return vf_load(MK_F16, (const char *)&rounded, 0);
}

MK_INLINE void widen_strip(mk_type of_factor, strip s, widened *w) {
    for (int64_t rank = 0; rank < s.depth; rank++) {
        for (int64_t i = 0; i < STRIP; i += MK_LANES)
            vf_store(MK_F32, (char *)w->factor, rank * STRIP + i,
                     load_factor(of_factor, &s, rank, i));
    }
}

/* One row has no use for a widened strip. Its sums have the same bits. */
MK_INLINE void add_to_lone_row(mk_type of_factor, strip s, const widened *w, float *row) {
    vf sums[VECTORS];
    memcpy(sums, row, sizeof sums);
    for (int64_t rank = 0; rank < s.depth; rank++) {
        MK_UNROLL for (int i = 0; i < VECTORS; i++) sums[i] =
            vf_fma(vf_set(w->rows[rank]), load_factor(of_factor, &s, rank, i * MK_LANES), sums[i]);
    }
    memcpy(row, sums, sizeof sums);
}

MK_INLINE void add_products(int rows, const widened *w, int64_t first_row, int64_t depth,
                            float *corner, int64_t stride) {
    vf sums[FEW][VECTORS];
    MK_UNROLL for (int i = 0; i < rows * VECTORS; i++) sums[i / VECTORS][i % VECTORS] =
        vf_load(MK_F32, (char *)(corner + i / VECTORS * stride), i % VECTORS * MK_LANES);
    for (int64_t rank = 0; rank < depth; rank++) {
        MK_UNROLL for (int i = 0; i < rows * VECTORS; i++) MK_ADD_PRODUCT(
            sums[i / VECTORS][i % VECTORS],
            vf_set(w->rows[(first_row + i / VECTORS) * DEPTH + rank]),
            vf_load(MK_F32, (const char *)w->factor, rank * STRIP + i % VECTORS * MK_LANES));
    }
    MK_UNROLL for (int i = 0; i < rows * VECTORS; i++)
        vf_store(MK_F32, (char *)(corner + i / VECTORS * stride), i % VECTORS * MK_LANES,
                 sums[i / VECTORS][i % VECTORS]);
}

void MK_SIMD(mk_cpu_add_term)(const mk_term *term, const mk_tile *tile, float *sums,
                              int64_t first_output, int64_t outputs) {
    const mk_factor *factor = &term->factor;
    widened *w = tile->state;
    for (int64_t rank = 0; rank < factor->rank; rank += DEPTH) {
        const int64_t depth = mk_min(factor->rank - rank, DEPTH);
        MK_BY_FLOAT_TYPE(widen_rows, term->rows.type, &term->rows, tile, rank, depth);
        for (int64_t col = 0; col < outputs; col += STRIP) {
            const strip s = {.corner = mk_factor_at(factor, tile->expert, rank, first_output + col),
                             .rank_stride = factor->rank_stride,
                             .depth = depth,
                             .count = outputs - col,
                             .ahead = outputs,
                             .of_rows = term->rows.type};
            if (tile->rows == 1) {
                MK_BY_FLOAT_TYPE(add_to_lone_row, factor->type, s, w, sums + col);
                continue;
            }
            MK_BY_FLOAT_TYPE(widen_strip, factor->type, s, w);
            for (int row = 0, count = 0; row < tile->rows; row += count) {
                count = mk_next_tile(tile->rows - row, FEW);
                MK_BY_COUNT(add_products, count, FEW, w, row, depth,
                            sums + row * tile->stride + col, tile->stride);
            }
        }
    }
}
