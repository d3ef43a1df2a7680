/* Weight gradients with mma.sync, for 16-bit rows on any card.
 *
 * A block of four warps has a square of 128, and goes through its expert's rows in stages of 64. A
 * stage is four panels of 64 rows by 64 columns, all read transposed.
 *
 *                   across 0   across 1
 *        down 0      warp 0     warp 1
 *        down 1      warp 2     warp 3
 */
#include "cuda/product/loops.cuh"
#include "cuda/product/sm80/fragments.cuh"
#include "cuda/product/sm80/gradient.cuh"

enum { HALF = MK_SQUARE / 2, PITCH = 2 * HALF, PANEL = MK_DEPTH * PITCH, N = HALF / MK_FRAGMENT };
enum { STAGES = 3, STAGE = 4 * PANEL, FIRST = MK_TABLE_BYTES, LAST = FIRST + (STAGES - 1) * STAGE };
/* The table is a ring of the gathered rows' tokens. */
enum { RING = (STAGES + 1) * MK_DEPTH, SHARED_BYTES = LAST + STAGE };
static_assert(4 * RING <= MK_TABLE_BYTES && (int)SHARED_BYTES <= MK_MOST_SHARED_BYTES);
static_assert(mk_sums_end(MK_SQUARE, MK_SQUARE) <= SHARED_BYTES);

/* An operand is copied by one of these two, as its unit is a whole piece or not. Columns past its
 * end reach only sums that nobody stores. */
MK_DEVICE void copy_pieces(const mk_operand &operand, const mk_group &group, const int (&tokens)[4],
                           uint32_t target, int row, int col) {
    const mk_matrix &m = operand.rows.matrix;
    const int line = row + threadIdx.x / 8, own = col + threadIdx.x % 8 * 8,
              length = operand.unit == MK_PIECE && row < group.count ? operand.length : 0;
    target += mk_swizzle(threadIdx.x * MK_PIECE, PITCH);
#pragma unroll
    for (int pass = 0; pass < 4; pass++) {
        const uint32_t index =
            operand.rows.gathered ? tokens[pass] : group.first + line + 16 * pass;
        const char *source = m.data + 2 * own + (uint64_t)index * (uint32_t)m.stride;
#pragma unroll
        for (int i = 0; i < 2; i++)
            mk_copy_async<MK_PIECE>(own + i * HALF < length, target + i * PANEL + pass * MK_PASS,
                                    source + i * PITCH, 16 * pass < group.count - line);
    }
}

MK_DEVICE void copy_units(const mk_operand &operand, const mk_group &group, uint32_t target,
                          int row, int col) {
    if (!MK_UNLIKELY(operand.unit < MK_PIECE && row < group.count)) return;
#pragma unroll 1
    for (int i = 0; i < 2; i++)
        mk_copy_panel(target + i * PANEL, PANEL, PITCH,
                      mk_operand_panel(operand, group, row, col + i * HALF, 2),
                      operand.rows.gathered ? row % RING : MK_NO_TABLE, operand.unit);
}

MK_DEVICE void load_step(uint4 (&across)[N], uint4 (&down)[N], uint32_t stage, int step) {
    const int warp = threadIdx.x / 32;
    mk_load_fragments<true, PITCH, MK_FRAGMENT>(across, stage + warp % 2 * PANEL,
                                                mk_aim<true, PITCH>(true, 0), step);
    mk_load_fragments<true, PITCH, MK_FRAGMENT>(down, stage + (2 + warp / 2) * PANEL,
                                                mk_aim<true, PITCH>(false, 0), step);
}

