/* Tokens and patches of weights as the bfloat16 operands of tiles.h. A weight with more bits than
 * bfloat16 has is the sum of two parts, which is exact to 16 bits, and costs two products. */
#ifndef MK_CPU_PRODUCT_BF16_OPERANDS_H
#define MK_CPU_PRODUCT_BF16_OPERANDS_H

#include "cpu/product/decode.h"
#include "cpu/product/tiles.h"
#include "cpu/product/words.h"

/* A patch is DEPTH deep and a band wide, or half as deep and twice as wide. If weights have two
 * parts it is half as deep again, and each vector's second part lies REST vectors on. */
enum { DEPTH = 256, BAND = MK_TWO_TILES, WIDTH = 2 * BAND, STAGED_LINES = 8 };
enum { LINE = DEPTH / MK_STEP, PATCH = BAND * LINE, REST = LINE / 2 }; /* vectors */
_Static_assert(REST == WIDTH / MK_LANES, "a pair of wide lines ends where its second part begins");

/* Tokens are packed tile by tile: the first 16 rows through all the steps, and then the next 16.
 * The shortest runs have no room for whole tiles, whose spare rows or columns then hold what
 * follows. */
MK_INLINE mk_operand tokens_of(const mk_weights *w, const char *packed, int32_t rows) {
    const int64_t step = MK_TILE_BYTES * (rows < MK_TILE / 2 ? rows : MK_TILE);
    return (mk_operand){packed, w->by_outputs ? MK_TILE_BYTES : step / MK_TILE,
                        step * mk_ceil_div(w->inputs, MK_STEP), step};
}

MK_INLINE mk_operand from_tile(mk_operand o, int64_t row, int64_t input) {
    o.data += row / MK_TILE * o.apart + input / MK_STEP * o.step;
    return o;
}

/* Without tiles nothing is decoded early, so one patch will do. */
MK_INLINE vu *patch_of_turn(vu (*patches)[PATCH], int turn) {
    return patches[MK_TILES_BEAT_VECTORS ? turn : 0];
}

/* Two weights in each lane, and in the second part what bfloat16 leaves of them. */
MK_INLINE void store_pairs(int parts, vf first, vf second, vu *target) {
    const uint32_t half = parts == 2 ? 0x8000 : 0;
    const vu high[2] = {(vf_bits(first) + half) & 0xffff0000,
                        (vf_bits(second) + half) & 0xffff0000};
    *target = high[0] >> 16 | high[1];
    if (parts == 1) return;
    /* Rounding may have carried a NaN into a zero, but then the rest is NaN. */
    const vf rest[2] = {first - vf_from_bits(high[0]), second - vf_from_bits(high[1])};
    vf_store_pair(MK_BF16, (char *)(target + REST), 0, rest);
}

/* Left operands in any format, by way of float32. Lines past the patch are left as they are. */
MK_INLINE void decode_along_inputs(const mk_lines *l, mk_patch p, int parts, vu *target) {
    vf staged[STAGED_LINES][DEPTH / MK_LANES];
    for (int64_t done = 0; done < p.lines; done += STAGED_LINES) {
        const int64_t lines = mk_min(p.lines - done, STAGED_LINES);
        MK_SIMD(mk_decode)
        (l, (mk_patch){p.first_line + done, lines, p.first, p.count}, staged[0], DEPTH / MK_LANES);
        for (int64_t i = 0; i < lines; i++) {
            for (int64_t step = 0; step < p.count / MK_STEP; step++)
                store_pairs(parts, staged[i][2 * step], staged[i][2 * step + 1],
                            target + (done + i) * LINE + step);
        }
    }
}

/* What a decoder is compiled for. INT4 times a 16-bit scale fits two parts exactly, so only wider
 * scales need `rounds`. */
typedef struct {
    mk_format format;
    bool has_two_groups, has_zero_points, rounds;
} code_kind;

/* As bf16.c's parts_of_weight. */
MK_INLINE int parts_of_kind(code_kind kind) {
    return MK_DECODER[kind.format].nibbles && mk_traits(kind.format).scale_types & MK_FLOAT_TYPES
               ? 2
               : 1;
}

/* A step of 4-bit codes, in vu_nibble_indices' order. Each group's 16 values are scaled, and then
 * looked up. */
MK_INLINE void look_up_step(code_kind kind, const char *codes, const mk_line_scales *scales,
                            int64_t first_group, vu *target) {
    const vu indices = vu_nibble_indices(codes);
    vf values[2], rest[2];
    MK_UNROLL for (int half = 0; half < 2; half++) {
        const int64_t group = first_group + (kind.has_two_groups ? half : 0);
        values[half] = vf_nibble_values(kind.format);
        if (mk_has(kind.format, MK_ZERO_POINTS))
            values[half] -= kind.has_zero_points ? scales->zero_points[group]
                                                 : MK_DECODER[kind.format].nibbles->zero_point;
        rest[half] = values[half] *= scales->scales[group];
        if (parts_of_kind(kind) == 1) continue;
        const vu high = (vf_bits(values[half]) + (kind.rounds ? 0x8000 : 0)) & 0xffff0000;
        rest[half] -= vf_from_bits(high);
        if (!kind.rounds) continue;
        values[half] = vf_from_bits(high);
        /* The lookup truncates, so half a unit is added: as a float, to keep any NaN. */
        rest[half] =
            vf_fma(vf_from_bits(vf_bits(rest[half]) & 0xff800000), vf_set(0x1p-8F), rest[half]);
    }
    *target = vu_look_up_halves(kind.has_two_groups, values[0], values[1], indices);
    if (parts_of_kind(kind) == 2)
        target[REST] = vu_look_up_halves(kind.has_two_groups, rest[0], rest[1], indices);
}

