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
enum { MK_LEAST_TILE_ROWS = 3, MK_LEAST_LEFT_ROWS = 3, MK_LEAST_PLAIN_LEFT_ROWS = 7 };
enum { MK_TILES_BEAT_VECTORS = true };
enum { MK_MOST_INTEGER_ROWS = 4 }; /* for which integer products cost less than decoding a part */

/* Other libraries set up the same thread's tiles their own way, and ggml does so only once. So we
 * rely on no setting twice, and put back the one that we found. */
MK_INLINE void mk_begin_tiles(mk_tile_setting *callers) {
    static const mk_tile_setting shapes = {.palette = 1,
                                           .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                           .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    callers->palette = 0; /* for the analyser, which does not know the instruction */
    _tile_storeconfig(callers);
    /* GCC 12 believes that the instruction writes only 8 bytes. */
    __asm__ volatile("" : : "r"(callers) : "memory");
    _tile_loadconfig(&shapes);
}

/* Releasing spares the kernel 8 KiB at each switch of threads, and lets the core sleep deeply. */
MK_INLINE void mk_end_tiles(const mk_tile_setting *callers) {
    if (callers->palette) {
        _tile_loadconfig(callers);
    } else {
        _tile_release();
    }
}

/* A tile's number must be a literal. */
#define MK_LOAD_TILE(tile, b, side, offset)                                                        \
    do {                                                                                           \
        if ((b)->side##_passes) {                                                                  \
            _tile_stream_loadd(tile, (b)->side.data + (offset), (b)->side.stride);                 \
        } else {                                                                                   \
            _tile_loadd(tile, (b)->side.data + (offset), (b)->side.stride);                        \
        }                                                                                          \
    } while (0)

MK_INLINE void mk_begin_block(const mk_block *b, mk_fetcher *fetcher) {
    const bool tall = b->rows > MK_TILE, wide = b->cols > MK_TILE;
    const int64_t stride = b->sums_stride;
    const char *sums = (const char *)b->sums;
    (void)fetcher;
    /* GCC does not know that loading a tile reads memory. */
    __asm__ volatile("" : : "r"(sums), "r"(b->left.data), "r"(b->right.data) : "memory");
    MK_LOAD_TILE(4, b, left, 0);
    MK_LOAD_TILE(6, b, right, 0);
    if (wide) MK_LOAD_TILE(7, b, right, b->right.apart);
    if (tall) MK_LOAD_TILE(5, b, left, b->left.apart);
    if (b->is_fresh) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    } else if (!b->follows) {
        _tile_loadd(0, sums, stride);
        if (wide) _tile_loadd(1, sums + MK_TILE_BYTES, stride);
        if (tall) _tile_loadd(2, sums + MK_TILE * stride, stride);
        if (tall && wide) _tile_loadd(3, sums + MK_TILE * stride + MK_TILE_BYTES, stride);
    }
}

/* A step's upper sums, and then its lower. Vector work overlaps the tiles' best in small pieces.
 * Each operand's successor is loaded right after its last use, which is a tenth faster than loading
 * it before its first. */
MK_INLINE void mk_add_half_step(const mk_block *b, int64_t step, int part, int half) {
    const bool tall = b->rows > MK_TILE, wide = b->cols > MK_TILE, has_rest = b->rest && !part,
               loads_left = has_rest || step + 1 < b->steps, loads_right = loads_left && !has_rest;
    const int64_t left = has_rest ? step * b->left.step + b->rest : (step + 1) * b->left.step,
                  right = (step + 1) * b->right.step;
    if (!half) {
        _tile_dpbf16ps(0, 4, 6);
        if (wide) _tile_dpbf16ps(1, 4, 7);
        if (loads_left) MK_LOAD_TILE(4, b, left, left);
        return;
    }
    if (tall) _tile_dpbf16ps(2, 5, 6);
    if (loads_right) MK_LOAD_TILE(6, b, right, right);
    if (tall && wide) _tile_dpbf16ps(3, 5, 7);
    if (loads_right && wide) MK_LOAD_TILE(7, b, right, right + b->right.apart);
    if (loads_left && tall) MK_LOAD_TILE(5, b, left, left + b->left.apart);
}

MK_INLINE void mk_add_step(const mk_block *b, int64_t step, int part, mk_fetcher *fetcher) {
    mk_add_half_step(b, step, part, 0);
    mk_add_half_step(b, step, part, 1);
    if (b->fetches) mk_fetch_some(fetcher, b->fetches);
}

MK_INLINE void mk_end_block(const mk_block *b) {
    const bool tall = b->rows > MK_TILE, wide = b->cols > MK_TILE;
    const int64_t stride = b->sums_stride;
    char *sums = (char *)b->sums;
    __asm__ volatile("" : : : "memory");
    if (b->is_followed) return;
    _tile_stored(0, sums, stride);
    if (wide) _tile_stored(1, sums + MK_TILE_BYTES, stride);
    if (tall) _tile_stored(2, sums + MK_TILE * stride, stride);
    if (tall && wide) _tile_stored(3, sums + MK_TILE * stride + MK_TILE_BYTES, stride);
}

#endif
