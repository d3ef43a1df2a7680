/* Checks of what goes with packed matrices' codes, against their format's traits. */
#include <inttypes.h>
#include <stdio.h>

#include "ops/grouped.h"

/* The first from `format` on with this number, or MK_FORMAT_COUNT. */
static mk_format find_format(mk_format format, int64_t number) {
    while (format < MK_FORMAT_COUNT &&
           !(mk_is_packed(format) && mk_traits(format).number == number))
        format++;
    return format;
}

moekit_format moekit_format_at(int64_t index) {
    for (mk_format format = 0; format < MK_FORMAT_COUNT; format++) {
        const mk_format_traits t = mk_traits(format);
        if (find_format(0, t.number) == format && index-- == 0)
            return (moekit_format){t.name,        t.number,           t.block_weights,
                                   t.block_bytes, t.scale_types != 0, mk_has(format, MK_ENCODES)};
    }
    return (moekit_format){0};
}

static void refuse_unless(mk_call *call, bool allowed, const char *name, const moekit_tensor *given,
                          const char *format) {
    if (given && !allowed)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none with %s, got a tensor", name, format);
}

mk_quantization mk_read_quantization(mk_call *call, const mk_matrix_names *names,
                                     const moekit_quantization *given,
                                     const moekit_tensor *scales) {
    mk_quantization q = {.names = names};
    if (given && scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected them or a quantization, got both",
                names->scales);
    mk_read_struct(call, names->quantization, given, &q.given, sizeof q.given);
    if (!given) q.given.scales = scales;
    const mk_format format = find_format(0, q.given.format);
    if (format == MK_FORMAT_COUNT)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected one that moekit_format_at lists, got %" PRId64, names->format,
                q.given.format);
    mk_check_range(call, names->halves, q.given.halves, -1, 1);
    if (call->status || !(given || scales)) return (mk_quantization){.names = names};
    const mk_format_traits t = mk_traits(q.format = format);
    if (t.scale_types && !q.given.scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a tensor, got null", names->scales);
    refuse_unless(call, t.scale_types, names->scales, q.given.scales, t.name);
    refuse_unless(call, t.global_range != 0, names->global_scales, q.given.global_scales, t.name);
    refuse_unless(call, mk_has(format, MK_ZERO_POINTS), names->zero_points, q.given.zero_points,
                  t.name);
    return q;
}

/* A matrix as it is stored. */
typedef struct {
    int64_t experts, lines, length;
} extent;

static bool has_three_dimensions(const moekit_tensor *t) { return t->ndim == 3 && t->shape; }

static bool is_matrix_scale(const moekit_tensor *scales) {
    return has_three_dimensions(scales) && scales->shape[2] == 1 &&
           (scales->shape[1] == 1 || scales->shape[1] == 2);
}

static int64_t bands_in_halves(extent e) {
    return e.lines % 2 ? 0 : 2 * mk_ceil_div(e.lines / 2, MK_BLOCK);
}

/* The rows of tiles that each expert has, or 0 if these are no scales of tiles. Without three
 * dimensions they can be nothing else. */
static int64_t count_bands(const moekit_quantization *q, extent e) {
    const moekit_tensor *scales = q->scales;
    const int64_t whole = mk_ceil_div(e.lines, MK_BLOCK), across = mk_ceil_div(e.length, MK_BLOCK);
    if (!has_three_dimensions(scales) || scales->shape[0] != e.experts) return whole;
    const int64_t bands = scales->shape[1];
    const bool packed = scales->dtype.code == MOEKIT_INT;
    if (scales->shape[2] != (packed ? mk_ceil_div(across, 4) : across)) return 0;
    if (scales->dtype.bits == 16 && is_matrix_scale(scales) &&
        (bands == 1 || bands != whole || q->halves > 0))
        return 0;
    return bands == whole || bands == bands_in_halves(e) ? bands : 0;
}

