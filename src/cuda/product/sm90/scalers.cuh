/* Scales for Hopper's decoding product. Whatever their type and shape, a warp for each panel brings
 * them into tables in shared memory. A table has MK_TABLE_GROUPS groups of a tile's 128 outputs:
 *
 *     decoder        a word                         its high half              its low half
 *     MXFP4          two factors, see below         the first                  the second
 *     NVFP4                                         times both shrinks
 *     INT4                                          times its shrink           the offset
 *     INT4, marked   mk_fused_int4_factors
 *     the wide ones  float32
 *
 * Wide INT4 has its offsets in a second table. MXFP4's first factor is the scale, up to 2, times
 * MK_E2M1_SHRINK. The second is the rest, and is valid only if the table is marked as needing it.
 * A multiplier lane's two outputs are neighbours. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/sm90/tiles.cuh"

/* Four spare entries spread a scaler's stores over the banks. */
enum {
    MK_TABLE_GROUPS = 8,
    MK_GROUP_ENTRIES = 2 * MK_PANEL + 4,
    MK_TABLE_ENTRIES = MK_TABLE_GROUPS * MK_GROUP_ENTRIES
};

/* The last is for FP8 tiles whose outputs are contiguous. */
enum mk_decoder {
    MK_MXFP4,
    MK_NVFP4,
    MK_INT4,
    MK_WIDE_E2M1,
    MK_WIDE_INT4,
    MK_WIDE_E4M3,
    MK_TURNED_E4M3
};

MK_INLINE int mk_table_bytes(mk_decoder decoder) {
    return MK_TABLES * MK_TABLE_ENTRIES * (decoder == MK_WIDE_INT4 ? 8 : 4);
}

/* Entries count on through all tables. */
template <typename P> MK_DEVICE uint32_t mk_word_at(P at, int entry) {
    return at.scales() + 4 * entry;
}

/* For two outputs, from where their words are. */
MK_DEVICE uint32_t mk_offsets_of(uint32_t words) {
    return words + 4 * MK_TABLES * MK_TABLE_ENTRIES;
}

MK_DEVICE int mk_entry_of_output(int output) { return output / 16 * 16 + output % 8 * 2; }

/* In a spare entry. */
template <typename P> MK_DEVICE uint32_t mk_mark_of(P at, int table, int half) {
    return mk_word_at(at, table * MK_TABLE_ENTRIES + 2 * MK_PANEL + half);
}

/* A lane has one group, for 16 outputs: lane / 8 and the fourth after it, of each eight. */
enum { MK_LANE_SCALES = 16 };

/* Returns whether the second factors are needed. */
MK_DEVICE bool mk_split_mxfp4_scales(uint32_t (&words)[MK_LANE_SCALES]) {
    constexpr uint32_t TWO = 128;
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t byte : words) largest = max(largest, byte);
    const auto first = [](uint32_t byte) { return (byte + 126) << 23; };
    if (!MK_UNLIKELY(__any_sync(MK_WARP, largest > TWO))) {
#pragma unroll
        for (uint32_t &word : words) word = first(word);
        return false;
    }
#pragma unroll
    for (uint32_t &word : words)
        word = first(min(word, TWO)) | (word == 255 ? 0x7fc0 : (max(word, TWO) - 1) << 7);
    return true;
}

/* Where a lane's scales lie, for one table. */
struct mk_scale_places {
    const mk_weights &w;
    int first, group, band_stride;
    const char *columns[2];

