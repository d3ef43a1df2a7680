/* One expert's weights as float32, in any format. Here a line is what is contiguous in memory: an
 * output's weights or an input's. It is decoded in steps, which begin at multiples of MK_STEP. */
#ifndef MK_CPU_PRODUCT_DECODE_H
#define MK_CPU_PRODUCT_DECODE_H

#include "cpu/kernels.h"
#include "cpu/product/fetch.h"

#if defined(MK_BUILD_AVX512)
#include "cpu/product/codes/avx512.h"
#elif defined(MK_BUILD_AVX2)
#include "cpu/product/codes/avx2.h"
#elif defined(MK_BUILD_NEON)
#include "cpu/product/codes/neon.h"
#else
#include "cpu/product/codes/portable.h"
#endif

#if !defined(MK_BUILD_AVX512) && !defined(MK_BUILD_AVX2)
/* Here nothing is saved by leaving NaN to the caller, as codes/x86.h does. */
typedef struct {
    char unused;
} mk_e4m3_watch;

MK_INLINE void mk_unpack_finite_e4m3(const char *codes, mk_e4m3_part parts[2], mk_e4m3_watch *w) {
    (void)w;
    mk_unpack_e4m3(codes, parts);
}

MK_INLINE bool mk_saw_nan(const mk_e4m3_watch *w) {
    (void)w;
    return false;
}
#endif

enum { MK_STEP_VECTORS = MK_STEP / MK_LANES, MK_PAIR = 2 * MK_LANES };
_Static_assert(MK_STEP <= 2 * MK_LEAST_GROUP, "a step has at most two scales");

/* The formats with decoders here. The others are decoded a strip at a time. */
#define MK_FORMATS(X)                                                                              \
    X(MK_FORMAT_F32)                                                                               \
    X(MK_FORMAT_F16)                                                                               \
    X(MK_FORMAT_BF16)                                                                              \
    X(MK_FORMAT_FP8) X(MK_FORMAT_FP8_GROUPS) X(MK_FORMAT_MXFP4) X(MK_FORMAT_NVFP4)                 \
        X(MK_FORMAT_INT4)

MK_INLINE bool mk_has_decoder(mk_format format) {
#define MK_IS(name) || format == (name)
    return false MK_FORMATS(MK_IS);
}

typedef struct {
    const mk_weights *weights;
    int32_t expert;
    mk_format format;
    int32_t length, group_shift;
    bool crosses_scales;   /* FP8 tiles whose rows of scales run across the lines */
    bool knows_plain_zero; /* mk_read_scales need not fill in zero points where there are none */
    const char *codes;
    int64_t stride;
    mk_scales scales;
    const uint8_t *zero_points;
    int64_t zero_points_stride;
    float factor; /* that decoding leaves out, for the sums to be multiplied by */
} mk_lines;

MK_INLINE mk_lines mk_lines_of(const mk_weights *w, int32_t expert) {
    const mk_format_traits traits = mk_traits(w->format);
    return (mk_lines){.weights = w,
                      .expert = expert,
                      .format = w->format,
                      .length = w->by_outputs ? w->outputs : w->inputs,
                      .group_shift = w->group_shift,
                      .crosses_scales = w->by_outputs != w->scales_by_outputs,
                      .codes = w->data + expert * w->expert_stride,
                      .stride = w->by_outputs ? w->input_stride : w->output_stride,
                      .scales = traits.scale_types ? mk_scales_of_line(w->format, w, expert, 0)
                                                   : w->scales,
                      .zero_points = mk_zero_points_of_line(w, expert, 0),
                      .zero_points_stride = w->zero_points.line_stride,
                      .factor = traits.code == MK_E4M3 ? 256 : mk_global_scale(w, expert)};
}

/* From here on, `format` repeats that of the lines, so that callers can make it a constant. */

/* Whether steps come as even and odd weights. Bfloat16 widens into those for free. */
MK_INLINE bool mk_splits_pairs(mk_format format) {
    return format != MK_FORMAT_F32 && format != MK_FORMAT_F16;
}

MK_INLINE const char *mk_codes_at(mk_format format, const mk_lines *l, int64_t line, int64_t at) {
    return l->codes + line * l->stride + mk_code_bytes(format, at);
}

MK_INLINE int32_t mk_group_shift(mk_format format, const mk_lines *l) {
    const int32_t length = mk_traits(format).group;
    return length ? __builtin_ctz((unsigned)length) : l->group_shift;
}

/* Some weights of some lines. */
typedef struct {
    int64_t first_line, lines, first, count;
} mk_patch;

/* How many cache lines some weights of a line can touch. */
MK_INLINE int64_t mk_cache_lines(const mk_lines *l, int64_t first, int64_t count) {
    const bool is_aligned =
        ((uintptr_t)mk_codes_at(l->format, l, 0, first) | (uintptr_t)l->stride) % 64 == 0;
    return mk_ceil_div(mk_code_bytes(l->format, count) + (is_aligned ? 0 : 63), 64);
}

/* For the window below this one. After the last of `all_lines` comes the next panel's first, which
 * for whole lines is the next expert's. */
MK_INLINE mk_fetcher mk_fetcher_after(const mk_lines *l, const mk_patch *window,
                                      int64_t all_lines) {
    const int64_t below = window->first_line + window->lines;
    const int64_t offset =
        below < all_lines || window->count >= l->length
            ? mk_min(below, all_lines) * l->stride + mk_code_bytes(l->format, window->first)
            : mk_code_bytes(l->format, window->first + window->count);
    return mk_fetcher_of_window(l->codes, offset, mk_cache_lines(l, window->first, window->count),
                                l->stride);
}