/* Where both layouts have these bands and differ, only the caller knows. */
static bool are_tiles_in_halves(mk_call *call, const mk_quantization *q, extent e, int64_t bands,
                                bool may_be) {
    if (bands != mk_ceil_div(e.lines, MK_BLOCK)) return true;
    if (e.lines % (2 * MK_BLOCK) == 0) return false;
    if (bands != bands_in_halves(e) && q->given.halves > 0)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected %" PRId64 " rows of tiles for an expert's halves, got %" PRId64,
                q->names->scales, bands_in_halves(e), bands);
    if (bands == bands_in_halves(e) && !q->given.halves && may_be)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected it to be stated, as these scales fit both %" PRId64
                " rows that were quantised whole and two halves that were quantised apart and then "
                "joined, got nothing",
                q->names->halves, e.lines);
    return q->given.halves > 0;
}

/* This and check_groups return the bytes from the first half's scales to the second's. */
static int64_t check_tiles(mk_call *call, const mk_quantization *q, extent e, int64_t bands,
                           mk_weights *w) {
    w->scales =
        mk_check_scales(call, q->names->scales, q->given.scales,
                        mk_traits(w->format).scale_types | q->use, e.experts * bands, e.length);
    w->scales_stride = bands * w->scales.row_stride;
    w->group_shift = __builtin_ctz(MK_BLOCK);
    return w->scales_stride / 2;
}

/* 0 if a line cannot have this many groups. */
static int32_t find_group_shift(mk_format format, int64_t length, int64_t groups) {
    const int64_t fixed = mk_traits(format).group;
    if (groups < 1 || groups > length) return 0;
    if (fixed) return groups * fixed == length ? __builtin_ctzll((uint64_t)fixed) : 0;
    if (groups == 1) return MK_WHOLE_LINE_SHIFT;
    if (mk_traits(format).block_weights == 1 && groups == mk_ceil_div(length, MK_BLOCK))
        return __builtin_ctz(MK_BLOCK);
    const int64_t group = length / groups;
    const bool fits = length % groups == 0 && group >= MK_LEAST_GROUP && !(group & (group - 1));
    return fits ? __builtin_ctzll((uint64_t)group) : 0;
}

static void refuse_scales(mk_call *call, const mk_quantization *q, mk_format format, extent e,
                          const int64_t *got) {
    const int64_t fixed = mk_traits(format).group;
    char tiles[96] = "", groups[96];
    if (mk_has(q->format, MK_TILES))
        snprintf(tiles, sizeof tiles,
                 "[%" PRId64 ", %" PRId64 ", %" PRId64 "] for tiles, [%" PRId64 ", 1, 1], or ",
                 e.experts, mk_ceil_div(e.lines, MK_BLOCK), mk_ceil_div(e.length, MK_BLOCK),
                 e.experts);
    if (fixed) {
        snprintf(groups, sizeof groups, "%" PRId64 "] for %s's groups of %" PRId64,
                 e.length / fixed, mk_traits(format).name, fixed);
    } else {
        snprintf(groups, sizeof groups,
                 "%" PRId64 " / group] for groups of a row or of a power of two from 16 on",
                 e.length);
    }
    mk_fail(call, MOEKIT_ERROR_VALUE,
            "%s: expected shape %s[%" PRId64 ", %" PRId64 ", %s, got [%" PRId64 ", %" PRId64
            ", %" PRId64 "]",
            q->names->scales, tiles, e.experts, e.lines, groups, got[0], got[1], got[2]);
}

static void check_zero_points(mk_call *call, const mk_quantization *q, const mk_stack *scales,
                              mk_weights *w) {
    const char *name = q->names->zero_points;
    const mk_stack z =
        mk_check_stack(call, name, q->given.zero_points, MK_TYPE(MK_U8) | MK_CONTIGUOUS | q->use);
    if (memcmp(z.shape, scales->shape, sizeof z.shape) != 0)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected the scales' shape [%" PRId64 ", %" PRId64 ", %" PRId64
                "], got [%" PRId64 ", %" PRId64 ", %" PRId64 "]",
                name, scales->shape[0], scales->shape[1], scales->shape[2], z.shape[0], z.shape[1],
                z.shape[2]);
    w->zero_points = (mk_zero_points){z.data, z.strides[0], z.strides[1]};
}

