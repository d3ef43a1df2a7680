/* The grouped product on Hopper's FP8 tensor cores, with the producer of pipeline.cuh. Here the
 * rows are the left operand. A lane then needs only two of their scales, and a warp has whole
 * blocks of the activation, which it can quantise. A stage is
 *
 *                 128 inputs
 *     weights   | 128 outputs |  gates, if they lie apart from the ups
 *               | 128 outputs |
 *     rows      | 64 rows     |  the first consumer's
 *               | 64 rows     |  the second's
 *
 * and comes with the scales of both. Each panel of weights is summed from zero, scaled and added.
 * A pair of blocks shares the rows of a short run, or the weights of a long one. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/fp8_finish.cuh"

enum { OUTPUTS = MK_BLOCK, WEIGHT_BYTES = OUTPUTS * MK_LINE, ROWS = 2 * MK_PANEL, STAGES = 4 };
enum { STAGE_BYTES = 2 * (WEIGHT_BYTES + MK_PANEL_BYTES) };

struct shape {
    static constexpr bool IS_NARROW = false;
    static constexpr int THREADS = 384, GATHERERS = 0, SCALERS = 64;
    static constexpr int CONSUMER_REGISTERS = 224, OTHER_REGISTERS = 56;
    static constexpr int RESULT_LINES = MK_CONSUMERS / 32 * MK_STAGING_BYTES / (2 * MK_LINE);
    /* Every lane reads a stage's scales. One could arrive for all, and save under 1% of the time,
     * but racecheck would not see that their reads come before the next write. */
    static constexpr int FREEING_LANES = 32;
    MK_DEVICE int writers(const mk_ring &) { return SCALERS; }
};

using pipeline = mk_pipeline<shape>;

struct launch_args : mk_tiled_product {
    mk_fp8_rows source, target; /* the latter is optional */
    bool shares_weights, straddles;
    bool scales_outputs; /* each has one scale, which goes on its sum */
};

/* A consumer's part of a tile. The count may be 0 or less. */
MK_DEVICE mk_tile part_of(const launch_args &a, mk_tile tile, pipeline at, int half) {
    const int skipped = MK_PANEL * (a.shares_weights ? 2 * half + at.rank() : half);
    return {tile.expert, tile.first + skipped, min(tile.count - skipped, (int)MK_PANEL),
            a.shares_weights ? tile.block : mk_own_tile(tile, at).block};
}

struct tiles : mk_tile_list {
    const launch_args &all;
    pipeline at;

    struct copies {
        int steps, expert, outputs[2], first_rows[2], halves;
    };
    __device__ copies prepare(const mk_tile &tile) const {
        const mk_tile first = part_of(all, tile, at, 0), second = part_of(all, tile, at, 1);
        mk_fence_for_copies(a.schedule);
        return {a.steps,
                tile.expert,
                {mk_first_output<OUTPUTS>(a, first.block, 0),
                 mk_source_of_panel<OUTPUTS>(a, first.block, 1).first},
                {first.first, second.first},
                (first.count > 0) + (second.count > 0)};
    }
    __device__ void load(const copies &of, int step, int stage) const {
        const uint32_t weights = at.stage(stage), barrier = at.full(stage);
        mk_arrive_expecting(barrier, 2 * WEIGHT_BYTES + of.halves * MK_PANEL_BYTES);
        const auto copy = [&](bool shared, int half, uint32_t target, const CUtensorMap *map,
                              int3 corner, uint64_t policy) {
            if (!shared) {
                mk_copy_box(target, map, corner, barrier, policy);
            } else if (half == at.rank()) {
                mk_copy_box_to_pair(target, map, corner, barrier);
            }
        };
#pragma unroll
        for (int half = 0; half < 2; half++) {
            copy(all.shares_weights, half, weights + half * WEIGHT_BYTES,
                 half && mk_has_ups_in_more(a.p) ? &a.more : &a.weights,
                 {step * MK_BLOCK, of.outputs[half], of.expert}, a.weight_policy);
            if (half < of.halves)
                copy(a.ring.paired && !all.shares_weights, half,
                     weights + 2 * WEIGHT_BYTES + half * MK_PANEL_BYTES, &a.rows,
                     {step * MK_BLOCK, of.first_rows[half], 0}, MK_EVICT_NORMALLY);
        }
    }
};

/* A consumer lane's two rows are neighbours. */
MK_DEVICE uint32_t row_scales_at(pipeline at, int stage, int half, int pair) {
    return at.scales() + 4 * (stage * ROWS + half * MK_PANEL + 2 * pair);
}

/* Ups that do not begin with a tile have two scales in a panel. So each quarter of one has its own.
 */
enum { QUARTERS = 4, SCALE_BYTES = STAGES * (ROWS + 2 * QUARTERS) * 4 };

MK_DEVICE uint32_t panel_scales_at(pipeline at, int stage, int quarter) {
    return row_scales_at(at, STAGES, 0, stage * QUARTERS + quarter);
}

