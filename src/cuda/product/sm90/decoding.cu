/* The grouped product of 16-bit rows and weights with a decoder, on Hopper, with the roles of
 * pipeline.cuh. A stage has up to four slices of 64 inputs:
 *
 *     codes     | 64 outputs, all slices |  the first consumer's
 *               | 64 outputs, all slices |  the second's
 *     rows      | the run |                 for each slice
 *
 * A consumer decodes a stage into registers while the tensor cores work for the others. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/codes.cuh"
#include "cuda/product/sm90/finish.cuh"

/* With short runs, decoding sets the pace. Two narrow blocks share a multiprocessor, so that there
 * are warps enough to keep it busy. That leaves no registers for epilogue warps, and little to
 * finish.
 */
enum { SHORT = MK_RUN_STEP, MIDDLING = MK_LONGEST_GATHERED_RUN };
template <int LIMIT_> struct shape {
    static constexpr int LIMIT = LIMIT_;
    static constexpr bool IS_NARROW = LIMIT <= MIDDLING;
    static constexpr int THREADS = IS_NARROW ? 384 : 512, GATHERERS = IS_NARROW ? 32 : 64,
                         SCALERS = 64;
    static constexpr int CONSUMER_REGISTERS = 192, OTHER_REGISTERS = 64;
    static constexpr int DEPOSIT = LIMIT, RESULT_LINES = LIMIT == SHORT ? LIMIT : 0,
                         FREEING_LANES = 1;
    MK_DEVICE int writers(const mk_ring &ring) { return ring.gathers ? GATHERERS : 0; }
};

template <int LIMIT> using pipeline = mk_pipeline<shape<LIMIT>>;

/* A stage's inputs. It has no more than a table of scales. */
template <typename D> MK_INLINE constexpr int depth_of(int limit) {
    return MK_DEPTH * (limit > MIDDLING                                         ? 1
                       : limit == SHORT && D::BITS == 4 && D::LEAST_GROUP >= 32 ? 4
                                                                                : 2);
}

struct launch_args : mk_tiled_product {
    mk_decoder decoder;
    int depth, pitch, codes_bytes, slice_bytes; /* of a stage */
    int group_shift, table_inputs;
    int width_step;
    bool by_words, has_far_pairs;
    bool adjusts_sums;     /* by a factor, a term or a bias */
    int scale_offsets[16]; /* from a stage's first scale to that of each 16 inputs */
};

template <typename P> MK_DEVICE uint32_t slice_bytes(const launch_args &a) {
    return P::LIMIT == SHORT ? SHORT * MK_LINE : a.slice_bytes;
}

template <typename P> struct tiles : mk_tile_list {
    const launch_args &all;
    P at;

    __device__ mk_tile_copies prepare(const mk_tile &tile) const {
        return mk_prepare_copies(a, tile, at,
                                 P::LIMIT == SHORT || (P::IS_NARROW && a.ring.gathers));
    }
    __device__ void load(const mk_tile_copies &of, int step, int stage) const {
        constexpr int SLICES = P::LIMIT == SHORT ? 0 : P::IS_NARROW ? 2 : 1; /* that it may copy */
        const uint32_t target = at.stage(stage), barrier = at.full(stage);
        const bool copies_codes = P::IS_NARROW || !a.ring.gathers;
        mk_arrive_expecting(barrier,
                            (copies_codes ? all.codes_bytes : 0) + SLICES * of.lines * MK_LINE);
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (copies_codes && half < a.panels)
                mk_copy_box(target + half * MK_PANEL * all.pitch, half ? of.second_map : &a.weights,
                            a.p.weights.by_outputs
                                ? int3{of.outputs[half], step * all.pitch, of.expert}
                                : int3{step * all.pitch, of.outputs[half], of.expert},
                            barrier, a.weight_policy);
#pragma unroll
        for (int i = 0; i < SLICES; i++)
            mk_copy_run(a, of, at, target + all.codes_bytes + i * all.slice_bytes,
                        (step * SLICES + i) * MK_DEPTH, barrier);
    }
};

/* Eight lanes copy a line's share of a slice. Consumers have no time for a fence at every stage, so
 * this warp fills all stages that are free and then fences for them. */
