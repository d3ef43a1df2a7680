/* The microkernel for plain fused multiply-adds. Rows are packed as float32; weights are widened in
 * registers. With inputs contiguous, a register tile is FEW outputs by SOME rows, each a vector of
 * partial sums along the inputs. With outputs contiguous, it is a STEP of outputs by SOME rows. */
#include "cpu/product/microkernel.h"

enum { STEP = 2 * MK_LANES, DEPTH = 16 };
#ifdef MK_BUILD_AVX2
enum { FEW = 3, SOME = 4 };
#else
enum { FEW = 4, SOME = 6 };
#endif
_Static_assert(MK_PANEL_STEP % STEP == 0 && 32 % STEP == 0,
               "sums and packed rows hold whole steps");
_Static_assert(MK_RUN_ROWS % SOME == 0, "a run cut in whole steps is no longer than the limit");

/* Bfloat16 widens for free into its even and odd elements, so the inputs are stored that way. */
MK_INLINE void pack_row(mk_type type, const mk_weights *w, const char *row, char *packed) {
    const bool splits_pairs = w->format == MK_FORMAT_BF16 && !w->by_outputs;
    for (int64_t col = 0, cols = w->inputs; col < cols; col += STEP) {
        vf pair[2] = {vf_load_some(type, row, col, cols - col),
                      vf_load_some(type, row, col + MK_LANES, cols - col - MK_LANES)};
        if (splits_pairs) vf_unzip(pair[0], pair[1], &pair[0], &pair[1]);
        vf_store_pair(MK_F32, packed, col, pair);
    }
}

static void pack(const mk_weights *w, mk_type type, const char *const *rows, int32_t count,
                 char *packed) {
    for (int32_t row = 0; row < count; row++)
        MK_BY_FLOAT_TYPE(pack_row, type, w, rows[row],
                         packed + row * mk_packed_row_bytes(w->inputs));
}

typedef struct {
    mk_panel panel;
    const char *matrix; /* the expert's */
    int64_t packed_stride;
    vu upper_bits;
} task;

MK_INLINE const float *packed_row(const task *t, int row) {
    return (const float *)(t->panel.packed + row * t->packed_stride);
}

MK_INLINE float *sums_row(const task *t, int row) {
    return t->panel.sums + row * t->panel.sums_stride;
}

MK_INLINE void prefetch(const char *address, int64_t ahead) {
    __builtin_prefetch((const char *)((uintptr_t)address + (uintptr_t)ahead), 0, 2);
}

/* One of the two vectors of vf_load_pair. The mask is read each time, which leaves its register
 * free. */
MK_INLINE vf load_half(mk_type code, const char *step, int half, const vu *upper_bits) {
    if (code == MK_BF16 && half)
        return vf_from_bits(vf_bits(vf_load(MK_F32, step, 0)) & *upper_bits);
    vf pair[2];
    vf_load_pair(code, step, 0, pair);
    return pair[half];
}

/* The last step of a row is read from a copy, filled up with zeros. */
typedef char step_copy[STEP * sizeof(float)];

MK_INLINE const char *short_step(mk_type code, const char *step, int64_t count, step_copy copy) {
    memset(copy, 0, sizeof(step_copy));
    return memcpy(copy, step, (size_t)(count * mk_size(code)));
}

