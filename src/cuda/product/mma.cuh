/* One mma.sync: 16 columns by 8 lines of sums, over a depth of 16. */
#pragma once

#include "cuda/launch.cuh"

/* A lane has columns lane / 4 (x, y) and 8 more (z, w), of lines 2 * (lane % 4) and one more. */
template <int TYPE> MK_DEVICE void mk_mma(float4 &sums, const uint4 &left, uint2 right) {
#define MK_MMA(type)                                                                               \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
                 ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                      \
                 : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                          \
                 : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y))
    if constexpr (TYPE == MK_BF16) {
        MK_MMA("bf16");
    } else {
        MK_MMA("f16");
    }
#undef MK_MMA
}
