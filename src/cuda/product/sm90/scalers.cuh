/* Scales for Hopper's decoding product. Whatever their type and shape, a warp for each panel brings
 * them into tables in shared memory, as the decoder has prepared them. A table has MK_TABLE_GROUPS
 * groups of a tile's 128 outputs, and says whether they are prepared for the decoder's shortcut.
 * Any offsets are in a second table. A consumer lane's two outputs are neighbours. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm90/tiles.cuh"

/* Four spare entries spread a scaler's stores over the banks. */
enum {
    MK_TABLE_GROUPS = 8,
    MK_GROUP_ENTRIES = 2 * MK_PANEL + 4,
    MK_TABLE_ENTRIES = MK_TABLE_GROUPS * MK_GROUP_ENTRIES,
    MK_TABLES_BYTES = 4 * MK_TABLES * MK_TABLE_ENTRIES
};

/* Entries count on through all tables. */
template <typename P> MK_DEVICE uint32_t mk_word_at(P at, int entry) {
    return at.scales() + 4 * entry;
}

MK_DEVICE int mk_entry_of_output(int output) { return output / 16 * 16 + output % 8 * 2; }

/* In a spare entry. */
template <typename P> MK_DEVICE uint32_t mk_shortcut_flag(P at, int table, int half) {
    return mk_word_at(at, table * MK_TABLE_ENTRIES + 2 * MK_PANEL + half);
}

/* A lane has one group, for 16 outputs: lane / 8 and the fourth after it, of each eight. */
enum { MK_LANE_SCALES = 16 };
static_assert(32 * MK_LANE_SCALES == MK_PANEL * MK_TABLE_GROUPS);

/* Where a lane's scales lie, for one table. */
struct mk_scale_places {
    const mk_weights &w;
    int first, group, band_shift, band_stride;
    const char *columns[2];

