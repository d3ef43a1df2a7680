/* A decoder for each of GGUF's types, whose layouts src/formats describes. It has a block of one
 * line in each lane, and fills a group for every 32 weights. */
#ifndef MK_CPU_PRODUCT_GGUF_DECODERS_H
#define MK_CPU_PRODUCT_GGUF_DECODERS_H

#include "cpu/product/bytes.h"
#include "cpu/product/fetch.h"
#include "cpu/product/formats/mxfp4.h"

/* weight = (code - the decoder's zero) * scale - minimum. Word j has codes 4j to 4j + 3. Only
 * formats with scales for 16 weights have the second scale and minimum. */
typedef struct {
    vu codes[MK_BLOCK_WORDS];
    vf scales[2], minima[2];
} mk_code_group;

typedef struct {
    const char *bytes; /* the first lane's */
    int64_t stride;
    uintptr_t fetched, pace;
} mk_blocks;

/* Lines are fetched in streams of this many, side by side, for mk_fetch_some's reason. */
enum { MK_STREAM_LINES = 4 };
MK_INLINE void mk_fetch_lines(int lines, uintptr_t *fetched, uintptr_t pace, int64_t stride) {
    uintptr_t address = *fetched;
    MK_UNROLL for (int i = 0; i < lines; i += 2 * MK_STREAM_LINES) {
        MK_OPAQUE(address);
        mk_prefetch((const char *)address, 0);
        if (lines > MK_STREAM_LINES) mk_prefetch((const char *)address, MK_STREAM_LINES * stride);
        address += (uintptr_t)(2 * MK_STREAM_LINES * stride);
    }
    *fetched += pace;
}

/* 16 bytes of each block. */
MK_INLINE void mk_load_words(mk_blocks *b, int at, vu words[4]) {
    vu_load_lines(b->bytes + at, b->stride, words);
    mk_fetch_lines(MK_LANES, &b->fetched, b->pace, b->stride);
}

MK_INLINE vf vf_from_low_f16(vu words) {
    uint16_t halves[MK_LANES];
    vu_store_u16(halves, words & 0xffff);
    return vf_load_f16(halves);
}

/* Moves some bits of each byte from `from` to `to`, and clears the others. */
MK_INLINE vu vu_field(vu words, int from, int bits, int to) {
    return (from > to ? words >> (from - to) : words << (to - from)) &
           (((1U << bits) - 1) << to) * MK_EVERY_BYTE;
}

MK_INLINE vi vi_byte(vu words, int byte) { return (vi)(words >> 8 * byte & 255); }

/* 16 bytes with the first 16 codes in their low nibbles. */
MK_INLINE void mk_load_nibbles(mk_blocks *b, int at, const uint8_t *table, mk_code_group *g) {
    vu words[4];
    mk_load_words(b, at, words);
    MK_UNROLL for (int j = 0; j < MK_BLOCK_WORDS; j++) {
        const vu nibbles = vu_field(words[j % 4], j / 4 * 4, 4, 0);
        g->codes[j] = table ? vu_look_up_bytes(table, nibbles) : nibbles;
    }
}

/* The float16 scale that a block begins with. */
MK_INLINE vf vf_load_leading_f16(mk_blocks *b) {
    vu head[4];
    mk_load_words(b, 0, head);
    return vf_from_low_f16(head[0]);
}

MK_INLINE void mk_decode_q4_0(mk_blocks *b, mk_code_group *g) {
    g->scales[0] = vf_load_leading_f16(b);
    mk_load_nibbles(b, 2, NULL, g);
}

MK_INLINE void mk_decode_q8_0(mk_blocks *b, mk_code_group *g) {
    g->scales[0] = vf_load_leading_f16(b);
    MK_UNROLL for (int half = 0; half < 2; half++) {
        vu words[4];
        mk_load_words(b, 2 + 16 * half, words);
        MK_UNROLL for (int j = 0; j < 4; j++) g->codes[4 * half + j] =
            words[j] ^ MK_WIDE_ZERO * (uint32_t)MK_EVERY_BYTE;
    }
}

