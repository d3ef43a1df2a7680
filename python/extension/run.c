/* A call on arrays with data: read, allocate, run. */
#include "binding.h"

static bool read_inputs(eager_call *e, PyObject *const *values, bool has_out, bool *may_autocast) {
    call *c = &e->call;
    for (int i = 0; c->operation->parameters[i].name; i++) {
        const parameter *p = &c->operation->parameters[i];
        PyObject *value = values[i];
        if (p->type != IS_TENSOR) {
            if (!read_value(c, i, value)) return false;
        } else if (value == Py_None && (p->flags & OPTIONAL)) {
            set_word(c, i, ABSENT);
        } else {
            set_word(c, i, 0);
            *may_autocast |= (p->flags & AUTOCAST) && !has_out;
            if (!admit(e, value, new_operand(c, tensor_field(c, i), label_of(p)), false,
                       has_out || (p->flags & DIFFERENTIABLE)))
                return false;
        }
    }
    return true;
}

static bool adopt_outputs(eager_call *e, PyObject *out) {
    call *c = &e->call;
    if (PyTuple_Size(out) != c->output_count) {
        PyErr_Format(PyExc_TypeError, "out: expected a tuple of %d arrays", c->output_count);
        return false;
    }
    for (int i = 0; i < c->output_count; i++) {
        if (!admit(e, PyTuple_GetItem(out, i), new_operand(c, c->outputs[i].field, "out"), true,
                   true))
            return false;
    }
    if (e->needs_gradient)
        PyErr_SetString(
            PyExc_ValueError,
            "out: cannot be used with tensors that need gradients; try torch.no_grad()");
    return !e->needs_gradient;
}

static PyObject *make_outputs(eager_call *e) {
    call *c = &e->call;
    PyObject *outputs = PyTuple_New(c->output_count);
    for (int i = 0; outputs && i < c->output_count; i++) {
        PyObject *array =
            allocate(e, &c->outputs[i], &new_operand(c, c->outputs[i].field, "out")->tensor);
        if (!array || PyTuple_SetItem(outputs, i, array)) Py_CLEAR(outputs);
    }
    return outputs;
}

static bool is_on_gpu(const call *c) {
    enum { CUDA_MANAGED = 13 };
    const int32_t type = c->operand_count ? c->operands[0].tensor.device.type : MOEKIT_CPU;
    return type == MOEKIT_CUDA || type == CUDA_MANAGED;
}

/* On a GPU it is one of the library's arrays, which is given back in stream order. */
static bool give_workspace(eager_call *e, void **scratch) {
    const size_t bytes = e->context.workspace_size = workspace_size(&e->call);
    if (bytes && !is_on_gpu(&e->call)) {
        e->context.workspace = *scratch = allocate_scratch(bytes);
        return *scratch || PyErr_NoMemory();
    }
    if (!bytes) return true;
    moekit_tensor view;
    PyObject *array =
        allocate(e, &(output){NULL, vector(exactly((int64_t)bytes)), UINT8, ROW_MAJOR}, &view);
    if (!array) return false;
    e->owners[e->owner_count++] = array;
    e->context.workspace = (char *)view.data + view.byte_offset;
    return true;
}

/* If memory ran out because an argument is wrong or past a limit, says that instead. */
static void explain_allocation(eager_call *e, int input_count) {
    if (e->call.operation->collective) return;
    const moekit_status status = rehearse(&e->call, input_count);
    if (!status) return;
    PyErr_Clear();
    raise_status(status);
}

/* Letting go of the GIL and taking it back costs 0.4 us, and with other threads about, a turn. */
static bool is_brief(const call *c) {
    enum { FEW_ELEMENTS = 1 << 15 };
    if (c->operation->collective || is_on_gpu(c)) return false; /* those may have to wait */
    for (int i = 0; i < c->operand_count; i++) {
        const moekit_tensor *t = &c->operands[i].tensor;
        if ((double)leading_size(t) * (double)last_size(t) > FEW_ELEMENTS) return false;
    }
    return true;
}

