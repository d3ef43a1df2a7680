/* Any packed format for the tensor cores, from its header in src/formats alone. A warp decodes 64
 * weights of 16 lines at a time, as four left fragments, each weight rounded to the rows' type. */
#pragma once

#include <type_traits>

#include "cuda/product/formats/pairs.cuh"

enum { MK_WARP_LINES = 16, MK_WARP_STRIPS = 4, MK_WARP_WEIGHTS = MK_WARP_STRIPS * MK_STRIP };

/* Calls `work` with the format as a constant. */
template <typename Work> MK_DEVICE void mk_with_format(mk_format format, Work work) {
#define MK_FORMAT_CASE(name)                                                                       \
    case name:                                                                                     \
        return work(std::integral_constant<mk_format, name>{});
#define MK_FORMAT(name, ...) MK_FORMAT_CASE(name)
    switch (format) {
#include "formats/list.h"
    }
}

/* A lane has lines lane / 4 and the eighth after it. Past the last line, that one is repeated. */
MK_DEVICE int mk_own_line(const mk_weights &w, int first_line, int which) {
    return min(first_line + (int)threadIdx.x % 32 / MK_QUAD + 8 * which, mk_line_count(&w) - 1);
}

/* mk_decode_strip, in one instruction less for integer codes. That is exact, as a scale within a
 * block has few bits, but an infinite one gives NaN. */
template <mk_format FORMAT>
MK_DEVICE void mk_decode_for_product(mk_strip strip, mk_affine by, float (&weights)[MK_SHARE]) {
    const mk_values values = mk_strip_values(FORMAT, strip);
    if (!values.raised_by || mk_traits(FORMAT).scale_types || mk_has(FORMAT, MK_MINIMA))
        return mk_decode_strip(FORMAT, strip, by, weights);
#pragma unroll
    for (int j = 0; j < MK_SHARE; j++)
        weights[j] = fmaf(values.raised[j], by.scale, -values.raised_by * by.scale);
}

/* `strip_at(which, step)` is the step's strip in one of the lane's lines. The first begins at a
 * multiple of 32, and those from `left` weights on become zeros. The lanes of a quad each work out
 * a quarter of the scales. */
template <int TYPE, mk_format FORMAT, typename Strips>
MK_DEVICE void mk_decode_fragments(Strips strip_at, int left, uint4 (&fragments)[MK_WARP_STRIPS]) {
    const bool in_pairs = mk_traits(FORMAT).group >= 2 * MK_STRIP;
    const int lane = threadIdx.x % MK_QUAD, own_step = in_pairs ? lane & 2 : lane;
    mk_affine own[2] = {};
#pragma unroll
    for (int i = 0; i < 2 - in_pairs; i++) {
        own[i] = mk_strip_scale(FORMAT, strip_at(in_pairs ? lane % 2 : i, own_step));
        if (own_step * MK_STRIP >= left) own[i] = {};
    }
    mk_affine by[2] = {};
#pragma unroll
    for (int step = 0; step < MK_WARP_STRIPS; step++) {
        float weights[2][MK_SHARE];
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const mk_affine &from = own[in_pairs ? 0 : which];
            const auto fetch = [&](float value) {
                return __shfl_sync(MK_WARP, value, in_pairs ? step + which : step, MK_QUAD);
            };
            if (!in_pairs || step % 2 == 0)
                by[which] = {fetch(from.scale), mk_has(FORMAT, MK_MINIMA) ? fetch(from.minimum) : 0,
                             mk_has(FORMAT, MK_ZERO_POINTS) ? fetch(from.zero_point) : 0};
            mk_decode_for_product<FORMAT>(strip_at(which, step), by[which], weights[which]);
        }
        const auto pair = [&](int which, int j) {
            return mk_round_pair<TYPE>(weights[which][j], weights[which][j + 1]);
        };
        fragments[step] = {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)};
    }
}

/* The last strip stands in for those past a line's end. */
MK_DEVICE int mk_strip_within(const mk_weights &w, int first) {
    return min(first, (mk_line_length(&w) - 1) & -MK_STRIP);
}

/* Straight from the matrix, at any address. */
template <int TYPE, mk_format FORMAT>
MK_DEVICE void mk_decode_in_place(const mk_weights &w, int expert, int first_line, int first,
                                  uint4 (&fragments)[MK_WARP_STRIPS]) {
    const auto strip_at = [&](int which, int step) {
        return mk_strip_at(FORMAT, &w, expert, mk_own_line(w, first_line, which),
                           mk_strip_within(w, first + step * MK_STRIP));
    };
    mk_decode_fragments<TYPE, FORMAT>(strip_at, mk_line_length(&w) - first, fragments);
}
