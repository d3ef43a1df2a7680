/* Expert parallelism: an engine that calls a Python object (see _ep/engine.py), and the calls of a
 * group, which Python holds as an address. */
#include "calls.h"
#include "moekit/engine.h"

typedef struct {
    PyObject *object;
    int ranks;
    char complaint[256];
} bridge;

static const char *complain(bridge *b, PyObject *reason) {
    PyObject *text = PyObject_Str(reason);
    const char *words = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    snprintf(b->complaint, sizeof b->complaint, "%s", words && *words ? words : "interrupted");
    Py_XDECREF(text);
    PyErr_Clear();
    return b->complaint;
}

/* Ends a callback: drops its result and the GIL, and turns an exception into a complaint. */
static const char *leave(bridge *b, PyObject *result, PyGILState_STATE gil) {
    PyObject *kind = NULL, *reason = NULL, *traceback = NULL;
    PyErr_Fetch(&kind, &reason, &traceback);
    const char *complaint = kind ? complain(b, reason ? reason : kind) : NULL;
    Py_XDECREF(kind);
    Py_XDECREF(reason);
    Py_XDECREF(traceback);
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return complaint;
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
    PyObject *result = PyObject_CallMethod(b->object, "gather_bytes", "N",
                                           PyBytes_FromStringAndSize(mine, (Py_ssize_t)bytes));
    copy_out(result, all, bytes * (size_t)b->ranks);
    return leave(b, result, gil);
}

static const char *open_windows(void *state, size_t bytes, void **windows) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(b->object, "open_packed", "n", (Py_ssize_t)bytes);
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
    return leave(b, PyObject_CallMethod(b->object, "start_packed", "N", packed), gil);
}

