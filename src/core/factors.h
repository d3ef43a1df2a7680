/* The steps that bring an adapter's factors to a product's low-rank term. */
#ifndef MK_CORE_FACTORS_H
#define MK_CORE_FACTORS_H

#include "core/product.h"

/* to = from times its scale, rounded, for the experts that have rows in the piece. */
struct mk_staging {
    mk_groups *groups;
    mk_factor from, to; /* the latter has the rows' type, and contiguous, aligned lines */
    bool is_projected;  /* else it is a term's */
};

/* target[r] = the source's row r times its expert's factor, which is rounded as by staging. The
 * target becomes a term's rows, whose bits do not depend on the other rows. */
struct mk_projection {
    mk_groups *groups;
    mk_rows source;
    mk_factor factor;
    mk_matrix target;
    /* Optional: a gradient of this factor over the same source, to be summed in the same pass. That
     * has float32 `parts` to work in: for each row, whole steps of ranks for each MK_SLAB inputs.
     */
    const mk_weight_gradient *alongside;
    mk_matrix parts;
};

enum { MK_SLAB = 512 };

MK_INLINE char *mk_factor_at(const mk_factor *f, int64_t expert, int64_t rank, int64_t index) {
    return f->data + expert * f->expert_stride + rank * f->rank_stride + index * f->stride;
}

/* Staging moves squares, of which one side runs along a factor's length. The other runs along its
 * ranks or, where those are the closer neighbours, its experts. PEFT stores B that way. */
MK_INLINE bool mk_is_staged_across_experts(const mk_staging *s) {
    return s->groups->experts > 1 && s->from.expert_stride == mk_size(s->from.type);
}

#endif
