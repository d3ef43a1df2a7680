/* What Hopper's kernels share. One block stays on each multiprocessor, and its warps hand work
 * on through shared memory:
 *
 *     producer     one warp: picks each tile, tells the others, and starts the bulk copies
 *     scalers      bring the scales of codes, in one form
 *     gatherers    copy rows from wherever the plan says they are, 16 bytes a thread
 *        |         a ring of stages, each with 64 terms of the left and the right operand
 *     consumers    two warpgroups, each with 64 lines of the left operand and all of the right
 *        |         the results: rounded sums for up to 128 lines of the right operand
 *     epilogue     warps that run it while the next tile is being multiplied
 *
 * Results for all 256 lines would leave room for only three stages. So the consumers hold the
 * second half in registers, already rounded, and deposit it during the next tile.
 *
 * Two blocks may form a pair. They have the same right operand, of which each copies half to both,
 * and the first picks the tiles.
 */
#pragma once

#include "cuda/packs.cuh"
#include "cuda/product/schedule.cuh"
#include "cuda/product/sm90/instructions.cuh"
#include "cuda/product/sm90/maps.cuh"
#include "cuda/product/sm90/wgmma.cuh"

enum {
    MK_LINE = 128,          /* bytes: the swizzle's width */
    MK_DEPTH = MK_LINE / 2, /* terms in a stage */
    MK_PANEL = 64,          /* a consumer's lines */
    MK_PANEL_BYTES = MK_PANEL * MK_LINE,
    MK_CONSUMERS = 256, /* threads, which come first; then the producer's warp */
    MK_MOST_STAGES = 8,
    MK_TABLES = 2,  /* of scales, in a ring of their own */
    MK_NARROW = 32, /* the most lines of the right operand, in a block of fewer warps */
    MK_WIDE = 256,
    MK_NO_MORE_TILES = -1 /* as a tile's expert */
};

/* Long enough that the producer never waits for an entry, even if every tile is one stage. */
enum { MK_TILE_RING = 2 * MK_MOST_STAGES };

/* Chosen on the host. */
struct mk_ring {
    int stages, stage_bytes;
    int result_lines; /* where the shape leaves that open */
    bool paired, gathers;
    uint32_t *tickets; /* null: tiles are dealt out in turn */
};

/* A kernel's threads, for a right operand of up to LIMIT lines of floats. Other kernels have shapes
 * with the same members. */
template <int LIMIT_> struct mk_float_shape {
    static constexpr int LIMIT = LIMIT_;
    static constexpr bool IS_NARROW = LIMIT == MK_NARROW, UNPACKS = false;
    static constexpr int THREADS = IS_NARROW ? 384 : 512, GATHERERS = IS_NARROW ? 32 : 96,
                         SCALERS = 0;
    /* A wide block starts with 128 registers a thread. */
    static constexpr int CONSUMER_REGISTERS = 176, OTHER_REGISTERS = 80;
    /* The most lines in a deposit, and the lines that the results have room for, or 0 if the ring
     * says that. */
    static constexpr int DEPOSIT = IS_NARROW ? LIMIT : 128, RESULT_LINES = DEPOSIT;
    /* The lanes of a consumer's warp that free a stage in their own block. */
    static constexpr int FREEING_LANES = 1;
    /* The arrivals that fill a stage, besides the producer's. */
    MK_DEVICE int writers(const mk_ring &ring) { return ring.gathers ? GATHERERS : 0; }
};

