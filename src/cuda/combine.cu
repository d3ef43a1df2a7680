/* A thread sums one pack of a token, with a whole batch of its rows' loads in flight at once. */
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"

enum { THREADS = 128 };
/* A constant, so that the usual combine has no test for a start ahead of its loads. */
enum form { PLAIN, CODES, WITH_START };

/* `await_rows` is called once the first places are on their way. */
template <int TYPE, form FORM, int BATCH, int N, typename Wait>
MK_DEVICE void sum_pack(const mk_combine_args &args, const int32_t *places, int64_t token,
                        int64_t col, Wait await_rows) {
    constexpr bool FP8 = FORM == CODES;
    constexpr int SOURCE = FP8 ? mk_code_type(TYPE) : TYPE;
    const int top_k = (int)args.places.rows.cols;
    float sums[N] = {};
    if (FORM == WITH_START)
        mk_add_pack<false>(sums, mk_load<TYPE, N>(args.start, token, col, args.start.data), 1, 1,
                           true);
    const unsigned first_row = FORM == WITH_START ? args.first_row : 0;
    int first = 0, rows[BATCH];
    do {
        float weights[BATCH], scales[BATCH];
        mk_pack<SOURCE, N> packs[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            rows[i] = first + i < top_k ? (int)(places[first + i] - first_row) : -1;
        mk_load_weights(args.weights, token, first, weights);
        await_rows();
        if (MK_UNLIKELY(rows[1] == MOEKIT_NO_MORE_ROWS) && first == 0 && mk_is_copy(&args, token)) {
#pragma unroll
            for (float &sum : sums) sum = -0.0F;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            packs[i] =
                mk_load<SOURCE, N>(args.rows, rows[i], col, mk_is_row(&args.places, rows[i]));
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            scales[i] = FP8 && mk_is_row(&args.places, rows[i])
                            ? mk_get_scale(&args.row_scales, rows[i], (uint64_t)col / MK_BLOCK)
                            : 1;
        /* One factor carries the NaN of any lost row, which takes the fewest instructions. */
        bool lost = false;
#pragma unroll
        for (int row : rows) lost |= row + first_row == (unsigned)MOEKIT_LOST_ROW;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float factor = mk_is_row(&args.places, rows[i]) ? weights[i] : -0.0F;
            mk_add_pack<FP8>(sums, packs[i], scales[i], lost && i == BATCH - 1 ? NAN : factor,
                             true);
        }
        first += BATCH;
    } while (first < top_k && rows[BATCH - 1] != MOEKIT_NO_MORE_ROWS);
    mk_store(args.y, token, col, mk_make_pack<TYPE, N>(sums));
}

/* The launch bounds let the compiler spend registers on keeping all the loads ahead of the sums. */
template <int TYPE, form FORM, int BATCH, int LENGTH>
static __global__ void __launch_bounds__(THREADS, 1)
    combine(MK_PARAMETER mk_combine_args args, MK_PARAMETER mk_items items) {
    constexpr int N = LENGTH < mk_pack_length(TYPE) ? LENGTH : mk_pack_length(TYPE);
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int64_t token = item.row;
    if (token >= args.y.rows) return;
    const int32_t *places = mk_ints(&args.places.rows, token);
    if (item.index == 0) mk_prefetch(places);
    if (item.index == 0 && args.weights.data) mk_prefetch(mk_row(&args.weights, token));
    mk_start();
    sum_pack<TYPE, FORM, BATCH, N>(args, places, token, item.index * N, [] {});
}

/* A layer of the grid has a slab. No wait can hang, as a kernel starts only when all blocks of the
 * one before it have; and that one lets it start only once the places are ready. */
template <int TYPE>
static __global__ void __launch_bounds__(THREADS, 1)
    combine_slabs(MK_PARAMETER mk_combine_args args, MK_PARAMETER mk_items items, mk_slabs slabs) {
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int64_t token = item.row, col = blockIdx.y * slabs.cols + 8 * item.index;
    mk_let_next_start();
    /* Or this kernel might end before the one that it follows. */
    if (blockIdx.y == gridDim.y - 1 && blockIdx.x == gridDim.x - 1) mk_wait_for_inputs();
    const bool has_pack = token < args.y.rows && col < args.y.cols;
    const unsigned lanes = __ballot_sync(MK_WARP, has_pack);
    if (!has_pack) return;
    const int32_t *places = mk_ints(&args.places.rows, token);
    sum_pack<TYPE, WITH_START, 8, 8>(args, places, token, col, [&] {
#if __CUDA_ARCH__ >= 900
        for (int count, tiles = __ldcg(slabs.tiles);; __nanosleep(200)) {
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                         : "=r"(count)
                         : "l"(slabs.counts + blockIdx.y)
                         : "memory");
            if (count == tiles) return;
        }
#endif
    });
    /* Eight lanes have read a line of L2 in each row, which need never be written to memory. */
    __syncwarp(lanes);
    for (int slot = threadIdx.x % 8; slot < args.places.rows.cols; slot += 8) {
        if (mk_is_row(&args.places, places[slot]))
            asm volatile("discard.global.L2 [%0], 128;" ::"l"(
                             mk_pack_at<TYPE, 8>(args.rows, places[slot], col & -64))
                         : "memory");
    }
}

