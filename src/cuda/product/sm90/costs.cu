/* Whether sm90/nibbles, exact or rounding, or sm90/decoding takes less time for 4-bit weights. The
 * exact loops' constants are a least-squares fit to twelve layers' times with ordered sums on an
 * H100, from 2 to 8192 tokens, which they give within 6%. The others are fitted to which loop won
 * on eight layers. */
#include <initializer_list>

#include "cuda/backend.h"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/words.cuh"

/* In nanoseconds. A step is 16 inputs of 64 outputs, on a full multiprocessor. */
struct loop_cost {
    int outputs; /* of a tile */
    double step, step_a_row, step_a_scale, zero_points, short_groups, tile, tile_a_row, launch;
};

constexpr loop_cost NIBBLES = {256, 14.4, 0.29, 14.7, 2, 0, 790, 0, 8300},
                    ROUNDING_MXFP4 = {256, 15, 0.25, 0, 0, 0, 790, 0, 12500},
                    ROUNDING_INT4 = {256, 18, 0.24, 0, 0, 0, 790, 0, 15000},
                    NARROW = {128, 7.2, 0.57, 15.4, 8, 4, 340, 22, 7100},
                    WIDE = {128, 19.8, 0.32, 14.7, 6, 0, 1390, 0, 6400};
constexpr double READ_BYTES = 2850, GATHERED_BYTES = 2300; /* in a nanosecond */
/* In fewer waves, the large tiles of nibbles end too unevenly for it to show. */
constexpr double STEP_GAIN_BY_WORDS = 2, LEAST_GAINING_WAVES = 4;

struct expected_runs {
    double experts, count, width;
};

/* Of uniform routes, from five of an expert's equally likely numbers of rows. */
static expected_runs expect_runs(const mk_groups &groups, int limit) {
    const double mean = (double)groups.all_rows / groups.experts,
                 chosen = groups.experts == 1 ? 1 : -expm1(-mean), usual = mean / chosen,
                 spread = sqrt((usual - 1) * (1 - 1.0 / groups.experts)),
                 experts = chosen * groups.experts * groups.rows / groups.all_rows;
    double runs = 0, widths = 0;
    for (const double deviation : {-1.28, -0.52, 0.0, 0.52, 1.28}) {
        const double rows = fmax(usual + deviation * spread, 1), own = ceil(rows / limit);
        runs += own;
        widths += own * 16 * ceil(rows / own / 16);
    }
    return {experts, experts * runs / 5, widths / runs};
}

static double time_of(const mk_call *call, const mk_product &p, const loop_cost &c, int limit) {
    const mk_weights &w = p.weights;
    const expected_runs runs = expect_runs(*p.groups, limit);
    const double scales = ldexp(1, -w.group_shift), /* for each weight */
        step = c.step + c.step_a_row * runs.width + c.step_a_scale * 16 * scales +
               (w.zero_points.data ? c.zero_points : 0) + (w.group_shift < 5 ? c.short_groups : 0);
    const bool by_words = &c == &NIBBLES && limit <= MK_LONGEST_RUN_BY_WORDS &&
                          !p.batch_invariant && w.group_shift >= 5;
    const auto of_product = [&](double inputs, double outputs) {
        const double waves = runs.count * ceil(outputs / c.outputs) /
                             mk_device_facts(call).multiprocessors,
                     gain = by_words && waves >= LEAST_GAINING_WAVES ? STEP_GAIN_BY_WORDS : 0,
                     tile = inputs / 16 * c.outputs / 64 * (step - gain) + c.tile +
                            c.tile_a_row * runs.width,
                     /* L2 fetches 512 codes at once, and only nibbles spares a long line's ends. */
            reread =
                c.outputs == NARROW.outputs && inputs > 2048 && fmod(inputs, 512) != 0 ? 128 : 0,
                     bytes = runs.experts * (inputs + reread) * outputs *
                             (0.5 + scales * (double)mk_size(w.scales.type));
        return c.launch + fmax(bytes / READ_BYTES, tile * fmax(waves, 1));
    };
    const auto of_first = [&](double inputs, double outputs) {
        return of_product(inputs, outputs) +
               (&c == &WIDE ? 2 * inputs * p.groups->rows / GATHERED_BYTES : 0);
    };
    /* A layer loses 10 us if its two products differ, so each counts both. */
    const double cols = (double)p.target.cols;
    if (p.epilogue == MK_ACTIVATE) return of_first(w.inputs, 2 * cols) + of_product(cols, w.inputs);
    return of_product(w.inputs, cols) + (p.may_be_router ? 0 : of_first(cols, 2.0 * w.inputs));
}

unsigned mk_sm90_nibbles_pays(const mk_call *call, const mk_product &p) {
    const bool may_round = mk_sm90_nibbles_may_round(p);
    if (mk_cuda_forced_nibbles > 0)
        return may_round ? MK_RAN_SM90_NIBBLES_FP8 : MK_RAN_SM90_NIBBLES;
    if (mk_cuda_forced_nibbles || p.groups->lone_rows) return 0;
    const int limit = mk_sm90_decoding_run_limit(call, p);
    /* Real routes are less even, so from 8 rows on many experts need a second short run. */
    const double skew = limit == MK_SHORTEST_RUN_LIMIT && mk_usual_rows(*p.groups) >= 8 ? 1.05 : 1,
                 decoding = skew * time_of(call, p,
                                           limit <= MK_LONGEST_GATHERED_RUN ? NARROW : WIDE, limit),
                 exact = time_of(call, p, NIBBLES, mk_sm90_nibbles_run_limit(p, false));
    const loop_cost &rounding = p.weights.format == MK_FORMAT_INT4 ? ROUNDING_INT4 : ROUNDING_MXFP4;
    if (may_round &&
        time_of(call, p, rounding, mk_sm90_nibbles_run_limit(p, true)) < fmin(exact, decoding))
        return MK_RAN_SM90_NIBBLES_FP8;
    return exact < decoding ? MK_RAN_SM90_NIBBLES : 0;
}
