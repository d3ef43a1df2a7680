/* Each lane keeps a sorted list of its token's best experts, and every expert is offered to the
 * lists without a branch, so the time does not depend on the data. */
#include "cpu/kernels.h"
#include "cpu/scores.h"

/* Ranks are made a chunk of experts at a time. Offering a bundle in one pass over the list shares
 * the list's loads and stores. */
enum { CHUNK = 512, BUNDLE = 4 };

typedef struct {
    vi ranks[MOEKIT_MAX_TOP_K], ids[MOEKIT_MAX_TOP_K];
    int length;
} shortlist;
_Static_assert(MOEKIT_MAX_GROUPS <= MOEKIT_MAX_TOP_K, "groups use a shortlist too");

typedef struct {
    mk_softmax softmax;
    vf keys[CHUNK];
    vi has_nan, ranks[CHUNK + BUNDLE];
    const mk_route_args *args;
    mk_tile tile;
    int chunk_start;
    shortlist chosen;
} router;
MK_FITS_SCRATCHPAD(router);

static void clear(shortlist *list, int length) {
    list->length = length;
    for (int i = 0; i < length; i++) list->ranks[i] = list->ids[i] = vi_set(MK_RANK_NONE);
}

/* `ranks` has room to be filled up to whole bundles. Ids rise, so a tie leaves the earlier one. */
static void offer(shortlist *list, vi *ranks, int first_id, int count) {
    for (int i = count; i % BUNDLE; i++) ranks[i] = vi_set(MK_RANK_NONE);
    int length = list->length;
    for (int i = 0; i < count; i += BUNDLE) {
        vi carried[BUNDLE], carried_id[BUNDLE], best = ranks[i];
        MK_UNROLL for (int b = 0; b < BUNDLE; b++) {
            carried[b] = ranks[i + b];
            carried_id[b] = vi_set(first_id + i + b);
            best = vi_max(best, carried[b]);
        }
        if (!vi_any(best > list->ranks[length - 1])) continue;
        for (int place = 0; place < length; place++) {
            vi rank = list->ranks[place], id = list->ids[place];
            MK_UNROLL for (int b = 0; b < BUNDLE; b++) {
                vi displaces = ranks[i + b] > rank;
                vi lower = vi_min(rank, carried[b]),
                   lower_id = vi_select(displaces, id, carried_id[b]);
                rank = vi_max(rank, carried[b]);
                id ^= carried_id[b] ^ lower_id;
                carried[b] = lower;
                carried_id[b] = lower_id;
            }
            list->ranks[place] = rank;
            list->ids[place] = id;
        }
    }
}

/* Spare lanes repeat the tile's last token. */
MK_INLINE void transpose_logits(mk_type type, const mk_matrix *logits, mk_tile tile, int start,
                                int count, vf *keys) {
    const char *rows[MK_LANES];
    for (int lane = 0; lane < MK_LANES; lane++)
        rows[lane] = mk_row(logits, tile.first + mk_min(lane, tile.count - 1));
    int done = 0;
    for (; done + MK_LANES <= count; done += MK_LANES) {
        vf square[MK_LANES];
        MK_UNROLL for (int lane = 0; lane < MK_LANES; lane++) square[lane] =
            vf_load(type, rows[lane], start + done);
        vf_transpose(square);
        MK_UNROLL for (int i = 0; i < MK_LANES; i++) keys[done + i] = square[i];
    }
    for (; done < count; done++) {
        mk_lanes column;
        MK_UNROLL for (int lane = 0; lane < MK_LANES; lane++) column.f[lane] =
            mk_load_float(type, rows[lane], start + done);
        keys[done] = column.floats;
    }
}

/* Fills r->ranks for the chunk at `start`, unless it is there already, and returns its length. */
static int rank_chunk(router *r, int start) {
    const mk_route_args *args = r->args;
    int count = (int)mk_min(args->experts - start, CHUNK);
    if (r->chunk_start == start) return count;
    r->chunk_start = start;
    vf *keys = r->keys;
    MK_BY_FLOAT_TYPE(transpose_logits, args->logits.type, &args->logits, r->tile, start, count,
                     keys);
    for (int i = 0; args->by_score && i < count; i++) {
        float bias = args->bias.data ? mk_get_float(&args->bias, 0, start + i) : 0;
        keys[i] = mk_score(args->rule.score, keys[i], r->softmax) + bias;
    }
    vi has_nan = r->has_nan;
    for (int i = 0; i < count; i++) {
        has_nan |= vf_is_nan(keys[i]);
        r->ranks[i] = mk_rank(keys[i]);
    }
    r->has_nan = has_nan;
    return count;
}

