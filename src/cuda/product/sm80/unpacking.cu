/* The grouped product with mma.sync, for 16-bit rows and any packed weights at any address,
 * whichever way their lines run. It is the product of floats, but that each stage's two halves, 64
 * lines of 64 weights, are decoded from where they lie. */
#include "cuda/product/formats/strips.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/values.cuh"

using shape = mk_tile_shape<false>;
static_assert(shape::HALF == MK_WARP_WEIGHTS && shape::HALF == MK_THREADS / 32 * MK_WARP_LINES);

/* Out of line, so that the main loops share one copy. */
template <int TYPE>
static __device__ __noinline__ void unpack_half(const mk_weights &w, int expert, int output,
                                                int input, uint32_t half) {
    const int line = threadIdx.x / 32 * MK_WARP_LINES;
    uint4 fragments[MK_WARP_STRIPS];
    mk_with_format(w.format, [&](auto format) {
        mk_decode_in_place<TYPE, format.value>(w, expert, (w.by_outputs ? input : output) + line,
                                               w.by_outputs ? output : input, fragments);
    });
    const uint32_t own =
        half + mk_swizzle((line + threadIdx.x % 32 / MK_QUAD) * MK_ROW_PITCH, MK_ROW_PITCH) +
        threadIdx.x % MK_QUAD * 4;
#pragma unroll
    for (int i = 0; i < MK_WARP_STRIPS; i++) {
        const uint32_t words[] = {fragments[i].x, fragments[i].y, fragments[i].z, fragments[i].w};
#pragma unroll
        for (int j = 0; j < 4; j++)
            *mk_shared_at<uint32_t>((own ^ (2 * i + j / 2) * MK_PIECE) + j % 2 * 8 * MK_ROW_PITCH) =
                words[j];
    }
}

template <int TYPE, bool TRANSPOSED> struct stages : mk_stages<false, 16, TRANSPOSED> {
    static constexpr bool UNPACKS = true;

    MK_DEVICE void unpack(const mk_product &p, const mk_tile &tile, uint32_t stage,
                          bool of_more_inputs, int input) {
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const mk_column first =
                mk_column_in_tile(p, tile, shape::HALF, of_more_inputs, half * shape::HALF);
            unpack_half<TYPE>(*first.weights, tile.expert, first.output, input,
                              stage + half * stages::HALF_BYTES);
        }
    }
};

template <int TYPE>
static __global__ void __launch_bounds__(MK_THREADS, shape::BLOCKS)
    sm80_unpacking_product(MK_PARAMETER mk_product p, MK_PARAMETER mk_tiling t) {
    const mk_tile tile = mk_start_tile(p, t, shape::HALF);
    if (!tile.count) return;
    p.weights.by_outputs ? mk_multiply_values<TYPE, stages<TYPE, true>>(p, t, tile)
                         : mk_multiply_values<TYPE, stages<TYPE, false>>(p, t, tile);
    mk_finish_tile<TYPE, 2 * shape::HALF>(p, t, tile);
}

/* Ups must begin with a pair of strips, and a sum can have but one global scale. */
bool mk_sm80_unpacking_takes(const mk_product &p) {
    if (p.more.data)
        return p.epilogue == MK_ACTIVATE || !(p.weights.global_scales || p.more.global_scales);
    return !p.weights.by_outputs || !mk_ups_lie_apart(p) || p.target.cols % (2 * MK_STRIP) == 0;
}

void mk_sm80_unpacking_product(mk_call *call, const mk_product &p) {
    const mk_tiling t =
        mk_make_tiling(call, p, shape::HALF, MK_DEPTH, shape::ROWS, shape::RUN_STEP);
    mk_launch(call,
              p.source.matrix.type == MK_BF16 ? sm80_unpacking_product<MK_BF16>
                                              : sm80_unpacking_product<MK_F16>,
              {t.schedule.most_runs * t.blocks, MK_THREADS, shape::BYTES, shape::BYTES}, p, t);
}
