/* Running a part of ggml's graph: whole layers where it has them, and else node by node. */
#include <omp.h>

#include "backend.h"

static const moekit_dtype F32 = {MOEKIT_FLOAT, 32, 1}, I32 = {MOEKIT_INT, 32, 1},
                          BYTES = {MOEKIT_UINT, 8, 1};

/* These last to the end of the enclosing block. Strides are in bytes, as ggml's are. */
#define LIST(...) ((int64_t[]){__VA_ARGS__})
#define TENSOR(data, type, ndim, shape, strides)                                                   \
    (&(moekit_tensor){data, {MOEKIT_CPU, 0}, ndim, type, shape, strides, 0})
#define VECTOR(data, length) TENSOR(data, I32, 1, LIST(length), NULL)
#define MATRIX(data, type, rows, columns) TENSOR(data, type, 2, LIST(rows, columns), NULL)
#define STRIDED(data, type, rows, columns, stride)                                                 \
    TENSOR(data, type, 2, LIST(rows, columns), LIST((int64_t)(stride) / 4, 1))
#define CODES(n)                                                                                   \
    TENSOR((n)->data, BYTES, 3,                                                                    \
           LIST((n)->ne[2], (n)->ne[1], (int64_t)ggml_row_size((n)->type, (n)->ne[0])),            \
           LIST((int64_t)(n)->nb[2], (int64_t)(n)->nb[1], 1))
#define FORMAT(n)                                                                                  \
    (&(moekit_quantization){sizeof(moekit_quantization), .format = MOEKIT_GGUF + (n)->type})
#define IDS(n) STRIDED((n)->data, I32, (n)->ne[1], (n)->ne[0], (n)->nb[1])
#define TOKENS(n) STRIDED((n)->data, F32, (n)->ne[2], (n)->ne[0], (n)->nb[2])
#define BIAS(n) ((n) ? STRIDED((n)->data, F32, (n)->ne[1], (n)->ne[0], (n)->nb[1]) : NULL)

enum { CACHE_LINE = 64 };

/* Divides the stream's scratch, which only grows, into parts of these sizes. */
static bool divide_scratch(stream *s, int count, const size_t *sizes, void **parts) {
    size_t total = CACHE_LINE;
    for (int i = 0; i < count; i++) total += GGML_PAD(sizes[i], CACHE_LINE);
    if (total > s->scratch_size) {
        free(s->scratch);
        s->scratch = aligned_alloc(CACHE_LINE, total);
        s->scratch_size = s->scratch ? total : 0;
        if (!s->scratch) return false;
    }
    char *next = s->scratch;
    for (int i = 0; i < count; next += GGML_PAD(sizes[i], CACHE_LINE), i++) parts[i] = next;
    return true;
}

static enum ggml_status report_failure(const node *n) {
    GGML_LOG_ERROR("moekit: %s: %s\n", n->name, moekit_last_error());
    return GGML_STATUS_FAILED;
}

static bool overlap(const node *a, const node *b) {
    return b && (uintptr_t)a->data < (uintptr_t)b->data + ggml_nbytes(b) &&
           (uintptr_t)b->data < (uintptr_t)a->data + ggml_nbytes(a);
}

static void copy_bias(float *row, const node *bias, int64_t expert, int64_t width) {
    if (bias) {
        memcpy(row, (char *)bias->data + expert * bias->nb[1], width * sizeof(float));
    } else {
        memset(row, 0, width * sizeof(float));
    }
}

/* moekit takes the biases of gates and ups as one tensor. Only the rows in use are filled: all of
 * gpt-oss-120b's would be 3 MB for each token and layer. */
static void join_biases(const layer *l, float *joined) {
    const int64_t experts = l->down.matrices->ne[2], width = l->down.matrices->ne[0];
    bool is_joined[MOEKIT_MAX_EXPERTS] = {0};
    for (int64_t token = 0; token < l->ids->ne[1]; token++) {
        const int32_t *ids = (const int32_t *)((char *)l->ids->data + token * l->ids->nb[1]);
        for (int64_t slot = 0; slot < l->ids->ne[0]; slot++) {
            const int64_t expert = ids[slot];
            if (expert < 0 || expert >= experts || is_joined[expert]) continue;
            is_joined[expert] = true;
            copy_bias(joined + 2 * expert * width, l->gate_up.bias, expert, width);
            copy_bias(joined + (2 * expert + 1) * width, l->up.bias, expert, width);
        }
    }
}

