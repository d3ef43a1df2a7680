/* The grouped product for a few tokens, on any card. Tiles would be too few to read at the memory's
 * pace, and would spend most of their time starting. Here each warp has 16 lines of one slot's
 * weights in each of its passes, or a share of their length. A block's warps have one slot, and
 * share its token. Or they have the same outputs of all slots, and end by combining them:
 *
 *     token     whole, and then zeros to the end of a stage; one for each slot of the block
 *     ring      | 128 bytes of 16 lines |  ...      for each warp
 *     scales    of those lines, as they are stored; then any zero points; for each pass
 *     outcomes  of the passes
 */
#pragma once

#include "cuda/product/lone_token/sums.cuh"

enum { MOST_WARPS = 12, MOST_STAGES = 8, MOST_PASSES = 2 * MK_QUAD };

/* What a warp gives to a combine. An empty slot's changes no sum. */
template <int TYPE> struct alignas(8) term {
    mk_pack<TYPE, 2> results = {};
    float weight = -0.0F;
};
enum { PASS_BYTES = MK_WARP_LINES * sizeof(float) };

/* A quad's two sums of one pass, and later its term. */
template <typename T> MK_DEVICE T &outcome_of(const mk_lone_args &a, int warp, int pass) {
    static_assert(32 / MK_QUAD * sizeof(T) == PASS_BYTES);
    return mk_shared_at<T>(a.rings_at + (warp + 1) * a.warp_bytes -
                           (pass + 1) * PASS_BYTES)[threadIdx.x % 32 / MK_QUAD];
}

/* With the operations of combine.cu. A warp has one pass. */
template <int TYPE>
MK_DEVICE void combine(const mk_lone_args &a, int token, int col, float (&sums)[2]) {
#pragma unroll 4
    for (int slot = 0; slot < a.schedule.tokens.top_k; slot++) {
        const term<TYPE> each = outcome_of<term<TYPE>>(a, slot, threadIdx.x / 32);
        mk_add_pack<false>(sums, each.results, 1, each.weight, true);
    }
    if (threadIdx.x % MK_QUAD == 0)
        mk_store_results(a.p, token, col, mk_make_pack<TYPE, 2>(sums).words[0]);
}

/* Read after the wait, an id may pass through L1. That spares L2 a queue of warps at one address.
 */
MK_DEVICE int expert_of(const mk_schedule &s, int token, int slot) {
    if (!s.lone_ids.data) return 0;
    return s.settled ? mk_band_of_run(s, slot).expert
                     : mk_expert(mk_get_int(&s.lone_ids, token, slot - token * s.tokens.top_k),
                                 s.experts);
}

template <typename Sums>
MK_DEVICE void multiply_stages(const mk_lone_args &a, const mk_lone_work &work,
                               mk_code_copier &codes, mk_lone_stage stage) {
    const uint32_t ring = stage.codes;
    int done = 0;
#pragma unroll 1
    for (int pass = 0; pass < work.passes; pass++, stage.table.go_to_next_pass(a)) {
        Sums sums;
#pragma unroll 1
        for (stage.number = work.first; stage.number < work.end; stage.number++) {
            if (done++ == a.stage_of_next) mk_let_next_start();
            mk_await_all_but<MOST_STAGES - 1>(a.ring_stages - 1);
            __syncwarp();
            sums.add(a, stage, [&] {
                __syncwarp();
                codes.start<typename Sums::decoder>(a, stage.codes);
                mk_commit_copies();
            });
            codes.advance(a, work);
            stage.codes += MK_LONE_STAGE;
            if (stage.codes == ring + a.ring_stages * MK_LONE_STAGE) stage.codes = ring;
        }
        const float2 total = sums.total();
        if (threadIdx.x % MK_QUAD == 0) outcome_of<float2>(a, threadIdx.x / 32, pass) = total;
    }
    a.splits.top_k > 1 ? __syncthreads() : __syncwarp();
}

/* For the first of a sum's warps. */
template <typename D> MK_DEVICE float2 join_sums(const mk_lone_args &a, int expert, int pass) {
    float2 sums = outcome_of<float2>(a, threadIdx.x / 32, pass);
#pragma unroll 1
    for (int split = 1; split < a.splits.top_k; split++) {
        const float2 more = outcome_of<float2>(a, threadIdx.x / 32 + split, pass);
        sums = {sums.x + more.x, sums.y + more.y};
    }
    __syncwarp(); /* terms take their place */
    if (D::SUM_FACTOR == 1) return sums;
    return {sums.x * (D::SUM_FACTOR * mk_global_scale(&a.sides[0].weights, expert)),
            sums.y * (D::SUM_FACTOR * mk_global_scale(&a.sides[1].weights, expert))};
}

/* The term's first weights are loaded early, as the factor may lie anywhere in memory. */
template <int TYPE>
MK_DEVICE float2 add_term(const mk_lone_args &a, int expert, int slot, int col, float2 sums,
                          const uint32_t (&term_bits)[8]) {
    float4 first = {sums.x, 0, sums.y, 0};
    mk_wait_for_inputs();
    mk_mma<TYPE>(first, mk_term_weights<TYPE>(a.p.term.factor, term_bits, 0),
                 mk_term_rows(a.p.term, slot, 0));
    float all[] = {first.x, 0, first.z, 0};
    mk_add_term<TYPE>(a.p.term, expert, mk_outputs_of(a, col), slot, 1, all, MK_RANK_STEP);
    return {all[0], all[2]};
}

/* Both products' blocks are to fit on one of Hopper's multiprocessors, which leaves 96 registers.
 * Other cards' code would spill with so few. */
#if __CUDA_ARCH__ == 900
#define BOUNDS __launch_bounds__(32 * 20, 1)
#else
#define BOUNDS __launch_bounds__(32 * MOST_WARPS, 1)
#endif

