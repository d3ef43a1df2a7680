/* The CPU back end, as the operations and the tests see it. */
#ifndef MK_CPU_CPU_H
#define MK_CPU_CPU_H

#include "core/product.h"

const mk_kernels *mk_cpu_backend(mk_call *call);
size_t mk_cpu_scratch_size(const mk_scratch_sizes *sizes);

/* Switches the whole process to a variant; false if this build or processor lacks it. */
bool mk_cpu_use(const char *name);

#endif
