/* The lane vocabulary with one lane, for the GPU and for portable C.
 *
 * The other headers here are written over this vocabulary, and cpu/simd/ supplies it again with
 * wider lanes. vf, vi and vu are float32, int32 and uint32 lanes and take C's operators; a
 * comparison gives a mask that only vf_select, vi_select, vi_any, & and | may read. Every function
 * is exact or correctly rounded, which is why all back ends agree to the bit.
 */
#ifndef MK_MATH_SCALAR_H
#define MK_MATH_SCALAR_H

#include "math/element.h"

typedef float vf;
typedef int32_t vi;
typedef uint32_t vu;

MK_INLINE vf vf_set(float value) { return value; }
MK_INLINE vi vi_set(int32_t value) { return value; }
MK_INLINE vu vf_bits(vf x) { return mk_bits(x); }
MK_INLINE vf vf_from_bits(vu bits) { return mk_from_bits(bits); }
MK_INLINE vf vf_from_ints(vi x) { return (float)x; }
MK_INLINE vf vf_select(vi mask, vf yes, vf no) { return mask ? yes : no; }
MK_INLINE vi vi_select(vi mask, vi yes, vi no) { return mask ? yes : no; }
MK_INLINE bool vi_any(vi mask) { return mask != 0; }
MK_INLINE vi vi_max(vi a, vi b) { return a > b ? a : b; }
MK_INLINE vi vi_min(vi a, vi b) { return a < b ? a : b; }
MK_INLINE vi vf_is_nan(vf x) { return isnan(x) != 0; }
MK_INLINE vf vf_abs(vf x) { return fabsf(x); }
MK_INLINE vf vf_sqrt(vf x) { return sqrtf(x); }
MK_INLINE vf vf_fma(vf a, vf b, vf c) { return fmaf(a, b, c); }

/* In these two a NaN x stays NaN. Between two zeros, either may come back. */
MK_INLINE vf vf_at_least(vf x, vf bound) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
#else
    return x < bound ? bound : x;
#endif
}

MK_INLINE vf vf_at_most(vf x, vf bound) {
#ifdef __CUDA_ARCH__
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
    return x;
#else
    return x > bound ? bound : x;
#endif
}

/* 1 / x, for x within 2^-120 to 2^120, or NaN. */
MK_INLINE vf vf_reciprocal(vf x) {
#ifdef __CUDA_ARCH__
    /* In that range one Newton step rounds correctly: this is __frcp_rn without its range test. */
    float estimate;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
    return fmaf(estimate, fmaf(-x, estimate, 1.0F), estimate);
#else
    return 1.0F / x;
#endif
}

#endif
