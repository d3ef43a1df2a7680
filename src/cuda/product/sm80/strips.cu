/* The grouped product with mma.sync, for 16-bit rows and any packed format whose inputs are
 * contiguous. Each of a block's four warps decodes 16 outputs into registers, 256 inputs a stage,
 * so that it has whole blocks:
 *
 *     rows      | the run |        lines past its end hold anything
 *     chunks    | 16 lines |       for each warp */
#include "cuda/product/formats/chunks.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"

enum { WARPS = MK_THREADS / 32, HALF = WARPS / 2 * MK_WARP_LINES, DEPTH = MK_LONGEST_BLOCK };
enum { SHORT_RUN = 16, LONG_RUN = 64 };
/* The padding spreads eight rows over the banks. */
enum { ROW_PITCH = 2 * DEPTH + MK_PIECE };
static_assert(2 * DEPTH == 32 * MK_PIECE, "a warp copies a row's share of a chunk at once");

struct ring {
    mk_chunking chunking[2]; /* of `weights` and of `more` */
    int pitch, row_lines, rows_bytes, stage_bytes;
};

/* The warps take turns. */
MK_DEVICE void copy_rows(const mk_product &p, int own_row, int first_line, int count, uint32_t rows,
                         int input) {
    const int lane = threadIdx.x % 32, col = input + 8 * lane;
#pragma unroll 1
    for (int line = first_line, turn = 0; line < count; line += WARPS, turn++)
        mk_copy_async<MK_PIECE>(true, rows + line * ROW_PITCH + lane * MK_PIECE,
                                (const char *)mk_pack_at<MK_BF16, 8>(
                                    p.source.matrix, __shfl_sync(MK_WARP, own_row, turn), col),
                                col < p.weights.inputs);
}

/* `aim` is the lane's address for ldmatrix, in the run's first rows. */
template <int TYPE, int ROWS>
MK_DEVICE void add_products(float4 (&sums)[1][ROWS / 8], const uint4 (&weights)[MK_WARP_STRIPS],
                            uint32_t aim, int count) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 8) {
        if (row % MK_FRAGMENT == 0 && row && row >= count) break;
#pragma unroll
        for (int step = 0; step < MK_WARP_STRIPS; step += 2) {
            const uint4 right =
                mk_load_matrices<false>(aim + row * ROW_PITCH + step * 2 * MK_STRIP);
            mk_mma<TYPE>(sums[0][row / 8], weights[step], {right.x, right.y});
            mk_mma<TYPE>(sums[0][row / 8], weights[step + 1], {right.z, right.w});
        }
    }
}

/* Decoding sets a short run's pace. Its chunk is unrolled, which makes a block's offsets constant,
 * and sums that no row needs are left out. */
template <int TYPE, int ROWS, typename Decode>
MK_DEVICE void add_chunk(mk_format any_format, Decode decode, float4 (&sums)[1][ROWS / 8],
                         uint32_t aim, int count) {
    constexpr int PARTS = DEPTH / MK_WARP_WEIGHTS;
    if constexpr (ROWS == SHORT_RUN) {
        uint4 weights[PARTS][MK_WARP_STRIPS];
        const auto add_rows = [&](int part, int eighth) {
            add_products<TYPE, 8>(reinterpret_cast<float4(&)[1][1]>(sums[0][eighth]), weights[part],
                                  aim + eighth * 8 * ROW_PITCH + part * 2 * MK_WARP_WEIGHTS, 1);
        };
        mk_with_format(any_format, [&](auto format) {
#pragma unroll
            for (int part = 0; part < PARTS; part++) {
                decode(format, part, weights[part]);
                add_rows(part, 0);
            }
        });
#pragma unroll
        for (int part = 0; count > 8 && part < PARTS; part++) add_rows(part, 1);
    } else {
#pragma unroll 1
        for (int part = 0; part < PARTS; part++) {
            uint4 weights[MK_WARP_STRIPS];
            mk_with_format(any_format, [&](auto format) { decode(format, part, weights); });
            add_products<TYPE, ROWS>(sums, weights, aim + part * 2 * MK_WARP_WEIGHTS, count);
        }
    }
}

