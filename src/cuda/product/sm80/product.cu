/* The grouped product with mma.sync, for 16-bit rows on any card.
 *
 * A block of four warps has one tile, and goes through the inputs in stages of 64, which cp.async
 * brings several ahead. The weights are the left operand.
 *
 *     long runs       half 0    half 1        short runs      half 0          half 1
 *                   64 outputs    64                        16     16       16     16
 *     rows  0..15     warp 0    warp 1        rows 0..15  warp 0 warp 1   warp 2 warp 3
 *     rows 16..31     warp 2    warp 3
 *     ... up to 128, as far as the run goes
 *
 * Every sum is one chain of instructions over the inputs in their order, whatever the tile. */
#include "cuda/product/decode.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"
#include "cuda/product/tune.h"

enum { ROW_PITCH = 2 * MK_DEPTH };

/* On an H100 two blocks for long runs fit together, and one's epilogue hides behind the other's
 * products. Three for short runs do, and each alone has enough bytes on their way to draw its share
 * of the memory's bandwidth. */
MK_INLINE constexpr int shared_bytes(bool is_short) {
    return MK_TABLE_BYTES + ((is_short ? 70 : 96) << 10);
}

MK_INLINE constexpr int half_outputs(bool is_short) { return is_short ? 32 : 64; }

/* Codes need a second set of sums. */
MK_INLINE constexpr int run_limit(bool is_short, bool has_codes) {
    return is_short ? 16 : has_codes ? 64 : 128;
}

/* The rows that get one fragment in each warp. */
MK_INLINE constexpr int run_step(bool is_short) { return is_short ? 16 : 32; }

/* Shared memory holds the table, any decoded weights and their scales, then the stages: two halves
 * and rows. */
template <bool SHORT, bool CODES, bool TRANSPOSED> struct shape {
    static constexpr bool HAS_CODES = CODES, BY_OUTPUTS = TRANSPOSED;
    static constexpr int HALF = half_outputs(SHORT), ROWS = run_limit(SHORT, CODES),
                         RUN_STEP = run_step(SHORT), BYTES = CODES ? 1 : 2;
    static constexpr int WARPS_ACROSS = SHORT ? 4 : 2, WARP_OUTPUTS = 2 * HALF / WARPS_ACROSS,
                         M = WARP_OUTPUTS / MK_FRAGMENT, N = ROWS / RUN_STEP;
    /* A half as ldmatrix reads it, and as it is stored. */
    static constexpr int PITCH = 2 * (BY_OUTPUTS ? HALF : MK_DEPTH), SIZE = 2 * HALF * MK_DEPTH,
                         STORED_PITCH = PITCH * BYTES / 2, STORED_SIZE = SIZE * BYTES / 2;
    static constexpr int DECODED = MK_TABLE_BYTES, SCALES = DECODED + 2 * SIZE,
                         FIRST = CODES ? SCALES + 4 * MK_THREADS : MK_TABLE_BYTES,
                         STAGE = 2 * STORED_SIZE + ROWS * ROW_PITCH,
                         STAGES = (shared_bytes(SHORT) - FIRST) / STAGE,
                         LAST = FIRST + (STAGES - 1) * STAGE;
    static_assert(STAGES >= 3 && shared_bytes(SHORT) <= MK_MOST_SHARED_BYTES);
    static_assert(mk_sums_end(ROWS, 2 * HALF) <= shared_bytes(SHORT));
    static_assert(ROWS >= MK_SHORTEST_RUN_LIMIT && ROWS <= MK_THREADS);
};

/* The rows that a thread copies. */
template <typename S> using own_rows = int[S::ROWS * ROW_PITCH / MK_PASS];

template <typename S> MK_DEVICE uint32_t next_stage(uint32_t stage) {
    return stage == S::LAST ? S::FIRST : stage + S::STAGE;
}

template <typename S> MK_DEVICE int first_output() {
    return threadIdx.x / 32 % S::WARPS_ACROSS * S::WARP_OUTPUTS;
}

