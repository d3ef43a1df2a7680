/* The grouped product of 16-bit rows and any packed weights on Hopper, whichever way their lines
 * run. It is the product of floats, but that four warps decode each stage's panels in place of the
 * producer's copies. A panel is 64 lines of 64 weights, of which a warp has 16 lines. */
#include "cuda/product/formats/chunks.cuh"
#include "cuda/product/formats/decoders.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/finish.cuh"
#include "cuda/product/sm90/panels.cuh"

struct shape : mk_float_shape<MK_WIDE> {
    static constexpr bool UNPACKS = true;
    static constexpr int GATHERERS = 0, SCALERS = 128;
    MK_DEVICE int writers(const mk_ring &) { return SCALERS; }
};

using pipeline = mk_pipeline<shape>;

enum { WARPS = shape::SCALERS / 32, CHUNKS = 2, LEAST_STAGES = 2, PREFETCHED_STEPS = 4 };
/* The three epilogue warps differentiate a tile in the time of this many steps. */
enum { EPILOGUE_STEPS = 80 };
static_assert(WARPS * MK_WARP_LINES == MK_PANEL && (int)MK_WARP_WEIGHTS == MK_DEPTH);

struct launch_args : mk_tiled_product {
    mk_decoder decoder;      /* if it takes lines that run along the outputs */
    mk_chunking chunking[2]; /* else of `weights` and of `more` */
    int pitch;
};

struct tiles : mk_tile_list {
    pipeline at;

    __device__ mk_tile_copies prepare(const mk_tile &tile) const {
        return mk_prepare_copies(a, tile, at, false);
    }
    __device__ void load(const mk_tile_copies &of, int step, int stage) const {
        const int later = step - a.steps_of_part;
        mk_arrive_expecting(at.full(stage), of.lines * MK_LINE);
        mk_copy_run(a, of, at, at.stage(stage) + 2 * MK_PANEL_BYTES,
                    later < 0 ? MK_DEPTH * step : MK_DEPTH * later + a.p.weights.inputs,
                    at.full(stage));
    }
};

MK_DEVICE void hand_over(pipeline at, mk_cursor &c) {
    mk_fence_for_products();
    mk_arrive(at.full(c.stage));
    mk_advance(c, at.ring);
}

/* One part's steps. A warp has one panel, and two sets of 16 of its lines. Their chunks are copied
 * CHUNKS ahead, into slots of the warp's own. Along the inputs, one lasts for a few stages. */
