/* Which weights and rows a tile multiplies, in Hopper's grouped products. A tile has two panels of
 * outputs. They are neighbours, or some gates and their ups. */
#pragma once

#include "cuda/product/sm90/pipeline.cuh"
#include "cuda/product/sm90/relay.cuh"
#include "cuda/product/term.cuh"

enum { MK_RUN_STEP = 16, MK_BOX_ROWS = 32 };

/* What the host works out for a product. */
struct mk_tiled_product {
    CUtensorMap weights, more, rows;
    mk_product p;
    mk_schedule schedule;
    mk_ring ring;
    int blocks;        /* of outputs, or pairs of them */
    int steps_of_part; /* stages for the inputs of `weights`; `more` may have as many again */
    int steps;
    int panels; /* in a block: 2, or 1 and then the second consumer's sums are dropped */
    int prefetched_steps;
    int early_tiles;     /* that a block may take before the product that hands on has ended */
    bool consumers_help; /* to differentiate */
    uint64_t weight_policy;
    float sum_factor; /* the decoder's, if there is one */
};

/* Whether bulk copies can load them. */
bool mk_has_boxed_weights(const mk_product &p);
/* Whether its sizes and its results are in whole, aligned octets. */
bool mk_has_whole_octets(const mk_product &p);
static inline bool mk_has_one_run_each(const mk_product &p) {
    return mk_usual_rows(*p.groups) <= 96;
}
/* Halves a limit on runs, down to `least`, while their tiles would still be no more than `places`.
 */
int mk_spread_runs(const mk_product &p, int limit, int least, int64_t places);
/* For a wide block, by the rows that an expert usually has. */
int mk_run_limit(const mk_call *call, const mk_product &p);
/* Cuts it into blocks of two panels of outputs, and steps of `depth` inputs. */
mk_tiled_product mk_cut_product(const mk_product &p, int panel, int depth);
/* The same with runs and rows, for kernels whose left operand is the weights. */
mk_tiled_product mk_tile_product(mk_call *call, const mk_product &p, int run_limit, int depth,
                                 bool gathers, bool narrow);
/* For stages of `line_bytes` for each of a panel's outputs. */
CUtensorMap mk_map_lines(mk_call *call, const mk_weights &w, int panel, int line_bytes,
                         bool is_frugal);
void mk_map_weights(mk_call *call, mk_tiled_product &a, int panel, int line_bytes);
/* For mk_prefetch_first_tile, once the schedule is made. */
void mk_plan_prefetch(mk_tiled_product &a, int panel, int64_t blocks);
/* The blocks or pairs to launch, if `sharers` fit on a multiprocessor. It also says whether they
 * take part in a relay. */
int64_t mk_plan_blocks(mk_call *call, mk_tiled_product &a, int sharers);

MK_DEVICE void mk_prefetch_maps(const mk_tiled_product &a) {
    if (threadIdx.x != MK_CONSUMERS) return;
    mk_prefetch_map(&a.weights);
    if (a.p.more.data) mk_prefetch_map(&a.more);
    if (!a.ring.gathers) mk_prefetch_map(&a.rows);
}

/* The first of a panel's outputs, counting the ups after the gates even if they lie apart. */
template <int PANEL = MK_PANEL>
MK_DEVICE int mk_first_output(const mk_tiled_product &a, int block, int half) {
    return mk_ups_lie_apart(a.p) ? PANEL * block + half * (int)a.p.target.cols
                                 : PANEL * (a.panels * block + half);
}

/* A consumer's lane has this line of its 64, and the eighth after it. */
MK_DEVICE int mk_lane_output() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

/* A consumer calls the first as its tile begins, and the second on the sums, once those are scaled.
 */
MK_DEVICE void mk_prefetch_tile_term(const mk_tiled_product &a, const mk_tile &tile, int half) {
    if (MK_UNLIKELY(a.p.term.rows.data))
        mk_prefetch_term(a.p.term, tile.expert,
                         mk_first_output(a, tile.block, half) + mk_lane_output(), tile.first,
                         tile.count);
}

template <int TYPE, int COUNT>
MK_DEVICE void mk_add_tile_term(const mk_tiled_product &a, const mk_tile &tile, int half,
                                float (&sums)[COUNT]) {
    if (!MK_UNLIKELY(a.p.term.rows.data)) return;
    const int output = mk_first_output(a, tile.block, half) + mk_lane_output();
    mk_add_term<TYPE>(a.p.term, tile.expert, {output, output + 8}, tile.first, tile.count, sums);
}