template <typename S> MK_DEVICE int first_row() {
    return threadIdx.x / 32 / S::WARPS_ACROSS * MK_FRAGMENT;
}

/* Each operand is copied by one of two calls: with WHOLE if its unit is a piece, else without. */
template <typename S, bool WHOLE>
MK_DEVICE void copy_weights(const mk_product &p, const mk_tiling &t, uint32_t stage, int position) {
    if (!WHOLE && !MK_UNLIKELY(t.weight_unit < MK_PIECE && position < t.end)) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const uint32_t target = stage + half * S::STORED_SIZE;
        const mk_panel panel = mk_weight_panel(p, t, half, S::BY_OUTPUTS, S::BYTES, position);
        if constexpr (WHOLE) {
            mk_copy_pieces<S::STORED_SIZE, S::STORED_PITCH>(target, panel, nullptr, t.weight_unit);
        } else {
            mk_copy_panel(target, S::STORED_SIZE, S::STORED_PITCH, panel, MK_NO_TABLE,
                          t.weight_unit);
        }
    }
}

template <typename S, bool WHOLE, int N>
MK_DEVICE void copy_rows(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                         const own_rows<S> &own, uint32_t stage, int position) {
    constexpr int SIZE = N * S::RUN_STEP * ROW_PITCH;
    const uint32_t target = stage + 2 * S::STORED_SIZE;
    const mk_panel panel = mk_row_panel(p, t, tile, 2, position);
    if constexpr (WHOLE) {
        mk_copy_pieces<SIZE, ROW_PITCH>(target, panel, own, t.row_unit);
    } else if (MK_UNLIKELY(t.row_unit < MK_PIECE && position < t.end)) {
        mk_copy_panel(target, SIZE, ROW_PITCH, panel, 0, t.row_unit);
    }
}

/* Starts all stages but the last. The weights go first, as they need not wait for the rows. */
template <typename S>
MK_DEVICE void fill_pipeline(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                             own_rows<S> &own) {
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++) {
        copy_weights<S, true>(p, t, S::FIRST + i * S::STAGE, i * MK_DEPTH);
        copy_weights<S, false>(p, t, S::FIRST + i * S::STAGE, i * MK_DEPTH);
    }
    mk_list_rows(p, t, tile);
#pragma unroll
    for (int pass = 0; pass < S::ROWS * ROW_PITCH / MK_PASS; pass++)
        own[pass] = mk_shared_at<int>(0)[mk_line_of_pass<ROW_PITCH>(pass)];
#pragma unroll 1
    for (int i = 0; i < S::STAGES - 1; i++) {
        copy_rows<S, true, S::N>(p, t, tile, own, S::FIRST + i * S::STAGE, i * MK_DEPTH);
        copy_rows<S, false, S::N>(p, t, tile, own, S::FIRST + i * S::STAGE, i * MK_DEPTH);
        mk_commit_copies();
    }
}

template <typename S, int N>
MK_DEVICE void load_step(uint4 (&weights)[S::M], uint4 (&rows)[N], uint32_t stage, int step) {
    const int output = first_output<S>();
    mk_load_fragments<S::BY_OUTPUTS, S::PITCH, MK_FRAGMENT>(
        weights, (S::HAS_CODES ? S::DECODED : stage) + output / S::HALF * S::SIZE,
        mk_aim<S::BY_OUTPUTS, S::PITCH>(true, output % S::HALF), step);
    mk_load_fragments<false, ROW_PITCH, S::RUN_STEP>(
        rows, stage + 2 * S::STORED_SIZE, mk_aim<false, ROW_PITCH>(false, first_row<S>()), step);
}

template <typename S, int HALVES> MK_DEVICE void store_sums(const float4 (&sums)[S::M][HALVES]) {
    mk_await_copies<0>(); /* of zeros, past the last input */
    mk_store_sums<2 * S::HALF, S::RUN_STEP>(sums, first_row<S>(), first_output<S>());
}

