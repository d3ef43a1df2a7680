/* A cache's life: its layout, memory and threads. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "cache/state.h"
#include "cpu/cpu.h"
#include "ops/grouped.h"
#include "ops/nested.h"

static const mk_matrix_names NAMES[MK_MATRICES] = {MK_MATRIX_NAMES("gate_up", "gate_up's "),
                                                   MK_MATRIX_NAMES("up", "up's "),
                                                   MK_MATRIX_NAMES("down", "down's ")};

static void *allocate(mk_call *call, int64_t count, size_t size) {
    void *memory = call->status ? NULL : calloc((size_t)count, size);
    if (!memory) mk_fail(call, MOEKIT_ERROR_ENGINE, "out of host memory");
    return memory;
}

static int64_t aligned(int64_t bytes) { return mk_round_up(bytes, MK_PART_ALIGNMENT); }

/* Only a call says which way the matrices are turned, so the rest of the checks are left to it. */
static void read_layer(mk_call *call, moekit_cache *cache, const moekit_cache_layer *given,
                       mk_cached_layer *layer) {
    moekit_ffn_options o;
    mk_read_struct(call, "options", given->options, &o, sizeof o);
    const moekit_tensor *codes[] = {given->gate_up, o.up, given->down},
                        *scales[] = {o.gate_up_scales, o.up_scales, o.down_scales};
    const moekit_quantization *quantizations[] = {o.gate_up_quantization, o.up_quantization,
                                                  o.down_quantization};
    int64_t experts = 0;
    for (int m = 0; m < MK_MATRICES && !call->status; m++) {
        if (m == MK_OF_UP && !o.up) continue;
        mk_call check;
        mk_begin(&check, NULL);
        const mk_quantization q =
            mk_read_quantization(&check, &NAMES[m], quantizations[m], scales[m]);
        const mk_weights w = mk_check_weights(&check, codes[m], MK_F32, &q, false);
        if (m == MK_OF_GATE_UP) experts = w.experts;
        mk_check_weights_shape(&check, NAMES[m].matrices, &w, false, experts, w.outputs, w.inputs);
        cache->longest_row =
            mk_max(cache->longest_row, (o.up ? 2 : 1) * ((int64_t)w.outputs + w.inputs));
        call->status = check.status;
    }
    if (call->status) return;
    layer->given = mk_describe_layer(call, given->gate_up, given->down, &o, experts);
    layer->tables.experts = (int32_t)experts;
    for (int part = 0; part < MK_PARTS; part++)
        layer->expert_bytes += layer->homes.bytes[part] = layer->given.bytes[part];
}

static int64_t padded_bytes(const mk_cached_layer *layer, int first_part, int end_part) {
    int64_t bytes = 0;
    for (int part = first_part; part < end_part; part++) bytes += aligned(layer->given.bytes[part]);
    return bytes;
}

/* Sums and maxima over the layers. */
typedef struct {
    int64_t all, row, padded_row, largest_layer, largest_expert, largest_matrix, largest_down,
        most_experts;
} extent;

static extent measure(const moekit_cache *cache) {
    extent e = {0};
    for (const mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        const int64_t first = padded_bytes(l, 0, MK_FIRST_OF_DOWN),
                      second = padded_bytes(l, MK_FIRST_OF_DOWN, MK_PARTS);
        e.all += l->expert_bytes * l->given.experts;
        e.row += l->expert_bytes;
        e.padded_row += first + second;
        e.largest_layer = mk_max(e.largest_layer, l->expert_bytes * l->given.experts);
        e.largest_expert = mk_max(e.largest_expert, first + second);
        e.largest_matrix = mk_max(e.largest_matrix, mk_max(first, second));
        e.largest_down = mk_max(e.largest_down, second);
        e.most_experts = mk_max(e.most_experts, l->given.experts);
    }
    return e;
}

static char *past(char *base, int64_t offset) { return base ? base + offset : NULL; }