/* Lists the first tokens, and starts all stages. */
MK_DEVICE void fill_pipeline(const mk_gradient_tiling &t, const mk_square &s) {
    static_assert(RING == 2 * MK_THREADS);
    const int slots[] = {mk_slot_in_group(t, s.group, threadIdx.x),
                         mk_slot_in_group(t, s.group, MK_THREADS + threadIdx.x)};
#pragma unroll
    for (int i = 0; i < 2; i++)
        *mk_table_entry(i * MK_THREADS + threadIdx.x) = mk_token_of_slot(t.tokens, slots[i]);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < STAGES; i++) {
        const uint32_t stage = FIRST + i * STAGE;
        int tokens[4];
        mk_read_table(i * MK_DEPTH, tokens);
        copy_pieces(t.across, s.group, tokens, stage, i * MK_DEPTH, s.col);
        copy_pieces(t.down, s.group, tokens, stage + 2 * PANEL, i * MK_DEPTH, s.line);
        copy_units(t.across, s.group, stage, i * MK_DEPTH, s.col);
        copy_units(t.down, s.group, stage + 2 * PANEL, i * MK_DEPTH, s.line);
        mk_commit_copies();
    }
}

/* Fragments are loaded a step ahead, so the wait for the next stage comes before this one's last
 * step, and this one is then filled again. */
template <int TYPE>
MK_DEVICE void add_rows(const mk_gradient_tiling &t, const mk_square &s, float4 (&sums)[N][2 * N]) {
    uint4 across[2][N], down[2][N];
    uint32_t stage = FIRST;
    mk_await_copies<STAGES - 1>();
    load_step(across[0], down[0], stage, 0);
#pragma unroll 1
    for (int row = 0; row < s.group.count; row += MK_DEPTH) {
        const int ahead = row + STAGES * MK_DEPTH, listed = ahead + threadIdx.x,
                  slot = threadIdx.x < MK_DEPTH ? mk_slot_in_group(t, s.group, listed) : 0;
#pragma unroll
        for (int step = 0; step < MK_STEPS - 1; step++) {
            if (step == MK_STEPS / 2 && row + MK_DEPTH / 2 >= s.group.count) return;
            load_step(across[~step & 1], down[~step & 1], stage, step + 1);
            mk_multiply_fragments<TYPE>(sums, across[step & 1], down[step & 1]);
        }
        if (threadIdx.x < MK_DEPTH)
            *mk_table_entry((unsigned)listed % RING) = mk_token_of_slot(t.tokens, slot);
        mk_await_copies<STAGES - 2>();
        const uint32_t vacant = stage;
        stage = stage == LAST ? FIRST : stage + STAGE;
        int tokens[4];
        mk_read_table((unsigned)ahead % RING, tokens);
        load_step(across[0], down[0], stage, 0);
        copy_pieces(t.across, s.group, tokens, vacant, ahead, s.col);
        copy_pieces(t.down, s.group, tokens, vacant + 2 * PANEL, ahead, s.line);
        mk_multiply_fragments<TYPE>(sums, across[1], down[1]);
        copy_units(t.across, s.group, vacant, ahead, s.col);
        copy_units(t.down, s.group, vacant + 2 * PANEL, ahead, s.line);
        mk_commit_copies();
    }
}

template <int TYPE>
static __global__ void __launch_bounds__(MK_THREADS, 2)
    sm80_weight_gradient(MK_PARAMETER mk_gradient_tiling t) {
    const mk_square square = mk_start_square(t);
    if (square.group.update == MK_LEAVE) return;
    float4 sums[N][2 * N] = {};
    fill_pipeline(t, square);
    add_rows<TYPE>(t, square, sums);
    __syncthreads();
    const int warp = threadIdx.x / 32;
    mk_store_sums<MK_SQUARE, MK_FRAGMENT>(sums, warp / 2 * HALF, warp % 2 * HALF);
    mk_finish_square<TYPE>(t, square);
}

void mk_sm80_weight_gradient(mk_call *call, const mk_weight_gradient &g) {
    mk_launch_squares(call,
                      g.of_inputs.matrix.type == MK_BF16 ? sm80_weight_gradient<MK_BF16>
                                                         : sm80_weight_gradient<MK_F16>,
                      SHARED_BYTES, g);
}
