/* The sm80 product's main loop for FP8 weights. The four warps stand side by side. For each slice
 * of 64 inputs a warp decodes its own outputs' codes into registers, sums from zero, and scales.
 *
 * ldmatrix moves two codes as one element. So that this does no harm where outputs are contiguous,
 * a lane has the neighbouring outputs 2 * (lane / 4) and one more of each fragment. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/sm80/stages.cuh"

/* A slice of the 16 outputs from the tile's output `first` on. */
template <int TYPE, typename S>
MK_DEVICE void mk_decode_slice(uint4 (&fragments)[MK_STEPS], uint32_t (&nans)[2], uint32_t stage,
                               int slice, int first) {
    const uint32_t half = stage + first / S::HALF * S::HALF_BYTES;
    const int lane = threadIdx.x % 32, within = first % S::HALF;
    const auto widen = [&](uint32_t even, uint32_t odd, uint32_t later_even, uint32_t later_odd) {
        return uint4{mk_widen_codes<TYPE>(even, nans[0]), mk_widen_codes<TYPE>(odd, nans[1]),
                     mk_widen_codes<TYPE>(later_even, nans[0]),
                     mk_widen_codes<TYPE>(later_odd, nans[1])};
    };
    if constexpr (S::BY_OUTPUTS) {
        /* Each word has two inputs: the even output's in bytes 0 and 2, the odd one's in 1 and 3.
         */
        const uint32_t aim = mk_swizzle(lane * S::PITCH + within, S::PITCH);
#pragma unroll
        for (int step = 0; step < MK_STEPS; step += 2) {
            const uint4 w = mk_load_matrices<true>(
                half + aim + (slice * MK_DEPTH + step * MK_FRAGMENT) * S::PITCH);
            fragments[step] = widen(w.x << 8, w.x, w.y << 8, w.y);
            fragments[step + 1] = widen(w.z << 8, w.z, w.w << 8, w.w);
        }
    } else {
        /* Of eight codes, number 2 * (lane % 4) goes to byte 1, and the next to byte 3. */
        const int choice = 0x1000 + lane % 4 * 0x2020, line = within + lane / 4 * 2;
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            const int input = slice * MK_DEPTH + step * MK_FRAGMENT;
            const uint4 a = *mk_shared_at<uint4>(half +
                                                 (mk_swizzle(line * S::PITCH, S::PITCH) ^ input)),
                        b = *mk_shared_at<uint4>(
                            half + (mk_swizzle((line + 1) * S::PITCH, S::PITCH) ^ input));
            fragments[step] = widen(__byte_perm(a.x, a.y, choice), __byte_perm(b.x, b.y, choice),
                                    __byte_perm(a.z, a.w, choice), __byte_perm(b.z, b.w, choice));
        }
    }
}

/* `rows` is the slice's panel. Each of its SPANS parts is summed from zero, and scaled. */
template <int TYPE, typename S, int SPANS>
MK_DEVICE void mk_add_slice(float4 (&sums)[S::M][S::ROWS / 8],
                            const uint4 (&weights)[S::M][MK_STEPS],
                            const float2 (&scales)[SPANS][S::M], uint32_t rows, int count) {
    constexpr int STEPS = MK_STEPS / SPANS;
#pragma unroll
    for (int row = 0; row < S::ROWS; row += MK_FRAGMENT) {
        if (row && row % S::RUN_STEP == 0 && row >= count) break;
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            float4 parts[S::M][2] = {};
#pragma unroll
            for (int step = span * STEPS; step < (span + 1) * STEPS; step++) {
                uint4 left[S::M], right[1];
#pragma unroll
                for (int i = 0; i < S::M; i++) left[i] = weights[i][step];
                mk_load_fragments<false, MK_ROW_PITCH, 0>(
                    right, rows + row * MK_ROW_PITCH, mk_aim<false, MK_ROW_PITCH>(false, 0), step);
                mk_multiply_fragments<TYPE>(parts, left, right);
            }
#pragma unroll
            for (int i = 0; i < 2 * S::M; i++) {
                const float4 part = parts[i / 2][i % 2];
                const float2 scale = scales[span][i / 2];
                float4 &sum = sums[i / 2][row / 8 + i % 2];
                sum = {fmaf(part.x, scale.x, sum.x), fmaf(part.y, scale.x, sum.y),
                       fmaf(part.z, scale.y, sum.z), fmaf(part.w, scale.y, sum.w)};
            }
        }
    }
}

