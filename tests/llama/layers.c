/* The back end under ggml's scheduler, against ggml's float32 products on the decoded weights.
 * Usage: layers BACK-END [avx2], where the latter checks only what is taken by default with AVX2.
 */
#include <ggml-backend-impl.h>
#include <math.h>

#include "graph.h"

enum {
    WHOLE,      /* expected as one call */
    BY_NODES,   /* ours, but not as one call */
    SHARED,     /* some products are ggml's */
    SKIPS,      /* whole, with ids of -1 */
    OVERLAPS,   /* whole, with y over x */
    WATCHED,    /* a callback cuts the graph after each node */
    KEPT,       /* the activation is an output */
    READ_LATER, /* another node reads the activation */
};
typedef enum { EXACT, STOCK, SCHEDULED, DIRECT } runner;

static ggml_backend_t ours, cpu;
static int failures;

static void expect(bool holds, const char *name, const char *what) {
    if (!holds) printf("FAILED  %s: expected %s\n", name, what), failures++;
}

static bool watch(node *n, bool asks, void *unused) {
    (void)n, (void)asks, (void)unused;
    return true;
}

/* Gives `n` the values that a tensor like `coded` would get, decoded if `n` is float32. */
static void fill_like(uint64_t *state, node *n, const node *coded) {
    const float largest = coded->type == GGML_TYPE_F32 ? 1 : 3 / sqrtf((float)n->ne[0]);
    char *rows = random_rows(state, coded, largest);
    if (n->type == coded->type) {
        memcpy(n->data, rows, ggml_nbytes(n));
    } else {
        ggml_get_type_traits(coded->type)->to_float(rows, n->data, ggml_nelements(n));
    }
    free(rows);
}

static void fill_inputs(uint64_t *state, const layer_graph *g, int kind) {
    fill(state, g->x, 1), fill(state, g->weights, 1), fill_ranking(state, g->ranking);
    for (int64_t i = 0; kind == SKIPS && i < ggml_nelements(g->ranking); i += 3)
        ((int32_t *)g->ranking->data)[i] = -1;
}

static void check_places(const char *name, ggml_backend_sched_t scheduler, const layer_graph *g,
                         int kind) {
    for (int i = 0; i < ggml_graph_n_nodes(g->graph); i++) {
        node *n = ggml_graph_node(g->graph, i);
        const bool is_ours = ggml_backend_sched_get_tensor_backend(scheduler, n) == ours;
        if (n->op == GGML_OP_MUL_MAT_ID || n->op == GGML_OP_MUL_MAT)
            expect(is_ours == (n->src[0]->type != GGML_TYPE_Q4_1), name, "products split by type");
    }
    if (kind == WHOLE) expect(ggml_backend_sched_get_n_splits(scheduler) == 1, name, "one split");
}

/* y, and after it the activation where others read it. DIRECT gives each node memory of its own,
 * which shows what was written. */
