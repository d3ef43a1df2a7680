/* The formats that have decoders of their own, which are faster than strips.cuh and give the same
 * weights: each rounded to the rows' type, but for a global scale, which goes on the sums. A
 * decoder has these, for rows of its TYPE:
 *
 *     takes(weights)               whether it suits them
 *     prepare(scale, zero_point)   a group's mk_scale_words, with `offsets` if HAS_OFFSETS
 *     pair(stored, byte, words)    two weights: of that byte of a word, or with 8 BITS its low two
 *     LEAST_GROUP, SCALE_TYPE      of what it takes; the latter is MK_GENERAL for any
 *     SUM_FACTOR                   what its weights are too small by
 *
 * If it HAS_SHORTCUT, groups without zero points whose stored scale passes allows_shortcut may use
 * prepare_shortcut and shortcut. With HAS_FIXED_GROUPS, every group is the least. If it
 * HAS_FAR_PAIRS, far_pair gives a word's codes `first` and `first` + 4 in fewer instructions. */
#pragma once

#include <type_traits>

#include "cuda/product/formats/e2m1.cuh"
#include "cuda/product/formats/e4m3.cuh"
#include "cuda/product/formats/int4.cuh"

/* The first that takes some weights gets them. */
#define MK_DECODERS(X)                                                                             \
    X(mk_mxfp4_decoder)                                                                            \
    X(mk_nvfp4_decoder) X(mk_int4_decoder) X(mk_general_int4_decoder) X(mk_e4m3_decoder)

#define MK_DECODER_NUMBER(name) name##_number,
enum mk_decoder { MK_DECODERS(MK_DECODER_NUMBER) MK_NO_DECODER };

/* Calls `work` with an instance of the decoder, if there is one. */
#pragma nv_exec_check_disable
template <int TYPE, typename Work> MK_INLINE void mk_with_decoder(mk_decoder decoder, Work work) {
#define MK_DECODER_CASE(name)                                                                      \
    case name##_number: return work(name<TYPE>{});
    switch (decoder) {
        MK_DECODERS(MK_DECODER_CASE)
    case MK_NO_DECODER: return;
    }
}

template <typename Work> static void mk_with_decoder(mk_decoder decoder, mk_type rows, Work work) {
    rows == MK_BF16 ? mk_with_decoder<MK_BF16>(decoder, work)
                    : mk_with_decoder<MK_F16>(decoder, work);
}

/* One that takes both matrices of a product of 16-bit rows. */
static inline mk_decoder mk_decoder_for(const mk_product &p, mk_type rows) {
    for (int i = 0; i < MK_NO_DECODER && mk_has_one_format(&p); i++) {
        bool takes = false;
        mk_with_decoder((mk_decoder)i, rows, [&](auto d) {
            takes = d.takes(p.weights) && (!p.more.data || d.takes(p.more));
        });
        if (takes) return (mk_decoder)i;
    }
    return MK_NO_DECODER;
}

static inline float mk_sum_factor(mk_decoder decoder) {
    float factor = 1;
    mk_with_decoder<MK_BF16>(decoder, [&](auto d) { factor = d.SUM_FACTOR; });
    return factor;
}

/* Never 0, so that sums can be divided by it. A decoder's scales must then be 0 instead. */
MK_DEVICE float mk_nonzero_global_scale(const mk_weights &w, int expert) {
    const float scale = mk_global_scale(&w, expert);
    return scale == 0 ? 1 : scale;
}

MK_DEVICE uint32_t mk_load_scale_bits(mk_type type, const char *address) {
    return mk_size(type) == 4   ? *(const uint32_t *)address
           : mk_size(type) == 2 ? *(const uint16_t *)address
                                : *(const uint8_t *)address;
}

MK_DEVICE float mk_scale_from_bits(mk_type type, uint32_t bits) {
    if (type == MK_F32 || type == MK_BF16) return mk_from_bits(bits << (type == MK_BF16 ? 16 : 0));
    if (type == MK_F16) return mk_from_f16((uint16_t)bits);
    return type == MK_E4M3 ? mk_from_e4m3_pair(bits).x : mk_from_e8m0(bits);
}

/* A constant where the decoder fixes it. Four UE8M0 bytes in an int32 are read one at a time. */
template <typename D> MK_DEVICE mk_type mk_scale_type(const mk_weights &w) {
    if (D::SCALE_TYPE != MK_GENERAL) return (mk_type)D::SCALE_TYPE;
    return w.scales.type == MK_I32 ? MK_E8M0 : w.scales.type;
}

/* The scales at address(0) and so on. All loads go out before the first is used, so that they share
 * one wait; for that, none may be under a condition of its own. */
template <int COUNT, typename Address>
MK_DEVICE void mk_load_scales(mk_type type, Address address, float (&scales)[COUNT]) {
    const auto load_as = [&](mk_type known) {
        uint32_t stored[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; i++) stored[i] = mk_load_scale_bits(known, address(i));
#pragma unroll
        for (int i = 0; i < COUNT; i++) scales[i] = mk_scale_from_bits(known, stored[i]);
    };
    type == MK_F32    ? load_as(MK_F32)
    : type == MK_BF16 ? load_as(MK_BF16)
    : type == MK_F16  ? load_as(MK_F16)
    : type == MK_E4M3 ? load_as(MK_E4M3)
                      : load_as(MK_E8M0);
}
