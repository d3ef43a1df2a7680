/* Float32 rows times one matrix with few outputs, as for a router with float32 logits. A warp makes
 * M x N sums, and its lanes share the inputs:
 *
 *                  4 inputs
 *     rows       | lane 0 | lane 1 | ... | lane 31 | lane 0 | ...
 *     weights    | lane 0 | lane 1 | ... | lane 31 | lane 0 | ...
 *
 * The lanes' sums are then added in one order, so a row's bits depend on neither M nor N. A block's
 * warps make a square, and find each other's operands in L1. */
#include "cuda/packs.cuh"
#include "cuda/product/loops.cuh"

enum { QUAD = 4, TURN = 32 * QUAD, MOST_OUTPUTS = 512 };
enum { SIDE = 2, THREADS = 32 * SIDE * SIDE };

struct operands {
    mk_matrix rows, weights, bias, target;
};

/* mk_team_sum of COUNT values at once. Partners each go on with half of them, so in the end a lane
 * has the sums from COUNT * lane / 32 on. */
template <int COUNT, int DISTANCE = 16> MK_DEVICE void add_lanes(float *sums) {
    if constexpr (DISTANCE && COUNT == 1) {
        sums[0] = mk_team_sum<2 * DISTANCE>(sums[0]);
    } else if constexpr (DISTANCE) {
        const bool is_upper = threadIdx.x & DISTANCE;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            const float low = sums[i], high = sums[i + COUNT / 2];
            sums[i] = (is_upper ? high : low) + mk_partner(is_upper ? low : high, DISTANCE);
        }
        add_lanes<COUNT / 2, DISTANCE / 2>(sums);
    }
}

/* A warp has loads for AHEAD turns in flight, and registers that leave room for BLOCKS at once. */
template <int ROWS, int OUTPUTS, int TURNS, int AT_ONCE> struct shape {
    static constexpr int M = ROWS, N = OUTPUTS, AHEAD = TURNS, BLOCKS = AT_ONCE;
};

/* Past the last line or quad, that one is repeated. */
template <int TYPE> MK_DEVICE mk_pack<TYPE, QUAD> load_quad(const mk_matrix &m, int line, int col) {
    return mk_load<TYPE, QUAD>(m, min(line, (int)m.rows - 1), min(col, ((int)m.cols - 1) & -QUAD));
}

/* TYPE is that of the weights. A quad's successor is asked for right after its last use. */
template <int TYPE, typename S>
MK_DEVICE void add_inputs(const operands &a, int first_row, int first_output, float *sums) {
    constexpr int M = S::M, N = S::N, ROW_TYPE = TYPE == MK_GENERAL ? MK_GENERAL : MK_F32;
    mk_pack<ROW_TYPE, QUAD> rows[S::AHEAD][M];
    mk_pack<TYPE, QUAD> weights[S::AHEAD][N];
    int col = threadIdx.x % 32 * QUAD;
#pragma unroll
    for (int turn = 0; turn < S::AHEAD; turn++) {
#pragma unroll
        for (int m = 0; m < M; m++)
            rows[turn][m] = load_quad<ROW_TYPE>(a.rows, first_row + m, col + turn * TURN);
#pragma unroll
        for (int n = 0; n < N; n++)
            weights[turn][n] = load_quad<TYPE>(a.weights, first_output + n, col + turn * TURN);
    }
#pragma unroll 1
    while (col < (int)a.rows.cols) {
#pragma unroll
        for (int turn = 0; turn < S::AHEAD; turn++, col += TURN) {
            if (turn && col >= (int)a.rows.cols) continue;
            const int next = col + S::AHEAD * TURN;
            float w[N][QUAD], x[QUAD];
#pragma unroll
            for (int n = 0; n < N; n++) {
                mk_unpack(weights[turn][n], w[n]);
                weights[turn][n] = load_quad<TYPE>(a.weights, first_output + n, next);
            }
#pragma unroll
            for (int m = 0; m < M; m++) {
                mk_unpack(rows[turn][m], x);
#pragma unroll
                for (int n = 0; n < N; n++) {
                    float &sum = sums[m * N + n];
                    sum = fmaf(w[n][1], x[1], fmaf(w[n][0], x[0], sum));
                    sum = fmaf(w[n][3], x[3], fmaf(w[n][2], x[2], sum));
                }
                rows[turn][m] = load_quad<ROW_TYPE>(a.rows, first_row + m, next);
            }
        }
    }
}

