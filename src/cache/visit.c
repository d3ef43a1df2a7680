/* One call's turn, as the host queues it. */
#include "cache/visit.h"

#include "cache/state.h"
#include "ops/nested.h"

/* Kernels take no argument for it. */
static _Thread_local mk_visit *current;

/* Past this many rows an expert, the workers would save the link less than their rows cost it. */
enum { MOST_HOST_ROWS = 128 };

static void release(mk_visit *v, mk_call *call, unsigned steps) {
    if (call->status) return;
    v->cache->runner->run(call, &v->cache->holdings, &v->turn, steps | MK_RELEASE);
    v->holds_turn = call->status != MOEKIT_OK;
}

static void second_product_of_landed(const mk_visit *v, mk_call *call, const mk_product *p) {
    mk_landed *landed = &v->turn.control->landed;
    mk_groups groups = *p->groups;
    groups.experts = v->turn.landing;
    if (groups.lone_rows) {
        groups.lone_ids.data = (char *)landed->ids;
    } else {
        groups.offsets = (mk_matrix){(char *)landed->offsets, 1, groups.experts + 1, 0, MK_I32};
        groups.scratch_state = 0;
    }
    v->own->product(call, &(mk_product){.groups = &groups,
                                        .source = mk_dense(v->turn.results),
                                        .weights = v->landed_down,
                                        .bias = v->landing.bias,
                                        .target = p->target});
}

/* Follows the second product. */
static void take_in_rows(mk_visit *v, mk_call *call, const mk_product *p) {
    mk_turn *t = &v->turn;
    t->has_lone_rows = p->groups->lone_rows != NULL;
    t->results = t->landing ? p->source.matrix : p->target;
    if (t->landing) {
        t->results.data = v->cache->landed_rows;
        v->cache->runner->land(call, t, &v->landing);
        second_product_of_landed(v, call, p);
    }
    release(v, call, t->landing ? 0 : MK_AWAIT | MK_RECEIVE);
}

static void product(mk_call *call, const mk_product *p) {
    mk_visit *v = current;
    mk_product alone = *p;
    alone.combine = NULL;
    alone.makes_way = v->turn.landing != 0;
    if (v->turn.in_waves) {
        mk_product_in_waves(v, call, &alone);
    } else {
        v->own->product(call, &alone);
    }
    if (v->turn.job.results.data && p->epilogue == MK_STORE) take_in_rows(v, call, p);
    if (p->combine) v->own->combine(call, p->combine);
}

static mk_matrix take_like(mk_arena *arena, mk_matrix m, int64_t rows) {
    return m.data ? mk_take_matrix(arena, rows, m.cols, m.type) : m;
}

/* It has no results unless the batch fits, with room for at least one row. */
static mk_job lay_out_job(const moekit_cache *cache, const mk_layer *layer, mk_matrix weights,
                          bool splits) {
    const int64_t tokens = layer->x.rows, experts = layer->down.experts, width = layer->down.inputs,
                  plan_bytes = (int64_t)mk_whole_plan_size(tokens, layer->top_k, experts),
                  token_bytes = mk_row_bytes(&layer->x),
                  activated_bytes = width * mk_size(layer->x.type),
                  room = cache->job_bytes - 8L * MK_PART_ALIGNMENT,
                  fixed = plan_bytes + tokens * token_bytes + 2 * layer->rows * mk_size(MK_I32) +
                          experts * cache->longest_row * mk_size(MK_F32),
                  rows = mk_min(mk_min((room - fixed) / (splits ? activated_bytes : token_bytes),
                                       room / (token_bytes + activated_bytes)),
                                layer->rows);
    if (rows < 1) return (mk_job){0};
    mk_arena pinned = {cache->job_arrays, 0}, own = {cache->job_memory, 0};
    mk_job job = {.gate_up = layer->gate_up,
                  .up = layer->up,
                  .recipe = layer->recipe,
                  .quantize_tokens = layer->options.quantize_tokens};
    job.ids = mk_take_matrix(&pinned, tokens, layer->top_k, MK_I32);
    job.x = take_like(&pinned, layer->x, tokens);
    job.weights = take_like(&pinned, weights, tokens);
    job.biases[0] = take_like(&pinned, layer->gate_up_bias, experts);
    job.plan = (int32_t *)mk_take_matrix(&pinned, 1, plan_bytes, MK_U8).data;
    job.slots = mk_plan_in_workspace(job.plan, job.ids, (int32_t)experts).slots;
    job.gathered = take_like(&own, layer->x, rows);
    job.results = job.activated =
        mk_take_matrix(splits ? &pinned : &own, rows, width, layer->x.type);
    if (splits) return job;
    job.down = layer->down;
    job.biases[1] = take_like(&pinned, layer->down_bias, experts);
    job.results = take_like(&pinned, layer->x, rows);
    return job;
}