static float *run(const char *name, const layer_shape *shape, int kind, runner how,
                  int64_t *count) {
    struct ggml_context *coded = new_context(), *stored = new_context(), *c = new_context();
    layer_shape s = *shape;
    declare_weights(coded, &s);
    if (how == EXACT) s.gate = s.up = s.down = GGML_TYPE_F32;
    const layer_weights w = declare_weights(stored, &s);
    ggml_backend_buffer_t weights = ggml_backend_alloc_ctx_tensors(stored, ours), nodes = NULL;
    ggml_backend_buffer_set_usage(weights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    uint64_t state = 1;
    for (node *n = ggml_get_first_tensor(stored), *like = ggml_get_first_tensor(coded); n;
         n = ggml_get_next_tensor(stored, n), like = ggml_get_next_tensor(coded, like))
        fill_like(&state, n, like);

    const layer_graph g = build_layer(c, &s, &w);
    node *extra = kind == KEPT         ? g.activated
                  : kind == READ_LATER ? ggml_scale(c, g.activated, 1)
                                       : NULL;
    if (extra) ggml_set_output(extra), ggml_build_forward_expand(g.graph, extra);
    ggml_backend_t backends[] = {ours, cpu};
    const int first = how < SCHEDULED;
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends + first, NULL, 2 - first,
                                                            GGML_DEFAULT_GRAPH_SIZE, false, true);
    if (kind == WATCHED) ggml_backend_sched_set_eval_callback(scheduler, watch, NULL);
    if (how == DIRECT) {
        nodes = ggml_backend_alloc_ctx_tensors(c, ours);
        ggml_backend_buffer_clear(nodes, 0xff);
        if (kind == OVERLAPS) g.y->data = (float *)g.x->data + 16;
    } else {
        ggml_backend_sched_alloc_graph(scheduler, g.graph);
    }
    if (how == SCHEDULED) check_places(name, scheduler, &g, kind);
    fill_inputs(&state, &g, kind);
    const enum ggml_status status = how == DIRECT
                                        ? ggml_backend_graph_compute(ours, g.graph)
                                        : ggml_backend_sched_graph_compute(scheduler, g.graph);
    expect(status == GGML_STATUS_SUCCESS, name, "success");
    if (how == DIRECT)
        expect(!isnan(*(float *)g.activated->data) == (kind == BY_NODES), name,
               kind == BY_NODES ? "single nodes" : "one call");

    *count = ggml_nelements(g.y) + (extra ? ggml_nelements(extra) : 0);
    float *values = calloc(*count, sizeof *values);
    memcpy(values, g.y->data, ggml_nbytes(g.y));
    if (extra) memcpy(values + ggml_nelements(g.y), extra->data, ggml_nbytes(extra));
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(weights), ggml_backend_buffer_free(nodes);
    ggml_free(coded), ggml_free(stored), ggml_free(c);
    return values;
}

static double error_of(const char *name, const layer_shape *s, int kind, runner how,
                       const float *exact) {
    int64_t count;
    float *values = run(name, s, kind, how, &count);
    double squares = 0;
    for (int64_t i = 0; i < count; i++) squares += pow(values[i] - exact[i], 2);
    free(values);
    return sqrt(squares);
}

/* Both round tokens to 8 bits, in blocks of different lengths, so the errors are of one size. */
static void check(const char *name, layer_shape s, int kind) {
    int64_t count;
    float *exact = run(name, &s, kind, EXACT, &count);
    const double stock = error_of(name, &s, kind, STOCK, exact);
    for (runner how = SCHEDULED; how <= (kind == SHARED || kind >= WATCHED ? SCHEDULED : DIRECT);
         how++) {
        const double error = error_of(name, &s, kind, how, exact);
        if (error <= 2 * stock) continue;
        printf("FAILED  %s, %d tokens: an error of %g, where ggml's is %g\n", name, (int)s.tokens,
               error, stock);
        failures++;
    }
    free(exact);
}

static layer_shape shape_of(enum ggml_type type, int64_t tokens, int activation, int flags) {
    return (layer_shape){512, 256, 6, 3, tokens, type, type, type, activation, flags};
}

