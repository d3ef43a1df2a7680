/* To and from block-scaled FP8. */
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"

template <int TYPE, int WIDE, int EACH> static __global__ void quantize_rows(MK_PARAMETER mk_cast_args args, MK_PARAMETER mk_items items) {
    constexpr int N = TYPE == MK_GENERAL ? 4 : WIDE;
    mk_item mine[EACH];
    mk_pack<TYPE, N> packs[EACH];
    bool live[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        mine[i] = mk_item_at(items, mk_item_number<EACH>(i));
        live[i] = mine[i].row < args.x.rows && mine[i].index * N < args.x.cols;
    }
    mk_start();
#pragma unroll
    for (int i = 0; i < EACH; i++) packs[i] = mk_load<TYPE, N>(args.x, mine[i].row, mine[i].index * N, live[i]);
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float values[N];
        mk_unpack(packs[i], values);
        mk_quantize_and_store<TYPE>(args.codes, args.scales, mine[i].row, mine[i].index * N, values, live[i]);
    }
}

enum { PATCH = 8, TILE_THREADS = MK_BLOCK / PATCH * (MK_BLOCK / PATCH) };

/* A block has one tile and a thread an 8 x 8 patch of it, which it can transpose in registers. A
 * warp's patches lie 4 across and 8 down, so that reads and writes both come in whole sectors. */
template <int TYPE, bool TRANSPOSE> static __global__ void __launch_bounds__(TILE_THREADS) quantize_tiles(MK_PARAMETER mk_cast_args args) {
    __shared__ int largest[MK_BLOCK];
    const mk_cast_tile tile = mk_cast_tile_at(&args, blockIdx.x);
    const int across = PATCH * (threadIdx.x % 4 + threadIdx.x / 32 % 4 * 4), down = PATCH * (threadIdx.x / 4 % 8 + threadIdx.x / 128 * 8);
    const int row = TRANSPOSE ? across : down, col = TRANSPOSE ? down : across;
    if (threadIdx.x < MK_BLOCK) largest[threadIdx.x] = 0;
    __syncthreads();
    mk_start();

    float read[PATCH][PATCH], values[PATCH][PATCH];
    mk_pack<TYPE, PATCH> packs[PATCH];
#pragma unroll
    for (int i = 0; i < PATCH; i++) packs[i] = mk_load<TYPE, PATCH>(args.x, tile.x.row + down + i, tile.x.col + across, down + i < tile.x.rows && across < tile.x.cols);
#pragma unroll
    for (int i = 0; i < PATCH; i++) mk_unpack(packs[i], read[i]);
    int patch_largest = 0;
#pragma unroll
    for (int i = 0; i < PATCH; i++) {
        int row_largest = 0;
#pragma unroll
        for (int j = 0; j < PATCH; j++) {
            values[i][j] = TRANSPOSE ? read[j][i] : read[i][j];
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
        float scale = mk_block_scale(&args.scales, largest[args.tiles ? 0 : row + i]);
        mk_store<mk_code_type(TYPE)>(args.codes, tile.codes.row + row + i, tile.codes.col + col, values[i], vf_reciprocal(scale));
        if (col == 0 && (!args.tiles || row + i == 0)) mk_set_scale(&args.scales, args.tiles ? tile.scale_row : tile.codes.row + row + i, tile.codes.col / MK_BLOCK, scale);
    }
}

static bool fits(const mk_cast_args *args, int n) { return mk_fits_packs(args->x, n) && mk_fits_packs(args->codes, n); }

template <int WIDE, int EACH> static void launch_quantize(mk_call *call, const mk_cast_args *args) {
    mk_items items = mk_pack_items(args->x.rows, args->x.cols, fits(args, WIDE) ? WIDE : 4, true);
    mk_launch(call, MK_BY_PACK_TYPE(fits(args, WIDE), args->x.type, quantize_rows, WIDE, EACH), mk_cover(items.count, EACH), *args, items);
}

void mk_cuda_quantize(mk_call *call, const mk_cast_args *args) {
    if (args->tiles || args->transpose) {
        auto kernel = args->transpose ? MK_BY_PACK_TYPE(fits(args, PATCH), args->x.type, quantize_tiles, true) : MK_BY_PACK_TYPE(fits(args, PATCH), args->x.type, quantize_tiles, false);
        return mk_launch(call, kernel, {mk_cast_tiles(args), TILE_THREADS}, *args);
    }
    int v = TUNE("EACH", 3);
    if (v == 1) return launch_quantize<8, 1>(call, args);
    if (v == 2) return launch_quantize<8, 2>(call, args);
    if (v == 3) return launch_quantize<16, 1>(call, args);
    launch_quantize<16, 2>(call, args);
}

template <int TYPE, int EACH> static __global__ void dequantize(MK_PARAMETER mk_cast_args args, MK_PARAMETER mk_items items) {
    constexpr int N = mk_pack_length(TYPE);
    mk_item mine[EACH];
    mk_pack<mk_code_type(TYPE), N> packs[EACH];
    float scales[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) mine[i] = mk_item_at(items, mk_min(mk_item_number<EACH>(i), items.count - 1));
    mk_start();
#pragma unroll
    for (int i = 0; i < EACH; i++) packs[i] = mk_load<mk_code_type(TYPE), N>(args.codes, mine[i].row, mine[i].index * N);
    if (args.scales.type == MK_F32 && !args.tiles) {
        /* The usual case is tested once, so that the loads go out together. */
#pragma unroll
        for (int i = 0; i < EACH; i++) scales[i] = mk_get_scale(&args.scales, mine[i].row, (uint64_t)mine[i].index / (MK_BLOCK / N));
    } else {
#pragma unroll
        for (int i = 0; i < EACH; i++) scales[i] = mk_get_scale(&args.scales, mk_scale_row(&args, mine[i].row), (uint64_t)mine[i].index / (MK_BLOCK / N));
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        float values[N];
        mk_unpack(packs[i], values);
        if (mk_item_number<EACH>(i) < items.count) mk_store<TYPE>(args.x, mine[i].row, mine[i].index * N, values, scales[i]);
    }
}

template <int EACH> static void launch_dequantize(mk_call *call, const mk_cast_args *args) {
    int n = mk_pack_length(args->x.type);
    mk_items items = mk_pack_items(args->x.rows, args->x.cols, fits(args, n) ? n : mk_pack_length(MK_GENERAL), false);
    mk_launch(call, MK_BY_PACK_TYPE(fits(args, n), args->x.type, dequantize, EACH), mk_cover(items.count, EACH), *args, items);
}

void mk_cuda_dequantize(mk_call *call, const mk_cast_args *args) {
    int v = TUNE("EACH", args->x.rows * args->x.cols < 1 << 20 ? 1 : 2);
    if (v == 1) return launch_dequantize<1>(call, args);
    if (v == 2) return launch_dequantize<2>(call, args);
    launch_dequantize<4>(call, args);
}
