/* The grouped product of a few 16-bit rows an expert, for any format whose blocks hold their
 * scales. Decoding sets the pace, so all else is pared away. Each quad streams two lines of weights
 * through shared memory by itself, 256 inputs at a time, and each warp its rows. A lane decodes
 * four whole strips of each line: it loads wide words, and needs no other lane's scales. So terms
 * are added in another order than elsewhere. Where tiles are few, several warps share a sum.
 */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/warp_lines.cuh"

enum { WARPS = 4, MOST_SHARERS = 8, DEPTH = MK_LONGEST_BLOCK, STAGES = 2 };
enum { QUADS = 32 / MK_QUAD };
/* The gap puts neighbouring rows in other banks. */
enum { ROW_PITCH = 2 * DEPTH + 64 };
static_assert(2 * DEPTH == 32 * MK_PIECE, "a warp copies a row's share of a chunk at once");

struct launch_args : mk_warp_lines {
    mk_schedule schedule;
    mk_token_finder blocks, sharers; /* these divide: by a run's blocks, and by a sum's warps */
    int block_cols, chunks, own_chunks, stage_bytes;
    int pass; /* rows that are multiplied at once */
};

/* A chunk is DEPTH weights of a line. It is copied in the aligned pieces that cover it. */
struct chunk_shape {
    int alignment, bytes, covered_bytes, pitch;
};

MK_INLINE chunk_shape shape_of(mk_format format) {
    const int sizes = mk_traits(format).block_bytes | MK_PIECE, alignment = sizes & -sizes,
              bytes = (int)mk_code_bytes(format, DEPTH),
              covered = (int)mk_round_up(bytes + MK_PIECE - alignment, MK_PIECE);
    /* An odd number of pieces spreads lines over the banks. Unaligned reads overshoot by a word. */
    return {alignment, bytes, covered, (covered + (alignment < 4 ? MK_PIECE : 0)) | MK_PIECE};
}

/* What is still to be copied of a lane's two lines. */
struct stream {
    const char *lines[2];
    int chunks, inputs; /* the latter to the end of the line */
};

MK_DEVICE int skew_of(chunk_shape shape, int address) {
    return shape.alignment == MK_PIECE ? 0 : address & (MK_PIECE - 1);
}

/* What lies past a line's end becomes zeros, whose scales are zero. */
template <mk_format FORMAT> MK_DEVICE void copy_chunk(stream &s, uint32_t stage) {
    const chunk_shape shape = shape_of(FORMAT);
    const int own = threadIdx.x % MK_QUAD * MK_PIECE;
    const auto copy = [&](auto piece) {
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const int skew = skew_of(shape, (int)(uintptr_t)s.lines[which]);
#pragma unroll
            for (int at = 0; at < shape.covered_bytes; at += MK_QUAD * MK_PIECE)
                if (at + MK_QUAD * MK_PIECE <= shape.covered_bytes ||
                    at + own < shape.covered_bytes)
                    piece(mk_shared_address(stage + which * QUADS * shape.pitch + own + at),
                          s.lines[which] - skew + own + at, own + at - skew);
            s.lines[which] += shape.bytes;
        }
    };
    const bool is_whole =
        (shape.alignment == MK_PIECE && mk_traits(FORMAT).block_weights == DEPTH) ||
        s.inputs >= 2 * DEPTH;
    if (s.chunks > 0 && is_whole) {
        /* Leaving L2 first keeps the rows and the code there, but wastes unaligned lines' sectors.
         */
        const uint64_t policy = shape.alignment == MK_PIECE ? MK_EVICT_FIRST : MK_EVICT_NORMALLY;
        copy([&](uint32_t to, const char *from, int) {
            asm volatile(
                "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(to),
                "l"(from), "l"(policy)
                : "memory");
        });
    } else if (s.chunks > 0) {
        copy([left = (int)mk_code_bytes(FORMAT, s.inputs)](uint32_t to, const char *from, int at) {
            asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to),
                         "l"(from), "r"(min(max(left - at, 0), MK_PIECE))
                         : "memory");
        });
    }
    s.chunks--;
    s.inputs -= DEPTH;
}

/* A lane's strips are neighbours where those share a scale. Else they are every other one, as those
 * share their bytes. */
template <mk_format FORMAT> MK_DEVICE bool alternates() {
    return mk_traits(FORMAT).group == MK_STRIP;
}

/* Lane i has where row i lies. */
struct pass_rows {
    int own, count;
};