/* Left operands of 4-bit codes. The lines' scales begin at input `scales_first`. */
MK_INLINE void look_up_nibbles(code_kind kind, const mk_lines *l, mk_patch p,
                               const mk_line_scales *scales, int64_t scales_first, vu *target) {
    enum { BYTES = MK_STEP / 2 };
    const int32_t shift = mk_group_shift(kind.format, l);
    const int64_t stride = l->stride, bytes = mk_min(p.count, l->length - p.first) / 2,
                  first_group = (p.first >> shift) - (scales_first >> shift);
    const char *codes = mk_codes_at(kind.format, l, p.first_line, p.first);
    for (int64_t line = 0; line < p.lines; line++, scales++, target += LINE, codes += stride) {
        int64_t at = 0;
        for (; at + BYTES <= bytes; at += BYTES)
            look_up_step(kind, codes + at, scales, first_group + (2 * at >> shift),
                         target + at / BYTES);
        if (at == bytes) continue;
        char half[BYTES] = {0};
        memcpy(half, codes + at, BYTES / 2);
        look_up_step(kind, half, scales, first_group + (2 * at >> shift), target + at / BYTES);
    }
}

/* Left operands of FP8 codes without their scales. Past a line's end they are zeros. */
MK_INLINE void look_up_bytes(const mk_lines *l, mk_patch p, vu *target) {
    for (int64_t line = 0; line < p.lines; line++, target += LINE) {
        const char *codes = mk_codes_at(MK_FORMAT_FP8, l, p.first_line + line, p.first);
        for (int64_t at = 0; at < p.count; at += MK_TILE_BYTES) {
            const int64_t left = l->length - p.first - at;
            char copy[MK_TILE_BYTES];
            if (left < MK_TILE_BYTES) {
                memset(copy, 0, sizeof copy);
                memcpy(copy, codes + at, (size_t)left);
            }
            vu_from_e4m3_in_order(vu_load_bytes(left < MK_TILE_BYTES ? copy : codes + at),
                                  target + at / MK_STEP);
        }
    }
}

/* Two lines of bfloat16 as a row of right operands, WIDTH columns in a step's order. */
MK_INLINE void pair_lines(const char *codes, int64_t stride, int64_t count, vu *target) {
    MK_UNROLL for (int step = 0; step < WIDTH / MK_STEP; step++) {
        if (step * MK_STEP == count) break;
        const vu upper = vu_load_bytes(codes + step * MK_TILE_BYTES),
                 lower = vu_load_bytes(codes + stride + step * MK_TILE_BYTES);
        target[2 * step] = (upper & 0xffff) | lower << 16;
        target[2 * step + 1] = upper >> 16 | (lower & 0xffff0000);
    }
}

MK_INLINE bool only_needs_pairing(const mk_lines *l, mk_patch p) {
    return l->format == MK_FORMAT_BF16 && p.lines % MK_STEP == 0 && p.first + p.count <= l->length;
}

/* Right operands in any format, filled up with lines of zeros. */
MK_INLINE void decode_along_outputs(const mk_lines *l, mk_patch p, int parts, vu *target) {
    enum { VECTORS = WIDTH / MK_LANES };
    if (only_needs_pairing(l, p)) {
        const char *codes = mk_codes_at(MK_FORMAT_BF16, l, p.first_line, p.first);
        for (int64_t i = 0, stride = l->stride; i < p.lines; i += 2, target += VECTORS)
            pair_lines(codes + i * stride, stride, p.count, target);
        return;
    }
    vf staged[STAGED_LINES][VECTORS];
    for (int64_t done = 0; done < mk_round_up(p.lines, MK_STEP); done += STAGED_LINES) {
        const int64_t lines = mk_min(p.lines - done, STAGED_LINES);
        if (lines < STAGED_LINES) memset(staged, 0, sizeof staged);
        MK_SIMD(mk_decode)
        (l, (mk_patch){p.first_line + done, lines, p.first, p.count}, staged[0], VECTORS);
        for (int i = 0; i < STAGED_LINES; i += 2, target += parts * VECTORS) {
            for (int64_t v = 0; v < p.count / MK_LANES; v++)
                store_pairs(parts, staged[i][v], staged[i + 1][v], target + v);
        }
    }
}

void MK_TILES(mk_multiply_bands)(const mk_panel *p, const mk_lines *l, int parts);
void MK_TILES(mk_multiply_windows)(const mk_panel *p, const mk_lines *l, int parts);

#endif