/* For a run of up to N fragments a warp. Fragments are loaded a step ahead, so the wait for the
 * next stage comes before this one's last step, and frees this one for the copies that follow. */
template <int TYPE, typename S, int N>
MK_DEVICE void add_values(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                          const own_rows<S> &own) {
    if constexpr (N > 1) {
        if (tile.count <= (N - 1) * S::RUN_STEP) return add_values<TYPE, S, N - 1>(p, t, tile, own);
    }
    float4 sums[S::M][2 * N] = {};
    uint4 weights[2][S::M], rows[2][N];
    uint32_t stage = S::FIRST, vacant = S::LAST;
    mk_await_copies<S::STAGES - 2>();
    load_step<S>(weights[0], rows[0], stage, 0);
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += MK_DEPTH) {
        const int ahead = position + (S::STAGES - 1) * MK_DEPTH;
        copy_weights<S, false>(p, t, vacant, ahead);
        copy_rows<S, false, N>(p, t, tile, own, vacant, ahead);
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            if (step == MK_STEPS - 1) {
                mk_commit_copies();
                mk_await_copies<S::STAGES - 2>();
                vacant = stage;
                stage = next_stage<S>(stage);
            }
            load_step<S>(weights[~step & 1], rows[~step & 1], stage, (step + 1) % MK_STEPS);
            if (step == 0) copy_weights<S, true>(p, t, vacant, ahead);
            if (step == 1) copy_rows<S, true, N>(p, t, tile, own, vacant, ahead);
            mk_multiply_fragments<TYPE>(sums, weights[step & 1], rows[step & 1]);
        }
    }
    store_sums<S>(sums);
}

template <int TYPE> MK_DEVICE mk_pack<TYPE, 16> decode_piece(const mk_pack<MK_E4M3, 16> &codes) {
    mk_pack<TYPE, 16> values;
    uint32_t two[8], nans = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        two[i] = __byte_perm(codes.words[i / 2], 0, i % 2 ? 0x3020 : 0x1000); /* to bytes 1, 3 */
        values.words[i] = mk_widen_codes<TYPE>(two[i], nans);
    }
    if (MK_UNLIKELY(nans & 0x80008000)) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            nans = 0;
            mk_widen_codes<TYPE>(two[i], nans);
            values.words[i] |= (nans >> 15 & 0x00010001) * 0x7fff; /* a NaN in either type */
        }
    }
    return values;
}

/* Codes are decoded in the order in which they lie, so their orientation does not matter. */
template <int TYPE, typename S> MK_DEVICE void decode_stage(uint32_t stage) {
    const uint32_t offset = threadIdx.x * MK_PIECE;
#pragma unroll
    for (int pass = 0; pass < 2 * S::STORED_SIZE; pass += MK_PASS) {
        const mk_pack<TYPE, 16> values = decode_piece<TYPE>(*mk_shared_at<mk_pack<MK_E4M3, 16>>(
            stage + pass + mk_swizzle(offset, S::STORED_PITCH)));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t *words = values.words + 4 * i;
            *mk_shared_at<uint4>(S::DECODED + 2 * pass +
                                 mk_swizzle(2 * offset + i * MK_PIECE, S::PITCH)) = {
                words[0], words[1], words[2], words[3]};
        }
    }
}

