/* From options to a placement and a window's layout. */
#include <inttypes.h>

#include "ep/group.h"

enum { DEFAULT_SECONDS = 300, MOST_SECONDS = 1000000000, MOST_COLUMNS = 1 << 24 };

static int64_t most_local_experts(const mk_shape *s) {
    return s->placement.data ? s->placement.cols : mk_ceil_div(s->group.experts, s->group.ranks);
}

/* The expert in a cell of the placement, or -1. */
static int64_t expert_at(const mk_shape *s, int64_t rank, int64_t cell) {
    if (s->placement.data) return mk_get_int(&s->placement, rank, cell);
    int64_t each = s->group.experts / s->group.ranks, spare = s->group.experts % s->group.ranks;
    return cell < each + (rank < spare) ? rank * each + mk_min(rank, spare) + cell : -1;
}

static void check_placement(mk_call *call, mk_shape *s) {
    mk_ep_group *g = &s->group;
    bool placed[MOEKIT_MAX_EXPERTS] = {false};
    int64_t places = 0;
    for (int64_t rank = 0; rank < g->ranks; rank++) {
        for (int64_t cell = 0; cell < most_local_experts(s); cell++) {
            int64_t expert = expert_at(s, rank, cell);
            mk_check_range(call, "placement", expert, -1, g->experts - 1);
            if (call->status) return;
            if (expert < 0) continue;
            placed[expert] = true;
            places++;
            s->local_experts += rank == g->rank;
            s->placement_hash =
                (s->placement_hash ^ (uint64_t)(rank << 16 | expert)) * 0x100000001b3 + 1;
        }
    }
    for (int expert = 0; expert < g->experts; expert++) {
        if (!placed[expert])
            mk_fail(call, MOEKIT_ERROR_VALUE, "placement: no rank has expert %d", expert);
    }
    mk_check_limit(call, "placement", "experts, replicas and ranks together", places + g->ranks, 1,
                   MK_PLAN_MOST_KEYS);
    g->places = (int32_t)places;
}

static void size_rows(mk_call *call, mk_shape *s, int64_t max_rows) {
    mk_ep_group *g = &s->group;
    int64_t slots = (int64_t)g->max_tokens * g->top_k, all_slots = slots * g->ranks;
    mk_check_limit(call, "max_tokens", "slots on all ranks", all_slots, 0, MOEKIT_MAX_ROWS / 2);
    if (call->status) return;
    int64_t padding = mk_min(all_slots, most_local_experts(s)) * (g->align - 1);
    int64_t worst = (all_slots + padding) / g->align * g->align;
    int64_t rows = max_rows ? max_rows : worst;
    mk_check_limit(call, max_rows ? "max_rows" : "align", "rows with padding", rows, 0,
                   MOEKIT_MAX_ROWS);
    g->max_rows = (int32_t)rows;
    g->buffer_rows = (int32_t)mk_max(rows, slots);
    g->inbox_rows = (int32_t)mk_max(mk_min(rows, (int64_t)g->ranks * g->max_tokens), slots);
}

mk_shape mk_check_shape(mk_call *call, const moekit_ep_options *options, int64_t rank,
                        int64_t ranks) {
    moekit_ep_options o;
    if (!options) mk_fail(call, MOEKIT_ERROR_VALUE, "options: expected options, got null");
    mk_read_struct(call, "options", options, &o, sizeof o);
    mk_check_limit(call, "ranks", "ranks", ranks, 1, MOEKIT_MAX_RANKS);
    if (!call->status) mk_check_range(call, "rank", rank, 0, ranks - 1);
    mk_check_limit(call, "num_experts", "experts", o.num_experts, 1, MOEKIT_MAX_EXPERTS);
    mk_check_limit(call, "top_k", "slots a token", o.top_k, 1, MOEKIT_MAX_TOP_K);
    mk_check_limit(call, "hidden", "elements a row", o.hidden, 1, MOST_COLUMNS);
    mk_check_limit(call, "max_tokens", "tokens", o.max_tokens, 0, MOEKIT_MAX_ROWS);
    mk_check_limit(call, "align", "rows", o.align, 0, MOEKIT_MAX_ROWS);
    mk_check_range(call, "window_ranks", o.window_ranks, 0, INT64_MAX);
    mk_check_range(call, "max_sms", o.max_sms, 0, INT64_MAX);
    if (!(o.timeout >= 0))
        mk_fail(call, MOEKIT_ERROR_VALUE, "timeout: expected a positive number, got %g", o.timeout);
    mk_shape s = {.type = mk_check_dtype(call, "dtype", o.dtype, MK_FLOATS | MK_TYPE(MK_I32)),
                  .hidden = o.hidden,
                  .window_ranks = o.window_ranks,
                  .max_sms = o.max_sms};
    s.placement =
        mk_check_matrix(call, "placement", o.placement, MK_INTS | MK_OPTIONAL, ranks, MK_ANY);
    if (o.placement && call->device.type != MOEKIT_CPU)
        mk_fail(call, MOEKIT_ERROR_VALUE, "placement: expected a tensor on the CPU");
    if (o.placement)
        mk_check_limit(call, "placement", "experts a rank", s.placement.cols, 1, MK_PLAN_MOST_KEYS);
    if (call->status) return (mk_shape){0};
    s.group = (mk_ep_group){
        .rank = (int32_t)rank,
        .ranks = (int32_t)ranks,
        .experts = (int32_t)o.num_experts,
        .top_k = (int32_t)o.top_k,
        .align = (int32_t)mk_max(o.align, 1),
        .max_tokens = (int32_t)o.max_tokens,
        .timeout_ns = (int64_t)(1e9 * fmin(o.timeout ? o.timeout : DEFAULT_SECONDS, MOST_SECONDS))};
    check_placement(call, &s);
    size_rows(call, &s, o.max_rows);
    if (call->status) return (mk_shape){0};
    s.scales_offset = mk_round_up(s.hidden, 16);
    s.fp8_stride = mk_round_up(s.scales_offset + 4 * mk_ceil_div(s.hidden, MK_BLOCK), 32);
    mk_divide_window(&s, NULL);
    return s;
}

