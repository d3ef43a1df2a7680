/* Whole matrices to and from their codes. These run once for a model, and are not tuned. */
#include "cuda/kernels.cuh"
#include "formats/casts.h"

enum { MATRIX_THREADS = 1024 };

/* A block for each expert, and a warp for each line in turn. */
static __global__ void __launch_bounds__(MATRIX_THREADS)
    scale_matrices(MK_PARAMETER mk_weight_cast_args args) {
    __shared__ int32_t of_block;
    const mk_weights &values = args.values;
    const mk_type type = mk_traits(values.format).code;
    if (threadIdx.x == 0) of_block = 0;
    mk_start();
    __syncthreads();
    int32_t largest = 0;
    for (int line = threadIdx.x / 32; line < values.outputs; line += MATRIX_THREADS / 32) {
        const char *row = mk_line_of(&values, blockIdx.x, line);
        for (int i = threadIdx.x % 32; i < values.inputs; i += 32)
            largest = mk_larger_magnitude(largest, mk_load_float(type, row, i));
    }
    atomicMax(&of_block, largest);
    __syncthreads();
    if (threadIdx.x == 0) mk_set_matrix_scale(&args.codes, blockIdx.x, of_block);
}

/* In both kernels, the items' rows are all experts' lines. */
static __global__ void encode(MK_PARAMETER mk_weight_cast_args args, MK_PARAMETER mk_items groups) {
    mk_start();
    if (mk_thread_index() >= groups.count) return;
    const mk_item group = mk_item_at(groups, mk_thread_index());
    const int lines = args.codes.outputs;
    mk_encode_group(mk_traits(args.values.format).code, &args, group.row / lines,
                    (int)(group.row % lines), (int)group.index);
}

/* A strip has an item for each lane of a quad. */
static __global__ void decode(MK_PARAMETER mk_weight_cast_args args, MK_PARAMETER mk_items shares) {
    mk_start();
    if (mk_thread_index() >= shares.count) return;
    const mk_item share = mk_item_at(shares, mk_thread_index());
    const int lines = mk_line_count(&args.codes);
    mk_dequantize_strip(&args, (int)(share.row / lines), (int)(share.row % lines),
                        (int)share.index / MK_QUAD * MK_STRIP);
}

void mk_cuda_quantize_weights(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights &w = args->codes;
    if (mk_has_matrix_scale(&w))
        mk_launch(call, scale_matrices, {w.experts, MATRIX_THREADS}, *args);
    const mk_items groups = mk_make_items((int64_t)w.experts * w.outputs, mk_groups_to_encode(&w));
    mk_launch(call, encode, mk_cover(groups.count), *args, groups);
}

void mk_cuda_dequantize_weights(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights &w = args->codes;
    const mk_items shares = mk_make_items((int64_t)w.experts * mk_line_count(&w),
                                          mk_ceil_div(mk_line_length(&w), MK_STRIP) * MK_QUAD);
    mk_launch(call, decode, mk_cover(shares.count), *args, shares);
}
