/* The CPU back end, as the operations and the tests see it. */
#ifndef MK_CPU_CPU_H
#define MK_CPU_CPU_H

#include "core/kernels.h"

const mk_kernels *mk_cpu_backend(mk_call *call);

/* Switches the whole process to a variant; false if this build or processor lacks it. */
bool mk_cpu_use(const char *name);

#endif
