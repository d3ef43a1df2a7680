/* The workers' part of a layer: one product or both, without the combine. */
#include "cache/workers.h"
#include "cpu/cpu.h"
#include "ops/ffn.h"

void mk_run_job(const mk_job *job, char *scratch, moekit_parallel_for parallel_for, void *pool) {
    mk_call call;
    mk_begin(&call, NULL);
    call.context.parallel_for = parallel_for;
    call.context.pool = pool;
    call.device = (moekit_device){MOEKIT_CPU, 0};
    const mk_kernels *kernels = mk_cpu_backend(&call);
    const mk_plan_args plan = mk_plan_in_workspace(job->plan, job->ids, job->gate_up.experts);
    kernels->plan(&call, &plan);
    const int32_t rows = plan.offsets[plan.experts];
    mk_groups groups = {.offsets = mk_plan_offsets(&plan),
                        .experts = plan.experts,
                        .all_rows = rows,
                        .rows = rows,
                        .slots = plan.slots,
                        .top_k = (int32_t)job->ids.cols,
                        .scratch = scratch};
    const mk_gather_args tokens = {&groups, mk_plan_rows(&plan), job->x, job->weights,
                                   mk_some_rows(job->gathered, 0, rows)};
    const mk_product first = {.groups = &groups,
                              .source = mk_token_rows(&call, kernels, &tokens, 0, NULL),
                              .weights = job->gate_up,
                              .more = job->up,
                              .bias = job->biases[0],
                              .epilogue = MK_ACTIVATE,
                              .recipe = job->recipe,
                              .target = mk_some_rows(job->activated, 0, rows),
                              .quantize_tokens = job->quantize_tokens};
    kernels->product(&call, &first);
    if (!job->down.data) return;
    kernels->product(&call, &(mk_product){.groups = &groups,
                                          .source = mk_dense(first.target),
                                          .weights = job->down,
                                          .bias = job->biases[1],
                                          .target = mk_some_rows(job->results, 0, rows),
                                          .quantize_tokens = job->quantize_tokens});
}
