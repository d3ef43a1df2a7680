/* The grouped product on Hopper, with the roles of pipeline.cuh. A stage is
 *
 *                64 inputs
 *     weights   | 64 outputs |  the first multiplier's: gates, if they lie apart from the ups
 *               | 64 outputs |  the second's
 *     rows      | the run    |  gathered, or copied in boxes; lines past its end hold anything
 *
 * and the instruction is as wide as the run is long. */
#include "cuda/product/decode.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/finish.cuh"

enum { RUN_STEP = 16, BOX_ROWS = 32, STEPS = MK_DEPTH / 16 };
enum { WIDE_FOR_CODES = 128 }; /* they need two sets of sums */
static_assert((int)MK_DEPTH == MK_SCALED_INPUTS, "a stage of codes has one scale");

struct launch_args {
    CUtensorMap weights, more, rows;
    mk_product p;
    mk_schedule schedule;
    mk_ring ring;
    int blocks;        /* of outputs, or pairs of them */
    int steps_of_part; /* stages for the inputs of `weights`; `more` may have as many again */
    int steps;
    int panels; /* in a block: 2, or 1 and then the second multiplier's sums are dropped */
    uint64_t weight_policy;
};

MK_INLINE constexpr int panel_bytes(mk_form form) {
    return form == MK_AS_CODES ? MK_PANEL_BYTES / 2 : MK_PANEL_BYTES;
}

MK_INLINE bool has_halves(const mk_product &p) { return mk_is_gated(p) && !p.recipe.interleaved; }

/* The first of a multiplier's outputs, counting the ups after the gates even if they lie apart. */
MK_DEVICE int first_output(const launch_args &a, int block, int half) {
    return has_halves(a.p) ? MK_PANEL * block + half * (int)a.p.target.cols
                           : MK_PANEL * (a.panels * block + half);
}

MK_DEVICE bool has_ups_apart(const mk_product &p) {
    return p.more.data && p.epilogue == MK_ACTIVATE;
}

template <int LIMIT> MK_DEVICE mk_tile own_tile(mk_tile tile, mk_pipeline<LIMIT> at) {
    if (at.ring.paired) tile.block = 2 * tile.block + at.rank();
    return tile;
}

template <mk_form FORM, int LIMIT> struct tiles {
    const launch_args &a;
    mk_pipeline<LIMIT> at;
    unsigned total;

    __device__ mk_band look_up(unsigned number) const {
        return mk_band_of_run(a.schedule, number / a.blocks);
    }
    __device__ bool find(const mk_band &band, unsigned number, mk_tile &tile) const {
        tile = mk_tile_in_band(band, number, a.blocks);
        return tile.count;
    }
    struct copies {
        int steps, expert, outputs[2], first_row, lines;
        const CUtensorMap *second_map;
    };
    __device__ copies prepare(const mk_tile &tile) const {
        const bool apart = has_ups_apart(a.p);
        const int block = own_tile(tile, at).block;
        return {a.steps,
                tile.expert,
                {first_output(a, block, 0), first_output(a, block, !apart)},
                tile.first,
                at.IS_NARROW || a.ring.gathers ? 0 : (tile.count + BOX_ROWS - 1) & -BOX_ROWS,
                apart ? &a.more : &a.weights};
    }
    __device__ void load(const copies &of, int step, int stage) const {
        const bool in_more = step >= a.steps_of_part;
        const int input = MK_DEPTH * (step - (in_more ? a.steps_of_part : 0));
        mk_arrive_expecting(at.full(stage), a.panels * panel_bytes(FORM) + of.lines * MK_LINE);
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (!at.IS_NARROW || half < a.panels)
                mk_copy_box(at.stage(stage) + half * panel_bytes(FORM),
                            in_more ? &a.more
                            : half  ? of.second_map
                                    : &a.weights,
                            FORM == MK_BY_OUTPUTS ? int3{of.outputs[half], input, of.expert}
                                                  : int3{input, of.outputs[half], of.expert},
                            at.full(stage), a.weight_policy);
        const uint32_t rows = at.stage(stage) + 2 * panel_bytes(FORM);
        const int col = input + (in_more ? a.p.weights.inputs : 0);
        if (a.ring.paired) {
#pragma unroll 1
            for (int line = at.rank() * BOX_ROWS; line < of.lines; line += 2 * BOX_ROWS)
                mk_copy_box_to_pair(rows + line * MK_LINE, &a.rows, {col, of.first_row + line, 0},
                                    at.full(stage));
        } else {
#pragma unroll 1
            for (int line = 0; line < of.lines; line += BOX_ROWS)
                mk_copy_box(rows + line * MK_LINE, &a.rows, {col, of.first_row + line, 0},
                            at.full(stage));
        }
    }
};

