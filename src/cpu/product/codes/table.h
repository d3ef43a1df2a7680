/* The 16 values of a 4-bit float under each E8M0 scale, for instructions that look up bytes. All
 * are exact in bfloat16, or infinite as they would be in float32. */
#ifndef MK_CPU_PRODUCT_CODES_TABLE_H
#define MK_CPU_PRODUCT_CODES_TABLE_H

#include <stdint.h>

typedef struct {
    _Alignas(32) uint8_t low_bytes[16];
    uint8_t high_bytes[16];
} mk_e2m1_values;

extern __attribute__((visibility("hidden"))) mk_e2m1_values mk_scaled_e2m1[256];

#endif
