/* To and from block-scaled FP8. */
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"

template <int TYPE, int WIDE, bool BY_MULTIPLIER>
static __global__ void quantize_rows(MK_PARAMETER mk_cast_args args, MK_PARAMETER mk_items items) {
    constexpr int N = TYPE == MK_GENERAL ? 4 : WIDE;
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int64_t col = item.index * N;
    const bool live = item.row < args.x.rows && col < args.x.cols;
    if (live && TYPE != MK_GENERAL) mk_prefetch(mk_pack_at<TYPE, N>(args.x, item.row, col));
    mk_start();
    float values[N];
    mk_unpack(mk_load<TYPE, N>(args.x, item.row, col, live), values);
    mk_quantize_and_store<TYPE, BY_MULTIPLIER>(args.codes, args.scales, item.row, col, values,
                                               live);
}

enum { PATCH = 8, TILE_THREADS = MK_BLOCK / PATCH * (MK_BLOCK / PATCH) };

/* A block has one tile and a thread an 8 x 8 patch of it, which it can transpose in registers. A
 * warp's patches lie 4 across and 8 down, so that reads and writes both come in whole sectors. */
template <int TYPE, bool TRANSPOSE>
static __global__ void __launch_bounds__(TILE_THREADS)
    quantize_tiles(MK_PARAMETER mk_cast_args args) {
    __shared__ int largest[MK_BLOCK];
    const mk_cast_tile tile = mk_cast_tile_at(&args, blockIdx.x);
    const int across = PATCH * (threadIdx.x % 4 + threadIdx.x / 32 % 4 * 4),
              down = PATCH * (threadIdx.x / 4 % 8 + threadIdx.x / 128 * 8);
    const int row = TRANSPOSE ? across : down, col = TRANSPOSE ? down : across;
    if (threadIdx.x < MK_BLOCK) largest[threadIdx.x] = 0;
    __syncthreads();
    mk_start();

    float read[PATCH][PATCH], values[PATCH][PATCH];
    mk_pack<TYPE, PATCH> packs[PATCH];
#pragma unroll
    for (int i = 0; i < PATCH; i++)
        packs[i] = mk_load<TYPE, PATCH>(args.x, tile.x.row + down + i, tile.x.col + across,
                                        down + i < tile.x.rows && across < tile.x.cols);
#pragma unroll
    for (int i = 0; i < PATCH; i++) mk_unpack(packs[i], read[i]);
    const bool by_multiplier = args.scales.most_multiplier;
    int patch_largest = 0;
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        int row_largest = 0;
#pragma unroll
        for (int j = 0; j < PATCH; j++) {
            values[i][j] = TRANSPOSE ? read[j][i] : read[i][j];
            if (!(by_multiplier && isnan(values[i][j])))
                row_largest = max(row_largest, (int)mk_bits(values[i][j]) & INT32_MAX);
        }
        if (!args.tiles) atomicMax(&largest[row + i], row_largest);
        patch_largest = max(patch_largest, row_largest);
    }
    patch_largest = mk_team_max<32>(patch_largest);
    if (args.tiles && threadIdx.x % 32 == 0) atomicMax(largest, patch_largest);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        if (row + i >= tile.codes.rows || col >= tile.codes.cols) break;
        const int bound = largest[args.tiles ? 0 : row + i];
        float scale = mk_block_scale(&args.scales, bound), multiplier = vf_reciprocal(scale);
        if (by_multiplier) {
            multiplier = mk_block_multiplier(&args.scales, bound);
            scale = 1.0F / multiplier;
        }
        mk_store<mk_code_type(TYPE)>(args.codes, tile.codes.row + row + i, tile.codes.col + col,
                                     values[i], multiplier);
        if (col == 0 && (!args.tiles || row + i == 0))
            mk_set_scale(&args.scales, args.tiles ? tile.scale_row : tile.codes.row + row + i,
                         tile.codes.col / MK_BLOCK, scale);
    }
}

static bool fits(const mk_cast_args *args, int n) {
    return mk_fits_packs(args->x, n) && mk_fits_packs(args->codes, n);
}

