/* A layer of experts as llama.cpp's build_moe_ffn lays it out, for the tests and the benchmark. */
#ifndef MOEKIT_TESTS_LLAMA_GRAPH_H
#define MOEKIT_TESTS_LLAMA_GRAPH_H

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct ggml_tensor node;

enum { SWIGLU, SWIGLU_OAI, GEGLU, GEGLU_ERF, REGLU, SILU, GELU, RELU, RELU2 };
enum {
    JOINED = 1,      /* gates and ups are one matrix */
    BIASES = 2,      /* on every product */
    UP_BIAS = 4,     /* on the ups alone */
    SCALES = 8,      /* a scale for each expert follows the ups */
    UNWEIGHTED = 16, /* as in Llama 4 */
    LAST_TWICE = 32, /* the sum has the last slot in place of the first */
    DENSE = 64,      /* one expert that has all tokens, by MUL_MAT, as a shared one is */
};

typedef struct {
    int64_t hidden, width, experts, top_k, tokens;
    enum ggml_type gate, up, down;
    int activation, flags;
} layer_shape;

typedef struct {
    node *gate, *up, *down, *gate_bias, *up_bias, *down_bias, *scales;
} layer_weights;

typedef struct {
    struct ggml_cgraph *graph;
    node *x, *ranking, *weights; /* inputs; the ids are the ranking's first top_k */
    node *activated, *y;
} layer_graph;

static inline struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){4 << 20, NULL, true});
}

static inline void *function_of(ggml_backend_t backend, const char *name) {
    return ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(backend)), name);
}

static inline void set_threads(ggml_backend_t backend, int threads) {
    ((ggml_backend_set_n_threads_t)function_of(backend, "ggml_backend_set_n_threads"))(backend,
                                                                                       threads);
}

static inline uint32_t random_bits(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 32;
}

static inline float *random_floats(uint64_t *state, int64_t count, float largest) {
    float *values = malloc((count + 1) * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = largest * ((float)random_bits(state) * 0x1p-31f - 1);
    return values;
}

/* Quantising is slow, so each row is one of a few. The caller frees the bytes. */
static inline char *random_rows(uint64_t *state, const node *like, float largest) {
    enum { DISTINCT = 61 };
    const size_t row_size = like->nb[1];
    float *values = random_floats(state, DISTINCT * like->ne[0], largest);
    char *distinct = malloc(DISTINCT * row_size), *rows = malloc(ggml_nbytes(like) + 1);
    ggml_quantize_chunk(like->type, values, distinct, 0, DISTINCT, like->ne[0], NULL);
    for (int64_t row = 0; row < ggml_nrows(like); row++)
        memcpy(rows + row * row_size, distinct + random_bits(state) % DISTINCT * row_size,
               row_size);
    free(values), free(distinct);
    return rows;
}

static inline void fill(uint64_t *state, node *n, float largest) {
    char *rows = random_rows(state, n, largest);
    ggml_backend_tensor_set(n, rows, 0, ggml_nbytes(n));
    free(rows);
}

static inline void fill_ranking(uint64_t *state, node *ranking) {
    const int64_t experts = ranking->ne[0];
    for (int64_t token = 0; token < ranking->ne[1]; token++) {
        int32_t *ids = (int32_t *)ranking->data + token * experts;
        for (int32_t i = 0; i < experts; i++) {
            const uint32_t other = random_bits(state) % (i + 1);
            ids[i] = ids[other], ids[other] = i;
        }
    }
}

static inline layer_weights declare_weights(struct ggml_context *c, const layer_shape *s) {
    const bool is_gated = s->activation < SILU, is_joined = s->flags & JOINED;
    const int64_t outputs = is_joined ? 2 * s->width : s->width;
    layer_weights w = {.up = ggml_new_tensor_3d(c, s->up, s->hidden, outputs, s->experts),
                       .down = ggml_new_tensor_3d(c, s->down, s->width, s->hidden, s->experts)};
    if (is_gated && !is_joined)
        w.gate = ggml_new_tensor_3d(c, s->gate, s->hidden, outputs, s->experts);
    if (s->flags & (BIASES | UP_BIAS))
        w.up_bias = ggml_new_tensor_2d(c, GGML_TYPE_F32, outputs, s->experts);
    if (s->flags & BIASES && w.gate) w.gate_bias = ggml_dup_tensor(c, w.up_bias);
    if (s->flags & BIASES)
        w.down_bias = ggml_new_tensor_2d(c, GGML_TYPE_F32, s->hidden, s->experts);
    if (s->flags & SCALES) w.scales = ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, s->top_k, s->tokens);
    return w;
}

