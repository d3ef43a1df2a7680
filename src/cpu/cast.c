/* To and from block-scaled FP8. */
#include "cpu/blocks.h"
#include "cpu/kernels.h"

/* A run of blocks gets its scales first, so that their divisions overlap. */
enum { RUN = 4 };

MK_INLINE void quantize_row(mk_type type, const char *x, const mk_matrix *codes,
                            const mk_scales *scales, int64_t row) {
    vf blocks[RUN][MK_BLOCK_VECTORS];
    int64_t col = 0, cols = codes->cols;
    for (; !scales->most_multiplier && col + RUN * MK_BLOCK <= cols; col += RUN * MK_BLOCK) {
        mk_scaling by[RUN];
        for (int64_t b = 0; b < RUN; b++) {
            mk_load_block(type, x, col + b * MK_BLOCK, MK_BLOCK, blocks[b]);
            by[b] = mk_usual_scaling(scales, blocks[b], MK_BLOCK_VECTORS);
        }
        for (int64_t b = 0; b < RUN; b++) {
            mk_set_scale(scales, row, col / MK_BLOCK + b, by[b].scale);
            mk_store_codes(mk_row(codes, row), col + b * MK_BLOCK, MK_BLOCK, blocks[b],
                           (mk_scaling){by[b].multiplier, by[b].scale, false});
        }
    }
    for (; col < cols; col += MK_BLOCK) {
        mk_load_block(type, x, col, cols - col, blocks[0]);
        mk_quantize_block(blocks[0], codes, scales, row, col, cols - col);
    }
}

void MK_SIMD(mk_cpu_quantize_row)(const mk_matrix *x, int64_t x_row, const mk_matrix *codes,
                                  const mk_scales *scales, int64_t row) {
    MK_BY_FLOAT_TYPE(quantize_row, x->type, mk_row(x, x_row), codes, scales, row);
}

static void quantize_rows(int64_t begin, int64_t end, void *argument) {
    const mk_cast_args *args = argument;
    for (int64_t row = begin; row < end; row++)
        MK_SIMD(mk_cpu_quantize_row)(&args->x, row, &args->codes, &args->scales, row);
}

typedef vf tile_values[MK_BLOCK * MK_BLOCK_VECTORS];
MK_FITS_SCRATCHPAD(tile_values);

/* Fills `values` with the tile as it will be stored. */
MK_INLINE void load_tile(mk_type type, const mk_cast_args *args, const mk_cast_tile *tile,
                         vf *values) {
    for (int64_t row = 0; row < MK_BLOCK; row += MK_LANES) {
        for (int64_t col = 0; col < MK_BLOCK; col += MK_LANES) {
            vf square[MK_LANES];
            MK_UNROLL for (int64_t i = 0; i < MK_LANES; i++) {
                square[i] = row + i < tile->x.rows
                                ? vf_load_some(type, mk_row(&args->x, tile->x.row + row + i),
                                               tile->x.col + col, tile->x.cols - col)
                                : vf_set(0);
            }
            if (args->transpose) vf_transpose(square);
            vf *corner = args->transpose ? values + col * MK_BLOCK_VECTORS + row / MK_LANES
                                         : values + row * MK_BLOCK_VECTORS + col / MK_LANES;
            MK_UNROLL for (int64_t i = 0; i < MK_LANES; i++) corner[i * MK_BLOCK_VECTORS] =
                square[i];
        }
    }
}

static void quantize_tiles(int64_t begin, int64_t end, const void *argument, void *scratchpad) {
    /* A copy, which no store to the scratchpad can change. */
    const mk_cast_args copy = *(const mk_cast_args *)argument, *args = &copy;
    vf *values = scratchpad;
    for (int64_t index = begin; index < end; index++) {
        mk_cast_tile tile = mk_cast_tile_at(args, index);
        mk_window out = tile.codes;
        MK_BY_FLOAT_TYPE(load_tile, args->x.type, args, &tile, values);
        if (!args->tiles) {
            for (int64_t i = 0; i < out.rows; i++)
                mk_quantize_block(values + i * MK_BLOCK_VECTORS, &args->codes, &args->scales,
                                  out.row + i, out.col, out.cols);
            continue;
        }
        const mk_scaling by = mk_find_scaling(&args->scales, values, out.rows * MK_BLOCK_VECTORS);
        mk_set_scale(&args->scales, tile.scale_row, out.col / MK_BLOCK, by.scale);
        for (int64_t i = 0; i < out.rows; i++)
            mk_store_codes(mk_row(&args->codes, out.row + i), out.col, out.cols,
                           values + i * MK_BLOCK_VECTORS, by);
    }
}

void MK_SIMD(mk_cpu_quantize)(mk_call *call, const mk_cast_args *args) {
    if (args->tiles || args->transpose) {
        mk_parallel_with_scratchpad(call, mk_cast_tiles(args), MK_BLOCK * MK_BLOCK / 3, 1,
                                    sizeof(tile_values), quantize_tiles, args);
    } else {
        mk_parallel(call, args->x.rows, args->x.cols / 4, quantize_rows, args);
    }
}

MK_INLINE void dequantize_row(mk_type type, const mk_cast_args *args, int64_t row) {
    const char *codes = mk_row(&args->codes, row);
    char *x = mk_row(&args->x, row);
    int64_t cols = args->x.cols, scale_row = mk_scale_row(args, row);
    for (int64_t start = 0; start < cols; start += MK_BLOCK) {
        float scale = mk_get_scale(&args->scales, scale_row, start / MK_BLOCK);
        int64_t col = start, end = mk_min(start + MK_BLOCK, cols);
        for (; col + MK_LANES <= end; col += MK_LANES)
            vf_store(type, x, col, vf_load(MK_E4M3, codes, col) * scale);
        if (col < end)
            vf_store_some(type, x, col, end - col,
                          vf_load_some(MK_E4M3, codes, col, end - col) * scale);
    }
}

static void dequantize_rows(int64_t begin, int64_t end, void *argument) {
    const mk_cast_args *args = argument;
    for (int64_t row = begin; row < end; row++)
        MK_BY_FLOAT_TYPE(dequantize_row, args->x.type, args, row);
}

void MK_SIMD(mk_cpu_dequantize)(mk_call *call, const mk_cast_args *args) {
    mk_parallel(call, args->x.rows, args->x.cols / 4, dequantize_rows, args);
}