template <int WIDE, bool BY_MULTIPLIER = false>
static void launch_quantize(mk_call *call, const mk_cast_args *args, int threads) {
    mk_items items = mk_pack_items(args->x.rows, args->x.cols, fits(args, WIDE) ? WIDE : 4, true);
    mk_launch(call,
              MK_BY_PACK_TYPE(fits(args, WIDE), args->x.type, quantize_rows, WIDE, BY_MULTIPLIER),
              mk_cover(items.count, threads), *args, items);
}

void mk_cuda_quantize(mk_call *call, const mk_cast_args *args) {
    if (args->tiles || args->transpose) {
        auto kernel = args->transpose
                          ? MK_BY_PACK_TYPE(fits(args, PATCH), args->x.type, quantize_tiles, true)
                          : MK_BY_PACK_TYPE(fits(args, PATCH), args->x.type, quantize_tiles, false);
        return mk_launch(call, kernel, {mk_cast_tiles(args), TILE_THREADS}, *args);
    }
    if (args->scales.most_multiplier) return launch_quantize<8, true>(call, args, 256);
    /* Short packs finish sooner; long ones keep more bytes in flight. */
    if (args->x.rows * args->x.cols < 1 << 22 || !fits(args, 16))
        return launch_quantize<8>(call, args, 256);
    launch_quantize<16>(call, args, 512);
}

enum { PACKS_A_THREAD = 2 };

template <int TYPE>
static __global__ void dequantize(MK_PARAMETER mk_cast_args args, MK_PARAMETER mk_items items) {
    constexpr int N = mk_pack_length(TYPE), CODES = mk_code_type(TYPE);
    const int64_t first = (int64_t)blockIdx.x * PACKS_A_THREAD * blockDim.x + threadIdx.x;
    mk_item mine[PACKS_A_THREAD];
    mk_pack<CODES, N> packs[PACKS_A_THREAD];
    float scales[PACKS_A_THREAD];
#pragma unroll
    for (int i = 0; i < PACKS_A_THREAD; i++) {
        mine[i] = mk_item_at(items, mk_min(first + i * blockDim.x, items.count - 1));
        if (TYPE != MK_GENERAL)
            mk_prefetch(mk_pack_at<CODES, N>(args.codes, mine[i].row, mine[i].index * N));
    }
    mk_start();
#pragma unroll
    for (int i = 0; i < PACKS_A_THREAD; i++)
        packs[i] = mk_load<CODES, N>(args.codes, mine[i].row, mine[i].index * N);
    if (args.scales.type == MK_F32 && !args.tiles) {
        /* The usual case is tested once, so that the loads go out together. */
#pragma unroll
        for (int i = 0; i < PACKS_A_THREAD; i++)
            scales[i] =
                mk_get_scale(&args.scales, mine[i].row, (uint64_t)mine[i].index / (MK_BLOCK / N));
    } else {
#pragma unroll
        for (int i = 0; i < PACKS_A_THREAD; i++)
            scales[i] = mk_get_scale(&args.scales, mk_scale_row(&args, mine[i].row),
                                     (uint64_t)mine[i].index / (MK_BLOCK / N));
    }
#pragma unroll
    for (int i = 0; i < PACKS_A_THREAD; i++) {
        float values[N];
        mk_unpack(packs[i], values);
        if (first + i * blockDim.x < items.count)
            mk_store<TYPE>(args.x, mine[i].row, mine[i].index * N, values, scales[i]);
    }
}

void mk_cuda_dequantize(mk_call *call, const mk_cast_args *args) {
    int n = mk_pack_length(args->x.type);
    mk_items items = mk_pack_items(args->x.rows, args->x.cols,
                                   fits(args, n) ? n : mk_pack_length(MK_GENERAL), false);
    mk_launch(call, MK_BY_PACK_TYPE(fits(args, n), args->x.type, dequantize),
              mk_cover(mk_ceil_div(items.count, PACKS_A_THREAD)), *args, items);
}
