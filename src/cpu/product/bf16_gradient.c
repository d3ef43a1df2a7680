/* A tile of a weight gradient, over the blocks of tiles.h. The sums run over an expert's rows, so
 * both operands pair neighbouring rows, and the left one is then transposed. */
#include "cpu/product/groups.h"
#include "cpu/product/tiles.h"
#include "cpu/product/words.h"

enum { DEPTH = MK_GRADIENT_DEPTH, STEPS = DEPTH / MK_TILE_DEPTH };
_Static_assert(MK_GRADIENT_LINES % MK_TWO_TILES == 0 && MK_GRADIENT_COLUMNS % MK_TWO_TILES == 0,
               "whole blocks");

typedef struct {
    const char *rows[DEPTH];
    int64_t count; /* of each row's elements */
} side;

/* Whole steps of rows from `row` on. */
static void find_rows(const mk_outer_products *p, const mk_rows *source, int64_t row, int64_t first,
                      side *s) {
    static const uint16_t ZEROS[MK_GRADIENT_COLUMNS];
    _Static_assert(MK_GRADIENT_LINES <= MK_GRADIENT_COLUMNS, "the zeros serve both sides");
    const int64_t count = mk_min(p->group.count - row, DEPTH);
    for (int64_t i = 0; i < count; i++)
        s->rows[i] = mk_source_row(p->groups, source, p->group.first + row + i) + 2 * first;
    for (int64_t i = count; i % MK_TILE_DEPTH; i++) s->rows[i] = (const char *)ZEROS;
}

MK_INLINE vu load_words(const char *row, int64_t count) {
    if (count >= MK_TWO_TILES) return vu_load_bytes(row);
    vu some = {0};
    memcpy(&some, row, 2 * (size_t)count);
    return some;
}

/* Two tiles' worth of elements from `at` on, with those of rows 2 pair and 2 pair + 1 side by side.
 */
MK_INLINE void load_pairs(const side *s, int64_t pair, int64_t at, vf *early, vf *late) {
    const vu lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
             order = lanes * 0x00010001 + 0x00200000;
    const __m512i upper = (__m512i)load_words(s->rows[2 * pair] + 2 * at, s->count - at),
                  lower = (__m512i)load_words(s->rows[2 * pair + 1] + 2 * at, s->count - at);
    *early = (vf)_mm512_permutex2var_epi16(upper, (__m512i)order, lower);
    *late = (vf)_mm512_permutex2var_epi16(upper, (__m512i)(order + 0x00100010), lower);
}

typedef vf left_operands[MK_GRADIENT_LINES][STEPS];

static void pack_lines(const mk_outer_products *p, int64_t row, int64_t steps, left_operands left) {
    side down;
    down.count = p->lines;
    find_rows(p, p->of_lines, row, p->first_line, &down);
    for (int64_t step = 0; step < steps; step++) {
        for (int64_t line = 0; line < p->lines; line += MK_TWO_TILES) {
            vf squares[2][MK_TILE];
            for (int i = 0; i < MK_TILE; i++)
                load_pairs(&down, step * MK_TILE + i, line, &squares[0][i], &squares[1][i]);
            for (int half = 0; half < 2; half++) {
                vf_transpose(squares[half]);
                MK_UNROLL for (int i = 0; i < MK_TILE; i++) left[line + half * MK_TILE + i][step] =
                    squares[half][i];
            }
        }
    }
}

static void add_rows(const mk_outer_products *p, int64_t row) {
    vf(*left)[STEPS] = (vf(*)[STEPS])p->packed_lines, right[DEPTH / 2][2];
    mk_block b = {.sums_stride = sizeof *p->sums,
                  .right = mk_right_operand(right, sizeof *right),
                  .steps = mk_ceil_div(mk_min(p->group.count - row, DEPTH), MK_TILE_DEPTH),
                  .is_fresh = row == 0};
    if (!p->has_same_lines || p->group.count > DEPTH) pack_lines(p, row, b.steps, left);
    side across;
    across.count = p->cols;
    find_rows(p, p->of_columns, row, p->first_col, &across);
    for (int64_t col = 0; col < p->cols; col += MK_TWO_TILES) {
        for (int64_t pair = 0; pair < b.steps * MK_TILE; pair++)
            load_pairs(&across, pair, col, &right[pair][0], &right[pair][1]);
        b.cols = mk_min(p->cols - col, MK_TWO_TILES);
        for (int64_t line = 0; line < p->lines; line += MK_TWO_TILES) {
            b.sums = &p->sums[line][col];
            b.left = mk_left_operand(left[line], sizeof *left);
            b.rows = mk_min(p->lines - line, MK_TWO_TILES);
            mk_add_block(&b, &(mk_fetcher){0});
        }
    }
}

bool MK_TILES(mk_sum_outer_products)(const mk_outer_products *p) {
    if (p->of_lines->matrix.type != MK_BF16 || p->group.count < MK_TILE) return false;
    mk_tile_setting callers;
    mk_begin_tiles(&callers);
    for (int64_t row = 0; row < p->group.count; row += DEPTH) add_rows(p, row);
    mk_end_tiles(&callers);
    return true;
}