/* The product has flag i of four at bit 8i + 4, and no two of its terms meet. */
MK_INLINE void mk_load_five_bits(mk_blocks *b, int at, vu flags, mk_code_group *g) {
    mk_code_group low;
    mk_load_nibbles(b, at, NULL, &low);
    MK_UNROLL for (int j = 0; j < MK_BLOCK_WORDS; j++) g->codes[j] =
        low.codes[j] | vu_field((flags >> 4 * j & 15) * 0x02040810, 4, 1, 4);
}

MK_INLINE void mk_decode_q5_0(mk_blocks *b, mk_code_group *g) {
    vu head[4];
    mk_load_words(b, 0, head);
    g->scales[0] = vf_from_low_f16(head[0]);
    mk_load_five_bits(b, 6, head[0] >> 16 | head[1] << 16, g);
}

/* Five bits are centred even where there is a minimum, so that AVX2's sums fit. */
enum { MK_FIVE_BIT_ZERO = 16 };

MK_INLINE void mk_decode_q5_1(mk_blocks *b, mk_code_group *g) {
    vu head[4];
    mk_load_words(b, 0, head);
    g->scales[0] = vf_from_low_f16(head[0]);
    g->minima[0] = g->scales[0] * -(float)MK_FIVE_BIT_ZERO - vf_from_low_f16(head[0] >> 16);
    mk_load_five_bits(b, 8, head[1], g);
}

/* Half the scale: its bits are the second of these only where it is subnormal. */
MK_INLINE void mk_decode_gguf_mxfp4(mk_blocks *b, mk_code_group *g) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vi exponent = vi_byte(head[0], 0);
    g->scales[0] = (vf)vi_max((vi)((vu)(exponent - 1) << 23), (exponent + 1) << 21);
    mk_load_nibbles(b, 1, MK_RAISED_E2M1, g);
}

#define MK_RAISED(value) (uint8_t)((value) + MK_WIDE_ZERO)
static const uint8_t MK_RAISED_IQ4[16] = {
    MK_RAISED(-127), MK_RAISED(-104), MK_RAISED(-83), MK_RAISED(-65),
    MK_RAISED(-49),  MK_RAISED(-35),  MK_RAISED(-22), MK_RAISED(-10),
    MK_RAISED(1),    MK_RAISED(13),   MK_RAISED(25),  MK_RAISED(38),
    MK_RAISED(53),   MK_RAISED(69),   MK_RAISED(89),  MK_RAISED(113)};

MK_INLINE void mk_decode_iq4_nl(mk_blocks *b, mk_code_group *g) {
    g->scales[0] = vf_load_leading_f16(b);
    mk_load_nibbles(b, 2, MK_RAISED_IQ4, g);
}

MK_INLINE void mk_decode_iq4_xs(mk_blocks *b, mk_code_group *g) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vf unit = vf_from_low_f16(head[0]);
    for (int i = 0; i < 8; i++, head[0] >>= 2, head[1] >>= 4) {
        g[i].scales[0] = unit * vf_from_ints((vi)((head[1] & 15) | (head[0] >> 12 & 48)) - 32);
        mk_load_nibbles(b, 8 + 16 * i, MK_RAISED_IQ4, &g[i]);
    }
}

MK_INLINE void mk_decode_six_bit_scales(mk_blocks *b, int zero, mk_code_group *g) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vf unit = vf_from_low_f16(head[0]), minimum_unit = vf_from_low_f16(head[0] >> 16);
    const vu scales[2] = {vu_field(head[1], 0, 6, 0),
                          vu_field(head[1], 6, 2, 4) | vu_field(head[3], 0, 4, 0)},
             minima[2] = {vu_field(head[2], 0, 6, 0),
                          vu_field(head[2], 6, 2, 4) | vu_field(head[3], 4, 4, 0)};
    MK_UNROLL for (int i = 0; i < 8; i++) {
        const vf scale = unit * vf_from_ints(vi_byte(scales[i / 4], i % 4)),
                 minimum = minimum_unit * vf_from_ints(vi_byte(minima[i / 4], i % 4));
        g[i].scales[0] = scale;
        g[i].minima[0] = zero ? vf_fma(scale, vf_set((float)-zero), minimum) : minimum;
    }
}

