/* JAX's custom call. XLA runs it on a thread of its own, without Python, and on its own stream.
 *
 * Its operands are the tensors that are present. Its attributes, which XLA sorts by name, are
 * `operation` and `words`, one for each parameter. */
#include "binding.h"

/* The parts of XLA's foreign function interface, version 0.3, that are used here. Every struct of
 * it starts with its size and a chain of extensions. */
#define XLA_HEADER                                                                                 \
    size_t struct_size;                                                                            \
    struct xla_extension *extensions

enum { XLA_MAJOR = 0, XLA_MINOR = 3, XLA_METADATA = 1, XLA_INVALID_ARGUMENT = 3 };

typedef struct {
    XLA_HEADER;
    int major, minor;
} xla_version;

typedef struct {
    size_t struct_size;
    xla_version version;
    uint32_t traits;
} xla_metadata;

typedef struct xla_extension {
    size_t struct_size;
    int type;
    struct xla_extension *next;
    xla_metadata *metadata; /* if its type is XLA_METADATA */
} xla_extension;

typedef struct {
    XLA_HEADER;
    int dtype;
    void *data;
    int64_t rank, *dims;
} xla_buffer;

typedef struct {
    XLA_HEADER;
    int64_t count;
    int *types;
    xla_buffer **buffers;
} xla_buffers;

typedef struct {
    const char *text;
    size_t length;
} xla_string;

typedef struct {
    int dtype;
    size_t count;
    const int64_t *values;
} xla_array;

/* Each takes a struct of arguments, and returns an error or null. */
typedef void *xla_function(void *arguments);

typedef struct {
    XLA_HEADER;
    xla_version version;
    void *internal;
    xla_function *create_error, *unused_1[3], *get_stream, *unused_2[4], *allocate, *free,
        *unused_3[6], *get_device;
} xla_api;

typedef struct {
    XLA_HEADER;
    const xla_api *api;
    void *context;
    int stage;
    xla_buffers operands, results;
    struct {
        XLA_HEADER;
        int64_t count;
        int *types;
        void **names, **values;
    } attributes;
} xla_frame;

static void *fail(const xla_frame *frame, const char *message) {
    struct {
        XLA_HEADER;
        const char *message;
        int code;
    } error = {sizeof error, NULL, message, XLA_INVALID_ARGUMENT};
    return frame->api->create_error(&error);
}

static moekit_tensor view(const xla_buffer *buffer, moekit_device device) {
    /* By XLA's numbers for them. */
    static const element TYPES[] = {
        [1] = BOOL,     [2] = INT8,     [3] = INT16,    [4] = INT32,     [5] = INT64, [6] = UINT8,
        [10] = FLOAT16, [11] = FLOAT32, [12] = FLOAT64, [16] = BFLOAT16, [20] = E4M3, [33] = E8M0};
    const bool is_known =
        buffer->dtype >= 0 && (size_t)buffer->dtype < sizeof TYPES / sizeof *TYPES;
    return (moekit_tensor){.data = buffer->data,
                           .device = device,
                           .ndim = (int32_t)buffer->rank,
                           .dtype = ELEMENTS[is_known ? TYPES[buffer->dtype] : NO_ELEMENT].dtype,
                           .shape = buffer->dims};
}

static const operation *operation_named(const xla_string *name) {
    const operation *row = NULL;
    for (int index = 0; (row = operation_at(index)); index++) {
        if (strlen(row->name) == name->length && memcmp(row->name, name->text, name->length) == 0)
            return row->collective || row->eager_only ? NULL : row;
    }
    return NULL;
}