/* The next three return their bytes, and run again once there is memory to point to. */
static int64_t lay_out_stacks(moekit_cache *cache) {
    int64_t end = 0;
    for (mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        for (int part = 0; part < MK_PARTS; part++) {
            l->homes.slots.data[part] = past(cache->holdings.pool, end);
            l->homes.slots.strides[part] = mk_dense_stride(&l->given, part);
            end += aligned(l->homes.slots.strides[part] * l->given.experts);
        }
    }
    return end;
}

/* For one token's misses it is worth a 32nd of the pool, and for a small batch's a 64th. */
static int64_t room_to_land(const extent *e, int64_t memory) {
    enum { ONE_TOKEN = 8 };
    const int64_t downs = memory / e->largest_down;
    return mk_max(mk_min(downs / 32, ONE_TOKEN), mk_min(downs / 64, MK_MOST_LANDED));
}

/* A tenth of the pool, up to a layer, gives waves that hide their launches, and a wave ahead that
 * outlasts a layer of attention. */
static int64_t lay_out_slots(moekit_cache *cache, const extent *e, int64_t memory) {
    enum { STAGE_SHARE = 10, FEW_EXPERTS = 4 };
    const int64_t few = mk_min(FEW_EXPERTS * e->largest_expert, memory / 2),
                  stage = mk_min(mk_max(memory / STAGE_SHARE, few), e->largest_layer);
    cache->buffer_bytes = mk_max(aligned(stage / MK_STAGE_BUFFERS), e->largest_matrix);
    cache->landing_room = cache->threads ? (int32_t)room_to_land(e, memory) : 0;
    const int64_t landing = cache->landing_room * e->largest_down;
    memory -= landing;
    int64_t offset = 0, left = memory % e->row,
            end = MK_STAGE_BUFFERS * cache->buffer_bytes - landing;
    for (mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        left -= l->expert_bytes;
        l->tables.capacity = (int32_t)mk_min(memory / e->row + (left >= 0), l->given.experts);
        for (int part = 0; part < MK_PARTS; part++) {
            l->homes.slots.data[part] = past(cache->holdings.pool, l->tables.capacity ? offset : 0);
            l->homes.slots.strides[part] = e->padded_row;
            offset += aligned(l->given.bytes[part]);
        }
        end = mk_max(end, offset + (l->tables.capacity - 1) * e->padded_row);
    }
    cache->landing = past(cache->holdings.pool, end);
    end += landing;
    const int64_t start = end - MK_STAGE_BUFFERS * cache->buffer_bytes;
    cache->stage = past(cache->holdings.pool, start);
    offset = 0;
    for (mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        offset += padded_bytes(l, 0, MK_PARTS);
        l->tables.safe = (int32_t)mk_clamp((start - offset + e->padded_row) / e->padded_row, 0,
                                           l->tables.capacity);
    }
    return end;
}

static int64_t lay_out_tables(moekit_cache *cache) {
    mk_arena arena = {cache->holdings.tables, 0};
    int64_t most_slots = 0;
    cache->control = (mk_control *)mk_take_matrix(&arena, 1, sizeof(mk_control), MK_U8).data;
    for (mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        l->tables.slots = (int32_t *)mk_take_matrix(&arena, 1, l->given.experts, MK_I32).data;
        l->tables.heat = (float *)mk_take_matrix(&arena, 1, l->given.experts, MK_F32).data;
        l->tables.epoch = (uint32_t *)mk_take_matrix(&arena, 1, 1, MK_I32).data;
        most_slots = mk_max(most_slots, l->tables.capacity);
    }
    cache->table_bytes = arena.used;
    cache->slot_biases = mk_take_matrix(&arena, most_slots + cache->landing_room + 1,
                                        cache->longest_row + MK_PART_ALIGNMENT, MK_F32)
                             .data;
    const int64_t landed_rows = cache->landing_room ? MK_MOST_SPLIT_SLOTS : 0;
    cache->landed_rows = mk_take_matrix(&arena, landed_rows, cache->longest_row + 4, MK_F32).data;
    return arena.used;
}

