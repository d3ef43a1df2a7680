/* The weight formats, by number. Everything here is made from the rows of list.h, and folds away
 * where `format`, which repeats the weights' own, is a constant. */
#ifndef MK_FORMATS_FORMATS_H
#define MK_FORMATS_FORMATS_H

#include "moekit/weights.h"

#define MK_FORMAT(...)
#include "formats/list.h"

enum {
    MK_FORMAT_F32,
    MK_FORMAT_F16,
    MK_FORMAT_BF16,
#define MK_FORMAT(name, ...) name,
#include "formats/list.h"
    MK_FORMAT_COUNT
};

#define MK_FLOAT_TYPES (1U << MK_F32 | 1U << MK_F16 | 1U << MK_BF16)
#define MK_E4M3_TYPES (1U << MK_U8 | 1U << MK_E4M3)
#define MK_E8M0_TYPES (1U << MK_U8 | 1U << MK_E8M0)
#define MK_FP8_SCALE_TYPES (1U << MK_F32 | MK_E8M0_TYPES | 1U << MK_I32)

enum {
    MK_MINIMA = 1,        /* mk_affine has them */
    MK_ZERO_POINTS = 2,   /* likewise, and a tensor of them may be given */
    MK_TILES = 4,         /* a scale covers as many lines as weights of each */
    MK_MATRIX_SCALES = 8, /* one scale may cover a whole matrix */
    MK_ENCODES = 16
};

/* No block is longer, and all divide this. */
enum { MK_LONGEST_BLOCK = 256 };

/* What a format's tensors are checked against. A line is a whole number of blocks. */
typedef struct {
    const char *name;
    int32_t number; /* as moekit_quantization has it; tiles and groups may share one */
    mk_type code;
    int32_t block_weights, block_bytes;
    int32_t group; /* the weights of a line that share a scale; 0 if the scales' shape tells */
    unsigned scale_types; /* of a tensor of scales; none if the blocks hold their own */
    unsigned features;
    float global_range; /* if it may have a global scale: the largest weight, in units of that */
} mk_format_traits;

/* Floats are their own values. */
MK_INLINE bool mk_is_packed(mk_format format) { return format > MK_FORMAT_BF16; }

#ifdef __cplusplus
/* Not an array, so that device code can read it. */
MK_INLINE mk_format_traits mk_traits(mk_format format) {
    const mk_type type = format == MK_FORMAT_BF16  ? MK_BF16
                         : format == MK_FORMAT_F16 ? MK_F16
                                                   : MK_F32;
    mk_format_traits traits = {
        .name = "float", .code = type, .block_weights = 1, .block_bytes = (int32_t)mk_size(type)};
#define MK_FORMAT(name, scale, values, encode, ...)                                                \
    if (format == (name)) {                                                                        \
        const mk_format_traits row = {__VA_ARGS__};                                                \
        traits = row;                                                                              \
    }
#include "formats/list.h"
    return traits;
}
#else
/* That function, inlined all through the CPU's kernels, would swell builds that optimise little. */
static const mk_format_traits MK_TRAITS[] = {
    {.name = "float", .code = MK_F32, .block_weights = 1, .block_bytes = 4},
    {.name = "float", .code = MK_F16, .block_weights = 1, .block_bytes = 2},
    {.name = "float", .code = MK_BF16, .block_weights = 1, .block_bytes = 2},
#define MK_FORMAT(name, scale, values, encode, ...) {__VA_ARGS__},
#include "formats/list.h"
    [MK_FORMAT_COUNT] = {.name = "unknown", .block_weights = 1, .block_bytes = 1}};
#define mk_traits(format) (MK_TRAITS[format])
#endif

MK_INLINE bool mk_has(mk_format format, unsigned feature) {
    return mk_traits(format).features & feature;
}

/* Of whole blocks. */
MK_INLINE int64_t mk_code_bytes(mk_format format, int64_t weights) {
    return (int64_t)((uint64_t)weights / (uint32_t)mk_traits(format).block_weights) *
           mk_traits(format).block_bytes;
}

/* 0 if the blocks hold more than codes. */
MK_INLINE int32_t mk_code_bits(mk_format format) {
    return mk_is_packed(format) && !mk_traits(format).scale_types
               ? 0
               : 8 * mk_traits(format).block_bytes / mk_traits(format).block_weights;
}

/* The scales of one line, as row 0. */
MK_INLINE mk_scales mk_scales_of_line(mk_format format, const mk_weights *w, int64_t expert,
                                      int32_t line) {
    return mk_scale_row_of(w, expert, mk_has(format, MK_TILES) ? line / MK_BLOCK : line);
}

/* The strip that begins at weight `first` of a line, in the matrix's own memory. */
MK_INLINE mk_strip mk_strip_at(mk_format format, const mk_weights *w, int32_t expert, int32_t line,
                               int32_t first) {
    const uint32_t block_weights = (uint32_t)mk_traits(format).block_weights;
    const mk_strip strip = {
        (const uint8_t *)mk_line_of(w, expert, line) + mk_code_bytes(format, first),
        (int32_t)((uint32_t)first % block_weights / MK_STRIP),
        block_weights == 1 ? (int32_t)mk_code_bytes(format, mk_line_length(w) - first) : INT32_MAX,
        1,
        0,
        w,
        expert,
        line,
        first};
    return strip;
}

/* These are for packed formats. */
MK_INLINE mk_affine mk_strip_scale(mk_format format, mk_strip strip) {
#define MK_FORMAT(name, scale, ...)                                                                \
    if (format == (name)) return scale(strip);
#include "formats/list.h"
    return mk_scaled_by(NAN);
}

MK_KERNEL_INLINE mk_values mk_strip_values(mk_format format, mk_strip strip) {
#define MK_FORMAT(name, scale, values, ...)                                                        \
    if (format == (name)) return values(strip);
#include "formats/list.h"
    const mk_values none = {.of = {0}, .unit = NAN};
    return none;
}

/* A thread's share of the strip's weights, without the global scale. */
MK_KERNEL_INLINE void mk_decode_strip(mk_format format, mk_strip strip, mk_affine by,
                                      float weights[MK_SHARE]) {
    const mk_values values = mk_strip_values(format, strip);
    const float scale = by.scale * values.unit;
    for (int j = 0; j < MK_SHARE; j++) {
        const float value =
            mk_has(format, MK_ZERO_POINTS) ? values.of[j] - by.zero_point : values.of[j];
#ifdef __CUDA_ARCH__
        weights[j] = mk_has(format, MK_MINIMA) ? fmaf(value, scale, -by.minimum) : value * scale;
#else
        weights[j] = mk_has(format, MK_MINIMA) ? value * scale - by.minimum : value * scale;
#endif
    }
}

/* The same from the matrix's own memory, for any packed format at run time. */
MK_KERNEL_INLINE void mk_decode_weights(const mk_weights *w, int32_t expert, int32_t line,
                                        int32_t first, float weights[MK_SHARE]) {
#define MK_FORMAT(name, ...)                                                                       \
    if (w->format == (name)) {                                                                     \
        const mk_strip strip = mk_strip_at(name, w, expert, line, first);                          \
        mk_decode_strip(name, strip, mk_strip_scale(name, strip), weights);                        \
    }
#include "formats/list.h"
}

#endif
