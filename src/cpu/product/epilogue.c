/* The three epilogues of core/product.h, a row at a time. */
#include "cpu/product/epilogue.h"
#include "cpu/halves.h"
#include "cpu/product/fetch.h"
#include "cpu/product/groups.h"

#include "math/curves.h"

/* Adds the bias of outputs from `first` on, and rounds. */
MK_INLINE void round_sums(mk_type type, const mk_product *p, const mk_tile *tile, const float *sums,
                          int64_t first, int64_t count, char *target) {
    const mk_matrix bias = p->bias;
    for (int64_t i = bias.data ? 0 : mk_round_pairs(type, sums, count, target); i < count;
         i += MK_LANES) {
        vf sum = vf_load(MK_F32, (const char *)sums, i);
        if (bias.data)
            sum += vf_load_some(bias.type, mk_row(&bias, tile->expert), first + i, count - i);
        vf_store_some(type, target, i, count - i, sum);
    }
}

MK_INLINE void store_row(mk_type type, const mk_product *p, const mk_tile *tile, int64_t row,
                         float *sums, bool streams) {
    for (int64_t i = 0; p->more.data && i < tile->cols; i++) sums[i] += sums[tile->second + i];
    char *target = mk_row(&p->target, row) + tile->first_col * mk_size(type);
    round_sums(type, p, tile, sums, tile->first_col, tile->cols, streams ? tile->state : target);
    if (streams) mk_stream(target, tile->state, tile->cols * mk_size(type));
}

/* Of the rounded row in the tile's state. */
MK_INLINE void activate_halves(mk_type type, int32_t curve, mk_activation recipe,
                               const mk_tile *tile, char *target) {
    const char *rounded = tile->state;
    for (int64_t i = 0, cols = tile->cols, second = tile->second; i < cols; i += MK_LANES) {
        vf gate, up;
        mk_load_halves(type, &recipe, second, rounded, i, cols - i, &gate, &up);
        mk_clamp_halves(&recipe, &gate, &up);
        vf_store_some(type, target, i, cols - i, mk_activate(curve, NULL, &recipe, gate, up));
    }
}

MK_INLINE void activate_row(mk_type type, const mk_product *p, const mk_tile *tile, int64_t row,
                            const float *sums) {
    const mk_activation recipe = p->recipe;
    const int64_t size = mk_size(type), cols = tile->cols, spread = recipe.interleaved ? 2 : 1;
    const int parts = recipe.gated && !recipe.interleaved ? 2 : 1;
    char *rounded = tile->state;
    for (int part = 0; part < parts; part++) {
        const int64_t first = part * p->target.cols + spread * tile->first_col;
        char *place = rounded + part * tile->second * size;
        round_sums(type, p, tile, sums + part * tile->second, first, spread * cols, place);
        if (!p->preactivation.data) continue;
        const int64_t kept = p->kept_rows ? p->kept_rows[p->groups->slots[row]] : row;
        memcpy(mk_row(&p->preactivation, kept) + first * size, place,
               (size_t)(spread * cols * size));
    }
    char *target = mk_row(&p->target, row) + tile->first_col * size;
    if (recipe.curve == MK_SWISH) {
        activate_halves(type, MK_SWISH, recipe, tile, target);
    } else {
        activate_halves(type, recipe.curve, recipe, tile, target);
    }
}

MK_INLINE void differentiate_row(mk_type type, const mk_product *p, const mk_tile *tile,
                                 int64_t row, const float *sums) {
    const mk_activation recipe = p->recipe;
    const int64_t width = p->weights.outputs;
    const float weight = mk_slot_weight(p->groups, &p->slot_weights, row);
    const char *preactivation = mk_row(&p->preactivation, row);
    char *target = mk_row(&p->target, row);
    vf dot = vf_set(0);
    for (int64_t i = 0; i < tile->cols; i += MK_LANES) {
        const int64_t col = tile->first_col + i, count = tile->cols - i;
        vf gate, up;
        mk_load_halves(type, &recipe, width, preactivation, col, count, &gate, &up);
        const vf sum = vf_load_some(MK_F32, (const char *)sums, i, count);
        const mk_activation_grads grads =
            mk_activate_backward(recipe.curve, NULL, &recipe, sum, gate, up, weight);
        mk_store_halves(type, &recipe, width, target, col, count, grads.gate, grads.up);
        if (p->activated.data)
            vf_store_some(type, mk_row(&p->activated, row), col, count, grads.result * weight);
        dot += grads.weight;
        if (p->dots.data && (count <= MK_LANES || (col + MK_LANES) % MK_DOT_COLUMNS == 0)) {
            mk_floats(&p->dots, row)[col / MK_DOT_COLUMNS] = vf_sum_lanes(dot);
            dot = vf_set(0);
        }
    }
}

/* A tile has only a few cache lines of each row, so no processor sees the next coming, and stores
 * would wait for them one by one. Large results go past the cache, and others are fetched ahead. */
MK_INLINE void finish_rows(mk_type type, const mk_product *p, const mk_tile *tile) {
    enum { ROWS_AHEAD = 8 };
    const mk_matrix *target = &p->target;
    const int64_t size = mk_size(type), bytes = tile->cols * size;
    const bool streams = p->epilogue == MK_STORE &&
                         mk_streams_rows(target->rows, target->cols * size) &&
                         ((uintptr_t)target->data | (uintptr_t)target->stride) % 64 == 0;
    int64_t fetched = streams || p->epilogue == MK_DIFFERENTIATE ? tile->rows : 0;
    for (int64_t i = 0; i < tile->rows; i++) {
        for (; fetched < mk_min(i + ROWS_AHEAD, tile->rows); fetched++) {
            for (int64_t at = 0; at < bytes; at += 64)
                mk_prefetch(mk_row(target, tile->first_row + fetched), tile->first_col * size + at);
        }
        float *sums = tile->sums + i * tile->stride;
        switch (p->epilogue) {
        case MK_STORE: store_row(type, p, tile, tile->first_row + i, sums, streams); break;
        case MK_ACTIVATE: activate_row(type, p, tile, tile->first_row + i, sums); break;
        case MK_DIFFERENTIATE: differentiate_row(type, p, tile, tile->first_row + i, sums); break;
        }
    }
    if (streams) mk_stream_fence();
}

static void add_term(const mk_product *p, const mk_tile *tile) {
    const bool has_ups = p->epilogue == MK_ACTIVATE && p->recipe.gated;
    const int64_t spread = has_ups && p->recipe.interleaved ? 2 : 1;
    for (int part = 0; part < (has_ups && spread == 1 ? 2 : 1); part++) MK_SIMD(mk_cpu_add_term)
    (&p->term, tile, tile->sums + part * tile->second,
     part * p->target.cols + spread * tile->first_col, spread * tile->cols);
}

void MK_SIMD(mk_cpu_epilogue)(const mk_product *product, const mk_tile *tile) {
    if (product->term.rows.data) add_term(product, tile);
    MK_BY_FLOAT_TYPE(finish_rows, product->target.type, product, tile);
}