template <typename S>
MK_DEVICE void mk_store_decoded_sums(const float4 (&sums)[S::M][S::ROWS / 8],
                                     const uint32_t (&nans)[S::M][2]) {
#pragma unroll
    for (int i = 0; i < S::M; i++) {
        const int output = mk_warp_output<S>() + i * MK_FRAGMENT + threadIdx.x % 32 / 4 * 2;
        const float even = mk_saw_nan(nans[i][0]) ? NAN : 1, odd = mk_saw_nan(nans[i][1]) ? NAN : 1;
#pragma unroll
        for (int j = 0; j < S::ROWS / 8; j++) {
            const int line = 8 * j + threadIdx.x % 4 * 2;
            const float4 sum = sums[i][j];
            *(float2 *)mk_sum_at<2 * S::HALF>(line, output) = {sum.x * even, sum.z * odd};
            *(float2 *)mk_sum_at<2 * S::HALF>(line + 1, output) = {sum.y * even, sum.w * odd};
        }
    }
}

/* Each lane fetches the scale of one of its warp's outputs, a stage ahead. */
template <int TYPE, typename S>
MK_DEVICE void mk_multiply_codes(const mk_product &p, const mk_tiling &t, const mk_tile &tile) {
    static_assert((int)MK_DEPTH == MK_SCALED_INPUTS && MK_BLOCK % S::DEPTH == 0 &&
                  S::WARP_OUTPUTS <= 32);
    const int first = mk_warp_output<S>(), own = first + threadIdx.x % S::WARP_OUTPUTS;
    mk_own_rows<S> rows;
    mk_fill_stages<S>(p, t, tile, rows);
    float4 sums[S::M][S::ROWS / 8] = {};
    uint32_t nans[S::M][2] = {}, stage = S::FIRST, vacant = S::LAST;

    float scale = mk_scale_at(p, t, S::HALF, own, 0);
#pragma unroll 1
    for (int position = 0; position == 0 || position < t.end; position += S::DEPTH) {
        const int ahead = position + (S::STAGES - 1) * S::DEPTH;
        float2 scales[1][S::M];
#pragma unroll
        for (int i = 0; i < S::M; i++) {
            const int output = i * MK_FRAGMENT + threadIdx.x % 32 / 4 * 2;
            scales[0][i] = {__shfl_sync(MK_WARP, scale, output),
                            __shfl_sync(MK_WARP, scale, output + 1)};
        }
        mk_await_copies<S::STAGES - 2>();
        mk_copy_weights<S, false>(p, t, vacant, ahead);
        mk_copy_rows<S, false>(p, t, tile, rows, vacant, ahead);
        scale = mk_scale_at(p, t, S::HALF, own, position + S::DEPTH);
        mk_read_table(0, rows); /* there are no registers to keep them in */
        mk_copy_weights<S, true>(p, t, vacant, ahead);
        mk_copy_rows<S, true>(p, t, tile, rows, vacant, ahead);
        mk_commit_copies();
#pragma unroll
        for (int slice = 0; slice < S::SLICES; slice++) {
            uint4 weights[S::M][MK_STEPS];
#pragma unroll
            for (int i = 0; i < S::M; i++)
                mk_decode_slice<TYPE, S>(weights[i], nans[i], stage, slice,
                                         first + i * MK_FRAGMENT);
            /* A slice past the last input must add 0 even if the scale is infinite. */
            if (slice && mk_input_at(t, position) + slice * MK_DEPTH >= p.weights.inputs)
                memset(scales, 0, sizeof scales);
            mk_add_slice<TYPE, S>(sums, weights, scales,
                                  stage + 2 * S::HALF_BYTES + slice * S::SLICE_BYTES, tile.count);
        }
        vacant = stage;
        stage = mk_next_stage<S>(stage);
    }
    mk_await_copies<0>(); /* of zeros, past the last input */
    mk_store_decoded_sums<S>(sums, nans);
}