/* Each 32 bytes have two groups' nibbles. */
MK_INLINE void mk_decode_q4_k_or_q5_k(bool has_fifths, mk_blocks *b, mk_code_group *g) {
    mk_decode_six_bit_scales(b, has_fifths ? MK_FIVE_BIT_ZERO : 0, g);
    for (int half = 0; half < 2; half++) {
        vu fifths[4] = {{0}}, words[4];
        if (has_fifths) mk_load_words(b, 16 + 16 * half, fifths);
        MK_UNROLL for (int pair = 0; pair < 4; pair++) {
            mk_load_words(b, (has_fifths ? 48 : 16) + 32 * pair + 16 * half, words);
            MK_UNROLL for (int k = 0; k < 8; k++) g[2 * pair + k % 2].codes[4 * half + k / 2] =
                vu_field(words[k / 2], k % 2 * 4, 4, 0) |
                vu_field(fifths[k / 2], 2 * pair + k % 2, 1, 4);
        }
    }
}

MK_INLINE void mk_decode_q4_k(mk_blocks *b, mk_code_group *g) {
    mk_decode_q4_k_or_q5_k(false, b, g);
}

MK_INLINE void mk_decode_q5_k(mk_blocks *b, mk_code_group *g) {
    mk_decode_q4_k_or_q5_k(true, b, g);
}

