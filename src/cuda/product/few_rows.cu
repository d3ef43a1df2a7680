/* A few rows times one small matrix, as for a router while decoding. Tiles would give such a
 * product to a single multiprocessor. Here a block has one output of up to ROWS rows. */
#include "cuda/packs.cuh"
#include "cuda/product/loops.cuh"

enum { THREADS = 256, ROWS = 4, MOST_ROWS = 16, MOST_OUTPUTS = 1024 };

struct operands {
    mk_matrix rows, weights, bias, target;
};

template <int TYPE>
static __global__ void __launch_bounds__(THREADS) few_rows_product(MK_PARAMETER operands a) {
    __shared__ float by_warp[THREADS / 32][ROWS];
    const int output = blockIdx.x % (int)a.weights.rows,
              first = blockIdx.x / (int)a.weights.rows * ROWS,
              count = min((int)a.rows.rows - first, ROWS), own = threadIdx.x;
    for (int col = 8 * own; col < a.rows.cols; col += 8 * THREADS)
        mk_prefetch(mk_pack_at<TYPE, 8>(a.weights, output, col));
    mk_start();
    const float bias = a.bias.data ? mk_get_float(&a.bias, 0, output) : 0;
    float sums[ROWS] = {};
#pragma unroll 2
    for (int col = 8 * own; col < a.rows.cols; col += 8 * THREADS) {
        float weights[8], values[ROWS][8];
        mk_unpack(mk_load<TYPE, 8>(a.weights, output, col), weights);
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            mk_unpack(mk_load<TYPE, 8>(a.rows, first + i, col, i < count), values[i]);
#pragma unroll
        for (int i = 0; i < 8 * ROWS; i++)
            sums[i % ROWS] = fmaf(weights[i / ROWS], values[i % ROWS][i / ROWS], sums[i % ROWS]);
    }
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        const float sum = mk_team_sum<32>(sums[i]);
        if (own % 32 == 0) by_warp[own / 32][i] = sum;
    }
    __syncthreads();
    if (own >= count) return;
    float sum = bias;
#pragma unroll
    for (const auto &of_warp : by_warp) sum += of_warp[own];
    mk_store_float((mk_type)TYPE, mk_row(&a.target, first + own), output, sum);
}

bool mk_few_rows_takes(const mk_product &p) {
    /* Beyond one block's rows, tensor cores are faster. */
    const int most_rows = p.source.matrix.type == MK_F32 ? MOST_ROWS : ROWS;
    return mk_is_one_plain_matrix(p) && p.groups->rows <= most_rows && !p.batch_invariant &&
           p.weights.outputs <= MOST_OUTPUTS && mk_fits_packs(mk_first_matrix(p.weights), 8) &&
           mk_fits_packs(p.source.matrix, 8);
}

void mk_few_rows_product(mk_call *call, const mk_product &p) {
    const mk_type type = p.source.matrix.type;
    mk_launch(call,
              type == MK_BF16  ? few_rows_product<MK_BF16>
              : type == MK_F16 ? few_rows_product<MK_F16>
                               : few_rows_product<MK_F32>,
              {p.weights.outputs * mk_ceil_div(p.groups->rows, ROWS), THREADS},
              {p.source.matrix, mk_first_matrix(p.weights), p.bias, p.target});
}
