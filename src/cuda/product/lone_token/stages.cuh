/* A lone token's lines of weights, and copying them to shared memory. product.cu has a sketch. */
#pragma once

#include "cuda/product/sm80/warp_lines.cuh"

/* A line's padding spreads eight of them over the banks. */
enum {
    MK_LINE_SHARE = 128,
    MK_LONE_PITCH = MK_LINE_SHARE + MK_PIECE,
    MK_LONE_STAGE = MK_WARP_LINES * MK_LONE_PITCH
};

struct mk_lone_args : mk_warp_lines {
    mk_schedule schedule;
    /* Divides by the neighbouring blocks with the same outputs: slots, or to combine, tokens. */
    mk_token_finder sharers;
    /* Divides by the warps that each have `own_stages` of a sum. */
    mk_token_finder splits;
    int own_stages, own_groups;
    int passes, all_passes; /* of a warp, and of a slot */
    int64_t pass_strides[2];
    bool in_tiles;
    int line_bytes, stages, groups;
    int token_bytes, rings_at, warp_bytes, ring_stages, scale_pitch,
        table_bytes;               /* in shared memory */
    mk_matrix slot_weights, start; /* of a combine; the target is then its y */
    int stage_of_next;             /* at which the next kernel may start */
    /* The kernel before it projects the same tokens, and is awaited only for the term. */
    bool runs_beside;
};

MK_DEVICE void mk_copy_token(const mk_lone_args &a, uint32_t target, const char *token) {
    const int own = a.p.combine ? threadIdx.x % 32 : threadIdx.x,
              threads = a.p.combine ? 32 : blockDim.x;
#pragma unroll 1
    for (int at = own * MK_PIECE; at < a.token_bytes; at += threads * MK_PIECE)
        mk_copy_async<MK_PIECE>(true, target + at, token + at, at < 2 * a.p.weights.inputs);
}

/* A quad copies an expert's bytes, of any alignment, and returns where the first one lands. It
 * takes whole words, unless the last might reach past the end of the tensor. */
MK_DEVICE uint32_t mk_copy_bytes(uint32_t target, const char *source, int bytes, bool may_be_last) {
    const int skipped = (int)(uintptr_t)source & 3, end = skipped + bytes,
              own = threadIdx.x % MK_QUAD, in_words = may_be_last ? end & -4 : end;
    source -= skipped;
#pragma unroll 1
    for (int at = 4 * own; at < in_words; at += 4 * MK_QUAD)
        mk_copy_async<4>(true, target + at, source + at, true);
    if (in_words + own < end) *mk_shared_at<char>(target + in_words + own) = source[in_words + own];
    return target + skipped;
}

/* As mk_copy_async, but the piece is the first to leave L2. The router's matrix, the ids and the
 * kernels' own code then stay there. */
MK_DEVICE void mk_copy_once(bool wanted, uint32_t target, const char *source, bool live) {
    asm volatile("{ .reg .pred wanted, zeros; setp.ne.b32 wanted, %0, 0; setp.eq.b32 zeros, %1, 0; "
                 "@wanted cp.async.cg.shared.global.L2::cache_hint.L2::256B [%2], [%3], 16, zeros, "
                 "%4; }" ::"r"((int)wanted),
                 "r"((int)live), "r"(mk_shared_address(target)), "l"(source), "l"(MK_EVICT_FIRST)
                 : "memory");
}

/* What a warp multiplies: these stages of 16 lines, and in each further pass of the next 16. */
struct mk_lone_work {
    int first, end, passes;
};

/* Of eight in a stage. A quad reads half of a 4-bit line at once, and the next quad's half is then
 * in the other banks. */
template <typename D> MK_DEVICE int mk_place_of_line(int line) {
    return D::BITS == 4 ? line % 2 * 4 + line / 2 : line;
}

/* Eight lanes copy a line's share of a stage. */
struct mk_code_copier {
    const char *sources[MK_WARP_LINES / 4];
    int stage, passes_left;

