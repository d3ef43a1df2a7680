/* The vocabulary that formats are decoded in. A strip is 16 neighbouring weights of a line, which
 * have one scale. A CPU thread decodes all of them. On a GPU four lanes share them, each with the
 * four that tensor cores expect of it. */
#ifndef MK_FORMATS_STRIP_H
#define MK_FORMATS_STRIP_H

#include "formats/matrix.h"
#include "math/small_floats.h"

enum { MK_STRIP = 16 };

typedef struct {
    const uint8_t *block; /* where the matrix has it, or a copy */
    int32_t index;        /* of the strip in the block */
    int32_t readable;     /* bytes from `block` on; fewer than a strip's only at a ragged edge */
    int32_t alignment;    /* what `block`'s address is known to be a multiple of */
    int32_t quarter; /* 0, or for a GPU lane that has the whole strip, which of 1 to 4 to decode */
    /* For scales that lie apart. */
    const mk_weights *w;
    int32_t expert, line, first;
} mk_strip;

/* weight = (value - zero_point) * scale - minimum. With a minimum the product must be exact, so
 * that it does not matter whether a back end fuses it. */
typedef struct {
    float scale, minimum, zero_point;
} mk_affine;

MK_INLINE mk_affine mk_affine_of(float scale, float minimum, float zero_point) {
    const mk_affine affine = {scale, minimum, zero_point};
    return affine;
}

MK_INLINE mk_affine mk_scaled_by(float scale) { return mk_affine_of(scale, 0, 0); }

MK_INLINE uint32_t mk_byte_at(mk_strip s, int32_t at) { return s.block[at]; }

MK_INLINE uint32_t mk_two_bytes_at(mk_strip s, int32_t at) {
    return s.alignment > 1 && at % 2 == 0 ? *(const uint16_t *)(s.block + at)
                                          : s.block[at] | (uint32_t)s.block[at + 1] << 8;
}

MK_INLINE float mk_f16_at(mk_strip s, int32_t at) {
    return mk_from_f16((uint16_t)mk_two_bytes_at(s, at));
}

/* The strip's entry in scales of any float type or UE8M0, with a row for each line. */
MK_INLINE float mk_scale_of_group(mk_strip s) {
    const mk_scales row = mk_scale_row_of(s.w, s.expert, s.line);
    return mk_scale_in_row(&row, s.first >> s.w->group_shift);
}

/* Each back end's half has these. mk_codes holds a byte for each weight, and takes | and <<.
 *
 *     MK_SHARE, mk_place_in_strip(j)   how many weights a thread has, and which
 *     mk_bytes_at(s, at)               16 bytes, one for each weight
 *     mk_field_at(s, at, shift, bits)  those bits of each
 *     mk_flags_at(s, at)               16 bits, one for each weight
 *     mk_nibbles_at(s, at)             8 bytes, with an even weight in each low nibble
 *     mk_look_up(codes, table)         each code's entry of 16
 *
 * These give mk_values, whose `of` times `unit` are the values:
 *
 *     mk_as_unsigned(codes)            for scales below 2^100, as `unit` may be 2^24
 *     mk_as_centred(codes, zero)       each less `zero`
 *     mk_field_values(s, at, shift, bits)   a field as unsigned
 *     mk_as_signed(codes), mk_as_e4m3(codes), mk_as_e2m1(codes)
 */
typedef struct {
    int8_t entries[16];
} mk_code_table;

#ifdef __CUDACC__
#include "formats/strip_gpu.cuh"
#else
#include "formats/strip_cpu.h"
#endif

/* Of 16 bytes whose low nibbles are an even strip's codes, and whose high ones are the next's. */
MK_KERNEL_INLINE mk_codes mk_half_bytes_at(mk_strip s, int32_t at) {
    return mk_field_at(s, at, s.index % 2 * 4, 4);
}

#endif
