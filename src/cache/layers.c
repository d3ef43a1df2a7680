/* A layer's tensors as bytes. The cache moves each expert's share of them, and knows no format. */
#include <inttypes.h>
#include <stdio.h>

#include "cache/state.h"
#include "cache/visit.h"

static const char *const NAMES[MK_PARTS] = {
    "gate_up", "gate_up's scales", "gate_up's global scales", "gate_up's zero points",
    "up",      "up's scales",      "up's global scales",      "up's zero points",
    "down",    "down's scales",    "down's global scales",    "down's zero points"};

static void describe_part(mk_call *call, mk_host_layer *layer, int part, const moekit_tensor *t) {
    enum { MOST_DIMENSIONS = 3, SLACK = 256 };
    if (!t || call->status) return;
    const char *name = NAMES[part];
    if (mk_plain_device(t->device).type != MOEKIT_CPU)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected a tensor in host memory, with a cache, got "
                "one on a device",
                name);
    if (t->ndim < 1 || t->ndim > MOST_DIMENSIONS || !t->shape || !t->data ||
        t->shape[0] % layer->experts)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected a tensor whose first dimension runs through %d experts", name,
                layer->experts);
    if (call->status || !t->shape) return;
    /* In floating point, as they are not checked yet. */
    const double size = t->dtype.bits / 8.0;
    double dense = size, reach = size, stride = 0;
    bool ascends = true;
    for (int d = t->ndim - 1; d >= 0; d--) {
        const int64_t length = d ? t->shape[d] : t->shape[0] / layer->experts;
        const double step = t->strides && t->shape[d] > 1 ? (double)t->strides[d] * size : dense;
        ascends &= step >= 0 && length > 0;
        reach += (double)(length - 1) * step;
        dense *= (double)length;
        stride = (double)length * step;
    }
    if (!ascends || reach < 1 || reach > 1.25 * dense + SLACK ||
        fmax(stride, reach) * layer->experts > 0x1p50) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected each expert's %.0f bytes to lie together, with a cache, got them "
                "spread over %.0f",
                name, dense, reach);
        return;
    }
    layer->shelf.data[part] = (char *)t->data + t->byte_offset;
    layer->shelf.strides[part] = (int64_t)stride;
    layer->bytes[part] = (int64_t)reach;
}

static void describe_matrix(mk_call *call, mk_host_layer *layer, int matrix,
                            const moekit_tensor *codes, const moekit_quantization *quantization,
                            const moekit_tensor *scales) {
    moekit_quantization q;
    mk_read_struct(call, "quantization", quantization, &q, sizeof q);
    const moekit_tensor *parts[MK_KINDS] = {codes, quantization ? q.scales : scales,
                                            q.global_scales, q.zero_points};
    for (int kind = 0; kind < MK_KINDS; kind++)
        describe_part(call, layer, matrix * MK_KINDS + kind, parts[kind]);
}

mk_host_layer mk_describe_layer(mk_call *call, const moekit_tensor *gate_up,
                                const moekit_tensor *down, const moekit_ffn_options *o,
                                int64_t experts) {
    mk_host_layer layer = {.experts = (int32_t)experts};
    describe_matrix(call, &layer, MK_OF_GATE_UP, gate_up, o->gate_up_quantization,
                    o->gate_up_scales);
    describe_matrix(call, &layer, MK_OF_UP, o->up, o->up_quantization, o->up_scales);
    describe_matrix(call, &layer, MK_OF_DOWN, down, o->down_quantization, o->down_scales);
    return layer;
}

/* Matrices that follow each other without gaps keep doing so, as some kernels want that. */
int64_t mk_dense_stride(const mk_host_layer *layer, int part) {
    const int64_t bytes = layer->bytes[part];
    return layer->shelf.strides[part] == bytes ? bytes : mk_round_up(bytes, 16);
}

mk_shelf mk_dense_shelf(const mk_host_layer *layer, int first_part, int end_part, int64_t experts,
                        char *start) {
    mk_shelf shelf = {0};
    for (int part = first_part; part < end_part; part++) {
        shelf.data[part] = start;
        shelf.strides[part] = mk_dense_stride(layer, part);
        start += mk_round_up(experts * shelf.strides[part], MK_PART_ALIGNMENT);
    }
    return shelf;
}

static char *moved(const void *address, int part, const mk_host_layer *from, const mk_shelf *to) {
    return address ? to->data[part] + ((const char *)address - from->shelf.data[part]) : NULL;
}

mk_weights mk_reshelved(mk_weights w, int matrix, const mk_host_layer *from, const mk_shelf *to,
                        int32_t experts) {
    if (!w.data) return w;
    /* Ups that were quantised apart may be the second half of gate_up. */
    const int first = matrix == MK_OF_UP && !from->bytes[MK_KINDS] ? 0 : matrix * MK_KINDS;
    const int64_t *strides = to->strides + first;
    w.experts = experts;
    w.data = moved(w.data, first + MK_PART_CODES, from, to);
    w.expert_stride = strides[MK_PART_CODES];
    w.scales.data = moved(w.scales.data, first + MK_PART_SCALES, from, to);
    w.scales_stride = strides[MK_PART_SCALES];
    w.global_scales = (float *)moved(w.global_scales, first + MK_PART_GLOBAL_SCALES, from, to);
    w.global_stride = strides[MK_PART_GLOBAL_SCALES] / (int64_t)sizeof(float);
    w.zero_points.data = moved(w.zero_points.data, first + MK_PART_ZERO_POINTS, from, to);
    w.zero_points.expert_stride = strides[MK_PART_ZERO_POINTS];
    return w;
}

static int first_difference(const mk_host_layer *a, const mk_host_layer *b) {
    int part = 0;
    while (part < MK_PARTS && a->experts == b->experts &&
           a->shelf.data[part] == b->shelf.data[part] &&
           a->shelf.strides[part] == b->shelf.strides[part] && a->bytes[part] == b->bytes[part])
        part++;
    return part;
}

void mk_check_cached_layer(mk_call *call, mk_layer *layer, const moekit_tensor *gate_up,
                           const moekit_tensor *down) {
    moekit_cache *cache = layer->options.cache;
    if (!cache || call->status) return;
    if (call->device.type != cache->device.type || call->device.index != cache->device.index) {
        char name[24] = "the CPU";
        if (cache->device.type == MOEKIT_CUDA)
            snprintf(name, sizeof name, "cuda:%d", cache->device.index);
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "x: expected a tensor on %s, like the cache, got one elsewhere", name);
    }
    const mk_host_layer given =
        mk_describe_layer(call, gate_up, down, &layer->options, layer->down.experts);
    int furthest = 0;
    for (int64_t i = 0; i < cache->layer_count && furthest < MK_PARTS; i++) {
        furthest = (int)mk_max(furthest, first_difference(&given, &cache->layers[i].given));
        layer->cached = &cache->layers[i];
    }
    if (furthest < MK_PARTS)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected the very memory that one of the cache's %" PRId64
                " layers was made with, got other memory or a copy",
                NAMES[furthest], cache->layer_count);
    mk_check_health(call, cache);
}