template <int TYPE, mk_form FORM, mk_format FORMAT>
MK_DEVICE void unpack_chunks(const launch_args &a, pipeline at, const mk_chunk_source &from,
                             int first, mk_cursor &c) {
    constexpr bool BY_INPUTS = FORM == MK_BY_INPUTS;
    constexpr int STEPS = BY_INPUTS ? MK_LONGEST_BLOCK / MK_DEPTH : 1;
    const int warp = mk_uniform(threadIdx.x - at.FIRST_SCALER) / 32, lane = threadIdx.x % 32,
              own_line = warp % 2 * 2 * MK_WARP_LINES, slot_bytes = MK_WARP_LINES * a.pitch,
              length =
                  BY_INPUTS ? MK_LONGEST_BLOCK : max(mk_traits(FORMAT).block_weights, MK_DEPTH),
              bytes = (int)mk_code_bytes(FORMAT, length);
    const uint32_t own_panel = mk_keep(at.stage(0) + warp / 2 * MK_PANEL_BYTES +
                                       mk_swizzled(own_line + lane, 0)),
                   slots = mk_keep(at.scales() + warp * 2 * CHUNKS * slot_bytes);
    const bool vanishes =
        mk_traits(FORMAT).global_range && mk_global_scale(from.w, from.expert) == 0;
    const auto slot_of = [&](unsigned step, int set) {
        return slots + (step / STEPS % CHUNKS * 2 + set) * slot_bytes;
    };
    const auto line_of = [&](unsigned step, int set) {
        return (BY_INPUTS ? first : MK_DEPTH * step) + own_line + MK_WARP_LINES * set;
    };
    const auto chunk_of = [&](unsigned step) {
        return BY_INPUTS ? step / STEPS : (unsigned)first / length;
    };
#pragma unroll 1
    for (int step = -CHUNKS * STEPS; step < a.steps_of_part; step += step < 0 ? STEPS : 1) {
        if (step >= 0) {
            if (step % STEPS == 0) {
                mk_await_all_but<CHUNKS - 1>();
                __syncwarp();
            }
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            const uint32_t target = own_panel + c.stage * a.ring.stage_bytes;
            from.decode_line<TYPE, FORMAT>(
                slot_of(step, 0) + lane * a.pitch, line_of(step, 0) + lane, chunk_of(step) * bytes,
                chunk_of(step) * length,
                BY_INPUTS ? (unsigned)step % STEPS : (unsigned)first % length / MK_DEPTH,
                [&](int i, mk_octet<TYPE> octet) {
                    mk_shared<mk_octet<TYPE>>(target ^ 16 * i) =
                        vanishes ? mk_octet<TYPE>{} : octet;
                });
            hand_over(at, c);
            if ((step + 1) % STEPS) continue;
            __syncwarp();
        }
        if (const int ahead = (step & -STEPS) + CHUNKS * STEPS; ahead < a.steps_of_part) {
            const int first_byte = chunk_of(ahead) * bytes;
            const bool inside = from.is_inside(line_of(ahead, 1), first_byte);
#pragma unroll 1
            for (int set = 0; set < 2; set++)
                from.copy(slot_of(ahead, set), a.pitch, line_of(ahead, set), first_byte, inside);
        }
        mk_commit_copies();
    }
    __syncwarp();
}

template <int TYPE, mk_form FORM>
MK_DEVICE void unpack_strips(const launch_args &a, pipeline at, const mk_tile &tile, mk_cursor &c) {
    const mk_panel_source panel =
        mk_source_of_panel(a, tile.block, mk_uniform(threadIdx.x - at.FIRST_SCALER) / 64);
#pragma unroll 1
    for (int done = 0; done < a.steps; done += a.steps_of_part) {
        const mk_weights *w = done ? &a.p.more : panel.weights;
        const mk_chunk_source from(w, &a.chunking[w == &a.p.more], tile.expert);
        mk_with_format(w->format, [&](auto format) {
            unpack_chunks<TYPE, FORM, format.value>(a, at, from, panel.first, c);
        });
    }
}

/* A thread's 32 neighbouring outputs of one input, as they are stored. */
template <typename D> struct stored_weights {
    static constexpr int WORDS = D::BITS, GROUPS = D::HAS_FIXED_GROUPS ? 32 / D::LEAST_GROUP : 1;
    uint32_t codes[WORDS], scales, zero_point; /* two scales are a byte each */
};

/* `await_stage` gives where the thread's outputs go. */
template <typename D, typename Await, typename Pair>
MK_DEVICE void store_pairs(const stored_weights<D> &s, Await await_stage, Pair pair) {
    uint4 octets[4];
#pragma unroll
    for (int octet = 0; octet < 4; octet++) {
        const auto at = [&](int i) {
            return D::BITS == 4
                       ? pair(s.codes[octet], i, octet)
                       : pair(s.codes[(2 * octet + i / 2) % s.WORDS] >> i % 2 * 16, 0, octet);
        };
        octets[octet] = {at(0), at(1), at(2), at(3)};
    }
#pragma unroll
    for (uint4 &o : octets) o = {mk_keep(o.x), mk_keep(o.y), mk_keep(o.z), mk_keep(o.w)};
    const uint32_t target = await_stage();
#pragma unroll
    for (int octet = 0; octet < 4; octet++) mk_shared<uint4>(target ^ 16 * octet) = octets[octet];
}

