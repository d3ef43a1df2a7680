/* The grouped product of 4-bit weights on Hopper, with the producer of pipeline.cuh. From 32 rows
 * on, a run's rows are more bytes than 128 outputs' codes, so a block has 256. A stage is
 *
 *                 256 inputs
 *     codes     | 128 outputs |  one side: gates, if they lie apart from the ups
 *               | 128 outputs |  the other
 *     rows      | the run     |  gathered, in four slices or as FP8 in two
 *
 * Four consumers have 64 lines each, as with fewer warps decoding waits for its own instructions.
 * They read their own scales and run their own epilogues. Finding a tile takes as long as two
 * stages, so with short lines a tile has several blocks. */
#include <initializer_list>

#include "cuda/backend.h"
#include "cuda/kernels.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/nibbles/exact.cuh"
#include "cuda/product/sm90/nibbles/finish.cuh"
#include "cuda/product/sm90/nibbles/loads.cuh"
#include "cuda/product/sm90/nibbles/rounded_int4.cuh"
#include "cuda/product/sm90/nibbles/rounded_mxfp4.cuh"

using pipeline = mk_nibble_pipeline;

template <int TYPE, bool MAY_ADAPT, int COUNT>
MK_DEVICE void adjust_sums(const mk_nibble_args &a, const mk_tile &tile, float (&sums)[COUNT]) {
    const mk_matrix &bias = a.p.bias;
    const int own_line = mk_lane_line(a),
              output =
                  mk_first_output<MK_SIDE>(a, tile.block, own_line / MK_SIDE) + own_line % MK_SIDE;
    const float factor =
        a.sum_factor *
        mk_global_scale(mk_source_of_line(a, tile.block, own_line).weights, tile.expert);
    float biases[] = {-0.0F, -0.0F};
#pragma unroll
    for (int i = 0; bias.data && i < 2; i++)
        biases[i] = mk_get_float(&bias, tile.expert, min(output + i, (int)bias.cols - 1));
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] *= factor;
    if (MAY_ADAPT && a.p.term.rows.data)
        mk_add_term<TYPE>(a.p.term, tile.expert, {output, output + 1}, tile.first, tile.count,
                          sums);
#pragma unroll
    for (int i = 0; i < COUNT; i++) sums[i] += biases[i / 2 % 2];
}

/* It keeps the last stage. */
template <int TYPE, int N, typename Stages>
MK_DEVICE void multiply_block(const mk_nibble_args &a, const mk_tile &tile, pipeline at,
                              mk_cursor &c, Stages &stages, uint32_t own_codes, bool ends_tile,
                              float (&sums)[N / 2]) {
    constexpr int PAST_ALL_INPUTS = 1 << 30;
#pragma unroll 1
    for (int left = a.p.weights.inputs;;) {
        const uint32_t offset = c.stage * a.ring.stage_bytes;
        const bool is_last = left <= MK_NIBBLE_DEPTH;
        if (is_last) stages.own.go_to_next_block(a);
        mk_await_phase(at.full(c.stage), c.parity);
        stages.template multiply<N>(
            a, left,
            !is_last    ? a.p.weights.inputs - left + MK_NIBBLE_DEPTH
            : ends_tile ? PAST_ALL_INPUTS
                        : 0,
            own_codes + offset,
            mk_describe_sixteenths(mk_sixteenths(at.stage(0) + MK_NIBBLE_CODES) + offset / 16,
                                   Stages::SLICES),
            sums);
        mk_pin(sums);
        if (is_last) break;
        mk_free_stage(at, c.stage);
        mk_advance(c, a.ring);
        stages.receive_scales(a);
        left -= MK_NIBBLE_DEPTH;
    }
    stages.end_block(sums);
    if (a.adjusts_sums) adjust_sums<TYPE, Stages::IS_EXACT>(a, tile, sums);
}

