/* The gradient of an adapter's factor from 16-bit rows, on any card. Memory sets the pace, so the
 * same pass can also project those rows. A block has a slab of one expert's columns, of which each
 * warp has 64, and goes through its rows in stages:
 *
 *     16 rows   | the slab's columns |     | 16 or 32 ranks of the other side |
 *
 * A warp keeps its columns of the gradient, and of the factor, in registers. The warps' shares of a
 * projection are added at each stage, and the slabs' by a second kernel. */
#include "cuda/product/factors/gradient.cuh"

#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"

enum { COLUMNS = 64, ROWS = 16, STAGES = 4, PASSES = 4, LISTED_STAGES = 32 / PASSES };

/* A line's padding spreads eight of them over the banks. */
template <bool PROJECTS, int STEPS> struct shape {
    static constexpr int SLAB = PROJECTS ? MK_SLAB : MK_SLAB / 2, WARPS = SLAB / COLUMNS,
                         PIECES = SLAB / 8, RANKS = STEPS * MK_RANK_STEP;
    static constexpr int PITCH = 2 * SLAB + MK_PIECE, THIN_PITCH = 2 * RANKS + MK_PIECE,
                         STAGE = ROWS * (PITCH + THIN_PITCH), SHARES = STAGES * STAGE,
                         SHARE = ROWS * RANKS * 4, BYTES = SHARES + PROJECTS * WARPS * SHARE;
    static_assert(32 * WARPS * PASSES == ROWS * PIECES && BYTES <= MK_MOST_SHARED_BYTES);
};

struct launch_args {
    mk_weight_gradient g;
    mk_groups groups;
    mk_token_finder tokens;
    mk_factor factor;
    mk_matrix parts;
    int rank_blocks, slabs, padded_rank;
    bool is_whole;
};

struct place {
    mk_group group;
    int expert, slab, first_rank, first_col; /* the last is the warp's */
};

/* A thread copies one piece of PASSES lines. Its warp looks up those lines' rows for several stages
 * at once, one such turn ahead. */
template <int TYPE, typename S> struct copier {
    const launch_args &a;
    const place &at;
    int listed = 0, coming = look_up(0);

    __device__ __forceinline__ int look_up(int first) const {
        const int line = first + threadIdx.x % 32 * PASSES + threadIdx.x / S::PIECES;
        return line < at.group.count ? mk_source_row(a.tokens, a.g.of_inputs, at.group.first + line)
                                     : 0;
    }

    __device__ __forceinline__ void start(int step) {
        const mk_matrix &wide = a.g.of_inputs.matrix;
        if (step % LISTED_STAGES == 0) {
            listed = coming;
            coming = look_up((step + LISTED_STAGES) * ROWS);
        }
        const int left = at.group.count - step * ROWS, piece = threadIdx.x % S::PIECES,
                  col = at.slab * S::SLAB + 8 * piece;
        const uint32_t stage = step % STAGES * S::STAGE;
#pragma unroll
        for (int i = 0; i < PASSES; i++) {
            const int line = i * PASSES + threadIdx.x / S::PIECES,
                      row = __shfl_sync(MK_WARP, listed, step % LISTED_STAGES * PASSES + i);
            const uint32_t target = stage + line * S::PITCH + piece * MK_PIECE;
            const bool live = line < left && col < wide.cols;
            if (a.is_whole) {
                mk_copy_async<MK_PIECE, true>(
                    left > 0, target, (const char *)mk_pack_at<TYPE, 8>(wide, row, col), live);
            } else {
                *mk_shared_at<mk_octet<TYPE>>(target) =
                    mk_load_octet<TYPE, false>(wide, row, col, live);
            }
        }
        const int line = threadIdx.x / (S::RANKS / 8), rank = threadIdx.x % (S::RANKS / 8) * 8;
        mk_copy_async<MK_PIECE>(
            line < ROWS && left > 0, stage + ROWS * S::PITCH + line * S::THIN_PITCH + 2 * rank,
            (const char *)mk_pack_at<TYPE, 8>(
                a.g.of_outputs.matrix, at.group.first + step * ROWS + line, at.first_rank + rank),
            line < left && at.first_rank + rank < a.padded_rank);
        mk_commit_copies();
    }
};

