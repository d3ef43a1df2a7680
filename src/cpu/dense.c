#include "math/dense.h"
#include "cpu/kernels.h"

static void to_dense(int64_t begin, int64_t end, void *argument) {
    const mk_dense_args a = *(const mk_dense_args *)argument;
    for (int64_t token = begin; token < end; token++) {
        mk_clear_dense(&a.dense, token, 0, 1);
        mk_clear_dense(&a.mask, token, 0, 1);
        mk_fill_dense(&a.ids, &a.values, a.experts, &a.dense, &a.mask, token, 0, 1);
    }
}

void mk_cpu_to_dense(mk_call *call, const mk_dense_args *args) {
    mk_parallel(call, args->ids.rows, args->experts / 4 + args->ids.cols * args->ids.cols, to_dense,
                args);
}

static void from_dense(int64_t begin, int64_t end, void *argument) {
    const mk_dense_args a = *(const mk_dense_args *)argument;
    for (int64_t token = begin; token < end; token++) {
        for (int64_t slot = 0; slot < a.ids.cols; slot++)
            mk_copy_cell(&a.values, token, slot, &a.dense,
                         mk_expert(mk_get_int(&a.ids, token, slot), a.experts));
    }
}

void mk_cpu_from_dense(mk_call *call, const mk_dense_args *args) {
    mk_parallel(call, args->ids.rows, 4 * args->ids.cols, from_dense, args);
}

static void pack_tokens(int64_t begin, int64_t end, void *argument) {
    const mk_pack_args a = *(const mk_pack_args *)argument;
    for (int64_t token = begin; token < end; token++) {
        int cell = 0;
        for (int64_t expert = 0; expert < a.row_map.cols; expert++) {
            const int32_t row = mk_ints(&a.row_map, token)[expert];
            if (mk_is_row_or_lost(row))
                mk_set_packed(&a.rows, &a.weights, &a.row_weights, token, cell++, row);
        }
        for (; cell < a.rows.cols; cell++)
            mk_set_packed(&a.rows, &a.weights, &a.row_weights, token, cell, MOEKIT_NO_MORE_ROWS);
    }
}

void mk_cpu_pack_row_map(mk_call *call, const mk_pack_args *args) {
    mk_parallel(call, args->rows.rows, args->rows.cols, pack_tokens, args);
}

void mk_cpu_plan_chunks(mk_call *call, const mk_chunk_args *args) {
    (void)call;
    int32_t starts[MOEKIT_MAX_EXPERTS], row = 0;
    for (int64_t chunk = 0, start = 0; chunk < args->sizes.cols;
         start += mk_get_int(&args->sizes, 0, chunk++))
        starts[chunk] = (int32_t)start;
    for (int64_t i = 0; i < args->order.cols; i++) {
        const int64_t chunk = mk_get_int(&args->order, 0, i),
                      size = mk_get_int(&args->sizes, 0, chunk);
        for (int32_t j = 0; j < size; j++, row++) {
            // NOLINTNEXTLINE(clang-analyzer-core*): order is a permutation
            args->rows[starts[chunk] + j] = row;
            args->slots[row] = starts[chunk] + j;
        }
    }
    for (; row < args->row_count; row++) args->rows[row] = args->slots[row] = row;
}
