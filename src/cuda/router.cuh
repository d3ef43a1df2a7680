/* Routing one token with a team of L lanes, each holding Q quads of keys in registers.
 *
 * Taking the maximum k times would be k dependent reductions. Instead the team finds a threshold
 * that at least k keys reach and few more do, lists those keys in shared memory, and places each by
 * counting how many beat it. Small teams, NaN and long runs of ties take the k rounds after all.
 */
#pragma once

#include "core/kernels.h"
#include "cuda/packs.cuh"
#include "cuda/scores.cuh"

struct mk_router_shape {
    int lanes, quads; /* L and Q; no lanes if the general kernel has to do it */
    int group_shift;  /* a group of experts has 1 << group_shift lanes */
    int group_size;
    bool whole_quads, whole_bias_quads; /* one load fetches a quad */
};

/* Calls X(L, Q) for each router that is built. */
#define MK_SMALL_ROUTERS(X) X(2, 1) X(4, 1)
#define MK_HALF_WARP_ROUTERS(X) X(16, 1) X(16, 2) X(16, 4) X(16, 8)
#define MK_WARP_ROUTERS(X) X(32, 1) X(32, 2) X(32, 4)

static inline mk_router_shape mk_shape_router(const mk_route_args *args, bool whole_warp) {
    int size = args->experts / args->groups, group_bits = mk_log2_ceil(args->groups);
    bool whole_quads = size % 4 == 0;
    const int choices[] = {2, 4, whole_warp ? 32 : 16, 32};
    for (int lanes : choices) {
        if (args->given_ids.data || args->top_k > lanes || args->groups > lanes) continue;
        int quads = 1 << mk_log2_ceil((int)mk_ceil_div(size, 4 * (lanes >> group_bits)));
        if (quads > (lanes < 16 ? 1 : 8)) continue;
        return {lanes,
                quads,
                mk_log2_ceil(lanes) - group_bits,
                size,
                whole_quads && mk_fits_packs(args->logits, 4),
                whole_quads && args->bias.type == MK_F32 && mk_fits_packs(args->bias, 4)};
    }
    return {};
}

struct alignas(8) mk_choice {
    float value; /* a key, a logit or a weight, as the work goes on */
    int id;
};

enum { MK_CANDIDATES = 64 };

template <int L> struct alignas(16) mk_router_memory {
    mk_choice candidates[L < 16 ? 1 : MK_CANDIDATES], winners[L < 16 ? 1 : L];
    int count;
};

/* Key i of a lane is expert first + i / 4 * step + i % 4, if that is below `end`. */
struct mk_lane_experts {
    int first, step, end;
};

MK_DEVICE int mk_expert_of_key(mk_lane_experts mine, int i) {
    return mine.first + i / 4 * mine.step + i % 4;
}

template <int TYPE, int N>
MK_DEVICE void mk_load_quads(const char *row, mk_lane_experts mine, float (&values)[N]) {
    mk_pack<TYPE, 4> quads[N / 4];
#pragma unroll
    for (int i = 0; i < N; i += 4) {
        int expert = mk_expert_of_key(mine, i);
        quads[i / 4] = mk_repeat<TYPE, 4>(TYPE == MK_F32    ? 0xff800000
                                          : TYPE == MK_BF16 ? 0xff80ff80
                                                            : 0xfc00fc00); /* -inf */
        if (expert < mine.end) quads[i / 4] = ((const mk_pack<TYPE, 4> *)row)[(unsigned)expert / 4];
    }
#pragma unroll
    for (int i = 0; i < N; i += 4) mk_unpack(quads[i / 4], values + i);
}

/* A null row reads as zeros. Places without an expert get -inf. */
template <int N>
MK_DEVICE void mk_load_keys(mk_type type, const char *row, bool whole_quads, mk_lane_experts mine,
                            float (&values)[N]) {
    if (whole_quads && type == MK_F32) return mk_load_quads<MK_F32>(row, mine, values);
    if (whole_quads && type == MK_BF16) return mk_load_quads<MK_BF16>(row, mine, values);
    if (whole_quads) return mk_load_quads<MK_F16>(row, mine, values);
#pragma unroll
    for (int i = 0; i < N; i++) {
        int expert = mk_expert_of_key(mine, i);
        values[i] = expert >= mine.end ? -INFINITY : row ? mk_load_float(type, row, expert) : 0;
    }
}

template <int SCORE, int N>
MK_DEVICE void mk_score_keys(float (&keys)[N], const float (&bias)[N], mk_softmax softmax) {
#pragma unroll
    for (int i = 0; i < N; i++) keys[i] = mk_score(SCORE, keys[i], softmax) + bias[i];
}

