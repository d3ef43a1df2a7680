/* Arithmetic on sizes. Numbers saturate. Symbols are never compared, so that no framework has to
 * know their values. */
#include "table.h"

static PyObject *boxed(size s) {
    return s.symbol ? Py_NewRef(s.symbol) : PyLong_FromLongLong(s.value);
}

/* A null `function` is the framework's `min`. */
static size in_python(call *c, binaryfunc function, size a, size b) {
    if (c->symbol_count == MOST_SYMBOLS) complain(c, "%s: too many symbols", c->operation->name);
    if (c->complaint[0]) return exactly(0);
    PyObject *left = boxed(a), *right = boxed(b), *result = NULL;
    if (left && right)
        result = function ? function(left, right)
                          : PyObject_CallFunctionObjArgs(c->minimum, left, right, NULL);
    Py_XDECREF(left);
    Py_XDECREF(right);
    if (result) c->symbols[c->symbol_count++] = result;
    if (!result) complain(c, "%s: cannot size the outputs", c->operation->name);
    return (size){0, result};
}

size plus(call *c, size a, size b) {
    if (a.symbol || b.symbol) return in_python(c, PyNumber_Add, a, b);
    return exactly(__builtin_add_overflow(a.value, b.value, &a.value) ? INT64_MAX : a.value);
}

size times(call *c, size a, size b) {
    if (a.symbol || b.symbol) return in_python(c, PyNumber_Multiply, a, b);
    return exactly(__builtin_mul_overflow(a.value, b.value, &a.value) ? INT64_MAX : a.value);
}

size divided(call *c, size a, size b) {
    if (!b.symbol && b.value < 2) return b.value == 1 ? a : exactly(0);
    if (a.symbol || b.symbol) return in_python(c, PyNumber_FloorDivide, a, b);
    return exactly(a.value / b.value);
}

size divided_up(call *c, size a, size b) {
    return divided(c, plus(c, a, plus(c, b, exactly(-1))), b);
}

size least(call *c, size a, size b) {
    if (a.symbol || b.symbol) return in_python(c, NULL, a, b);
    return a.value < b.value ? a : b;
}

size within(size a, int64_t limit) {
    return a.symbol || (a.value >= 0 && a.value <= limit) ? a : exactly(0);
}

static void expect_dimensions(call *c, const moekit_tensor *tensor, int count) {
    const char *label = ((const operand *)tensor)->label;
    if (tensor->ndim == 0 && count > 0)
        complain(c, "%s: expected at least one dimension, got a scalar", label);
    if (tensor->ndim < count)
        complain(c, "%s: expected at least %d dimensions, got %d", label, count, tensor->ndim);
}

size dimension(call *c, const moekit_tensor *tensor, int index) {
    expect_dimensions(c, tensor, index < 0 ? -index : index + 1);
    if (c->complaint[0]) return exactly(0);
    index += index < 0 ? tensor->ndim : 0;
    PyObject *symbols = ((const operand *)tensor)->symbolic_shape,
             *item = symbols ? PyTuple_GetItem(symbols, index) : NULL;
    return (size){tensor->shape[index], item && !PyLong_Check(item) ? item : NULL};
}

shape leading(call *c, const moekit_tensor *tensor, int count) {
    expect_dimensions(c, tensor, count);
    return (shape){.source = tensor, .leading = c->complaint[0] ? 0 : tensor->ndim - count};
}

size size_at(call *c, const shape *s, int index) {
    return index < s->leading ? dimension(c, s->source, index) : s->tail[index - s->leading];
}

size count_of(call *c, shape s) {
    size count = exactly(1);
    for (int d = 0; d < rank_of(&s); d++) count = times(c, count, size_at(c, &s, d));
    return count;
}

int64_t last_size(const moekit_tensor *tensor) {
    return tensor && tensor->ndim ? tensor->shape[tensor->ndim - 1] : 0;
}

int64_t leading_size(const moekit_tensor *tensor) {
    int64_t count = 1;
    for (int d = 0; tensor && d < tensor->ndim - 1; d++) {
        if (__builtin_mul_overflow(count, tensor->shape[d], &count)) return INT64_MAX;
    }
    return count;
}
