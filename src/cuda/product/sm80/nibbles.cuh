/* From a stage of 4-bit codes to left fragments. As for FP8, a lane has the neighbouring outputs
 * 2 * (lane / 4) and one more of each fragment. */
#pragma once

#include "cuda/product/decode.cuh"
#include "cuda/product/sm80/stages.cuh"

/* A slice of the 16 outputs from the tile's output `first` on. `offsets(step)` has the negated zero
 * points for each word of that step's fragment. */
template <int TYPE, bool IS_INT4, typename S, typename Offsets>
MK_DEVICE void mk_decode_nibbles(uint4 (&fragments)[MK_STEPS], uint32_t stage, int slice, int first,
                                 Offsets offsets) {
    const uint32_t half = stage + first / S::HALF * S::HALF_BYTES;
    const int lane = threadIdx.x % 32, output = first % S::HALF + lane / 4 * 2;
    const auto widen = [&](int step, uint4 pairs) {
        const uint4 less = offsets(step);
        fragments[step] = {mk_widen_nibbles<TYPE, IS_INT4>(pairs.x, less.x),
                           mk_widen_nibbles<TYPE, IS_INT4>(pairs.y, less.y),
                           mk_widen_nibbles<TYPE, IS_INT4>(pairs.z, less.z),
                           mk_widen_nibbles<TYPE, IS_INT4>(pairs.w, less.w)};
    };
    if constexpr (S::BY_OUTPUTS) {
        /* A byte has both of the lane's outputs, for one input. */
        const auto two_inputs = [&](int input) {
            const auto byte = [&](int line) -> uint32_t {
                return *mk_shared_at<uint8_t>(half +
                                              mk_swizzle(line * S::PITCH + output / 2, S::PITCH));
            };
            return byte(input) | byte(input + 1) << 16;
        };
#pragma unroll
        for (int step = 0; step < MK_STEPS; step++) {
            const int input = slice * MK_DEPTH + step * MK_FRAGMENT + lane % 4 * 2;
            const uint32_t early = two_inputs(input), late = two_inputs(input + 8);
            widen(step, {early, early >> 4, late, late >> 4});
        }
    } else {
        /* A word has 8 inputs, of which byte lane % 4 is the lane's; selector 4 picks a zero. Times
         * 0x1001, that byte has its high nibble at bit 16. */
        const auto pair = [&](uint32_t word) {
            return __byte_perm(word, 0, 0x4440 + lane % 4) * 0x1001;
        };
#pragma unroll
        for (int step = 0; step < MK_STEPS; step += 2) {
            const int byte = (slice * MK_DEPTH + step * MK_FRAGMENT) / 2;
            const auto piece = [&](int line) {
                return *mk_shared_at<uint4>(half + (mk_swizzle(line * S::PITCH, S::PITCH) ^ byte));
            };
            const uint4 even = piece(output), odd = piece(output + 1);
            widen(step, {pair(even.x), pair(odd.x), pair(even.y), pair(odd.y)});
            widen(step + 1, {pair(even.z), pair(odd.z), pair(even.w), pair(odd.w)});
        }
    }
}
