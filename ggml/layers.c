/* Finding the nodes that make a whole layer. */
#include "backend.h"

typedef struct {
    const struct ggml_cgraph *graph;
    int next;
} reader;

/* The next node that is no view, if it is to be computed. */
static node *peek(reader *r) {
    while (r->next < r->graph->n_nodes && is_leaf_or_view(r->graph->nodes[r->next])) r->next++;
    if (r->next == r->graph->n_nodes) return NULL;
    node *n = r->graph->nodes[r->next];
    return n->flags & GGML_TENSOR_FLAG_COMPUTE ? n : NULL;
}

/* A node may stay unwritten only if the whole graph reads it no more often than the layer does. */
static bool has_uses(const reader *r, const node *n, int64_t uses) {
    const struct ggml_hash_set *visited = &r->graph->visited_hash_set;
    if (!visited->size || !r->graph->use_counts || n->flags & GGML_TENSOR_FLAG_OUTPUT) return false;
    return ggml_hash_contains(visited, (node *)n) &&
           r->graph->use_counts[ggml_hash_find(visited, n)] == uses;
}

/* Takes the next node if it is this operation, and the only reader of its first source, `input`. */
static node *take(reader *r, const char *op, const node *input) {
    node *n = peek(r);
    if (!is_op(n, op) || n->src[0] != input || !has_uses(r, input, 1)) return NULL;
    r->next++;
    return n;
}

static bool is_float_rows(const node *n) {
    return n->type == GGML_TYPE_F32 && n->nb[0] == sizeof(float);
}

/* A product of x, with its bias if that comes next. Returns the last of them. */
static node *take_projection(reader *r, const node *x, const node *ids, projection *p) {
    node *product = peek(r);
    if (!is_op(product, "MUL_MAT_ID") || product->src[1] != x || product->src[2] != ids)
        return NULL;
    r->next++;
    *p = (projection){product->src[0], NULL};
    const node *next = peek(r);
    if (!is_op(next, "ADD_ID") || next->src[2] != ids || !is_float_rows(next->src[1]) ||
        next->src[1]->ne[1] != p->matrices->ne[2])
        return product;
    node *biased = take(r, "ADD_ID", product);
    if (!biased) return product;
    p->bias = biased->src[1];
    return biased;
}

bool read_activation(const node *n, moekit_activate_options *options) {
    static const struct {
        const char *op;
        int32_t activation;
        bool is_gated;
    } KNOWN[] = {{"SWIGLU", MOEKIT_SWIGLU, true},       {"SWIGLU_OAI", MOEKIT_SWIGLU, true},
                 {"SWIGLU_CLAMP", MOEKIT_SWIGLU, true}, {"GEGLU", MOEKIT_GEGLU_TANH, true},
                 {"GEGLU_ERF", MOEKIT_GEGLU, true},     {"SILU", MOEKIT_SILU, false},
                 {"GELU", MOEKIT_GELU_TANH, false},     {"RELU", MOEKIT_RELU, false},
                 {"SQR", MOEKIT_RELU2, false}};
    for (size_t i = 0; i < sizeof KNOWN / sizeof *KNOWN; i++) {
        if (!is_op(n, KNOWN[i].op)) continue;
        *options = (moekit_activate_options){sizeof *options, .activation = KNOWN[i].activation};
        if (KNOWN[i].is_gated && !n->src[1]) return false;
        if (is_op(n, "SQR")) return is_op(n->src[0], "RELU");
        const bool is_oai = is_op(n, "SWIGLU_OAI");
        if (!is_oai && !is_op(n, "SWIGLU_CLAMP")) return true;
        options->alpha = is_oai ? ggml_get_op_params_f32(n, 2) : 1;
        options->limit = ggml_get_op_params_f32(n, 3);
        options->up_offset = is_oai;
        /* To moekit, zeros mean the defaults. */
        return options->alpha > 0 && options->limit > 0;
    }
    return false;
}

static bool is_view_at(const reader *r, const node *view, const node *whole, size_t offset) {
    return is_op(view, "VIEW") && view->src[0] == whole && has_uses(r, view, 1) &&
           view->data == (char *)whole->data + offset && view->nb[0] == sizeof(float) &&
           view->ne[3] == 1;
}