/* The warps take turns at groups of 16 lines, four lines a copy. Each thread keeps a pointer for
 * every copy, so that they go out back to back. */
template <mk_form FORM, int LIMIT>
MK_DEVICE void gather_rows(const launch_args &a, mk_pipeline<LIMIT> at, int warp) {
    constexpr int ROUND = mk_pipeline<LIMIT>::GATHERERS / 32 * 16,
                  PASSES = (LIMIT + ROUND - 1) / ROUND * 4;
    const mk_rows &source = a.p.source;
    const int piece = threadIdx.x % 8, line = 16 * warp + threadIdx.x % 32 / 8,
              inputs = a.p.weights.inputs;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        uint32_t rows[PASSES];
        /* Addresses, held as subnormal doubles, which add as integers do. The assembler would split
         * integers into halves, and pass each through one pair of registers before its copy. */
        double sources[PASSES];
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            rows[i] = tile.first + min(line + i / 4 * ROUND + i % 4 * 4, tile.count - 1);
        if (source.gathered) {
#pragma unroll
            for (uint32_t &row : rows) row = mk_slot_of_row(a.schedule.tokens, row);
#pragma unroll
            for (uint32_t &row : rows) row = mk_token_of_slot(a.schedule.tokens, row);
        }
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            sources[i] = __longlong_as_double(
                (int64_t)mk_pack_at<MK_BF16, 8>(source.matrix, rows[i], 8 * piece));
        int inputs_left = inputs;
#pragma unroll 1
        for (int step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
            const uint32_t panel = at.stage(c.stage) + 2 * panel_bytes(FORM);
            uint32_t targets[] = {panel + mk_swizzled(line, piece),
                                  panel + mk_swizzled(line + 4, piece)};
            asm volatile("" : "+r"(targets[0]), "+r"(targets[1]));
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                if (i % 4 == 0 && 16 * warp + i / 4 * ROUND >= tile.count) break;
                mk_copy_16(targets[i % 2] + (i / 4 * ROUND + i % 4 / 2 * 8) * MK_LINE,
                           (const void *)__double_as_longlong(sources[i]), 8 * piece < inputs_left);
            }
            mk_arrive_after_copies(at.full(c.stage));
            /* The inputs of `more` follow without a gap, but in a stage of their own. */
            const uint32_t done = min(inputs_left, MK_DEPTH);
            inputs_left = inputs_left > MK_DEPTH ? inputs_left - MK_DEPTH : inputs;
#pragma unroll
            for (double &address : sources) address += __longlong_as_double(2 * done);
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* A multiplier's lane has this output of its 64, and the eighth after it. */
MK_DEVICE int lane_output() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

template <int TYPE, mk_form FORM, int N, int LIMIT>
MK_DEVICE void start_stage(mk_pipeline<LIMIT> at, int stage, int half, uint4 (&decoded)[STEPS],
                           float (&sums)[N / 2], bool adds) {
    const uint64_t weights = mk_describe(at.stage(stage) + half * panel_bytes(FORM)),
                   rows = mk_describe(at.stage(stage) + 2 * panel_bytes(FORM));
    mk_begin_products();
#pragma unroll
    for (int step = 0; step < (FORM == MK_AS_CODES ? STEPS : 1); step++)
        mk_wgmma<TYPE, FORM, N>(sums, weights, decoded[step], rows + step * 32 / 16, adds || step);
    mk_commit_products();
}

/* While one multiplier waits for its products and frees the stage, the other keeps the tensor cores
 * busy. */
template <int TYPE, mk_form FORM, int N, int LIMIT>
MK_DEVICE void multiply_stages(mk_pipeline<LIMIT> at, mk_cursor &c, mk_depositor<LIMIT> &results,
                               int half, int steps, float (&sums)[N / 2]) {
    uint4 unused[STEPS] = {};
    int step = 0;
#pragma unroll 1
    do {
        mk_await_stage(at, c);
        start_stage<TYPE, FORM, N>(at, c.stage, half, unused, sums, true);
        mk_deposit_held<true>(at, results, step + 1 == steps);
        mk_await_products();
        mk_free_stage(at, c.stage);
        mk_advance(c, at.ring);
    } while (++step < steps);
    mk_pin(sums);
}

/* The codes lie in lines of 64 bytes with that swizzle. Of each 16, lane l of four needs codes 2l
 * and 2l + 1, and the two that are eight further on: `choice` moves such a pair to bytes 1 and 3.
 */
template <int TYPE>
MK_DEVICE void decode_stage(uint32_t codes, uint4 (&decoded)[STEPS], uint32_t (&nans)[2]) {
    const int line = lane_output(), low_code = 2 * (threadIdx.x % 4),
              choice = low_code << 4 | (low_code + 1) << 12;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const uint32_t low = codes + line * MK_DEPTH + (step ^ line / 2 % 4) * 16;
        const uint4 a = mk_shared<uint4>(low), b = mk_shared<uint4>(low + 8 * MK_DEPTH);
        decoded[step] = {mk_widen_codes<TYPE>(__byte_perm(a.x, a.y, choice), nans[0]),
                         mk_widen_codes<TYPE>(__byte_perm(b.x, b.y, choice), nans[1]),
                         mk_widen_codes<TYPE>(__byte_perm(a.z, a.w, choice), nans[0]),
                         mk_widen_codes<TYPE>(__byte_perm(b.z, b.w, choice), nans[1])};
    }
}