/* In the next three, 16 bytes of 2-bit fields are for the same half of four groups. */
MK_INLINE void mk_decode_q6_k(mk_blocks *b, mk_code_group *g) {
    vu tops[4], words[4];
    for (int part = 0; part < 4; part++) {
        mk_code_group *four = g + part / 2 * 4;
        mk_load_words(b, 128 + 16 * part, tops);
        MK_UNROLL for (int odd = 0; odd < 2; odd++) {
            mk_load_words(b, part / 2 * 64 + 32 * odd + part % 2 * 16, words);
            MK_UNROLL for (int k = 0; k < 8; k++) four[k % 2 * 2 + odd]
                .codes[part % 2 * 4 + k / 2] = vu_field(words[k / 2], k % 2 * 4, 4, 0) |
                                               vu_field(tops[k / 2], k % 2 * 4 + 2 * odd, 2, 4);
        }
    }
    mk_load_words(b, 194, tops);
    mk_load_words(b, 192, words);
    const vf unit = vf_from_low_f16(tops[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) g[s / 2].scales[s % 2] =
        unit * vf_from_ints((vi)(words[s / 4] << (24 - s % 4 * 8)) >> 24);
}

MK_INLINE void mk_load_quarters(bool has_thirds, mk_blocks *b, int at, mk_code_group *g) {
    for (int half = 0; half < 2; half++) {
        vu thirds[4] = {{0}}, words[4];
        if (has_thirds) mk_load_words(b, 16 * half, thirds);
        MK_UNROLL for (int i = 0; i < 8; i++) {
            if (i % 4 == 0) mk_load_words(b, at + 8 * i + 16 * half, words);
            MK_UNROLL for (int j = 0; j < 4; j++) g[i].codes[4 * half + j] =
                vu_field(words[j], i % 4 * 2, 2, 0) | vu_field(thirds[j], i, 1, 2);
        }
    }
}

MK_INLINE void mk_decode_q3_k(mk_blocks *b, mk_code_group *g) {
    vu tail[4], words[4];
    mk_load_quarters(true, b, 32, g);
    mk_load_words(b, 92, words);
    mk_load_words(b, 94, tail);
    const vf unit = vf_from_low_f16(tail[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) {
        const vu four =
            vu_field(words[1 + s / 4 % 2], s / 8 * 4, 4, 0) | vu_field(words[3], s / 4 * 2, 2, 4);
        g[s / 2].scales[s % 2] = unit * vf_from_ints(vi_byte(four, s % 4) - 32);
    }
}

MK_INLINE void mk_decode_q2_k(mk_blocks *b, mk_code_group *g) {
    vu tail[4], words[4];
    mk_load_words(b, 0, words);
    mk_load_words(b, 68, tail);
    const vf unit = vf_from_low_f16(tail[3]), minimum_unit = vf_from_low_f16(tail[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) {
        const vi both = vi_byte(words[s / 4], s % 4);
        g[s / 2].scales[s % 2] = unit * vf_from_ints(both & 15);
        g[s / 2].minima[s % 2] = minimum_unit * vf_from_ints(both >> 4);
    }
    mk_load_quarters(false, b, 16, g);
}

/* Unless they are wide, codes are under 128, and those of one scale, less the zero, sum to no more
 * than AVX2 can hold: 256 for every other pair. */
typedef struct {
    int32_t loads; /* a block's calls of mk_load_words, which set the pace of fetching */
    int32_t zero;
    bool is_wide;
} mk_gguf_decoder;

#define MK_WIDE .zero = MK_WIDE_ZERO, .is_wide = true
#define MK_GGUF_DECODERS(X)                                                                        \
    X(MK_FORMAT_Q4_0, mk_decode_q4_0, .loads = 2, .zero = 8)                                       \
    X(MK_FORMAT_Q5_0, mk_decode_q5_0, .loads = 2, .zero = MK_FIVE_BIT_ZERO)                        \
    X(MK_FORMAT_Q5_1, mk_decode_q5_1, .loads = 2, .zero = MK_FIVE_BIT_ZERO)                        \
    X(MK_FORMAT_Q8_0, mk_decode_q8_0, .loads = 3, MK_WIDE)                                         \
    X(MK_FORMAT_GGUF_MXFP4, mk_decode_gguf_mxfp4, .loads = 2, .zero = 12)                          \
    X(MK_FORMAT_IQ4_NL, mk_decode_iq4_nl, .loads = 2, MK_WIDE)                                     \
    X(MK_FORMAT_IQ4_XS, mk_decode_iq4_xs, .loads = 9, MK_WIDE)                                     \
    X(MK_FORMAT_Q2_K, mk_decode_q2_k, .loads = 6)                                                  \
    X(MK_FORMAT_Q3_K, mk_decode_q3_k, .loads = 8, .zero = 4)                                       \
    X(MK_FORMAT_Q4_K, mk_decode_q4_k, .loads = 9)                                                  \
    X(MK_FORMAT_Q5_K, mk_decode_q5_k, .loads = 11, .zero = MK_FIVE_BIT_ZERO)                       \
    X(MK_FORMAT_Q6_K, mk_decode_q6_k, .loads = 14, .zero = 32)

/* All zeros for other formats. */
#define MK_GGUF_ROW(name, decode, ...) [name] = {__VA_ARGS__},
static const mk_gguf_decoder MK_GGUF[MK_FORMAT_COUNT] = {MK_GGUF_DECODERS(MK_GGUF_ROW)};

/* What the loops over groups are compiled for. */
typedef struct {
    int scales; /* in a group */
    bool has_minima, is_wide;
} mk_group_kind;

MK_INLINE mk_group_kind mk_kind_of(mk_format format) {
    return (mk_group_kind){MK_TOKEN_BLOCK / mk_traits(format).group, mk_has(format, MK_MINIMA),
                           MK_GGUF[format].is_wide};
}

/* Calls an inline function with its first argument, a decoder's kind, made a constant. */
#define MK_BY_KIND(function, kind, ...)                                                            \
    ((kind).is_wide ? function((mk_group_kind){1, false, true}, __VA_ARGS__)                       \
     : (kind).scales == 1                                                                          \
         ? ((kind).has_minima ? function((mk_group_kind){1, true, false}, __VA_ARGS__)             \
                              : function((mk_group_kind){1, false, false}, __VA_ARGS__))           \
     : (kind).has_minima ? function((mk_group_kind){2, true, false}, __VA_ARGS__)                  \
                         : function((mk_group_kind){2, false, false}, __VA_ARGS__))

#endif
