/* A tile of a weight gradient, over the blocks of tiles.h. The sums run over an expert's rows, so
 * both operands pair neighbouring rows, and the left one is then transposed. */
#include "cpu/product/groups.h"
#include "cpu/product/tiles.h"

enum { DEPTH = 2 * MK_TILE_DEPTH };
_Static_assert(MK_GRADIENT_LINES % MK_TILE == 0 && MK_GRADIENT_COLUMNS % MK_TILE == 0,
               "whole tiles");

typedef struct {
    const char *rows[MK_TILE_DEPTH]; /* null past the expert's last */
    int64_t count;                   /* of each row's elements */
} side;

static side side_of(const mk_outer_products *p, const mk_rows *source, int64_t row, int64_t first,
                    int64_t count) {
    side s = {.count = count};
    for (int64_t i = 0; i < mk_min(p->group.count - row, MK_TILE_DEPTH); i++)
        s.rows[i] = mk_source_row(p->groups, source, p->group.first + row + i) + 2 * first;
    return s;
}

static void load_pairs(const side *s, int64_t at, vf square[MK_TILE]) {
    for (int pair = 0; pair < MK_TILE; pair++) {
        vu two[2] = {0};
        for (int i = 0; i < 2 && s->rows[2 * pair + i]; i++)
            two[i] = vf_bits(vf_load_some(MK_BF16, s->rows[2 * pair + i], at, s->count - at));
        square[pair] = vf_from_bits(two[0] >> 16 | two[1]);
    }
}

typedef struct {
    vf left[MK_GRADIENT_LINES][DEPTH / MK_TILE_DEPTH];
    vf right[DEPTH / 2][MK_GRADIENT_COLUMNS / MK_TILE];
} operands;

static void pack_step(const mk_outer_products *p, int64_t row, int64_t step, operands *o) {
    const side down = side_of(p, p->of_lines, row, p->first_line, p->lines),
               across = side_of(p, p->of_columns, row, p->first_col, p->cols);
    vf square[MK_TILE];
    for (int64_t line = 0; line < p->lines; line += MK_TILE) {
        load_pairs(&down, line, square);
        vf_transpose(square);
        for (int i = 0; i < MK_TILE; i++) o->left[line + i][step] = square[i];
    }
    for (int64_t col = 0; col < p->cols; col += MK_TILE) {
        load_pairs(&across, col, square);
        for (int i = 0; i < MK_TILE; i++) o->right[step * MK_TILE + i][col / MK_TILE] = square[i];
    }
}

bool MK_TILES(mk_sum_outer_products)(const mk_outer_products *p) {
    if (p->of_lines->matrix.type != MK_BF16 || p->group.count < 2 * MK_LEAST_TILE_ROWS)
        return false;
    operands o;
    mk_block b = {.sums_stride = sizeof *p->sums,
                  .left_stride = sizeof *o.left,
                  .right_stride = sizeof *o.right};
    memset(p->sums, 0, (size_t)mk_round_up(p->lines, MK_TILE) * sizeof *p->sums);
    mk_begin_tiles();
    for (int64_t row = 0; row < p->group.count; row += DEPTH) {
        b.depth = mk_min(mk_round_up(p->group.count - row, MK_TILE_DEPTH), DEPTH);
        for (int64_t step = 0; step < b.depth / MK_TILE_DEPTH; step++)
            pack_step(p, row + step * MK_TILE_DEPTH, step, &o);
        for (int64_t line = 0; line < p->lines; line += MK_TWO_TILES) {
            for (int64_t col = 0; col < p->cols; col += MK_TWO_TILES) {
                b.sums = &p->sums[line][col];
                b.left = (const char *)o.left[line];
                b.right = (const char *)&o.right[0][col / MK_TILE];
                b.rows = mk_min(p->lines - line, MK_TWO_TILES);
                b.cols = mk_min(p->cols - col, MK_TWO_TILES);
                mk_add_block(&b, &(mk_fetcher){0});
            }
        }
    }
    mk_end_tiles();
    return true;
}
