/* The grouped product for float32 rows, with plain multiply-adds, as tensor cores would round them.
 *
 * A block has one tile, and goes through the inputs in stages of 32. Its threads form a grid, which
 * repeats over the tile, so that neighbours read neighbouring lines:
 *
 *                   tile: outputs x rows     grid     a thread's sums
 *     long runs           128 x 128         16 x 8        8 x 16
 *     short runs           64 x 16          64 x 2        1 x 8
 *
 * Weights of another type or orientation are first rewritten as float32 with inputs contiguous.
 * Every sum is one chain over the inputs in their order, whatever the tile. */
#include "cuda/product/float32/grid.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/finish.cuh"

enum { DEPTH = 32, PITCH = 4 * DEPTH, QUADS = DEPTH / 4 };

/* Shared memory holds the table, the rewritten weights, then the stages: two halves and rows. */
template <bool SHORT> struct shape {
    static constexpr int HALF = SHORT ? 32 : 64, ROWS = SHORT ? 16 : 128;
    static constexpr int ACROSS = SHORT ? 64 : 16, DOWN = MK_THREADS / ACROSS,
                         M = 2 * HALF / ACROSS, N = ROWS / DOWN;
    /* A thread holds the weights of HELD quads of inputs, and tests for the run's end after BATCH
     * of its rows. */
    static constexpr int HELD = SHORT ? QUADS : 1, BATCH = SHORT ? 2 : 4;
    static constexpr int SIZE = HALF * PITCH, DECODED = MK_TABLE_BYTES, FIRST = DECODED + 2 * SIZE,
                         STAGE = 2 * SIZE + ROWS * PITCH, STAGES = SHORT ? 6 : 2,
                         LAST = FIRST + (STAGES - 1) * STAGE, BYTES = LAST + STAGE;
    static_assert(mk_sums_end(ROWS, 2 * HALF) <= BYTES && BYTES <= MK_MOST_SHARED_BYTES);
    static_assert(ROWS >= MK_SHORTEST_RUN_LIMIT && ROWS <= MK_THREADS);
};

template <typename S>
MK_DEVICE void copy_weights(const mk_product &p, const mk_tiling &t, uint32_t stage, int position) {
    const bool by_outputs = p.weights.by_outputs;
    const int size = t.bits / 8;
    if (position >= t.end) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t target = stage + half * S::SIZE;
        const mk_panel panel = mk_weight_panel(p, t, half, by_outputs, 8 * size, position);
        if (t.weight_unit == MK_PIECE && size == 4 && !by_outputs) {
            mk_copy_pieces<S::SIZE, PITCH, true>(target, panel, nullptr, MK_PIECE);
        } else {
            mk_copy_panel(target, S::HALF * DEPTH * size, (by_outputs ? S::HALF : DEPTH) * size,
                          panel, MK_NO_TABLE, t.weight_unit);
        }
    }
}

template <typename S>
MK_DEVICE void copy_rows(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                         uint32_t stage, int position) {
    const mk_panel panel = mk_row_panel(p, t, tile, 4, position);
    if (position < t.end && t.row_unit == MK_PIECE) {
        int own[S::ROWS / MK_PASS_ROWS];
        mk_read_table(0, own);
        mk_copy_pieces<S::ROWS * PITCH, PITCH>(stage + 2 * S::SIZE, panel, own, MK_PIECE);
    } else if (position < t.end) {
        mk_copy_panel(stage + 2 * S::SIZE, tile.count * PITCH, PITCH, panel, 0, t.row_unit);
    }
    mk_commit_copies();
}

/* A thread rewrites quads of one output. */
template <typename S, int CODE>
MK_DEVICE void decode_as(uint32_t stage, bool by_outputs, float scale) {
    constexpr int BYTES = mk_pack_bytes(CODE, 1), SHARERS = MK_THREADS / (2 * S::HALF);
    const int output = threadIdx.x % (2 * S::HALF), within = output % S::HALF;
    const uint32_t half = stage + output / S::HALF * S::SIZE;
#pragma unroll 4
    for (int turn = 0; turn < QUADS / SHARERS; turn++) {
        const int input = 4 * (turn * SHARERS + threadIdx.x / (2 * S::HALF));
        mk_pack<CODE, 4> codes = {};
        if (by_outputs) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint32_t at =
                    half + mk_swizzle(((input + i) * S::HALF + within) * BYTES, S::HALF * BYTES);
                const uint32_t code = BYTES == 4   ? *mk_shared_at<uint32_t>(at)
                                      : BYTES == 2 ? *mk_shared_at<uint16_t>(at)
                                                   : *mk_shared_at<uint8_t>(at);
                codes.words[i * BYTES / 4] |= code << i * BYTES % 4 * 8;
            }
        } else {
            codes = *mk_shared_at<mk_pack<CODE, 4>>(
                half + mk_swizzle((within * DEPTH + input) * BYTES, DEPTH * BYTES));
        }
        float values[4];
        mk_unpack(codes, values);
#pragma unroll
        for (int i = 0; CODE == MK_E4M3 && i < 4; i++) values[i] *= scale;
        *mk_shared_at<float4>(S::DECODED + mk_swizzle(output * PITCH + 4 * input, PITCH)) = {
            values[0], values[1], values[2], values[3]};
    }
}

