/* Which experts stay in the pool, and who runs the misses. handoff.h says what this needs defined.
 *
 * Lists are filled in any order, and then ranked with ties going by index, so that no choice
 * depends on timing. */
#ifndef MK_CACHE_POLICY_H
#define MK_CACHE_POLICY_H

#include "cache/turn.h"

/* A miss replaces an expert if it is hotter by as much as one token's choice makes it. On recorded
 * routes that hits as often as LRU does, with a fifth to a tenth of its uploads. Beside split
 * misses an upload costs more, and twice the margin was faster on all six records. */
#define MK_MARGIN 0.0285F
/* What is left to fetch of an expert whose first matrix came ahead. */
#define MK_STAGED_SHARE 0.4F

enum { MK_IN_HOST_MEMORY = -1, MK_WITH_WORKERS = -2, MK_NOWHERE = -3 };

typedef struct {
    int32_t misses, missed_rows, hit_rows, evictable, admitted, uploads, host_count, host_rows;
    bool has_failed, has_workers, finds_staged;
} mk_tally;

/* In memory that the crew shares. */
typedef struct {
    mk_tally *tally;
    int32_t *rows; /* by expert, like the next two */
    float *heat;
    int16_t *places; /* a slot, or one of the three above */
    float *worth;    /* by slot, like the next */
    int16_t *owners;
    int16_t *coldest, *misses; /* slots and experts */
} mk_decision;

MK_STEP mk_decision mk_decision_in(char *memory, mk_tally *tally, int64_t experts) {
    int16_t *shorts = (int16_t *)(memory + 12 * experts);
    const mk_decision d = {tally,
                           (int32_t *)memory,
                           (float *)memory + experts,
                           shorts,
                           (float *)memory + 2 * experts,
                           shorts + experts,
                           shorts + 2 * experts,
                           shorts + 3 * experts};
    return d;
}

MK_STEP int32_t mk_expert_of_slot(const mk_matrix *ids, const mk_matrix *map, int32_t experts,
                                  uint32_t slot) {
    const uint32_t top_k = (uint32_t)ids->cols;
    const int64_t id = mk_get_int(ids, slot / top_k, slot % top_k);
    if (!map->data) return mk_expert(id, experts);
    const int32_t entry = mk_expert(id, map->cols);
    return entry < 0 ? entry : mk_expert(mk_get_int(map, 0, entry), experts);
}

MK_STEP int32_t mk_expert_of_turn(const mk_turn *t, int64_t slot) {
    return mk_expert_of_slot(&t->ids, &t->map, t->tables.experts, (uint32_t)slot);
}

MK_STEP int64_t mk_slots_of(const mk_turn *t) { return t->ids.rows * t->ids.cols; }

MK_STEP int32_t mk_usable_slots(const mk_turn *t) {
    return t->in_waves ? t->tables.safe : t->tables.capacity;
}

/* Finds each expert's rows, heat and place, and lists the misses. */
MK_STEP void mk_survey(const mk_turn *t, const mk_decision *d) {
    const mk_tables *tables = &t->tables;
    const int32_t intact = *tables->epoch == t->control->epoch ? mk_usable_slots(t) : tables->safe;
    MK_EACH(e, tables->experts) {
        const int32_t slot = tables->slots[e] - 1;
        d->places[e] = (int16_t)(slot < intact ? slot : MK_IN_HOST_MEMORY);
        d->heat[e] = tables->heat[e];
        d->rows[e] = 0;
        d->owners[e] = -1;
    }
    mk_crew_barrier();
    MK_EACH(slot, mk_slots_of(t)) {
        const int32_t e = mk_expert_of_turn(t, slot);
        if (e >= 0) mk_add(&d->rows[e], 1);
    }
    mk_crew_barrier();
    MK_EACH(e, tables->experts) {
        const int32_t rows = d->rows[e], slot = d->places[e];
        tables->heat[e] = d->heat[e] = t->keep * d->heat[e] + t->gain * (float)rows;
        if (slot >= 0) d->owners[slot] = (int16_t)e;
        if (!rows) continue;
        mk_add(slot < 0 ? &d->tally->missed_rows : &d->tally->hit_rows, rows);
        if (slot < 0) d->misses[mk_add(&d->tally->misses, 1)] = (int16_t)e;
    }
    mk_crew_barrier();
}

