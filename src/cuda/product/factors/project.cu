/* Projecting 16-bit rows onto an adapter's factor, on any card. Memory sets the pace, so both
 * operands go straight into registers. A block has one run of an expert's rows by 16 ranks, and its
 * warps take turns at 32 inputs. Their sums are then added in order, whatever the run. */
#include "cuda/kernels.cuh"
#include "cuda/product/epilogue.cuh"
#include "cuda/product/factors/gradient.cuh"
#include "cuda/product/schedule.cuh"
#include "cuda/product/term.cuh"

enum { WARPS = 8, THREADS = 32 * WARPS, TURN = 32, SHORT = 8, LONG = 64 };

struct launch_args {
    mk_projection p;
    mk_groups groups;
    mk_schedule schedule; /* only its tokens, unless the rows are lone */
    int rank_steps;
};

/* Expert e's runs are numbered from first / ROWS + e on, which leaves room for them all, and needs
 * no list. Numbers in between get no rows. */
template <int ROWS> MK_DEVICE mk_tile find_run(const launch_args &a, int number) {
    if (a.schedule.lone_ids.data) return mk_tile_at(a.schedule, number, 1);
    __shared__ mk_tile found;
    if (threadIdx.x == 0) found = {};
    __syncthreads();
    for (int expert = threadIdx.x; expert < a.groups.experts; expert += THREADS) {
        const mk_group group = mk_group_of(&a.groups, expert);
        const int64_t skipped = (int64_t)(number - expert - group.first / ROWS) * ROWS;
        if (skipped >= 0 && skipped < group.count)
            found = {expert, group.first + (int)skipped, min(group.count - (int)skipped, ROWS)};
    }
    __syncthreads();
    return found;
}

template <int TYPE, int FACTOR>
MK_DEVICE mk_octet<TYPE> scaled(const mk_octet<FACTOR> &stored, float scale) {
    float values[8];
    mk_unpack(stored, values);
#pragma unroll
    for (float &value : values) value *= scale;
    return mk_make_pack<TYPE, 8>(values);
}

/* A lane has ranks 2 * (lane / 4) and one more, row lane / 4 of each eight, and one octet of a
 * turn's inputs. */
template <int TYPE, int FACTOR, int ROWS, bool WHOLE>
static __global__ void __launch_bounds__(THREADS, 2) project(MK_PARAMETER launch_args a) {
    constexpr int OCTETS = ROWS / 8, AT_ONCE = ROWS == SHORT && WHOLE ? 4 : 1;
    __shared__ float4 shares[WARPS][OCTETS * 32];
    const mk_factor &f = a.p.factor;
    const int lane = threadIdx.x % 32, first_rank = blockIdx.x % a.rank_steps * MK_RANK_STEP,
              rank = first_rank + lane / 4 * 2;
    /* A second product may fill its stages while the first still runs. A first one, whose rows are
     * gathered, knows from its own start that the tokens are there. */
    if (a.schedule.settled && !a.p.source.gathered) {
        mk_let_next_start();
    } else {
        mk_start_one_ahead();
        mk_note_lone_rows(a.schedule, threadIdx.x, THREADS);
    }
    const mk_tile run = find_run<ROWS>(a, blockIdx.x / a.rank_steps);
    if (!run.count) return mk_wait_for_inputs();
    const mk_matrix factor = {mk_factor_at(&f, run.expert, 0, 0), f.rank, f.length, f.rank_stride};
    mk_octet<FACTOR> stored[AT_ONCE][2];
    const auto load_factor = [&](int first) {
#pragma unroll
        for (int i = 0; i < 2 * AT_ONCE; i++) {
            const int col = first + i / 2 * WARPS * TURN + lane % 4 * 8;
            stored[i / 2][i % 2] = mk_load_octet<FACTOR, WHOLE>(
                factor, rank + i % 2, col, col < f.length && rank + i % 2 < f.rank);
        }
    };
    /* A short run has few blocks, so all of its factor must be on its way at once. */
    const int start = threadIdx.x / 32 * TURN;
    if (ROWS == SHORT) {
        load_factor(start);
        for (int at = AT_ONCE * WARPS * TURN * (int)f.stride + threadIdx.x % 16 * 64;
             at < f.length * f.stride && first_rank + threadIdx.x / 16 < f.rank; at += 16 * 64)
            mk_prefetch(mk_row(&factor, first_rank + threadIdx.x / 16) + at);
    }
    mk_wait_for_inputs();
    int rows[OCTETS];
#pragma unroll
    for (int i = 0; i < OCTETS; i++)
        rows[i] = mk_source_row(a.schedule.tokens, a.p.source,
                                run.first + min(8 * i + lane / 4, run.count - 1));
    float4 sums[OCTETS] = {};
#pragma unroll 1
    for (int first = start; first < f.length; first += AT_ONCE * WARPS * TURN) {
        mk_octet<TYPE> x[AT_ONCE][OCTETS];
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; turn++) {
            const int col = first + turn * WARPS * TURN + lane % 4 * 8;
#pragma unroll
            for (int i = 0; i < OCTETS; i++)
                x[turn][i] = mk_load_octet<TYPE, WHOLE>(a.p.source.matrix, rows[i], col,
                                                        col < f.length && 8 * i < run.count);
        }
        if (ROWS != SHORT || first > start) load_factor(first);
#pragma unroll
        for (int turn = 0; turn < AT_ONCE; turn++) {
            const mk_octet<TYPE> low = scaled<TYPE>(stored[turn][0], f.scale),
                                 high = scaled<TYPE>(stored[turn][1], f.scale);
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++) {
                const int w = i / OCTETS * 2;
                const uint32_t *words = x[turn][i % OCTETS].words;
                mk_mma<TYPE>(sums[i % OCTETS],
                             {low.words[w], high.words[w], low.words[w + 1], high.words[w + 1]},
                             {words[w], words[w + 1]});
            }
        }
    }
