/* The microkernel for bfloat16 tokens, over the blocks of tiles.h. A block's right operand has
 * pairs of inputs side by side, so it is whichever has its inputs apart, and no weight is
 * transposed:
 *
 *                            left                 right                 sums
 *     inputs contiguous      weights, in place    tokens, packed        [outputs, rows]
 *     outputs contiguous     tokens, packed       weights, two lines    [rows, outputs]
 *
 * Quantised weights are decoded a patch at a time, once for all the rows. */
#include "cpu/product/bf16_operands.h"

_Static_assert(MK_STEP == MK_TILE_DEPTH && MK_STEP == MK_TWO_TILES, "a step is a tile deep");
_Static_assert(MK_LONG_RUN_ROWS % MK_TILE == 0, "a run cut in whole tiles is within the limit");

/* FP8's codes are exact in bfloat16, and a long group's scale costs least on that group's sums. */
static bool scales_sums(const mk_weights *w) {
    return mk_is_e4m3(w->format) && !w->by_outputs && 1 << w->group_shift >= MK_BLOCK;
}

static int parts_of_weight(const mk_weights *w) {
    if (scales_sums(w)) return 1;
    const mk_type scale = w->scales.type;
    const bool is_power = mk_size(scale) == 1 || scale == MK_I32;
    return w->format == MK_FORMAT_INT4 || (mk_is_e4m3(w->format) && !is_power) ? 2 : 1;
}

static bool takes(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights;
    if (product->source.matrix.type != MK_BF16) return false;
    if (!MK_TILES_BEAT_VECTORS && parts_of_weight(w) > 1) return false;
    if (product->batch_invariant) return MK_TILES_BEAT_VECTORS;
    if (product->quantize_tokens && mk_traits(w->format).bits == 4 &&
        rows <= MK_MOST_INTEGER_ROWS * parts_of_weight(w))
        return false;
    return rows >= (w->by_outputs ? MK_LEAST_LEFT_ROWS : MK_LEAST_TILE_ROWS);
}

/* Bytes from one pair of inputs to the next. The shortest runs have no room for whole tiles, whose
 * spare columns then hold what follows. */
MK_INLINE int64_t pairs_stride(int32_t rows) {
    return 4 * (rows < MK_TILE / 2 ? rows : mk_round_up(rows, MK_TILE));
}

static void pack_pairs(int64_t inputs, const char *const *rows, int32_t count, char *packed) {
    const int64_t stride = pairs_stride(count);
    for (int32_t row = 0; row < count; row += MK_TILE) {
        for (int64_t at = 0; at < inputs; at += MK_TILE_DEPTH) {
            vf square[MK_TILE] = {0};
            for (int i = 0; i < mk_min(count - row, MK_TILE); i++) {
                if (at + MK_TILE_DEPTH <= inputs) {
                    square[i] = vf_load(MK_F32, rows[row + i] + 2 * at, 0);
                } else {
                    memcpy(&square[i], rows[row + i] + 2 * at, (size_t)(2 * (inputs - at)));
                }
            }
            vf_transpose(square);
            for (int i = 0; i < MK_TILE; i++)
                vf_store_some(MK_F32, packed + (at / 2 + i) * stride, row, stride / 4 - row,
                              square[i]);
        }
    }
}

static void pack(const mk_weights *w, mk_type type, const char *const *rows, int32_t count,
                 char *packed) {
    (void)type;
    if (!w->by_outputs) {
        pack_pairs(w->inputs, rows, count, packed);
        return;
    }
    const size_t bytes = 2 * (size_t)w->inputs, stride = (size_t)mk_packed_row_bytes(w->inputs) / 2;
    for (int32_t row = 0; row < count; row++, packed += stride) {
        memcpy(packed, rows[row], bytes);
        memset(packed + bytes, 0, stride - bytes);
    }
}

static void add_to_all_rows(mk_block b, int32_t rows, mk_fetcher *fetcher) {
    for (int32_t row = 0; row < rows; row += BAND) {
        mk_block part = b;
        part.sums += row;
        part.right += 4 * row;
        part.cols = mk_min(rows - row, BAND);
        mk_add_block(&part, fetcher);
    }
}

typedef vf turned_sums[BAND][MK_LONG_RUN_ROWS / MK_TILE];

