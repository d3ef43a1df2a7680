/* The grouped product for a few tokens, on any card. Tiles would be too few to read at the memory's
 * pace, and would spend most of their time starting. Here each warp has 16 lines of one slot's
 * weights, or a share of their length. A block's warps have one slot, and share its token. Or they
 * have the same outputs of all slots, and end by combining them:
 *
 *     token     whole, and then zeros to the end of a stage; one for each slot of the block
 *     ring      | 128 bytes of 16 lines |  ...      for each warp
 *     scales    of those lines, as they are stored; then any zero points
 */
#include "cuda/backend.h"
#include "cuda/product/lone_token/operands.cuh"
#include "cuda/product/loops.cuh"

enum { MOST_WARPS = 12, SMALL_BLOCK = 4 /* warps */, LEAST_STAGES = 2, MOST_STAGES = 8 };
enum { MOST_INPUTS = 16384, MOST_SCALE_BYTES = 1024 };
/* Bytes on their way to a multiprocessor, in a first product and in a second one. With floats that
 * is bound by memory to its end, and gains from longer rings. */
enum { FIRST_IN_FLIGHT = 68 << 10, CODES_IN_FLIGHT = 64 << 10, FLOATS_IN_FLIGHT = 96 << 10 };
/* Of a token's matrices, counting a gate and its up as one. With more there are tiles enough, whose
 * bulk copies read faster. */
enum { MOST_WEIGHTS = 48 << 20 };
/* So few tiles of codes leave half of the consumers idle, as they cannot share a sum. */
enum { FEW_OUTPUTS = 8192 };
/* Several tokens may have twice that, in up to this many slots. Tiles lose more with fewer bits. */
enum { MOST_SLOTS = 24, MOST_BYTE_SLOTS = 40, MOST_NIBBLE_SLOTS = 48 };

/* What a warp gives to a combine. An empty slot's changes no sum. */
template <int TYPE> struct alignas(8) term {
    mk_pack<TYPE, 2> results = {};
    float weight = -0.0F;
};

/* With the operations of combine.cu. The terms go where the rings were. */
template <int TYPE>
MK_DEVICE void combine(const mk_lone_args &a, int token, int col, term<TYPE> own,
                       float (&sums)[2]) {
    const auto term_of = [&](int slot) -> term<TYPE> & {
        return *mk_shared_at<term<TYPE>>(a.rings_at + slot * a.warp_bytes +
                                         threadIdx.x % 32 / MK_QUAD * sizeof own);
    };
    if (threadIdx.x % MK_QUAD == 0) term_of(threadIdx.x / 32) = own;
    __syncthreads();
    if (threadIdx.x >= 32) return;
#pragma unroll 4
    for (int slot = 0; slot < a.schedule.tokens.top_k; slot++) {
        const term<TYPE> each = term_of(slot);
        mk_add_pack<false>(sums, each.results, 1, each.weight, true);
    }
    if (threadIdx.x % MK_QUAD == 0)
        mk_store_results(a.p, token, col, mk_make_pack<TYPE, 2>(sums).words[0]);
}

/* Read after the wait, an id may pass through L1. That spares L2 a queue of warps at one address.
 */
MK_DEVICE int expert_of(const mk_schedule &s, int token, int slot) {
    if (!s.lone_ids.data) return 0;
    return s.settled ? mk_band_of_run(s, slot).expert
                     : mk_expert(mk_get_int(&s.lone_ids, token, slot - token * s.tokens.top_k),
                                 s.experts);
}

template <int TYPE, typename D>
MK_DEVICE float2 multiply_stages(const mk_lone_args &a, const mk_code_copier &codes,
                                 const mk_scale_copier &scales, uint32_t ring, uint32_t token_at,
                                 int first, int end) {
    float4 sums = {};
    uint32_t stored = ring;
#pragma unroll 1
    for (int stage = first; stage < end; stage++) {
        if (stage - first == a.stage_of_next) mk_let_next_start();
        mk_await_all_but<MOST_STAGES - 1>(a.ring_stages - 1);
        __syncwarp();
        mk_lone_operands<TYPE, D> own;
        if constexpr (D::BITS < 16) own.read_scales(a, scales, stage);
        own.read(stored, token_at, stage);
        __syncwarp();
        codes.start(a, stored, stage + a.ring_stages, end);
        mk_commit_copies();
        own.multiply(sums);
        stored = stored + MK_LONE_STAGE == ring + a.ring_stages * MK_LONE_STAGE
                     ? ring
                     : stored + MK_LONE_STAGE;
    }
    return {sums.x, sums.z};
}

