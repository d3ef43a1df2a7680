/* The experts' products. Inputs are widened to float32 once; weights are read as they lie and
 * widened in registers. A task is a run of one expert's rows times a block of its outputs. */
#include "core/products.h"
#include "cpu/kernels.h"

/* A run of 48 rows stays in L2. The register tile is FEW outputs by SOME rows. */
enum { RUN = 48, OUTPUTS = 96, STEP = 2 * MK_LANES, DEPTH = 16 };
#ifdef MK_BUILD_AVX2
enum { FEW = 3, SOME = 4 };
#else
enum { FEW = 4, SOME = 6 };
#endif
_Static_assert(OUTPUTS % STEP == 0 && OUTPUTS % FEW == 0 && MK_WIDENED_STEP % STEP == 0,
               "whole steps");

typedef struct {
    const mk_ffn_args *args;
    const mk_matrices *w;
    const mk_matrix *source, *target;
    int64_t stride; /* of the widened rows */
    bool gathers;
} product;

typedef struct {
    const mk_matrices *w;
    int32_t expert, first_output, outputs, count;
    const float *rows[RUN];
    vu upper_bits;
    _Alignas(64) float sums[RUN][OUTPUTS];
} task;

/* Bfloat16 widens for free into its even and odd elements, so the inputs are stored that way. */
static bool splits_pairs(const mk_matrices *w) { return w->type == MK_BF16 && !w->transposed; }

MK_INLINE void widen_row(mk_type type, const product *p, int64_t row) {
    const char *source = mk_row(p->source, row);
    for (int64_t col = 0, cols = p->source->cols; col < p->stride; col += STEP) {
        vf pair[2] = {vf_load_some(type, source, col, cols - col),
                      vf_load_some(type, source, col + MK_LANES, cols - col - MK_LANES)};
        if (splits_pairs(p->w)) vf_unzip(pair[0], pair[1], &pair[0], &pair[1]);
        memcpy(p->args->widened + row * p->stride + col, pair, sizeof pair);
    }
}

static void widen_rows(int64_t begin, int64_t end, void *argument) {
    const product *p = argument;
    for (int64_t row = begin; row < end; row++)
        MK_BY_FLOAT_TYPE(widen_row, p->source->type, p, row);
}

/* One of the two vectors of vf_load_pair. The mask is read each time, which leaves its register
 * free. */
MK_INLINE vf load_half(mk_type type, const char *step, int half, const vu *upper_bits) {
    if (type == MK_BF16 && half)
        return vf_from_bits(vf_bits(vf_load(MK_F32, step, 0)) & *upper_bits);
    vf pair[2];
    vf_load_pair(type, step, 0, pair);
    return pair[half];
}

/* The last step of a row is read from a copy, filled up with zeros. */
MK_INLINE const char *short_step(mk_type type, const char *step, int64_t count, char *copy) {
    memset(copy, 0, STEP * sizeof(float));
    return memcpy(copy, step, (size_t)(count * mk_size(type)));
}

MK_INLINE void add_step(mk_type type, int count, const task *t, const char *const *steps,
                        const float *scales, const float *const *rows, int64_t col,
                        vf sums[FEW][SOME]) {
    MK_UNROLL for (int half = 0; half < 2; half++) {
        vf weights[FEW];
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            weights[i] = load_half(type, steps[i], half, &t->upper_bits);
            if (type == MK_E4M3) weights[i] *= scales[i];
        }
        MK_UNROLL for (int r = 0; r < count; r++) {
            vf x = vf_load(MK_F32, (const char *)rows[r], col + half * MK_LANES);
            MK_IN_REGISTER(x);
            MK_UNROLL for (int i = 0; i < FEW; i++) {
                sums[i][r] = vf_fma(weights[i], x, sums[i][r]);
                MK_IN_REGISTER(sums[i][r]);
            }
        }
        /* Loading the weights again is cheaper than holding them. */
        __asm__ volatile("" ::: "memory");
    }
}

