/* Moving experts between host memory, the pool and the stage. Besides what handoff.h needs, the
 * including file defines mk_team and mk_copy_together. */
#ifndef MK_CACHE_MOVES_H
#define MK_CACHE_MOVES_H

#include "cache/policy.h"

typedef struct {
    const mk_shelf *shelf;
    int64_t index;
} mk_spot;

MK_STEP void mk_move(mk_team team, const mk_homes *homes, int first_part, int end_part, mk_spot to,
                     mk_spot from) {
    for (int part = first_part; part < end_part; part++) {
        if (homes->bytes[part])
            mk_copy_together(team, to.shelf->data[part] + to.index * to.shelf->strides[part],
                             from.shelf->data[part] + from.index * from.shelf->strides[part],
                             homes->bytes[part]);
    }
}

MK_STEP void mk_upload_experts(mk_team team, const mk_upload *u) {
    for (int32_t i = 0, count = u->control->upload_count; i < count; i++) {
        const int32_t e = u->control->order[i];
        const mk_spot to = {&u->homes.slots, u->tables.slots[e] - 1}, from = {&u->homes.host, e};
        mk_move(team, &u->homes, 0, MK_PARTS, to, from);
    }
    const bool has_biases = u->slot_biases[0].data || u->slot_biases[1].data;
    MK_EACH_ROW(i, has_biases ? 2 * u->ids.rows * u->ids.cols : 0) {
        const mk_matrix *bias = &u->biases[i % 2];
        const int32_t slot = mk_ints(&u->local_ids, 0)[i / 2],
                      e = mk_expert_of_slot(&u->ids, &u->map, u->tables.experts, (uint32_t)i / 2);
        if (bias->data && slot >= 0)
            mk_copy_row(mk_row(&u->slot_biases[i % 2], slot), mk_row(bias, e), mk_row_bytes(bias));
    }
}

MK_STEP void mk_land_experts(mk_team team, const mk_turn *t, const mk_landing *l) {
    for (int32_t i = 0, count = t->control->host_count; i < count; i++) {
        const int32_t e = t->control->landed.experts[i];
        const mk_spot to = {&l->target, i}, from = {&l->homes.host, e};
        mk_move(team, &l->homes, MK_FIRST_OF_DOWN, MK_PARTS, to, from);
        if (l->bias.data)
            mk_copy_together(team, mk_row(&l->bias, i), mk_row(&t->biases[1], e),
                             mk_row_bytes(&l->bias));
    }
}

/* Hits and misses have teams of their own, so that the link never waits for the former. */
MK_STEP void mk_fill_stage(mk_team team, const mk_wave *w, bool takes_hits) {
    const bool finds_staged = w->staged_by && w->control->finds_staged;
    for (int32_t i = 0; i < w->experts; i++) {
        const int32_t e = w->first_expert + i, slot = w->slots[e] - 1;
        if ((slot >= 0) != takes_hits || (finds_staged && !w->staged_by[e])) continue;
        if (w->ahead ? takes_hits : !mk_group_of(&w->groups, e).count) continue;
        const mk_spot to = {&w->target, i},
                      from = {takes_hits ? &w->homes.slots : &w->homes.host, takes_hits ? slot : e};
        mk_move(team, &w->homes, w->first_part, w->end_part, to, from);
    }
}

#endif
