#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"

#include "math/curves.h"

template <int N> struct halves { float gate[N], up[N]; };

/* The gates, or the ups after them, as a matrix of their own. */
MK_DEVICE mk_matrix half_of(mk_matrix x, int64_t width, bool second) {
    x.data += second ? width * mk_size(x.type) : 0;
    x.cols = width;
    return x;
}

template <int TYPE, int N>
MK_DEVICE halves<N> load_halves(const mk_activate_args &args, int64_t row, int64_t col, bool live) {
    halves<N> h;
    if (args.recipe.interleaved) {
        float both[2 * N];
        mk_unpack(mk_load<TYPE, 2 * N>(args.x, row, 2 * col, live), both);
#pragma unroll
        for (int i = 0; i < N; i++) {
            h.gate[i] = both[2 * i];
            h.up[i] = both[2 * i + 1];
        }
    } else {
        mk_pack<TYPE, N> gate =
            mk_load<TYPE, N>(half_of(args.x, args.y.cols, false), row, col, live);
        mk_pack<TYPE, N> up = mk_load<TYPE, N>(half_of(args.x, args.y.cols, true), row, col,
                                               live && args.recipe.gated);
        mk_unpack(gate, h.gate);
        mk_unpack(up, h.up);
    }
    return h;
}

template <int TYPE, int N>
MK_DEVICE void store_halves(const mk_activate_args &args, int64_t row, int64_t col,
                            const halves<N> &h) {
    if (args.recipe.interleaved) {
        float both[2 * N];
#pragma unroll
        for (int i = 0; i < 2 * N; i++) both[i] = i % 2 ? h.up[i / 2] : h.gate[i / 2];
        return mk_store(args.grad_x, row, 2 * col, mk_make_pack<TYPE, 2 * N>(both));
    }
    mk_store(half_of(args.grad_x, args.y.cols, false), row, col, mk_make_pack<TYPE, N>(h.gate));
    if (args.recipe.gated)
        mk_store(half_of(args.grad_x, args.y.cols, true), row, col, mk_make_pack<TYPE, N>(h.up));
}

MK_INLINE constexpr int pack_length(int type, bool fp8) {
    return fp8 && type != MK_GENERAL ? 16 : mk_pack_length(type);
}

/* The curves from this one on are rare, and share kernels that tell them apart as they run. */
enum { RARE = MK_CLAMPED_SWISH };

template <int CURVE> MK_DEVICE int curve_of(const mk_activation &recipe) {
    return CURVE == RARE && recipe.curve > CURVE ? recipe.curve : CURVE;
}

/* With FP8 output the arithmetic takes as long as the memory, so PLAIN leaves out the limit, the
 * weights, interleaving and ungated twins. */
template <int TYPE, int CURVE, bool FP8, bool PLAIN>
static __global__ void activate(mk_activate_args args, MK_PARAMETER mk_items items) {
    if (PLAIN) args.recipe.interleaved = false;
    if (PLAIN || (CURVE != RARE && !mk_may_be_gated(CURVE)))
        args.recipe.gated = mk_may_be_gated(CURVE);
    constexpr int N = pack_length(TYPE, FP8);
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int64_t row = item.row, col = item.index * N;
    const bool live = row < args.y.rows && col < args.y.cols;
    if (live && TYPE != MK_GENERAL) {
        /* Whether in halves or interleaved, the threads of a row cover all of it this way. */
        mk_prefetch(mk_pack_at<TYPE, N>(args.x, row, col));
        if (args.recipe.gated) mk_prefetch(mk_pack_at<TYPE, N>(args.x, row, args.y.cols + col));
    }
    mk_start_by_grid_size();
    float weight = live && !PLAIN ? mk_get_weight(&args.weights, 0, row) : 1, y[N];
    halves<N> h = load_halves<TYPE, N>(args, row, col, live);
#pragma unroll
    for (int i = 0; i < N; i++) {
        if (!PLAIN) mk_clamp_halves(&args.recipe, &h.gate[i], &h.up[i]);
        y[i] =
            mk_activate(curve_of<CURVE>(args.recipe), nullptr, &args.recipe, h.gate[i], h.up[i]) *
            weight;
    }
    if (FP8 && !PLAIN && args.scales.most_multiplier)
        return mk_quantize_and_store<TYPE, true>(args.y, args.scales, row, col, y, live);
    if (FP8) return mk_quantize_and_store<TYPE, false>(args.y, args.scales, row, col, y, live);
    if (live) mk_store(args.y, row, col, mk_make_pack<TYPE, N>(y));
}

