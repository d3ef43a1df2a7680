/* Choosing the best instruction set that this processor has. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/cpu.h"

typedef struct {
    const char *name;
    const mk_kernels *kernels;
    bool (*runs_here)(void);
} variant;

extern const mk_kernels mk_cpu_kernels_portable, mk_cpu_kernels_avx2, mk_cpu_kernels_avx512,
    mk_cpu_kernels_neon;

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
    {"avx512", &mk_cpu_kernels_avx512, has_avx512},
    {"avx2", &mk_cpu_kernels_avx2, has_avx2},
#elif defined(__aarch64__)
    {"neon", &mk_cpu_kernels_neon, always},
#endif
    {"portable", &mk_cpu_kernels_portable, always},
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
