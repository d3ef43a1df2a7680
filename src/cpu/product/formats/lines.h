/* What decoders work on. A line is what is contiguous in memory: an output's weights or an input's.
 * It is decoded in steps, which begin at multiples of MK_STEP. */
#ifndef MK_CPU_PRODUCT_FORMATS_LINES_H
#define MK_CPU_PRODUCT_FORMATS_LINES_H

#include "formats/formats.h"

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
_Static_assert(MK_STEP % MK_PAIR == 0, "a step is whole pairs of vectors");
_Static_assert(MK_STEP <= 2 * MK_LEAST_GROUP, "a step has at most two scales");

/* How kernels over bfloat16 get their operands. The first suits any format. */
typedef enum { MK_FROM_FLOAT32, MK_AS_STORED, MK_FROM_E4M3, MK_FROM_NIBBLES } mk_bf16_source;

/* One expert's matrix. */
typedef struct {
    const mk_weights *weights;
    mk_format format;
    mk_bf16_source to_bf16;
    int32_t expert, length, group_shift;
    bool knows_plain_zero; /* mk_read_scales need not fill in zero points where there are none */
    const char *codes;
    int64_t stride, longest_block_bytes;
    int64_t ahead; /* bytes from what the shared loop decodes to what it fetches */
    mk_scales scales;
    const uint8_t *zero_points;
    float factor; /* that decoding leaves out, for the sums to be multiplied by */
} mk_lines;

/* Some weights of some lines. */
typedef struct {
    int64_t first_line, lines, first, count;
} mk_patch;

/* Within a block, as if its bytes were shared evenly. */
MK_INLINE int64_t mk_bytes_in(const mk_lines *l, int64_t count) {
    return (int64_t)((uint64_t)(count * l->longest_block_bytes) / MK_LONGEST_BLOCK);
}

/* From here on, `format` is a constant that repeats the lines', and has a decoder. */

MK_INLINE int64_t mk_bytes_of_codes(mk_format format, int64_t count) {
    const int32_t bits = mk_code_bits(format);
    return bits == 4 ? count >> 1 : count * (bits / 8);
}

MK_INLINE const char *mk_codes_at(mk_format format, const mk_lines *l, int64_t line, int64_t at) {
    return l->codes + line * l->stride + mk_bytes_of_codes(format, at);
}

MK_INLINE int32_t mk_group_shift(mk_format format, const mk_lines *l) {
    const int32_t length = mk_traits(format).group;
    return length ? __builtin_ctz((unsigned)length) : l->group_shift;
}

/* The scales of a line of a patch, from that of its first weight on. */
enum { MK_MOST_GROUPS = 256, MK_LONGEST_PATCH = MK_MOST_GROUPS * MK_LEAST_GROUP };
typedef struct {
    float scales[MK_MOST_GROUPS + MK_LANES], zero_points[MK_MOST_GROUPS + MK_LANES];
} mk_line_scales;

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

// The analyser cannot see that all groups were read. NOLINTBEGIN(clang-analyzer-core*)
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
// NOLINTEND(clang-analyzer-core*)

typedef struct {
    const char *codes;
    const mk_line_scales *line;
    mk_step_groups groups;
} mk_step;

/* A format uses one member at most. */
typedef struct {
    mk_e4m3_part e4m3[2];
    mk_e2m1_part e2m1[2];
    vf weights[MK_STEP_VECTORS];
} mk_unpacked;

/* 4-bit codes for the kernels that look them up. Integer products need weights that are not
 * negative: `raised` is each value over `unit`, plus `offset`; or null if that is the code. */
typedef struct {
    float values[16], zero_point; /* the latter holds where none is stored */
    const uint8_t *raised;
    int32_t offset;
    float unit;
} mk_nibble_table;

#endif
