/* The epilogues of Hopper's FP8 product. Each consumer warp runs them itself, for its 16 rows of
 * two panels of 128 outputs. Eight rows at a time pass through its own staging area, rounded, so
 * that a lane gets whole octets. */
#pragma once

#include "cuda/product/epilogue.cuh"
#include "cuda/product/sm90/tiles.cuh"

enum { MK_STAGED_LINE = 2 * MK_BLOCK * 2, MK_STAGING_BYTES = 8 * MK_STAGED_LINE };
enum { MK_LANE_CODES = 32 }; /* of the activation */

MK_DEVICE uint32_t mk_staged(uint32_t staging, int line, int octet) {
    return staging + line * MK_STAGED_LINE + (octet ^ line) * 16;
}

/* Applies each output's own scale and bias. */
MK_DEVICE void mk_adjust_sums(const mk_tiled_product &a, const mk_tile &tile, bool scales,
                              uint32_t staging, float (&sums)[MK_BLOCK]) {
    const mk_matrix &bias = a.p.bias;
    const int lane = threadIdx.x % 32;
#pragma unroll 4
    for (int col = lane; col < 2 * MK_BLOCK; col += 32) {
        const int half = col / MK_BLOCK, within = col % MK_BLOCK;
        const auto [w, first] = mk_source_of_panel<MK_BLOCK>(a, tile.block, half);
        const mk_scales line = mk_scales_of_line(MK_FORMAT_FP8_GROUPS, w, tile.expert,
                                                 min(first + within, w->outputs - 1));
        const int output = mk_first_output<MK_BLOCK>(a, tile.block, half) + within;
        mk_shared<float2>(staging + 8 * col) = {
            scales ? mk_scale_in_row(&line, 0) : 1,
            bias.data ? mk_get_float(&bias, tile.expert, min(output, (int)bias.cols - 1)) : 0};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < MK_BLOCK; i += 4) {
        const float4 two = mk_shared<float4>(staging + 8 * (2 * i + lane % 4 * 2));
#pragma unroll
        for (int j = i; j < i + 4; j++)
            sums[j] = j % 2 ? fmaf(sums[j], two.z, two.w) : fmaf(sums[j], two.x, two.y);
    }
    __syncwarp();
}

MK_DEVICE void mk_store_staged(const mk_product &p, const mk_tile &rows, uint32_t staging) {
    const int octet = threadIdx.x % 32, col = 2 * MK_BLOCK * rows.block + 8 * octet,
              count = col < p.target.cols ? rows.count : 0;
    uint4 octets[8];
#pragma unroll
    for (int line = 0; line < 8; line++)
        octets[line] = mk_shared<uint4>(mk_staged(staging, line, octet));
    char *target = (char *)mk_pack_at<MK_BF16, 8>(p.target, rows.first, col);
#pragma unroll
    for (int line = 0; line < 8; line++, target += p.target.stride)
        mk_store_if(line < count, target, octets[line]);
}

/* As moekit_quantize does, with float32 scales. */
MK_DEVICE void mk_quantize_columns(const mk_fp8_rows &coded, int row, int col,
                                   const float (&y)[MK_LANE_CODES], bool live) {
    float parts[4] = {};
#pragma unroll
    for (int i = 0; i < MK_LANE_CODES; i++) parts[i % 4] = vf_at_least(parts[i % 4], fabsf(y[i]));
    const float largest =
        vf_at_least(vf_at_least(parts[0], parts[1]), vf_at_least(parts[2], parts[3]));
    const mk_scales plain = {};
    const float scale = mk_block_scale(
        &plain, mk_team_max<MK_BLOCK / MK_LANE_CODES>(live ? (int)mk_bits(largest) : 0));
    if (!live) return;
    mk_store<MK_E4M3>(coded.codes, row, col, y, vf_reciprocal(scale));
    if (col % MK_BLOCK == 0)
        *((float *)(coded.scales.data + row * coded.scales.row_stride) + (unsigned)col / MK_BLOCK) =
            scale;
}