static bool only_infers(const mk_layer *layer) {
    return !layer->preactivation.data && !layer->gate_up_lora.a.rank && !layer->down_lora.a.rank;
}

/* Whether nothing of the call depends on how its experts are numbered. In float32, FP8's tiles
 * take another kernel unless their scales follow on from expert to expert. */
static bool may_renumber(const mk_layer *layer) {
    const bool has_tiles = mk_has(layer->gate_up.format, MK_TILES) ||
                           mk_has(layer->up.format, MK_TILES) ||
                           mk_has(layer->down.format, MK_TILES);
    return only_infers(layer) && !(has_tiles && layer->x.type == MK_F32);
}

/* The link can use only the slots that the batch's hits leave, and the workers get the rest. That
 * is no more than their share while the batch is small, or the misses are few. */
static bool fits_slots(const mk_turn *t, int64_t slots) {
    const int64_t capacity = t->tables.capacity, experts = t->tables.experts;
    if (mk_min(slots, experts) <= capacity) return true;
    if (t->job.results.rows < slots) return false;
    return t->ids.rows == 1 || slots <= 2 * capacity ||
           (8 * (experts - capacity) <= experts && slots <= 16 * experts);
}

/* The landing should hold the misses of uniform routes. Any more must find slots. */
static int32_t room_to_split(const moekit_cache *cache, const mk_layer *layer) {
    const mk_tables *tables = &layer->cached->tables;
    const int64_t room = mk_min(cache->landing_room, tables->experts),
                  touched = mk_min(layer->rows, tables->experts);
    const bool fits = layer->rows <= MK_MOST_SPLIT_SLOTS && 3 * touched <= 4 * room &&
                      touched <= tables->capacity + room;
    return fits && may_renumber(layer) && mk_splitting_pays(cache, layer->cached) ? (int32_t)room
                                                                                  : 0;
}

static void choose_way(mk_turn *t, const moekit_cache *cache, const mk_layer *layer,
                       const mk_workspace *workspace) {
    if (cache->workers && only_infers(layer) && !layer->options.batch_invariant &&
        workspace->piece_rows >= layer->rows &&
        layer->rows <= MOST_HOST_ROWS * (int64_t)t->tables.experts) {
        t->landing = room_to_split(cache, layer);
        t->job = lay_out_job(cache, layer, t->weights, t->landing);
        if (t->landing && t->job.results.rows < layer->rows) {
            t->landing = 0;
            t->job = lay_out_job(cache, layer, t->weights, false);
        }
    }
    t->in_waves = !t->landing && (!may_renumber(layer) || !fits_slots(t, layer->rows));
    t->costs = mk_costs_of(cache, layer, t);
}

/* One token's choice counts half after 24 more. A batch weighs less than its tokens would, as they
 * come from a few sequences or from many. */
static void set_rates(mk_turn *t, moekit_direction direction) {
    const float tokens = (float)t->ids.rows;
    t->keep = direction == MOEKIT_FORWARD ? exp2f(-sqrtf(tokens) / 24) : 1;
    t->gain = (1 - t->keep) / tokens;
}

static void reshelve(mk_layer *layer, int32_t experts) {
    const mk_host_layer *from = &layer->cached->given;
    const mk_shelf *to = &layer->cached->homes.slots;
    layer->gate_up = mk_reshelved(layer->gate_up, MK_OF_GATE_UP, from, to, experts);
    layer->up = mk_reshelved(layer->up, MK_OF_UP, from, to, experts);
    layer->down = mk_reshelved(layer->down, MK_OF_DOWN, from, to, experts);
}

