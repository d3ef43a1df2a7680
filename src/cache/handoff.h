/* A turn on the device:
 *
 *     decide    take the lock, and choose (policy.h)
 *     send      tokens and biases to the mailbox
 *     post      the job, which a worker is polling for
 *     ...       uploads and products, while the workers run
 *     await     the job's end, up to the deadline
 *     receive   its rows, among the device's own; those of split misses have a product to go
 *     ...       that product, whose matrices cross the link beside the other products
 *     release   the lock; the combine that follows reads only the workspace
 *
 * A crew is a CPU thread, or one block of the GPU. A squad is a few threads that copy one row. The
 * including file defines MK_STEP; MK_EACH (over a crew), MK_EACH_ITEM (over all crews) and
 * MK_EACH_ROW (over all squads); mk_crew_barrier, mk_is_leader, mk_add, mk_add_count, mk_copy_row,
 * mk_try_lock, mk_unlock, mk_acquire, mk_release and mk_is_late. */
#ifndef MK_CACHE_HANDOFF_H
#define MK_CACHE_HANDOFF_H

#include "cache/policy.h"

MK_STEP bool mk_fault(const mk_turn *t, mk_cache_fault fault) {
    mk_release(&t->mailbox->fault, fault);
    return false;
}

/* Turns come in the host's order, but one thread may replay a graph while another is in a call. A
 * holder may itself wait for a whole timeout. */
MK_STEP bool mk_take_turn(const mk_turn *t) {
    mk_control *control = t->control;
    int64_t since = 0;
    while (!mk_try_lock(&control->lock)) {
        if (mk_is_late(&since, 2 * t->timeout_ns)) return mk_fault(t, MK_TURN_IS_LATE);
    }
    /* The turn that a wave came ahead for queues behind it anyway. */
    const uint32_t asked = control->asked;
    while (asked && asked != t->expected && mk_acquire(&control->streamed) != asked) {
        if (mk_is_late(&since, 2 * t->timeout_ns)) return mk_fault(t, MK_STREAM_IS_LATE);
    }
    return true;
}

MK_STEP void mk_begin_turn(const mk_turn *t, mk_tally *tally) {
    mk_control *control = t->control;
    memset(tally, 0, sizeof *tally);
    tally->has_failed = !mk_take_turn(t);
    tally->has_workers = t->job.results.data != NULL;
    tally->finds_staged = t->expected && control->asked == t->expected;
    if (!control->is_behind) return;
    control->is_behind = mk_acquire(&t->mailbox->done) != control->posted;
    if (control->is_behind && tally->has_workers)
        tally->has_workers = mk_fault(t, MK_WORKERS_ARE_LATE);
}

MK_STEP void mk_note_turn(const mk_turn *t, const mk_tally *tally) {
    mk_control *control = t->control;
    control->miss_count = tally->misses;
    control->upload_count = tally->admitted + tally->uploads;
    control->host_count = tally->host_count;
    control->host_rows = tally->host_rows;
    control->finds_staged = tally->finds_staged;
    control->asked = t->next;
    if (t->in_waves) control->epoch++;
    if (!tally->has_failed) *t->tables.epoch = control->epoch;
    if (t->gain == 0) return;
    mk_add_count(&control->hits, tally->hit_rows);
    mk_add_count(&control->misses, tally->missed_rows);
    mk_add_count(&control->uploads, tally->admitted + tally->uploads);
}

/* `tally` has been begun. */
MK_STEP void mk_decide(const mk_turn *t, char *memory, mk_tally *tally) {
    const mk_decision d = mk_decision_in(memory, tally, t->tables.experts);
    if (tally->has_failed) {
        MK_EACH(slot, mk_slots_of(t)) mk_ints(&t->local_ids, 0)[slot] = MK_INVALID_EXPERT;
    } else {
        mk_choose(t, &d);
    }
    if (mk_is_leader()) mk_note_turn(t, tally);
    mk_crew_barrier();
    MK_EACH(e, t->next ? t->next_tables.experts : 0) {
        const int32_t slot = t->next_tables.slots[e];
        t->control->ahead[t->next % 2][e] = slot <= t->next_tables.safe ? slot : 0;
    }
}

MK_STEP void mk_copy_rows(const mk_matrix *target, const mk_matrix *source) {
    MK_EACH_ROW(row, target->data ? source->rows : 0)
    mk_copy_row(mk_row(target, row), mk_row(source, row), mk_row_bytes(source));
}