static inline node *project(struct ggml_context *c, node *matrices, node *bias, node *x,
                            node *ids) {
    node *product = ids ? ggml_mul_mat_id(c, matrices, x, ids) : ggml_mul_mat(c, matrices, x);
    return bias ? ggml_add_id(c, product, bias, ids) : product;
}

static inline node *activate(struct ggml_context *c, int activation, node *gate, node *up) {
    switch (activation) {
    case SWIGLU: return ggml_swiglu_split(c, gate, up);
    case SWIGLU_OAI: return ggml_swiglu_oai(c, gate, up, 1.702f, 1.5f);
    case GEGLU: return ggml_geglu_split(c, gate, up);
    case GEGLU_ERF: return ggml_geglu_erf_split(c, gate, up);
    case REGLU: return ggml_reglu_split(c, gate, up);
    case SILU: return ggml_silu(c, up);
    case GELU: return ggml_gelu(c, up);
    case RELU: return ggml_relu(c, up);
    default: return ggml_sqr(c, ggml_relu(c, up));
    }
}

static inline layer_graph build_layer(struct ggml_context *c, const layer_shape *s,
                                      const layer_weights *w) {
    const int64_t across = s->flags & DENSE ? s->tokens : 1,
                  along = s->flags & DENSE ? 1 : s->tokens;
    layer_graph g = {.graph = ggml_new_graph(c),
                     .x = ggml_new_tensor_3d(c, GGML_TYPE_F32, s->hidden, across, along),
                     .ranking = ggml_new_tensor_2d(c, GGML_TYPE_I32, s->experts, s->tokens),
                     .weights = ggml_new_tensor_3d(c, GGML_TYPE_F32, 1, s->top_k, s->tokens)};
    ggml_set_input(g.x), ggml_set_input(g.ranking), ggml_set_input(g.weights);
    ggml_build_forward_expand(g.graph, g.weights), ggml_build_forward_expand(g.graph, g.ranking);
    node *ids = s->flags & DENSE
                    ? NULL
                    : ggml_view_2d(c, g.ranking, s->top_k, s->tokens, g.ranking->nb[1], 0);
    node *up = project(c, w->up, w->up_bias, g.x, ids);
    node *gate = w->gate ? project(c, w->gate, w->gate_bias, g.x, ids) : NULL;
    if (w->scales) up = ggml_mul(c, up, w->scales);
    if (s->flags & JOINED) {
        gate = ggml_view_3d(c, up, s->width, s->top_k, s->tokens, up->nb[1], up->nb[2], 0);
        up =
            ggml_view_3d(c, up, s->width, s->top_k, s->tokens, up->nb[1], up->nb[2], up->nb[1] / 2);
    }
    g.activated = activate(c, s->activation, gate, up);
    node *results = project(c, w->down, w->down_bias, g.activated, ids);
    if (!(s->flags & (UNWEIGHTED | DENSE))) results = ggml_mul(c, results, g.weights);
    for (int64_t slot = 0; s->top_k > 1 && slot < s->top_k; slot++) {
        const int64_t read = s->flags & LAST_TWICE && !slot ? s->top_k - 1 : slot;
        node *view =
            ggml_view_2d(c, results, s->hidden, s->tokens, results->nb[2], read * results->nb[1]);
        g.y = slot ? ggml_add(c, g.y, view) : view;
    }
    if (s->top_k == 1) g.y = results;
    ggml_set_output(g.y);
    ggml_build_forward_expand(g.graph, g.y);
    return g;
}

#endif