/* The instruction is as wide as the run is long. */
template <int LIMIT, typename Work> MK_DEVICE void with_width(int rows, Work work) {
    switch ((rows + MK_RUN_STEP - 1) / MK_RUN_STEP) {
#define CASE(n)                                                                                    \
    case n / MK_RUN_STEP:                                                                          \
        if constexpr (n <= LIMIT) return work(std::integral_constant<int, n>{});
        MK_WIDTHS(CASE)
#undef CASE
    default: __builtin_unreachable();
    }
}

/* Where a lane begins to read, in a stage. */
template <typename Stages> MK_DEVICE uint32_t place_of_codes(const mk_nibble_args &a) {
    const unsigned thread = mk_thread();
    if (!Stages::BY_WORDS)
        return mk_swizzled(mk_lane_line(a), Stages::FIRST_PIECE * thread % MK_QUAD);
    return mk_swizzled(mk_lane_line(a) / 16 * 16 + mk_line_in_warp(thread % 8 * MK_QUAD) +
                           thread / 8 % 2,
                       thread / 16 % 2);
}

template <int TYPE, typename Stages>
MK_DEVICE void multiply_tiles(const mk_nibble_args &a, pipeline at, int consumer) {
    const uint32_t own_codes = mk_keep(at.stage(0) + place_of_codes<Stages>(a));
    /* The last block may have no outputs for this consumer. */
    const int own_blocks = mk_uniform(
        a.all_blocks -
        ((a.all_blocks - 1) * a.block_lines + mk_first_line(a, consumer, 0) >= a.outputs));
    Stages stages(at.scales() + a.tables * a.table_bytes);
    mk_direct_store results;
    mk_cursor c;
    mk_note_lone_rows(a.schedule, threadIdx.x, MK_NIBBLE_CONSUMERS);
    MK_FOR_TILES(whole, at) {
        mk_tile tile = {whole.expert, whole.first, whole.count, whole.block * a.tile_blocks};
        const int end = tile.block + mk_blocks_in(a, whole), own_end = min(end, own_blocks);
        if (a.p.epilogue == MK_STORE) results.begin_tile(a, tile);
        if (a.tables) mk_await_phase(at.table_full(turn % 2), turn / 2 % 2);
        if (tile.block < own_end) stages.begin_tile(a, tile, mk_table_of(a, at, turn));
        while (tile.block < own_end) {
            uint32_t words[Stages::LONGEST_RUN / 4];
            with_width<Stages::LONGEST_RUN>(tile.count, [&](auto width) {
#pragma unroll 1
                do {
                    float sums[width.value / 2] = {};
                    multiply_block<TYPE, width.value>(a, tile, at, c, stages, own_codes,
                                                      tile.block + 1 == own_end, sums);
                    if (a.p.epilogue != MK_STORE) {
#pragma unroll
                        for (int i = 0; i < Stages::LONGEST_RUN / 4; i++)
                            words[i] = i < width.value / 4 ? mk_word_of_sums<TYPE>(sums, i) : 0;
                        return;
                    }
                    mk_free_stage(at, c.stage);
                    mk_advance(c, a.ring);
                    results.store<TYPE>(a, sums);
                    stages.receive_scales(a);
                } while (++tile.block < own_end);
#pragma unroll
                for (uint32_t &word : words) word = 0; /* or they would stay in registers */
            });
            if (a.p.epilogue == MK_STORE) break;
            mk_activate_block<TYPE>(a, tile, at.stage(c.stage), words);
            mk_arrive_as_warp(at.empty(c.stage));
            mk_advance(c, a.ring);
            stages.receive_scales(a);
            tile.block++;
        }
#pragma unroll 1
        for (int step = 0; own_end < end && step < a.steps; step++, mk_advance(c, a.ring)) {
            mk_await_phase(at.full(c.stage), c.parity);
            mk_arrive_as_warp(at.empty(c.stage));
        }
        mk_report_tile(a.schedule, tile, mk_thread(), MK_NIBBLE_CONSUMERS);
        if (!Stages::IS_EXACT) __syncwarp(); /* see mk_report_slabs */
    }
}