template <typename P> MK_DEVICE void gather_rows(const launch_args &a, P at) {
    constexpr int LINES = 4, PASSES = P::LIMIT / LINES;
    const int own_line = threadIdx.x % 32 / 8, piece = threadIdx.x % 8;
    mk_cursor c, landed;
    const auto hand_over = [&](int rows) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        if (P::LIMIT == SHORT && a.by_words) {
            __syncwarp();
            for (mk_cursor each = landed; each.stage != c.stage || each.parity != c.parity;
                 mk_advance(each, a.ring))
#pragma unroll 1
                for (int row = 0; row < rows; row += 8)
                    mk_order_by_words(at.stage(each.stage) + a.codes_bytes + row * MK_LINE,
                                      slice_bytes<P>(a), a.has_far_pairs);
        }
        mk_fence_for_products();
        for (; landed.stage != c.stage || landed.parity != c.parity; mk_advance(landed, a.ring))
            mk_arrive(at.full(landed.stage));
    };
    MK_FOR_TILES(tile, at) {
        const char *rows[PASSES];
        int own_rows[(P::LIMIT + 31) / 32];
#pragma unroll
        for (int i = 0; 32 * i < P::LIMIT; i++)
            own_rows[i] =
                mk_source_row(a.schedule.tokens, a.p.source,
                              tile.first + min(32 * i + (int)threadIdx.x % 32, tile.count - 1));
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            rows[i] = (const char *)mk_pack_at<MK_BF16, 8>(
                a.p.source.matrix,
                __shfl_sync(MK_WARP, own_rows[i * LINES / 32], i * LINES + own_line), 8 * piece);
#pragma unroll 1
        for (int step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
            if (!__all_sync(MK_WARP, mk_phase_has_ended(at.empty(c.stage), c.parity ^ 1))) {
                hand_over(tile.count);
                mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            }
            const int col = step * a.depth, left = a.p.weights.inputs - col - 8 * piece;
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                if (i * LINES >= tile.count) break;
                const uint32_t target =
                    at.stage(c.stage) + a.codes_bytes + mk_swizzled(own_line + i * LINES, piece);
#pragma unroll
                for (int slice = 0; slice < (P::LIMIT == SHORT ? 4 : 2); slice++)
                    if (slice < 2 || a.depth > 2 * MK_DEPTH)
                        mk_copy_16(target + slice * slice_bytes<P>(a),
                                   rows[i] + 2 * col + slice * MK_LINE, slice * MK_DEPTH < left);
            }
        }
        hand_over(tile.count);
    }
}

