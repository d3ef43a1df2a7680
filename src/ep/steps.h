/* The bookkeeping of one slot or row: it makes the lists that the kernels which move rows follow.
 * Items of a step are independent. The including file defines MK_STEP, mk_publish_fault and
 * MK_EACH_ITEM(i, count). Whatever comes from a handle is checked before it becomes an address. */
#ifndef MK_EP_STEPS_H
#define MK_EP_STEPS_H

#include "ep/window.h"

/* A slot's place, or what mk_expert gives for an id without an expert. */
MK_STEP int32_t mk_place_of(const mk_round *r, int32_t token, int32_t slot) {
    const mk_ep_group *g = &r->group;
    int32_t expert = mk_expert(mk_get_int(&r->ids, token, slot), g->experts);
    if (expert < 0) return expert;
    if (g->places == g->experts) return g->replicas[expert];
    int32_t first = g->first_replicas[expert], count = g->first_replicas[expert + 1] - first;
    return g->replicas[first + (token + g->rank) % count];
}

MK_STEP void mk_make_keys(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const int32_t token = index / g->top_k, slot = index % g->top_k;
    const int32_t place = mk_place_of(r, token, slot), owner = place < 0 ? -1 : g->owners[place];
    bool carries = place >= 0;
    for (int32_t earlier = 0; carries && earlier < slot; earlier++) {
        int32_t other = mk_place_of(r, token, earlier);
        carries = other < 0 || g->owners[other] != owner;
    }
    g->keys[2 * index - slot] = place;
    g->keys[2 * index - slot + g->top_k] = carries ? g->places + owner : -1;
}

MK_STEP void mk_route_slot(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const int32_t slot = index % g->top_k, start = 2 * (index - slot),
                  place = g->keys[start + slot];
    mk_slot_route route = {place, -1, -1, -1};
    if (place >= 0) {
        const int32_t owner = g->owners[place], sorted = g->key_rows[start + slot];
        int32_t carrier = 0;
        while (g->keys[start + g->top_k + carrier] != g->places + owner) carrier++;
        int32_t copy = g->key_rows[start + g->top_k + carrier] - g->key_offsets[g->places + owner];
        route.owner = owner;
        route.row = sorted + g->shifts[place];
        route.position = sorted - mk_traffic_with(r, owner)[MK_SLOTS].sent_start;
        route.copy = carrier == slot ? copy : ~copy;
    }
    mk_slot_routes(r)[index] = route;
}

MK_STEP int32_t mk_copy_of(mk_slot_route route) {
    return route.copy < 0 ? ~route.copy : route.copy;
}

MK_STEP bool mk_goes_somewhere(const mk_round *r, mk_slot_route route) {
    if (!mk_within(route.owner, r->group.ranks)) return false;
    const mk_traffic *t = mk_traffic_with(r, route.owner);
    return mk_within(route.row, r->group.max_rows) && mk_within(route.position, t[MK_SLOTS].sent) &&
           mk_within(mk_copy_of(route), t[MK_COPIES].sent);
}

/* Sends the slot's tag, and notes where its row must be written, if anywhere. */
MK_STEP void mk_address_slot(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const mk_slot_route route = mk_slot_routes(r)[index];
    char *address = NULL;
    if (mk_goes_somewhere(r, route)) {
        const mk_traffic slots = mk_traffic_with(r, route.owner)[MK_SLOTS],
                         copies = mk_traffic_with(r, route.owner)[MK_COPIES];
        char *peer = g->peers[route.owner];
        const mk_tag tag = {route.row, index, copies.start_there + mk_copy_of(route),
                            mk_get_weight(&r->weights, index / g->top_k, index % g->top_k)};
        mk_tag *tags =
            peer ? mk_tags(g, peer) + slots.start_there : g->outgoing_tags + slots.sent_start;
        tags[route.position] = tag;
        if (peer && (r->header.form & MK_BORROWED)) {
            address = peer + g->at.rows + route.row * r->stride;
        } else if (route.copy >= 0) {
            address = peer
                          ? peer + g->at.inbox + tag.copy * r->stride
                          : g->window + g->at.output + (copies.sent_start + route.copy) * r->stride;
        }
    }
    if (r->header.kind != MK_COMBINE) g->addresses[index] = address;
}

