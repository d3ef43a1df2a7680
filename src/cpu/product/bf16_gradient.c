/* A tile of a weight gradient, over the blocks of tiles.h. The sums run over an expert's rows, so
 * both operands pair neighbouring rows, and the left one is then transposed. */
#include "cpu/product/groups.h"
#include "cpu/product/tiles.h"
#include "cpu/product/words.h"

enum { DEPTH = 2 * MK_TILE_DEPTH };
_Static_assert(MK_GRADIENT_LINES % MK_TWO_TILES == 0 && MK_GRADIENT_COLUMNS % MK_TWO_TILES == 0,
               "whole blocks");

typedef struct {
    const char *rows[MK_TILE_DEPTH];
    int64_t count; /* of each row's elements */
} side;

static side side_of(const mk_outer_products *p, const mk_rows *source, int64_t row, int64_t first,
                    int64_t count) {
    static const uint16_t ZEROS[MK_GRADIENT_COLUMNS];
    _Static_assert(MK_GRADIENT_LINES <= MK_GRADIENT_COLUMNS, "the zeros serve both sides");
    side s = {.count = count};
    for (int64_t i = 0; i < MK_TILE_DEPTH; i++)
        s.rows[i] = row + i < p->group.count
                        ? mk_source_row(p->groups, source, p->group.first + row + i) + 2 * first
                        : (const char *)ZEROS;
    return s;
}

MK_INLINE vu load_words(const char *row, int64_t count) {
    if (count >= MK_TWO_TILES) return vu_load_bytes(row);
    vu some = {0};
    memcpy(&some, row, 2 * (size_t)count);
    return some;
}

/* Two tiles' worth of elements from `at` on, with those of rows 2 pair and 2 pair + 1 side by side.
 */
MK_INLINE void load_pairs(const side *s, int pair, int64_t at, vf *early, vf *late) {
    const vu lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
             order = lanes * 0x00010001 + 0x00200000;
    const vf upper = vf_from_bits(load_words(s->rows[2 * pair] + 2 * at, s->count - at)),
             lower = vf_from_bits(load_words(s->rows[2 * pair + 1] + 2 * at, s->count - at));
    *early = vf_from_bits(vu_look_up_halves(true, upper, lower, order));
    *late = vf_from_bits(vu_look_up_halves(true, upper, lower, order + 0x00100010));
}

typedef struct {
    vf left[MK_GRADIENT_LINES][DEPTH / MK_TILE_DEPTH];
    vf right[MK_GRADIENT_COLUMNS / MK_TWO_TILES][DEPTH / 2][2];
} operands;

static void pack_step(const mk_outer_products *p, int64_t row, int64_t step, operands *o) {
    const side down = side_of(p, p->of_lines, row, p->first_line, p->lines),
               across = side_of(p, p->of_columns, row, p->first_col, p->cols);
    for (int64_t line = 0; line < p->lines; line += MK_TWO_TILES) {
        vf squares[2][MK_TILE];
        for (int i = 0; i < MK_TILE; i++)
            load_pairs(&down, i, line, &squares[0][i], &squares[1][i]);
        for (int half = 0; half < 2; half++) {
            vf_transpose(squares[half]);
            MK_UNROLL for (int i = 0; i < MK_TILE; i++) o->left[line + half * MK_TILE + i][step] =
                squares[half][i];
        }
    }
    for (int i = 0; i < MK_TILE; i++) {
        for (int64_t col = 0; col < p->cols; col += MK_TWO_TILES) {
            vf *target = o->right[col / MK_TWO_TILES][step * MK_TILE + i];
            load_pairs(&across, i, col, &target[0], &target[1]);
        }
    }
}

bool MK_TILES(mk_sum_outer_products)(const mk_outer_products *p) {
    if (p->of_lines->matrix.type != MK_BF16 || p->group.count < MK_TILE) return false;
    operands o;
    mk_block b = {.sums_stride = sizeof *p->sums,
                  .left_stride = sizeof *o.left,
                  .right_stride = sizeof **o.right};
    mk_begin_tiles();
    for (int64_t row = 0; row < p->group.count; row += DEPTH) {
        b.is_fresh = row == 0;
        b.depth = mk_min(mk_round_up(p->group.count - row, MK_TILE_DEPTH), DEPTH);
        for (int64_t step = 0; step < b.depth / MK_TILE_DEPTH; step++)
            pack_step(p, row + step * MK_TILE_DEPTH, step, &o);
        for (int64_t line = 0; line < p->lines; line += MK_TWO_TILES) {
            for (int64_t col = 0; col < p->cols; col += MK_TWO_TILES) {
                b.sums = &p->sums[line][col];
                b.left = (const char *)o.left[line];
                b.right = (const char *)o.right[col / MK_TWO_TILES];
                b.rows = mk_min(p->lines - line, MK_TWO_TILES);
                b.cols = mk_min(p->cols - col, MK_TWO_TILES);
                mk_add_block(&b, &(mk_fetcher){0});
            }
        }
    }
    mk_end_tiles();
    return true;
}
