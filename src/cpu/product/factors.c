/* Adapters' factors: staging them, and adding a product's low-rank term to a tile of sums. */
#include "core/factors.h"

#include "cpu/product/epilogue.h"
#include "cpu/product/microkernel.h"

/* A task of squares writes whole cache lines. */
enum { TASK_COLUMNS = 32 };

typedef struct {
    const mk_staging *staging;
    bool has_rows[MOEKIT_MAX_EXPERTS];
} job;

MK_INLINE void copy_line(mk_type type, const mk_staging *s, int64_t expert, int64_t rank) {
    const mk_factor from = s->from;
    const char *source = mk_factor_at(&from, expert, rank, 0);
    char *target = mk_factor_at(&s->to, expert, rank, 0);
    for (int64_t i = 0; i < from.length; i += MK_LANES)
        vf_store(type, target, i, vf_load_some(from.type, source, i, from.length - i) * from.scale);
}

static void copy_lines(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    const mk_staging *s = j->staging;
    for (int64_t rank = begin; rank < end; rank++) {
        for (int64_t expert = 0; expert < s->groups->experts; expert++) {
            if (j->has_rows[expert]) MK_BY_FLOAT_TYPE(copy_line, s->to.type, s, expert, rank);
        }
    }
}

static vf load_apart(mk_type type, const char *first, int64_t stride, int64_t count) {
    mk_lanes lanes = {0};
    for (int64_t i = 0; i < count; i++) lanes.f[i] = mk_load_float(type, first + i * stride, 0);
    return lanes.floats;
}

/* Turns the square with this corner. Its lines are `count` experts, or ranks. */
MK_INLINE void turn_square(mk_type type, const job *j, int64_t expert, int64_t rank, int64_t col,
                           int64_t count, bool of_experts) {
    const mk_factor from = j->staging->from, to = j->staging->to;
    const int64_t step = of_experts ? from.expert_stride : from.rank_stride;
    vf square[MK_LANES];
    MK_UNROLL for (int i = 0; i < MK_LANES; i++) {
        const char *first = mk_factor_at(&from, expert, rank, mk_min(col + i, from.length - 1));
        square[i] = step == mk_size(from.type) ? vf_load_some(from.type, first, 0, count)
                                               : load_apart(from.type, first, step, count);
    }
    vf_transpose(square);
    char *target = mk_factor_at(&to, expert, rank, col);
    for (int64_t i = 0; i < count; i++) {
        if (j->has_rows[expert + i * of_experts])
            vf_store(type, target + i * (of_experts ? to.expert_stride : to.rank_stride), 0,
                     square[i] * from.scale);
    }
}

static void turn_squares(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    const mk_staging *s = j->staging;
    const bool of_experts = mk_is_staged_across_experts(s);
    const int64_t across = of_experts ? s->groups->experts : s->from.rank,
                  others = of_experts ? s->from.rank : s->groups->experts,
                  last = mk_min(end * TASK_COLUMNS, s->from.length);
    for (int64_t col = begin * TASK_COLUMNS; col < last; col += MK_LANES) {
        for (int64_t other = 0; other < others; other++) {
            for (int64_t first = 0; first < across; first += MK_LANES) {
                const int64_t count = mk_min(across - first, MK_LANES),
                              expert = of_experts ? first : other;
                if (memchr(j->has_rows + expert, true, of_experts ? (size_t)count : 1))
                    MK_BY_FLOAT_TYPE(turn_square, s->to.type, j, expert, of_experts ? other : first,
                                     col, count, of_experts);
            }
        }
    }
}

void MK_SIMD(mk_cpu_stage_factor)(mk_call *call, const mk_staging *staging) {
    job j; /* not cleared as a whole, for the sake of a single token */
    j.staging = staging;
    int64_t used = 0;
    for (int32_t expert = 0; expert < staging->groups->experts; expert++)
        used += j.has_rows[expert] = mk_group_of(staging->groups, expert).count > 0;
    const mk_factor *from = &staging->from;
    if (from->stride == mk_size(from->type)) {
        mk_parallel(call, from->rank, mk_cost_of_bytes(8 * used * from->length), copy_lines, &j);
    } else {
        mk_parallel(call, mk_ceil_div(from->length, TASK_COLUMNS),
                    4 * used * from->rank * TASK_COLUMNS, turn_squares, &j);
    }
}

/* The term is added DEPTH ranks at a time, in register tiles of FEW rows by VECTORS vectors. */
enum { DEPTH = 64, FEW = 4, VECTORS = MK_LANES == 8 ? 2 : 4, STRIP = VECTORS * MK_LANES };
_Static_assert(MK_PANEL_STEP % STRIP == 0, "a tile's sums have room for whole strips");

typedef struct {
    float rows[MK_LONG_RUN_ROWS * DEPTH], factor[DEPTH * STRIP];
} widened;
MK_FITS_STATE(widened);

MK_INLINE void widen(mk_type type, const char *source, int64_t stride, int64_t lines, int64_t count,
                     float *target, int64_t width, int64_t target_stride) {
    for (int64_t line = 0; line < lines; line++) {
        for (int64_t i = 0; i < width; i += MK_LANES)
            vf_store(MK_F32, (char *)(target + line * target_stride), i,
                     vf_load_some(type, source + line * stride, i, count - i));
    }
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
    const mk_type type = factor->type;
    widened *w = tile->state;
    for (int64_t rank = 0; rank < factor->rank; rank += DEPTH) {
        const int64_t depth = mk_min(factor->rank - rank, DEPTH);
        MK_BY_FLOAT_TYPE(widen, type, mk_row(&term->rows, tile->first_row) + rank * mk_size(type),
                         term->rows.stride, tile->rows, depth, w->rows, depth, DEPTH);
        for (int64_t col = 0; col < outputs; col += STRIP) {
            MK_BY_FLOAT_TYPE(widen, type,
                             mk_factor_at(factor, tile->expert, rank, first_output + col),
                             factor->rank_stride, depth, outputs - col, w->factor, STRIP, STRIP);
            for (int row = 0, count = 0; row < tile->rows; row += count) {
                count = mk_next_tile(tile->rows - row, FEW);
                MK_BY_COUNT(add_products, count, FEW, w, row, depth,
                            sums + row * tile->stride + col, tile->stride);
            }
        }
    }
}
