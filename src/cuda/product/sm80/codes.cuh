/* From a stage of codes to left fragments of their values, which are exact in 16 bits.
 *
 * ldmatrix moves two FP8 codes as one element. So that this does no harm where outputs are
 * contiguous, a lane has the neighbouring outputs 2 * (lane / 4) and one more of each fragment. */
#pragma once

#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/sm80/stages.cuh"

/* The 32 inputs of a stage from `input` on, for the 16 outputs from the tile's output `first` on.
 */
template <int TYPE, typename S>
MK_DEVICE void mk_decode_bytes(uint4 (&fragments)[2], uint32_t (&nans)[2], uint32_t stage,
                               int input, int first) {
    const uint32_t half = stage + first / S::HALF * S::HALF_BYTES;
    const int lane = threadIdx.x % 32, within = first % S::HALF;
    const auto widen = [&](uint32_t even, uint32_t odd, uint32_t later_even, uint32_t later_odd) {
        return uint4{mk_e4m3_pair<TYPE>(even, nans[0]), mk_e4m3_pair<TYPE>(odd, nans[1]),
                     mk_e4m3_pair<TYPE>(later_even, nans[0]),
                     mk_e4m3_pair<TYPE>(later_odd, nans[1])};
    };
    if constexpr (S::BY_OUTPUTS) {
        /* Each word has two inputs: the even output's in bytes 0 and 2, the odd one's in 1 and 3.
         */
        const uint4 w = mk_load_matrices<true>(
            half + mk_swizzle(lane * S::PITCH + within, S::PITCH) + input * S::PITCH);
        fragments[0] = widen(w.x << 8, w.x, w.y << 8, w.y);
        fragments[1] = widen(w.z << 8, w.z, w.w << 8, w.w);
    } else {
        /* Of eight codes, number 2 * (lane % 4) goes to byte 1, and the next to byte 3. */
        const int choice = 0x1000 + lane % 4 * 0x2020, line = within + lane / 4 * 2;
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const auto piece = [&](int of) {
                return *mk_shared_at<uint4>(
                    half + (mk_swizzle(of * S::PITCH, S::PITCH) ^ (input + step * MK_FRAGMENT)));
            };
            const uint4 a = piece(line), b = piece(line + 1);
            fragments[step] = widen(__byte_perm(a.x, a.y, choice), __byte_perm(b.x, b.y, choice),
                                    __byte_perm(a.z, a.w, choice), __byte_perm(b.z, b.w, choice));
        }
    }
}

/* Likewise for 4-bit codes. `offsets(step)` has INT4's for each word of that step's fragment. */
template <int TYPE, typename S, typename Offsets>
MK_DEVICE void mk_decode_nibbles(uint4 (&fragments)[2], bool is_int4, uint32_t stage, int input,
                                 int first, Offsets offsets) {
    const uint32_t half = stage + first / S::HALF * S::HALF_BYTES;
    const int lane = threadIdx.x % 32, output = first % S::HALF + lane / 4 * 2,
              byte = S::BY_OUTPUTS ? 0 : lane % 4;
    uint4 words[2]; /* that byte of each has a pair */
    if constexpr (S::BY_OUTPUTS) {
        /* A stored byte has both of the lane's outputs, for one input. */
        const auto two_inputs = [&](int line) {
            const uint32_t at = half + mk_swizzle(line * S::PITCH + output / 2, S::PITCH),
                           a = *mk_shared_at<uint8_t>(at),
                           b = *mk_shared_at<uint8_t>(at + S::PITCH);
            return uint2{(a & 15) | b << 4, a >> 4 | (b & 0xf0)};
        };
        static_assert(S::PITCH <= 64, "two lines have one swizzle");
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const int line = input + step * MK_FRAGMENT + lane % 4 * 2;
            const uint2 early = two_inputs(line), late = two_inputs(line + 8);
            words[step] = {early.x, early.y, late.x, late.y};
        }
    } else {
        const auto piece = [&](int of) {
            return *mk_shared_at<uint4>(half + (mk_swizzle(of * S::PITCH, S::PITCH) ^ input / 2));
        };
        const uint4 even = piece(output), odd = piece(output + 1);
        words[0] = {even.x, odd.x, even.y, odd.y};
        words[1] = {even.z, odd.z, even.w, odd.w};
    }
    if (is_int4) {
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const uint4 w = words[step], less = offsets(step);
            fragments[step] = {
                mk_int4_pair<TYPE>(w.x, byte, less.x), mk_int4_pair<TYPE>(w.y, byte, less.y),
                mk_int4_pair<TYPE>(w.z, byte, less.z), mk_int4_pair<TYPE>(w.w, byte, less.w)};
        }
    } else {
#pragma unroll
        for (int step = 0; step < 2; step++) {
            const uint4 w = words[step];
            fragments[step] = {mk_e2m1_pair<TYPE>(w.x, byte), mk_e2m1_pair<TYPE>(w.y, byte),
                               mk_e2m1_pair<TYPE>(w.z, byte), mk_e2m1_pair<TYPE>(w.w, byte)};
        }
    }
}