static enum ggml_status run_layer(stream *s, const layer *l) {
    const node *first = l->gate_up.matrices, *up = l->up.matrices, *down = l->down.matrices;
    const int64_t tokens = l->ids->ne[1], top_k = l->ids->ne[0], hidden = down->ne[1],
                  width = down->ne[0], experts = down->ne[2];
    const moekit_tensor *x = TOKENS(l->x), *ids = IDS(l->ids);
    const moekit_tensor *gate_up_codes = CODES(first), *down_codes = CODES(down);
    moekit_ffn_options options = {.size = sizeof options,
                                  .activation = &l->activation,
                                  .gate_up_quantization = FORMAT(first),
                                  .up = up ? CODES(up) : NULL,
                                  .up_quantization = up ? FORMAT(up) : NULL,
                                  .down_quantization = FORMAT(down),
                                  .gate_up_bias = up ? NULL : BIAS(l->gate_up.bias),
                                  .down_bias = BIAS(l->down.bias),
                                  .quantize_tokens = 1};
    const bool joins_biases = up && (l->gate_up.bias || l->up.bias);
    /* ggml may give y the memory of an input that only the layer's earlier nodes read. */
    const bool copies_y = overlap(l->y, l->x) || overlap(l->y, l->ids) || overlap(l->y, l->weights);
    /* Half of one layer's weights adds little to a model, and still holds some 70 to 300 rows of
     * each expert. A longer batch goes in pieces. */
    const size_t budget = (ggml_nbytes(first) + (up ? ggml_nbytes(up) : 0) + ggml_nbytes(down)) / 2;
    enum { WORKSPACE, BIASES, Y, PARTS };
    const size_t sizes[PARTS] = {moekit_ffn_workspace_size(x, ids, gate_up_codes, down_codes,
                                                           &options, MOEKIT_FORWARD, budget),
                                 joins_biases ? experts * 2 * width * sizeof(float) : 0,
                                 copies_y ? ggml_nbytes(l->y) : 0};
    void *parts[PARTS];
    if (!divide_scratch(s, PARTS, sizes, parts)) return GGML_STATUS_ALLOC_FAILED;

    const moekit_tensor *joined = MATRIX(parts[BIASES], F32, experts, 2 * width);
    if (joins_biases) {
        join_biases(l, parts[BIASES]);
        options.gate_up_bias = joined;
    }
    const moekit_context context = {sizeof context, .workspace = parts[WORKSPACE],
                                    .workspace_size = sizes[WORKSPACE]};
    const node *weights = l->weights;
    if (moekit_expert_ffn(
            x, ids, weights ? STRIDED(weights->data, F32, tokens, top_k, weights->nb[2]) : NULL,
            gate_up_codes, down_codes, &options,
            MATRIX(copies_y ? parts[Y] : l->y->data, F32, tokens, hidden), &context))
        return report_failure(l->y);
    if (copies_y) memcpy(l->y->data, parts[Y], sizes[Y]);
    return GGML_STATUS_SUCCESS;
}

/* One MUL_MAT_ID: its rows are grouped by expert, multiplied, and put back in the slots' order. */
static enum ggml_status run_product(stream *s, const node *n) {
    const node *matrices = n->src[0], *x = n->src[1], *ids = n->src[2];
    const int64_t tokens = ids->ne[1], top_k = ids->ne[0], slots = tokens * top_k,
                  experts = matrices->ne[2], inputs = matrices->ne[0], outputs = matrices->ne[1];
    const moekit_tensor *codes = CODES(matrices);
    const moekit_grouped_mm_options options = {sizeof options, .quantization = FORMAT(matrices),
                                               .quantize_tokens = 1};
    moekit_tensor *rows = MATRIX(NULL, F32, slots, inputs);
    enum { PLANNING, WORKSPACE, COUNTS, OFFSETS, PLACES, SLOTS, ROWS, RESULTS, PARTS };
    const size_t sizes[PARTS] = {
        moekit_plan_workspace_size(tokens, top_k, experts),
        moekit_grouped_mm_workspace_size(rows, codes, &options, MOEKIT_FORWARD, SIZE_MAX),
        experts * sizeof(int32_t),
        (experts + 1) * sizeof(int32_t),
        slots * sizeof(int32_t),
        slots * sizeof(int32_t),
        slots * inputs * sizeof(float),
        slots * outputs * sizeof(float)};
    void *parts[PARTS];
    if (!divide_scratch(s, PARTS, sizes, parts)) return GGML_STATUS_ALLOC_FAILED;