static mk_range range_of(const mk_host_layer *layer, int part) {
    return (mk_range){
        layer->shelf.data[part],
        (size_t)(layer->shelf.strides[part] * (layer->experts - 1) + layer->bytes[part])};
}

static int by_address(const void *a, const void *b) {
    const uintptr_t first = (uintptr_t)((const mk_range *)a)->begin,
                    second = (uintptr_t)((const mk_range *)b)->begin;
    return (first > second) - (first < second);
}

static void note_mapping(moekit_cache *cache, mk_range range, char *mapped) {
    for (mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        for (int part = 0; part < MK_PARTS; part++) {
            const size_t offset = (uintptr_t)l->given.shelf.data[part] - (uintptr_t)range.begin;
            if (offset >= range.bytes) continue;
            l->homes.host.data[part] = mapped + offset;
            l->homes.host.strides[part] = l->given.shelf.strides[part];
        }
    }
}

/* Views of one tensor are pinned as one, since CUDA copies from no mix of two pins. */
static void pin_layers(mk_call *call, moekit_cache *cache) {
    mk_range *ranges = cache->ranges =
        allocate(call, cache->layer_count * MK_PARTS, sizeof *ranges);
    if (!ranges) return;
    size_t count = 0;
    for (const mk_cached_layer *l = cache->layers; l < cache->layers + cache->layer_count; l++) {
        for (int part = 0; part < MK_PARTS; part++) {
            if (l->given.bytes[part]) ranges[count++] = range_of(&l->given, part);
        }
    }
    qsort(ranges, count, sizeof *ranges, by_address);
    for (size_t i = 0; i < count;) {
        mk_range joined = ranges[i];
        for (; i < count; i++) {
            const size_t offset = (uintptr_t)ranges[i].begin - (uintptr_t)joined.begin;
            if (offset > joined.bytes) break;
            joined.bytes = mk_larger(joined.bytes, offset + ranges[i].bytes);
        }
        char *mapped = cache->runner->pin(call, joined.begin, joined.bytes);
        if (call->status) return;
        ranges[cache->range_count++] = joined;
        note_mapping(cache, joined, mapped);
    }
}

static void copy_layer(mk_call *call, const moekit_cache *cache, const mk_cached_layer *l) {
    for (int part = 0; part < MK_PARTS; part++) {
        const int64_t from = l->given.shelf.strides[part], to = l->homes.slots.strides[part];
        const size_t bytes =
            from == to ? range_of(&l->given, part).bytes : (size_t)l->given.bytes[part];
        for (int32_t e = 0; bytes && e < (from == to ? 1 : l->given.experts); e++)
            cache->runner->copy(call, l->homes.slots.data[part] + e * to,
                                l->given.shelf.data[part] + e * from, bytes);
    }
}

static void reset(mk_call *call, moekit_cache *cache) {
    const size_t kept = offsetof(mk_control, hits);
    cache->runner->copy(call, cache->holdings.tables + kept, NULL,
                        (size_t)cache->table_bytes - kept);
    cache->ahead.layer = cache->last_layer = NULL;
    for (int64_t i = 0; cache->holds_all && i < cache->layer_count; i++)
        copy_layer(call, cache, &cache->layers[i]);
}

/* A job has room for the biases, and for a few thousand tokens and rows. */
static void start_workers(mk_call *call, moekit_cache *cache) {
    const mk_scratch_sizes sizes = {.rows = MOEKIT_MAX_ROWS, .longest_row = cache->longest_row};
    cache->job_memory = allocate(
        call, cache->job_bytes + (int64_t)mk_cpu_scratch_size(&sizes) + MK_PART_ALIGNMENT, 1);
    if (call->status || !mk_cpu_backend(call)) return;
    char *scratch = cache->job_memory + cache->job_bytes;
    cache->workers = mk_start_workers(call, cache->threads, cache->mailbox,
                                      scratch + -(uintptr_t)scratch % MK_PART_ALIGNMENT);
}