static __global__ void combine_ints(MK_PARAMETER mk_combine_args args,
                                    MK_PARAMETER mk_items items) {
    mk_item item = mk_item_at(items, mk_thread_index());
    mk_start();
    if (item.row < args.y.rows)
        mk_ints(&args.y, item.row)[item.index] = mk_combine_ints(&args, item.row, item.index);
}

template <form FORM, int BATCH, int LENGTH>
static void launch(mk_call *call, const mk_combine_args *args) {
    int n = (int)mk_min(mk_pack_length(args->y.type), LENGTH);
    bool fits = mk_fits_packs(args->rows, n) && mk_fits_packs(args->y, n) &&
                (!args->start.data || mk_fits_packs(args->start, n)) &&
                (args->fp8 || args->rows.type == args->y.type); /* only general packs convert */
    mk_items items =
        mk_pack_items(args->y.rows, args->y.cols, fits ? n : mk_pack_length(MK_GENERAL), false);
    mk_launch(call, MK_BY_PACK_TYPE(fits, args->y.type, combine, FORM, BATCH, LENGTH),
              mk_cover(items.count, THREADS), *args, items);
}

void mk_cuda_combine(mk_call *call, const mk_combine_args *args) {
    int64_t top_k = args->places.rows.cols, elements = args->y.rows * args->y.cols;
    if (args->y.type == MK_I32) {
        mk_items items = mk_make_items(args->y.rows, args->y.cols);
        return mk_launch(call, combine_ints, mk_cover(items.count), *args, items);
    }
    /* A full GPU has enough loads in flight anyway, and gains from threads with few registers. An
     * almost empty one finishes soonest with one batch and short packs. */
    bool full = elements >= 1 << 23, almost_empty = elements <= 1 << 18;
    if (args->fp8)
        return top_k <= 2 ? launch<CODES, 2, 8>(call, args) : launch<CODES, 8, 8>(call, args);
    if (args->start.data || args->first_row)
        return top_k <= 2 || full ? launch<WITH_START, 2, 8>(call, args)
                                  : launch<WITH_START, 8, 8>(call, args);
    if (top_k <= 2 || full) return launch<PLAIN, 2, 8>(call, args);
    if (top_k <= 4) return launch<PLAIN, 4, 8>(call, args);
    if (top_k <= 8)
        return almost_empty ? launch<PLAIN, 8, 4>(call, args) : launch<PLAIN, 8, 8>(call, args);
    return almost_empty ? launch<PLAIN, 10, 4>(call, args) : launch<PLAIN, 10, 8>(call, args);
}

bool mk_cuda_combines_slabs(const mk_combine_args &args) {
    return mk_fits_packs(args.rows, 64) &&
           ((int64_t)args.rows.data | args.rows.stride) % 128 == 0 && mk_fits_packs(args.y, 8) &&
           (!args.start.data || mk_fits_packs(args.start, 8));
}

void mk_cuda_combine_slabs(mk_call *call, const mk_combine_args &args, const mk_slabs &slabs) {
    const mk_items items = mk_make_items(args.y.rows, slabs.cols / 8);
    mk_launch_shape shape = {mk_ceil_div(items.count, THREADS), THREADS};
    shape.layers = (unsigned)mk_ceil_div(args.y.cols, slabs.cols);
    mk_launch(call, args.y.type == MK_BF16 ? combine_slabs<MK_BF16> : combine_slabs<MK_F16>, shape,
              args, items, slabs);
}
