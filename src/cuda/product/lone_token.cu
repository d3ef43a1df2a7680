/* The grouped product for one token, on any card. Tiles would be too few to read at the memory's
 * pace, and would spend most of their time starting. Here each warp works by itself, on 16 lines of
 * one slot's weights: eight gates and their ups, or 16 outputs. A block's warps have one slot, and
 * share only its token. Or they have the same outputs of all slots, and end by combining them:
 *
 *     token     whole, and then zeros to the end of a stage; one for each slot of the block
 *     ring      | 128 bytes of 16 lines |  ...      for each warp
 *     scales    of those lines, as they are stored; then any zero points
 */
#include "cuda/backend.h"
#include "cuda/product/decode.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"

/* A line's padding spreads eight of them over the banks. */
enum { LINES = 16, DEPTH_BYTES = 128, PITCH = DEPTH_BYTES + MK_PIECE, STAGE = LINES * PITCH };
enum {
    QUAD = 4,
    MOST_WARPS = 12,
    LEAST_STAGES = 2,
    MOST_STAGES = 8,
    MOST_INPUTS = 16384,
    MOST_SCALE_BYTES = 1024
};
/* Of a token's matrices, counting a gate and its up as one. With more there are tiles enough, whose
 * bulk copies read faster. */
enum { MOST_WEIGHTS = 48 << 20 };
enum decoder { FLOATS, E4M3, MXFP4, NVFP4, INT4 };

/* Where eight of a warp's lines lie. */
struct side {
    mk_weights weights;
    int first_col, first_line, first_output;
};

struct launch_args {
    mk_product p;
    mk_schedule schedule;
    side sides[2];
    int warp_cols, col_lines; /* the target's columns for a warp, and the lines between two */
    int line_bytes, stages, groups;
    int token_bytes, rings_at, warp_bytes, ring_stages, scale_pitch; /* in shared memory */
    mk_matrix slot_weights, start; /* of a combine; the target is then its y */
    int stage_of_next;             /* at which the next kernel may start */
};

/* From the side's first line. Past the target's last column, that one is repeated. */
MK_DEVICE int lines_before(const launch_args &a, const side &s, int col) {
    return min(s.first_col + col, (int)a.p.target.cols - 1) * a.col_lines;
}

/* Counting the ups after the gates. */
MK_DEVICE int output_of(const launch_args &a, int which, int col) {
    return a.sides[which].first_output + lines_before(a, a.sides[which], col);
}

/* Keeps the work on an address here, before the wait. */
MK_DEVICE const char *settle(const void *address) {
    asm volatile("" : "+l"(address));
    return (const char *)address;
}

MK_DEVICE void copy_token(const launch_args &a, uint32_t target, const char *token) {
    const int own = a.p.combine ? threadIdx.x % 32 : threadIdx.x,
              threads = a.p.combine ? 32 : blockDim.x;
#pragma unroll 1
    for (int at = own * MK_PIECE; at < a.token_bytes; at += threads * MK_PIECE)
        mk_copy_async<MK_PIECE>(true, target + at, token + at, at < 2 * a.p.weights.inputs);
}

/* A quad copies an expert's bytes, of any alignment, and returns where the first one lands. It
 * takes whole words, unless the last might reach past the end of the tensor. */
MK_DEVICE uint32_t copy_bytes(uint32_t target, const char *source, int bytes, bool may_be_last) {
    const int skipped = (int)(uintptr_t)source & 3, end = skipped + bytes, own = threadIdx.x % QUAD,
              in_words = may_be_last ? end & -4 : end;
    source -= skipped;
#pragma unroll 1
    for (int at = 4 * own; at < in_words; at += 4 * QUAD)
        mk_copy_async<4>(true, target + at, source + at, true);
    if (in_words + own < end) *mk_shared_at<char>(target + in_words + own) = source[in_words + own];
    return target + skipped;
}

/* As mk_copy_async, but the piece is the first to leave L2. The router's matrix, the ids and the
 * kernels' own code then stay there. */
