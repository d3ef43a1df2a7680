/* One pass over a row gives its gradient and its weight's. The token's gradient stays cached. */
#include "cpu/kernels.h"

enum { VECTORS = 4, STRIP = VECTORS * MK_LANES };

MK_INLINE void differentiate_strip(mk_type type, const char *grad_y, const char *row, float weight,
                                   char *grad_row, int64_t col, int64_t length, vf *dots) {
    MK_UNROLL for (int64_t v = 0; v < VECTORS; v++) {
        int64_t at = col + v * MK_LANES, count = length - v * MK_LANES;
        vf grad = vf_load_some(type, grad_y, at, count);
        dots[v] = vf_fma(grad, vf_load_some(type, row, at, count), dots[v]);
        vf_store_some(type, grad_row, at, count, grad * weight);
    }
}

MK_INLINE float differentiate_row(mk_type type, const char *grad_y, const char *row, float weight,
                                  char *grad_row, int64_t cols) {
    vf dots[VECTORS] = {0};
    int64_t col = 0;
    for (; col + STRIP <= cols; col += STRIP)
        differentiate_strip(type, grad_y, row, weight, grad_row, col, STRIP, dots);
    if (col < cols) differentiate_strip(type, grad_y, row, weight, grad_row, col, cols - col, dots);
    return vf_sum_lanes((dots[0] + dots[1]) + (dots[2] + dots[3]));
}

static void differentiate_tokens(int64_t begin, int64_t end, void *argument) {
    const mk_combine_backward_args *args = argument;
    int64_t top_k = args->places.rows.cols, cols = args->rows.cols;
    for (int64_t token = begin; token < mk_min(end, args->places.rows.rows); token++) {
        for (int64_t slot = 0; slot < top_k; slot++) {
            int32_t row = mk_ints(&args->places.rows, token)[slot];
            float dot = mk_rowless_gradient(row);
            if (cols && mk_is_row(&args->places, row)) {
                dot = MK_BY_FLOAT_TYPE(differentiate_row, args->rows.type,
                                       mk_row(&args->grad_y, token), mk_row(&args->rows, row),
                                       mk_get_weight(&args->weights, token, slot),
                                       mk_row(&args->grad_rows, row), cols);
            }
            mk_floats(&args->grad_weights, token)[slot] = dot;
        }
    }
    for (int64_t row = begin * top_k; cols && row < mk_min(end * top_k, args->places.row_count);
         row++) {
        const int32_t slot = args->places.slots[row];
        if (slot < 0)
            memset(mk_row(&args->grad_rows, row), (uint8_t)mk_slotless_word(slot),
                   (size_t)mk_row_bytes(&args->grad_rows));
    }
}

void MK_SIMD(mk_cpu_combine_backward)(mk_call *call, const mk_combine_backward_args *args) {
    int64_t bytes = 2 * mk_row_bytes(&args->rows) * args->places.rows.cols;
    mk_parallel(call, mk_tokens_with_padding(&args->places), mk_cost_of_bytes(bytes),
                differentiate_tokens, args);
}