static void mark_eligible_groups(router *r, shortlist *list, vi *groups) {
    const mk_route_args *args = r->args;
    int size = args->experts / args->groups, group = 0, seen = 0;
    vi best = vi_set(MK_RANK_NONE), second = best;
    for (int start = 0; start < args->experts; start += CHUNK) {
        int count = rank_chunk(r, start);
        for (int i = 0; i < count; i++) {
            second = vi_max(second, vi_min(best, r->ranks[i]));
            best = vi_max(best, r->ranks[i]);
            if (++seen < size) continue;
            groups[group++] = mk_group_rank(args->group_score, best, second);
            best = second = vi_set(MK_RANK_NONE);
            seen = 0;
        }
    }
    clear(list, args->top_groups);
    offer(list, groups, 0, group);
    vi last = list->ranks[list->length - 1], last_id = list->ids[list->length - 1];
    for (int g = 0; g < group; g++)
        groups[g] = (groups[g] > last) | ((groups[g] == last) & (last_id >= g));
}

static void choose(router *r, shortlist *list) {
    const mk_route_args *args = r->args;
    vi eligible[MOEKIT_MAX_GROUPS + BUNDLE];
    if (args->groups > 1) mark_eligible_groups(r, list, eligible);
    clear(list, args->top_k);
    int size = args->experts / args->groups;
    for (int start = 0; start < args->experts; start += CHUNK) {
        int count = rank_chunk(r, start);
        for (int i = 0; args->groups > 1 && i < count;) {
            int group = (start + i) / size, end = (int)mk_min((group + 1) * size - start, count);
            for (; i < end; i++)
                // NOLINTNEXTLINE(clang-analyzer-core*): every group was marked
                r->ranks[i] = vi_select(eligible[group], r->ranks[i], vi_set(MK_RANK_NONE));
        }
        offer(list, r->ranks, start, count);
    }
}

/* One token alone would leave most lanes idle, so here its experts take the lanes. */
typedef union {
    vi vectors[MOEKIT_MAX_EXPERTS / MK_LANES];
    int32_t each[MOEKIT_MAX_EXPERTS];
} rank_row;

// The analyser cannot see that the vectors fill `each`. NOLINTBEGIN(clang-analyzer-core*)

/* Removes the best of `count` ranks, after which comes MK_RANK_NONE, and returns its index. */
static int take_best(rank_row *ranks, int count, int32_t *rank) {
    vi best = ranks->vectors[0];
    for (int v = 1; v * MK_LANES < count; v++) best = vi_max(best, ranks->vectors[v]);
    *rank = vi_max_lane(best);
    int index = 0;
    while (!vi_any(ranks->vectors[index / MK_LANES] == *rank)) index += MK_LANES;
    while (ranks->each[index] != *rank) index++;
    ranks->each[index] = MK_RANK_NONE;
    return index;
}

static void drop_worse_groups(const mk_route_args *args, rank_row *ranks) {
    int size = args->experts / args->groups;
    rank_row groups;
    groups.vectors[(args->groups - 1) / MK_LANES] = vi_set(MK_RANK_NONE);
    for (int group = 0; group < args->groups; group++) {
        mk_lanes rank = {.ints =
                             mk_rank_of_group(args->group_score, ranks->each + group * size, size)};
        groups.each[group] = rank.i[0];
    }
    int32_t unused = 0;
    for (int i = 0; i < args->top_groups; i++) take_best(&groups, args->groups, &unused);
    for (int group = 0; group < args->groups; group++) {
        for (int e = group * size; groups.each[group] != MK_RANK_NONE && e < (group + 1) * size;
             e++)
            ranks->each[e] = MK_RANK_NONE;
    }
}

// NOLINTEND(clang-analyzer-core*)

