/* Weight gradients for float32 rows, with plain multiply-adds.
 *
 * A block has a square of 128, and goes through its expert's rows in stages of 32, of which one is
 * copied while the other is used. Its threads form a grid of 16 x 8, each place being 4 x 4 sums,
 * which repeats twice across the square and four times down. */
#include "cuda/product/float32/grid.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/gradient.cuh"

enum { DEPTH = 32, PITCH = 4 * MK_SQUARE, PANEL = DEPTH * PITCH, STAGE = 2 * PANEL };
enum { ACROSS = 16, DOWN = MK_THREADS / ACROSS };
enum { M = MK_SQUARE / (4 * ACROSS), N = MK_SQUARE / (4 * DOWN) };
enum { SHARED_BYTES = mk_sums_end(MK_SQUARE, MK_SQUARE) };
static_assert(MK_TABLE_BYTES + 2 * STAGE <= SHARED_BYTES);

MK_DEVICE uint32_t stage_of(int row) { return MK_TABLE_BYTES + row / DEPTH % 2 * STAGE; }

MK_DEVICE void copy_operand(const mk_operand &operand, const mk_group &group, uint32_t target,
                            int row, int col) {
    mk_copy_panel(target, min(group.count - row, DEPTH) * PITCH, PITCH,
                  mk_operand_panel(operand, group, row, col, 4),
                  operand.rows.gathered ? row % MK_THREADS : MK_NO_TABLE, operand.unit);
}

/* The table lists gathered rows' tokens for four stages at a time. */
MK_DEVICE void copy_stage(const mk_gradient_tiling &t, const mk_square &s, int row) {
    if (row % MK_THREADS == 0) {
        *mk_table_entry(threadIdx.x) =
            mk_token_of_slot(t.tokens, mk_slot_in_group(t, s.group, row + threadIdx.x));
        __syncthreads();
    }
    copy_operand(t.across, s.group, stage_of(row), row, s.col);
    copy_operand(t.down, s.group, stage_of(row) + PANEL, row, s.line);
    mk_commit_copies();
}

MK_DEVICE void add_stage(uint32_t stage, int rows, float4 (&sums)[4 * N][M]) {
    const int2 place = mk_place_in_grid<ACROSS>();
#pragma unroll 4
    for (int row = 0; row < rows; row++) {
        const float4 *across = mk_shared_at<float4>(stage + row * PITCH) + place.x,
                     *down = mk_shared_at<float4>(stage + PANEL + row * PITCH) + place.y;
#pragma unroll
        for (int j = 0; j < N; j++) {
            const float4 quad = down[j * DOWN];
            const float factors[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
            for (int i = 0; i < 4 * M; i++) {
                const float4 x = across[i % M * ACROSS];
                const float factor = factors[i / M];
                float4 &sum = sums[4 * j + i / M][i % M];
                sum = {fmaf(x.x, factor, sum.x), fmaf(x.y, factor, sum.y), fmaf(x.z, factor, sum.z),
                       fmaf(x.w, factor, sum.w)};
            }
        }
    }
}

static __global__ void __launch_bounds__(MK_THREADS, 2)
    float32_weight_gradient(MK_PARAMETER mk_gradient_tiling t) {
    const mk_square square = mk_start_square(t);
    if (square.group.update == MK_LEAVE) return;
    const int count = square.group.count;
    float4 sums[4 * N][M] = {};
#pragma unroll 1
    for (int row = -DEPTH; row < count; row += DEPTH) {
        if (row + DEPTH < count) copy_stage(t, square, row + DEPTH);
        if (row >= 0) add_stage(stage_of(row), min(count - row, DEPTH), sums);
        mk_await_copies<0>();
    }
    const int2 place = mk_place_in_grid<ACROSS>();
#pragma unroll
    for (int j = 0; j < 4 * N; j++) {
#pragma unroll
        for (int i = 0; i < M; i++)
            *(float4 *)mk_sum_at<MK_SQUARE>(4 * (place.y + j / 4 * DOWN) + j % 4,
                                            4 * (place.x + i * ACROSS)) = sums[j][i];
    }
    mk_finish_square<MK_F32>(t, square);
}

void mk_float32_weight_gradient(mk_call *call, const mk_weight_gradient &g) {
    mk_launch_squares(call, float32_weight_gradient, SHARED_BYTES, g);
}
