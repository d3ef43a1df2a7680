/* Rows times one matrix with few outputs, as for a router. Tiles would give a small batch to a
 * single multiprocessor, which would go through the inputs in turn. Here a block's warps share
 * them:
 *
 *                  32 inputs
 *     rows       | warp 0 | warp 1 | ... | warp 7 | warp 0 | ...
 *     weights    | warp 0 | warp 1 | ... | warp 7 | warp 0 | ...
 *
 * The warps' sums are then added in order, so a row's bits do not depend on the size of a block. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"

enum { WARPS = 8, WARP_INPUTS = 32, MOST_OUTPUTS = 512 };
/* Of one instruction's results. */
enum { ROWS = 16, OUTPUTS = 8 };

struct operands {
    mk_matrix rows, weights, bias, target;
};

/* Past the last line, that one is repeated. */
MK_DEVICE int own_line(const mk_matrix &m, int first) {
    return min(first + (int)threadIdx.x % 32 / 4, (int)m.rows - 1);
}

/* A lane's share of one instruction's results. */
template <int TYPE> MK_DEVICE void store(const operands &a, int row, int output, float4 found) {
    const float sums[] = {found.x, found.y, found.z, found.w};
    row += threadIdx.x % 32 / 4;
    output += threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int its_row = row + i / 2 * ROWS / 2, col = output + i % 2;
        if (its_row >= a.target.rows || col >= a.target.cols) continue;
        mk_store_float((mk_type)TYPE, mk_row(&a.target, its_row), col,
                       sums[i] + (a.bias.data ? mk_get_float(&a.bias, 0, col) : 0));
    }
}

/* A block makes M x N instructions' results, and has loads for AHEAD turns in flight. A lane loads
 * eight neighbouring inputs. The instruction expects others there, but both operands agree. */
template <int TYPE, bool WHOLE, int M, int N, int AHEAD>
static __global__ void __launch_bounds__(32 * WARPS, N < 8 ? 2 : 1)
    few_outputs_product(MK_PARAMETER operands a) {
    constexpr int BATCH = M * N < WARPS ? M * N : WARPS;
    __shared__ float4 by_warp[BATCH][WARPS][32];
    const int across = ((int)a.weights.rows - 1) / (N * OUTPUTS) + 1, inputs = (int)a.rows.cols,
              first_row = blockIdx.x / across * M * ROWS,
              first_output = blockIdx.x % across * N * OUTPUTS, warp = threadIdx.x / 32,
              lane = threadIdx.x % 32;
    if (N == 1 && first_row == 0) {
        const char *line = mk_row(&a.weights, min(first_output + warp, (int)a.weights.rows - 1));
        for (int col = 32 * lane; col < inputs; col += 32 * 32) mk_prefetch(line + 2 * col);
    }
    mk_start_by_grid_size();
    float4 sums[M * N] = {};
#pragma unroll 1
    for (int first = warp * WARP_INPUTS; first < inputs; first += AHEAD * WARPS * WARP_INPUTS) {
        mk_octet<TYPE> rows[AHEAD][2 * M], weights[AHEAD][N];
#pragma unroll
        for (int turn = 0; turn < AHEAD; turn++) {
            const int col = first + turn * WARPS * WARP_INPUTS + lane % 4 * 8;
            const auto load = [&](const mk_matrix &m, int line) {
                return mk_load_octet<TYPE, WHOLE>(m, own_line(m, line), col, col < inputs);
            };
#pragma unroll
            for (int m = 0; m < 2 * M; m++) rows[turn][m] = load(a.rows, first_row + m * ROWS / 2);
#pragma unroll
            for (int n = 0; n < N; n++)
                weights[turn][n] = load(a.weights, first_output + n * OUTPUTS);
        }
#pragma unroll
        for (int i = 0; i < AHEAD * 2 * M * N; i++) {
            const int n = i % N, m = i / N % M, word = i / (M * N) % 2 * 2, turn = i / (2 * M * N);
            const uint32_t *low = rows[turn][2 * m].words + word,
                           *high = rows[turn][2 * m + 1].words + word,
                           *right = weights[turn][n].words + word;
            mk_mma<TYPE>(sums[m * N + n], {low[0], high[0], low[1], high[1]}, {right[0], right[1]});
        }
    }
#pragma unroll
    for (int first = 0; first < M * N; first += BATCH) {
        if (first) __syncthreads();
#pragma unroll
        for (int i = 0; i < BATCH; i++) by_warp[i][warp][lane] = sums[first + i];
        __syncthreads();
        if (warp >= BATCH) continue;
        float4 sum = {};
#pragma unroll
        for (const auto &of_warp : by_warp[warp]) {
            const float4 part = of_warp[lane];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        store<TYPE>(a, first_row + (first + warp) / N * ROWS,
                    first_output + (first + warp) % N * OUTPUTS, sum);
    }
}

static int64_t count_blocks(const mk_product &p, int m, int n) {
    return mk_ceil_div(p.groups->rows, m * ROWS) * mk_ceil_div(p.weights.outputs, n * OUTPUTS);
}

/* For more than a wave of the largest blocks tiles are faster, but their bits would differ. */
bool mk_few_outputs_takes(const mk_call *call, const mk_product &p) {
    return mk_is_one_plain_matrix(p) && p.weights.outputs <= MOST_OUTPUTS &&
           p.source.matrix.type != MK_F32 &&
           (p.batch_invariant ? p.may_be_router
                              : count_blocks(p, 4, 8) <= mk_device_facts(call).multiprocessors);
}

template <int TYPE, bool WHOLE, int M, int N, int AHEAD>
static void launch(mk_call *call, const mk_product &p) {
    operands a = {p.source.matrix, mk_first_matrix(p.weights), p.bias, p.target};
    a.rows.rows = a.target.rows = p.groups->rows;
    mk_launch(call, few_outputs_product<TYPE, WHOLE, M, N, AHEAD>,
              {count_blocks(p, M, N), 32 * WARPS}, a);
}

/* The smallest blocks that all run at once. Larger ones read less from L2. */
template <int TYPE> static auto launch_for(const mk_product &p, int at_once) {
    if (!mk_fits_packs(p.source.matrix, 8) || !mk_fits_packs(mk_first_matrix(p.weights), 8))
        return launch<TYPE, false, 2, 2, 1>;
    if (count_blocks(p, 1, 1) <= at_once) return launch<TYPE, true, 1, 1, 8>;
    return count_blocks(p, 2, 4) <= at_once ? launch<TYPE, true, 2, 4, 2>
                                            : launch<TYPE, true, 4, 8, 1>;
}

void mk_few_outputs_product(mk_call *call, const mk_product &p) {
    const auto choose = p.source.matrix.type == MK_BF16 ? launch_for<MK_BF16> : launch_for<MK_F16>;
    choose(p, 2 * mk_device_facts(call).multiprocessors)(call, p);
}
