/* The experts' products with mma.sync, straight from global memory to registers.
 *
 * A dot product does not care in which order its terms come. So a lane takes 16 neighbouring
 * inputs, of the weights and of the rows alike, and feeds them to four instructions as if they were
 * the scattered ones that each expects. A warp has 32 outputs (16 gates and their 16 ups) of a run.
 * A block's warps have different outputs or, if that would leave the GPU short of work, split the
 * inputs. */
#include "cuda/product.cuh"

enum {
    WARPS = 4,
    LANE_INPUTS = 16,
    CHUNK = 4 * LANE_INPUTS,
    MOST_BLOCKS = 1 << 14,
    AHEAD = 2 * MK_BLOCK
};
enum layout { ANY_LAYOUT, PLAIN, CODES };

/* A lane's inputs of one row, in x's type. */
template <int TYPE> using piece = mk_pack<TYPE, LANE_INPUTS>;

template <int TYPE>
MK_DEVICE piece<TYPE> load_elements(mk_type type, const char *row, int64_t stride, int first,
                                    int count) {
    float values[LANE_INPUTS];
#pragma unroll
    for (int i = 0; i < LANE_INPUTS; i++) {
        const char *at = row + (first + i) * stride;
        values[i] = first + i >= count ? 0
                    : type == MK_E4M3  ? mk_from_e4m3(*(const uint8_t *)at)
                                       : mk_load_float(type, at, 0);
    }
    return mk_make_pack<TYPE, LANE_INPUTS>(values);
}

template <int TYPE> MK_DEVICE piece<TYPE> load_piece(const char *row, int first, int count) {
    return first < count ? *(const piece<TYPE> *)(row + first * mk_pack_bytes(TYPE, 1))
                         : piece<TYPE>{};
}

template <int TYPE> MK_DEVICE piece<TYPE> decode(const piece<MK_E4M3> &codes, uint32_t &nans) {
    piece<TYPE> values;
#pragma unroll
    for (int i = 0; i < LANE_INPUTS / 2; i++)
        values.words[i] =
            mk_widen_codes<TYPE>(__byte_perm(codes.words[i / 2], 0, i % 2 ? 0x3020 : 0x1000), nans);
    return values;
}

/* Adds to a lane's sums: outputs lane / 4 (`low`) and 8 more (`high`), of rows 2 * (lane % 4) and
 * one more. Each lane brings the inputs of row lane / 4. */
template <int TYPE>
MK_DEVICE void add_products(float (&sums)[4], const piece<TYPE> &low, const piece<TYPE> &high,
                            const piece<TYPE> &x) {
#define MMA(type)                                                                                  \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                     \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                               \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(low.words[i]), "r"(high.words[i]), "r"(low.words[i + 1]), "r"(high.words[i + 1]),    \
          "r"(x.words[i]), "r"(x.words[i + 1]))
    if constexpr (TYPE != MK_F32) {
#pragma unroll
        for (int i = 0; i < LANE_INPUTS / 2; i += 2) {
            if (TYPE == MK_BF16)
                MMA("bf16");
            else
                MMA("f16");
        }
    } else { /* tensor cores would round float32 */
#pragma unroll 1
        for (int row = 0; row < 8; row++) {
            float dots[2] = {};
#pragma unroll
            for (int i = 0; i < LANE_INPUTS; i++) {
                const float value =
                    mk_from_bits(__shfl_sync(MK_WARP, x.words[i], 4 * row + threadIdx.x % 4));
                dots[0] = fmaf(mk_from_bits(low.words[i]), value, dots[0]);
                dots[1] = fmaf(mk_from_bits(high.words[i]), value, dots[1]);
            }
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float dot = mk_team_sum<4>(dots[i / 2]);
                if (row == 2 * (threadIdx.x % 4) + i % 2) sums[i] += dot;
            }
        }
    }
#undef MMA
}

/* A lane's four outputs: two gates, then their ups; or any four. */
struct lane_outputs {
    int of_matrix[4], of_target[4];
};

MK_DEVICE lane_outputs find_outputs(const mk_product &p, int block) {
    const bool gated = mk_is_gated(p);
    const int width = (int)p.target.cols;
    lane_outputs o;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        o.of_target[i] =
            (gated ? 16 * block + 8 * (i % 2) : 32 * block + 8 * i) + threadIdx.x % 32 / 4;
        const int col = min(o.of_target[i], width - 1);
        o.of_matrix[i] = !gated                 ? col
                         : p.recipe.interleaved ? 2 * col + i / 2
                                                : col + i / 2 * width;
    }
    return o;
}

