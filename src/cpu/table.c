#include "cpu/kernels.h"

const mk_kernels MK_SIMD(mk_cpu_kernels) = {
    .route = MK_SIMD(mk_cpu_route),
    .route_backward = MK_SIMD(mk_cpu_route_backward),
    .plan = mk_cpu_plan,
    .block_experts = mk_cpu_block_experts,
    .permute = MK_SIMD(mk_cpu_permute),
    .combine = MK_SIMD(mk_cpu_combine),
    .combine_backward = MK_SIMD(mk_cpu_combine_backward),
    .quantize = MK_SIMD(mk_cpu_quantize),
    .dequantize = MK_SIMD(mk_cpu_dequantize),
    .activate = MK_SIMD(mk_cpu_activate),
    .activate_backward = MK_SIMD(mk_cpu_activate_backward),
    .count = mk_cpu_count,
    .loss = MK_SIMD(mk_cpu_loss),
    .balance_bias = mk_cpu_balance_bias,
    .random_routing = mk_cpu_random_routing,
    .drop = mk_cpu_drop,
    .share_capacity = mk_cpu_share_capacity,
    .spread = MK_SIMD(mk_cpu_spread),
    .fetch = MK_SIMD(mk_cpu_fetch),
    .sum = MK_SIMD(mk_cpu_sum),
};