template <int TYPE, int N, int LIMIT>
MK_DEVICE void multiply_codes(const launch_args &a, const mk_tile &tile, mk_pipeline<LIMIT> at,
                              mk_cursor &c, int half, float (&sums)[N / 2]) {
    const bool apart = has_ups_apart(a.p);
    const mk_weights &w = apart && half ? a.p.more : a.p.weights;
    const int output = first_output(a, tile.block, apart ? 0 : half) + lane_output();
    const int64_t bands = (int64_t)tile.expert * ((w.outputs + MK_BLOCK - 1) / MK_BLOCK);
    mk_scales low = w.scales, high = w.scales;
    low.data = mk_scale_address(&w.scales, bands + min(output, w.outputs - 1) / MK_BLOCK, 0);
    high.data = mk_scale_address(&w.scales, bands + min(output + 8, w.outputs - 1) / MK_BLOCK, 0);
    float parts[N / 2] = {};
    uint32_t nans[2] = {};
#pragma unroll 1
    for (unsigned step = 0; step < a.steps; step++, mk_advance(c, a.ring)) {
        const float scales[] = {mk_get_scale(&low, 0, step / (MK_BLOCK / MK_DEPTH)),
                                mk_get_scale(&high, 0, step / (MK_BLOCK / MK_DEPTH))};
        uint4 decoded[STEPS];
        mk_await_stage(at, c);
        decode_stage<TYPE>(at.stage(c.stage) + half * panel_bytes(MK_AS_CODES), decoded, nans);
        start_stage<TYPE, MK_AS_CODES, N>(at, c.stage, half, decoded, parts, false);
        mk_await_products();
        mk_free_stage(at, c.stage);
        mk_pin(parts);
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] = fmaf(parts[i], scales[i / 2 % 2], sums[i]);
    }
    const bool spoiled[] = {mk_saw_nan(nans[0]), mk_saw_nan(nans[1])};