/* As right operands: for each eight ranks, of each 16 columns. */
template <int TYPE, int OCTETS>
MK_DEVICE void load_factor(const mk_factor &f, const place &at,
                           uint2 (&fragments)[OCTETS][COLUMNS / 16]) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; octet++) {
        const int rank = at.first_rank + 8 * octet + threadIdx.x % 32 / 4;
        const auto col_of = [&](int i) {
            return at.first_col + i / 2 * 8 + (int)threadIdx.x % 4 * 2 + i % 2;
        };
        float v[COLUMNS / 4];
        mk_load_factor_values(
            f.type,
            [&](int i) {
                return mk_factor_at(&f, at.expert, min(rank, f.rank - 1),
                                    min(col_of(i), f.length - 1));
            },
            v);
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i++) v[i] = col_of(i) < f.length ? v[i] * f.scale : 0;
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; j++)
            fragments[octet][j] = {mk_round_pair<TYPE>(v[4 * j], v[4 * j + 1]),
                                   mk_round_pair<TYPE>(v[4 * j + 2], v[4 * j + 3])};
    }
}

/* Each thread adds the warps' shares of one row and two ranks. */
template <typename S> MK_DEVICE void add_shares(const launch_args &a, const place &at, int step) {
    const int line = step * ROWS + threadIdx.x % 2 * 8 + threadIdx.x / 8 % 8,
              rank = at.first_rank + threadIdx.x / 64 * 8 + threadIdx.x / 2 % 4 * 2;
    if (threadIdx.x >= S::SHARE / 8 || line >= at.group.count || rank >= a.padded_rank) return;
    float2 total = {};
#pragma unroll
    for (int warp = 0; warp < S::WARPS; warp++) {
        const float2 share = mk_shared_at<float2>(S::SHARES + warp * S::SHARE)[threadIdx.x];
        total = {total.x + share.x, total.y + share.y};
    }
    *(float2 *)(mk_floats(&a.parts, at.group.first + line) + at.slab * a.padded_rank + rank) =
        total;
}

MK_DEVICE void update_pair(const mk_weights &w, const place &at, int rank, int col, float2 sums) {
    if (rank >= w.outputs || col >= w.inputs) return;
    char *first =
        w.data + at.expert * w.expert_stride + rank * w.output_stride + col * w.input_stride;
    const bool adds = at.group.update == MK_ADD, has_second = col + 1 < w.inputs;
    if (!adds && has_second && !w.by_outputs && (uintptr_t)first % 8 == 0) {
        *(float2 *)first = sums;
        return;
    }
    float *low = (float *)first, *high = (float *)(first + w.input_stride);
    *low = adds ? *low + sums.x : sums.x;
    if (has_second) *high = adds ? *high + sums.y : sums.y;
}

template <int TYPE, bool PROJECTS, int STEPS>
static __global__ void __launch_bounds__(32 * shape<PROJECTS, STEPS>::WARPS,
                                         PROJECTS &&STEPS > 1 ? 1 : 2)
    factor_gradient(MK_PARAMETER launch_args a) {
    using S = shape<PROJECTS, STEPS>;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32,
              slab = blockIdx.x / a.rank_blocks % a.slabs,
              expert = blockIdx.x / a.rank_blocks / a.slabs;
    mk_start_one_ahead();
    const place at = {mk_group_of(&a.groups, expert), expert, slab,
                      (int)(blockIdx.x % a.rank_blocks) * S::RANKS,
                      slab * S::SLAB + warp * COLUMNS};
    if (at.group.update == MK_LEAVE) return;
    copier<TYPE, S> rows = {a, at};
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; step++) rows.start(step);
    uint2 factor[2 * STEPS][COLUMNS / 16] = {};
    if (PROJECTS && at.group.count) load_factor<TYPE>(a.factor, at, factor);
    float4 sums[STEPS][COLUMNS / 8] = {};
