/* The gate that every array passes, its view through DLPack, and new arrays.
 *
 * DLPack shows a PyTorch tensor's memory and nothing else: not a subclass's meaning, a pending
 * negation, a tangent or a mode that wants to see the call. The gate lets through only tensors that
 * are what their memory says, and sends the rest on a detour through Python. */
#include "binding.h"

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

typedef struct {
    PyObject *type;
    const exchange_table *table; /* the producer's fast path, or null */
    bool is_torch;
} producer;

/* Interned, as a type's cache misses on a new string and then keeps it. */
static struct { PyObject *dlpack, *is_neg, *requires_grad, *storage_offset, *cpu, *cuda; } names;

bool prepare_arrays(void) {
    return (names.dlpack = PyUnicode_InternFromString("__dlpack__")) &&
           (names.is_neg = PyUnicode_InternFromString("is_neg")) &&
           (names.requires_grad = PyUnicode_InternFromString("requires_grad")) &&
           (names.storage_offset = PyUnicode_InternFromString("storage_offset")) &&
           (names.cpu = PyUnicode_InternFromString("cpu")) &&
           (names.cuda = PyUnicode_InternFromString("cuda"));
}

/* The latest few types are remembered. */
static producer producer_of(PyObject *array) {
    enum { REMEMBERED = 4 };
    static producer known[REMEMBERED];
    static int oldest;
    PyObject *type = (PyObject *)Py_TYPE(array);
    for (int i = 0; i < REMEMBERED; i++) {
        if (known[i].type == type) return known[i];
    }
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const exchange_table *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    PyErr_Clear();
    Py_XDECREF(capsule);
    const producer found = {Py_NewRef(type),
                            table && table->major == 1 && table->view ? table : NULL,
                            PyObject_HasAttrString(type, "__torch_function__")};
    PyObject *forgotten = known[oldest].type;
    known[oldest] = found;
    oldest = (oldest + 1) % REMEMBERED;
    Py_XDECREF(forgotten);
    return found;
}

/* As the protocol says, a producer that knows no versions is asked again without one. */
static PyObject *export_capsule(PyObject *array, PyObject *stream) {
    PyObject *method = PyObject_GetAttr(array, names.dlpack);
    if (!method) return NULL;
    PyObject *none = PyTuple_New(0),
             *keywords = Py_BuildValue("{sOs(ii)}", "stream", stream, "max_version", 1, 0);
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

static bool view(eager_call *e, PyObject *array, producer from, moekit_tensor *tensor,
                 bool *read_only) {
    if (from.table) return from.table->view(array, tensor) == 0;
    PyObject *capsule = export_capsule(array, PyTuple_GetItem(e->host, HOST_STREAM));
    if (!capsule) return false;
    /* The capsule is only borrowed from: dropping it later releases the array. */
    e->owners[e->owner_count++] = capsule;
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        *tensor = *(moekit_tensor *)PyCapsule_GetPointer(capsule, "dltensor");
        return true;
    }
    const versioned_tensor *versioned = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!versioned) return false;
    *tensor = versioned->tensor;
    *read_only = versioned->flags & READ_ONLY;
    return true;
}

static bool blame(const char *label, PyObject *array) {
    PyObject *kind = NULL, *reason = NULL, *traceback = NULL, *name = NULL;
    PyErr_Fetch(&kind, &reason, &traceback);
    if (PyObject_HasAttr(array, names.dlpack)) {
        PyErr_Format(PyExc_TypeError,
                     "%s: expected an array that DLPack can share, got %R (%.300S)", label,
                     (PyObject *)Py_TYPE(array), reason ? reason : Py_None);
    } else if ((name = PyObject_GetAttrString((PyObject *)Py_TYPE(array), "__name__"))) {
        PyErr_Format(PyExc_TypeError, "%s: expected an array, got %S", label, name);
    }
    Py_XDECREF(name);
    Py_XDECREF(kind);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    return false;
}

