/* The weights' gradients on Hopper, with the roles of pipeline.cuh. A tile is 128 columns of one
 * side by up to 256 of the other, summed over all of an expert's rows. A stage is
 *
 *                 left: the side that may be gathered    right: always dense
 *     64 rows    | 64 columns | 64 columns |            | 64 | 64 | 64 | 64 |
 *
 * Products take 16 rows at a time. Those past the expert's last are cleared on both sides, as they
 * may hold anything, and zero times NaN is NaN. */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/pipeline.cuh"

using pipeline = mk_pipeline<mk_float_shape<MK_WIDE>>;
enum {
    LEFT = 2 * MK_PANEL,
    RIGHT = MK_WIDE,
    STAGE_BYTES = (LEFT + RIGHT) * MK_LINE,
    BAND_BLOCKS = 16
};

struct launch_args {
    CUtensorMap left_map, right_map;
    mk_groups groups;
    mk_token_finder tokens;
    mk_matrix left;
    int right_cols;
    char *target;
    int64_t expert_stride, line_stride;
    mk_ring ring;
    unsigned left_blocks; /* or pairs of them */
    unsigned right_blocks, band;
};

/* A tile's first columns. A band of left blocks goes through the right ones together, so that a
 * wave of tiles reads about as much of either side. */
MK_DEVICE int2 corner_of(const launch_args &a, const mk_tile &tile, pipeline at) {
    const unsigned first = tile.block / (a.band * a.right_blocks) * a.band,
                   within = tile.block - first * a.right_blocks,
                   size = min(a.band, a.left_blocks - first);
    const int right = mk_uniform(within / size), left = first + within - right * size;
    return {mk_uniform((left << a.ring.paired) + at.rank()) * LEFT, right * RIGHT};
}

MK_DEVICE int right_panels(const launch_args &a, int2 corner) {
    return (min(a.right_cols - corner.y, (int)RIGHT) + MK_PANEL - 1) / MK_PANEL;
}

struct tiles {
    const launch_args &a;
    pipeline at;
    unsigned total, first_expert;

    __device__ mk_group look_up(unsigned number) const {
        return mk_group_of(&a.groups, first_expert + number / (a.left_blocks * a.right_blocks));
    }
    __device__ bool find(const mk_group &group, unsigned number, mk_tile &tile) const {
        const unsigned blocks = a.left_blocks * a.right_blocks;
        tile = {(int)(first_expert + number / blocks), group.first, group.count,
                (int)(number % blocks)};
        return group.update != MK_LEAVE;
    }
    struct copies {
        int steps, first, left_panels, right_panels;
        int2 corner;
    };
    /* An expert without rows takes one empty stage. */
    __device__ copies prepare(const mk_tile &tile) const {
        const int2 corner = corner_of(a, tile, at);
        return {max(tile.count - 1, 0) / MK_DEPTH + 1, tile.first,
                tile.count && !a.ring.gathers ? 2 : 0, tile.count ? right_panels(a, corner) : 0,
                corner};
    }
    __device__ void load(const copies &of, int step, int stage) const {
        const int2 corner = of.corner;
        const int panels = of.right_panels, row = of.first + step * MK_DEPTH;
        mk_arrive_expecting(at.full(stage), (of.left_panels + panels) * MK_PANEL_BYTES);
#pragma unroll 1
        for (int i = 0; i < of.left_panels; i++)
            mk_copy_box(at.stage(stage) + i * MK_PANEL_BYTES, &a.left_map,
                        {corner.x + i * MK_PANEL, row, 0}, at.full(stage));
#pragma unroll 1
        for (int i = at.rank(); i < panels; i += 1 + a.ring.paired) {
            const uint32_t target = at.stage(stage) + (2 + i) * MK_PANEL_BYTES;
            const int3 box = {corner.y + i * MK_PANEL, row, 0};
            if (a.ring.paired)
                mk_copy_box_to_pair(target, &a.right_map, box, at.full(stage));
            else
                mk_copy_box(target, &a.right_map, box, at.full(stage));
        }
    }
};

/* The producer's whole warp finds the range of experts that the piece updates. */
MK_DEVICE void load_tiles(const launch_args &a, pipeline at) {
    int first = 0, end = a.groups.experts;
    if (a.groups.rows != a.groups.all_rows) {
        first = end;
        end = 0;
        for (int expert = threadIdx.x % 32; expert < a.groups.experts; expert += 32) {
            if (mk_group_of(&a.groups, expert).update == MK_LEAVE) continue;
            first = min(first, expert);
            end = expert + 1;
        }
        first = __reduce_min_sync(MK_WARP, first);
        end = max(__reduce_max_sync(MK_WARP, end), first);
    }
    mk_load_tiles(at,
                  tiles{a, at, (end - first) * a.left_blocks * a.right_blocks, (unsigned)first});
}

