/* The scales and zero points of a tile, for some inputs. A block reads them into a table in shared
 * memory in one form, whatever their type and shape. Scales past the matrix are 0.
 *
 *                  a line of the table     its entries
 *     usually      a group of inputs       the tile's outputs
 *     ACROSS       a fragment's outputs    inputs
 *
 * The second is for groups that run along the outputs, as in a backward pass. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm80/stages.cuh"

template <bool SHORT, bool ACROSS> struct mk_scale_table {
    static constexpr int HALF = mk_tile_shape<SHORT>::HALF, SIZE = 2048,
                         LINES = ACROSS ? 2 * HALF / MK_FRAGMENT : SIZE / (2 * HALF),
                         ENTRIES = SIZE / LINES;
    /* Two spare entries spread a column over the banks. */
    alignas(8) float scales[LINES][ENTRIES + 2];
    alignas(4) uint16_t offsets[LINES][ENTRIES + 2];

    MK_DEVICE bool is_used_up(const mk_weights &w, int input) {
        return (input & (ACROSS ? ENTRIES - 1 : ((int64_t)LINES << w.group_shift) - 1)) == 0;
    }

    /* Neighbouring threads take neighbouring lines, as those lie together in memory. */
    template <int TYPE>
    __device__ __forceinline__ void fill(const mk_product &p, const mk_tile &tile,
                                         bool of_more_inputs, int first_input) {
        constexpr int BATCH = 8, STEP = MK_THREADS / LINES;
        static_assert(HALF % (BATCH * STEP) == 0 || ACROSS, "a batch is of one matrix");
        const int line = threadIdx.x % LINES,
                  band_shift = p.weights.format == MK_FORMAT_FP8 ? mk_log2_ceil(MK_BLOCK) : 0;
#pragma unroll 1
        for (int first = threadIdx.x / LINES; first < ENTRIES; first += BATCH * STEP) {
            const mk_column column = mk_column_in_tile(p, tile, HALF, of_more_inputs,
                                                       ACROSS ? line * MK_FRAGMENT : first);
            const mk_weights *w = column.weights;
            const int64_t own_input =
                first_input + (ACROSS ? first : (int64_t)line << w->group_shift);
            const auto output = [&](int i) {
                return min(column.output + (ACROSS ? 0 : i * STEP), w->outputs - 1);
            };
            const auto input = [&](int i) { return own_input + (ACROSS ? i * STEP : 0); };
            const auto within = [&](int i) { return (int)mk_min(input(i), w->inputs - 1); };
            const auto address = [&](int i) {
                const bool transposed = w->scales_by_outputs;
                const mk_scales row = mk_scale_row_of(
                    w, tile.expert, (transposed ? within(i) : output(i)) >> band_shift);
                return mk_scale_address(&row, 0,
                                        (transposed ? output(i) : within(i)) >> w->group_shift);
            };
            float found[BATCH];
            int zero_points[BATCH];
            mk_load_scales(w->scales.type, address, found);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                zero_points[i] = ACROSS ? mk_int4_zero_point(w, tile.expert, within(i), output(i))
                                        : mk_int4_zero_point(w, tile.expert, output(i), within(i));
            const float factor = mk_global_scale(w, tile.expert) == 0 ? 0
                                 : w->format == MK_FORMAT_NVFP4
                                     ? 1 / mk_nvfp4_decoder<TYPE>::SUM_FACTOR
                                 : w->format == MK_FORMAT_INT4 ? MK_INT4_SHIFT<TYPE>
                                                               : 1;
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                scales[line][first + i * STEP] = input(i) < w->inputs ? found[i] * factor : 0;
                offsets[line][first + i * STEP] =
                    (uint16_t)mk_round_pair<TYPE>(mk_int4_offset<TYPE>(zero_points[i]), 0);
            }
        }
    }

    /* The rest is for the lane's part of the fragment that begins at these. */
    MK_DEVICE int2 place_of(const mk_weights &w, int input, int output) {
        if (ACROSS) return {output / MK_FRAGMENT, input % ENTRIES + (int)threadIdx.x % 4 * 2};
        return {(input >> w.group_shift) & (LINES - 1), output + (int)threadIdx.x % 32 / 4 * 2};
    }

    __device__ __forceinline__ uint4 offsets_at(int2 place) const {
        const uint32_t *own = (const uint32_t *)&offsets[place.x][place.y];
        if (ACROSS) return {own[0], own[0], own[4], own[4]};
        const uint32_t even = mk_twice<false>(*own), odd = mk_twice<true>(*own);
        return {even, odd, even, odd};
    }

    template <int TYPE, bool NARROW>
    __device__ __forceinline__ void scale(uint4 &fragment, int2 place) const {
        const float2 *own = (const float2 *)&scales[place.x][place.y];
        const auto apply = [](uint32_t &pair, float first, float second) {
            pair = NARROW ? mk_multiply_pairs<TYPE>(pair, mk_round_pair<TYPE>(first, second))
                          : mk_scale_in_f32<TYPE>(pair, first, second);
        };
        const float2 early = own[0], late = own[ACROSS ? 4 : 0];
        apply(fragment.x, early.x, ACROSS ? early.y : early.x);
        apply(fragment.y, ACROSS ? early.x : early.y, early.y);
        apply(fragment.z, late.x, ACROSS ? late.y : late.x);
        apply(fragment.w, ACROSS ? late.x : late.y, late.y);
    }
};
