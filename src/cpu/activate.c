/* A block of a row at a time: load gate and up, compute, store. */
#include "cpu/blocks.h"
#include "cpu/halves.h"
#include "cpu/kernels.h"

#include "math/curves.h"

/* Calls a function of math/curves.h. The usual curve is spared the tests for the others. */
#define BY_CURVE(function, curve, ...)                                                             \
    ((curve) == MK_SWISH ? function(MK_SWISH, NULL, __VA_ARGS__)                                   \
                         : function(curve, NULL, __VA_ARGS__))

typedef struct {
    vf gate[MK_BLOCK_VECTORS], up[MK_BLOCK_VECTORS];
} halves;

MK_INLINE void load_halves(mk_type type, const mk_activation *recipe, int64_t width, const char *x,
                           int64_t col, halves *h) {
    for (int64_t v = 0, at = col; v < MK_BLOCK_VECTORS; v++, at += MK_LANES)
        mk_load_halves(type, recipe, width, x, at, width - at, &h->gate[v], &h->up[v]);
}

MK_INLINE void store_halves(mk_type type, const mk_activation *recipe, int64_t width, char *x,
                            int64_t col, const halves *h) {
    for (int64_t v = 0, at = col; v < MK_BLOCK_VECTORS; v++, at += MK_LANES)
        mk_store_halves(type, recipe, width, x, at, width - at, h->gate[v], h->up[v]);
}

MK_INLINE void activate_row(mk_type type, const mk_activate_args *args, int64_t row) {
    const mk_activation recipe = args->recipe;
    float weight = mk_get_weight(&args->weights, 0, row);
    for (int64_t col = 0; col < args->y.cols; col += MK_BLOCK) {
        int64_t length = args->y.cols - col;
        halves h;
        vf y[MK_BLOCK_VECTORS];
        load_halves(type, &recipe, args->y.cols, mk_row(&args->x, row), col, &h);
        for (int v = 0; v < MK_BLOCK_VECTORS; v++) {
            mk_clamp_halves(&recipe, &h.gate[v], &h.up[v]);
            y[v] = BY_CURVE(mk_activate, recipe.curve, &recipe, h.gate[v], h.up[v]) * weight;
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
        load_halves(type, &recipe, args->y.cols, mk_row(&args->x, row), col, &h);
        mk_load_block(type, mk_row(&args->y, row), col, length, grad);
        for (int v = 0; v < MK_BLOCK_VECTORS; v++) {
            mk_activation_grads grads = BY_CURVE(mk_activate_backward, recipe.curve, &recipe,
                                                 grad[v], h.gate[v], h.up[v], weight);
            h.gate[v] = grads.gate;
            h.up[v] = grads.up;
            grad_weight += grads.weight;
        }
        store_halves(type, &recipe, args->y.cols, mk_row(&args->grad_x, row), col, &h);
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
