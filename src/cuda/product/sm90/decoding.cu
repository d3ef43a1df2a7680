/* The grouped product of 16-bit rows and quantised weights on Hopper, with the roles of
 * pipeline.cuh. A stage has up to four slices of 64 inputs:
 *
 *     codes     | 64 outputs, all slices |  the first multiplier's
 *               | 64 outputs, all slices |  the second's
 *     rows      | the run |                 for each slice
 *
 * A multiplier decodes a stage into registers while the tensor cores work for the others. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/decoders.cuh"
#include "cuda/product/sm90/finish.cuh"

/* With short runs, decoding sets the pace. Two narrow blocks share a multiprocessor, so that there
 * are warps enough to keep it busy. That leaves no registers for finishers, and little to finish.
 */
template <bool NARROW> struct shape {
    static constexpr bool IS_NARROW = NARROW;
    static constexpr int LIMIT = NARROW ? (int)MK_RUN_STEP : MK_WIDE;
    static constexpr int THREADS = NARROW ? 384 : 512, GATHERERS = NARROW ? 32 : 64, SCALERS = 64;
    static constexpr int MULTIPLIER_REGISTERS = 192, OTHER_REGISTERS = 64;
    static constexpr int DEPOSIT = LIMIT, RESULT_LINES = NARROW ? LIMIT : 0, FREEING_LANES = 1;
    MK_DEVICE int writers(const mk_ring &ring) { return ring.gathers ? GATHERERS : 0; }
};

template <bool NARROW> using pipeline = mk_pipeline<shape<NARROW>>;

/* A stage's inputs. It has no more than a table of scales. */
MK_INLINE constexpr int depth_of(mk_decoder decoder, bool narrow) {
    return MK_DEPTH * (!narrow ? 1 : decoder == MK_MXFP4 || decoder == MK_INT4 ? 4 : 2);
}

enum { NARROW_SLICE_BYTES = MK_RUN_STEP * MK_LINE };

struct launch_args : mk_tiled_product {
    mk_decoder decoder;
    int depth, pitch, codes_bytes; /* of a stage */
    int group_shift, table_inputs;
    int width_step;
    bool adjusts_sums;     /* by a bias or a factor */
    int scale_offsets[16]; /* from a stage's first scale to that of each 16 inputs */
};

template <typename P> struct tiles : mk_tile_list {
    P at;
    int pitch;

    __device__ mk_tile_copies prepare(const mk_tile &tile) const {
        return mk_prepare_copies(a, tile, at, at.IS_NARROW);
    }
    __device__ void load(const mk_tile_copies &of, int step, int stage) const {
        const uint32_t target = at.stage(stage), barrier = at.full(stage);
        const int panels = !at.IS_NARROW && a.ring.gathers ? 0 : a.panels;
        mk_arrive_expecting(barrier, panels * MK_PANEL * pitch + of.lines * MK_LINE);
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (half < panels)
                mk_copy_box(target + half * MK_PANEL * pitch, half ? of.second_map : &a.weights,
                            a.p.weights.by_outputs
                                ? int3{of.outputs[half], step * pitch, of.expert}
                                : int3{step * pitch, of.outputs[half], of.expert},
                            barrier, a.weight_policy);
        if (!at.IS_NARROW)
            mk_copy_run(a, of, at, target + 2 * MK_PANEL * pitch, step * MK_DEPTH, barrier);
    }
};

/* Lane l knows where line l lies, and copies piece l of each line. The multipliers have no time for
 * a fence at every stage, so this warp fills all stages that are free and then fences for them. */
MK_DEVICE void gather_rows(const launch_args &a, pipeline<true> at) {
    const int lane = threadIdx.x % 32;
    mk_cursor c, landed;
    const auto hand_over = [&] {
        asm volatile("cp.async.wait_all;" ::: "memory");
        mk_fence_for_products();
        for (; landed.stage != c.stage || landed.parity != c.parity; mk_advance(landed, a.ring))
            mk_arrive(at.full(landed.stage));
    };
    MK_FOR_TILES(tile, at) {
        const int own_row =
            mk_source_row(a.schedule.tokens, a.p.source, tile.first + min(lane, tile.count - 1));
#pragma unroll 1
        for (int step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
            const int col = step * a.depth + 8 * lane;
            const uint32_t panel =
                at.stage(c.stage) + a.codes_bytes + lane / 8 * NARROW_SLICE_BYTES;
            if (!__all_sync(MK_WARP, mk_phase_has_ended(at.empty(c.stage), c.parity ^ 1))) {
                hand_over();
                mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            }
#pragma unroll 2
            for (int line = 0; line < tile.count; line++) {
                const int row = __shfl_sync(MK_WARP, own_row, line);
                if (8 * lane < a.depth)
                    mk_copy_16(panel + mk_swizzled(line, lane),
                               mk_pack_at<MK_BF16, 8>(a.p.source.matrix, row, col),
                               col < a.p.weights.inputs);
            }
        }
        hand_over();
    }
}

