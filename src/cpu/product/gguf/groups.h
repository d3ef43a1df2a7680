/* The operands of GGUF's 8-bit products, 32 inputs at a time, and what decoders are written in. A
 * lane is a line, so scales unpack like codes, for all lanes at once, and no sum crosses lanes. */
#ifndef MK_CPU_PRODUCT_GGUF_GROUPS_H
#define MK_CPU_PRODUCT_GGUF_GROUPS_H

#include "cpu/product/bytes.h"
#include "cpu/product/fetch.h"
#include "formats/formats.h"

enum { MK_PATCH_GROUPS = MK_LONGEST_BLOCK / MK_TOKEN_BLOCK };

/* What the loops over groups are compiled for. A group has a part for each of its scales. */
typedef struct {
    int parts;
    bool has_minima, is_wide;
} mk_group_kind;

/* Calls an inline function with its first argument, a decoder's kind, made a constant. */
#define MK_BY_KIND(function, kind, ...)                                                            \
    ((kind).is_wide ? function((mk_group_kind){1, false, true}, __VA_ARGS__)                       \
     : (kind).parts == 1                                                                           \
         ? ((kind).has_minima ? function((mk_group_kind){1, true, false}, __VA_ARGS__)             \
                              : function((mk_group_kind){1, false, false}, __VA_ARGS__))           \
     : (kind).has_minima ? function((mk_group_kind){2, true, false}, __VA_ARGS__)                  \
                         : function((mk_group_kind){2, false, false}, __VA_ARGS__))

/* weight = (code - the decoder's zero) * scale - minimum. Word j has codes 4j to 4j + 3. */
typedef struct {
    vu codes[MK_BLOCK_WORDS];
    vf scales[2], minima[2];
} mk_code_group;

typedef struct {
    int32_t codes[MK_BLOCK_WORDS];
    int32_t starts[2][2]; /* of the dots of each matrix and part: what takes the zero out */
    float scale;
    float negated_sums[3]; /* of the rounded inputs, for minima: all, and each half */
} mk_token_group;

MK_INLINE vi vi_add_codes(mk_group_kind kind, vi dots, vu codes, vu tokens) {
    return kind.is_wide ? vi_add_wide_dots(dots, codes, tokens) : vi_add_dots(dots, codes, tokens);
}

MK_INLINE vf vf_add_part(mk_group_kind kind, vf sum, vi dots, const mk_code_group *w,
                         const mk_token_group *x, int part) {
    if (kind.has_minima)
        sum = vf_fma(w->minima[part], vf_set(x->negated_sums[kind.parts - 1 + part]), sum);
    return vf_fma(vf_from_ints(kind.is_wide ? dots : vi_finish_dots(dots)) * x->scale,
                  w->scales[part], sum);
}

/* A block of each lane's line, and where it is decoded to. For a single row, codes are not stored,
 * but go straight into its dots. */
typedef struct {
    mk_lane_lines lines;
    int64_t ahead, pace; /* bytes from the block to what is fetched next, and for each load */
    mk_code_group *groups;
    mk_group_kind kind;
    bool multiplies, folds; /* the latter: codes are as vu_load_halves leaves them */
    const mk_token_group *tokens;
    vi (*dots)[2], (*unfolded)[4];
} mk_blocks;

/* Each four lines are fetched as one stream, and those side by side, for mk_fetch_some's reason. */
enum { MK_STREAM_LINES = MK_LANES / MK_FOURS };
MK_INLINE void mk_fetch_for_load(mk_blocks *b) {
    if (mk_fetches_near()) {
        MK_UNROLL for (int q = 0; q < MK_FOURS; q++) mk_prefetch_near(b->lines.fours[q], b->ahead);
    } else {
        MK_UNROLL for (int q = 0; q < MK_FOURS; q++) mk_prefetch(b->lines.fours[q], b->ahead);
    }
    b->ahead += b->pace;
    if (!b->multiplies) MK_OPAQUE(b->ahead);
}

/* 16 bytes of each block. */
MK_INLINE void mk_load_words(mk_blocks *b, int at, vu words[4]) {
    vu_load_lines(&b->lines, at, words);
    mk_fetch_for_load(b);
}

/* The same for bytes that all get one treatment, on their way from words[j] to a word j or j + 4 of
 * mk_put_codes. They may then be in another order. */
MK_INLINE void mk_load_codes(mk_blocks *b, int at, vu words[4]) {
#ifdef MK_FOLDS_DOTS
    if (b->folds) {
        vu_load_halves(&b->lines, at, words);
        mk_fetch_for_load(b);
        return;
    }
#endif
    mk_load_words(b, at, words);
}

/* Each group's words must come in order. */
MK_INLINE void mk_put_codes(mk_blocks *b, int group, int word, vu codes) {
    if (!b->multiplies) {
        b->groups[group].codes[word] = codes;
        return;
    }
    const int words = MK_BLOCK_WORDS / b->kind.parts;
    const int32_t *tokens = b->tokens[group].codes;
    vi *dots = &b->dots[group][word / words];
#ifdef MK_FOLDS_DOTS
    if (b->folds) {
        vi *unfolded = b->unfolded[group];
        unfolded[word % 4] =
            vi_add_codes(b->kind, word % words < 4 ? vi_set(0) : unfolded[word % 4], codes,
                         vu_load_twice(tokens + word / 4 * 4));
        if (word % words == words - 1) *dots = vi_fold_dots(b->kind.is_wide, *dots, unfolded);
        return;
    }
#endif
    vi sums = vi_add_codes(b->kind, *dots, codes, (vu)vi_set(tokens[word]));
    MK_IN_REGISTER(sums);
    *dots = sums;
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

#endif
