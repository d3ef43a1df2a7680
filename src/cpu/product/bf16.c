/* The microkernel for bfloat16 tokens, over the blocks of tiles.h. A block's right operand has
 * pairs of inputs side by side, so it is whichever has its inputs apart, and no weight is
 * transposed:
 *
 *                            left                 right                 sums
 *     inputs contiguous      weights, in place    tokens, packed        [outputs, rows]
 *     outputs contiguous     tokens, packed       weights, two lines    [rows, outputs]
 *
 * Quantised weights are decoded a patch at a time, once for all the rows. One with more bits than
 * bfloat16 has is the sum of two, which is exact to 16 bits, and costs two products. */
#include "cpu/product/decode.h"
#include "cpu/product/tiles.h"

enum { DEPTH = 256, BAND = MK_TWO_TILES, WIDTH = 2 * BAND, STAGED_LINES = 8 };
enum { MOST_INTEGER_ROWS = 16 }; /* for which integer products cost less than decoding does */
_Static_assert(MK_STEP == MK_TILE_DEPTH && MK_STEP == MK_TWO_TILES, "a step is a tile deep");
_Static_assert(MK_RUN_ROWS % MK_TILE == 0, "a run cut in whole tiles is within the limit");

static int parts_of_weight(const mk_weights *w) {
    const mk_type scale = w->scales.type;
    const bool is_power = mk_size(scale) == 1 || scale == MK_I32;
    return w->format == MK_FORMAT_INT4 || (mk_is_e4m3(w->format) && !is_power) ? 2 : 1;
}