/* False if the frame is not one that this version of the table can have made. */
static bool read_frame(call *c, const xla_frame *frame, moekit_device device) {
    const operation *row =
        frame->attributes.count == 2 ? operation_named(frame->attributes.values[0]) : NULL;
    if (!row) return false;
    const xla_array *words = frame->attributes.values[1];
    begin_call(c, row);
    size_t index = 0;
    for (const parameter *p = row->parameters; p->name; p++, index++) {
        const int64_t word = index < words->count ? words->values[index] : ABSENT;
        set_word(c, (int)index, word);
        if (p->type != IS_TENSOR) continue;
        if (word == ABSENT && (p->flags & OPTIONAL)) continue;
        if (c->operand_count == frame->operands.count) return false;
        const moekit_tensor tensor = view(frame->operands.buffers[c->operand_count], device);
        new_operand(c, tensor_field(c, (int)index), label_of(p))->tensor = tensor;
    }
    if (words->count > index || !declare_outputs(c) || c->output_count != frame->results.count)
        return false;
    for (int i = 0; i < c->output_count; i++)
        new_operand(c, c->outputs[i].field, "out")->tensor =
            view(frame->results.buffers[i], device);
    return true;
}

static void *run_on_cpu(const xla_frame *frame, call *c, moekit_context *context) {
    choose_threads(context, NULL);
    context->workspace = context->workspace_size ? allocate_scratch(context->workspace_size) : NULL;
    if (context->workspace_size && !context->workspace)
        return fail(frame, "workspace: out of memory");
    const moekit_status status = c->operation->run(&c->arguments, context);
    free(context->workspace);
    return status ? fail(frame, moekit_last_error()) : NULL;
}

/* XLA's allocator hands memory out again in the order of its stream, so no wait is needed. */
static void *run_on_gpu(const xla_frame *frame, call *c, moekit_context *context) {
    struct {
        XLA_HEADER;
        void *context, *stream;
    } stream = {sizeof stream, NULL, frame->context, NULL};
    struct {
        XLA_HEADER;
        void *context;
        size_t bytes, alignment;
        void *data;
    } taken = {sizeof taken, NULL, frame->context, context->workspace_size, 16, NULL};
    void *error = frame->api->get_stream(&stream);
    if (!error && taken.bytes) error = frame->api->allocate(&taken);
    if (error) return error;
    context->stream = stream.stream;
    context->workspace = taken.data;
    const moekit_status status = c->operation->run(&c->arguments, context);
    struct {
        XLA_HEADER;
        void *context;
        size_t bytes;
        void *data;
    } given = {sizeof given, NULL, frame->context, taken.bytes, taken.data};
    error = taken.bytes ? frame->api->free(&given) : NULL;
    return status && !error ? fail(frame, moekit_last_error()) : error;
}

static void *handle(const xla_frame *frame, int32_t device_type) {
    if (frame->extensions && frame->extensions->type == XLA_METADATA) {
        xla_metadata *metadata = frame->extensions->metadata;
        metadata->version = (xla_version){sizeof(xla_version), NULL, XLA_MAJOR, XLA_MINOR};
        metadata->traits = 0;
        return NULL;
    }
    struct {
        XLA_HEADER;
        void *context;
        int32_t index;
    } device = {sizeof device, NULL, frame->context, 0};
    void *error = device_type == MOEKIT_CUDA ? frame->api->get_device(&device) : NULL;
    if (error) return error;
    call c;
    if (!read_frame(&c, frame, (moekit_device){device_type, device.index}))
        return fail(frame, "moekit: this call was compiled for a later version");
    moekit_context context = {.size = sizeof context, .workspace_size = workspace_size(&c)};
    return device_type == MOEKIT_CUDA ? run_on_gpu(frame, &c, &context)
                                      : run_on_cpu(frame, &c, &context);
}

static void *handle_on_cpu(const xla_frame *frame) { return handle(frame, MOEKIT_CPU); }
static void *handle_on_gpu(const xla_frame *frame) { return handle(frame, MOEKIT_CUDA); }

PyObject *xla_handler_from_python(PyObject *module, PyObject *on_gpu) {
    (void)module;
    return PyCapsule_New((void *)(on_gpu == Py_True ? handle_on_gpu : handle_on_cpu), NULL, NULL);
}
