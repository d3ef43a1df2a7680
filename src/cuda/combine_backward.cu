/* A block has one token and a batch of its slots. Each pack of the token's gradient is read once
 * and used for the whole batch: scaled into the rows' gradients, and multiplied with the rows. */
#include "cuda/kernels.cuh"
#include "cuda/scatter.cuh"

template <int TYPE, int BATCH>
static __global__ void __launch_bounds__(512, 1)
    combine_backward(MK_PARAMETER mk_combine_backward_args args, MK_PARAMETER mk_items batches) {
    constexpr int N = mk_pack_length(TYPE);
    __shared__ float warp_dots[BATCH][32];
    const mk_item batch = mk_item_at(batches, blockIdx.x);
    const int64_t token = batch.row;
    const int first = (int)batch.index * BATCH, top_k = (int)args.places.rows.cols,
              lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const bool real = token < args.places.rows.rows;
    mk_start();
    const mk_targets<BATCH> targets = mk_load_targets<BATCH>(args.places, token, first);
    if (targets.rows[0] == MOEKIT_NO_MORE_ROWS) {
        if (threadIdx.x < min(BATCH, top_k - first))
            mk_floats(&args.grad_weights, token)[first + threadIdx.x] = 0;
    } else if (real) {
        float weights[BATCH], dots[BATCH] = {};
        mk_load_weights(args.weights, token, first, weights);
        for (int64_t col = threadIdx.x * N; col < args.rows.cols; col += blockDim.x * N) {
            mk_pack<TYPE, N> grad_pack = mk_load<TYPE, N>(args.grad_y, token, col), packs[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                packs[i] = mk_load<TYPE, N>(args.rows, targets.rows[i], col,
                                            mk_is_row(&args.places, targets.rows[i]));
            float grad[N], values[N];
            mk_unpack(grad_pack, grad);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (mk_is_row(&args.places, targets.rows[i]))
                    mk_store<TYPE>(args.grad_rows, targets.rows[i], col, grad, weights[i]);
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                mk_unpack(packs[i], values);
#pragma unroll
                for (int j = 0; j < N; j++) dots[i] = fmaf(grad[j], values[j], dots[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            float dot = mk_team_sum<32>(mk_is_row(&args.places, targets.rows[i])
                                            ? dots[i]
                                            : mk_rowless_gradient(targets.rows[i]));
            if (lane == 0) warp_dots[i][warp] = dot;
        }
        __syncthreads();
        for (int i = warp, warps = blockDim.x / 32; i < BATCH && first + i < top_k; i += warps) {
            float dot = mk_team_sum<32>(lane < warps ? warp_dots[i][lane] : 0);
            if (lane == 0) mk_floats(&args.grad_weights, token)[first + i] = dot;
        }
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        if (targets.slots[i] >= 0) continue;
        for (int64_t col = threadIdx.x * N; col < args.rows.cols; col += blockDim.x * N)
            mk_store(args.grad_rows, token * top_k + first + i, col,
                     mk_repeat<TYPE, N>(mk_slotless_word(targets.slots[i])));
    }
}

template <int BATCH>
static void launch(mk_call *call, const mk_combine_backward_args *args, int most_threads) {
    int n = mk_pack_length(args->rows.type);
    bool fits = mk_fits_packs(args->rows, n) && mk_fits_packs(args->grad_y, n) &&
                mk_fits_packs(args->grad_rows, n);
    mk_items batches = mk_make_items(mk_tokens_with_padding(&args->places),
                                     mk_ceil_div(args->places.rows.cols, BATCH));
    /* Equal passes over the row leave the fewest threads idle in the last. */
    int64_t warps = mk_max(mk_ceil_div(args->rows.cols, 32 * n), 1),
            passes = mk_ceil_div(32 * warps, most_threads);
    mk_launch(call, MK_BY_PACK_TYPE(fits, args->rows.type, combine_backward, BATCH),
              {batches.count, 32 * (int)mk_ceil_div(warps, passes)}, *args, batches);
}

void mk_cuda_combine_backward(mk_call *call, const mk_combine_backward_args *args) {
    /* Few slots want a large block each; many want small blocks that make several passes. */
    int64_t slots = args->places.rows.rows * args->places.rows.cols;
    if (slots <= 256) return launch<1>(call, args, 512);
    launch<2>(call, args, slots <= 1024 ? 256 : 128);
}
