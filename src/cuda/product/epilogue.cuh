/* What follows the sums, for eight neighbouring columns of one row. Every main loop ends in these,
 * so all give the same bits. TYPE is the rows' type. */
#pragma once

#include <type_traits>

#include "core/product.h"
#include "cuda/packs.cuh"

#include "math/curves.h"

template <int TYPE> using mk_octet = mk_pack<TYPE, 8>;

/* Unless a caller vouches that octets are WHOLE and aligned, each is tested, and may be moved an
 * element at a time. A row then ends in zeros. */
template <int TYPE> using mk_element = std::conditional_t<TYPE == MK_F32, uint32_t, uint16_t>;

template <int TYPE, bool WHOLE>
MK_DEVICE mk_octet<TYPE> mk_load_octet(const mk_matrix &m, int row, int col, bool live = true) {
    if (WHOLE) return mk_load<TYPE, 8>(m, row, col, live);
    const mk_element<TYPE> *at = (const mk_element<TYPE> *)mk_row(&m, row) + col;
    const int count = live ? (int)m.cols - col : 0;
    if (count >= 8 && (uintptr_t)at % 16 == 0) return *(const mk_octet<TYPE> *)at;
    mk_octet<TYPE> octet = {};
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (i < count) octet.words[i * sizeof *at / 4] |= (uint32_t)at[i] << i * sizeof *at % 4 * 8;
    return octet;
}

template <bool WHOLE, int TYPE>
MK_DEVICE void mk_store_octet(const mk_matrix &m, int row, int col, const mk_octet<TYPE> &octet) {
    if (WHOLE) return mk_store(m, row, col, octet);
    mk_element<TYPE> *at = (mk_element<TYPE> *)mk_row(&m, row) + col;
    const int count = (int)m.cols - col;
    if (count >= 8 && (uintptr_t)at % 16 == 0) {
        *(mk_octet<TYPE> *)at = octet;
        return;
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        if (i < count) at[i] = octet.words[i * sizeof *at / 4] >> i * sizeof *at % 4 * 8;
}

/* The preactivation of eight columns as it lies in memory: gates and ups, or 16 interleaved values,
 * or if ungated, gates and zeros. */
template <int TYPE> struct mk_halves { mk_octet<TYPE> first, second; };

/* Where the two octets lie in a row, for column `col` of `width`. */
MK_DEVICE int2 mk_half_columns(const mk_activation &recipe, int width, int col) {
    return recipe.interleaved ? int2{2 * col, 2 * col + 8} : int2{col, width + col};
}

/* A short octet of gates must stop where the ups begin. */
MK_DEVICE mk_matrix mk_up_to_ups(mk_matrix m, const mk_activation &recipe, int width) {
    m.cols = recipe.interleaved ? m.cols : width;
    return m;
}

template <int TYPE, bool WHOLE = true>
MK_DEVICE mk_halves<TYPE> mk_load_halves(const mk_matrix &m, const mk_activation &recipe, int width,
                                         int row, int col, bool live) {
    const int2 cols = mk_half_columns(recipe, width, col);
    return {mk_load_octet<TYPE, WHOLE>(mk_up_to_ups(m, recipe, width), row, cols.x, live),
            mk_load_octet<TYPE, WHOLE>(m, row, cols.y, live && recipe.gated)};
}

template <bool WHOLE, int TYPE>
MK_DEVICE void mk_store_halves(const mk_matrix &m, const mk_activation &recipe, int width, int row,
                               int col, const mk_halves<TYPE> &halves) {
    const int2 cols = mk_half_columns(recipe, width, col);
    mk_store_octet<WHOLE>(mk_up_to_ups(m, recipe, width), row, cols.x, halves.first);
    if (recipe.gated) mk_store_octet<WHOLE>(m, row, cols.y, halves.second);
}

/* Between the interleaved order and gates, then ups. */
template <bool JOINS, int TYPE>
MK_DEVICE mk_halves<TYPE> mk_reorder(const mk_halves<TYPE> &halves) {
    constexpr int WORDS = mk_pack_bytes(TYPE, 8) / 4;
    uint32_t in[2 * WORDS], out[2 * WORDS];
    memcpy(in, &halves, sizeof in);
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        const uint32_t a = in[JOINS ? i : 2 * i], b = in[JOINS ? WORDS + i : 2 * i + 1];
        out[JOINS ? 2 * i : i] = WORDS == 8 ? a : __byte_perm(a, b, 0x5410);
        out[JOINS ? 2 * i + 1 : WORDS + i] = WORDS == 8 ? b : __byte_perm(a, b, 0x7632);
    }
    mk_halves<TYPE> reordered;
    memcpy(&reordered, out, sizeof out);
    return reordered;
}

template <int TYPE>
MK_DEVICE void mk_unpack_halves(const mk_activation &recipe, mk_halves<TYPE> halves, float *gates,
                                float *ups) {
    if (recipe.interleaved) halves = mk_reorder<false>(halves);
    mk_unpack(halves.first, gates);
    mk_unpack(halves.second, ups);
}