/* Returns whether they are in halves. */
static bool check_global_scales(mk_call *call, const mk_quantization *q, mk_weights *w) {
    const moekit_tensor *given = q->given.global_scales;
    const bool in_halves = given->ndim == 2 && given->shape && given->shape[1] == 2;
    w->global_stride = in_halves ? 2 : 1;
    w->global_scales =
        (float *)mk_check_vector(call, q->names->global_scales, given, MK_TYPE(MK_F32) | q->use,
                                 w->experts * w->global_stride)
            .data;
    return in_halves;
}

static int64_t check_groups(mk_call *call, const mk_quantization *q, extent e, mk_weights *w,
                            bool *in_halves) {
    if (mk_has(w->format, MK_TILES)) w->format = find_format(w->format + 1, q->given.format);
    const mk_format_traits traits = mk_traits(w->format);
    const mk_stack s = mk_check_stack(call, q->names->scales, q->given.scales,
                                      traits.scale_types | MK_CONTIGUOUS | q->use);
    const bool are_e4m3 = traits.scale_types & MK_TYPE(MK_E4M3);
    if (call->status) return 0;
    const bool for_matrix = mk_has(w->format, MK_MATRIX_SCALES) && s.shape[1] != e.lines &&
                            is_matrix_scale(q->given.scales);
    w->group_shift = find_group_shift(w->format, e.length, s.shape[2]);
    if (s.shape[0] != e.experts || (s.shape[1] != e.lines && !for_matrix) || !w->group_shift)
        refuse_scales(call, q, w->format, e, s.shape);
    if ((w->scales_by_outputs ? w->output_stride : w->input_stride) != 1)
        mk_fail(call, MOEKIT_ERROR_LAYOUT,
                "%s: expected a contiguous last dimension, as the scales are not for tiles",
                q->names->matrices);
    w->by_outputs = w->scales_by_outputs;
    w->scales = (mk_scales){.data = s.data,
                            .blocks = s.shape[2],
                            .row_stride = for_matrix ? 0 : s.strides[1],
                            .col_stride = mk_size(s.type),
                            .type = are_e4m3 ? MK_E4M3 : s.type,
                            .power_of_two = (MK_TYPE(s.type) & MK_E8M0_TYPES) != 0};
    w->scales_stride = s.strides[0];
    if (q->given.zero_points) check_zero_points(call, q, &s, w);
    *in_halves =
        q->given.global_scales ? check_global_scales(call, q, w) : for_matrix && s.shape[1] == 2;
    if (call->status) return 0;
    return for_matrix ? s.strides[1] : e.lines / 2 * s.strides[1];
}

/* A query's tensors may have no data. */
static char *past(const void *data, int64_t bytes) {
    return data ? (char *)((uintptr_t)data + (uintptr_t)bytes) : NULL;
}

void mk_check_quantization(mk_call *call, const mk_quantization *q, mk_weights *w,
                           mk_weights *second_half) {
    if (call->status || !mk_is_packed(w->format)) return;
    if (!q->given.scales) {
        w->by_outputs = w->scales_by_outputs;
        w->group_shift = __builtin_ctz((unsigned)mk_traits(w->format).block_weights);
        return;
    }
    const bool transposed = w->scales_by_outputs;
    const extent e = {w->experts, transposed ? w->inputs : w->outputs,
                      transposed ? w->outputs : w->inputs};
    const bool may_halve = second_half && !transposed && e.lines % 2 == 0;
    const int64_t bands = mk_has(w->format, MK_TILES) ? count_bands(&q->given, e) : 0;
    bool in_halves = bands && are_tiles_in_halves(call, q, e, bands, may_halve);
    const int64_t to_second =
        bands ? check_tiles(call, q, e, bands, w) : check_groups(call, q, e, w, &in_halves);
    if (in_halves && (!may_halve || q->given.halves < 0))
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none in halves, %s",
                q->given.global_scales ? q->names->global_scales : q->names->scales,
                may_halve ? "as `halves` says"
                          : "which are for gates that are followed by their ups");
    if (!in_halves || !may_halve || call->status) return;
    w->outputs /= 2;
    *second_half = *w;
    second_half->data = past(w->data, w->outputs * w->output_stride);
    second_half->scales.data = past(w->scales.data, to_second);
    second_half->global_scales = (float *)past(w->global_scales, sizeof(float));
}
