/* Choosing the best instruction set that this processor has. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cpu/lead.h"
#include "cpu/product/microkernel.h"

typedef struct {
    const char *name;
    const mk_kernels *kernels;
    bool (*runs_here)(void);
    const mk_microkernel *microkernels[2];
} variant;

extern const mk_kernels mk_cpu_kernels_portable, mk_cpu_kernels_avx2, mk_cpu_kernels_avx512,
    mk_cpu_kernels_neon;
extern const mk_microkernel mk_fma_dots_portable, mk_fma_outer_portable, mk_fma_dots_avx2,
    mk_fma_outer_avx2, mk_fma_dots_avx512, mk_fma_outer_avx512, mk_fma_dots_neon, mk_fma_outer_neon;

static bool always(void) { return true; }

#ifdef __x86_64__
/* Every processor with AVX2 has F16C too. */
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

static const variant BEST_FIRST[] = {
#if defined(__x86_64__)
    {"avx512", &mk_cpu_kernels_avx512, has_avx512, {&mk_fma_dots_avx512, &mk_fma_outer_avx512}},
    {"avx2", &mk_cpu_kernels_avx2, has_avx2, {&mk_fma_dots_avx2, &mk_fma_outer_avx2}},
#elif defined(__aarch64__)
    {"neon", &mk_cpu_kernels_neon, always, {&mk_fma_dots_neon, &mk_fma_outer_neon}},
#endif
    {"portable", &mk_cpu_kernels_portable, always, {&mk_fma_dots_portable, &mk_fma_outer_portable}},
};

static const variant *_Atomic chosen;

bool mk_cpu_use(const char *name) {
    for (size_t i = 0; i < sizeof BEST_FIRST / sizeof *BEST_FIRST; i++) {
        if ((name && *name && strcmp(name, BEST_FIRST[i].name) != 0) || !BEST_FIRST[i].runs_here())
            continue;
        chosen = &BEST_FIRST[i];
        return true;
    }
    return false;
}

static const variant *current(void) {
    if (!chosen) mk_cpu_use(getenv("MOEKIT_CPU"));
    return chosen;
}

const char *moekit_cpu_variant(void) { return current() ? current()->name : NULL; }

const mk_kernels *mk_cpu_backend(mk_call *call) {
    if (current()) return current()->kernels;
    mk_fail(call, MOEKIT_ERROR_VALUE,
            "MOEKIT_CPU: expected one of avx512, avx2, neon and portable that this processor runs, "
            "got \"%s\"",
            getenv("MOEKIT_CPU"));
    return NULL;
}

const mk_microkernel *const *mk_cpu_microkernels(void) { return current()->microkernels; }

/* Whether vendors' libraries have instructions for 16-bit products here. On Arm we assume so. */
static bool has_16_bit_products(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx512bf16");
#else
    return true;
#endif
}

int32_t mk_cpu_leading_rows(int bits, bool quantized) {
    enum { READING_SETS_THE_PACE = 2 };
    if (!current() || current()->kernels == &mk_cpu_kernels_portable) return 0;
    if (quantized) return INT32_MAX; /* a library would have to expand the weights first */
    return bits == 32 || has_16_bit_products() ? READING_SETS_THE_PACE : INT32_MAX;
}