/* The first of a sum's warps gets all of it, through the others' rings. */
MK_DEVICE void join_sums(const mk_lone_args &a, uint32_t ring, bool is_first, float2 &sums) {
    const auto sums_of = [&](int split) -> float2 & {
        return mk_shared_at<float2>(ring + split * a.warp_bytes)[threadIdx.x % 32];
    };
    if (!is_first) sums_of(0) = sums;
    __syncthreads();
#pragma unroll 1
    for (int split = 1; is_first && split < a.splits.top_k; split++)
        sums = {sums.x + sums_of(split).x, sums.y + sums_of(split).y};
}

/* The term's first weights are loaded early, as the factor may lie anywhere in memory. */
template <int TYPE, typename D>
MK_DEVICE float2 complete_sums(const mk_lone_args &a, int expert, int slot, int col, float2 sums,
                               const uint32_t (&term_bits)[8]) {
    if (D::SUM_FACTOR != 1)
        sums = {sums.x * (D::SUM_FACTOR * mk_global_scale(&a.sides[0].weights, expert)),
                sums.y * (D::SUM_FACTOR * mk_global_scale(&a.sides[1].weights, expert))};
    if (!MK_UNLIKELY(a.p.term.rows.data)) return sums;
    float4 first = {sums.x, 0, sums.y, 0};
    mk_wait_for_inputs();
    mk_mma<TYPE>(first, mk_term_weights<TYPE>(a.p.term.factor, term_bits, 0),
                 mk_term_rows(a.p.term, slot, 0));
    float all[] = {first.x, 0, first.z, 0};
    mk_add_term<TYPE>(a.p.term, expert, mk_outputs_of(a, col), slot, 1, all, MK_RANK_STEP);
    return {all[0], all[2]};
}

/* Four tokens need 24 warps on each of Hopper's multiprocessors, which leaves 80 registers. Other
 * cards' code would spill with so few. */
#if __CUDA_ARCH__ == 900
#define BOUNDS __launch_bounds__(32 * MOST_WARPS, 2)
#else
#define BOUNDS __launch_bounds__(32 * MOST_WARPS, 1)
#endif

