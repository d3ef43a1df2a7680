/* AMX as Intel's manual describes LDTILECFG, TILELOADD, TILESTORED and TDPBF16PS for palette 1. */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "math/element.h"

#include "instructions.h"

floats_16 emulated_widen(halves_16 x) {
    floats_16 wide = {0};
    for (int i = 0; i < 16; i++) wide[i] = mk_from_f16(x[i]);
    return wide;
}

floats_16 emulated_fma(floats_16 a, floats_16 b, floats_16 c) {
    for (int i = 0; i < 16; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

typedef struct {
    int rows, bytes;
    words_16 data[16];
} tile;

static _Thread_local tile tiles[8];

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "emulated AMX: %s\n", what);
    abort();
}

static tile *configured(int index) {
    require(index < 8 && tiles[index].rows, "a tile is not configured");
    return &tiles[index];
}

/* Each thread comes with another library's setting, which a kernel must leave for the next. */
#define FOREIGN                                                                                    \
    { [0] = 1, [16] = 32, [48] = 8 }
static _Thread_local uint8_t setting[64] = FOREIGN;

void emulated_store_configuration(void *configuration) {
    require(!memcmp(setting, (uint8_t[64])FOREIGN, sizeof setting), "the caller's setting is lost");
    memcpy(configuration, setting, sizeof setting);
}

void emulated_release_tiles(void) {
    memset(tiles, 0, sizeof tiles);
    memset(setting, 0, sizeof setting);
}

void emulated_configure_tiles(const void *configuration) {
    const uint8_t *bytes = configuration;
    require(bytes[0] == 1, "not palette 1");
    for (int i = 1; i < 64; i++)
        require((i >= 16 && i < 32) || (i >= 48 && i < 56) || !bytes[i], "a reserved byte is set");
    emulated_release_tiles();
    memcpy(setting, bytes, sizeof setting);
    for (int i = 0; i < 8; i++) {
        tile *t = &tiles[i];
        t->bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8;
        t->rows = bytes[48 + i];
        require(t->bytes <= 64 && t->rows <= 16 && !t->bytes == !t->rows, "a shape is invalid");
    }
}

void emulated_clear_tile(int index) { memset(configured(index)->data, 0, sizeof tiles->data); }

void emulated_load_tile(int index, const void *source, int64_t stride) {
    tile *t = configured(index);
    for (int row = 0; row < t->rows; row++)
        memcpy(&t->data[row], (const char *)source + row * stride, (size_t)t->bytes);
}

void emulated_store_tile(int index, void *target, int64_t stride) {
    const tile *t = configured(index);
    for (int row = 0; row < t->rows; row++)
        memcpy((char *)target + row * stride, &t->data[row], (size_t)t->bytes);
}

/* Subnormals become zeros. */
static floats_16 flushed(words_16 bits) {
    return (floats_16)(bits & (0x80000000 | (0 - (((bits & 0x7f800000) + 0x7f800000) >> 31))));
}

static floats_16 add(floats_16 a, floats_16 b) { return flushed((words_16)(a + b)); }

/* Even and odd products are summed apart. Each is exact in float32, so nothing needs fusing. */
void emulated_multiply_tiles(int sums, int left, int right) {
    tile *c = configured(sums);
    const tile *a = configured(left), *b = configured(right);
    require(c != a && c != b && a != b, "a tile is two operands");
    require(c->rows == a->rows && c->bytes == b->bytes && a->bytes == 4 * b->rows,
            "shapes do not match");
    floats_16 across[16][2];
    for (int k = 0; k < b->rows; k++) {
        across[k][0] = flushed(b->data[k] << 16);
        across[k][1] = flushed(b->data[k] & 0xffff0000);
    }
    for (int m = 0; m < c->rows; m++) {
        const floats_16 along[2] = {flushed(a->data[m] << 16), flushed(a->data[m] & 0xffff0000)};
        floats_16 even = {0}, odd = {0};
        for (int k = 0; k < b->rows; k++) {
            even = add(even, along[0][k] * across[k][0]);
            odd = add(odd, along[1][k] * across[k][1]);
        }
        c->data[m] = (words_16)add(flushed(c->data[m]), add(even, odd));
    }
}
