/* What this processor has, and the operating system lets us use. */
#ifndef MK_CPU_PROCESSOR_H
#define MK_CPU_PROCESSOR_H

#include <stdbool.h>

#if defined(__x86_64__)
bool mk_has_avx2(void);
bool mk_has_avxvnni(void);
/* Each of these includes AVX2, and those before it. */
bool mk_has_avx512(void);
bool mk_has_avx512vnni(void);
bool mk_has_avx512bf16(void);
/* Also asks Linux to let this process use the tiles. */
bool mk_has_amx(void);
#elif defined(__aarch64__)
bool mk_has_neon_dot(void);
#endif

#endif
