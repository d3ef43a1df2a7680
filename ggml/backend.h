/* The back end for llama.cpp. In ggml's order of dimensions, the contiguous one first, a layer is
 *
 *     gate, up   [I, k, T]   MUL_MAT_ID of x [H, 1, T], and perhaps ADD_ID; or two views of one
 *     activated  [I, k, T]   a GLU of the two, or a unary operation of the ups
 *     results    [H, k, T]   MUL_MAT_ID, perhaps ADD_ID, then MUL by the weights [1, k, T]
 *     y          [H, T]      k - 1 ADDs of the slots' views
 */
#ifndef MOEKIT_GGML_BACKEND_H
#define MOEKIT_GGML_BACKEND_H

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include "moekit/moekit.h"

typedef struct ggml_tensor node;

/* By name, as the operations' numbers change from one commit of ggml to the next. */
static inline bool is_op(const node *n, const char *name) {
    return n && !strcmp(ggml_op_desc(n), name);
}

static inline bool is_leaf_or_view(const node *n) {
    return is_op(n, "VIEW") || is_op(n, "RESHAPE") || is_op(n, "NONE") || is_op(n, "PERMUTE") ||
           is_op(n, "TRANSPOSE");
}

/* fit.c: whether the running ggml is the one of these headers. If not, it logs why. */
bool ggml_fits(void);

/* claims.c. The types are chosen once, and logged; false means none. */
bool choose_types(void);
bool claims(const node *n);

/* layers.c */
typedef struct {
    const node *matrices, *bias;
} projection;

typedef struct {
    const node *x, *ids, *weights;
    projection gate_up, up, down; /* as in moekit_ffn_options: `up` may be null */
    moekit_activate_options activation;
    node *y;
    int end; /* the first node after the layer */
} layer;

/* Whether the node is an activation that moekit has, and then its options. */
bool read_activation(const node *n, moekit_activate_options *options);
/* Whether a whole layer begins at this node, with nothing but y read by others. */
bool find_layer(const struct ggml_cgraph *graph, int first, layer *found);

/* compute.c */
typedef struct {
    ggml_backend_t cpu; /* ggml's own, for the elementwise nodes of a layer that is cut */
    int threads;
    char *scratch;
    size_t scratch_size;
} stream;

enum ggml_status compute(stream *s, struct ggml_cgraph *graph);

#endif