/* The scales of a line of a patch, from that of its first weight on. */
enum { MK_MOST_GROUPS = 256, MK_LONGEST_PATCH = MK_MOST_GROUPS * MK_LEAST_GROUP };
typedef struct {
    float scales[MK_MOST_GROUPS + MK_LANES], zero_points[MK_MOST_GROUPS + MK_LANES];
} mk_line_scales;

/* Fills one element of `target` for each line, or nothing if the format has no scales. */
void MK_SIMD(mk_read_scales)(const mk_lines *l, const mk_patch *patch, mk_line_scales *target);

/* In a walk from line `start` on, whether the `count` lines before these had the same scales, as
 * most do in a tile of FP8. */
MK_INLINE bool mk_repeats_scales(const mk_lines *l, int64_t start, int64_t first_line, int count) {
    return l->format == MK_FORMAT_FP8 && l->length <= MK_LONGEST_PATCH && first_line > start &&
           (first_line - count) / MK_BLOCK == (first_line + count - 1) / MK_BLOCK;
}

/* Where a line's scales have the groups of a step's first and second MK_LEAST_GROUP weights. */
typedef struct {
    int64_t of_half[2];
} mk_step_groups;

MK_INLINE mk_step_groups mk_groups_at(mk_format format, const mk_lines *l, int64_t first,
                                      int64_t at) {
    const int32_t shift = mk_group_shift(format, l);
    const int64_t early = (at >> shift) - (first >> shift);
    const bool has_two = 1 << shift < MK_STEP && MK_STEP > MK_LEAST_GROUP;
    return (mk_step_groups){{early, early + has_two}};
}

MK_INLINE vf vf_of_groups(const float *values, mk_step_groups groups, int v) {
#if MK_LANES == 16
    /* The step is one pair, so its groups are the halves of each vector. */
    const vi is_later = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
    const vf early = vf_set(values[groups.of_half[0]]);
    (void)v;
    if (groups.of_half[1] == groups.of_half[0]) return early;
    return vf_select(is_later, vf_set(values[groups.of_half[1]]), early);
#else
    return vf_set(values[groups.of_half[v / 2 * MK_PAIR / MK_LEAST_GROUP]]);
#endif
}

/* An unpacked step. A format uses one member at most. */
typedef struct {
    mk_e4m3_part e4m3[2];
    mk_e2m1_part e2m1[2];
    vf int4[MK_STEP_VECTORS];
} mk_step;

MK_INLINE bool mk_is_e4m3(mk_format format) {
    return format == MK_FORMAT_FP8 || format == MK_FORMAT_FP8_GROUPS;
}

/* Then a scale costs least on the sums over MK_BLOCK inputs. */
MK_INLINE bool mk_has_long_fp8_groups(const mk_weights *w) {
    return mk_is_e4m3(w->format) && !w->by_outputs && 1 << w->group_shift >= MK_BLOCK;
}

MK_INLINE void mk_decode_int4(const char *codes, const mk_line_scales *line, mk_step_groups groups,
                              vf weights[MK_STEP_VECTORS]) {
#if MK_LANES == 16
    const int64_t group = groups.of_half[0];
    if (groups.of_half[1] == group) {
        const vf values = (vf_int4_values() - line->zero_points[group]) * line->scales[group];
        mk_look_up_nibbles(codes, values, weights);
        return;
    }
#endif
    MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v++) {
        const vu bytes = vu_load_u8(codes + v / 2 * MK_LANES);
        const vf value = vf_from_ints((vi)(v % 2 ? bytes >> 4 : bytes & 15));
        weights[v] = (value - vf_of_groups(line->zero_points, groups, v)) *
                     vf_of_groups(line->scales, groups, v);
    }
}

MK_INLINE void mk_unpack_step(mk_format format, const char *codes, const mk_line_scales *line,
                              mk_step_groups groups, mk_step *step) {
    if (mk_is_e4m3(format)) mk_unpack_e4m3(codes, step->e4m3);
    if (format == MK_FORMAT_MXFP4)
        mk_unpack_e2m1(codes, line->scales[groups.of_half[0]], step->e2m1);
    if (format == MK_FORMAT_NVFP4) mk_unpack_e2m1(codes, 1, step->e2m1);
    if (format == MK_FORMAT_INT4) mk_decode_int4(codes, line, groups, step->int4);
}

/* Vector v of the step that was unpacked from these codes. */
MK_INLINE vf vf_decode(mk_format format, const char *codes, const mk_step *step,
                       const mk_line_scales *line, mk_step_groups groups, int v) {
    if (format == MK_FORMAT_MXFP4) return vf_from_e2m1(step->e2m1, v);
    if (format == MK_FORMAT_INT4) return step->int4[v];
    vf value;
    if (mk_is_e4m3(format)) {
        value = vf_from_e4m3(step->e4m3, v);
    } else if (format == MK_FORMAT_NVFP4) {
        value = vf_from_e2m1(step->e2m1, v);
    } else {
        vf pair[2];
        vf_load_pair(mk_traits(format).code, codes, v / 2 * MK_PAIR, pair);
        return pair[v % 2];
    }
    return value * vf_of_groups(line->scales, groups, v);
}

/* Writes whole steps, with `stride` vectors from line to line. Past a line's end, codes are 0. A
 * patch is at most MK_LONGEST_PATCH long. */
void MK_SIMD(mk_decode)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride);

/* Rows as float32 in whole steps, filled up with zeros, and if wanted as even and odd inputs. */
void MK_SIMD(mk_widen_rows)(mk_type type, const char *const *rows, int32_t count, int64_t inputs,
                            bool splits_pairs, char *packed);

/* Turns sums in a step's order into a row of results. `skipped` sums come before the first. */
void MK_SIMD(mk_finish_sums)(const mk_lines *l, float *sums, int64_t skipped, int64_t count);

#endif
