/* The grouped product for weights that no tuned main loop can load, and rows of any type. It is the
 * obvious loop: each stage of 64 inputs is decoded to float32 in shared memory, a strip at a time.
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

/* As in formats/decoders.cuh, where weights with a global scale are exact. */
template <int TYPE> MK_DEVICE float as_multiplied(const mk_weights &w, int expert, float weight) {
    if (TYPE == MK_F32 || w.global_scales) return weight * mk_global_scale(&w, expert);
    return TYPE == MK_BF16 ? mk_from_bf16(mk_to_bf16(weight)) : mk_from_f16(mk_to_f16(weight));
}

/* A quad decodes a strip. Where strips run along the outputs, a half may begin inside one. */
template <int TYPE>
MK_DEVICE void decode_half(const mk_column &from, int expert, int first_input,
                           float (*weights)[DEPTH + 1]) {
    const mk_weights &w = *from.weights;
    const int skipped = w.by_outputs ? from.output % MK_STRIP : 0,
              across = w.by_outputs ? HALF / MK_STRIP + (skipped > 0) : DEPTH / MK_STRIP;
#pragma unroll 1
    for (int i = threadIdx.x / MK_QUAD; i < across * (w.by_outputs ? DEPTH : HALF);
         i += MK_THREADS / MK_QUAD) {
        const int line = i / across, first = i % across * MK_STRIP - skipped,
                  output = from.output + (w.by_outputs ? first : line),
                  input = first_input + (w.by_outputs ? line : first);
        float share[MK_SHARE] = {};
        if (output < w.outputs && input < w.inputs)
            mk_decode_weights(&w, expert, w.by_outputs ? input : output,
                              w.by_outputs ? output : input, share);
#pragma unroll
        for (int j = 0; j < MK_SHARE; j++) {
            const int along = first + mk_place_in_strip(j), col = w.by_outputs ? along : line,
                      within = w.by_outputs ? line : along;
            if ((unsigned)col < HALF)
                weights[col][within] =
                    first_input + within < w.inputs ? as_multiplied<TYPE>(w, expert, share[j]) : 0;
        }
    }
}

template <int TYPE>
MK_DEVICE void fill_stage(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                          int position, stage &s) {
    const bool of_more_inputs = position >= t.more_at;
    const int first = mk_input_at(t, position), inputs = p.weights.inputs;
#pragma unroll 1
    for (int col = 0; col < OUTPUTS; col += HALF)
        decode_half<TYPE>(mk_column_in_tile(p, tile, HALF, of_more_inputs, col), tile.expert, first,
                          s.weights + col);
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
