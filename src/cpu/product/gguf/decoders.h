/* A decoder for each of GGUF's types, whose layouts src/formats describes. It has a block of one
 * line in each lane, and gives the codes, scales and any minima of a group for every 32 weights. */
#ifndef MK_CPU_PRODUCT_GGUF_DECODERS_H
#define MK_CPU_PRODUCT_GGUF_DECODERS_H

#include "cpu/product/formats/mxfp4.h"
#include "cpu/product/gguf/groups.h"

/* 16 bytes with a group's first 16 codes in their low nibbles, looked up in any table. */
MK_INLINE void mk_load_nibbles(mk_blocks *b, int at, const uint8_t *table, int group) {
    vu words[4];
    mk_load_codes(b, at, words);
    MK_UNROLL for (int j = 0; j < MK_BLOCK_WORDS; j++) {
        const vu nibbles = vu_field(words[j % 4], j / 4 * 4, 4, 0);
        mk_put_codes(b, group, j, table ? vu_look_up_bytes(table, nibbles) : nibbles);
    }
}

/* A block's first bytes, which begin with its float16 scale. */
MK_INLINE void mk_load_head(mk_blocks *b, vu head[4]) {
    mk_load_words(b, 0, head);
    b->groups->scales[0] = vf_from_low_f16(head[0]);
}

MK_INLINE void mk_decode_q4_0(mk_blocks *b) {
    vu head[4];
    mk_load_head(b, head);
    mk_load_nibbles(b, 2, NULL, 0);
}

MK_INLINE void mk_decode_q8_0(mk_blocks *b) {
    vu words[4];
    mk_load_head(b, words);
    MK_UNROLL for (int j = 0; j < MK_BLOCK_WORDS; j++) {
        if (j % 4 == 0) mk_load_codes(b, 2 + 4 * j, words);
        mk_put_codes(b, 0, j, words[j % 4] ^ MK_WIDE_ZERO * (uint32_t)MK_EVERY_BYTE);
    }
}

/* Five bits are centred even where there is a minimum, so that AVX2's sums fit. */
enum { MK_FIVE_BIT_ZERO = 16 };

/* The product has flag i of four at bit 8i + 4, and no two of its terms meet. */
MK_INLINE void mk_load_five_bits(mk_blocks *b, int at, vu flags) {
    vu words[4];
    b->folds = false;
    mk_load_words(b, at, words);
    MK_UNROLL for (int j = 0; j < MK_BLOCK_WORDS; j++) {
        const vu fifths = vu_field((flags >> 4 * j & 15) * 0x02040810, 4, 1, 4);
        mk_put_codes(b, 0, j, vu_field(words[j % 4], j / 4 * 4, 4, 0) | fifths);
    }
}

MK_INLINE void mk_decode_q5_0(mk_blocks *b) {
    vu head[4];
    mk_load_head(b, head);
    mk_load_five_bits(b, 6, head[0] >> 16 | head[1] << 16);
}

MK_INLINE void mk_decode_q5_1(mk_blocks *b) {
    vu head[4];
    mk_load_head(b, head);
    b->groups->minima[0] =
        b->groups->scales[0] * -(float)MK_FIVE_BIT_ZERO - vf_from_low_f16(head[0] >> 16);
    mk_load_five_bits(b, 8, head[1]);
}

/* Half the scale: its bits are the second of these only where it is subnormal. */
MK_INLINE void mk_decode_gguf_mxfp4(mk_blocks *b) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vi exponent = vi_byte(head[0], 0);
    b->groups->scales[0] = (vf)vi_max((vi)((vu)(exponent - 1) << 23), (exponent + 1) << 21);
    mk_load_nibbles(b, 1, MK_RAISED_E2M1, 0);
}

#define MK_RAISED(value) (uint8_t)((value) + MK_WIDE_ZERO)
static const uint8_t MK_RAISED_IQ4[16] = {
    MK_RAISED(-127), MK_RAISED(-104), MK_RAISED(-83), MK_RAISED(-65),
    MK_RAISED(-49),  MK_RAISED(-35),  MK_RAISED(-22), MK_RAISED(-10),
    MK_RAISED(1),    MK_RAISED(13),   MK_RAISED(25),  MK_RAISED(38),
    MK_RAISED(53),   MK_RAISED(69),   MK_RAISED(89),  MK_RAISED(113)};

MK_INLINE void mk_decode_iq4_nl(mk_blocks *b) {
    vu head[4];
    mk_load_head(b, head);
    mk_load_nibbles(b, 2, MK_RAISED_IQ4, 0);
}

MK_INLINE void mk_decode_iq4_xs(mk_blocks *b) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vf unit = vf_from_low_f16(head[0]);
    MK_UNROLL for (int g = 0; g < 8; g++, head[0] >>= 2, head[1] >>= 4) {
        b->groups[g].scales[0] =
            unit * vf_from_ints((vi)((head[1] & 15) | (head[0] >> 12 & 48)) - 32);
        mk_load_nibbles(b, 8 + 16 * g, MK_RAISED_IQ4, g);
    }
}

MK_INLINE void mk_load_six_bit_scales(mk_blocks *b, int zero) {
    vu head[4];
    mk_load_words(b, 0, head);
    const vf unit = vf_from_low_f16(head[0]), minimum_unit = vf_from_low_f16(head[0] >> 16);
    const vu scales[2] = {vu_field(head[1], 0, 6, 0),
                          vu_field(head[1], 6, 2, 4) | vu_field(head[3], 0, 4, 0)},
             minima[2] = {vu_field(head[2], 0, 6, 0),
                          vu_field(head[2], 6, 2, 4) | vu_field(head[3], 4, 4, 0)};
    MK_UNROLL for (int g = 0; g < 8; g++) {
        const vf scale = unit * vf_from_ints(vi_byte(scales[g / 4], g % 4)),
                 minimum = minimum_unit * vf_from_ints(vi_byte(minima[g / 4], g % 4));
        b->groups[g].scales[0] = scale;
        b->groups[g].minima[0] = zero ? vf_fma(scale, vf_set((float)-zero), minimum) : minimum;
    }
}

