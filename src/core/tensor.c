/* From a caller's tensor to a checked matrix. */
#include <inttypes.h>
#include <stdio.h>

#include "core/call.h"

enum { MAX_DIMENSIONS = 64, TEXT = 120, CUDA_HOST = 3, CUDA_MANAGED = 13 };
/* Far beyond any real buffer, and small enough that sums of sizes cannot overflow. */
#define MAX_BYTES ((int64_t)1 << 56)

static const struct {
    uint8_t code, bits;
    const char *name;
} TYPES[] = {
    [MK_F32] = {MOEKIT_FLOAT, 32, "float32"},
    [MK_F16] = {MOEKIT_FLOAT, 16, "float16"},
    [MK_BF16] = {MOEKIT_BFLOAT, 16, "bfloat16"},
    [MK_F64] = {MOEKIT_FLOAT, 64, "float64"},
    [MK_I32] = {MOEKIT_INT, 32, "int32"},
    [MK_I64] = {MOEKIT_INT, 64, "int64"},
    [MK_U8] = {MOEKIT_UINT, 8, "uint8"},
    [MK_BOOL] = {MOEKIT_BOOL, 8, "bool"},
    [MK_E4M3] = {MOEKIT_FLOAT8_E4M3, 8, "float8_e4m3fn"},
    [MK_E8M0] = {MOEKIT_FLOAT8_E8M0, 8, "float8_e8m0fnu"},
};
enum { TYPE_COUNT = sizeof TYPES / sizeof *TYPES };

/* A tensor with its leading dimensions merged. */
typedef struct {
    mk_matrix matrix;
    int64_t col_stride; /* bytes */
    bool merged;        /* whether one stride really steps through the leading dimensions */
} view;

static void append(char *text, const char *separator, const char *word) {
    size_t used = strlen(text);
    snprintf(text + used, TEXT - used, "%s%s", used ? separator : "", word);
}

static const char *list_sizes(char *text, const int64_t *sizes, int count) {
    text[0] = 0;
    for (int i = 0; i < count; i++) {
        char number[24];
        snprintf(number, sizeof number, "%" PRId64, sizes[i]);
        append(text, ", ", number);
    }
    return text;
}

moekit_dtype mk_dtype(mk_type type) {
    return (moekit_dtype){TYPES[type].code, TYPES[type].bits, 1};
}

mk_type mk_check_dtype(mk_call *call, const char *name, moekit_dtype dtype, unsigned spec) {
    const char *known = NULL;
    for (int type = 0; type < TYPE_COUNT && dtype.lanes == 1; type++) {
        if (TYPES[type].code != dtype.code || TYPES[type].bits != dtype.bits) continue;
        if (spec & MK_TYPE(type)) return (mk_type)type;
        known = TYPES[type].name;
    }
    char expected[TEXT] = "", unknown[TEXT];
    for (int type = 0; type < TYPE_COUNT; type++) {
        if (spec & MK_TYPE(type)) append(expected, " or ", TYPES[type].name);
    }
    if (dtype.code <= MOEKIT_UINT && dtype.lanes == 1) {
        snprintf(unknown, TEXT, "%sint%d", dtype.code == MOEKIT_UINT ? "u" : "", dtype.bits);
    } else {
        snprintf(unknown, TEXT, "DLPack type %d (%d bits, %d lanes)", dtype.code, dtype.bits,
                 dtype.lanes);
    }
    mk_fail(call, MOEKIT_ERROR_DTYPE, "%s: expected %s, got %s", name, expected,
            known ? known : unknown);
    return MK_F32;
}

static const char *name_device(char *text, moekit_device device) {
    if (device.type == MOEKIT_CPU) return "the CPU";
    snprintf(text, TEXT, "cuda:%d", device.index);
    return text;
}

moekit_device mk_plain_device(moekit_device device) {
    if (device.type == MOEKIT_CPU || device.type == CUDA_HOST)
        return (moekit_device){MOEKIT_CPU, 0};
    return device.type == CUDA_MANAGED ? (moekit_device){MOEKIT_CUDA, device.index} : device;
}

