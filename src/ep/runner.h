/* What the protocol needs from a device. Like kernels, these do nothing once the call has failed,
 * except for the two that free. */
#ifndef MK_EP_RUNNER_H
#define MK_EP_RUNNER_H

#include "ep/window.h"

typedef struct {
    void (*act)(mk_call *, const mk_round *, unsigned actions);
    /* `items` is about how many there are, at most. */
    void (*step)(mk_call *, const mk_round *, unsigned steps, int64_t items);
    /* In either direction. Waits for the copy, and if `in_order`, for the stream before it. */
    void (*copy)(mk_call *, void *target, const void *source, size_t bytes, bool in_order);
    void *(*allocate)(mk_call *, size_t bytes);
    void (*free)(mk_call *, void *memory);
    mk_fault *(*allocate_fault)(mk_call *);
    void (*free_fault)(mk_call *, mk_fault *);
    /* Optional. */
    void (*reach)(mk_call *, moekit_device peer);
    void (*refuse_capture)(mk_call *);
} mk_runner;

#ifdef __cplusplus
extern "C" {
#endif
extern const mk_runner mk_cpu_runner, mk_cuda_runner;
#ifdef __cplusplus
}
#endif

#endif
