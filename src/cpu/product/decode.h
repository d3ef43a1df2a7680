/* One expert's weights as float32, in any format. Here a line is what is contiguous in memory: an
 * output's weights or an input's. It is decoded in steps, which begin at multiples of MK_STEP. */
#ifndef MK_CPU_PRODUCT_DECODE_H
#define MK_CPU_PRODUCT_DECODE_H

#include "cpu/kernels.h"

#if defined(MK_BUILD_AVX512)
#include "cpu/product/codes/avx512.h"
#elif defined(MK_BUILD_AVX2)
#include "cpu/product/codes/avx2.h"
#elif defined(MK_BUILD_NEON)
#include "cpu/product/codes/neon.h"
#else
#include "cpu/product/codes/portable.h"
#endif

enum { MK_STEP_VECTORS = MK_STEP / MK_LANES, MK_PAIR = 2 * MK_LANES };
_Static_assert(MK_STEP <= 2 * MK_LEAST_GROUP, "a step has at most two scales");

typedef struct {
    mk_format format;
    int32_t length, group_shift;
    bool crosses_scales; /* FP8 tiles whose rows of scales run across the lines */
    const char *codes;
    int64_t stride;
    mk_scales scales;
    const uint8_t *zero_points;
    int64_t zero_points_stride;
    float factor; /* that decoding leaves out, for the sums to be multiplied by */
} mk_lines;

MK_INLINE mk_lines mk_lines_of(const mk_weights *w, int32_t expert) {
    const mk_format_traits traits = mk_traits(w->format);
    return (mk_lines){.format = w->format,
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

MK_INLINE int64_t mk_code_bytes(mk_format format, int64_t count) {
    return (int64_t)((uint64_t)count * (uint64_t)mk_traits(format).bits / 8);
}

MK_INLINE const char *mk_codes_at(mk_format format, const mk_lines *l, int64_t line, int64_t at) {
    return l->codes + line * l->stride + mk_code_bytes(format, at);
}

MK_INLINE int32_t mk_group_shift(mk_format format, const mk_lines *l) {
    const int32_t length = mk_traits(format).block_length;
    return length ? __builtin_ctz((unsigned)length) : l->group_shift;
}

/* A load from these takes no vector instruction, where arithmetic would take several. */
extern const uint32_t mk_e8m0_bits[256];
extern const float mk_e4m3_values[256];

MK_INLINE float mk_scale_at(mk_format format, const mk_lines *l, int64_t line, int64_t at) {
    const int64_t group = at >> mk_group_shift(format, l);
    if (format == MK_FORMAT_FP8) {
        const int64_t band = (int64_t)((uint64_t)line / MK_BLOCK);
        return l->crosses_scales ? mk_get_scale(&l->scales, group, band)
                                 : mk_get_scale(&l->scales, band, group);
    }
    const char *row = l->scales.data + line * l->scales.row_stride;
    const mk_type type = l->scales.type;
    if (format == MK_FORMAT_NVFP4) return mk_e4m3_values[(uint8_t)row[group]];
    if (format != MK_FORMAT_MXFP4) {
        if (type == MK_BF16) return mk_load_float(MK_BF16, row, group);
        if (type == MK_F32) return mk_load_float(MK_F32, row, group);
        if (type == MK_F16) return mk_load_float(MK_F16, row, group);
    }
    return mk_from_bits(mk_e8m0_bits[(uint8_t)row[group]]);
}

MK_INLINE int32_t mk_zero_point_at(const mk_lines *l, int64_t line, int64_t at) {
    if (!l->zero_points) return MK_INT4_ZERO;
    return l->zero_points[line * l->zero_points_stride + (at >> l->group_shift)];
}

/* Of a step's first and second MK_LEAST_GROUP weights. */
typedef struct {
    vf scales[2];
    vi zero_points[2];
} mk_step_scales;

MK_INLINE bool mk_begins_group(mk_format format, const mk_lines *l, int64_t at) {
    const int32_t length = mk_traits(format).block_length;
    if (!mk_traits(format).scale_types) return false;
    return (length && length <= MK_STEP) || !(at & ((1 << mk_group_shift(format, l)) - 1));
}

/* They hold until the next step that begins a group. */
MK_INLINE void mk_read_scales(mk_format format, const mk_lines *l, int64_t line, int64_t at,
                              bool is_whole, mk_step_scales *s) {
    if (!mk_traits(format).scale_types) return;
    const int64_t later = at + MK_LEAST_GROUP;
    const bool has_two = MK_STEP > 1 << mk_group_shift(format, l) && MK_STEP > MK_LEAST_GROUP &&
                         (is_whole || later < l->length);
    s->scales[0] = s->scales[1] = vf_set(mk_scale_at(format, l, line, at));
    if (format == MK_FORMAT_INT4)
        s->zero_points[0] = s->zero_points[1] = vi_set(mk_zero_point_at(l, line, at));
    if (!has_two) return;
    s->scales[1] = vf_set(mk_scale_at(format, l, line, later));
    if (format == MK_FORMAT_INT4) s->zero_points[1] = vi_set(mk_zero_point_at(l, line, later));
#if MK_LANES == MK_LEAST_GROUP
    /* The step is one pair, so its groups are the halves of each vector. */
    const vi is_later = {0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
    s->scales[0] = vf_select(is_later, s->scales[1], s->scales[0]);
    if (format == MK_FORMAT_INT4)
        s->zero_points[0] = vi_select(is_later, s->zero_points[1], s->zero_points[0]);
#endif
}

MK_INLINE void mk_decode_step(mk_format format, const char *codes, const mk_step_scales *s,
                              vf step[MK_STEP_VECTORS]) {
    if (format == MK_FORMAT_FP8 || format == MK_FORMAT_FP8_GROUPS) vf_decode_e4m3(codes, step);
    if (format == MK_FORMAT_MXFP4 || format == MK_FORMAT_NVFP4) vf_decode_e2m1(codes, step);
    MK_UNROLL for (int v = 0; v < MK_STEP_VECTORS; v += 2) {
        const int group = v * MK_LANES / MK_LEAST_GROUP;
        if (format == MK_FORMAT_F32 || format == MK_FORMAT_F16 || format == MK_FORMAT_BF16) {
            vf_load_pair(mk_traits(format).code, codes, v * MK_LANES, step + v);
            continue;
        }
        if (format == MK_FORMAT_INT4) {
            const vu bytes = vu_load_u8(codes + v / 2 * MK_LANES);
            step[v] = vf_from_ints((vi)(bytes & 15) - s->zero_points[group]);
            step[v + 1] = vf_from_ints((vi)(bytes >> 4) - s->zero_points[group]);
        }
        step[v] *= s->scales[group];
        step[v + 1] *= s->scales[group];
    }
}

/* Some weights of some lines. */
typedef struct {
    int64_t first_line, lines, first, count;
} mk_patch;

/* Writes whole steps, with `stride` vectors from line to line. Past a line's end, codes are 0. */
void MK_SIMD(mk_decode)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride);

/* Rows as float32 in whole steps, filled up with zeros, and if wanted as even and odd inputs. */
void MK_SIMD(mk_widen_rows)(mk_type type, const char *const *rows, int32_t count, int64_t inputs,
                            bool splits_pairs, char *packed);

/* Turns sums in a step's order into a row of results. `skipped` sums come before the first. */
void MK_SIMD(mk_finish_sums)(const mk_lines *l, float *sums, int64_t skipped, int64_t count);

/* Into L2. The address may be past the end of the weights. */
MK_INLINE void mk_prefetch(const char *address, int64_t ahead) {
    __builtin_prefetch((const char *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

#endif
