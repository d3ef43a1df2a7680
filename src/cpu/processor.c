#include "cpu/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Every processor with AVX2 has F16C too. */
bool mk_has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool mk_has_avxvnni(void) {
    enum { AVX_VNNI = 1 << 4 }; /* in EAX of CPUID leaf 7, subleaf 1 */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return mk_has_avx2() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & AVX_VNNI;
}

bool mk_has_avx512(void) {
    return mk_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}

bool mk_has_avx512vnni(void) { return mk_has_avx512() && __builtin_cpu_supports("avx512vnni"); }

/* The variant also looks up bytes, which of the processors with BF16 only Cooper Lake cannot. */
bool mk_has_avx512bf16(void) {
    return mk_has_avx512vnni() && __builtin_cpu_supports("avx512bf16") &&
           __builtin_cpu_supports("avx512vbmi");
}

/* Clang's __builtin_cpu_supports has long lacked AMX. Linux refuses before 5.16, and when a
 * thread's signal stack is too small for the tiles. */
bool mk_has_amx(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24 }; /* in EDX of CPUID leaf 7 */
    enum { TILE_CONFIG = 17, TILE_DATA = 18 };       /* bits of XCR0 */
    enum { ARCH_REQUEST_PERMISSION = 0x1023 };       /* ARCH_REQ_XCOMP_PERM */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    if (!mk_has_avx512bf16() || !__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        !(edx & AMX_BF16) || !(edx & AMX_TILE))
        return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return eax >> TILE_CONFIG & 1 && eax >> TILE_DATA & 1 &&
           syscall(SYS_arch_prctl, (long)ARCH_REQUEST_PERMISSION, (long)TILE_DATA) == 0;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

bool mk_has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif
