/* Memory for one thread's share of a kernel: more than a stack of 128 KiB has room for. It cannot
 * come from the workspace, whose size is asked for before the number of threads is known. */
#ifndef MK_CPU_SCRATCHPAD_H
#define MK_CPU_SCRATCHPAD_H

#include <stddef.h>

/* With more threads than this in kernels at once, the others wait their turn. */
enum { MK_SCRATCHPAD_COUNT = 256, MK_SCRATCHPAD_BYTES = 400 << 10 };
#define MK_FITS_SCRATCHPAD(type)                                                                   \
    _Static_assert(sizeof(type) <= MK_SCRATCHPAD_BYTES, "too large for a scratchpad")

/* At least `bytes`, aligned to a page and with any contents, until it is given back. A thread gets
 * the one that it had last if it can, and so finds it in its cache. It must hold only one at a
 * time, and wait for nothing meanwhile. */
void *mk_take_scratchpad(size_t bytes);
void mk_give_back_scratchpad(void *scratchpad);

#endif
