#include "cpu/product/gguf/patch.h"

MK_INLINE void decode_patch(mk_format format, mk_walk *walk, mk_code_patch *patch) {
    const int64_t stride = walk->stride, groups = walk->groups,
                  block_groups = mk_traits(format).block_weights / MK_TOKEN_BLOCK;
    const char *first = walk->lines + mk_code_bytes(format, walk->first_group * MK_TOKEN_BLOCK);
    mk_blocks b = {.pace = (int64_t)walk->load_pace};
    for (int v = MK_BAND_VECTORS - 1; v >= 0; v--) {
        MK_OPAQUE(v); /* or the loop would be unrolled */
        b.lines = mk_lane_lines_at(first + v * MK_LANES * stride, stride);
        b.ahead = (int64_t)(walk->fetched - (uintptr_t)first);
        for (int64_t g = 0; g < groups; g += block_groups) {
            b.groups = &patch->groups[v][g];
            mk_decode_block(format, &b);
        }
    }
    walk->fetched = (uintptr_t)b.lines.fours[0] + (uintptr_t)b.ahead;
}

#define FUNCTION(name, decode, ...)                                                                \
    static void decode##_patch(mk_walk *walk, mk_code_patch *patch) {                              \
        decode_patch(name, walk, patch);                                                           \
    }
MK_GGUF_DECODERS(FUNCTION)

#define ENTRY(name, decode, ...) [name] = decode##_patch,
static void (*const DECODE_PATCH[])(mk_walk *, mk_code_patch *) = {MK_GGUF_DECODERS(ENTRY)};

void MK_BYTES(mk_fetch_first_band)(const mk_panel *p) {
    static _Thread_local const char *ends[2];
    const int64_t stride = mk_line_stride(p->weights);
    const char *first = mk_line_of(p->weights, p->expert, p->first_output);
    const bool is_fetched = first == ends[0] || first == ends[1];
    ends[1] = ends[0];
    ends[0] = first + p->outputs * stride;
    if (is_fetched) return;
    for (int64_t at = 0; at < MK_BAND * stride; at += 64) mk_prefetch(first, at);
}

bool MK_BYTES(mk_decode_next)(mk_walk *walk, mk_code_patch *patch) {
    const mk_panel *p = walk->panel;
    if (mk_ends_band(walk)) {
        walk->output += MK_BAND;
        walk->first_group = walk->groups = 0;
        if (walk->output >= p->outputs) return false;
        const int64_t line = p->first_output + walk->output;
        walk->skipped = mk_max(line + MK_BAND - p->weights->outputs, 0);
        walk->lines = mk_line_of(p->weights, p->expert, line - walk->skipped);
    }
    walk->first_group += walk->groups;
    walk->groups = mk_min(walk->all_groups - walk->first_group, MK_PATCH_GROUPS);
    walk->fetched = (uintptr_t)walk->lines +
                    (uintptr_t)mk_bytes_ahead(p->weights, p->first_output + walk->output) +
                    (uintptr_t)walk->first_group / MK_PATCH_GROUPS * walk->patch_pace;
    DECODE_PATCH[p->weights->format](walk, patch);
    return true;
}

void MK_BYTES(mk_multiply_by_patches)(mk_walk walk, void (*add_patch)(mk_walk *, mk_band *)) {
    const mk_panel *p = walk.panel;
    mk_band *b = p->state;
    MK_BYTES(mk_fetch_first_band)(p);
    while (MK_BYTES(mk_decode_next)(&walk, &b->patch)) {
        if (!walk.first_group) memset(b->sums, 0, (size_t)p->rows * sizeof *b->sums);
        add_patch(&walk, b);
        for (int row = 0; mk_ends_band(&walk) && row < p->rows; row++)
            memcpy(mk_sums_row(p, row) + walk.output,
                   (float *)b->sums + row * MK_BAND + walk.skipped, sizeof *b->sums);
    }
}
