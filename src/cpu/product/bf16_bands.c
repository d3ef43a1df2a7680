/* bf16.c's product for weights whose inputs are contiguous. A band of 32 outputs goes through all
 * the inputs, while the next band is fetched. Bfloat16 is multiplied in place, and codes in
 * patches:
 *
 *     tiles           patch 0 x all rows    patch 1 x all rows    ...
 *     vector units    decode patch 1        decode patch 2        ...    the next band's first */
#include "cpu/product/bf16_operands.h"

typedef vf transposed_sums[BAND][MK_LONG_RUN_ROWS / MK_TILE];

static void store_transposed(const mk_panel *p, transposed_sums sums, int64_t output,
                             float factor) {
    const int64_t stride = p->sums_stride;
    for (int32_t row = 0; row < p->rows; row += MK_TILE) {
        for (int first = 0; first < BAND; first += MK_TILE) {
            char *target = (char *)(mk_sums_row(p, row) + output + first);
            vf square[MK_TILE];
            MK_UNROLL for (int i = 0; i < MK_TILE; i++) square[i] =
                sums[first + i][row / MK_TILE] * factor;
            vf_transpose(square);
            MK_UNROLL for (int i = 0; i < MK_TILE; i++)
                vf_store(MK_F32, target, i * stride, square[i]);
        }
    }
}

/* A block's sums over one group of FP8, which are yet to be scaled and added to the band's. */
typedef struct {
    vf sums[BAND][2];
    float scales[BAND];
    int64_t first_row, rows, lines;
} group_sums;

/* A band of outputs, whose inputs are contiguous. The patches take turns. */
typedef struct {
    vu patches[2][PATCH];
    transposed_sums sums;
    group_sums of_groups[2], *unscaled;
    float group_scales[2][DEPTH / MK_BLOCK][BAND];
    mk_line_scales scales[BAND];
    int64_t scales_first;
    const mk_lines *l;
    int parts, turn;
    bool scales_sums;
    mk_patch next; /* the one to be multiplied next */
    int64_t decoded_lines;
    mk_fetcher of_codes, of_scales;
} band;
MK_FITS_STATE(band);

MK_INLINE void fetch_band_after(band *b, int64_t line) {
    mk_fetch_from(&b->of_codes, b->l->codes, (line + BAND) * b->l->stride);
}

static void begin_patch(const mk_panel *p, band *b, int64_t output, int64_t first) {
    const mk_lines *l = b->l;
    const int64_t line = p->first_output + output, lines = mk_min(p->outputs - output, BAND),
                  count = mk_min(mk_round_up(l->length, MK_STEP) - first, DEPTH / b->parts);
    b->next = (mk_patch){line, lines, first, count};
    b->decoded_lines = 0;
    b->turn ^= 1;
    if (!first) {
        if (MK_TILES_BEAT_VECTORS) fetch_band_after(b, line);
        mk_fetch_from(&b->of_scales, l->scales.data, (line + BAND) * l->scales.row_stride);
    }
    if (first % MK_LONGEST_PATCH == 0) {
        b->scales_first = first;
        MK_SIMD(mk_read_scales)(l, &(mk_patch){line, lines, first, MK_LONGEST_PATCH}, b->scales);
    }
    for (int64_t at = 0; b->scales_sums && at < count; at += MK_BLOCK) {
        const int64_t group =
            mk_groups_at(MK_FORMAT_FP8_GROUPS, l, b->scales_first, first + at).of_half[0];
        for (int64_t i = 0; i < lines; i++)
            b->group_scales[b->turn][at / MK_BLOCK][i] = b->scales[i].scales[group];
    }
}

