/* A team builds its token's row in shared memory and writes it out whole: scattering four bytes at
 * a time into global memory would cost more than the row. */
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"
#include "cuda/scores.cuh"

enum { THREADS = 128 };

/* Slots that name one expert all get the sum of their gradients. */
template <int L, int SLOTS>
MK_DEVICE void merge_repeats(const int (&ids)[SLOTS], int top_k, float (&grads)[SLOTS]) {
    float sums[SLOTS] = {};
#pragma unroll
    for (int source = 0; source < SLOTS; source++) {
#pragma unroll 1
        for (int lane = 0; lane < min(top_k - source * L, L); lane++) {
            int id = __shfl_sync(MK_WARP, ids[source], lane, L);
            float grad = __shfl_sync(MK_WARP, grads[source], lane, L);
#pragma unroll
            for (int i = 0; i < SLOTS; i++) sums[i] += id == ids[i] ? grad : 0;
        }
    }
#pragma unroll
    for (int i = 0; i < SLOTS; i++) grads[i] = sums[i];
}

template <int L> MK_DEVICE bool any_repeats(int id) {
    bool repeats = false;
#pragma unroll
    for (int distance = 1; distance <= L / 2; distance++)
        repeats |= id == __shfl_sync(MK_WARP, id, threadIdx.x + distance, L);
    return __any_sync(MK_WARP, repeats && id >= 0);
}

static bool is_common(const mk_route_backward_args *args) {
    return args->ids.type == MK_I32 && args->grad_weights.type == MK_F32 && !args->mask.data &&
           args->rule.normalize && !mk_needs_whole_row(&args->rule) &&
           args->rule.score != MOEKIT_SCORE_SQRT_SOFTPLUS;
}

/* Unless TYPE is general, restates what is_common found, where the compiler can see it. */
template <int TYPE, int SCORE> MK_DEVICE void assume_common(mk_route_backward_args &args) {
    if (TYPE == MK_GENERAL) return;
    args.logits.type = TYPE == MK_F32 ? MK_F32 : MK_BF16;
    args.ids.type = MK_I32;
    args.grad_weights.type = MK_F32;
    args.mask.data = nullptr;
    args.rule.score = SCORE;
    args.rule.normalize = true;
    if (SCORE == MOEKIT_SCORE_SOFTMAX) args.rule.epsilon = 0;
}

template <int L>
MK_DEVICE void copy_packs(uint4 *target, const uint4 *source, int packs, int lane) {
    constexpr int EACH = L < 8 ? 1 : 4;
#pragma unroll 1
    for (int first = lane; first < packs; first += EACH * L) {
        uint4 values[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) values[i] = source[min(first + i * L, packs - 1)];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (first + i * L < packs) target[first + i * L] = values[i];
        }
    }
}

template <int TYPE, int SCORE, int L, int SLOTS>
static __global__ void __launch_bounds__(THREADS)
    route_backward(mk_route_backward_args args, int packs, bool whole_packs) {
    extern __shared__ uint4 shared_rows[];
    assume_common<TYPE, SCORE>(args);
    const unsigned own_token = blockIdx.x * (THREADS / L) + threadIdx.x / L,
                   token = min(own_token, (unsigned)args.logits.rows - 1);
    const int lane = threadIdx.x % L, top_k = (int)args.ids.cols, experts = (int)args.logits.cols;
    const mk_type type = args.logits.type;
    const char *row = mk_row(&args.logits, token);
    char *grad_row = mk_row(&args.grad_logits, token);
    uint4 *staged = shared_rows + threadIdx.x / L * packs;
    if (lane < 2) mk_prefetch(lane ? mk_row(&args.ids, token) : mk_row(&args.grad_weights, token));
    for (int i = lane; i < packs; i += L) staged[i] = {};
    __syncwarp();
    mk_start_by_grid_size();

    const bool padding = mk_is_padding(&args.mask, token),
               whole_row = mk_needs_whole_row(&args.rule);
    int ids[SLOTS];
    float grads[SLOTS], logits[SLOTS], shares[SLOTS];
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        bool live = i * L + lane < top_k && !padding;
        grads[i] = live ? mk_get_float(&args.grad_weights, token, i * L + lane) : 0;
        ids[i] = mk_expert(live ? mk_get_int(&args.ids, token, i * L + lane) : -1, experts);
    }