MK_STEP void mk_label_row(const mk_round *r, int64_t row, int32_t rank, int32_t token,
                          int32_t slot) {
    if (r->header.kind != MK_DISPATCH || !r->sources) return;
    r->sources[3 * row] = rank;
    r->sources[3 * row + 1] = token;
    r->sources[3 * row + 2] = slot;
}

MK_STEP void mk_clear_row(const mk_round *r, int32_t row) {
    r->group.from[row] = MK_ZERO_ROW;
    mk_label_row(r, row, -1, -1, -1);
}

/* The rank that sent the index-th received slot. */
MK_STEP int32_t mk_source_of(const mk_round *r, int32_t index) {
    int32_t low = 0, high = r->group.ranks;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        if (mk_traffic_with(r, middle)[MK_SLOTS].got_start <= index) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return low;
}

/* The row of the index-th received slot, or -1. */
MK_STEP int32_t mk_received_row(const mk_round *r, int32_t index) {
    int32_t row = mk_received_rows(r)[index];
    return mk_within(row, r->group.control->live.end) ? row : -1;
}

MK_STEP void mk_read_tag(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const mk_tag tag = mk_tags(g, g->window)[index];
    if (mk_plans(r)) mk_received_rows(r)[index] = tag.row;
    const int32_t row = mk_received_row(r, index), source = mk_source_of(r, index);
    if (row < 0 || !mk_within(tag.copy, g->inbox_rows)) return;
    g->from[row] = (r->header.form & MK_BORROWED) && g->peers[source] ? MK_KEEP_ROW : tag.copy;
    if (r->header.form & MK_WITH_WEIGHTS) g->row_weights[row] = tag.weight;
    mk_label_row(r, row, source, tag.slot / g->top_k, tag.slot % g->top_k);
}

/* Results are packed by source rank, unless that rank can read them where they are. */
MK_STEP void mk_list_result(const mk_round *r, int32_t index) {
    const int32_t source = mk_source_of(r, index);
    bool stays = r->header.by_row ? r->group.peers[source] != NULL
                                  : source == r->group.rank && r->own_results.data;
    r->group.from[index] = stays ? MK_KEEP_ROW : mk_received_row(r, index);
}

/* A sum has a line of k cells for each received copy. This is the index-th tag's cell, or -1. */
MK_STEP int64_t mk_cell_of(const mk_ep_group *g, int32_t index) {
    const mk_tag tag = mk_tags(g, g->window)[index];
    if (!mk_within(tag.copy, g->control->live.got[MK_COPIES]) || tag.slot < 0) return -1;
    return (int64_t)tag.copy * g->top_k + tag.slot % g->top_k;
}

MK_STEP void mk_list_term(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const int64_t cell = mk_cell_of(g, index), row = mk_received_row(r, index);
    if (cell < 0 || row < 0) return;
    g->addresses[cell] = mk_row(&r->own_results, row);
    g->sum_weights[cell] = mk_tags(g, g->window)[index].weight;
}

MK_STEP char *mk_result_address(const mk_round *r, mk_slot_route route) {
    const mk_ep_group *g = &r->group;
    const bool summed = r->header.form & MK_SUMMED;
    if (!mk_goes_somewhere(r, route) || (summed && route.copy < 0)) return NULL;
    const mk_traffic t = mk_traffic_with(r, route.owner)[summed ? MK_COPIES : MK_SLOTS];
    const int32_t position = summed ? route.copy : route.position;
    char *peer = g->peers[route.owner];
    if (!peer) return g->window + g->at.inbox + (t.sent_start + position) * r->stride;
    if (!summed && route.owner == g->rank && r->own_results.data) {
        int32_t row = mk_received_row(r, t.start_there + position);
        return row < 0 ? NULL : mk_row(&r->own_results, row);
    }
    const mk_header *theirs = mk_header_of(g, g->window, route.owner);
    return peer + theirs->results +
           (theirs->by_row ? route.row : t.start_there + position) * r->stride;
}