static bool is_half(const reader *r, const node *view, const node *whole, int which) {
    return is_view_at(r, view, whole, which * whole->nb[1] / 2) &&
           2 * view->ne[0] == whole->ne[0] && view->ne[1] == whole->ne[1] &&
           view->ne[2] == whole->ne[2] && view->nb[1] == whole->nb[1] &&
           view->nb[2] == whole->nb[2];
}

static bool is_slot(const reader *r, const node *view, const node *whole, int64_t slot) {
    return is_view_at(r, view, whole, slot * whole->nb[1]) && view->ne[0] == whole->ne[0] &&
           view->ne[1] == whole->ne[2] && view->ne[2] == 1 && view->nb[1] == whole->nb[2];
}

/* The first products and their activation, which is returned. */
static node *take_first_half(reader *r, layer *l) {
    const node *first = take_projection(r, l->x, l->ids, &l->gate_up);
    if (!first) return NULL;
    const node *second = take_projection(r, l->x, l->ids, &l->up);
    node *n = peek(r);
    if (!n || !read_activation(n, &l->activation)) return NULL;
    r->next++;
    const node *gate = n->src[0], *up = n->src[1];
    if (second) {
        if (gate == second) {
            const projection ups = l->gate_up;
            l->gate_up = l->up, l->up = ups;
        }
        const bool reads_both = (gate == first && up == second) || (gate == second && up == first);
        return reads_both && has_uses(r, first, 1) && has_uses(r, second, 1) ? n : NULL;
    }
    if (up)
        return is_half(r, gate, first, 0) && is_half(r, up, first, 1) && has_uses(r, first, 2)
                   ? n
                   : NULL;
    if (gate != first || !has_uses(r, first, 1)) return NULL;
    node *square = is_op(n, "RELU") ? take(r, "SQR", n) : NULL;
    return square && read_activation(square, &l->activation) ? square : n;
}

/* The sum of the weighted slots. With one slot, the weights are optional. */
static node *take_sum(reader *r, layer *l, node *results) {
    const int64_t top_k = l->ids->ne[0];
    const node *next = peek(r), *weights = is_op(next, "MUL") ? next->src[1] : NULL;
    const bool has_weights = weights && weights->type == GGML_TYPE_F32 && weights->ne[0] == 1 &&
                             weights->ne[1] == top_k && weights->ne[2] == l->ids->ne[1] &&
                             weights->nb[1] == sizeof(float);
    node *weighted = has_weights ? take(r, "MUL", results) : NULL;
    if (!weighted) return top_k == 1 ? results : NULL;
    l->weights = weights;
    if (top_k == 1) return weighted;
    node *sum = NULL;
    for (int64_t slot = 1; slot < top_k; slot++, r->next++) {
        node *n = peek(r);
        if (!is_op(n, "ADD") || !is_slot(r, n->src[1], weighted, slot)) return NULL;
        if (sum ? n->src[0] != sum || !has_uses(r, sum, 1) : !is_slot(r, n->src[0], weighted, 0))
            return NULL;
        sum = n;
    }
    return has_uses(r, weighted, top_k) ? sum : NULL;
}

bool find_layer(const struct ggml_cgraph *graph, int first, layer *found) {
    reader r = {graph, first};
    *found = (layer){.x = graph->nodes[first]->src[1], .ids = graph->nodes[first]->src[2]};
    if (found->x->ne[1] != 1) return false;
    const node *activated = take_first_half(&r, found);
    if (!activated || !has_uses(&r, activated, 1)) return false;
    node *results = take_projection(&r, activated, found->ids, &found->down);
    if (!results || results->ne[0] != found->x->ne[0]) return false;
    const int64_t experts = found->down.matrices->ne[2];
    if (found->gate_up.matrices->ne[2] != experts ||
        (found->up.matrices && found->up.matrices->ne[2] != experts))
        return false;
    found->y = take_sum(&r, found, results);
    found->end = r.next;
    return found->y && ggml_is_contiguous(found->y);
}
