/* quantize_weights and dequantize_weights, and what is refused of quantised matrices. */
#include <string.h>

#include "experts.h"

static coded *any_coded(int variation, bool is_output) {
    const coding how = (coding)(AS_TILES + variation % CODINGS);
    const int64_t experts = PICK(1, 3), lines = PICK(1, 6, 33, how == AS_TILES ? 384 : 130),
                  length = how < AS_MXFP4 ? PICK(1, 48, 130, 256) : PICK(32, 96, 256);
    describe("[%d, %d, %d]", (int)experts, (int)lines, (int)length);
    return new_coded(how, true, experts, lines, length, any_layout(), is_output);
}

static void check_decoding(const coded *c, type element) {
    const int64_t experts = c->codes->shape[0];
    const array *out =
        as_stack(output(element, experts * c->lines, c->length, any_layout()), experts);
    RUN(moekit_dequantize_weights(tensor(c->codes), &c->quantization, tensor(out), &context));
    FOR(row, out->rows)
        FOR(col, out->cols) {
            /* With a global scale, the first product is exact. */
            const double weight = (float)weight_of(c, row / c->lines, row % c->lines, col);
            EXPECT(out, row, col, round_to(element, weight), 0);
        }
}

void dequantize_weights_random(int variation) {
    const coded *c = any_coded(variation, false);
    fill_coded(c, 1);
    check_decoding(c, any_float());
}

/* Row b has scale byte b, and every byte of codes. */
void dequantize_weights_every_code(int variation) {
    const coding how = variation ? AS_NVFP4 : AS_MXFP4;
    const coded *c = new_coded(how, false, 1, 256, 512, TIGHT, false);
    fill_coded(c, 1);
    uint8_t *scales = (uint8_t *)c->scales->host + c->scales->tensor.byte_offset;
    FOR(row, 256) {
        FOR(col, 256) set(c->codes, row, col, (double)col);
        FOR(col, c->scales->cols) scales[row * c->scales->strides[1] + col] = (uint8_t)row;
    }
    check_decoding(c, F32);
}

void dequantize_gguf(int variation) {
    const coding how = (coding)(AS_GGUF + variation);
    const coded *c = new_coded(how, false, PICK(1, 3), PICK(1, 7), in_blocks(how, PICK(1, 300)),
                               any_layout(), false);
    fill_coded(c, chance(3) ? 1e-4 : 1);
    check_decoding(c, any_float());
}

/* Every listed type of GGUF has a reference, which is how the other cases come to cover it. */
void formats_are_listed(int variation) {
    int64_t apart = variation, index = 0;
    for (moekit_format f; (f = moekit_format_at(index)).name; index++) {
        apart += f.has_scales;
        if (f.has_scales) continue;
        const gguf_type *t = gguf_type_numbered(f.format - MOEKIT_GGUF);
        REQUIRE(f.block_weights == t->weights && f.block_bytes == t->bytes);
        REQUIRE(f.can_quantize == (strstr("q4_k q6_k q8_0", f.name) != NULL));
    }
    REQUIRE(apart == 4 && !moekit_format_at(-1).name);
}

typedef struct {
    double least, most; /* with 0 between them, or NaN */
} range;

static void widen(range *r, double value) {
    *r = !isfinite(value) || isnan(r->most) ? (range){NAN, NAN}
                                            : (range){fmin(r->least, value), fmax(r->most, value)};
}

static double largest_in(range r) { return r.most > -r.least ? r.most : -r.least; }

static double wanted_scale(const coded *c, range r, double global) {
    const double largest = largest_in(r);
    if (isnan(largest)) return NAN;
    switch (c->how) {
    case AS_MXFP4: return largest ? ldexp(1, ilogb(largest * 8 / 7) - 2) : 0x1p-127;
    case AS_NVFP4: return round_to(E4M3, (float)(largest / 6) / (float)global);
    case AS_INT4:
        return round_to(c->scales->type, c->zero_points
                                             ? (float)(r.most / 15) - (float)(r.least / 15)
                                             : (float)(largest / 7.5));
    default: {
        const double scale = (float)fmax(largest, 1e-4F) / 448;
        return c->scales->type == U8 ? exp2(ceil(log2(scale))) : round_to(c->scales->type, scale);
    }
    }
}

