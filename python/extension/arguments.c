#include "arguments.h"

#include <string.h>

/* The parts of DLPack 1.x's structs that are read here. */
typedef struct {
    uint32_t major, minor;
    void *manager, *deleter;
    uint64_t flags;
    moekit_tensor tensor;
} versioned_tensor;
enum { READ_ONLY = 1 };

typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owned, *import_owned;
    int (*view)(void *object, moekit_tensor *tensor);
    int (*current_stream)(int32_t device_type, int32_t device_index, void **stream);
} exchange_table;

typedef int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, moekit_task task,
                                      void *argument);

static void run_on_torch_threads(void *pool, int64_t count, int64_t grain, moekit_task task,
                                 void *argument) {
    ((torch_parallel_for)pool)(0, count, grain, task, argument);
}

void begin_reading(reader *r, PyObject *const *values, Py_ssize_t count) {
    r->tensor_count = r->owner_count = 0;
    r->failed = count < 2 || !PyTuple_Check(values[0]) || PyTuple_Size(values[0]) != 4;
    r->next = r->end = values;
    if (r->failed) {
        PyErr_SetString(PyExc_TypeError, "expected a host and an operation's arguments");
        return;
    }
    r->next = values + 1;
    r->end = values + count;
    r->first = values[1];
    r->context = (moekit_context){.size = sizeof r->context,
                                  .pool = PyLong_AsVoidPtr(PyTuple_GetItem(values[0], 0))};
    r->context.parallel_for = r->context.pool ? run_on_torch_threads : NULL;
    r->stream = PyTuple_GetItem(values[0], 1);
    r->context.stream = r->stream == Py_None ? NULL : PyLong_AsVoidPtr(r->stream);
    r->allocate = PyTuple_GetItem(values[0], 2);
    r->foreign_stream = PyTuple_GetItem(values[0], 3) == Py_True;
}

void end_reading(reader *r) {
    for (int i = 0; i < r->owner_count; i++) Py_DECREF(r->owners[i]);
}

static PyObject *next_value(reader *r) {
    return r->failed || r->next == r->end ? Py_None : *r->next++;
}

void skip(reader *r) { next_value(r); }

const char *peek_text(const reader *r) {
    if (r->failed || r->next == r->end || !PyUnicode_Check(*r->next)) return "";
    const char *text = PyUnicode_AsUTF8AndSize(*r->next, NULL);
    if (!text) PyErr_Clear();
    return text ? text : "";
}

bool read_none(reader *r) {
    bool none = r->failed || r->next == r->end || *r->next == Py_None;
    if (none) skip(r);
    return none;
}

static void refuse(reader *r, PyObject *kind, const char *name, const char *expected,
                   PyObject *value) {
    if (r->failed) return;
    PyErr_Clear();
    PyErr_Format(kind, "%s: expected %s, got %.80R", name, expected, value);
    r->failed = true;
}

/* A producer's fast path, or null. The lookup is remembered for the latest type. */
static const exchange_table *exchange_table_of(PyObject *array) {
    static PyObject *known_type;
    static const exchange_table *known_table;
    PyObject *type = (PyObject *)Py_TYPE(array);
    if (type == known_type) return known_table;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__"),
             *forgotten = known_type;
    const exchange_table *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    PyErr_Clear();
    Py_XDECREF(capsule);
    table = table && table->major == 1 && table->view ? table : NULL;
    known_type = Py_NewRef(type);
    known_table = table;
    Py_XDECREF(forgotten);
    return table;
}

/* As the protocol says, a producer that knows no versions is asked again without one. */
static PyObject *export_capsule(const reader *r, PyObject *array) {
    PyObject *method = PyObject_GetAttrString(array, "__dlpack__");
    if (!method) return NULL;
    PyObject *none = PyTuple_New(0),
             *keywords = Py_BuildValue("{sOs(ii)}", "stream", r->stream, "max_version", 1, 0);
    PyObject *capsule = none && keywords ? PyObject_Call(method, none, keywords) : NULL;
    if (!capsule && keywords && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Clear();
        PyDict_DelItemString(keywords, "max_version");
        capsule = PyObject_Call(method, none, keywords);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(none);
    Py_DECREF(method);
    return capsule;
}

static bool view_through_capsule(reader *r, PyObject *array, bool written, moekit_tensor *tensor) {
    PyObject *capsule = export_capsule(r, array);
    if (!capsule) return false;
    /* The capsule is only borrowed from: dropping it later releases the array. */
    r->owners[r->owner_count++] = capsule;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        *tensor = *(moekit_tensor *)PyCapsule_GetPointer(capsule, "dltensor");
        return true;
    }
    const versioned_tensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!versioned) return false;
    if (written && (versioned->flags & READ_ONLY) && !r->foreign_stream) {
        PyErr_Format(PyExc_ValueError, "out: expected a writable array, got a read-only one");
        r->failed = true;
        return false;
    }
    *tensor = versioned->tensor;
    return true;
}

