#include "cpu/product/decode.h"
#include "cpu/product/microkernel.h"

MK_INLINE void decode_line(mk_format format, const mk_lines *l, int64_t line, int64_t first,
                           int64_t end, vf *target) {
    mk_step_scales scales = {0};
    const int64_t whole_end = mk_min(end, l->length - MK_STEP + 1);
    int64_t at = first;
    for (; at < whole_end; at += MK_STEP, target += MK_STEP_VECTORS) {
        if (at == first || mk_begins_group(format, l, at))
            mk_read_scales(format, l, line, at, true, &scales);
        vf step[MK_STEP_VECTORS];
        mk_decode_step(format, mk_codes_at(format, l, line, at), &scales, step);
        MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) target[v] = step[v];
    }
    if (at >= end) return;
    _Alignas(64) char copy[MK_STEP * sizeof(float)];
    memset(copy, 0, (size_t)mk_code_bytes(format, MK_STEP));
    memcpy(copy, mk_codes_at(format, l, line, at), (size_t)mk_code_bytes(format, l->length - at));
    mk_read_scales(format, l, line, at, false, &scales);
    mk_decode_step(format, copy, &scales, target);
}

void MK_SIMD(mk_decode)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride) {
    const mk_lines lines = *l; /* which no store can change */
    const int64_t end = mk_min(patch.first + patch.count, lines.length);
#define DECODE(name, ...)                                                                          \
    for (int64_t i = 0; lines.format == (name) && i < patch.lines; i++)                            \
        decode_line(name, &lines, patch.first_line + i, patch.first, end, target + i * stride);
    MK_FORMATS(DECODE)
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
    for (int64_t col = 0; col < skipped + count; col += MK_PAIR) {
        vf pair[2];
        vf_load_pair(MK_F32, (char *)sums, col, pair);
        if (mk_splits_pairs(l->format)) vf_zip(pair[0], pair[1], &pair[0], &pair[1]);
        pair[0] *= l->factor;
        pair[1] *= l->factor;
        vf_store_pair(MK_F32, (char *)sums, col, pair);
    }
    if (skipped) memmove(sums, sums + skipped, (size_t)count * sizeof *sums);
}
