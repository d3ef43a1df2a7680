#include "cpu/product/codes/table.h"
#include "formats/formats.h"

mk_e2m1_values mk_scaled_e2m1[256];
mk_e4m3_values mk_e4m3_magnitudes;

/* Before a program's own constructors, which may already call us. */
__attribute__((constructor(101))) static void fill_tables(void) {
    for (uint32_t code = 0; code < 128; code++) {
        const uint16_t bits = mk_to_bf16(mk_decode_e4m3(code));
        mk_e4m3_magnitudes.low_bytes[code] = (uint8_t)bits;
        mk_e4m3_magnitudes.high_bytes[code] = (uint8_t)(bits >> 8);
    }
    for (int scale = 0; scale < 256; scale++) {
        const float power = mk_from_e8m0((uint32_t)scale);
        for (uint32_t code = 0; code < 16; code++) {
            const uint16_t bits = mk_to_bf16(mk_from_e2m1(code) * power);
            mk_scaled_e2m1[scale].low_bytes[code] = (uint8_t)bits;
            mk_scaled_e2m1[scale].high_bytes[code] = (uint8_t)(bits >> 8);
        }
    }
}