MK_DEVICE bool mk_has_ups_in_more(const mk_product &p) {
    return p.more.data && p.epilogue == MK_ACTIVATE;
}

/* A panel's matrix, and its first output there. */
struct mk_panel_source {
    const mk_weights *weights;
    int first;
};

template <int PANEL = MK_PANEL>
MK_DEVICE mk_panel_source mk_source_of_panel(const mk_tiled_product &a, int block, int half) {
    const bool in_more = half && mk_has_ups_in_more(a.p);
    return {in_more ? &a.p.more : &a.p.weights,
            mk_first_output<PANEL>(a, block, in_more ? 0 : half)};
}

template <typename P> MK_DEVICE mk_tile mk_own_tile(mk_tile tile, P at) {
    if (at.ring.paired) tile.block = 2 * tile.block + at.rank();
    return tile;
}

/* The part of a producer's work that finds tiles. */
struct mk_tile_list {
    const mk_tiled_product &a;
    unsigned total;
    mutable int early_tiles;

    __device__ mk_band look_up(unsigned number) const {
        return mk_band_of_run(a.schedule, number / a.blocks);
    }
    __device__ bool find(const mk_band &band, unsigned number, mk_tile &tile) const {
        tile = mk_tile_in_band(band, number, a.blocks);
        if (a.schedule.awaited)
            early_tiles-- > 0 ? mk_await_run(a.schedule, tile) : mk_wait_for_inputs();
        return tile.count;
    }
};

MK_DEVICE mk_tile_list mk_list_tiles(const mk_tiled_product &a) {
    return {a, mk_uniform(mk_count_runs(a.schedule)) * a.blocks, a.early_tiles};
}

/* Memory would idle while the kernel before this one ends, or while the runs are listed. So before
 * its wait, the producer calls the start of its first tile into L2. With no list yet, it guesses
 * that every expert has one run. A step has DEPTH inputs. */
template <int PANEL, int DEPTH> MK_DEVICE void mk_prefetch_first_tile(const mk_tiled_product &a) {
    if (!a.prefetched_steps || mk_uniform(threadIdx.x) != MK_CONSUMERS) return;
    mk_tile tile = {(int)blockIdx.x / a.blocks, 0, 1, (int)blockIdx.x % a.blocks};
    if (a.schedule.settled) {
        if (blockIdx.x >= mk_count_runs(a.schedule) * a.blocks) return;
        tile = mk_tile_at(a.schedule, blockIdx.x, a.blocks);
    }
    if (tile.expert >= a.schedule.experts || !mk_elect()) return;
#pragma unroll 1
    for (int input = 0; input < a.prefetched_steps * DEPTH; input += DEPTH) {
        for (int half = 0; half < a.panels; half++) {
            const int output = mk_source_of_panel<PANEL>(a, tile.block, half).first;
            mk_prefetch_box(half && mk_has_ups_in_more(a.p) ? &a.more : &a.weights,
                            a.p.weights.by_outputs ? int3{output, input, tile.expert}
                                                   : int3{input, output, tile.expert});
        }
    }
}

struct mk_tile_copies {
    int steps, expert, outputs[2], first_row, lines;
    const CUtensorMap *second_map;
};

template <typename P>
MK_DEVICE mk_tile_copies mk_prepare_copies(const mk_tiled_product &a, const mk_tile &tile, P at,
                                           bool gathers_rows) {
    const int block = mk_own_tile(tile, at).block;
    if (!gathers_rows) mk_fence_for_copies(a.schedule);
    return {a.steps,
            tile.expert,
            {mk_first_output(a, block, 0), mk_source_of_panel(a, block, 1).first},
            tile.first,
            gathers_rows ? 0 : (tile.count + MK_BOX_ROWS - 1) & -MK_BOX_ROWS,
            mk_has_ups_in_more(a.p) ? &a.more : &a.weights};
}

/* A stage of the run's rows, from column `col` on. */
template <typename P>
MK_DEVICE void mk_copy_run(const mk_tiled_product &a, const mk_tile_copies &of, P at,
                           uint32_t target, int col, uint32_t barrier) {
    if (a.ring.paired) {
#pragma unroll 1
        for (int line = at.rank() * MK_BOX_ROWS; line < of.lines; line += 2 * MK_BOX_ROWS)
            mk_copy_box_to_pair(target + line * MK_LINE, &a.rows, {col, of.first_row + line, 0},
                                barrier);
    } else {
#pragma unroll 1
        for (int line = 0; line < of.lines; line += MK_BOX_ROWS)
            mk_copy_box(target + line * MK_LINE, &a.rows, {col, of.first_row + line, 0}, barrier);
    }
}