/* Takes a new reference, or null. Negative after raising. */
static int truth_of(PyObject *result) {
    const int truth = result == Py_False ? 0 : result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

static bool take_detour(eager_call *e) {
    PyErr_Clear();
    e->detour = UNUSUAL;
    return false;
}

bool open_gate(eager_call *e) {
    PyObject *gate = PyTuple_GetItem(e->host, HOST_GATE);
    e->gate = PyTuple_Check(gate) ? gate : NULL;
    e->tracks_gradients = e->needs_gradient = false;
    if (!e->gate) return true;
    PyObject *probes = PyTuple_GetItem(gate, GATE_PROBES),
             *level = PyDict_GetItem(PyTuple_GetItem(gate, GATE_FORWARD_AD),
                                     PyTuple_GetItem(gate, GATE_LEVEL));
    if (!level || PyLong_AsLong(level) >= 0) return take_detour(e);
    for (Py_ssize_t i = 0; i < PyTuple_Size(probes); i++) {
        if (truth_of(PyObject_CallNoArgs(PyTuple_GetItem(probes, i)))) return take_detour(e);
    }
    const int tracks = truth_of(PyObject_CallNoArgs(PyTuple_GetItem(gate, GATE_GRAD_MODE)));
    e->tracks_gradients = tracks > 0;
    return tracks >= 0;
}

/* A view of no storage lies at its offset from null. No tensor is a terabyte long, so only an
 * address below that is worth the question. */
static bool lacks_storage(PyObject *array, const moekit_tensor *t) {
    const uint64_t address = (uintptr_t)t->data + t->byte_offset;
    if (address >> 40 || (t->ndim && leading_size(t) == 0) || (t->ndim && last_size(t) == 0))
        return false;
    PyObject *offset = PyObject_CallMethodObjArgs(array, names.storage_offset, NULL);
    const uint64_t elements = offset ? PyLong_AsUnsignedLongLong(offset) : 0;
    Py_XDECREF(offset);
    PyErr_Clear();
    return !t->data || address == elements * (t->dtype.bits / 8);
}

static bool admit_tensor(eager_call *e, PyObject *array, producer from, operand *into) {
    bool read_only = false;
    if (e->gate ? from.type != PyTuple_GetItem(e->gate, GATE_TENSOR) &&
                      from.type != PyTuple_GetItem(e->gate, GATE_PARAMETER)
                : PyTuple_GetItem(e->host, HOST_GATE) == Py_None)
        return take_detour(e);
    if (!view(e, array, from, &into->tensor, &read_only))
        return e->gate ? take_detour(e) : blame(into->label, array);
    const char *flaw = lacks_storage(array, &into->tensor) ? "no storage" : NULL;
    if (!flaw && truth_of(PyObject_CallMethodObjArgs(array, names.is_neg, NULL)))
        flaw = "a pending negation";
    if (flaw && e->gate) return take_detour(e);
    if (flaw)
        PyErr_Format(PyExc_ValueError, "%s: expected a tensor with data, got one with %s",
                     into->label, flaw);
    return !flaw;
}

static bool note_gradient(eager_call *e, PyObject *array) {
    const int needs = truth_of(PyObject_GetAttr(array, names.requires_grad));
    e->needs_gradient = needs > 0;
    return needs >= 0;
}

bool admit(eager_call *e, PyObject *array, operand *into, bool written, bool differentiable) {
    const producer from = producer_of(array);
    bool read_only = false;
    if (from.is_torch) {
        if (!admit_tensor(e, array, from, into)) return false;
        const bool is_float = into->tensor.dtype.code > MOEKIT_UINT;
        if (e->tracks_gradients && differentiable && is_float && !e->needs_gradient &&
            !note_gradient(e, array))
            return false;
    } else if (written && e->gate) {
        return take_detour(e);
    } else if (!view(e, array, from, &into->tensor, &read_only)) {
        return blame(into->label, array);
    }
    if (written && read_only) {
        PyErr_SetString(PyExc_ValueError, "out: expected a writable array, got a read-only one");
        return false;
    }
    if (e->first) return true;
    e->first = array;
    const moekit_device device = into->tensor.device;
    return !from.table || device.type != MOEKIT_CUDA ||
           from.table->current_stream(MOEKIT_CUDA, device.index, &e->context.stream) == 0;
}

int is_autocast_on(const eager_call *e) {
    PyObject *ask = e->gate ? PyTuple_GetItem(e->gate, GATE_AUTOCAST) : Py_None;
    if (ask == Py_None) return 0;
    const bool on_gpu = e->call.operands[0].tensor.device.type == MOEKIT_CUDA;
    return truth_of(PyObject_CallFunctionObjArgs(ask, on_gpu ? names.cuda : names.cpu, NULL));
}

bool view_new(eager_call *e, PyObject *array, moekit_tensor *tensor) {
    bool read_only = false; /* JAX marks even a new array so */
    return view(e, array, producer_of(array), tensor, &read_only);
}
