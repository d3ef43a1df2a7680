/* Finding a piece's rows on the CPU, where offsets have been checked. */
#ifndef MK_CPU_PRODUCT_GROUPS_H
#define MK_CPU_PRODUCT_GROUPS_H

#include "core/product.h"

MK_INLINE const char *mk_source_row(const mk_groups *groups, const mk_rows *source, int64_t row) {
    return mk_row(&source->matrix, source->gathered ? groups->slots[row] / groups->top_k : row);
}

MK_INLINE float mk_slot_weight(const mk_groups *groups, const mk_matrix *weights, int64_t row) {
    if (!weights->data) return 1;
    const int32_t slot = groups->slots[row];
    return mk_get_float(weights, slot / groups->top_k, slot % groups->top_k);
}

#endif
