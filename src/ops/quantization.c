/* Checks of what goes with quantised matrices' codes. Their blocks follow from the scales' shape.
 */
#include <inttypes.h>
#include <stdio.h>

#include "ops/grouped.h"

static const char *const FORMAT_NAMES[] = {"FP8", "MXFP4", "NVFP4", "INT4"};

mk_quantization mk_read_quantization(mk_call *call, const mk_matrix_names *names,
                                     const moekit_quantization *given,
                                     const moekit_tensor *scales) {
    mk_quantization q = {.names = names};
    mk_read_struct(call, names->quantization, given, &q.given, sizeof q.given);
    if (given && scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected them or a quantization, got both",
                names->scales);
    if (given && !q.given.scales)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a tensor, got null", names->scales);
    mk_check_range(call, names->format, q.given.format, MOEKIT_FP8, MOEKIT_INT4);
    if (call->status) return (mk_quantization){.names = names};
    if (!given) q.given.scales = scales;
    const char *format = FORMAT_NAMES[q.given.format];
    if (q.given.global_scales && q.given.format != MOEKIT_NVFP4)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none with %s, got a tensor",
                names->global_scales, format);
    if (q.given.zero_points && q.given.format != MOEKIT_INT4)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected none with %s, got a tensor",
                names->zero_points, format);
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

/* The rows of tiles that each expert has, or 0 if these are no scales of tiles. Without three
 * dimensions they can be nothing else. */
static int64_t count_bands(const moekit_tensor *scales, extent e) {
    const int64_t whole = mk_ceil_div(e.lines, MK_BLOCK), across = mk_ceil_div(e.length, MK_BLOCK);
    if (!has_three_dimensions(scales) || scales->shape[0] != e.experts) return whole;
    const int64_t bands = scales->shape[1];
    const bool packed = scales->dtype.code == MOEKIT_INT;
    if (scales->shape[2] != (packed ? mk_ceil_div(across, 4) : across)) return 0;
    if (scales->dtype.bits == 16 && is_matrix_scale(scales) && (bands == 1 || bands != whole))
        return 0;
    const bool in_halves = e.lines % 2 == 0 && bands == 2 * mk_ceil_div(e.lines / 2, MK_BLOCK);
    return bands == whole || in_halves ? bands : 0;
}

/* This and check_groups return the bytes from the first half's scales to the second's. */
static int64_t check_tiles(mk_call *call, const mk_quantization *q, extent e, int64_t bands,
                           mk_weights *w, bool *in_halves) {
    w->scales = mk_check_scales(call, q->names->scales, q->given.scales,
                                MK_FP8_SCALE_TYPES | q->use, e.experts * bands, e.length);
    w->scales_stride = bands * w->scales.row_stride;
    w->group_shift = __builtin_ctz(MK_BLOCK);
    *in_halves = bands != mk_ceil_div(e.lines, MK_BLOCK);
    return w->scales_stride / 2;
}

/* 0 if a line cannot have this many groups. */
static int32_t find_group_shift(mk_format format, int64_t length, int64_t groups) {
    const int64_t fixed = mk_traits(format).block_length;
    if (groups < 1 || groups > length) return 0;
    if (fixed) return groups * fixed == length ? __builtin_ctzll((uint64_t)fixed) : 0;
    if (groups == 1) return MK_WHOLE_LINE_SHIFT;
    if (format == MK_FORMAT_FP8_GROUPS && groups == mk_ceil_div(length, MK_BLOCK))
        return __builtin_ctz(MK_BLOCK);
    const int64_t group = length / groups;
    const bool fits = length % groups == 0 && group >= MK_LEAST_GROUP && !(group & (group - 1));
    return fits ? __builtin_ctzll((uint64_t)group) : 0;
}

static void refuse_scales(mk_call *call, const mk_quantization *q, mk_format format, extent e,
                          const int64_t *got) {
    const int64_t fixed = mk_traits(format).block_length;
    char tiles[96] = "", groups[96];
    if (format == MK_FORMAT_FP8_GROUPS)
        snprintf(tiles, sizeof tiles,
                 "[%" PRId64 ", %" PRId64 ", %" PRId64 "] for tiles, [%" PRId64 ", 1, 1], or ",
                 e.experts, mk_ceil_div(e.lines, MK_BLOCK), mk_ceil_div(e.length, MK_BLOCK),
                 e.experts);
    if (fixed) {
        snprintf(groups, sizeof groups, "%" PRId64 "] for %s's groups of %" PRId64,
                 e.length / fixed, FORMAT_NAMES[q->given.format], fixed);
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
    const bool is_fp8 = w->format == MK_FORMAT_FP8;
    if (is_fp8) w->format = MK_FORMAT_FP8_GROUPS;
    const mk_format_traits traits = mk_traits(w->format);
    const int64_t step = is_fp8 ? 1 : mk_max(traits.block_length, MK_LEAST_GROUP);
    if (e.length % step)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected a multiple of %" PRId64 " weights in a row of %s, got %" PRId64,
                q->names->matrices, step, FORMAT_NAMES[q->given.format], e.length);
    const unsigned types = w->format == MK_FORMAT_NVFP4 ? MK_CODES : traits.scale_types;
    const mk_stack s =
        mk_check_stack(call, q->names->scales, q->given.scales, types | MK_CONTIGUOUS | q->use);
    if (call->status) return 0;
    const bool for_matrix = is_fp8 && s.shape[1] != e.lines && is_matrix_scale(q->given.scales);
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
                            .type = w->format == MK_FORMAT_NVFP4 ? MK_E4M3 : s.type,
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
    if (call->status || !q->given.scales) return;
    const bool turned = w->scales_by_outputs;
    const extent e = {w->experts, turned ? w->inputs : w->outputs, turned ? w->outputs : w->inputs};
    const int64_t bands = w->format == MK_FORMAT_FP8 ? count_bands(q->given.scales, e) : 0;
    bool in_halves = false;
    const int64_t to_second = bands ? check_tiles(call, q, e, bands, w, &in_halves)
                                    : check_groups(call, q, e, w, &in_halves);
    if (!in_halves || call->status) return;
    if (!second_half || turned || e.lines % 2) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected none in halves, which are for gates that are followed by their ups",
                q->given.global_scales ? q->names->global_scales : q->names->scales);
        return;
    }
    w->outputs /= 2;
    *second_half = *w;
    second_half->data = past(w->data, w->outputs * w->output_stride);
    second_half->scales.data = past(w->scales.data, to_second);
    second_half->global_scales = (float *)past(w->global_scales, sizeof(float));
}
