/* The table of operations. A row gives an operation's parameters, the shapes of its outputs and the
 * C call. Eager calls, PyTorch's schemas and fake kernels, and JAX's custom calls all follow it.
 *
 * Arguments come by name, and one that is left out is None, or False. Only exported programs hold
 * the parameters' order, so new ones go last, as LATER. */
#ifndef EXTENSION_TABLE_H
#define EXTENSION_TABLE_H

#include <Python.h>
#include <stdbool.h>

#include "math/activations.h"
#include "moekit/moekit.h"

/* The module refuses to load if a row has more parameters, and a call fails past MOST_OUTPUTS. */
enum { MOST_PARAMETERS = 64, MOST_OUTPUTS = 12, MOST_DIMENSIONS = 64, MOST_SYMBOLS = 48 };

/* ---- Where arguments and outputs go: into C's own structs, wherever C has a field for them. */

typedef struct {
    const moekit_tensor *x, *y, *logits, *ids, *weights, *rows, *offsets, *counts, *mask, *codes,
        *scales, *bias, *draws, *capacities, *gate_up, *down, *matrices, *dense, *values, *row_map,
        *sizes, *order, *sources, *result, *router;
    const moekit_tensor *grad_y, *grad_x, *grad_weights, *grad_rows, *grad_matrices, *grad_bias;
    int64_t top_k, num_experts, capacity, block, row_count, hidden, group, local_experts, ranks,
        route_length, weight_group, cache;
    int32_t normalize, group_score, scale_format, column_major, dtype, mask_dtype, per_sequence,
        keeps_preactivation, transpose_scales, whole, has_zero_points, returns_routing;
    struct {
        int32_t x, weights, gate_up, up, down, gate_up_bias, down_bias, matrices, bias, factors[4];
    } needs;
    float rate;
    moekit_route_options route;
    moekit_plan_options planning;
    moekit_plan_tensors plan;
    moekit_permute_options permute;
    moekit_combine_options combine;
    moekit_quantize_options quantize;
    moekit_activate_options activate;
    moekit_quantization quantization, of_up, of_down; /* the first is gate_up's too */
    moekit_grouped_mm_options product;
    moekit_ffn_options ffn;
    moekit_lora gate_up_lora, down_lora;
    moekit_ffn_gradients gradients;
    moekit_layer_options layer;
    moekit_loss_options loss;
    moekit_drop_options drop;
    moekit_ep_handle handle;
    moekit_ep_dispatch_options dispatch;
    moekit_ep_combine_options ep_combine;
    moekit_ep_ffn_options ep_ffn;
} arguments;

/* ---- Parameters */

typedef enum {
    IS_TENSOR,
    IS_INTEGER,
    IS_POSITIVE, /* an int32 for which zero would select C's default */
    IS_REAL,
    IS_NONZERO, /* a float for which zero would select C's default */
    IS_FLAG,
    IS_CHOICE,     /* a string, stored as its position among the choices; "" stands for None */
    IS_DTYPE,      /* a choice that names an element type */
    IS_FORMAT,     /* a weight format's name, stored as its number */
    IS_GROUP_SCORE /* "max", or "top" and a number, which "_logits" may follow */
} parameter_type;

enum {
    OPTIONAL = 1,       /* may be None */
    LATER = 2,          /* older programs lack it, so PyTorch's schema gives it a default */
    DIFFERENTIABLE = 4, /* an output depends smoothly on it, whether or not we have the formula */
    AUTOCAST = 8,       /* autocast rounds it, as it does the arguments of `linear` */
    STACK = 16          /* matrices, which are large, and are read in either layout */
};
enum { BY_LOGIT = 1 << 16 }; /* added to a group score */

typedef struct {
    const char *name;
    parameter_type type;
    size_t offset, bytes; /* of its field in `arguments` */
    unsigned flags;
    const char *const *choices; /* they end with a null */
    const char *label;          /* what messages call it, if not its name */
} parameter;

#define PARAMETER(kind, word, field, ...)                                                          \
    { .name = (word), .type = (kind), .offset = offsetof(arguments, field), __VA_ARGS__ }
#define SCALAR(kind, word, field, ...)                                                             \
    PARAMETER(kind, word, field, .bytes = sizeof((arguments *)0)->field, __VA_ARGS__)
