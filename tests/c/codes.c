/* Quantised matrices in every form of moekit/weights.h, and their meaning in float64. */
#include "experts.h"

static bool is_fp8(const coded *c) { return c->quantization.format == MOEKIT_FP8; }

static int64_t any_group(int64_t length, bool may_be_short) {
    const int64_t group = PICK(16, 32, 64, 128, length);
    return length % group == 0 || (may_be_short && group == 128) ? group : length;
}

static array *stack_of(bool is_output, type element, int64_t experts, int64_t rows, int64_t cols,
                       layout arrangement) {
    return as_stack((is_output ? output : input)(element, experts * rows, cols, arrangement),
                    experts);
}

/* A type whose blocks do not fit gives way to the next that does. */
static coded *as_gguf(coded *c, int64_t experts, layout arrangement, bool is_output) {
    while (c->length % (c->gguf = gguf_type_at(c->how - AS_GGUF))->weights) c->how++;
    c->group = c->gguf->weights;
    c->codes = stack_of(is_output, U8, experts, c->lines, c->length / c->group * c->gguf->bytes,
                        arrangement);
    c->quantization.format = MOEKIT_GGUF + c->gguf->number;
    describe(", GGUF's type %d", (int)c->gguf->number);
    return c;
}

coded *new_coded(coding how, bool may_halve, int64_t experts, int64_t lines, int64_t length,
                 layout arrangement, bool is_output) {
    static const int64_t FORMATS[] = {
        [AS_TILES] = MOEKIT_FP8,   [AS_FP8_GROUPS] = MOEKIT_FP8, [AS_FP8_MATRIX] = MOEKIT_FP8,
        [AS_MXFP4] = MOEKIT_MXFP4, [AS_NVFP4] = MOEKIT_NVFP4,    [AS_INT4] = MOEKIT_INT4};
    coded *c = scratch(1, sizeof *c);
    if (how == AS_ANY) how = (coding)(chance(2) ? AS_TILES + below(CODINGS) : AS_GGUF + below(99));
    *c = (coded){.how = how, .lines = lines, .length = length, .block_lines = 1, .halves = 1};
    c->quantization = (moekit_quantization){.size = sizeof c->quantization};
    if (how >= AS_GGUF) return as_gguf(c, experts, arrangement, is_output);
    c->quantization.format = FORMATS[how];
    const bool halved = may_halve && lines % 2 == 0 && !chance(3);
    type scale_type = chance(4) ? U8 : any_float();
    switch (how) {
    case AS_TILES:
        c->block_lines = c->group = 128;
        c->halves += halved;
        scale_type = scale_type == U8 ? U8 : F32;
        break;
    case AS_FP8_MATRIX:
        c->block_lines = lines;
        c->group = length;
        c->halves += halved;
        break;
    case AS_FP8_GROUPS:
        c->group = any_group(length, true);
        if (lines < 3) scale_type = F32; /* such shapes may be those of tiles */
        break;
    case AS_MXFP4: c->group = 32, scale_type = U8; break;
    case AS_NVFP4:
        c->group = 16, scale_type = E4M3;
        if (!halved && chance(3)) break;
        c->halves += halved;
        c->global_scales = (is_output ? output : input)(F32, experts, c->halves, TIGHT);
        break;
    default: c->group = any_group(length, false), scale_type = any_float();
    }
    const int64_t bands = c->halves * ceil_div(lines / c->halves, c->block_lines),
                  groups = ceil_div(length, c->group);
    c->codes = stack_of(is_output, is_fp8(c) ? E4M3 : U8, experts, lines,
                        is_fp8(c) ? length : length / 2, arrangement);
    c->scales = stack_of(is_output, scale_type, experts, bands, groups, any_layout());
    if (how == AS_INT4 && chance(2))
        c->zero_points = stack_of(is_output, U8, experts, lines, groups, any_layout());
    if (chance(2) || (may_halve && 2 * ceil_div(lines, 256) == ceil_div(lines, 128)))
        c->quantization.halves = c->halves == 2 ? 1 : -1;
    c->quantization.scales = tensor(c->scales);
    c->quantization.global_scales = tensor(c->global_scales);
    c->quantization.zero_points = tensor(c->zero_points);
    describe(", coding %d in groups of %d, scales of type %d%s%s", how, (int)c->group, scale_type,
             c->halves == 2 ? ", in halves" : "", c->zero_points ? ", zero points" : "");
    return c;
}

void fill_coded(const coded *c, double spread) {
    array *codes = c->codes;
    if (c->gguf) {
        fill_gguf(c, spread);
        return;
    }
    FOR(row, codes->rows)
        FOR(col, codes->cols) set(codes, row, col, is_fp8(c) ? 32 * normal() : (double)below(256));
    const double unit = spread / (is_fp8(c) ? 100 : 12);
    FOR(row, c->scales->rows)
        FOR(col, c->scales->cols) {
            const double scale = (double)(1 + below(6)) * (c->global_scales ? 1 : unit);
            set(c->scales, row, col, c->scales->type == U8 ? 127 + ilogb(scale) : scale);
            if (c->zero_points) set(c->zero_points, row, col, (double)below(16));
        }
    FOR(row, c->global_scales ? c->global_scales->rows : 0)
        FOR(half, c->halves) set(c->global_scales, row, half, unit * (double)(2 + below(9)) / 7);
}

int64_t band_of(const coded *c, int64_t expert, int64_t line) {
    const int64_t half = c->lines / c->halves, bands = c->scales->shape[1];
    return expert * bands + line / half * (bands / c->halves) + line % half / c->block_lines;
}

double block_scale_of(const coded *c, int64_t expert, int64_t line, int64_t index) {
    const double scale = get(c->scales, band_of(c, expert, line), index / c->group);
    if (c->scales->type != U8) return scale;
    return scale == 255 ? NAN : ldexp(1, (int)scale - 127);
}

double global_scale_of(const coded *c, int64_t expert, int64_t line) {
    return c->global_scales ? get(c->global_scales, expert, line / (c->lines / c->halves)) : 1;
}

double e2m1(int nibble) {
    static const double E2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return nibble < 8 ? E2M1[nibble] : -E2M1[nibble - 8];
}

double value_of_nibble(const coded *c, int64_t expert, int64_t line, int64_t index, int nibble) {
    if (c->how != AS_INT4) return e2m1(nibble);
    return nibble -
           (c->zero_points ? get(c->zero_points, band_of(c, expert, line), index / c->group) : 8);
}

double code_value_of(const coded *c, int64_t expert, int64_t line, int64_t index) {
    const int64_t row = expert * c->lines + line;
    if (is_fp8(c)) return get(c->codes, row, index);
    const int byte = (int)get(c->codes, row, index / 2);
    return value_of_nibble(c, expert, line, index, index % 2 ? byte / 16 : byte % 16);
}

double weight_of(const coded *c, int64_t expert, int64_t line, int64_t index) {
    if (c->gguf)
        return c->gguf->weight(block_of(c, expert * c->lines + line, index),
                               (int)(index % c->group));
    return code_value_of(c, expert, line, index) * block_scale_of(c, expert, line, index) *
           global_scale_of(c, expert, line);
}
