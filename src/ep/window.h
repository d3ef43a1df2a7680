/* What lies in a window and in a handle, and one call as the host and the device both see it. */
#ifndef MK_EP_WINDOW_H
#define MK_EP_WINDOW_H

#include "core/carry.h"

/* A rank's flag is 4 * (calls begun) + the last phase it has finished, and never goes back.
 * On the CPU, the word after it is set once that rank has left the group. */
enum { MK_OPENED, MK_WEIGHTS_SENT, MK_SUMS_READY, MK_DONE, MK_PHASES };
enum { MK_FLAG_BYTES = 64 };

typedef enum {
    MK_DISPATCH,
    MK_RESTORE,
    MK_COMBINE,
    MK_BACKWARD,
    MK_RETURN_DOTS,
    MK_BARRIER,
    MK_REFUSE,
    MK_CLOSE
} mk_kind;

/* What all ranks of a call must agree on, besides its kind and handle. */
enum { MK_BORROWED = 1, MK_SUMMED = 2, MK_WITH_WEIGHTS = 4, MK_FP8 = 8, MK_SCALE_TYPE = 16 };
/* And in a call of the experts. Those that are not flags are multiplied by a type or a count. */
enum {
    MK_ROW_TYPE = 1 << 8,
    MK_FOR_EXPERTS = 1 << 10,
    MK_FOR_GRADIENTS = 1 << 11,
    MK_NEEDS_TOKENS = 1 << 12,
    MK_NEEDS_WEIGHTS = 1 << 13,
    MK_PIECES = 1 << 14
};

typedef enum {
    MK_NO_FAULT,
    MK_LATE,
    MK_TOO_MANY_TOKENS,
    MK_BAD_ARGUMENTS,
    MK_BAD_HANDLE,
    MK_SHORT_ROWS,
    MK_OTHER_KIND,
    MK_OTHER_FORM,
    MK_OTHER_HANDLE,
    MK_TOO_MANY_ROWS,
    MK_BAD_SOURCES
} mk_fault_code;

/* In memory that the host can read at any time. The first one sticks. */
typedef struct {
    int32_t code, kind, rank, value;
} mk_fault;

/* Every call begins with each rank showing one to all. A dispatch's plan counts follow it. */
typedef struct {
    int32_t kind, form, serial;
    int32_t refusal, value; /* without a refusal, the value may be the pieces that a rank needs */
    int32_t by_row;         /* results lie by row number, not packed by source rank */
    int64_t results;        /* where in the window they lie */
} mk_header;

/* Traffic is counted in two ways: a row for each slot, or one copy of a token for each rank. */
enum { MK_SLOTS, MK_COPIES, MK_MEASURES };

/* With one peer. What is sent is ordered by owner, and what is received by source rank. */
typedef struct {
    int32_t sent_start, sent, got_start, got;
    int32_t start_there; /* the peer's got_start for this rank */
} mk_traffic;

/* Goes to a slot's owner. */
typedef struct {
    int32_t row, slot, copy;
    float weight;
} mk_tag;

typedef struct {
    int32_t owner, row; /* without an owner, what mk_expert gave for the id */
    int32_t position;   /* among the slots sent to the owner */
    int32_t copy;       /* among the copies; complemented unless this slot carries the copy */
} mk_slot_route;

/* How much of each list the kernels work on. */
typedef struct {
    int32_t tokens, slots, end, got[MK_MEASURES];
} mk_extents;

/* A handle's route: this, then the traffic, each received slot's row, and each own slot's route. */
typedef struct {
    int32_t serial, invalid;
    mk_extents extents;
} mk_route_head;

typedef struct {
    uint64_t calls;
    uint64_t stamp;           /* the latest flag, as it is sent with messages */
    unsigned long long worst; /* the least of the faults that a step's threads have found */
    int32_t abandoned, broken;
    mk_extents live; /* zeros once the call is abandoned */
} mk_control;

/* What ends a CPU rank's wait before its deadline. */
typedef struct {
    const char *(*poll)(void *state); /* the engine's */
    void *state;
    const char *complaint;
    bool peer_has_left;
} mk_watch;

/* Bytes from a window's start, the same on every rank. */
typedef struct {
    int64_t flags, headers, tags;
    int64_t rows, output; /* lent to the experts; else they hold what is being sent */
    int64_t inbox;        /* copies of tokens, and results that come by message */
} mk_shared_parts;

