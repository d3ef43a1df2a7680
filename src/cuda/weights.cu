/* Whole matrices to and from their codes. These run once for a model, and are not tuned. */
#include "cuda/kernels.cuh"
#include "math/scalar.h"

#include "core/encoding.h"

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

static __global__ void decode(MK_PARAMETER mk_weight_cast_args args,
                              MK_PARAMETER mk_items weights) {
    mk_start();
    if (mk_thread_index() >= weights.count) return;
    const mk_item weight = mk_item_at(weights, mk_thread_index());
    const int64_t expert = weight.row / args.codes.outputs;
    const int line = (int)(weight.row % args.codes.outputs), input = (int)weight.index;
    mk_store_float(mk_traits(args.values.format).code,
                   (char *)mk_line_of(&args.values, expert, line), input,
                   mk_weight_at(args.codes.format, &args.codes, expert, line, input));
}

void mk_cuda_quantize_weights(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights &w = args->codes;
    if (mk_has_matrix_scale(&w))
        mk_launch(call, scale_matrices, {w.experts, MATRIX_THREADS}, *args);
    const mk_items groups = mk_make_items((int64_t)w.experts * w.outputs, w.scales.blocks);
    mk_launch(call, encode, mk_cover(groups.count), *args, groups);
}

void mk_cuda_dequantize_weights(mk_call *call, const mk_weight_cast_args *args) {
    const mk_weights &w = args->codes;
    const mk_items weights = mk_make_items((int64_t)w.experts * w.outputs, w.inputs);
    mk_launch(call, decode, mk_cover(weights.count), *args, weights);
}