#pragma unroll
    for (int i = 0; i < OCTETS; i++) shares[threadIdx.x / 32][32 * i + lane] = sums[i];
    __syncthreads();
    const int line = threadIdx.x / 32 * 8 + lane % 4 * 2;
    if (line >= run.count) return;
    float4 total = {};
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        const float4 s = shares[warp][threadIdx.x];
        total = {total.x + s.x, total.y + s.y, total.z + s.z, total.w + s.w};
    }
    /* Past the last rank, an infinite input has left NaN. */
    const auto store = [&](int row, float low, float high) {
        mk_pack_at<TYPE, 2>(a.p.target, row, rank)->words[0] =
            mk_round_pair<TYPE>(rank < f.rank ? low : 0, rank + 1 < f.rank ? high : 0);
    };
    store(run.first + line, total.x, total.z);
    if (line + 1 < run.count) store(run.first + line + 1, total.y, total.w);
}

template <int TYPE, int FACTOR> static auto kernel_for(int rows, bool whole) {
    return !whole         ? project<TYPE, FACTOR, LONG, false>
           : rows == LONG ? project<TYPE, FACTOR, LONG, true>
                          : project<TYPE, FACTOR, SHORT, true>;
}

template <int TYPE> static auto kernel_for(mk_type factor, int rows, bool whole) {
    return (factor == MK_F32 ? kernel_for<TYPE, MK_F32> : kernel_for<TYPE, TYPE>)(rows, whole);
}

bool mk_cuda_project(mk_call *call, const mk_projection *p) {
    const mk_type type = p->target.type;
    if (type == MK_F32) return false;
    if (p->alongside) {
        mk_project_with_gradient(call, *p);
        return true;
    }
    mk_groups &groups = *p->groups;
    launch_args a = {*p, groups, {}, (int)mk_ceil_div(p->factor.rank, MK_RANK_STEP)};
    a.schedule.tokens = mk_make_token_finder(&groups);
    if (groups.lone_rows) a.schedule = mk_schedule_runs(call, &groups, 1, 1);
    const bool whole = mk_fits_packs(p->source.matrix, 8);
    const int rows = whole && (groups.lone_rows || mk_usual_rows(groups) < SHORT) ? SHORT : LONG;
    const int64_t runs = groups.lone_rows ? groups.rows : groups.rows / rows + groups.experts;
    mk_check_tiles(call, runs * a.rank_steps);
    mk_launch(call,
              type == MK_BF16 ? kernel_for<MK_BF16>(p->factor.type, rows, whole)
                              : kernel_for<MK_F16>(p->factor.type, rows, whole),
              {runs * a.rank_steps, THREADS, 0, 0, false, groups.lone_rows != nullptr}, a);
    return true;
}