/* For lines that bulk copies cannot load, as they begin 8 bytes off. A warp has a panel. */
MK_DEVICE void gather_codes(const launch_args &a, pipeline<MK_WIDE> at, int half) {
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

/* A consumer's place in the rings. */
struct progress {
    mk_cursor stage;
    unsigned tables = 0;
    int results_parity = 1;
};

/* Steps of 16 inputs, started AT_ONCE at a time. They must be awaited in the same turn of any loop,
 * or the assembler keeps their registers for the whole kernel. */
template <int TYPE, int N, int STEPS, int AT_ONCE, mk_scaling SCALING, typename Decoder>
MK_DEVICE void start_steps(const Decoder &coded, uint32_t rows, uint32_t slice_sixteenths,
                           int first, float (&sums)[N / 2]) {
    uint4 weights[STEPS];
    coded.template decode<SCALING, AT_ONCE>(weights, first, [&](int done) {
        mk_begin_products();
#pragma unroll
        for (int i = done - AT_ONCE; i < done; i++) {
            const unsigned step = first + i;
            mk_wgmma<TYPE, MK_DECODED, N>(
                sums, 0, weights[i],
                mk_describe_sixteenths(rows + step / 4 * slice_sixteenths) + step % 4 * 2, true);
        }
    });
    mk_commit_products();
}

template <mk_scaling HOW> using scaling = std::integral_constant<mk_scaling, HOW>;

template <int TYPE, typename D, int N, typename P>
MK_DEVICE void multiply_stages(const launch_args &a, P at, progress &done, int half,
                               float (&sums)[N / 2]) {
    constexpr int DEPTH = depth_of<D>(P::LIMIT);
    /* Steps of 16 inputs that are decoded between two waits, as registers allow. */
    constexpr int BATCH = P::IS_NARROW && N <= 32 && !D::HAS_OFFSETS ? 8 : 4;
    /* The other consumer's products hide only some decoding, so half is behind this one's. */
    constexpr int AT_ONCE = P::IS_NARROW ? BATCH : 2;
    using decoder = mk_stage_decoder<D, DEPTH>;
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
        const bool is_shortcut =
            D::HAS_SHORTCUT && mk_uniform(mk_shared<int>(mk_shortcut_flag(at, table, half)));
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
            const uint32_t rows = first_rows + offset / 16;
            is_full = false;
            const auto multiply = [&](auto how) {
#pragma unroll
                for (int first = 0; first < DEPTH / 16; first += BATCH) {
                    if (first && input + 16 * first >= end) break;
                    start_steps<TYPE, N, BATCH, AT_ONCE, how.value>(
                        coded, rows, slice_bytes<P>(a) / 16, first, sums);
                    if (first + BATCH == DEPTH / 16) is_full = mk_is_full(at, c);
                    mk_await_products();
                }
            };
            if constexpr (!D::HAS_SHORTCUT) {
                multiply(scaling<MK_USUAL>{});
            } else if (is_shortcut) {
                if constexpr (D::HAS_FIXED_GROUPS) {
                    multiply(scaling<MK_SHORTCUT>{});
                } else {
                    1 << a.group_shift >= 16 * BATCH ? multiply(scaling<MK_SHORTCUT_ONCE>{})
                                                     : multiply(scaling<MK_SHORTCUT>{});
                }
            } else if constexpr (D::HAS_ZERO_POINTS) {
                multiply(scaling<MK_USUAL>{});
            } else { /* only for scales far too large to be common */
#pragma unroll 1
                for (int first = 0; first < DEPTH / 16; first += 2) {
                    start_steps<TYPE, N, 2, 2, MK_USUAL>(coded, rows, slice_bytes<P>(a) / 16, first,
                                                         sums);
                    mk_await_products();
                }
            }
            mk_free_stage(at, stage);
        } while ((input += DEPTH) < end);
        mk_arrive(at.table_empty(table));
    } while (input < a.p.weights.inputs);
    mk_pin(sums);
}

/* For a consumer without a panel. */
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

#pragma nv_exec_check_disable
template <int TYPE, typename Work>
MK_INLINE void with_decoder(mk_decoder decoder, const mk_product &p, Work work) {
    p.weights.by_outputs ? work(mk_transposed_decoder<TYPE>{})
                         : mk_with_decoder<TYPE>(decoder, work);
}

/* The instruction is as wide as the run is long, in these steps. Each width needs a loop of its
 * own, so to save compile time the rarer decoders have fewer. */
template <int TYPE, typename D> MK_INLINE constexpr int width_step(int limit) {
    if (limit == SHORT) return MK_RUN_STEP;
    return D::HAS_OFFSETS                            ? (limit == MIDDLING ? 32 : 64)
           : TYPE == MK_BF16 && !MK_IS_TRANSPOSED<D> ? MK_RUN_STEP
                                                     : 32;
}

/* What a lane's sums are multiplied by, and what is then added. */
struct adjustment {
    float factor = 1, biases[2] = {-0.0F, -0.0F};
};

MK_DEVICE adjustment adjustment_of(const launch_args &a, const mk_tile &tile, int half) {
    const mk_matrix &bias = a.p.bias;
    const int output = mk_first_output(a, tile.block, half) + mk_lane_output();
    adjustment found = {
        a.sum_factor *
        mk_global_scale(mk_source_of_panel(a, tile.block, half).weights, tile.expert)};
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
    with_decoder<TYPE>(a.decoder, a.p, [&](auto d) {
        using D = decltype(d);
        if constexpr (P::LIMIT == SHORT && MK_MAY_GO_BY_WORDS<D>) {
            if (a.by_words)
                return multiply_stages<TYPE, mk_by_words<D>, N>(a, at, done, half, sums);
        }
        if constexpr (N % width_step<TYPE, D>(P::LIMIT) == 0)
            multiply_stages<TYPE, D, N>(a, at, done, half, sums);
    });
    if (a.adjusts_sums) {
        if (at.IS_NARROW) by = adjustment_of(a, tile, half);
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] *= by.factor;
        mk_add_tile_term<TYPE>(a, tile, half, sums);
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] += by.biases[i / 2 % 2];
    }
    mk_await_phase(at.results_empty(), done.results_parity);
