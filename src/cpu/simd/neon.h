/* The vocabulary of portable.h for 64-bit Arm. */
#ifndef MK_CPU_SIMD_NEON_H
#define MK_CPU_SIMD_NEON_H

#include <arm_neon.h>

#define MK_LANES 4
#define MK_SIMD(name) name##_neon

#include "cpu/simd/vector.h"

MK_INLINE vi vi_select(vi mask, vi yes, vi no) { return vbslq_s32((vu)mask, yes, no); }
MK_INLINE bool vi_any(vi mask) { return vmaxvq_u32((vu)mask) != 0; }
MK_INLINE vi vi_max(vi a, vi b) { return vmaxq_s32(a, b); }
MK_INLINE vi vi_min(vi a, vi b) { return vminq_s32(a, b); }
MK_INLINE vf vf_sqrt(vf x) { return vsqrtq_f32(x); }
MK_INLINE vf vf_fma(vf a, vf b, vf c) { return vfmaq_f32(c, a, b); }
MK_INLINE vf vf_at_least(vf x, vf bound) { return vmaxq_f32(x, bound); }
MK_INLINE vf vf_at_most(vf x, vf bound) { return vminq_f32(x, bound); }

MK_INLINE vu vu_load_u8(const void *source) {
    uint32_t bytes;
    memcpy(&bytes, source, sizeof bytes);
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

MK_INLINE void vu_store_four_u8(void *target, const vu x[4]) {
    uint16x8_t low = vcombine_u16(vmovn_u32(x[0]), vmovn_u32(x[1])),
               high = vcombine_u16(vmovn_u32(x[2]), vmovn_u32(x[3]));
    vst1q_u8(target, vcombine_u8(vmovn_u16(low), vmovn_u16(high)));
}

MK_INLINE vu vu_load_u16(const void *source) { return vmovl_u16(vld1_u16(source)); }
MK_INLINE vf vf_load_f16(const void *source) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}
MK_INLINE void vu_store_u16(void *target, vu x) { vst1_u16(target, vmovn_u32(x)); }
MK_INLINE void vf_store_f16(void *target, vf x) {
    vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

MK_INLINE void vf_zip(vf a, vf b, vf *low, vf *high) {
    *low = vzip1q_f32(a, b);
    *high = vzip2q_f32(a, b);
}

MK_INLINE void vf_unzip(vf low, vf high, vf *a, vf *b) {
    *a = vuzp1q_f32(low, high);
    *b = vuzp2q_f32(low, high);
}

/* Arm cores notice runs of whole-line writes and bypass the cache by themselves. */
MK_INLINE void mk_stream_line(char *target, const char *source) { memcpy(target, source, 64); }
MK_INLINE void mk_stream_fence(void) {}

#endif
