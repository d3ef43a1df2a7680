/* Choosing which slots an expert over capacity keeps. */
#ifndef MK_MATH_CUTOFF_H
#define MK_MATH_CUTOFF_H

#include "math/scalar.h"

#include "math/functions.h"

/* Slots of higher priority stay: by weight, then earliest. */
MK_INLINE uint64_t mk_priority(const mk_matrix *weights, int32_t slot) {
    int32_t top_k = (int32_t)weights->cols;
    uint32_t rank = (uint32_t)mk_rank(mk_get_float(weights, slot / top_k, slot % top_k));
    return (uint64_t)(rank ^ 0x80000000U) << 32 | ~(uint32_t)slot;
}

/* A radix search, a byte at a time from the top, for the least priority that is kept. */
enum { MK_DIGITS = 256 };
typedef struct {
    uint64_t least;
    int32_t wanted; /* how many of the priorities that match `least` so far are kept; 0 when done */
    int32_t shift;  /* of the next byte */
} mk_cutoff;

/* The byte to count `priority` under in this round, or -1 if it is already decided. */
MK_INLINE int32_t mk_cutoff_digit(const mk_cutoff *cutoff, uint64_t priority) {
    uint64_t rest = (priority ^ cutoff->least) >> cutoff->shift;
    return rest < MK_DIGITS ? (int32_t)rest : -1;
}

MK_INLINE void mk_narrow_cutoff(mk_cutoff *cutoff, const int32_t *histogram) {
    int32_t digit = MK_DIGITS - 1;
    while (histogram[digit] < cutoff->wanted) cutoff->wanted -= histogram[digit--];
    cutoff->least |= (uint64_t)digit << cutoff->shift;
    cutoff->shift -= 8;
    if (histogram[digit] == cutoff->wanted) cutoff->wanted = 0;
}

#endif
