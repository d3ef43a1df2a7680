/* All ranks in one process: an engine that only hands out memory. */
#include <stdatomic.h>
#include <stdlib.h>

#include "ep/group.h"

/* Any rank may still use any window, so the last to close frees them all. */
typedef struct {
    const mk_runner *runner;
    atomic_int users;
    int ranks;
    struct {
        moekit_device device;
        void *memory;
    } windows[];
} team;

static const char *repeat(void *state, const void *mine, void *all, size_t bytes) {
    for (int rank = 0; rank < ((team *)state)->ranks; rank++)
        memcpy((char *)all + rank * bytes, mine, bytes);
    return NULL;
}

static const char *hand_out(void *state, size_t bytes, void **windows) {
    (void)bytes;
    const team *t = state;
    for (int rank = 0; rank < t->ranks; rank++) windows[rank] = t->windows[rank].memory;
    return NULL;
}

static void leave(void *state, int32_t together) {
    (void)together;
    team *t = state;
    if (atomic_fetch_sub(&t->users, 1) > 1) return;
    mk_call call;
    mk_begin(&call, NULL);
    for (int rank = 0; rank < t->ranks; rank++) {
        call.device = t->windows[rank].device;
        if (t->windows[rank].memory) t->runner->free(&call, t->windows[rank].memory);
    }
    free(t);
}

static void allocate_windows(mk_call *call, team *t, const moekit_device *devices, size_t bytes) {
    for (int rank = 0; rank < t->ranks; rank++) {
        moekit_device device = devices ? devices[rank] : (moekit_device){MOEKIT_CPU, 0};
        if (devices && device.type != devices[0].type)
            mk_fail(call, MOEKIT_ERROR_VALUE, "devices: expected all CPUs or all GPUs");
        const mk_runner *runner = mk_find_runner(call, device);
        if (!runner) return;
        t->runner = runner;
        t->windows[rank].device = device;
        t->windows[rank].memory = runner->allocate(call, bytes);
        for (int peer = 0; devices && runner->reach && peer < t->ranks; peer++)
            runner->reach(call, devices[peer]);
    }
}

moekit_status moekit_ep_create_local(const moekit_ep_options *options, int64_t ranks,
                                     const moekit_device *devices, moekit_ep **ends) {
    mk_call call;
    mk_begin(&call, NULL);
    const mk_shape shape = mk_check_shape(&call, options, 0, ranks);
    if (!ends) mk_fail(&call, MOEKIT_ERROR_VALUE, "ends: expected a pointer, got null");
    team *t =
        call.status || !ends ? NULL : calloc(1, sizeof *t + (size_t)ranks * sizeof *t->windows);
    if (!t) mk_fail(&call, MOEKIT_ERROR_ENGINE, "creating a group: out of memory");
    if (!t) return call.status;
    t->users = 1;
    t->ranks = (int)ranks;
    allocate_windows(&call, t, devices, (size_t)shape.window_bytes);
    moekit_ep *made[MOEKIT_MAX_RANKS] = {NULL};
    for (int rank = 0; rank < ranks && !call.status; rank++) {
        const moekit_engine engine = {.size = sizeof engine,
                                      .state = t,
                                      .rank = rank,
                                      .ranks = t->ranks,
                                      .device = t->windows[rank].device,
                                      .gather = repeat,
                                      .open = hand_out,
                                      .close = leave};
        t->users++;
        call.status = moekit_ep_create(&engine, options, &made[rank]);
    }
    for (int rank = 0; rank < ranks; rank++) {
        if (call.status) {
            moekit_ep_close(made[rank], NULL);
        } else {
            ends[rank] = made[rank];
        }
    }
    leave(t, 0);
    return call.status;
}
