/* Codes' values as bfloat16, for instructions that look up bytes. All are exact, or infinite as
 * they would be in float32. */
#ifndef MK_CPU_PRODUCT_CODES_TABLE_H
#define MK_CPU_PRODUCT_CODES_TABLE_H

#include <stdint.h>

#define MK_E2M1_VALUES 0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6

typedef struct {
    _Alignas(32) uint8_t low_bytes[16];
    uint8_t high_bytes[16];
} mk_e2m1_values;

typedef struct {
    _Alignas(64) uint8_t low_bytes[128];
    uint8_t high_bytes[128];
} mk_e4m3_values;

/* The first is by E8M0 scale. */
extern __attribute__((visibility("hidden"))) mk_e2m1_values mk_scaled_e2m1[256];
extern __attribute__((visibility("hidden"))) mk_e4m3_values mk_e4m3_magnitudes;

#endif
