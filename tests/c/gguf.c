/* GGUF's blocks, and their meaning in float64, a weight at a time. */
#include "experts.h"

/* `bits` of a block's bits from `first` on, counting from the lowest of byte 0. */
static int field(const uint8_t *block, int first, int bits) {
    int value = 0;
    for (int i = 0; i < bits; i++) value |= (block[(first + i) / 8] >> (first + i) % 8 & 1) << i;
    return value;
}

/* Code i, where runs of `run` bytes hold their lowest fields first, and then the next ones. */
static int code(const uint8_t *bytes, int i, int run, int bits) {
    const int in_run = run * 8 / bits;
    return field(bytes, 8 * (i / in_run * run + i % run) + i % in_run / run * bits, bits);
}

static double half(const uint8_t *bytes) {
    const int exponent = field(bytes, 10, 5), fraction = field(bytes, 0, 10);
    const double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                             : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                            : ldexp(fraction, -24);
    return field(bytes, 15, 1) ? -magnitude : magnitude;
}

static double with_six_bit_scales(const uint8_t *b, int i, int value) {
    const int g = i / 32;
    int found[2];
    for (int j = 0; j < 2; j++)
        found[j] = g < 4 ? field(b + 4 + 4 * j + g, 0, 6)
                         : field(b + 8 + g, 4 * j, 4) + 16 * field(b + 4 * j + g, 6, 2);
    return half(b) * found[0] * value - half(b + 2) * found[1];
}

static const double IQ4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};

static double q4_0(const uint8_t *b, int i) { return half(b) * (code(b + 2, i, 16, 4) - 8); }
static double q5_0(const uint8_t *b, int i) {
    return half(b) * (code(b + 6, i, 16, 4) + 16 * field(b + 2, i, 1) - 16);
}
static double q5_1(const uint8_t *b, int i) {
    return half(b) * (code(b + 8, i, 16, 4) + 16 * field(b + 4, i, 1)) + half(b + 2);
}
static double q8_0(const uint8_t *b, int i) { return half(b) * (int8_t)b[2 + i]; }
static double q2_k(const uint8_t *b, int i) {
    return half(b + 80) * field(b + i / 16, 0, 4) * code(b + 16, i, 32, 2) -
           half(b + 82) * field(b + i / 16, 4, 4);
}
static double q3_k(const uint8_t *b, int i) {
    const int scale = code(b + 96, i / 16, 8, 4) + 16 * code(b + 104, i / 16, 4, 2) - 32;
    return half(b + 108) * scale * (code(b + 32, i, 32, 2) - (code(b, i, 32, 1) ? 0 : 4));
}
static double q4_k(const uint8_t *b, int i) {
    return with_six_bit_scales(b, i, code(b + 16, i, 32, 4));
}
static double q5_k(const uint8_t *b, int i) {
    return with_six_bit_scales(b, i, code(b + 48, i, 32, 4) + 16 * code(b + 16, i, 32, 1));
}
static double q6_k(const uint8_t *b, int i) {
    return half(b + 208) * (int8_t)b[192 + i / 16] *
           (code(b, i, 64, 4) + 16 * code(b + 128, i, 32, 2) - 32);
}
static double iq4_nl(const uint8_t *b, int i) { return half(b) * IQ4[code(b + 2, i, 16, 4)]; }
static double iq4_xs(const uint8_t *b, int i) {
    const int scale = field(b + 4, i / 32 * 4, 4) + 16 * field(b + 2, i / 32 * 2, 2) - 32;
    return half(b) * scale * IQ4[code(b + 8, i, 16, 4)];
}
static double mxfp4(const uint8_t *b, int i) {
    return ldexp(e2m1(code(b + 1, i, 16, 4)), b[0] - 127);
}

static const gguf_type TYPES[] = {
    {2, 32, 18, 0, 1, 5, q4_0},       {6, 32, 22, 0, 1, 9, q5_0},
    {8, 32, 34, 0, 1, 70, q8_0},      {10, 256, 84, 80, 2, 12, q2_k},
    {11, 256, 110, 108, 1, 40, q3_k}, {12, 256, 144, 0, 2, 300, q4_k},
    {13, 256, 176, 0, 2, 600, q5_k},  {14, 256, 210, 208, 1, 1400, q6_k},
    {20, 32, 18, 0, 1, 70, iq4_nl},   {23, 256, 136, 0, 1, 1300, iq4_xs},
    {39, 32, 17, 0, 0, 3, mxfp4},     {7, 32, 24, 0, 2, 18, q5_1},
};

const gguf_type *gguf_type_at(int64_t index) { return &TYPES[index % LENGTH(TYPES)]; }

const gguf_type *gguf_type_numbered(int64_t number) {
    FOR(i, LENGTH(TYPES))
        if (TYPES[i].number == number) return &TYPES[i];
    fail(__FILE__, __LINE__, "no reference for GGUF's type %d", (int)number);
}

uint8_t *block_of(const coded *c, int64_t row, int64_t index) {
    return (uint8_t *)c->codes->host + c->codes->tensor.byte_offset + row * c->codes->strides[1] +
           index / c->gguf->weights * c->gguf->bytes;
}

/* Any bytes are a block, but for the size of its float16 units or its exponent. */
void fill_gguf(const coded *c, double spread) {
    const gguf_type *t = c->gguf;
    array *unit = input(F16, 1, 1, TIGHT);
    FOR(row, c->codes->rows)
        for (int64_t index = 0; index < c->length; index += t->weights) {
            uint8_t *block = block_of(c, row, index);
            FOR(i, t->bytes) block[i] = (uint8_t)below(256);
            if (!t->units) block[0] = (uint8_t)(127 + ilogb(spread / t->typical) + below(2));
            FOR(i, 2 * t->units) {
                if (i % 2 == 0) set(unit, 0, 0, normal() * spread / t->typical);
                block[t->units_at + i] = (uint8_t)unit->host[i % 2];
            }
        }
}