static bool takes(const mk_product *product, int32_t rows) {
    const mk_weights *w = &product->weights;
    if (product->source.matrix.type != MK_BF16) return false;
    if (!MK_TILES_BEAT_VECTORS && parts_of_weight(w) > 1) return false;
    if (product->batch_invariant) return MK_TILES_BEAT_VECTORS;
    if (product->quantize_tokens && mk_traits(w->format).bits == 4 && rows <= MOST_INTEGER_ROWS)
        return false;
    return rows >= MK_LEAST_TILE_ROWS;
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

/* Two weights in each lane, and in the second part what bfloat16 leaves of them. */
MK_INLINE void store_pairs(int parts, vf first, vf second, vu *target, int64_t part_stride) {
    const uint32_t half = parts == 2 ? 0x8000 : 0;
    const vu high[2] = {(vf_bits(first) + half) & 0xffff0000,
                        (vf_bits(second) + half) & 0xffff0000};
    *target = high[0] >> 16 | high[1];
    if (parts == 1) return;
    /* Rounding may have carried a NaN into a zero, but then the rest is NaN. */
    const vf rest[2] = {first - vf_from_bits(high[0]), second - vf_from_bits(high[1])};
    vf_store_pair(MK_BF16, (char *)(target + part_stride), 0, rest);
}

enum { PART = BAND * DEPTH / MK_TILE_DEPTH }; /* vectors in a band of DEPTH inputs */

/* As left operands. Lines past the patch are left as they are. */
static void decode_along_inputs(const mk_lines *l, mk_patch p, int parts, vu *target) {
    vf staged[STAGED_LINES][DEPTH / MK_LANES];
    for (int64_t done = 0; done < p.lines; done += STAGED_LINES) {
        const int64_t lines = mk_min(p.lines - done, STAGED_LINES);
        MK_SIMD(mk_decode)
        (l, (mk_patch){p.first_line + done, lines, p.first, p.count}, staged[0], DEPTH / MK_LANES);
        for (int64_t i = 0; i < lines; i++) {
            for (int64_t step = 0; step < p.count / MK_STEP; step++)
                store_pairs(parts, staged[i][2 * step], staged[i][2 * step + 1],
                            target + (done + i) * (DEPTH / MK_STEP) + step, PART);
        }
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

typedef vf turned_sums[BAND][MK_RUN_ROWS / MK_TILE];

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

static void multiply_by_inputs(const mk_panel *p, const mk_lines *l, int parts) {
    const int64_t length = mk_round_up(l->length, MK_STEP), right_stride = pairs_stride(p->rows),
                  passes = parts * mk_ceil_div(p->rows, BAND),
                  fetches = mk_ceil_div(BAND * mk_code_bytes(l->format, MK_STEP), 64 * passes);
    mk_fetcher fetcher = mk_fetcher_of(BAND * l->stride, length / MK_STEP * passes * fetches);
    vu decoded[2 * PART];
    turned_sums sums;
    for (int64_t output = 0; output < p->outputs; output += BAND) {
        const int64_t first_line = p->first_output + output,
                      lines = mk_min(p->outputs - output, BAND);
        mk_block b = {.sums = (float *)sums,
                      .left = mk_codes_at(l->format, l, first_line, 0),
                      .right = p->packed,
                      .sums_stride = sizeof *sums,
                      .left_stride = l->stride,
                      .right_stride = right_stride,
                      .rows = lines,
                      .fetches = fetches};
        memset(sums, 0, sizeof sums);
        mk_fetch_from(&fetcher, l->codes, (first_line + BAND) * l->stride);
        if (l->format == MK_FORMAT_BF16 && lines % MK_TILE == 0) {
            b.depth = l->length - l->length % MK_STEP;
            add_to_all_rows(b, p->rows, &fetcher);
        }
        for (int64_t first = b.depth; first < length; first += DEPTH) {
            b.depth = mk_min(length - first, DEPTH);
            b.left_stride = 2 * DEPTH;
            b.right = p->packed + first / 2 * right_stride;
            decode_along_inputs(l, (mk_patch){first_line, lines, first, b.depth}, parts, decoded);
            for (int part = 0; part < parts; part++) {
                b.left = (const char *)(decoded + part * PART);
                add_to_all_rows(b, p->rows, &fetcher);
            }
        }
        store_turned(p, sums, output, l->factor);
    }
}

/* As right operands of WIDTH columns, in a step's order, filled up with lines of zeros. */
static void decode_along_outputs(const mk_lines *l, mk_patch p, int parts, vu *target) {
    enum { VECTORS = WIDTH / MK_LANES };
    vf staged[STAGED_LINES][VECTORS];
    const int64_t bytes = mk_code_bytes(l->format, p.count);
    for (int64_t done = 0; done < mk_round_up(p.lines, MK_TILE_DEPTH); done += STAGED_LINES) {
        const int64_t lines = mk_min(p.lines - done, STAGED_LINES);
        if (lines < STAGED_LINES) memset(staged, 0, sizeof staged);
        for (int64_t i = 0; i < lines; i++) {
            const char *codes = mk_codes_at(l->format, l, p.first_line + done + i, p.first);
            for (int64_t at = 0; at < bytes + 63; at += 64)
                mk_prefetch(codes, DEPTH / 2 * l->stride + mk_min(at, bytes - 1));
        }
        MK_SIMD(mk_decode)
        (l, (mk_patch){p.first_line + done, lines, p.first, p.count}, staged[0], VECTORS);
        for (int i = 0; i < STAGED_LINES; i += 2) {
            for (int64_t v = 0; v < p.count / MK_LANES; v++)
                store_pairs(parts, staged[i][v], staged[i + 1][v],
                            target + (done + i) / 2 * VECTORS + v, PART);
        }
    }
}

/* Patches are twice as wide here, and so half as deep. The ups begin at any output, so a panel is
 * widened to begin with a whole step. */
static void multiply_by_outputs(const mk_panel *p, const mk_lines *l, int parts) {
    const int64_t inputs = p->weights->inputs, skipped = p->first_output % MK_STEP,
                  count = mk_round_up(skipped + p->outputs, MK_STEP);
    mk_block b = {.sums_stride = p->sums_stride * (int64_t)sizeof(float),
                  .left_stride = mk_packed_row_bytes(inputs) / 2,
                  .right_stride = 4 * WIDTH,
                  .cols = BAND};
    vu decoded[2 * PART];
    for (int32_t row = 0; row < p->rows; row++)
        memset(mk_sums_row(p, row), 0, (size_t)count * sizeof(float));
    for (int64_t input = 0; input < inputs; input += DEPTH / 2) {
        for (int64_t output = 0; output < count; output += WIDTH) {
            const mk_patch patch = {input, mk_min(inputs - input, DEPTH / 2),
                                    p->first_output - skipped + output,
                                    mk_min(count - output, WIDTH)};
            decode_along_outputs(l, patch, parts, decoded);
            b.depth = mk_round_up(patch.lines, MK_TILE_DEPTH);
            for (int32_t row = 0; row < p->rows; row += BAND) {
                b.rows = mk_min(p->rows - row, BAND);
                b.left = p->packed + row * b.left_stride + 2 * input;
                for (int64_t col = 0; col < patch.count; col += BAND) {
                    b.sums = mk_sums_row(p, row) + output + col;
                    for (int part = 0; part < parts; part++) {
                        b.right = (const char *)(decoded + part * PART) + 4 * col;
                        mk_add_block(&b, &(mk_fetcher){0});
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

const mk_microkernel MK_TILES(mk_bf16) = {MK_TILE, takes, pack, multiply,
                                          MK_TILES(mk_sum_outer_products)};