template <int TYPE, typename Stages>
static __global__ void __launch_bounds__(pipeline::THREADS, 1)
    sm90_nibbles_product(MK_PARAMETER mk_nibble_args a) {
    const int role = mk_uniform(threadIdx.x);
    mk_prefetch_maps(a);
    const pipeline at = mk_open_pipeline<pipeline>(a.ring);
    mk_start_product(a.schedule, role == MK_NIBBLE_CONSUMERS);
    if (role < MK_NIBBLE_CONSUMERS) {
        mk_take_registers<pipeline::CONSUMER_REGISTERS>();
        multiply_tiles<TYPE, Stages>(a, at, role / 128);
    } else {
        mk_give_registers<pipeline::OTHER_REGISTERS>();
        if (role >= at.FIRST_GATHERER) {
            const int warp = (role - at.FIRST_GATHERER) / 32;
            if (Stages::IS_EXACT || a.ring.gathers)
                mk_gather_rows<Stages>(a, at, warp);
            else if (warp == 2)
                mk_copy_rows<Stages>(a, at);
            else
                mk_report_slabs(a, at, warp);
        } else {
            mk_load_tiles(at, mk_nibble_tiles{mk_list_tiles(a), a, at});
        }
    }
}

using kernel = void (*)(mk_nibble_args);

template <int TYPE, typename D, int GROUP> static kernel kernel_of_groups(const mk_weights &w) {
    return w.zero_points.data ? sm90_nibbles_product<TYPE, mk_exact_stages<TYPE, D, GROUP, true>>
                              : sm90_nibbles_product<TYPE, mk_exact_stages<TYPE, D, GROUP>>;
}

/* To save compile time, the rarer type has one kernel for all of INT4's groups. */
template <int TYPE, typename D> static kernel kernel_of(const mk_weights &w) {
    if constexpr (D::HAS_FIXED_GROUPS) {
        return sm90_nibbles_product<TYPE, mk_exact_stages<TYPE, D>>;
    } else {
        constexpr int LONG_GROUP = TYPE == MK_BF16 ? 128 : D::LEAST_GROUP;
        return 1 << w.group_shift >= LONG_GROUP ? kernel_of_groups<TYPE, D, LONG_GROUP>(w)
                                                : kernel_of_groups<TYPE, D, D::LEAST_GROUP>(w);
    }
}

/* Null if there is none. */
template <int TYPE> static kernel exact_kernel(const mk_product &p) {
    kernel found = nullptr;
    mk_with_decoder<TYPE>(mk_decoder_for(p, (mk_type)TYPE), [&](auto d) {
        using D = decltype(d);
        if constexpr (D::BITS == 4 && !D::HAS_OFFSETS) found = kernel_of<TYPE, D>(p.weights);
        if constexpr (MK_MAY_GO_BY_WORDS<D>) {
            if (!p.batch_invariant &&
                mk_sm90_nibbles_run_limit(p, false) <= MK_LONGEST_RUN_BY_WORDS)
                found = kernel_of<TYPE, mk_by_words<D>>(p.weights);
        }
    });
    return found;
}

template <int TYPE> static kernel rounding_kernel(const mk_weights &w) {
    return w.format == MK_FORMAT_MXFP4
               ? sm90_nibbles_product<TYPE, mk_rounded_stages<mk_mxfp4_in_fp8>>
               : sm90_nibbles_product<TYPE, mk_rounded_stages<mk_int4_in_fp8<TYPE>>>;
}

static kernel kernel_for(const mk_product &p, bool rounds) {
    if (p.source.matrix.type == MK_BF16)
        return rounds ? rounding_kernel<MK_BF16>(p.weights) : exact_kernel<MK_BF16>(p);
    return rounds ? rounding_kernel<MK_F16>(p.weights) : exact_kernel<MK_F16>(p);
}

static bool has_plain_scales(const mk_weights &w) {
    return !w.by_outputs && !w.scales_by_outputs && w.scales.type != MK_I32 &&
           w.scales.col_stride == mk_size(w.scales.type) &&
           (uint64_t)(w.scales.row_stride | w.zero_points.line_stride) <= INT32_MAX;
}

static bool scales_alike(const mk_weights &gates, const mk_weights &ups) {
    return has_plain_scales(ups) && gates.scales.row_stride == ups.scales.row_stride &&
           !gates.zero_points.data == !ups.zero_points.data &&
           gates.zero_points.line_stride == ups.zero_points.line_stride;
}

bool mk_sm90_nibbles_may_round(const mk_product &p) {
    return p.quantize_tokens && !p.batch_invariant && mk_is_exact_in_fp8(&p.weights) &&
           !p.term.rows.data && !p.groups->lone_rows && mk_fits_packs(p.spare, 8) &&
           p.weights.inputs >= MK_LINE && p.weights.inputs <= MK_LONGEST_ROUNDED_ROW &&
           (!p.source.gathered || p.source.matrix.rows <= p.spare.rows);
}

bool mk_sm90_nibbles_takes(const mk_product &p) {
    if (p.epilogue == MK_DIFFERENTIATE || (p.epilogue == MK_STORE && p.more.data)) return false;
    return kernel_for(p, false) && mk_has_boxed_weights(p) && mk_has_whole_octets(p) &&
           has_plain_scales(p.weights) && (!p.more.data || scales_alike(p.weights, p.more));
}

/* Longer runs leave room for fewer stages, and there must be one for each gathering warp. */
int mk_sm90_nibbles_run_limit(const mk_product &p, bool rounds) {
    using exact = mk_exact_stages<MK_BF16, mk_mxfp4_decoder<MK_BF16>>;
    constexpr int ROOM = MK_ALL_SHARED_BYTES - pipeline::CONTROL_BYTES - MK_ROUNDING_BYTES;
    static_assert(MK_ROW_WARPS * (MK_NIBBLE_CODES + exact::LONGEST_RUN * exact::SLICES * MK_LINE) <=
                  ROOM);
    static_assert(MK_LONGEST_ROUNDED_RUN * MK_ROUNDED_SLICES <= exact::LONGEST_RUN * exact::SLICES);
    const int64_t usual = mk_usual_rows(*p.groups);
    if (usual <= 32) return usual <= 6 ? 16 : usual <= 12 ? 32 : 48;
    return !rounds ? exact::LONGEST_RUN : usual <= 64 ? 80 : MK_LONGEST_ROUNDED_RUN;
}

/* A lane has the scales of half a stage. */
static int count_joined_bytes(const mk_product &p, int groups) {
    const int size = (int)mk_size(p.weights.scales.type),
              bytes = (MK_NIBBLE_DEPTH / 2 >> p.weights.group_shift) * size;
    int64_t offsets = groups * size;
    for (const mk_weights *w : {&p.weights, &p.more})
        if (w->data) offsets |= (int64_t)w->scales.data | w->scales.row_stride | w->scales_stride;
    return bytes >= 4 && offsets % bytes == 0 ? bytes : 0;
}

/* The results of short lines are many bytes. Where L2 cannot hold them all, the combine follows the
 * product a slab of columns behind, on multiprocessors that it can spare while memory sets its
 * pace. Returns the most blocks in a slab, or 0 for no slabs. */
static int64_t blocks_in_slab(const mk_nibble_args &a) {
    constexpr int64_t KEPT_BYTES = 24 << 20, SLAB_BYTES = 9 << 20, LEAST_BLOCKS = 2, MOST_ROWS = 64;
    const mk_product &p = a.p;
    if (!p.combine || a.ring.gathers || a.steps > 1 || a.blocks > LEAST_BLOCKS * MK_MOST_SLABS ||
        !mk_cuda_combines_slabs(*p.combine))
        return 0;
    const int64_t block_bytes = 2 * MK_SIDE * mk_size(p.target.type) * p.groups->rows,
                  blocks = SLAB_BYTES / block_bytes;
    const bool pays = p.weights.format == MK_FORMAT_MXFP4 &&
                      mk_usual_rows(*p.groups) <= MOST_ROWS && blocks >= LEAST_BLOCKS &&
                      a.blocks * block_bytes > KEPT_BYTES;
    return pays || mk_cuda_forced_nibbles > 0 ? mk_max(blocks, LEAST_BLOCKS) : 0;
}

