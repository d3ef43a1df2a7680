/* The scales and zero points of a tile of weights in groups, for some inputs. A block reads them
 * into shared memory in one form, whatever their type and shape. Scales past the matrix are 0. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/sm80/stages.cuh"

struct mk_group_scale {
    float scale;
    uint16_t offset; /* the negated zero point, as mk_widen_nibbles takes it */
};

/* Which scales a thread reads: those of an output and an input, and of some steps further. */
struct mk_scale_walk {
    mk_column column;
    int64_t input;
    int output_step, input_step;
};

/* All loads go out before the first is used, so that they share one wait. For that none may be
 * under a condition of its own, and those past the edge read the matrix's first scale. */
template <int TYPE, bool IS_INT4, int COUNT>
MK_DEVICE void mk_read_group_scales(const mk_tile &tile, const mk_scale_walk &walk,
                                    mk_group_scale (&found)[COUNT]) {
    const mk_weights *w = walk.column.weights;
    const auto is_live = [&](int i) {
        return i * walk.output_step < walk.column.outputs_left &&
               walk.input + i * walk.input_step < w->inputs;
    };
    const auto output = [&](int i) {
        return is_live(i) ? walk.column.output + i * walk.output_step : 0;
    };
    const auto input = [&](int i) {
        return is_live(i) ? (int)walk.input + i * walk.input_step : 0;
    };
    uint32_t stored[COUNT];
    int zero_points[COUNT];
    const auto load = [&](auto element) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const bool turned = w->scales_by_outputs;
            const mk_scales row =
                mk_scales_of_line(w->format, w, tile.expert, turned ? input(i) : output(i));
            stored[i] = *(const decltype(element) *)mk_scale_address(
                &row, 0, (turned ? output(i) : input(i)) >> w->group_shift);
        }
    };
    const mk_type type = w->scales.type;
    type == MK_F32 ? load(uint32_t{}) : mk_size(type) == 2 ? load(uint16_t{}) : load(uint8_t{});
#pragma unroll
    for (int &zero_point : zero_points) zero_point = MK_INT4_ZERO;
    if (IS_INT4 && w->zero_points.data) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            zero_points[i] = mk_zero_point_at(w, tile.expert, output(i), input(i));
    }
    const float shrink = IS_INT4 ? mk_int4_shrink(TYPE) : 1,
                factor = shrink * mk_global_scale(w, tile.expert);
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float scale = type == MK_F32                 ? mk_from_bits(stored[i])
                            : type == MK_BF16              ? mk_from_bits(stored[i] << 16)
                            : type == MK_F16               ? mk_from_f16((uint16_t)stored[i])
                            : w->format == MK_FORMAT_NVFP4 ? mk_decode_e4m3(stored[i])
                                                           : mk_from_e8m0(stored[i]),
                    offset = (float)-zero_points[i] / shrink;
        found[i] = {is_live(i) ? scale * factor : 0,
                    TYPE == MK_BF16 ? mk_to_bf16(offset) : mk_to_f16(offset)};
    }
}

