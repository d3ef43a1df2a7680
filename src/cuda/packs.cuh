/* A pack is N neighbouring elements of a row, moved by as few instructions as possible.
 * TYPE is an mk_type, for rows that are whole aligned packs, or MK_GENERAL for any row at all. */
#pragma once

#include "cuda/team.cuh"

#include "math/e4m3.h"
#include "math/scales.h"

constexpr int MK_GENERAL = -1;

MK_INLINE constexpr int mk_pack_bytes(int type, int n) {
    return n * (type == MK_E4M3 ? 1 : type == MK_F16 || type == MK_BF16 ? 2 : 4);
}

/* The N that makes a pack of floats 16 bytes. */
MK_INLINE constexpr int mk_pack_length(int type) { return 16 / mk_pack_bytes(type, 1); }

/* A general pack holds float32. */
template <int TYPE, int N>
struct alignas(mk_pack_bytes(TYPE, N) < 16 ? mk_pack_bytes(TYPE, N) : 16) mk_pack {
    uint32_t words[mk_pack_bytes(TYPE, N) / 4];
};

static inline bool mk_fits_packs(const mk_matrix &m, int n) {
    int64_t alignment = mk_min(n * mk_size(m.type), 16);
    bool small = (uint64_t)(m.rows | m.stride) <= UINT32_MAX; /* for mk_pack_at */
    return m.data && small && m.cols % n == 0 && ((int64_t)m.data | m.stride) % alignment == 0;
}

/* One multiply-add, where 64-bit rows and strides would take four. */
template <int TYPE, int N>
MK_DEVICE mk_pack<TYPE, N> *mk_pack_at(const mk_matrix &m, int64_t row, int64_t col) {
    return (mk_pack<TYPE, N> *)(m.data + col * mk_pack_bytes(TYPE, 1) +
                                (uint64_t)(uint32_t)row * (uint32_t)m.stride);
}

/* The instance of a kernel template for a float type, or the general one. */
#define MK_BY_PACK_TYPE(fits, type, kernel, ...)                                                   \
    (!(fits)             ? kernel<MK_GENERAL, ##__VA_ARGS__>                                       \
     : (type) == MK_BF16 ? kernel<MK_BF16, ##__VA_ARGS__>                                          \
     : (type) == MK_F16  ? kernel<MK_F16, ##__VA_ARGS__>                                           \
                         : kernel<MK_F32, ##__VA_ARGS__>)

/* Codes are general whenever the floats beside them are. */
MK_INLINE constexpr int mk_code_type(int type) { return type == MK_GENERAL ? MK_GENERAL : MK_E4M3; }

template <int TYPE, int N> MK_DEVICE mk_pack<TYPE, N> mk_repeat(uint32_t word) {
    mk_pack<TYPE, N> pack;
#pragma unroll
    for (uint32_t &each : pack.words) each = word;
    return pack;
}

MK_DEVICE float2 mk_from_f16_pair(uint32_t pair) {
    return {mk_from_f16((uint16_t)pair), mk_from_f16((uint16_t)(pair >> 16))};
}

/* The two low bytes, as float16. */
MK_DEVICE uint32_t mk_widen_e4m3_pair(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)pair));
#else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;"
        : "=r"(pair)
        : "f"(mk_from_e4m3(pair >> 8 & 0xff)), "f"(mk_from_e4m3(pair & 0xff)));
#endif
    return pair;
}

MK_DEVICE float2 mk_from_e4m3_pair(uint32_t pair) {
#if __CUDA_ARCH__ >= 890
    return mk_from_f16_pair(mk_widen_e4m3_pair(pair));
#else
    return {mk_from_e4m3(pair & 0xff), mk_from_e4m3(pair >> 8 & 0xff)};
#endif
}

MK_DEVICE uint32_t mk_code_of(float value) {
    return isnan(value) ? MK_E4M3_NAN : mk_to_e4m3(value);
}

template <int TYPE> MK_DEVICE uint32_t mk_round_pair(float low, float high) {
    uint32_t pair;
    if (TYPE == MK_BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else if (TYPE == MK_F16) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
#if __CUDA_ARCH__ >= 890
        uint16_t codes;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
        pair = codes;
#else
        pair = mk_code_of(low) | mk_code_of(high) << 8;
#endif
    }
    return pair;
}

template <int TYPE, int N> MK_DEVICE void mk_unpack(const mk_pack<TYPE, N> &pack, float *values) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
        float2 pair;
        if constexpr (TYPE == MK_E4M3) {
            pair = mk_from_e4m3_pair(pack.words[i / 4] >> i % 4 * 8);
        } else if constexpr (TYPE == MK_F16) {
            pair = mk_from_f16_pair(pack.words[i / 2]);
        } else if constexpr (TYPE == MK_BF16) {
            pair = {mk_from_bits(pack.words[i / 2] << 16),
                    mk_from_bits(pack.words[i / 2] & 0xffff0000)};
        } else {
            pair = {mk_from_bits(pack.words[i]), mk_from_bits(pack.words[i + 1])};
        }
        values[i] = pair.x;
        values[i + 1] = pair.y;
    }
}