MK_STEP void mk_send(const mk_turn *t) {
    const mk_control *control = t->control;
    mk_copy_rows(&t->job.x, &t->x);
    mk_copy_rows(&t->job.weights, &t->weights);
    MK_EACH_ROW(i, t->biases[0].data || t->biases[1].data ? 2 * control->host_count : 0) {
        const mk_matrix *bias = &t->biases[i % 2];
        const int32_t e = control->order[control->miss_count - 1 - i / 2];
        if (t->job.biases[i % 2].data)
            mk_copy_row(mk_row(&t->job.biases[i % 2], e), mk_row(bias, e), mk_row_bytes(bias));
    }
    MK_EACH_ITEM(i, sizeof t->job / sizeof(int64_t))
        ((int64_t *)&t->mailbox->job)[i] = ((const int64_t *)&t->job)[i];
}

/* Release is cumulative: it covers what the crew wrote before its barrier, and earlier steps. */
MK_STEP void mk_post(const mk_turn *t) {
    mk_crew_barrier();
    if (mk_is_leader()) mk_release(&t->mailbox->posted, ++t->control->posted);
}

MK_STEP void mk_await(const mk_turn *t) {
    mk_control *control = t->control;
    if (mk_is_leader()) {
        const uint32_t posted = control->posted;
        bool is_late = false;
        for (int64_t since = 0; mk_acquire(&t->mailbox->done) != posted;) {
            if (is_late) {
                control->is_behind = !mk_fault(t, MK_WORKERS_ARE_LATE);
                break;
            }
            is_late = mk_is_late(&since, t->timeout_ns);
        }
    }
    mk_crew_barrier();
}

/* A plan leaves the last rows unused, as many as there are slots without an expert. */
MK_STEP int32_t mk_row_of_result(const mk_turn *t, int64_t result, const int32_t *slots) {
    if (t->has_lone_rows) return slots[result];
    return (int32_t)(mk_slots_of(t) - t->control->host_rows + result);
}

/* Tells the combine of the workers' rows, or that they are lost. */
MK_STEP void mk_place(const mk_turn *t, const int32_t *slots) {
    const bool are_lost = t->control->is_behind;
    int32_t *rows = mk_ints(&t->rows, 0);
    MK_EACH_ITEM(i, are_lost ? 0 : t->control->host_rows) {
        rows[slots[i]] = mk_row_of_result(t, i, slots);
    }
    MK_EACH_ITEM(slot, are_lost ? mk_slots_of(t) : 0) {
        if (mk_ints(&t->local_ids, 0)[slot] == MK_NO_EXPERT && mk_expert_of_turn(t, slot) >= 0)
            rows[slot] = MOEKIT_LOST_ROW;
    }
}

/* Of split misses it writes only to the cache's own memory, and leaves placing to the release. */
MK_STEP void mk_receive(const mk_turn *t) {
    const int32_t *slots = t->landing ? t->control->landed.slots : t->job.slots;
    MK_EACH_ROW(i, t->control->is_behind ? 0 : t->control->host_rows) {
        mk_copy_row(mk_row(&t->results, mk_row_of_result(t, i, slots)), mk_row(&t->job.results, i),
                    mk_row_bytes(&t->results));
    }
    if (!t->landing) mk_place(t, slots);
}

/* For a pool that holds every expert, and needs no turns. */
MK_STEP void mk_count_hits(const mk_turn *t) {
    int32_t hits = 0;
    MK_EACH_ITEM(slot, mk_slots_of(t)) hits += mk_expert_of_turn(t, slot) >= 0;
    mk_add_count(&t->control->hits, hits);
}

/* All steps after deciding. */
MK_STEP void mk_hand_off(const mk_turn *t, unsigned steps) {
    if (steps & MK_COUNT_HITS) mk_count_hits(t);
    if ((steps & (MK_SEND | MK_POST | MK_AWAIT | MK_RECEIVE)) && t->control->host_rows) {
        if (steps & MK_SEND) mk_send(t);
        if (steps & MK_POST) mk_post(t);
        if (steps & MK_AWAIT) mk_await(t);
        if (steps & MK_RECEIVE) mk_receive(t);
    }
    if (!(steps & MK_RELEASE)) return;
    if (t->landing && t->control->host_rows) mk_place(t, t->control->landed.slots);
    mk_crew_barrier();
    if (mk_is_leader()) mk_unlock(&t->control->lock);
}

#endif
