/* The small steps around the products. */
#include <initializer_list>

#include "core/carry.h"
#include "cuda/kernels.cuh"
#include "cuda/product/epilogue.cuh"
#include "cuda/product/schedule.cuh"

enum { THREADS = 256 };

static __global__ void map_ids(MK_PARAMETER mk_map_ids_args args, MK_PARAMETER mk_items items) {
    const mk_item item = mk_item_at(items, mk_thread_index());
    mk_start_one_ahead();
    if (item.row >= args.ids.rows) return;
    const int id = mk_expert(mk_get_int(&args.ids, item.row, item.index), args.map.cols);
    mk_ints(&args.local_ids, item.row)[item.index] =
        id < 0 ? id : mk_expert(mk_get_int(&args.map, 0, id), args.experts);
}

void mk_cuda_map_ids(mk_call *call, const mk_map_ids_args *args) {
    const mk_items items = mk_make_items(args->ids.rows, args->ids.cols);
    if (items.count) mk_launch(call, map_ids, mk_cover(items.count), *args, items);
}

/* A thread reads one octet of a token, and writes it to all the token's rows in the piece. */
template <int TYPE, bool WHOLE>
static __global__ void gather(MK_PARAMETER mk_gather_args args, unsigned first_row,
                              MK_PARAMETER mk_items items) {
    constexpr int BATCH = 8;
    const mk_item item = mk_item_at(items, mk_thread_index());
    const int token = (int)item.row, col = (int)item.index * 8, top_k = (int)args.plan_rows.cols;
    mk_start_one_ahead();
    if (item.row >= args.tokens.rows) return;
    const mk_octet<TYPE> octet = mk_load_octet<TYPE, WHOLE>(args.tokens, token, col);
    for (int first = 0; first < top_k; first += BATCH) {
        unsigned rows[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            rows[i] =
                first + i < top_k ? mk_ints(&args.plan_rows, token)[first + i] - first_row : ~0U;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (rows[i] >= args.target.rows) continue;
            if (WHOLE) {
                __stcs((uint4 *)mk_pack_at<TYPE, 8>(args.target, rows[i], col),
                       *(const uint4 *)&octet);
                continue;
            }
            float values[8];
            mk_unpack(octet, values);
#pragma unroll
            for (float &value : values)
                value *= mk_get_weight(&args.slot_weights, token, first + i);
            mk_store_octet<false>(args.target, rows[i], col, mk_make_pack<TYPE, 8>(values));
        }
    }
}

void mk_cuda_gather(mk_call *call, const mk_gather_args *args) {
    const mk_type type = args->tokens.type;
    const bool copies_bits = !args->slot_weights.data && type != MK_F32 &&
                             mk_fits_packs(args->tokens, 8) && mk_fits_packs(args->target, 8);
    const mk_items items = mk_pack_items(args->tokens.rows, args->tokens.cols, 8, false);
    if (items.count)
        mk_launch(call,
                  copies_bits       ? gather<MK_BF16, true>
                  : type == MK_BF16 ? gather<MK_BF16, false>
                  : type == MK_F16  ? gather<MK_F16, false>
                                    : gather<MK_F32, false>,
                  mk_cover(items.count, 512), *args, (unsigned)args->groups->first_row, items);
}

/* For the whole block. */
MK_DEVICE bool are_in_order(const mk_matrix &offsets) {
    bool falls = false;
#pragma unroll 4
    for (int i = threadIdx.x; i < offsets.cols; i += THREADS)
        falls |= mk_get_int(&offsets, 0, i) < (i ? mk_get_int(&offsets, 0, i - 1) : 0);
    return !__syncthreads_or(falls);
}

/* A block has every gridDim.x-th line. */
MK_DEVICE void fill_with_nan(const mk_matrices &stack) {
    const mk_matrix &first = stack.first;
#pragma unroll 1
    for (int64_t i = blockIdx.x; first.data && i < stack.count * first.rows; i += gridDim.x) {
        char *line = mk_row(&first, i % first.rows) + i / first.rows * stack.stride;
#pragma unroll 1
        for (int64_t col = threadIdx.x; col < first.cols; col += THREADS)
            mk_store_float(first.type, line, col, NAN);
    }
}

static __global__ void clear_unused(MK_PARAMETER mk_clear_args args) {
    const mk_matrix &m = args.target;
    mk_start_one_ahead();
    const int64_t begin = mk_clamp(mk_get_int(&args.offsets, 0, 0), 0, m.rows),
                  end =
                      mk_clamp(mk_get_int(&args.offsets, 0, args.offsets.cols - 1), begin, m.rows),
                  bytes = mk_row_bytes(&m);
    if (MK_UNLIKELY(!are_in_order(args.offsets))) {
        fill_with_nan({m, 1, 0});
        for (const mk_weights &gradient : args.gradients) fill_with_nan(mk_as_stored(gradient));
        for (const mk_matrix &gradient : args.bias_gradients) fill_with_nan({gradient, 1, 0});
        return;
    }
    const bool whole = ((int64_t)m.data | m.stride | bytes) % 16 == 0;
    for (int64_t i = blockIdx.x; m.data && i < m.rows - (end - begin); i += gridDim.x) {
        char *row = mk_row(&m, i < begin ? i : i + end - begin);
        for (int at = 16 * threadIdx.x; whole && at < bytes; at += 16 * THREADS)
            *(int4 *)(row + at) = {};
        for (int at = 2 * threadIdx.x; !whole && at < bytes; at += 2 * THREADS)
            *(int16_t *)(row + at) = 0;
    }
}