/* An empty slot is the coldest. An expert that the batch needs stays, or it would cross the link
 * again at once: a hotter one can come when it is next missed, at no more cost. */
MK_STEP void mk_rank_slots(const mk_turn *t, const mk_decision *d) {
    const int32_t usable = mk_usable_slots(t);
    MK_EACH(slot, usable) {
        const int32_t e = d->owners[slot];
        const bool is_needed = e >= 0 && d->rows[e];
        d->worth[slot] = e < 0 ? -1.0F : is_needed ? INFINITY : d->heat[e];
        if (!is_needed) mk_add(&d->tally->evictable, 1);
    }
    mk_crew_barrier();
    MK_EACH(slot, usable) {
        const float own = d->worth[slot];
        int32_t rank = 0;
        for (int32_t other = 0; other < usable; other++)
            rank += d->worth[other] < own || (d->worth[other] == own && other < slot);
        d->coldest[rank] = (int16_t)slot;
    }
    mk_crew_barrier();
}

MK_STEP bool mk_is_hotter(const mk_decision *d, int32_t e, int32_t other) {
    return d->heat[e] > d->heat[other] || (d->heat[e] == d->heat[other] && e < other);
}

/* The hottest miss meets the coldest slot, the second the second, and so on. Those that win get
 * their slot at once. The link takes about half of the misses anyway, so no more may win, unless
 * it takes them all. */
MK_STEP void mk_admit(const mk_turn *t, const mk_decision *d) {
    mk_tally *tally = d->tally;
    const int32_t count = tally->misses;
    const int64_t most = mk_min(tally->has_workers ? (count + 1) / 2 : count, tally->evictable);
    const float margin = t->landing ? 2 * MK_MARGIN : MK_MARGIN;
    MK_EACH(i, t->gain > 0 ? count : 0) {
        const int32_t e = d->misses[i];
        int32_t rank = 0;
        for (int32_t j = 0; j < count; j++) rank += mk_is_hotter(d, d->misses[j], e);
        if (rank >= most || d->heat[e] <= d->worth[d->coldest[rank]] + margin) continue;
        d->places[e] = d->coldest[rank];
        t->control->order[rank] = e;
        mk_add(&tally->admitted, 1);
    }
    mk_crew_barrier();
    MK_EACH(i, count) {
        if (d->places[d->misses[i]] >= 0) d->misses[i] = -1;
    }
    mk_crew_barrier();
}

MK_STEP bool mk_is_staged(const mk_turn *t, const mk_decision *d, int32_t e) {
    return d->tally->finds_staged && e < t->expected_experts;
}

/* Rows cost the workers time, and the link none. */
MK_STEP bool mk_suits_link_better(const mk_turn *t, const mk_decision *d, int32_t e,
                                  int32_t other) {
    const bool is_staged = mk_is_staged(t, d, e);
    if (is_staged != mk_is_staged(t, d, other)) return is_staged;
    return d->rows[e] == d->rows[other] ? mk_is_hotter(d, e, other) : d->rows[e] > d->rows[other];
}

/* The link takes the other misses from one end of their ranking, and the workers from the other.
 * Each goes to the side that would be done with it first. */