static void build(mk_call *call, moekit_cache *cache, int64_t memory) {
    enum { JOB_ROWS = 16384, MOST_JOB_BYTES = 48 << 20 };
    const extent e = call->status ? (extent){0} : measure(cache);
    if (!e.row || !e.largest_down) return;
    cache->holds_all = memory >= e.all;
    if (!cache->holds_all && memory < MK_STAGE_BUFFERS * e.largest_matrix) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "memory: expected at least %" PRId64 " bytes, for two of an expert's matrices, got "
                "%" PRId64 "; all experts have %" PRId64,
                MK_STAGE_BUFFERS * e.largest_matrix, memory, e.all);
        return;
    }
    if (cache->holds_all) cache->threads = 0;
    const int64_t row_bytes = cache->longest_row * (int64_t)sizeof(float);
    if (cache->threads)
        cache->job_bytes =
            e.most_experts * row_bytes + mk_min(JOB_ROWS * row_bytes, MOST_JOB_BYTES);
    const int64_t pool =
        cache->holds_all ? lay_out_stacks(cache) : lay_out_slots(cache, &e, memory);
    cache->runner->open(call, &cache->holdings, (size_t)pool, (size_t)lay_out_tables(cache),
                        (size_t)(aligned(sizeof(mk_mailbox)) + cache->job_bytes));
    if (call->status) return;
    lay_out_tables(cache);
    cache->link_rate = cache->runner->link_rate(call);
    cache->mailbox = memset(cache->holdings.pinned, 0, sizeof(mk_mailbox));
    cache->job_arrays = cache->holdings.pinned + aligned(sizeof(mk_mailbox));
    if (cache->holds_all) {
        lay_out_stacks(cache);
    } else {
        lay_out_slots(cache, &e, memory);
        pin_layers(call, cache);
    }
    cache->runner->copy(call, cache->control, NULL, sizeof(mk_control));
    reset(call, cache);
    if (cache->threads) start_workers(call, cache);
}

static const mk_cache_runner *runner_for(mk_call *call) {
    mk_check_range(call, "device.type", call->device.type, MOEKIT_CPU, MOEKIT_CUDA);
    if (!mk_backend(call)) return NULL;
#ifdef MOEKIT_WITH_CUDA
    if (call->device.type == MOEKIT_CUDA) return &mk_cuda_cache_runner;
#endif
    return &mk_cpu_cache_runner;
}

/* Ending a cache leaves the message of an earlier failure alone. */
static void destroy(moekit_cache *cache, moekit_status earlier) {
    mk_call call;
    mk_begin(&call, NULL);
    call.device = cache->device;
    call.status = earlier;
    cache->runner->settle(&call);
    mk_stop_workers(cache->workers);
    for (int64_t i = 0; i < cache->range_count; i++)
        cache->runner->unpin(&call, cache->ranges[i].begin, cache->ranges[i].bytes);
    cache->runner->close(&call, &cache->holdings);
    pthread_mutex_destroy(&cache->lock);
    free(cache->job_memory);
    free(cache->ranges);
    free(cache->layers);
    free(cache);
}