template <int TYPE, int N> MK_DEVICE mk_pack<TYPE, N> mk_make_pack(const float *values) {
    constexpr int WORDS = mk_pack_bytes(TYPE, N) / 4;
    mk_pack<TYPE, N> pack;
#pragma unroll
    for (int w = 0; w < WORDS; w++) {
        const float *first = values + w * (N / WORDS);
        if constexpr (TYPE == MK_E4M3) {
            pack.words[w] = __byte_perm(mk_round_pair<TYPE>(first[0], first[1]),
                                        mk_round_pair<TYPE>(first[2], first[3]), 0x5410);
        } else if constexpr (TYPE == MK_F16 || TYPE == MK_BF16) {
            pack.words[w] = mk_round_pair<TYPE>(first[0], first[1]);
        } else {
            pack.words[w] = mk_bits(first[0]);
        }
    }
    return pack;
}

MK_DEVICE bool mk_is_codes(const mk_matrix &m) { return m.type == MK_E4M3 || m.type == MK_U8; }

/* Zeros unless `live`, and in a general row, past its end. */
template <int TYPE, int N>
MK_DEVICE mk_pack<TYPE, N> mk_load(const mk_matrix &m, int64_t row, int64_t col, bool live = true) {
    mk_pack<TYPE, N> pack = {};
    if constexpr (TYPE == MK_GENERAL) {
        const char *data = mk_row(&m, row);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (live && col + i < m.cols)
                pack.words[i] = mk_bits(mk_is_codes(m) ? mk_from_e4m3((uint8_t)data[col + i])
                                                       : mk_load_float(m.type, data, col + i));
        }
    } else if (live) {
        pack = *mk_pack_at<TYPE, N>(m, row, col);
    }
    return pack;
}

template <int TYPE, int N>
MK_DEVICE void mk_store(const mk_matrix &m, int64_t row, int64_t col,
                        const mk_pack<TYPE, N> &pack) {
    if constexpr (TYPE == MK_GENERAL) {
        char *data = mk_row(&m, row);
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (col + i >= m.cols) break;
            if (mk_is_codes(m)) {
                data[col + i] = (char)mk_code_of(mk_from_bits(pack.words[i]));
            } else {
                mk_store_float(m.type, data, col + i, mk_from_bits(pack.words[i]));
            }
        }
    } else {
        *mk_pack_at<TYPE, N>(m, row, col) = pack;
    }
}

template <int TYPE, int N>
MK_DEVICE void mk_store(const mk_matrix &m, int64_t row, int64_t col, const float (&values)[N],
                        float factor) {
    float scaled[N];
#pragma unroll
    for (int i = 0; i < N; i++) scaled[i] = values[i] * factor;
    mk_store(m, row, col, mk_make_pack<TYPE, N>(scaled));
}

/* A batch of a token's weights. The usual type is tested once, so the loads go out together. */
template <int BATCH>
MK_DEVICE void mk_load_weights(const mk_matrix &m, int64_t token, int first,
                               float (&weights)[BATCH]) {
    int count = (int)m.cols - first; /* none if the weights are absent */
    if (!MK_UNLIKELY(m.type != MK_F32)) {
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            weights[i] = i < count ? mk_floats(&m, token)[first + i] : 1;
    } else {
        uint16_t bits[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            bits[i] = i < count ? ((const uint16_t *)mk_row(&m, token))[first + i] : 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            weights[i] = m.type == MK_BF16 ? mk_from_bf16(bits[i]) : mk_from_f16(bits[i]);
    }
}

/* One term of a combine. A slot without a row adds -0, which changes no sum, not even a zero's
 * sign. */
template <bool FP8, int TYPE, int N>
MK_DEVICE void mk_add_pack(float (&sums)[N], const mk_pack<TYPE, N> &pack, float scale,
                           float weight, bool has_row) {
    float values[N], factor = has_row ? weight : -0.0F;
    mk_unpack(pack, values);
#pragma unroll
    for (int j = 0; j < N; j++)
        sums[j] = fmaf(factor, FP8 ? values[j] * scale : values[j], sums[j]);
}

/* Items of N elements; for FP8, whole blocks of them, so that a block's lanes make a team. */
static inline mk_items mk_pack_items(int64_t rows, int64_t cols, int n, bool whole_blocks) {
    return mk_make_items(rows, mk_ceil_div(whole_blocks ? mk_round_up(cols, MK_BLOCK) : cols, n));
}

/* The scale of the block that this lane's N values are part of. */
template <int N> MK_DEVICE float mk_team_scale(const mk_scales &scales, const float (&values)[N]) {
    float largest = fabsf(values[0]);
#pragma unroll
    for (int i = 1; i < N; i++) largest = vf_at_least(largest, fabsf(values[i])); /* keeps a NaN */
    return mk_block_scale(&scales, mk_team_max<MK_BLOCK / N>((int)mk_bits(largest)));
}

/* The whole warp calls this; lanes that are not `live` hold zeros. */
template <int TYPE, bool BY_MULTIPLIER, int N>
MK_DEVICE void mk_quantize_and_store(const mk_matrix &codes, const mk_scales &scales, int64_t row,
                                     int64_t col, const float (&values)[N], bool live) {
    float scale, multiplier;
    if (BY_MULTIPLIER) {
        float largest = 0;
#pragma unroll
        for (float value : values) largest = fmaxf(largest, fabsf(value));
        multiplier = mk_block_multiplier(&scales, mk_team_max<MK_BLOCK / N>((int)mk_bits(largest)));
        scale = 1.0F / multiplier;
    } else {
        scale = mk_team_scale(scales, values);
        multiplier = vf_reciprocal(scale);
    }
    if (!live) return;
    mk_store<mk_code_type(TYPE)>(codes, row, col, values, multiplier);
    if ((col & (MK_BLOCK - 1)) == 0) mk_set_scale(&scales, row, (uint64_t)col / MK_BLOCK, scale);
}