/* The value of the nearest code, and of the even one between two. */
static double nearest_value(const coded *c, int64_t expert, int64_t line, int64_t index,
                            double steps) {
    double best = INFINITY;
    for (int nibble = 0; nibble < 16; nibble++) {
        const double value = value_of_nibble(c, expert, line, index, nibble);
        const bool is_even = (c->how == AS_INT4 ? (int)value : nibble) % 2 == 0;
        if (fabs(value - steps) < fabs(best - steps) ||
            (is_even && fabs(value - steps) == fabs(best - steps)))
            best = value;
    }
    return best;
}

static void check_weight(const coded *c, int64_t row, int64_t col, double weight, range block,
                         range half) {
    const int64_t expert = row / c->lines, line = row % c->lines;
    const double scale = block_scale_of(c, expert, line, col),
                 global = global_scale_of(c, expert, line);
    const float step = (float)(scale * global);
#define EXPECT_VALUE(got, wanted, name) expect(got, wanted, 0, name, row, col, __FILE__, __LINE__)
    if (c->global_scales)
        EXPECT_VALUE(global, largest_in(half) ? (float)(largest_in(half) / 2688) : 1, "global");
    EXPECT_VALUE(scale, wanted_scale(c, block, global), "scale");
    if (!(step > 0)) return;
    if (c->zero_points)
        EXPECT_VALUE(-value_of_nibble(c, expert, line, col, 0),
                     fmin(nearbyintf((float)-block.least / step), 15), "zero point");
    EXPECT_VALUE(code_value_of(c, expert, line, col),
                 c->how < AS_MXFP4 ? round_to(E4M3, (float)weight * (1 / step))
                                   : nearest_value(c, expert, line, col, (float)weight / step),
                 "code");
}

/* Few distinct values make ties. Some rows are zeros, have one sign, or are not finite. */
static array *weights_to_quantize(const coded *c) {
    const int64_t experts = c->codes->shape[0];
    const type element = any_float();
    array *x = noise(element, experts * c->lines, c->length, any_layout(), 0.05);
    const bool has_sick_rows = chance(4);
    FOR(row, x->rows) {
        const int64_t kind = below(8);
        FOR(col, kind < 3 ? x->cols : 0) {
            const double value = get(x, row, col);
            set(x, row, col, kind == 0 ? 0 : kind == 1 ? fabs(value) : round(value * 256) / 256);
        }
        if (has_sick_rows && chance(40)) set(x, row, below(x->cols), row % 2 ? NAN : -INFINITY);
    }
    return as_stack(x, experts);
}

void quantize_weights_random(int variation) {
    const coded *c = any_coded(variation, true);
    const array *x = weights_to_quantize(c);
    RUN_CAPTURED(moekit_quantize_weights(tensor(x), tensor(c->codes), &c->quantization, &context));
    const int64_t groups = c->scales->cols, half_lines = c->lines / c->halves;
    range *blocks = scratch(c->scales->rows * groups, sizeof *blocks),
          *halves = scratch(x->rows / half_lines, sizeof *halves);
    FOR(pass, 2)
        FOR(row, x->rows)
            FOR(col, x->cols) {
                range *block = &blocks[band_of(c, row / c->lines, row % c->lines) * groups +
                                       col / c->group],
                      *half = &halves[row / half_lines];
                widen(block, get(x, row, col));
                widen(half, get(x, row, col));
                if (pass) check_weight(c, row, col, get(x, row, col), *block, *half);
            }
    same_everywhere(c->codes);
    same_everywhere(c->scales);
}

/* Plain rounding to steps that span each group has a mean squared error of step^2 / 12. */
void quantize_gguf(int variation) {
    static const struct {
        int64_t number, group, steps;
    } MADE[] = {{12, 32, 15}, {14, 16, 63}, {8, 32, 254}};
    const int64_t group = MADE[variation % 3].group;
    coding how = AS_GGUF;
    while (gguf_type_at(how - AS_GGUF)->number != MADE[variation % 3].number) how++;
    const coded *c = new_coded(how, false, PICK(1, 3), 24, 512, any_layout(), true);
    const array *x = weights_to_quantize(c);
    RUN_CAPTURED(moekit_quantize_weights(tensor(x), tensor(c->codes), &c->quantization, &context));
    double error = 0, plain = 0;
    FOR(row, x->rows)
        for (int64_t first = 0; first < x->cols; first += group) {
            range r = {0, 0}, of_block = {0, 0};
            FOR(i, c->group) widen(&of_block, get(x, row, first / c->group * c->group + i));
            FOR(i, group) widen(&r, get(x, row, first + i));
            const double span = variation % 3 ? 2 * largest_in(r) : r.most - r.least,
                         step = span / (double)MADE[variation % 3].steps;
            FOR(i, group) {
                const double off = weight_of(c, 0, row, first + i) - get(x, row, first + i);
                REQUIRE(isnan(of_block.most) ? isnan(off)
                                             : fabs(off) <= 3 * step + largest_in(of_block) / 60);
                error += isnan(off) ? 0 : squared(off);
                plain += isnan(off) ? 0 : squared(step) / 12;
            }
        }
    REQUIRE(error < 0.95 * plain);
    same_everywhere(c->codes);
}