/* Returns where the weights now are. */
template <typename S>
MK_DEVICE uint32_t decode_stage(const mk_weights &w, uint32_t stage, float scale) {
    if (w.format == MK_FORMAT_F32 && !w.by_outputs) return stage;
    switch (w.format) {
    case MK_FORMAT_F32: decode_as<S, MK_F32>(stage, true, scale); break;
    case MK_FORMAT_F16: decode_as<S, MK_F16>(stage, w.by_outputs, scale); break;
    case MK_FORMAT_BF16: decode_as<S, MK_BF16>(stage, w.by_outputs, scale); break;
    case MK_FORMAT_FP8: decode_as<S, MK_E4M3>(stage, w.by_outputs, scale); break;
    }
    __syncthreads();
    return S::DECODED;
}

/* Of line first + more. The swizzle repeats every 8 lines, and `first` is below the grid's side,
 * which divides `more`. */
MK_DEVICE float4 read_quad(uint32_t panel, int first, int more, int quad) {
    return *mk_shared_at<float4>(panel + more * PITCH +
                                 (mk_swizzle(first * PITCH, PITCH) ^ (more % 8 ^ quad) * MK_PIECE));
}

template <typename S>
MK_DEVICE void add_stage(uint32_t weights, uint32_t rows, int count, float (&sums)[S::N][S::M]) {
    const int2 place = mk_place_in_grid<S::ACROSS>();
#pragma unroll 1
    for (int first = 0; first < QUADS; first += S::HELD) {
        float4 held[S::HELD][S::M];
#pragma unroll
        for (int q = 0; q < S::HELD; q++) {
#pragma unroll
            for (int i = 0; i < S::M; i++)
                held[q][i] = read_quad(weights, place.x, i * S::ACROSS, first + q);
        }
#pragma unroll
        for (int j = 0; j < S::N; j++) {
            if (j && j % S::BATCH == 0 && j * S::DOWN >= count) break;
#pragma unroll
            for (int q = 0; q < S::HELD; q++) {
                const float4 x = read_quad(rows, place.y, j * S::DOWN, first + q);
#pragma unroll
                for (int i = 0; i < S::M; i++) {
                    const float4 w = held[q][i];
                    float &sum = sums[j][i];
                    sum = fmaf(w.w, x.w, fmaf(w.z, x.z, fmaf(w.y, x.y, fmaf(w.x, x.x, sum))));
                }
            }
        }
    }
}

template <typename S>
MK_DEVICE void add_inputs(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                          float (&sums)[S::N][S::M]) {
/* The weights go first, as they need not wait for the rows. */
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++)
        copy_weights<S>(p, t, S::FIRST + i * S::STAGE, i * DEPTH);
    mk_list_rows(p, t, tile);
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++)
        copy_rows<S>(p, t, tile, S::FIRST + i * S::STAGE, i * DEPTH);

    uint32_t stage = S::FIRST, vacant = S::LAST;
#pragma unroll 1
    for (int position = 0; position < t.end; position += DEPTH) {
        const int ahead = position + (S::STAGES - 1) * DEPTH;
        const float scale = p.weights.format == MK_FORMAT_FP8
                                ? mk_scale_at(p, t, S::HALF, threadIdx.x % (2 * S::HALF), position)
                                : 1;
        mk_await_copies<S::STAGES - 2>();
        copy_weights<S>(p, t, vacant, ahead);
        copy_rows<S>(p, t, tile, vacant, ahead);
        add_stage<S>(decode_stage<S>(p.weights, stage, scale), stage + 2 * S::SIZE, tile.count,
                     sums);
        vacant = stage;
        stage = stage == S::LAST ? S::FIRST : stage + S::STAGE;
    }
    __syncthreads();
}

template <bool SHORT>
static __global__ void __launch_bounds__(MK_THREADS, SHORT ? 3 : 2)
    float32_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    using S = shape<SHORT>;
    const mk_tile tile = mk_start_tile(p, t, S::HALF);
    if (!tile.count) return;
    float sums[S::N][S::M] = {};
    add_inputs<S>(p, t, tile, sums);
    const int2 place = mk_place_in_grid<S::ACROSS>();
#pragma unroll
    for (int j = 0; j < S::N; j++) {
#pragma unroll
        for (int i = 0; i < S::M; i++)
            *mk_sum_at<2 * S::HALF>(place.y + j * S::DOWN, place.x + i * S::ACROSS) = sums[j][i];
    }
    mk_finish_tile<MK_F32, 2 * S::HALF>(p, t, tile);
}

template <bool SHORT> static void launch(mk_call *call, const mk_product &p) {
    using S = shape<SHORT>;
    const mk_tiling t = mk_make_tiling(call, p, S::HALF, DEPTH, S::ROWS, S::BATCH * S::DOWN);
    mk_launch(call, float32_product<SHORT>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, S::BYTES, S::BYTES}, p, t);
}

void mk_float32_product(mk_call *call, const mk_product &p) {
    (mk_has_short_runs(*p.groups) ? launch<true> : launch<false>)(call, p);
}