/* Roles and shared memory: barriers and tiles, the results, the stages, and any scales. */
template <typename Shape, int CONSUMERS_ = MK_CONSUMERS> struct mk_pipeline : Shape {
    static constexpr int CONSUMERS = CONSUMERS_, FIRST_SCALER = CONSUMERS + 32,
                         FIRST_GATHERER = FIRST_SCALER + Shape::SCALERS, CONTROL_BYTES = 1024;

    const mk_ring &ring;
    uint32_t base;

    MK_INLINE int half_of_results(const mk_ring &of) {
        return (Shape::RESULT_LINES ? Shape::RESULT_LINES : of.result_lines) * MK_LINE;
    }
    __device__ uint32_t results(int half) const {
        return base + CONTROL_BYTES + half * half_of_results(ring);
    }
    __device__ uint32_t stage(int index) const { return results(2) + index * ring.stage_bytes; }
    __device__ uint32_t scales() const { return stage(ring.stages); }
    __device__ uint32_t full(int index) const { return base + 8 * index; }
    __device__ uint32_t empty(int index) const { return full(MK_MOST_STAGES + index); }
    __device__ uint32_t results_full() const { return empty(MK_MOST_STAGES); }
    __device__ uint32_t results_empty() const { return results_full() + 8; }
    __device__ uint32_t table_full(int index) const { return results_empty() + 8 + 8 * index; }
    __device__ uint32_t table_empty(int index) const { return table_full(MK_TABLES + index); }
    __device__ uint32_t tile_ready(int index) const { return base + 256 + 8 * index; }
    __device__ uint32_t tile_read(int index) const { return tile_ready(MK_TILE_RING + index); }
    __device__ uint32_t tile(int index) const { return base + 512 + 16 * index; }
    /* A float for each consumer warp: what its results are to be multiplied by. */
    __device__ uint32_t result_factor(int warp) const { return tile(MK_TILE_RING) + 4 * warp; }
    /* With nothing to gather, the gatherers are epilogue warps too. With no threads left, the
     * consumers are. */
    static constexpr bool SELF_FINISHING = FIRST_GATHERER + Shape::GATHERERS == Shape::THREADS;
    __device__ int first_epilogue_thread() const {
        if (SELF_FINISHING) return 0;
        return FIRST_GATHERER + (Shape::IS_NARROW || ring.gathers ? Shape::GATHERERS : 0);
    }
    __device__ int epilogue_threads() const {
        return (SELF_FINISHING ? MK_CONSUMERS : Shape::THREADS) - first_epilogue_thread();
    }
    __device__ int epilogue_thread() const { return threadIdx.x - first_epilogue_thread(); }
    __device__ int rank() const { return ring.paired ? blockIdx.x % 2 : 0; }
};

/* An odd count leaves the last pair half idle, which costs more than pairs gain unless there are
 * many. */
static inline bool mk_pairs_pay(int64_t blocks) { return blocks % 2 == 0 || blocks > 20; }

/* A multiprocessor has 1 KiB more, as the system takes that much for each block. */
enum { MK_ALL_SHARED_BYTES = 227 << 10 };

template <typename P>
static int mk_room_for_stages(const mk_ring &ring, int bytes = MK_ALL_SHARED_BYTES) {
    return bytes - P::CONTROL_BYTES - 2 * P::half_of_results(ring);
}

/* Fits as many stages into the ring as `bytes` have room for, and gives the launch for
 * `persistent_blocks` blocks or pairs. */
template <typename P>
static mk_launch_shape mk_fit_ring(mk_ring &ring, int64_t persistent_blocks, int scale_bytes = 0,
                                   int bytes = MK_ALL_SHARED_BYTES) {
    const int room = mk_room_for_stages<P>(ring, bytes) - scale_bytes;
    ring.stages = (int)mk_min(room / ring.stage_bytes, MK_MOST_STAGES);
    return {persistent_blocks << ring.paired, P::THREADS, (size_t)bytes, MK_ALL_SHARED_BYTES,
            ring.paired};
}

template <typename P> MK_DEVICE P mk_open_pipeline(const mk_ring &ring) {
    extern __shared__ __align__(1024) char memory[];
    const P at = {{}, ring, mk_uniform((uint32_t)__cvta_generic_to_shared(memory))};
    constexpr int WARPS = P::CONSUMERS / 32;
    if (threadIdx.x < MK_TILE_RING) {
        mk_init_barrier(at.tile_ready(threadIdx.x), 1);
        mk_init_barrier(at.tile_read(threadIdx.x), at.THREADS / 32 << ring.paired);
    }
    if (threadIdx.x < MK_MOST_STAGES) {
        mk_init_barrier(at.full(threadIdx.x), 1 + P::writers(ring));
        mk_init_barrier(at.empty(threadIdx.x), WARPS * (at.FREEING_LANES + ring.paired));
    }
    if (threadIdx.x < MK_TABLES) {
        mk_init_barrier(at.table_full(threadIdx.x), at.SCALERS ? at.SCALERS : 1);
        mk_init_barrier(at.table_empty(threadIdx.x), MK_CONSUMERS);
    }
    if (threadIdx.x == 0) {
        mk_init_barrier(at.results_full(), WARPS);
        mk_init_barrier(at.results_empty(), at.epilogue_threads());
    }
    if (threadIdx.x < 32) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (ring.paired) mk_sync_cluster();
    return at;
}

