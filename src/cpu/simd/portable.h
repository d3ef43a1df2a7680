/* One lane, in plain C. With math/scalar.h, this lists what an instruction set defines. */
#ifndef MK_CPU_SIMD_PORTABLE_H
#define MK_CPU_SIMD_PORTABLE_H

#include "math/scalar.h"

#define MK_LANES 1
#define MK_SIMD(name) name##_portable

/* Widening loads, and narrowing stores of values that fit. */
MK_INLINE vu vu_load_u8(const void *source) { return *(const uint8_t *)source; }
MK_INLINE vu vu_load_u16(const void *source) { return *(const uint16_t *)source; }
MK_INLINE vf vf_load_f16(const void *source) { return mk_from_f16(*(const uint16_t *)source); }
MK_INLINE void vu_store_four_u8(void *target, const vu x[4]) {
    for (int i = 0; i < 4; i++) ((uint8_t *)target)[i] = (uint8_t)x[i];
}
MK_INLINE void vu_store_u16(void *target, vu x) { *(uint16_t *)target = (uint16_t)x; }
MK_INLINE void vf_store_f16(void *target, vf x) { *(uint16_t *)target = mk_to_f16(x); }

/* Zip alternates the lanes of a and b over the two results; unzip undoes that. */
MK_INLINE void vf_zip(vf a, vf b, vf *low, vf *high) {
    *low = a;
    *high = b;
}

MK_INLINE void vf_unzip(vf low, vf high, vf *a, vf *b) { vf_zip(low, high, a, b); }

/* Copies 64 bytes to a 64-byte boundary, past the cache if that is possible. Other threads may
 * read them only after the fence. */
MK_INLINE void mk_stream_line(char *target, const char *source) { memcpy(target, source, 64); }
MK_INLINE void mk_stream_fence(void) {}

#endif
