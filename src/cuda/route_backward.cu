/* A team fills its token's row, then overwrites the chosen experts' places; the cache merges both. */
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"
#include "cuda/scores.cuh"

enum { THREADS = 128 };

MK_DEVICE void clear_row(const mk_matrix &m, char *row, bool whole_packs, int lane, int lanes) {
    int bytes = (int)(m.cols * mk_size(m.type));
    if (whole_packs) {
        for (int i = lane; i < bytes / 16; i += lanes) ((uint4 *)row)[i] = {};
    } else {
        for (int i = lane; i < bytes / 2; i += lanes) ((uint16_t *)row)[i] = 0;
    }
}

/* Slots that name one expert all get the sum of their gradients. */
template <int L, int SLOTS> MK_DEVICE void merge_repeats(const int (&ids)[SLOTS], const float (&grads)[SLOTS], int top_k, float (&sums)[SLOTS]) {
#pragma unroll
    for (int source = 0; source < SLOTS; source++) {
#pragma unroll(SLOTS == 1 ? L : 1)
        for (int lane = 0; lane < (SLOTS == 1 ? L : min(top_k - source * L, L)); lane++) {
            int id = __shfl_sync(MK_WARP, ids[source], lane, L);
            float grad = __shfl_sync(MK_WARP, grads[source], lane, L);
#pragma unroll
            for (int i = 0; i < SLOTS; i++) sums[i] += id == ids[i] ? grad : 0;
        }
    }
}

template <int L, int SLOTS>
static __global__ void __launch_bounds__(THREADS) route_backward(MK_PARAMETER mk_route_backward_args args, bool whole_packs) {
    const int64_t token = mk_min(mk_thread_index() / L, args.logits.rows - 1);
    const bool stores = mk_thread_index() / L == token;
    const int lane = threadIdx.x % L, top_k = (int)args.ids.cols, experts = (int)args.logits.cols;
    const char *row = mk_row(&args.logits, token);
    char *grad_row = mk_row(&args.grad_logits, token);
    mk_start();

    const bool padding = mk_is_padding(&args.mask, token), whole_row = mk_needs_whole_row(&args.rule);
    int ids[SLOTS];
    float grads[SLOTS], logits[SLOTS], shares[SLOTS], sums[SLOTS] = {};
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        bool live = i * L + lane < top_k && !padding;
        grads[i] = live ? mk_get_float(&args.grad_weights, token, i * L + lane) : 0;
        ids[i] = live ? mk_expert(mk_get_int(&args.ids, token, i * L + lane), experts) : MK_NO_EXPERT;
    }
#pragma unroll
    for (int i = 0; i < SLOTS; i++) logits[i] = mk_slot_logit(args.logits, row, ids[i]);
    if (stores && (padding || !whole_row)) clear_row(args.grad_logits, grad_row, whole_packs, lane, L);

    mk_softmax softmax = whole_row ? mk_row_softmax<L>(args.logits, row, lane) : mk_softmax{};
    mk_slot_shares<L>(args.rule, softmax, top_k, ids, logits, mk_slot_peak<L>(args.rule, ids, logits), shares);
    float mean = 0, total = 0;
#pragma unroll
    for (int i = 0; i < SLOTS; i++) mean += ids[i] < 0 ? 0 : shares[i] * grads[i];
    mean = mk_team_sum<L>(mean, top_k);
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        if (ids[i] < 0) continue;
        float by_log = mk_log_gradient(&args.rule, shares[i], grads[i], mean);
        grads[i] = by_log * mk_log_slope(args.rule.score, logits[i]);
        total += by_log;
    }
    merge_repeats<L>(ids, grads, top_k, sums);

    if (whole_row) {
        float spread = -mk_team_sum<L>(total) * softmax.inverse_sum;
#pragma unroll 4
        for (int e = lane; e < (stores && !padding ? experts : 0); e += L) {
            mk_store_float(args.logits.type, grad_row, e, mk_exp(mk_load_float(args.logits.type, row, e) - softmax.peak) * spread);
        }
#pragma unroll
        for (int i = 0; i < SLOTS; i++) sums[i] += mk_exp(logits[i] - softmax.peak) * spread;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SLOTS; i++) {
        if (stores && ids[i] >= 0) mk_store_float(args.logits.type, grad_row, ids[i], sums[i]);
    }
}

template <int L, int SLOTS> static void launch(mk_call *call, const mk_route_backward_args *args) {
    bool whole_packs = mk_fits_packs(args->grad_logits, 16 / (int)mk_size(args->grad_logits.type));
    mk_launch(call, route_backward<L, SLOTS>, {mk_ceil_div(args->logits.rows * L, THREADS), THREADS}, *args, whole_packs);
}

void mk_cuda_route_backward(mk_call *call, const mk_route_backward_args *args) {
    int64_t top_k = args->ids.cols, experts = args->logits.cols;
    /* mk_row_softmax wants 16 lanes for a long row. */
    int64_t most_experts_by_8 = mk_needs_whole_row(&args->rule) ? 32 : TUNE("BY8", 256);
    if (top_k <= 2 && experts <= 8) return launch<2, 1>(call, args);
    if (top_k <= 8 && experts <= most_experts_by_8) return launch<8, 1>(call, args);
    if (top_k <= 16) return launch<16, 1>(call, args);
    launch<32, MOEKIT_MAX_TOP_K / 32>(call, args);
}
