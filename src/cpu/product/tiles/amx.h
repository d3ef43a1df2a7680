/* A block in AMX's eight tiles:
 *
 *                 right 6   right 7
 *       left 4    sums 0    sums 1
 *       left 5    sums 2    sums 3
 */
#ifndef MK_CPU_PRODUCT_TILES_AMX_H
#define MK_CPU_PRODUCT_TILES_AMX_H

#define MK_TILES(name) name##_amx

/* For fewer rows, vectors read the weights faster. A row's bits must not depend on that choice. */
enum { MK_LEAST_TILE_ROWS = 3, MK_LEAST_LEFT_ROWS = 3, MK_TILES_BEAT_VECTORS = true };
enum { MK_MOST_INTEGER_ROWS = 4 }; /* for which integer products cost less than decoding a part */

/* Other libraries set up the same thread's tiles their own way, so no setting is relied on twice.
 */
MK_INLINE void mk_begin_tiles(void) {
    static const _Alignas(64) struct {
        uint8_t palette, first_row, reserved[14];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1,
                .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shapes);
}

/* Spares the kernel 8 KiB at each switch of threads, and lets the core sleep deeply. */
MK_INLINE void mk_end_tiles(void) { _tile_release(); }

MK_INLINE void mk_add_block(const mk_block *block, mk_fetcher *fetcher) {
    const mk_block b = *block;
    const bool tall = b.rows > MK_TILE, wide = b.cols > MK_TILE;
    char *upper = (char *)b.sums, *lower = tall ? upper + MK_TILE * b.sums_stride : upper;
    /* GCC does not know that loading a tile reads memory. */
    __asm__ volatile("" : : "r"(b.sums), "r"(b.left), "r"(b.right) : "memory");
    if (b.is_fresh) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    } else {
        _tile_loadd(0, upper, b.sums_stride);
        if (wide) _tile_loadd(1, upper + MK_TILE_BYTES, b.sums_stride);
        if (tall) _tile_loadd(2, lower, b.sums_stride);
        if (tall && wide) _tile_loadd(3, lower + MK_TILE_BYTES, b.sums_stride);
    }
    for (int64_t k = 0; k < b.depth; k += MK_TILE_DEPTH) {
        const char *left = b.left + 2 * k, *right = b.right + k / 2 * b.right_stride;
        _tile_loadd(4, left, b.left_stride);
        _tile_loadd(6, right, b.right_stride);
        _tile_dpbf16ps(0, 4, 6);
        if (wide) {
            _tile_loadd(7, right + MK_TILE_BYTES, b.right_stride);
            _tile_dpbf16ps(1, 4, 7);
        }
        if (tall) {
            _tile_loadd(5, left + MK_TILE * b.left_stride, b.left_stride);
            _tile_dpbf16ps(2, 5, 6);
            if (wide) _tile_dpbf16ps(3, 5, 7);
        }
        for (int64_t i = 0; i < b.fetches; i++) mk_fetch_next_in_window(fetcher);
    }
    _tile_stored(0, upper, b.sums_stride);
    if (wide) _tile_stored(1, upper + MK_TILE_BYTES, b.sums_stride);
    if (tall) _tile_stored(2, lower, b.sums_stride);
    if (tall && wide) _tile_stored(3, lower + MK_TILE_BYTES, b.sums_stride);
}

#endif
