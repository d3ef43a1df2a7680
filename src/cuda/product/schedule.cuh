/* Cutting a grouped product into tiles. A tile is a run of one expert's rows times a block of its
 * outputs. The weights are the left operand, so a run can be as short as it likes.
 *
 * Tiles are numbered expert by expert. A band of up to MK_BAND_RUNS runs goes through the blocks
 * together, so that its rows stay in L2 and a block's weights come from memory once for the band:
 *
 *              block 0   block 1   block 2
 *     run 0       0         3         6
 *     run 1       1         4         7       one band
 *     run 2       2         5         8
 */
#pragma once

#include "core/product.h"
#include "cuda/launch.cuh"

enum { MK_BAND_RUNS = 8, MK_SHORTEST_RUN_LIMIT = 16, MK_MOST_SLABS = 29 };

/* The list has this for each run, so that one load finds any tile. */
struct alignas(16) mk_band {
    int32_t expert, first, rows;
    uint16_t run_length;
    uint8_t runs, runs_before; /* in the band; and of those, before the one that has this entry */
};

struct alignas(16) mk_run_list {
    int32_t count;
    uint32_t tickets[2];          /* see mk_schedule_tickets */
    int32_t slabs[MK_MOST_SLABS]; /* see mk_slabs */
};

struct alignas(16) mk_tile {
    int32_t expert, first, count, block; /* count may be 0 for a lone token's empty slot */
};

/* Finds a row's token. */
struct mk_token_finder {
    const int32_t *slots;   /* null for a lone token */
    uint64_t inverse_top_k; /* times 2^40, rounded up */
    int32_t top_k;
};

struct mk_schedule {
    mk_run_list *list;
    int64_t most_runs;
    mk_token_finder tokens;
    mk_matrix lone_ids;
    int32_t *lone_rows; /* only for the product that is to fill them */
    int32_t experts;
    /* An earlier product used this list, so it and the weights may be read before the wait. */
    bool settled;
    /* See sm90/relay.cuh. A run's count is 0 once it is listed. */
    uint32_t *progress;
    bool reports;
    uint32_t awaited;
};

/* Runs are at least a step apart, and adding the expert parts the shorter ones. */
MK_DEVICE uint32_t *mk_progress_of(uint32_t *progress, int expert, int first_row) {
    return progress + (unsigned)first_row / MK_SHORTEST_RUN_LIMIT + expert;
}

MK_INLINE bool mk_is_gated(const mk_product &p) {
    return p.epilogue == MK_ACTIVATE && p.recipe.gated;
}

MK_INLINE bool mk_ups_lie_apart(const mk_product &p) {
    return mk_is_gated(p) && !p.recipe.interleaved;
}

static inline int64_t mk_usual_rows(const mk_groups &groups) {
    return mk_ceil_div(groups.all_rows, groups.experts);
}

/* Lists runs of up to `limit` rows, in whole steps, unless the scratch holds just those already. */
mk_schedule mk_schedule_runs(mk_call *call, mk_groups *groups, int limit, int step);
/* A counter, for a kernel that hands out tiles as they are asked for and leaves it 0. Kernels take
 * turns at two, as a settled one may draw while the one before it still does. */
uint32_t *mk_schedule_tickets(mk_call *call, mk_groups *groups);
/* Fails the call unless tiles can be counted in 31 bits. */
void mk_check_tiles(mk_call *call, int64_t tiles);

static inline mk_token_finder mk_make_divider(int32_t divisor) {
    return {nullptr, (uint64_t)mk_ceil_div((int64_t)1 << 40, divisor), divisor};
}

static inline mk_token_finder mk_make_token_finder(const mk_groups *groups) {
    mk_token_finder finder = mk_make_divider((int32_t)mk_max(groups->top_k, 1));
    finder.slots = groups->lone_rows ? nullptr : groups->slots;
    return finder;
}

/* Exact, as a slot is below 2^31 and k at most 2^8. */
MK_DEVICE int mk_token_of_slot(const mk_token_finder &tokens, uint32_t slot) {
    return (int)((__umulhi(slot, (uint32_t)tokens.inverse_top_k) +
                  (uint64_t)slot * (uint32_t)(tokens.inverse_top_k >> 32)) >>
                 8);
}

MK_DEVICE int mk_slot_of_row(const mk_token_finder &tokens, int row) {
    return tokens.slots ? tokens.slots[row] : row;
}

/* Where a row of an expert lies in the source's matrix. */
MK_DEVICE int mk_source_row(const mk_token_finder &tokens, const mk_rows &source, int row) {
    return source.gathered ? mk_token_of_slot(tokens, mk_slot_of_row(tokens, row)) : row;
}

MK_DEVICE float mk_weight_of_row(const mk_token_finder &tokens, const mk_matrix &weights, int row) {
    if (!weights.data) return 1;
    const int slot = mk_slot_of_row(tokens, row), token = mk_token_of_slot(tokens, slot);
    return mk_get_float(&weights, token, slot - token * tokens.top_k);
}

/* These two go past the L1 cache, as a settled product calls them before its wait. */
MK_DEVICE unsigned mk_count_runs(const mk_schedule &s) {
    return s.lone_ids.data ? (unsigned)s.most_runs : __ldcg(&s.list->count);
}

MK_DEVICE mk_band mk_band_of_run(const mk_schedule &s, unsigned run) {
    if (!s.lone_ids.data) {
        const int4 words = __ldcg((const int4 *)(s.list + 1) + run);
        mk_band band;
        memcpy(&band, &words, sizeof band);
        return band;
    }
    const int token = mk_token_of_slot(s.tokens, run), slot = run - token * s.tokens.top_k;
    const char *ids = mk_row(&s.lone_ids, token);
    const int expert = mk_expert(s.lone_ids.type == MK_I32 ? __ldcg((const int *)ids + slot)
                                                           : __ldcg((const long long *)ids + slot),
                                 s.experts);
    return {expert, (int)run, expert >= 0, 1, 1, 0};
}

/* `band` is that of run number / blocks. */
MK_DEVICE mk_tile mk_tile_in_band(const mk_band &band, unsigned number, unsigned blocks) {
    const unsigned within = number % blocks + band.runs_before * blocks;
    const int skipped = (int)(within % band.runs) * band.run_length;
    return {band.expert, band.first + skipped, min(band.rows - skipped, (int)band.run_length),
            (int)(within / band.runs)};
}

MK_DEVICE mk_tile mk_tile_at(const mk_schedule &s, unsigned number, unsigned blocks) {
    return mk_tile_in_band(mk_band_of_run(s, number / blocks), number, blocks);
}

MK_DEVICE int mk_lone_row(int expert, int slot) {
    return expert < 0 ? mk_no_row(expert, false) : slot;
}

/* Every product calls this after its wait, from any `threads` threads of each block. */
MK_DEVICE void mk_note_lone_rows(const mk_schedule &s, int thread, int threads) {
    if (!s.lone_rows || blockIdx.x) return;
    for (int slot = thread; slot < s.most_runs; slot += threads)
        s.lone_rows[slot] = mk_lone_row(mk_band_of_run(s, slot).expert, slot);
}
