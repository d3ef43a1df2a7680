/* What a miss costs on the link and on the workers. The rates are those of an H100 beside a
 * Xeon. */
#include "cache/state.h"
#include "cache/visit.h"

/* Bytes a nanosecond. */
static const float DEVICE_MEMORY = 1500, A_THREAD = 5.5F, ALL_THREADS = 80;
/* Multiply-adds a nanosecond and thread. */
static const float WITH_TILES = 215, WITH_VECTORS = 35;
/* Nanoseconds. */
static const float LAUNCHES = 8000, WAVES = 60000, HAND_OFF = 12000;

static float host_rate(const moekit_cache *cache) {
    return fminf((float)mk_max(cache->threads, 1) * A_THREAD, ALL_THREADS);
}

static float bytes_of_down(const mk_cached_layer *layer) {
    int64_t bytes = 0;
    for (int part = MK_FIRST_OF_DOWN; part < MK_PARTS; part++) bytes += layer->given.bytes[part];
    return (float)bytes;
}

bool mk_splitting_pays(const moekit_cache *cache, const mk_cached_layer *layer) {
    return bytes_of_down(layer) / cache->link_rate < (float)layer->expert_bytes / host_rate(cache);
}

mk_costs mk_costs_of(const moekit_cache *cache, const mk_layer *layer, const mk_turn *t) {
    const char *variant = moekit_cpu_variant();
    const bool has_tiles = variant && strcmp(variant, "amx") == 0 && layer->x.type == MK_BF16;
    const float link = cache->link_rate, bytes = (float)layer->cached->expert_bytes,
                landed = t->landing ? bytes_of_down(layer->cached) : 0,
                weights = (float)(layer->outputs + (t->landing ? 0 : layer->down.inputs)) *
                          (float)layer->x.cols,
                arithmetic =
                    (float)mk_max(cache->threads, 1) * (has_tiles ? WITH_TILES : WITH_VECTORS),
                touched = (float)mk_min(layer->rows, layer->down.experts);
    return (mk_costs){
        .fetch = bytes / link,
        .land = landed / link,
        .after_fetch = t->in_waves ? WAVES : LAUNCHES + touched * bytes / DEVICE_MEMORY,
        .hand_off = HAND_OFF + (float)(layer->x.rows * mk_row_bytes(&layer->x)) / link,
        .expert = (bytes - landed) / host_rate(cache),
        .per_row = weights / arithmetic + (float)mk_row_bytes(&t->job.results) / link};
}
