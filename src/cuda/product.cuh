/* What the kernels for the experts' products share. Each multiplies runs of rows by blocks of their
 * expert's outputs, with the weights as the left operand: a run can then be as short as it likes.
 */
#pragma once

#include "core/products.h"
#include "cuda/packs.cuh"

#include "math/activation.h"

struct mk_product {
    mk_matrices w;
    mk_matrix source, target, preactivation;
    mk_activation recipe;
    bool activates; /* the first product: it also gathers its rows from the tokens */
    int32_t top_k;
    uint64_t inverse_top_k; /* times 2^40, rounded up */
    const int32_t *slots;   /* the plan's */
    const mk_run *runs;
    const int32_t *run_count;
    int64_t most_runs;
    /* One token needs no plan: each slot is a run and its own row, as the first product notes. */
    mk_matrix lone_ids;
    int32_t *lone_rows;
};

/* These two go past the L1 cache, as a second product may call them before its wait. */
MK_DEVICE int mk_count_runs(const mk_product &p) {
    return p.lone_rows ? p.top_k : __ldcg(p.run_count);
}

MK_DEVICE mk_run mk_run_at(const mk_product &p, int index) {
    if (!p.lone_rows) {
        const int4 run = __ldcg((const int4 *)p.runs + index);
        return {run.x, run.y, run.z, 0};
    }
    const char *ids = p.lone_ids.data;
    const int expert = mk_expert(p.lone_ids.type == MK_I32 ? __ldcg((const int *)ids + index)
                                                           : __ldcg((const long long *)ids + index),
                                 p.w.experts);
    return {expert, index, expert >= 0, 0};
}

MK_DEVICE void mk_note_lone_rows(const mk_product &p, int thread, int threads) {
    if (!p.lone_rows || !p.activates || blockIdx.x) return;
    for (int slot = thread; slot < p.top_k; slot += threads)
        p.lone_rows[slot] = mk_run_at(p, slot).count ? slot : -1;
}

/* Exact, as a slot is below 2^31 and k at most 2^8. */
MK_DEVICE int mk_token_of(const mk_product &p, uint32_t slot) {
    return (int)((__umulhi(slot, (uint32_t)p.inverse_top_k) +
                  (uint64_t)slot * (uint32_t)(p.inverse_top_k >> 32)) >>
                 8);
}

MK_DEVICE int mk_source_row(const mk_product &p, int row) {
    return !p.activates ? row : p.lone_rows ? 0 : mk_token_of(p, p.slots[row]);
}

MK_INLINE bool mk_is_gated(const mk_product &p) {
    return p.activates && p.recipe.kind != MOEKIT_RELU2;
}

/* Work items go through a few runs for each block of outputs, so that both stay in L2. */
struct mk_work {
    mk_run run;
    int block;
};

MK_DEVICE mk_work mk_work_at(const mk_product &p, unsigned item, unsigned runs, unsigned blocks) {
    constexpr unsigned GROUP = 8;
    const unsigned first = item / (GROUP * blocks) * GROUP, rest = item - first * blocks,
                   size = min(GROUP, runs - first);
    return {mk_run_at(p, first + rest % size), (int)(rest / size)};
}

MK_DEVICE float mk_activate_pair(int kind, const mk_activation &recipe, float gate, float up) {
    mk_clamp_halves(&recipe, &gate, &up);
    return mk_activate(kind, &recipe, gate, up);
}

/* From codes in bytes 1 and 3 to two 16-bit floats. Moved into place, a code's bits are its value
 * times a power of two. That misses the NaN code, which is noted in `nans`. */
template <int TYPE> MK_DEVICE uint32_t mk_widen_codes(uint32_t two, uint32_t &nans) {
    const uint32_t magnitudes = two & 0x7f007f00;
    uint32_t pair = (two & 0x80008000) | magnitudes >> (TYPE == MK_BF16 ? 4 : 1);
    if (TYPE == MK_BF16) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x7b807b80), "r"(0x80008000));
    } else {
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
    }
    nans |= magnitudes + 0x01000100;
    return pair;
}

/* Over the four lanes that share an output. */
MK_DEVICE bool mk_saw_nan(uint32_t nans) { return mk_team_any<4>(nans & 0x80008000); }

/* Hopper's kernel. */
bool mk_hopper_takes(const mk_call *call, const mk_product &p);
int mk_hopper_run_limit(int64_t slots, int experts, bool has_codes);
void mk_hopper_multiply(mk_call *call, const mk_product &p, int run_limit);
constexpr int MK_HOPPER_RUN_STEP = 16;

/* The kernel for every other card, type and shape. */
int mk_mma_run_limit(int64_t slots, int experts);
void mk_mma_multiply(mk_call *call, const mk_product &p, int run_limit);
constexpr int MK_MMA_RUN_STEP = 8;
