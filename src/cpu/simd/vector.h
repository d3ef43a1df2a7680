/* The part of the lane vocabulary (math/scalar.h) that the compiler's vector types give for free.
 * Included by an instruction set's header once it has defined MK_LANES. */
#ifndef MK_CPU_SIMD_VECTOR_H
#define MK_CPU_SIMD_VECTOR_H

#include "math/element.h"

typedef float vf __attribute__((vector_size(4 * MK_LANES)));
typedef int32_t vi __attribute__((vector_size(4 * MK_LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * MK_LANES)));

MK_INLINE vi vi_set(int32_t value) { return (vi){0} + value; }
MK_INLINE vf vf_set(float value) { return (vf)vi_set((int32_t)mk_bits(value)); }
MK_INLINE vu vf_bits(vf x) { return (vu)x; }
MK_INLINE vf vf_from_bits(vu bits) { return (vf)bits; }
MK_INLINE vi vf_is_nan(vf x) { return x != x; } // NOLINT(misc-redundant-expression)
MK_INLINE vf vf_abs(vf x) { return (vf)((vi)x & INT32_MAX); }
MK_INLINE vf vf_from_ints(vi x) { return __builtin_convertvector(x, vf); }
MK_INLINE vf vf_reciprocal(vf x) { return 1.0F / x; }

MK_INLINE vi vi_select(vi mask, vi yes, vi no);
MK_INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)vi_select(mask, (vi)yes, (vi)no); }

#endif