static void choose_for_one_token(router *r, shortlist *list) {
    const mk_route_args *args = r->args;
    mk_lanes peak = {.floats = r->softmax.peak}, inverse_sum = {.floats = r->softmax.inverse_sum};
    mk_softmax softmax = {vf_set(peak.f[0]), vf_set(inverse_sum.f[0])};
    rank_row ranks;
    vi has_nan = vi_set(0);
    for (int e = 0; e < args->experts; e += MK_LANES) {
        vf key = mk_load_logits(&args->logits, r->tile.first, e);
        if (args->by_score) key = mk_score(args->rule.score, key, softmax);
        if (args->bias.data)
            key += vf_load_some(args->bias.type, args->bias.data, e, args->experts - e);
        has_nan |= vf_is_nan(key);
        ranks.vectors[e / MK_LANES] = mk_rank(key);
    }
    for (int e = args->experts; e % MK_LANES; e++) ranks.each[e] = MK_RANK_NONE;
    r->has_nan = vi_set(vi_any(has_nan)) > 0;
    if (args->groups > 1) drop_worse_groups(args, &ranks);
    for (int slot = 0; slot < args->top_k; slot++) {
        int32_t rank = 0;
        list->ids[slot] = vi_set(take_best(&ranks, args->experts, &rank));
        list->ranks[slot] = vi_set(rank);
    }
}

static void take_given(router *r, shortlist *list) {
    const mk_route_args *args = r->args;
    for (int slot = 0; slot < args->top_k; slot++)
        list->ids[slot] =
            mk_load_experts(&args->given_ids, &args->mask, r->tile, slot, args->experts);
    mk_lanes nan_count = {0};
    for (int lane = 0; lane < r->tile.count; lane++) {
        for (int e = 0; e < args->experts; e += MK_LANES)
            nan_count.i[lane] +=
                vi_any(vf_is_nan(mk_load_logits(&args->logits, r->tile.first + lane, e)));
    }
    r->has_nan = nan_count.ints > 0;
}

static void weigh_and_store(const router *r, const shortlist *list) {
    const mk_route_args *args = r->args;
    /* Copies, or each store would have them read again. */
    const mk_tile tile = r->tile;
    const mk_matrix all_ids = args->ids, all_weights = args->weights;
    bool ranks_are_logits = !args->by_score && !args->given_ids.data;
    vf logits[MOEKIT_MAX_TOP_K], shares[MOEKIT_MAX_TOP_K];
    for (int slot = 0; slot < args->top_k; slot++) {
        logits[slot] = ranks_are_logits ? mk_key_of_rank(list->ranks[slot])
                                        : mk_gather_logits(&args->logits, tile, list->ids[slot]);
    }
    mk_slot_shares(&args->rule, r->softmax, args->top_k, logits, shares);
    mk_lanes padding = {0};
    for (int lane = 0; args->mask.data && lane < tile.count; lane++)
        padding.i[lane] = mk_is_padding(&args->mask, tile.first + lane);
    for (int slot = 0; slot < args->top_k; slot++) {
        mk_lanes ids = {.ints = vi_select(padding.ints > 0, vi_set(MK_NO_EXPERT), list->ids[slot])};
        vf weight = vf_select(r->has_nan, vf_set(NAN), shares[slot] * args->rule.scale);
        mk_lanes weights = {.floats = vf_select(ids.ints < 0, vf_set(0), weight)};
        for (int lane = 0; lane < tile.count; lane++) {
            mk_ints(&all_ids, tile.first + lane)[slot] = ids.i[lane];
            mk_floats(&all_weights, tile.first + lane)[slot] = weights.f[lane];
        }
    }
}

/* A tile keeps only the two best keys of a group. */
static bool goes_token_by_token(const mk_route_args *args) { return args->group_score > 2; }

static void route_tiles(int64_t begin, int64_t end, const void *argument, void *scratchpad) {
    const mk_route_args *args = argument;
    bool needs_softmax = mk_needs_whole_row(&args->rule) ||
                         (args->by_score && args->rule.score == MOEKIT_SCORE_SOFTMAX);
    router *r = scratchpad;
    r->args = args;
    for (int64_t index = begin; index < end; index++) {
        r->tile =
            goes_token_by_token(args) ? (mk_tile){index, 1} : mk_tile_at(index, args->logits.rows);
        r->softmax = needs_softmax ? mk_tile_softmax(&args->logits, r->tile) : (mk_softmax){0};
        r->has_nan = vi_set(0);
        r->chunk_start = -1;
        if (args->given_ids.data) {
            take_given(r, &r->chosen);
        } else if (r->tile.count == 1) {
            choose_for_one_token(r, &r->chosen);
        } else {
            choose(r, &r->chosen);
        }
        weigh_and_store(r, &r->chosen);
    }
}

void MK_SIMD(mk_cpu_route)(mk_call *call, const mk_route_args *args) {
    mk_parallel_with_scratchpad(
        call, goes_token_by_token(args) ? args->logits.rows : mk_tiles(args->logits.rows),
        args->experts * (args->top_k + 4) / 2 + 50, 1, sizeof(router), route_tiles, args);
}