    __device__ mk_scale_places(mk_panel_source panel, int expert, int first_group)
        : w(*panel.weights), first(panel.first) {
        const int64_t stride = w.format == MK_FORMAT_FP8 ? 0 : w.scales.row_stride;
        group =
            min(first_group + (int)threadIdx.x % MK_TABLE_GROUPS, (w.inputs - 1) >> w.group_shift);
        band_stride = (int)(w.scales_by_outputs ? w.scales.col_stride : w.scales.row_stride);
        columns[0] = mk_scale_address(&w.scales, w.scales_by_outputs ? group : 0,
                                      w.scales_by_outputs ? 0 : group) +
                     expert * w.scales_stride + threadIdx.x % 32 / 8 * stride;
        columns[1] = columns[0] + 4 * stride;
    }
    __device__ int eight(int i) const { return min(first + i / 2 * 8, w.outputs - 8); }
    __device__ int output(int i) const { return eight(i) + threadIdx.x % 32 / 8 + i % 2 * 4; }
    __device__ const char *address(int i, int band_shift = 0) const {
        const char *sum; /* one instruction, where the compiler would take five */
        asm("mad.wide.s32 %0, %1, %2, %3;"
            : "=l"(sum)
            : "r"(eight(i) >> band_shift), "r"(band_stride), "l"(columns[i % 2]));
        __builtin_assume(__isGlobal(sum));
        return sum;
    }
};

/* `offsets` is null but for wide INT4. */
template <int TYPE, typename P>
MK_DEVICE void mk_put_table(P at, int half, unsigned &tables,
                            const uint32_t (&words)[MK_LANE_SCALES], bool marked,
                            const float *offsets = nullptr) {
    const int table = tables % MK_TABLES;
    const uint32_t first =
        mk_word_at(at, table * MK_TABLE_ENTRIES + threadIdx.x % MK_TABLE_GROUPS * MK_GROUP_ENTRIES +
                           half * MK_PANEL + mk_entry_of_output(threadIdx.x % 32 / 8));
    mk_await_phase(at.table_empty(table), (tables++ / MK_TABLES + 1) % 2);
#pragma unroll
    for (int pair = 0; pair < MK_LANE_SCALES / 2; pair++) {
        const int i = pair / 2 * 4 + pair % 2;
        const uint32_t to = first + 4 * mk_entry_of_output(pair / 2 * 16 + pair % 2 * 4);
        mk_shared<uint2>(to) = {words[i], words[i + 2]};
        if (offsets)
            mk_shared<uint32_t>(mk_offsets_of(to)) =
                mk_round_pair<TYPE>(offsets[i], offsets[i + 2]);
    }
    if (threadIdx.x % 32 == 0) mk_shared<int>(mk_mark_of(at, table, half)) = marked;
    mk_arrive(at.table_full(table));
}

/* MXFP4 and NVFP4 use a table up sooner than a load returns, so two are loaded at once. */
template <int TYPE, typename P>
MK_DEVICE void mk_fill_from_bytes(P at, mk_decoder decoder, mk_panel_source panel, int expert,
                                  int group, int half, unsigned &tables) {
    const mk_scale_places places(panel, expert, group);
    const bool has_second = places.group + MK_TABLE_GROUPS < places.w.scales.blocks;
    uint32_t both[2][MK_LANE_SCALES];
#pragma unroll
    for (int i = 0; i < MK_LANE_SCALES; i++) {
        const uint8_t *first = (const uint8_t *)places.address(i);
        both[0][i] = *first;
        both[1][i] = has_second ? first[MK_TABLE_GROUPS] : 0;
    }
#pragma unroll
    for (int table = 0; table < 2; table++) {
        if (table && group + MK_TABLE_GROUPS >= panel.weights->scales.blocks) break;
        bool marked = false;
        if (TYPE == MK_BF16 && decoder == MK_MXFP4) {
            marked = mk_split_mxfp4_scales(both[table]);
        } else {
#pragma unroll
            for (uint32_t &word : both[table]) {
                const float scale =
                    mk_from_e4m3_pair(word).x * (MK_E2M1_SHRINK<TYPE> / MK_NVFP4_SHRINK);
                word = TYPE == MK_BF16 ? mk_bits(scale) : mk_round_pair<TYPE>(0, scale);
            }
        }
        mk_put_table<TYPE>(at, half, tables, both[table], marked);
    }
}

/* Only narrow blocks are bound by decoding. */
template <int TYPE, typename P> constexpr bool MK_FUSES_INT4 = (TYPE == MK_BF16) & P::IS_NARROW;

