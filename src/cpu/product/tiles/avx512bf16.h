/* A block by AVX-512's dot products of bfloat16 pairs, in strips of 4 or 8 rows by one or two
 * vectors.
 */
#ifndef MK_CPU_PRODUCT_TILES_AVX512BF16_H
#define MK_CPU_PRODUCT_TILES_AVX512BF16_H

#define MK_TILES(name) name##_avx512bf16

/* As the right operand, tokens must fill most lanes. As the left, they must pay for pairing lines.
 */
enum { MK_LEAST_TILE_ROWS = 14, MK_LEAST_LEFT_ROWS = 4, MK_LEAST_PLAIN_LEFT_ROWS = 4 };
enum { MK_TILES_BEAT_VECTORS = false };
enum { MK_MOST_INTEGER_ROWS = 16 }; /* for which integer products cost less than decoding does */
enum { MK_TILE_STRIP = 8 };

MK_INLINE void mk_begin_tiles(mk_tile_setting *callers) { (void)callers; }
MK_INLINE void mk_end_tiles(const mk_tile_setting *callers) { (void)callers; }

MK_INLINE void mk_add_strip(int height, int vectors, const mk_block *b, int64_t row,
                            mk_fetcher *fetcher) {
    enum { PAIRS = 4 }; /* between fetches */
    const int64_t fetches = mk_ceil_div(b->fetches, mk_ceil_div(b->rows, MK_TILE_STRIP)),
                  left_stride = b->left.stride, right_stride = b->right.stride,
                  apart = b->right.apart;
    const char *left = b->left.data + row / MK_TILE * b->left.apart + row % MK_TILE * left_stride,
               *across = b->right.data;
    char *target = (char *)b->sums + row * b->sums_stride;
    vf sums[MK_TILE_STRIP][2], right[2];
    mk_fetcher f = *fetcher;
    MK_UNROLL for (int i = 0; i < height; i++) {
        MK_UNROLL for (int v = 0; v < vectors; v++) sums[i][v] =
            b->is_fresh ? vf_set(0) : vf_load(MK_F32, target + i * b->sums_stride, v * MK_LANES);
    }
    for (int64_t pair = 0, end = b->steps * MK_TILE, owed = 0; pair < end; pair += PAIRS) {
        for (owed += fetches; owed > 0; owed -= MK_TILE / PAIRS) mk_fetch_next_in_window(&f);
        MK_UNROLL for (int j = 0; j < PAIRS; j++, left += 4, across += right_stride) {
            MK_UNROLL for (int v = 0; v < vectors; v++) right[v] =
                vf_load(MK_F32, across + v * apart, 0);
            MK_UNROLL for (int i = 0; i < height; i++) {
                int32_t two;
                memcpy(&two, left + i * left_stride, sizeof two);
                MK_UNROLL for (int v = 0; v < vectors; v++) {
                    sums[i][v] =
                        _mm512_dpbf16_ps(sums[i][v], (__m512bh)right[v], (__m512bh)vi_set(two));
                    MK_IN_REGISTER(sums[i][v]);
                }
            }
        }
        if ((pair + PAIRS) % MK_TILE == 0) left += b->left.step - MK_TILE_BYTES;
    }
    *fetcher = f;
    MK_UNROLL for (int i = 0; i < height; i++) {
        MK_UNROLL for (int v = 0; v < vectors; v++)
            vf_store(MK_F32, target + i * b->sums_stride, v * MK_LANES, sums[i][v]);
    }
}

static __attribute__((unused)) void mk_add_strips(const mk_block *b, mk_fetcher *fetcher) {
    for (int64_t row = 0; row < b->rows; row += MK_TILE_STRIP) {
        if (b->cols <= MK_TILE) {
            mk_add_strip(MK_TILE_STRIP, 1, b, row, fetcher);
        } else if (b->rows - row <= MK_TILE_STRIP / 2) {
            mk_add_strip(MK_TILE_STRIP / 2, 2, b, row, fetcher);
        } else {
            mk_add_strip(MK_TILE_STRIP, 2, b, row, fetcher);
        }
    }
}

/* The sums do not fit the registers, so this does all the steps. */
MK_INLINE void mk_begin_block(const mk_block *b, mk_fetcher *fetcher) {
    mk_add_strips(b, fetcher);
    if (!b->rest) return;
    mk_block second = *b;
    second.left.data += b->rest;
    second.is_fresh = false;
    mk_add_strips(&second, fetcher);
}

MK_INLINE void mk_add_half_step(const mk_block *b, int64_t step, int part, int half) {
    (void)b, (void)step, (void)part, (void)half;
}

MK_INLINE void mk_add_step(const mk_block *b, int64_t step, int part, mk_fetcher *fetcher) {
    (void)b, (void)step, (void)part, (void)fetcher;
}

MK_INLINE void mk_end_block(const mk_block *b) { (void)b; }

#endif
