#include "cpu/kernels.h"
#include "cpu/scores.h"

typedef struct {
    mk_lanes ids[MOEKIT_MAX_TOP_K], grads[MOEKIT_MAX_TOP_K];
    /* The whole-row term of softmax is e^(logit - peak) * spread. */
    mk_lanes peak, spread;
} tile_gradients;
MK_FITS_SCRATCHPAD(tile_gradients);

static void differentiate_slots(const mk_route_backward_args *args, mk_tile tile,
                                tile_gradients *out) {
    const mk_weighting *rule = &args->rule;
    int top_k = (int)args->ids.cols;
    mk_softmax softmax =
        mk_needs_whole_row(rule) ? mk_tile_softmax(&args->logits, tile) : (mk_softmax){0};
    vf logits[MOEKIT_MAX_TOP_K], shares[MOEKIT_MAX_TOP_K], mean = vf_set(0), total = mean;
    for (int slot = 0; slot < top_k; slot++) {
        out->ids[slot].ints =
            mk_load_experts(&args->ids, &args->mask, tile, slot, args->logits.cols);
        logits[slot] = mk_gather_logits(&args->logits, tile, out->ids[slot].ints);
        out->grads[slot].floats = vf_set(0);
        for (int lane = 0; lane < tile.count; lane++) {
            if (out->ids[slot].i[lane] >= 0)
                out->grads[slot].f[lane] =
                    mk_get_float(&args->grad_weights, tile.first + lane, slot);
        }
    }
    mk_slot_shares(rule, softmax, top_k, logits, shares);
    for (int slot = 0; slot < top_k; slot++)
        mean = vf_fma(shares[slot], out->grads[slot].floats, mean);
    for (int slot = 0; slot < top_k; slot++) {
        vf by_log = mk_log_gradient(rule, shares[slot], out->grads[slot].floats, mean);
        out->grads[slot].floats = by_log * mk_log_slope(rule->score, logits[slot]);
        total += by_log;
    }
    out->peak.floats = softmax.peak;
    out->spread.floats = -total * softmax.inverse_sum;
}

static void write_token(const mk_route_backward_args *args, int64_t token, const tile_gradients *in,
                        int lane) {
    int64_t experts = args->logits.cols;
    mk_type type = args->grad_logits.type;
    /* A float32 row first, since two slots may name one expert. */
    float row[MOEKIT_MAX_EXPERTS];
    bool dense = mk_needs_whole_row(&args->rule) && !mk_is_padding(&args->mask, token);
    for (int64_t e = 0; e < experts; e += MK_LANES) {
        vf term = dense ? mk_exp(mk_load_logits(&args->logits, token, e) - in->peak.f[lane]) *
                              in->spread.f[lane]
                        : vf_set(0);
        vf_store(MK_F32, (char *)row, e, term);
    }
    for (int slot = 0; slot < args->ids.cols; slot++) {
        if (in->ids[slot].i[lane] >= 0) row[in->ids[slot].i[lane]] += in->grads[slot].f[lane];
    }
    for (int64_t e = 0; e < experts; e += MK_LANES)
        vf_store_some(type, mk_row(&args->grad_logits, token), e, experts - e,
                      vf_load(MK_F32, (char *)row, e));
}

static void differentiate_tiles(int64_t begin, int64_t end, const void *argument,
                                void *scratchpad) {
    const mk_route_backward_args *args = argument;
    tile_gradients *gradients = scratchpad;
    for (int64_t index = begin; index < end; index++) {
        mk_tile tile = mk_tile_at(index, args->logits.rows);
        differentiate_slots(args, tile, gradients);
        for (int lane = 0; lane < tile.count; lane++)
            write_token(args, tile.first + lane, gradients, lane);
    }
}

void MK_SIMD(mk_cpu_route_backward)(mk_call *call, const mk_route_backward_args *args) {
    mk_parallel_with_scratchpad(call, mk_tiles(args->logits.rows),
                                args->logits.cols + 40 * args->ids.cols, 1, sizeof(tile_gradients),
                                differentiate_tiles, args);
}
