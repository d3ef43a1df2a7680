/* The steps around the products that need no vectors. */
#include "cpu/cpu.h"
#include "cpu/kernels.h"
#include "cpu/product/microkernel.h"

size_t mk_cpu_scratch_size(const mk_scratch_sizes *sizes) {
    /* A row for gate and up apart is packed as two halves. */
    const int64_t row = mk_max(mk_packed_row_bytes(sizes->longest_row),
                               2 * mk_packed_row_bytes(sizes->longest_row / 2));
    return (size_t)(sizes->rows ? (mk_min(sizes->rows, MK_BATCH_ROWS) + MK_SPARE_ROWS) * row : 0);
}

static void map_tokens(int64_t begin, int64_t end, void *argument) {
    const mk_map_ids_args *args = argument;
    for (int64_t token = begin; token < end; token++) {
        for (int64_t slot = 0; slot < args->ids.cols; slot++) {
            int32_t id = mk_expert(mk_get_int(&args->ids, token, slot), args->map.cols);
            if (id >= 0) id = mk_expert(mk_get_int(&args->map, 0, id), args->experts);
            mk_ints(&args->local_ids, token)[slot] = id;
        }
    }
}

void mk_cpu_map_ids(mk_call *call, const mk_map_ids_args *args) {
    mk_parallel(call, args->ids.rows, 2 * args->ids.cols, map_tokens, args);
}

static void clear_rows(int64_t begin, int64_t end, void *argument) {
    for (int64_t row = begin; row < end; row++) mk_zero_row(argument, row);
}

static void clear_range(mk_call *call, mk_matrix m, int64_t begin, int64_t end) {
    if (!m.data || begin >= end) return;
    m.data = mk_row(&m, begin);
    mk_parallel(call, end - begin, mk_cost_of_bytes(mk_row_bytes(&m)), clear_rows, &m);
}

void mk_cpu_clear_unused(mk_call *call, const mk_clear_args *args) {
    const mk_matrix *offsets = &args->offsets;
    clear_range(call, args->target, 0, mk_min(mk_get_int(offsets, 0, 0), args->target.rows));
    clear_range(call, args->target, mk_get_int(offsets, 0, offsets->cols - 1), args->target.rows);
}