static void upload(mk_visit *v, mk_call *call, mk_layer *layer) {
    const mk_turn *t = &v->turn;
    mk_upload u = {.control = t->control,
                   .tables = t->tables,
                   .homes = v->cached->homes,
                   .ids = t->ids,
                   .map = t->map,
                   .local_ids = t->local_ids};
    if (!t->in_waves) {
        /* Kernels want an expert, even if no id names it. */
        const int32_t slots = (int32_t)mk_max(t->tables.capacity, 1);
        mk_arena arena = {v->cache->slot_biases, 0};
        memcpy(u.biases, t->biases, sizeof u.biases);
        layer->gate_up_bias = u.slot_biases[0] = take_like(&arena, t->biases[0], slots);
        layer->down_bias = u.slot_biases[1] = take_like(&arena, t->biases[1], slots);
        if (t->landing) {
            const mk_host_layer *from = &v->cached->given;
            const mk_shelf target =
                mk_dense_shelf(from, MK_FIRST_OF_DOWN, MK_PARTS, t->landing, v->cache->landing);
            v->landed_down = mk_reshelved(layer->down, MK_OF_DOWN, from, &target, t->landing);
            v->landing = (mk_landing){u.homes, target, take_like(&arena, t->biases[1], t->landing)};
        }
        reshelve(layer, slots);
    }
    if (v->direction == MOEKIT_FORWARD) v->cache->runner->upload(call, &u);
}

const mk_kernels *mk_enter_cache(mk_visit *v, mk_call *call, const mk_kernels *kernels,
                                 mk_layer *layer, const mk_workspace *workspace,
                                 moekit_direction direction) {
    moekit_cache *cache = v->cache = layer->rows ? layer->options.cache : NULL;
    if (!cache) return kernels;
    mk_turn *t = &v->turn;
    *v = (mk_visit){.cache = cache,
                    .cached = layer->cached,
                    .direction = direction,
                    .own = kernels,
                    .lent = *kernels,
                    .gate_up = layer->gate_up.data,
                    .down = layer->down.data,
                    .turn = {.control = cache->control,
                             .mailbox = cache->mailbox,
                             .timeout_ns = cache->timeout_ns,
                             .tables = layer->cached->tables,
                             .ids = layer->ids,
                             .map = layer->expert_map,
                             .x = layer->x,
                             .biases = {layer->gate_up_bias, layer->down_bias}}};
    if (cache->holds_all) {
        reshelve(layer, layer->down.experts);
        return kernels;
    }
    t->local_ids = (mk_matrix){(char *)workspace->local_ids, layer->ids.rows, layer->top_k,
                               layer->top_k * mk_size(MK_I32), MK_I32};
    if (layer->options.weights_on_input) t->weights = layer->weights;
    choose_way(t, cache, layer, workspace);
    set_rates(t, direction);

    const bool has_job = t->job.results.data != NULL;
    pthread_mutex_lock(&cache->lock);
    mk_plan_waves(v, cache->runner->begin(call, &cache->holdings));
    if (has_job) mk_rouse_workers(cache->workers);
    cache->runner->run(call, &cache->holdings, t, MK_DECIDE | (has_job ? MK_SEND | MK_POST : 0));
    v->has_decided = v->holds_turn = !call->status;
    upload(v, call, layer);
    layer->ids = t->local_ids;
    layer->expert_map = (mk_matrix){0};
    if (t->in_waves) v->lent.skips_plan = NULL;
    if (t->in_waves || has_job) v->lent.product = product;
    if (has_job) {
        const mk_plan_args plan =
            mk_plan_in_workspace(workspace->piece_plan, layer->ids, layer->down.experts);
        t->rows = mk_plan_rows(&plan);
    }
    current = v;
    return &v->lent;
}

void mk_leave_cache(mk_visit *v, mk_call *call) {
    moekit_cache *cache = v->cache;
    if (!cache) return;
    const mk_cache_runner *runner = cache->runner;
    if (cache->holds_all) {
        if (v->direction == MOEKIT_FORWARD)
            runner->run(call, &cache->holdings, &v->turn, MK_COUNT_HITS);
        return;
    }
    /* After a refused launch too, or no other call would get its turn. */
    mk_call ending;
    mk_begin_named(&ending, NULL, call->operation);
    ending.context = call->context;
    ending.device = call->device;
    if (v->has_decided) mk_end_waves(v, &ending);
    if (v->holds_turn) release(v, &ending, 0);
    if (v->has_decided) runner->end(&ending, &cache->holdings);
    MK_NESTED(call, ending.status);
    /* The CPU has been waited for, so this call can tell of its own timeout. */
    if (cache->device.type == MOEKIT_CPU) mk_check_health(call, cache);
    pthread_mutex_unlock(&cache->lock);
}
