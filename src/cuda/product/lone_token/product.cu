/* Which products kernel.cuh takes, and in what blocks. */
#include "cuda/backend.h"
#include "cuda/product/lone_token/fp8.cuh"
#include "cuda/product/lone_token/kernel.cuh"
#include "cuda/product/lone_token/nibbles.cuh"
#include "cuda/product/lone_token/ordered.cuh"
#include "cuda/product/loops.cuh"

enum {
    SMALL_BLOCK = 4 /* warps */,
    LEAST_STAGES = 2,
    MOST_INPUTS = 16384,
    MOST_SCALE_BYTES = 1024
};
/* Bytes on their way to a multiprocessor. Of a second product's there are more, the longer it is
 * bound by memory. */
enum { FIRST_IN_FLIGHT = 68 << 10, SECOND_IN_FLIGHT = 32 << 10, MORE_FOR_A_BIT = 4 << 10 };
/* Of a token's matrices, counting a gate and its up as one. With more there are tiles enough, whose
 * bulk copies read faster. */
enum { MOST_WEIGHTS = 48 << 20 };
/* So few tiles of codes leave half of the consumers idle, as they cannot share a sum. */
enum { FEW_OUTPUTS = 8192 };
/* Several tokens may have two or three times that, in up to this many slots. Tiles lose more with
 * fewer bits. */
enum { MOST_SLOTS = 24, MOST_BYTE_SLOTS = 40, MOST_NIBBLE_SLOTS = 80 };

static int line_bytes(const mk_weights &w) { return w.inputs * mk_code_bits(w.format) / 8; }

static int count_groups(const mk_weights &w) {
    return w.scales.data ? ((w.inputs - 1) >> w.group_shift) + 1 : 0;
}

static bool is_in_pieces(const mk_weights &w) {
    return !w.scales_by_outputs && w.inputs <= MOST_INPUTS &&
           ((int64_t)w.data | w.output_stride | w.expert_stride | line_bytes(w)) % MK_PIECE == 0;
}

using kernel = void (*)(mk_lone_args);

static bool adds_in_order(const mk_product &p) {
    const int bits = mk_code_bits(p.weights.format);
    return p.batch_invariant || p.term.rows.data || bits == 16 || (bits == 8 && !p.quantize_tokens);
}

/* Only ordered sums, in one pass, leave registers for a term. */
template <int TYPE, typename D> static kernel kernel_of(const mk_product &p, int passes) {
    if constexpr (D::BITS < 16) {
        using sums = std::conditional_t<D::BITS == 8, mk_fp8_sums<TYPE>, mk_nibble_sums<TYPE, D>>;
        if (!adds_in_order(p)) return lone_token_product<TYPE, sums>;
    }
    return passes == 1 ? lone_token_product<TYPE, mk_ordered_sums<TYPE, D>, true>
                       : lone_token_product<TYPE, mk_ordered_sums<TYPE, D>>;
}

/* Null if there is none. */
template <int TYPE> static kernel kernel_for(const mk_product &p, int passes) {
    const mk_weights &w = p.weights;
    if (!mk_is_packed(w.format)) return kernel_of<TYPE, mk_no_decoding>(p, passes);
    kernel found = nullptr;
    if (w.scales.type != MK_I32 && w.scales.col_stride == mk_size(w.scales.type) &&
        count_groups(w) * w.scales.col_stride <= MOST_SCALE_BYTES)
        mk_with_decoder<TYPE>(mk_decoder_for(p, (mk_type)TYPE), [&](auto d) {
            using D = decltype(d);
            if constexpr (!D::HAS_OFFSETS)
                found = 1 << w.group_shift >= MK_LONE_GROUP<D> ? kernel_of<TYPE, D>(p, passes)
                                                               : nullptr;
        });
    return found;
}

