/* What the host, the device and the workers share. A turn is one call's time with the cache. */
#ifndef MK_CACHE_TURN_H
#define MK_CACHE_TURN_H

#include "core/product.h"

/* An expert has up to three matrices, each of up to four parts. The first product reads the parts
 * before MK_FIRST_OF_DOWN. */
enum { MK_OF_GATE_UP, MK_OF_UP, MK_OF_DOWN, MK_MATRICES };
enum { MK_PART_CODES, MK_PART_SCALES, MK_PART_GLOBAL_SCALES, MK_PART_ZERO_POINTS, MK_KINDS };
enum { MK_FIRST_OF_DOWN = MK_OF_DOWN * MK_KINDS, MK_PARTS = MK_MATRICES * MK_KINDS };

/* Where some experts lie: in host memory, in a layer's slots of the pool, or in the stage. */
typedef struct {
    char *data[MK_PARTS];
    int64_t strides[MK_PARTS];
} mk_shelf;

typedef struct {
    mk_shelf host, slots;    /* both as the device addresses them */
    int64_t bytes[MK_PARTS]; /* of one expert; 0 for a part that is absent */
} mk_homes;

/* A layer's tables, on the device. All zeros is an empty cache. */
typedef struct {
    int32_t *slots;  /* [E]: one more than the expert's slot, or 0 */
    float *heat;     /* [E]: a moving average of the share of tokens that chose the expert */
    uint32_t *epoch; /* the control's, when the layer last had a turn */
    int32_t experts, capacity;
    int32_t safe; /* the slots from here on lie under the stage */
} mk_tables;

/* A few misses are split: the workers run their first product, while their second matrices, which
 * are a third of the bytes, cross the link to the landing. That keeps both sides busy with even one
 * miss, and evicts nothing. */
enum { MK_MOST_LANDED = 64, MK_MOST_SPLIT_SLOTS = MK_MOST_LANDED * 4 / 3 };

/* The product over the landing, whose experts are in their own order. */
typedef struct {
    int32_t experts[MK_MOST_LANDED];
    int32_t ids[MK_MOST_SPLIT_SLOTS], offsets[MK_MOST_LANDED + 1]; /* without a plan, and with */
    int32_t slots[MK_MOST_SPLIT_SLOTS];                            /* of the job's rows */
} mk_landed;

/* On the device, and all zeros at first. Only the holder of the lock writes to it, but for
 * `streamed`. */
typedef struct {
    uint32_t lock;
    uint32_t epoch;     /* counts the turns that have used the stage */
    uint32_t asked;     /* the wave that the last turn fetched ahead, or 0 */
    uint32_t streamed;  /* the last such wave that has arrived */
    uint32_t posted;    /* jobs */
    uint32_t is_behind; /* the workers missed a deadline, and may still be at that job */
    unsigned long long hits, misses, uploads;
    /* Of this turn. `order` has the misses: first the uploads, and last those of the workers. */
    int32_t miss_count, upload_count, host_count, host_rows;
    uint32_t finds_staged;
    mk_landed landed;
    int32_t order[MOEKIT_MAX_EXPERTS];
    /* The slots that a wave ahead goes by. One is written while the other may still be read. */
    int32_t ahead[2][MOEKIT_MAX_EXPERTS];
} mk_control;

/* The misses that the workers compute. The results' rows are those of a plan of the ids. Without
 * `down`, they are the activation's. */
typedef struct {
    mk_weights gate_up, up, down;
    mk_activation recipe;
    mk_matrix ids, x, weights, biases[2], results; /* pinned; the weights only if on the input */
    int32_t *plan, *slots;                         /* pinned; the latter is in the former */
    mk_matrix gathered, activated;                 /* the workers' own */
    int64_t quantize_tokens;
} mk_job;

typedef enum {
    MK_ALL_IS_WELL,
    MK_WORKERS_ARE_LATE,
    MK_TURN_IS_LATE,
    MK_STREAM_IS_LATE
} mk_cache_fault;

/* In pinned memory. A job belongs to the workers from `posted` until `done` equals that. */
typedef struct {
    uint32_t posted, gap[31];
    uint32_t done, second_gap[31];
    uint32_t fault, third_gap[31];
    mk_job job;
} mk_mailbox;

/* Nanoseconds, by a fixed model: measuring would make the bits depend on timing. */
typedef struct {
    float fetch, land;               /* over the link: an expert, and the part of a split one */
    float after_fetch;               /* the products that then follow */
    float hand_off, expert, per_row; /* on the workers */
} mk_costs;

typedef struct {
    mk_control *control;
    mk_mailbox *mailbox;
    int64_t timeout_ns;
    mk_tables tables;
    mk_matrix ids, map;
    /* What the kernels get: slots or, in waves, experts. A miss of the workers has none. */
    mk_matrix local_ids;
    bool in_waves;
    int32_t landing;  /* its room, if the workers' misses are split */
    float keep, gain; /* heat = keep * heat + gain * rows; the gain is 0 backward */
    mk_costs costs;
    /* The wave that the host believes to have been fetched for this turn, and its experts. */
    uint32_t expected;
    int32_t expected_experts;
    /* The wave that this turn fetches for the next, if that is not 0. */
    uint32_t next;
    mk_tables next_tables;
    mk_job job; /* without results if the workers take no part */
    mk_matrix x, weights, biases[2];
    mk_matrix results, rows; /* for the job's results, and the combine's places */
    bool has_lone_rows;
} mk_turn;

/* The misses that come to stay, and the biases of the batch's slots. */
typedef struct {
    const mk_control *control;
    mk_tables tables;
    mk_homes homes;
    mk_matrix ids, map, local_ids, biases[2], slot_biases[2];
} mk_upload;

/* The second matrices of the split misses, and their biases. */
typedef struct {
    mk_homes homes;
    mk_shelf target;
    mk_matrix bias;
} mk_landing;

/* One product's matrices of a range of experts, on their way into a buffer of the stage. */
typedef struct {
    mk_control *control;
    const int32_t *slots;
    const int32_t *staged_by; /* optional: the slots that a wave ahead of this one went by */
    mk_homes homes;
    mk_shelf target;
    int32_t first_part, end_part, first_expert, experts;
    uint32_t ahead;   /* its number, if it is ahead of its turn: it then takes just every miss */
    mk_groups groups; /* otherwise it takes the experts that have rows here */
} mk_wave;

/* Steps of a turn, which run in this order. Only sending, receiving and counting may have more
 * than one crew. */
enum {
    MK_DECIDE = 1,
    MK_SEND = 2,
    MK_POST = 4,
    MK_AWAIT = 8,
    MK_RECEIVE = 16,
    MK_RELEASE = 32,
    MK_COUNT_HITS = 64
};

/* What deciding keeps for each expert, at most. */
enum { MK_DECISION_BYTES = 20 };

#endif
