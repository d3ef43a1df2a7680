#ifndef MK_CPU_PARALLEL_H
#define MK_CPU_PARALLEL_H

#include "core/call.h"
#include "cpu/scratchpad.h"

/* Does what task(0, count, args) does, on several threads if that pays. `cost` is a rough count of
 * nanoseconds an item. */
void mk_parallel(const mk_call *call, int64_t count, int64_t cost, moekit_task task,
                 const void *args);

/* A task that is also handed its thread's scratchpad, of the `bytes` that the call names. */
typedef void (*mk_scratchpad_task)(int64_t begin, int64_t end, const void *args, void *scratchpad);

/* As mk_parallel, with a grain of at least `least`, for items that cost less together. */
void mk_parallel_with_scratchpad(const mk_call *call, int64_t count, int64_t cost, int64_t least,
                                 size_t bytes, mk_scratchpad_task task, const void *args);

/* The same, for long items. A thread that is done takes over items that others have not begun, from
 * the ends of their ranges. */
void mk_parallel_stealing(const mk_call *call, int64_t count, int64_t cost, size_t bytes,
                          mk_scratchpad_task task, const void *args);

/* The cost of an item that only moves memory. */
MK_INLINE int64_t mk_cost_of_bytes(int64_t bytes) { return bytes / 16 + 1; }

#endif
