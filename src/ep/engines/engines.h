/* What the engines share. As libraries of their own, they use only the public interface. */
#ifndef MK_EP_ENGINES_H
#define MK_EP_ENGINES_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "moekit/engine.h"

#define MK_HELPER static inline __attribute__((unused))

enum { MK_MOST_GATHERED = 256 };

MK_HELPER double mk_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

MK_HELPER const char *mk_repeat_complaint(void *state, const void *mine, void *all, size_t bytes) {
    (void)mine, (void)all, (void)bytes;
    return (const char *)state;
}

MK_HELPER const char *mk_open_nothing(void *state, size_t bytes, void **windows) {
    (void)bytes, (void)windows;
    return (const char *)state;
}

MK_HELPER void mk_close_nothing(void *state, int32_t together) { (void)state, (void)together; }

/* Fails with `complaint` in moekit_last_error, when there is no engine to hand over. */
MK_HELPER moekit_status mk_cannot_create(const char *complaint) {
    const moekit_engine engine = {.size = sizeof engine,
                                  .state = (void *)complaint,
                                  .ranks = 1,
                                  .device = {MOEKIT_CPU, 0},
                                  .gather = mk_repeat_complaint,
                                  .open = mk_open_nothing,
                                  .close = mk_close_nothing};
    const moekit_ep_options least = {.size = sizeof least,
                                     .num_experts = 1,
                                     .top_k = 1,
                                     .hidden = 1,
                                     .dtype = {MOEKIT_FLOAT, 32, 1}};
    moekit_ep *none = NULL;
    return moekit_ep_create(&engine, &least, &none);
}

#endif
