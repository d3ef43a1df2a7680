/* Float32, float16 and bfloat16. The last widens into even and odd weights for free. */
#ifndef MK_CPU_PRODUCT_FORMATS_FLOATS_H
#define MK_CPU_PRODUCT_FORMATS_FLOATS_H

#include "cpu/product/formats/scales.h"

#define MK_NOTHING(...) (void)0

MK_INLINE vf vf_from_floats(mk_type type, const char *codes, int v) {
    vf pair[2];
    vf_load_pair(type, codes, v / 2 * MK_PAIR, pair);
    return pair[v % 2];
}
#define vf_from_f32(s, u, v) vf_from_floats(MK_F32, (s).codes, v)
#define vf_from_f16(s, u, v) vf_from_floats(MK_F16, (s).codes, v)
#define vf_from_bf16(s, u, v) vf_from_floats(MK_BF16, (s).codes, v)

#define MK_FLOAT_DECODERS(X)                                                                       \
    X(MK_FORMAT_F32, MK_NOTHING, MK_NOTHING, vf_from_f32, .unit = 1, .keeps_order = true)          \
    X(MK_FORMAT_F16, MK_NOTHING, MK_NOTHING, vf_from_f16, .unit = 1, .keeps_order = true)          \
    X(MK_FORMAT_BF16, MK_NOTHING, MK_NOTHING, vf_from_bf16, .unit = 1, .to_bf16 = MK_AS_STORED)

#endif
