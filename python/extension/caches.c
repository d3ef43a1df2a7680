/* Caches of experts. PyTorch's operators take only arrays and scalars, so a call names its cache by
 * a number, which no other cache ever gets. */
#include "binding.h"

enum { MATRICES = 3, PARTS = 4, TENSORS = MATRICES * PARTS };

/* By number: a capsule, whose context is `watch`. A call holds it too, and so outlasts closing. */
static PyObject *open_caches;

static void destroy(PyObject *capsule) {
    moekit_cache_destroy(PyCapsule_GetPointer(capsule, NULL));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *find(long long number) {
    PyObject *key = PyLong_FromLongLong(number),
             *capsule = key && open_caches ? PyDict_GetItem(open_caches, key) : NULL;
    Py_XDECREF(key);
    if (capsule) return Py_NewRef(capsule);
    return PyErr_Format(PyExc_ValueError, "cache: expected an open one, got one that is closed");
}

bool borrow_cache(eager_call *e) {
    arguments *a = &e->call.arguments;
    if (!a->cache) return true;
    PyObject *capsule = find(a->cache);
    if (!capsule) return false;
    e->owners[e->owner_count++] = capsule;
    a->ffn.cache = PyCapsule_GetPointer(capsule, NULL);
    PyObject *none = PyObject_CallFunction(PyCapsule_GetContext(capsule), "K",
                                           (uintptr_t)a->gate_up->data + a->gate_up->byte_offset);
    Py_XDECREF(none);
    return none != NULL;
}

typedef struct {
    operand tensors[TENSORS];
    moekit_quantization quantizations[MATRICES];
    moekit_ffn_options options;
} layer_views;

static int64_t number_of_format(const char *name) {
    const moekit_format *f = FORMATS;
    while (f->name && strcmp(f->name, name) != 0) f++;
    return f->name ? f->format : -1;
}

/* A matrix is its name, its format's or None, and its four parts, of which any may be None. */
static bool read_matrix(eager_call *e, PyObject *given, PyObject *kept, operand *views,
                        moekit_quantization *q, const moekit_tensor **codes) {
    const char *name = NULL, *format = NULL;
    PyObject *parts[PARTS];
    if (!PyArg_ParseTuple(given, "szOOOO", &name, &format, parts, parts + 1, parts + 2, parts + 3))
        return false;
    const moekit_tensor **fields[PARTS] = {codes, &q->scales, &q->global_scales, &q->zero_points};
    *q = (moekit_quantization){format ? sizeof *q : 0,
                               .format = format ? number_of_format(format) : 0};
    for (int i = 0; i < PARTS; i++) {
        if (parts[i] == Py_None) continue;
        views[i].label = name;
        bool is_read = admit(e, parts[i], &views[i], false, false);
        for (; e->owner_count; Py_DECREF(e->owners[--e->owner_count]))
            is_read = is_read && !PyList_Append(kept, e->owners[e->owner_count - 1]);
        if (!is_read) return false;
        *fields[i] = &views[i].tensor;
    }
    return true;
}

static bool read_layer(eager_call *e, PyObject *given, PyObject *kept, layer_views *v,
                       moekit_cache_layer *layer) {
    moekit_ffn_options *o = &v->options;
    const moekit_tensor **codes[MATRICES] = {&layer->gate_up, &o->up, &layer->down};
    const moekit_quantization **quantizations[MATRICES] = {
        &o->gate_up_quantization, &o->up_quantization, &o->down_quantization};
    o->size = sizeof *o;
    layer->options = o;
    for (ptrdiff_t m = 0; m < MATRICES; m++) {
        PyObject *matrix = PyTuple_GetItem(given, m);
        moekit_quantization *q = &v->quantizations[m];
        if (!matrix || !read_matrix(e, matrix, kept, v->tensors + m * PARTS, q, codes[m]))
            return false;
        *quantizations[m] = q->size ? q : NULL;
    }
    return true;
}

static PyObject *keep_open(moekit_cache *cache, PyObject *watch) {
    static long long last_number;
    PyObject *capsule = PyCapsule_New(cache, NULL, destroy),
             *number = PyLong_FromLongLong(++last_number);
    if (!capsule) moekit_cache_destroy(cache);
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(watch));
    if (!open_caches) open_caches = PyDict_New();
    if (!capsule || !number || !open_caches || PyDict_SetItem(open_caches, number, capsule))
        Py_CLEAR(number);
    Py_XDECREF(capsule);
    return number;
}

/* `watch` keeps the arrays alive, and is told the address of each call's gate_up. */
static PyObject *cache_create(PyObject *module, PyObject *values) {
    (void)module;
    eager_call e = {0};
    PyObject *given = NULL, *watch = NULL, *number = NULL;
    moekit_cache_options options = {.size = sizeof options};
    moekit_device device;
    long long memory = 0;
    if (!PyArg_ParseTuple(values, "O!O!LiiLdO", &PyTuple_Type, &e.host, &PyList_Type, &given,
                          &memory, &device.type, &device.index, &options.threads, &options.timeout,
                          &watch))
        return NULL;
    const Py_ssize_t count = PyList_Size(given);
    layer_views *views = calloc((size_t)count + 1, sizeof *views);
    moekit_cache_layer *layers = calloc((size_t)count + 1, sizeof *layers);
    PyObject *kept = views && layers ? PyList_New(0) : PyErr_NoMemory();
    bool is_read = views && layers && kept && open_gate(&e);
    for (Py_ssize_t i = 0; is_read && i < count; i++)
        is_read = read_layer(&e, PyList_GetItem(given, i), kept, &views[i], &layers[i]);
    if (e.detour) PyErr_SetString(PyExc_TypeError, "layers: expected plain arrays with data");
    if (is_read) {
        moekit_cache *cache = NULL;
        PyThreadState *released = PyEval_SaveThread();
        const moekit_status status =
            moekit_cache_create(layers, count, (size_t)memory, device, &options, &cache);
        PyEval_RestoreThread(released);
        number = status ? raise_status(status) : keep_open(cache, watch);
    }
    Py_XDECREF(kept);
    free(views);
    free(layers);
    return number;
}

/* Gives the counts, or else clears. */
static PyObject *hold_still(PyObject *number, bool clears) {
    PyObject *capsule = find(PyLong_AsLongLong(number));
    if (!capsule) return NULL;
    moekit_cache *cache = PyCapsule_GetPointer(capsule, NULL);
    moekit_cache_counts c = {0};
    PyThreadState *released = PyEval_SaveThread();
    const moekit_status status = clears ? moekit_cache_clear(cache) : moekit_cache_count(cache, &c);
    PyEval_RestoreThread(released);
    PyObject *result =
        status ? raise_status(status) : Py_BuildValue("LLL", c.hits, c.misses, c.uploads);
    Py_DECREF(capsule);
    return result;
}

static PyObject *cache_counts(PyObject *module, PyObject *number) {
    (void)module;
    return hold_still(number, false);
}

static PyObject *cache_clear(PyObject *module, PyObject *number) {
    (void)module;
    return hold_still(number, true);
}

static PyObject *cache_close(PyObject *module, PyObject *number) {
    (void)module;
    return PyDict_DelItem(open_caches, number) ? NULL : Py_NewRef(Py_None);
}

PyMethodDef cache_methods[] = {{"cache_create", cache_create, METH_VARARGS, NULL},
                               {"cache_counts", cache_counts, METH_O, NULL},
                               {"cache_clear", cache_clear, METH_O, NULL},
                               {"cache_close", cache_close, METH_O, NULL},
                               {0}};
