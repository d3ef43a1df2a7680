/* A block by AVX-512's dot products of bfloat16 pairs, in strips of 8 rows by one or two vectors.
 */
#ifndef MK_CPU_PRODUCT_TILES_AVX512BF16_H
#define MK_CPU_PRODUCT_TILES_AVX512BF16_H

#define MK_TILES(name) name##_avx512bf16

/* The instruction does twice the work of a fused multiply-add at best, so most lanes must be full.
 */
enum { MK_LEAST_TILE_ROWS = 12, MK_TILES_BEAT_VECTORS = false, MK_STRIP = 8 };

MK_INLINE void mk_begin_tiles(void) {}
MK_INLINE void mk_end_tiles(void) {}

MK_INLINE void mk_add_strip(int vectors, const mk_block *b, int64_t row, mk_fetcher *fetcher) {
    const int64_t fetches = mk_ceil_div(b->fetches, mk_ceil_div(b->rows, MK_STRIP));
    const char *left = b->left + row * b->left_stride;
    char *target = (char *)b->sums + row * b->sums_stride;
    vf sums[MK_STRIP][2], right[2];
    MK_UNROLL for (int i = 0; i < MK_STRIP; i++) {
        MK_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] =
            vf_load(MK_F32, target + i * b->sums_stride, v * MK_LANES);
    }
    for (int64_t pair = 0; pair < b->depth / 2; pair++) {
        if (pair % MK_TILE < fetches) mk_fetch_next(fetcher);
        MK_UNROLL for (int v = 0; v < vectors; v++) right[v] =
            vf_load(MK_F32, b->right + pair * b->right_stride, v * MK_LANES);
        MK_UNROLL for (int i = 0; i < MK_STRIP; i++) {
            int32_t two;
            memcpy(&two, left + i * b->left_stride + 4 * pair, sizeof two);
            MK_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] =
                _mm512_dpbf16_ps(sums[i][v], (__m512bh)right[v], (__m512bh)vi_set(two));
        }
    }
    MK_UNROLL for (int i = 0; i < MK_STRIP; i++) {
        MK_UNROLL for (int v = 0; v < vectors; v++)
            vf_store(MK_F32, target + i * b->sums_stride, v * MK_LANES, sums[i][v]);
    }
}

static __attribute__((unused)) void mk_add_block(const mk_block *b, mk_fetcher *fetcher) {
    for (int64_t row = 0; row < b->rows; row += MK_STRIP) {
        if (b->cols > MK_TILE) {
            mk_add_strip(2, b, row, fetcher);
        } else {
            mk_add_strip(1, b, row, fetcher);
        }
    }
}

#endif