    __device__ mk_scale_places(mk_panel_source panel, bool in_tiles, int expert, int first_group)
        : w(*panel.weights), first(panel.first), band_shift(in_tiles ? mk_log2_ceil(MK_BLOCK) : 0) {
        const int64_t stride = in_tiles ? 0 : w.scales.row_stride;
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
    __device__ const char *address(int i) const {
        const char *sum; /* one instruction, where the compiler would take five */
        asm("mad.wide.s32 %0, %1, %2, %3;"
            : "=l"(sum)
            : "r"(eight(i) >> band_shift), "r"(band_stride), "l"(columns[i % 2]));
        __builtin_assume(__isGlobal(sum));
        return sum;
    }
};

/* `words(i)` prepares the lane's scale i. */
template <bool HAS_OFFSETS, typename P, typename Words>
MK_DEVICE void mk_put_table(P at, int half, unsigned &tables, bool is_shortcut, Words words) {
    const int table = tables % MK_TABLES;
    const uint32_t first =
        mk_word_at(at, table * MK_TABLE_ENTRIES + threadIdx.x % MK_TABLE_GROUPS * MK_GROUP_ENTRIES +
                           half * MK_PANEL + mk_entry_of_output(threadIdx.x % 32 / 8));
    mk_await_phase(at.table_empty(table), (tables++ / MK_TABLES + 1) % 2);
#pragma unroll
    for (int pair = 0; pair < MK_LANE_SCALES / 2; pair++) {
        const int i = pair / 2 * 4 + pair % 2;
        const uint32_t to = first + 4 * mk_entry_of_output(pair / 2 * 16 + pair % 2 * 4);
        const mk_scale_words low = words(i), high = words(i + 2);
        mk_shared<uint2>(to) = {low.scale, high.scale};
        if (HAS_OFFSETS) mk_shared<uint2>(to + MK_TABLES_BYTES) = {low.offsets, high.offsets};
    }
    if (threadIdx.x % 32 == 0) mk_shared<int>(mk_shortcut_flag(at, table, half)) = is_shortcut;
    mk_arrive(at.table_full(table));
}

template <typename D, typename P>
MK_DEVICE void mk_prepare_table(P at, int half, unsigned &tables, const mk_scale_places &places,
                                int expert, mk_type type,
                                const uint32_t (&stored)[MK_LANE_SCALES]) {
    const bool has_zero_points = D::HAS_ZERO_POINTS && places.w.zero_points.data;
    if constexpr (D::HAS_SHORTCUT) {
        bool allowed = !has_zero_points;
#pragma unroll
        for (const uint32_t scale : stored) allowed &= D::allows_shortcut(scale);
        if (__all_sync(MK_WARP, allowed))
            return mk_put_table<false>(at, half, tables, true, [&](int i) {
                return mk_scale_words{D::prepare_shortcut(stored[i])};
            });
    }
    int zero_points[MK_LANE_SCALES];
#pragma unroll
    for (int &zero_point : zero_points) zero_point = MK_INT4_ZERO;
    if (has_zero_points) {
#pragma unroll
        for (int i = 0; i < MK_LANE_SCALES; i++)
            zero_points[i] =
                mk_zero_points_of_line(&places.w, expert, places.output(i))[places.group];
    }
    mk_put_table<D::HAS_OFFSETS>(at, half, tables, false, [&](int i) {
        return D::prepare(mk_scale_from_bits(type, stored[i]), zero_points[i]);
    });
}

/* A table of fixed groups is used up sooner than a load returns, so two are loaded at once. */
template <typename D, typename P>
MK_DEVICE void mk_fill_tables(P at, mk_panel_source panel, int expert, int half, unsigned &tables) {
    constexpr int AT_ONCE = D::HAS_FIXED_GROUPS ? 2 : 1;
    const mk_weights &w = *panel.weights;
    const int groups = ((w.inputs - 1) >> w.group_shift) + 1;
#pragma unroll 1
    for (int group = 0; group < groups; group += AT_ONCE * MK_TABLE_GROUPS) {
        const mk_scale_places places(panel, D::BITS == 8 && mk_has(w.format, MK_TILES), expert,
                                     group);
        uint32_t stored[AT_ONCE][MK_LANE_SCALES] = {};
        mk_type type = mk_scale_type<D>(w);
        if constexpr (D::SCALE_TYPE == MK_GENERAL) {
            float scales[MK_LANE_SCALES];
            mk_load_scales(
                type, [&](int i) { return places.address(i); }, scales);
            memcpy(stored, scales, sizeof scales);
            type = MK_F32;
        } else {
#pragma unroll
            for (int i = 0; i < MK_LANE_SCALES; i++) {
                const char *first = places.address(i);
                stored[0][i] = mk_load_scale_bits(type, first);
                if (AT_ONCE == 2 && places.group + MK_TABLE_GROUPS < groups)
                    stored[AT_ONCE - 1][i] =
                        mk_load_scale_bits(type, first + MK_TABLE_GROUPS * mk_size(type));
            }
        }
        /* Past the last input a code is 0, which less a zero point is no zero. */
        if (D::HAS_ZERO_POINTS && group + threadIdx.x % MK_TABLE_GROUPS >= groups)
            memset(stored, 0, sizeof stored);
#pragma unroll
        for (int i = 0; i < AT_ONCE && (!i || group + MK_TABLE_GROUPS < groups); i++)
            mk_prepare_table<D>(at, half, tables, places, expert, type, stored[i]);
    }
}

/* A table takes a few bytes from each line, and would wait for memory every time. For one lane. */
MK_DEVICE void mk_prefetch_scales(mk_panel_source panel, int expert) {
    constexpr int LONGEST_LINE = 2048;
    const mk_weights &w = *panel.weights;
    const int64_t stride = w.scales.row_stride;
    const int lines = min(w.outputs - panel.first, MK_PANEL) - 1;
    if (!mk_has(w.format, MK_TILES) && lines > 0 && stride > 0 && stride <= LONGEST_LINE)
        mk_prefetch_range(w.scales.data + expert * w.scales_stride + panel.first * stride,
                          (int)(lines * stride + w.scales.blocks * w.scales.col_stride));
}

template <int TYPE, typename P>
MK_DEVICE void mk_bring_scales(const mk_tiled_product &a, mk_decoder decoder, P at, int half) {
    unsigned tables = 0;
    MK_FOR_TILES(tile, at) {
        const mk_panel_source panel = mk_source_of_panel(a, mk_own_tile(tile, at).block, half);
        if (mk_elect()) mk_prefetch_scales(panel, tile.expert);
        mk_with_decoder<TYPE>(decoder, [&](auto d) {
            mk_fill_tables<decltype(d)>(at, panel, tile.expert, half, tables);
        });
    }
}
