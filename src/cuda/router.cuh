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

/* At small sizes the time is one warp's instruction count, so the commonest rules get code of
 * their own, in which the options are constants. */
enum mk_router_rule { MK_ANY_RULE, MK_TOP_SOFTMAX, MK_BIASED_SIGMOID, MK_BIASED_SIGMOID_8_GROUPS };

/* Calls X(L, Q, RULE) for each router that is built. */
#define MK_SMALL_ROUTER(X, L) X(L, 1, MK_ANY_RULE) X(L, 1, MK_TOP_SOFTMAX)
#define MK_ROUTER(X, L, Q) X(L, Q, MK_ANY_RULE) X(L, Q, MK_TOP_SOFTMAX) X(L, Q, MK_BIASED_SIGMOID)
#define MK_DECODE_ROUTERS(X)                                                                       \
    MK_SMALL_ROUTER(X, 2)                                                                          \
    MK_SMALL_ROUTER(X, 4)                                                                          \
    MK_ROUTER(X, 32, 1) MK_ROUTER(X, 32, 2) MK_ROUTER(X, 32, 4) X(32, 2, MK_BIASED_SIGMOID_8_GROUPS)
#define MK_ROUTERS(X)                                                                              \
    MK_DECODE_ROUTERS(X)                                                                           \
    MK_ROUTER(X, 16, 1)                                                                            \
    MK_ROUTER(X, 16, 2)                                                                            \
    MK_ROUTER(X, 16, 4) X(16, 4, MK_BIASED_SIGMOID_8_GROUPS) X(32, 8, MK_ANY_RULE)

enum { MK_ROUTER_MOST_SLOTS = 16 };

struct mk_router_shape {
    int lanes, quads; /* L and Q; no lanes if the general kernel has to do it */
    mk_router_rule rule;
    int group_shift; /* a group of experts has 1 << group_shift lanes */
    int group_size;
};

static inline mk_router_rule mk_classify_rule(const mk_route_args *args, int lanes, int quads) {
    if (args->mask.data || !args->rule.normalize || quads == 8) return MK_ANY_RULE;
    if (!args->by_score && args->rule.score == MOEKIT_SCORE_SOFTMAX && args->rule.epsilon == 0 &&
        args->groups == 1)
        return MK_TOP_SOFTMAX;
    if (args->rule.score != MOEKIT_SCORE_SIGMOID || !args->bias.data || args->bias.type != MK_F32 ||
        lanes < 16)
        return MK_ANY_RULE;
    if (args->groups == 1) return MK_BIASED_SIGMOID;
    return args->groups == 8 && args->experts == 256 && args->group_score == MOEKIT_GROUP_TOP2
               ? MK_BIASED_SIGMOID_8_GROUPS
               : MK_ANY_RULE;
}

static inline mk_router_shape mk_shape_router(const mk_route_args *args, bool whole_warp) {
    int size = args->experts / args->groups, group_bits = mk_log2_ceil(args->groups);
    bool whole_quads = size % 4 == 0 && mk_fits_packs(args->logits, 4) &&
                       (!args->bias.data || mk_fits_packs(args->bias, 4));
    if (!whole_quads || args->given_ids.data || args->top_k > MK_ROUTER_MOST_SLOTS ||
        args->group_score > 2)
        return {};
    const int choices[] = {2, 4, whole_warp ? 32 : 16, 32};
    for (int lanes : choices) {
        if (args->top_k > lanes || args->groups > lanes) continue;
        int quads = 1 << mk_log2_ceil((int)mk_ceil_div(size, 4 * (lanes >> group_bits)));
        if (quads > (lanes < 16 ? 1 : lanes / 4)) continue;
        return {lanes, quads, mk_classify_rule(args, lanes, quads),
                mk_log2_ceil(lanes) - group_bits, size};
    }
    return {};
}