/* A block must outlive its partner's arrivals on its barriers. */
MK_DEVICE void mk_close_pipeline(const mk_ring &ring) {
    __syncwarp();
    if (ring.paired) mk_sync_cluster();
}

struct mk_cursor {
    int stage = 0, parity = 0;
};

MK_DEVICE void mk_advance(mk_cursor &c, const mk_ring &ring) {
    if (++c.stage < ring.stages) return;
    c.stage = 0;
    c.parity ^= 1;
}

/* Where 16-byte piece `piece` of line `line` lies in a swizzled panel. */
MK_DEVICE uint32_t mk_swizzled(int line, int piece) {
    return line * MK_LINE + ((piece ^ line) & 7) * 16;
}

/* Every warp reads every tile. A pair's tile has the number of the pair of blocks. */
template <typename P> MK_DEVICE mk_tile mk_await_tile(P at, unsigned turn) {
    const int entry = turn % MK_TILE_RING;
    mk_await_phase(at.tile_ready(entry), turn / MK_TILE_RING % 2);
    mk_tile tile = {};
    if (threadIdx.x % 32 == 0) {
        tile = mk_shared<mk_tile>(at.tile(entry));
        if (at.rank())
            mk_arrive_in_block(at.tile_read(entry), 0);
        else
            mk_arrive(at.tile_read(entry));
    }
    return {mk_uniform(tile.expert), mk_uniform(tile.first), mk_uniform(tile.count),
            mk_uniform(tile.block)};
}

#define MK_FOR_TILES(tile, at)                                                                     \
    for (unsigned turn = 0;; turn++)                                                               \
        if (const mk_tile tile = mk_await_tile(at, turn); tile.expert == MK_NO_MORE_TILES)         \
            break;                                                                                 \
        else

template <typename P> MK_DEVICE void mk_announce(P at, unsigned turn, mk_tile tile) {
    const int entry = turn % MK_TILE_RING;
    mk_await_phase(at.tile_read(entry), (turn / MK_TILE_RING + 1) % 2);
    __syncwarp(); /* no lane is still waiting when this entry's next phase ends */
    if (threadIdx.x % 32) return;
    if (at.ring.paired)
        mk_send(at.tile(entry), {tile.expert, tile.first, tile.count, tile.block},
                at.tile_ready(entry), 1);
    mk_shared<mk_tile>(at.tile(entry)) = tile;
    mk_arrive(at.tile_ready(entry));
}

/* The producer. `work` has `total` tiles, and these, of which the first two are apart so that
 * copies can be started while the first one's load is on its way:
 *
 *     look_up(number)
 *     find(what that gave, number, tile)   false if the tile needs no work
 *     prepare(tile)                        what all its stages share, with their number as `steps`
 *     load(what that gave, step, stage)    by one lane
 *
 * Every tile draws one ticket, so the counter wraps to 0 with the last. */