template <int TYPE, typename Sums, bool ONE_PASS = false>
static __global__ void BOUNDS lone_token_product(MK_PARAMETER mk_lone_args a) {
    using D = typename Sums::decoder;
    const mk_schedule &s = a.schedule;
    const bool combines = a.p.combine, adapts = ONE_PASS && a.p.term.rows.data,
               runs_beside = ONE_PASS && a.runs_beside;
    const int warp = threadIdx.x / 32, block = mk_token_of_slot(a.sharers, blockIdx.x),
              sharer = blockIdx.x - block * a.sharers.top_k,
              slot = combines ? sharer * s.tokens.top_k + warp : sharer,
              token = combines ? sharer : mk_token_of_slot(s.tokens, slot),
              number = block * (blockDim.x / 32) + warp, team = mk_token_of_slot(a.splits, number),
              first = (number - team * a.splits.top_k) * a.own_stages,
              first_pass = (combines ? block : team) * a.passes,
              first_col = first_pass * a.warp_cols, col = first_col + threadIdx.x % 32 / MK_QUAD;
    const mk_lone_work work = {first, min(first + a.own_stages, a.stages),
                               ONE_PASS ? 1 : max(min(a.passes, a.all_passes - first_pass), 1)};
    const uint32_t token_at = combines ? warp * a.token_bytes : 0,
                   ring = a.rings_at + warp * a.warp_bytes;
    const char *row = mk_settle(mk_row(&a.p.source.matrix, a.p.source.gathered ? token : slot));
    mk_code_copier codes(a, work, first_col);
    const mk_scale_copier scales(a, col);
    mk_scale_table table = {};
    const auto wait = [&] {
        if (!runs_beside) mk_wait_for_inputs();
        if (!a.stage_of_next) mk_let_next_start();
    };
    /* The second product fills its rings while the first one runs. */
    const bool is_early = s.settled && !runs_beside;
    if (!is_early) wait();
    if (a.p.makes_way && is_early) mk_let_next_start();
    const int expert = expert_of(s, token, slot);
    if (s.lone_rows && block == 0 && threadIdx.x == 0)
        s.lone_rows[slot] = mk_lone_row(expert, slot);
    uint32_t term_bits[8] = {};
    if (expert >= 0) {
        codes.turn_to(a, expert);
        codes.start<D>(a, ring);
        codes.advance(a, work);
        if (D::BITS < 16) {
            const uint32_t tables = ring + a.ring_stages * MK_LONE_STAGE;
            table = scales.start<D>(a, tables, expert,
                                    first * mk_lone_scales<D>::INPUTS >> a.p.weights.group_shift);
#pragma unroll 1
            for (int pass = 1; pass < work.passes; pass++)
                mk_scale_copier(a, col + pass * a.warp_cols)
                    .start<D>(a, tables + pass * a.table_bytes, expert, 0);
        }
        if (!is_early) mk_copy_token(a, token_at, row);
        mk_commit_copies();
#pragma unroll 1
        for (int stage = 1; stage < a.ring_stages; stage++) {
            codes.start<D>(a, ring + stage * MK_LONE_STAGE);
            codes.advance(a, work);
            mk_commit_copies();
        }
        for (int j = 0; j < 2 && a.p.bias.data; j++)
            mk_prefetch(mk_row(&a.p.bias, expert) +
                        mk_output_of(a, j, col) * mk_size(a.p.bias.type));
        if (MK_UNLIKELY(adapts))
            mk_load_term_bits(a.p.term.factor, expert, mk_outputs_of(a, col), 0, term_bits);
    }
    if (is_early) wait();
    if (is_early && expert >= 0) mk_copy_token(a, token_at, row);
    term<TYPE> own;
    float starts[2] = {};
    const int combined_col = col + warp * a.warp_cols;
    for (int j = 0; j < 2 && a.start.data && warp < work.passes; j++)
        starts[j] +=
            mk_get_float(&a.start, token, min(combined_col + 8 * j, (int)a.start.cols - 1));
    if (expert == MK_INVALID_EXPERT) own.weight = NAN;
    if (expert >= 0) {
        own.weight = mk_get_weight(&a.slot_weights, token, warp);
        if (is_early) asm volatile("cp.async.wait_all;" ::: "memory");
        mk_await_all_but<MOST_STAGES - 1>(a.ring_stages - 1);
        if (!combines) __syncthreads();
        multiply_stages<Sums>(a, work, codes, {0, ring, token_at, table});
        if (first) return;
    } else {
        mk_wait_for_inputs();
    }
    /* A quad's lanes each finish a pass. In a loop, the compiler would work out every branch's
     * addresses first, which takes a third of a microsecond. */
    const auto finish = [&](int wanted) {
        const int pass = min(wanted, work.passes - 1), own_col = col + pass * a.warp_cols;
        if (expert >= 0) {
            float2 sums = join_sums<D>(a, expert, pass);
            if (MK_UNLIKELY(adapts))
                sums = add_term<TYPE>(a, expert, slot, own_col, sums, term_bits);
            own.results = mk_results_of<TYPE>(a, expert, own_col, sums);
        }
        if (pass != wanted) return;
        if (combines)
            outcome_of<term<TYPE>>(a, warp, pass) = own;
        else if (expert >= 0)
            mk_store_results(a.p, slot, own_col, own.results.words[0]);
    };
    finish(threadIdx.x % MK_QUAD);
    if (MK_UNLIKELY(work.passes > MK_QUAD)) finish(MK_QUAD + threadIdx.x % MK_QUAD);
    if (!combines) return;
    __syncthreads();
    if (warp < work.passes) combine<TYPE>(a, token, combined_col, starts);
}
