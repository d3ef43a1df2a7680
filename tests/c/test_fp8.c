#include "cases.h"

static fp8 outputs_of(type format, bool power_of_two, int64_t rows, int64_t scale_rows,
                      int64_t cols) {
    int64_t blocks = ceil_div(cols, 128);
    fp8 pair = {output(E4M3, rows, cols, any_layout()), NULL, power_of_two};
    pair.scales = output(format, scale_rows, format == I32 ? ceil_div(blocks, 4) : blocks,
                         chance(2) ? COLUMN_MAJOR : any_layout());
    return pair;
}

fp8 fp8_outputs(int64_t rows, int64_t scale_rows, int64_t cols) {
    type format = (type)PICK(F32, F32, U8, I32);
    return outputs_of(format, format == F32 && chance(2), rows, scale_rows, cols);
}

fp8 fp8_outputs_like(fp8 model, int64_t rows) {
    return outputs_of(model.scales->type, model.power_of_two, rows, rows, model.codes->cols);
}

static void quantize_into(const array *x, fp8 pair) {
    RUN(moekit_quantize(tensor(x),
                        OPTIONS(moekit_quantize_options, .power_of_two = pair.power_of_two),
                        tensor(pair.codes), tensor(pair.scales), &context));
}

fp8 quantized(const array *x) {
    fp8 pair = fp8_outputs(x->rows, x->rows, x->cols);
    quantize_into(x, pair);
    return pair;
}

fp8 plainly_quantized(const array *x) {
    fp8 pair = outputs_of(F32, false, x->rows, x->rows, x->cols);
    quantize_into(x, pair);
    return pair;
}

double get_scale(const array *scales, int64_t row, int64_t col) {
    int64_t block = col / 128;
    if (scales->type == F32) return get(scales, row, block);
    int64_t byte = scales->type == U8 ? (int64_t)get(scales, row, block)
                                      : (int64_t)get(scales, row, block / 4) >> block % 4 * 8 & 255;
    return byte == 255 ? NAN : ldexp(1, (int)byte - 127);
}

static float reference_scale(fp8 pair, double largest) {
    if (!isfinite(largest)) return NAN;
    float scale = fmaxf((float)largest, 1e-4F) / 448, power = 0x1p-30F;
    while (power < scale) power *= 2;
    return pair.power_of_two || pair.scales->type != F32 ? power : scale;
}

/* `x` is laid out like the codes: matrices of `height` rows, scaled in tiles of `block_rows`. */
static void expect_quantized(fp8 pair, const array *x, int64_t height, int64_t block_rows) {
    int64_t scale_row = 0;
    for (int64_t top = 0, rows = 0; top < x->rows; top += rows, scale_row++) {
        rows = height - top % height < block_rows ? height - top % height : block_rows;
        for (int64_t left = 0; left < x->cols; left += 128) {
            int64_t cols = x->cols - left < 128 ? x->cols - left : 128;
            double largest = 0;
            FOR(i, rows)
                FOR(j, cols)
                    largest = fmax(largest, isnan(get(x, top + i, left + j))
                                                ? INFINITY
                                                : fabs(get(x, top + i, left + j)));
            float scale = reference_scale(pair, largest);
            expect(get_scale(pair.scales, scale_row, left), scale, 0, "scales", scale_row,
                   left / 128, __FILE__, __LINE__);
            FOR(i, rows)
                FOR(j, cols)
                    EXPECT(pair.codes, top + i, left + j,
                           round_to(E4M3, (float)get(x, top + i, left + j) * (1 / scale)), 0);
        }
        int64_t blocks = ceil_div(x->cols, 128);
        if (pair.scales->type == I32 && blocks % 4)
            REQUIRE((int64_t)get(pair.scales, scale_row, blocks / 4) >> blocks % 4 * 8 == 0);
    }
    same_everywhere(pair.codes);
    same_everywhere(pair.scales);
}

