/* What the operations share: the choice of back end, and checks that more than one of them runs. */
#ifndef MK_OPS_OPS_H
#define MK_OPS_OPS_H

#include "core/product.h"
#include "moekit/moekit.h"

/* The kernels for the call's device; null if it only checks, or has failed, here or before. */
const mk_kernels *mk_backend(mk_call *call);
/* Needs no device to be present. */
size_t mk_scratch_size(moekit_device device, const mk_scratch_sizes *sizes);

mk_matrix mk_check_logits(mk_call *call, const moekit_tensor *logits);
mk_route_args mk_check_route(mk_call *call, const moekit_tensor *logits, int64_t top_k,
                             const moekit_route_options *options, const moekit_tensor *ids,
                             const moekit_tensor *weights);

moekit_plan_tensors mk_read_plan(mk_call *call, const moekit_plan_tensors *plan);
mk_plan_args mk_check_plan(mk_call *call, mk_matrix ids, int64_t num_experts,
                           const moekit_plan_options *options, const moekit_plan_tensors *plan);
/* A plan without options that lies wholly in a workspace of this many bytes. */
size_t mk_whole_plan_size(int64_t tokens, int64_t top_k, int64_t num_experts);
mk_plan_args mk_plan_in_workspace(int32_t *workspace, mk_matrix ids, int32_t experts);
mk_places mk_check_places(mk_call *call, const moekit_plan_tensors *plan);

mk_permute_args mk_check_permute(mk_call *call, const moekit_tensor *x, mk_places places,
                                 const moekit_permute_options *options, const moekit_tensor *rows);

mk_activation mk_check_activation(mk_call *call, const moekit_activate_options *options);

#endif
