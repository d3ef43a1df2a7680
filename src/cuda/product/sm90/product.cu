/* The experts' products on Hopper. One block stays on each multiprocessor, and its warps hand work
 * on through shared memory:
 *
 *     loader       one thread, which copies weights in bulk
 *     gatherer     one warp, which fetches the run's rows from wherever the plan says they are
 *     multipliers  two warpgroups, 64 outputs each, with an instruction as wide as the run is long
 *     finishers    two warps, which activate and store while the next item is being multiplied
 */
#include <cudaTypedefs.h>

#include "cuda/hopper/instructions.cuh"
#include "cuda/product.cuh"

enum { GROUP = 128, GATHERERS = 32, FINISHERS = 64 };
/* Each role's first thread. The multipliers come first. */
enum {
    LOADER = 2 * GROUP,
    GATHERER = LOADER + 32,
    FINISHER = GATHERER + GATHERERS,
    THREADS = FINISHER + FINISHERS
};
enum { DEPTH = 64, STEPS = DEPTH / 16, LINE = 128, HALF = 64 };
/* Runs of 208 rows leave room for four stages; those of 256 for only three, and are no faster. */
enum { SHORT = 32, LONG = 208, LONG_FOR_CODES = 96 }; /* codes need two sets of sums */

/* Where things lie in shared memory, for runs of up to LIMIT rows. */
template <mk_form FORM, int LIMIT> struct places {
    /* Two blocks for short runs fit together, so the second product can start loading early. */
    static constexpr int HALF_BYTES = HALF * DEPTH * (FORM == MK_AS_CODES ? 1 : 2),
                         STAGE = 2 * HALF_BYTES + LIMIT * LINE, RESULTS = 2 * LIMIT * LINE,
                         STAGES = ((LIMIT == SHORT ? 110 : 225) * 1024 - RESULTS) / STAGE,
                         BYTES = STAGES * STAGE + RESULTS + 256 + 1024;
    uint32_t base;
    __device__ uint32_t weights(int stage, int half) const {
        return base + stage * STAGE + half * HALF_BYTES;
    }
    __device__ uint32_t rows(int stage) const { return weights(stage, 2); }
    __device__ uint32_t results(int half) const {
        return base + STAGES * STAGE + half * LIMIT * LINE;
    }
    /* Stage number STAGES is the results. */
    __device__ uint32_t full(int stage) const { return results(2) + 16 * stage; }
    __device__ uint32_t empty(int stage) const { return full(stage) + 8; }
};

template <int STAGES> struct cursor {
    int stage = 0, parity = 0;
    __device__ void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }
};

/* Where 16-byte piece `piece` of line `line` lies in a swizzled tile. */
MK_DEVICE uint32_t swizzled(int line, int piece) { return line * LINE + ((piece ^ line) & 7) * 16; }

MK_INLINE bool has_halves(const mk_product &p) { return mk_is_gated(p) && !p.recipe.interleaved; }

/* The first of a multiplier's outputs. Gates and their ups must meet in one item. */
MK_DEVICE int first_output(const mk_product &p, int block, int half) {
    return has_halves(p) ? HALF * block + half * (int)p.target.cols : HALF * (2 * block + half);
}

#define FOR_WORK(work)                                                                             \
    for (unsigned item = blockIdx.x, runs = mk_count_runs(p); item < runs * blocks;                \
         item += gridDim.x)                                                                        \
        if (const mk_work work = mk_work_at(p, item, runs, blocks); work.run.count)

template <mk_form FORM, int LIMIT>
MK_DEVICE void load_weights(const mk_product &p, const CUtensorMap *map, int blocks,
                            places<FORM, LIMIT> at) {
    cursor<places<FORM, LIMIT>::STAGES> c;
    FOR_WORK(work) {
        for (int input = 0; input < p.w.inputs; input += DEPTH, c.advance()) {
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
            mk_arrive_expecting(at.full(c.stage), 2 * at.HALF_BYTES);
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const int output = first_output(p, work.block, half);
                mk_copy_box(at.weights(c.stage, half), map, FORM == MK_BY_OUTPUTS ? output : input,
                            FORM == MK_BY_OUTPUTS ? input : output, work.run.expert,
                            at.full(c.stage), LIMIT == SHORT ? MK_EVICT_FIRST : MK_EVICT_NORMALLY);
            }
        }
    }
}

