/* The table as Python sees it, and calls on arrays without data, as frameworks trace them. */
#include "binding.h"

typedef int64_t sizes[MOST_DIMENSIONS];

/* The tensors are put on a GPU that cannot exist. An operation looks for its back end only after
 * all its checks, and finds none. */
moekit_status rehearse(call *c, int input_count) {
    enum { ADDRESS_BITS = 57 }; /* apart by more than the largest tensor that C takes */
    sizes output_sizes[MOST_OUTPUTS];
    c->operand_count = input_count;
    c->arguments.ffn.cache = NULL;
    for (int i = 0; i < c->output_count; i++) {
        const output *o = &c->outputs[i];
        for (int d = 0; d < rank_of(&o->shape); d++)
            output_sizes[i][d] = size_at(c, &o->shape, d).value;
        new_operand(c, o->field, "out")->tensor =
            (moekit_tensor){.ndim = rank_of(&o->shape),
                            .dtype = ELEMENTS[o->element].dtype,
                            .shape = output_sizes[i]};
    }
    for (int i = 0; i < c->operand_count; i++) {
        moekit_tensor *t = &c->operands[i].tensor;
        *t = (moekit_tensor){(void *)((uintptr_t)(i + 2) << ADDRESS_BITS),
                             {MOEKIT_CUDA, -1},
                             t->ndim,
                             t->dtype,
                             t->shape,
                             NULL,
                             0};
    }
    const moekit_context context = {.size = sizeof context,
                                    .workspace = (void *)((uintptr_t)1 << ADDRESS_BITS),
                                    .workspace_size = (size_t)1 << (ADDRESS_BITS - 1)};
    const moekit_status status = c->operation->run(&c->arguments, &context);
    const bool passed =
        status == MOEKIT_ERROR_NO_GPU || strstr(moekit_last_error(), "device.index");
    return passed ? MOEKIT_OK : status;
}

typedef struct {
    call call;
    sizes input_sizes[MOST_PARAMETERS];
    PyObject *symbolic_words[MOST_PARAMETERS], *symbol_type;
    bool has_symbols;
} traced_call;

/* `value` is the array's sizes, the name of its type, and whether it is turned. */
static bool read_array(traced_call *t, int index, PyObject *value) {
    static int64_t TURNED_STRIDES[] = {0, 1, 0};
    const char *label = label_of(&t->call.operation->parameters[index]), *dtype = NULL;
    PyObject *lengths = NULL;
    int turned = 0;
    if (!PyArg_ParseTuple(value, "O!sp", &PyTuple_Type, &lengths, &dtype, &turned)) return false;
    element type = FLOAT32;
    while (type < CODES && strcmp(dtype, ELEMENTS[type].name) != 0) type++;
    const Py_ssize_t rank = PyTuple_Size(lengths);
    if (type == CODES)
        return PyErr_Format(PyExc_TypeError, "%s: expected a type that moekit takes, got %s", label,
                            dtype);
    if (rank > MOST_DIMENSIONS)
        return PyErr_Format(PyExc_ValueError, "%s: expected at most %d dimensions, got %zd", label,
                            MOST_DIMENSIONS, rank);
    operand *made = new_operand(&t->call, tensor_field(&t->call, index), label);
    made->symbolic_shape = lengths;
    made->tensor = (moekit_tensor){.ndim = (int32_t)rank,
                                   .dtype = ELEMENTS[type].dtype,
                                   .shape = t->input_sizes[index],
                                   .strides = turned ? TURNED_STRIDES : NULL};
    for (Py_ssize_t d = 0; d < rank; d++) {
        PyObject *length = PyTuple_GetItem(lengths, d);
        t->has_symbols |= !PyLong_Check(length);
        made->tensor.shape[d] = PyLong_Check(length) ? PyLong_AsLongLong(length) : 1;
    }
    set_word(&t->call, index, 0);
    return !PyErr_Occurred();
}

static bool read_argument(traced_call *t, int index, PyObject *value) {
    const parameter *p = &t->call.operation->parameters[index];
    const bool is_symbol = (p->type == IS_INTEGER || p->type == IS_POSITIVE) &&
                           (PyObject *)Py_TYPE(value) == t->symbol_type;
    t->symbolic_words[index] = is_symbol ? value : NULL;
    t->has_symbols |= is_symbol;
    if (is_symbol || (p->type == IS_TENSOR && value == Py_None && (p->flags & OPTIONAL))) {
        set_word(&t->call, index, is_symbol ? 1 : ABSENT);
        return true;
    }
    return p->type == IS_TENSOR ? read_array(t, index, value) : read_value(&t->call, index, value);
}

