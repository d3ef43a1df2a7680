#include "cuda/product/sm90/tiles.cuh"

static bool can_box(const mk_weights &w) {
    return !w.data || mk_can_box(w.data, mk_line_stride(&w), w.expert_stride);
}

static bool fits_octets(const mk_matrix &m) { return !m.data || mk_fits_packs(m, 8); }

bool mk_has_boxed_weights(const mk_product &p) { return can_box(p.weights) && can_box(p.more); }

bool mk_has_whole_octets(const mk_product &p) {
    return (p.weights.inputs | p.weights.outputs) % 8 == 0 && fits_octets(p.target) &&
           fits_octets(p.preactivation) && fits_octets(p.activated);
}

static int64_t count_blocks(const mk_product &p, int panel) {
    return mk_ups_lie_apart(p) ? mk_ceil_div(p.target.cols, panel)
                               : mk_ceil_div(p.weights.outputs, 2 * panel);
}

int mk_spread_runs(const mk_product &p, int limit, int least, int64_t places) {
    const mk_groups &groups = *p.groups;
    const auto runs = [&](int each) {
        return groups.experts == 1 ? mk_ceil_div(groups.rows, each)
                                   : mk_most_runs(groups.rows, groups.experts, each);
    };
    while (limit > least && runs(limit / 2) * count_blocks(p, MK_PANEL) <= places) limit /= 2;
    return limit;
}

int mk_run_limit(const mk_call *call, const mk_product &p) {
    /* Shorter stages make a longer ring, which has more weights on their way from memory. */
    const int limit = mk_usual_rows(*p.groups) <= 32 ? 64
                      : mk_has_one_run_each(p)       ? 128
                                                     : (int)MK_WIDE;
    return mk_spread_runs(p, limit, MK_BOX_ROWS, mk_device_facts(call).multiprocessors);
}

CUtensorMap mk_map_lines(mk_call *call, const mk_weights &w, int panel, int line_bytes,
                         bool is_frugal) {
    const int bits = mk_code_bits(w.format), length = w.by_outputs ? w.outputs : w.inputs;
    return mk_make_map(
        call, {w.data,
               bits == 16 ? 2 : 1,
               w.by_outputs ? panel * bits / 8 : line_bytes,
               w.by_outputs ? 8 * line_bytes / bits : panel,
               {bits == 4 ? length / 2 : length, w.by_outputs ? w.inputs : w.outputs, w.experts},
               {mk_line_stride(&w), w.expert_stride},
               is_frugal});
}

void mk_map_weights(mk_call *call, mk_tiled_product &a, int panel, int line_bytes) {
    a.weights = mk_map_lines(call, a.p.weights, panel, line_bytes, false);
    if (a.p.more.data) a.more = mk_map_lines(call, a.p.more, panel, line_bytes, false);
}

mk_tiled_product mk_cut_product(const mk_product &p, int panel, int depth) {
    mk_tiled_product a = {};
    a.p = p;
    a.panels = 2;
    a.blocks = (int)count_blocks(p, panel);
    a.steps_of_part = (int)mk_ceil_div(p.weights.inputs, depth);
    a.steps = a.steps_of_part * (p.more.data && p.epilogue == MK_STORE ? 2 : 1);
    /* If lines do not begin on L2's, two stages share some of those. The FP8 kernel was measured
     * to lose up to 12% by evicting early. */
    const bool streams =
        mk_has_one_run_each(p) && mk_line_stride(&p.weights) % 128 == 0 && !p.coded_source;
    a.weight_policy = streams ? MK_EVICT_FIRST : MK_EVICT_NORMALLY;
    return a;
}

mk_tiled_product mk_tile_product(mk_call *call, const mk_product &p, int run_limit, int depth,
                                 bool gathers, bool narrow) {
    mk_tiled_product a = mk_cut_product(p, MK_PANEL, depth);
    a.schedule = mk_schedule_runs(call, p.groups, run_limit, MK_RUN_STEP);
    /* Half of the multiprocessors cannot read as fast as memory delivers. */
    if (narrow && p.epilogue == MK_STORE &&
        2 * a.schedule.most_runs * a.blocks <= mk_device_facts(call).multiprocessors) {
        a.panels = 1;
        a.blocks = (int)mk_ceil_div(p.weights.outputs, MK_PANEL);
    }
    a.ring.gathers = gathers;
    a.ring.paired = !narrow && !gathers && !mk_has_one_run_each(p) && mk_pairs_pay(a.blocks);
    a.ring.tickets = p.groups->lone_rows ? nullptr : mk_schedule_tickets(call, p.groups);
    if (a.ring.paired) a.blocks = (a.blocks + 1) / 2;
    if (!a.ring.gathers) a.rows = mk_map_rows(call, p.source.matrix, p.groups->rows, MK_BOX_ROWS);
    return a;
}

void mk_plan_prefetch(mk_tiled_product &a, int panel, int64_t blocks) {
    const mk_groups &groups = *a.p.groups;
    if (groups.lone_rows || !mk_has_one_run_each(a.p)) return;
    /* A few microseconds' worth. With fewer rows than experts, the guess is mostly wrong. */
    const int bytes = (a.schedule.settled ? 16 : groups.all_rows >= groups.experts ? 8 : 0) << 20;
    a.prefetched_steps =
        (int)mk_min(a.steps_of_part, bytes / (blocks * a.panels * panel * MK_LINE));
}

int64_t mk_plan_blocks(mk_call *call, mk_tiled_product &a, int sharers) {
    const int64_t most_tiles = a.schedule.most_runs * a.blocks,
                  places = mk_device_facts(call).multiprocessors * sharers >> a.ring.paired;
    mk_check_tiles(call, most_tiles);
    /* In one wave, all runs end together. */
    const bool has_waves = most_tiles > places && !a.p.groups->lone_rows;
    a.schedule.reports = a.p.hands_on && has_waves;
    if (a.schedule.reports)
        a.p.groups->scratch_progress = MK_TILE_PROGRESS * a.blocks << a.ring.paired;
    if (!has_waves) a.schedule.awaited = 0;
    a.early_tiles = 1 + a.p.weights.outputs / (int)mk_max(a.p.weights.inputs, 1);
    return mk_min(most_tiles, places);
}
