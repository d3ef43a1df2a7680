/* A band of outputs goes through all the inputs a patch at a time, while the next is fetched. */
#ifndef MK_CPU_PRODUCT_GGUF_PATCH_H
#define MK_CPU_PRODUCT_GGUF_PATCH_H

#include "cpu/product/gguf/decoders.h"
#include "cpu/product/microkernel.h"

enum { MK_BAND_VECTORS = 2, MK_BAND = MK_BAND_VECTORS * MK_LANES };
_Static_assert(MK_PANEL_STEP % MK_BAND == 0, "a panel has room for whole bands");

typedef struct {
    mk_code_group groups[MK_BAND_VECTORS][MK_PATCH_GROUPS];
} mk_code_patch;

/* Where a panel's product is. The matrix's last band ends with the matrix, so its first `skipped`
 * lines may be the band before's. */
typedef struct {
    const mk_panel *panel;
    const char *lines;
    int64_t stride, output, skipped;
    int64_t first_group, groups, all_groups;    /* of the patch, and of a line */
    uintptr_t fetched;                          /* by the first stream */
    uintptr_t patch_pace, load_pace, step_pace; /* bytes of each stream */
} mk_walk;

MK_INLINE bool mk_has_gguf_decoders(const mk_product *p) {
    return MK_GGUF[p->weights.format].loads && !p->weights.by_outputs &&
           (!p->more.data || MK_GGUF[p->more.format].loads) && p->weights.outputs >= MK_BAND &&
           p->weights.inputs;
}

/* From a line to what is fetched beside it. Past the matrix lies an expert that may have no rows,
 * so there the fetches go to lines that were read already. */
MK_INLINE int64_t mk_bytes_ahead(const mk_weights *w, int64_t line) {
    return (line + MK_BAND < w->outputs ? MK_BAND : -MK_BAND) * mk_line_stride(w);
}

/* The product calls mk_fetch_band `steps` times for each group, and that takes `share` sixteenths
 * of the time. The decoder fetches the rest. */
MK_INLINE mk_walk mk_begin_walk(const mk_panel *p, int64_t steps, int64_t share) {
    const mk_weights *w = p->weights;
    const int64_t stride = mk_line_stride(w),
                  bytes = MK_STREAM_LINES * mk_code_bytes(w->format, MK_LONGEST_BLOCK),
                  step_pace = mk_min(bytes * share / (16 * MK_PATCH_GROUPS * steps), 64);
    const int64_t loads =
        MK_GGUF[w->format].loads * MK_LONGEST_BLOCK / mk_traits(w->format).block_weights;
    return (mk_walk){.panel = p,
                     .stride = stride,
                     .output = -MK_BAND,
                     .all_groups = w->inputs / MK_TOKEN_BLOCK,
                     .first_group = w->inputs / MK_TOKEN_BLOCK,
                     .patch_pace = (uintptr_t)bytes,
                     .load_pace =
                         (uintptr_t)mk_ceil_div(bytes - step_pace * steps * MK_PATCH_GROUPS, loads),
                     .step_pace = (uintptr_t)step_pace};
}

MK_INLINE bool mk_ends_band(const mk_walk *walk) {
    return walk->first_group + walk->groups == walk->all_groups;
}

/* Moves on to the next patch and decodes it. After the last it gives false, and no groups. */
bool MK_BYTES(mk_decode_next)(mk_walk *walk, mk_code_patch *patch);

/* For products on vectors. The last row of sums is only read, where lines were skipped. */
enum { MK_BAND_ROWS = 64 };
typedef vf mk_row_sums[MK_BAND_VECTORS];
typedef struct {
    mk_code_patch patch;
    mk_row_sums sums[MK_BAND_ROWS + 1];
} mk_band;
MK_FITS_STATE(mk_band);

/* A whole panel, by a function that adds the walk's patch to the band's sums. */
void MK_BYTES(mk_multiply_by_patches)(mk_walk walk, void (*add_patch)(mk_walk *, mk_band *));

/* Unless one of this thread's last two panels, a gate's and an up's, ended where this one begins.
 * Reading a band that was not fetched takes three times as long. */
void MK_BYTES(mk_fetch_first_band)(const mk_panel *p);

void MK_BYTES(mk_multiply_row)(const mk_panel *p);

/* Whose starts a token's group has for this panel. */
MK_INLINE int mk_matrix_of(const mk_panel *p) { return p->weights == &p->product->more; }

MK_INLINE void mk_fetch_band(uintptr_t *fetched, uintptr_t pace, int64_t stride) {
    uintptr_t address = *fetched;
    for (int i = 0; i < MK_BAND; i += MK_STREAM_LINES) {
        MK_OPAQUE(address);
        mk_prefetch((const char *)address, 0);
        address += (uintptr_t)(MK_STREAM_LINES * stride);
    }
    *fetched += pace;
}

#endif