MK_INLINE void add_step(mk_format format, int count, const task *t, const char *const *steps,
                        const float *scales, const float *const *rows, int64_t col,
                        vf sums[FEW][SOME]) {
    const mk_format_traits traits = mk_traits(format);
    MK_UNROLL for (int half = 0; half < 2; half++) {
        vf weights[FEW];
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            weights[i] = load_half(traits.code, steps[i], half, &t->upper_bits);
            if (traits.scale_types) weights[i] *= scales[i];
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

/* Spare outputs repeat the last. */
MK_INLINE void dot_tile(mk_format format, int count, const task *t, int output, int row) {
    const mk_format_traits traits = mk_traits(format);
    const mk_weights *w = t->panel.weights;
    const int32_t inputs = w->inputs, expert = t->panel.expert, first = t->panel.first_output;
    const char *weights[FEW], *steps[FEW];
    const float *rows[SOME];
    int32_t outputs[FEW];
    float scales[FEW] = {0};
    vf sums[FEW][SOME];
    MK_UNROLL for (int r = 0; r < count; r++) rows[r] = packed_row(t, row + r);
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        outputs[i] = (int32_t)mk_min(output + i, t->panel.outputs - 1);
        weights[i] = t->matrix + (first + outputs[i]) * w->output_stride;
        MK_UNROLL for (int r = 0; r < count; r++) sums[i][r] = vf_set(0);
    }
    const int64_t ahead = row == 0 ? FEW * w->output_stride : 0;
    int64_t col = 0;
    for (; col + STEP <= inputs; col += STEP) {
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            steps[i] = weights[i] + col * mk_size(traits.code);
            prefetch(steps[i], ahead);
            if (traits.scale_types && col % traits.block_length == 0)
                scales[i] = mk_weight_scale(format, w, expert, first + outputs[i], (int32_t)col);
        }
        add_step(format, count, t, steps, scales, rows, col, sums);
    }
    if (col < inputs) {
        step_copy copies[FEW];
        MK_UNROLL for (int i = 0; i < FEW; i++) {
            steps[i] = short_step(traits.code, weights[i] + col * mk_size(traits.code),
                                  inputs - col, copies[i]);
            scales[i] = mk_weight_scale(format, w, expert, first + outputs[i], (int32_t)col);
        }
        add_step(format, count, t, steps, scales, rows, col, sums);
    }
    MK_UNROLL for (int i = 0; i < FEW; i++) {
        MK_UNROLL for (int r = 0; r < count; r++) sums_row(t, row + r)[outputs[i]] =
            vf_sum_lanes(sums[i][r]);
    }
}

/* The ups begin at any output, so a step may lie in two blocks. */
MK_INLINE void scales_of_step(mk_format format, const task *t, int output, int32_t input,
                              vf scales[2]) {
    const mk_panel *p = &t->panel;
    const int32_t first = p->first_output + output,
                  last = (int32_t)mk_min(first + STEP, p->weights->outputs) - 1,
                  block = mk_traits(format).block_lines;
    const float early = mk_weight_scale(format, p->weights, p->expert, first, input);
    scales[0] = scales[1] = vf_set(early);
    if (first / block == last / block) return;
    const float late = mk_weight_scale(format, p->weights, p->expert, last, input);
    for (int i = block - first % block; i < STEP; i++) ((float *)scales)[i] = late;
}

/* A step of outputs by up to DEPTH inputs. */
typedef struct {
    const char *first_step;
    int64_t stride, first_input, depth;
    vf scales[2];
} patch;

/* The sums stay in vf_load_pair's order until the last input. */
MK_INLINE void outer_tile(mk_format format, int count, const task *t, int output, int row,
                          const patch *p) {
    const mk_format_traits traits = mk_traits(format);
    const char *step = p->first_step;
    const float *rows[SOME];
    vf sums[SOME][2], pair[2];
    MK_UNROLL for (int r = 0; r < count; r++) {
        rows[r] = packed_row(t, row + r) + p->first_input;
        vf_load_pair(MK_F32, (char *)sums_row(t, row + r), output, sums[r]);
    }
    for (int64_t input = 0; input < p->depth; input++, step += p->stride) {
        prefetch(step, DEPTH * p->stride);
        vf_load_pair(traits.code, step, 0, pair);
        if (traits.scale_types) {
            pair[0] *= p->scales[0];
            pair[1] *= p->scales[1];
        }
        MK_UNROLL for (int r = 0; r < count; r++) {
            const vf x = vf_set(rows[r][input]);
            sums[r][0] = vf_fma(pair[0], x, sums[r][0]);
            sums[r][1] = vf_fma(pair[1], x, sums[r][1]);
        }
    }
    MK_UNROLL for (int r = 0; r < count; r++) {
        if (traits.code == MK_BF16 && p->first_input + p->depth == t->panel.weights->inputs)
            vf_zip(sums[r][0], sums[r][1], &sums[r][0], &sums[r][1]);
        vf_store_pair(MK_F32, (char *)sums_row(t, row + r), output, sums[r]);
    }
}