static void blame(reader *r, const char *name, PyObject *array) {
    PyObject *kind = NULL, *reason = NULL, *traceback = NULL;
    PyErr_Fetch(&kind, &reason, &traceback);
    PyErr_Format(PyExc_TypeError, "%s: expected an array that DLPack can share, got %R (%.300S)",
                 name, (PyObject *)Py_TYPE(array), reason ? reason : Py_None);
    Py_XDECREF(kind);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    r->failed = true;
}

static const moekit_tensor *view(reader *r, const char *name, PyObject *array, bool written) {
    if (array == Py_None) return NULL;
    moekit_tensor *tensor = &r->tensors[r->tensor_count++];
    const exchange_table *table = exchange_table_of(array);
    bool viewed =
        table ? table->view(array, tensor) == 0 : view_through_capsule(r, array, written, tensor);
    if (viewed && table && r->tensor_count == 1 && tensor->device.type == MOEKIT_CUDA) {
        viewed = table->current_stream(MOEKIT_CUDA, tensor->device.index, &r->context.stream) == 0;
    }
    if (!viewed && !r->failed) blame(r, name, array);
    return viewed ? tensor : NULL;
}

const moekit_tensor *read_input(reader *r, const char *name) {
    return view(r, name, next_value(r), false);
}

const moekit_tensor *read_output(reader *r) { return view(r, "out", next_value(r), true); }

void give_workspace(reader *r, size_t bytes) {
    if (r->failed || bytes == 0) return;
    PyObject *array = PyObject_CallFunction(r->allocate, "On", r->first, (Py_ssize_t)bytes);
    r->failed = !array;
    if (!array) return;
    r->owners[r->owner_count++] = array;
    const moekit_tensor *tensor = view(r, "workspace", array, true);
    r->context.workspace = tensor ? (char *)tensor->data + tensor->byte_offset : NULL;
    r->context.workspace_size = bytes;
}

int64_t read_int(reader *r, const char *name) {
    PyObject *value = next_value(r);
    long long number = r->failed ? 0 : PyLong_AsLongLong(value);
    if (number == -1 && PyErr_Occurred()) {
        refuse(r, PyErr_ExceptionMatches(PyExc_OverflowError) ? PyExc_ValueError : PyExc_TypeError,
               name, "a 64-bit integer", value);
    }
    return number;
}

int32_t read_positive(reader *r, const char *name) {
    int64_t number = read_int(r, name);
    if (!r->failed && (number < 1 || number > INT32_MAX))
        refuse(r, PyExc_ValueError, name, "1 to 2147483647", r->next[-1]);
    return (int32_t)number;
}

float read_float(reader *r, const char *name) {
    PyObject *value = next_value(r);
    double number = r->failed ? 0 : PyFloat_AsDouble(value);
    if (number == -1 && PyErr_Occurred()) refuse(r, PyExc_TypeError, name, "a number", value);
    return (float)number;
}

float read_nonzero(reader *r, const char *name) {
    float number = read_float(r, name);
    if (!r->failed && number == 0)
        refuse(r, PyExc_ValueError, name, "a number other than 0", r->next[-1]);
    return number;
}

bool read_flag(reader *r) {
    PyObject *value = next_value(r);
    int truth = PyObject_IsTrue(value);
    if (truth < 0) refuse(r, PyExc_TypeError, "a flag", "True or False", value);
    return truth > 0;
}

int32_t read_choice(reader *r, const char *name, const char *const *choices) {
    PyObject *value = next_value(r);
    for (int32_t i = 0; PyUnicode_Check(value) && choices[i]; i++) {
        if (PyUnicode_CompareWithASCIIString(value, choices[i]) == 0) return i;
    }
    char expected[160] = "one of";
    for (int i = 0; choices[i]; i++) {
        size_t used = strlen(expected);
        snprintf(expected + used, sizeof expected - used, "%s '%s'", i ? "," : "", choices[i]);
    }
    refuse(r, PyExc_ValueError, name, expected, value);
    return 0;
}
