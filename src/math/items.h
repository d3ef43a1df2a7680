/* One item's worth of the operations too small for SIMD, the same code on every back end. */
#ifndef MK_MATH_ITEMS_H
#define MK_MATH_ITEMS_H

#include "math/element.h"

MK_INLINE double mk_get_double(const mk_matrix *m, int64_t row, int64_t col) {
    return m->type == MK_F64 ? ((const double *)mk_row(m, row))[col] : mk_get_float(m, row, col);
}

MK_INLINE void mk_route_randomly(const mk_matrix *ids, const mk_matrix *weights,
                                 const mk_matrix *draws, const mk_matrix *kept_ids, int64_t token) {
    bool drop = 2 * mk_get_double(weights, token, 1) < mk_get_double(draws, 0, token);
    mk_set_int(kept_ids, token, 0, mk_get_int(ids, token, 0));
    const int64_t second = mk_get_int(ids, token, 1);
    mk_set_int(kept_ids, token, 1, drop ? mk_min(second, -1) : second); /* a bad id stays bad */
}

/* The bits that a GPU sets in the counts of a sequence with an id out of range. In an int32 sum
 * over ranks, the sign bits of an even number cancel; the smaller marks then still add up below 0.
 */
MK_INLINE int32_t mk_spoiling_bits(int32_t expert) { return expert % 2 ? -(1 << 21) : INT32_MIN; }

MK_INLINE bool mk_is_spoiled(int64_t count) { return count < -(1 << 20); }

MK_INLINE void mk_share_expert(const mk_matrix *counts, const mk_matrix *capacities,
                               const mk_matrix *granted, int64_t expert) {
    int64_t left = mk_max(mk_get_int(capacities, 0, expert), 0);
    for (int64_t worker = 0; worker < counts->rows; worker++) {
        const int64_t count = mk_get_int(counts, worker, expert),
                      grant = mk_min(mk_max(count, 0), left);
        mk_set_int(granted, worker, expert, mk_is_spoiled(count) ? count : grant);
        left -= grant;
    }
}

/* `total` is the sum of all counts, unsigned so that absurd counts wrap instead of overflowing. */
MK_INLINE float mk_nudged_bias(float bias, float rate, int64_t count, uint64_t total,
                               int64_t experts) {
    int64_t shortfall = (int64_t)(total - (uint64_t)count * (uint64_t)experts);
    if (shortfall == 0) return bias;
    return shortfall > 0 ? bias + rate : bias - rate;
}

/* The expert whose live rows include `row`, or -1. */
MK_INLINE int32_t mk_expert_of_row(const int32_t *counts, const int32_t *offsets, int32_t experts,
                                   int64_t row) {
    int32_t low = 0, high = experts;
    while (high - low > 1) {
        int32_t middle = (low + high) / 2;
        if (offsets[middle] <= row) {
            low = middle;
        } else {
            high = middle;
        }
    }
    return row - offsets[low] < counts[low] ? low : -1;
}

#endif