template <int TYPE, typename P>
MK_DEVICE void mk_fill_from_floats(P at, mk_decoder decoder, mk_panel_source panel, int expert,
                                   int group, int half, unsigned &tables) {
    const mk_scale_places places(panel, expert, group);
    const mk_weights &w = places.w;
    const int band_shift = w.format == MK_FORMAT_FP8 ? mk_log2_ceil(MK_BLOCK) : 0;
    float scales[MK_LANE_SCALES], offsets[MK_LANE_SCALES];
    mk_load_scales(
        w.scales.type, [&](int i) { return places.address(i, band_shift); }, scales);
#pragma unroll
    for (float &offset : offsets) offset = mk_int4_offset<TYPE>(MK_INT4_ZERO);
    if (w.zero_points.data) {
#pragma unroll
        for (int i = 0; i < MK_LANE_SCALES; i++)
            offsets[i] = mk_int4_offset<TYPE>(
                mk_zero_points_of_line(&w, expert, places.output(i))[places.group]);
    }
    /* Past the last input a code is 0, which in INT4 is no zero. */
    const bool is_past = group + threadIdx.x % MK_TABLE_GROUPS > places.group;
    const float factor = w.format != MK_FORMAT_INT4 ? 1 : is_past ? 0 : MK_INT4_SHRINK<TYPE>;
    uint32_t words[MK_LANE_SCALES];
    if (MK_FUSES_INT4<TYPE, P> && decoder == MK_INT4 && !w.zero_points.data) {
        bool fits = true;
#pragma unroll
        for (int i = 0; i < MK_LANE_SCALES; i++) {
            fits &= fabsf(scales[i]) < MK_FUSED_INT4_LIMIT;
            words[i] = mk_fused_int4_factors(is_past ? 0 : scales[i]);
        }
        if (__all_sync(MK_WARP, fits)) return mk_put_table<TYPE>(at, half, tables, words, true);
    }
#pragma unroll
    for (int i = 0; i < MK_LANE_SCALES; i++)
        words[i] = decoder == MK_INT4 ? mk_round_pair<TYPE>(offsets[i], scales[i] * factor)
                                      : mk_bits(scales[i] * factor);
    if (MK_UNLIKELY(decoder == MK_WIDE_INT4)) {
        mk_put_table<TYPE>(at, half, tables, words, false, offsets);
    } else {
        mk_put_table<TYPE>(at, half, tables, words, false);
    }
}

/* A table takes a few bytes from each line, and would wait for memory every time. */
MK_DEVICE void mk_prefetch_scales(mk_panel_source panel, int expert) {
    constexpr int LONGEST_LINE = 2048;
    const mk_weights &w = *panel.weights;
    const int64_t stride = w.scales.row_stride;
    const int lines = min(w.outputs - panel.first, MK_PANEL) - 1;
    if (w.format != MK_FORMAT_FP8 && lines > 0 && stride > 0 && stride <= LONGEST_LINE &&
        mk_elect())
        mk_prefetch_range(w.scales.data + expert * w.scales_stride + panel.first * stride,
                          (int)(lines * stride + w.scales.blocks * w.scales.col_stride));
}

template <int TYPE, typename P>
MK_DEVICE void mk_bring_scales(const mk_tiled_product &a, mk_decoder decoder, P at, int half) {
    const int last_group = (a.p.weights.inputs - 1) >> a.p.weights.group_shift;
    unsigned tables = 0;
    MK_FOR_TILES(tile, at) {
        const mk_panel_source panel = mk_source_of_panel(a, mk_own_tile(tile, at).block, half);
        mk_prefetch_scales(panel, tile.expert);
        if (decoder == MK_MXFP4 || decoder == MK_NVFP4) {
#pragma unroll 1
            for (int group = 0; group <= last_group; group += 2 * MK_TABLE_GROUPS)
                mk_fill_from_bytes<TYPE>(at, decoder, panel, tile.expert, group, half, tables);
        } else {
#pragma unroll 1
            for (int group = 0; group <= last_group; group += MK_TABLE_GROUPS)
                mk_fill_from_floats<TYPE>(at, decoder, panel, tile.expert, group, half, tables);
        }
    }
}
