/* The grouped product for one token, on any card. Tiles would be too few to read at the memory's
 * pace, and would spend most of their time starting. Here each warp works by itself, on 16 lines of
 * one slot's weights: eight gates and their ups, or 16 outputs. A block shares only the token:
 *
 *     token     whole, and then zeros to the end of a stage
 *     ring      | 128 bytes of 16 lines |  ...      for each warp
 *     scales    of those lines, as they are stored; then any zero points
 */
#include "cuda/product/decode.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"

/* A line's padding spreads eight of them over the banks. */
enum { LINES = 16, DEPTH_BYTES = 128, PITCH = DEPTH_BYTES + MK_PIECE, STAGE = LINES * PITCH };
enum { QUAD = 4, MOST_WARPS = 8, MOST_STAGES = 8, MOST_INPUTS = 16384, MOST_SCALE_BYTES = 1024 };
/* Of a token's matrices, counting a gate and its up as one. With more there are tiles enough, whose
 * bulk copies read faster. */
enum { FEW_WEIGHTS = 24 << 20, MOST_CODES = 40 << 20 };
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
    int token_bytes, warp_bytes, ring_stages, scale_pitch; /* in shared memory */
    bool delays_next;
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

MK_DEVICE void copy_token(const launch_args &a, const char *token) {
#pragma unroll 1
    for (int at = threadIdx.x * MK_PIECE; at < a.token_bytes; at += blockDim.x * MK_PIECE)
        mk_copy_async<MK_PIECE>(true, at, token + at, at < 2 * a.p.weights.inputs);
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
            mk_copy_async<MK_PIECE, true>(stage < a.stages,
                                          target + (4 * i + threadIdx.x % 32 / 8) * PITCH + own,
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

    __device__ __forceinline__ void read(uint32_t stored, int stage) {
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
            token[i] = mk_load_matrices<false>(((stage * STEPS / 2 + i) * 4 + lane / 8) * MK_PIECE);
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

/* One lane of each quad calls this, with its column and the sums of its two lines. */
template <int TYPE>
MK_DEVICE void finish(const launch_args &a, int expert, int row, int col, float2 both) {
    const mk_product &p = a.p;
    float sums[2] = {both.x, both.y};
#pragma unroll
    for (int j = 0; j < 2; j++)
        sums[j] = sums[j] * mk_factor_of_sums(a.sides[j].weights, expert) +
                  (p.bias.data ? mk_get_float(&p.bias, expert, output_of(a, j, col)) : -0.0F);
    mk_pack<TYPE, 2> results = mk_make_pack<TYPE, 2>(sums);
    if (p.epilogue == MK_ACTIVATE) {
        float gates[2];
        mk_unpack(results, gates);
        float ups[2] = {p.recipe.gated ? gates[1] : 0, 0};
        mk_activate_columns<TYPE>(p.recipe, gates, ups, sums);
        results = mk_make_pack<TYPE, 2>(sums);
    }
    uint16_t *target = (uint16_t *)mk_row(&p.target, row);
    if (col < p.target.cols) target[col] = (uint16_t)results.words[0];
    if (!mk_is_gated(p) && col + 8 < p.target.cols) target[col + 8] = results.words[0] >> 16;
}

/* Until the oldest of a ring's stages has arrived. The instruction needs a constant. */
template <int PENDING = MOST_STAGES - 1> MK_DEVICE void await_oldest(int stages) {
    if constexpr (PENDING > 1) {
        if (stages <= PENDING) return await_oldest<PENDING - 1>(stages);
    }
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

template <int TYPE, decoder DECODER>
static __global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    lone_token_product(MK_PARAMETER launch_args a) {
    const mk_schedule &s = a.schedule;
    const int block = mk_token_of_slot(s.tokens, blockIdx.x),
              slot = blockIdx.x - block * s.tokens.top_k, warp = threadIdx.x / 32,
              first_col = (block * (blockDim.x / 32) + warp) * a.warp_cols,
              col = first_col + threadIdx.x % 32 / QUAD;
    const char *token = settle(mk_row(&a.p.source.matrix, a.p.source.gathered ? 0 : slot));
    code_copier codes(a, first_col);
    scale_copier scales(a, col);
    /* The second product fills its rings while the first one runs. */
    if (!s.settled) {
        mk_wait_for_inputs();
        if (!a.delays_next) mk_let_next_start();
    }
    const int expert = s.lone_ids.data ? mk_band_of_run(s, slot).expert : 0;
    if (s.lone_rows && block == 0 && threadIdx.x == 0) s.lone_rows[slot] = expert < 0 ? -1 : slot;
    if (expert < 0) return mk_start_one_ahead();
    const uint32_t ring = a.token_bytes + warp * a.warp_bytes,
                   ring_end = ring + a.ring_stages * STAGE;
    codes.turn_to(a, expert);
    codes.start(a, ring, 0);
    if (DECODER != FLOATS) scales.start<DECODER>(a, ring_end, expert);
    if (!s.settled) copy_token(a, token);
    mk_commit_copies();
#pragma unroll 1
    for (int stage = 1; stage < a.ring_stages; stage++) {
        codes.start(a, ring + stage * STAGE, stage);
        mk_commit_copies();
    }
    for (int j = 0; j < 2 && a.p.bias.data; j++)
        mk_prefetch(mk_row(&a.p.bias, expert) + output_of(a, j, col) * mk_size(a.p.bias.type));
    if (s.settled) {
        mk_start_one_ahead();
        copy_token(a, token);
        asm volatile("cp.async.wait_all;" ::: "memory");
    }
    await_oldest(a.ring_stages);
    __syncthreads();
    float4 sums = {};
    uint32_t stored = ring;
#pragma unroll 1
    for (int stage = 0; stage < a.stages; stage++) {
        if (stage + a.ring_stages + 2 >= a.stages) mk_let_next_start();
        await_oldest(a.ring_stages);
        __syncwarp();
        operands<TYPE, DECODER> own;
        if constexpr (DECODER != FLOATS) own.read_scales(a, scales, stage);
        own.read(stored, stage);
        __syncwarp();
        codes.start(a, stored, stage + a.ring_stages);
        mk_commit_copies();
        own.multiply(sums);
        stored = stored + STAGE == ring_end ? ring : stored + STAGE;
    }
    if (threadIdx.x % QUAD == 0) finish<TYPE>(a, expert, slot, col, {sums.x, sums.z});
}

/* The same for both of a layer's products, which overlap well only with their own kind. */
static bool has_at_most(const mk_product &p, int64_t weights) {
    return p.weights.inputs * p.target.cols <= weights / mk_max(p.groups->top_k, 1);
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
    if (!has_at_most(p, p.weights.scales.data ? MOST_CODES : FEW_WEIGHTS)) return false;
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

/* A multiprocessor gets about two blocks, and as many stages as keep its share of memory busy.
 * Any more, and the blocks of a layer's two products would not fit side by side. */
static mk_launch_shape fit_blocks(launch_args &a, int multiprocessors) {
    const int in_flight = (a.p.epilogue == MK_ACTIVATE ? 52 : a.groups ? 48 : 64) << 10;
    const int64_t slots = a.schedule.tokens.top_k,
                  of_slot = mk_ceil_div(a.p.target.cols, a.warp_cols),
                  in_stage = of_slot * slots * LINES * DEPTH_BYTES / multiprocessors + 1;
    a.ring_stages =
        (int)mk_clamp(mk_min((in_flight + in_stage / 2) / in_stage, a.stages), 2, MOST_STAGES);
    a.warp_bytes =
        a.ring_stages * STAGE + LINES * a.scale_pitch * (a.p.weights.zero_points.data ? 2 : 1);
    const int64_t warps =
        mk_min(mk_ceil_div(of_slot, mk_max(2 * multiprocessors / slots, 1)),
               mk_min((MK_MOST_SHARED_BYTES - a.token_bytes) / a.warp_bytes, MOST_WARPS));
    return {mk_ceil_div(of_slot, warps) * slots, 32 * (int)warps,
            (size_t)(a.token_bytes + warps * a.warp_bytes), MK_MOST_SHARED_BYTES};
}

void mk_lone_token_product(mk_call *call, const mk_product &p) {
    const mk_weights &w = p.weights;
    launch_args a = {p, {}, {{w}, second_side(p)}};
    a.schedule.tokens = mk_make_token_finder(p.groups);
    if (p.groups->lone_rows) a.schedule = mk_schedule_runs(call, p.groups, LINES, 1);
    /* Decoding a few codes ends later than reading them, so these should be read first. */
    a.delays_next = p.epilogue == MK_ACTIVATE && w.scales.data && has_at_most(p, FEW_WEIGHTS);
    a.warp_cols = mk_is_gated(p) ? LINES / 2 : LINES;
    a.col_lines = mk_is_gated(p) && p.recipe.interleaved ? 2 : 1;
    a.line_bytes = line_bytes(w);
    a.stages = (int)mk_ceil_div(a.line_bytes, DEPTH_BYTES);
    a.groups = count_groups(w);
    a.token_bytes = a.stages * DEPTH_BYTES * 16 / mk_traits(w.format).bits;
    /* An odd number of words, with room to begin inside one. */
    if (a.groups) a.scale_pitch = 4 * (int)(mk_ceil_div(a.groups * w.scales.col_stride + 3, 4) | 1);
    const mk_launch_shape shape = fit_blocks(a, mk_device_facts(call).multiprocessors);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(w.format)
                                              : kernel_for<MK_F16>(w.format),
              shape, a);
}