static void store_turned(const mk_panel *p, turned_sums sums, int64_t output, float factor) {
    for (int32_t row = 0; row < p->rows; row += MK_TILE) {
        for (int first = 0; first < BAND; first += MK_TILE) {
            vf square[MK_TILE];
            for (int i = 0; i < MK_TILE; i++) square[i] = sums[first + i][row / MK_TILE];
            vf_transpose(square);
            for (int i = 0; i < mk_min(p->rows - row, MK_TILE); i++)
                vf_store(MK_F32, (char *)mk_sums_row(p, row + i), output + first,
                         square[i] * factor);
        }
    }
}

/* A band of outputs, whose inputs are contiguous. */
typedef struct {
    turned_sums sums, of_group;
    vu decoded[2 * PART];
    mk_line_scales scales[BAND];
    mk_patch with_scales;
    mk_block block;
    mk_fetcher fetcher;
} band;

static void add_decoded(const mk_panel *p, band *b, const vu *left, int64_t first, int64_t depth,
                        turned_sums sums, bool is_fresh) {
    mk_block block = b->block;
    block.sums = (float *)sums;
    block.left = (const char *)left;
    block.left_stride = 2 * DEPTH;
    block.right += first / 2 * block.right_stride;
    block.depth = depth;
    block.is_fresh = is_fresh;
    add_to_all_rows(block, p->rows, &b->fetcher);
}

static void add_scaling_sums(const mk_panel *p, const mk_lines *l, band *b, mk_patch patch) {
    const int64_t step = mk_min(DEPTH, (int64_t)1 << l->group_shift);
    look_up_bytes(l, patch, b->decoded);
    for (int64_t at = 0; at < patch.count; at += step) {
        const int64_t first = patch.first + at,
                      group = mk_groups_at(l->format, l, b->with_scales.first, first).of_half[0];
        add_decoded(p, b, b->decoded + at / MK_STEP, first, mk_min(patch.count - at, step),
                    b->of_group, true);
        for (int64_t i = 0; i < patch.lines; i++) {
            const vf scale = vf_set(b->scales[i].scales[group]);
            for (int32_t v = 0; v * MK_TILE < p->rows; v++)
                b->sums[i][v] = vf_fma(b->of_group[i][v], scale, b->sums[i][v]);
        }
    }
}

static void add_patch(const mk_panel *p, const mk_lines *l, band *b, mk_patch patch, int parts) {
    const bool has_whole_steps = patch.first + patch.count <= l->length;
    const int64_t first = b->with_scales.first;
    if (scales_sums(p->weights)) {
        add_scaling_sums(p, l, b, patch);
        return;
    }
    if (!has_whole_steps || mk_traits(l->format).bits != 4) {
        decode_along_inputs(l, patch, parts, b->decoded);
    } else if (l->format == MK_FORMAT_MXFP4) {
        look_up_nibbles(MK_FORMAT_MXFP4, false, *l, patch, b->scales, first, b->decoded);
    } else if (l->format == MK_FORMAT_NVFP4) {
        look_up_nibbles(MK_FORMAT_NVFP4, false, *l, patch, b->scales, first, b->decoded);
    } else if (l->scales.type == MK_F32) {
        look_up_nibbles(MK_FORMAT_INT4, true, *l, patch, b->scales, first, b->decoded);
    } else {
        look_up_nibbles(MK_FORMAT_INT4, false, *l, patch, b->scales, first, b->decoded);
    }
    for (int part = 0; part < parts; part++)
        add_decoded(p, b, b->decoded + part * PART, patch.first, patch.count, b->sums, false);
}