/* A restore finds a source's copy by its token: `from` lists the copies' tokens, which ascend
 * within each source rank. The cells then hold one more than each slot's row. */
MK_STEP void mk_read_source(const mk_round *r, int32_t row) {
    const mk_ep_group *g = &r->group;
    const int32_t *source = r->sources + 3 * (int64_t)row;
    if (!mk_within(source[0], g->ranks) || !mk_within(source[2], g->top_k)) return;
    const mk_traffic t = mk_traffic_with(r, source[0])[MK_COPIES];
    int32_t copy = t.got_start, end = t.got_start + t.got;
    while (end - copy > 1) {
        int32_t middle = copy + (end - copy) / 2;
        if (g->from[middle] <= source[1]) {
            copy = middle;
        } else {
            end = middle;
        }
    }
    if (t.got && g->from[copy] == source[1])
        g->addresses[(int64_t)copy * g->top_k + source[2]] = (char *)((uintptr_t)row + 1);
}

MK_STEP void mk_follow_source(const mk_round *r, int32_t index) {
    const mk_ep_group *g = &r->group;
    const int32_t row = (int32_t)(uintptr_t)g->addresses[mk_cell_of(g, index)] - 1;
    mk_received_rows(r)[index] = row;
    const mk_fault fault = {MK_BAD_SOURCES, MK_RESTORE, mk_source_of(r, index),
                            mk_tags(g, g->window)[index].slot};
    if (row >= 0) return;
    mk_publish_fault(g->fault, fault);
    mk_head(r)->extents.tokens = -1; /* so that a combine that is queued already fails */
}

MK_STEP void mk_run_steps(const mk_round *r, unsigned steps) {
    const mk_ep_group *g = &r->group;
    if (steps & MK_MAKE_KEYS) { /* comes before the call begins */
        MK_EACH_ITEM(i, r->tokens * g->top_k) mk_make_keys(r, (int32_t)i);
        return;
    }
    const mk_extents live = g->control->live;
    const int32_t got = live.got[MK_SLOTS];
    if (steps & MK_ROUTE_SLOTS)
        MK_EACH_ITEM(i, live.slots) mk_route_slot(r, (int32_t)i);
    if (steps & MK_ADDRESS_SLOTS)
        MK_EACH_ITEM(i, live.slots) mk_address_slot(r, (int32_t)i);
    if (steps & MK_CLEAR_ROWS)
        MK_EACH_ITEM(i, live.end) mk_clear_row(r, (int32_t)i);
    if (steps & MK_CLEAR_SUMS)
        MK_EACH_ITEM(i, (int64_t)live.got[MK_COPIES] * g->top_k) g->addresses[i] = NULL;
    if (steps & MK_LABEL_ROWS)
        MK_EACH_ITEM(i, got) mk_read_tag(r, (int32_t)i);
    if (steps & MK_LIST_RESULTS)
        MK_EACH_ITEM(i, got) mk_list_result(r, (int32_t)i);
    if (steps & MK_LIST_SUMS)
        MK_EACH_ITEM(i, got) mk_list_term(r, (int32_t)i);
    if (steps & MK_FIND_RESULTS)
        MK_EACH_ITEM(i, live.slots) g->addresses[i] = mk_result_address(r, mk_slot_routes(r)[i]);
    if (steps & MK_PAIR_ROWS)
        MK_EACH_ITEM(i, r->row_count)
            g->from[i] = i < live.end && g->from[i] >= 0 ? (int32_t)i : -1;
    if (steps & MK_LIST_COPIES)
        MK_EACH_ITEM(i, got)
            g->from[mk_tags(g, g->window)[i].copy] = mk_tags(g, g->window)[i].slot / g->top_k;
    if (steps & MK_READ_SOURCES)
        MK_EACH_ITEM(i, mk_min(live.end, r->row_count)) mk_read_source(r, (int32_t)i);
    if (steps & MK_FOLLOW_SOURCES)
        MK_EACH_ITEM(i, got) mk_follow_source(r, (int32_t)i);
}

#endif
