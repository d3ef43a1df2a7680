/* The words of avx2.h for Arm's dot product extension. */
#ifndef MK_CPU_PRODUCT_BYTES_NEON_H
#define MK_CPU_PRODUCT_BYTES_NEON_H

#include "cpu/product/bytes/lines.h"

#define MK_BYTES(name) name##_neon

MK_INLINE void vu_load_lines(const mk_lane_lines *l, int at, vu words[4]) {
    vf lines[4];
    MK_UNROLL for (int i = 0; i < 4; i++) lines[i] = vf_load(MK_F32, mk_in_line(l, i, at), 0);
    vf_transpose(lines);
    MK_UNROLL for (int j = 0; j < 4; j++) words[j] = vf_bits(lines[j]);
}

MK_INLINE void vu_load_blocks(const char *codes, vu words[4]) {
    const uint32x4x4_t parts = vld4q_u32((const void *)codes);
    MK_UNROLL for (int j = 0; j < 4; j++) words[j] = parts.val[j];
}

MK_INLINE vu vu_look_up_bytes(const uint8_t table[16], vu nibbles) {
    return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

/* Lane i is bytes 4i to 4i + 3. */
MK_INLINE vf vf_permute(vf x, vi lanes) {
    return (vf)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)(lanes * 0x04040404 + 0x03020100));
}

MK_INLINE vi vi_add_dots(vi sums, vu small, vu signed_bytes) {
    return vdotq_s32(sums, (int8x16_t)small, (int8x16_t)signed_bytes);
}

MK_INLINE vi vi_finish_dots(vi sums) { return sums; }

enum { MK_WIDE_ZERO = 0 };
MK_INLINE vi vi_add_wide_dots(vi sums, vu weights, vu tokens) {
    return vi_add_dots(sums, weights, tokens);
}

#endif