/* A row's octets land in the order of the steps, with a quad's side by side. Rows end in zeros. */
template <mk_format FORMAT>
MK_DEVICE void copy_rows(const launch_args &a, pass_rows rows, int input, uint32_t target) {
    const unsigned lane = threadIdx.x % 32, strip = lane / 2,
                   reader = alternates<FORMAT>() ? (strip >> 2 & 2) | (strip & 1) : strip / 4,
                   step = (strip >> alternates<FORMAT>()) % 4;
    const int col = input + 8 * lane;
    target += ((2 * step + lane % 2) * MK_QUAD + reader) * MK_PIECE;
#pragma unroll 1
    for (int row = 0; row < rows.count; row++, target += ROW_PITCH)
        /* Through L1, or all warps would queue for the same few lines of L2. */
        asm volatile(
            "cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(mk_shared_address(target)),
            "l"(mk_pack_at<MK_BF16, 8>(a.p.source.matrix, __shfl_sync(MK_WARP, rows.own, row),
                                       col)),
            "r"(col < a.p.weights.inputs ? MK_PIECE : 0)
            : "memory");
}

template <int TYPE, mk_format FORMAT>
MK_DEVICE void add_chunk(const uint32_t (&landed)[2], uint32_t row, float4 &sums) {
    const chunk_shape shape = shape_of(FORMAT);
    const unsigned lane = threadIdx.x % MK_QUAD, block = mk_traits(FORMAT).block_weights;
    const bool spread = alternates<FORMAT>();
    const unsigned own = spread ? (lane & 2) << 2 | (lane & 1) : lane << 2, first = own * MK_STRIP;
    const auto strip_at = [&](int which, unsigned step, int quarter) {
        return mk_strip{
            mk_shared_at<uint8_t>(landed[which] + (unsigned)mk_code_bytes(FORMAT, first)) +
                mk_code_bytes(FORMAT, MK_STRIP * step << spread),
            (int)((own | step << spread) % (block / MK_STRIP)), INT32_MAX, shape.alignment,
            quarter + 1};
    };
    /* All at once, so that the compiler sees what they have in common. */
    mk_affine scales[4][2];
#pragma unroll
    for (int i = 0; i < 8; i++)
        scales[i / 2][i % 2] = mk_strip_scale(FORMAT, strip_at(i % 2, i / 2, 0));
#pragma unroll
    for (unsigned step = 0; step < 4; step++) {
        const uint4 *terms = mk_shared_at<uint4>(row) + 2 * step * MK_QUAD;
        const uint4 right[] = {terms[0], terms[MK_QUAD]};
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            float weights[2][MK_SHARE];
#pragma unroll
            for (int which = 0; which < 2; which++)
                mk_decode_for_product<FORMAT>(strip_at(which, step, quarter), scales[step][which],
                                              weights[which]);
            const auto pair = [&](int which, int j) {
                return mk_round_pair<TYPE>(weights[which][j], weights[which][j + 1]);
            };
            const uint4 &eight = right[quarter / 2];
            mk_mma<TYPE>(sums, {pair(0, 0), pair(1, 0), pair(0, 2), pair(1, 2)},
                         quarter % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y});
        }
    }
}

/* The weights go first, as they need not wait for the rows. A stage has its rows after its lines.
 */
template <int TYPE, mk_format FORMAT, typename Rows>
MK_DEVICE float4 multiply(const launch_args &a, stream s, int first_chunk, uint32_t ring,
                          Rows await_rows) {
    const chunk_shape shape = shape_of(FORMAT);
    const int quad = threadIdx.x % 32 / MK_QUAD;
    const uint32_t own_lines = mk_keep(ring + quad * shape.pitch),
                   first_row = ring + MK_WARP_LINES * shape.pitch;
    int skews[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        skews[i] = (int)(uintptr_t)(s.lines[i] += first_chunk * shape.bytes);
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) copy_chunk<FORMAT>(s, own_lines + i * a.stage_bytes);
    const pass_rows rows = await_rows();
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) {
        if (i < s.chunks + STAGES)
            copy_rows<FORMAT>(a, rows, (first_chunk + i) * DEPTH, first_row + i * a.stage_bytes);
        mk_commit_copies();
    }
    const uint32_t own_row = mk_keep(first_row + min(quad, rows.count - 1) * ROW_PITCH +
                                     threadIdx.x % MK_QUAD * MK_PIECE);
    float4 sums = {};
    static_assert(STAGES == 2);
#pragma unroll 1
    for (int offset = 0; s.chunks + STAGES > 0; offset = a.stage_bytes - offset) {
        mk_await_all_but<STAGES - 1>();
        __syncwarp();
        const uint32_t stage = mk_keep(own_lines + offset); /* after the wait: see mk_quarter_at */
        add_chunk<TYPE, FORMAT>({stage + skew_of(shape, skews[0]),
                                 stage + QUADS * shape.pitch + skew_of(shape, skews[1])},
                                own_row + offset, sums);
        for (int &skew : skews) skew += shape.bytes;
        __syncwarp();
        if (s.chunks > 0)
            copy_rows<FORMAT>(a, rows, a.p.weights.inputs - s.inputs, first_row + offset);
        copy_chunk<FORMAT>(s, stage);
        mk_commit_copies();
    }
    return sums;
}

/* The first sharer gets the whole sums, through the others' rings. */
MK_DEVICE void join_sums(const launch_args &a, int warp, bool is_first, float4 &sums) {
    const auto sums_of = [&](int each) -> float4 & {
        return mk_shared_at<float4>(each * STAGES * a.stage_bytes)[threadIdx.x % 32];
    };
    if (!is_first) sums_of(warp) = sums;
    __syncthreads();
#pragma unroll 1
    for (int i = 1; is_first && i < a.sharers.top_k; i++) {
        const float4 more = sums_of(warp + i);
        sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
    }
}

template <int TYPE>
static __global__ void __launch_bounds__(32 * MOST_SHARERS, 2)
    sm80_streams_product(MK_PARAMETER launch_args a) {
    const mk_schedule &s = a.schedule;
    const int run = mk_token_of_slot(a.blocks, blockIdx.x), warp = mk_uniform(threadIdx.x / 32),
              team = mk_token_of_slot(a.sharers, warp), sharer = warp - team * a.sharers.top_k,
              quad = threadIdx.x % 32 / MK_QUAD, first_chunk = sharer * a.own_chunks,
              col = (blockIdx.x - run * a.blocks.top_k) * a.block_cols + team * a.warp_cols + quad;
    stream own = {
        {}, min(a.own_chunks, a.chunks - first_chunk), a.p.weights.inputs - first_chunk * DEPTH};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const mk_side &side = a.sides[i];
        own.lines[i] = side.weights.data + (side.first_line + mk_lines_before(a, side, col)) *
                                               side.weights.output_stride;
    }
    if (!s.settled) {
        mk_start_one_ahead();
        mk_note_lone_rows(s, threadIdx.x, blockDim.x);
    }
    const unsigned runs = mk_count_runs(s);
    const mk_band band = mk_band_of_run(s, run);
    const int skipped = band.runs_before * band.run_length,
              count = (unsigned)run < runs ? min(band.rows - skipped, (int)band.run_length) : 0;
    if (count <= 0) return mk_start_one_ahead();
#pragma unroll
    for (int i = 0; i < 2; i++) own.lines[i] += band.expert * a.sides[i].weights.expert_stride;
#pragma unroll 1
    for (int first = band.first + skipped, end = first + count; first < end; first += a.pass) {
        const int rows = min(end - first, a.pass);
        const auto await_rows = [&] {
            mk_start_one_ahead();
            return pass_rows{
                mk_source_row(s.tokens, a.p.source, first + min((int)threadIdx.x % 32, rows - 1)),
                rows};
        };
        float4 sums = {};
        mk_with_format(
            a.p.weights.format, [&](auto format) __attribute__((always_inline)) {
                if (!mk_traits(format.value).scale_types)
                    sums = multiply<TYPE, format.value>(a, own, first_chunk,
                                                        warp * STAGES * a.stage_bytes, await_rows);
            });
        if (a.sharers.top_k > 1) join_sums(a, warp, !sharer, sums);
        if (MK_UNLIKELY(a.p.term.rows.data) && !sharer) {
            float all[] = {sums.x, sums.y, sums.z, sums.w};
            mk_add_term<TYPE>(a.p.term, band.expert, mk_outputs_of(a, col), first, rows, all);
            sums = {all[0], all[1], all[2], all[3]};
        }
        const int row = first + threadIdx.x % MK_QUAD * 2;
#pragma unroll 1
        for (int i = 0; !sharer && i < min(first + rows - row, 2); i++) {
            const float2 both = i ? float2{sums.y, sums.w} : float2{sums.x, sums.z};
            mk_store_results(a.p, row + i, col,
                             mk_results_of<TYPE>(a, band.expert, col, both).words[0]);
        }
        if (first + a.pass < end) __syncthreads();
    }
}