template <typename D, typename Await>
MK_DEVICE void store_panels(const stored_weights<D> (&s)[2], Await await_panel, mk_type type,
                            bool has_zero_points, bool vanishes) {
    if constexpr (D::HAS_SHORTCUT) {
        if (__all_sync(MK_WARP,
                       D::allows_shortcut(s[0].scales) & D::allows_shortcut(s[1].scales)) &&
            !has_zero_points) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint32_t word = D::prepare_shortcut(s[half].scales);
                store_pairs(
                    s[half], [&] { return await_panel(half); },
                    [&](uint32_t stored, int byte, int) {
                        return D::shortcut(stored, byte, word);
                    });
            }
            return;
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto prepare = [&](uint32_t scale) {
            return D::prepare(vanishes ? 0 : mk_scale_from_bits(type, scale), s[half].zero_point);
        };
        const mk_scale_words words[] = {prepare(s[half].scales),
                                        prepare(s[half].scales >> 8 * (s[0].GROUPS - 1))};
        store_pairs(
            s[half], [&] { return await_panel(half); },
            [&](uint32_t stored, int byte, int octet) {
                return D::pair(stored, byte, words[octet / 2]);
            });
    }
}

/* With a decoder, one part's codes come straight into registers, a stage ahead, and into L2 a few
 * stages before that. Two threads have a line. Lines past the last repeat it, and meet the zeros
 * that rows end in. */
template <typename D>
MK_DEVICE void unpack_pairs(const launch_args &a, pipeline at, const mk_weights &w,
                            const mk_tile &tile, mk_cursor &c) {
    const int thread = threadIdx.x - at.FIRST_SCALER, last = w.inputs - 1,
              band_shift = D::BITS == 8 && mk_has(w.format, MK_TILES) ? mk_log2_ceil(MK_BLOCK) : 0;
    const uint32_t own_panel = mk_keep(at.stage(0) + mk_swizzled(thread / 2, thread % 2 * 4)),
                   line_stride = mk_keep((uint32_t)w.input_stride),
                   scale_stride = mk_keep((uint32_t)w.scales.row_stride);
    const auto output_of = [&](int half) {
        return min(mk_first_output(a, tile.block, half) + thread % 2 * 32, w.outputs - 32);
    };
    const auto scale_of = [&](int half) {
        return mk_scale_address(&w.scales, 0, output_of(half) >> w.group_shift);
    };
    const char *codes = mk_line_of(&w, tile.expert, 0) + output_of(0) * D::BITS / 8,
               *scales = scale_of(0) + tile.expert * w.scales_stride;
    const uint32_t to_second_codes = mk_keep((output_of(1) - output_of(0)) * D::BITS / 8),
                   to_second_scale = mk_keep((uint32_t)(scale_of(1) - scale_of(0)));
    const mk_type type = mk_scale_type<D>(w);
    const bool has_zero_points = D::HAS_ZERO_POINTS && w.zero_points.data,
               vanishes = D::SUM_FACTOR != 1 && mk_global_scale(&w, tile.expert) == 0;
    const auto load = [&](int own_line, stored_weights<D>(&both)[2]) {
        const uint32_t line = min(own_line, last);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            stored_weights<D> &s = both[half];
#pragma unroll
            for (int i = 0; i < s.WORDS; i += 4)
                asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
                             : "=r"(s.codes[i]), "=r"(s.codes[i + 1]), "=r"(s.codes[i + 2]),
                               "=r"(s.codes[i + 3])
                             : "l"(codes + (line * line_stride + half * to_second_codes) + 4 * i));
            const char *row =
                scales + ((line >> band_shift) * scale_stride + half * to_second_scale);
            __builtin_assume(__isGlobal(row));
            s.scales = s.GROUPS == 2 ? *(const uint16_t *)row : mk_load_scale_bits(type, row);
            s.zero_point = MK_UNLIKELY(has_zero_points)
                               ? mk_zero_points_of_line(&w, tile.expert,
                                                        line)[output_of(half) >> w.group_shift]
                               : MK_INT4_ZERO;
        }
    };
    /* Every load takes cycles of shared memory from the tensor cores, so a line's two threads
     * share this. */
    const bool of_scales = thread % 2;
    const char *fetched = mk_settle(of_scales ? scales : codes);
    const uint32_t fetched_stride = mk_keep(of_scales ? scale_stride : line_stride);
    const auto prefetch = [&](int own_line) {
        const uint32_t line = (uint32_t)min(own_line, last) >> (of_scales ? band_shift : 0);
        asm volatile("prefetch.global.L2 [%0];" ::"l"(fetched + line * fetched_stride));
    };
    stored_weights<D> now[2], next[2];
    int line = thread / 2;
    load(line, now);
