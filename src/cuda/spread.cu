/* Moving rows to and from the windows of expert parallelism. The device knows how many rows there
 * are and the caller may cap the multiprocessors, so the grids stride over their items. */
#include "cuda/kernels.cuh"
#include "cuda/scatter.cuh"

enum { BATCH = 8, FREE_THREADS = 256, CAPPED_THREADS = 512, MOST_BLOCKS = 1 << 13 };

static mk_launch_shape cover(int64_t threads, const mk_reach &reach) {
    if (reach.max_sms)
        return {mk_min(mk_ceil_div(threads, CAPPED_THREADS), reach.max_sms), CAPPED_THREADS};
    mk_launch_shape shape = mk_cover(threads, FREE_THREADS);
    shape.blocks = mk_min(shape.blocks, MOST_BLOCKS);
    return shape;
}

MK_DEVICE int64_t grid_threads() { return (int64_t)gridDim.x * blockDim.x; }

/* Whole warps go round together, so the last one has items past the end. */
#define FOR_ITEMS(number, count)                                                                   \
    for (int64_t number = mk_thread_index(); number - threadIdx.x % 32 < (count);                  \
         number += grid_threads())

MK_DEVICE mk_matrix row_at(const mk_matrix &model, char *address) {
    return {address, 1, model.cols, 0, model.type};
}

MK_DEVICE mk_scales scales_at(mk_scales model, char *address) {
    model.data = address;
    return model;
}

MK_DEVICE void load_addresses(char *const *all, int64_t token, int top_k, int first,
                              char *(&addresses)[BATCH]) {
#pragma unroll
    for (int i = 0; i < BATCH; i++)
        addresses[i] = first + i < top_k ? all[token * top_k + first + i] : nullptr;
}

template <bool FP8, typename Piece>
MK_DEVICE void write_everywhere(const mk_spread_args &args, int64_t token, int64_t byte,
                                const Piece &piece, float scale) {
    for (int first = 0; first < args.top_k; first += BATCH) {
        char *addresses[BATCH];
        load_addresses(args.addresses, token, (int)args.top_k, first, addresses);
#pragma unroll
        for (char *address : addresses) {
            if (!address) continue;
            mk_write_piece(row_at(args.rows, address), 0, byte, piece);
            if (!FP8 || (byte & (MK_BLOCK - 1))) continue;
            const mk_scales scales =
                scales_at(args.row_scales, address + (args.row_scales.data - args.rows.data));
            mk_set_scale(&scales, 0, (uint64_t)byte / MK_BLOCK, scale);
        }
    }
}

template <typename Piece, bool FP8>
static __global__ void __launch_bounds__(CAPPED_THREADS)
    spread_copies(MK_PARAMETER mk_spread_args args, MK_PARAMETER mk_items items) {
    mk_start_one_ahead();
    const int64_t tokens = *args.reach.count;
    FOR_ITEMS(number, tokens * items.width) {
        const mk_item item = mk_item_at(items, number);
        const int64_t byte = item.index * sizeof(Piece);
        if (item.row >= tokens) continue;
        Piece piece = {};
        mk_read_piece(args.x, item.row, byte, piece);
        const bool has_scale = FP8 && (byte & (MK_BLOCK - 1)) == 0;
        write_everywhere<FP8>(
            args, item.row, byte, piece,
            has_scale ? mk_get_scale(&args.x_scales, item.row, (uint64_t)byte / MK_BLOCK) : 1);
    }
}

template <int TYPE>
static __global__ void __launch_bounds__(CAPPED_THREADS)
    spread_codes(MK_PARAMETER mk_spread_args args, MK_PARAMETER mk_items items) {
    constexpr int N = mk_codes_a_piece(TYPE);
    mk_start_one_ahead();
    const int64_t tokens = *args.reach.count;
    FOR_ITEMS(number, tokens * items.width) {
        const mk_item item = mk_item_at(items, number);
        const int64_t col = item.index * N;
        const bool live = item.row < tokens && col < args.x.cols;
        float scale;
        const auto codes =
            mk_quantize_pack(mk_load<TYPE, N>(args.x, item.row, col, live), args.row_scales, scale);
        if (live) write_everywhere<true>(args, item.row, col, codes, scale);
    }
}

void mk_cuda_spread(mk_call *call, const mk_spread_args *args) {
    const bool fp8 = args->row_scales.blocks, quantizes = fp8 && !args->x_scales.data;
    const int n = 16 / (int)mk_size(args->rows.type);
    const bool wide = mk_fits_packs(args->x, n) && mk_fits_packs(args->rows, n);
    const mk_items items =
        mk_pack_items(args->x.rows, mk_row_bytes(&args->rows), wide ? 16 : 4, quantizes);
    const auto copy =
        wide ? (fp8 ? spread_copies<mk_wide_piece, true> : spread_copies<mk_wide_piece, false>)
             : (fp8 ? spread_copies<mk_narrow_piece, true> : spread_copies<mk_narrow_piece, false>);
    mk_launch(call, quantizes ? MK_BY_PACK_TYPE(wide, args->x.type, spread_codes) : copy,
              cover(items.count, args->reach), *args, items);
}

enum { IN_FLIGHT = 4, ONE_WAVE = 1024 };

