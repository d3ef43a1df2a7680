/* The protocol: flags, headers and the layout of a dispatch. tests/ep/protocol.pml models it.
 *
 * A call has the same skeleton on every rank:
 *
 *     begin   wait until all ranks are DONE with the last call, so none still reads this window
 *     post    show a header to all ranks, and signal OPENED: this window may be written to
 *     meet    wait for all headers. Every rank sees the same ones, so all go on or all give up
 *     ...     write to the other windows (dispatch) or read from them (combine)
 *     DONE    signalled by all; a dispatch also waits for it, as it means "rows delivered"
 *
 * A call may take several such rounds. A rank that refuses takes part in the first alone, so once a
 * round is abandoned the rest are skipped, also where a GPU has them queued already.
 *
 * One crew runs this: a CPU thread, or the threads of one GPU block. The including file defines
 * MK_STEP, MK_EACH(i, count), mk_crew_barrier, mk_is_leader, mk_store_least, mk_release,
 * mk_publish_fault and mk_await_flag.
 */
#ifndef MK_EP_CONTROL_H
#define MK_EP_CONTROL_H

#include "ep/window.h"

#define MK_ALL_WELL (~0ULL)

MK_STEP uint64_t mk_flag_value(const mk_ep_group *g, int phase) {
    return g->control->calls * MK_PHASES + (uint64_t)phase;
}

MK_STEP void mk_signal(const mk_ep_group *g, int phase) {
    mk_crew_barrier();
    uint64_t value = mk_flag_value(g, phase);
    if (mk_is_leader()) g->control->stamp = value;
    MK_EACH(peer, g->ranks) {
        if (g->peers[peer]) mk_release(mk_flag(g, g->peers[peer], g->rank), value);
    }
}

/* Any thread may object. The earliest code wins, then the lowest rank. */
MK_STEP void mk_object(const mk_ep_group *g, int code, int64_t rank, int64_t value) {
    mk_store_least(&g->control->worst, (unsigned long long)code << 56 |
                                           (unsigned long long)rank << 32 |
                                           (uint32_t)mk_min(value, INT32_MAX));
}

MK_STEP mk_fault mk_worst_fault(const mk_round *r) {
    unsigned long long worst = r->group.control->worst;
    mk_fault fault = {(int32_t)(worst >> 56), r->header.kind, (int32_t)(worst >> 32 & 0xffffff),
                      (int32_t)worst};
    return fault;
}

/* Abandons the call if a thread has objected, and says whether it goes on. */
MK_STEP bool mk_carry_on(const mk_round *r) {
    const mk_ep_group *g = &r->group;
    mk_crew_barrier();
    bool well = g->control->worst == MK_ALL_WELL;
    mk_crew_barrier();
    if (well) return true;
    mk_fault fault = mk_worst_fault(r);
    if (mk_is_leader()) {
        const mk_extents nothing = {0};
        g->control->live = nothing;
        g->control->abandoned = true;
        g->control->broken = fault.code == MK_LATE;
        /* A rank that refused its own arguments has its error already. */
        if (fault.code == MK_LATE || !r->header.refusal) mk_publish_fault(g->fault, fault);
    }
    if (fault.code != MK_LATE) mk_signal(g, MK_DONE);
    mk_crew_barrier();
    return false;
}

MK_STEP bool mk_await(const mk_round *r, uint64_t value) {
    const mk_ep_group *g = &r->group;
    int64_t deadline = 0;
    MK_EACH(peer, g->ranks) {
        if (g->peers[peer] && !mk_await_flag(g, peer, value, &deadline))
            mk_object(g, MK_LATE, peer, (int64_t)(value % MK_PHASES));
    }
    return mk_carry_on(r);
}

MK_STEP bool mk_run_fits(int64_t start, int64_t count, int64_t limit) {
    return start >= 0 && count >= 0 && start + count <= limit;
}