template <typename P, typename Work> MK_DEVICE void mk_load_tiles(P at, const Work &work) {
    const unsigned persistent_blocks = gridDim.x >> at.ring.paired;
    const bool picks = at.rank() == 0;
    unsigned number = blockIdx.x >> at.ring.paired;
    const auto draw = [&] {
        if (!at.ring.tickets) return number;
        unsigned ticket = 0;
        asm volatile("{ .reg .pred p; setp.eq.b32 p, %3, 0; @p atom.relaxed.gpu.global.inc.u32 %0, "
                     "[%1], %2; }"
                     : "+r"(ticket)
                     : "l"(at.ring.tickets), "r"(work.total - 1), "r"(threadIdx.x % 32));
        return ticket;
    };
    const auto settle = [&](auto found) {
        for (mk_tile tile; number < work.total; found = work.look_up(min(number, work.total - 1))) {
            if (mk_uniform(work.find(found, number, tile))) return tile;
            number = persistent_blocks + mk_uniform(draw());
        }
        return mk_tile{MK_NO_MORE_TILES};
    };
    if (picks)
        mk_announce(at, 0,
                    number < work.total ? settle(work.look_up(number)) : mk_tile{MK_NO_MORE_TILES});
    mk_cursor c;
    MK_FOR_TILES(tile, at) {
        const auto prepared = work.prepare(tile);
        int step = 0;
        const auto load_all_but = [&](int left) {
#pragma unroll 1
            for (; step < max(prepared.steps - left, 1); step++, mk_advance(c, at.ring)) {
                mk_await_phase(at.empty(c.stage), c.parity ^ 1);
                if (mk_elect()) work.load(prepared, step, c.stage);
            }
        };
        /* A ticket is drawn late, so that whoever is free first gets the next tile. */
        if (picks) {
            load_all_but(8);
            const unsigned ticket = draw();
            load_all_but(6);
            number = persistent_blocks + mk_uniform(ticket);
            const auto found = work.look_up(min(number, work.total - 1));
            load_all_but(4);
            mk_announce(at, turn + 1, settle(found));
        }
        load_all_but(0);
    }
    mk_wait_for_inputs(); /* or this kernel might end before the one that it follows */
}

template <typename P> MK_DEVICE void mk_free_stage(P at, int stage) {
    const int lane = threadIdx.x % 32;
    if (at.FREEING_LANES == 32) {
        mk_arrive(at.empty(stage));
        if (at.ring.paired && lane == 0) mk_arrive_in_block(at.empty(stage), at.rank() ^ 1);
    } else if (at.IS_NARROW) {
        if (lane == 0) mk_arrive(at.empty(stage));
    } else if (lane <= at.ring.paired) {
        mk_arrive_in_block(at.empty(stage), lane);
    }
}

template <typename P> MK_DEVICE void mk_await_stage(P at, const mk_cursor &c) {
    mk_await_phase(at.full(c.stage), c.parity);
    if (at.ring.gathers) mk_fence_for_products();
}

/* Asking a barrier takes long, so a consumer asks about the next stage while its products run. */
template <typename P> MK_DEVICE bool mk_is_full(P at, const mk_cursor &c) {
    return __all_sync(MK_WARP, mk_phase_has_ended(at.full(c.stage), c.parity));
}

/* A consumer's side of the results. */
template <int LIMIT> struct mk_depositor {
    uint4 rounded[LIMIT / 16]; /* a lane's sums for each 16 lines of the right operand */
    bool holds = false;
    int parity = 1;
};

template <int TYPE> MK_DEVICE uint4 mk_round_eight(const float *s) {
    return {mk_round_pair<TYPE>(s[0], s[1]), mk_round_pair<TYPE>(s[2], s[3]),
            mk_round_pair<TYPE>(s[4], s[5]), mk_round_pair<TYPE>(s[6], s[7])};
}

template <int TYPE, int COUNT, int LIMIT>
MK_DEVICE void mk_round_sums(mk_depositor<LIMIT> &d, const float (&sums)[COUNT]) {
#pragma unroll
    for (int i = 0; i < LIMIT / 16; i++)
        d.rounded[i] = 8 * i < COUNT ? mk_round_eight<TYPE>(sums + 8 * i) : uint4{};
}

/* The results are two swizzled halves of 64 columns. With TURNS, their lines are the right
 * operand's and a consumer has a half. Otherwise their lines are the left operand's. */
template <bool TURNS, typename P> MK_DEVICE void mk_put_results(P at, int sixteenth, uint4 words) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (TURNS) {
        mk_store_matrices<true>(at.results(warp / 4) + sixteenth * 16 * MK_LINE +
                                    mk_swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2),
                                words);
    } else {
        mk_store_matrices<false>(
            at.results(sixteenth / 4) +
                (mk_swizzled(16 * warp + lane % 16, lane / 16) ^ sixteenth % 4 * 32),
            words);
    }
}