static const char *finish(void *state, double seconds, int32_t *late) {
    bridge *b = state;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallMethod(b->object, "finish", "d", seconds), *reason = NULL;
    if (result && result != Py_None && PyArg_ParseTuple(result, "iO", late, &reason))
        PyErr_SetObject(PyExc_TimeoutError, reason);
    return leave(b, result, gil);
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

static PyObject *ep_measure(PyObject *module, PyObject *arguments) {
    (void)module;
    int rank = 0, ranks = 0;
    PyObject *values = NULL;
    settings s;
    if (!PyArg_ParseTuple(arguments, "O!ii", &PyTuple_Type, &values, &rank, &ranks) ||
        !read_settings(values, ranks, &s))
        return NULL;
    moekit_ep_sizes sizes = SIZED(moekit_ep_sizes);
    moekit_status status = moekit_ep_measure(&s.options, rank, ranks, &sizes);
    if (status) return raise_status(status);
    return Py_BuildValue("LLLL", sizes.window_bytes, sizes.rows, sizes.local_experts,
                         sizes.route_length);
}

static PyObject *ep_create(PyObject *module, PyObject *arguments) {
    (void)module;
    moekit_engine engine = {.size = sizeof engine,
                            .gather = gather,
                            .open = open_windows,
                            .start = start,
                            .finish = finish,
                            .close = close_engine};
    PyObject *values = NULL, *object = NULL;
    settings s;
    if (!PyArg_ParseTuple(arguments, "O!iiiiO", &PyTuple_Type, &values, &engine.rank, &engine.ranks,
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
    return status ? raise_status(status) : PyLong_FromVoidPtr(ep);
}

/* Returns a buffer's address, shape and row stride. */
static PyObject *ep_buffer(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long ep = 0;
    int which = 0;
    if (!PyArg_ParseTuple(arguments, "Ki", &ep, &which)) return NULL;
    const moekit_tensor *t = moekit_ep_buffer((moekit_ep *)(uintptr_t)ep, which);
    if (!t) return PyErr_Format(PyExc_ValueError, "expected a buffer's number, got %d", which);
    return Py_BuildValue("N(LL)L", PyLong_FromVoidPtr(t->data), t->shape[0], t->shape[1],
                         t->strides[0]);
}

/* The calls below take their inputs, then the group, then options and outputs. */
static moekit_ep *read_group(reader *r) { return (moekit_ep *)(intptr_t)read_int(r, "group"); }

static moekit_ep_handle read_new_handle(reader *r) {
    moekit_ep_handle handle = SIZED(moekit_ep_handle);
    handle.route = read_output(r);
    handle.counts = read_output(r);
    handle.offsets = read_output(r);
    handle.sources = read_output(r);
    handle.cumulative = read_output(r);
    handle.invalid = read_output(r);
    return handle;
}

static moekit_status ep_dispatch(reader *r) {
    const moekit_tensor *x = read_input(r, "x");
    moekit_ep_dispatch_options options = {.size = sizeof options,
                                          .x_scales = read_input(r, "x's scales")};
    const moekit_tensor *ids = read_input(r, "ids");
    moekit_ep *ep = read_group(r);
    options.power_of_two = read_power_of_two(r);
    options.defer = read_flag(r);
    moekit_ep_handle handle = read_new_handle(r);
    const moekit_tensor *rows = read_output(r);
    options.row_scales = read_output(r);
    return CALL(r, moekit_ep_dispatch(ep, x, ids, &options, &handle, rows, &r->context));
}

static moekit_status ep_restore(reader *r) {
    const moekit_tensor *ids = read_input(r, "ids"), *sources = read_input(r, "sources");
    moekit_ep *ep = read_group(r);
    moekit_ep_handle handle = read_new_handle(r);
    return CALL(r, moekit_ep_restore(ep, ids, sources, &handle, &r->context));
}

static moekit_status ep_combine(reader *r) {
    const moekit_tensor *rows = read_input(r, "rows");
    moekit_ep_combine_options options = {.size = sizeof options,
                                         .row_scales = read_input(r, "rows' scales")};
    const moekit_tensor *weights = read_input(r, "weights");
    moekit_ep *ep = read_group(r);
    moekit_ep_handle handle = {.size = sizeof handle, .route = read_input(r, "handle")};
    options.sum_per_rank = read_flag(r);
    options.defer = read_flag(r);
    const moekit_tensor *y = read_output(r);
    return CALL(r, moekit_ep_combine(ep, rows, &handle, weights, &options, y, &r->context));
}

static moekit_status ep_combine_backward(reader *r) {
    const moekit_tensor *grad_y = read_input(r, "grad_y"), *rows = read_input(r, "rows"),
                        *weights = read_input(r, "weights");
    moekit_ep *ep = read_group(r);
    moekit_ep_handle handle = {.size = sizeof handle, .route = read_input(r, "handle")};
    const moekit_tensor *grad_rows = read_output(r), *grad_weights = read_output(r);
    return CALL(r, moekit_ep_combine_backward(ep, grad_y, rows, &handle, weights, grad_rows,
                                              grad_weights, &r->context));
}

/* The array only tells which stream is current. */
static moekit_status on_stream(reader *r,
                               moekit_status (*call)(moekit_ep *, const moekit_context *)) {
    read_input(r, "window");
    moekit_ep *ep = read_group(r);
    return CALL(r, call(ep, &r->context));
}

static moekit_status ep_wait(reader *r) { return on_stream(r, moekit_ep_wait); }
static moekit_status ep_check(reader *r) { return on_stream(r, moekit_ep_check); }
static moekit_status ep_close(reader *r) { return on_stream(r, moekit_ep_close); }

// clang-format off
#define CALLS(X) \
    X(ep_dispatch) X(ep_restore) X(ep_combine) X(ep_combine_backward) X(ep_wait) X(ep_check) X(ep_close)
// clang-format on
CALLS(WRAP)

PyMethodDef group_methods[] = {{"ep_measure", ep_measure, METH_VARARGS, NULL},
                               {"ep_create", ep_create, METH_VARARGS, NULL},
                               {"ep_buffer", ep_buffer, METH_VARARGS, NULL},
                               CALLS(METHOD){0}};