MK_DEVICE void copy_once(bool wanted, uint32_t target, const char *source, bool live) {
    asm volatile("{ .reg .pred wanted, zeros; setp.ne.b32 wanted, %0, 0; setp.eq.b32 zeros, %1, 0; "
                 "@wanted cp.async.cg.shared.global.L2::cache_hint.L2::256B [%2], [%3], 16, zeros, "
                 "%4; }" ::"r"((int)wanted),
                 "r"((int)live), "r"(mk_shared_address(target)), "l"(source), "l"(MK_EVICT_FIRST)
                 : "memory");
}

/* Eight lanes copy a line's share of a stage. */
struct code_copier {
    const char *sources[LINES / 4];

    __device__ __forceinline__ code_copier(const launch_args &a, int first_col) {
#pragma unroll
        for (int i = 0; i < LINES / 4; i++) {
            const side &s = a.sides[i / 2];
            const int line =
                s.first_line + lines_before(a, s, first_col + i % 2 * 4 + threadIdx.x % 32 / 8);
            sources[i] = settle(s.weights.data + line * s.weights.output_stride +
                                threadIdx.x % 8 * MK_PIECE);
        }
    }

    __device__ __forceinline__ void turn_to(const launch_args &a, int expert) {
#pragma unroll
        for (int i = 0; i < LINES / 4; i++)
            sources[i] += expert * a.sides[i / 2].weights.expert_stride;
    }

    __device__ __forceinline__ void start(const launch_args &a, uint32_t target, int stage) const {
        const unsigned byte = stage * DEPTH_BYTES, own = threadIdx.x % 8 * MK_PIECE;
#pragma unroll
        for (int i = 0; i < LINES / 4; i++)
            copy_once(stage < a.stages, target + (4 * i + threadIdx.x % 32 / 8) * PITCH + own,
                      sources[i] + byte, byte + own < a.line_bytes);
    }
};

/* Quad g has the scales of line g of both sides. */
struct scale_copier {
    const char *scales[2], *zero_points[2];
    uint32_t scales_at[2], zero_points_at[2];

    __device__ __forceinline__ scale_copier(const launch_args &a, int col) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const mk_weights &w = a.sides[j].weights;
            const int line = a.sides[j].first_line + lines_before(a, a.sides[j], col);
            const mk_format format = w.format == MK_FORMAT_FP8 ? w.format : MK_FORMAT_FP8_GROUPS;
            scales[j] = settle(mk_scales_of_line(format, &w, 0, line).data);
            zero_points[j] = (const char *)mk_zero_points_of_line(&w, 0, line);
        }
    }

    template <decoder DECODER>
    __device__ __forceinline__ void start(const launch_args &a, uint32_t table, int expert) {
#pragma unroll
        for (int j = 0; j < 2; j++) {
            const mk_weights &w = a.sides[j].weights;
            const uint32_t own = table + (8 * j + threadIdx.x % 32 / QUAD) * a.scale_pitch;
            const auto copy = [&](uint32_t target, const char *first, int64_t stride, int size) {
                return copy_bytes(target, first + expert * stride, a.groups * size,
                                  expert == w.experts - 1 || stride < 4);
            };
            scales_at[j] = copy(own, scales[j], w.scales_stride, (int)w.scales.col_stride);
            if (DECODER == INT4 && w.zero_points.data)
                zero_points_at[j] = copy(own + LINES * a.scale_pitch, zero_points[j],
                                         w.zero_points.expert_stride, 1);
        }
    }
};

/* A lane's share of a stage. With so few warps, all of it is read before any is used. The lanes of
 * a quad each prepare a quarter of its scales, as words: float32, or a 16-bit factor in the high
 * half, with INT4's offset in the low one. */