/* From a lane's two best ranks, whether its group is among the best. Leaves the group's second. */
template <int L>
MK_DEVICE bool mk_in_top_groups(const mk_route_args &args, int shift, int lane, int best,
                                int &second) {
    for (int distance = 1; distance < 1 << shift; distance *= 2) {
        int other = mk_partner(best, distance);
        second = max(min(best, other), max(second, mk_partner(second, distance)));
        best = max(best, other);
    }
    int rank = mk_group_rank(args.group_score, best, second), group = lane >> shift, ahead = 0;
    for (int first = 0; first < args.groups; first += 8) {
#pragma unroll
        for (int g = first; g < first + 8; g++) {
            int other = __shfl_sync(MK_WARP, rank, g << shift, L);
            ahead += g < args.groups && other >= rank + (g >= group);
        }
    }
    return group < args.groups && ahead < args.top_groups;
}

/* The k-th largest of the lanes' values, or in a whole warp, of the maxima of lane pairs. */
template <int L> MK_DEVICE float mk_kth_largest(float value, int lane, int k) {
    if (L == 32) value = fmaxf(value, mk_partner(value, 16));
#pragma unroll
    for (int run = 2; run <= 16; run *= 2) {
#pragma unroll
        for (int distance = run / 2; distance > 0; distance /= 2) {
            /* A bitonic sort: the first step of each merge mirrors the run. */
            float other = mk_partner(value, distance == run / 2 ? run - 1 : distance);
            value = lane & distance ? fminf(value, other) : fmaxf(value, other);
        }
    }
    return k > 16 ? -INFINITY : __shfl_sync(MK_WARP, value, k - 1, L);
}

/* Lists the keys that reach the threshold and returns how many the team has. */
template <int L, int N>
MK_DEVICE int mk_list_candidates(const float (&keys)[N], float threshold, mk_lane_experts mine,
                                 mk_router_memory<L> &memory) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < N; i++) count += keys[i] >= threshold;
    int place = count ? atomicAdd(&memory.count, count) : MK_CANDIDATES + 1;
    if (place + count <= MK_CANDIDATES) {
        mk_choice *next = memory.candidates + place;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (keys[i] >= threshold) *next++ = {keys[i], mk_expert_of_key(mine, i)};
        }
    }
    __syncwarp();
    return memory.count;
}

MK_DEVICE int mk_beats(float key, int id, mk_choice other) {
    return (key > other.value) | ((key == other.value) & (id < other.id));
}

template <int L>
MK_DEVICE void mk_place_candidates(mk_router_memory<L> &memory, int count, int lane, int top_k) {
#pragma unroll 1
    for (int i = lane; i < count; i += L) {
        mk_choice mine = memory.candidates[i];
        int place = 0;
#pragma unroll 1
        for (int first = 0; first < count; first += 8) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                int4 pair = ((const int4 *)(memory.candidates + first))[j];
                place += mk_beats(__int_as_float(pair.x), pair.y, mine) +
                         mk_beats(__int_as_float(pair.z), pair.w, mine);
            }
        }
        if (place < top_k) memory.winners[place] = mine;
    }
    __syncwarp();
}

template <int L, int N>
MK_DEVICE mk_choice mk_choose_in_rounds(const mk_route_args &args, int shift, bool grouped,
                                        const float (&keys)[N], mk_lane_experts mine, int lane) {
    int ranks[N], best = MK_RANK_NONE, second = MK_RANK_NONE;
#pragma unroll
    for (int i = 0; i < N; i++) {
        ranks[i] = mk_expert_of_key(mine, i) < mine.end ? mk_rank(keys[i]) : MK_RANK_NONE;
        second = max(second, min(best, ranks[i]));
        best = max(best, ranks[i]);
    }
    bool eligible = !grouped || mk_in_top_groups<L>(args, shift, lane, best, second);
    int slot_rank = 0, slot_id = MK_NO_EXPERT;
#pragma unroll
    for (int slot = 0; slot < (L < 16 ? L : args.top_k); slot++) {
        if (slot == args.top_k) break;
        int winner = mk_team_max<L>(eligible ? best : MK_RANK_NONE), id = INT32_MAX;
#pragma unroll
        for (int i = N - 1; i >= 0; i--) id = ranks[i] == winner ? mk_expert_of_key(mine, i) : id;
        id = ~mk_team_max<L>(eligible ? ~id : INT32_MIN);
        if (lane == slot) {
            slot_rank = winner;
            slot_id = id;
        }
        best = MK_RANK_NONE;
#pragma unroll
        for (int i = 0; i < N; i++) {
            ranks[i] = mk_expert_of_key(mine, i) == id ? MK_RANK_NONE : ranks[i];
            best = max(best, ranks[i]);
        }
    }
    return {slot_id < 0 ? -INFINITY : mk_key_of_rank(slot_rank), slot_id};
}