moekit_status moekit_cache_create(const moekit_cache_layer *layers, int64_t count, size_t memory,
                                  moekit_device device, const moekit_cache_options *options,
                                  moekit_cache **made) {
    enum { MOST_LAYERS = 4096, USUAL_SECONDS = 10, MOST_SECONDS = 1000000 };
    mk_call call;
    mk_begin(&call, NULL);
    moekit_cache_options o;
    mk_read_struct(&call, "options", options, &o, sizeof o);
    mk_check_limit(&call, "layers", "layers", count, 1, MOST_LAYERS);
    if (!layers || !made)
        mk_fail(&call, MOEKIT_ERROR_VALUE, "%s: expected a pointer, got null",
                layers ? "cache" : "layers");
    mk_check_range(&call, "threads", o.threads, MOEKIT_NO_THREADS, MK_MOST_WORKERS);
    if (!(o.timeout >= 0 && o.timeout <= MOST_SECONDS))
        mk_fail(&call, MOEKIT_ERROR_VALUE, "timeout: expected 0 to %d seconds, got %g",
                MOST_SECONDS, o.timeout);
    call.device = mk_plain_device(device);
    const mk_cache_runner *runner = runner_for(&call);
    moekit_cache *cache = allocate(&call, 1, sizeof *cache);
    if (!cache) return call.status;

    *cache =
        (moekit_cache){.device = call.device,
                       .runner = runner,
                       .process = getpid(),
                       .timeout_ns = (int64_t)((o.timeout > 0 ? o.timeout : USUAL_SECONDS) * 1e9),
                       .layer_count = count,
                       .layers = allocate(&call, count, sizeof *cache->layers),
                       .threads = o.threads ? (int32_t)mk_max(o.threads, 0) : mk_usual_workers()};
    pthread_mutex_init(&cache->lock, NULL);
    for (int64_t i = 0; i < count && !call.status; i++)
        read_layer(&call, cache, &layers[i], &cache->layers[i]);
    build(&call, cache, memory > INT64_MAX ? INT64_MAX : (int64_t)memory);
    if (call.status) {
        destroy(cache, call.status);
    } else {
        *made = cache;
    }
    return call.status;
}

void mk_check_health(mk_call *call, moekit_cache *cache) {
    static const char *const AWAITED[] = {
        [MK_WORKERS_ARE_LATE] = "the threads that compute its misses",
        [MK_TURN_IS_LATE] = "a call on another stream",
        [MK_STREAM_IS_LATE] = "the experts that were fetched ahead"};
    if (cache->process != getpid())
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "cache: expected one of this process, got that of the parent which it forked from");
    uint32_t *fault = &cache->mailbox->fault;
    if (call->status || !__atomic_load_n(fault, __ATOMIC_RELAXED)) return;
    const uint32_t found = __atomic_exchange_n(fault, MK_ALL_IS_WELL, __ATOMIC_RELAXED);
    if (found)
        mk_fail(call, MOEKIT_ERROR_TIMEOUT, "cache: a call waited over %g s for %s, and gave NaN",
                (double)cache->timeout_ns * 1e-9, AWAITED[found]);
}

/* Takes the lock and waits for the device, unless the call fails first. */
static bool hold_still(mk_call *call, moekit_cache *cache) {
    if (!cache) {
        mk_fail(call, MOEKIT_ERROR_VALUE, "cache: expected a cache, got null");
        return false;
    }
    if (cache->process != getpid()) mk_check_health(call, cache);
    if (call->status) return false;
    call->device = cache->device;
    pthread_mutex_lock(&cache->lock);
    cache->runner->settle(call);
    return true;
}

moekit_status moekit_cache_count(moekit_cache *cache, moekit_cache_counts *counts) {
    mk_call call;
    mk_begin(&call, NULL);
    if (!counts) mk_fail(&call, MOEKIT_ERROR_VALUE, "counts: expected a pointer, got null");
    if (!hold_still(&call, cache)) return call.status;
    mk_check_health(&call, cache);
    cache->runner->copy(&call, counts, &cache->control->hits, sizeof *counts);
    pthread_mutex_unlock(&cache->lock);
    return call.status;
}

moekit_status moekit_cache_clear(moekit_cache *cache) {
    mk_call call;
    mk_begin(&call, NULL);
    if (!hold_still(&call, cache)) return call.status;
    reset(&call, cache);
    pthread_mutex_unlock(&cache->lock);
    return call.status;
}

/* A forked child has none of the threads, and may not touch its parent's device. */
void moekit_cache_destroy(moekit_cache *cache) {
    if (cache && cache->process == getpid()) destroy(cache, MOEKIT_OK);
}