/* Each takes a name, a field of `arguments`, and then any of .flags, .choices and .label. */
#define TENSOR(...) PARAMETER(IS_TENSOR, __VA_ARGS__, )
#define INTEGER(...) SCALAR(IS_INTEGER, __VA_ARGS__, )
#define POSITIVE(...) SCALAR(IS_POSITIVE, __VA_ARGS__, )
#define REAL(...) SCALAR(IS_REAL, __VA_ARGS__, )
#define NONZERO(...) SCALAR(IS_NONZERO, __VA_ARGS__, )
#define FLAG(...) SCALAR(IS_FLAG, __VA_ARGS__, )
#define CHOICE(...) SCALAR(IS_CHOICE, __VA_ARGS__, )
#define DTYPE(...) SCALAR(IS_DTYPE, __VA_ARGS__, )
#define FORMAT(...) SCALAR(IS_FORMAT, __VA_ARGS__, )
#define GROUP_SCORE(...) SCALAR(IS_GROUP_SCORE, __VA_ARGS__, )
#define PARAMETERS(...) ((const parameter[]){__VA_ARGS__, {0}})

static inline const char *label_of(const parameter *p) { return p->label ? p->label : p->name; }

/* ---- Element types, sizes and shapes */

typedef enum {
    NO_ELEMENT,
    FLOAT32,
    FLOAT16,
    BFLOAT16,
    INT32,
    INT64,
    UINT8,
    BOOL,
    E4M3,
    E8M0,
    FLOAT64,
    INT8,
    INT16,
    CODES,   /* E4M3, or UINT8 in a library without it */
    DECODED, /* BFLOAT16, or FLOAT32 in a library without it */
    ELEMENT_COUNT
} element;

typedef struct {
    const char *name;
    moekit_dtype dtype;
} element_facts;
extern const element_facts ELEMENTS[ELEMENT_COUNT];
/* UINT8 for a type that no operation takes, which C then refuses in the input. */
element element_of(const moekit_tensor *tensor);

/* While a framework traces, a size may be one of its symbols, and arithmetic on it is Python's. */
typedef struct {
    int64_t value;
    PyObject *symbol;
} size;

/* Every tensor in `arguments` is the first member of one of these. */
typedef struct {
    moekit_tensor tensor;
    const char *label;
    PyObject *symbolic_shape; /* a tuple, or null */
} operand;

/* The first `leading` dimensions of a tensor, and then up to three more. */
typedef struct {
    const moekit_tensor *source;
    int leading, trailing;
    size tail[3];
} shape;

typedef enum {
    ROW_MAJOR,
    TURNED,      /* the last dimension but one is the contiguous one */
    COLUMN_MAJOR /* all rows of a column lie together, and columns start 16 bytes aligned */
} layout;

typedef struct {
    const moekit_tensor **field;
    shape shape;
    element element;
    layout layout;
} output;

/* ---- Operations and their calls */

/* A scalar as one word: an integer, a choice's position or a double's bits. A tensor's is 0. */
#define ABSENT INT64_MIN

typedef struct operation operation;

typedef struct {
    const operation *operation;
    arguments arguments;
    int64_t words[MOST_PARAMETERS];
    operand operands[MOST_PARAMETERS + MOST_OUTPUTS];
    output outputs[MOST_OUTPUTS];
    int operand_count, output_count;
    /* Only while tracing: each integer parameter's symbol or null, the framework's `min`, and the
     * symbols that arithmetic has made, which the call owns. */
    PyObject **symbolic_words, *minimum, *symbols[MOST_SYMBOLS];
    int symbol_count;
    char complaint[160]; /* why the outputs cannot be sized, or empty */
} call;

struct operation {
    const char *name;
    const parameter *parameters; /* they end with a null name */
    void (*declare_outputs)(call *c, arguments *a);
    moekit_status (*run)(arguments *a, const moekit_context *context);
    size_t (*workspace)(arguments *a); /* may be null */
    bool collective; /* a call of a group: never rehearsed, nor given the usual operator */
    bool eager_only; /* a short cut for other operations, so it needs no operator */
};

/* Each ends with a null name. */
extern const operation TOKEN_OPERATIONS[], EXPERT_OPERATIONS[], WEIGHT_OPERATIONS[],
    BALANCE_OPERATIONS[], COMPAT_OPERATIONS[], GROUP_OPERATIONS[];
/* Null past the last. */
const operation *operation_at(int index);

void begin_call(call *c, const operation *row);
void set_word(call *c, int index, int64_t word);
operand *new_operand(call *c, const moekit_tensor **field, const char *label);
const moekit_tensor **tensor_field(call *c, int index);
/* False, with a complaint, if an argument is too wrong even to size the outputs. */
bool declare_outputs(call *c);
size_t workspace_size(call *c);

/* ---- For the rows. Nothing is checked in them: a size out of range becomes 0, and C then refuses
 * the argument by name. */

void complain(call *c, const char *format, ...) __attribute__((format(printf, 2, 3)));
bool is_given(const call *c, const void *field);
size symbol_or(const call *c, const void *field, int64_t value);
#define NUMBER(c, field) symbol_or(c, &(field), field)