static array *check_dequantize(fp8 pair, type element, int64_t height, int64_t block_rows) {
    array *x = output(element, pair.codes->rows, pair.codes->cols, any_layout());
    RUN(moekit_dequantize(tensor(pair.codes), tensor(pair.scales),
                          OPTIONS(moekit_quantize_options, .block_rows = block_rows), tensor(x),
                          &context));
    FOR(row, x->rows)
        FOR(col, x->cols) {
            int64_t scale_row =
                row / height * ceil_div(height, block_rows) + row % height / block_rows;
            EXPECT(x, row, col,
                   round_to(element, (float)(get(pair.codes, row, col) *
                                             get_scale(pair.scales, scale_row, col))),
                   0);
        }
    same_everywhere(x);
    return x;
}

void quantize_random(int variation) {
    int64_t block_rows = variation % 4 == 1 ? 128 : 1, matrices = PICK(1, 1, 2);
    bool transpose = variation % 3 == 1, tiled = transpose || block_rows > 1;
    int64_t height = variation % 25 == 0 ? 0 : tiled ? PICK(1, 24, 128, 136, 259) : PICK(1, 3, 40);
    int64_t width = tiled ? PICK(9, 128, 136, 272) : PICK(1, 9, 17, 128, 136, 640, 2052, 2880);
    type element = any_float();
    double spread = ldexp(1, (int)PICK(-20, 0, 0, 12));
    array *x = as_stack(noise(element, matrices * height, width, any_layout(), spread), matrices),
          *turned = x;
    FOR(i, height && chance(2) ? 3 : 0)
        set(x, i % x->rows, below(width), (double[]){NAN, INFINITY, -INFINITY}[i]);
    if (transpose) {
        turned = input(element, matrices * width, height, TIGHT);
        FOR(m, matrices)
            FOR(row, height)
                FOR(col, width) set(turned, m * width + col, row, get(x, m * height + row, col));
        height = width;
    }
    fp8 pair = fp8_outputs(turned->rows, matrices * ceil_div(height, block_rows), turned->cols);
    as_stack(pair.codes, matrices);
    RUN(moekit_quantize(tensor(x),
                        OPTIONS(moekit_quantize_options, block_rows, pair.power_of_two, transpose),
                        tensor(pair.codes), tensor(pair.scales), &context));
    expect_quantized(pair, turned, height, block_rows);
    check_dequantize(pair, any_float(), height, block_rows);
}

/* Each value twice: among its neighbours, and beside a 448, which fixes the scale at 1. */
void quantize_every_16_bit_value(int variation) {
    array *x = input(variation ? F16 : BF16, 1024, 256, TIGHT);
    FOR(row, 1024) {
        FOR(col, 192) ((uint16_t *)x->host)[row * 256 + col] = (uint16_t)(row * 64 + col % 64);
        set(x, row, 255, 448);
    }
    fp8 pair = {output(E4M3, 1024, 256, TIGHT), output(F32, 1024, 2, TIGHT), false};
    quantize_into(x, pair);
    expect_quantized(pair, x, 1, 1);
}

void dequantize_every_code(int variation) {
    fp8 pair = {input(E4M3, 256, 256, TIGHT), input(U8, 256, 2, TIGHT), false};
    FOR(byte, 256) {
        FOR(code, 256) pair.codes->host[byte * 256 + code] = (char)code;
        FOR(block, 2) set(pair.scales, byte, block, (double)byte);
    }
    array *x = check_dequantize(pair, (type)variation, 1, 1);
    EXPECT(x, 0, 0x38, round_to(x->type, 0x1p-127), 0);
    EXPECT(x, 255, 0, NAN, 0);
}

void fp8_small_examples(int variation) {
    (void)variation;
    array *x = input(BF16, 1, 256, TIGHT);
    FOR(col, 128) set(x, 0, 128 + col, 1);
    fp8 pair = outputs_of(F32, false, 1, 1, 256);
    quantize_into(x, pair);
    REQUIRE(get_scale(pair.scales, 0, 0) > 0 && isfinite(get_scale(pair.scales, 0, 0)));
    FOR(col, 128) EXPECT(pair.codes, 0, col, 0, 0);
    array *back = check_dequantize(pair, BF16, 1, 1);
    EXPECT_SAME(back, x);

    x = listed(F32, 2, 1, (double[]){448 * 0x1p-10, 448 * nextafterf(0x1p-10F, 1)});
    pair = outputs_of(U8, false, 2, 2, 1);
    quantize_into(x, pair);
    EXPECT_ALL(pair.scales, 127 - 10, 127 - 9);
}
