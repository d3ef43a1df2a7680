/* Blocks of any format on their way through shared memory. A chunk is the same whole blocks of a
 * warp's 16 lines. Lines begin anywhere, so each is copied in the aligned 16-byte pieces that cover
 * it, and lands as far into its first piece as it lay. */
#pragma once

#include "cuda/product/formats/strips.cuh"

/* What the host works out for one matrix. */
struct mk_chunking {
    int shift;         /* a chunk has 2^shift weights of each line */
    int bytes;         /* of those */
    int covered_bytes; /* of the pieces that may cover them */
    int line_bytes, stride, lines;
};

/* Eight lanes copy a line in up to three rounds. */
enum { MK_MOST_CHUNK_BYTES = 3 * 8 * 16 };

static inline mk_chunking mk_make_chunking(const mk_weights &w, int least_weights) {
    const int weights = (int)mk_max(least_weights, mk_traits(w.format).block_weights),
              bytes = (int)mk_code_bytes(w.format, weights);
    const int64_t offsets = (int64_t)w.data | w.expert_stride | mk_line_stride(&w) | bytes | 16;
    return {__builtin_ctz(weights),
            bytes,
            (int)mk_round_up(bytes + 16 - (offsets & -offsets), 16),
            (int)mk_code_bytes(w.format, mk_line_length(&w)),
            (int)mk_line_stride(&w),
            mk_line_count(&w)};
}

/* Strips are read two bytes at a time, unless the blocks' own length is odd. */
MK_INLINE bool mk_reads_two_bytes(mk_format format) {
    return mk_traits(format).block_bytes % 2 == 0 || mk_traits(format).scale_types;
}

/* Lines must follow each other, at offsets of 31 bits. */
static inline bool mk_can_chunk(const mk_weights &w) {
    if (!w.data) return true;
    const mk_chunking c = mk_make_chunking(w, MK_LONGEST_BLOCK);
    const int64_t stride = mk_line_stride(&w);
    return (((int64_t)w.data | w.expert_stride | stride) % 2 == 0 ||
            !mk_reads_two_bytes(w.format)) &&
           (stride >= c.line_bytes || c.lines == 1) &&
           stride < INT32_MAX / (c.lines + 4 * MK_WARP_WEIGHTS) &&
           c.covered_bytes <= MK_MOST_CHUNK_BYTES;
}

/* An odd number of pieces from line to line spreads eight of them over the banks. */
static inline int mk_chunk_pitch(const mk_chunking (&both)[2], int overshoot = 0) {
    return (int)mk_round_up(mk_max(both[0].covered_bytes, both[1].covered_bytes) + overshoot, 16) |
           16;
}

/* At a matrix's edges, what lies past a line's end or past the last line becomes zeros. The piece
 * that it ends in goes by bytes, as memcheck can count a short copy as a whole one. */
static __device__ __noinline__ void mk_copy_edge_chunk(uint32_t target, int pitch,
                                                       const char *aligned, int offset,
                                                       const mk_chunking &by, int lines_left,
                                                       int bytes_left) {
    const int matrix_end = offset + (lines_left - 1) * by.stride + bytes_left;
#pragma unroll 1
    for (int line = threadIdx.x % 32 / 8; line < MK_WARP_LINES; line += 4) {
        const int start = offset + line * by.stride,
                  end = line < lines_left && bytes_left > 0 ? bytes_left + (start & 15) : 0;
#pragma unroll 1
        for (int at = threadIdx.x % 8 * 16; at < by.covered_bytes; at += 8 * 16) {
            const uint32_t piece = target + line * pitch + at;
            const int first = (start & -16) + at, bytes = min(max(end - at, 0), 16);
            if (bytes && first + 16 > matrix_end) {
#pragma unroll 1
                for (int i = 0; i < 16; i++)
                    *(char *)__cvta_shared_to_generic(piece + i) =
                        i < bytes ? aligned[first + i] : 0;
            } else {
                asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(piece),
                             "l"(aligned + first), "r"(bytes)
                             : "memory");
            }
        }
    }
}

/* One expert's matrix. A chunk is named by its first line, and by its first byte in that. */
struct mk_chunk_source {
    const mk_weights *w;
    const mk_chunking *by;
    const char *aligned; /* at or before the matrix */
    int expert, skew, stride;

    __device__ __forceinline__ mk_chunk_source(const mk_weights *weights,
                                               const mk_chunking *chunking, int own_expert)
        : w(weights), by(chunking), expert(own_expert), stride(mk_keep(chunking->stride)) {
        const char *matrix = w->data + expert * w->expert_stride;
        skew = (int)(uintptr_t)matrix & 15;
        aligned = matrix - skew;
    }

    /* Away from the edges, a piece that reaches past its line ends within the next. */
    __device__ __forceinline__ bool is_inside(int first_line, int first_byte) const {
        return first_line + MK_WARP_LINES + (by->covered_bytes > by->bytes) <= by->lines &&
               first_byte + by->bytes <= by->line_bytes;
    }