static kernel kernel_for(const mk_product &p, int passes = 1) {
    return p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(p, passes)
                                           : kernel_for<MK_F16>(p, passes);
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
        return weights <= (bits == 4 ? 3 : 2) * MOST_WEIGHTS &&
               groups.rows <= (bits == 4   ? MOST_NIBBLE_SLOTS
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

/* Of a warp. */
static int bytes_beside_ring(const mk_lone_args &a) {
    return a.passes * (a.table_bytes + PASS_BYTES);
}

/* Where Hopper stands in for other cards, it has no more than the least of them. */
static int most_shared_bytes(const mk_call *call) {
    return mk_cuda_avoids_wgmma ? MK_MOST_SHARED_BYTES : mk_device_facts(call).shared_bytes;
}

static int stages_that_fit(const mk_call *call, const mk_lone_args &a, int warps) {
    return ((most_shared_bytes(call) - a.rings_at) / warps - bytes_beside_ring(a)) / MK_LONE_STAGE;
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
    a.table_bytes = MK_WARP_LINES * a.scale_pitch * (w.zero_points.data ? 2 : 1);
}

/* A warp takes half a microsecond for a stage of codes, so long lines need several if they are few.
 * Their terms are then added in another order. Beside an adapter's kernels, that only costs time.
 */
static int most_splits(const mk_call *call, const mk_lone_args &a) {
    constexpr int LEAST_OWN_STAGES = 4;
    const int64_t sums = (int64_t)a.all_passes * a.p.groups->rows,
                  warps = (a.groups ? MOST_WARPS : MOST_WARPS / 2) *
                          mk_device_facts(call).multiprocessors;
    if (a.p.batch_invariant || a.p.term.rows.data || !sums || a.stages <= 2 * LEAST_OWN_STAGES)
        return 1;
    return (int)mk_clamp(mk_min(warps / sums, a.stages / LEAST_OWN_STAGES), 1, MOST_WARPS);
}

/* Starting a warp takes as long as a few stages, and a second product overlaps the first only with
 * what fits beside it. So a product is one wave, of warps that each make several passes. */
static int count_passes(const mk_call *call, const mk_lone_args &a) {
    const mk_product &p = a.p;
    /* Every pass must have whole lines, and its scales at the same place in their words. */
    if (a.splits.top_k > 1 || p.term.rows.data || p.target.cols % a.warp_cols ||
        (a.in_tiles && (p.weights.scales.row_stride | p.more.scales.row_stride) % 4))
        return 1;
    /* On a multiprocessor. Scaling every FP8 weight needs the most to keep up with memory. */
    const int warps = mk_code_bits(p.weights.format) == 8 && adds_in_order(p) ? 24
                      : p.epilogue == MK_STORE && a.groups                    ? 16
                                                                              : 12;
    /* To combine, a block has a warp for each slot, and each of them finishes a pass. */
    const int block = p.combine ? p.groups->top_k : 1,
              wave = mk_device_facts(call).multiprocessors * (int)mk_max(warps / block, 1);
    return (int)mk_clamp(mk_ceil_div(a.all_passes, mk_max(wave / a.sharers.top_k, 1)), 1,
                         p.combine ? mk_min(block, MOST_PASSES) : MOST_PASSES);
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
    a.all_passes = (int)mk_ceil_div(p.target.cols, a.warp_cols);
    a.passes = 1;
    for (int splits = most_splits(call, a); splits; splits--) {
        split_lines(a, splits);
        if (stages_that_fit(call, a, a.splits.top_k) >= LEAST_STAGES) break;
    }
    a.passes = count_passes(call, a);
    while (a.passes > 1 && stages_that_fit(call, a, MOST_WARPS) < LEAST_STAGES) a.passes--;
    for (int j = 0; j < 2; j++)
        a.pass_strides[j] = a.sides[j].weights.output_stride * a.warp_cols * a.col_lines;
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
    /* Where decoding sets the pace, a few large blocks more than a wave would double the time. */
    const int64_t blocks = mk_ceil_div(a.all_passes, a.passes) * a.sharers.top_k,
                  wave = mk_device_facts(call).multiprocessors;
    const bool is_uneven = a.groups && adds_in_order(p) && slots > SMALL_BLOCK && blocks > wave &&
                           2 * blocks <= 3 * wave;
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
    const int of_slot = (int)mk_ceil_div(a.all_passes, a.passes) * a.splits.top_k,
              stages = a.own_stages * a.passes,
              in_stage = of_slot * a.p.groups->rows * MK_WARP_LINES * MK_LINE_SHARE /
                             card.multiprocessors +
                         1,
              in_flight =
                  is_first ? FIRST_IN_FLIGHT
                           : SECOND_IN_FLIGHT + MORE_FOR_A_BIT * mk_code_bits(a.p.weights.format),
              warps = count_warps(call, a, of_slot);
    a.ring_stages =
        (int)mk_clamp(mk_min((in_flight + in_stage / 2) / in_stage, stages), LEAST_STAGES,
                      mk_min(stages_that_fit(call, a, warps), MOST_STAGES));
    a.warp_bytes = a.ring_stages * MK_LONE_STAGE + bytes_beside_ring(a);
    const int64_t blocks = mk_ceil_div(of_slot, a.p.combine ? 1 : warps) * a.sharers.top_k;
    /* The second product's rings should be full just as the first one ends. */
    const int few_stages = blocks > 4 * card.multiprocessors ? 12 : 8;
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
    mk_launch(call, kernel_for(p, a.passes), shape, a);
}
