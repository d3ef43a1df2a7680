/* Arguments from a fuzzer's bytes. Each is usually what the operation wants, and now and then wrong
 * in one way. A tensor has exactly the memory that it describes, so ASan sees any other access. */
#ifndef TESTS_FUZZ_ARGUMENTS_H
#define TESTS_FUZZ_ARGUMENTS_H

#include <stdbool.h>

#include "moekit/moekit.h"

typedef enum { F32, F16, BF16, F64, I32, I64, U8, BOOL, E4M3, E8M0, TYPES } type;

void begin_input(const uint8_t *bytes, size_t count);
/* Aborts if a refused call has written to a tensor. */
void expect_untouched(void);
void remember_contents(void);
void free_arguments(void);

int64_t below(int64_t bound);
/* `usual`, or rarely some other number, which may be huge or negative. */
int64_t number(int64_t usual);
float real(float usual);
size_t struct_size(size_t usual);

moekit_dtype dtype_of(type element);
const moekit_tensor *stack(type element, int64_t depth, int64_t rows, int64_t cols);
const moekit_tensor *matrix(type element, int64_t rows, int64_t cols);
const moekit_tensor *vector(type element, int64_t length);
/* Integers are drawn from -1 to `bound`. */
const moekit_tensor *indices(int64_t rows, int64_t cols, int64_t bound, bool may_be_wide);
/* Integers that usually rise, to about `rows`. */
const moekit_tensor *offsets(int64_t experts, int64_t rows);
const moekit_context *context_with(size_t workspace);

#endif
