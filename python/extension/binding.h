/* Between Python and the table. A function that returns false or null has set an exception. */
#ifndef EXTENSION_BINDING_H
#define EXTENSION_BINDING_H

#include "table/table.h"

/* ---- module.c */

/* Begins a call of the operation that a Python string names. `given` is a dict of arguments by
 * name, and `values` borrows each parameter's, or None if it was left out. */
bool bind_call(call *c, PyObject *name, PyObject *given, PyObject *values[MOST_PARAMETERS]);
/* Raises the latest C error, and returns null. */
PyObject *raise_status(moekit_status status);
/* Raises the call's complaint, unless Python has raised already, and returns null. */
PyObject *raise_complaint(const call *c);

/* ---- values.c */

/* Reads a parameter that is not a tensor. */
bool read_value(call *c, int index, PyObject *value);
/* An output's sizes, as a tuple. */
PyObject *sizes_of(call *c, const shape *s);

/* ---- arrays.c: arrays with data, and the library that they belong to */

/* The fields of `Host`, `Gate` and `Allocators` in _core/host.py. */
enum { HOST_THREADS, HOST_STREAM, HOST_WAITS, HOST_ALLOCATE, HOST_GATE, HOST_QUICK, HOST_FIELDS };
enum {
    GATE_TENSOR,
    GATE_PARAMETER,
    GATE_PROBES,
    GATE_FORWARD_AD,
    GATE_LEVEL,
    GATE_GRAD_MODE,
    GATE_AUTOCAST,
    GATE_WRITTEN
};
enum { QUICK_CPU, QUICK_GPU, QUICK_CURRENT_GPU, QUICK_DTYPES };
/* Why a call was not made: `Detour` in _core/host.py. */
typedef enum { NO_DETOUR, UNUSUAL, NEEDS_AUTOCAST, NEEDS_GRADIENT } detour;

/* A call on arrays. A step that returns false has either raised or chosen a detour. */
typedef struct {
    call call;
    PyObject *host, *gate; /* the gate is null unless PyTorch's state matters */
    PyObject *first;       /* the first array, whose device the outputs get */
    PyObject *allocator;   /* the quick one for that device, or None; null until it is needed */
    moekit_context context;
    detour detour;
    bool tracks_gradients, needs_gradient;
    PyObject *owners[2 * (MOST_PARAMETERS + MOST_OUTPUTS + 1)];
    int owner_count;
} eager_call;

bool prepare_arrays(void);
bool open_gate(eager_call *e);
/* Passes an array that the caller gave through the gate, and views it. */
bool admit(eager_call *e, PyObject *array, operand *into, bool written, bool differentiable);
/* Whether autocast is on for the call's device. Negative after raising. */
int is_autocast_on(const eager_call *e);
/* Views an array that this call has made. */
bool view_new(eager_call *e, PyObject *array, moekit_tensor *tensor);

/* ---- allocate.c */

/* A new array, and its view. */
PyObject *allocate(eager_call *e, const output *wanted, moekit_tensor *view);
/* CPU workspace, to be freed with free(). */
void *allocate_scratch(size_t bytes);

/* ---- describe.c */

/* Runs C's checks on the call's shapes and types alone. It spoils the call's tensors. */
moekit_status rehearse(call *c, int input_count);

/* ---- caches.c */

/* Gives a call the cache that it names, if any, for as long as the call has owners. */
bool borrow_cache(eager_call *e);
extern PyMethodDef cache_methods[];

/* ---- threads.c */

void watch_forks(void);
/* Chooses the context's threads. `torch_parallel_for` may be null. */
void choose_threads(moekit_context *context, void *torch_parallel_for);

PyObject *run_from_python(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *are_plain_from_python(PyObject *module, PyObject *const *values, Py_ssize_t count);
PyObject *describe_from_python(PyObject *module, PyObject *values);
PyObject *table_from_python(PyObject *module, PyObject *unused);
PyObject *formats_from_python(PyObject *module, PyObject *unused);
PyObject *xla_handler_from_python(PyObject *module, PyObject *on_gpu);
extern PyMethodDef group_methods[];

#endif