/* Groups that run along the inputs. SPAN inputs share a scale, which multiplies their sum. */
template <int TYPE, bool SHORT, bool IS_INT4, int SPAN> struct mk_scales_of_sums {
    static constexpr int HALF = mk_tile_shape<SHORT>::HALF, GROUPS = SHORT && !IS_INT4 ? 64 : 32,
                         SPANS = MK_DEPTH / SPAN;
    /* Two spare columns spread a column's groups over the banks. */
    alignas(8) float scales[GROUPS][2 * HALF + 2];
    alignas(4) uint16_t offsets[IS_INT4 ? GROUPS : 1][2 * HALF + 2];

    MK_DEVICE bool is_used_up(const mk_weights &w, int input) {
        return (input & (((int64_t)GROUPS << w.group_shift) - 1)) == 0;
    }

    /* Neighbouring threads take neighbouring groups, as those lie together. */
    __device__ __forceinline__ void fill(const mk_product &p, const mk_tile &tile,
                                         bool of_more_inputs, int first_input) {
        const int group = threadIdx.x % GROUPS;
        const int64_t input = first_input + ((int64_t)group << p.weights.group_shift);
#pragma unroll 1
        for (int col = threadIdx.x / GROUPS; col < 2 * HALF; col += HALF) {
            constexpr int STEP = MK_THREADS / GROUPS;
            mk_group_scale found[HALF / STEP];
            mk_read_group_scales<TYPE, IS_INT4>(
                tile, {mk_column_in_tile(p, tile, HALF, of_more_inputs, col), input, STEP, 0},
                found);
#pragma unroll
            for (int i = 0; i < HALF / STEP; i++) {
                scales[group][col + i * STEP] = found[i].scale;
                if (IS_INT4) offsets[group][col + i * STEP] = found[i].offset;
            }
        }
    }

    /* These two are for the lane's outputs of the fragment that begins at `first`. */
    __device__ __forceinline__ float2 scales_at(const mk_weights &w, int input, int first) const {
        return *(const float2 *)&scales[(input >> w.group_shift) & (GROUPS - 1)]
                                       [first + threadIdx.x % 32 / 4 * 2];
    }

    __device__ __forceinline__ uint4 offsets_at(const mk_weights &w, int input, int first) const {
        if (!IS_INT4) return {};
        const uint32_t two = *(const uint32_t *)&offsets[(input >> w.group_shift) & (GROUPS - 1)]
                                                        [first + threadIdx.x % 32 / 4 * 2],
                       even = __byte_perm(two, 0, 0x1010), odd = __byte_perm(two, 0, 0x3232);
        return {even, odd, even, odd};
    }
};

/* Groups that run along the outputs, as in a backward pass. Each input then has a scale of its own
 * for a fragment, so scales go into the weights. They are the sum of two bfloat16. */
template <bool SHORT, bool IS_INT4> struct mk_scales_of_weights {
    static constexpr int HALF = mk_tile_shape<SHORT>::HALF, FRAGMENTS = 2 * HALF / MK_FRAGMENT,
                         INPUTS = 2048 / FRAGMENTS;
    typedef uint16_t table[FRAGMENTS][INPUTS + 2];
    alignas(4) table highs, lows, offsets;

    MK_DEVICE bool is_used_up(const mk_weights &, int input) { return input % INPUTS == 0; }

    __device__ __forceinline__ void fill(const mk_product &p, const mk_tile &tile,
                                         bool of_more_inputs, int first_input) {
        constexpr int STEP = MK_THREADS / FRAGMENTS;
        const int fragment = threadIdx.x % FRAGMENTS, own = threadIdx.x / FRAGMENTS;
        const mk_column column =
            mk_column_in_tile(p, tile, HALF, of_more_inputs, fragment * MK_FRAGMENT);
        mk_group_scale found[INPUTS / STEP];
        mk_read_group_scales<MK_BF16, IS_INT4>(tile, {column, (int64_t)first_input + own, 0, STEP},
                                               found);
#pragma unroll
        for (int i = 0; i < INPUTS / STEP; i++) {
            const int at = own + i * STEP;
            const uint16_t high = highs[fragment][at] = mk_to_bf16(found[i].scale);
            lows[fragment][at] = mk_to_bf16(found[i].scale - mk_from_bits((uint32_t)high << 16));
            if (IS_INT4) offsets[fragment][at] = found[i].offset;
        }
    }

    /* For each word of the lane's fragment, of the step that begins at `input`. */
    MK_DEVICE uint4 words_at(const table &of, int input, int first) {
        const uint16_t *own =
            &of[first / MK_FRAGMENT][(input & (INPUTS - 1)) + threadIdx.x % 4 * 2];
        const uint32_t early = *(const uint32_t *)own, late = *(const uint32_t *)(own + 8);
        return {early, early, late, late};
    }

    __device__ __forceinline__ uint4 offsets_at(const mk_weights &, int input, int first) const {
        return IS_INT4 ? words_at(offsets, input, first) : uint4{};
    }
};
