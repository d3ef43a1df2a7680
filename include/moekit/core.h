/* Tensors, errors and the context: what every operation shares.
 *
 * Sizes: T tokens, E experts, k slots a token, H row length, R rows of the permuted buffer.
 *
 * Tensors. A shape written [T, H] may have any number of leading dimensions whose product is T, as
 * long as one stride steps through them. That row stride is free; the last dimension must be
 * contiguous. A shape written [N] is any contiguous tensor of N elements. Pointers need only their
 * element's alignment, and may be null in an empty tensor. "Float" means float32, float16 or
 * bfloat16. All tensors of a call are on one device, and an output may overlap no other argument.
 *
 * Expert ids are int32 or int64. Both -1 and E mean "no expert". Any other id out of range is an
 * error on the CPU. The GPU cannot refuse without a wait: there the float outputs that it concerns
 * are NaN, and integer outputs carry the fault on to the next operation.
 *
 * An operation allocates nothing, writes every element of its outputs, and on the GPU only queues
 * work on the context's stream, so it can be captured in a CUDA graph (ep.h has its exceptions).
 * After a refusal the outputs are untouched. Calls from several threads are safe.
 *
 * A struct that begins with `size` is set up as `{.size = sizeof(the struct), ...}`. Zero is every
 * other field's default, and a null pointer to options or to a context means all defaults.
 */
#ifndef MOEKIT_CORE_H
#define MOEKIT_CORE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define MOEKIT_API extern "C" __attribute__((visibility("default")))
#else
#define MOEKIT_API __attribute__((visibility("default")))
#endif

#define MOEKIT_VERSION "0.2.0"

#define MOEKIT_MAX_EXPERTS 4096
#define MOEKIT_MAX_TOP_K 256
#define MOEKIT_MAX_GROUPS 256
#define MOEKIT_MAX_ROWS INT32_MAX /* bounds T, T * k and R */

typedef enum moekit_status {
    MOEKIT_OK = 0,
    MOEKIT_ERROR_VALUE = 1,   /* a wrong shape, option, id, device or overlap */
    MOEKIT_ERROR_DTYPE = 2,   /* an element type that the operation does not take */
    MOEKIT_ERROR_LAYOUT = 3,  /* strides or alignment; a contiguous copy would be accepted */
    MOEKIT_ERROR_LIMIT = 4,   /* past one of the limits above */
    MOEKIT_ERROR_NO_GPU = 5,  /* no such GPU, no driver, or a build without CUDA */
    MOEKIT_ERROR_CUDA = 6,    /* CUDA refused a launch; outputs may be partly written */
    MOEKIT_ERROR_TIMEOUT = 7, /* another rank was late, or is gone */
    MOEKIT_ERROR_ENGINE = 8   /* the library under a group failed, or memory ran out */
} moekit_status;

/* The numbers in the next two enums, and the three structs after them, are DLPack's: a `DLTensor *`
 * may be cast to `moekit_tensor *`. */
enum { MOEKIT_CPU = 1, MOEKIT_CUDA = 2 };
enum {
    MOEKIT_INT = 0,
    MOEKIT_UINT = 1,
    MOEKIT_FLOAT = 2,
    MOEKIT_BFLOAT = 4,
    MOEKIT_BOOL = 6,
    MOEKIT_FLOAT8_E4M3 = 10,
    MOEKIT_FLOAT8_E8M0 = 14
};

typedef struct moekit_device {
    int32_t type;
    int32_t index;
} moekit_device;

typedef struct moekit_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes; /* always 1 */
} moekit_dtype;

typedef struct moekit_tensor {
    void *data;
    moekit_device device;
    int32_t ndim;
    moekit_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; null means contiguous */
    uint64_t byte_offset;
} moekit_tensor;

typedef void (*moekit_task)(int64_t begin, int64_t end, void *argument);

/* Must do what `task(0, count, argument)` does: call `task` on disjoint ranges that cover
 * [0, count), on any threads, and return when all are done. A range shorter than `grain` is not
 * worth a thread. Results do not depend on the split. */
typedef void (*moekit_parallel_for)(void *pool, int64_t count, int64_t grain, moekit_task task,
                                    void *argument);

typedef struct moekit_context {
    size_t size;
    void *stream;    /* a cudaStream_t of the tensors' device */
    void *workspace; /* scratch on the tensors' device, 16-byte aligned, with any contents */
    size_t workspace_size;
    moekit_parallel_for parallel_for; /* null: OpenMP's threads */
    void *pool;                       /* handed to parallel_for */
} moekit_context;

/* The message of this thread's latest failed call, valid until its next one. */
MOEKIT_API const char *moekit_last_error(void);

/* The library's MOEKIT_VERSION, which may be later than the header's. */
MOEKIT_API const char *moekit_version(void);

/* The CPU kernels in use: "avx512", "avx2", "neon" or "portable", or one that adds products for the
 * experts to those: "amx", "avx512bf16", "avx512vnni", "avxvnni" or "neondot". The environment
 * variable MOEKIT_CPU, read once, picks one; if this machine cannot run it, CPU operations are
 * refused and this returns null. Choosing "amx" asks Linux to let the process use AMX. */
MOEKIT_API const char *moekit_cpu_variant(void);

/* Waits until the context's stream on `device` is idle. It also tells whether a GPU is usable,
 * since it fails with MOEKIT_ERROR_NO_GPU and the reason if not. */
MOEKIT_API moekit_status moekit_synchronize(moekit_device device, const moekit_context *context);

#endif
