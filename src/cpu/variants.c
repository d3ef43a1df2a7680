/* Choosing the best instruction set that this processor has. */
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cpu/lead.h"
#include "cpu/processor.h"
#include "cpu/product/microkernel.h"

typedef struct {
    const char *name;
    const mk_kernels *kernels;
    bool (*runs_here)(void);
    const mk_microkernel *microkernels[10];
} variant;

extern const mk_kernels mk_cpu_kernels_portable, mk_cpu_kernels_avx2, mk_cpu_kernels_avx512,
    mk_cpu_kernels_neon;
extern const mk_microkernel mk_fma_dots_portable, mk_fma_outer_portable, mk_fma_dots_avx2,
    mk_fma_outer_avx2, mk_fma_dots_avx512, mk_fma_outer_avx512, mk_fma_dots_neon, mk_fma_outer_neon,
    mk_integer_avx2, mk_integer_vnni, mk_integer_neon, mk_bf16_avx512bf16, mk_bf16_amx,
    mk_bf16_dots, mk_bf16_dots_by_pages, mk_fma_fp8_portable, mk_fma_fp8_avx2, mk_fma_fp8_avx512,
    mk_fma_fp8_neon, mk_gguf_dots_avx2, mk_gguf_dots_vnni, mk_gguf_dots_neon, mk_gguf_tiles_amx,
    mk_gguf_floats_avx2, mk_gguf_floats_vnni, mk_gguf_floats_neon, mk_integer_avxvnni,
    mk_gguf_dots_avxvnni, mk_gguf_floats_avxvnni;

static bool always(void) { return true; }

#define GGUF(set) &mk_gguf_dots_##set, &mk_gguf_floats_##set
#define FMA(set) &mk_fma_fp8_##set, &mk_fma_dots_##set, &mk_fma_outer_##set

/* A variant that only adds microkernels shares all other kernels with the one that it builds on. */
static const variant BEST_FIRST[] = {
#if defined(__x86_64__)
#ifdef MK_WITH_TILES
    {"amx",
     &mk_cpu_kernels_avx512,
     mk_has_amx,
     {&mk_gguf_tiles_amx, GGUF(vnni), &mk_bf16_amx, &mk_integer_vnni, &mk_bf16_dots_by_pages,
      FMA(avx512)}},
    {"avx512bf16",
     &mk_cpu_kernels_avx512,
     mk_has_avx512bf16,
     {GGUF(vnni), &mk_bf16_avx512bf16, &mk_integer_vnni, &mk_bf16_dots, FMA(avx512)}},
#endif
    {"avx512vnni",
     &mk_cpu_kernels_avx512,
     mk_has_avx512vnni,
     {GGUF(vnni), &mk_integer_vnni, FMA(avx512)}},
    {"avx512", &mk_cpu_kernels_avx512, mk_has_avx512, {GGUF(avx2), &mk_integer_avx2, FMA(avx512)}},
#ifdef MK_WITH_TILES
    {"avxvnni",
     &mk_cpu_kernels_avx2,
     mk_has_avxvnni,
     {GGUF(avxvnni), &mk_integer_avxvnni, FMA(avx2)}},
#endif
    {"avx2", &mk_cpu_kernels_avx2, mk_has_avx2, {GGUF(avx2), &mk_integer_avx2, FMA(avx2)}},
#elif defined(__aarch64__)
    {"neondot", &mk_cpu_kernels_neon, mk_has_neon_dot, {GGUF(neon), &mk_integer_neon, FMA(neon)}},
    {"neon", &mk_cpu_kernels_neon, always, {FMA(neon)}},
#endif
    {"portable", &mk_cpu_kernels_portable, always, {FMA(portable)}},
};

static const variant *_Atomic chosen;
const mk_microkernel *const *mk_cpu_emulated_microkernels;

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
            "MOEKIT_CPU: expected one of amx, avx512bf16, avx512vnni, avx512, avxvnni, avx2, "
            "neondot, neon and portable that this processor runs, got \"%s\"",
            getenv("MOEKIT_CPU"));
    return NULL;
}

const mk_microkernel *const *mk_cpu_microkernels(void) {
    return mk_cpu_emulated_microkernels ? mk_cpu_emulated_microkernels : current()->microkernels;
}

int32_t mk_cpu_leading_rows(int bits, bool quantized) {
    if (!current() || current()->kernels == &mk_cpu_kernels_portable) return 0;
    if (quantized) return INT32_MAX; /* a library would have to expand the weights first */
    enum { READING_SETS_THE_PACE = 2 };
#ifdef __x86_64__
    enum { AHEAD_ON_ICE_LAKE = 32, AHEAD_ON_ZEN_4 = 32 };
    if (bits == 32) return AHEAD_ON_ICE_LAKE;
    if (strcmp(current()->name, "avx512bf16") == 0) return AHEAD_ON_ZEN_4;
    /* Without these instructions, a library has no better ones for 16 bits than we do. */
    if (strcmp(current()->name, "amx") == 0 || !__builtin_cpu_supports("avx512bf16"))
        return INT32_MAX;
#endif
    (void)bits;
    return READING_SETS_THE_PACE;
}