static void check_device(mk_call *call, const char *name, moekit_device device) {
    device = mk_plain_device(device);
    if (device.type != MOEKIT_CPU && device.type != MOEKIT_CUDA)
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected a CPU or CUDA tensor, got DLPack device type %d", name, device.type);
    if (call->device.type == 0) {
        call->device = device;
        call->first_tensor = name;
    } else if (device.type != call->device.type || device.index != call->device.index) {
        char expected[TEXT], got[TEXT];
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a tensor on %s, like %s, got one on %s",
                name, name_device(expected, call->device), call->first_tensor,
                name_device(got, device));
    }
}

static int64_t multiply(mk_call *call, const char *name, int64_t a, int64_t b) {
    int64_t product = 0;
    if (!__builtin_mul_overflow(a, b, &product) && product <= MAX_BYTES && product >= -MAX_BYTES)
        return product;
    mk_fail(call, MOEKIT_ERROR_LIMIT, "%s: its sizes or strides pass 2^56 bytes", name);
    return 0;
}

static view merge_dimensions(mk_call *call, const char *name, const moekit_tensor *tensor,
                             mk_type type) {
    int last = tensor->ndim - 1;
    int64_t size = mk_size(type), cols = last < 0 ? 1 : tensor->shape[last];
    view v = {{NULL, 1, cols, multiply(call, name, cols, size), type}, size, true};
    for (int d = last; d >= 0; d--) {
        int64_t length = tensor->shape[d];
        if (length < 0)
            mk_fail(call, MOEKIT_ERROR_VALUE, "%s: dimension %d has size %" PRId64, name, d,
                    length);
        if (tensor->strides && length > 1 && !call->shapes_only) {
            int64_t stride = multiply(call, name, tensor->strides[d], size);
            if (d == last) {
                v.col_stride = stride;
            } else if (v.matrix.rows == 1) {
                v.matrix.stride = stride;
            } else {
                v.merged &= stride == multiply(call, name, v.matrix.stride, v.matrix.rows);
            }
        }
        if (d < last) v.matrix.rows = multiply(call, name, v.matrix.rows, length);
    }
    multiply(call, name, v.matrix.rows, cols);
    return v;
}

/* All zeros for an optional tensor that is absent, and after a failure. */
static view open_tensor(mk_call *call, const char *name, const moekit_tensor *tensor,
                        unsigned spec) {
    if (!tensor && !(spec & MK_OPTIONAL))
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected a tensor, got null", name);
    if (!tensor || call->status) return (view){0};
    if (tensor->ndim < 0 || tensor->ndim > MAX_DIMENSIONS || (tensor->ndim && !tensor->shape)) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "%s: expected a shape of 0 to %d dimensions, got %d at %p", name, MAX_DIMENSIONS,
                tensor->ndim, (void *)tensor->shape);
        return (view){0};
    }
    mk_type type = mk_check_dtype(call, name, tensor->dtype, spec);
    check_device(call, name, tensor->device);
    return merge_dimensions(call, name, tensor, type);
}

static void check_shape(mk_call *call, const char *name, const moekit_tensor *tensor, const view *v,
                        int64_t rows, int64_t cols) {
    if (tensor->ndim == 0)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected at least one dimension, got a scalar",
                name);
    int64_t expected[] = {rows == MK_ANY ? v->matrix.rows : rows,
                          cols == MK_ANY ? v->matrix.cols : cols};
    if (call->status || (expected[0] == v->matrix.rows && expected[1] == v->matrix.cols)) return;
    char wanted[TEXT], got[TEXT];
    mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected shape [%s], got [%s]", name,
            list_sizes(wanted, expected, 2), list_sizes(got, tensor->shape, tensor->ndim));
}

static void refuse_strides(mk_call *call, const char *name, const moekit_tensor *tensor,
                           const char *expected) {
    char shape[TEXT], strides[TEXT];
    if (call->status) return;
    mk_fail(call, MOEKIT_ERROR_LAYOUT, "%s: expected %s, got shape [%s] with strides [%s]", name,
            expected, list_sizes(shape, tensor->shape, tensor->ndim),
            list_sizes(strides, tensor->strides, tensor->strides ? tensor->ndim : 0));
}

static int64_t magnitude(int64_t value) { return value < 0 ? -value : value; }

