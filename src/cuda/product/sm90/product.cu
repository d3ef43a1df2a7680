/* The grouped product of floats on Hopper, with the roles of pipeline.cuh. A stage is
 *
 *                64 inputs
 *     weights   | 64 outputs |  the first consumer's: gates, if they lie apart from the ups
 *               | 64 outputs |  the second's
 *     rows      | the run    |  gathered, or copied in boxes; lines past its end hold anything
 *
 * and the instruction is as wide as the run is long. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/finish.cuh"
#include "cuda/product/sm90/panels.cuh"

template <int LIMIT> using pipeline = mk_pipeline<mk_float_shape<LIMIT>>;

template <mk_form FORM, int LIMIT> struct tiles : mk_tile_list {
    pipeline<LIMIT> at;

    __device__ mk_tile_copies prepare(const mk_tile &tile) const {
        return mk_prepare_copies(a, tile, at, at.IS_NARROW || a.ring.gathers);
    }
    __device__ void load(const mk_tile_copies &of, int step, int stage) const {
        const bool in_more = step >= a.steps_of_part;
        const int input = MK_DEPTH * (step - (in_more ? a.steps_of_part : 0));
        mk_arrive_expecting(at.full(stage), a.panels * MK_PANEL_BYTES + of.lines * MK_LINE);
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (!at.IS_NARROW || half < a.panels)
                mk_copy_box(at.stage(stage) + half * MK_PANEL_BYTES,
                            in_more ? &a.more
                            : half  ? of.second_map
                                    : &a.weights,
                            FORM == MK_BY_OUTPUTS ? int3{of.outputs[half], input, of.expert}
                                                  : int3{input, of.outputs[half], of.expert},
                            at.full(stage), a.weight_policy);
        mk_copy_run(a, of, at, at.stage(stage) + 2 * MK_PANEL_BYTES,
                    input + (in_more ? a.p.weights.inputs : 0), at.full(stage));
    }
};

/* The warps take turns at groups of 16 lines, four lines a copy. Each thread keeps a pointer for
 * every copy, so that they go out back to back. */
template <int LIMIT>
MK_DEVICE void gather_rows(const mk_tiled_product &a, pipeline<LIMIT> at, int warp) {
    constexpr int ROUND = pipeline<LIMIT>::GATHERERS / 32 * 16,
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
            const uint32_t panel = at.stage(c.stage) + 2 * MK_PANEL_BYTES;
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

template <int TYPE, mk_form FORM, int LIMIT>
static __global__ void __launch_bounds__(pipeline<LIMIT>::THREADS, LIMIT == MK_NARROW ? 2 : 1)
    sm90_product(MK_PARAMETER mk_tiled_product a) {
    const int role = mk_uniform(threadIdx.x);
    mk_prefetch_maps(a);
    mk_prefetch_first_tile<MK_PANEL, MK_DEPTH>(a);
    const auto at = mk_open_pipeline<pipeline<LIMIT>>(a.ring);
    mk_start_product(a.schedule, at.IS_NARROW && role == MK_CONSUMERS);
    if (role < MK_CONSUMERS) {
        if constexpr (!pipeline<LIMIT>::IS_NARROW)
            mk_take_registers<pipeline<LIMIT>::CONSUMER_REGISTERS>();
        mk_multiply_panels<TYPE, FORM>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        if constexpr (!pipeline<LIMIT>::IS_NARROW)
            mk_give_registers<pipeline<LIMIT>::OTHER_REGISTERS>();
        if (role >= at.first_epilogue_thread()) {
            mk_finish_tiles<TYPE, true>(a, at);
        } else if (role >= at.FIRST_GATHERER) {
            gather_rows(a, at, (role - at.FIRST_GATHERER) / 32);
        } else {
            mk_load_tiles(at, tiles<FORM, LIMIT>{mk_list_tiles(a), at});
        }
        mk_close_pipeline(a.ring);
    }
}

bool mk_sm90_takes(const mk_product &p) {
    return mk_has_boxed_weights(p) && mk_has_whole_octets(p) && mk_can_load_rows(p.source.matrix);
}

template <int TYPE, mk_form FORM> static void launch(mk_call *call, const mk_product &p) {
    /* Narrow blocks start sooner. */
    const bool narrow = p.groups->lone_rows || p.groups->rows <= 64;
    const int limit = narrow ? MK_NARROW : mk_run_limit(call, p);
    mk_tiled_product a =
        mk_tile_product(call, p, limit, MK_DEPTH, narrow || p.source.gathered, narrow);
    mk_map_weights(call, a, MK_PANEL, MK_LINE);
    a.ring.stage_bytes = 2 * MK_PANEL_BYTES + limit * MK_LINE;
    const int64_t persistent_blocks = mk_plan_blocks(call, a, 1);
    const mk_launch_shape shape = narrow
                                      ? mk_fit_ring<pipeline<MK_NARROW>>(a.ring, persistent_blocks)
                                      : mk_fit_ring<pipeline<MK_WIDE>>(a.ring, persistent_blocks);
    mk_plan_prefetch(a, MK_PANEL, shape.blocks);
    mk_launch(call,
              narrow ? sm90_product<TYPE, FORM, MK_NARROW> : sm90_product<TYPE, FORM, MK_WIDE>,
              shape, a);
}

template <int TYPE> static auto launch_for(const mk_weights &w) {
    return w.by_outputs ? launch<TYPE, MK_BY_OUTPUTS> : launch<TYPE, MK_BY_INPUTS>;
}

void mk_sm90_product(mk_call *call, const mk_product &p) {
    (p.source.matrix.type == MK_BF16 ? launch_for<MK_BF16> : launch_for<MK_F16>)(p.weights)(call,
                                                                                            p);
}