static inline size exactly(int64_t value) { return (size){value, NULL}; }
/* A negative index counts from the end. */
size dimension(call *c, const moekit_tensor *tensor, int index);
size plus(call *c, size a, size b);
size times(call *c, size a, size b);
size divided(call *c, size a, size b);
size divided_up(call *c, size a, size b);
size least(call *c, size a, size b);
size within(size a, int64_t limit);

static inline shape scalar(void) { return (shape){0}; }
static inline shape like(const moekit_tensor *t) {
    return (shape){.source = t, .leading = t->ndim};
}
/* Without its last `count` dimensions. */
shape leading(call *c, const moekit_tensor *tensor, int count);
static inline shape then(shape s, size last) {
    s.tail[s.trailing++] = last;
    return s;
}
static inline shape vector(size length) { return then(scalar(), length); }
static inline shape matrix(size rows, size columns) { return then(vector(rows), columns); }
static inline int rank_of(const shape *s) { return s->leading + s->trailing; }
size size_at(call *c, const shape *s, int index);
size count_of(call *c, shape s);

output *add_output(call *c, const moekit_tensor **field, shape s, element type);
static inline output *add_like(call *c, const moekit_tensor **field, const moekit_tensor *t) {
    return add_output(c, field, like(t), element_of(t));
}

/* Plain sizes for workspace queries, which come before C has checked anything. */
int64_t last_size(const moekit_tensor *tensor);
int64_t leading_size(const moekit_tensor *tensor);

/* ---- What several rows share */

/* What the address in `group` points to. C tells the other ranks of what it refuses, so Python must
 * tell them of a failure only if `turns` has not moved. */
typedef struct {
    moekit_ep *ep;
    int64_t turns, failures;
    bool is_broken;
} group_end;

static inline moekit_ep *group_of(const arguments *a) {
    return ((group_end *)(intptr_t)a->group)->ep;
}
moekit_status count_turn(const arguments *a, moekit_status status);

enum { BLOCK = 128 };
enum { NO_SCALES, SCALES_FLOAT32, SCALES_FLOAT32_POW2, SCALES_UE8M0, SCALES_UE8M0_PACKED };
extern const char *const SCORES[], *const SCALE_FORMATS[], *const ACTIVATIONS[], *const FLOATS[];

/* What moekit_format_at lists, once `list_formats` has run. Both end with a null name. */
extern moekit_format FORMATS[];
extern const char *FORMAT_NAMES[];
void list_formats(void);

static inline element decoded(const arguments *a) { return a->dtype ? (element)a->dtype : DECODED; }
static inline bool is_power_of_two(const arguments *a) { return a->scale_format > SCALES_FLOAT32; }
static inline bool is_gated(const arguments *a) {
    return MK_GATED_ACTIVATIONS >> a->activate.activation & 1;
}

#define ACTIVATION_OPTIONS                                                                         \
    CHOICE("activation", activate.activation, .choices = ACTIVATIONS),                             \
        FLAG("interleaved", activate.interleaved),                                                 \
        NONZERO("limit", activate.limit, .flags = OPTIONAL), NONZERO("alpha", activate.alpha),     \
        REAL("up_offset", activate.up_offset)
#define UP_LIMIT NONZERO("up_limit", activate.up_limit, .flags = LATER | OPTIONAL)

// clang-format off
#define WEIGHTING_OPTIONS \
    CHOICE("score", route.score, .choices = SCORES), \
    FLAG("normalize", normalize), \
    REAL("scale", route.scale), \
    REAL("epsilon", route.epsilon), \
    TENSOR("mask", route.mask, .flags = OPTIONAL)
#define ROUTE_OPTIONS \
    INTEGER("top_k", top_k), \
    WEIGHTING_OPTIONS, \
    TENSOR("bias", route.bias, .flags = OPTIONAL), \
    POSITIVE("groups", route.groups), \
    POSITIVE("top_groups", route.top_groups), \
    GROUP_SCORE("group_score", group_score), \
    TENSOR("ids", route.given_ids, .flags = OPTIONAL)
// clang-format on
const moekit_route_options *route_options(arguments *a);

/* Complains unless it has three dimensions. */
bool is_stack(call *c, const moekit_tensor *matrices);
/* In the last dimension, which for codes counts bytes. */
size weights_in_row(call *c, const moekit_tensor *matrices, const moekit_quantization *q);

/* The five tensors of a plan for `slots` [..., k]. */
void add_plan(call *c, shape slots, size experts, size rows);
/* `count` rows of a->x in a->rows, and their scales if `x_scales` or a->scale_format give any. */
void add_rows(call *c, size count, const moekit_tensor *x_scales, const moekit_tensor **row_scales);

#endif