#pragma unroll
    for (int i = 0; i < N / 16; i++)
        mk_put_results<true>(at, i, mk_round_eight<TYPE>(sums + 8 * i));
}

template <int TYPE, typename P>
MK_DEVICE void multiply_tiles(const launch_args &a, P at, int half) {
    progress done;
    if (at.IS_NARROW) mk_note_lone_rows(a.schedule, threadIdx.x, MK_CONSUMERS);
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = mk_own_tile(shared_tile, at);
        const adjustment by =
            !at.IS_NARROW && a.adjusts_sums ? adjustment_of(a, tile, half) : adjustment{};
        mk_prefetch_tile_term(a, tile, half);
        const int width = (tile.count + a.width_step - 1) & -a.width_step;
        switch (at.IS_NARROW && half >= a.panels ? 0 : width / MK_RUN_STEP) {
        case 0:
            if constexpr (P::IS_NARROW) {
                pass_stages(a, at, done);
                break;
            }
#define CASE(n)                                                                                    \
    case n / MK_RUN_STEP:                                                                          \
        if constexpr (n <= P::LIMIT && n % width_step<TYPE, mk_decoder_defaults>(P::LIMIT) == 0) { \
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

template <int TYPE, int LIMIT>
static __global__ void __launch_bounds__(pipeline<LIMIT>::THREADS,
                                         pipeline<LIMIT>::IS_NARROW ? 2 : 1)
    sm90_decoding_product(MK_PARAMETER launch_args a) {
    using P = pipeline<LIMIT>;
    const int role = mk_uniform(threadIdx.x);
    mk_prefetch_maps(a);
    const P at = mk_open_pipeline<P>(a.ring);
    mk_start_product(a.schedule, P::IS_NARROW && a.ring.gathers && role >= MK_CONSUMERS &&
                                     role < at.FIRST_GATHERER);
    if (role < MK_CONSUMERS) {
        if constexpr (!P::IS_NARROW) mk_take_registers<P::CONSUMER_REGISTERS>();
        multiply_tiles<TYPE>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        if constexpr (!P::IS_NARROW) mk_give_registers<P::OTHER_REGISTERS>();
        if (role >= at.FIRST_GATHERER) {
            if constexpr (!P::IS_NARROW) {
                role < at.first_epilogue_thread()
                    ? gather_codes(a, at, (role - at.FIRST_GATHERER) / 32)
                    : mk_finish_tiles<TYPE, false>(a, at);
            } else if (a.ring.gathers) {
                gather_rows(a, at);
            } else {
                MK_FOR_TILES(tile, at) {}
            }
        } else if (role >= at.FIRST_SCALER) {
            mk_bring_scales<TYPE>(a, a.decoder, at, (role - at.FIRST_SCALER) / 32);
        } else {
            mk_load_tiles(at, tiles<P>{mk_list_tiles(a), a, at});
        }
        mk_close_pipeline(a.ring);
    }
}

/* An expert's rows vary by about the root of the usual number, and each further run is decoded
 * again. */
int mk_sm90_decoding_run_limit(const mk_call *call, const mk_product &p) {
    const int64_t usual = mk_usual_rows(*p.groups);
    if (p.groups->lone_rows) return SHORT;
    if (!mk_has_boxed_weights(p)) return (int)mk_max(mk_run_limit(call, p), 2 * MIDDLING);
    const int limit = usual <= 12   ? SHORT
                      : usual <= 22 ? 32
                      : usual <= 48 ? MIDDLING
                                    : mk_run_limit(call, p);
    return mk_spread_runs(p, limit, SHORT,
                          mk_device_facts(call).multiprocessors << (limit <= MIDDLING));
}

/* From one output's scales to the next's must be a fixed step of 32 bits. */
static bool has_plain_scales(const mk_weights &w) {
    const int64_t step = w.scales_by_outputs ? w.scales.col_stride : w.scales.row_stride;
    return step == (int32_t)step && !(w.scales_by_outputs && w.scales.type == MK_I32);
}

static bool is_in_eights(const mk_weights &w) {
    return !w.by_outputs && ((int64_t)w.data | w.output_stride | w.expert_stride) % 8 == 0;
}

bool mk_sm90_decoding_takes(const mk_product &p) {
    if (p.epilogue == MK_DIFFERENTIATE || (p.epilogue == MK_STORE && p.more.data)) return false;
    if (p.weights.by_outputs && (p.weights.format != MK_FORMAT_FP8 || p.target.cols % 16))
        return false;
    const bool gathers_codes = !p.groups->lone_rows && mk_usual_rows(*p.groups) > SHORT &&
                               is_in_eights(p.weights) && is_in_eights(p.more);
    return mk_decoder_for(p, p.source.matrix.type) != MK_NO_DECODER &&
           (mk_has_boxed_weights(p) || gathers_codes) && mk_has_whole_octets(p) &&
           has_plain_scales(p.weights) && has_plain_scales(p.more);
}

template <int TYPE, int LIMIT> static void launch(mk_call *call, const mk_product &p, int limit) {
    using P = pipeline<LIMIT>;
    const mk_decoder decoder = mk_decoder_for(p, (mk_type)TYPE);
    int depth = 0, step = 0, table_bytes = 0;
    bool may_go_by_words = false, has_far_pairs = false;
    with_decoder<TYPE>(decoder, p, [&](auto d) {
        depth = depth_of<decltype(d)>(LIMIT);
        step = width_step<TYPE, decltype(d)>(LIMIT);
        may_go_by_words = MK_MAY_GO_BY_WORDS<decltype(d)>;
        has_far_pairs = d.HAS_FAR_PAIRS;
        table_bytes = MK_TABLES_BYTES * (1 + d.HAS_OFFSETS);
    });
    const bool gathers = p.source.gathered || limit <= SHORT;
    launch_args a = {mk_tile_product(call, p, limit, depth, gathers, P::IS_NARROW), decoder, depth,
                     depth * mk_code_bits(p.weights.format) / 8};
    if (mk_has_boxed_weights(p)) {
        mk_map_weights(call, a, MK_PANEL, a.pitch);
    } else {
        a.ring.gathers = true; /* in a wide block, the codes */
    }
    if (P::IS_NARROW && p.weights.inputs < MK_LEAST_RELAYED_INPUTS) a.p.hands_on = false;
    a.width_step = step;
    a.by_words = may_go_by_words && LIMIT == SHORT && !p.batch_invariant;
    a.has_far_pairs = has_far_pairs;
    a.sum_factor = mk_sum_factor(decoder);
    a.adjusts_sums = p.bias.data || p.term.rows.data || a.sum_factor != 1;
    a.group_shift = (int)mk_min(p.weights.group_shift, 24); /* no line is longer */
    a.table_inputs = MK_TABLE_GROUPS << a.group_shift;
    for (int i = 0; i < 16; i++)
        a.scale_offsets[i] = (16 * i >> a.group_shift) * MK_GROUP_ENTRIES * 4;
    a.ring.result_lines = limit;
    a.codes_bytes = a.panels * MK_PANEL * a.pitch;
    a.slice_bytes = limit * MK_LINE;
    a.ring.stage_bytes = a.codes_bytes + depth / MK_DEPTH * a.slice_bytes;
    /* A narrow block lands beside one of the last product's, and starts on its weights early. Long
     * tiles that fit in one wave take just too much memory to land beside one of their own. */
    const bool one_wave = a.schedule.most_runs * a.blocks <= mk_device_facts(call).multiprocessors,
               shares = P::IS_NARROW && !(one_wave && p.weights.inputs > 2048);
    const mk_launch_shape shape =
        mk_fit_ring<P>(a.ring, mk_plan_blocks(call, a, 1 + shares), table_bytes,
                       !P::IS_NARROW ? MK_ALL_SHARED_BYTES : (shares ? 111 : 115) << 10);
    mk_launch(call, sm90_decoding_product<TYPE, LIMIT>, shape, a);
}

template <int TYPE> static auto launch_for(int limit) {
    return limit == SHORT      ? launch<TYPE, SHORT>
           : limit <= MIDDLING ? launch<TYPE, MIDDLING>
                               : launch<TYPE, MK_WIDE>;
}

void mk_sm90_decoding_product(mk_call *call, const mk_product &p) {
    const int limit = mk_sm90_decoding_run_limit(call, p);
    (p.source.matrix.type == MK_BF16 ? launch_for<MK_BF16> : launch_for<MK_F16>)(limit)(call, p,
                                                                                        limit);
}
