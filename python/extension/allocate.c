/* New arrays of the caller's library, on the device of the call's first array, and workspace. */
#include "binding.h"

#include <sys/mman.h>

/* From this size on, glibc maps new memory for every block, and faulting it in 4 KiB at a time
 * takes longer than a kernel takes to fill it. Linux may ignore the advice. */
static void ask_for_huge_pages(void *memory, double bytes) {
    enum { ALWAYS_MAPPED = 32 << 20, HUGE_PAGE = 2 << 20 };
    if (bytes < ALWAYS_MAPPED) return;
    const size_t skipped = -(uintptr_t)memory % HUGE_PAGE;
    madvise((char *)memory + skipped, ((size_t)bytes - skipped) / HUGE_PAGE * HUGE_PAGE,
            MADV_HUGEPAGE);
}

/* malloc's alignment is the 16 bytes that a workspace needs. */
void *allocate_scratch(size_t bytes) {
    _Static_assert(_Alignof(max_align_t) >= 16, "a workspace is 16-byte aligned");
    void *scratch = malloc(bytes);
    if (scratch) ask_for_huge_pages(scratch, (double)bytes);
    return scratch;
}

/* The host's quick allocator for the call's device, borrowed, or None if it has none. */
static PyObject *quick_allocator(const eager_call *e) {
    PyObject *quick = PyTuple_GetItem(e->host, HOST_QUICK);
    const moekit_device device = e->call.operands[0].tensor.device;
    if (quick == Py_None) return Py_None;
    if (device.type == MOEKIT_CPU) return PyTuple_GetItem(quick, QUICK_CPU);
    if (device.type != MOEKIT_CUDA) return Py_None;
    PyObject *current = PyObject_CallNoArgs(PyTuple_GetItem(quick, QUICK_CURRENT_GPU));
    const bool is_current = current && PyLong_AsLong(current) == device.index;
    Py_XDECREF(current);
    PyErr_Clear();
    return is_current ? PyTuple_GetItem(quick, QUICK_GPU) : Py_None;
}

static PyObject *strides_of(call *c, const output *wanted) {
    const int rank = rank_of(&wanted->shape);
    PyObject *strides = PyTuple_New(rank);
    size stride = exactly(1);
    for (int step = rank - 1; strides && step >= 0; step--) {
        /* Turning swaps the last two dimensions, whose indices add up to 2 * rank - 3. */
        const bool swaps = wanted->layout == TURNED && step >= rank - 2;
        const int d = swaps ? 2 * rank - 3 - step : step;
        PyObject *item = PyLong_FromLongLong(stride.value);
        if (!item || PyTuple_SetItem(strides, d, item)) Py_CLEAR(strides);
        const size length = size_at(c, &wanted->shape, d);
        if (length.value > 1) stride = times(c, stride, length);
    }
    return strides;
}

/* The quick allocator's arguments. Recent ones are remembered, since building their three tuples
 * takes a third as long as the allocation. */
static PyObject *request_for(eager_call *e, const output *wanted) {
    enum { HASH_BITS = 7, MOST_REMEMBERED_DIMENSIONS = 4 };
    typedef struct {
        int64_t element, layout, rank, lengths[MOST_REMEMBERED_DIMENSIONS];
    } key;
    static struct {
        key key;
        PyObject *request;
    } recent[1 << HASH_BITS];
    const uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15; /* 2^64 over it: Fibonacci hashing */
    key sought = {wanted->element, wanted->layout, rank_of(&wanted->shape), {0}};
    const bool fits = sought.rank <= MOST_REMEMBERED_DIMENSIONS;
    uint64_t hash = wanted->element * GOLDEN_RATIO;
    for (int d = 0; fits && d < sought.rank; d++) {
        sought.lengths[d] = size_at(&e->call, &wanted->shape, d).value;
        hash = ((hash >> 32) + (uint64_t)sought.lengths[d]) * GOLDEN_RATIO;
    }
    const size_t slot = hash >> (64 - HASH_BITS);
    if (recent[slot].request && memcmp(&recent[slot].key, &sought, sizeof sought) == 0)
        return Py_NewRef(recent[slot].request);

    PyObject *dtypes = PyTuple_GetItem(PyTuple_GetItem(e->host, HOST_QUICK), QUICK_DTYPES),
             *request = Py_BuildValue("NNO", sizes_of(&e->call, &wanted->shape),
                                      strides_of(&e->call, wanted),
                                      PyTuple_GetItem(dtypes, wanted->element));
    if (request && fits) {
        PyObject *forgotten = recent[slot].request;
        recent[slot].key = sought;
        recent[slot].request = Py_NewRef(request);
        Py_XDECREF(forgotten);
    }
    return request;
}

static PyObject *allocate_quickly(eager_call *e, const output *wanted) {
    PyObject *request = request_for(e, wanted),
             *array = request ? PyObject_Call(e->allocator, request, NULL) : NULL;
    Py_XDECREF(request);
    return array;
}

PyObject *allocate(eager_call *e, const output *wanted, moekit_tensor *view) {
    if (!e->allocator) e->allocator = quick_allocator(e);
    const bool is_quick = e->allocator != Py_None && wanted->layout != COLUMN_MAJOR;
    PyObject *array =
        is_quick ? allocate_quickly(e, wanted)
                 : PyObject_CallFunction(PyTuple_GetItem(e->host, HOST_ALLOCATE), "ONsi", e->first,
                                         sizes_of(&e->call, &wanted->shape),
                                         ELEMENTS[wanted->element].name, (int)wanted->layout);
    if (array && !view_new(e, array, view)) Py_CLEAR(array);
    if (array && view->device.type == MOEKIT_CPU)
        ask_for_huge_pages((char *)view->data + view->byte_offset, (double)leading_size(view) *
                                                                       (double)last_size(view) *
                                                                       view->dtype.bits / 8);
    return array;
}