/* Adds one block of 128 inputs. */
template <int TYPE, layout LAYOUT, int TILES>
MK_DEVICE void add_block(const mk_product &p, const mk_run &run, const lane_outputs &o,
                         const char *const (&rows)[TILES], int start, float (&sums)[TILES][2][4]) {
    constexpr int CHUNKS = MK_BLOCK / CHUNK, STORED = LAYOUT == CODES ? MK_E4M3 : TYPE;
    const mk_matrices &w = p.w;
    const int first = start + threadIdx.x % 4 * LANE_INPUTS;
    piece<STORED> stored[CHUNKS][4];
    float scales[4], parts[TILES][2][4] = {};
    uint32_t nans[4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const char *row = w.data + run.expert * w.expert_stride + o.of_matrix[i] * w.output_stride;
        if (LAYOUT == CODES && start + AHEAD < w.inputs && threadIdx.x % 4 == i)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row + start + AHEAD));
#pragma unroll
        for (int c = 0; c < CHUNKS; c++)
            stored[c][i] = LAYOUT == ANY_LAYOUT
                               ? load_elements<STORED>(w.type, row, w.input_stride,
                                                       first + c * CHUNK, w.inputs)
                               : load_piece<STORED>(row, first + c * CHUNK, w.inputs);
        scales[i] = LAYOUT != PLAIN && w.scales.data
                        ? mk_tile_scale(&w, run.expert, o.of_matrix[i], start)
                        : 1;
    }
#pragma unroll
    for (int c = 0; c < CHUNKS; c++) {
        piece<TYPE> weights[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if constexpr (LAYOUT == CODES)
                weights[i] = decode<TYPE>(stored[c][i], nans[i]);
            else
                weights[i] = stored[c][i];
        }
#pragma unroll
        for (int t = 0; t < TILES; t++) {
            if (t && 8 * t >= run.count) break;
            const piece<TYPE> x =
                LAYOUT == ANY_LAYOUT
                    ? load_elements<TYPE>((mk_type)TYPE, rows[t], mk_size((mk_type)TYPE),
                                          first + c * CHUNK, w.inputs)
                    : load_piece<TYPE>(rows[t], first + c * CHUNK, w.inputs);
            add_products(LAYOUT == PLAIN ? sums[t][0] : parts[t][0], weights[0], weights[1], x);
            add_products(LAYOUT == PLAIN ? sums[t][1] : parts[t][1], weights[2], weights[3], x);
        }
    }
#pragma unroll
    for (int i = 0; LAYOUT != PLAIN && i < 4; i++) {
        if (LAYOUT == CODES && mk_saw_nan(nans[i])) scales[i] = NAN;
#pragma unroll
        for (int j = 0; j < 2 * TILES; j++) {
            float &sum = sums[j / 2][i / 2][i % 2 * 2 + j % 2];
            sum = fmaf(parts[j / 2][i / 2][i % 2 * 2 + j % 2], scales[i], sum);
        }
    }
}