    rows->data = parts[ROWS];
    const moekit_tensor *results = MATRIX(parts[RESULTS], F32, slots, outputs);
    const moekit_plan_tensors plan = {sizeof plan, .counts = VECTOR(parts[COUNTS], experts),
                                      .offsets = VECTOR(parts[OFFSETS], experts + 1),
                                      .rows = MATRIX(parts[PLACES], I32, tokens, top_k),
                                      .slots = VECTOR(parts[SLOTS], slots)};
    /* The same plan, with each slot as a token of its own. */
    moekit_plan_tensors by_slot = plan;
    by_slot.rows = MATRIX(parts[PLACES], I32, slots, 1);
    const bool shares_rows = x->ne[1] == 1;
    const moekit_context planning = {sizeof planning, .workspace = parts[PLANNING],
                                     .workspace_size = sizes[PLANNING]},
                         context = {sizeof context, .workspace = parts[WORKSPACE],
                                    .workspace_size = sizes[WORKSPACE]};
    if (moekit_plan(IDS(ids), experts, NULL, &plan, &planning) ||
        moekit_permute(shares_rows ? TOKENS(x) : MATRIX(x->data, F32, slots, inputs),
                       shares_rows ? &plan : &by_slot, NULL, rows, NULL) ||
        moekit_grouped_mm(rows, codes, plan.offsets, &options, results, &context) ||
        moekit_combine(results, &by_slot, NULL, NULL, MATRIX(n->data, F32, slots, outputs), NULL))
        return report_failure(n);
    return GGML_STATUS_SUCCESS;
}

static enum ggml_status run_dense(stream *s, const node *n) {
    const node *matrix = n->src[0], *x = n->src[1];
    const moekit_tensor *rows = MATRIX(x->data, F32, ggml_nrows(x), x->ne[0]),
                        *codes = CODES(matrix);
    const moekit_grouped_mm_options options = {sizeof options, .quantization = FORMAT(matrix),
                                               .quantize_tokens = 1};
    moekit_context context = {sizeof context, .workspace_size = moekit_grouped_mm_workspace_size(
                                                  rows, codes, &options, MOEKIT_FORWARD, SIZE_MAX)};
    if (!divide_scratch(s, 1, &context.workspace_size, &context.workspace))
        return GGML_STATUS_ALLOC_FAILED;
    return moekit_grouped_mm(rows, codes, NULL, &options,
                             MATRIX(n->data, F32, ggml_nrows(n), n->ne[0]), &context)
               ? report_failure(n)
               : GGML_STATUS_SUCCESS;
}

static bool is_product(const node *n) { return is_op(n, "MUL_MAT_ID") || is_op(n, "MUL_MAT"); }

static bool has_work(const node *n) {
    return !is_leaf_or_view(n) && !ggml_is_empty(n) && n->flags & GGML_TENSOR_FLAG_COMPUTE;
}

/* Runs the node at *next, with those after it that go in the same call, and steps past them. */
static enum ggml_status run_next(stream *s, struct ggml_cgraph *graph, int *next) {
    const int first = (*next)++;
    const node *n = graph->nodes[first];
    if (!has_work(n)) return GGML_STATUS_SUCCESS;
    if (is_op(n, "MUL_MAT")) return run_dense(s, n);
    if (!is_product(n)) {
        while (*next < graph->n_nodes && !is_product(graph->nodes[*next])) ++*next;
        struct ggml_cgraph elementwise = *graph;
        elementwise.nodes += first;
        elementwise.n_nodes = *next - first;
        return ggml_backend_graph_compute(s->cpu, &elementwise);
    }
    layer l;
    if (!find_layer(graph, first, &l)) return run_product(s, n);
    *next = l.end;
    return run_layer(s, &l);
}

enum ggml_status compute(stream *s, struct ggml_cgraph *graph) {
    /* With exactly ggml's number, OpenMP keeps one team for both. */
    const int callers_threads = omp_get_max_threads();
    omp_set_num_threads(s->threads);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int next = 0; next < graph->n_nodes && status == GGML_STATUS_SUCCESS;)
        status = run_next(s, graph, &next);
    omp_set_num_threads(callers_threads);
    return status;
}