template <int TYPE, decoder DECODER> struct operands {
    static constexpr int STEPS = DECODER == FLOATS ? 4 : DECODER == E4M3 ? 8 : 16;
    static constexpr int SCALE_STEPS = DECODER == NVFP4 ? 1 : 2,
                         OWN_SCALES = DECODER == FLOATS ? 1 : STEPS / SCALE_STEPS / QUAD;

    alignas(16) uint32_t
        codes[2][2 * STEPS]; /* of each eight weights: the lane's pair, or all 4-bit codes */
    uint4 token[STEPS / 2];  /* in every column of the right operand */
    uint32_t words[2][OWN_SCALES];

    __device__ __forceinline__ void read_scales(const launch_args &a, const scale_copier &from,
                                                int stage) {
        const mk_weights &w = a.p.weights;
        const mk_type type = DECODER == E4M3    ? w.scales.type
                             : DECODER == MXFP4 ? MK_E8M0
                             : DECODER == NVFP4 ? MK_E4M3
                                                : (mk_type)TYPE;
        const int size = (int)(DECODER == E4M3 ? w.scales.col_stride : mk_size(type));
        const auto group = [&](int i) {
            const int own = i % OWN_SCALES * QUAD + threadIdx.x % QUAD;
            return min((stage * STEPS + own * SCALE_STEPS) * MK_FRAGMENT >> w.group_shift,
                       a.groups - 1);
        };
        const auto address = [&](int i) {
            return mk_shared_at<char>(from.scales_at[i / OWN_SCALES] + group(i) * size);
        };
        float scales[2 * OWN_SCALES];
        mk_load_scales(type, address, scales);
#pragma unroll
        for (int i = 0; i < 2 * OWN_SCALES; i++) {
            uint32_t &word = words[i / OWN_SCALES][i % OWN_SCALES];
            if constexpr (DECODER == INT4) {
                const int zero_point =
                    w.zero_points.data
                        ? *mk_shared_at<uint8_t>(from.zero_points_at[i / OWN_SCALES] + group(i))
                        : MK_INT4_ZERO;
                word = mk_round_pair<TYPE>(mk_int4_offset<TYPE>(zero_point),
                                           scales[i] * MK_INT4_SHRINK<TYPE>);
            } else if constexpr (DECODER == NVFP4) {
                word = mk_round_pair<TYPE>(0, scales[i] * (MK_E2M1_SHRINK<TYPE> / MK_NVFP4_SHRINK));
            } else {
                word = mk_bits(scales[i]);
            }
        }
    }

    __device__ __forceinline__ void read(uint32_t stored, uint32_t token_at, int stage) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * DEPTH_BYTES / MK_PIECE; i++) {
            const int j = i % 2, piece = i / 2;
            const uint32_t at = stored + (8 * j + lane / QUAD) * PITCH + piece * MK_PIECE;
            if constexpr (DECODER == FLOATS) {
                if (piece % 4 == 0)
                    *(uint4 *)&codes[j][piece] = mk_load_matrices<false>(
                        stored + (8 * j + lane % 8) * PITCH + (piece + lane / 8) * MK_PIECE);
            } else if constexpr (DECODER == E4M3) {
                codes[j][2 * piece] = *mk_shared_at<uint16_t>(at + lane % QUAD * 2);
                codes[j][2 * piece + 1] = *mk_shared_at<uint16_t>(at + lane % QUAD * 2 + 8);
            } else {
                *(uint4 *)&codes[j][4 * piece] = *mk_shared_at<uint4>(at);
            }
        }