/* Each stage is decoded, summed from zero and scaled. A thread fetches one output's scales. */
template <int TYPE, typename S>
MK_DEVICE void add_codes(const mk_product &p, const mk_tiling &t, const mk_tile &tile,
                         const own_rows<S> &own) {
    static_assert((int)MK_DEPTH == MK_SCALED_INPUTS && 2 * S::HALF <= MK_THREADS);
    float4 sums[S::M][2 * S::N] = {};
    mk_scales line = {};
    float *scales = mk_shared_at<float>(S::SCALES),
          scale = mk_next_scale(p, t, tile, S::HALF, 0, line);
    uint32_t stage = S::FIRST, vacant = S::LAST;
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += MK_DEPTH) {
        const int ahead = position + (S::STAGES - 1) * MK_DEPTH;
        mk_await_copies<S::STAGES - 2>();
        scales[threadIdx.x] = scale;
        copy_weights<S, false>(p, t, vacant, ahead);
        copy_rows<S, false, S::N>(p, t, tile, own, vacant, ahead);
        copy_weights<S, true>(p, t, vacant, ahead);
        copy_rows<S, true, S::N>(p, t, tile, own, vacant, ahead);
        mk_commit_copies();
        scale = mk_next_scale(p, t, tile, S::HALF, position + MK_DEPTH, line);
        decode_stage<TYPE, S>(stage);
        __syncthreads();
        float4 parts[S::M][2 * S::N] = {};
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            uint4 weights[S::M], rows[S::N];
            load_step<S>(weights, rows, stage, step);
            mk_multiply_fragments<TYPE>(parts, weights, rows);
        }
#pragma unroll
        for (int i = 0; i < S::M; i++) {
            const float *at = scales + first_output<S>() + i * MK_FRAGMENT + threadIdx.x % 32 / 4;
#pragma unroll
            for (int j = 0; j < 2 * S::N; j++) {
                const float4 part = parts[i][j], sum = sums[i][j];
                sums[i][j] = {fmaf(part.x, at[0], sum.x), fmaf(part.y, at[0], sum.y),
                              fmaf(part.z, at[8], sum.z), fmaf(part.w, at[8], sum.w)};
            }
        }
        vacant = stage;
        stage = next_stage<S>(stage);
    }
    store_sums<S>(sums);
}

template <int TYPE, typename S>
MK_DEVICE void multiply(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    own_rows<S> own;
    fill_pipeline<S>(p, t, tile, own);

    if constexpr (S::HAS_CODES) {
        add_codes<TYPE, S>(p, t, tile, own);
    } else {
        add_values<TYPE, S, S::N>(p, t, tile, own);
    }
}

/* One kernel has the main loops for all weights, as its epilogues take longest to compile. */
template <int TYPE, bool SHORT>
static __global__ void __launch_bounds__(MK_THREADS, SHORT ? 3 : 2)
    sm80_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    const mk_tile tile = mk_start_tile(p, t, half_outputs(SHORT));
    if (!tile.count) return;
    const bool has_codes = p.weights.format == MK_FORMAT_FP8, by_outputs = p.weights.by_outputs;
    if (!has_codes && !by_outputs) {
        multiply<TYPE, shape<SHORT, false, false>>(p, t, tile);
    } else if (!has_codes) {
        multiply<TYPE, shape<SHORT, false, true>>(p, t, tile);
    } else if (!by_outputs) {
        multiply<TYPE, shape<SHORT, true, false>>(p, t, tile);
    } else {
        multiply<TYPE, shape<SHORT, true, true>>(p, t, tile);
    }
    mk_finish_tile<TYPE, 2 * half_outputs(SHORT)>(p, t, tile);
}

template <int TYPE> static auto kernel_for(bool is_short) {
    return is_short ? sm80_product<TYPE, true> : sm80_product<TYPE, false>;
}

void mk_sm80_product(mk_call *call, const mk_product &p) {
    const bool is_short = p.groups->lone_rows ||
                          p.groups->rows <= (int64_t)mk_tune("sm80_short", 12) * p.groups->experts;
    const mk_tiling t =
        mk_make_tiling(call, p, half_outputs(is_short), MK_DEPTH,
                       run_limit(is_short, p.weights.format == MK_FORMAT_FP8), run_step(is_short));
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(is_short)
                                              : kernel_for<MK_F16>(is_short),
              {t.schedule.most_runs * t.blocks, MK_THREADS, (size_t)shared_bytes(is_short), true},
              p, t);
}
