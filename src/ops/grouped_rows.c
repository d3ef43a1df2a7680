/* Rows that come grouped by expert, as floats or in FP8, and their offsets. */
#include <inttypes.h>

#include "ops/grouped.h"

mk_matrix mk_check_grouped_rows(mk_call *call, const moekit_tensor *rows, unsigned spec,
                                const moekit_tensor *scales, mk_coded_rows *coded) {
    mk_matrix m =
        mk_check_matrix(call, "rows", rows, scales ? MK_CODES : MK_FLOATS | spec, MK_ANY, MK_ANY);
    mk_check_limit(call, "rows", "rows", m.rows, 0, MOEKIT_MAX_ROWS);
    if (!scales) return m;
    coded->given = true;
    coded->codes = m;
    coded->scales = mk_check_scales(call, "rows' scales", scales, 0, m.rows, m.cols);
    const mk_type type = coded->results
                             ? mk_check_dtype(call, coded->name, coded->results->dtype, MK_FLOATS)
                             : MK_F32;
    return (mk_matrix){NULL, m.rows, m.cols, 0, type};
}

mk_rows mk_grouped_rows(mk_call *call, const mk_kernels *kernels, mk_matrix rows,
                        const mk_coded_rows *coded, const mk_groups *piece, mk_matrix buffer) {
    if (!coded->codes.data) return mk_dense(mk_rows_of_piece(rows, piece));
    mk_cast_args args = {.x = buffer,
                         .codes = mk_rows_of_piece(coded->codes, piece),
                         .scales = coded->scales,
                         .matrix_rows = piece->rows};
    args.scales.data = mk_scale_address(&coded->scales, piece->first_row, 0);
    kernels->dequantize(call, &args);
    return mk_dense(buffer);
}

mk_matrix mk_check_offsets(mk_call *call, const moekit_tensor *offsets, int64_t experts) {
    const mk_matrix m = mk_check_vector(call, "offsets", offsets, MK_INTS, experts + 1);
    if (call->device.type != MOEKIT_CPU) return m;
    for (int64_t i = 0, least = 0; i <= experts && !call->status; i++) {
        const int64_t offset = mk_get_int(&m, 0, i);
        if (offset < least)
            mk_fail(call, MOEKIT_ERROR_VALUE,
                    "offsets: expected at least %" PRId64 " at index %" PRId64 ", got %" PRId64,
                    least, i, offset);
        least = offset;
    }
    return m;
}