/* With the least shared memory, long passes would leave a multiprocessor only one block. */
static int count_pass_rows(const mk_call *call, const mk_groups &groups) {
    if (groups.lone_rows) return 1;
    const bool has_room = mk_device_facts(call).shared_bytes > MK_MOST_SHARED_BYTES;
    return has_room && mk_usual_rows(groups) > 1 ? QUADS : QUADS / 2;
}

static int stage_bytes(const mk_call *call, const mk_product &p) {
    return MK_WARP_LINES * shape_of(p.weights.format).pitch +
           count_pass_rows(call, *p.groups) * ROW_PITCH;
}

static bool is_aligned(const mk_weights &w) {
    return !w.data ||
           ((int64_t)w.data | w.expert_stride | w.output_stride) % shape_of(w.format).alignment ==
               0;
}

/* The sums of 16 outputs that there may be. */
static int64_t count_teams(const mk_product &p) {
    return (p.groups->lone_rows ? p.groups->rows : mk_min(p.groups->rows, p.groups->experts)) *
           mk_ceil_div(p.target.cols, MK_WARP_LINES >> mk_is_gated(p));
}

/* Nearly all runs should be one pass, as each decodes the weights anew. Formats of 8 bits
 * stream faster through sm80/strips, once that has tiles enough. */
bool mk_sm80_streams_takes(const mk_call *call, const mk_product &p) {
    constexpr int NARROW_BYTES = 7 * DEPTH / 8, FEW_TEAMS = 4096;
    const mk_weights &w = p.weights;
    if (p.batch_invariant || mk_traits(w.format).scale_types) return false;
    return (p.groups->lone_rows ||
            2 * mk_usual_rows(*p.groups) <= count_pass_rows(call, *p.groups)) &&
           (shape_of(w.format).bytes <= NARROW_BYTES || count_teams(p) <= FEW_TEAMS) && w.inputs &&
           p.target.cols && mk_has_one_format(&p) && mk_suits_warp_lines(p) && is_aligned(w) &&
           is_aligned(p.more) && WARPS * STAGES * stage_bytes(call, p) <= MK_MOST_SHARED_BYTES;
}

/* A warp's share of a sum. A multiprocessor needs 8 warps to be busy. With 48 its last wave costs
 * little, but that is worth only shares of 4 chunks or more, as each has its start and its end. */
static int count_own_chunks(const mk_call *call, const mk_product &p, int chunks) {
    const int64_t most =
        mk_min(MK_MOST_SHARED_BYTES / (STAGES * stage_bytes(call, p)), MOST_SHARERS);
    const auto for_warps = [&](int64_t warps) {
        const int64_t sharers =
            mk_ceil_div(warps * mk_device_facts(call).multiprocessors, count_teams(p));
        return mk_ceil_div(chunks, mk_min(sharers, most));
    };
    return (int)mk_min(for_warps(8), mk_max(for_warps(48), 4));
}

void mk_sm80_streams_product(mk_call *call, const mk_product &p) {
    launch_args a = {mk_make_warp_lines(p), mk_schedule_runs(call, p.groups, MK_SHORTEST_RUN_LIMIT,
                                                             MK_SHORTEST_RUN_LIMIT)};
    a.chunks = (int)mk_ceil_div(p.weights.inputs, DEPTH);
    a.own_chunks = count_own_chunks(call, p, a.chunks);
    const int sharers = (int)mk_ceil_div(a.chunks, a.own_chunks),
              warps = sharers * (int)mk_max(WARPS / sharers, 1);
    a.sharers = mk_make_divider(sharers);
    a.block_cols = warps / sharers * a.warp_cols;
    a.blocks = mk_make_divider((int)mk_ceil_div(p.target.cols, a.block_cols));
    a.pass = count_pass_rows(call, *p.groups);
    a.stage_bytes = stage_bytes(call, p);
    const int64_t blocks = a.schedule.most_runs * a.blocks.top_k;
    mk_check_tiles(call, blocks);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_streams_product<MK_BF16>
                                              : sm80_streams_product<MK_F16>,
              {blocks, 32 * warps, (size_t)warps * STAGES * a.stage_bytes, MK_MOST_SHARED_BYTES,
               false, true},
              a);
}
