/* Products over more experts than a layer has slots. A wave is as many experts as a buffer of the
 * stage holds, in their own order, and one arrives while the products read the one before. */
#include "cache/state.h"
#include "cache/visit.h"

/* With this many rows an expert nearly all are needed, and the work between two layers is long
 * enough to hide a wave behind. */
enum { ROWS_TO_FETCH_AHEAD = 64 };

static bool begins_with_down(moekit_direction direction) { return direction == MOEKIT_BACKWARD; }

/* Its experts are those of a whole wave. All waves of a product are about as large. */
static mk_wave wave_of(const moekit_cache *cache, const mk_cached_layer *layer, bool is_down,
                       int buffer) {
    mk_wave wave = {.control = cache->control,
                    .slots = layer->tables.slots,
                    .homes = layer->homes,
                    .first_part = is_down ? MK_FIRST_OF_DOWN : 0,
                    .end_part = is_down ? MK_PARTS : MK_FIRST_OF_DOWN};
    int64_t bytes = 0;
    for (int part = wave.first_part; part < wave.end_part; part++)
        bytes += mk_round_up(layer->given.bytes[part], MK_PART_ALIGNMENT);
    const int64_t experts = layer->given.experts;
    wave.experts = (int32_t)mk_ceil_div(experts, mk_ceil_div(experts, cache->buffer_bytes / bytes));
    wave.target = mk_dense_shelf(&layer->given, wave.first_part, wave.end_part, wave.experts,
                                 cache->stage + buffer * cache->buffer_bytes);
    return wave;
}

/* Layers come in order, and backward in reverse. Under checkpointing, each backward pass follows
 * its own forward pass. */
static void predict(mk_visit *v) {
    const moekit_cache *cache = v->cache;
    const bool is_backward = v->direction == MOEKIT_BACKWARD,
               alternates = cache->last_layer == v->cached + !is_backward &&
                            cache->last_direction != v->direction;
    const int64_t index = v->cached - cache->layers + (is_backward ? -1 : !alternates);
    v->next = index >= 0 && index < cache->layer_count ? &cache->layers[index] : NULL;
    v->next_direction = is_backward != alternates ? MOEKIT_BACKWARD : MOEKIT_FORWARD;
}

void mk_plan_waves(mk_visit *v, bool may_run_on) {
    moekit_cache *cache = v->cache;
    mk_turn *t = &v->turn;
    if (!may_run_on) return;
    if (t->in_waves && cache->ahead.layer == v->cached && cache->ahead.direction == v->direction) {
        t->expected = cache->ahead.number;
        t->expected_experts = wave_of(cache, v->cached, begins_with_down(v->direction), 0).experts;
    }
    if (t->in_waves &&
        t->ids.rows * t->ids.cols >= (int64_t)ROWS_TO_FETCH_AHEAD * t->tables.experts)
        predict(v);
    cache->last_layer = v->cached;
    cache->last_direction = v->direction;
    cache->ahead.layer = v->next;
    cache->ahead.direction = v->next_direction;
    if (!v->next) return;
    cache->ahead.number = cache->ahead.number % (UINT32_MAX - 1) + 1;
    t->next = cache->ahead.number;
    t->next_tables = v->next->tables;
}

void mk_end_waves(mk_visit *v, mk_call *call) {
    moekit_cache *cache = v->cache;
    /* Nothing else will wait for a wave that came ahead for a turn without products. */
    if (v->turn.expected && !v->waves)
        cache->runner->fill(call, &cache->holdings, &(mk_wave){0}, v->buffer, true);
    if (!v->next) return;
    cache->ahead.buffer = v->buffer;
    mk_wave wave = wave_of(cache, v->next, begins_with_down(v->next_direction), v->buffer);
    wave.ahead = v->turn.next;
    wave.slots = cache->control->ahead[wave.ahead % 2];
    cache->runner->fill(call, &cache->holdings, &wave, v->buffer, !v->waves);
}

static mk_product part_of(const mk_product *p, const mk_host_layer *from, const mk_wave *wave,
                          mk_groups *groups) {
    const int32_t first = wave->first_expert, experts = wave->experts;
    const int matrix = wave->first_part / MK_KINDS;
    *groups = *p->groups;
    groups->offsets = mk_some_columns(groups->offsets, first, experts + 1);
    groups->experts = experts;
    groups->scratch_state = 0;
    mk_product part = *p;
    part.groups = groups;
    part.hands_on = false;
    part.weights = mk_reshelved(p->weights, matrix, from, &wave->target, experts);
    part.more = mk_reshelved(p->more, MK_OF_UP, from, &wave->target, experts);
    part.bias = mk_some_rows(p->bias, first, experts);
    if (p->term.factor.data) part.term.factor.data += first * p->term.factor.expert_stride;
    return part;
}

void mk_product_in_waves(mk_visit *v, mk_call *call, const mk_product *p) {
    moekit_cache *cache = v->cache;
    if (p->weights.data != v->gate_up && p->weights.data != v->down) { /* an adapter's */
        v->own->product(call, p);
        return;
    }
    const bool is_down =
        p->epilogue == (v->direction == MOEKIT_FORWARD ? MK_STORE : MK_DIFFERENTIATE);
    /* A piece's second product needs nothing new of the call's stream, so the link goes on. */
    bool catches_up = is_down == begins_with_down(v->direction) || !v->waves;
    const bool may_be_staged = v->turn.expected && is_down == begins_with_down(v->direction);
    if (!v->waves && v->turn.expected) v->buffer = cache->ahead.buffer;
    for (int32_t first = 0, experts = p->groups->experts; first < experts; v->waves++) {
        mk_wave wave = wave_of(cache, v->cached, is_down, v->buffer);
        wave.first_expert = first;
        wave.experts = (int32_t)mk_min(wave.experts, experts - first);
        wave.groups = *p->groups;
        if (may_be_staged && !v->waves)
            wave.staged_by = cache->control->ahead[v->turn.expected % 2];
        cache->runner->fill(call, &cache->holdings, &wave, v->buffer, catches_up);
        mk_groups groups;
        const mk_product part = part_of(p, &v->cached->given, &wave, &groups);
        v->own->product(call, &part);
        cache->runner->vacate(call, &cache->holdings, v->buffer);
        v->buffer = (v->buffer + 1) % MK_STAGE_BUFFERS;
        first += wave.experts;
        catches_up = false;
    }
    p->groups->scratch_state = 0;
}