#pragma unroll 1
    for (int i = 1; i < PREFETCHED_STEPS; i++) prefetch(line + i * MK_DEPTH);
#pragma unroll 1
    for (int step = 0; step < a.steps_of_part; step++) {
        /* Behind the loads, it would wait for them. */
        prefetch(line + PREFETCHED_STEPS * MK_DEPTH);
        load(line = mk_keep(line + MK_DEPTH), next);
        /* Stores queue behind the tensor cores' reads, so a stage's fence comes this late. */
        const auto await_panel = [&](int half) {
            if (!half && step) hand_over(at, c);
            if (!half) mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            return own_panel + c.stage * a.ring.stage_bytes + half * MK_PANEL_BYTES;
        };
        store_panels(now, await_panel, type, has_zero_points, vanishes);
        now[0] = next[0];
        now[1] = next[1];
    }
    hand_over(at, c);
}

template <int TYPE, mk_form FORM> MK_DEVICE void unpack_tiles(const launch_args &a, pipeline at) {
    mk_cursor c;
    MK_FOR_TILES(shared_tile, at) {
        const mk_tile tile = mk_own_tile(shared_tile, at);
        if (FORM == MK_BY_INPUTS || a.decoder == MK_NO_DECODER) {
            unpack_strips<TYPE, FORM>(a, at, tile, c);
        } else {
#pragma unroll 1
            for (int done = 0; done < a.steps; done += a.steps_of_part)
                mk_with_decoder<TYPE>(a.decoder, [&](auto d) {
                    unpack_pairs<decltype(d)>(a, at, done ? a.p.more : a.p.weights, tile, c);
                });
        }
    }
}

template <int TYPE, mk_form FORM>
static __global__ void __launch_bounds__(pipeline::THREADS, 1)
    sm90_unpacking_product(MK_PARAMETER launch_args a) {
    const int role = mk_uniform(threadIdx.x);
    if (role == MK_CONSUMERS) mk_prefetch_map(&a.rows);
    const pipeline at = mk_open_pipeline<pipeline>(a.ring);
    mk_start_product(a.schedule, false);
    if (role < MK_CONSUMERS) {
        mk_take_registers<pipeline::CONSUMER_REGISTERS>();
        mk_multiply_panels<TYPE, FORM>(a, at, role / 128);
        mk_close_pipeline(a.ring);
    } else {
        mk_give_registers<pipeline::OTHER_REGISTERS>();
        if (role >= at.first_epilogue_thread()) {
            mk_finish_tiles<TYPE, true>(a, at);
        } else if (role >= at.FIRST_SCALER) {
            unpack_tiles<TYPE, FORM>(a, at);
        } else {
            mk_load_tiles(at, tiles{mk_list_tiles(a), at});
        }
        mk_close_pipeline(a.ring);
    }
}