template <int TYPE, typename S>
static __global__ void __launch_bounds__(THREADS, S::BLOCKS)
    float32_few_outputs(MK_PARAMETER operands a) {
    constexpr int M = S::M, N = S::N;
    const int rows = (int)a.rows.rows, outputs = (int)a.weights.rows, inputs = (int)a.rows.cols,
              across = (outputs - 1) / (SIDE * N) + 1, warp = threadIdx.x / 32,
              lane = threadIdx.x % 32, first_row = (blockIdx.x / across * SIDE + warp / SIDE) * M,
              first_output = (blockIdx.x % across * SIDE + warp % SIDE) * N;
    if (M == 2 && TYPE != MK_GENERAL && first_row == 0) {
        const char *line = mk_row(&a.weights, min(first_output + lane % N, outputs - 1));
        for (int col = 32 * (lane / N); col < inputs; col += 32 * 32 / N)
            mk_prefetch(line + mk_pack_bytes(TYPE, 1) * col);
    }
    mk_start_by_grid_size();
    if (first_row >= rows || first_output >= outputs) return;
    float sums[M * N] = {};
    add_inputs<TYPE, S>(a, first_row, first_output, sums);
    add_lanes<M * N>(sums);
    if (M * N * lane % 32) return;
#pragma unroll
    for (int i = 0; i < (M * N + 31) / 32; i++) {
        const int at = M * N * lane / 32 + i, row = first_row + at / N,
                  output = first_output + at % N;
        if (row < rows && output < outputs)
            mk_floats(&a.target, row)[output] =
                sums[i] + (a.bias.data ? mk_get_float(&a.bias, 0, output) : 0);
    }
}

static int64_t sums_a_multiprocessor(const mk_call *call, const mk_product &p) {
    return p.groups->rows * (int64_t)p.weights.outputs / mk_device_facts(call).multiprocessors;
}

/* Tiles of 128 x 128 are faster once they nearly fill the card, but their bits would differ. */
bool mk_float32_few_outputs_takes(const mk_call *call, const mk_product &p) {
    return mk_is_one_matrix_of_floats(p) && p.source.matrix.type == MK_F32 && p.weights.inputs &&
           p.weights.outputs <= MOST_OUTPUTS &&
           (p.batch_invariant ? p.may_be_router : sums_a_multiprocessor(call, p) < 120 * 120);
}

template <int TYPE, typename S> static void launch(mk_call *call, const mk_product &p) {
    operands a = {p.source.matrix, mk_first_matrix(p.weights), p.bias, p.target};
    a.rows.rows = p.groups->rows;
    const int64_t blocks =
        mk_ceil_div(a.rows.rows, SIDE * S::M) * mk_ceil_div(a.weights.rows, SIDE * S::N);
    mk_launch(call, float32_few_outputs<TYPE, S>, {blocks, THREADS}, a);
}

/* Small shapes reach more multiprocessors, and large ones load less for each sum. */
template <int TYPE> static auto launch_for(int64_t sums) {
    return sums <= 64     ? launch<TYPE, shape<2, 2, 8, 1>>
           : sums <= 2500 ? launch<TYPE, shape<8, 4, 2, 2>>
                          : launch<TYPE, shape<8, 8, 1, 3>>;
}

void mk_float32_few_outputs_product(mk_call *call, const mk_product &p) {
    const mk_matrix weights = mk_first_matrix(p.weights);
    if (!mk_fits_packs(p.source.matrix, QUAD) || !mk_fits_packs(weights, QUAD))
        return launch<MK_GENERAL, shape<2, 4, 1, 1>>(call, p);
    const auto choose = weights.type == MK_BF16  ? launch_for<MK_BF16>
                        : weights.type == MK_F16 ? launch_for<MK_F16>
                                                 : launch_for<MK_F32>;
    choose(sums_a_multiprocessor(call, p))(call, p);
}