#pragma unroll
    for (int i = 0; i < SLOTS; i++) logits[i] = mk_slot_logit(args.logits, row, ids[i]);
    const bool repeats = SLOTS > 1 || any_repeats<L>(ids[0]);

    mk_softmax softmax = whole_row ? mk_row_softmax<L>(args.logits, row, lane) : mk_softmax{};
    mk_slot_shares<L>(args.rule, softmax, top_k, ids, logits,
                      mk_slot_peak<L>(args.rule, ids, logits), shares);
    float mean = 0, total = 0;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) mean += ids[i] < 0 ? 0 : shares[i] * grads[i];
    mean = mk_team_sum<L>(mean);
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        if (SLOTS > 1 && ids[i] < 0) continue;
        float by_log = mk_log_gradient(&args.rule, shares[i], grads[i], mean);
        grads[i] = by_log * mk_log_slope(args.rule.score, logits[i]);
        total += ids[i] < 0 ? 0 : by_log;
    }
    if (MK_UNLIKELY(repeats)) merge_repeats<L>(ids, top_k, grads);

    if (whole_row) {
        float spread = -mk_team_sum<L>(total) * softmax.inverse_sum;
#pragma unroll 4
        for (int e = lane; e < (padding ? 0 : experts); e += L)
            mk_store_float(type, (char *)staged, e,
                           mk_exp(mk_load_float(type, row, e) - softmax.peak) * spread);
#pragma unroll
        for (int i = 0; i < SLOTS; i++) grads[i] += mk_exp(logits[i] - softmax.peak) * spread;
        __syncwarp();
    }
    bool invalid = false;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        if (ids[i] >= 0) mk_store_float(type, (char *)staged, ids[i], grads[i]);
        invalid |= ids[i] == MK_INVALID_EXPERT;
    }
    __syncwarp();
    if (MK_UNLIKELY(__any_sync(MK_WARP, invalid))) {
        const int spoiled = mk_team_any<L>(invalid) ? packs : 0;
#pragma unroll 1
        for (int i = lane; i < spoiled; i += L)
            staged[i] = {~0U, ~0U, ~0U, ~0U}; /* NaN in any type */
        __syncwarp();
    }
    if (own_token != token) return;
    if (TYPE != MK_GENERAL || whole_packs) {
        copy_packs<L>((uint4 *)grad_row, staged, packs, lane);
    } else {
        for (int i = lane; i < experts * (int)mk_size(type) / 2; i += L)
            ((uint16_t *)grad_row)[i] = ((uint16_t *)staged)[i];
    }
}

template <int L, int SLOTS> static void launch(mk_call *call, const mk_route_backward_args *args) {
    mk_type type = args->logits.type;
    bool whole_packs = mk_fits_packs(args->grad_logits, mk_pack_length(type));
    int packs = (int)mk_ceil_div(args->logits.cols, mk_pack_length(type));
    auto kernel = route_backward<MK_GENERAL, 0, L, SLOTS>;
    if constexpr (SLOTS == 1) {
        bool common = whole_packs && is_common(args),
             softmax = args->rule.score == MOEKIT_SCORE_SOFTMAX;
        if (common && type == MK_F32)
            kernel = softmax ? route_backward<MK_F32, MOEKIT_SCORE_SOFTMAX, L, 1>
                             : route_backward<MK_F32, MOEKIT_SCORE_SIGMOID, L, 1>;
        if (common && type == MK_BF16 && softmax)
            kernel = route_backward<MK_BF16, MOEKIT_SCORE_SOFTMAX, L, 1>;
    }
    mk_launch(
        call, kernel,
        {mk_ceil_div(args->logits.rows * L, THREADS), THREADS, THREADS / L * packs * sizeof(uint4)},
        *args, packs, whole_packs);
}

void mk_cuda_route_backward(mk_call *call, const mk_route_backward_args *args) {
    int64_t top_k = args->ids.cols, experts = args->logits.cols;
    /* mk_row_softmax wants 16 lanes for a long row. */
    int64_t most_experts_by_8 = mk_needs_whole_row(&args->rule) ? 32 : 128;
    if (top_k <= 2 && experts <= 8) return launch<2, 1>(call, args);
    if (top_k <= 8 && experts <= most_experts_by_8) return launch<8, 1>(call, args);
    if (top_k <= 16 && experts <= 1024) return launch<16, 1>(call, args);
    launch<32, MOEKIT_MAX_TOP_K / 32>(call, args);
}