static bool launch(eager_call *e) {
    call *c = &e->call;
    const bool waits = PyTuple_GetItem(e->host, HOST_WAITS) == Py_True && is_on_gpu(c);
    PyThreadState *released = is_brief(c) ? NULL : PyEval_SaveThread();
    moekit_status status = c->operation->run(&c->arguments, &e->context);
    if (!status && waits) status = moekit_synchronize(c->operands[0].tensor.device, &e->context);
    if (released) PyEval_RestoreThread(released);
    return !status || raise_status(status);
}

static PyObject *run(eager_call *e, PyObject *const *values, PyObject *out) {
    call *c = &e->call;
    bool may_autocast = false;
    if (!open_gate(e) || !read_inputs(e, values, out != NULL, &may_autocast)) return NULL;
    const int autocasts = may_autocast ? is_autocast_on(e) : 0, input_count = c->operand_count;
    if (autocasts > 0) e->detour = NEEDS_AUTOCAST;
    if (!autocasts && e->needs_gradient && !out) e->detour = NEEDS_GRADIENT;
    if (autocasts || e->detour) return NULL;
    if (!declare_outputs(c)) return raise_complaint(c);
    if (!borrow_cache(e)) return NULL;
    if (out && !adopt_outputs(e, out)) return NULL;

    PyObject *outputs = out ? Py_NewRef(out) : make_outputs(e);
    void *scratch = NULL;
    const bool allocated = outputs && give_workspace(e, &scratch);
    if (!allocated) explain_allocation(e, input_count);
    if (!allocated || !launch(e)) Py_CLEAR(outputs);
    free(scratch);
    if (outputs && out && e->gate) { /* so that autograd notices if it had saved one of them */
        PyObject *none =
            PyObject_CallFunctionObjArgs(PyTuple_GetItem(e->gate, GATE_WRITTEN), out, NULL);
        if (!none) Py_CLEAR(outputs);
        Py_XDECREF(none);
    }
    return outputs;
}

static bool begin(eager_call *e, PyObject *const *values, bool has_its_arguments) {
    if (!has_its_arguments || !PyTuple_Check(values[0]) || PyTuple_Size(values[0]) != HOST_FIELDS)
        return PyErr_Format(PyExc_TypeError, "expected a host, and then the call's arguments");
    e->host = values[0];
    e->first = e->allocator = NULL;
    e->detour = NO_DETOUR;
    e->owner_count = 0;
    PyObject *stream = PyTuple_GetItem(e->host, HOST_STREAM);
    e->context = (moekit_context){.size = sizeof e->context,
                                  .stream = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream)};
    choose_threads(&e->context, PyLong_AsVoidPtr(PyTuple_GetItem(e->host, HOST_THREADS)));
    return true;
}

static void end(eager_call *e) {
    for (int i = 0; i < e->owner_count; i++) Py_DECREF(e->owners[i]);
    e->owner_count = 0;
}

/* run(host, name, arguments, out) gives the tuple of outputs, or the number of a detour. */
PyObject *run_from_python(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    eager_call e;
    PyObject *bound[MOST_PARAMETERS];
    if (!begin(&e, values, count == 4) || !bind_call(&e.call, values[1], values[2], bound))
        return NULL;
    PyObject *outputs = run(&e, bound, values[3] == Py_None ? NULL : values[3]);
    end(&e);
    return e.detour ? PyLong_FromLong(e.detour) : outputs;
}

/* are_plain(host, *arrays) says whether all that are not None pass the gate as they are. */
PyObject *are_plain_from_python(PyObject *module, PyObject *const *values, Py_ssize_t count) {
    (void)module;
    eager_call e;
    if (!begin(&e, values, count >= 1)) return NULL;
    bool are_plain = open_gate(&e);
    for (Py_ssize_t i = 1; are_plain && i < count; i++) {
        operand seen = {.label = "array"};
        are_plain = values[i] == Py_None || admit(&e, values[i], &seen, false, false);
        end(&e);
    }
    PyErr_Clear(); /* the call itself will say what is wrong, and by name */
    return PyBool_FromLong(are_plain);
}
