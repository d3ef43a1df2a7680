#include "ops/ops.h"

moekit_status moekit_route_permute(const moekit_tensor *x, const moekit_tensor *logits,
                                   int64_t top_k, const moekit_route_options *route_options,
                                   const moekit_plan_options *plan_options,
                                   const moekit_permute_options *permute_options,
                                   const moekit_tensor *ids, const moekit_tensor *weights,
                                   const moekit_plan_tensors *plan, const moekit_tensor *rows,
                                   const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_route_args route = mk_check_route(&call, logits, top_k, route_options, ids, weights);
    mk_plan_args sort = mk_check_plan(&call, route.ids, route.experts, plan_options, plan);
    if (sort.from_mask)
        mk_fail(&call, MOEKIT_ERROR_VALUE, "from_mask: expected 0, as routing gives ids");
    if (call.status) return call.status;
    mk_matrix slot_rows = {(char *)sort.rows, route.ids.rows, top_k,
                           top_k * (int64_t)sizeof(int32_t), MK_I32};
    mk_places places = {slot_rows, sort.slots, sort.row_count};
    mk_permute_args permute = mk_check_permute(&call, x, places, permute_options, rows);
    const mk_kernels *kernels = mk_backend(&call);
    if (!kernels) return call.status;

    bool all_steps = route.ids.data && permute.rows.data;
    if (all_steps && kernels->route_permute &&
        kernels->route_permute(&call, &route, &sort, &permute))
        return call.status;
    if (route.ids.data) kernels->route(&call, &route);
    kernels->plan(&call, &sort);
    if (permute.rows.data) kernels->permute(&call, &permute);
    return call.status;
}