#pragma unroll
        for (int i = 0; i < STEPS / 2; i++)
            token[i] = mk_load_matrices<false>(token_at +
                                               ((stage * STEPS / 2 + i) * 4 + lane / 8) * MK_PIECE);
    }

    MK_DEVICE uint32_t pair(uint32_t stored, uint32_t word) {
        const int byte = threadIdx.x % QUAD;
        const float wide = mk_from_bits(word);
        if constexpr (DECODER == FLOATS) {
            return stored;
        } else if constexpr (DECODER == E4M3) {
            const float2 two = mk_from_e4m3_pair(stored);
            return mk_round_pair<TYPE>(two.x * wide, two.y * wide);
        } else if constexpr (DECODER == MXFP4 && TYPE == MK_F16) {
            return mk_scale_widely<TYPE>(mk_e2m1_pair<TYPE>(stored, byte), wide, wide);
        } else {
            const uint32_t two = DECODER == INT4
                                     ? mk_int4_pair<TYPE>(stored, byte, mk_twice<false>(word))
                                 : DECODER == NVFP4 ? mk_shrunk_e2m1_pair<TYPE>(stored, byte)
                                                    : mk_e2m1_pair<TYPE>(stored, byte);
            return mk_multiply_pairs<TYPE>(two, mk_twice<true>(word));
        }
    }

    __device__ __forceinline__ void multiply(float4 &sums) const {
        uint32_t factors[STEPS / SCALE_STEPS][2] = {};
#pragma unroll
        for (int i = 0; DECODER != FLOATS && i < 2 * STEPS / SCALE_STEPS; i++)
            factors[i / 2][i % 2] =
                __shfl_sync(MK_WARP, words[i % 2][i / 2 / QUAD], i / 2 % QUAD, QUAD);
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const auto of = [&](int j, int half) {
                return pair(codes[j][2 * step + half], factors[step / SCALE_STEPS][j]);
            };
            const uint4 &t = token[step / 2];
            mk_mma<TYPE>(sums, {of(0, 0), of(1, 0), of(0, 1), of(1, 1)},
                         step % 2 ? uint2{t.z, t.w} : uint2{t.x, t.y});
        }
    }
};

/* Of a lane's two lines; or if they are a gate and its up, in the first half. */
template <int TYPE>
MK_DEVICE mk_pack<TYPE, 2> results_of(const launch_args &a, int expert, int col, float2 both) {
    const mk_product &p = a.p;
    float sums[2] = {both.x, both.y};
#pragma unroll
    for (int j = 0; j < 2; j++)
        sums[j] = sums[j] * mk_factor_of_sums(a.sides[j].weights, expert) +
                  (p.bias.data ? mk_get_float(&p.bias, expert, output_of(a, j, col)) : -0.0F);
    if (p.epilogue == MK_ACTIVATE) {
        float gates[2];
        mk_unpack(mk_make_pack<TYPE, 2>(sums), gates);
        float ups[2] = {p.recipe.gated ? gates[1] : 0, 0};
        mk_activate_columns<TYPE>(p.recipe, gates, ups, sums);
    }
    return mk_make_pack<TYPE, 2>(sums);
}

MK_DEVICE void store(const mk_product &p, int row, int col, uint32_t results) {
    uint16_t *target = (uint16_t *)mk_row(&p.target, row);
    if (threadIdx.x % QUAD) return;
    if (col < p.target.cols) target[col] = (uint16_t)results;
    if (!mk_is_gated(p) && col + 8 < p.target.cols) target[col + 8] = results >> 16;
}

/* What a warp gives to a combine. An empty slot's changes no sum. */
template <int TYPE> struct alignas(8) term {
    mk_pack<TYPE, 2> results = {};
    float weight = -0.0F;
};

/* With the operations of combine.cu. The terms go where the rings were. */
template <int TYPE>
MK_DEVICE void combine(const launch_args &a, int col, term<TYPE> own, float (&sums)[2]) {
    const auto term_of = [&](int slot) -> term<TYPE> & {
        return *mk_shared_at<term<TYPE>>(a.rings_at + slot * a.warp_bytes +
                                         threadIdx.x % 32 / QUAD * sizeof own);
    };
    if (threadIdx.x % QUAD == 0) term_of(threadIdx.x / 32) = own;
    __syncthreads();
    if (threadIdx.x >= 32) return;
#pragma unroll 4
    for (int slot = 0; slot < a.schedule.tokens.top_k; slot++) {
        const term<TYPE> each = term_of(slot);
        mk_add_pack<false>(sums, each.results, 1, each.weight, true);
    }
    store(a.p, 0, col, mk_make_pack<TYPE, 2>(sums).words[0]);
}