template <typename Piece>
static __global__ void __launch_bounds__(CAPPED_THREADS)
    fetch(MK_PARAMETER mk_fetch_args args, MK_PARAMETER mk_items items) {
    mk_start_one_ahead();
    const int64_t rows = *args.reach.count;
    for (int64_t number = (int64_t)blockIdx.x * blockDim.x * IN_FLIGHT + threadIdx.x;
         number < rows * items.width; number += IN_FLIGHT * grid_threads()) {
        mk_item mine[IN_FLIGHT];
        int from[IN_FLIGHT];
        Piece pieces[IN_FLIGHT] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            mine[i] = mk_item_at(items, number + i * blockDim.x);
            from[i] = mine[i].row < rows ? args.from[mine[i].row] : MK_KEEP_ROW;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            if (from[i] >= 0)
                mk_read_piece(args.source, from[i], mine[i].index * sizeof(Piece), pieces[i]);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const uint64_t byte = mine[i].index * sizeof(Piece);
            if (from[i] == MK_KEEP_ROW) continue;
            mk_write_piece(args.target, (int)mine[i].row, byte, pieces[i]);
            if (args.target_scales.blocks && byte % MK_BLOCK == 0)
                mk_set_scale(
                    &args.target_scales, mine[i].row, byte / MK_BLOCK,
                    from[i] < 0 ? 1 : mk_get_scale(&args.source_scales, from[i], byte / MK_BLOCK));
        }
    }
}

void mk_cuda_fetch(mk_call *call, const mk_fetch_args *args) {
    const int n = 16 / (int)mk_size(args->target.type);
    const bool wide = mk_fits_packs(args->source, n) && mk_fits_packs(args->target, n);
    const mk_items items =
        mk_pack_items(args->target.rows, mk_row_bytes(&args->target), wide ? 16 : 4, false);
    mk_launch_shape shape = cover(mk_ceil_div(items.count, IN_FLIGHT), args->reach);
    /* The buffer is for the worst case, so mostly unused. */
    shape.blocks = mk_min(shape.blocks, ONE_WAVE);
    mk_launch(call, wide ? fetch<mk_wide_piece> : fetch<mk_narrow_piece>, shape, *args, items);
}

template <int TYPE, bool FP8, bool WITH_START = false>
static __global__ void __launch_bounds__(CAPPED_THREADS, 1)
    sum_floats(MK_PARAMETER mk_combine_args args, MK_PARAMETER mk_items items) {
    constexpr int N = mk_pack_length(TYPE), SOURCE = FP8 ? mk_code_type(TYPE) : TYPE;
    const int top_k = (int)args.places.rows.cols;
    mk_start_one_ahead();
    const int64_t tokens = *args.reach.count;
    FOR_ITEMS(number, tokens * items.width) {
        const mk_item item = mk_item_at(items, number);
        const int64_t col = item.index * N;
        if (item.row >= tokens) continue;
        float sums[N] = {};
        if (WITH_START)
            mk_add_pack<false>(sums, mk_load<TYPE, N>(args.start, item.row, col), 1, 1, true);
        for (int first = 0; first < top_k; first += BATCH) {
            char *addresses[BATCH];
            float weights[BATCH], scales[BATCH];
            mk_pack<SOURCE, N> packs[BATCH];
            load_addresses(args.addresses, item.row, top_k, first, addresses);
            mk_load_weights(args.weights, item.row, first, weights);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                packs[i] =
                    mk_load<SOURCE, N>(row_at(args.rows, addresses[i]), 0, col, addresses[i]);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const mk_scales own = scales_at(args.row_scales, addresses[i] + args.scales_offset);
                scales[i] =
                    FP8 && addresses[i] ? mk_get_scale(&own, 0, (uint64_t)col / MK_BLOCK) : 1;
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                mk_add_pack<FP8>(sums, packs[i], scales[i], weights[i], addresses[i]);
        }
        mk_store(args.y, item.row, col, mk_make_pack<TYPE, N>(sums));
    }
}

static __global__ void __launch_bounds__(CAPPED_THREADS)
    sum_ints(MK_PARAMETER mk_combine_args args, MK_PARAMETER mk_items items) {
    mk_start_one_ahead();
    const int64_t tokens = *args.reach.count;
    FOR_ITEMS(number, tokens * items.width) {
        const mk_item item = mk_item_at(items, number);
        if (item.row < tokens)
            mk_ints(&args.y, item.row)[item.index] = mk_combine_ints(&args, item.row, item.index);
    }
}

void mk_cuda_sum(mk_call *call, const mk_combine_args *args) {
    const mk_type type = args->y.type;
    const bool fits = mk_fits_packs(args->rows, mk_pack_length(type)) &&
                      mk_fits_packs(args->y, mk_pack_length(type)) &&
                      (!args->start.data || mk_fits_packs(args->start, mk_pack_length(type)));
    const int n = type == MK_I32 ? 1 : mk_pack_length(fits ? type : MK_GENERAL);
    const mk_items items = mk_pack_items(args->y.rows, args->y.cols, n, false);
    const auto kernel = type == MK_I32     ? sum_ints
                        : args->fp8        ? MK_BY_PACK_TYPE(fits, type, sum_floats, true)
                        : args->start.data ? MK_BY_PACK_TYPE(fits, type, sum_floats, false, true)
                                           : MK_BY_PACK_TYPE(fits, type, sum_floats, false);
    mk_launch(call, kernel, cover(items.count, args->reach), *args, items);
}