/* For lines that bulk copies cannot load, as they begin 8 bytes off. A warp has a panel. */
MK_DEVICE void gather_codes(const launch_args &a, pipeline<false> at, int half) {
    const int across = a.pitch / 8, byte = threadIdx.x % across * 8,
              own_line = threadIdx.x % 32 / across,
              length = a.p.weights.inputs * a.pitch / MK_DEPTH;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const auto [w, first] = mk_source_of_panel(a, mk_own_tile(tile, at).block, half);
        const char *matrix = w->data + tile.expert * w->expert_stride;
#pragma unroll 1
        for (int step = 0, col = byte; step < a.steps;
             step++, col += a.pitch, mk_advance(c, a.ring)) {
            const uint32_t panel = at.stage(c.stage) + half * MK_PANEL * a.pitch;
            const char *source = matrix + (first + own_line) * w->output_stride + col;
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
#pragma unroll 8
            for (int line = own_line; line < MK_PANEL; line += 32 / across) {
                const uint32_t offset = line * a.pitch + byte;
                mk_copy_8(panel + (offset ^ (offset >> 3 & (a.pitch - 16))), source,
                          col < length && first + line < w->outputs);
                source += 32 / across * w->output_stride;
            }
            mk_arrive_after_copies(at.full(c.stage));
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* A multiplier's place in the rings. */
struct progress {
    mk_cursor stage;
    unsigned tables = 0;
    int results_parity = 1;
};

/* Steps of 16 inputs. They must be awaited in the same turn of any loop, or the assembler keeps
 * their registers for the whole kernel. */
template <int TYPE, int N, int STEPS, mk_scaling SCALING, typename Decoder>
MK_DEVICE void start_steps(const Decoder &coded, uint64_t rows, int first, float (&sums)[N / 2]) {
    uint4 weights[STEPS];
    coded.template decode<SCALING>(weights, first);
    mk_begin_products();
#pragma unroll
    for (int i = 0; i < STEPS; i++) {
        const unsigned step = first + i;
        mk_wgmma<TYPE, MK_DECODED, N>(
            sums, 0, weights[i], rows + (step / 4 * NARROW_SLICE_BYTES + step % 4 * 32) / 16, true);
    }
    mk_commit_products();
}

template <mk_scaling HOW> using scaling = std::integral_constant<mk_scaling, HOW>;

template <int TYPE, mk_decoder DECODER, int N, typename P>
MK_DEVICE void multiply_stages(const launch_args &a, P at, progress &done, int half,
                               float (&sums)[N / 2]) {
    constexpr int DEPTH = depth_of(DECODER, P::IS_NARROW);
    /* Steps of 16 inputs that are decoded at once, as registers allow. */
    constexpr int BATCH = P::IS_NARROW && DECODER != MK_WIDE_INT4 ? 8 : 4;
    constexpr bool FUSES = DECODER == MK_INT4 && MK_FUSES_INT4<TYPE, P>;
    using decoder = mk_stage_decoder<TYPE, DECODER, DEPTH>;
    const int output = half * MK_PANEL + mk_lane_output();
    const uint32_t own_codes = mk_keep(decoder::place_of(output));
    const uint32_t first_stage = mk_uniform(at.stage(0)),
                   first_rows = mk_uniform(mk_sixteenths(at.stage(0) + a.codes_bytes));
    mk_cursor &c = done.stage;
    int input = 0;
    bool is_full = false;
    do {
        const int table = done.tables % MK_TABLES,
                  end = min(input + a.table_inputs, a.p.weights.inputs);
        const uint32_t own_words =
            mk_keep(mk_word_at(at, table * MK_TABLE_ENTRIES + mk_entry_of_output(output)));
        mk_await_phase(at.table_full(table), done.tables++ / MK_TABLES % 2);
        const bool marked = (DECODER == MK_MXFP4 || FUSES) &&
                            mk_uniform(mk_shared<int>(mk_mark_of(at, table, half)));
#pragma unroll 1
        do {
            const uint32_t offset = mk_uniform(c.stage * a.ring.stage_bytes),
                           group = (input & (a.table_inputs - 1)) >> a.group_shift;
            const decoder coded = {mk_keep(first_stage + offset + own_codes),
                                   mk_keep(own_words + group * MK_GROUP_ENTRIES * 4),
                                   a.scale_offsets};
            const int stage = c.stage;
            if (!is_full) mk_await_phase(at.full(stage), c.parity);
            mk_advance(c, a.ring);
            const uint64_t rows = mk_describe_sixteenths(first_rows + offset / 16);
            is_full = false;
            const auto multiply = [&](auto how) {
#pragma unroll
                for (int first = 0; first < DEPTH / 16; first += BATCH) {
                    if (first && input + 16 * first >= end) break;
                    start_steps<TYPE, N, BATCH, how.value>(coded, rows, first, sums);
                    if (first + BATCH == DEPTH / 16) is_full = mk_is_full(at, c);
                    mk_await_products();
                }
            };
            if (FUSES && marked) {
                if constexpr (FUSES)
                    1 << a.group_shift >= 16 * BATCH ? multiply(scaling<MK_FUSED_ONCE>{})
                                                     : multiply(scaling<MK_FUSED>{});
            } else if (MK_UNLIKELY(marked)) {
#pragma unroll 1
                for (int first = 0; first < DEPTH / 16; first += 2) {
                    start_steps<TYPE, N, 2, MK_ENLARGED>(coded, rows, first, sums);
                    mk_await_products();
                }
            } else {
                multiply(scaling<MK_USUAL>{});
            }
            mk_free_stage(at, stage);
        } while ((input += DEPTH) < end);
        mk_arrive(at.table_empty(table));
    } while (input < a.p.weights.inputs);
    mk_pin(sums);
}

/* For a multiplier without a panel. */
template <typename P> MK_DEVICE void pass_stages(const launch_args &a, P at, progress &done) {
#pragma unroll 1
    for (int input = 0; input < a.p.weights.inputs; input += a.depth) {
        if (!(input & (a.table_inputs - 1))) {
            const int table = done.tables % MK_TABLES;
            mk_await_phase(at.table_full(table), done.tables++ / MK_TABLES % 2);
            mk_arrive(at.table_empty(table));
        }
        mk_await_phase(at.full(done.stage.stage), done.stage.parity);
        mk_arrive_as_warp(at.empty(done.stage.stage));
        mk_advance(done.stage, a.ring);
    }
    mk_await_phase(at.results_empty(), done.results_parity);
}

/* The instruction is as wide as the run is long, in these steps. Each width needs a loop of its
 * own, so to save compile time the rarer decoders have fewer. */
MK_INLINE constexpr int width_step(int type, mk_decoder decoder, bool narrow) {
    if (narrow) return MK_RUN_STEP;
    if (decoder == MK_WIDE_E2M1 || decoder == MK_WIDE_INT4) return 64;
    return type == MK_BF16 && decoder != MK_TURNED_E4M3 ? MK_RUN_STEP : 32;
}

/* What a lane's sums are multiplied by, and what is then added. */
struct adjustment {
    float factor = 1, biases[2] = {-0.0F, -0.0F};
};

MK_DEVICE adjustment adjustment_of(const launch_args &a, const mk_tile &tile, int half) {
    const mk_matrix &bias = a.p.bias;
    const int output = mk_first_output(a, tile.block, half) + mk_lane_output();
    adjustment found = {
        mk_factor_of_sums(*mk_source_of_panel(a, tile.block, half).weights, tile.expert)};
#pragma unroll
    for (int i = 0; bias.data && i < 2; i++)
        found.biases[i] = mk_get_float(&bias, tile.expert, min(output + 8 * i, (int)bias.cols - 1));
    return found;
}

/* A narrow block has no registers to load the adjustment early, and other warps to hide the wait.
 */
template <int TYPE, int N, typename P>
MK_DEVICE void multiply_tile(const launch_args &a, const mk_tile &tile, P at, progress &done,
                             int half, adjustment by) {
    float sums[N / 2] = {};
    switch (a.decoder) {
#define CASE(decoder, occurs)                                                                      \
    case decoder:                                                                                  \
        if constexpr (occurs && N % width_step(TYPE, decoder, P::IS_NARROW) == 0) {                \
            multiply_stages<TYPE, decoder, N>(a, at, done, half, sums);                            \
            break;                                                                                 \
        }
        CASE(MK_MXFP4, TYPE == MK_BF16)
        CASE(MK_NVFP4, true)
        CASE(MK_INT4, true)
        CASE(MK_WIDE_E4M3, true)
        CASE(MK_TURNED_E4M3, true)
        CASE(MK_WIDE_INT4, true)
        CASE(MK_WIDE_E2M1, TYPE == MK_F16)
#undef CASE
    default: __builtin_unreachable();
    }
    if (a.adjusts_sums) {
        if (at.IS_NARROW) by = adjustment_of(a, tile, half);
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] = sums[i] * by.factor + by.biases[i / 2 % 2];
    }
    mk_await_phase(at.results_empty(), done.results_parity);
#pragma unroll
    for (int i = 0; i < N / 16; i++)
        mk_put_results<true>(at, i, mk_round_eight<TYPE>(sums + 8 * i));
}

template <int TYPE, typename P>
MK_DEVICE void multiply_tiles(const launch_args &a, P at, int half) {
    progress done;
    if (at.IS_NARROW) mk_note_lone_rows(a.schedule, threadIdx.x, MK_MULTIPLIERS);
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = mk_own_tile(shared_tile, at);
        const adjustment by =
            !at.IS_NARROW && a.adjusts_sums ? adjustment_of(a, tile, half) : adjustment{};
        const int width = (tile.count + a.width_step - 1) & -a.width_step;
        switch (at.IS_NARROW && half >= a.panels ? 0 : width / MK_RUN_STEP) {
        case 0:
            if constexpr (P::IS_NARROW) {
                pass_stages(a, at, done);
                break;
            }
#define CASE(n)                                                                                    \
    case n / MK_RUN_STEP:                                                                          \
        if constexpr (n <= P::LIMIT && n % width_step(TYPE, MK_INT4, P::IS_NARROW) == 0) {         \
            multiply_tile<TYPE, n>(a, tile, at, done, half, by);                                   \
            break;                                                                                 \
        }
            MK_WIDTHS(CASE)
#undef CASE
        default: __builtin_unreachable();
        }
        int finishing_parity = done.results_parity ^ 1;
        mk_hand_over(at, done.results_parity);
        if constexpr (P::IS_NARROW) mk_finish_tile<TYPE, false>(a, tile, at, finishing_parity);
    }
}