void mk_cuda_clear_unused(mk_call *call, const mk_clear_args *args) {
    const int64_t most = 2 * mk_device_facts(call).multiprocessors;
    mk_launch(call, clear_unused,
              {args->target.data ? mk_clamp(args->target.rows, 1, most) : most, THREADS}, *args);
}

/* A block has SIDE_BY_SIDE packs of one expert's columns, and deals the rows out to its other
 * threads. */
enum { SIDE_BY_SIDE = 8, SHARES = THREADS / SIDE_BY_SIDE };

template <int TYPE>
static __global__ void sum_rows(MK_PARAMETER mk_bias_gradient_args args,
                                MK_PARAMETER mk_groups groups, mk_token_finder tokens, int blocks) {
    constexpr int N = mk_pack_length(TYPE), COLUMNS = SIDE_BY_SIDE * N;
    __shared__ float shares[SHARES][COLUMNS + 1];
    const int expert = blockIdx.x / blocks, first = blockIdx.x % blocks * COLUMNS,
              share = threadIdx.x / SIDE_BY_SIDE, within = threadIdx.x % SIDE_BY_SIDE * N;
    mk_start_one_ahead();
    const mk_group group = mk_group_of(&groups, expert);
    if (group.update == MK_LEAVE) return;
    float sums[N] = {};
#pragma unroll 4
    for (int i = share; i < group.count; i += SHARES) {
        const int row = group.first + i;
        mk_add_pack<false>(sums,
                           mk_load<TYPE, N>(args.source.matrix,
                                            mk_source_row(tokens, args.source, row), first + within,
                                            first + within < args.gradient.cols),
                           1, mk_weight_of_row(tokens, args.slot_weights, row), true);
    }
#pragma unroll
    for (int i = 0; i < N; i++) shares[share][within + i] = sums[i];
    __syncthreads();
    if (threadIdx.x >= COLUMNS || first + threadIdx.x >= args.gradient.cols) return;
    float *target = mk_floats(&args.gradient, expert) + first + threadIdx.x,
          total = group.update == MK_ADD ? *target : 0;
    for (int i = 0; i < SHARES; i++) total += shares[i][threadIdx.x];
    *target = total;
}

void mk_cuda_bias_gradient(mk_call *call, const mk_bias_gradient_args *args) {
    const mk_type type = args->source.matrix.type;
    const bool fits = mk_fits_packs(args->source.matrix, mk_pack_length(type));
    const int blocks = (int)mk_ceil_div(args->gradient.cols,
                                        SIDE_BY_SIDE * mk_pack_length(fits ? type : MK_GENERAL));
    mk_launch(call, MK_BY_PACK_TYPE(fits, type, sum_rows),
              {(int64_t)blocks * args->groups->experts, THREADS}, *args, *args->groups,
              mk_make_token_finder(args->groups), blocks);
}

/* This lane's share of tokens[token] . other[row]. */
template <int TYPE, int TEAM>
MK_DEVICE float share_of_dot(const mk_matrix &tokens, int token, const mk_matrix &other, int row) {
    constexpr int N = mk_pack_length(TYPE);
    float dot = 0;
#pragma unroll 4
    for (int col = threadIdx.x % TEAM * N; other.data && col < tokens.cols; col += TEAM * N) {
        float a[N], b[N];
        mk_unpack(mk_load<TYPE, N>(tokens, token, col), a);
        mk_unpack(mk_load<TYPE, N>(other, row, col), b);
#pragma unroll
        for (int i = 0; i < N; i++) dot = fmaf(a[i], b[i], dot);
    }
    return dot;
}

enum { SLOT_TEAM = 8 };

/* A team of lanes has one slot. */
template <int TYPE>
static __global__ void sum_slots(MK_PARAMETER mk_slot_gradient_args args, int first_row, int rows,
                                 MK_PARAMETER mk_items slots) {
    const mk_item at = mk_item_at(slots, mk_thread_index() / SLOT_TEAM);
    const int token = (int)at.row, lane = threadIdx.x % SLOT_TEAM;
    mk_start_one_ahead();
    const bool live = at.row < args.gradient.rows;
    const int planned = live ? mk_ints(&args.plan_rows, token)[at.index] : -1,
              row = (int)((unsigned)planned - first_row);
    const bool here = (unsigned)row < (unsigned)rows;
    float sum = mk_rowless_gradient(planned);
    if (here) {
        for (int part = lane; args.dots.data && part < args.dots.cols; part += SLOT_TEAM)
            sum += mk_floats(&args.dots, row)[part];
        sum += share_of_dot<TYPE, SLOT_TEAM>(args.tokens, token, args.by_row, row);
        if (args.by_expert.data)
            sum += share_of_dot<TYPE, SLOT_TEAM>(args.tokens, token, args.by_expert,
                                                 (int)mk_get_int(&args.ids, token, at.index));
    }
    sum = mk_team_sum<SLOT_TEAM>(sum);
    if (live && lane == 0 && (here || (planned < 0 && first_row == 0)))
        mk_floats(&args.gradient, token)[at.index] = sum;
}

void mk_cuda_slot_gradient(mk_call *call, const mk_slot_gradient_args *args) {
    const mk_type type = args->tokens.type;
    bool fits = true;
    for (const mk_matrix *m : {&args->tokens, &args->by_row, &args->by_expert})
        fits &= !m->data || (m->type == type && mk_fits_packs(*m, mk_pack_length(type)));
    const mk_items slots = mk_make_items(args->gradient.rows, args->gradient.cols);
    if (slots.count)
        mk_launch(call, MK_BY_PACK_TYPE(fits, type, sum_slots), mk_cover(slots.count * SLOT_TEAM),
                  *args, args->groups->first_row, args->groups->rows, slots);
}