static int64_t take(int64_t *used, int64_t bytes) {
    int64_t start = *used;
    *used += mk_round_up(bytes, MOEKIT_WINDOW_ALIGNMENT);
    return start;
}

void mk_divide_window(mk_shape *s, char *window) {
    mk_ep_group *g = &s->group;
    const int64_t keys = g->places + g->ranks, slots = (int64_t)g->max_tokens * g->top_k;
    const int64_t cells = (int64_t)g->inbox_rows * g->top_k;
    const int64_t stride = mk_max(s->hidden * mk_size(s->type), s->fp8_stride);
    int64_t used = 0;
#define LIST(name, count)                                                                          \
    (g->name =                                                                                     \
         (void *)((uintptr_t)window + (uintptr_t)take(&used, (count) * (int64_t)sizeof *g->name)))
    g->window = window;
    g->header_bytes = (int32_t)mk_round_up((int64_t)sizeof(mk_header) + 4 * keys, MK_FLAG_BYTES);
    g->at.flags = take(&used, g->ranks * MK_FLAG_BYTES);
    g->at.headers = take(&used, (int64_t)g->ranks * g->header_bytes);
    LIST(control, 1);
    LIST(peers, g->ranks);
    LIST(first_places, g->ranks + 1);
    LIST(owners, g->places);
    LIST(first_replicas, g->experts + 1);
    LIST(replicas, g->places);
    LIST(zeros, g->max_rows);
    s->prepared_bytes = used;
    LIST(keys, 2 * slots);
    LIST(key_counts, keys);
    LIST(key_offsets, keys + 1);
    LIST(key_rows, 2 * slots);
    LIST(key_slots, 2 * slots);
    LIST(key_invalid, 1);
    LIST(plan_workspace, mk_plan_most_parts(2 * slots) * mk_plan_part_stride((int32_t)keys));
    LIST(shifts, g->places);
    LIST(outgoing_tags, slots);
    LIST(addresses, cells);
    LIST(sum_weights, cells);
    LIST(from, g->max_rows);
    LIST(row_weights, g->max_rows);
    LIST(dots, g->max_rows);
#undef LIST
    g->at.tags = take(&used, g->max_rows * (int64_t)sizeof(mk_tag));
    g->at.rows = take(&used, g->buffer_rows * stride);
    g->at.output = take(&used, g->buffer_rows * stride);
    g->at.inbox = take(&used, g->inbox_rows * stride);
    s->window_bytes = used;
}

void mk_write_placement(const mk_shape *s) {
    const mk_ep_group *g = &s->group;
    int32_t experts[MK_PLAN_MOST_KEYS] = {0}, place = 0;
    for (int32_t rank = 0; rank < g->ranks; rank++) {
        for (int64_t cell = 0; cell < most_local_experts(s); cell++) {
            int64_t expert = expert_at(s, rank, cell);
            if (expert < 0) continue;
            g->first_replicas[expert]++;
            experts[place] = (int32_t)expert;
            g->owners[place++] = rank;
        }
        g->first_places[rank + 1] = place;
    }
    /* A counting sort from the back leaves each expert's first replica in its counter. */
    for (int32_t expert = 0; expert < g->experts; expert++)
        g->first_replicas[expert + 1] += g->first_replicas[expert];
    while (place--) g->replicas[--g->first_replicas[experts[place]]] = place;
}

moekit_status moekit_ep_measure(const moekit_ep_options *options, int64_t rank, int64_t ranks,
                                moekit_ep_sizes *sizes) {
    mk_call call;
    mk_begin(&call, NULL);
    mk_shape s = mk_check_shape(&call, options, rank, ranks);
    moekit_ep_sizes known;
    if (!sizes) mk_fail(&call, MOEKIT_ERROR_VALUE, "sizes: expected a pointer, got null");
    mk_read_struct(&call, "sizes", sizes, &known, sizeof known);
    if (!sizes || call.status) return call.status;
    known = (moekit_ep_sizes){known.size, s.window_bytes, s.group.max_rows, s.local_experts,
                              mk_route_length(&s.group)};
    memcpy(sizes, &known, known.size < sizeof known ? known.size : sizeof known);
    return MOEKIT_OK;
}
