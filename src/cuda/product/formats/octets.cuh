/* For a lane that decodes all of a word's eight 4-bit codes, where the usual order would give it a
 * byte of every word. It reads a quarter as much, but its sums have other bits. */
#pragma once

#include "cuda/product/formats/decoders.cuh"

/* The weights of one step, which has half of a word from each of the lane's lines. */
template <typename D, bool IS_SHORTCUT>
MK_DEVICE uint4 mk_decode_octets(uint2 words, int half, uint2 scales) {
    const auto of = [&](uint32_t word, int next, uint32_t by) {
        if constexpr (D::HAS_FAR_PAIRS)
            return D::template far_pair<IS_SHORTCUT>(word, 2 * half + next, by);
        else if constexpr (IS_SHORTCUT)
            return D::shortcut(word, 2 * half + next, by);
        else
            return D::pair(word, 2 * half + next, {by});
    };
    return {of(words.x, 0, scales.x), of(words.y, 0, scales.y), of(words.x, 1, scales.x),
            of(words.y, 1, scales.y)};
}

/* Eight terms of a row, paired as those weights are. */
MK_DEVICE uint4 mk_pair_octet(uint4 t, bool has_far_pairs) {
    if (!has_far_pairs) return t;
    return {__byte_perm(t.x, t.z, 0x5410), __byte_perm(t.x, t.z, 0x7632),
            __byte_perm(t.y, t.w, 0x5410), __byte_perm(t.y, t.w, 0x7632)};
}