/* Each 32 bytes have two groups' nibbles. */
MK_INLINE void mk_load_pairs_of_groups(bool has_fifths, mk_blocks *b, int at) {
    vu fifths[2][4] = {{{0}}}, words[4];
    MK_UNROLL for (int i = 0; i < 8; i++) {
        const int half = i % 2;
        if (has_fifths && i < 2) mk_load_codes(b, 16 + 16 * half, fifths[half]);
        mk_load_codes(b, at + 16 * i, words);
        MK_UNROLL for (int k = 0; k < 8; k++) {
            const int g = i - half + k % 2;
            mk_put_codes(b, g, 4 * half + k / 2,
                         vu_field(words[k / 2], k % 2 * 4, 4, 0) |
                             vu_field(fifths[half][k / 2], g, 1, 4));
        }
    }
}

MK_INLINE void mk_decode_q4_k(mk_blocks *b) {
    mk_load_pairs_of_groups(false, b, 16);
    mk_load_six_bit_scales(b, 0);
}

MK_INLINE void mk_decode_q5_k(mk_blocks *b) {
    mk_load_pairs_of_groups(true, b, 48);
    mk_load_six_bit_scales(b, MK_FIVE_BIT_ZERO);
}

/* In the next three, 16 bytes of 2-bit fields are for the same half of four groups. */
MK_INLINE void mk_decode_q6_k(mk_blocks *b) {
    vu tops[4], words[4];
    MK_UNROLL for (int i = 0; i < 8; i++) {
        const int four = i / 4, half = i / 2 % 2, odd = i % 2;
        if (!odd) mk_load_codes(b, 128 + 8 * i, tops);
        mk_load_codes(b, 64 * four + 32 * odd + 16 * half, words);
        MK_UNROLL for (int k = 0; k < 8; k++) {
            const int g = k % 2 * 2 + odd;
            mk_put_codes(b, 4 * four + g, 4 * half + k / 2,
                         vu_field(words[k / 2], k % 2 * 4, 4, 0) |
                             vu_field(tops[k / 2], 2 * g, 2, 4));
        }
    }
    mk_load_words(b, 194, tops);
    mk_load_words(b, 192, words);
    const vf unit = vf_from_low_f16(tops[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) b->groups[s / 2].scales[s % 2] =
        unit * vf_from_ints((vi)(words[s / 4] << (24 - s % 4 * 8)) >> 24);
}

MK_INLINE void mk_load_quarters(bool has_thirds, mk_blocks *b, int at) {
    vu thirds[4] = {{0}}, words[4];
    MK_UNROLL for (int i = 0; i < 16; i++) {
        const int half = i / 8, g = i % 8;
        if (has_thirds && g == 0) mk_load_codes(b, 16 * half, thirds);
        if (g % 4 == 0) mk_load_codes(b, at + 8 * g + 16 * half, words);
        MK_UNROLL for (int j = 0; j < 4; j++) mk_put_codes(
            b, g, 4 * half + j, vu_field(words[j], g % 4 * 2, 2, 0) | vu_field(thirds[j], g, 1, 2));
    }
}

MK_INLINE void mk_decode_q3_k(mk_blocks *b) {
    vu tail[4], words[4];
    mk_load_quarters(true, b, 32);
    mk_load_words(b, 92, words);
    mk_load_words(b, 94, tail);
    const vf unit = vf_from_low_f16(tail[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) {
        const vu four =
            vu_field(words[1 + s / 4 % 2], s / 8 * 4, 4, 0) | vu_field(words[3], s / 4 * 2, 2, 4);
        b->groups[s / 2].scales[s % 2] = unit * vf_from_ints(vi_byte(four, s % 4) - 32);
    }
}

MK_INLINE void mk_decode_q2_k(mk_blocks *b) {
    vu tail[4], words[4];
    mk_load_quarters(false, b, 16);
    mk_load_words(b, 0, words);
    mk_load_words(b, 68, tail);
    const vf unit = vf_from_low_f16(tail[3]), minimum_unit = vf_from_low_f16(tail[3] >> 16);
    MK_UNROLL for (int s = 0; s < 16; s++) {
        const vi both = vi_byte(words[s / 4], s % 4);
        b->groups[s / 2].scales[s % 2] = unit * vf_from_ints(both & 15);
        b->groups[s / 2].minima[s % 2] = minimum_unit * vf_from_ints(both >> 4);
    }
}

/* Unless they are wide, codes are within 16 of their zero, or 32 if a group has two parts,
 * so that AVX2's 16-bit sums fit. */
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

MK_INLINE mk_group_kind mk_kind_of(mk_format format) {
    return (mk_group_kind){mk_traits(format).group < MK_TOKEN_BLOCK ? 2 : 1,
                           mk_has(format, MK_MINIMA), MK_GGUF[format].is_wide};
}

/* For a constant format. Moves on to the next block. */
MK_INLINE void mk_decode_block(mk_format format, mk_blocks *b) {
    MK_OPAQUE(b->ahead);
#define MK_DECODE_AS(name, decode, ...)                                                            \
    if (format == (name)) decode(b);
    MK_GGUF_DECODERS(MK_DECODE_AS)
    mk_move_along(&b->lines, mk_traits(format).block_bytes);
    b->ahead -= mk_traits(format).block_bytes;
}

#endif