    __device__ __forceinline__ mk_code_copier(const mk_lone_args &a, const mk_lone_work &work,
                                              int first_col)
        : stage(work.first), passes_left(work.passes) {
#pragma unroll
        for (int i = 0; i < MK_WARP_LINES / 4; i++) {
            const mk_side &s = a.sides[i / 2];
            const int line =
                s.first_line + mk_lines_before(a, s, first_col + i % 2 * 4 + threadIdx.x % 32 / 8);
            sources[i] = mk_settle(s.weights.data + line * s.weights.output_stride +
                                   threadIdx.x % 8 * MK_PIECE);
        }
    }

    __device__ __forceinline__ void turn_to(const mk_lone_args &a, int expert) {
#pragma unroll
        for (int i = 0; i < MK_WARP_LINES / 4; i++)
            sources[i] += expert * a.sides[i / 2].weights.expert_stride;
    }

    template <typename D>
    __device__ __forceinline__ void start(const mk_lone_args &a, uint32_t target) const {
        const unsigned byte = stage * MK_LINE_SHARE, own = threadIdx.x % 8 * MK_PIECE;
#pragma unroll
        for (int i = 0; i < MK_WARP_LINES / 4; i++)
            mk_copy_once(passes_left > 0,
                         target +
                             (i / 2 * 8 + mk_place_of_line<D>(i % 2 * 4) +
                              mk_place_of_line<D>(threadIdx.x % 32 / 8)) *
                                 MK_LONE_PITCH +
                             own,
                         sources[i] + byte, byte + own < a.line_bytes);
    }

    __device__ __forceinline__ void advance(const mk_lone_args &a, const mk_lone_work &work) {
        if (++stage < work.end) return;
        stage = work.first;
        passes_left--;
#pragma unroll
        for (int i = 0; i < MK_WARP_LINES / 4; i++) sources[i] += a.pass_strides[i / 2];
    }
};

/* Where the scales of a lane's two lines begin, in shared memory. */
struct mk_scale_table {
    uint32_t scales[2], zero_points[2];

    __device__ __forceinline__ void go_to_next_pass(const mk_lone_args &a) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            scales[j] += a.table_bytes;
            zero_points[j] += a.table_bytes;
        }
    }
};

/* Quad g has the scales of line g of both sides, for its warp's stages. */
struct mk_scale_copier {
    const char *scales[2], *zero_points[2];

    __device__ __forceinline__ mk_scale_copier(const mk_lone_args &a, int col) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const mk_weights &w = a.sides[j].weights;
            const int line = a.sides[j].first_line + mk_lines_before(a, a.sides[j], col);
            scales[j] = mk_settle(mk_scale_row_of(&w, 0, a.in_tiles ? line / MK_BLOCK : line).data);
            zero_points[j] = (const char *)mk_zero_points_of_line(&w, 0, line);
        }
    }

    template <typename D>
    __device__ __forceinline__ mk_scale_table start(const mk_lone_args &a, uint32_t target,
                                                    int expert, int first_group) const {
        mk_scale_table table = {};
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const mk_weights &w = a.sides[j].weights;
            const uint32_t own = target + (8 * j + threadIdx.x % 32 / MK_QUAD) * a.scale_pitch;
            const auto copy = [&](uint32_t to, const char *first, int64_t stride, int size) {
                return mk_copy_bytes(to, first + expert * stride + first_group * size,
                                     min(a.own_groups, a.groups - first_group) * size,
                                     expert == w.experts - 1 || stride < 4) -
                       first_group * size;
            };
            table.scales[j] = copy(own, scales[j], w.scales_stride, (int)w.scales.col_stride);
            if (D::HAS_ZERO_POINTS && w.zero_points.data)
                table.zero_points[j] = copy(own + MK_WARP_LINES * a.scale_pitch, zero_points[j],
                                            w.zero_points.expert_stride, 1);
        }
        return table;
    }
};
