#include "cuda/product/schedule.cuh"

#include "cuda/backend.h"
#include "cuda/planner.cuh"

enum { THREADS = 256 };
/* The scratch's state: the list's limit and step or else NO_LIST, and the last counter given out.
 */
enum { NO_LIST = 1, SECOND_COUNTER = 1 << 30 };

struct cut {
    int limit, step, most_runs;
    bool longest_first;
};

/* The runs of the experts whose runs are longer, or as long and earlier. For up to a warp of
 * experts. */
MK_DEVICE int runs_ahead(int runs, int length) {
    int ahead = 0;
    for (int other = 0; other < 32; other++) {
        const int its_runs = __shfl_sync(MK_WARP, runs, other),
                  its_length = __shfl_sync(MK_WARP, length, other);
        if (its_length > length || (its_length == length && other < threadIdx.x)) ahead += its_runs;
    }
    return ahead;
}

static __global__ void list_runs(MK_PARAMETER mk_groups groups, cut how, uint32_t *progress) {
    __shared__ int memory[MK_PLANNER_WORDS];
    if (threadIdx.x < MK_PLANNER_WORDS) memory[threadIdx.x] = 0;
    __syncthreads();
    mk_start(); /* a product that is not settled reads nothing before its own wait */
    mk_run_list *list = (mk_run_list *)groups.scratch;
    mk_band *entries = (mk_band *)(list + 1);
    int total = 0;
    for (int first = 0; first < groups.experts; first += blockDim.x) {
        const int expert = first + threadIdx.x;
        const mk_group group = expert < groups.experts ? mk_group_of(&groups, expert) : mk_group{};
        const int length = mk_run_length(group.count, how.limit, how.step),
                  runs = (int)(((unsigned)group.count + length - 1) / length),
                  band_runs = mk_run_length(runs, MK_BAND_RUNS, 1);
        /* Only offsets that fall can make too many runs. Those past the list's end are dropped. */
        total = min(total, how.most_runs);
        int at = mk_running_sum(mk_make_planner(memory, 0), runs, total, false) - runs;
        if (how.longest_first) at = runs_ahead(runs, length);
        for (int run = 0; run < runs && (unsigned)(at + run) < how.most_runs; run++) {
            const int before = run % band_runs, skipped = (run - before) * length;
            entries[at + run] = {expert,
                                 group.first + skipped,
                                 group.count - skipped,
                                 (uint16_t)length,
                                 (uint8_t)min(band_runs, runs - (run - before)),
                                 (uint8_t)before};
            *mk_progress_of(progress, expert, group.first + run * length) = 0;
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) *list = {(int)min((unsigned)total, (unsigned)how.most_runs)};
}

static size_t list_bytes(int64_t rows, int64_t experts) {
    return sizeof(mk_run_list) +
           sizeof(mk_band) * mk_most_runs(rows, experts, MK_SHORTEST_RUN_LIMIT);
}

size_t mk_cuda_scratch_size(const mk_scratch_sizes *sizes) {
    return list_bytes(sizes->rows, sizes->experts) +
           sizeof(uint32_t) * (sizes->rows / MK_SHORTEST_RUN_LIMIT + sizes->experts);
}

mk_schedule mk_schedule_runs(mk_call *call, mk_groups *groups, int limit, int step) {
    const bool lone = groups->lone_rows;
    const int32_t state = lone ? NO_LIST : limit << 8 | step,
                  counter = groups->scratch_state & SECOND_COUNTER;
    mk_schedule s = {(mk_run_list *)groups->scratch,
                     lone ? groups->rows : mk_most_runs(groups->rows, groups->experts, limit),
                     mk_make_token_finder(groups),
                     lone ? groups->lone_ids : mk_matrix{},
                     groups->scratch_state ? nullptr : groups->lone_rows,
                     groups->experts,
                     groups->scratch_state == (state | counter),
                     (uint32_t *)(groups->scratch + list_bytes(groups->rows, groups->experts))};
    if (s.settled) s.awaited = groups->scratch_progress;
    groups->scratch_progress = 0;
    /* With few experts a product has few tiles, and ends more evenly if the short ones come last.
     */
    const cut how = {limit, step, (int)s.most_runs, groups->experts <= 32};
    if (!lone && !s.settled)
        mk_launch(call, list_runs, {1, groups->experts > THREADS ? 2 * THREADS : THREADS}, *groups,
                  how, s.progress);
    groups->scratch_state = state | counter;
    return s;
}

static __global__ void clear_list(mk_run_list *list) {
    mk_start_one_ahead();
    *list = {};
}

uint32_t *mk_schedule_tickets(mk_call *call, mk_groups *groups) {
    mk_run_list *list = (mk_run_list *)groups->scratch;
    if (!groups->scratch_state) {
        mk_launch(call, clear_list, {1, 1}, list);
        groups->scratch_state = NO_LIST;
    }
    groups->scratch_state ^= SECOND_COUNTER;
    return &list->tickets[(groups->scratch_state & SECOND_COUNTER) != 0];
}

void mk_check_tiles(mk_call *call, int64_t tiles) {
    mk_check_limit(call, "the product", "tiles", tiles, 0, INT32_MAX);
}
