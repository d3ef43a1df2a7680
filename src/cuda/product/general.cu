/* The grouped product for weights that no tuned main loop can load, and rows of any type. It is the
 * obvious loop: each stage of 64 inputs is decoded to float32 in shared memory, a weight at a time.
 *
 *                      half 0: 32 outputs    half 1: 32 outputs
 *     rows 0, 2, .. 30     threads  0..31        threads 32..63        16 sums each
 *     rows 1, 3, .. 31     threads 64..95        threads 96..127
 *
 * Every sum is one chain over the inputs in their order, whatever the batch. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/finish.cuh"

enum { HALF = 32, OUTPUTS = 2 * HALF, ROWS = 32, DEPTH = 64 };
enum { DOWN = MK_THREADS / OUTPUTS, SUMS = ROWS / DOWN };
static_assert((int)ROWS >= MK_SHORTEST_RUN_LIMIT && (int)ROWS <= MK_THREADS);

/* It lies after the table, where the sums go at the end. */
struct stage {
    float weights[OUTPUTS][DEPTH + 1]; /* an odd length spreads a column over the banks */
    float rows[ROWS][DEPTH];
};
constexpr int SHARED_BYTES = MK_TABLE_BYTES + sizeof(stage);
static_assert(mk_sums_end(ROWS, OUTPUTS) <= SHARED_BYTES);

/* The weight of the tile's column `col`, or 0 past the matrix's edge. */
template <int TYPE>
MK_DEVICE float weight_in_tile(const mk_product &p, const mk_tile &tile, bool of_more_inputs,
                               int col, int input) {
    const auto [w, output, outputs_left] = mk_column_in_tile(p, tile, HALF, of_more_inputs, col);
    if (outputs_left <= 0 || input >= w->inputs) return 0;
    const float weight = mk_weight_at(w->format, w, tile.expert, output, input);
    /* As in decode.cuh. NVFP4's are exact there. */
    if (TYPE == MK_F32 || w->format == MK_FORMAT_NVFP4) return weight;
    return TYPE == MK_BF16 ? mk_from_bf16(mk_to_bf16(weight)) : mk_from_f16(mk_to_f16(weight));
}

template <int TYPE>
MK_DEVICE void fill_stage(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                          int position, stage &s) {
    const bool of_more_inputs = position >= t.more_at, by_outputs = p.weights.by_outputs;
    const int first = mk_input_at(t, position), inputs = p.weights.inputs;
#pragma unroll 1
    for (int i = threadIdx.x; i < OUTPUTS * DEPTH; i += MK_THREADS) {
        const int col = by_outputs ? i % OUTPUTS : i / DEPTH,
                  within = by_outputs ? i / OUTPUTS : i % DEPTH;
        s.weights[col][within] = weight_in_tile<TYPE>(p, tile, of_more_inputs, col, first + within);
    }
    for (int i = threadIdx.x; i < ROWS * DEPTH; i += MK_THREADS) {
        const int line = i / DEPTH, input = first + i % DEPTH;
        s.rows[line][i % DEPTH] =
            line < tile.count && input < inputs
                ? mk_load_float((mk_type)TYPE, mk_row(&p.source.matrix, *mk_table_entry(line)),
                                of_more_inputs ? inputs + input : input)
                : 0;
    }
}

template <int TYPE>
static __global__ void __launch_bounds__(MK_THREADS)
    general_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    const mk_tile tile = mk_start_tile(p, t, HALF);
    if (!tile.count) return;
    mk_list_rows(p, t, tile);
    stage &s = *mk_shared_at<stage>(MK_TABLE_BYTES);
    const int col = threadIdx.x % OUTPUTS, first_line = threadIdx.x / OUTPUTS;
    float sums[SUMS] = {};
#pragma unroll 1
    for (int position = 0; position < t.end; position += DEPTH) {
        fill_stage<TYPE>(p, t, tile, position, s);
        __syncthreads();
#pragma unroll 4
        for (int input = 0; input < DEPTH; input++) {
#pragma unroll
            for (int j = 0; j < SUMS; j++)
                sums[j] =
                    fmaf(s.weights[col][input], s.rows[first_line + j * DOWN][input], sums[j]);
        }
        __syncthreads();
    }
#pragma unroll
    for (int j = 0; j < SUMS; j++) *mk_sum_at<OUTPUTS>(first_line + j * DOWN, col) = sums[j];
    mk_finish_tile<TYPE, OUTPUTS>(p, t, tile);
}

void mk_general_product(mk_call *call, const mk_product &p) {
    const mk_type type = p.source.matrix.type;
    const mk_tiling t = mk_make_tiling(call, p, HALF, DEPTH, ROWS, MK_SHORTEST_RUN_LIMIT);
    mk_launch(call,
              type == MK_BF16  ? general_product<MK_BF16>
              : type == MK_F16 ? general_product<MK_F16>
                               : general_product<MK_F32>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, SHARED_BYTES}, p, t);
}