/* After this, the extents and the traffic of a handle can be trusted to stay inside the windows. */
MK_STEP void mk_inspect_handle(const mk_round *r) {
    const mk_ep_group *g = &r->group;
    const mk_extents e = mk_head(r)->extents;
    bool sound = e.tokens == r->tokens && e.slots == r->tokens * g->top_k &&
                 mk_run_fits(0, e.end, g->max_rows) && mk_run_fits(0, e.got[MK_SLOTS], e.end) &&
                 mk_run_fits(0, e.got[MK_COPIES], mk_min(e.end, g->inbox_rows));
    MK_EACH(i, g->ranks * MK_MEASURES) {
        const mk_traffic t = mk_traffic_with(r, 0)[i];
        int measure = (int)(i % MK_MEASURES);
        sound &= mk_run_fits(t.sent_start, t.sent, e.slots) &&
                 mk_run_fits(t.got_start, t.got, mk_head(r)->extents.got[measure]) &&
                 mk_run_fits(t.start_there, t.sent, measure ? g->inbox_rows : g->max_rows);
    }
    if (!sound) mk_object(g, MK_BAD_HANDLE, g->rank, e.tokens);
    if (e.end > r->row_count) mk_object(g, MK_SHORT_ROWS, g->rank, e.end);
    mk_crew_barrier();
    if (mk_is_leader() && g->control->worst == MK_ALL_WELL) g->control->live = e;
}

MK_STEP bool mk_begin_round(const mk_round *r) {
    const mk_ep_group *g = &r->group;
    if (g->control->broken || (r->continues && g->control->abandoned)) return false;
    uint64_t last_done = g->control->calls ? mk_flag_value(g, MK_DONE) : 0;
    mk_crew_barrier();
    if (mk_is_leader()) {
        const mk_extents nothing = {0};
        g->control->calls++;
        g->control->worst = MK_ALL_WELL;
        g->control->abandoned = false;
        g->control->live = nothing;
    }
    mk_crew_barrier();
    if (!mk_await(r, last_done)) return false;
    if (r->route && !mk_plans(r)) mk_inspect_handle(r);
    return true;
}

MK_STEP void mk_post(const mk_round *r) {
    const mk_ep_group *g = &r->group;
    mk_header header = r->header;
    mk_crew_barrier();
    if (g->control->worst != MK_ALL_WELL) {
        header.refusal = mk_worst_fault(r).code;
        header.value = mk_worst_fault(r).value;
    }
    if (r->route && !mk_plans(r)) header.serial = mk_head(r)->serial;
    MK_EACH(peer, g->ranks) {
        if (g->peers[peer]) *mk_header_of(g, g->peers[peer], g->rank) = header;
    }
    MK_EACH(key, r->route && mk_plans(r) ? g->places + g->ranks : 0) {
        const int32_t count = g->key_counts[key];
        for (int32_t peer = 0; peer < g->ranks; peer++) {
            if (g->peers[peer]) mk_counts_of(g, g->peers[peer], g->rank)[key] = count;
        }
    }
    mk_signal(g, MK_OPENED);
}

MK_STEP bool mk_meet(const mk_round *r) {
    const mk_ep_group *g = &r->group;
    mk_crew_barrier();
    if (mk_is_leader()) g->control->worst = MK_ALL_WELL; /* it is in the header now */
    mk_crew_barrier();
    if (!mk_await(r, mk_flag_value(g, MK_OPENED))) return false;
    const mk_header *mine = mk_header_of(g, g->window, g->rank);
    MK_EACH(peer, g->ranks) {
        const mk_header theirs = *mk_header_of(g, g->window, peer);
        if (theirs.refusal) mk_object(g, theirs.refusal, peer, theirs.value);
        if (theirs.kind != mine->kind) mk_object(g, MK_OTHER_KIND, peer, theirs.kind);
        if (theirs.form != mine->form) mk_object(g, MK_OTHER_FORM, peer, theirs.form ^ mine->form);
        if (theirs.serial != mine->serial) mk_object(g, MK_OTHER_HANDLE, peer, 0);
    }
    return mk_carry_on(r);
}

/* For each key of the plan, over all ranks and over those before this one. */
typedef struct {
    int32_t totals[MK_PLAN_MOST_KEYS], before[MK_PLAN_MOST_KEYS];
} mk_key_sums;

MK_STEP int64_t mk_padded(const mk_ep_group *g, int32_t rows) {
    return g->align == 1 ? rows : mk_round_up(rows, g->align);
}

/* Every rank checks every owner, so all reach the same verdict. */
MK_STEP bool mk_sum_counts(const mk_round *r, mk_key_sums *sums) {
    const mk_ep_group *g = &r->group;
    MK_EACH(key, g->places + g->ranks) {
        int32_t total = 0, before = 0;
        for (int32_t source = 0; source < g->ranks; source++) {
            int32_t count = mk_counts_of(g, g->window, source)[key];
            total += count;
            before += source < g->rank ? count : 0;
        }
        sums->totals[key] = total;
        sums->before[key] = before;
    }
    mk_crew_barrier();
    MK_EACH(owner, g->ranks) {
        int64_t end = 0;
        for (int32_t p = g->first_places[owner], last = g->first_places[owner + 1]; p < last; p++)
            end += mk_padded(g, sums->totals[p]);
        if (end > g->max_rows) mk_object(g, MK_TOO_MANY_ROWS, owner, end);
    }
    return mk_carry_on(r);
}