template <int TYPE, typename D>
static __global__ void BOUNDS lone_token_product(MK_PARAMETER mk_lone_args a) {
    const mk_schedule &s = a.schedule;
    const bool combines = a.p.combine;
    const int warp = threadIdx.x / 32, block = mk_token_of_slot(a.sharers, blockIdx.x),
              sharer = blockIdx.x - block * a.sharers.top_k,
              slot = combines ? sharer * s.tokens.top_k + warp : sharer,
              token = combines ? sharer : mk_token_of_slot(s.tokens, slot),
              number = block * (blockDim.x / 32) + warp, team = mk_token_of_slot(a.splits, number),
              first = (number - team * a.splits.top_k) * a.own_stages,
              end = min(first + a.own_stages, a.stages),
              first_col = (combines ? block : team) * a.warp_cols,
              col = first_col + threadIdx.x % 32 / MK_QUAD;
    const uint32_t token_at = combines ? warp * a.token_bytes : 0,
                   ring = a.rings_at + warp * a.warp_bytes;
    const char *row = mk_settle(mk_row(&a.p.source.matrix, a.p.source.gathered ? token : slot));
    mk_code_copier codes(a, first_col);
    mk_scale_copier scales(a, col);
    const auto wait = [&] {
        if (!a.runs_beside) mk_wait_for_inputs();
        if (!a.stage_of_next) mk_let_next_start();
    };
    /* The second product fills its rings while the first one runs. */
    const bool is_early = s.settled && !a.runs_beside;
    if (!is_early) wait();
    if (a.p.makes_way && is_early) mk_let_next_start();
    const int expert = expert_of(s, token, slot);
    if (s.lone_rows && block == 0 && threadIdx.x == 0)
        s.lone_rows[slot] = mk_lone_row(expert, slot);
    uint32_t term_bits[8] = {};
    if (expert >= 0) {
        codes.turn_to(a, expert);
        codes.start(a, ring, first, end);
        if (D::BITS < 16)
            scales.start<D>(a, ring + a.ring_stages * MK_LONE_STAGE, expert,
                            first * (8 * MK_LINE_SHARE / D::BITS) >> a.p.weights.group_shift);
        if (!is_early) mk_copy_token(a, token_at, row);
        mk_commit_copies();
#pragma unroll 1
        for (int stage = 1; stage < a.ring_stages; stage++) {
            codes.start(a, ring + stage * MK_LONE_STAGE, first + stage, end);
            mk_commit_copies();
        }
        for (int j = 0; j < 2 && a.p.bias.data; j++)
            mk_prefetch(mk_row(&a.p.bias, expert) +
                        mk_output_of(a, j, col) * mk_size(a.p.bias.type));
        if (MK_UNLIKELY(a.p.term.rows.data))
            mk_load_term_bits(a.p.term.factor, expert, mk_outputs_of(a, col), 0, term_bits);
    }
    if (is_early) wait();
    if (is_early && expert >= 0) mk_copy_token(a, token_at, row);
    term<TYPE> own;
    float starts[2] = {};
    for (int j = 0; j < 2 && a.start.data && warp == 0; j++)
        starts[j] += mk_get_float(&a.start, token, min(col + 8 * j, (int)a.start.cols - 1));
    if (expert == MK_INVALID_EXPERT) own.weight = NAN;
    if (expert >= 0) {
        own.weight = mk_get_weight(&a.slot_weights, token, warp);
        if (is_early) asm volatile("cp.async.wait_all;" ::: "memory");
        mk_await_all_but<MOST_STAGES - 1>(a.ring_stages - 1);
        if (!combines) __syncthreads();
        float2 sums = multiply_stages<TYPE, D>(a, codes, scales, ring, token_at, first, end);
        if (a.splits.top_k > 1) join_sums(a, ring, !first, sums);
        if (first) return;
        own.results = mk_results_of<TYPE>(
            a, expert, col, complete_sums<TYPE, D>(a, expert, slot, col, sums, term_bits));
        if (!combines && threadIdx.x % MK_QUAD == 0)
            mk_store_results(a.p, slot, col, own.results.words[0]);
    }
    if (expert < 0) mk_wait_for_inputs();
    if (combines) combine(a, token, col, own, starts);
}

static int line_bytes(const mk_weights &w) { return w.inputs * mk_code_bits(w.format) / 8; }

static int count_groups(const mk_weights &w) {
    return w.scales.data ? ((w.inputs - 1) >> w.group_shift) + 1 : 0;
}

static bool is_in_pieces(const mk_weights &w) {
    return !w.scales_by_outputs && w.inputs <= MOST_INPUTS &&
           ((int64_t)w.data | w.output_stride | w.expert_stride | line_bytes(w)) % MK_PIECE == 0;
}

using kernel = void (*)(mk_lone_args);

/* Null if there is none. */
template <int TYPE> static kernel kernel_for(const mk_product &p) {
    const mk_weights &w = p.weights;
    if (!mk_is_packed(w.format)) return lone_token_product<TYPE, mk_no_decoding>;
    kernel found = nullptr;
    if (w.scales.type != MK_I32 && w.scales.col_stride == mk_size(w.scales.type) &&
        count_groups(w) * w.scales.col_stride <= MOST_SCALE_BYTES)
        mk_with_decoder<TYPE>(mk_decoder_for(p, (mk_type)TYPE), [&](auto d) {
            using D = decltype(d);
            if constexpr (!D::HAS_OFFSETS)
                found =
                    1 << w.group_shift >= MK_LONE_GROUP<D> ? lone_token_product<TYPE, D> : nullptr;
        });
    return found;
}

static kernel kernel_for(const mk_product &p) {
    return p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(p) : kernel_for<MK_F16>(p);
}

static bool decodes_alike(const mk_weights &a, const mk_weights &b) {
    return a.scales.type == b.scales.type && a.scales.col_stride == b.scales.col_stride &&
           !a.zero_points.data == !b.zero_points.data;
}

bool mk_lone_token_has_room(const mk_product &p) {
    const mk_groups &groups = *p.groups;
    /* The same for both of a layer's products, which overlap well only with their own kind. */
    const int64_t outputs = p.target.cols * groups.rows, weights = p.weights.inputs * outputs;
    const int bits = mk_code_bits(p.weights.format);
    if (groups.rows > mk_max(groups.top_k, 1))
        return weights <= 2 * MOST_WEIGHTS && groups.rows <= (bits == 4   ? MOST_NIBBLE_SLOTS
                                                              : bits == 8 ? MOST_BYTE_SLOTS
                                                                          : MOST_SLOTS);
    return weights <= MOST_WEIGHTS ||
           (outputs <= FEW_OUTPUTS && p.epilogue == MK_STORE && bits < 16 && !p.batch_invariant);
}

