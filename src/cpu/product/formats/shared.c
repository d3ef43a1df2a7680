/* Decodes a patch of any packed format from its header in src/formats alone. A stretch has the same
 * place in its block in every line, so the loop over lines is compiled for each place, and the
 * header's arithmetic on places folds away. */
#include "cpu/product/decode.h"
#include "cpu/strips.h"

enum { STRETCH = 64, STRIPS = STRETCH / MK_STRIP, VECTORS = STRETCH / MK_LANES };
_Static_assert(MK_LONGEST_BLOCK == 4 * STRETCH, "a block has at most four places");
_Static_assert(STRETCH % MK_STEP == 0, "a stretch is whole steps");

MK_INLINE void decode_stretch(mk_format format, int place, const mk_lines *l, mk_patch p,
                              vf *target, int64_t stride) {
    const int block_weights = mk_traits(format).block_weights;
    const int64_t line_stride = l->stride, ahead = l->ahead;
    mk_strip line =
        mk_strip_at(format, l->weights, l->expert, (int32_t)p.first_line, (int32_t)p.first);
    line.readable = INT32_MAX;
    for (int64_t i = 0; i < p.lines;
         i++, line.line++, line.block += line_stride, target += stride) {
        vf weights[VECTORS];
        mk_prefetch((const char *)line.block, ahead + place * 64);
        MK_UNROLL for (int s = 0; s < STRIPS; s++) {
            const int at = place * STRETCH + s * MK_STRIP;
            mk_strip strip = line;
            strip.block += mk_code_bytes(format, at);
            strip.index = at % block_weights / MK_STRIP;
            strip.first += s * MK_STRIP;
            vf_decode_strip(format, strip, weights + s * MK_STRIP_VECTORS);
        }
        MK_UNROLL for (int v = 0; v < VECTORS; v += 2)
            vf_unzip(weights[v], weights[v + 1], &target[v], &target[v + 1]);
    }
}

MK_INLINE void decode_at_place(mk_format format, const mk_lines *l, mk_patch p, vf *target,
                               int64_t stride) {
    const int block_weights = mk_traits(format).block_weights;
    MK_UNROLL for (int place = 0; place < 4; place++) {
        if (place * STRETCH < block_weights && p.first % block_weights / STRETCH == place)
            decode_stretch(format, place, l, p, target, stride);
    }
}

/* Part of a stretch, at an edge of the patch or of its lines. */
static void decode_edge(const mk_lines *l, mk_patch p, vf *target, int64_t stride) {
    const int64_t start = p.first - p.first % STRETCH, end = mk_min(p.first + p.count, l->length);
    for (int64_t i = 0; i < p.lines; i++, target += stride) {
        float weights[STRETCH] = {0};
        for (int64_t at = p.first - p.first % MK_STRIP; at < end; at += MK_STRIP)
            mk_decode_weights(l->weights, l->expert, (int32_t)(p.first_line + i), (int32_t)at,
                              weights + (at - start));
        for (int64_t v = 0; v * MK_LANES < p.count; v += 2) {
            vf pair[2];
            vf_load_pair(MK_F32, (const char *)weights, p.first - start + v * MK_LANES, pair);
            vf_unzip(pair[0], pair[1], &target[v], &target[v + 1]);
        }
    }
}

void MK_SIMD(mk_decode_shared)(const mk_lines *l, mk_patch p, vf *target, int64_t stride) {
    const int64_t end = mk_round_up(mk_min(p.first + p.count, l->length), MK_STEP);
    for (; p.first < end; p.first += p.count, target += p.count / MK_LANES) {
        p.count = mk_min(STRETCH - p.first % STRETCH, end - p.first);
        if (p.count < STRETCH || p.first + STRETCH > l->length) {
            decode_edge(l, p, target, stride);
            continue;
        }
#define MK_FORMAT(name, ...)                                                                       \
    if (!mk_has_decoder(name) && l->format == (name)) decode_at_place(name, l, p, target, stride);
#include "formats/list.h"
    }
}
