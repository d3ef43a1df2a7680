/* Which main loop runs a product. */
#include <stdlib.h>

#include "cuda/backend.h"
#include "cuda/kernels.cuh"
#include "cuda/packs.cuh"
#include "cuda/product/loops.cuh"
#include "cuda/product/sm90/maps.cuh"

bool mk_cuda_avoids_wgmma;
int mk_cuda_forced_nibbles;
static const char *unknown_choice;
static thread_local unsigned kernels_run;

__attribute__((constructor)) static void read_choice() {
    const char *choice = getenv("MOEKIT_GPU");
    if (!choice || !*choice) return;
    mk_cuda_avoids_wgmma = strcmp(choice, "sm80") == 0;
    if (!mk_cuda_avoids_wgmma) unknown_choice = strdup(choice);
}

unsigned mk_cuda_take_kernels(void) {
    const unsigned kernels = kernels_run;
    kernels_run = 0;
    return kernels;
}

bool mk_cuda_has_wgmma(void) {
    mk_call call;
    mk_begin(&call, nullptr);
    call.device = {MOEKIT_CUDA, 0};
    return mk_cuda_backend(&call) && mk_device_facts(&call).capability == 90;
}

static bool has_wgmma(const mk_call *call) {
    return mk_device_facts(call).capability == 90 && !mk_cuda_avoids_wgmma;
}

/* Packed weights under 16-bit rows. The source is one that Hopper can load, and dense unless said.
 */
static unsigned loop_for_codes(const mk_call *call, const mk_product &p, bool on_hopper,
                               bool is_gathered) {
    const unsigned nibbles =
        on_hopper && mk_sm90_nibbles_takes(p) ? mk_sm90_nibbles_pays(call, p) : 0;
    if (nibbles) return nibbles;
    if (on_hopper && mk_sm90_decoding_takes(p) &&
        (!is_gathered || mk_sm90_decoding_run_limit(call, p) <= MK_LONGEST_GATHERED_RUN))
        return MK_RAN_SM90_DECODING;
    if (mk_sm80_streams_takes(call, p)) return MK_RAN_SM80_STREAMS;
    const bool has_strips = mk_sm80_strips_takes(p), has_decoder = mk_sm80_decoding_takes(p),
               is_short = (!p.weights.by_outputs || mk_code_bits(p.weights.format) == 8) &&
                          (p.groups->lone_rows || mk_usual_rows(*p.groups) <= 16);
    if (on_hopper && !is_gathered && !(is_short && (has_strips || has_decoder)) &&
        mk_sm90_unpacking_takes(p))
        return MK_RAN_SM90_UNPACKING;
    if (has_decoder) return MK_RAN_SM80_DECODING;
    if (has_strips) return MK_RAN_SM80_STRIPS;
    return mk_sm80_unpacking_takes(p) ? MK_RAN_SM80_UNPACKING : MK_RAN_GENERAL;
}

/* Hopper's tensor cores run a third slower on gathered rows than on rows that come by bulk copies.
 * That costs nothing while the weights' memory sets the pace, up to about 150 rows an expert.
 * Beyond, it costs in proportion to the outputs, and a copy of the rows costs as much as 450 of
 * those. A copy also aligns the rows. */
bool mk_cuda_gathers_ahead(const mk_call *call, const mk_groups *groups, const mk_matrix *tokens,
                           int64_t outputs, const mk_product *first) {
    constexpr int64_t FREE_ROWS = 150, COPY_OUTPUTS = 450;
    if (tokens->type == MK_F32 || groups->lone_rows || !groups->rows || !outputs) return false;
    if (tokens->cols % 8 == 0 && !mk_fits_packs(*tokens, 8)) return true;
    if (has_wgmma(call) && first && mk_is_packed(first->weights.format)) {
        mk_product p = *first;
        p.source.matrix = *tokens;
        return loop_for_codes(call, p, true, false) != loop_for_codes(call, p, true, true);
    }
    return has_wgmma(call) && outputs * (groups->all_rows - FREE_ROWS * groups->experts) >
                                  COPY_OUTPUTS * groups->all_rows;
}

/* A plan costs three more launches. Without one, an expert's weights are decoded again for each
 * further token that chose it; this expects as many of those as uniform routes have. With
 * lone_token, which is quicker than tiles, two to five times as many pay. */
bool mk_cuda_skips_plan(const mk_matrix *ids, const mk_product *first) {
    constexpr double PLAN_BYTES = 14e6, LEAST_WEIGHT_BYTES = 0.9; /* that take as long */
    const mk_weights &w = first->weights;
    const double experts = w.experts, slots = (double)(ids->rows * ids->cols),
                 chosen = experts * (1 - pow(1 - fmin(ids->cols / experts, 1), (double)ids->rows)),
                 weight_bytes =
                     fmax(mk_code_bytes(w.format, MK_LONGEST_BLOCK) / (double)MK_LONGEST_BLOCK,
                          LEAST_WEIGHT_BYTES),
                 expert_bytes =
                     (2.0 + first->recipe.gated) * w.inputs * first->target.cols * weight_bytes;
    const int times = !w.scales.data || !mk_lone_token_has_room(*first) ? 1
                      : mk_code_bits(w.format) == 4                     ? 5
                                                                        : 2;
    return ids->rows == 1 || (ids->rows <= 16 && slots <= fmin(3 * experts, MOEKIT_MAX_TOP_K) &&
                              (slots - chosen) * expert_bytes <= times * PLAN_BYTES);
}

/* With very few rows an expert, exact tokens are faster, as they need no launch to quantise them.
 * So the choice depends on the batch. But sm90/decoding is slow to start a tile, which tells where
 * one of a layer's products has short lines. */