/* Until the oldest of a ring's stages has arrived. The instruction needs a constant. */
template <int PENDING = MOST_STAGES - 1> MK_DEVICE void await_oldest(int stages) {
    if constexpr (PENDING > 1) {
        if (stages <= PENDING) return await_oldest<PENDING - 1>(stages);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Read after the wait, an id may pass through L1. That spares L2 a queue of warps at one address.
 */
MK_DEVICE int expert_of(const mk_schedule &s, int slot) {
    if (!s.lone_ids.data) return 0;
    return s.settled ? mk_band_of_run(s, slot).expert
                     : mk_expert(mk_get_int(&s.lone_ids, 0, slot), s.experts);
}

template <int TYPE, decoder DECODER>
MK_DEVICE float2 multiply_stages(const launch_args &a, const code_copier &codes,
                                 const scale_copier &scales, uint32_t ring, uint32_t token_at) {
    float4 sums = {};
    uint32_t stored = ring;
#pragma unroll 1
    for (int stage = 0; stage < a.stages; stage++) {
        if (stage == a.stage_of_next) mk_let_next_start();
        await_oldest(a.ring_stages);
        __syncwarp();
        operands<TYPE, DECODER> own;
        if constexpr (DECODER != FLOATS) own.read_scales(a, scales, stage);
        own.read(stored, token_at, stage);
        __syncwarp();
        codes.start(a, stored, stage + a.ring_stages);
        mk_commit_copies();
        own.multiply(sums);
        stored = stored + STAGE == ring + a.ring_stages * STAGE ? ring : stored + STAGE;
    }
    return {sums.x, sums.z};
}

template <int TYPE, decoder DECODER>
static __global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    lone_token_product(MK_PARAMETER launch_args a) {
    const mk_schedule &s = a.schedule;
    const bool combines = a.p.combine;
    const int warp = threadIdx.x / 32,
              block = combines ? blockIdx.x : mk_token_of_slot(s.tokens, blockIdx.x),
              slot = combines ? warp : blockIdx.x - block * s.tokens.top_k,
              first_col = (combines ? block : block * (blockDim.x / 32) + warp) * a.warp_cols,
              col = first_col + threadIdx.x % 32 / QUAD;
    const uint32_t token_at = combines ? warp * a.token_bytes : 0,
                   ring = a.rings_at + warp * a.warp_bytes;
    const char *token = settle(mk_row(&a.p.source.matrix, a.p.source.gathered ? 0 : slot));
    code_copier codes(a, first_col);
    scale_copier scales(a, col);
    const auto wait = [&] {
        mk_wait_for_inputs();
        if (!a.stage_of_next) mk_let_next_start();
    };
    /* The second product fills its rings while the first one runs. */
    if (!s.settled) wait();
    const int expert = expert_of(s, slot);
    if (s.lone_rows && block == 0 && threadIdx.x == 0) s.lone_rows[slot] = expert < 0 ? -1 : slot;
    if (expert >= 0) {
        codes.turn_to(a, expert);
        codes.start(a, ring, 0);
        if (DECODER != FLOATS) scales.start<DECODER>(a, ring + a.ring_stages * STAGE, expert);
        if (!s.settled) copy_token(a, token_at, token);
        mk_commit_copies();
#pragma unroll 1
        for (int stage = 1; stage < a.ring_stages; stage++) {
            codes.start(a, ring + stage * STAGE, stage);
            mk_commit_copies();
        }
        for (int j = 0; j < 2 && a.p.bias.data; j++)
            mk_prefetch(mk_row(&a.p.bias, expert) + output_of(a, j, col) * mk_size(a.p.bias.type));
    }
    if (s.settled) wait();
    if (s.settled && expert >= 0) copy_token(a, token_at, token);
    term<TYPE> own;
    float starts[2] = {};
    for (int j = 0; j < 2 && a.start.data && warp == 0; j++)
        starts[j] += mk_get_float(&a.start, 0, min(col + 8 * j, (int)a.start.cols - 1));
    if (expert >= 0) {
        own.weight = a.slot_weights.data ? mk_get_float(&a.slot_weights, 0, slot) : 1;
        if (s.settled) asm volatile("cp.async.wait_all;" ::: "memory");
        await_oldest(a.ring_stages);
        if (!combines) __syncthreads();
        const float2 sums = multiply_stages<TYPE, DECODER>(a, codes, scales, ring, token_at);
        own.results = results_of<TYPE>(a, expert, col, sums);
        if (!combines) store(a.p, slot, col, own.results.words[0]);
    }
    if (combines) combine(a, col, own, starts);
}

static int line_bytes(const mk_weights &w) { return w.inputs * mk_traits(w.format).bits / 8; }

static int count_groups(const mk_weights &w) {
    return w.scales.data ? ((w.inputs - 1) >> w.group_shift) + 1 : 0;
}

static bool is_in_pieces(const mk_weights &w) {
    return !w.by_outputs && !w.scales_by_outputs && w.inputs <= MOST_INPUTS &&
           ((int64_t)w.data | w.output_stride | w.expert_stride | line_bytes(w)) % MK_PIECE == 0;
}

static bool has_decoder(const mk_weights &w, mk_type rows) {
    const mk_scales &s = w.scales;
    if (!s.data) return true;
    return s.type != MK_I32 && s.col_stride == mk_size(s.type) &&
           count_groups(w) * s.col_stride <= MOST_SCALE_BYTES &&
           (w.format == MK_FORMAT_NVFP4 || 1 << w.group_shift >= 2 * MK_FRAGMENT) &&
           (w.format != MK_FORMAT_INT4 || s.type == rows);
}

static bool decodes_alike(const mk_weights &a, const mk_weights &b) {
    return a.scales.type == b.scales.type && a.scales.col_stride == b.scales.col_stride &&
           !a.zero_points.data == !b.zero_points.data;
}

bool mk_lone_token_takes(const mk_product &p) {
    const mk_groups &groups = *p.groups;
    const mk_type type = p.source.matrix.type;
    /* The same for both of a layer's products, which overlap well only with their own kind. */
    if (p.weights.inputs * p.target.cols > MOST_WEIGHTS / mk_max(groups.top_k, 1)) return false;
    const bool is_lone = groups.lone_rows || (mk_is_one_group(&groups) && groups.all_rows == 1),
               is_forward = p.epilogue == MK_ACTIVATE ? !p.preactivation.data
                                                      : p.epilogue == MK_STORE && !p.more.data;
    return is_lone && is_forward && type != MK_F32 && mk_fits_packs(p.source.matrix, 8) &&
           is_in_pieces(p.weights) && has_decoder(p.weights, type) &&
           (!p.more.data || (is_in_pieces(p.more) && decodes_alike(p.weights, p.more)));
}

static side second_side(const mk_product &p) {
    const int width = (int)p.target.cols;
    if (!mk_is_gated(p)) return {p.weights, 8, 0, 0};
    if (p.recipe.interleaved) return {p.weights, 0, 1, 1};
    return p.more.data ? side{p.more, 0, 0, width} : side{p.weights, 0, width, width};
}

template <int TYPE> static auto kernel_for(mk_format format) {
    switch (format) {
    case MK_FORMAT_FP8:
    case MK_FORMAT_FP8_GROUPS: return lone_token_product<TYPE, E4M3>;
    case MK_FORMAT_MXFP4: return lone_token_product<TYPE, MXFP4>;
    case MK_FORMAT_NVFP4: return lone_token_product<TYPE, NVFP4>;
    case MK_FORMAT_INT4: return lone_token_product<TYPE, INT4>;
    default: return lone_token_product<TYPE, FLOATS>;
    }
}

/* All but the size of a block. */
static launch_args describe(const mk_product &p) {
    const mk_weights &w = p.weights;
    launch_args a = {p, {}, {{w}, second_side(p)}};
    a.warp_cols = mk_is_gated(p) ? LINES / 2 : LINES;
    a.col_lines = mk_is_gated(p) && p.recipe.interleaved ? 2 : 1;
    a.line_bytes = line_bytes(w);
    a.stages = (int)mk_ceil_div(a.line_bytes, DEPTH_BYTES);
    a.groups = count_groups(w);
    /* The second product's rings should be full just as the first one ends. */
    if (p.epilogue == MK_ACTIVATE)
        a.stage_of_next = a.stages <= 8 ? a.stages / 4 : a.stages * 2 / 3;
    a.token_bytes = a.stages * DEPTH_BYTES * 16 / mk_traits(w.format).bits;
    a.rings_at = a.token_bytes * (p.combine ? p.groups->top_k : 1);
    /* An odd number of words, with room to begin inside one. */
    if (a.groups) a.scale_pitch = 4 * (int)(mk_ceil_div(a.groups * w.scales.col_stride + 3, 4) | 1);
    if (p.combine) {
        a.slot_weights = p.combine->weights;
        a.start = p.combine->start;
        a.p.target = p.combine->y;
    }
    return a;
}

static int table_bytes(const launch_args &a) {
    return LINES * a.scale_pitch * (a.p.weights.zero_points.data ? 2 : 1);
}

/* Where Hopper stands in for other cards, it has no more than the least of them. */
static int most_shared_bytes(const mk_call *call) {
    return mk_cuda_avoids_wgmma ? MK_MOST_SHARED_BYTES : mk_device_facts(call).shared_bytes;
}

static int stages_that_fit(const mk_call *call, const launch_args &a, int warps) {
    return ((most_shared_bytes(call) - a.rings_at) / warps - table_bytes(a)) / STAGE;
}

bool mk_lone_token_combines(const mk_call *call, const mk_product &p) {
    const int slots = p.groups->top_k;
    return mk_lone_token_takes(p) && slots <= MOST_WARPS &&
           stages_that_fit(call, describe(p), slots) >= LEAST_STAGES;
}

/* A multiprocessor gets about one block, and as many stages as keep its share of memory busy. The
 * second product of floats is bound by memory to its end, and gains from longer rings. */
static mk_launch_shape fit_blocks(const mk_call *call, launch_args &a) {
    const mk_facts card = mk_device_facts(call);
    const bool is_first = a.p.epilogue == MK_ACTIVATE;
    const int slots = a.schedule.tokens.top_k, room = most_shared_bytes(call),
              of_slot = (int)mk_ceil_div(a.p.target.cols, a.warp_cols),
              in_stage = of_slot * slots * LINES * DEPTH_BYTES / card.multiprocessors + 1,
              in_flight = (is_first   ? 68
                           : a.groups ? 64
                                      : 96)
                          << 10;
    int warps =
        (int)mk_min(mk_ceil_div(of_slot, mk_max(card.multiprocessors / slots, 1)), MOST_WARPS);
    if (a.p.combine) warps = slots;
    while (stages_that_fit(call, a, warps) < LEAST_STAGES) warps--;
    a.ring_stages =
        (int)mk_clamp(mk_min((in_flight + in_stage / 2) / in_stage, a.stages), LEAST_STAGES,
                      mk_min(stages_that_fit(call, a, warps), MOST_STAGES));
    a.warp_bytes = a.ring_stages * STAGE + table_bytes(a);
    mk_launch_shape shape = {a.p.combine ? of_slot : mk_ceil_div(of_slot, warps) * slots,
                             32 * warps, (size_t)(a.rings_at + warps * a.warp_bytes),
                             (size_t)card.shared_bytes};
    /* A block goes wherever the most like it would still fit. With over half and over a third of
     * the memory, one of each product lands on each multiprocessor, whatever else is running. */
    if (shape.blocks <= card.multiprocessors)
        shape.shared_bytes = mk_max(shape.shared_bytes, is_first ? room / 2 + 512 : room / 3);
    shape.leaves_room = true;
    return shape;
}

void mk_lone_token_product(mk_call *call, const mk_product &p) {
    launch_args a = describe(p);
    a.schedule.tokens = mk_make_token_finder(p.groups);
    if (p.groups->lone_rows) a.schedule = mk_schedule_runs(call, p.groups, LINES, 1);
    const mk_launch_shape shape = fit_blocks(call, a);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(p.weights.format)
                                              : kernel_for<MK_F16>(p.weights.format),
              shape, a);
}