bool mk_lone_token_takes(const mk_product &p) {
    const mk_groups &groups = *p.groups;
    const bool is_lone = groups.lone_rows || (mk_is_one_group(&groups) && groups.all_rows == 1);
    return is_lone && mk_lone_token_has_room(p) && mk_suits_warp_lines(p) &&
           is_in_pieces(p.weights) && kernel_for(p) &&
           (!p.more.data || (is_in_pieces(p.more) && decodes_alike(p.weights, p.more)));
}

static int table_bytes(const mk_lone_args &a) {
    return MK_WARP_LINES * a.scale_pitch * (a.p.weights.zero_points.data ? 2 : 1);
}

/* Where Hopper stands in for other cards, it has no more than the least of them. */
static int most_shared_bytes(const mk_call *call) {
    return mk_cuda_avoids_wgmma ? MK_MOST_SHARED_BYTES : mk_device_facts(call).shared_bytes;
}

static int stages_that_fit(const mk_call *call, const mk_lone_args &a, int warps) {
    return ((most_shared_bytes(call) - a.rings_at) / warps - table_bytes(a)) / MK_LONE_STAGE;
}

static void split_lines(mk_lone_args &a, int splits) {
    const mk_weights &w = a.p.weights;
    a.own_stages = (int)mk_ceil_div(a.stages, splits);
    a.splits = mk_make_divider((int)mk_ceil_div(a.stages, a.own_stages));
    const int inputs = a.own_stages * 8 * MK_LINE_SHARE / mk_code_bits(w.format);
    a.own_groups = (int)mk_min(((inputs - 1) >> w.group_shift) + 2, a.groups);
    /* An odd number of words, with room to begin inside one. */
    if (a.groups)
        a.scale_pitch = 4 * (int)(mk_ceil_div(a.own_groups * w.scales.col_stride + 3, 4) | 1);
}

/* A warp takes half a microsecond for a stage of codes, so long lines need several if they are few.
 * Their terms are then added in another order. Beside an adapter's kernels, that only costs time.
 */
static int most_splits(const mk_call *call, const mk_lone_args &a) {
    constexpr int LEAST_OWN_STAGES = 4;
    const int64_t sums = mk_ceil_div(a.p.target.cols, a.warp_cols) * a.p.groups->rows,
                  warps = (a.groups ? MOST_WARPS : MOST_WARPS / 2) *
                          mk_device_facts(call).multiprocessors;
    if (a.p.batch_invariant || a.p.term.rows.data || !sums || a.stages <= 2 * LEAST_OWN_STAGES)
        return 1;
    return (int)mk_clamp(mk_min(warps / sums, a.stages / LEAST_OWN_STAGES), 1, MOST_WARPS);
}

/* All but the size of a block. */
static mk_lone_args describe(const mk_call *call, const mk_product &p) {
    const mk_weights &w = p.weights;
    mk_lone_args a = {mk_make_warp_lines(p)};
    a.sharers = mk_make_divider(p.groups->rows / (p.combine ? p.groups->top_k : 1));
    a.in_tiles = mk_has(w.format, MK_TILES);
    a.line_bytes = line_bytes(w);
    a.stages = (int)mk_ceil_div(a.line_bytes, MK_LINE_SHARE);
    a.groups = count_groups(w);
    a.token_bytes = a.stages * MK_LINE_SHARE * 16 / mk_code_bits(w.format);
    a.rings_at = a.token_bytes * (p.combine ? p.groups->top_k : 1);
    for (int splits = most_splits(call, a); splits; splits--) {
        split_lines(a, splits);
        if (stages_that_fit(call, a, a.splits.top_k) >= LEAST_STAGES) break;
    }
    if (p.combine) {
        a.slot_weights = p.combine->weights;
        a.start = p.combine->start;
        a.p.target = p.combine->y;
    }
    return a;
}

