/* Switching between the CPU's variants, real and emulated. */
#include <string.h>

#include "cpu/cpu.h"
#include "cpu/product/microkernel.h"

#include "harness.h"

bool has_tiles, has_amx, rounds_tokens;

#ifdef WITH_EMULATION
extern const mk_microkernel emulated_fma_dots, emulated_fma_outer, emulated_integer,
    emulated_avx512bf16, emulated_amx, emulated_bf16_dots, emulated_bf16_dots_by_pages,
    emulated_gguf_dots, emulated_gguf_floats, emulated_gguf_tiles;

/* Tiles leave the rest to AVX2, which is quicker than its emulated like. */
static bool emulate(const char *name) {
    static const mk_microkernel *list[12];
    int count = 0;
    if (!mk_cpu_use("avx2")) return false;
    if (strcmp(name, "avx512") == 0) {
        list[count++] = &emulated_gguf_dots;
        list[count++] = &emulated_gguf_floats;
        list[count++] = &emulated_integer;
        list[count++] = &emulated_fma_dots;
        list[count++] = &emulated_fma_outer;
    } else {
        if (strcmp(name, "amx") == 0) list[count++] = &emulated_gguf_tiles;
        list[count++] = mk_cpu_microkernels()[0]; /* the two for GGUF's types */
        list[count++] = mk_cpu_microkernels()[1];
        list[count++] = strcmp(name, "amx") == 0 ? &emulated_amx : &emulated_avx512bf16;
        list[count++] = mk_cpu_microkernels()[2]; /* the integer one */
        list[count++] =
            strcmp(name, "amx") == 0 ? &emulated_bf16_dots_by_pages : &emulated_bf16_dots;
        for (const mk_microkernel *const *m = mk_cpu_microkernels() + 3; *m; m++)
            list[count++] = *m;
    }
    list[count] = NULL;
    mk_cpu_emulated_microkernels = list;
    return true;
}
#else
static bool emulate(const char *name) {
    (void)name;
    return false;
}
#endif

bool is_emulated(const char *name) { return strncmp(name, "emulated-", 9) == 0; }

bool use_variant(const char *name) {
    mk_cpu_emulated_microkernels = NULL;
    if (name && is_emulated(name) ? !emulate(name + 9) : !mk_cpu_use(name)) return false;
    if (!name) name = moekit_cpu_variant();
    has_amx = strstr(name, "amx");
    has_tiles = has_amx || strstr(name, "bf16");
    rounds_tokens = strcmp(name, "portable") != 0 && strcmp(name, "neon") != 0;
    return true;
}