/* A lane's columns, as if they were not interleaved. Their preactivation is kept on the way. */
template <int TYPE>
MK_DEVICE void mk_read_staged(const mk_tiled_product &a, const mk_tile &rows, uint32_t staging,
                              int within, int col, int end, float *gates, float *ups) {
    constexpr int OCTETS = MK_LANE_CODES / 8;
    const mk_product &p = a.p;
    const int line = threadIdx.x % 32 / 4, spread = p.recipe.interleaved ? 2 : 1,
              apart = p.recipe.interleaved ? 1 : MK_BLOCK / 8;
    mk_halves<TYPE> sums[OCTETS] = {};
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
        const int first = (within / 8 + i) * spread;
        sums[i].first = mk_shared<mk_octet<TYPE>>(mk_staged(staging, line, first));
        if (p.recipe.gated)
            sums[i].second = mk_shared<mk_octet<TYPE>>(mk_staged(staging, line, first + apart));
    }
    if (p.preactivation.data) {
        const int kept_row = mk_kept_row(p, a.schedule.tokens.slots, rows.first) + line;
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            if (col + 8 * i < end)
                mk_store_halves<true>(p.preactivation, p.recipe, (int)p.target.cols, kept_row,
                                      col + 8 * i, sums[i]);
        }
    }
    if (MK_UNLIKELY(p.recipe.interleaved)) {
#pragma unroll
        for (mk_halves<TYPE> &each : sums) each = mk_reorder<false>(each);
    }
#pragma unroll
    for (int i = 0; i < OCTETS; i++) {
        mk_unpack(sums[i].first, gates + 8 * i);
        mk_unpack(sums[i].second, ups + 8 * i);
    }
}

/* Four lanes make a block of one row. Ungated, a tile has two such blocks. With only two warps for
 * each scheduler, all of a lane's columns must go through each step together. */
template <int TYPE>
MK_DEVICE void mk_activate_staged(const mk_tiled_product &a, const mk_fp8_rows &coded,
                                  const mk_tile &rows, uint32_t staging) {
    const mk_product &p = a.p;
    const int line = threadIdx.x % 32 / 4, row = rows.first + line, blocks = p.recipe.gated ? 1 : 2,
              end = line < rows.count ? (int)p.target.cols : 0;
#pragma unroll 1
    for (int block = 0; block < blocks; block++) {
        const int within = block * MK_BLOCK + threadIdx.x % 4 * MK_LANE_CODES,
                  col = rows.block * blocks * MK_BLOCK + within;
        float gates[MK_LANE_CODES], ups[MK_LANE_CODES], y[MK_LANE_CODES];
        mk_read_staged<TYPE>(a, rows, staging, within, col, end, gates, ups);
        mk_activate_columns<TYPE>(p.recipe, gates, ups, y);
        if (coded.codes.data) {
            mk_quantize_columns(coded, row, col, y, col < end);
            continue;
        }
#pragma unroll
        for (int i = 0; i < MK_LANE_CODES; i += 8) {
            if (col + i < end) mk_store(p.target, row, col + i, mk_make_pack<TYPE, 8>(y + i));
        }
    }
}

/* `rows` are the warp's, and their count may be 0 or less, or above 16. */
template <int TYPE>
MK_DEVICE void mk_finish_sums(const mk_tiled_product &a, const mk_fp8_rows &coded, mk_tile rows,
                              uint32_t staging, const float (&sums)[MK_BLOCK]) {
    const int lane = threadIdx.x % 32;
    const auto round = [&](int i, int later) {
        const float *s = sums + 16 * i + 2 * later;
        return uint4{mk_round_pair<TYPE>(s[0], s[1]), mk_round_pair<TYPE>(s[4], s[5]),
                     mk_round_pair<TYPE>(s[8], s[9]), mk_round_pair<TYPE>(s[12], s[13])};
    };
    const auto stage = [&](int i, uint4 words) {
        mk_store_matrices<false>(mk_staged(staging, lane % 8, 4 * i + lane / 8), words);
    };
    uint4 held[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        stage(i, round(i, 0));
        held[i] = round(i, 1);
    }
#pragma unroll 1
    for (int later = 0; later < 2 && rows.count > 0; later++, rows.first += 8, rows.count -= 8) {
#pragma unroll
        for (int i = 0; later && i < 8; i++) stage(i, held[i]);
        __syncwarp();
        if (a.p.epilogue == MK_STORE) {
            mk_store_staged(a.p, rows, staging);
        } else {
            mk_activate_staged<TYPE>(a, coded, rows, staging);
        }
        __syncwarp();
    }
    __syncwarp();
}
