/* Python's numbers, flags and strings as words. */
#include "binding.h"

static bool refuse(PyObject *kind, const parameter *p, const char *expected, PyObject *value) {
    PyErr_Clear();
    PyErr_Format(kind, "%s: expected %s, got %.80R", label_of(p), expected, value);
    return false;
}

static bool read_integer(const parameter *p, PyObject *value, int64_t *word) {
    *word = PyLong_AsLongLong(value);
    if (*word == -1 && PyErr_Occurred()) {
        return PyErr_ExceptionMatches(PyExc_OverflowError)
                   ? refuse(PyExc_ValueError, p, "a 64-bit integer", value)
                   : refuse(PyExc_TypeError, p, "an integer", value);
    }
    if (*word == ABSENT) return refuse(PyExc_ValueError, p, "a 64-bit integer", value);
    if (p->type == IS_POSITIVE && (*word < 1 || *word > INT32_MAX))
        return refuse(PyExc_ValueError, p, "1 to 2147483647", value);
    return true;
}

static bool read_real(const parameter *p, PyObject *value, int64_t *word) {
    const double real = PyFloat_AsDouble(value);
    if (real == -1 && PyErr_Occurred()) return refuse(PyExc_TypeError, p, "a number", value);
    if (p->type == IS_NONZERO && (float)real == 0)
        return refuse(PyExc_ValueError, p, "a number other than 0", value);
    memcpy(word, &real, sizeof real);
    return true;
}

static const char *text_of(PyObject *value) {
    const char *text = PyUnicode_Check(value) ? PyUnicode_AsUTF8AndSize(value, NULL) : "";
    if (!text) PyErr_Clear();
    return text ? text : "";
}

static bool read_choice(const parameter *p, const char *const *choices, PyObject *value,
                        int64_t *word) {
    const char *text = text_of(value);
    for (*word = 0; *text && choices[*word]; ++*word) {
        if (strcmp(text, choices[*word]) == 0) return true;
    }
    char expected[400] = "one of";
    for (int i = 0, listed = 0; choices[i]; i++) {
        const size_t used = strlen(expected);
        if (*choices[i])
            snprintf(expected + used, sizeof expected - used, "%s '%s'", listed++ ? "," : "",
                     choices[i]);
    }
    return refuse(p->type == IS_DTYPE ? PyExc_TypeError : PyExc_ValueError, p, expected, value);
}

static bool read_group_score(const parameter *p, PyObject *value, int64_t *word) {
    static const char *const USUAL[] = {"top2", "max", NULL};
    const char *text = text_of(value);
    *word = MOEKIT_GROUP_TOP2;
    if (strcmp(text, USUAL[MOEKIT_GROUP_TOP2]) == 0) return true;
    char *rest = NULL;
    const long keys = strncmp(text, "top", 3) == 0 ? strtol(text + 3, &rest, 10) : 0;
    const bool by_logit = keys > 0 && strcmp(rest, "_logits") == 0;
    *word = keys + (by_logit ? BY_LOGIT : 0);
    return (keys > 0 && keys <= MOEKIT_MAX_TOP_K && (by_logit || !*rest)) ||
           read_choice(p, USUAL, value, word);
}

static bool read_word(const parameter *p, PyObject *value, int64_t *word) {
    switch (p->type) {
    case IS_INTEGER:
    case IS_POSITIVE: return read_integer(p, value, word);
    case IS_REAL:
    case IS_NONZERO: return read_real(p, value, word);
    case IS_CHOICE:
    case IS_DTYPE: return read_choice(p, p->choices, value, word);
    case IS_FORMAT:
        if (!read_choice(p, FORMAT_NAMES, value, word)) return false;
        *word = FORMATS[*word].format;
        return true;
    case IS_GROUP_SCORE: return read_group_score(p, value, word);
    default:
        *word = PyObject_IsTrue(value);
        return *word >= 0 || refuse(PyExc_TypeError, p, "True or False", value);
    }
}

bool read_value(call *c, int index, PyObject *value) {
    const parameter *p = &c->operation->parameters[index];
    int64_t word = ABSENT;
    if (!(value == Py_None && (p->flags & OPTIONAL)) && !read_word(p, value, &word)) return false;
    set_word(c, index, word);
    return true;
}

PyObject *sizes_of(call *c, const shape *s) {
    PyObject *sizes = PyTuple_New(rank_of(s));
    for (int d = 0; sizes && d < rank_of(s); d++) {
        const size length = size_at(c, s, d);
        PyObject *item =
            length.symbol ? Py_NewRef(length.symbol) : PyLong_FromLongLong(length.value);
        if (!item || PyTuple_SetItem(sizes, d, item)) Py_CLEAR(sizes);
    }
    return sizes;
}