template <int TYPE, bool NARROW>
static __global__ void __launch_bounds__(pipeline<NARROW>::THREADS, NARROW ? 2 : 1)
    sm90_decoding_product(MK_PARAMETER launch_args a) {
    using P = pipeline<NARROW>;
    const int role = mk_uniform(threadIdx.x);
    if (NARROW || !a.ring.gathers) mk_prefetch_maps(a);
    const P at = mk_open_pipeline<P>(a.ring);
    /* A narrow block's loader and scalers read only the runs and the weights. */
    if (!(NARROW && a.schedule.settled && role >= MK_MULTIPLIERS && role < at.FIRST_GATHERER))
        mk_start_one_ahead();
    if (role < MK_MULTIPLIERS) {
        if constexpr (!NARROW) mk_take_registers<P::MULTIPLIER_REGISTERS>();
        multiply_tiles<TYPE>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        if constexpr (!NARROW) mk_give_registers<P::OTHER_REGISTERS>();
        if (role >= at.FIRST_GATHERER) {
            if constexpr (NARROW) {
                gather_rows(a, at);
            } else {
                role < at.first_finisher() ? gather_codes(a, at, (role - at.FIRST_GATHERER) / 32)
                                           : mk_finish_tiles<TYPE, false>(a, at);
            }
        } else if (role >= at.FIRST_SCALER) {
            mk_bring_scales<TYPE>(a, a.decoder, at, (role - at.FIRST_SCALER) / 32);
        } else {
            mk_load_tiles(at, tiles<P>{mk_list_tiles(a), at, a.pitch});
        }
        mk_close_pipeline(a.ring);
    }
}

