/* A layer's checked inputs, as its forward and backward sequences take them. */
#ifndef MK_OPS_FFN_H
#define MK_OPS_FFN_H

#include "ops/adapters.h"

typedef struct {
    moekit_ffn_options options;
    mk_matrix x;                        /* tokens, or grouped rows */
    mk_matrix ids, weights, expert_map; /* with tokens */
    mk_matrix offsets;                  /* with grouped rows */
    mk_coded_rows coded;                /* with grouped rows in FP8, for which x has no data */
    mk_weights gate_up, up, down;
    mk_matrix gate_up_bias, down_bias, preactivation;
    mk_adapter gate_up_lora, down_lora;
    const struct mk_cached_layer *cached; /* with a cache */
    mk_activation recipe;
    int64_t rows, top_k; /* the latter is 0 with grouped rows */
    int64_t outputs;     /* of the first product */
} mk_layer;

/* The workspace's buffers in each direction. */
enum { MK_ACTIVATED, MK_RESULTS };
enum { MK_GRAD_PREACTIVATION, MK_WEIGHTED, MK_TRANSIENT, MK_DOTS };

void mk_check_routed_layer(mk_call *call, mk_layer *layer, const moekit_tensor *x,
                           const moekit_tensor *ids, const moekit_tensor *weights,
                           const moekit_tensor *gate_up, const moekit_tensor *down,
                           const moekit_ffn_options *options, moekit_direction direction);
/* The results are `out` or `grad_out`. */
void mk_check_grouped_layer(mk_call *call, mk_layer *layer, const moekit_tensor *rows,
                            const moekit_tensor *offsets, const moekit_tensor *gate_up,
                            const moekit_tensor *down, const moekit_ffn_options *options,
                            const moekit_tensor *results, moekit_direction direction);
mk_workspace mk_take_layer_workspace(mk_call *call, const mk_layer *layer,
                                     moekit_direction direction);

/* The ids of this call's experts: the layer's own, unless it has a map. */
MK_INLINE mk_matrix mk_local_ids(mk_call *call, const mk_kernels *kernels, const mk_layer *layer,
                                 const mk_workspace *workspace) {
    if (!layer->expert_map.data || !layer->rows) return layer->ids;
    const mk_matrix local = {(char *)workspace->local_ids, layer->ids.rows, layer->top_k,
                             layer->top_k * mk_size(MK_I32), MK_I32};
    kernels->map_ids(call,
                     &(mk_map_ids_args){layer->ids, layer->expert_map, local, layer->down.experts});
    return local;
}

MK_INLINE mk_matrix mk_plan_offsets(const mk_plan_args *plan) {
    return (mk_matrix){(char *)plan->offsets, 1, plan->experts + 1, 0, MK_I32};
}

MK_INLINE mk_matrix mk_plan_rows(const mk_plan_args *plan) {
    return (mk_matrix){(char *)plan->rows, plan->ids.rows, plan->ids.cols,
                       plan->ids.cols * mk_size(MK_I32), MK_I32};
}

/* Tokens as the source of products, which gathers_ahead describes. They are left for the products
 * to gather, unless they have weights or the back end is faster with rows in the target. */
MK_INLINE mk_rows mk_token_rows(mk_call *call, const mk_kernels *kernels,
                                const mk_gather_args *args, int64_t outputs,
                                const mk_product *first) {
    if (!args->slot_weights.data &&
        !(kernels->gathers_ahead &&
          kernels->gathers_ahead(call, args->groups, &args->tokens, outputs, first)))
        return (mk_rows){args->tokens, true};
    kernels->gather(call, args);
    return mk_dense(args->target);
}

#endif
