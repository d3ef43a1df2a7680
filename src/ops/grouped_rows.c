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

static mk_fp8_rows codes_of_piece(const mk_coded_rows *coded, const mk_groups *piece) {
    mk_fp8_rows own = {mk_rows_of_piece(coded->codes, piece), coded->scales};
    own.scales.data = mk_scale_address(&coded->scales, piece->first_row, 0);
    return own;
}

static mk_cast_args cast_between(mk_matrix floats, mk_fp8_rows fp8) {
    return (mk_cast_args){
        .x = floats, .codes = fp8.codes, .scales = fp8.scales, .matrix_rows = floats.rows};
}

mk_rows mk_grouped_rows(mk_call *call, const mk_kernels *kernels, mk_matrix rows,
                        const mk_coded_rows *coded, const mk_groups *piece, mk_matrix buffer) {
    if (!coded->codes.data) return mk_dense(mk_rows_of_piece(rows, piece));
    const mk_cast_args args = cast_between(buffer, codes_of_piece(coded, piece));
    kernels->dequantize(call, &args);
    return mk_dense(buffer);
}

bool mk_may_code_rows(moekit_device device, bool quantize_tokens, const mk_weights *w) {
    return quantize_tokens && device.type == MOEKIT_CUDA &&
           (mk_traits(w->format).code == MK_E4M3 || mk_is_exact_in_fp8(w));
}

/* Each row has its scales behind its codes. */
mk_fp8_rows mk_fp8_in(mk_matrix buffer) {
    if (!buffer.data || buffer.cols % 16) return (mk_fp8_rows){0};
    return (mk_fp8_rows){{buffer.data, buffer.rows, buffer.cols, buffer.stride, MK_E4M3},
                         {.data = buffer.data + buffer.cols,
                          .blocks = mk_ceil_div(buffer.cols, MK_BLOCK),
                          .row_stride = buffer.stride,
                          .col_stride = sizeof(float),
                          .type = MK_F32}};
}

bool mk_offer_codes(const mk_call *call, const mk_kernels *kernels, mk_product *p,
                    const mk_fp8_rows *rows) {
    if (rows->codes.data && mk_may_code_rows(call->device, p->quantize_tokens, &p->weights) &&
        kernels->takes_codes(call, p, rows))
        p->coded_source = rows;
    return p->coded_source;
}

void mk_give_grouped_rows(mk_call *call, const mk_kernels *kernels, mk_product *p, mk_matrix rows,
                          const mk_coded_rows *coded, mk_matrix buffer, mk_fp8_rows *fp8) {
    *fp8 = coded->given ? codes_of_piece(coded, p->groups) : mk_fp8_in(buffer);
    p->source = mk_dense(buffer);
    if (!coded->given) p->spare = buffer; /* rows are not rounded twice */
    if (!mk_offer_codes(call, kernels, p, fp8)) {
        p->source = mk_grouped_rows(call, kernels, rows, coded, p->groups, buffer);
    } else if (!coded->given) {
        const mk_cast_args args = cast_between(mk_rows_of_piece(rows, p->groups), *fp8);
        kernels->quantize(call, &args);
    }
}

mk_matrix mk_check_offsets(mk_call *call, const moekit_tensor *offsets, int64_t experts) {
    if (!offsets && experts == 1) return (mk_matrix){NULL, 1, 2, 0, MK_I32};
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
