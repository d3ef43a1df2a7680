/* One rank's end of a group, on the host. */
#ifndef MK_EP_GROUP_H
#define MK_EP_GROUP_H

#include "ep/runner.h"
#include "moekit/engine.h"
#include "ops/ops.h"

enum { MK_LOANS = MOEKIT_EP_SCALES_PACKED + 1 };

/* Checked options, and the window that follows from them. */
typedef struct {
    mk_ep_group group; /* without its pointers */
    mk_matrix placement;
    mk_type type;
    int64_t hidden, window_ranks, max_sms, local_experts, window_bytes;
    int64_t prepared_bytes; /* the window's start: flags, tables and what must begin as zeros */
    int64_t fp8_stride, scales_offset; /* in a window, an FP8 row is followed by its scales */
    uint64_t placement_hash;
} mk_shape;

/* Where a call's rows lie outside the window. */
typedef struct {
    mk_matrix values;
    mk_scales scales; /* `blocks` is 0 unless the values are FP8 */
} mk_ep_rows;

struct moekit_ep {
    moekit_engine engine;
    mk_shape shape;
    const mk_runner *runner;
    mk_watch watch;
    bool sends_messages;
    char **windows;             /* [P] */
    mk_traffic *traffic;        /* [P, MK_MEASURES]: the current handle's, if messages are sent */
    moekit_transfer *transfers; /* [P * MOEKIT_TRANSFERS_A_PEER] */
    int64_t transfer_count;
    char *headers; /* [P]: a copy of the window's, if messages are sent from a GPU */
    moekit_tensor buffers[MK_LOANS];
    int64_t buffer_shapes[MK_LOANS][2], buffer_strides[MK_LOANS][2];

    /* The call under way. */
    mk_round round;
    mk_ep_rows in, out;
    mk_matrix start;     /* optional: what a combine's sums start from */
    int32_t most_pieces; /* of all ranks, after a dispatch whose header has a value */
    unsigned due;        /* actions that wait to share a launch with the next ones */
    bool deferred;

    const int32_t *loan;   /* the route of the dispatch that borrowed the buffers */
    bool loan_may_lapse;   /* its combine has failed */
    moekit_status failure; /* once set, the group can only be closed */
    char failure_message[200];
};

static inline bool mk_on_cpu(const moekit_ep *ep) { return ep->engine.device.type == MOEKIT_CPU; }

/* Whether the host learns of other ranks' headers and faults during the call. */
static inline bool mk_tells_host(const moekit_ep *ep) {
    return mk_on_cpu(ep) || ep->sends_messages;
}

/* shape.c */
mk_shape mk_check_shape(mk_call *call, const moekit_ep_options *options, int64_t rank,
                        int64_t ranks);
/* Points the group into `window`, which may be null to learn only the sizes. */
void mk_divide_window(mk_shape *shape, char *window);
/* Fills the tables of a shape whose window is on the host. */
void mk_write_placement(const mk_shape *shape);

/* create.c. Makes `device` the call's; null if the call has failed. */
const mk_runner *mk_find_runner(mk_call *call, moekit_device device);

/* calls.c */
/* Puts FP8 rows' format into the round. */
void mk_travel_as(moekit_ep *ep, const mk_ep_rows *rows);
/* Other ranks write to the window, so only the last `lent` tensors checked may lie in it. */
void mk_keep_out_of_window(mk_call *call, const moekit_ep *ep, int lent);

/* turns.c: how a call begins and ends. */
bool mk_enter(mk_call *call, moekit_ep *ep);
/* False if the call ends here, without a word to the other ranks. Else it must run or refuse. */
bool mk_take_turn(mk_call *call, moekit_ep *ep, mk_kind kind);
void mk_reset_round(moekit_ep *ep, mk_kind kind);
/* Tells the other ranks, who would otherwise wait for this one. */
moekit_status mk_refuse(const mk_call *call, moekit_ep *ep);
moekit_status mk_run_round(mk_call *call, moekit_ep *ep, bool defer);
moekit_status mk_leave(const mk_call *call, moekit_ep *ep);

/* exchange.c: the parts of a round. */
void mk_act(mk_call *call, moekit_ep *ep, unsigned actions);
/* Runs the actions that are due, and says whether the call goes on. */
bool mk_flush(mk_call *call, moekit_ep *ep);
void mk_step(mk_call *call, moekit_ep *ep, unsigned steps);
/* Posts the header, and waits for the others'. */
void mk_open_round(mk_call *call, moekit_ep *ep, unsigned then);
/* The largest of the headers' values, which last until this rank is DONE. */
int32_t mk_largest_value(mk_call *call, moekit_ep *ep);
/* Adds a transfer with each message peer: from the lists of what was sent to those of what was
 * received, or the other way if `back`. */
void mk_add_transfers(mk_call *call, moekit_ep *ep, int measure, bool back, const void *send,
                      void *receive, int64_t item_bytes);
void mk_start_transfers(mk_call *call, moekit_ep *ep);
void mk_finish_transfers(mk_call *call, moekit_ep *ep);

/* faults.c */
const char *mk_kind_name(int kind);
/* Turns the recorded fault, if any, into the call's error, and forgets it. */
void mk_report_fault(mk_call *call, moekit_ep *ep);
/* Tells a mapped CPU rank, which may be this one, not to wait for this rank any more. */
void mk_mark_as_left(const moekit_ep *ep, int peer);
void mk_break_group(const mk_call *call, moekit_ep *ep);

/* rounds.c: whole rounds, from ep->round, ep->in and ep->out. */
void mk_start_round(mk_call *call, moekit_ep *ep);
void mk_finish_round(mk_call *call, moekit_ep *ep);
/* After a call's last round, for an output that no combine has written. */
void mk_spoil_if_abandoned(mk_call *call, moekit_ep *ep, mk_matrices output);
/* A round that is only headers: a refusal, a barrier or a farewell. */
void mk_announce(mk_call *call, moekit_ep *ep, mk_header header);
/* Waits until no other rank uses this window, which needs no further call from them. */
void mk_await_readers(mk_call *call, moekit_ep *ep);
/* Sends the window's `dots` home, as rows of one, after a round with the same handle. */
void mk_return_dots(mk_call *call, moekit_ep *ep, mk_matrix grad_weights);
void mk_differentiate(mk_call *call, moekit_ep *ep, mk_matrix rows, mk_matrix grad_weights);

#endif
