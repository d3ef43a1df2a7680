/* How a workspace is divided, and into how many pieces that cuts the batch. */
#include "ops/grouped.h"

/* Bulk copies on the GPU want these alignments of a matrix and of its rows. */
enum { ALIGNMENT = 128, ROW_ALIGNMENT = 16 };

/* Bytes from the workspace's first aligned address. */
typedef struct {
    int64_t piece_rows, local_ids, whole_plan, piece_plan, buffers[MK_BUFFERS], carry, staged,
        scratch;
    size_t size;
} layout;

static int64_t reserve(int64_t *end, int64_t bytes) {
    const int64_t start = *end;
    *end += mk_round_up(bytes, ALIGNMENT);
    return start;
}

static bool cuts_tokens(const mk_needs *needs) { return needs->top_k && !needs->backward; }

/* An empty batch still has offsets. */
static int64_t plan_size(const mk_needs *needs, int64_t tokens) {
    return (int64_t)mk_whole_plan_size(mk_max(tokens, 1), needs->top_k, needs->experts);
}

static layout lay_out(const mk_needs *needs, int64_t pieces) {
    const bool by_tokens = cuts_tokens(needs);
    const int64_t tokens = needs->top_k ? needs->rows / needs->top_k : 0,
                  piece_tokens = by_tokens ? mk_ceil_div(tokens, pieces) : tokens,
                  rows = by_tokens ? piece_tokens * needs->top_k : mk_ceil_div(needs->rows, pieces);
    int64_t end = 0;
    layout l = {.piece_rows = rows};
    l.local_ids = reserve(&end, tokens * needs->top_k * (int64_t)sizeof(int32_t));
    l.whole_plan = reserve(&end, by_tokens && pieces == 1 ? 0 : plan_size(needs, tokens));
    l.piece_plan = reserve(&end, by_tokens ? plan_size(needs, piece_tokens) : 0);
    for (int i = 0; i < MK_BUFFERS; i++)
        l.buffers[i] = reserve(&end, rows * mk_round_up(needs->row_bytes[i], ROW_ALIGNMENT));
    l.carry = reserve(&end, pieces > MK_MOST_UNCARRIED_PIECES ? needs->carry_bytes : 0);
    l.staged = reserve(&end, needs->staged_bytes);
    const mk_scratch_sizes sizes = {needs->experts, rows, piece_tokens, needs->longest_row,
                                    needs->backward};
    l.scratch = reserve(&end, (int64_t)mk_scratch_size(needs->device, &sizes));
    l.size = end ? (size_t)end + ALIGNMENT : 0;
    return l;
}

/* The fewest even pieces within the budget or, if none are, the fewest that need the least. More
 * pieces need less, but for the step to a carry. */
static layout fit(const mk_needs *needs, size_t budget) {
    layout uncarried = lay_out(needs, 1);
    int64_t too_few = 1, enough = mk_max(mk_ceil_div(needs->rows, MK_FINEST_PIECE), 1);
    while (uncarried.size > budget && too_few < mk_min(enough, MK_MOST_UNCARRIED_PIECES)) {
        const layout tried = lay_out(needs, ++too_few);
        if (tried.size < uncarried.size) uncarried = tried;
    }
    if (uncarried.size <= budget) return uncarried;
    layout best = lay_out(needs, enough);
    if (uncarried.size <= best.size) return uncarried;
    if (budget < best.size) budget = best.size;
    while (enough - too_few > 1) {
        const int64_t pieces = (too_few + enough) / 2;
        const layout tried = lay_out(needs, pieces);
        if (tried.size <= budget) {
            best = tried;
            enough = pieces;
        } else {
            too_few = pieces;
        }
    }
    return best;
}

static bool has_work(const mk_needs *needs) { return needs->rows || needs->backward; }

size_t mk_workspace_size(const mk_needs *needs, size_t budget) {
    /* However much a staged factor takes, the pieces are not cut down to nothing for it. */
    if (budget / 4 * 3 < (size_t)needs->staged_bytes)
        budget = (size_t)needs->staged_bytes + budget / 4;
    return has_work(needs) ? fit(needs, budget).size : 0;
}

mk_workspace mk_take_workspace(mk_call *call, const mk_needs *needs) {
    if (call->status || !has_work(needs)) return (mk_workspace){0};
    const layout l = fit(needs, call->context.workspace ? call->context.workspace_size : 0);
    mk_workspace w = {.piece_rows = l.piece_rows};
    char *base = mk_check_workspace(call, l.size);
    if (!base || call->status) return w;
    base += -(uintptr_t)base % ALIGNMENT;
    w.local_ids = (int32_t *)(base + l.local_ids);
    w.whole_plan = (int32_t *)(base + l.whole_plan);
    w.piece_plan = (int32_t *)(base + l.piece_plan);
    for (int i = 0; i < MK_BUFFERS; i++) w.buffers[i] = base + l.buffers[i];
    if (MK_MOST_UNCARRIED_PIECES * l.piece_rows < needs->rows) w.carry = base + l.carry;
    w.staged = base + l.staged;
    w.scratch = base + l.scratch;
    return w;
}

mk_matrix mk_buffer(const mk_workspace *workspace, int index, int64_t rows, int64_t cols,
                    mk_type type) {
    return (mk_matrix){workspace->buffers[index], rows, cols,
                       mk_round_up(cols * mk_size(type), ROW_ALIGNMENT), type};
}