/* With inputs contiguous, each sum is a dot product along them. Spare outputs repeat the last. */
MK_INLINE void dot_tile(mk_type type, int count, task *t, int output, int row) {
    const mk_matrices *w = t->w;
    const int32_t inputs = w->inputs;
    const char *weights[FEW], *steps[FEW];
    const float *rows[SOME];
    int32_t outputs[FEW];
    float scales[FEW] = {0};
    vf sums[FEW][SOME];
    MK_UNROLL for (int r = 0; r < count; r++) rows[r] = t->rows[row + r];
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        outputs[i] = t->first_output + (int32_t)mk_min(output + i, t->outputs - 1);
        weights[i] = w->data + t->expert * w->expert_stride + outputs[i] * w->output_stride;
        MK_UNROLL for (int r = 0; r < count; r++) sums[i][r] = vf_set(0);
    }
    const int64_t ahead = row == 0 ? FEW * w->output_stride : 0;
    int64_t col = 0;
    for (; col + STEP <= inputs; col += STEP) {
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            steps[i] = weights[i] + col * mk_size(type);
            __builtin_prefetch((const char *)((uintptr_t)steps[i] + (uintptr_t)ahead), 0, 2);
            if (type == MK_E4M3 && col % MK_BLOCK == 0)
                scales[i] = mk_tile_scale(w, t->expert, outputs[i], (int32_t)col);
        }
        add_step(type, count, t, steps, scales, rows, col, sums);
    }
    if (col < inputs) {
        char copies[FEW][STEP * sizeof(float)];
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            steps[i] = short_step(type, weights[i] + col * mk_size(type), inputs - col, copies[i]);
            if (type == MK_E4M3) scales[i] = mk_tile_scale(w, t->expert, outputs[i], (int32_t)col);
        }
        add_step(type, count, t, steps, scales, rows, col, sums);
    }
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        MK_UNROLL for (int r = 0; r < count; r++) t->sums[row + r][output + i] =
            vf_sum_lanes(sums[i][r]);
    }
}