static uintptr_t check_address(mk_call *call, const char *name, const moekit_tensor *tensor,
                               int64_t size) {
    uintptr_t address = (uintptr_t)tensor->data + tensor->byte_offset;
    if (!tensor->data)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected data, got a null pointer", name);
    if (address & (uintptr_t)(size - 1))
        mk_fail(call, MOEKIT_ERROR_LAYOUT,
                "%s: expected %" PRId64 "-byte alignment, got address 0x%" PRIxPTR, name, size,
                address);
    return address;
}

/* Checks where the elements lie. An empty tensor keeps a null pointer, whatever it was given. */
static mk_matrix place(mk_call *call, const char *name, const moekit_tensor *tensor, view v,
                       unsigned spec, bool any_col_stride) {
    mk_matrix m = v.matrix;
    if (call->status) return (mk_matrix){0};
    if (m.rows == 0 || m.cols == 0 || call->shapes_only)
        return (mk_matrix){NULL, m.rows, m.cols, 0, m.type};
    int64_t size = mk_size(m.type);
    if (!v.merged) refuse_strides(call, name, tensor, "one stride through the leading dimensions");
    if (!any_col_stride && v.col_stride != size)
        refuse_strides(call, name, tensor, "a contiguous last dimension");
    if ((spec & MK_CONTIGUOUS) && m.stride != m.cols * size)
        refuse_strides(call, name, tensor, "a contiguous tensor");

    int64_t down = multiply(call, name, m.rows - 1, m.stride),
            across = multiply(call, name, m.cols - 1, v.col_stride);
    bool rows_apart = m.rows == 1 || magnitude(m.stride) >= magnitude(across) + size;
    bool cols_apart = m.stride != 0 && magnitude(v.col_stride) >= magnitude(down) + size;
    if ((spec & MK_OUTPUT) && (v.col_stride == 0 || !(rows_apart || cols_apart))) {
        refuse_strides(call, name, tensor, "an output whose elements do not overlap");
    }

    uintptr_t address = check_address(call, name, tensor, size);
    uintptr_t begin = address + (uintptr_t)(mk_min(down, 0) + mk_min(across, 0));
    uintptr_t run = (uintptr_t)(magnitude(across) + size);
    mk_check_span(call, (mk_span){name, begin, begin + (uintptr_t)magnitude(down) + run, run,
                                  (uintptr_t)magnitude(m.stride), (spec & MK_OUTPUT) != 0,
                                  spec & MK_IN_PLACE ? address : 0});
    if (call->status) return (mk_matrix){0};
    m.data = (char *)tensor->data + tensor->byte_offset;
    return m;
}

mk_matrix mk_check_matrix(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t rows, int64_t cols) {
    view v = open_tensor(call, name, tensor, spec);
    if (!tensor || call->status) return (mk_matrix){0};
    check_shape(call, name, tensor, &v, rows, cols);
    return place(call, name, tensor, v, spec, false);
}

mk_matrix mk_check_vector(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t length) {
    view v = open_tensor(call, name, tensor, spec);
    if (!tensor || call->status) return (mk_matrix){0};
    int64_t count = v.matrix.rows * v.matrix.cols;
    if (length != MK_ANY && count != length) {
        char got[TEXT];
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected shape [%" PRId64 "], got [%s]", name,
                length, list_sizes(got, tensor->shape, tensor->ndim));
    }
    mk_matrix m = place(call, name, tensor, v, spec | MK_CONTIGUOUS, false);
    return call->status ? m : (mk_matrix){m.data, 1, count, 0, m.type};
}

int32_t *mk_check_ints(mk_call *call, const char *name, const moekit_tensor *tensor, unsigned spec,
                       int64_t length) {
    return (int32_t *)mk_check_vector(call, name, tensor, spec, length).data;
}

mk_scales mk_check_scales(mk_call *call, const char *name, const moekit_tensor *tensor,
                          unsigned spec, int64_t rows, int64_t cols) {
    const unsigned formats = MK_TYPE(MK_F32) | MK_TYPE(MK_U8) | MK_TYPE(MK_E8M0) | MK_TYPE(MK_I32);
    view v = open_tensor(call, name, tensor, spec & formats ? spec : spec | formats);
    if (!tensor || call->status) return (mk_scales){0};
    int64_t blocks = mk_ceil_div(cols, MK_BLOCK);
    check_shape(call, name, tensor, &v, rows,
                v.matrix.type == MK_I32 ? mk_ceil_div(blocks, 4) : blocks);
    mk_matrix m = place(call, name, tensor, v, spec, true);
    return (mk_scales){m.data, blocks, m.stride, v.col_stride, m.type, m.type != MK_F32, 0, 0};
}

