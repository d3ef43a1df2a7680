/* Reading a Python call's arguments, in order, as C values. The first failure sets the Python
 * exception, and later reads give zeros. */
#ifndef EXTENSION_ARGUMENTS_H
#define EXTENSION_ARGUMENTS_H

#include <Python.h>
#include <stdbool.h>

#include "moekit/moekit.h"

enum { MOST_TENSORS = 20 };

typedef struct {
    PyObject *const *next, *const *end;
    PyObject *first;
    bool failed;
    PyThreadState *released;
    moekit_context context;
    /* From the `Host` tuple of _kinds.py. */
    PyObject *stream, *allocate;
    bool foreign_stream;
    moekit_tensor tensors[MOST_TENSORS];
    PyObject *owners[MOST_TENSORS];
    int tensor_count, owner_count;
} reader;

/* `values` is the host, then the operation's inputs, then its outputs. */
void begin_reading(reader *r, PyObject *const *values, Py_ssize_t count);
void end_reading(reader *r);

/* None gives null, as does an output that was left off the end. */
const moekit_tensor *read_input(reader *r, const char *name);
const moekit_tensor *read_output(reader *r);
int64_t read_int(reader *r, const char *name);
/* An int32 that must be positive, as zero would select C's default. */
int32_t read_positive(reader *r, const char *name);
float read_float(reader *r, const char *name);
/* A float for which zero would select C's default. */
float read_nonzero(reader *r, const char *name);
bool read_flag(reader *r);
/* The position of a string among `choices`, which end with a null. */
int32_t read_choice(reader *r, const char *name, const char *const *choices);
/* The next value if it is a string, else "". It is not skipped. */
const char *peek_text(const reader *r);
/* Skips the next value if it is None. */
bool read_none(reader *r);
void skip(reader *r);

void give_workspace(reader *r, size_t bytes);

#endif
