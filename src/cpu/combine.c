/* Walks all of a token's rows side by side, with the sums in registers. */
#include "cpu/kernels.h"

/* A strip is summed in registers. A large output is streamed out a chunk of columns at a time. */
enum { VECTORS = 8, STRIP = VECTORS * MK_LANES, CHUNK = 512, PREFETCH_BYTES = 512 };
_Static_assert(MK_BLOCK % STRIP == 0, "a strip has one FP8 scale");

typedef struct {
    char *data, *scales;
    float weight;
} source;

typedef struct {
    const mk_combine_args *args;
    int count;
    float start;
    source sources[MOEKIT_MAX_EXPERTS + 1];
} token_rows;
MK_FITS_SCRATCHPAD(token_rows);

MK_INLINE void sum_whole_strip(mk_type type, const token_rows *t, int64_t col, char *y) {
    vf sums[VECTORS], pair[2];
    MK_UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = vf_set(t->start);
    for (int i = 0; i < t->count; i++) {
        const char *row = t->sources[i].data + col * mk_size(type);
        vf weight = vf_set(t->sources[i].weight);
        /* The hardware follows k streams poorly, and stops at each page's end. */
        MK_UNROLL for (int64_t line = 0; line < STRIP * mk_size(type); line += 64)
            __builtin_prefetch((const char *)((uintptr_t)row + line + PREFETCH_BYTES));
        MK_UNROLL for (int64_t v = 0; v < VECTORS; v += 2) {
            vf_load_pair(type, row, v * MK_LANES, pair);
            sums[v] = vf_fma(weight, pair[0], sums[v]);
            sums[v + 1] = vf_fma(weight, pair[1], sums[v + 1]);
        }
    }
    MK_UNROLL for (int64_t v = 0; v < VECTORS; v += 2)
        vf_store_pair(type, y, v * MK_LANES, sums + v);
}

/* FP8 rows, and the ends of other rows. */
MK_INLINE void sum_any_strip(mk_type type, const token_rows *t, int64_t col, int64_t length,
                             char *y) {
    vf sums[VECTORS];
    for (int v = 0; v < VECTORS; v++) sums[v] = vf_set(t->start);
    for (int i = 0; i < t->count; i++) {
        const source *s = &t->sources[i];
        mk_scales scales = t->args->row_scales;
        scales.data = s->scales;
        float scale = type == MK_E4M3 ? mk_get_scale(&scales, 0, col / MK_BLOCK) : 1;
        for (int64_t v = 0; v < VECTORS; v++)
            sums[v] = vf_fma(
                vf_set(s->weight),
                vf_load_some(type, s->data, col + v * MK_LANES, length - v * MK_LANES) * scale,
                sums[v]);
    }
    for (int64_t v = 0; v < VECTORS; v++)
        vf_store_some(t->args->y.type, y, v * MK_LANES, length - v * MK_LANES, sums[v]);
}

/* `y` is the place of column `begin`. */
MK_INLINE void sum_columns(mk_type type, const token_rows *t, int64_t begin, int64_t end, char *y) {
    for (int64_t col = begin; col < end; col += STRIP) {
        char *target = y + (col - begin) * mk_size(t->args->y.type);
        if (type != MK_E4M3 && type == t->args->y.type && col + STRIP <= end) {
            sum_whole_strip(type, t, col, target);
        } else {
            sum_any_strip(type, t, col, end - col, target);
        }
    }
}

static char *scales_of(const mk_combine_args *args, int64_t token, int64_t slot, char *row) {
    if (args->addresses) return row + args->scales_offset;
    return mk_scale_address(&args->row_scales, mk_ints(&args->places.rows, token)[slot], 0);
}

static void combine_floats(int64_t begin, int64_t end, const void *argument, void *scratchpad) {
    const mk_combine_args *args = argument;
    const int64_t cols = args->y.cols, size = mk_size(args->y.type);
    const bool stream = args->y.rows * cols * size >= MK_STREAM_BYTES &&
                        ((uintptr_t)args->y.data | (uintptr_t)args->y.stride) % 64 == 0;
    _Alignas(64) char staged[CHUNK * sizeof(float)];
    token_rows *t = scratchpad;
    t->args = args;
    for (int64_t token = begin; token < end; token++) {
        t->count = 0;
        if (args->start.data)
            t->sources[t->count++] = (source){mk_row(&args->start, token), NULL, 1};
        t->start = mk_is_copy(args, token) ? -0.0F : 0;
        for (int64_t slot = 0; slot < args->places.rows.cols; slot++) {
            char *row = mk_combine_source(args, token, slot);
            if (row)
                t->sources[t->count++] =
                    (source){row, args->fp8 ? scales_of(args, token, slot, row) : NULL,
                             mk_get_weight(&args->weights, token, slot)};
            else if (mk_is_lost(args, token, slot))
                t->start = NAN;
        }
        for (int64_t col = 0; col < cols; col += CHUNK) {
            int64_t last = mk_min(col + CHUNK, cols);
            char *y = mk_row(&args->y, token) + col * size;
            if (args->fp8) {
                sum_columns(MK_E4M3, t, col, last, stream ? staged : y);
            } else {
                MK_BY_FLOAT_TYPE(sum_columns, args->rows.type, t, col, last, stream ? staged : y);
            }
            if (stream) mk_stream(y, staged, (last - col) * size);
        }
    }
    if (stream) mk_stream_fence();
}

static void combine_ints(int64_t begin, int64_t end, void *argument) {
    const mk_combine_args *args = argument;
    for (int64_t token = begin; token < end; token++) {
        for (int64_t col = 0; col < args->y.cols; col++)
            mk_ints(&args->y, token)[col] = mk_combine_ints(args, token, col);
    }
}

void MK_SIMD(mk_cpu_combine)(mk_call *call, const mk_combine_args *args) {
    const int64_t cost = mk_cost_of_bytes(mk_row_bytes(&args->y) * (args->places.rows.cols + 1));
    if (args->y.type == MK_I32) {
        mk_parallel(call, args->y.rows, cost, combine_ints, args);
    } else {
        mk_parallel_with_scratchpad(call, args->y.rows, cost, 1, sizeof(token_rows), combine_floats,
                                    args);
    }
}

void MK_SIMD(mk_cpu_sum)(mk_call *call, const mk_combine_args *args) {
    mk_combine_args live = *args;
    live.y.rows = *args->reach.count;
    MK_SIMD(mk_cpu_combine)(call, &live);
}
