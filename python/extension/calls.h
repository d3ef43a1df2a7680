/* Turning a function that reads its arguments and calls C into a function of the module. */
#ifndef EXTENSION_CALLS_H
#define EXTENSION_CALLS_H

#include "arguments.h"

#define SIZED(type) ((type){.size = sizeof(type)})

/* Evaluates to the status of `call`, made without the GIL, unless reading has failed. */
#define CALL(r, call)                                                                              \
    ((r)->failed ? MOEKIT_OK : ((r)->released = PyEval_SaveThread(), reacquire(r, call)))

static inline moekit_status reacquire(const reader *r, moekit_status status) {
    PyEval_RestoreThread(r->released);
    return status;
}

static inline int64_t last_size(const moekit_tensor *tensor) {
    return tensor && tensor->ndim ? tensor->shape[tensor->ndim - 1] : 0;
}

static inline int64_t leading_size(const moekit_tensor *tensor) {
    int64_t size = 1;
    for (int d = 0; tensor && d < tensor->ndim - 1; d++) size *= tensor->shape[d];
    return size;
}

#define WRAP(name)                                                                                 \
    static PyObject *name##_from_python(PyObject *module, PyObject *const *values,                 \
                                        Py_ssize_t value_count) {                                  \
        (void)module;                                                                              \
        return run(name, values, value_count);                                                     \
    }
#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name##_from_python, METH_FASTCALL, NULL},

PyObject *run(moekit_status (*operation)(reader *), PyObject *const *values,
              Py_ssize_t value_count);
/* Raises the latest C error, and returns null. */
PyObject *raise_status(moekit_status status);

/* Reads scale_format. The scales' dtype and strides tell C the rest. */
bool read_power_of_two(reader *r);

moekit_plan_tensors read_plan_outputs(reader *r);

extern PyMethodDef operation_methods[], compat_methods[], group_methods[];

#endif
