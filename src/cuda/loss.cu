/* Three steps: each sequence's factor, each token's term or gradient, and the terms' sum. */
#include "cuda/kernels.cuh"
#include "cuda/scores.cuh"

#include "math/losses.h"

enum { THREADS = 256, SUM_THREADS = 1024, MOST_BLOCKS = 2048 };

static __global__ void __launch_bounds__(SUM_THREADS)
    weigh_sequences(MK_PARAMETER mk_loss_args args) {
    mk_start();
    int tokens = threadIdx.x == 0 ? args.length : 0;
    double slots = 0;
    for (int64_t i = threadIdx.x; args.mask.data && i < args.length; i += blockDim.x)
        tokens -= mk_is_padding(&args.mask, (int64_t)blockIdx.x * args.length + i);
    for (int e = threadIdx.x; e < args.counts.cols; e += blockDim.x) {
        const int64_t count = mk_get_int(&args.counts, blockIdx.x, e);
        slots += count < 0 ? (double)NAN : (double)count;
    }
    float factor = mk_loss_factor(&args, mk_block_sum(tokens), mk_block_sum(slots));
    if (threadIdx.x == 0) args.factors[blockIdx.x] = factor;
}

MK_DEVICE int live_sequences(const mk_loss_args &args) {
    int live = 0;
    for (int64_t i = threadIdx.x; i < args.sequences; i += blockDim.x) live += args.factors[i] != 0;
    return max(mk_block_sum(live), 1);
}

MK_DEVICE float count_of(const mk_loss_args &args, int sequence, int expert) {
    return args.counts.data ? (float)mk_get_int(&args.counts, sequence, expert) : 0;
}

/* A warp a token. */
static __global__ void __launch_bounds__(THREADS) handle_tokens(MK_PARAMETER mk_loss_args args) {
    const int lane = threadIdx.x % 32, experts = (int)args.logits.cols;
    const mk_type type = args.logits.type;
    mk_start();
    const float outer =
        args.loss ? 1 : mk_get_float(&args.grad_loss, 0, 0) / (float)live_sequences(args);
    for (int64_t token = mk_thread_index() / 32; token < args.logits.rows;
         token += gridDim.x * (THREADS / 32)) {
        const char *row = mk_row(&args.logits, token);
        const int sequence = (int)token / args.length;
        const bool padding = mk_is_padding(&args.mask, token);
        float factor = outer * args.factors[sequence],
              peak = mk_row_peak<32>(args.logits, row, lane), sum = 0, dot = 0;
        for (int e = lane; e < experts; e += 32) {
            float score = mk_relative_score(args.score, mk_load_float(type, row, e), peak);
            sum += score;
            dot = fmaf(score, count_of(args, sequence, e), dot);
        }
        mk_loss_term term =
            mk_make_loss_term(args.counts.data, peak, mk_team_sum<32>(sum), mk_team_sum<32>(dot));
        if (args.loss && lane == 0) args.terms[token] = padding ? 0 : term.value * factor;
        for (int e = lane; !args.loss && e < experts; e += 32) {
            float logit = mk_load_float(type, row, e);
            float grad = mk_loss_gradient(&term, args.score, logit,
                                          mk_relative_score(args.score, logit, peak),
                                          count_of(args, sequence, e));
            mk_store_float(type, mk_row(&args.grad_logits, token), e, padding ? 0 : grad * factor);
        }
    }
}

static __global__ void __launch_bounds__(SUM_THREADS) sum_terms(MK_PARAMETER mk_loss_args args) {
    mk_start();
    double sum = 0;
#pragma unroll 8
    for (int64_t token = threadIdx.x; token < args.logits.rows; token += SUM_THREADS)
        sum += args.terms[token];
    sum = mk_block_sum(sum) / live_sequences(args);
    if (threadIdx.x == 0) *args.loss = (float)sum;
}

void mk_cuda_loss(mk_call *call, const mk_loss_args *args) {
    if (args->logits.rows) {
        mk_launch(call, weigh_sequences, {args->sequences, args->length > 2048 ? SUM_THREADS : 128},
                  *args);
        mk_launch(call, handle_tokens,
                  {mk_min(mk_ceil_div(args->logits.rows * 32, THREADS), MOST_BLOCKS), THREADS},
                  *args);
    }
    if (args->loss) mk_launch(call, sum_terms, {1, SUM_THREADS}, *args);
}