/* A warp brings the scales of one consumer's rows, and of one panel of weights. */
MK_DEVICE void bring_scales(const launch_args &a, pipeline at, int half) {
    const int lane = threadIdx.x % 32, line = lane / 8 * 16 + lane % 8;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const mk_tile part = part_of(a, tile, at, half);
        const auto [w, output] = mk_source_of_panel<OUTPUTS>(a, part.block, half);
        const mk_scales of_panel =
            mk_scales_of_line(w->format, w, tile.expert,
                              min(output + lane % QUARTERS * OUTPUTS / QUARTERS, w->outputs - 1));
        const int low = part.first + min(line, part.count - 1),
                  high = part.first + min(line + 8, part.count - 1);
        const mk_scales &of_rows = a.source.scales;
        const char *sources[] = {of_rows.data + low * of_rows.row_stride,
                                 of_rows.data + high * of_rows.row_stride, of_panel.data};
        const bool all_floats = of_rows.type == MK_F32 && of_panel.type == MK_F32;
        const int64_t panel_step = a.scales_outputs ? 0 : of_panel.col_stride;
        /* The usual types are worth a way of their own, as instructions here cost power. */
        const auto load = [&](int step) {
            if (MK_UNLIKELY(!all_floats))
                return float3{mk_get_scale(&of_rows, low, step), mk_get_scale(&of_rows, high, step),
                              a.scales_outputs ? 1 : mk_get_scale(&of_panel, 0, step)};
            const float3 found = {*(const float *)sources[0], *(const float *)sources[1],
                                  *(const float *)sources[2]};
            sources[0] += of_rows.col_stride;
            sources[1] += of_rows.col_stride;
            sources[2] += panel_step;
            return found;
        };
        float3 next = load(0);
#pragma unroll 1
        for (int step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
            const float3 scales = next;
            if (step + 1 < a.steps) next = load(step + 1);
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            mk_shared<float2>(row_scales_at(at, c.stage, half, lane)) = {scales.x, scales.y};
            if (lane < QUARTERS)
                mk_shared<float>(panel_scales_at(at, c.stage, lane) + 4 * half) =
                    a.scales_outputs ? 1 : scales.z;
            mk_arrive(at.full(c.stage));
        }
    }
}

/* While one consumer scales its sums, the other keeps the tensor cores busy. */
template <bool STRADDLES>
MK_DEVICE void multiply_stages(const launch_args &a, pipeline at, mk_cursor &c, int half,
                               float (&sums)[OUTPUTS]) {
    const uint32_t own_scales = mk_keep(row_scales_at(at, 0, half, threadIdx.x % 128 / 4));
    float parts[OUTPUTS / 2];
    const uint32_t first_stage = mk_uniform(mk_sixteenths(at.stage(0))),
                   own_rows = (2 * WEIGHT_BYTES + half * MK_PANEL_BYTES) / 16;
    int step = 0;
    bool is_full = false;
#pragma unroll 1
    do {
        const int stage = c.stage;
        const uint32_t weights = first_stage + stage * (STAGE_BYTES / 16);
        if (!is_full) mk_await_phase(at.full(stage), c.parity);
        float2 of_rows, of_panels;
#pragma unroll
        for (int panel = 0; panel < 2; panel++) {
            mk_begin_products();
            mk_wgmma_fp8(parts, mk_describe_sixteenths(weights + own_rows),
                         mk_describe_sixteenths(weights + panel * WEIGHT_BYTES / 16));
            mk_commit_products();
            if (panel == 0) {
                of_rows = mk_shared<float2>(own_scales + 4 * ROWS * stage);
                of_panels = mk_shared<float2>(panel_scales_at(at, stage, 0));
                mk_advance(c, a.ring);
            } else {
                is_full = mk_is_full(at, c);
            }
            float scales[QUARTERS][2];
#pragma unroll
            for (int i = 0; i < QUARTERS; i++) {
                const float of_panel = STRADDLES && panel && i
                                           ? mk_shared<float>(panel_scales_at(at, stage, i) + 4)
                                       : panel ? of_panels.y
                                               : of_panels.x;
                scales[i][0] = of_rows.x * of_panel;
                scales[i][1] = of_rows.y * of_panel;
            }
            mk_await_products();
            mk_pin(parts);
            if (panel == 1) {
                __syncwarp();
                mk_free_stage(at, stage);
            }
#pragma unroll
            for (int i = 0; i < OUTPUTS / 2; i++) {
                float &sum = sums[panel * OUTPUTS / 2 + i];
                sum = fmaf(parts[i], scales[i / (OUTPUTS / 2 / QUARTERS)][i / 2 % 2], sum);
            }
        }
    } while (++step < a.steps);
}

MK_DEVICE void pass_stages(const launch_args &a, pipeline at, mk_cursor &c) {
#pragma unroll 1
    for (int step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
        mk_await_phase(at.full(c.stage), c.parity);
        __syncwarp();
        mk_free_stage(at, c.stage);
    }
}