/* Decodes the lines that were not decoded early. */
static void finish_patch(band *b) {
    const mk_lines *l = b->l;
    const int64_t done = b->decoded_lines;
    const mk_patch rest = {b->next.first_line + done, b->next.lines - done, b->next.first,
                           b->next.count};
    vu *target = patch_of_turn(b->patches, b->turn) + done * LINE;
    if (MK_TILES_BEAT_VECTORS && l->format != MK_FORMAT_BF16)
        mk_fetch_some(&b->of_codes, mk_ceil_div(rest.lines * mk_bytes_in(l, rest.count), 64));
    for (int64_t i = 0; i < rest.lines; i += MK_STREAMS) mk_fetch_next(&b->of_scales);
#define LOOK_UP(name, rounds)                                                                      \
    look_up_nibbles(                                                                               \
        (code_kind){name, 1 << mk_group_shift(name, l) < MK_STEP, l->zero_points, rounds}, l,      \
        rest, b->scales + done, b->scales_first, target)
#define LOOK_UP_AS(name, ...)                                                                      \
    if (l->format == (name))                                                                       \
        parts_of_kind((code_kind){.format = (name)}) == 2 && l->scales.type == MK_F32              \
            ? LOOK_UP(name, true)                                                                  \
            : LOOK_UP(name, false);
    if (b->scales_sums) {
        look_up_bytes(l, rest, target);
    } else if (l->to_bf16 == MK_FROM_NIBBLES) {
        MK_NIBBLE_DECODERS(LOOK_UP_AS)
    } else {
        decode_along_inputs(l, rest, b->parts, target);
    }
}

/* The decoding of the next patch that is done between this one's half steps, a line at a time.
 * It is copied out of the band so as to stay in registers. */
typedef struct {
    const char *codes;
    const mk_line_scales *scales;
    vu *target;
    int64_t stride, group, shift;
    int64_t lines, passes, owed; /* a line is due when the last is positive */
    uintptr_t fetched;
} early_lines;

MK_INLINE void decode_early(code_kind kind, early_lines *e, band *b) {
    const int steps = LINE / parts_of_kind(kind),
              bytes = (int)mk_bytes_of_codes(kind.format, steps * MK_STEP);
    for (e->owed += BAND / (2 * LINE); e->lines && e->owed > 0; e->owed -= e->passes) {
        const int64_t stream = --e->lines & (MK_STREAMS - 1);
        MK_UNROLL for (int at = 0; at < bytes; at += 64)
            mk_prefetch((const char *)e->fetched, stream * (BAND / MK_STREAMS) * e->stride + at);
        MK_UNROLL for (int step = 0; step < steps; step++) {
            const char *codes = e->codes + mk_bytes_of_codes(kind.format, step * MK_STEP);
            if (MK_DECODER[kind.format].nibbles) {
                look_up_step(kind, codes, e->scales, e->group + (step * MK_STEP >> e->shift),
                             e->target + step);
            } else if (step % 2 == 0) {
                vu_from_e4m3_in_order(vu_load_bytes(codes), e->target + step);
            }
        }
        e->codes += e->stride, e->scales++, e->target += LINE;
        if (stream) continue;
        mk_fetch_next(&b->of_scales);
        e->fetched += (uintptr_t)bytes;
    }
}

MK_INLINE early_lines early_lines_of(code_kind kind, band *b, int32_t rows) {
    const mk_lines *l = b->l;
    const int64_t first = b->next.first, shift = mk_group_shift(kind.format, l);
    const bool is_whole = first + DEPTH / parts_of_kind(kind) <= l->length;
    if (kind.format == MK_FORMAT_BF16 || !is_whole) return (early_lines){0};
    _Static_assert(BAND % (2 * LINE) == 0, "one block's half steps share the lines evenly");
    return (early_lines){.codes = mk_codes_at(kind.format, l, b->next.first_line, first),
                         .scales = b->scales,
                         .target = b->patches[b->turn],
                         .stride = l->stride,
                         .group = (first >> shift) - (b->scales_first >> shift),
                         .shift = shift,
                         .lines = b->next.lines & -MK_STREAMS,
                         .passes = mk_ceil_div(rows, BAND),
                         .fetched = b->of_codes.next};
}

/* A block behind the tiles, so as not to wait for them. */
static void scale_sums(band *b) {
    group_sums *g = b->unscaled;
    const int64_t lines = g->lines, at = g->first_row / MK_TILE;
    const bool is_wide = g->rows > MK_TILE;
    g->lines = 0;
    for (int64_t i = 0; i < lines; i++) {
        const vf scale = vf_set(g->scales[i]);
        vf *sums = &b->sums[i][at];
        sums[0] = vf_fma(g->sums[i][0], scale, sums[0]);
        if (is_wide) sums[1] = vf_fma(g->sums[i][1], scale, sums[1]);
    }
}

