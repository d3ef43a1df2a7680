/* Rounding rows to FP8 for rounded.cuh. Whole warps hold a row in registers, so its codes may take
 * its place. */
#include "cuda/product/sm90/nibbles/rounded.cuh"

enum { OCTETS = 4, MOST_THREADS = 1024, USUAL_THREADS = 256 };
static_assert(8 * OCTETS * MOST_THREADS == MK_LONGEST_ROUNDED_ROW);

template <int TYPE>
static __global__ void __launch_bounds__(MOST_THREADS)
    round_rows(MK_PARAMETER mk_matrix rows, MK_PARAMETER mk_matrix codes, int row_threads) {
    __shared__ int of_warps[MOST_THREADS / 32];
    const int within = threadIdx.x / row_threads, own = threadIdx.x - within * row_threads;
    /* Backwards, as L2 still has the last rows, and the product begins with the first. */
    const int64_t row = (int64_t)(gridDim.x - 1 - blockIdx.x) * (blockDim.x / row_threads) + within;
    mk_start_one_ahead();
    mk_pack<TYPE, 8> octets[OCTETS];
    uint32_t halves = 0; /* without its sign, a float orders as its bits do */
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
        const int col = 8 * (i * row_threads + own);
        octets[i] = mk_load<TYPE, 8>(rows, row, col, row < rows.rows && col < rows.cols);
    }
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; i++)
        halves = __vmaxu2(halves, octets[i / 4].words[i % 4] & ~MK_PAIR_SIGNS);
    const int of_warp = __reduce_max_sync(MK_WARP, (int)max(halves >> 16, halves & 0xffff));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const int warps = row_threads / 32,
              largest = __reduce_max_sync(
                  MK_WARP, of_warps[within * warps + min((int)threadIdx.x % 32, warps - 1)]);
    if (row >= rows.rows) return;
    mk_scales plain = {};
    plain.power_of_two = true;
    const float scale =
        mk_block_scale(&plain, (int)mk_bits(mk_scale_from_bits((mk_type)TYPE, largest)));
    const float factor = vf_reciprocal(scale);
    if (own == 0) *(float *)mk_pack_at<MK_E4M3, 4>(codes, row, codes.cols) = scale;
        /* Word s of group q is a quarter of both halves of step s. */
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
        const int col = 8 * (i * row_threads + own), group = own / 4 % 4, word = own % 4;
        float values[2][4];
        mk_unpack(octets[i], values[0]);
        for (int half = 0; half < 2 && col < codes.cols; half++)
            mk_store<MK_E4M3>(codes, row, (col & -MK_LINE) + 32 * word + 16 * half + 4 * group,
                              values[half], factor);
    }
}

void mk_round_rows(mk_call *call, const mk_matrix &rows, const mk_matrix &codes) {
    const int row_threads = (int)mk_round_up(mk_ceil_div(codes.cols, 8 * OCTETS), 32),
              block_rows = (int)mk_max(USUAL_THREADS / row_threads, 1);
    mk_launch(call, rows.type == MK_BF16 ? round_rows<MK_BF16> : round_rows<MK_F16>,
              {mk_ceil_div(rows.rows, block_rows), block_rows * row_threads}, rows, codes,
              row_threads);
}