/* Into tiles of a few stages at least. */
static void cut_blocks(mk_nibble_args &a) {
    constexpr int LEAST_STEPS = 4;
    const int64_t in_slab = blocks_in_slab(a), usual = mk_ceil_div(LEAST_STEPS, a.steps);
    a.by_slabs = in_slab;
    a.all_blocks = a.blocks;
    a.tile_blocks = (int)mk_ceil_div(
        a.all_blocks, mk_ceil_div(a.all_blocks, in_slab ? mk_min(in_slab, usual) : usual));
    a.blocks = (int)mk_ceil_div(a.all_blocks, a.tile_blocks);
    a.by_steps = mk_make_divider(a.steps);
    a.lie_apart = mk_ups_lie_apart(a.p);
    a.block_lines = 2 * MK_SIDE >> a.lie_apart;
    a.outputs = a.lie_apart ? (int)a.p.target.cols : a.p.weights.outputs;
}

/* L2 fetches 256 bytes at a time. Where those hold the ends of two long lines, they would be gone
 * by the time that the second is read. For lines of 1440 bytes, that is 15% more to read. */
static void map_ends(mk_call *call, mk_nibble_args &a) {
    constexpr int FETCHED_BYTES = 256, LONG_STEPS = 8;
    if (mk_line_stride(&a.p.weights) % FETCHED_BYTES == 0 || a.steps < LONG_STEPS) return;
    a.end_steps = FETCHED_BYTES / MK_LINE;
    a.ends[0] = mk_map_lines(call, a.p.weights, MK_SIDE, MK_LINE, true);
    if (a.p.more.data) a.ends[1] = mk_map_lines(call, a.p.more, MK_SIDE, MK_LINE, true);
}

static bool has_whole_pieces_of_scales(const mk_nibble_args &a, const mk_weights &w) {
    const int64_t stride = w.scales.row_stride;
    return !w.data || (stride == a.groups * w.scales.col_stride &&
                       ((int64_t)w.scales.data | w.scales_stride | a.outputs * stride) % 16 == 0);
}

/* Consumers lose up to 4% if they wait for scales from memory. Two tables take turns, and one is
 * free once the ring holds nothing of the tile before the last. If only one fits, it is filled once
 * the ring holds nothing of the last. So the ring is at most a stage longer than any tile, or as
 * long. Without tables, what the ring leaves is cache for the scales. */
static void fit_ring(mk_nibble_args &a, int other_bytes) {
    constexpr int BESIDE_CACHE = 195 << 10;
    const int64_t side_bytes = a.tile_blocks * a.block_lines * a.p.weights.scales.row_stride,
                  bytes = side_bytes << a.lie_apart,
                  least_steps = (a.all_blocks - (a.blocks - 1) * a.tile_blocks) * a.steps;
    const auto stages_in = [&](int64_t room) {
        return (room - pipeline::CONTROL_BYTES - other_bytes) / a.ring.stage_bytes;
    };
    const auto stages_beside = [&](int tables) {
        return (int)mk_min(stages_in(MK_ALL_SHARED_BYTES - tables * bytes),
                           least_steps + tables - 1);
    };
    a.tables = stages_beside(2) >= MK_ROW_WARPS ? 2 : 1;
    a.ring.stages = stages_beside(a.tables);
    if (a.ring.stages >= MK_ROW_WARPS && has_whole_pieces_of_scales(a, a.p.weights) &&
        has_whole_pieces_of_scales(a, a.p.more)) {
        a.side_bytes = (int)side_bytes;
        a.table_bytes = (int)bytes;
    } else {
        a.tables = 0;
        a.ring.stages = (int)mk_max(stages_in(BESIDE_CACHE), MK_ROW_WARPS);
    }
}