#pragma unroll
    for (int i = 0; i < N / 2; i++) sums[i] = spoiled[i / 2 % 2] ? NAN : sums[i];
}

/* Divides the warp's sums by a power of two, which it returns, so that all finite ones of the run's
 * rows are within float16's range. */
template <int COUNT> MK_DEVICE float bring_into_range(float (&sums)[COUNT], int rows) {
    const int left = rows - 2 * (threadIdx.x % 4);
    float largest = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        /* Adding 0 times itself turns an infinity into NaN, which fmaxf passes over. */
        if (i < COUNT - 8 || i / 4 * 8 + i % 2 < left)
            largest = fmaxf(largest, fabsf(fmaf(sums[i], 0, sums[i])));
    }
    const int excess = (__reduce_max_sync(MK_WARP, (int)mk_bits(largest)) >> 23) - (127 + 14);
    if (excess <= 0) return 1;
#pragma unroll
    for (float &sum : sums) sum *= mk_from_bits((127 - excess) << 23);
    return mk_from_bits((127 + excess) << 23);
}

/* Leaves the rounded sums in `results`, and returns what they are to be multiplied by. */
template <int TYPE, mk_form FORM, int N, int LIMIT>
MK_DEVICE float multiply_tile(const launch_args &a, const mk_tile &tile, mk_pipeline<LIMIT> at,
                              mk_cursor &c, mk_depositor<LIMIT> &results, int half,
                              const float (&biases)[2]) {
    float sums[N / 2] = {}, factor = 1;
    if constexpr (FORM == MK_AS_CODES)
        multiply_codes<TYPE, N>(a, tile, at, c, half, sums);
    else
        multiply_stages<TYPE, FORM, N>(at, c, results, half, a.steps, sums);
    if (a.p.bias.data) {
#pragma unroll
        for (int i = 0; i < N / 2; i++) sums[i] += biases[i / 2 % 2];
    }
    if (TYPE == MK_F16 && FORM != MK_AS_CODES && a.p.epilogue == MK_DIFFERENTIATE)
        factor = bring_into_range(sums, tile.count);
    mk_round_sums<TYPE>(results, sums);
    return factor;
}

template <int TYPE, mk_form FORM, int LIMIT>
MK_DEVICE void multiply_tiles(const launch_args &a, mk_pipeline<LIMIT> at, int half) {
    const mk_matrix &bias = a.p.bias;
    mk_depositor<LIMIT> results = {};
    mk_cursor c;
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = own_tile(shared_tile, at);
        const int rows = tile.count, output = first_output(a, tile.block, half) + lane_output();
        float biases[2] = {}, factor = 1;
#pragma unroll
        for (int i = 0; bias.data && i < 2; i++)
            biases[i] = mk_get_float(&bias, tile.expert, min(output + 8 * i, (int)bias.cols - 1));
        switch ((rows + RUN_STEP - 1) / RUN_STEP) {
#define CASE(n)                                                                                    \
    case n / RUN_STEP:                                                                             \
        if constexpr (n <= LIMIT) {                                                                \
            factor = multiply_tile<TYPE, FORM, n>(a, tile, at, c, results, half, biases);          \
            break;                                                                                 \
        }
            MK_WIDTHS(CASE)
#undef CASE
        default: __builtin_unreachable();
        }
        mk_deposit<TYPE, true>(at, results, rows, factor);
    }
    mk_deposit_held<true>(at, results, true);
}

