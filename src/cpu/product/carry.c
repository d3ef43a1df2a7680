/* The steps of core/carry.h. */
#include "core/carry.h"

#include "cpu/kernels.h"

MK_INLINE void take_step(mk_type type, mk_carry_step step, int64_t cols) {
    for (int64_t col = 0; col < cols; col += MK_LANES) {
        const int64_t left = cols - col;
        vf sum = vf_load_some(type, step.gradient, col, left);
        if (!step.is_first) sum += vf_load_some(type, step.carry, col, left);
        if (!step.is_last) {
            vf_store_some(type, step.carry, col, left, sum);
            sum -= vf_load_some(type, step.carry, col, left);
            sum = vf_select(vf_abs(sum) < vf_set(INFINITY), sum, vf_set(0));
        }
        vf_store_some(type, step.gradient, col, left, sum);
    }
}

static void carry_lines(int64_t begin, int64_t end, void *argument) {
    const mk_carry_args *args = argument;
    const mk_matrix *first = &args->gradient.first;
    const mk_crossers crossers = mk_find_crossers(args);
    for (int64_t line = begin; line < end; line++) {
        for (int number = 0; number < MK_CARRY_STEPS; number++) {
            const mk_carry_step step = mk_carry_step_of(args, crossers, line, number);
            if (step.gradient) MK_BY_FLOAT_TYPE(take_step, first->type, step, first->cols);
        }
    }
}

void MK_SIMD(mk_cpu_carry)(mk_call *call, const mk_carry_args *args) {
    mk_parallel(call, mk_carry_lines(args),
                mk_cost_of_bytes(4 * mk_row_bytes(&args->gradient.first)), carry_lines, args);
}