static void check_layers(int64_t tokens) {
    const enum ggml_type q4 = GGML_TYPE_Q4_K, lacked = GGML_TYPE_Q4_1;
    const layer_shape plain = shape_of(q4, tokens, SWIGLU, 0);
    for (int activation = SWIGLU; activation <= RELU2; activation++)
        check("activations", shape_of(q4, tokens, activation, 0),
              activation == REGLU ? BY_NODES : WHOLE);
    check("joined", shape_of(q4, tokens, SWIGLU, JOINED), WHOLE);
    check("joined, biases", shape_of(q4, tokens, GEGLU, JOINED | BIASES), WHOLE);
    check("a bias on the ups", shape_of(q4, tokens, SWIGLU, UP_BIAS), WHOLE);
    check("ungated, biases", shape_of(q4, tokens, RELU2, BIASES), WHOLE);
    check("scales", shape_of(q4, tokens, SWIGLU, SCALES), BY_NODES);
    check("no weights", shape_of(q4, tokens, SWIGLU, UNWEIGHTED), BY_NODES);
    check("another sum", shape_of(q4, tokens, SWIGLU, LAST_TWICE), BY_NODES);
    check("y over x", plain, OVERLAPS);
    check("a callback", shape_of(q4, tokens, SWIGLU_OAI, BIASES), WATCHED);
    check("an output", plain, KEPT);
    check("a second reader", plain, READ_LATER);
    const enum ggml_type fp4 = GGML_TYPE_MXFP4, q5 = GGML_TYPE_Q5_K, q6 = GGML_TYPE_Q6_K;
    const layer_shape gpt_oss = {288, 288, 8, 4, tokens, fp4, fp4, fp4, SWIGLU_OAI, BIASES};
    check("gpt-oss", gpt_oss, WHOLE);
    /* Older versions have no ids of -1. */
    if (GGML_BACKEND_API_VERSION > 2) check("skipped slots", gpt_oss, SKIPS);
    check("three types", (layer_shape){256, 512, 5, 2, tokens, q4, q5, q6, SWIGLU, 0}, WHOLE);
    check("one slot", (layer_shape){256, 256, 4, 1, tokens, q4, q4, q6, SWIGLU, 0}, WHOLE);
    check("Llama 4", (layer_shape){256, 256, 4, 1, tokens, q4, q4, q4, SWIGLU, UNWEIGHTED}, WHOLE);
    check("dense", (layer_shape){512, 256, 1, 1, tokens, q4, q5, q6, SWIGLU, DENSE}, BY_NODES);
    check("dense, ggml's down", (layer_shape){256, 96, 1, 1, tokens, q4, q4, lacked, GEGLU, DENSE},
          SHARED);
    check("ggml's down", (layer_shape){256, 96, 4, 2, tokens, q4, q4, lacked, SWIGLU, 0}, SHARED);
    check("ggml's gate", (layer_shape){256, 256, 4, 2, tokens, lacked, q4, q4, SWIGLU, 0}, SHARED);
}

static enum ggml_status status_with(int64_t tokens, int32_t id) {
    struct ggml_context *c = new_context();
    const layer_shape s = shape_of(GGML_TYPE_Q4_K, tokens, SWIGLU_OAI, BIASES);
    const layer_weights w = declare_weights(c, &s);
    const layer_graph g = build_layer(c, &s, &w);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(c, ours);
    ggml_backend_buffer_clear(buffer, 0);
    if (tokens) *(int32_t *)g.ranking->data = id;
    const enum ggml_status status = ggml_backend_graph_compute(ours, g.graph);
    ggml_backend_buffer_free(buffer), ggml_free(c);
    return status;
}

static bool wants_prompts(ggml_backend_dev_t gpu, const node *n) {
    (void)gpu;
    return n->op == GGML_OP_MUL_MAT ? n->ne[1] >= 32
                                    : n->op == GGML_OP_MUL_MAT_ID && n->ne[2] >= 32;
}

static bool takes_layer(layer_shape s, ggml_backend_buffer_type_t home) {
    struct ggml_context *c = new_context();
    const layer_weights w = declare_weights(c, &s);
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(home, 0);
    w.gate->buffer = w.up->buffer = w.down->buffer = buffer;
    const layer_graph g = build_layer(c, &s, &w);
    const bool takes = ggml_backend_supports_op(ours, g.y);
    expect(takes == ggml_backend_supports_op(ours, g.activated), "claims", "all or nothing");
    expect(!ggml_backend_supports_op(ours, ggml_add(c, g.y, g.y)), "claims", "no residual");
    ggml_backend_buffer_free(buffer), ggml_free(c);
    return takes;
}

static bool takes_dense(enum ggml_type type, int64_t tokens) {
    struct ggml_context *c = new_context();
    const bool takes = ggml_backend_supports_op(
        ours, ggml_mul_mat(c, ggml_new_tensor_2d(c, type, 256, 64),
                           ggml_new_tensor_2d(c, GGML_TYPE_F32, 256, tokens)));
    ggml_free(c);
    return takes;
}