static void multiply_by_inputs(const mk_panel *p, const mk_lines *l, int parts) {
    const int64_t length = mk_round_up(l->length, MK_STEP),
                  passes = parts * mk_ceil_div(p->rows, BAND),
                  fetches = mk_ceil_div(BAND * mk_code_bytes(l->format, MK_STEP), 64 * passes);
    band b;
    b.fetcher = mk_fetcher_of(BAND * l->stride, length / MK_STEP * passes * fetches);
    for (int64_t output = 0; output < p->outputs; output += BAND) {
        const int64_t first_line = p->first_output + output,
                      lines = mk_min(p->outputs - output, BAND);
        b.block = (mk_block){.sums = (float *)b.sums,
                             .left = mk_codes_at(l->format, l, first_line, 0),
                             .right = p->packed,
                             .sums_stride = sizeof *b.sums,
                             .left_stride = l->stride,
                             .right_stride = pairs_stride(p->rows),
                             .rows = lines,
                             .fetches = fetches};
        for (int32_t v = 0; v * MK_TILE < p->rows; v++) {
            for (int i = 0; i < BAND; i++) b.sums[i][v] = vf_set(0);
        }
        mk_fetch_from(&b.fetcher, l->codes, (first_line + BAND) * l->stride);
        if (l->format == MK_FORMAT_BF16 && lines % MK_TILE == 0) {
            b.block.depth = l->length - l->length % MK_STEP;
            add_to_all_rows(b.block, p->rows, &b.fetcher);
        }
        for (int64_t first = b.block.depth; first < length; first += DEPTH) {
            if (first % MK_LONGEST_PATCH == 0) {
                b.with_scales = (mk_patch){first_line, lines, first, MK_LONGEST_PATCH};
                MK_SIMD(mk_read_scales)(l, &b.with_scales, b.scales);
            }
            add_patch(p, l, &b, (mk_patch){first_line, lines, first, mk_min(length - first, DEPTH)},
                      parts);
        }
        store_turned(p, b.sums, output, scales_sums(p->weights) ? 1 : l->factor);
    }
}

/* Patches are twice as wide here, and so half as deep. The ups begin at any output, so a panel is
 * widened to begin with a whole step. */
static void multiply_by_outputs(const mk_panel *p, const mk_lines *l, int parts) {
    const int64_t inputs = p->weights->inputs, skipped = p->first_output % MK_STEP,
                  count = mk_round_up(skipped + p->outputs, MK_STEP);
    const int64_t first = p->first_output - skipped, bytes = mk_code_bytes(l->format, count),
                  blocks = count / BAND * parts * mk_ceil_div(p->rows, BAND);
    const int64_t unfetched = MK_TILES_BEAT_VECTORS && l->format == MK_FORMAT_BF16 ? 0 : bytes;
    mk_block b = {.fetches = mk_ceil_div(MK_TILE_DEPTH * mk_ceil_div(unfetched + 63, 64), blocks),
                  .sums_stride = p->sums_stride * (int64_t)sizeof(float),
                  .left_stride = mk_packed_row_bytes(inputs) / 2,
                  .right_stride = 4 * WIDTH,
                  .cols = BAND};
    vu decoded[2 * PART];
    for (int32_t row = 0; !inputs && row < p->rows; row++)
        memset(mk_sums_row(p, row), 0, (size_t)count * sizeof(float));
    for (int64_t input = 0; input < inputs; input += DEPTH / 2) {
        mk_fetcher fetcher = mk_fetcher_of_window(mk_codes_at(l->format, l, input, first),
                                                  DEPTH / 2, bytes, l->stride);
        for (int64_t output = 0; output < count; output += WIDTH) {
            const mk_patch patch = {input, mk_min(inputs - input, DEPTH / 2), first + output,
                                    mk_min(count - output, WIDTH)};
            decode_along_outputs(l, patch, parts, decoded, &fetcher);
            b.depth = mk_round_up(patch.lines, MK_TILE_DEPTH);
            for (int32_t row = 0; row < p->rows; row += BAND) {
                b.rows = mk_min(p->rows - row, BAND);
                b.left = p->packed + row * b.left_stride + 2 * input;
                for (int64_t col = 0; col < patch.count; col += BAND) {
                    b.sums = mk_sums_row(p, row) + output + col;
                    for (int part = 0; part < parts; part++) {
                        b.right = (const char *)(decoded + part * PART) + 4 * col;
                        b.is_fresh = !input && !part;
                        mk_add_block(&b, &fetcher);
                    }
                }
            }
        }
    }
    for (int32_t row = 0; row < p->rows; row++)
        MK_SIMD(mk_finish_sums)(l, mk_sums_row(p, row), skipped, p->outputs);
}

static void multiply(const mk_panel *panel) {
    const mk_lines lines = mk_lines_of(panel->weights, panel->expert);
    mk_begin_tiles();
    if (panel->weights->by_outputs) {
        multiply_by_outputs(panel, &lines, parts_of_weight(panel->weights));
    } else {
        multiply_by_inputs(panel, &lines, parts_of_weight(panel->weights));
    }
    mk_end_tiles();
}

const mk_microkernel MK_TILES(mk_bf16) = {
    MK_TILE, MK_LONG_RUN_ROWS, takes, pack, multiply, MK_TILES(mk_sum_outer_products)};
