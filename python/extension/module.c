/* moekit._native. */
#include "calls.h"

static PyObject *layout_error;

PyObject *raise_status(moekit_status status) {
    PyObject *kind = PyExc_RuntimeError;
    if (status == MOEKIT_ERROR_VALUE || status == MOEKIT_ERROR_LIMIT) kind = PyExc_ValueError;
    if (status == MOEKIT_ERROR_DTYPE) kind = PyExc_TypeError;
    if (status == MOEKIT_ERROR_LAYOUT) kind = layout_error;
    if (status == MOEKIT_ERROR_TIMEOUT) kind = PyExc_TimeoutError;
    return PyErr_Format(kind, "%s", moekit_last_error());
}

PyObject *run(moekit_status (*operation)(reader *), PyObject *const *values,
              Py_ssize_t value_count) {
    reader r;
    begin_reading(&r, values, value_count);
    moekit_status status = r.failed ? MOEKIT_OK : operation(&r);
    if (!status && !r.failed && r.foreign_stream && r.tensors[0].device.type == MOEKIT_CUDA) {
        status = CALL(&r, moekit_synchronize(r.tensors[0].device, &r.context));
    }
    if (status) raise_status(status);
    end_reading(&r);
    return status || r.failed ? NULL : Py_NewRef(Py_None);
}

bool read_power_of_two(reader *r) {
    static const char *const FORMATS[] = {"float32", "float32_pow2", "ue8m0", "ue8m0_packed", NULL};
    return !read_none(r) && read_choice(r, "scale_format", FORMATS) != 0;
}

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "moekit._native", .m_size = -1,
                                 .m_methods = operation_methods};

PyMODINIT_FUNC PyInit__native(void) { // NOLINT(bugprone-reserved-identifier)
    PyObject *module = PyModule_Create(&definition);
    layout_error = PyErr_NewException("moekit._native.LayoutError", PyExc_ValueError, NULL);
    const char *variant = moekit_cpu_variant();
    if (!module || PyModule_AddFunctions(module, compat_methods) ||
        PyModule_AddFunctions(module, group_methods) ||
        PyModule_AddObjectRef(module, "LayoutError", layout_error) ||
        PyModule_AddStringConstant(module, "VERSION", moekit_version()) ||
        PyModule_AddStringConstant(module, "CPU_VARIANT", variant ? variant : "none") ||
        PyModule_AddIntMacro(module, MOEKIT_MAX_EXPERTS) ||
        PyModule_AddIntMacro(module, MOEKIT_MAX_TOP_K) ||
        PyModule_AddIntMacro(module, MOEKIT_MAX_ROWS)) {
        Py_XDECREF(module);
        return NULL;
    }
    return module;
}
