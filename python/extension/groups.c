/* Expert parallelism: an engine that calls a Python object (see _ep/engine.py), and the making of a
 * group, which Python holds as an address. */
#include "binding.h"
#include "moekit/engine.h"

typedef struct {
    group_end end; /* first, as Python holds its address */
    PyObject *object;
    int ranks;
    char complaint[256];
} bridge;

static const char *note_complaint(bridge *b, PyObject *reason) {
    PyObject *text = PyObject_Str(reason);
    const char *words = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    snprintf(b->complaint, sizeof b->complaint, "%s", words && *words ? words : "interrupted");
    Py_XDECREF(text);
    PyErr_Clear();
    return b->complaint;
}

/* Ends a callback: drops its result and the GIL, and turns an exception into a complaint. The
 * engine keeps the exception, for the caller to raise in place of the error that C makes of it. */
static const char *leave(bridge *b, PyObject *result, PyGILState_STATE gil) {
    PyObject *kind = NULL, *reason = NULL, *traceback = NULL;
    PyErr_Fetch(&kind, &reason, &traceback);
    if (kind) PyErr_NormalizeException(&kind, &reason, &traceback);
    if (traceback) PyException_SetTraceback(reason, traceback);
    if (kind) PyObject_SetAttrString(b->object, "raised", reason);
    const char *complaint = kind ? note_complaint(b, reason) : NULL;
    Py_XDECREF(kind);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return complaint;
}

/* Takes a new reference, or null, for the one argument. The name is interned, as a type's cache
 * misses on a new string and then keeps it. */
static PyObject *call_engine(bridge *b, const char *method, PyObject *argument) {
    PyObject *name = PyErr_Occurred() ? NULL : PyUnicode_InternFromString(method),
             *result = name ? PyObject_CallMethodObjArgs(b->object, name, argument, NULL) : NULL;
    Py_XDECREF(name);
    Py_XDECREF(argument);
    return result;
}

static void copy_out(PyObject *result, void *target, size_t bytes) {
    if (!result) return;
    if (PyBytes_Size(result) == (Py_ssize_t)bytes) {
        memcpy(target, PyBytes_AsString(result), bytes);
    } else {
        PyErr_SetString(PyExc_RuntimeError, "the ranks have different versions of moekit");
    }
}

static const char *gather(void *state, const void *mine, void *all, size_t bytes) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        call_engine(b, "gather_bytes", PyBytes_FromStringAndSize(mine, (Py_ssize_t)bytes));
    copy_out(result, all, bytes * (size_t)b->ranks);
    return leave(b, result, gil);
}

static const char *open_windows(void *state, size_t bytes, void **windows) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = call_engine(b, "open_packed", PyLong_FromSize_t(bytes));
    copy_out(result, windows, sizeof *windows * (size_t)b->ranks);
    return leave(b, result, gil);
}

static const char *start(void *state, const moekit_transfer *transfers, int64_t count,
                         void *stream) {
    (void)stream; /* the one that is current in Python */
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *packed =
        PyBytes_FromStringAndSize((const char *)transfers, (Py_ssize_t)(count * sizeof *transfers));
    return leave(b, call_engine(b, "start_packed", packed), gil);
}

static const char *finish(void *state, double seconds, int32_t *late) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = call_engine(b, "finish", PyFloat_FromDouble(seconds)), *reason = NULL;
    const bool is_late =
        result && result != Py_None && PyArg_ParseTuple(result, "iO", late, &reason);
    const char *lateness = is_late ? note_complaint(b, reason) : NULL,
               *complaint = leave(b, result, gil);
    return is_late ? lateness : complaint;
}

static const char *poll_engine(void *state) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    return leave(b, call_engine(b, "poll", NULL), gil);
}

static void close_engine(void *state, int32_t together) {
    (void)together;
    leave(state, ((bridge *)state)->object, PyGILState_Ensure());
    free(state);
}

typedef struct {
    moekit_ep_options options;
    moekit_tensor placement;
    int64_t shape[2];
} settings;