/* Multiplies the patch that is ready by all the rows, and begins the next. `kind` is what to decode
 * early: bfloat16 for nothing, or FP8 to scale the sums. */
MK_INLINE void add_patch(code_kind kind, const mk_panel *p, band *b, int64_t output,
                         int64_t fetches) {
    const bool scales_sums = kind.format == MK_FORMAT_FP8;
    const int parts = kind.format == MK_FORMAT_BF16 ? b->parts : parts_of_kind(kind),
              turn = b->turn;
    const int32_t rows = p->rows;
    const int64_t first = b->next.first, count = b->next.count,
                  depth = scales_sums ? MK_BLOCK : DEPTH;
    const bool is_last = first + count >= b->l->length,
               stays = rows <= BAND && !scales_sums && b->l->format != MK_FORMAT_BF16;
    const mk_operand weights =
                         mk_left_operand(patch_of_turn(b->patches, turn), LINE * MK_TILE_BYTES),
                     tokens = tokens_of(p->weights, p->packed, rows);
    mk_block block = {.sums_stride = scales_sums ? sizeof *b->unscaled->sums : sizeof *b->sums,
                      .rest = parts == 2 ? REST * MK_TILE_BYTES : 0,
                      .rows = b->next.lines,
                      .fetches = MK_TILES_BEAT_VECTORS ? 0 : fetches,
                      .is_fresh = scales_sums || !first,
                      .follows = stays,
                      .is_followed = stays && !is_last,
                      .right_passes = true};
    if (!is_last) {
        begin_patch(p, b, output, first + count);
    } else if (output + BAND < p->outputs && b->l->format != MK_FORMAT_BF16) {
        begin_patch(p, b, output + BAND, 0);
    } else {
        b->next.lines = 0;
    }
    early_lines early = MK_TILES_BEAT_VECTORS ? early_lines_of(kind, b, rows) : (early_lines){0};
    const int64_t early_count = early.lines;
    for (int64_t at = 0; at < count; at += depth) {
        block.left = from_tile(weights, 0, at);
        block.steps = mk_min(count - at, depth) / MK_STEP;
        for (int32_t row = 0; row < rows; row += BAND) {
            group_sums *g = b->of_groups + (b->unscaled == b->of_groups);
            block.sums = scales_sums ? (float *)g->sums : (float *)b->sums + row;
            block.right = from_tile(tokens, row, first + at);
            block.cols = mk_min(rows - row, BAND);
            mk_begin_block(&block, &b->of_codes);
            for (int64_t step = 0; step < block.steps; step++) {
                MK_UNROLL for (int part = 0; part < 2; part++) {
                    if (part == parts) break;
                    MK_UNROLL for (int half = 0; half < 2; half++) {
                        mk_add_half_step(&block, step, part, half);
                        if (kind.format != MK_FORMAT_BF16) decode_early(kind, &early, b);
                    }
                }
            }
            if (scales_sums) scale_sums(b);
            mk_end_block(&block);
            if (!scales_sums) continue;
            memcpy(g->scales, b->group_scales[turn][at / MK_BLOCK], sizeof g->scales);
            g->first_row = row;
            g->rows = block.cols;
            g->lines = block.rows;
            b->unscaled = g;
        }
    }
    if (!early_count) return;
    b->decoded_lines = early_count - early.lines;
    b->of_codes.next = early.fetched;
}

/* Rarer scales are not worth a loop of their own. */
MK_INLINE bool looks_up_early(const mk_lines *l) {
    return l->to_bf16 == MK_FROM_NIBBLES && l->scales.type != MK_F32 &&
           (1 << l->group_shift >= MK_STEP || mk_traits(l->format).group);
}

