/* A line of bytes for each lane, at an even stride. */
#ifndef MK_CPU_PRODUCT_BYTES_LINES_H
#define MK_CPU_PRODUCT_BYTES_LINES_H

#include "cpu/simd.h"

/* The compiler then knows nothing of the value. */
#define MK_OPAQUE(integer) __asm__("" : "+r"(integer))

enum { MK_FOURS = MK_LANES / 4 };

/* Every address is one of these pointers, an offset that x86 can scale, and a constant. */
typedef struct {
    const char *fours[MK_FOURS];
    int64_t stride, three_strides;
} mk_lane_lines;

MK_INLINE mk_lane_lines mk_lane_lines_at(const char *first, int64_t stride) {
    mk_lane_lines l = {.stride = stride, .three_strides = 3 * stride};
    MK_UNROLL for (int q = 0; q < MK_FOURS; q++) l.fours[q] = first + 4 * q * stride;
    return l;
}

/* Also hides how the addresses came about. GCC would keep each multiple of the stride in a
 * register, and the rest in vectors. */
MK_INLINE void mk_move_along(mk_lane_lines *l, int64_t bytes) {
    MK_UNROLL for (int q = 0; q < MK_FOURS; q++) {
        const char *moved = l->fours[q] + bytes;
        MK_OPAQUE(moved);
        l->fours[q] = moved;
    }
    MK_OPAQUE(l->stride);
    MK_OPAQUE(l->three_strides);
}

MK_INLINE const void *mk_in_line(const mk_lane_lines *l, int line, int at) {
    return l->fours[line / 4] + (line % 4 == 3 ? l->three_strides : line % 4 * l->stride) + at;
}

#endif
