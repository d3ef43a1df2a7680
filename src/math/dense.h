/* One token's share of the conversions between slots and dense matrices. `lanes` workers share a
 * token, and this one is number `lane`. */
#ifndef MK_MATH_DENSE_H
#define MK_MATH_DENSE_H

#include "math/element.h"
#include "moekit/plan.h"

/* `col` may be what mk_expert gives for an id without an expert. The target then gets "nothing",
 * which is 0 or -1, or the sign of a fault. */
MK_INLINE void mk_copy_cell(const mk_matrix *target, int64_t token, int64_t target_col,
                            const mk_matrix *source, int64_t col) {
    const bool is_fault = col == MK_INVALID_EXPERT;
    if (target->type == MK_I32) {
        const int32_t otherwise = is_fault ? MOEKIT_LOST_ROW : -1;
        mk_ints(target, token)[target_col] = col < 0 ? otherwise : mk_ints(source, token)[col];
    } else {
        const float otherwise = is_fault ? NAN : 0;
        mk_store_float(target->type, mk_row(target, token), target_col,
                       col < 0 ? otherwise : mk_get_float(source, token, col));
    }
}

MK_INLINE void mk_clear_dense(const mk_matrix *m, int64_t token, int lane, int lanes) {
    if (!m->data) return;
    char *row = mk_row(m, token);
    const int64_t bytes = mk_row_bytes(m);
    const uint32_t nothing = m->type == MK_I32 ? ~0U : 0;
    if (((uintptr_t)row | (uintptr_t)bytes) % 4 == 0) {
        for (int i = lane; i < bytes / 4; i += lanes) ((uint32_t *)row)[i] = nothing;
    } else {
        for (int i = lane; i < bytes; i += lanes) row[i] = 0;
    }
}

/* After both matrices are cleared. Slots that share a byte of a bitmap all write the whole byte.
 * True if this worker met an id out of range. */
MK_INLINE bool mk_fill_dense(const mk_matrix *ids, const mk_matrix *values, int32_t experts,
                             const mk_matrix *dense, const mk_matrix *mask, int64_t token, int lane,
                             int lanes) {
    bool fault = false;
    for (int slot = lane; slot < ids->cols; slot += lanes) {
        const int32_t expert = mk_expert(mk_get_int(ids, token, slot), experts);
        fault |= expert == MK_INVALID_EXPERT;
        if (expert < 0) continue;
        int last = slot, bits = 0;
        for (int other = 0; other < ids->cols; other++) {
            const int32_t theirs = mk_expert(mk_get_int(ids, token, other), experts);
            last = theirs == expert ? other : last;
            bits |= theirs >= 0 && theirs / 8 == expert / 8 ? 1 << theirs % 8 : 0;
        }
        if (last != slot) continue;
        if (dense->data) mk_copy_cell(dense, token, expert, values, slot);
        if (mask->type == MK_BOOL) mk_row(mask, token)[expert] = 1;
        if (mask->type == MK_U8) mk_row(mask, token)[expert / 8] = (char)bits;
    }
    return fault;
}

/* Whether an entry of a row map takes a cell of the packed one. */
MK_INLINE bool mk_is_row_or_lost(int32_t row) { return row >= 0 || row == MOEKIT_LOST_ROW; }

/* Writes one cell of a packed row map. */
MK_INLINE void mk_set_packed(const mk_matrix *rows, const mk_matrix *weights,
                             const mk_matrix *row_weights, int64_t token, int cell, int32_t row) {
    if (weights->data) {
        if (row >= row_weights->cols) row = MOEKIT_LOST_ROW;
        mk_floats(weights, token)[cell] = row >= 0 ? mk_get_float(row_weights, 0, row) : 0;
    }
    mk_ints(rows, token)[cell] = row;
}

#endif
