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

const operation *find_operation(PyObject *name) {
    PyObject *address = PyDict_GetItemWithError(rows_by_name, name);
    if (!address && !PyErr_Occurred()) PyErr_SetObject(PyExc_KeyError, name);
    return address ? PyLong_AsVoidPtr(address) : NULL;
}

/* A call's arrays are sized for MOST_PARAMETERS, so a longer row must never be used. */
static bool index_table(void) {
    rows_by_name = PyDict_New();
    const operation *row = NULL;
    for (int index = 0; rows_by_name && (row = operation_at(index)); index++) {
        int count = 0;
        while (row->parameters[count].name) count++;
        if (count > MOST_PARAMETERS)
            return PyErr_Format(PyExc_ImportError, "%s: expected at most %d parameters, got %d",
                                row->name, MOST_PARAMETERS, count);
        PyObject *address = PyLong_FromVoidPtr((void *)row);
        if (!address || PyDict_SetItemString(rows_by_name, row->name, address))
            Py_CLEAR(rows_by_name);
        Py_XDECREF(address);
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
    {"xla_handler", xla_handler_from_python, METH_O, NULL},
    {"cpu_leading_rows", cpu_leading_rows, METH_VARARGS, NULL},
    {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moekit._native", .m_size = -1,
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier)
    if (!index_table() || !prepare_arrays()) return NULL;
    watch_forks();
    PyObject *module = PyModule_Create(&definition);
    layout_error = PyErr_NewException("moekit._native.LayoutError", PyExc_ValueError, NULL);
    const char *variant = moekit_cpu_variant();
    if (!module || PyModule_AddFunctions(module, group_methods) ||
        PyModule_AddObjectRef(module, "LayoutError", layout_error) ||
        PyModule_AddStringConstant(module, "VERSION", moekit_version()) ||
        PyModule_AddStringConstant(module, "CPU_VARIANT", variant ? variant : "none") ||
        PyModule_AddIntMacro(module, MOEKIT_MAX_EXPERTS)) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
