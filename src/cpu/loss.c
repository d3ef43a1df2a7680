/* Both losses are a sum of one term a token, taken in token order whatever the threads do. */
#include "cpu/kernels.h"
#include "cpu/scores.h"

#include "math/losses.h"

typedef struct {
    const mk_loss_args *args;
    int64_t live_sequences;
} job;

static int64_t weigh_sequences(const mk_loss_args *args) {
    int64_t live = 0;
    for (int64_t sequence = 0; sequence < args->sequences; sequence++) {
        int64_t tokens = 0;
        double slots = 0;
        for (int64_t i = 0; i < args->length; i++)
            tokens += !mk_is_padding(&args->mask, sequence * args->length + i);
        for (int64_t e = 0; e < args->counts.cols; e++)
            slots += (double)mk_get_int(&args->counts, sequence, e);
        args->factors[sequence] = mk_loss_factor(args, tokens, slots);
        live += tokens > 0;
    }
    return live;
}

static void handle_token(const job *j, int64_t token, const float *counts, float factor) {
    const mk_loss_args *args = j->args;
    int64_t experts = args->logits.cols;
    vf scores[MOEKIT_MAX_EXPERTS / MK_LANES], sums = vf_set(0), dots = sums;
    mk_lanes peak = {.floats = mk_row_peak(&args->logits, token)};
    for (int64_t e = 0; e < experts; e += MK_LANES) {
        vf score = scores[e / MK_LANES] =
            mk_relative_score(args->score, mk_load_logits(&args->logits, token, e), peak.floats);
        sums += score;
        dots = vf_fma(score, vf_load(MK_F32, (const char *)counts, e), dots);
    }
    mk_loss_term term =
        mk_make_loss_term(args->counts.data, peak.f[0], vf_sum_lanes(sums), vf_sum_lanes(dots));
    if (!args->grad_logits.data) {
        args->terms[token] = term.value * factor;
        return;
    }
    float outer = mk_get_float(&args->grad_loss, 0, 0) * factor / (float)j->live_sequences;
    for (int64_t e = 0; e < experts; e += MK_LANES) {
        vf grad = mk_loss_gradient(&term, args->score, mk_load_logits(&args->logits, token, e),
                                   scores[e / MK_LANES], vf_load(MK_F32, (const char *)counts, e));
        vf_store_some(args->grad_logits.type, mk_row(&args->grad_logits, token), e, experts - e,
                      grad * outer);
    }
}

static void handle_tokens(int64_t begin, int64_t end, void *argument) {
    const job *j = argument;
    const mk_loss_args *args = j->args;
    float counts[MOEKIT_MAX_EXPERTS] = {0};
    for (int64_t token = begin; token < end; token++) {
        int64_t sequence = token / args->length;
        if (token == begin || token % args->length == 0) {
            for (int64_t e = 0; e < args->counts.cols; e++)
                counts[e] = (float)mk_get_int(&args->counts, sequence, e);
        }
        if (!mk_is_padding(&args->mask, token)) {
            handle_token(j, token, counts, args->factors[sequence]);
        } else if (args->grad_logits.data) {
            mk_zero_row(&args->grad_logits, token);
        } else {
            args->terms[token] = 0;
        }
    }
}

void MK_SIMD(mk_cpu_loss)(mk_call *call, const mk_loss_args *args) {
    job j = {args, weigh_sequences(args)};
    mk_parallel(call, args->logits.rows, args->logits.cols + 20, handle_tokens, &j);
    if (!args->loss) return;
    double sum = 0;
    for (int64_t token = 0; token < args->logits.rows; token++) sum += args->terms[token];
    *args->loss = (float)(sum / (double)mk_max(j.live_sequences, 1));
}