/* Offsets within an expert must be positive, and of 31 bits. */
static bool is_in_columns(const mk_weights &w) {
    const auto fits = [&](int64_t stride) {
        return stride >= 0 && stride < INT32_MAX / 2 / mk_max(w.inputs, w.scales.blocks);
    };
    const bool has_pairs =
        w.scales.col_stride == 1 &&
        ((int64_t)w.scales.data | w.scales.row_stride | w.scales_stride) % 2 == 0;
    return !w.data ||
           (w.by_outputs && w.scales_by_outputs && w.outputs % 32 == 0 && fits(w.input_stride) &&
            fits(w.scales.row_stride) && fits(w.scales.col_stride) &&
            ((int64_t)w.data | w.input_stride | w.expert_stride) % 16 == 0 &&
            (1 << w.group_shift >= 32 || (mk_traits(w.format).group && has_pairs)));
}

/* Both panels must be of one matrix. */
static mk_decoder decoder_of_columns(const mk_product &p) {
    const bool takes = is_in_columns(p.weights) && is_in_columns(p.more) &&
                       !(p.more.data && p.epilogue == MK_ACTIVATE);
    return takes ? mk_decoder_for(p, p.source.matrix.type) : MK_NO_DECODER;
}

bool mk_sm90_unpacking_takes(const mk_product &p) {
    const mk_weights &w = p.weights;
    /* A panel of ups must begin with a strip's group, or with a chunk. */
    const int step = decoder_of_columns(p) == MK_NO_DECODER ? MK_DEPTH : 32;
    const bool has_panels = w.by_outputs
                                ? !mk_ups_lie_apart(p) || p.more.data || p.target.cols % step == 0
                                : !p.more.data || p.epilogue == MK_ACTIVATE;
    /* The inputs of `more` would meet the last line of `weights`, not zeros. */
    const bool has_whole_parts =
        !p.more.data || p.epilogue == MK_ACTIVATE || w.inputs % MK_DEPTH == 0;
    return has_panels && has_whole_parts && !p.groups->lone_rows && mk_can_chunk(w) &&
           mk_can_chunk(p.more) && mk_has_whole_octets(p);
}

template <int TYPE> static auto kernel_for(const mk_weights &w) {
    return w.by_outputs ? sm90_unpacking_product<TYPE, MK_BY_OUTPUTS>
                        : sm90_unpacking_product<TYPE, MK_BY_INPUTS>;
}

void mk_sm90_unpacking_product(mk_call *call, const mk_product &p) {
    const mk_decoder decoder = decoder_of_columns(p);
    const int weights = p.weights.by_outputs ? (int)MK_DEPTH : MK_LONGEST_BLOCK;
    const mk_chunking chunking[] = {mk_make_chunking(p.weights, weights),
                                    mk_make_chunking(p.more.data ? p.more : p.weights, weights)};
    const int pitch = mk_chunk_pitch(chunking, 4),
              chunk_bytes = decoder == MK_NO_DECODER ? 2 * CHUNKS * MK_PANEL * pitch : 0,
              room = (mk_room_for_stages<pipeline>({}) - chunk_bytes) / LEAST_STAGES -
                     2 * MK_PANEL_BYTES,
              limit = (int)mk_min(mk_run_limit(call, p), room / MK_LINE & -MK_BOX_ROWS);
    launch_args a = {mk_tile_product(call, p, limit, MK_DEPTH, false, false),
                     decoder,
                     {chunking[0], chunking[1]},
                     pitch};
    a.sum_factor = mk_sum_factor(decoder);
    a.consumers_help = p.epilogue == MK_DIFFERENTIATE && a.steps < EPILOGUE_STEPS;
    a.ring.stage_bytes = 2 * MK_PANEL_BYTES + limit * MK_LINE;
    const mk_launch_shape shape =
        mk_fit_ring<pipeline>(a.ring, mk_plan_blocks(call, a, 1), chunk_bytes);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? kernel_for<MK_BF16>(p.weights)
                                              : kernel_for<MK_F16>(p.weights),
              shape, a);
}
