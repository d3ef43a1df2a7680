/* What a miss costs on the link and on the workers. The rates are those of an H100 on PCIe 5 beside
 * a Xeon. Only their ratios count, and a desktop's link and memory are both about half as fast. */
#include "cache/cache.h"
#include "cache/visit.h"

/* Bytes a nanosecond. */
static const float LINK = 45, DEVICE_MEMORY = 1500, A_THREAD = 5.5F, ALL_THREADS = 80;
/* Multiply-adds a nanosecond and thread. */
static const float WITH_TILES = 215, WITH_VECTORS = 35;
/* Nanoseconds. */
static const float LAUNCHES = 8000, WAVES = 60000, HAND_OFF = 12000;

mk_costs mk_costs_of(const moekit_cache *cache, const mk_layer *layer, bool in_waves) {
    const char *variant = moekit_cpu_variant();
    const bool has_tiles = variant && strcmp(variant, "amx") == 0 && layer->x.type == MK_BF16;
    const float bytes = (float)layer->cached->expert_bytes,
                threads = (float)mk_max(cache->threads, 1),
                weights = (float)(layer->outputs + layer->down.inputs) * (float)layer->x.cols,
                touched = (float)mk_min(layer->rows, layer->down.experts);
    return (mk_costs){.fetch = bytes / LINK,
                      .after_fetch = in_waves ? WAVES : LAUNCHES + touched * bytes / DEVICE_MEMORY,
                      .hand_off =
                          HAND_OFF + (float)(layer->x.rows * mk_row_bytes(&layer->x)) / LINK,
                      .expert = bytes / fminf(threads * A_THREAD, ALL_THREADS),
                      .per_row = weights / (threads * (has_tiles ? WITH_TILES : WITH_VECTORS)) +
                                 (float)mk_row_bytes(&layer->x) / LINK};
}
