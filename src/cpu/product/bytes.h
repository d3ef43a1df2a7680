/* Dot products of bytes for the instruction set being compiled for, and the tokens' rounding to
 * int8, in blocks of 32 inputs. */
#ifndef MK_CPU_PRODUCT_BYTES_H
#define MK_CPU_PRODUCT_BYTES_H

#if defined(MK_BUILD_AVX512)
#include "cpu/product/bytes/vnni.h"
#elif defined(MK_BUILD_AVX2)
#include "cpu/product/bytes/avx2.h"
#else
#include "cpu/product/bytes/neon.h"
#endif

enum { MK_TOKEN_BLOCK = 32, MK_BLOCK_WORDS = MK_TOKEN_BLOCK / 4, MK_EVERY_BYTE = 0x01010101 };

/* values[n], lane i, is input n of block i from `start` on; or 0 outside of `first` to `end`. */
MK_INLINE void mk_read_token_blocks(mk_type type, const char *row, int64_t start, int64_t first,
                                    int64_t end, vf values[MK_TOKEN_BLOCK]) {
    for (int n = 0; n < MK_TOKEN_BLOCK; n += MK_LANES) {
        vf square[MK_LANES];
        for (int i = 0; i < MK_LANES; i++) {
            const int64_t at = start + i * MK_TOKEN_BLOCK + n;
            square[i] = at < first || at >= end ? vf_set(0) : vf_load(type, row, at);
        }
        vf_transpose(square);
        memcpy(values + n, square, sizeof square);
    }
}

/* A block in each lane. The scale of one that is not finite is NaN. */
typedef struct {
    vu codes[MK_BLOCK_WORDS], negated[MK_BLOCK_WORDS];
    vf scales;
} mk_token_blocks;

/* With `splits_pairs`, two words have eight inputs: the first the even ones. */
MK_INLINE void mk_round_token_blocks(bool splits_pairs, const vf values[MK_TOKEN_BLOCK],
                                     mk_token_blocks *blocks) {
    /* Compared as integers, so that NaN and infinity come out on top. The floor keeps the
     * multiplier finite. */
    vi largest = vi_set((int32_t)mk_bits(0x1p-100F));
    for (int n = 0; n < MK_TOKEN_BLOCK; n++)
        largest = vi_max(largest, (vi)vf_bits(vf_abs(values[n])));
    const vf multiplier = 127.0F / vf_from_bits((vu)largest);
    for (int v = 0; v < MK_BLOCK_WORDS; v++) {
        vu codes = {0}, negated = {0};
        MK_UNROLL for (int byte = 0; byte < 4; byte++) {
            const int n = splits_pairs ? v / 2 * 8 + 2 * byte + v % 2 : 4 * v + byte;
            /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
            const vu rounded = vf_bits(values[n] * multiplier + 0x1.8p23F);
            codes |= (rounded & 255) << 8 * byte;
            negated |= (-rounded & 255) << 8 * byte;
        }
        blocks->codes[v] = codes;
        blocks->negated[v] = negated;
    }
    blocks->scales =
        vf_select(largest >= 0x7f800000, vf_set(NAN), vf_from_bits((vu)largest) / 127.0F);
}

/* The dots of some words with weights that all equal `weight`, yet to be finished. */
MK_INLINE vi vi_dots_with(int32_t weight, const vu *words, int count) {
    vi dots = vi_set(0);
    for (int v = 0; v < count; v++)
        dots = vi_add_dots(dots, (vu)vi_set(MK_EVERY_BYTE) * (uint32_t)weight, words[v]);
    return dots;
}

#endif