/* Runs a statement for i from 0 to count - 1, with the recipe's curve as the constant CURVE. */
#define MK_CURVE_CASE(curve, count, ...)                                                           \
    case curve: {                                                                                  \
        constexpr int CURVE = curve;                                                               \
        _Pragma("unroll") for (int i = 0; i < count; i++) { __VA_ARGS__; }                         \
        break;                                                                                     \
    }
#define MK_FOR_COLUMNS(recipe, count, ...)                                                         \
    switch ((recipe).curve) {                                                                      \
    default: MK_CURVES(MK_CURVE_CASE, count, __VA_ARGS__)                                          \
    }

/* The preactivation's row for a run's first row. The run's other rows follow it. */
MK_DEVICE int mk_kept_row(const mk_product &p, const int32_t *slots, int first) {
    return p.kept_rows ? p.kept_rows[slots[first]] : first;
}

/* Hopper's few epilogue warps would fall behind with the exact sigmoid, and for 16-bit results the
 * GPU's approximations, good to about 1e-6, do as well. They come first, and all at once: short of
 * registers, the assembler would finish each column before it began the next. */
template <int TYPE, int COUNT, bool CLAMPS = true> struct mk_sigmoids {
    float of[COUNT] = {};

    __device__ __forceinline__ mk_sigmoids(const mk_activation &recipe,
                                           const float (&gates)[COUNT]) {
        constexpr float LOG2_E = 1.44269504F;
        if (!mk_uses_sigmoid(recipe.curve) || TYPE == MK_F32) return;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            asm volatile("ex2.approx.ftz.f32 %0, %1;"
                         : "=f"(of[i])
                         : "f"((CLAMPS ? vf_at_most(gates[i], recipe.gate_limit) : gates[i]) *
                               (recipe.alpha * -LOG2_E)));
#pragma unroll
        for (float &each : of)
            asm volatile("rcp.approx.ftz.f32 %0, %1;" : "=f"(each) : "f"(1 + each));
    }
    __device__ __forceinline__ const float *at(int i) const {
        return TYPE == MK_F32 ? nullptr : of + i;
    }
};

template <int TYPE, int COUNT>
MK_DEVICE void mk_activate_columns(const mk_activation &recipe, float (&gates)[COUNT],
                                   float (&ups)[COUNT], float (&y)[COUNT]) {
    const mk_sigmoids<TYPE, COUNT> sigmoids(recipe, gates);
    MK_FOR_COLUMNS(recipe, COUNT, mk_clamp_halves(&recipe, &gates[i], &ups[i]);
                   y[i] = mk_activate(CURVE, sigmoids.at(i), &recipe, gates[i], ups[i]))
}

/* MK_ACTIVATE, of sums that are already rounded to the target's type. */
template <bool WHOLE = true, int TYPE>
MK_DEVICE void mk_activate_octet(const mk_product &p, int row, int kept_row, int col,
                                 const mk_halves<TYPE> &sums) {
    if (p.preactivation.data)
        mk_store_halves<WHOLE>(p.preactivation, p.recipe, (int)p.target.cols, kept_row, col, sums);
    float gates[8], ups[8], y[8];
    mk_unpack_halves(p.recipe, sums, gates, ups);
    mk_activate_columns<TYPE>(p.recipe, gates, ups, y);
    mk_store_octet<WHOLE>(p.target, row, col, mk_make_pack<TYPE, 8>(y));
}

/* MK_DIFFERENTIATE: the preactivation's gradient as it lies in memory, the activation's result, and
 * these columns' part of the row's dot product. */
template <int TYPE, bool CLAMPS = true> struct mk_derivatives {
    mk_halves<TYPE> grads;
    float y[8], dot = 0;

    __device__ __forceinline__ mk_derivatives(const mk_activation &recipe, const float (&sums)[8],
                                              const mk_halves<TYPE> &preactivation, float weight) {
        float gates[8], ups[8];
        mk_unpack_halves(recipe, preactivation, gates, ups);
        const mk_sigmoids<TYPE, 8, CLAMPS> sigmoids(recipe, gates);
        MK_FOR_COLUMNS(
            recipe, 8,
            const mk_activation_grads of = (CLAMPS ? mk_activate_backward : mk_unclamped_backward)(
                CURVE, sigmoids.at(i), &recipe, sums[i], gates[i], ups[i], weight);
            gates[i] = of.gate; ups[i] = of.up; y[i] = of.result; dot = fmaf(sums[i], y[i], dot))
        grads = {mk_make_pack<TYPE, 8>(gates), mk_make_pack<TYPE, 8>(ups)};
        if (recipe.interleaved) grads = mk_reorder<true>(grads);
    }

    __device__ __forceinline__ mk_octet<TYPE> activated(float weight) const {
        float weighted[8];
#pragma unroll
        for (int i = 0; i < 8; i++) weighted[i] = y[i] * weight;
        return mk_make_pack<TYPE, 8>(weighted);
    }
};