template <bool TURNS, typename P>
MK_DEVICE void mk_put_held(P at, const mk_depositor<P::LIMIT> &d) {
#pragma unroll
    for (int i = at.DEPOSIT / 16; i < at.LIMIT / 16; i++)
        mk_put_results<TURNS>(at, i - at.DEPOSIT / 16, d.rounded[i]);
}

template <int TYPE, typename P> MK_DEVICE void mk_put_factor(P at, float factor) {
    if (TYPE == MK_F16 && threadIdx.x % 32 == 0)
        mk_shared<float>(at.result_factor(threadIdx.x / 32)) = factor;
}

template <typename P> MK_DEVICE void mk_hand_over(P at, int &parity) {
    mk_arrive_as_warp(at.results_full());
    parity ^= 1;
}

/* Deposits what is held, if it `must` or need not wait. */
template <bool TURNS, typename P>
MK_DEVICE void mk_deposit_held(P at, mk_depositor<P::LIMIT> &d, bool must) {
    if (!d.holds) return;
    if (must) {
        mk_await_phase(at.results_empty(), d.parity);
    } else if (!__all_sync(MK_WARP, mk_phase_has_ended(at.results_empty(), d.parity))) {
        return;
    }
    mk_put_held<TURNS>(at, d);
    mk_hand_over(at, d.parity);
    d.holds = false;
}

/* Deposits the first lines and holds the rest. */
template <int TYPE, bool TURNS, typename P>
MK_DEVICE void mk_deposit(P at, mk_depositor<P::LIMIT> &d, int lines, float factor = 1) {
    mk_await_phase(at.results_empty(), d.parity);
    mk_put_factor<TYPE>(at, factor);
#pragma unroll
    for (int i = 0; i < at.DEPOSIT / 16; i++) {
        if (16 * i < lines) mk_put_results<TURNS>(at, i, d.rounded[i]);
    }
    mk_hand_over(at, d.parity);
    d.holds = at.LIMIT > at.DEPOSIT && lines > at.DEPOSIT;
}

/* The epilogue warps' side: `start` goes through the first line of each deposit. */
#define MK_FOR_DEPOSITS(start, lines, at, parity)                                                  \
    for (int start = 0; start < (lines) && (mk_await_phase((at).results_full(), parity), true);    \
         start += (at).DEPOSIT, mk_free_results(at, parity))

/* Every lane arrives, or racecheck would not see that its reads come before the next write. */
template <typename P> MK_DEVICE void mk_free_results(P at, int &parity) {
    mk_arrive(at.results_empty());
    parity ^= 1;
}

/* One of a line's 16 packs of eight. */
template <int TYPE, typename P> MK_DEVICE mk_pack<TYPE, 8> mk_result(P at, int line, int octet) {
    return mk_shared<mk_pack<TYPE, 8>>(at.results(octet / 8) + mk_swizzled(line, octet));
}

/* Copies the results to the corner of a matrix, or adds them to it. What STREAMS leaves L2 first.
 */
template <int TYPE, bool STREAMS, typename P>
MK_DEVICE void mk_store_results(P at, char *corner, int64_t stride, int lines, int cols,
                                bool adds) {
    const int at_once = at.epilogue_threads() / 16, thread = at.epilogue_thread(),
              octet = thread % 16;
    if (8 * octet >= cols) return;
    char *target = corner + thread / 16 * stride + 16 * octet;
#pragma unroll 4
    for (int line = thread / 16; line < min(lines, at.DEPOSIT);
         line += at_once, target += at_once * stride) {
        mk_pack<TYPE, 8> pack = mk_result<TYPE>(at, line, octet);
        if (adds) {
            float sums[8];
            mk_unpack(pack, sums);
            mk_add_pack<false>(sums, *(mk_pack<TYPE, 8> *)target, 1, 1, true);
            pack = mk_make_pack<TYPE, 8>(sums);
        }
        const uint4 words = {pack.words[0], pack.words[1], pack.words[2], pack.words[3]};
        if (STREAMS)
            __stcs((uint4 *)target, words);
        else
            *(uint4 *)target = words;
    }
}