/* Whether each dimension steps over all that the dimensions with shorter strides cover. */
static bool elements_apart(const mk_stack *s) {
    for (int d = 0; d < 3; d++) {
        int64_t covered = mk_size(s->type);
        for (int other = 0; other < 3; other++) {
            if (other != d && magnitude(s->strides[other]) <= magnitude(s->strides[d]))
                covered += (s->shape[other] - 1) * magnitude(s->strides[other]);
        }
        if (s->shape[d] > 1 && magnitude(s->strides[d]) < covered) return false;
    }
    return true;
}

/* Its runs are contiguous lines if one stride steps through them all, or else whole matrices. So
 * the two halves of one stack, cut either way, do not count as overlapping. */
static mk_span span_of_stack(const char *name, const mk_stack *s, bool written) {
    const int64_t size = mk_size(s->type);
    const int along = s->strides[2] == size && s->shape[2] > 1 ? 2 : 1, across = 3 - along;
    int64_t lowest = 0, reach[3];
    for (int d = 0; d < 3; d++) {
        reach[d] = (s->shape[d] - 1) * magnitude(s->strides[d]);
        if (s->strides[d] < 0) lowest -= reach[d];
    }
    const bool by_lines =
        s->shape[0] == 1 || s->strides[0] == s->shape[across] * s->strides[across];
    const uintptr_t begin = (uintptr_t)s->data + (uintptr_t)lowest;
    return (mk_span){.name = name,
                     .begin = begin,
                     .end = begin + (uintptr_t)(reach[0] + reach[1] + reach[2] + size),
                     .run = (uintptr_t)(reach[along] + (by_lines ? 0 : reach[across]) + size),
                     .step = (uintptr_t)magnitude(s->strides[by_lines ? across : 0]),
                     .written = written};
}

mk_stack mk_check_stack(mk_call *call, const char *name, const moekit_tensor *tensor,
                        unsigned spec) {
    const mk_type type = open_tensor(call, name, tensor, spec).matrix.type;
    if (!call->status && tensor && tensor->ndim != 3)
        mk_fail(call, MOEKIT_ERROR_VALUE, "%s: expected three dimensions, got %d", name,
                tensor->ndim);
    if (call->status || !tensor) return (mk_stack){0};
    const int64_t size = mk_size(type);
    mk_stack s = {(char *)((uintptr_t)tensor->data + tensor->byte_offset), type, {0}, {0}};
    int64_t dense = size;
    for (int d = 2; d >= 0; dense = multiply(call, name, dense, s.shape[d--])) {
        s.shape[d] = tensor->shape[d];
        s.strides[d] = tensor->strides && s.shape[d] > 1 && !call->shapes_only
                           ? multiply(call, name, tensor->strides[d], size)
                           : dense;
        if (d > 0 && s.shape[d] == 1) s.strides[d] = size;
        multiply(call, name, mk_max(s.shape[d] - 1, 0), s.strides[d]);
    }
    if (call->status) return (mk_stack){0};
    if (dense == 0 || call->shapes_only) return s;
    if ((spec & MK_CONTIGUOUS) && s.strides[2] != size)
        refuse_strides(call, name, tensor, "a contiguous last dimension");
    const bool has_lines = s.strides[1] == size || s.strides[2] == size;
    if (!has_lines && !(spec & MK_ANY_STRIDES))
        refuse_strides(call, name, tensor, "one of the last two dimensions to be contiguous");
    if ((spec & MK_OUTPUT) && !elements_apart(&s))
        refuse_strides(call, name, tensor, "an output whose elements do not overlap");
    check_address(call, name, tensor, size);
    mk_span span = span_of_stack(name, &s, (spec & MK_OUTPUT) != 0);
    if (spec & MK_ANY_STRIDES) span.run = span.step = span.end - span.begin;
    mk_check_span(call, span);
    return call->status ? (mk_stack){0} : s;
}
