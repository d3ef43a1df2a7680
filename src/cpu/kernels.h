/* The CPU kernels. Those named through MK_SIMD are compiled once for each instruction set. */
#ifndef MK_CPU_KERNELS_H
#define MK_CPU_KERNELS_H

#include "core/product.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

void MK_SIMD(mk_cpu_route)(mk_call *call, const mk_route_args *args);
void MK_SIMD(mk_cpu_route_backward)(mk_call *call, const mk_route_backward_args *args);
void MK_SIMD(mk_cpu_permute)(mk_call *call, const mk_permute_args *args);
void MK_SIMD(mk_cpu_combine)(mk_call *call, const mk_combine_args *args);
void MK_SIMD(mk_cpu_combine_backward)(mk_call *call, const mk_combine_backward_args *args);
void MK_SIMD(mk_cpu_quantize)(mk_call *call, const mk_cast_args *args);
void MK_SIMD(mk_cpu_dequantize)(mk_call *call, const mk_cast_args *args);
void MK_SIMD(mk_cpu_quantize_weights)(mk_call *call, const mk_weight_cast_args *args);
void MK_SIMD(mk_cpu_dequantize_weights)(mk_call *call, const mk_weight_cast_args *args);
void MK_SIMD(mk_cpu_activate)(mk_call *call, const mk_activate_args *args);
void MK_SIMD(mk_cpu_activate_backward)(mk_call *call, const mk_activate_args *args);
void MK_SIMD(mk_cpu_loss)(mk_call *call, const mk_loss_args *args);
void MK_SIMD(mk_cpu_product)(mk_call *call, const mk_product *product);
void MK_SIMD(mk_cpu_weight_gradient)(mk_call *call, const mk_weight_gradient *args);
void MK_SIMD(mk_cpu_carry)(mk_call *call, const mk_carry_args *args);
void MK_SIMD(mk_cpu_stage_factor)(mk_call *call, const mk_staging *staging);
bool MK_SIMD(mk_cpu_skips_staging)(const mk_staging *staging);
void MK_SIMD(mk_cpu_bias_gradient)(mk_call *call, const mk_bias_gradient_args *args);
void MK_SIMD(mk_cpu_slot_gradient)(mk_call *call, const mk_slot_gradient_args *args);
void MK_SIMD(mk_cpu_gather)(mk_call *call, const mk_gather_args *args);
void MK_SIMD(mk_cpu_spread)(mk_call *call, const mk_spread_args *args);
void MK_SIMD(mk_cpu_fetch)(mk_call *call, const mk_fetch_args *args);
void MK_SIMD(mk_cpu_sum)(mk_call *call, const mk_combine_args *args);

/* Quantises one row of x into one row of codes and scales. */
void MK_SIMD(mk_cpu_quantize_row)(const mk_matrix *x, int64_t x_row, const mk_matrix *codes,
                                  const mk_scales *scales, int64_t row);

void mk_cpu_plan(mk_call *call, const mk_plan_args *args);
void mk_cpu_block_experts(mk_call *call, const mk_block_experts_args *args);
void mk_cpu_to_dense(mk_call *call, const mk_dense_args *args);
void mk_cpu_from_dense(mk_call *call, const mk_dense_args *args);
void mk_cpu_pack_row_map(mk_call *call, const mk_pack_args *args);
void mk_cpu_plan_chunks(mk_call *call, const mk_chunk_args *args);
void mk_cpu_count(mk_call *call, const mk_count_args *args);
void mk_cpu_balance_bias(mk_call *call, const mk_balance_bias_args *args);
void mk_cpu_random_routing(mk_call *call, const mk_random_routing_args *args);
void mk_cpu_drop(mk_call *call, const mk_drop_args *args);
void mk_cpu_share_capacity(mk_call *call, const mk_share_capacity_args *args);
void mk_cpu_map_ids(mk_call *call, const mk_map_ids_args *args);
void mk_cpu_clear_unused(mk_call *call, const mk_clear_args *args);

#endif