bool mk_lone_token_combines(const mk_call *call, const mk_product &p) {
    const int slots = p.groups->top_k;
    if (!mk_lone_token_takes(p) || slots > MOST_WARPS) return false;
    const mk_lone_args a = describe(call, p);
    /* With large blocks, a few more than a wave would double the time. */
    const int64_t blocks = mk_ceil_div(p.target.cols, a.warp_cols) * a.sharers.top_k,
                  wave = mk_device_facts(call).multiprocessors;
    const bool is_uneven = slots > SMALL_BLOCK && blocks > wave && 2 * blocks <= 3 * wave;
    return a.splits.top_k == 1 && !is_uneven && stages_that_fit(call, a, slots) >= LEAST_STAGES;
}

/* A multiprocessor gets about one block, or for several tokens some small ones. */
static int count_warps(const mk_call *call, const mk_lone_args &a, int of_slot) {
    const int slots = a.p.groups->rows, wave = mk_device_facts(call).multiprocessors,
              splits = a.splits.top_k;
    if (a.p.combine) return a.schedule.tokens.top_k;
    int warps = (int)mk_min(mk_ceil_div(of_slot, mk_max(wave / slots, 1)), MOST_WARPS);
    if (slots > a.schedule.tokens.top_k && mk_ceil_div(of_slot, warps) * slots > wave)
        warps = SMALL_BLOCK;
    warps = (int)mk_min(mk_round_up(warps, splits), MOST_WARPS / splits * splits);
    while (stages_that_fit(call, a, warps) < LEAST_STAGES) warps -= splits;
    return warps;
}

/* A block goes wherever the most like it would still fit, whatever else is running. So in one wave,
 * the two products take over half and over a third of the memory, and one of each lands on each
 * multiprocessor. In more, a first product leaves no room for more than a fair share of its own. */
static size_t least_shared_bytes(const mk_call *call, bool is_first, int64_t blocks) {
    constexpr int RESERVED = 1024; /* for each block */
    const int room = most_shared_bytes(call),
              share = (int)mk_ceil_div(blocks, mk_device_facts(call).multiprocessors);
    if (share == 1) return is_first ? room / 2 + 512 : room / 3;
    return is_first ? mk_max((room + RESERVED) / (share + 1) - RESERVED + 128, 0) : 0;
}

/* A block has as many stages as keep its multiprocessor's share of memory busy. */
static mk_launch_shape fit_blocks(const mk_call *call, mk_lone_args &a) {
    const mk_facts card = mk_device_facts(call);
    const bool is_first = a.p.epilogue == MK_ACTIVATE;
    const int of_slot = (int)mk_ceil_div(a.p.target.cols, a.warp_cols) * a.splits.top_k,
              in_stage = of_slot * a.p.groups->rows * MK_WARP_LINES * MK_LINE_SHARE /
                             card.multiprocessors +
                         1,
              in_flight = is_first   ? FIRST_IN_FLIGHT
                          : a.groups ? CODES_IN_FLIGHT
                                     : FLOATS_IN_FLIGHT,
              warps = count_warps(call, a, of_slot);
    a.ring_stages =
        (int)mk_clamp(mk_min((in_flight + in_stage / 2) / in_stage, a.own_stages), LEAST_STAGES,
                      mk_min(stages_that_fit(call, a, warps), MOST_STAGES));
    a.warp_bytes = a.ring_stages * MK_LONE_STAGE + table_bytes(a);
    const int64_t blocks = mk_ceil_div(of_slot, a.p.combine ? 1 : warps) * a.sharers.top_k;
    /* The second product's rings should be full just as the first one ends. */
    const int stages = a.own_stages, few_stages = blocks > 4 * card.multiprocessors ? 12 : 8;
    a.stage_of_next = !is_first ? stages / 2 : stages <= few_stages ? stages / 4 : stages * 2 / 3;
    return {blocks,
            32 * warps,
            (size_t)mk_max(a.rings_at + warps * a.warp_bytes,
                           least_shared_bytes(call, is_first, blocks)),
            (size_t)card.shared_bytes,
            false,
            true};
}

void mk_lone_token_product(mk_call *call, const mk_product &p) {
    mk_lone_args a = describe(call, p);
    a.schedule.tokens = mk_make_token_finder(p.groups);
    if (p.groups->lone_rows) a.schedule = mk_schedule_runs(call, p.groups, MK_WARP_LINES, 1);
    a.runs_beside = p.term.rows.data && p.source.gathered && a.schedule.settled;
    const mk_launch_shape shape = fit_blocks(call, a);
    mk_launch(call, kernel_for(p), shape, a);
}