template <int TYPE, mk_form FORM, int LIMIT>
MK_DEVICE void finish_tiles(const launch_args &a, mk_pipeline<LIMIT> at) {
    int parity = 0;
    mk_note_lone_rows(a.schedule, at.finisher(), at.finishers());
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = own_tile(shared_tile, at);
        if (a.p.epilogue == MK_STORE) {
            mk_store_tile<TYPE>(a.p, tile, at, parity, a.panels);
        } else if (a.p.epilogue == MK_ACTIVATE) {
            mk_activate_tile<TYPE>(a.p, a.schedule, tile, at, parity);
        } else if constexpr (FORM != MK_AS_CODES) {
            mk_differentiate_tile<TYPE>(a.p, a.schedule, tile, at, parity);
        }
    }
}

template <int TYPE, mk_form FORM, int LIMIT>
static __global__ void __launch_bounds__(mk_pipeline<LIMIT>::THREADS, LIMIT == MK_NARROW ? 2 : 1)
    sm90_product(MK_PARAMETER launch_args a) {
    using pipeline = mk_pipeline<LIMIT>;
    const int role = mk_uniform(threadIdx.x);
    if (threadIdx.x == MK_MULTIPLIERS) {
        mk_prefetch_map(&a.weights);
        if (a.p.more.data) mk_prefetch_map(&a.more);
        if (!a.ring.gathers) mk_prefetch_map(&a.rows);
    }
    const pipeline at = mk_open_pipeline<LIMIT>(a.ring);
    /* A narrow block's loader reads only the runs and the weights. */
    if (!(at.IS_NARROW && a.schedule.settled && role == MK_MULTIPLIERS)) mk_start_one_ahead();
    if (role < MK_MULTIPLIERS) {
        if constexpr (!pipeline::IS_NARROW) mk_take_registers<pipeline::MULTIPLIER_REGISTERS>();
        multiply_tiles<TYPE, FORM>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        if constexpr (!pipeline::IS_NARROW) mk_give_registers<pipeline::OTHER_REGISTERS>();
        if (role >= at.first_finisher()) {
            finish_tiles<TYPE, FORM>(a, at);
        } else if (role >= at.FIRST_GATHERER) {
            gather_rows<FORM>(a, at, (role - at.FIRST_GATHERER) / 32);
        } else {
            mk_load_tiles(
                at, tiles<FORM, LIMIT>{a, at, mk_uniform(mk_count_runs(a.schedule)) * a.blocks});
        }
        mk_close_pipeline(a.ring);
    }
}

static int64_t line_stride(const mk_weights &w) {
    return w.by_outputs ? w.input_stride : w.output_stride;
}

static bool can_box(const mk_weights &w) {
    return !w.data || mk_can_box(w.data, line_stride(w), w.expert_stride);
}

static bool fits_octets(const mk_matrix &m) { return !m.data || mk_fits_packs(m, 8); }

bool mk_sm90_takes(const mk_product &p) {
    const mk_weights &w = p.weights;
    if (w.format == MK_FORMAT_FP8 &&
        (w.by_outputs || w.scales_by_outputs || p.epilogue == MK_DIFFERENTIATE ||
         (p.more.data && p.epilogue == MK_STORE)))
        return false;
    return (w.inputs | w.outputs) % 8 == 0 && can_box(w) && can_box(p.more) &&
           mk_can_load_rows(p.source.matrix) && fits_octets(p.target) &&
           fits_octets(p.preactivation) && fits_octets(p.activated);
}

static CUtensorMap map_weights(mk_call *call, const mk_weights &w) {
    return mk_make_map(call, {w.data,
                              mk_traits(w.format).bits / 8,
                              MK_PANEL,
                              {w.by_outputs ? w.outputs : w.inputs,
                               w.by_outputs ? w.inputs : w.outputs, w.experts},
                              {line_stride(w), w.expert_stride}});
}

/* By the rows that an expert usually has. */
static int run_limit(int64_t usual_rows, int widest) {
    /* Shorter stages make a longer ring, which has more weights on their way from memory. */
    return usual_rows <= 32 ? 64 : usual_rows <= 96 ? 128 : widest;
}