/* Call this before mk_route_token; it needs none of the inputs. */
template <int L> MK_DEVICE void mk_prepare_router(mk_router_memory<L> &memory, int lane) {
    if constexpr (L >= 16) {
        /* All ones is a NaN, which beats nothing. */
#pragma unroll
        for (int i = 0; i < MK_CANDIDATES / 2; i += L)
            ((int4 *)memory.candidates)[i + lane] = {-1, -1, -1, -1};
        if (lane == 0) memory.count = 0;
        __syncwarp();
    }
}

/* Lane j gets the weight and id of slot j. */
template <int L, int Q, bool BY_SCORE>
MK_DEVICE mk_choice mk_route_token(const mk_route_args &args, const mk_router_shape &shape,
                                   int token, int lane, mk_router_memory<L> &memory) {
    constexpr int N = 4 * Q;
    const bool grouped = BY_SCORE && args.groups > 1;
    const int shift = BY_SCORE ? shape.group_shift : mk_log2_ceil(L),
              group = BY_SCORE ? lane >> shift : 0;
    const mk_lane_experts mine = {group * shape.group_size + 4 * (lane - (group << shift)),
                                  4 << shift, min((group + 1) * shape.group_size, args.experts)};
    const char *row = mk_row(&args.logits, token);

    float keys[N], bias[N];
    if (BY_SCORE)
        mk_load_keys(shape.whole_bias_quads ? MK_F32 : args.bias.type, args.bias.data,
                     shape.whole_bias_quads, mine, bias);
    mk_load_keys(args.logits.type, row, shape.whole_quads, mine, keys);
    mk_softmax softmax = {};
    if (BY_SCORE ? args.rule.score == MOEKIT_SCORE_SOFTMAX : mk_needs_whole_row(&args.rule))
        softmax = mk_row_softmax<L>(args.logits, row, lane);
    if (BY_SCORE && args.rule.score == MOEKIT_SCORE_SIGMOID) {
        mk_score_keys<MOEKIT_SCORE_SIGMOID>(keys, bias, softmax);
    } else if (BY_SCORE && args.rule.score == MOEKIT_SCORE_SOFTMAX) {
        mk_score_keys<MOEKIT_SCORE_SOFTMAX>(keys, bias, softmax);
    } else if (BY_SCORE) {
        mk_score_keys<MOEKIT_SCORE_SQRT_SOFTPLUS>(keys, bias, softmax);
    }

    float best = keys[0], second = -INFINITY;
#pragma unroll
    for (int i = 1; i < N; i++) {
        second = fmaxf(second, fminf(best, keys[i]));
        best = vf_at_least(best, keys[i]); /* keeps a NaN */
    }
    const bool has_nan = mk_team_any<L>(isnan(best));

    mk_choice chosen = {-INFINITY, MK_NO_EXPERT};
    float peak;
    bool in_rounds = true;
    if constexpr (L >= 16) {
        float threshold, own_threshold;
        if (grouped) {
            /* Each eligible group has two keys that reach the least of their second bests. */
            int second_rank = mk_rank(second);
            bool eligible = mk_in_top_groups<L>(args, shift, lane, mk_rank(best), second_rank);
            threshold = mk_key_of_rank(~mk_team_max<L>(eligible ? ~second_rank : INT32_MIN));
            if (2 * args.top_groups < args.top_k) threshold = -INFINITY;
            own_threshold = eligible ? threshold : NAN;
        } else {
            own_threshold = threshold = mk_kth_largest<L>(best, lane, args.top_k);
        }
        int count = mk_list_candidates(keys, own_threshold, mine, memory);
        in_rounds = __any_sync(MK_WARP, has_nan || threshold == -INFINITY || count > MK_CANDIDATES);
        if (!in_rounds) {
            mk_place_candidates(memory, count, lane, args.top_k);
            if (lane < args.top_k) chosen = memory.winners[lane];
            peak = memory.winners[0].value;
        }
    }
    if (in_rounds) {
        chosen = mk_choose_in_rounds<L>(args, shift, grouped, keys, mine, lane);
        peak = fmaxf(__shfl_sync(MK_WARP, chosen.value, 0, L), MK_LOWEST_PEAK);
    }

    const int ids[] = {chosen.id};
    const float logits[] = {BY_SCORE ? mk_slot_logit(args.logits, row, chosen.id) : chosen.value};
    if (BY_SCORE) peak = mk_slot_peak<L>(args.rule, ids, logits);
    float shares[1];
    mk_slot_shares<L>(args.rule, softmax, args.top_k, ids, logits, peak, shares);
    if (mk_is_padding(&args.mask, token)) return {0, MK_NO_EXPERT};
    return {has_nan ? NAN : shares[0] * args.rule.scale, chosen.id};
}

MK_DEVICE void mk_store_choice(const mk_route_args &args, int64_t token, int slot,
                               mk_choice choice) {
    mk_ints(&args.ids, token)[slot] = choice.id;
    mk_floats(&args.weights, token)[slot] = choice.value;
}
