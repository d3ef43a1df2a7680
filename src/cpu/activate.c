/* A block of a row at a time: load gate and up, compute, store. */
#include "cpu/blocks.h"
#include "cpu/kernels.h"

#include "math/activation.h"

typedef struct {
    vf gate[MK_BLOCK_VECTORS], up[MK_BLOCK_VECTORS];
} halves;

MK_INLINE void load_halves(mk_type type, const mk_activate_args *args, const char *x, int64_t col,
                           int64_t length, halves *h) {
    if (!args->recipe.interleaved) {
        mk_load_block(type, x, col, length, h->gate);
        mk_load_block(type, x, args->y.cols + col, args->recipe.gated ? length : 0, h->up);
        return;
    }
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v++) {
        int64_t at = 2 * (col + v * MK_LANES), count = 2 * (length - v * MK_LANES);
        vf_unzip(vf_load_some(type, x, at, count),
                 vf_load_some(type, x, at + MK_LANES, count - MK_LANES), &h->gate[v], &h->up[v]);
    }
}

MK_INLINE void store_halves(mk_type type, const mk_activate_args *args, char *x, int64_t col,
                            int64_t length, const halves *h) {
    if (!args->recipe.interleaved) {
        mk_store_block(type, x, col, length, h->gate);
        if (args->recipe.gated) mk_store_block(type, x, args->y.cols + col, length, h->up);
        return;
    }
    for (int64_t v = 0; v < MK_BLOCK_VECTORS; v++) {
        int64_t at = 2 * (col + v * MK_LANES), count = 2 * (length - v * MK_LANES);
        vf low, high;
        vf_zip(h->gate[v], h->up[v], &low, &high);
        vf_store_some(type, x, at, count, low);
        vf_store_some(type, x, at + MK_LANES, count - MK_LANES, high);
    }
}

MK_INLINE void activate_row(mk_type type, const mk_activate_args *args, int64_t row) {
    const mk_activation recipe = args->recipe;
    float weight = mk_get_weight(&args->weights, 0, row);
    for (int64_t col = 0; col < args->y.cols; col += MK_BLOCK) {
        int64_t length = args->y.cols - col;
        halves h;
        vf y[MK_BLOCK_VECTORS];
        load_halves(type, args, mk_row(&args->x, row), col, length, &h);
        for (int v = 0; v < MK_BLOCK_VECTORS; v++) {
            mk_clamp_halves(&recipe, &h.gate[v], &h.up[v]);
            y[v] = mk_activate(recipe.kind, &recipe, h.gate[v], h.up[v]) * weight;
        }
        if (args->scales.data) {
            mk_quantize_block(y, &args->y, &args->scales, row, col, length);
        } else {
            mk_store_block(type, mk_row(&args->y, row), col, length, y);
        }
    }
}

static void activate_rows(int64_t begin, int64_t end, void *argument) {
    const mk_activate_args *args = argument;
    for (int64_t row = begin; row < end; row++)
        MK_BY_FLOAT_TYPE(activate_row, args->x.type, args, row);
}

void MK_SIMD(mk_cpu_activate)(mk_call *call, const mk_activate_args *args) {
    mk_parallel(call, args->x.rows, args->y.cols / 2, activate_rows, args);
}

MK_INLINE void differentiate_row(mk_type type, const mk_activate_args *args, int64_t row) {
    const mk_activation recipe = args->recipe;
    float weight = mk_get_weight(&args->weights, 0, row);
    vf grad_weight = vf_set(0);
    for (int64_t col = 0; col < args->y.cols; col += MK_BLOCK) {
        int64_t length = args->y.cols - col;
        halves h;
        vf grad[MK_BLOCK_VECTORS];
        load_halves(type, args, mk_row(&args->x, row), col, length, &h);
        mk_load_block(type, mk_row(&args->y, row), col, length, grad);
        for (int v = 0; v < MK_BLOCK_VECTORS; v++) {
            mk_activation_grads grads =
                mk_activate_backward(recipe.kind, &recipe, grad[v], h.gate[v], h.up[v], weight);
            h.gate[v] = grads.gate;
            h.up[v] = grads.up;
            grad_weight += grads.weight;
        }
        store_halves(type, args, mk_row(&args->grad_x, row), col, length, &h);
    }
    if (args->grad_weights.data) mk_floats(&args->grad_weights, 0)[row] = vf_sum_lanes(grad_weight);
}

static void differentiate_rows(int64_t begin, int64_t end, void *argument) {
    const mk_activate_args *args = argument;
    for (int64_t row = begin; row < end; row++)
        MK_BY_FLOAT_TYPE(differentiate_row, args->x.type, args, row);
}

void MK_SIMD(mk_cpu_activate_backward)(mk_call *call, const mk_activate_args *args) {
    mk_parallel(call, args->x.rows, args->y.cols, differentiate_rows, args);
}