    __device__ __forceinline__ void copy(uint32_t target, int pitch, int first_line, int first_byte,
                                         bool inside) const {
        const int offset = skew + first_line * stride + first_byte, lane = threadIdx.x % 32,
                  at = lane % 8 * 16;
        if (MK_UNLIKELY(!inside))
            return mk_copy_edge_chunk(target, pitch, aligned, offset, *by, by->lines - first_line,
                                      by->line_bytes - first_byte);
        const int covered = by->covered_bytes;
#pragma unroll
        for (int line = lane / 8, i = 0; i < MK_WARP_LINES / 4; i++, line += 4) {
            const char *source = aligned + (uint32_t)((offset + at + line * stride) & -16);
#pragma unroll
            for (int round = 0; round < MK_MOST_CHUNK_BYTES; round += 8 * 16)
                if (at + round < covered)
                    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(
                                     target + line * pitch + at + round),
                                 "l"(source + round)
                                 : "memory");
        }
    }

    /* The 64 weights from 64 * `part` on, of a chunk that has landed and begins at weight `start`.
     */
    template <int TYPE, mk_format FORMAT>
    __device__ __forceinline__ void decode(uint32_t landed, int pitch, int first_line,
                                           int first_byte, int start, unsigned part,
                                           uint4 (&fragments)[MK_WARP_STRIPS]) const {
        const unsigned block = mk_traits(FORMAT).block_weights, first = part * MK_WARP_WEIGHTS;
        const auto strip_at = [&](int which, unsigned step) {
            const unsigned line = threadIdx.x % 32 / MK_QUAD + 8 * which, within = step * MK_STRIP;
            const uint32_t own =
                landed + line * pitch + ((skew + (first_line + line) * stride + first_byte) & 15);
            /* In two terms, so that the compiler sees what is constant within the four steps. */
            return mk_strip{
                (const uint8_t *)__cvta_shared_to_generic(own) +
                    (unsigned)(mk_code_bytes(FORMAT, first) + mk_code_bytes(FORMAT, within)),
                (int)((first % block | within % block) / MK_STRIP),
                INT32_MAX,
                1 + mk_reads_two_bytes(FORMAT),
                0,
                w,
                expert,
                mk_own_line(*w, first_line, which),
                mk_strip_within(*w, start + (int)(first + within))};
        };
        /* Blocks of zeros have scales of zero. */
        const int left =
            mk_traits(FORMAT).scale_types ? mk_line_length(w) - start - (int)first : INT32_MAX;
        mk_decode_fragments<TYPE, FORMAT>(strip_at, left, fragments);
    }

    /* The same for one line, by one lane. It loads wider words, and needs no other lane's scales.
     * `put(i, pack)` gets octet i of the 64. */
    template <int TYPE, mk_format FORMAT, typename Put>
    __device__ __forceinline__ void decode_line(uint32_t landed, int line, int first_byte,
                                                int start, unsigned part, Put put) const {
        const unsigned block = mk_traits(FORMAT).block_weights, first = part * MK_WARP_WEIGHTS;
        const uint32_t own = mk_keep(landed + ((skew + line * stride + first_byte) & 15));
        const auto strip_at = [&](unsigned step, int quarter) {
            const unsigned within = step * MK_STRIP;
            return mk_strip{
                (const uint8_t *)__cvta_shared_to_generic(own) +
                    (unsigned)(mk_code_bytes(FORMAT, first) + mk_code_bytes(FORMAT, within)),
                (int)((first % block | within % block) / MK_STRIP),
                INT32_MAX,
                1 + mk_reads_two_bytes(FORMAT),
                quarter + 1,
                w,
                expert,
                min(line, mk_line_count(w) - 1),
                mk_strip_within(*w, start + (int)(first + within))};
        };
        mk_affine by[MK_WARP_STRIPS];
#pragma unroll
        for (int step = 0; step < MK_WARP_STRIPS; step++) {
            by[step] = mk_strip_scale(FORMAT, strip_at(step, 0));
            if (mk_traits(FORMAT).scale_types &&
                start + (int)first + step * MK_STRIP >= mk_line_length(w))
                by[step] = {};
        }
        mk_pack<TYPE, 8> octets[MK_WARP_WEIGHTS / 8];
#pragma unroll
        for (int i = 0; i < MK_WARP_WEIGHTS / 8; i++) {
            float weights[2][MK_SHARE];
#pragma unroll
            for (int j = 0; j < 2; j++)
                mk_decode_for_product<FORMAT>(strip_at(i / 2, i % 2 * 2 + j), by[i / 2],
                                              weights[j]);
            octets[i] = mk_make_pack<TYPE, 8>(weights[0]);
        }
        /* No load could pass a store, or be shared across one. */
#pragma unroll
        for (int i = 0; i < MK_WARP_WEIGHTS / 8; i++) put(i, octets[i]);
    }
};