/* Half a warp has a row. Each lane looks up one of its warp's rows, a stage ahead. */
MK_DEVICE void gather_rows(const launch_args &a, pipeline at) {
    constexpr int WARPS = pipeline::GATHERERS / 32, PASSES = (MK_DEPTH / 2 + WARPS - 1) / WARPS;
    const int lane = threadIdx.x % 32,
              first_line = (threadIdx.x - at.FIRST_GATHERER) / 32 * 2 * PASSES,
              line = first_line + lane / 16;
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const auto slot_at = [&](int start) {
            return start + first_line + lane < tile.count
                       ? a.tokens.slots[tile.first + start + first_line + lane]
                       : 0;
        };
        int slot = slot_at(0);
        const int col = corner_of(a, tile, at).x + lane % 16 * 8;
        const bool has_columns = col < a.left.cols;
        const char *from = a.left.data + (has_columns ? 2 * col : 0);
#pragma unroll 1
        for (int start = 0; start < max(tile.count, 1); start += MK_DEPTH, mk_advance(c, a.ring)) {
            const uint32_t row = mk_token_of_slot(a.tokens, slot),
                           panel = at.stage(c.stage) + lane / 8 % 2 * MK_PANEL_BYTES;
            const int left = has_columns ? tile.count - start - line : 0;
            slot = slot_at(start + MK_DEPTH);
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                const uint32_t its_row = __shfl_sync(MK_WARP, row, 2 * i + lane / 16);
                if (line + 2 * i < MK_DEPTH)
                    mk_copy_16(panel + mk_swizzled(line + i % 4 * 2, lane) + i / 4 * 8 * MK_LINE,
                               from + (uint64_t)its_row * (uint32_t)a.left.stride, 2 * i < left);
            }
            mk_arrive_after_copies(at.full(c.stage));
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Clears the lines from `rows` to the next multiple of 16. Both consumers clear the right side,
 * so that neither waits for the other. Gatherers have cleared the left side already. */
MK_DEVICE void clear_tail(pipeline at, int stage, int half, int rows, int panels) {
    const int line = rows / 16 * 16 + threadIdx.x % 128 / 8;
    const uint32_t piece = at.stage(stage) + line * MK_LINE + threadIdx.x % 8 * 16;
    if (line >= rows) {
        if (!at.ring.gathers) mk_shared<uint4>(piece + half * MK_PANEL_BYTES) = {};
        for (int i = 0; i < panels; i++) mk_shared<uint4>(piece + (2 + i) * MK_PANEL_BYTES) = {};
    }
    mk_fence_for_products();
    mk_sync_warpgroup(half);
}

/* Leaves the rounded sums in `results`. The next 16 rows are 16 lines on, and descriptors count 16
 * bytes. */
template <int TYPE, bool ALONG_LEFT, int N>
MK_DEVICE void multiply_tile(pipeline at, mk_cursor &c, mk_depositor<MK_WIDE> &results, int half,
                             int rows) {
    uint4 unused = {};
    float sums[N / 2] = {};
    int start = 0;
#pragma unroll 1
    do {
        mk_await_stage(at, c);
        const uint64_t left = mk_describe(at.stage(c.stage) + half * MK_PANEL_BYTES),
                       right = mk_describe(at.stage(c.stage) + 2 * MK_PANEL_BYTES, MK_PANEL_BYTES);
        const auto add = [&](int step) {
            mk_wgmma<TYPE, MK_BY_ROWS, N>(sums, left + step * MK_LINE, unused,
                                          right + step * MK_LINE, true);
        };
        if (rows - start < MK_DEPTH && rows % 16)
            clear_tail(at, c.stage, half, rows - start, N / MK_PANEL);
        if (rows - start > MK_DEPTH - 16) {
            mk_begin_products();
#pragma unroll
            for (int step = 0; step < MK_DEPTH / 16; step++) add(step);
            mk_commit_products();
            mk_await_products();
        } else if (rows) {
            int step = 0;
#pragma unroll 1
            do {
                mk_begin_products();
                add(step);
                mk_commit_products();
                mk_await_products();
            } while (16 * ++step < rows - start);
        }
        mk_free_stage(at, c.stage);
        mk_advance(c, at.ring);
        start += MK_DEPTH;
        mk_deposit_held<ALONG_LEFT>(at, results, start >= rows);
    } while (start < rows);
    mk_pin(sums);
    mk_round_sums<TYPE>(results, sums);
}

template <int TYPE, bool ALONG_LEFT>
MK_DEVICE void multiply_tiles(const launch_args &a, pipeline at, int half) {
    mk_depositor<MK_WIDE> results = {};
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const int rows = tile.count, panels = right_panels(a, corner_of(a, tile, at));
        switch (panels) {
        case 1: multiply_tile<TYPE, ALONG_LEFT, 64>(at, c, results, half, rows); break;
        case 2: multiply_tile<TYPE, ALONG_LEFT, 128>(at, c, results, half, rows); break;
        case 3: multiply_tile<TYPE, ALONG_LEFT, 192>(at, c, results, half, rows); break;
        default: multiply_tile<TYPE, ALONG_LEFT, 256>(at, c, results, half, rows);
        }
        mk_deposit<TYPE, ALONG_LEFT>(at, results, panels * MK_PANEL);
    }
    mk_deposit_held<ALONG_LEFT>(at, results, true);
}