MK_STEP void mk_share_out(const mk_turn *t, const mk_decision *d) {
    mk_tally *tally = d->tally;
    const mk_costs *costs = &t->costs;
    MK_EACH(i, tally->misses) {
        const int32_t e = d->misses[i];
        if (e < 0) continue;
        int32_t rank = tally->admitted, staged = mk_is_staged(t, d, e), host_rows = 0;
        for (int32_t j = 0; j < tally->misses; j++) {
            const int32_t other = d->misses[j];
            if (other < 0) continue;
            const bool is_before = mk_suits_link_better(t, d, other, e);
            rank += is_before;
            staged += is_before && mk_is_staged(t, d, other);
            host_rows += is_before ? 0 : d->rows[other];
        }
        const int32_t left = tally->misses - rank;
        const float fetches = (float)(rank + 1 - staged) + MK_STAGED_SHARE * (float)staged,
                    by_link = costs->after_fetch + costs->fetch * fetches +
                              costs->land * (float)(left - 1),
                    by_workers = costs->hand_off + costs->expert * (float)left +
                                 costs->per_row * (float)host_rows;
        const bool has_room = t->in_waves || rank < tally->evictable,
                   fits_job = tally->has_workers && host_rows <= t->job.results.rows &&
                              (!t->landing || left <= t->landing);
        t->control->order[rank] = e;
        if (fits_job && (!has_room || by_workers < by_link)) {
            d->places[e] = MK_WITH_WORKERS;
            mk_add(&tally->host_count, 1);
            mk_add(&tally->host_rows, d->rows[e]);
        } else if (!has_room) { /* only while the workers are behind */
            d->places[e] = MK_NOWHERE;
        } else if (!t->in_waves) {
            d->places[e] = d->coldest[rank];
            mk_add(&tally->uploads, 1);
        }
    }
    mk_crew_barrier();
    MK_EACH(rank, tally->admitted + tally->uploads) {
        const int32_t victim = d->owners[d->coldest[rank]];
        if (victim >= 0) d->places[victim] = MK_IN_HOST_MEMORY;
    }
    mk_crew_barrier();
}

/* The workers' rows will be the last. An expert's place at the landing, and its first row among
 * the job's results, go where the slots' owners and ranks were. */
MK_STEP void mk_land(const mk_turn *t, const mk_decision *d) {
    const mk_tally *tally = d->tally;
    mk_landed *landed = &t->control->landed;
    const int32_t slots = (int32_t)mk_slots_of(t);
    MK_EACH(i, t->landing + 1) {
        if (i >= tally->host_count) landed->offsets[i] = slots;
    }
    if (!tally->host_count) return;
    MK_EACH(i, tally->misses) {
        const int32_t e = d->misses[i];
        if (e < 0 || d->places[e] != MK_WITH_WORKERS) continue;
        int32_t place = 0, result = 0;
        for (int32_t j = 0; j < tally->misses; j++) {
            const int32_t other = d->misses[j];
            if (other < 0 || other >= e || d->places[other] != MK_WITH_WORKERS) continue;
            place++;
            result += d->rows[other];
        }
        d->owners[e] = (int16_t)place;
        landed->experts[place] = e;
        d->coldest[e] = (int16_t)result;
        landed->offsets[place] = slots - tally->host_rows + result;
    }
    mk_crew_barrier();
}

/* The workers' plan has an expert's rows in the order of their slots. */
MK_STEP void mk_note_landed_slot(const mk_turn *t, const mk_decision *d, int32_t slot, int32_t e) {
    mk_landed *landed = &t->control->landed;
    landed->ids[slot] = e < 0 ? MK_NO_EXPERT : d->owners[e];
    if (e < 0) return;
    int32_t result = d->coldest[e];
    for (int32_t earlier = 0; d->rows[e] > 1 && earlier < slot; earlier++)
        result += mk_expert_of_turn(t, earlier) == e;
    landed->slots[result] = slot;
}

/* Fills the tally, the order of the misses, the layer's tables and the ids of both sides. */
MK_STEP void mk_choose(const mk_turn *t, const mk_decision *d) {
    mk_survey(t, d);
    if (d->tally->misses) {
        mk_rank_slots(t, d);
        mk_admit(t, d);
        mk_share_out(t, d);
    }
    if (t->landing) mk_land(t, d);
    MK_EACH(e, t->tables.experts) t->tables.slots[e] = d->places[e] < 0 ? 0 : d->places[e] + 1;
    MK_EACH(slot, mk_slots_of(t)) {
        const int32_t e = mk_expert_of_turn(t, slot), place = e < 0 ? 0 : d->places[e];
        int32_t local = e < 0 || t->in_waves ? e : place;
        if (place < MK_IN_HOST_MEMORY)
            local = place == MK_WITH_WORKERS ? MK_NO_EXPERT : MK_INVALID_EXPERT;
        mk_ints(&t->local_ids, 0)[slot] = local;
        if (t->landing) mk_note_landed_slot(t, d, slot, place == MK_WITH_WORKERS ? e : -1);
        if (d->tally->host_rows)
            mk_ints(&t->job.ids, 0)[slot] = place == MK_WITH_WORKERS ? e : MK_NO_EXPERT;
    }
}

#endif