/* The placement is int64 cells as bytes, or None. */
static bool read_settings(PyObject *values, int ranks, settings *s) {
    moekit_ep_options *o = &s->options;
    PyObject *cells = NULL;
    *o = (moekit_ep_options){.size = sizeof *o, .dtype.lanes = 1};
    if (!PyArg_ParseTuple(values, "LLLLLLLdbbiO", &o->num_experts, &o->top_k, &o->hidden,
                          &o->max_tokens, &o->max_rows, &o->align, &o->window_ranks, &o->timeout,
                          &o->dtype.code, &o->dtype.bits, &o->max_sms, &cells))
        return false;
    if (!PyBytes_Check(cells) || ranks < 1) return true;
    s->shape[0] = ranks;
    s->shape[1] = PyBytes_Size(cells) / 8 / ranks;
    s->placement = (moekit_tensor){
        PyBytes_AsString(cells), {MOEKIT_CPU, 0}, 2, {MOEKIT_INT, 64, 1}, s->shape, NULL, 0};
    o->placement = &s->placement;
    return true;
}

static PyObject *ep_measure(PyObject *module, PyObject *given) {
    (void)module;
    int rank = 0, ranks = 0;
    PyObject *values = NULL;
    settings s;
    if (!PyArg_ParseTuple(given, "O!ii", &PyTuple_Type, &values, &rank, &ranks) ||
        !read_settings(values, ranks, &s))
        return NULL;
    moekit_ep_sizes sizes = {.size = sizeof sizes};
    moekit_status status = moekit_ep_measure(&s.options, rank, ranks, &sizes);
    if (status) return raise_status(status);
    return Py_BuildValue("LLLL", sizes.window_bytes, sizes.rows, sizes.local_experts,
                         sizes.route_length);
}

static PyObject *ep_create(PyObject *module, PyObject *given) {
    (void)module;
    moekit_engine engine = {.size = sizeof engine,
                            .gather = gather,
                            .open = open_windows,
                            .start = start,
                            .finish = finish,
                            .close = close_engine,
                            .poll = poll_engine};
    PyObject *values = NULL, *object = NULL;
    settings s;
    if (!PyArg_ParseTuple(given, "O!iiiiO", &PyTuple_Type, &values, &engine.rank, &engine.ranks,
                          &engine.device.type, &engine.device.index, &object) ||
        !read_settings(values, engine.ranks, &s))
        return NULL;
    bridge *b = malloc(sizeof *b);
    if (!b) return PyErr_NoMemory();
    *b = (bridge){.object = Py_NewRef(object), .ranks = engine.ranks};
    engine.state = b;
    moekit_ep *ep = NULL;
    PyThreadState *released = PyEval_SaveThread();
    moekit_status status = moekit_ep_create(&engine, &s.options, &ep);
    PyEval_RestoreThread(released);
    if (status) return raise_status(status);
    b->end.ep = ep;
    return PyLong_FromVoidPtr(&b->end);
}

/* Returns the turns that an end has taken, whether it can only be closed, and how many failed. */
static PyObject *ep_turns(PyObject *module, PyObject *address) {
    (void)module;
    const group_end *end = PyLong_AsVoidPtr(address);
    if (!end) return NULL;
    return Py_BuildValue("LNL", end->turns, PyBool_FromLong(end->is_broken), end->failures);
}

/* Returns a buffer's address, shape and row stride. */
static PyObject *ep_buffer(PyObject *module, PyObject *given) {
    (void)module;
    unsigned long long ep = 0;
    int which = 0;
    if (!PyArg_ParseTuple(given, "Ki", &ep, &which)) return NULL;
    const moekit_tensor *t = moekit_ep_buffer(((group_end *)(uintptr_t)ep)->ep, which);
    if (!t) return PyErr_Format(PyExc_ValueError, "expected a buffer's number, got %d", which);
    return Py_BuildValue("N(LL)L", PyLong_FromVoidPtr(t->data), t->shape[0], t->shape[1],
                         t->strides[0]);
}

PyMethodDef group_methods[] = {{"ep_measure", ep_measure, METH_VARARGS, NULL},
                               {"ep_create", ep_create, METH_VARARGS, NULL},
                               {"ep_turns", ep_turns, METH_O, NULL},
                               {"ep_buffer", ep_buffer, METH_VARARGS, NULL},
                               {0}};