bool mk_sm90_decoding_gathers(const mk_groups &groups) {
    return groups.lone_rows || mk_usual_rows(groups) <= 14;
}

/* From one output's scales to the next's must be a fixed step of 32 bits. */
static bool has_plain_scales(const mk_weights &w) {
    const int64_t step = w.scales_by_outputs ? w.scales.col_stride : w.scales.row_stride;
    return step == (int32_t)step && !(w.scales_by_outputs && w.scales.type == MK_I32);
}

static bool is_in_octets(const mk_weights &w) {
    return !w.by_outputs && ((int64_t)w.data | w.output_stride | w.expert_stride) % 8 == 0;
}

bool mk_sm90_decoding_takes(const mk_product &p) {
    const mk_weights &w = p.weights;
    if (p.epilogue == MK_DIFFERENTIATE || (p.epilogue == MK_STORE && p.more.data)) return false;
    if (w.by_outputs && (w.format != MK_FORMAT_FP8 || p.target.cols % 16)) return false;
    const bool is_wide = !mk_sm90_decoding_gathers(*p.groups),
               loads_codes =
                   mk_has_boxed_weights(p) || (is_wide && is_in_octets(w) && is_in_octets(p.more));
    return loads_codes && mk_has_whole_octets(p) && mk_can_load_rows(p.source.matrix) &&
           has_plain_scales(w) && has_plain_scales(p.more) && !(p.source.gathered && is_wide);
}

