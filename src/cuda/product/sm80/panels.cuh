/* Copying operands to shared memory with cp.async, whatever their alignment.
 *
 * A panel is one operand's share of a stage: some lines of `pitch` bytes, each from one row in
 * global memory. Whatever lies past the operand's edge becomes zeros. */
#pragma once

#include "cuda/launch.cuh"

/* In one pass, each of a block's threads copies a piece. */
enum { MK_THREADS = 128, MK_PIECE = 16, MK_PASS = MK_THREADS * MK_PIECE };

/* Places in shared memory are byte offsets from here. It begins with a table of row numbers. */
extern __shared__ __align__(128) char mk_shared[];
enum { MK_TABLE_BYTES = 8 * MK_THREADS, MK_MOST_SHARED_BYTES = 99 << 10 };

template <typename T> MK_DEVICE T *mk_shared_at(uint32_t offset) {
    return (T *)(mk_shared + offset);
}

MK_DEVICE uint32_t mk_shared_address(uint32_t offset) {
    return (uint32_t)__cvta_generic_to_shared(mk_shared) + offset;
}

enum { MK_NO_TABLE = -1 };

/* A pass over lines of 128 bytes takes MK_PASS_ROWS rows. In each 128 entries of the table, the
 * rows that one thread copies are neighbours. */
enum { MK_PASS_ROWS = MK_PASS / 128, MK_OWN_ROWS = 128 / MK_PASS_ROWS };

MK_DEVICE int *mk_table_entry(unsigned index) {
    return mk_shared_at<int>(0) +
           (index / 128 * 128 + index % MK_PASS_ROWS * MK_OWN_ROWS + index % 128 / MK_PASS_ROWS);
}

/* Puts the same piece of eight neighbouring lines in different banks. The banks repeat every 128
 * bytes, so bits 7 and up of the offset flip the piece's number, which is bits 4 and up. Longer
 * lines are only ever read along their length. */
MK_DEVICE uint32_t mk_swizzle(uint32_t offset, int pitch) {
    return offset ^ (offset >> 3 & (pitch > 128 ? 0 : pitch - MK_PIECE));
}

/* Where a panel comes from, and how much of the operand is left there, which may be below 0. */
struct mk_panel {
    const char *data;
    int64_t stride;
    int lines, bytes;
};

/* The most bytes that one copy can move: what divides all the addresses and lengths, ORed into
 * `offsets`, and the stride. mk_copy_pieces also needs that to fit 32 bits. */
static inline int mk_copy_unit(int64_t offsets, int64_t stride) {
    const int64_t all = offsets | stride | ((uint64_t)stride <= UINT32_MAX ? MK_PIECE : 8);
    return (int)(all & -all);
}

/* `wanted` is a predicate and not a branch, so that copies can be scheduled among a main loop's
 * products. STREAMS has L2 fetch 256 bytes at a time: that helps where memory sets the pace, and
 * costs a few percent where the tensor cores do. */
template <int BYTES, bool STREAMS = false>
MK_DEVICE void mk_copy_async(bool wanted, uint32_t target, const char *source, bool live) {
#define MK_COPY(how)                                                                               \
    asm volatile("{ .reg .pred wanted, zeros;\n"                                                   \
                 "setp.ne.b32 wanted, %0, 0;\n"                                                    \
                 "setp.eq.b32 zeros, %1, 0;\n"                                                     \
                 "@wanted cp.async." how " [%2], [%3], %4, zeros; }"                               \
                 :                                                                                 \
                 : "r"((int)wanted), "r"((int)live), "r"(mk_shared_address(target)), "l"(source),  \
                   "n"(BYTES)                                                                      \
                 : "memory")
    if constexpr (BYTES < MK_PIECE) { /* only whole pieces can go past the L1 cache */
        MK_COPY("ca.shared.global.L2::256B");
    } else if constexpr (STREAMS) {
        MK_COPY("cg.shared.global.L2::256B");
    } else {
        MK_COPY("cg.shared.global");
    }
#undef MK_COPY
}