/* Takes a new reference, or null. After a failure the list is null. */
static void append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *describe(traced_call *t, PyObject *const *values) {
    call *c = &t->call;
    int count = 0;
    for (; c->operation->parameters[count].name; count++) {
        if (!read_argument(t, count, values[count])) return NULL;
    }
    if (!declare_outputs(c)) return raise_complaint(c);
    const moekit_status status =
        t->has_symbols || c->operation->collective ? MOEKIT_OK : rehearse(c, c->operand_count);
    if (status) return raise_status(status);
    PyObject *outputs = PyList_New(0);
    for (const output *o = c->outputs; outputs && o < c->outputs + c->output_count; o++)
        append(&outputs, Py_BuildValue("Nsi", sizes_of(c, &o->shape), ELEMENTS[o->element].name,
                                       (int)o->layout));
    return Py_BuildValue(
        "NN", outputs,
        PyBytes_FromStringAndSize((const char *)c->words, count * (Py_ssize_t)sizeof *c->words));
}

/* describe(name, arguments, the type of symbols, their min) gives each output's sizes, type and
 * layout, and the arguments' words. If there are no symbols, it also makes all of C's checks. */
PyObject *describe_from_python(PyObject *module, PyObject *values) {
    (void)module;
    traced_call t;
    PyObject *name = NULL, *given = NULL, *minimum = NULL, *bound[MOST_PARAMETERS];
    if (!PyArg_ParseTuple(values, "UOOO", &name, &given, &t.symbol_type, &minimum) ||
        !bind_call(&t.call, name, given, bound))
        return NULL;
    t.call.symbolic_words = t.symbolic_words;
    t.call.minimum = minimum;
    t.has_symbols = false;
    PyObject *description = describe(&t, bound);
    for (int i = 0; i < t.call.symbol_count; i++) Py_DECREF(t.call.symbols[i]);
    return description;
}

static PyObject *describe_parameter(const parameter *p) {
    static const char *const TYPES[] = {
        [IS_TENSOR] = "Tensor", [IS_INTEGER] = "SymInt", [IS_POSITIVE] = "SymInt",
        [IS_REAL] = "float",    [IS_NONZERO] = "float",  [IS_FLAG] = "bool",
        [IS_CHOICE] = "str",    [IS_DTYPE] = "str",      [IS_GROUP_SCORE] = "str",
        [IS_FORMAT] = "str"};
    return Py_BuildValue("sssNNNNN", p->name, label_of(p), TYPES[p->type],
                         PyBool_FromLong(p->flags & OPTIONAL), PyBool_FromLong(p->flags & LATER),
                         PyBool_FromLong(p->flags & DIFFERENTIABLE),
                         PyBool_FromLong(p->flags & AUTOCAST), PyBool_FromLong(p->flags & STACK));
}

/* table() gives each operation's name, parameters and whether it has an operator; then the names of
 * the element types. */
PyObject *table_from_python(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *rows = PyList_New(0), *elements = PyList_New(0);
    const operation *row = NULL;
    for (int index = 0; rows && (row = operation_at(index)); index++) {
        PyObject *parameters = PyList_New(0);
        for (const parameter *p = row->parameters; parameters && p->name; p++)
            append(&parameters, describe_parameter(p));
        append(&rows, Py_BuildValue("sNN", row->name, parameters,
                                    PyBool_FromLong(!row->collective && !row->eager_only)));
    }
    for (element e = NO_ELEMENT; elements && e < ELEMENT_COUNT; e++)
        append(&elements, PyUnicode_FromString(ELEMENTS[e].name));
    return Py_BuildValue("NN", rows, elements);
}

/* formats() gives each weight format's name, its block's weights and bytes, whether it has a tensor
 * of scales, and whether quantize_weights makes it. */
PyObject *formats_from_python(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    PyObject *rows = PyList_New(0);
    for (const moekit_format *f = FORMATS; rows && f->name; f++)
        append(&rows,
               Py_BuildValue("sLLNN", f->name, f->block_weights, f->block_bytes,
                             PyBool_FromLong(f->has_scales), PyBool_FromLong(f->can_quantize)));
    return rows;
}