/* Returns these elements' part in the gradient of the row's weight. */
template <int TYPE, int CURVE>
MK_DEVICE float differentiate(const mk_activate_args &args, int64_t row, int64_t col) {
    constexpr int N = mk_pack_length(TYPE);
    float weight = mk_get_weight(&args.weights, 0, row), grad[N], grad_weight = 0;
    mk_pack<TYPE, N> grad_pack = mk_load<TYPE, N>(args.y, row, col);
    halves<N> h = load_halves<TYPE, N>(args, row, col, true);
    mk_unpack(grad_pack, grad);
#pragma unroll
    for (int i = 0; i < N; i++) {
        mk_activation_grads grads =
            mk_activate_backward(curve_of<CURVE>(args.recipe), nullptr, &args.recipe, grad[i],
                                 h.gate[i], h.up[i], weight);
        h.gate[i] = grads.gate;
        h.up[i] = grads.up;
        grad_weight += grads.weight;
    }
    store_halves<TYPE>(args, row, col, h);
    return grad_weight;
}

/* An item is a pack or, when the weights' gradient needs a sum, a lane of the warp that has the
 * row. */
template <int TYPE, int CURVE>
static __global__ void activate_backward(MK_PARAMETER mk_activate_args args,
                                         MK_PARAMETER mk_items items) {
    constexpr int N = mk_pack_length(TYPE);
    const mk_item item = mk_item_at(items, mk_thread_index());
    mk_start();
    if (item.row >= args.x.rows) return;
    float grad_weight = 0;
    for (int64_t col = item.index * N; col < args.y.cols; col += items.width * N)
        grad_weight += differentiate<TYPE, CURVE>(args, item.row, col);
    if (!args.grad_weights.data) return;
    grad_weight = mk_team_sum<32>(grad_weight);
    if (item.index == 0) mk_floats(&args.grad_weights, 0)[item.row] = grad_weight;
}

template <int CURVE>
static void launch(mk_call *call, const mk_activate_args *args, bool backward) {
    bool fp8 = args->scales.data;
    int n = pack_length(args->x.type, fp8);
    bool fits = mk_fits_packs(args->x, n) && mk_fits_packs(args->y, n) &&
                (!backward || mk_fits_packs(args->grad_x, n));
    mk_items items =
        args->grad_weights.data
            ? mk_make_items(args->x.rows, 32)
            : mk_pack_items(args->x.rows, args->y.cols, fits ? n : mk_pack_length(MK_GENERAL), fp8);
    auto forward = fp8 ? MK_BY_PACK_TYPE(fits, args->x.type, activate, CURVE, true, false)
                       : MK_BY_PACK_TYPE(fits, args->x.type, activate, CURVE, false, false);
    if constexpr (CURVE != RARE) {
        const mk_activation &recipe = args->recipe;
        const bool plain = recipe.gate_limit == INFINITY && recipe.up_limit == INFINITY &&
                           !args->weights.data && !recipe.interleaved &&
                           !args->scales.most_multiplier && recipe.gated == mk_may_be_gated(CURVE);
        if (plain && fits && args->x.type == MK_BF16)
            forward =
                fp8 ? activate<MK_BF16, CURVE, true, true> : activate<MK_BF16, CURVE, false, true>;
    }
    mk_launch(call,
              backward ? MK_BY_PACK_TYPE(fits, args->x.type, activate_backward, CURVE) : forward,
              mk_cover(items.count), *args, items);
}

#define LAUNCHER(curve, unused) launch < (int)curve<RARE ? (int)curve : RARE>,
static void (*const LAUNCHERS[])(mk_call *, const mk_activate_args *,
                                 bool) = {MK_CURVES(LAUNCHER, 0)};

void mk_cuda_activate(mk_call *call, const mk_activate_args *args) {
    LAUNCHERS[args->recipe.curve](call, args, false);
}
void mk_cuda_activate_backward(mk_call *call, const mk_activate_args *args) {
    LAUNCHERS[args->recipe.curve](call, args, true);
}