/* Restates what mk_classify_rule found, where the compiler can see it. */
template <int L, mk_router_rule RULE>
MK_DEVICE void mk_assume_rule(mk_route_args &args, mk_router_shape &shape) {
    if (RULE == MK_ANY_RULE) return;
    args.mask.data = nullptr;
    args.rule.normalize = true;
    args.by_score = RULE != MK_TOP_SOFTMAX;
    args.rule.score = args.by_score ? MOEKIT_SCORE_SIGMOID : MOEKIT_SCORE_SOFTMAX;
    if (!args.by_score) args.rule.epsilon = 0;
    args.bias.type = MK_F32;
    args.group_score = MOEKIT_GROUP_TOP2;
    args.groups = RULE == MK_BIASED_SIGMOID_8_GROUPS ? 8 : 1;
    shape.group_shift = mk_log2_ceil(RULE == MK_BIASED_SIGMOID_8_GROUPS ? L / 8 : L);
    if (RULE != MK_BIASED_SIGMOID_8_GROUPS) return;
    args.experts = 256;
    shape.group_size = 32;
}

struct alignas(8) mk_choice {
    float value; /* a key, a logit or a weight, as the work goes on */
    int id;
};

enum { MK_CANDIDATES = 64 };

template <int L> struct alignas(16) mk_router_memory {
    mk_choice candidates[L < 16 ? 1 : MK_CANDIDATES], winners[L < 16 ? 1 : MK_ROUTER_MOST_SLOTS];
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

/* Places without an expert get -inf. */
template <int N>
MK_DEVICE void mk_load_keys(mk_type type, const char *row, mk_lane_experts mine,
                            float (&values)[N]) {
    if (type == MK_F32) return mk_load_quads<MK_F32>(row, mine, values);
    if (type == MK_BF16) return mk_load_quads<MK_BF16>(row, mine, values);
    mk_load_quads<MK_F16>(row, mine, values);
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
#pragma unroll
    for (int distance = 1; distance < L / 2; distance *= 2) {
        if (distance >= 1 << shift) break;
        int other = mk_partner(best, distance);
        second = max(min(best, other), max(second, mk_partner(second, distance)));
        best = max(best, other);
    }
    int rank = mk_group_rank(args.group_score, best, second), group = lane >> shift, ahead = 0;
#pragma unroll 1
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
    return __shfl_sync(MK_WARP, value, k - 1, L);
}

/* Lists the keys that reach the threshold and returns how many the team has. */
template <int L, int N>
MK_DEVICE int mk_list_candidates(const float (&keys)[N], float threshold, mk_lane_experts mine,
                                 mk_router_memory<L> &memory) {
    int count = 0;
#pragma unroll
    for (int i = 0; i < N; i++) count += keys[i] >= threshold;
    int place = count ? atomicAdd(&memory.count, count) : 0;
    if (place + count > MK_CANDIDATES) threshold = NAN;
    unsigned next = __cvta_generic_to_shared(memory.candidates + place);
    /* Spelled out, because the compiler would branch around each store. */
#pragma unroll
    for (int i = 0; i < N; i++) {
        asm volatile("{ .reg .pred p; setp.ge.f32 p, %1, %2; @p st.shared.v2.b32 [%0], {%3, %4}; "
                     "@p add.u32 %0, %0, 8; }"
                     : "+r"(next)
                     : "f"(keys[i]), "f"(threshold), "r"(mk_bits(keys[i])),
                       "r"(mk_expert_of_key(mine, i))
                     : "memory");
    }
    __syncwarp();
    return memory.count;
}

MK_DEVICE int mk_beats(float key, int id, mk_choice other) {
    int minus_one;
    asm("{ .reg .pred p; setp.lt.s32 p, %2, %4; setp.eq.and.f32 p, %1, %3, p; set.gt.or.s32.f32 "
        "%0, %1, %3, p; }"
        : "=r"(minus_one)
        : "f"(key), "r"(id), "f"(other.value), "r"(other.id));
    return -minus_one;
}

/* How many of COUNT candidates beat this one. */
template <int COUNT> MK_DEVICE int mk_count_better(const mk_choice *candidates, mk_choice mine) {
    int better = 0;
#pragma unroll
    for (int j = 0; j < COUNT / 2; j++) {
        int4 pair = ((const int4 *)candidates)[j];
        better += mk_beats(__int_as_float(pair.x), pair.y, mine) +
                  mk_beats(__int_as_float(pair.z), pair.w, mine);
    }
    return better;
}

template <int L>
MK_DEVICE void mk_place_candidates(mk_router_memory<L> &memory, int count, int lane, int top_k) {
#pragma unroll 1
    for (int i = lane; i < count; i += L) {
        mk_choice mine = memory.candidates[i];
        int place = mk_count_better<12>(memory.candidates, mine);
#pragma unroll 1
        for (int first = 12; first < count; first += 4)
            place += mk_count_better<4>(memory.candidates + first, mine);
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
#pragma unroll(L < 16 ? L : 1)
    for (int slot = 0; slot < (L < 16 ? L : args.top_k); slot++) {
        if (slot == args.top_k) break;
        int winner = mk_team_max<L>(eligible ? best : MK_RANK_NONE), id = INT32_MAX;
#pragma unroll
        for (int i = N - 1; i >= 0; i--) id = ranks[i] == winner ? mk_expert_of_key(mine, i) : id;
        id = ~mk_team_max<L>(eligible ? ~id : INT32_MIN);
        if (lane % MK_ROUTER_MOST_SLOTS == slot) {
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

/* Call this before the wait. */
template <int L>
MK_DEVICE void mk_prepare_router(const mk_route_args &args, int token, int lane,
                                 mk_router_memory<L> &memory) {
    if (lane * 32 < args.experts)
        mk_prefetch(mk_row(&args.logits, token) + lane * 32 * mk_size(args.logits.type));
    if constexpr (L >= 16) {
        /* All ones is a NaN, which beats nothing. */
#pragma unroll
        for (int i = 0; i < MK_CANDIDATES / 2; i += L)
            ((int4 *)memory.candidates)[i + lane] = {-1, -1, -1, -1};
        if (lane == 0) memory.count = 0;
        __syncwarp();
    }
}

template <int N>
MK_DEVICE void mk_add_bias_to_scores(const mk_route_args &args, mk_lane_experts mine, bool has_bias,
                                     mk_softmax softmax, float (&keys)[N]) {
    float bias[N];
#pragma unroll
    for (int i = 0; i < N; i++)
        bias[i] = mk_expert_of_key(mine, i / 4 * 4) < mine.end ? 0 : -INFINITY;
    if (has_bias) mk_load_keys(args.bias.type, args.bias.data, mine, bias);
    if (args.rule.score == MOEKIT_SCORE_SIGMOID)
        return mk_score_keys<MOEKIT_SCORE_SIGMOID>(keys, bias, softmax);
    if (args.rule.score == MOEKIT_SCORE_SOFTMAX)
        return mk_score_keys<MOEKIT_SCORE_SOFTMAX>(keys, bias, softmax);
    mk_score_keys<MOEKIT_SCORE_SQRT_SOFTPLUS>(keys, bias, softmax);
}

/* Leaves the winners in `memory`; or returns false, for the whole warp, if it takes rounds. */
template <int L, int N>
MK_DEVICE bool mk_choose_by_threshold(const mk_route_args &args, int shift, const float (&keys)[N],
                                      float best, float second, mk_lane_experts mine, int lane,
                                      mk_router_memory<L> &memory) {
    float threshold;
    bool eligible = true;
    if (args.groups > 1) {
        /* Each eligible group has two keys that reach the least of their second bests. */
        int second_rank = mk_rank(second);
        eligible = mk_in_top_groups<L>(args, shift, lane, mk_rank(best), second_rank);
        threshold = mk_key_of_rank(~mk_team_max<L>(eligible ? ~second_rank : INT32_MIN));
        if (2 * args.top_groups < args.top_k) threshold = -INFINITY;
    } else {
        threshold = mk_kth_largest<L>(best, lane, args.top_k);
    }
    int count = mk_list_candidates(keys, eligible ? threshold : NAN, mine, memory);
    if (MK_UNLIKELY(
            __any_sync(MK_WARP, isnan(best) || threshold == -INFINITY || count > MK_CANDIDATES)))
        return false;
    mk_place_candidates(memory, count, lane, args.top_k);
    return true;
}

/* Lane j gets the weight and id of slot j. */
template <int L, int Q, mk_router_rule RULE>
MK_DEVICE mk_choice mk_route_token(mk_route_args args, mk_router_shape shape, int token, int lane,
                                   mk_router_memory<L> &memory) {
    constexpr int N = 4 * Q, SLOT_LANES = L < 16 ? L : MK_ROUTER_MOST_SLOTS;
    mk_assume_rule<L, RULE>(args, shape);
    const int shift = shape.group_shift, group = args.groups > 1 ? lane >> shift : 0;
    const mk_lane_experts mine = {group * shape.group_size + 4 * (lane - (group << shift)),
                                  4 << shift, min((group + 1) * shape.group_size, args.experts)};
    const char *row = (const char *)mk_pack_at<MK_F32, 4>(args.logits, token, 0);
    const bool padding = mk_is_padding(&args.mask, token);

    float keys[N];
    mk_load_keys(args.logits.type, row, mine, keys);
    mk_softmax softmax = {};
    if (args.by_score ? args.rule.score == MOEKIT_SCORE_SOFTMAX : mk_needs_whole_row(&args.rule))
        softmax = mk_row_softmax<L>(args.logits, row, lane);
    if (args.by_score)
        mk_add_bias_to_scores(args, mine, RULE != MK_ANY_RULE || args.bias.data, softmax, keys);
    float best = keys[0], second = -INFINITY;
#pragma unroll
    for (int i = 1; i < N; i++) {
        second = fmaxf(second, fminf(best, keys[i]));
        best = vf_at_least(best, keys[i]); /* keeps a NaN */
    }

    mk_choice chosen = {-INFINITY, MK_NO_EXPERT};
    float peak;
    bool placed = false, has_nan = false;
    if constexpr (L >= 16)
        placed = mk_choose_by_threshold(args, shift, keys, best, second, mine, lane, memory);
    if (placed) {
        if (lane % SLOT_LANES < args.top_k) chosen = memory.winners[lane % SLOT_LANES];
        peak = memory.winners[0].value;
    } else {
        has_nan = mk_team_any<L>(isnan(best));
        chosen = mk_choose_in_rounds<L>(args, shift, args.groups > 1, keys, mine, lane);
        peak = fmaxf(__shfl_sync(MK_WARP, chosen.value, 0, L), MK_LOWEST_PEAK);
    }

    const int ids[] = {chosen.id};
    const float logits[] = {args.by_score ? mk_slot_logit(args.logits, row, chosen.id)
                                          : chosen.value};
    if (args.by_score) peak = mk_slot_peak<SLOT_LANES>(args.rule, ids, logits);
    float shares[1];
    mk_slot_shares<SLOT_LANES>(args.rule, softmax, args.top_k, ids, logits, peak, shares);
    if (padding) return {0, MK_NO_EXPERT};
    return {has_nan ? NAN : shares[0] * args.rule.scale, chosen.id};
}

MK_DEVICE void mk_store_choice(const mk_route_args &args, int64_t token, int slot,
                               mk_choice choice) {
    mk_ints(&args.ids, token)[slot] = choice.id;
    mk_floats(&args.weights, token)[slot] = choice.value;
}
