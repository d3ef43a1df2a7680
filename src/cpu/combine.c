/* Walks all of a token's rows side by side, with the sums in registers. */
#include "cpu/kernels.h"
#include "math/items.h"

enum { VECTORS = 4, STRIP = VECTORS * MK_LANES };
_Static_assert(MK_BLOCK % STRIP == 0, "a strip has one FP8 scale");

typedef struct {
    const char *data;
    int32_t row;
    float weight, scale;
} source;

MK_INLINE void sum_strip(mk_type type, const source *sources, int count, mk_type y_type, char *y,
                         int64_t col, int64_t length) {
    vf sums[VECTORS];
    MK_UNROLL for (int v = 0; v < VECTORS; v++) sums[v] = vf_set(0);
    for (int i = 0; i < count; i++) {
        vf weight = vf_set(sources[i].weight);
        MK_UNROLL for (int64_t v = 0; v < VECTORS; v++) {
            vf value =
                vf_load_some(type, sources[i].data, col + v * MK_LANES, length - v * MK_LANES);
            sums[v] = vf_fma(weight, type == MK_E4M3 ? value * sources[i].scale : value, sums[v]);
        }
    }
    MK_UNROLL for (int64_t v = 0; v < VECTORS; v++)
        vf_store_some(y_type, y, col + v * MK_LANES, length - v * MK_LANES, sums[v]);
}

MK_INLINE void sum_rows(mk_type type, const mk_combine_args *args, source *sources, int count,
                        char *y) {
    mk_type y_type = type == MK_E4M3 ? args->y.type : type;
    int64_t cols = args->y.cols;
    for (int64_t col = 0; col < cols; col += STRIP) {
        if (type == MK_E4M3 && col % MK_BLOCK == 0) {
            for (int i = 0; i < count; i++)
                sources[i].scale = mk_get_scale(&args->row_scales, sources[i].row, col / MK_BLOCK);
        }
        if (col + STRIP <= cols) {
            sum_strip(type, sources, count, y_type, y, col, STRIP);
        } else {
            sum_strip(type, sources, count, y_type, y, col, cols - col);
        }
    }
}

static void combine_floats(int64_t begin, int64_t end, void *argument) {
    const mk_combine_args *args = argument;
    source sources[MOEKIT_MAX_TOP_K];
    for (int64_t token = begin; token < end; token++) {
        int count = 0;
        for (int64_t slot = 0; slot < args->places.rows.cols; slot++) {
            int32_t row = mk_ints(&args->places.rows, token)[slot];
            if (mk_is_row(&args->places, row))
                sources[count++] = (source){mk_row(&args->rows, row), row,
                                            mk_get_weight(&args->weights, token, slot), 1};
        }
        if (args->fp8) {
            sum_rows(MK_E4M3, args, sources, count, mk_row(&args->y, token));
        } else {
            MK_BY_FLOAT_TYPE(sum_rows, args->rows.type, args, sources, count,
                             mk_row(&args->y, token));
        }
    }
}

static void combine_ints(int64_t begin, int64_t end, void *argument) {
    const mk_combine_args *args = argument;
    for (int64_t token = begin; token < end; token++) {
        for (int64_t col = 0; col < args->y.cols; col++)
            mk_ints(&args->y, token)[col] =
                mk_combine_ints(&args->rows, &args->places.rows, &args->weights, token, col);
    }
}

void MK_SIMD(mk_cpu_combine)(mk_call *call, const mk_combine_args *args) {
    int64_t bytes = args->y.cols * mk_size(args->y.type) * (args->places.rows.cols + 1);
    mk_parallel(call, args->y.rows, mk_cost_of_bytes(bytes),
                args->y.type == MK_I32 ? combine_ints : combine_floats, args);
}
