/* One expert's weights as float32, in any format. */
#ifndef MK_CPU_PRODUCT_DECODE_H
#define MK_CPU_PRODUCT_DECODE_H

#include "cpu/kernels.h"
#include "cpu/product/formats/list.h"

MK_INLINE mk_lines mk_lines_of(const mk_weights *w, int32_t expert) {
    const mk_decoder decoder = MK_DECODER[w->format];
    return (mk_lines){.weights = w,
                      .format = w->format,
                      .to_bf16 = decoder.to_bf16,
                      .expert = expert,
                      .length = mk_line_length(w),
                      .group_shift = w->group_shift,
                      .codes = mk_line_of(w, expert, 0),
                      .stride = mk_line_stride(w),
                      .longest_block_bytes = mk_code_bytes(w->format, MK_LONGEST_BLOCK),
                      .scales = w->scales.data ? mk_scale_row_of(w, expert, 0) : w->scales,
                      .zero_points = mk_zero_points_of_line(w, expert, 0),
                      .factor =
                          (decoder.unit ? (float)decoder.unit : 1) * mk_global_scale(w, expert)};
}

/* How many cache lines some weights of a line can touch. */
MK_INLINE int64_t mk_cache_lines(const mk_lines *l, int64_t first, int64_t count) {
    const bool is_aligned =
        ((uintptr_t)(l->codes + mk_bytes_in(l, first)) | (uintptr_t)l->stride) % 64 == 0;
    return mk_ceil_div(mk_bytes_in(l, count) + (is_aligned ? 0 : 63), 64);
}

/* For the window below this one. After the last of `all_lines` comes the next panel's first, which
 * for whole lines is the next expert's. */
MK_INLINE mk_fetcher mk_fetcher_after(const mk_lines *l, const mk_patch *window,
                                      int64_t all_lines) {
    const int64_t below = window->first_line + window->lines;
    const int64_t offset =
        below < all_lines || window->count >= l->length
            ? mk_min(below, all_lines) * l->stride + mk_bytes_in(l, window->first)
            : mk_bytes_in(l, window->first + window->count);
    return mk_fetcher_of_window(l->codes, offset, mk_cache_lines(l, window->first, window->count),
                                l->stride);
}

/* Fills one element of `target` for each line, or nothing for floats and the shared loop. */
void MK_SIMD(mk_read_scales)(const mk_lines *l, const mk_patch *patch, mk_line_scales *target);

/* Writes whole steps, with `stride` vectors from line to line. Past a line's end, codes are 0. A
 * patch is at most MK_LONGEST_PATCH long. */
void MK_SIMD(mk_decode)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride);
void MK_SIMD(mk_decode_shared)(const mk_lines *l, mk_patch patch, vf *target, int64_t stride);

/* Rows as float32 in whole steps, filled up with zeros, and if wanted as even and odd inputs. */
void MK_SIMD(mk_widen_rows)(mk_type type, const char *const *rows, int32_t count, int64_t inputs,
                            bool splits_pairs, char *packed);

/* Turns sums in a step's order into a row of results. `skipped` sums come before the first. */
void MK_SIMD(mk_finish_sums)(const mk_lines *l, float *sums, int64_t skipped, int64_t count);

#endif
