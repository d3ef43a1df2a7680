/* For the Python extension, which chooses between our products and PyTorch's. */
#ifndef MK_CPU_LEAD_H
#define MK_CPU_LEAD_H

#include <stdbool.h>
#include <stdint.h>

/* The rows an expert up to which this processor's products are known to lead a vendor's library,
 * for tokens of 16 or 32 bits. */
int32_t mk_cpu_leading_rows(int bits, bool quantized);

#endif