typedef struct {
    int32_t rank, ranks, experts, top_k, align, max_tokens, max_rows;
    int32_t places; /* experts and their replicas, numbered rank by rank */
    int32_t buffer_rows, inbox_rows, header_bytes;
    int64_t timeout_ns;
    char *window;
    mk_shared_parts at;
    mk_fault *fault;
    mk_watch *watch;
    /* The rest points into the window, but only this rank uses it. */
    mk_control *control;
    char **peers;                       /* [P]: null for those reached by message */
    int32_t *first_places;              /* [P + 1] */
    int32_t *owners;                    /* [places] */
    int32_t *first_replicas, *replicas; /* [E + 1], [places]: each expert's places */
    int32_t *zeros;                     /* [R] */
    /* One plan sorts slots and copies: a token's keys are k places, then k times places + owner. */
    int32_t *keys, *key_counts, *key_offsets, *key_rows, *key_slots, *key_invalid, *plan_workspace;
    int32_t *shifts; /* [places]: from a slot's row in that plan to its row at the owner */
    mk_tag *outgoing_tags;
    char **addresses;          /* [inbox rows, k] */
    float *sum_weights;        /* [inbox rows, k] */
    int32_t *from;             /* [R] */
    float *row_weights, *dots; /* [R] */
} mk_ep_group;

typedef struct {
    mk_ep_group group;
    mk_header header;
    bool continues; /* a later round of one call, which is skipped if an earlier was abandoned */
    int32_t tokens;
    int32_t row_count; /* of the caller's rows or sources */
    int64_t stride;    /* of this call's rows in a window */
    mk_matrix ids, weights;
    mk_matrix own_results; /* if set, this rank reads its own share here and does not pack it */
    int32_t *route, *counts, *offsets, *sources, *cumulative, *invalid;
    mk_matrices output; /* what MK_SPOIL may write to */
} mk_round;

/* Whether the call makes a handle, rather than follows one. */
MK_INLINE bool mk_plans(const mk_round *r) { return r->header.kind <= MK_RESTORE; }

MK_INLINE bool mk_within(int64_t index, int64_t count) { return (uint64_t)index < (uint64_t)count; }

MK_INLINE uint64_t *mk_flag(const mk_ep_group *g, char *window, int64_t rank) {
    return (uint64_t *)(window + g->at.flags + rank * MK_FLAG_BYTES);
}

MK_INLINE mk_header *mk_header_of(const mk_ep_group *g, char *window, int64_t rank) {
    return (mk_header *)(window + g->at.headers + rank * g->header_bytes);
}

MK_INLINE int32_t *mk_counts_of(const mk_ep_group *g, char *window, int64_t rank) {
    return (int32_t *)(mk_header_of(g, window, rank) + 1);
}

MK_INLINE mk_tag *mk_tags(const mk_ep_group *g, char *window) {
    return (mk_tag *)(window + g->at.tags);
}

MK_INLINE mk_route_head *mk_head(const mk_round *r) { return (mk_route_head *)r->route; }

MK_INLINE mk_traffic *mk_traffic_with(const mk_round *r, int64_t peer) {
    return (mk_traffic *)(mk_head(r) + 1) + peer * MK_MEASURES;
}

MK_INLINE int32_t *mk_received_rows(const mk_round *r) {
    return (int32_t *)mk_traffic_with(r, r->group.ranks);
}

MK_INLINE mk_slot_route *mk_slot_routes(const mk_round *r) {
    return (mk_slot_route *)(mk_received_rows(r) + r->group.max_rows);
}

MK_INLINE int64_t mk_route_length(const mk_ep_group *g) {
    return (int64_t)(sizeof(mk_route_head) + sizeof(mk_traffic) * MK_MEASURES * g->ranks +
                     sizeof(mk_slot_route) * g->max_tokens * g->top_k) /
               4 +
           g->max_rows;
}

/* The protocol's actions (control.h) and per-item steps (steps.h). A set runs in this order. */
enum { MK_BEGIN = 1, MK_POST = 2, MK_MEET = 4, MK_LAY_OUT = 8 };
#define MK_SIGNAL(phase) (4U << 2 * (phase))
#define MK_AWAIT(phase) (8U << 2 * (phase))
/* Only on the GPU, whose host may not know: NaN in all the `output` if the call was abandoned, and
 * else in what concerns each slot whose id was out of range. */
enum { MK_SPOIL = MK_AWAIT(MK_DONE) << 1 };

enum {
    MK_MAKE_KEYS = 1 << 0,
    MK_ROUTE_SLOTS = 1 << 1,
    MK_ADDRESS_SLOTS = 1 << 2,
    MK_CLEAR_ROWS = 1 << 3,
    MK_CLEAR_SUMS = 1 << 4,
    MK_LABEL_ROWS = 1 << 5,
    MK_LIST_RESULTS = 1 << 6,
    MK_LIST_SUMS = 1 << 7,
    MK_FIND_RESULTS = 1 << 8,
    MK_PAIR_ROWS = 1 << 9,
    MK_LIST_COPIES = 1 << 10,
    MK_READ_SOURCES = 1 << 11,
    MK_FOLLOW_SOURCES = 1 << 12
};

#endif
