/* Staging an adapter's factor. A block moves ACROSS experts or ranks by ALONG of the length. */
#include "cuda/kernels.cuh"
#include "cuda/product/schedule.cuh"
#include "cuda/product/term.cuh"

enum { THREADS = 256, ACROSS = 32, ALONG = 64, OWN = ACROSS * ALONG / THREADS };

struct launch_args {
    mk_groups groups;
    mk_factor from, to;
    bool of_experts;
    int across, squares_across, squares_along;
};

MK_DEVICE bool has_rows(const mk_groups &groups, int expert) {
    if (!groups.lone_rows) return mk_group_of(&groups, expert).count;
    bool is_chosen = false;
    for (int slot = 0; slot < groups.rows; slot++)
        is_chosen |=
            mk_get_int(&groups.lone_ids, slot / groups.top_k, slot % groups.top_k) == expert;
    return is_chosen;
}

static __global__ void __launch_bounds__(THREADS) stage_factor(MK_PARAMETER launch_args a) {
    __shared__ float square[ACROSS][ALONG + 1];
    __shared__ bool is_wanted[ACROSS];
    const int first = blockIdx.x % a.squares_across * ACROSS,
              first_col = blockIdx.x / a.squares_across % a.squares_along * ALONG,
              other = blockIdx.x / a.squares_across / a.squares_along;
    const auto at = [&](const mk_factor &f, int line, int col) {
        return mk_factor_at(&f, a.of_experts ? line : other, a.of_experts ? other : line, col);
    };
    mk_start_one_ahead();
    bool wanted = false;
    if (const int line = first + threadIdx.x; threadIdx.x < ACROSS)
        is_wanted[threadIdx.x] = wanted =
            line < a.across && has_rows(a.groups, a.of_experts ? line : other);
    if (!__syncthreads_or(wanted)) return;

    const bool reads_along = a.from.stride == mk_size(a.from.type);
    const auto place = [&](int i, bool along) {
        const int n = i * THREADS + threadIdx.x;
        return along ? int2{n / ALONG, n % ALONG} : int2{n % ACROSS, n / ACROSS};
    };
    float values[OWN];
    mk_load_factor_values(
        a.from.type,
        [&](int i) {
            const int2 p = place(i, reads_along);
            return at(a.from, min(first + p.x, a.across - 1),
                      min(first_col + p.y, a.from.length - 1));
        },
        values);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        square[place(i, reads_along).x][place(i, reads_along).y] = values[i] * a.from.scale;
    __syncthreads();
    /* Staged lines are whole octets. */
    const int line = threadIdx.x / (ALONG / OWN), col = threadIdx.x % (ALONG / OWN) * OWN;
    if (!is_wanted[line] || first_col + col >= a.to.length) return;
    char *target = at(a.to, first + line, first_col + col);
    const float *own = &square[line][col];
    if (a.to.type == MK_F32) {
        *(mk_pack<MK_F32, OWN> *)target = mk_make_pack<MK_F32, OWN>(own);
    } else if (a.to.type == MK_BF16) {
        *(mk_pack<MK_BF16, OWN> *)target = mk_make_pack<MK_BF16, OWN>(own);
    } else {
        *(mk_pack<MK_F16, OWN> *)target = mk_make_pack<MK_F16, OWN>(own);
    }
}

void mk_cuda_stage_factor(mk_call *call, const mk_staging *s) {
    const bool of_experts = mk_is_staged_across_experts(s);
    const int experts = s->groups->experts, across = of_experts ? experts : s->from.rank;
    const launch_args a = {*s->groups,
                           s->from,
                           s->to,
                           of_experts,
                           across,
                           (int)mk_ceil_div(across, ACROSS),
                           (int)mk_ceil_div(s->from.length, ALONG)};
    const int64_t blocks =
        (int64_t)a.squares_across * a.squares_along * (of_experts ? s->from.rank : experts);
    mk_check_tiles(call, blocks);
    mk_launch(call, stage_factor, {blocks, THREADS}, a);
    /* If settled, a lone kernel or the product for float32 rows would read this too early. */
    if (s->groups->lone_rows || (s->is_projected && s->to.type == MK_F32))
        s->groups->scratch_state = 0;
}

/* A projection reads lines of octets. A term reads any factor, but with neither ranks nor outputs
 * contiguous it takes a whole sector for each value, which only a few rows can afford. */
bool mk_cuda_skips_staging(const mk_staging *s) {
    const mk_factor &f = s->from;
    const int64_t size = mk_size(f.type);
    if (!s->is_projected)
        return f.stride == (int32_t)f.stride && f.rank_stride == (int32_t)f.rank_stride &&
               (f.stride == size || f.rank_stride == size || s->groups->lone_rows ||
                4 * (int64_t)s->groups->rows <= s->groups->experts);
    return s->to.type != MK_F32 && (f.type == MK_F32 || f.type == s->to.type) && f.stride == size &&
           (uint64_t)f.rank_stride <= UINT32_MAX &&
           ((int64_t)f.data | f.rank_stride | f.expert_stride) % 16 == 0;
}