static mk_decoder decoder_for(const mk_product &p) {
    const mk_type type = p.source.matrix.type;
    const bool narrow = mk_has_narrow_scales(p.weights, type) && mk_has_narrow_scales(p.more, type);
    if (mk_code_bits(p.weights.format) == 8)
        return p.weights.by_outputs ? MK_TURNED_E4M3 : MK_WIDE_E4M3;
    if (p.weights.format == MK_FORMAT_NVFP4) return MK_NVFP4;
    if (p.weights.format == MK_FORMAT_MXFP4) return narrow ? MK_MXFP4 : MK_WIDE_E2M1;
    return narrow && 1 << p.weights.group_shift >= 32 ? MK_INT4 : MK_WIDE_INT4;
}

template <bool NARROW> static void launch(mk_call *call, const mk_product &p) {
    using P = pipeline<NARROW>;
    const mk_decoder decoder = decoder_for(p);
    const int bits = mk_code_bits(p.weights.format), depth = depth_of(decoder, NARROW),
              pitch = depth * bits / 8, limit = NARROW ? P::LIMIT : mk_run_limit(p);
    launch_args a = {mk_tile_product(call, p, limit, NARROW, pitch), decoder, depth, pitch};
    a.width_step = width_step(p.source.matrix.type, decoder, NARROW);
    a.adjusts_sums = p.bias.data || decoder == MK_NVFP4;
    a.group_shift = (int)mk_min(p.weights.group_shift, 24); /* no line is longer */
    a.table_inputs = MK_TABLE_GROUPS << a.group_shift;
    for (int i = 0; i < 16; i++)
        a.scale_offsets[i] = (16 * i >> a.group_shift) * MK_GROUP_ENTRIES * 4;
    a.ring.result_lines = limit;
    a.ring.gathers |= !mk_has_boxed_weights(p); /* in a wide block, the codes */
    a.codes_bytes = a.panels * MK_PANEL * pitch;
    a.ring.stage_bytes = a.codes_bytes + depth / MK_DEPTH * limit * MK_LINE;
    /* A narrow block lands beside one of the last product's, and starts on its weights early. Long
     * tiles that fit in one wave take just too much memory to land beside one of their own. */
    const bool one_wave = a.schedule.most_runs * a.blocks <= mk_device_facts(call).multiprocessors,
               shares = NARROW && !(one_wave && p.weights.inputs > 2048);
    const mk_launch_shape shape =
        mk_fit_ring<P>(a.ring, mk_count_pickers(call, a, 1 + shares), mk_table_bytes(decoder),
                       !NARROW ? MK_ALL_SHARED_BYTES : (shares ? 111 : 115) << 10);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm90_decoding_product<MK_BF16, NARROW>
                                              : sm90_decoding_product<MK_F16, NARROW>,
              shape, a);
}

void mk_sm90_decoding_product(mk_call *call, const mk_product &p) {
    (mk_sm90_decoding_gathers(*p.groups) ? launch<true> : launch<false>)(call, p);
}