/* Lines past the run's end reach only sums that nobody stores. */
template <mk_form FORM, int LIMIT>
MK_DEVICE void gather_rows(const mk_product &p, int blocks, places<FORM, LIMIT> at) {
    constexpr int LINES = GATHERERS / 8, PASSES = LIMIT / LINES;
    const int thread = threadIdx.x - GATHERER, piece = thread % 8, line = thread / 8;
    const uint32_t row_pieces = (uint32_t)(p.source.stride / 16);
    cursor<places<FORM, LIMIT>::STAGES> c;
    FOR_WORK(work) {
        const int count = work.run.count;
        uint32_t rows[PASSES];
#pragma unroll
        for (int i = 0; i < PASSES; i++)
            rows[i] = work.run.first + min(line + i * LINES, count - 1);
        if (p.activates) {
#pragma unroll
            for (uint32_t &row : rows) row = p.lone_rows ? 0 : p.slots[row];
#pragma unroll
            for (uint32_t &row : rows) row = mk_token_of(p, row);
        }
#pragma unroll
        for (uint32_t &row : rows) row *= row_pieces;
        for (int input = 8 * piece; input - 8 * piece < p.w.inputs; input += DEPTH, c.advance()) {
            const int bytes = input < p.w.inputs ? 16 : 0;
            const char *source = p.source.data + (bytes ? 2 * input : 0);
            /* The swizzle repeats every second pass. */
            uint32_t targets[] = {at.rows(c.stage) + swizzled(line, piece),
                                  at.rows(c.stage) + swizzled(line + LINES, piece)};
            asm volatile("" : "+r"(targets[0]), "+r"(targets[1]), "+l"(source));
            mk_await_phase(at.empty(c.stage), c.parity ^ 1);
#pragma unroll
            for (int i = 0; i < PASSES; i++) {
                if (i % 4 == 0 && i * LINES >= count) break;
                mk_copy_16(targets[i % 2] + i / 2 * 2 * LINES * LINE, source, rows[i], bytes);
            }
            mk_arrive_after_copies(at.full(c.stage));
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Multiplies one stage and frees it. The other multiplier keeps the tensor cores busy. */
template <int TYPE, mk_form FORM, int LIMIT, int N>
MK_DEVICE void multiply_stage(places<FORM, LIMIT> at, int stage, int half, uint4 (&held)[STEPS],
                              float (&sums)[N / 2]) {
    /* The rows came by ordinary copies. */
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    const uint64_t weights = mk_describe(at.weights(stage, half)),
                   rows = mk_describe(at.rows(stage));
    mk_begin_products();
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        mk_wgmma<TYPE, FORM, N>(sums,
                                weights + step * (FORM == MK_BY_OUTPUTS ? 16 * LINE : 32) / 16,
                                held[step], rows + step * 32 / 16, FORM != MK_AS_CODES || step);
    mk_commit_products();
    mk_await_products();
    if (threadIdx.x % 32 == 0) mk_arrive(at.empty(stage));
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory"); /* not to be read before the wait */
}

/* A lane's share of the codes of two outputs, which lie in lines of 64 bytes with that swizzle. */
template <int TYPE>
MK_DEVICE void decode_stage(uint32_t codes, uint4 (&held)[STEPS], uint32_t (&nans)[2]) {
    const int line = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4,
              choice = 0x1000 + threadIdx.x % 4 * 0x2020;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        const uint4 *low = (const uint4 *)__cvta_shared_to_generic(codes + line * DEPTH +
                                                                   (step ^ line / 2 % 4) * 16);
        const uint4 a = low[0], b = low[8 * DEPTH / 16];
        held[step] = {mk_widen_codes<TYPE>(__byte_perm(a.x, a.y, choice), nans[0]),
                      mk_widen_codes<TYPE>(__byte_perm(b.x, b.y, choice), nans[1]),
                      mk_widen_codes<TYPE>(__byte_perm(a.z, a.w, choice), nans[0]),
                      mk_widen_codes<TYPE>(__byte_perm(b.z, b.w, choice), nans[1])};
    }
}

/* `outputs` are this lane's two. */
template <int TYPE, mk_form FORM, int LIMIT, int N>
MK_DEVICE void multiply_run(const mk_matrices &w, int expert, int2 outputs, places<FORM, LIMIT> at,
                            cursor<places<FORM, LIMIT>::STAGES> &c, int results_parity, int half) {
    constexpr int RESULTS = places<FORM, LIMIT>::STAGES;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    float2 bias = {};
    if (w.bias.data)
        bias = {mk_get_float(&w.bias, expert, outputs.x), mk_get_float(&w.bias, expert, outputs.y)};
    float sums[N / 2] = {}, parts[N / 2] = {};
    uint32_t nans[2] = {};
    mk_scales low = w.scales, high = w.scales;
    if (FORM == MK_AS_CODES) {
        const int64_t bands = (int64_t)expert * ((w.outputs + MK_BLOCK - 1) / MK_BLOCK);
        low.data = mk_scale_address(&w.scales, bands + outputs.x / MK_BLOCK, 0);
        high.data = mk_scale_address(&w.scales, bands + outputs.y / MK_BLOCK, 0);
    }
#pragma unroll 1
    for (unsigned input = 0; input < w.inputs; input += DEPTH, c.advance()) {
        uint4 held[STEPS] = {};
        if constexpr (FORM == MK_AS_CODES) {
            const float scales[] = {mk_get_scale(&low, 0, input / MK_BLOCK),
                                    mk_get_scale(&high, 0, input / MK_BLOCK)};
            mk_await_phase(at.full(c.stage), c.parity);
            decode_stage<TYPE>(at.weights(c.stage, half), held, nans);
            multiply_stage<TYPE, FORM, LIMIT, N>(at, c.stage, half, held, parts);
#pragma unroll
            for (int i = 0; i < N / 2; i++) sums[i] = fmaf(parts[i], scales[i / 2 % 2], sums[i]);
        } else {
            mk_await_phase(at.full(c.stage), c.parity);
            multiply_stage<TYPE, FORM, LIMIT, N>(at, c.stage, half, held, sums);
        }
    }
    if (FORM == MK_AS_CODES)
        bias = {mk_saw_nan(nans[0]) ? NAN : bias.x, mk_saw_nan(nans[1]) ? NAN : bias.y};
    mk_await_phase(at.empty(RESULTS), results_parity ^ 1);
    const uint32_t target =
        at.results(half) + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < N / 2; i += 8) {
        const float *s = sums + i;
        mk_store_transposed(target + 2 * i * LINE,
                            mk_round_pair<TYPE>(s[0] + bias.x, s[1] + bias.x),
                            mk_round_pair<TYPE>(s[2] + bias.y, s[3] + bias.y),
                            mk_round_pair<TYPE>(s[4] + bias.x, s[5] + bias.x),
                            mk_round_pair<TYPE>(s[6] + bias.y, s[7] + bias.y));
    }
    __syncwarp();
    if (lane == 0) mk_arrive(at.full(RESULTS));
}

template <int TYPE, mk_form FORM, int LIMIT>
MK_DEVICE void multiply_runs(const mk_product &p, int blocks, places<FORM, LIMIT> at, int half) {
    cursor<places<FORM, LIMIT>::STAGES> c;
    int results_parity = 0;
    FOR_WORK(work) {
        const int output =
            first_output(p, work.block, half) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
        const int2 outputs = {min(output, p.w.outputs - 1), min(output + 8, p.w.outputs - 1)};
        switch (__shfl_sync(MK_WARP, (work.run.count + 15) / 16, 0)) {
#define CASE(n)                                                                                    \
    case n / 16:                                                                                   \
        if constexpr (n <= LIMIT)                                                                  \
            multiply_run<TYPE, FORM, LIMIT, n>(p.w, work.run.expert, outputs, at, c,               \
                                               results_parity, half);                              \
        break;
            MK_WIDTHS(CASE)
#undef CASE
        }
        results_parity ^= 1;
    }
}

template <int TYPE> using octet = mk_pack<TYPE, 8>;

/* `a` and `b` are gates and ups, or 16 interleaved values, or (for an ungated KIND) `a` alone
 * counts. */
template <int TYPE, int KIND>
MK_DEVICE octet<TYPE> activate_octets(const mk_activation &recipe, const octet<TYPE> &a,
                                      const octet<TYPE> &b) {
    float values[16], y[8];
    mk_unpack(a, values);
    mk_unpack(b, values + 8);
#pragma unroll
    for (int i = 0; i < 8; i++)
        y[i] = mk_activate_pair(KIND, recipe, recipe.interleaved ? values[2 * i] : values[i],
                                recipe.interleaved ? values[2 * i + 1] : values[8 + i]);
    return mk_make_pack<TYPE, 8>(y);
}

template <int TYPE>
MK_DEVICE octet<TYPE> activate_gated(const mk_activation &recipe, const octet<TYPE> &a,
                                     const octet<TYPE> &b) {
    if (recipe.kind == MOEKIT_SWIGLU) return activate_octets<TYPE, MOEKIT_SWIGLU>(recipe, a, b);
    return recipe.kind == MOEKIT_GEGLU ? activate_octets<TYPE, MOEKIT_GEGLU>(recipe, a, b)
                                       : activate_octets<TYPE, MOEKIT_GEGLU_TANH>(recipe, a, b);
}

/* A thread has two of a row's 16 octets. */
template <int TYPE, mk_form FORM, int LIMIT>
MK_DEVICE void finish_runs(const mk_product &p, int blocks, places<FORM, LIMIT> at) {
    constexpr int RESULTS = places<FORM, LIMIT>::STAGES;
    const int piece = threadIdx.x % 8, width = (int)p.target.cols;
    const bool gated = mk_is_gated(p);
    int parity = 0;
    mk_note_lone_rows(p, threadIdx.x - FINISHER, FINISHERS);
    FOR_WORK(work) {
        mk_await_phase(at.full(RESULTS), parity);
#pragma unroll 2
        for (int line = (threadIdx.x - FINISHER) / 8; line < work.run.count;
             line += FINISHERS / 8) {
            const int row = work.run.first + line, gated_col = HALF * work.block + 8 * piece;
            octet<TYPE> two[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int index = gated && p.recipe.interleaved ? 2 * piece + i : piece + 8 * i;
                const int col = first_output(p, work.block, index / 8) + index % 8 * 8;
                two[i] = *(const octet<TYPE> *)__cvta_shared_to_generic(at.results(index / 8) +
                                                                        swizzled(line, index));
                if ((gated ? gated_col : col) >= width) continue;
                if (p.preactivation.data) mk_store(p.preactivation, row, col, two[i]);
                if (!gated)
                    mk_store(p.target, row, col,
                             p.activates
                                 ? activate_octets<TYPE, MOEKIT_RELU2>(p.recipe, two[i], two[i])
                                 : two[i]);
            }
            if (gated && gated_col < width)
                mk_store(p.target, row, gated_col, activate_gated(p.recipe, two[0], two[1]));
        }
        __syncwarp();
        if (threadIdx.x % 32 == 0) mk_arrive(at.empty(RESULTS));
        parity ^= 1;
    }
}

template <int TYPE, mk_form FORM, int LIMIT>
static __global__ void __launch_bounds__(THREADS, LIMIT == SHORT ? 2 : 1)
    multiply(MK_PARAMETER CUtensorMap map, MK_PARAMETER mk_product p, int blocks) {
    extern __shared__ char memory[];
    constexpr int STAGES = places<FORM, LIMIT>::STAGES;
    const places<FORM, LIMIT> at = {((uint32_t)__cvta_generic_to_shared(memory) + 1023) & ~1023U};
    const int role = __shfl_sync(MK_WARP, threadIdx.x, 0);
    if (threadIdx.x <= STAGES) {
        mk_init_barrier(at.full(threadIdx.x), threadIdx.x < STAGES ? GATHERERS + 1 : 8);
        mk_init_barrier(at.empty(threadIdx.x), threadIdx.x < STAGES ? 8 : FINISHERS / 32);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (threadIdx.x == 0) asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    __syncthreads();
    /* The second product starts only once the first has its inputs, so its runs and its weights are
     * ready. It needs the wait for its rows alone. */
    if (p.activates || role != LOADER) mk_start_one_ahead();
    if (role < LOADER) {
        multiply_runs<TYPE, FORM>(p, blocks, at, role / GROUP);
    } else if (role >= FINISHER) {
        finish_runs<TYPE>(p, blocks, at);
    } else if (role >= GATHERER) {
        gather_rows(p, blocks, at);
    } else if (threadIdx.x == LOADER) {
        load_weights<FORM>(p, &map, blocks, at);
    }
}

static PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
    static void *found; /* threads that race here store the same value */
    void *encoder = __atomic_load_n(&found, __ATOMIC_RELAXED);
    if (!encoder) {
#if CUDART_VERSION >= 12050
        cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encoder, 12000,
                                         cudaEnableDefault);
#else
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &encoder, cudaEnableDefault);
#endif
        __atomic_store_n(&found, encoder, __ATOMIC_RELAXED);
    }
    return (PFN_cuTensorMapEncodeTiled_v12000)encoder;
}