/* Until all but the last PENDING commits of every thread have arrived. */
template <int PENDING> MK_DEVICE void mk_await_copies() {
    mk_await_all_but<PENDING>();
    __syncthreads();
}

/* This thread's entries for PASSES passes over lines of 128 bytes, from entry `first` on. A read
 * queues behind the copies before it, so a main loop reads what it needs first. */
template <int PASSES> MK_DEVICE void mk_read_table(int first, int (&rows)[PASSES]) {
    const int *own = mk_table_entry(first) + threadIdx.x / 8 * MK_OWN_ROWS;
    memcpy(rows, __builtin_assume_aligned(own, 16), sizeof rows);
}

/* A panel of SIZE bytes, if its unit is a whole piece. `rows` is null, or has this thread's row of
 * the operand for each pass. */
template <int SIZE, int PITCH, bool STREAMS = false>
MK_DEVICE void mk_copy_pieces(uint32_t target, const mk_panel &panel, const int *rows, int unit) {
    static_assert(SIZE % MK_PASS == 0 && PITCH <= 128, "the swizzle repeats in each pass");
    constexpr int LINES = MK_PASS / PITCH;
    const unsigned line = threadIdx.x * MK_PIECE / PITCH, stride = (uint32_t)panel.stride;
    const int byte = threadIdx.x * MK_PIECE % PITCH,
              lines = byte < panel.bytes ? panel.lines - line : 0;
    const char *column = panel.data + byte, *next = column + (uint64_t)line * stride;
    target += mk_swizzle(threadIdx.x * MK_PIECE, PITCH);
#pragma unroll
    for (int pass = 0; pass < SIZE / MK_PASS; pass++) {
        const char *source = rows ? column + (uint64_t)(uint32_t)rows[pass] * stride : next;
        mk_copy_async<MK_PIECE, STREAMS>(unit == MK_PIECE, target + pass * MK_PASS, source,
                                         pass * LINES < lines);
        next += (uint64_t)stride * LINES;
    }
}

/* Four copies of a thread go out together. A UNIT of 1 is read a byte at a time, and waited for. */
template <int UNIT>
MK_DEVICE void mk_copy_units(uint32_t target, int size, int pitch, const mk_panel &panel,
                             int table) {
    constexpr int WIDTH = UNIT < 4 ? 4 : UNIT, PASS = MK_THREADS * WIDTH, BATCH = 4;
    const int shift = 31 - __clz(pitch), byte = threadIdx.x * WIDTH & (pitch - 1),
              lines = byte < panel.bytes ? min(panel.lines, size >> shift) : 0;
#pragma unroll 1
    for (int first = threadIdx.x * WIDTH; first < size; first += BATCH * PASS) {
        const char *sources[BATCH];
        uint32_t words[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int line = (first + i * PASS) >> shift;
            const uint32_t row = table >= 0 && line < lines ? *mk_table_entry(table + line) : line;
            sources[i] = panel.data + byte + row * panel.stride;
#pragma unroll
            for (int j = 0; UNIT == 1 && j < WIDTH; j++)
                if (line < lines && byte + j < panel.bytes)
                    words[i] |= (uint32_t)(uint8_t)__ldca(sources[i] + j) << 8 * j;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int offset = first + i * PASS;
            const uint32_t at = target + mk_swizzle(offset, pitch);
            if constexpr (UNIT > 1) {
                mk_copy_async<UNIT, true>(offset < size, at, sources[i], offset >> shift < lines);
            } else if (offset < size) {
                *mk_shared_at<uint32_t>(at) = words[i];
            }
        }
    }
}

/* A panel in any unit. Its lines' rows may be listed in the table, from entry `table` on. */
static __device__ __noinline__ void mk_copy_panel(uint32_t target, int size, int pitch,
                                                  mk_panel panel, int table, int unit) {
    if (unit == 16) {
        mk_copy_units<16>(target, size, pitch, panel, table);
    } else if (unit == 8) {
        mk_copy_units<8>(target, size, pitch, panel, table);
    } else if (unit == 4) {
        mk_copy_units<4>(target, size, pitch, panel, table);
    } else {
        mk_copy_units<1>(target, size, pitch, panel, table);
    }
}
