/* Counts, the balancing bias and the capacity gates. */
#include "cpu/kernels.h"
#include "math/cutoff.h"
#include "math/items.h"

static void count_sequences(int64_t begin, int64_t end, void *argument) {
    const mk_count_args *args = argument;
    int64_t length = args->ids.rows / args->counts.rows, experts = args->counts.cols;
    for (int64_t sequence = begin; sequence < end; sequence++) {
        int32_t *counts = mk_ints(&args->counts, sequence);
        memset(counts, 0, (size_t)experts * sizeof *counts);
        for (int64_t token = sequence * length; token < (sequence + 1) * length; token++) {
            for (int64_t slot = 0; slot < args->ids.cols && !mk_is_padding(&args->mask, token);
                 slot++) {
                int32_t expert = mk_expert(mk_get_int(&args->ids, token, slot), experts);
                if (expert >= 0) counts[expert]++;
            }
        }
    }
}

void mk_cpu_count(mk_call *call, const mk_count_args *args) {
    mk_parallel(call, args->counts.rows, args->ids.rows / args->counts.rows * args->ids.cols,
                count_sequences, args);
}

void mk_cpu_balance_bias(mk_call *call, const mk_balance_bias_args *args) {
    (void)call;
    int64_t experts = args->bias.cols;
    uint64_t total = 0;
    for (int64_t e = 0; e < experts; e++) total += (uint64_t)mk_get_int(&args->counts, 0, e);
    for (int64_t e = 0; e < experts; e++) {
        mk_floats(&args->new_bias, 0)[e] =
            mk_nudged_bias(mk_floats(&args->bias, 0)[e], args->rate,
                           mk_get_int(&args->counts, 0, e), total, experts);
    }
}

static void route_randomly(int64_t begin, int64_t end, void *argument) {
    const mk_random_routing_args *args = argument;
    for (int64_t token = begin; token < end; token++)
        mk_route_randomly(&args->ids, &args->weights, &args->draws, &args->kept_ids, token);
}

void mk_cpu_random_routing(mk_call *call, const mk_random_routing_args *args) {
    mk_parallel(call, args->ids.rows, 4, route_randomly, args);
}

static uint64_t least_kept_priority(const mk_matrix *weights, const int32_t *slots, int32_t count,
                                    int32_t capacity) {
    mk_cutoff cutoff = {0, capacity, 56};
    while (cutoff.wanted) {
        int32_t histogram[MK_DIGITS] = {0};
        for (int32_t i = 0; i < count; i++) {
            int32_t digit = mk_cutoff_digit(&cutoff, mk_priority(weights, slots[i]));
            if (digit >= 0) histogram[digit]++;
        }
        mk_narrow_cutoff(&cutoff, histogram);
    }
    return cutoff.least;
}

static void keep_within_capacity(int64_t begin, int64_t end, void *argument) {
    const mk_drop_args *args = argument;
    int64_t top_k = args->kept_ids.cols;
    for (int32_t expert = (int32_t)begin; expert < end; expert++) {
        const int32_t *slots = args->plan.slots + args->plan.offsets[expert];
        int32_t count = args->plan.counts[expert], capacity = mk_drop_capacity(args, expert);
        bool by_weight = args->weights.data && capacity > 0 && count > capacity;
        uint64_t least =
            by_weight ? least_kept_priority(&args->weights, slots, count, capacity) : 0;
        for (int32_t i = 0; i < count; i++) {
            bool kept = by_weight ? mk_priority(&args->weights, slots[i]) >= least : i < capacity;
            if (kept) mk_set_int(&args->kept_ids, slots[i] / top_k, slots[i] % top_k, expert);
        }
    }
}

void mk_cpu_drop(mk_call *call, const mk_drop_args *args) {
    const mk_matrix *kept = &args->kept_ids;
    for (int64_t token = 0; token < kept->rows; token++)
        memset(mk_row(kept, token), 0xff, (size_t)mk_row_bytes(kept));
    mk_parallel(call, args->plan.experts,
                10 * (int64_t)(args->plan.slot_count / args->plan.experts), keep_within_capacity,
                args);
}

void mk_cpu_share_capacity(mk_call *call, const mk_share_capacity_args *args) {
    (void)call;
    for (int64_t e = 0; e < args->counts.cols; e++)
        mk_share_expert(&args->counts, &args->capacities, &args->granted, e);
}
