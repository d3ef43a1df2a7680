/* moekit._native. */
#include "binding.h"

#include "../../src/cpu/lead.h"

static PyObject *layout_error, *rows_by_name;

PyObject *raise_status(moekit_status status) {
    PyObject *kind = PyExc_RuntimeError;
    if (status == MOEKIT_ERROR_VALUE || status == MOEKIT_ERROR_LIMIT) kind = PyExc_ValueError;
    if (status == MOEKIT_ERROR_DTYPE) kind = PyExc_TypeError;
    if (status == MOEKIT_ERROR_LAYOUT) kind = layout_error;
    if (status == MOEKIT_ERROR_TIMEOUT) kind = PyExc_TimeoutError;
    return PyErr_Format(kind, "%s", moekit_last_error());
}

PyObject *raise_complaint(const call *c) {
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "%s", c->complaint);
}

bool bind_call(call *c, PyObject *name, PyObject *given, PyObject *values[MOST_PARAMETERS]) {
    PyObject *entry = PyDict_GetItem(rows_by_name, name), *key = NULL, *value = NULL;
    if (!entry || !PyDict_Check(given))
        return PyErr_Format(PyExc_TypeError, "expected an operation and a dict, got %R", name);
    begin_call(c, PyLong_AsVoidPtr(PyTuple_GetItem(entry, 0)));
    for (int i = 0; i < MOST_PARAMETERS; i++) values[i] = Py_None;
    PyObject *places = PyTuple_GetItem(entry, 1);
    for (Py_ssize_t at = 0; PyDict_Next(given, &at, &key, &value);) {
        if (value == Py_None) continue;
        PyObject *place = PyDict_GetItemWithError(places, key);
        if (!place) return PyErr_Format(PyExc_TypeError, "%S: is no argument of %S", key, name);
        values[PyLong_AsLong(place)] = value;
    }
    return true;
}

/* Takes a new reference, or null. After a failure the dict is null. */
static void insert(PyObject **dict, const char *key, PyObject *item) {
    if (*dict && (!item || PyDict_SetItemString(*dict, key, item))) Py_CLEAR(*dict);
    Py_XDECREF(item);
}

/* Maps each operation's name to its row's address, and to a dict of its parameters' places. */
static bool index_table(void) {
    rows_by_name = PyDict_New();
    const operation *row = NULL;
    for (int index = 0; rows_by_name && (row = operation_at(index)); index++) {
        PyObject *places = PyDict_New();
        int count = 0;
        for (; row->parameters[count].name; count++)
            insert(&places, row->parameters[count].name, PyLong_FromLong(count));
        insert(&rows_by_name, row->name,
               Py_BuildValue("NN", PyLong_FromVoidPtr((void *)row), places));
        if (count > MOST_PARAMETERS)
            return PyErr_Format(PyExc_ImportError, "%s: expected at most %d parameters, got %d",
                                row->name, MOST_PARAMETERS, count);
    }
    return rows_by_name;
}

static PyObject *cpu_leading_rows(PyObject *module, PyObject *given) {
    (void)module;
    int bits = 0, quantized = 0;
    if (!PyArg_ParseTuple(given, "ip", &bits, &quantized)) return NULL;
    return PyLong_FromLong(mk_cpu_leading_rows(bits, quantized));
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))run_from_python, METH_FASTCALL, NULL},
    {"are_plain", (PyCFunction)(void (*)(void))are_plain_from_python, METH_FASTCALL, NULL},
    {"describe", describe_from_python, METH_VARARGS, NULL},
    {"table", table_from_python, METH_NOARGS, NULL},
    {"formats", formats_from_python, METH_NOARGS, NULL},
    {"xla_handler", xla_handler_from_python, METH_O, NULL},
    {"cpu_leading_rows", cpu_leading_rows, METH_VARARGS, NULL},
    {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moekit._native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier)
    if (!index_table() || !prepare_arrays()) return NULL;
    list_formats();
    watch_forks();
    PyObject *module = PyModule_Create(&definition);
    layout_error = PyErr_NewException("moekit._native.LayoutError", PyExc_ValueError, NULL);
    const char *variant = moekit_cpu_variant();
    if (!module || PyModule_AddFunctions(module, group_methods) ||
        PyModule_AddFunctions(module, cache_methods) ||
        PyModule_AddObjectRef(module, "LayoutError", layout_error) ||
        PyModule_AddStringConstant(module, "VERSION", moekit_version()) ||
        PyModule_AddStringConstant(module, "CPU_VARIANT", variant ? variant : "none") ||
        PyModule_AddIntMacro(module, MOEKIT_MAX_EXPERTS)) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
