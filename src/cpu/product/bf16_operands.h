/* Patches of weights as the bfloat16 operands of tiles.h. A weight with more bits than bfloat16 has
 * is the sum of two parts, which is exact to 16 bits, and costs two products. */
#ifndef MK_CPU_PRODUCT_BF16_OPERANDS_H
#define MK_CPU_PRODUCT_BF16_OPERANDS_H

#include "cpu/product/decode.h"
#include "cpu/product/tiles.h"
#include "cpu/product/words.h"

enum { DEPTH = 256, BAND = MK_TWO_TILES, WIDTH = 2 * BAND, STAGED_LINES = 8 };
enum { LINE = DEPTH / MK_STEP, PART = BAND * LINE }; /* vectors in a line of a patch, and in all */

/* Two weights in each lane, and in the second part what bfloat16 leaves of them. */
MK_INLINE void store_pairs(int parts, vf first, vf second, vu *target) {
    const uint32_t half = parts == 2 ? 0x8000 : 0;
    const vu high[2] = {(vf_bits(first) + half) & 0xffff0000,
                        (vf_bits(second) + half) & 0xffff0000};
    *target = high[0] >> 16 | high[1];
    if (parts == 1) return;
    /* Rounding may have carried a NaN into a zero, but then the rest is NaN. */
    const vf rest[2] = {first - vf_from_bits(high[0]), second - vf_from_bits(high[1])};
    vf_store_pair(MK_BF16, (char *)(target + PART), 0, rest);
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

/* Left operands of whole steps of 4-bit codes. Each group's 16 values are scaled, and then looked
 * up. The lines' scales begin at input `scales_first`. INT4 times a 16-bit scale fits two parts
 * exactly, so only wider scales need `rounds`. */
MK_INLINE void look_up_nibbles(mk_format format, bool rounds, mk_lines l, mk_patch p,
                               const mk_line_scales *scales, int64_t scales_first, vu *target) {
    const bool differ = 1 << mk_group_shift(format, &l) < MK_STEP;
    for (int64_t line = 0; line < p.lines; line++, scales++, target += LINE) {
        const char *codes = mk_codes_at(format, &l, p.first_line + line, p.first);
        for (int64_t step = 0; step < p.count / MK_STEP; step++) {
            const mk_step_groups groups =
                mk_groups_at(format, &l, scales_first, p.first + step * MK_STEP);
            const vu indices = vu_nibble_indices(codes + step * (MK_STEP / 2));
            vf values[2], rest[2];
            MK_UNROLL for (int half = 0; half < 2; half++) {
                const int64_t group = groups.of_half[differ ? half : 0];
                values[half] = vf_nibble_values(format);
                if (format == MK_FORMAT_INT4) values[half] -= scales->zero_points[group];
                rest[half] = values[half] *= scales->scales[group];
                if (format != MK_FORMAT_INT4) continue;
                const vu high = (vf_bits(values[half]) + (rounds ? 0x8000 : 0)) & 0xffff0000;
                rest[half] -= vf_from_bits(high);
                if (!rounds) continue;
                values[half] = vf_from_bits(high);
                /* The lookup truncates, so half a unit is added: as a float, to keep any NaN. */
                rest[half] = vf_fma(vf_from_bits(vf_bits(rest[half]) & 0xff800000), vf_set(0x1p-8F),
                                    rest[half]);
            }
            target[step] = vu_look_up_halves(differ, values[0], values[1], indices);
            if (format == MK_FORMAT_INT4)
                target[PART + step] = vu_look_up_halves(differ, rest[0], rest[1], indices);
        }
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

/* Right operands of WIDTH columns, in a step's order, filled up with lines of zeros. Tiles are
 * done too soon to fetch bfloat16 at an even pace, so with them this fetches as much as it reads.
 */
MK_INLINE void decode_along_outputs(const mk_lines *l, mk_patch p, int parts, vu *target,
                                    mk_fetcher *fetcher) {
    enum { VECTORS = WIDTH / MK_LANES };
    if (l->format == MK_FORMAT_BF16 && p.lines % MK_TILE_DEPTH == 0 &&
        p.first + p.count <= l->length) {
        const char *codes = mk_codes_at(MK_FORMAT_BF16, l, p.first_line, p.first);
        for (int64_t i = 0; i < p.lines; i += 2, codes += 2 * l->stride, target += VECTORS) {
            for (int64_t step = 0; step < p.count / MK_STEP; step++) {
                for (int line = 0; MK_TILES_BEAT_VECTORS && line < 2; line++)
                    mk_fetch_next_in_window(fetcher);
                const vu upper = vu_load_bytes(codes + step * MK_TILE_BYTES),
                         lower = vu_load_bytes(codes + l->stride + step * MK_TILE_BYTES);
                target[2 * step] = (upper & 0xffff) | lower << 16;
                target[2 * step + 1] = upper >> 16 | (lower & 0xffff0000);
            }
        }
        return;
    }
    vf staged[STAGED_LINES][VECTORS];
    for (int64_t done = 0; done < mk_round_up(p.lines, MK_TILE_DEPTH); done += STAGED_LINES) {
        const int64_t lines = mk_min(p.lines - done, STAGED_LINES);
        if (lines < STAGED_LINES) memset(staged, 0, sizeof staged);
        MK_SIMD(mk_decode)
        (l, (mk_patch){p.first_line + done, lines, p.first, p.count}, staged[0], VECTORS);
        for (int i = 0; i < STAGED_LINES; i += 2) {
            for (int64_t v = 0; v < p.count / MK_LANES; v++)
                store_pairs(parts, staged[i][v], staged[i + 1][v],
                            target + (done + i) / 2 * VECTORS + v);
        }
    }
}

#endif