/* Turns `before` into this rank's first row at each of the peer's places, and for its own places,
 * `totals` into the rows before each. */
MK_STEP void mk_lay_out_peer(const mk_round *r, mk_key_sums *sums, int32_t peer) {
    const mk_ep_group *g = &r->group;
    const int32_t first = g->first_places[peer], last = g->first_places[peer + 1];
    const int32_t *offsets = g->key_offsets, *theirs = mk_counts_of(g, g->window, peer);
    const int32_t copies = g->places + peer;
    mk_traffic slots = {offsets[first], offsets[last] - offsets[first], 0, 0, 0};
    const mk_traffic copied = {offsets[copies] - offsets[g->places], g->key_counts[copies], 0,
                               theirs[g->places + g->rank], sums->before[copies]};
    for (int32_t p = g->first_places[g->rank], end = g->first_places[g->rank + 1]; p < end; p++)
        slots.got += theirs[p];
    int32_t row = 0, unpadded = 0;
    for (int32_t p = first; p < last; p++) {
        const int32_t total = sums->totals[p];
        slots.start_there += sums->before[p];
        sums->before[p] += row;
        row += (int32_t)mk_padded(g, total);
        sums->totals[p] = unpadded;
        unpadded += total;
        if (peer != g->rank) continue;
        r->counts[p - first] = total;
        r->offsets[p - first + 1] = row;
    }
    mk_traffic_with(r, peer)[MK_SLOTS] = slots;
    mk_traffic_with(r, peer)[MK_COPIES] = copied;
    if (peer != g->rank) return;
    const mk_route_head head = {
        (int32_t)(g->control->calls & INT32_MAX),
        *g->key_invalid,
        {r->tokens, r->tokens * g->top_k, row, {unpadded, sums->totals[copies]}}};
    *mk_head(r) = head;
    g->control->live = head.extents;
    r->offsets[0] = 0;
    if (r->invalid) *r->invalid = head.invalid;
}

MK_STEP bool mk_lay_out_rows(const mk_round *r, mk_key_sums *sums) {
    const mk_ep_group *g = &r->group;
    if (!mk_sum_counts(r, sums)) return false;
    MK_EACH(peer, g->ranks) mk_lay_out_peer(r, sums, (int32_t)peer);
    mk_crew_barrier();
    // NOLINTNEXTLINE(clang-analyzer-core*): mk_sum_counts has filled every place
    MK_EACH(place, g->places) g->shifts[place] = sums->before[place] - g->key_offsets[place];
    MK_EACH(i, g->ranks * MK_MEASURES) {
        mk_traffic *all = mk_traffic_with(r, 0);
        int32_t start = 0;
        for (int64_t earlier = i % MK_MEASURES; earlier < i; earlier += MK_MEASURES)
            start += all[earlier].got;
        all[i].got_start = start;
    }
    const int32_t first = g->first_places[g->rank];
    MK_EACH(local, r->cumulative ? g->first_places[g->rank + 1] - first : 0) {
        int32_t total = sums->totals[first + local];
        for (int32_t source = 0; source < g->ranks; source++) {
            total += mk_counts_of(g, g->window, source)[first + local];
            r->cumulative[local * g->ranks + source] = total;
        }
    }
    return true;
}

/* Says whether the call goes on. */
MK_STEP bool mk_run_actions(const mk_round *r, unsigned actions, mk_key_sums *sums) {
    const mk_ep_group *g = &r->group;
    if (actions & MK_BEGIN ? !mk_begin_round(r) : g->control->abandoned) return false;
    if (actions & MK_POST) mk_post(r);
    if ((actions & MK_MEET) && !mk_meet(r)) return false;
    if ((actions & MK_LAY_OUT) && !mk_lay_out_rows(r, sums)) return false;
    for (int phase = MK_WEIGHTS_SENT; phase <= MK_DONE; phase++) {
        if (actions & MK_SIGNAL(phase)) mk_signal(g, phase);
        if ((actions & MK_AWAIT(phase)) && !mk_await(r, mk_flag_value(g, phase))) return false;
    }
    return true;
}

#endif