template <int TYPE, bool ALONG_LEFT>
MK_DEVICE void finish_tiles(const launch_args &a, pipeline at) {
    int parity = 0;
    MK_FOR_TILES(tile, at) {
        const int2 corner = corner_of(a, tile, at);
        const bool adds = mk_group_of(&a.groups, tile.expert).update == MK_ADD;
        const int left = (int)a.left.cols - corner.x,
                  right = min(a.right_cols - corner.y, (int)RIGHT);
        MK_FOR_DEPOSITS(start, right, at, parity) {
            const int line = ALONG_LEFT ? corner.y + start : corner.x,
                      col = ALONG_LEFT ? corner.x : corner.y + start;
            mk_store_results<TYPE, true>(
                at, a.target + tile.expert * a.expert_stride + line * a.line_stride + 2 * col,
                a.line_stride, ALONG_LEFT ? right - start : left, ALONG_LEFT ? left : right - start,
                adds);
        }
    }
}

/* ALONG_LEFT: the left side's columns are the gradient's contiguous dimension. */
template <int TYPE, bool ALONG_LEFT>
static __global__ void __launch_bounds__(pipeline::THREADS, 1)
    sm90_weight_gradient(MK_PARAMETER launch_args a) {
    const int role = mk_uniform(threadIdx.x);
    if (threadIdx.x == MK_CONSUMERS) mk_prefetch_map(&a.right_map);
    const pipeline at = mk_open_pipeline<pipeline>(a.ring);
    mk_start_one_ahead();
    if (role < MK_CONSUMERS) {
        mk_take_registers<pipeline::CONSUMER_REGISTERS>();
        multiply_tiles<TYPE, ALONG_LEFT>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        mk_give_registers<pipeline::OTHER_REGISTERS>();
        if (role >= at.first_epilogue_thread()) {
            finish_tiles<TYPE, ALONG_LEFT>(a, at);
        } else if (role >= at.FIRST_GATHERER) {
            gather_rows(a, at);
        } else {
            load_tiles(a, at);
        }
        mk_close_pipeline(a.ring);
    }
}

bool mk_sm90_takes(const mk_weight_gradient &g) {
    const mk_weights &w = g.gradient;
    return g.groups->rows && mk_traits(w.format).code == g.of_inputs.matrix.type &&
           ((int64_t)w.data | mk_line_stride(&w) | w.expert_stride) % 16 == 0 &&
           mk_can_load_rows(g.of_outputs.matrix) && mk_can_load_rows(g.of_inputs.matrix);
}

void mk_sm90_weight_gradient(mk_call *call, const mk_weight_gradient &g) {
    const bool outputs_left = g.of_outputs.gathered,
               along_left = outputs_left == g.gradient.by_outputs;
    const mk_rows &left = outputs_left ? g.of_outputs : g.of_inputs;
    const mk_matrix &right = (outputs_left ? g.of_inputs : g.of_outputs).matrix;
    launch_args a = {};
    a.ring.tickets = mk_schedule_tickets(call, g.groups);
    a.groups = *g.groups;
    a.tokens = mk_make_token_finder(g.groups);
    a.left = left.matrix;
    a.right_cols = (int)right.cols;
    a.target = g.gradient.data;
    a.expert_stride = g.gradient.expert_stride;
    a.line_stride = mk_line_stride(&g.gradient);
    a.left_blocks = (unsigned)mk_ceil_div(left.matrix.cols, LEFT);
    a.right_blocks = (unsigned)mk_ceil_div(right.cols, RIGHT);
    a.ring.stage_bytes = STAGE_BYTES;
    a.ring.gathers = left.gathered;
    a.ring.paired = mk_pairs_pay(a.left_blocks);
    a.band = BAND_BLOCKS >> a.ring.paired;
    if (a.ring.paired) a.left_blocks = (a.left_blocks + 1) / 2;
    if (!left.gathered) a.left_map = mk_map_rows(call, left.matrix, g.groups->rows, MK_DEPTH);
    a.right_map = mk_map_rows(call, right, g.groups->rows, MK_DEPTH);
    const int64_t count = (int64_t)g.groups->experts * a.left_blocks * a.right_blocks;
    mk_check_tiles(call, count);
    const mk_launch_shape shape = mk_fit_ring<pipeline>(
        a.ring, mk_min(count, mk_device_facts(call).multiprocessors >> a.ring.paired));
    const bool bf16 = right.type == MK_BF16;
    mk_launch(call,
              along_left
                  ? bf16 ? sm90_weight_gradient<MK_BF16, true> : sm90_weight_gradient<MK_F16, true>
              : bf16 ? sm90_weight_gradient<MK_BF16, false>
                     : sm90_weight_gradient<MK_F16, false>,
              shape, a);
}
