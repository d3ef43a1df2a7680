/* What the families of calls share. */
#ifndef TESTS_FUZZ_OPERATIONS_H
#define TESTS_FUZZ_OPERATIONS_H

#include "arguments.h"

#define OPTIONS(type, ...) (&(type){.size = struct_size(sizeof(type)), __VA_ARGS__})
#define MAYBE(tensor) (below(2) ? (tensor) : NULL)
#define CHOICE(count) ((int32_t)number(below(count)))

extern int64_t T, E, K, H, R;
extern type F; /* the rows' */

static inline int64_t blocks(int64_t size) { return (size + 127) / 128; }
const moekit_tensor *scales(int64_t rows, int64_t cols);
moekit_activate_options activation(void);
static inline bool is_gated(const moekit_activate_options *a) {
    return a->activation < MOEKIT_RELU2 || a->activation > MOEKIT_GELU_TANH;
}

/* experts.c */
moekit_status layer(void);
moekit_status whole_layer(void);
moekit_status grouped_mm(void);
moekit_status cast_weights(void);

#endif
