#pragma once

#include "core/kernels.h"
#include "cuda/launch.cuh"

void mk_cuda_route(mk_call *call, const mk_route_args *args);
void mk_cuda_route_backward(mk_call *call, const mk_route_backward_args *args);
void mk_cuda_plan(mk_call *call, const mk_plan_args *args);
void mk_cuda_block_experts(mk_call *call, const mk_block_experts_args *args);
void mk_cuda_permute(mk_call *call, const mk_permute_args *args);
bool mk_cuda_route_permute(mk_call *call, const mk_route_args *route, const mk_plan_args *plan,
                           const mk_permute_args *permute);
void mk_cuda_combine(mk_call *call, const mk_combine_args *args);
/* Columns that the last kernel stores a slab at a time. One is whole once it counts `tiles`. */
struct mk_slabs {
    const int32_t *counts, *tiles;
    int cols;
};
bool mk_cuda_combines_slabs(const mk_combine_args &args);
/* It runs beside that kernel, and discards the rows. */
void mk_cuda_combine_slabs(mk_call *call, const mk_combine_args &args, const mk_slabs &slabs);
void mk_cuda_combine_backward(mk_call *call, const mk_combine_backward_args *args);
void mk_cuda_quantize(mk_call *call, const mk_cast_args *args);
void mk_cuda_dequantize(mk_call *call, const mk_cast_args *args);
void mk_cuda_quantize_weights(mk_call *call, const mk_weight_cast_args *args);
void mk_cuda_dequantize_weights(mk_call *call, const mk_weight_cast_args *args);
void mk_cuda_activate(mk_call *call, const mk_activate_args *args);
void mk_cuda_activate_backward(mk_call *call, const mk_activate_args *args);
void mk_cuda_count(mk_call *call, const mk_count_args *args);
void mk_cuda_loss(mk_call *call, const mk_loss_args *args);
void mk_cuda_balance_bias(mk_call *call, const mk_balance_bias_args *args);
void mk_cuda_random_routing(mk_call *call, const mk_random_routing_args *args);
void mk_cuda_drop(mk_call *call, const mk_drop_args *args);
void mk_cuda_to_dense(mk_call *call, const mk_dense_args *args);
void mk_cuda_from_dense(mk_call *call, const mk_dense_args *args);
void mk_cuda_pack_row_map(mk_call *call, const mk_pack_args *args);
void mk_cuda_plan_chunks(mk_call *call, const mk_chunk_args *args);
void mk_cuda_product(mk_call *call, const mk_product *product);
void mk_cuda_weight_gradient(mk_call *call, const mk_weight_gradient *gradient);
void mk_cuda_carry(mk_call *call, const mk_carry_args *args);
void mk_cuda_stage_factor(mk_call *call, const mk_staging *staging);
bool mk_cuda_skips_staging(const mk_staging *staging);
bool mk_cuda_project(mk_call *call, const mk_projection *projection);
void mk_cuda_bias_gradient(mk_call *call, const mk_bias_gradient_args *args);
void mk_cuda_slot_gradient(mk_call *call, const mk_slot_gradient_args *args);
void mk_cuda_map_ids(mk_call *call, const mk_map_ids_args *args);
void mk_cuda_gather(mk_call *call, const mk_gather_args *args);
bool mk_cuda_gathers_ahead(const mk_call *call, const mk_groups *groups, const mk_matrix *tokens,
                           int64_t outputs, const mk_product *first);
bool mk_cuda_skips_plan(const mk_matrix *ids, const mk_product *first);
bool mk_cuda_takes_codes(const mk_call *call, const mk_product *product, const mk_fp8_rows *source);
void mk_cuda_clear_unused(mk_call *call, const mk_clear_args *args);
void mk_cuda_spread(mk_call *call, const mk_spread_args *args);
void mk_cuda_fetch(mk_call *call, const mk_fetch_args *args);
void mk_cuda_sum(mk_call *call, const mk_combine_args *args);
void mk_cuda_share_capacity(mk_call *call, const mk_share_capacity_args *args);