bool mk_cuda_takes_codes(const mk_call *call, const mk_product *p, const mk_fp8_rows *source) {
    const int least_rows =
        mk_min(p->weights.inputs, p->target.cols) <= 256 && p->groups->experts >= 64 ? 2 : 4;
    return !p->batch_invariant && has_wgmma(call) && p->source.matrix.type != MK_F32 &&
           !p->groups->lone_rows && mk_usual_rows(*p->groups) >= least_rows &&
           mk_sm90_fp8_takes(*p, *source);
}

/* The float32 loop loads floats, and FP8 tiles whose rows of scales follow on from expert to
 * expert.
 */
static bool has_float32_loader(const mk_weights &w) {
    if (w.format != MK_FORMAT_FP8) return !mk_is_packed(w.format);
    const int64_t bands = mk_ceil_div(w.scales_by_outputs ? w.inputs : w.outputs, MK_BLOCK);
    return w.scales_stride == bands * w.scales.row_stride;
}

static unsigned loop_for(const mk_call *call, const mk_product &p) {
    if (p.coded_source) return MK_RAN_SM90_FP8;
    if (mk_few_rows_takes(p)) return MK_RAN_FEW_ROWS;
    if (mk_few_outputs_takes(call, p)) return MK_RAN_FEW_OUTPUTS;
    if (mk_float32_few_outputs_takes(call, p)) return MK_RAN_FLOAT32_FEW_OUTPUTS;
    if (mk_lone_token_takes(p)) return MK_RAN_LONE_TOKEN;
    if (p.source.matrix.type == MK_F32)
        return mk_has_one_format(&p) && has_float32_loader(p.weights) && has_float32_loader(p.more)
                   ? MK_RAN_FLOAT32
                   : MK_RAN_GENERAL;
    if (!mk_is_packed(p.weights.format))
        return has_wgmma(call) && mk_sm90_takes(p) ? MK_RAN_SM90 : MK_RAN_SM80;
    return loop_for_codes(call, p, has_wgmma(call) && mk_can_load_rows(p.source.matrix),
                          p.source.gathered);
}

static unsigned loop_for(const mk_call *call, const mk_weight_gradient &g) {
    if (g.of_inputs.matrix.type == MK_F32) return MK_RAN_FLOAT32;
    return has_wgmma(call) && mk_sm90_takes(g) ? MK_RAN_SM90 : MK_RAN_SM80;
}

template <typename Work> static unsigned choose(mk_call *call, const Work &work) {
    if (unknown_choice)
        mk_fail(call, MOEKIT_ERROR_VALUE, "MOEKIT_GPU: expected sm80 or nothing, got \"%s\"",
                unknown_choice);
    if (call->status) return 0;
    const unsigned kernel = loop_for(call, work);
    kernels_run |= kernel;
    return kernel;
}

static bool combines(const mk_call *call, const mk_product &p) {
    if (!p.groups->rows) return false;
    return p.groups->lone_rows ? mk_lone_token_combines(call, p)
                               : p.quantize_tokens && loop_for(call, p) == MK_RAN_SM90_NIBBLES_FP8;
}

void mk_cuda_product(mk_call *call, const mk_product *p) {
    if (p->combine && !combines(call, *p)) {
        mk_product alone = *p;
        alone.combine = nullptr;
        mk_cuda_product(call, &alone);
        return mk_cuda_combine(call, p->combine);
    }
    if (!p->groups->rows) return;
    switch (choose(call, *p)) {
    case MK_RAN_SM90: return mk_sm90_product(call, *p);
    case MK_RAN_SM90_DECODING: return mk_sm90_decoding_product(call, *p);
    case MK_RAN_SM90_NIBBLES: return mk_sm90_nibbles_product(call, *p, false);
    case MK_RAN_SM90_NIBBLES_FP8: return mk_sm90_nibbles_product(call, *p, true);
    case MK_RAN_SM90_UNPACKING: return mk_sm90_unpacking_product(call, *p);
    case MK_RAN_SM80_UNPACKING: return mk_sm80_unpacking_product(call, *p);
    case MK_RAN_SM80_STRIPS: return mk_sm80_strips_product(call, *p);
    case MK_RAN_SM80_STREAMS: return mk_sm80_streams_product(call, *p);
    case MK_RAN_SM90_FP8: return mk_sm90_fp8_product(call, *p);
    case MK_RAN_SM80: return mk_sm80_product(call, *p);
    case MK_RAN_SM80_DECODING: return mk_sm80_decoding_product(call, *p);
    case MK_RAN_FLOAT32: return mk_float32_product(call, *p);
    case MK_RAN_FEW_OUTPUTS: return mk_few_outputs_product(call, *p);
    case MK_RAN_FLOAT32_FEW_OUTPUTS: return mk_float32_few_outputs_product(call, *p);
    case MK_RAN_FEW_ROWS: return mk_few_rows_product(call, *p);
    case MK_RAN_LONE_TOKEN: return mk_lone_token_product(call, *p);
    case MK_RAN_GENERAL: return mk_general_product(call, *p);
    }
}

void mk_cuda_weight_gradient(mk_call *call, const mk_weight_gradient *g) {
    if (g->gradient.format == MK_FORMAT_F32 && g->of_inputs.matrix.type != MK_F32)
        return mk_factor_gradient(call, *g);
    switch (choose(call, *g)) {
    case MK_RAN_SM90: return mk_sm90_weight_gradient(call, *g);
    case MK_RAN_SM80: return mk_sm80_weight_gradient(call, *g);
    case MK_RAN_FLOAT32: return mk_float32_weight_gradient(call, *g);
    }
}