#pragma unroll 1
    for (int step = 0; step * ROWS < at.group.count; step++) {
        mk_await_copies<STAGES - 2>();
        rows.start(step + STAGES - 1);
        const uint32_t stage = step % STAGES * S::STAGE,
                       wide = stage + lane % 16 * S::PITCH + 2 * (warp * COLUMNS + lane / 16 * 8),
                       thin = stage + ROWS * S::PITCH + (lane / 16 * 8 + lane % 8) * S::THIN_PITCH +
                              2 * (lane & 8);
        uint4 ranks[STEPS];
        float4 shares[2 * STEPS] = {};
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            ranks[i] = mk_load_matrices<true>(thin + 2 * MK_RANK_STEP * i);
#pragma unroll
        for (int j = 0; j < COLUMNS / 16; j++) {
            const uint4 down = mk_load_matrices<true>(wide + 32 * j);
#pragma unroll
            for (int i = 0; i < STEPS; i++) {
                mk_mma<TYPE>(sums[i][2 * j], ranks[i], {down.x, down.y});
                mk_mma<TYPE>(sums[i][2 * j + 1], ranks[i], {down.z, down.w});
            }
            if constexpr (PROJECTS) {
                const uint4 across = mk_load_matrices<false>(wide + 32 * j);
#pragma unroll
                for (int i = 0; i < 2 * STEPS; i++) mk_mma<TYPE>(shares[i], across, factor[i][j]);
            }
        }
        if constexpr (PROJECTS) {
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++)
                mk_shared_at<float4>(S::SHARES + warp * S::SHARE)[32 * i + lane] = shares[i];
            __syncthreads();
            add_shares<S>(a, at, step);
        }
    }
#pragma unroll
    for (int i = 0; i < STEPS * COLUMNS / 8; i++) {
        const float4 &s = sums[i / (COLUMNS / 8)][i % (COLUMNS / 8)];
        const int rank = at.first_rank + i / (COLUMNS / 8) * MK_RANK_STEP + lane / 4,
                  col = at.first_col + i % (COLUMNS / 8) * 8 + lane % 4 * 2;
        update_pair(a.g.gradient, at, rank, col, {s.x, s.y});
        update_pair(a.g.gradient, at, rank + 8, col, {s.z, s.w});
    }
}

/* A thread has four ranks of a row. A row of no expert gets whatever its parts held. */
template <int TYPE>
static __global__ void add_slabs(MK_PARAMETER mk_matrix parts, MK_PARAMETER mk_matrix target,
                                 int slabs, MK_PARAMETER mk_items items) {
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int rank = 4 * (int)item.index;
    mk_start_one_ahead();
    if (item.row >= target.rows) return;
    float sums[4] = {};
#pragma unroll 4
    for (int slab = 0; slab < slabs; slab++)
        mk_add_pack<false>(sums, mk_load<MK_F32, 4>(parts, item.row, slab * 4 * items.width + rank),
                           1, 1, true);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = rank + i < target.cols ? sums[i] : 0;
    mk_store(target, item.row, rank, mk_make_pack<TYPE, 4>(sums));
}

template <bool PROJECTS, int STEPS> static void launch(mk_call *call, launch_args a) {
    using S = shape<PROJECTS, STEPS>;
    const mk_matrix &wide = a.g.of_inputs.matrix;
    a.rank_blocks = (int)mk_ceil_div(a.padded_rank, S::RANKS);
    a.slabs = (int)mk_ceil_div(a.g.gradient.inputs, S::SLAB);
    const int64_t blocks = (int64_t)a.groups.experts * a.rank_blocks * a.slabs;
    mk_check_tiles(call, blocks);
    mk_launch(call,
              wide.type == MK_BF16 ? factor_gradient<MK_BF16, PROJECTS, STEPS>
                                   : factor_gradient<MK_F16, PROJECTS, STEPS>,
              {blocks, 32 * S::WARPS, S::BYTES, S::BYTES}, a);
}

static launch_args describe(const mk_weight_gradient &g) {
    launch_args a = {g, *g.groups, mk_make_token_finder(g.groups)};
    a.padded_rank = (int)mk_round_up(g.gradient.outputs, MK_RANK_STEP);
    a.is_whole = mk_fits_packs(g.of_inputs.matrix, 8);
    return a;
}

void mk_factor_gradient(mk_call *call, const mk_weight_gradient &g) {
    (g.gradient.outputs > MK_RANK_STEP ? launch<false, 2> : launch<false, 1>)(call, describe(g));
}

void mk_project_with_gradient(mk_call *call, const mk_projection &p) {
    launch_args a = describe(*p.alongside);
    a.factor = p.factor;
    a.parts = p.parts;
    (p.factor.rank > MK_RANK_STEP ? launch<true, 2> : launch<true, 1>)(call, a);
    const mk_items items = mk_make_items(p.target.rows, a.padded_rank / 4);
    mk_launch(call, p.target.type == MK_BF16 ? add_slabs<MK_BF16> : add_slabs<MK_F16>,
              mk_cover(items.count), p.parts, p.target, (int)mk_ceil_div(p.factor.length, MK_SLAB),
              items);
}