static void add_patches(const mk_panel *p, band *b, int64_t output, int64_t start,
                        int64_t fetches) {
    const mk_lines *l = b->l;
    const bool is_early = MK_TILES_BEAT_VECTORS && looks_up_early(l);
    if (start < l->length && !b->next.lines) begin_patch(p, b, output, start);
    for (int64_t first = start; first < l->length; first += DEPTH / b->parts) {
        if (b->decoded_lines < b->next.lines) finish_patch(b);
#define ADD(...) add_patch((code_kind){__VA_ARGS__}, p, b, output, fetches)
#define ADD_NIBBLES(name, ...)                                                                     \
    if (l->format == (name))                                                                       \
        mk_has(name, MK_ZERO_POINTS) && l->zero_points                                             \
            ? ADD(name, mk_traits(name).group == MK_LEAST_GROUP, true, false)                      \
            : ADD(name, mk_traits(name).group == MK_LEAST_GROUP, false, false);
        if (b->scales_sums) {
            ADD(.format = MK_FORMAT_FP8);
        } else if (is_early) {
            MK_NIBBLE_DECODERS(ADD_NIBBLES)
        } else {
            ADD(.format = MK_FORMAT_BF16);
        }
    }
    scale_sums(b);
}

/* The whole steps of a band of bfloat16 in whole tiles. */
static void add_in_place(const mk_panel *p, band *b, int64_t output, int64_t fetches) {
    const mk_lines *l = b->l;
    const int64_t line = p->first_output + output;
    const mk_operand tokens = tokens_of(p->weights, p->packed, p->rows);
    mk_block block = {.sums_stride = sizeof *b->sums,
                      .left = mk_left_operand(mk_codes_at(MK_FORMAT_BF16, l, line, 0), l->stride),
                      .rows = mk_min(p->outputs - output, BAND),
                      .steps = l->length / MK_STEP,
                      .fetches = fetches,
                      .is_fresh = true};
    mk_fetcher fetcher = b->of_codes;
    for (int32_t row = 0; row < p->rows; row += BAND) {
        block.sums = (float *)b->sums + row;
        block.right = from_tile(tokens, row, 0);
        block.cols = mk_min(p->rows - row, BAND);
        mk_add_block(&block, &fetcher);
    }
}

/* The next band is fetched by the decoding if tiles do the products, and else by the products. */
void MK_TILES(mk_multiply_bands)(const mk_panel *p, const mk_lines *l, int parts) {
    const bool is_plain = l->format == MK_FORMAT_BF16,
               decoding_fetches = MK_TILES_BEAT_VECTORS && !is_plain;
    const int64_t steps = mk_ceil_div(l->length, MK_STEP),
                  passes = parts * mk_ceil_div(p->rows, BAND),
                  fetches = mk_ceil_div(BAND * mk_bytes_in(l, MK_STEP), 64 * passes);
    band *b = p->state;
    b->l = l;
    b->parts = parts;
    b->turn = 0;
    b->scales_sums = mk_has_long_fp8_groups(p->weights);
    b->next.lines = 0;
    b->unscaled = b->of_groups;
    b->unscaled->lines = b->unscaled->first_row = b->unscaled->rows = 0;
    b->of_codes = decoding_fetches ? mk_fetcher_of(64, 1)
                                   : mk_fetcher_of(BAND * l->stride, steps * passes * fetches);
    b->of_codes.apart = BAND / MK_STREAMS * l->stride;
    b->of_scales = mk_fetcher_of(BAND * l->scales.row_stride,
                                 BAND / MK_STREAMS * mk_ceil_div(l->length, DEPTH / parts));
    for (int64_t output = 0; output < p->outputs; output += BAND) {
        const bool is_in_place =
            is_plain && l->length >= MK_STEP && mk_min(p->outputs - output, BAND) % MK_TILE == 0;
        for (int32_t v = 0; (b->scales_sums || !steps) && v * MK_TILE < p->rows; v++) {
            for (int i = 0; i < BAND; i++) b->sums[i][v] = vf_set(0);
        }
        if (!decoding_fetches) fetch_band_after(b, p->first_output + output);
        if (is_in_place) add_in_place(p, b, output, fetches);
        add_patches(p, b, output, is_in_place ? l->length - l->length % MK_STEP : 0, fetches);
        store_transposed(p, b->sums, output, b->scales_sums ? 1 : l->factor);
    }
}
