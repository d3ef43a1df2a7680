/* One call of a group's experts, forward or backward. Its rounds are the usual ones. */
#ifndef MK_EP_FFN_H
#define MK_EP_FFN_H

#include "ep/group.h"
#include "ops/adapters.h"
#include "ops/nested.h"

/* One piece at the rank that owns its experts. */
typedef struct {
    mk_matrix route, counts, offsets; /* its handle */
    mk_ep_rows rows;                  /* as they arrive */
    mk_matrix results;
    int64_t number, first_token, tokens;
    int64_t row_count; /* in use, if the host knows; else R */
} mk_ep_piece;

typedef struct {
    mk_call *call;
    moekit_ep *ep;
    moekit_context context; /* of the experts */
    bool is_rehearsal, has_begun;
    bool widens; /* the rows become float32 for matrices of another type, a few at a time */
    moekit_ep_ffn_options options;
    moekit_ffn_options experts; /* without what concerns tokens */
    const moekit_tensor *gate_up, *down;
    mk_matrix x, ids, weights, shared, preactivation;
    int64_t outputs;              /* N */
    mk_weights matrices[3];       /* gate_up, up and down: only their shapes and types */
    mk_adapter adapters[2];       /* likewise */
    int64_t piece_tokens, pieces; /* the latter is all ranks' after the first dispatch */
    int32_t form;                 /* what the ranks must agree on */
    /* In the workspace, or the window. */
    mk_ep_piece in_turn[2];
    mk_matrix row_experts, widened, decoded, spare_preactivation, carries;
} mk_ep_ffn;

/* ffn_arguments.c */
void mk_check_ep_ffn(mk_ep_ffn *f, const moekit_tensor *x, const moekit_tensor *ids,
                     const moekit_tensor *weights, const moekit_tensor *gate_up,
                     const moekit_tensor *down, const moekit_ep_ffn_options *options,
                     moekit_direction direction);
void mk_take_ep_workspace(mk_ep_ffn *f, moekit_direction direction);
mk_matrix mk_window_rows(const mk_ep_ffn *f, int64_t start);

/* ffn.c */
void mk_begin_piece_round(mk_ep_ffn *f, const mk_ep_piece *piece, mk_kind kind);
void mk_start_piece_dispatch(mk_ep_ffn *f, mk_ep_piece *piece, int64_t number);
void mk_finish_piece_dispatch(mk_ep_ffn *f, mk_ep_piece *piece);
void mk_start_piece_combine(mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix rows,
                            mk_matrix weights, mk_matrix start, mk_matrix y);

/* A piece's rows as tokens with one slot each, for what only moekit_expert_ffn can do. */
typedef struct {
    mk_view x, ids, weights;
} mk_row_tokens;

void mk_view_as_tokens(const mk_ep_ffn *f, const mk_ep_piece *piece, mk_row_tokens *tokens);
/* The piece's part of the caller's preactivation; without data if that does not reach so far. */
mk_matrix mk_kept_preactivation(const mk_ep_ffn *f, const mk_ep_piece *piece);
/* Runs the experts on the rows from `first` up to `end`. */
void mk_multiply_piece(const mk_ep_ffn *f, const mk_ep_piece *piece, mk_matrix preactivation,
                       int64_t first, int64_t end);
/* The others cannot know of a failure between rounds, so it must end the group. */
void mk_check_between_rounds(const mk_ep_ffn *f);

static inline mk_caller mk_caller_of_experts(const mk_ep_ffn *f) {
    return (mk_caller){.context = &f->context, .checks_only = f->is_rehearsal};
}

static inline mk_matrix mk_first_rows(mk_matrix m, int64_t count) {
    m.rows = count;
    return m;
}

static inline mk_matrix mk_tokens_of_piece(mk_matrix m, const mk_ep_piece *piece) {
    if (!m.data || !piece->tokens) return (mk_matrix){NULL, 0, m.cols, 0, m.type};
    return (mk_matrix){mk_row(&m, piece->first_token), piece->tokens, m.cols, m.stride, m.type};
}

#endif