/* Covers the run with tiles of SOME rows, then of two and one. All add in the same order. */
#define FOR_ROW_TILES(tile, format, t, output, ...)                                                \
    do {                                                                                           \
        const int rows = (t)->panel.rows;                                                          \
        int row = 0;                                                                               \
        for (; row + SOME <= rows; row += SOME) tile(format, SOME, t, output, row, ##__VA_ARGS__); \
        for (; row + 2 <= rows; row += 2) tile(format, 2, t, output, row, ##__VA_ARGS__);          \
        if (row < rows) tile(format, 1, t, output, row, ##__VA_ARGS__);                            \
    } while (0)

MK_INLINE void multiply_by_inputs(mk_format format, const task *t) {
    for (int output = 0; output < t->panel.outputs; output += FEW)
        FOR_ROW_TILES(dot_tile, format, t, output);
}

MK_INLINE void multiply_by_outputs(mk_format format, const task *t) {
    const mk_format_traits traits = mk_traits(format);
    const mk_weights *w = t->panel.weights;
    const int32_t outputs = t->panel.outputs;
    step_copy copies[DEPTH];
    for (int row = 0; row < t->panel.rows; row++)
        memset(sums_row(t, row), 0, (size_t)mk_round_up(outputs, STEP) * sizeof(float));
    for (int32_t first = 0; first < w->inputs; first += DEPTH) {
        for (int output = 0; output < outputs; output += STEP) {
            patch p = {.first_step = t->matrix + first * w->input_stride +
                                     (t->panel.first_output + output) * mk_size(traits.code),
                       .stride = w->input_stride,
                       .first_input = first,
                       .depth = mk_min(w->inputs - first, DEPTH)};
            if (traits.scale_types) scales_of_step(format, t, output, first, p.scales);
            if (outputs - output < STEP) {
                for (int64_t i = 0; i < p.depth; i++)
                    short_step(traits.code, p.first_step + i * p.stride, outputs - output,
                               copies[i]);
                p.first_step = (const char *)copies;
                p.stride = sizeof *copies;
            }
            FOR_ROW_TILES(outer_tile, format, t, output, &p);
        }
    }
}

static void multiply_by_elements(const task *t) {
    const mk_panel *p = &t->panel;
    const mk_weights *w = p->weights;
    for (int output = 0; output < p->outputs; output++) {
        for (int row = 0; row < p->rows; row++) sums_row(t, row)[output] = 0;
        for (int32_t input = 0; input < w->inputs; input++) {
            const float weight =
                mk_weight_at(w->format, w, p->expert, p->first_output + output, input);
            for (int row = 0; row < p->rows; row++)
                sums_row(t, row)[output] += weight * packed_row(t, row)[input];
        }
    }
}

static void multiply(const mk_panel *panel) {
    const mk_weights *w = panel->weights;
    const task t = {*panel, w->data + panel->expert * w->expert_stride,
                    mk_packed_row_bytes(w->inputs), (vu)vi_set(~0xffff)};
    if (mk_has_groups(w->format)) multiply_by_elements(&t);
#define MULTIPLY_IN(name, ...)                                                                     \
    if (w->format == (name) && !mk_has_groups(name))                                               \
        w->by_outputs ? multiply_by_outputs(name, &t) : multiply_by_inputs(name, &t);
    MK_FORMATS(MULTIPLY_IN)
}

const mk_microkernel MK_SIMD(mk_fma_microkernel) = {SOME, pack, multiply};
