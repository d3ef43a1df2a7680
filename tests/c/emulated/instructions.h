/* The instructions that SIMDe lacks. */
#ifndef TESTS_EMULATED_INSTRUCTIONS_H
#define TESTS_EMULATED_INSTRUCTIONS_H

#include <stdint.h>

typedef uint8_t bytes_16 __attribute__((vector_size(16)));
typedef uint16_t halves_16 __attribute__((vector_size(32)));
typedef uint32_t words_16 __attribute__((vector_size(64)));
typedef float floats_16 __attribute__((vector_size(64)));

floats_16 emulated_widen(halves_16 x);
floats_16 emulated_fma(floats_16 a, floats_16 b, floats_16 c);

/* These abort where a processor would fault. */
void emulated_configure_tiles(const void *configuration);
void emulated_store_configuration(void *configuration);
void emulated_release_tiles(void);
void emulated_clear_tile(int index);
void emulated_load_tile(int index, const void *source, int64_t stride);
void emulated_store_tile(int index, void *target, int64_t stride);
void emulated_multiply_tiles(int sums, int left, int right);

#endif