/* With outputs contiguous, a step of them takes DEPTH inputs at a time, in vf_load_pair's order. */
MK_INLINE void outer_tile(mk_type type, int count, task *t, int output, int row, int32_t first) {
    const mk_matrices *w = t->w;
    const int32_t last = (int32_t)mk_min(first + DEPTH, w->inputs), left = t->outputs - output;
    const char *step = w->data + t->expert * w->expert_stride + first * w->input_stride +
                       (t->first_output + output) * mk_size(type);
    const float scale =
        type == MK_E4M3 ? mk_tile_scale(w, t->expert, t->first_output + output, first) : 1;
    vf sums[SOME][2], pair[2];
    char copy[STEP * sizeof(float)];
    MK_UNROLL for (int r = 0; r < count; r++)
        vf_load_pair(MK_F32, (char *)t->sums[row + r], output, sums[r]);
    for (int32_t input = first; input < last; input++, step += w->input_stride) {
        __builtin_prefetch((const char *)((uintptr_t)step + (uintptr_t)(DEPTH * w->input_stride)),
                           0, 2);
        vf_load_pair(type, left < STEP ? short_step(type, step, left, copy) : step, 0, pair);
        MK_UNROLL for (int r = 0; r < count; r++) {
            const vf x = vf_set(t->rows[row + r][input] * scale);
            sums[r][0] = vf_fma(pair[0], x, sums[r][0]);
            sums[r][1] = vf_fma(pair[1], x, sums[r][1]);
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        if (type == MK_BF16 && last == w->inputs)
            vf_zip(sums[r][0], sums[r][1], &sums[r][0], &sums[r][1]);
        vf_store_pair(MK_F32, (char *)t->sums[row + r], output, sums[r]);
    }
}

/* Covers the run with tiles of SOME rows, then of two and one. */
#define FOR_ROW_TILES(tile, type, t, output, ...)                                                  \
    do {                                                                                           \
        int row = 0;                                                                               \
        for (; row + SOME <= (t)->count; row += SOME)                                              \
            tile(type, SOME, t, output, row, ##__VA_ARGS__);                                       \
        for (; row + 2 <= (t)->count; row += 2) tile(type, 2, t, output, row, ##__VA_ARGS__);      \
        if (row < (t)->count) tile(type, 1, t, output, row, ##__VA_ARGS__);                        \
    } while (0)

MK_INLINE void multiply(mk_type type, task *t) {
    if (!t->w->transposed) {
        for (int output = 0; output < t->outputs; output += FEW)
            FOR_ROW_TILES(dot_tile, type, t, output);
        return;
    }
    memset(t->sums, 0, (size_t)t->count * sizeof *t->sums);
    for (int32_t first = 0; first < t->w->inputs; first += DEPTH) {
        for (int output = 0; output < t->outputs; output += STEP)
            FOR_ROW_TILES(outer_tile, type, t, output, first);
    }
}

static void store_sums(const task *t, const mk_matrix *target, int32_t first_row) {
    const mk_matrix *bias = &t->w->bias;
    for (int row = 0; row < t->count; row++) {
        for (int i = 0; i < t->outputs; i += MK_LANES) {
            vf sum = vf_load(MK_F32, (const char *)t->sums[row], i);
            if (bias->data)
                sum += vf_load_some(bias->type, mk_row(bias, t->expert), t->first_output + i,
                                    t->outputs - i);
            vf_store_some(target->type, mk_row(target, first_row + row), t->first_output + i,
                          t->outputs - i, sum);
        }
    }
}

static void run_tasks(int64_t begin, int64_t end, void *argument) {
    const product *p = argument;
    const mk_plan_args *plan = &p->args->plan;
    const int64_t blocks = mk_ceil_div(p->w->outputs, OUTPUTS);
    task t = {.w = p->w, .upper_bits = (vu)vi_set(~0xffff)};
    for (int64_t index = begin; index < end; index++) {
        const mk_run run = p->args->runs[index / blocks];
        t.expert = run.expert;
        t.count = run.count;
        t.first_output = (int32_t)(index % blocks) * OUTPUTS;
        t.outputs = (int32_t)mk_min(p->w->outputs - t.first_output, OUTPUTS);
        for (int32_t i = 0, row = run.first; i < run.count; i++, row++)
            t.rows[i] = p->args->widened +
                        (p->gathers ? plan->slots[row] / plan->ids.cols : row) * p->stride;
        if (p->w->type == MK_E4M3) {
            multiply(MK_E4M3, &t);
        } else {
            MK_BY_FLOAT_TYPE(multiply, p->w->type, &t);
        }
        store_sums(&t, p->target, run.first);
    }
}

static void run_product(mk_call *call, const mk_ffn_args *args, const mk_matrices *w,
                        const mk_matrix *source, const mk_matrix *target) {
    const product p = {args, w, source, target, mk_widened_length(w->inputs), source == &args->x};
    mk_parallel(call, source->rows, mk_cost_of_bytes(4 * p.stride), widen_rows, &p);
    mk_parallel(call, *args->run_count * mk_ceil_div(w->outputs, OUTPUTS),
                mk_cost_of_bytes(2 * (int64_t)OUTPUTS * w->inputs), run_tasks, &p);
}

void MK_SIMD(mk_cpu_experts)(mk_call *call, const mk_ffn_args *args) {
    const mk_plan_args *plan = &args->plan;
    mk_cpu_plan(call, plan);
    *args->run_count = 0;
    for (int32_t expert = 0; expert < plan->experts; expert++) {
        const int32_t rows = plan->counts[expert], length = mk_run_length(rows, RUN, SOME);
        for (int64_t done = 0; done < rows; done += length)
            args->runs[(*args->run_count)++] =
                (mk_run){expert, plan->offsets[expert] + (int32_t)done,
                         (int32_t)mk_min(rows - done, length), 0};
    }
    mk_activate_args activate = {
        .x = args->preactivation, .y = args->activated, .recipe = args->recipe};
    activate.x.rows = activate.y.rows = plan->offsets[plan->experts];
    for (int64_t row = activate.x.rows; args->keeps_preactivation && row < plan->row_count; row++)
        mk_zero_row(&activate.x, row);
    run_product(call, args, &args->gate_up, &args->x, &activate.x);
    MK_SIMD(mk_cpu_activate)(call, &activate);
    run_product(call, args, &args->down, &activate.y, &args->combine.rows);
}