/* The product then reads their codes, in `spare`. */
static void round_source(mk_call *call, mk_nibble_args &a) {
    mk_product &p = a.p;
    mk_matrix rows = p.source.matrix;
    if (!p.source.gathered) rows.rows = p.groups->rows;
    a.source = {p.spare.data, rows.rows, mk_round_up(rows.cols, MK_LINE), p.spare.stride, MK_E4M3};
    mk_round_rows(call, rows, a.source);
    p.hands_on = false; /* a launch comes between the products */
    a.schedule.awaited = 0;
    a.ring.gathers = p.source.gathered;
    if (a.ring.gathers) return;
    mk_boxed_tensor slices = {a.source.data,
                              1,
                              MK_LINE,
                              8,
                              {MK_LINE, rows.rows, a.source.cols / MK_LINE},
                              {a.source.stride, MK_LINE}};
    slices.box_layers = MK_ROUNDED_SLICES;
    a.rows = mk_make_map(call, slices);
}

/* Beside the product's work, a combine's grows with an expert's rows. */
static int64_t count_blocks(mk_call *call, mk_nibble_args &a) {
    constexpr int MOST_SPARED = 24;
    const int64_t blocks = mk_plan_blocks(call, a, 1), all = mk_device_facts(call).multiprocessors,
                  spared = mk_min(mk_usual_rows(*a.p.groups) * 5 / 4, MOST_SPARED);
    return a.by_slabs ? mk_min(blocks, mk_max(all - spared, all / 2)) : blocks;
}

void mk_sm90_nibbles_product(mk_call *call, const mk_product &p, bool rounds) {
    const mk_weights &w = p.weights;
    const int limit = mk_sm90_nibbles_run_limit(p, rounds),
              rounding_bytes = rounds ? MK_ROUNDING_BYTES : 0;
    mk_nibble_args a = {mk_cut_product(p, MK_SIDE, MK_NIBBLE_DEPTH), p.source.matrix};
    a.schedule = mk_schedule_runs(call, p.groups, limit, MK_RUN_STEP);
    a.ring.gathers = true;
    a.ring.tickets = p.groups->lone_rows ? nullptr : mk_schedule_tickets(call, p.groups);
    a.ring.stage_bytes = MK_NIBBLE_CODES + limit * MK_NIBBLE_DEPTH * (rounds ? 1 : 2);
    if (rounds) round_source(call, a);
    cut_blocks(a);
    mk_map_weights(call, a, MK_SIDE, MK_LINE);
    map_ends(call, a);
    /* Unless slabs need the room, that is 3% faster from a few waves on. */
    a.weight_policy = a.by_slabs ? MK_EVICT_FIRST : MK_EVICT_NORMALLY;
    a.group_shift = (int)mk_min(w.group_shift, 24); /* no line is longer */
    a.groups = ((w.inputs - 1) >> a.group_shift) + 1;
    a.joined_bytes = count_joined_bytes(p, a.groups);
    a.sum_factor = mk_sum_factor(mk_decoder_for(p, p.source.matrix.type));
    a.adjusts_sums = p.bias.data || p.term.rows.data || a.sum_factor != 1;
    fit_ring(a, rounding_bytes);
    if (a.p.weights.inputs < MK_LEAST_RELAYED_INPUTS) a.p.hands_on = false;
    const mk_launch_shape shape = {count_blocks(call, a), pipeline::THREADS,
                                   (size_t)(pipeline::CONTROL_BYTES +
                                            a.ring.stages * a.ring.stage_bytes +
                                            a.tables * a.table_bytes + rounding_bytes),
                                   MK_ALL_SHARED_BYTES};
    mk_launch(call, kernel_for(p, rounds), shape, a);
    const mk_run_list *list = a.schedule.list;
    if (a.by_slabs)
        mk_cuda_combine_slabs(call, *p.combine,
                              {list->slabs, &list->count, a.tile_blocks * a.block_lines});
    else if (p.combine)
        mk_cuda_combine(call, p.combine);
}
