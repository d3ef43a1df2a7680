/* A plain PyTorch tensor's view, without the cost of DLPack and of a call to `is_neg`.
 *
 * A tensor's dispatch keys say all that is special about it. Where they lie is found and checked at
 * import (_torch/shortcuts.py); the rest comes from PyTorch's stable C functions. */
#include "binding.h"

/* `handle` points to a tensor's pointer to its TensorImpl. Zero means success. */
typedef int32_t (*accessor)(void *handle, void *result);

typedef struct {
    PyTypeObject *tensor_type;
    uint64_t impl_offset, keys_offset; /* in the Python object, and in the TensorImpl */
    uint64_t plain_keys, gpu_key;      /* all that a plain tensor may have, and CUDA's among them */
    accessor data, rank, sizes, strides, dtype, device_index;
    int64_t dtype_codes[CODES]; /* PyTorch's number for each element type, or -1 */
} recipe;

bool peek(PyObject *packed_recipe, PyObject *tensor, moekit_tensor *view) {
    char *bytes = NULL;
    Py_ssize_t length = 0;
    if (packed_recipe == Py_None || PyBytes_AsStringAndSize(packed_recipe, &bytes, &length) ||
        length != sizeof(recipe))
        return false;
    const recipe *r = (const recipe *)bytes;
    if (!PyObject_TypeCheck(tensor, r->tensor_type)) return false;
    char *impl = *(char **)((char *)tensor + r->impl_offset);
    const uint64_t keys = *(uint64_t *)(impl + r->keys_offset);
    int64_t rank = 0;
    int32_t code = 0;
    *view = (moekit_tensor){.device.type = keys & r->gpu_key ? MOEKIT_CUDA : MOEKIT_CPU};
    if (!keys || (keys & ~r->plain_keys) || r->data(&impl, &view->data) || r->rank(&impl, &rank) ||
        r->sizes(&impl, &view->shape) || r->strides(&impl, &view->strides) ||
        r->dtype(&impl, &code) ||
        (view->device.type == MOEKIT_CUDA && r->device_index(&impl, &view->device.index)))
        return false;
    view->ndim = (int32_t)rank;
    for (element e = FLOAT32; e < CODES; e++) {
        view->dtype = ELEMENTS[e].dtype;
        if (r->dtype_codes[e] == code) return true;
    }
    return false;
}
