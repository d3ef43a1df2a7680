#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

enum { LINES_AT_ONCE = 8 };

void MK_SIMD(mk_read_scales)(const mk_lines *l, const mk_patch *patch, mk_line_scales *target) {
    if (!l->scales.data || !mk_has_decoder(l->format)) return;
    const int64_t first = patch->first >> l->group_shift,
                  last = (mk_min(patch->first + patch->count, l->length) - 1) >> l->group_shift;
    const mk_group_range groups = {first, last - first + 1};
#define READ(name, read_scales, ...)                                                               \
    if (l->format == (name)) read_scales(l, patch, groups, target);
    MK_DECODERS(READ)
    /* For a last step's half that is past the line's end. */
    for (int64_t i = 0; i < patch->lines; i++) target[i].scales[groups.count] = 0;
}

MK_INLINE void decode_step(mk_format format, mk_step step, vf *restrict target) {
    mk_unpacked unpacked;
    mk_unpack_step(format, step, &unpacked);
    MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) target[v] =
        vf_decode(format, step, &unpacked, v);
}

MK_INLINE void decode_lines(mk_format format, mk_lines l, mk_patch p, const mk_line_scales *scales,
                            vf *target, int64_t stride) {
    const int64_t end = mk_min(p.first + p.count, l.length);
    for (int64_t at = p.first; at < end; at += MK_STEP, target += MK_STEP_VECTORS) {
        const mk_step_groups groups = mk_groups_at(format, &l, p.first, at);
        const char *codes = mk_codes_at(format, &l, p.first_line, at);
        int64_t codes_stride = l.stride;
        char copies[LINES_AT_ONCE][MK_STEP * sizeof(float)];
        if (at + MK_STEP > l.length) {
            for (int64_t i = 0; i < p.lines; i++) {
                memset(copies[i], 0, (size_t)mk_bytes_of_codes(format, MK_STEP));
                memcpy(copies[i], codes + i * l.stride,
                       (size_t)mk_bytes_of_codes(format, l.length - at));
            }
            codes = (const char *)copies;
            codes_stride = sizeof *copies;
        }
        for (int64_t i = 0; i < p.lines; i++)
            decode_step(format, (mk_step){codes + i * codes_stride, scales + i, groups},
                        target + i * stride);
    }
}

void MK_SIMD(mk_decode)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride) {
    if (!mk_has_decoder(l->format)) {
        MK_SIMD(mk_decode_shared)(l, patch, target, stride);
        return;
    }
    mk_line_scales scales[LINES_AT_ONCE];
    for (int64_t done = 0; done < patch.lines; done += LINES_AT_ONCE) {
        const mk_patch part = {patch.first_line + done, mk_min(patch.lines - done, LINES_AT_ONCE),
                               patch.first, patch.count};
        MK_SIMD(mk_read_scales)(l, &part, scales);
#define DECODE(name, ...)                                                                          \
    if (l->format == (name)) decode_lines(name, *l, part, scales, target + done * stride, stride);
        MK_DECODERS(DECODE)
    }
}

MK_INLINE void widen_row(mk_type type, const char *row, int64_t inputs, bool splits_pairs,
                         char *packed) {
    for (int64_t col = 0; col < mk_round_up(inputs, MK_STEP); col += MK_PAIR) {
        vf pair[2] = {vf_load_some(type, row, col, inputs - col),
                      vf_load_some(type, row, col + MK_LANES, inputs - col - MK_LANES)};
        if (splits_pairs) vf_unzip(pair[0], pair[1], &pair[0], &pair[1]);
        vf_store_pair(MK_F32, packed, col, pair);
    }
}

void MK_SIMD(mk_widen_rows)(mk_type type, const char *const *rows, int32_t count, int64_t inputs,
                            bool splits_pairs, char *packed) {
    for (int32_t row = 0; row < count; row++)
        MK_BY_FLOAT_TYPE(widen_row, type, rows[row], inputs, splits_pairs,
                         packed + row * mk_packed_row_bytes(inputs));
}

void MK_SIMD(mk_finish_sums)(const mk_lines *l, float *sums, int64_t skipped, int64_t count) {
    const bool zips = !MK_DECODER[l->format].keeps_order;
    for (int64_t col = 0; col < skipped + count; col += MK_PAIR) {
        vf pair[2];
        vf_load_pair(MK_F32, (char *)sums, col, pair);
        if (zips) vf_zip(pair[0], pair[1], &pair[0], &pair[1]);
        pair[0] *= l->factor;
        pair[1] *= l->factor;
        vf_store_pair(MK_F32, (char *)sums, col, pair);
    }
    if (skipped) memmove(sums, sums + skipped, (size_t)count * sizeof *sums);
}