template <int TYPE, int ROWS>
static __global__ void __launch_bounds__(MK_THREADS, ROWS == SHORT_RUN ? 4 : 2)
    sm80_strips_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t, MK_PARAMETER ring r) {
    const mk_tile tile = mk_start_tile<false, false>(p, t, 0);
    if (!tile.count) return;
    const int warp = mk_uniform(threadIdx.x / 32), chunks = (p.weights.inputs + DEPTH - 1) / DEPTH;
    const mk_column first = mk_column_in_tile(p, tile, HALF, false, warp * MK_WARP_LINES);
    const mk_chunk_source from(first.weights, &r.chunking[first.weights == &p.more], tile.expert);
    const mk_format format = mk_keep(first.weights->format);
    const int bytes = mk_keep(from.by->bytes),
              inside =
                  mk_keep(from.is_inside(first.output, 0) ? (from.by->line_bytes - bytes) : -1);
    const uint32_t own_chunk =
        mk_keep(mk_shared_address(r.rows_bytes + warp * MK_WARP_LINES * r.pitch));
    const auto stage_of = [&](int chunk) { return MK_TABLE_BYTES + (chunk & 1) * r.stage_bytes; };
    const auto copy_weights = [&](int chunk) {
        from.copy(stage_of(chunk) + own_chunk, r.pitch, first.output, chunk * bytes,
                  chunk * bytes <= inside);
    };
    /* The weights go first, as they need not wait for the rows. */
    copy_weights(0);
    mk_start_one_ahead();
    const int own_row =
        mk_source_row(t.schedule.tokens, p.source,
                      tile.first + min(warp + (int)threadIdx.x % 32 * WARPS, tile.count - 1));
    copy_rows(p, own_row, warp, tile.count, stage_of(0), 0);
    const uint32_t aim = mk_keep(min((int)threadIdx.x % 8, r.row_lines - 1) * ROW_PITCH +
                                 threadIdx.x % 32 / 8 * MK_PIECE);
    float4 sums[1][ROWS / 8] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; chunk++) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (const int next = chunk + 1; next < chunks) {
            copy_weights(next);
            copy_rows(p, own_row, warp, tile.count, stage_of(next), next * DEPTH);
        }
        const auto decode = [&](auto known, int part, uint4(&weights)[MK_WARP_STRIPS]) {
            from.decode<TYPE, known.value>(stage_of(chunk) + own_chunk, r.pitch, first.output,
                                           chunk * bytes, chunk * DEPTH, part, weights);
        };
        add_chunk<TYPE, ROWS>(format, decode, sums, stage_of(chunk) + aim, tile.count);
    }
    __syncthreads();
    if (first.weights->global_scales)
        mk_scale_sums(sums, mk_global_scale(first.weights, tile.expert));
    mk_store_sums<2 * HALF, MK_FRAGMENT>(sums, 0, warp * MK_WARP_LINES);
    mk_finish_tile<TYPE, 2 * HALF>(p, t, tile);
}

static ring make_ring(const mk_product &p, int run_limit) {
    ring r = {{mk_make_chunking(p.weights, DEPTH),
               mk_make_chunking(p.more.data ? p.more : p.weights, DEPTH)}};
    r.pitch = mk_chunk_pitch(r.chunking);
    r.row_lines = p.groups->lone_rows ? 1 : run_limit;
    r.rows_bytes = r.row_lines * ROW_PITCH;
    r.stage_bytes = r.rows_bytes + WARPS * MK_WARP_LINES * r.pitch;
    return r;
}
static_assert(MK_TABLE_BYTES + 2 * (2 * SHORT_RUN * ROW_PITCH +
                                    WARPS * MK_WARP_LINES * (MK_MOST_CHUNK_BYTES + 16)) <=
                  MK_MOST_SHARED_BYTES,
              "two stages fit, for runs of twice SHORT_RUN");

bool mk_sm80_strips_takes(const mk_product &p) {
    return !p.weights.by_outputs && (!p.more.data || p.epilogue == MK_ACTIVATE) &&
           mk_can_chunk(p.weights) && mk_can_chunk(p.more) && p.weights.inputs % 8 == 0 &&
           mk_fits_packs(p.source.matrix, 8);
}

template <int TYPE> static auto kernel_for(int run_limit) {
    return run_limit == SHORT_RUN ? sm80_strips_product<TYPE, SHORT_RUN>
                                  : sm80_strips_product<TYPE, LONG_RUN>;
}

void mk_sm80_strips_product(mk_call *call, const mk_product &p) {
    /* The short loop is so much faster that decoding twice pays. */
    int limit = p.groups->lone_rows || mk_usual_rows(*p.groups) <= 20 ? SHORT_RUN : LONG_RUN;
    while (MK_TABLE_BYTES + 2 * make_ring(p, limit).stage_bytes > MK_MOST_SHARED_BYTES)
        limit -= MK_FRAGMENT;
    const mk_tiling t = mk_make_tiling(call, p, HALF, DEPTH, limit, MK_FRAGMENT);
    const ring r = make_ring(p, limit);
    const size_t bytes = mk_max(MK_TABLE_BYTES + 2 * r.stage_bytes,
                                mk_sums_end(limit > SHORT_RUN ? LONG_RUN : SHORT_RUN, 2 * HALF));
    mk_launch(
        call,
        p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(limit) : kernel_for<MK_F16>(limit),
        {t.schedule.most_runs * t.blocks, MK_THREADS, bytes, MK_MOST_SHARED_BYTES, false, true}, p,
        t, r);
}