bool mk_hopper_takes(const mk_call *call, const mk_product &p) {
    const mk_matrices &w = p.w;
    const int64_t row_stride = w.transposed ? w.input_stride : w.output_stride;
    return mk_device_facts(call).capability == 90 && p.source.type != MK_F32 &&
           !(w.type == MK_E4M3 && (w.transposed || w.scales_transposed)) &&
           ((int64_t)w.data | w.expert_stride | row_stride) % 16 == 0 && row_stride > 0 &&
           w.expert_stride > 0 && (row_stride | w.expert_stride) >> 40 == 0 &&
           mk_fits_packs(p.source, 8) && p.source.rows * p.source.stride >> 36 == 0 &&
           mk_fits_packs(p.target, 8) &&
           (!p.preactivation.data || mk_fits_packs(p.preactivation, 8)) && find_encoder();
}

int mk_hopper_run_limit(int64_t slots, int experts, bool has_codes) {
    return slots <= 20 * experts ? SHORT : has_codes ? LONG_FOR_CODES : LONG;
}

template <int TYPE, mk_form FORM>
static void launch(mk_call *call, const mk_product &p, const CUtensorMap &map, bool is_short) {
    constexpr int LIMIT = FORM == MK_AS_CODES ? LONG_FOR_CODES : LONG;
    const int blocks = (int)(has_halves(p) ? mk_ceil_div(p.target.cols, HALF)
                                           : mk_ceil_div(p.w.outputs, 2 * HALF));
    const size_t bytes = is_short ? places<FORM, SHORT>::BYTES : places<FORM, LIMIT>::BYTES;
    /* Decoding takes long enough that a second block helps. */
    const int most_blocks =
        mk_device_facts(call).multiprocessors * (FORM == MK_AS_CODES && is_short ? 2 : 1);
    mk_launch(call, is_short ? multiply<TYPE, FORM, SHORT> : multiply<TYPE, FORM, LIMIT>,
              {mk_min(p.most_runs * blocks, most_blocks), THREADS, bytes, true}, map, p, blocks);
}