template <int TYPE> MK_DEVICE void multiply_tiles(const launch_args &a, pipeline at, int half) {
    const int warp = mk_uniform(threadIdx.x / 32);
    const uint32_t staging = at.results(0) + warp * MK_STAGING_BYTES;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const mk_tile part = part_of(a, tile, at, half);
        if (part.count <= 0) {
            pass_stages(a, at, c);
        } else {
            float sums[OUTPUTS] = {};
            a.straddles ? multiply_stages<true>(a, at, c, half, sums)
                        : multiply_stages<false>(a, at, c, half, sums);
            if (a.scales_outputs || a.p.bias.data)
                mk_adjust_sums(a, part, a.scales_outputs, staging, sums);
            const int skipped = warp % 4 * 16;
            mk_finish_sums<TYPE>(
                a, a.target, {part.expert, part.first + skipped, part.count - skipped, part.block},
                staging, sums);
        }
        if (!a.schedule.reports) continue;
        mk_await_phase(at.results_empty(), turn % 2 ^ 1);
        mk_arrive_as_warp(at.results_full());
    }
}

/* By the one warp that is left, as a report would hold up a consumer. */
MK_DEVICE void report_tiles(const launch_args &a, pipeline at) {
    MK_FOR_TILES(tile, at) {
        if (!a.schedule.reports) continue;
        mk_await_phase(at.results_full(), turn % 2);
        mk_report_tile(a.schedule, tile, at.epilogue_thread(), at.epilogue_threads());
        mk_arrive(at.results_empty());
    }
}

template <int TYPE>
static __global__ void __launch_bounds__(pipeline::THREADS, 1)
    sm90_fp8_product(MK_PARAMETER launch_args a) {
    const int role = mk_uniform(threadIdx.x);
    mk_prefetch_maps(a);
    mk_prefetch_first_tile<OUTPUTS, MK_BLOCK>(a);
    const pipeline at = mk_open_pipeline<pipeline>(a.ring);
    mk_start_product(a.schedule, false);
    if (role < MK_CONSUMERS) {
        mk_take_registers<pipeline::CONSUMER_REGISTERS>();
        multiply_tiles<TYPE>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        mk_give_registers<pipeline::OTHER_REGISTERS>();
        if (role >= at.first_epilogue_thread()) {
            report_tiles(a, at);
        } else if (role >= at.FIRST_SCALER) {
            bring_scales(a, at, (role - at.FIRST_SCALER) / 32);
        } else {
            mk_load_tiles(at, tiles{mk_list_tiles(a), a, at});
        }
        mk_close_pipeline(a.ring);
    }
}

static bool scales_outputs(const mk_weights &w) {
    return w.format == MK_FORMAT_FP8_GROUPS && w.group_shift == MK_WHOLE_LINE_SHIFT;
}

bool mk_sm90_fp8_takes(const mk_product &p, const mk_fp8_rows &source) {
    const mk_weights &w = p.weights;
    const bool panels_are_tiles =
        w.format == MK_FORMAT_FP8 &&
        (!mk_ups_lie_apart(p) || p.more.data || p.target.cols % (OUTPUTS / QUARTERS) == 0);
    return mk_has_one_format(&p) && (panels_are_tiles || scales_outputs(w)) && !w.by_outputs &&
           !w.scales_by_outputs && w.inputs % MK_LANE_CODES == 0 && mk_has_boxed_weights(p) &&
           mk_has_whole_octets(p) && mk_can_load_rows(source.codes);
}

void mk_sm90_fp8_product(mk_call *call, const mk_product &p) {
    launch_args a = {mk_cut_product(p, OUTPUTS, MK_BLOCK), *p.coded_source};
    mk_map_weights(call, a, OUTPUTS, MK_LINE);
    if (p.coded_target) a.target = *p.coded_target;
    a.scales_outputs = scales_outputs(p.weights);
    a.straddles =
        !a.scales_outputs && mk_ups_lie_apart(p) && !p.more.data && p.target.cols % OUTPUTS;
    a.shares_weights = mk_usual_rows(*p.groups) >= 768;
    a.schedule = mk_schedule_runs(call, p.groups, ROWS << a.shares_weights, MK_PANEL);
    a.ring.paired = a.shares_weights || (mk_pairs_pay(a.blocks) && !mk_has_one_run_each(p));
    if (a.ring.paired && !a.shares_weights) a.blocks = (a.blocks + 1) / 2;
    a.ring.tickets = mk_schedule_tickets(call, p.groups);
    a.ring.stage_bytes = STAGE_BYTES;
    a.rows = mk_map_rows(call, a.source.codes, p.groups->rows, MK_PANEL);
    const mk_launch_shape shape =
        mk_fit_ring<pipeline>(a.ring, mk_plan_blocks(call, a, 1), SCALE_BYTES);
    mk_plan_prefetch(a, OUTPUTS, shape.blocks);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm90_fp8_product<MK_BF16>
                                              : sm90_fp8_product<MK_F16>,
              shape, a);
}