template <int TYPE, mk_form FORM> static void launch(mk_call *call, const mk_product &p) {
    constexpr int WIDE = FORM == MK_AS_CODES ? (int)WIDE_FOR_CODES : (int)MK_WIDE;
    const int64_t usual_rows = mk_ceil_div(p.groups->all_rows, p.groups->experts);
    const bool one_run_each = usual_rows <= 96;
    /* Narrow blocks start sooner. Two fit on a multiprocessor, which pays while decoding codes
     * takes longer than the products. */
    const bool narrow =
        p.groups->lone_rows || (FORM == MK_AS_CODES ? usual_rows <= 20 : p.groups->rows <= 64);
    const int sharers = FORM == MK_AS_CODES && narrow ? 2 : 1,
              limit = narrow ? MK_NARROW : run_limit(usual_rows, WIDE);
    const int multiprocessors = mk_device_facts(call).multiprocessors;
    launch_args a = {};
    a.p = p;
    a.schedule = mk_schedule_runs(call, p.groups, limit, RUN_STEP);
    a.blocks = (int)(has_halves(p) ? mk_ceil_div(p.target.cols, MK_PANEL)
                                   : mk_ceil_div(p.weights.outputs, 2 * MK_PANEL));
    a.panels = 2;
    /* Half of the multiprocessors cannot read as fast as memory delivers. */
    if (narrow && p.epilogue == MK_STORE && FORM != MK_AS_CODES &&
        2 * a.schedule.most_runs * a.blocks <= multiprocessors) {
        a.panels = 1;
        a.blocks = (int)mk_ceil_div(p.weights.outputs, MK_PANEL);
    }
    a.steps_of_part = (int)mk_ceil_div(p.weights.inputs, MK_DEPTH);
    a.steps = a.steps_of_part * (p.more.data && p.epilogue == MK_STORE ? 2 : 1);
    /* L2 fetches 256 bytes at a time. If lines do not begin on those, two tiles share some. */
    a.weight_policy =
        one_run_each && line_stride(p.weights) % 256 == 0 ? MK_EVICT_FIRST : MK_EVICT_NORMALLY;
    a.ring.stage_bytes = 2 * panel_bytes(FORM) + limit * MK_LINE;
    a.ring.gathers = narrow || p.source.gathered;
    a.ring.paired = !a.ring.gathers && !one_run_each && mk_pairs_pay(a.blocks);
    a.ring.tickets = narrow ? nullptr : &a.schedule.list->tickets;
    if (a.ring.paired) a.blocks = (a.blocks + 1) / 2;
    a.weights = map_weights(call, p.weights);
    if (p.more.data) a.more = map_weights(call, p.more);
    if (!a.ring.gathers) a.rows = mk_map_rows(call, p.source.matrix, p.groups->rows, BOX_ROWS);

    const int64_t most_tiles = a.schedule.most_runs * a.blocks;
    mk_check_tiles(call, most_tiles);
    const int64_t pickers = mk_min(most_tiles, multiprocessors * sharers >> a.ring.paired);
    const mk_launch_shape shape =
        (narrow ? mk_fit_ring<MK_NARROW> : mk_fit_ring<WIDE>)(a.ring, pickers, sharers);
    mk_launch(call, narrow ? sm90_product<TYPE, FORM, MK_NARROW> : sm90_product<TYPE, FORM, WIDE>,
              shape, a);
}

template <int TYPE> static auto launch_for(const mk_weights &w) {
    return w.format == MK_FORMAT_FP8 ? launch<TYPE, MK_AS_CODES>
           : w.by_outputs            ? launch<TYPE, MK_BY_OUTPUTS>
                                     : launch<TYPE, MK_BY_INPUTS>;
}

void mk_sm90_product(mk_call *call, const mk_product &p) {
    (p.source.matrix.type == MK_BF16 ? launch_for<MK_BF16> : launch_for<MK_F16>)(p.weights)(call,
                                                                                            p);
}