static const moekit_tensor *stack(type element, int64_t rows, int64_t cols) {
    return tensor(as_stack(input(element, 3 * rows, cols, TIGHT), 3));
}

#define REFUSES(call, status, words) REFUSED(call, MOEKIT_ERROR_##status, words)
#define AS(...) OPTIONS(moekit_quantization, __VA_ARGS__)

static void cast_refusals(void) {
    const moekit_tensor *nibbles = stack(U8, 8, 48), *bytes = stack(E4M3, 8, 96),
                        *short_rows = stack(U8, 8, 24), *out = stack(F32, 8, 96),
                        *short_out = stack(F32, 8, 48), *by_32 = stack(U8, 8, 3),
                        *by_16 = stack(U8, 8, 6), *floats = stack(F32, 8, 3),
                        *by_48 = stack(F32, 8, 2), *four = tensor(input(F32, 1, 4, TIGHT)),
                        *turned = as_given(&(matrices){
                            .values = as_stack(input(E4M3, 288, 8, TIGHT), 3), .turned = true});
#define DECODE(codes, ...) moekit_dequantize_weights(codes, AS(__VA_ARGS__), out, &context)
    REFUSES(moekit_dequantize_weights(nibbles, NULL, out, &context), VALUE,
            "quantization: expected a struct, got null");
    REFUSES(DECODE(nibbles, .format = 4, .scales = by_32), VALUE,
            "format: expected one that moekit_format_at lists, got 4");
    REFUSES(DECODE(nibbles, .format = MOEKIT_MXFP4), VALUE, "scales: expected a tensor, got null");
    REFUSES(DECODE(bytes, .format = MOEKIT_MXFP4, .scales = by_32), DTYPE,
            "codes: expected uint8, got float8_e4m3fn");
    REFUSES(DECODE(nibbles, .scales = by_32), VALUE,
            "matrix: expected shape [3, 8, 48], got [3, 8, 96]");
    REFUSES(DECODE(nibbles, .format = MOEKIT_MXFP4, .scales = by_16), VALUE,
            "scales: expected shape [3, 8, 3] for mxfp4's groups of 32, got [3, 8, 6]");
    REFUSES(DECODE(nibbles, .format = MOEKIT_MXFP4, .scales = floats), DTYPE,
            "scales: expected uint8 or float8_e8m0fnu, got float32");
    REFUSES(DECODE(nibbles, .format = MOEKIT_INT4, .scales = by_48), VALUE,
            "scales: expected shape [3, 8, 96 / group] for groups of a row or of a power of two");
    REFUSES(DECODE(bytes, .scales = by_48), VALUE, "scales: expected shape [3, 1, 1] for tiles");
    REFUSES(DECODE(turned, .scales = floats), LAYOUT,
            "codes: expected a contiguous last dimension");
    REFUSES(DECODE(nibbles, .format = MOEKIT_INT4, .scales = floats, .zero_points = by_16), VALUE,
            "zero points: expected the scales' shape [3, 8, 3], got [3, 8, 6]");
    REFUSES(DECODE(nibbles, .format = MOEKIT_MXFP4, .scales = by_32, .zero_points = by_32), VALUE,
            "zero points: expected none with mxfp4");
    REFUSES(DECODE(bytes, .scales = floats, .global_scales = four), VALUE,
            "global scales: expected none with fp8");
    REFUSES(DECODE(nibbles, .format = MOEKIT_NVFP4, .scales = by_16, .global_scales = four), VALUE,
            "global scales: expected shape [3], got [1, 4]");
    REFUSES(
        moekit_dequantize_weights(short_rows, AS(.format = MOEKIT_MXFP4, .scales = by_32),
                                  short_out, &context),
        VALUE,
        "codes: expected rows of whole blocks of mxfp4, which have 32 weights in 16 bytes, got 24");
    REFUSES(moekit_quantize_weights(out, nibbles,
                                    AS(.format = MOEKIT_INT4, .scales = floats,
                                       .zero_points = by_32, .global_scales = four),
                                    &context),
            VALUE, "global scales: expected none with int4");
}

