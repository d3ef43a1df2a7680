/* A stable counting sort: count each part's slots, turn the counts into first rows, then place. */
#include "cpu/kernels.h"
#include "math/items.h"

/* A part is worth a thread from about this many slots. */
enum { PART_SLOTS = 16384 };

typedef struct {
    const mk_plan_args *args;
    int64_t parts;
    /* A row for each part. The two words before expert 0 count invalid ids and empty slots, so
     * that mk_expert's result indexes it directly. */
    int32_t *table;
} sorter;

static int32_t *counters(const sorter *s, int64_t part) {
    return s->table + part * mk_plan_part_stride(s->args->experts) - MK_INVALID_EXPERT;
}

static int64_t first_token(const sorter *s, int64_t part) {
    return s->args->ids.rows * part / s->parts;
}

/* Also parks each slot's expert in `rows`, so that placing reads dense int32. */
static void count_parts(int64_t begin, int64_t end, void *argument) {
    const sorter *s = argument;
    const mk_matrix ids = s->args->ids;
    const int32_t experts = s->args->experts;
    for (int64_t part = begin; part < end; part++) {
        int32_t *counts = counters(s, part);
        memset(counts + MK_INVALID_EXPERT, 0,
               (size_t)(experts - MK_INVALID_EXPERT) * sizeof *counts);
        int64_t token = first_token(s, part), last = first_token(s, part + 1);
        for (; s->args->from_mask && token < last; token++) {
            for (int32_t expert = 0; expert < experts; expert++) {
                const bool chosen = mk_get_int(&ids, token, expert) != 0;
                s->args->rows[token * experts + expert] = chosen ? expert : MK_NO_EXPERT;
                counts[expert] += chosen;
            }
        }
        /* Contiguous ids are read as one long row. */
        int64_t step = ids.stride == mk_row_bytes(&ids) ? last - token : 1;
        for (; token < last; token += step) {
            int32_t *parked = s->args->rows + token * ids.cols;
            const char *row = mk_row(&ids, token);
            for (int64_t i = 0; i < step * ids.cols; i++) {
                int32_t expert = mk_expert(ids.type == MK_I32 ? ((const int32_t *)row)[i]
                                                              : ((const int64_t *)row)[i],
                                           experts);
                parked[i] = expert;
                counts[expert]++;
            }
        }
    }
}

static void mark_padding(int32_t *slots, int32_t begin, int32_t end) {
    for (int32_t row = begin; row < end; row++) slots[row] = -1;
}

/* These two leave in the table how many slots of each expert come before each part, and return the
 * end of the last expert's rows. The first is for one part whose slots all get rows, side by side,
 * where the general loop would be most of a decoded token's time. */
static int32_t lay_out_tightly(const sorter *s) {
    const mk_plan_args args = *s->args;
    int32_t *counts = counters(s, 0), offset = 0;
    memcpy(args.counts, counts, (size_t)args.experts * sizeof *counts);
    for (int32_t expert = 0; expert < args.experts; offset += counts[expert++])
        args.offsets[expert] = offset;
    memset(counts, 0, (size_t)args.experts * sizeof *counts);
    return offset;
}

static int32_t lay_out_with_limits(const sorter *s) {
    const mk_plan_args *args = s->args;
    int32_t offset = 0;
    for (int32_t expert = 0; expert < args->experts; expert++) {
        int32_t total = 0;
        for (int64_t part = 0; part < s->parts; part++) {
            int32_t count = counters(s, part)[expert];
            counters(s, part)[expert] = total;
            total += count;
        }
        int32_t kept = (int32_t)mk_min(total, args->capacity),
                end = offset + mk_plan_span(args, kept);
        args->counts[expert] = kept;
        args->offsets[expert] = offset;
        mark_padding(args->slots, offset + kept, (int32_t)mk_min(end, args->row_count));
        offset = end;
    }
    return offset;
}

static void lay_out(const sorter *s) {
    const mk_plan_args *args = s->args;
    const bool tight =
        s->parts == 1 && args->align == 1 && !args->fixed && args->capacity >= args->slot_count;
    const int32_t end = tight ? lay_out_tightly(s) : lay_out_with_limits(s);
    args->offsets[args->experts] = end;
    mark_padding(args->slots, end, args->row_count);
    int32_t invalid = 0;
    for (int64_t part = 0; part < s->parts; part++) invalid += counters(s, part)[MK_INVALID_EXPERT];
    if (args->invalid) *args->invalid = invalid;
}

static void place_parts(int64_t begin, int64_t end, void *argument) {
    const sorter *s = argument;
    const mk_plan_args args = *s->args;
    for (int64_t part = begin; part < end; part++) {
        int32_t *positions = counters(s, part);
        int64_t last = first_token(s, part + 1) * args.ids.cols;
        for (int64_t slot = first_token(s, part) * args.ids.cols; slot < last; slot++) {
            int32_t expert = args.rows[slot], position = positions[expert]++;
            const bool kept = expert >= 0 && position < args.capacity;
            int32_t row = mk_no_row(expert, kept);
            if (kept && args.offsets[expert] + position < args.row_count) {
                row = args.offsets[expert] + position;
                args.slots[row] = (int32_t)slot;
            }
            args.rows[slot] = row;
        }
    }
}

void mk_cpu_plan(mk_call *call, const mk_plan_args *args) {
    int32_t one_row[MK_PLAN_MOST_KEYS - MK_INVALID_EXPERT];
    int64_t parts = mk_max(mk_min(args->slot_count / PART_SLOTS, MK_PLAN_PARTS), 1);
    sorter s = {args, parts, parts > 1 ? args->part_counts : one_row};
    mk_parallel(call, parts, PART_SLOTS, count_parts, &s);
    lay_out(&s);
    mk_parallel(call, parts, PART_SLOTS, place_parts, &s);
}

static void label_blocks(int64_t begin, int64_t end, void *argument) {
    const mk_block_experts_args *args = argument;
    for (int64_t i = begin; i < end; i++)
        args->block_experts[i] =
            mk_expert_of_row(args->counts, args->offsets, args->experts, i * args->block);
}

void mk_cpu_block_experts(mk_call *call, const mk_block_experts_args *args) {
    mk_parallel(call, args->blocks, 8, label_blocks, args);
}
