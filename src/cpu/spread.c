/* Moving rows to and from the windows of expert parallelism. */
#include "cpu/kernels.h"

typedef struct {
    const void *args;
    bool stream;
} mover;

static void spread_token(const mover *m, int64_t token) {
    const mk_spread_args *args = m->args;
    const char *source = mk_row(&args->x, token);
    int64_t bytes = mk_row_bytes(&args->rows);
    bool needs_scales = args->row_scales.blocks;
    for (int64_t slot = 0; slot < args->top_k; slot++) {
        mk_matrix row = args->rows;
        row.data = args->addresses[token * args->top_k + slot];
        if (!row.data) continue;
        if (!needs_scales) {
            mk_copy(m->stream, row.data, source, bytes);
            continue;
        }
        /* The first FP8 row is put together with its scales, and the others copy both. */
        mk_scales scales = args->row_scales;
        scales.data = row.data + (args->row_scales.data - args->rows.data);
        if (args->x_scales.data) {
            memcpy(row.data, source, (size_t)bytes);
            for (int64_t block = 0; block < scales.blocks; block++)
                mk_set_scale(&scales, 0, block, mk_get_scale(&args->x_scales, token, block));
        } else {
            MK_SIMD(mk_cpu_quantize_row)(&args->x, token, &row, &scales, 0);
        }
        source = row.data;
        bytes = row.stride;
        needs_scales = false;
    }
}

static void spread_tokens(int64_t begin, int64_t end, void *argument) {
    const mover *m = argument;
    for (int64_t token = begin; token < end; token++) spread_token(m, token);
    if (m->stream) mk_stream_fence();
}

void MK_SIMD(mk_cpu_spread)(mk_call *call, const mk_spread_args *args) {
    const int64_t tokens = *args->reach.count, bytes = mk_row_bytes(&args->rows);
    const mover m = {args, mk_streams_rows(tokens * args->copies, bytes)};
    mk_parallel(call, tokens, mk_cost_of_bytes(bytes * args->copies), spread_tokens, &m);
}

static void fetch_rows(int64_t begin, int64_t end, void *argument) {
    const mover *m = argument;
    const mk_fetch_args *args = m->args;
    for (int64_t row = begin; row < end; row++) {
        const int32_t from = args->from[row];
        if (from == MK_KEEP_ROW) continue;
        if (from == MK_ZERO_ROW) {
            mk_zero_row(&args->target, row);
        } else {
            mk_copy(m->stream, mk_row(&args->target, row), mk_row(&args->source, from),
                    mk_row_bytes(&args->target));
        }
        for (int64_t block = 0; block < args->target_scales.blocks; block++)
            mk_set_scale(&args->target_scales, row, block,
                         from < 0 ? 1 : mk_get_scale(&args->source_scales, from, block));
    }
    if (m->stream) mk_stream_fence();
}

void MK_SIMD(mk_cpu_fetch)(mk_call *call, const mk_fetch_args *args) {
    const int64_t rows = *args->reach.count, bytes = mk_row_bytes(&args->target);
    const mover m = {args, mk_streams_rows(rows, bytes)};
    mk_parallel(call, rows, mk_cost_of_bytes(bytes), fetch_rows, &m);
}