static void gguf_refusals(void) {
    const moekit_tensor *blocks = stack(U8, 8, 54), *out = stack(F32, 8, 96),
                        *floats = stack(F32, 8, 3);
    REFUSES(DECODE(blocks, .format = MOEKIT_GGUF + 2, .scales = floats), VALUE,
            "scales: expected none with q4_0");
    REFUSES(DECODE(blocks, .format = MOEKIT_GGUF + 16), VALUE, "format: expected one that");
    REFUSES(moekit_quantize_weights(out, blocks, AS(.format = MOEKIT_GGUF + 2), &context), VALUE,
            "format: expected one that moekit can make, got q4_0");
}

/* 448 rows have four rows of tiles either way, and 384 have three or four. */
static void halves_refusals(void) {
    const moekit_tensor *codes = stack(E4M3, 448, 16), *out = stack(F32, 448, 16),
                        *four = stack(F32, 4, 1), *three = stack(F32, 3, 1);
    REFUSES(DECODE(codes, .scales = four), VALUE, "halves: expected it to be stated");
    REFUSES(DECODE(codes, .scales = four, .halves = 2), VALUE, "halves: expected -1 to 1, got 2");
    codes = stack(E4M3, 384, 16), out = stack(F32, 384, 16);
    REFUSES(DECODE(codes, .scales = three, .halves = 1), VALUE,
            "scales: expected 4 rows of tiles for an expert's halves, got 3");
    REFUSES(DECODE(codes, .scales = four, .halves = -1), VALUE,
            "scales: expected none in halves, as `halves` says");
}

static void refusals_in_a_layer(void) {
    const moekit_tensor *x = tensor(input(BF16, 2, 32, TIGHT)),
                        *y = tensor(output(BF16, 2, 32, TIGHT)),
                        *ids = tensor(input(I32, 2, 1, TIGHT)), *gate_up = stack(U8, 64, 16),
                        *square = stack(U8, 32, 16), *one = stack(F32, 32, 1),
                        *floats = stack(BF16, 32, 32);
    const moekit_quantization *halves = AS(.format = MOEKIT_NVFP4, .scales = stack(E4M3, 64, 2),
                                           .global_scales = tensor(input(F32, 3, 2, TIGHT))),
                              *square_halves =
                                  AS(.format = MOEKIT_NVFP4, .scales = stack(E4M3, 32, 2),
                                     .global_scales = halves->global_scales),
                              *by_row = AS(.format = MOEKIT_INT4, .scales = one);
    give_workspace(1 << 20);
#define FFN(first, of_first, of_down, ...)                                                         \
    moekit_expert_ffn(x, ids, NULL, first, square,                                                 \
                      OPTIONS(moekit_ffn_options, .gate_up_quantization = (of_first),              \
                              .down_quantization = (of_down), __VA_ARGS__),                        \
                      y, &context)
    REFUSES(FFN(gate_up, halves, square_halves, ), VALUE,
            "down's global scales: expected none in halves");
    REFUSES(FFN(gate_up, halves, by_row,
                .activation = OPTIONS(moekit_activate_options, .interleaved = 1)),
            VALUE, "gate_up's global scales: expected none in halves");
    REFUSES(FFN(gate_up, halves, by_row, .down_scales = one), VALUE,
            "down's scales: expected them or a quantization, got both");
    REFUSES(FFN(gate_up, halves, by_row, .row_scales = one), VALUE,
            "row_scales: expected none with tokens");
    REFUSES(FFN(square, by_row, by_row, .up = floats), VALUE,
            "up: expected codes, as gate_up has, got floats");
    REFUSES(FFN(gate_up, AS(.format = MOEKIT_GGUF + 2), by_row, ), VALUE,
            "gate_up: expected rows of whole blocks of q4_0, which have 32 weights in 18 bytes, "
            "got 16");
    RUN(FFN(gate_up, halves, by_row, ));
}

void weights_refusals(int variation) {
    (void)variation;
    cast_refusals();
    gguf_refusals();
    halves_refusals();
    refusals_in_a_layer();
}
