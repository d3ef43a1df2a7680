/* One call of an operation: its status, its context and the checks on its arguments.
 * The first failure sticks and later checks do nothing, so an operation reads straight through. */
#ifndef MK_CORE_CALL_H
#define MK_CORE_CALL_H

#include "math/element.h"
#include "math/scales.h"
#include "moekit/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The memory an argument covers: runs of `run` bytes, `step` apart, within [begin, end). */
typedef struct {
    const char *name;
    uintptr_t begin, end, run, step;
    bool written;
    uintptr_t in_place; /* row 0's address, if another such argument may be the very same tensor */
} mk_span;

enum { MK_MAX_SPANS = 40 };

typedef struct {
    moekit_status status;
    const char *operation; /* what a profiler shows */
    moekit_context context;
    moekit_device device; /* type 0 until a tensor is seen */
    const char *first_tensor;
    bool shapes_only; /* a query: tensors' addresses and strides are not looked at */
    bool checks_only; /* a rehearsal: it gets no kernels */
    int span_count;
    mk_span spans[MK_MAX_SPANS];
} mk_call;

/* What a tensor must be: a set of types, then flags. */
#define MK_TYPE(type) (1U << (type))
enum {
    MK_FLOATS = MK_TYPE(MK_F32) | MK_TYPE(MK_F16) | MK_TYPE(MK_BF16),
    MK_INTS = MK_TYPE(MK_I32) | MK_TYPE(MK_I64),
    MK_CODES = MK_TYPE(MK_E4M3) | MK_TYPE(MK_U8),
    MK_MASKS = MK_INTS | MK_TYPE(MK_U8) | MK_TYPE(MK_BOOL),
    MK_OUTPUT = 1 << 16,
    MK_OPTIONAL = 1 << 17,
    MK_CONTIGUOUS = 1 << 18,
    MK_IN_PLACE = 1 << 19,
    MK_ANY_STRIDES = 1 << 20
};
enum { MK_ANY = -1 };

#define mk_begin(call, context) mk_begin_named(call, context, __func__)
void mk_begin_named(mk_call *call, const moekit_context *context, const char *operation);
void mk_fail(mk_call *call, moekit_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Copies a struct that begins with its size into `known`, zero-filling what the caller lacks. */
void mk_read_struct(mk_call *call, const char *name, const void *given, void *known, size_t size);

void mk_check_finite(mk_call *call, const char *name, float value);
void mk_check_range(mk_call *call, const char *name, int64_t value, int64_t least, int64_t most);
/* Like mk_check_range, where `limit` is the library's and `what` says what is counted. */
void mk_check_limit(mk_call *call, const char *name, const char *what, int64_t value, int64_t least,
                    int64_t limit);
void mk_check_span(mk_call *call, mk_span span);
void *mk_check_workspace(mk_call *call, size_t bytes);

mk_type mk_check_dtype(mk_call *call, const char *name, moekit_dtype dtype, unsigned spec);
moekit_dtype mk_dtype(mk_type type);

/* These return all zeros after a failure. A size may be MK_ANY. */
mk_matrix mk_check_matrix(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t rows, int64_t cols);
mk_matrix mk_check_vector(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t length);
int32_t *mk_check_ints(mk_call *call, const char *name, const moekit_tensor *tensor, unsigned spec,
                       int64_t length);
/* Scales for `rows` rows of `cols` codes. A `spec` without types takes every format. */
mk_scales mk_check_scales(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t rows, int64_t cols);

/* A tensor of three dimensions, of which one of the last two is contiguous: with MK_CONTIGUOUS, the
 * last. An input with MK_ANY_STRIDES needs neither. Strides are bytes. */
typedef struct {
    char *data;
    mk_type type;
    int64_t shape[3], strides[3];
} mk_stack;

mk_stack mk_check_stack(mk_call *call, const char *name, const moekit_tensor *tensor,
                        unsigned spec);

/* Pinned memory counts as the CPU's, and managed memory as its GPU's. */
moekit_device mk_plain_device(moekit_device device);

/* A [T, k] matrix within the limits. */
void mk_check_slots(mk_call *call, const char *name, int64_t tokens, int64_t top_k);
/* The same, where a token may have a slot for every expert. */
void mk_check_columns(mk_call *call, const char *name, int64_t tokens, int64_t slots);
/* Refuses ids out of range, where the host can see them. */
void mk_check_ids(mk_call *call, const char *name, const mk_matrix *ids, int64_t experts);
/* Likewise, negative counts. */
void mk_check_counts(mk_call *call, const mk_matrix *counts);

#ifdef __cplusplus
}
#endif
#endif
