/* Filling in a call. Nothing here needs Python, so XLA's threads use it too. */
#include "table.h"

#include <stdarg.h>

const element_facts ELEMENTS[ELEMENT_COUNT] = {
    [NO_ELEMENT] = {"", {0}},
    [FLOAT32] = {"float32", {MOEKIT_FLOAT, 32, 1}},
    [FLOAT16] = {"float16", {MOEKIT_FLOAT, 16, 1}},
    [BFLOAT16] = {"bfloat16", {MOEKIT_BFLOAT, 16, 1}},
    [INT32] = {"int32", {MOEKIT_INT, 32, 1}},
    [INT64] = {"int64", {MOEKIT_INT, 64, 1}},
    [UINT8] = {"uint8", {MOEKIT_UINT, 8, 1}},
    [BOOL] = {"bool", {MOEKIT_BOOL, 8, 1}},
    [E4M3] = {"float8_e4m3fn", {MOEKIT_FLOAT8_E4M3, 8, 1}},
    [E8M0] = {"float8_e8m0fnu", {MOEKIT_FLOAT8_E8M0, 8, 1}},
    [FLOAT64] = {"float64", {MOEKIT_FLOAT, 64, 1}},
    [INT8] = {"int8", {MOEKIT_INT, 8, 1}},
    [INT16] = {"int16", {MOEKIT_INT, 16, 1}},
    [CODES] = {"codes", {MOEKIT_FLOAT8_E4M3, 8, 1}},
    [DECODED] = {"decoded", {MOEKIT_BFLOAT, 16, 1}},
};

element element_of(const moekit_tensor *tensor) {
    for (element e = FLOAT32; e < CODES; e++) {
        const moekit_dtype known = ELEMENTS[e].dtype;
        if (known.code == tensor->dtype.code && known.bits == tensor->dtype.bits) return e;
    }
    return UINT8;
}

const operation *operation_at(int index) {
    static const operation *const PARTS[] = {TOKEN_OPERATIONS,
                                             EXPERT_OPERATIONS,
                                             BALANCE_OPERATIONS,
                                             COMPAT_OPERATIONS,
                                             GROUP_OPERATIONS,
                                             WEIGHT_OPERATIONS,
                                             NULL};
    for (int part = 0; PARTS[part]; part++) {
        for (const operation *row = PARTS[part]; row->name; row++) {
            if (index-- == 0) return row;
        }
    }
    return NULL;
}

#define SIZED(field) .field.size = sizeof((arguments *)0)->field

void begin_call(call *c, const operation *row) {
    static const arguments DEFAULTS = {SIZED(route),        SIZED(planning),
                                       SIZED(plan),         SIZED(permute),
                                       SIZED(combine),      SIZED(quantize),
                                       SIZED(activate),     SIZED(product),
                                       SIZED(ffn),          SIZED(gradients),
                                       SIZED(loss),         SIZED(drop),
                                       SIZED(handle),       SIZED(dispatch),
                                       SIZED(ep_combine),   SIZED(ep_ffn),
                                       SIZED(quantization), SIZED(of_up),
                                       SIZED(of_down),      SIZED(gate_up_lora),
                                       SIZED(down_lora),    .gate_up_lora.scale = 1,
                                       .down_lora.scale = 1};
    c->operation = row;
    c->arguments = DEFAULTS;
    c->operand_count = c->output_count = c->symbol_count = 0;
    c->symbolic_words = NULL;
    c->complaint[0] = 0;
}

static void *field_at(call *c, int index) {
    return (char *)&c->arguments + c->operation->parameters[index].offset;
}

const moekit_tensor **tensor_field(call *c, int index) { return field_at(c, index); }

void set_word(call *c, int index, int64_t word) {
    const parameter *p = &c->operation->parameters[index];
    c->words[index] = word;
    if (p->type == IS_TENSOR || (word == ABSENT && (p->flags & (OPTIONAL | LATER)))) return;
    if ((p->type == IS_REAL || p->type == IS_NONZERO) && p->bytes == sizeof(float)) {
        double real = 0;
        memcpy(&real, &word, sizeof real);
        *(float *)field_at(c, index) = (float)real;
    } else if (p->bytes == sizeof(int64_t)) {
        memcpy(field_at(c, index), &word, sizeof word);
    } else {
        *(int32_t *)field_at(c, index) = (int32_t)word;
    }
}

/* There is room for every parameter and every output. */
operand *new_operand(call *c, const moekit_tensor **field, const char *label) {
    operand *made = &c->operands[c->operand_count++];
    made->label = label;
    made->symbolic_shape = NULL;
    *field = &made->tensor;
    return made;
}

void complain(call *c, const char *format, ...) {
    if (c->complaint[0]) return;
    va_list values;
    va_start(values, format);
    vsnprintf(c->complaint, sizeof c->complaint, format, values);
    va_end(values);
}

static int index_of(const call *c, const void *field) {
    const size_t offset = (size_t)((const char *)field - (const char *)&c->arguments);
    for (int index = 0; c->operation->parameters[index].name; index++) {
        if (c->operation->parameters[index].offset == offset) return index;
    }
    return -1;
}

bool is_given(const call *c, const void *field) {
    const int index = index_of(c, field);
    return index >= 0 && c->words[index] != ABSENT;
}

size symbol_or(const call *c, const void *field, int64_t value) {
    const int index = c->symbolic_words ? index_of(c, field) : -1;
    return (size){value, index < 0 ? NULL : c->symbolic_words[index]};
}

output *add_output(call *c, const moekit_tensor **field, shape s, element type) {
    if (c->output_count == MOST_OUTPUTS) {
        complain(c, "%s: has more than %d outputs", c->operation->name, MOST_OUTPUTS);
        c->output_count--;
    }
    if (rank_of(&s) > MOST_DIMENSIONS)
        complain(c, "%s: an output would pass %d dimensions", c->operation->name, MOST_DIMENSIONS);
    c->outputs[c->output_count] = (output){field, s, type, ROW_MAJOR};
    return &c->outputs[c->output_count++];
}

bool declare_outputs(call *c) {
    if (c->operation->declare_outputs) c->operation->declare_outputs(c, &c->arguments);
    return !c->complaint[0];
}

size_t workspace_size(call *c) {
    return c->operation->workspace ? c->operation->workspace(&c->arguments) : 0;
}