template <int TYPE> static auto launch_for(const mk_matrices &w) {
    return w.type == MK_E4M3 ? launch<TYPE, MK_AS_CODES>
           : w.transposed    ? launch<TYPE, MK_BY_OUTPUTS>
                             : launch<TYPE, MK_BY_INPUTS>;
}

void mk_hopper_multiply(mk_call *call, const mk_product &p, int run_limit) {
    const mk_matrices &w = p.w;
    const cuuint64_t sizes[] = {(cuuint64_t)(w.transposed ? w.outputs : w.inputs),
                                (cuuint64_t)(w.transposed ? w.inputs : w.outputs),
                                (cuuint64_t)w.experts};
    const cuuint64_t strides[] = {(cuuint64_t)(w.transposed ? w.input_stride : w.output_stride),
                                  (cuuint64_t)w.expert_stride};
    const cuuint32_t box[] = {DEPTH, HALF, 1}, every_element[] = {1, 1, 1};
    const bool codes = w.type == MK_E4M3;
    CUtensorMap map;
    const auto encode = [&] {
        return find_encoder()(
            &map, codes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, w.data,
            sizes, strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
            codes ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    };
    CUresult error = encode();
    if (error == CUDA_ERROR_INVALID_CONTEXT) { /* a new thread has none yet */
        const int previous = mk_enter_device(call);
        cudaSetDevice(call->device.index);
        error = encode();
        mk_leave_device(call, previous);
    }
    if (error)
        return mk_fail(call, MOEKIT_ERROR_CUDA, "cuda:%d: describing the weights: driver error %d",
                       call->device.index, error);
    (p.source.type == MK_BF16 ? launch_for<MK_BF16>(w) : launch_for<MK_F16>(w))(call, p, map,
                                                                                run_limit == SHORT);
}