static void check_dense_claims(void) {
    struct ggml_context *c = new_context();
    node *matrix = ggml_new_tensor_2d(c, GGML_TYPE_Q8_0, 256, 64),
         *x = ggml_new_tensor_3d(c, GGML_TYPE_F32, 256, 3, 2);
    expect(ggml_backend_supports_op(ours, ggml_mul_mat(c, matrix, x)), "dense",
           "sequences to be ours");
    const struct {
        const char *name;
        node *matrix, *x;
    } others[] = {{"a cache", ggml_view_tensor(c, matrix), x},
                  {"a matrix for each head", ggml_new_tensor_3d(c, GGML_TYPE_Q8_0, 256, 64, 2), x},
                  {"permuted rows", matrix, ggml_permute(c, x, 0, 2, 1, 3)},
                  {"float16 rows", matrix, ggml_cast(c, x, GGML_TYPE_F16)},
                  {"tied embeddings, while loading",
                   ggml_set_name(ggml_dup_tensor(c, matrix), "token_embd.weight"), x}};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        expect(!ggml_backend_supports_op(ours, ggml_mul_mat(c, others[i].matrix, others[i].x)),
               others[i].name, "no claim");
    ggml_free(c);
}

/* The stand-in for a GPU answers as CUDA's does. It stays registered, so this comes last. */
static void check_beside_gpu(void) {
    static struct ggml_backend_device gpu = {
        .iface = {.supports_op = wants_prompts, .offload_op = wants_prompts}};
    struct ggml_backend_buffer_type on_gpu = {.device = &gpu};
    ggml_backend_buffer_type_t on_host = ggml_backend_cpu_buffer_type();
    const layer_shape prompt = shape_of(GGML_TYPE_Q4_K, 512, SWIGLU, 0),
                      token = shape_of(GGML_TYPE_Q4_K, 1, SWIGLU, 0);
    expect(takes_layer(prompt, on_host) && takes_dense(GGML_TYPE_Q4_K, 512), "no GPU",
           "prompts to be ours");
    ggml_backend_device_register(&gpu);
    expect(!takes_layer(prompt, on_host) && !takes_dense(GGML_TYPE_Q4_K, 512), "a GPU",
           "prompts to be left to it");
    expect(takes_layer(token, on_host), "a GPU", "decoding from host memory to be ours");
    expect(!takes_layer(token, &on_gpu), "a GPU", "its own weights to be left to it");
    struct ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(ggml_backend_get_device(ours), &properties);
    expect(properties.caps.async && properties.caps.events, "GPUs", "events, for pipelining");
}

static void check_avx2_defaults(void) {
    ggml_backend_buffer_type_t home = ggml_backend_cpu_buffer_type();
    layer_shape s = shape_of(GGML_TYPE_Q6_K, 1, SWIGLU, 0);
    expect(!takes_layer(s, home), "Q6_K", "one token to be ggml's");
    s.gate = s.up = GGML_TYPE_Q4_K;
    expect(takes_layer(s, home), "Q4_K_M", "one token to be ours");
    expect(takes_layer(shape_of(GGML_TYPE_Q6_K, 4, SWIGLU, 0), home), "Q6_K", "a batch to be ours");
    expect(!takes_layer(shape_of(GGML_TYPE_IQ4_NL, 512, SWIGLU, 0), home), "IQ4_NL", "no claim");
    expect(!takes_dense(GGML_TYPE_Q6_K, 1) && takes_dense(GGML_TYPE_Q6_K, 2), "dense Q6_K",
           "only batches to be ours");
}

int main(int count, char **arguments) {
    ggml_backend_load_all();
    if (count < 2 || !ggml_backend_load(arguments[1])) return 2;
    ours = ggml_backend_init_by_name("MOEKIT", NULL);
    cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (count > 2) return check_avx2_defaults(), failures > 0;
    set_threads(ours, 2), set_threads(cpu, 2);
    check_layers(1), check_layers(5), check_layers(70);
    const enum ggml_type types[] = {GGML_TYPE_Q2_K,   GGML_TYPE_Q3_K,  GGML_TYPE_Q4_0,
                                    GGML_TYPE_Q5_0,   GGML_TYPE_Q5_1,  GGML_TYPE_Q8_0,
                                    GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        check(ggml_type_name(types[i]), shape_of(types[i], 9, SWIGLU, 0), WHOLE);
    expect(status_with(0, 0) == GGML_STATUS_SUCCESS, "no tokens", "success");
    expect(status_with(2, 1000) == GGML_STATUS_FAILED, "an id out of range", "failure");
    check_dense_claims();
    check_beside_gpu();
    ggml_backend_free(ours), ggml_backend_free(cpu);
    if (!failures) printf("ok      layers on ggml %s\n", ggml_version());
    return failures > 0;
}