static __device__ __noinline__ void store_row(const mk_product &p, int expert, int row,
                                              lane_outputs o, float4 sums) {
    const mk_type type = p.target.type;
    float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float rounded;
        mk_store_float(type, (char *)&rounded, 0,
                       values[i] +
                           (p.w.bias.data ? mk_get_float(&p.w.bias, expert, o.of_matrix[i]) : 0));
        values[i] = mk_load_float(type, (char *)&rounded, 0);
        if (p.preactivation.data && o.of_target[i] < p.target.cols)
            mk_store_float(type, mk_row(&p.preactivation, row), o.of_matrix[i], values[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (o.of_target[i] >= p.target.cols || (i >= 2 && mk_is_gated(p))) break;
        mk_store_float(type, mk_row(&p.target, row), o.of_target[i],
                       p.activates
                           ? mk_activate_pair(p.recipe.kind, p.recipe, values[i], values[i ^ 2])
                           : values[i]);
    }
}

/* A run has up to TILES tiles of 8 rows. */
template <int TYPE, layout LAYOUT, int TILES, bool SPLIT>
static __global__ void __launch_bounds__(32 * WARPS)
    multiply(MK_PARAMETER mk_product p, int blocks) {
    __shared__ float shares[SPLIT ? WARPS : 1][TILES][8][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    mk_start_one_ahead();
    mk_note_lone_rows(p, threadIdx.x, blockDim.x);
    const unsigned runs = mk_count_runs(p);
    for (unsigned item = blockIdx.x; item < runs * blocks; item += gridDim.x) {
        const mk_work work = mk_work_at(p, item, runs, blocks);
        const mk_run &run = work.run;
        if (!run.count) continue;
        const lane_outputs o = find_outputs(p, SPLIT ? work.block : WARPS * work.block + warp);
        const char *rows[TILES];
#pragma unroll
        for (int t = 0; t < TILES; t++)
            rows[t] = mk_row(&p.source,
                             mk_source_row(p, run.first + min(8 * t + lane / 4, run.count - 1)));
        float sums[TILES][2][4] = {};
#pragma unroll 1
        for (int start = SPLIT ? MK_BLOCK * warp : 0; start < p.w.inputs;
             start += SPLIT ? MK_BLOCK * WARPS : MK_BLOCK)
            add_block<TYPE, LAYOUT>(p, run, o, rows, start, sums);
        if (SPLIT) {
            __syncthreads();
#pragma unroll
            for (int i = 0; i < 8 * TILES; i++)
                shares[warp][i / 8][i % 8][lane] = sums[i / 8][i % 8 / 4][i % 4];
            __syncthreads();
        }
#pragma unroll
        for (int j = 0; j < 2 * TILES; j++) {
            const int t = j / 2, row = 8 * t + 2 * (lane % 4) + j % 2;
            if (row >= run.count || (SPLIT && j % WARPS != warp)) continue;
            float totals[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                totals[i] = SPLIT ? 0 : sums[t][i / 2][i % 2 * 2 + j % 2];
#pragma unroll
                for (int from = 0; SPLIT && from < WARPS; from++)
                    totals[i] += shares[from][t][2 * i + j % 2][lane];
            }
            store_row(p, run.expert, run.first + row, o,
                      {totals[0], totals[1], totals[2], totals[3]});
        }
    }
}

enum { SHORT = 16, LONG = 64, ENOUGH_WARPS = 2000 };

int mk_mma_run_limit(int64_t slots, int experts) {
    return slots <= 2 * SHORT * experts ? SHORT : LONG;
}

using kernel = void (*)(mk_product, int);

template <int TYPE, layout LAYOUT> static kernel by_shape(int limit, bool splits) {
    if constexpr (LAYOUT != ANY_LAYOUT) {
        if (limit == LONG) return multiply<TYPE, LAYOUT, LONG / 8, false>;
        if (splits) return multiply<TYPE, LAYOUT, SHORT / 8, true>;
    }
    constexpr int TILES = (LAYOUT == ANY_LAYOUT ? LONG : SHORT) / 8;
    return multiply<TYPE, LAYOUT, TILES, false>;
}

template <int TYPE> static kernel by_layout(layout given, int limit, bool splits) {
    return (given == PLAIN   ? by_shape<TYPE, PLAIN>
            : given == CODES ? by_shape<TYPE, CODES>
                             : by_shape<TYPE, ANY_LAYOUT>)(limit, splits);
}

void mk_mma_multiply(mk_call *call, const mk_product &p, int run_limit) {
    const mk_matrices &w = p.w;
    const mk_type type = p.source.type;
    const bool whole = type != MK_F32 && !w.transposed && mk_fits_packs(p.source, LANE_INPUTS) &&
                       ((int64_t)w.data | w.expert_stride | w.output_stride) % 16 == 0;
    const layout given = !whole ? ANY_LAYOUT : w.type == MK_E4M3 ? CODES : PLAIN;
    const int64_t warps = mk_ceil_div(p.target.cols, mk_is_gated(p) ? 16 : 32);
    const bool splits = whole && run_limit == SHORT && p.most_runs * warps < ENOUGH_WARPS;
    const int blocks = (int)(splits ? warps : mk_ceil_div(warps, WARPS));
    const kernel chosen =
        type == MK_F32
            ? by_shape<MK_F32, ANY_LAYOUT>(run_limit, splits)
            : (type == MK_BF16 ? by_layout<MK_BF16> : by_layout<MK_F16>)(given, run_limit, splits);
    mk_launch(call, chosen, {mk_min(p.most_runs * blocks, MOST_BLOCKS), 32 * WARPS}, p, blocks);
}
