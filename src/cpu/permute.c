/* Reads each token once and writes it to all its rows. */
#include "cpu/kernels.h"

typedef struct {
    const mk_permute_args *args;
    int64_t row_bytes;
    bool stream;
} mover;

static void scatter_token(const mover *m, int64_t token) {
    const mk_permute_args *args = m->args;
    const mk_scales *source_scales = &args->x_scales;
    const char *source = mk_row(&args->x, token);
    int64_t source_row = token;
    for (int64_t slot = 0; slot < args->places.rows.cols; slot++) {
        int32_t row = mk_ints(&args->places.rows, token)[slot];
        if (!mk_is_row(&args->places, row) || mk_row(&args->rows, row) == source) continue;
        if (args->row_scales.data && !source_scales->data) {
            /* The first row is quantised, and the others copy it. */
            MK_SIMD(mk_cpu_quantize_row)(&args->x, token, &args->rows, &args->row_scales, row);
            source = mk_row(&args->rows, row);
            source_scales = &args->row_scales;
            source_row = row;
            continue;
        }
        mk_copy(m->stream, mk_row(&args->rows, row), source, m->row_bytes);
        for (int64_t block = 0; block < args->row_scales.blocks; block++)
            mk_set_scale(&args->row_scales, row, block,
                         mk_get_scale(source_scales, source_row, block));
    }
}

static void permute_tokens(int64_t begin, int64_t end, void *argument) {
    const mover *m = argument;
    const mk_permute_args *args = m->args;
    int64_t top_k = args->places.rows.cols;
    for (int64_t token = begin; token < mk_min(end, args->x.rows); token++) scatter_token(m, token);
    for (int64_t row = begin * top_k; row < mk_min(end * top_k, args->places.row_count); row++) {
        if (args->places.slots[row] >= 0) continue;
        memset(mk_row(&args->rows, row), (uint8_t)mk_slotless_word(args->places.slots[row]),
               (size_t)m->row_bytes);
        for (int64_t block = 0; block < args->row_scales.blocks; block++)
            mk_set_scale(&args->row_scales, row, block, 1.0F);
    }
    if (m->stream) mk_stream_fence();
}

void MK_SIMD(mk_cpu_permute)(mk_call *call, const mk_permute_args *args) {
    const int64_t bytes = mk_row_bytes(&args->rows);
    const mover m = {args, bytes, mk_streams_rows(args->rows.rows, bytes)};
    mk_parallel(call, mk_tokens_with_padding(&args->places),
                mk_cost_of_bytes(bytes * args->places.rows.cols), permute_tokens, &m);
}
