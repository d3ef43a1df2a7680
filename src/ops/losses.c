/* The losses, and the counts they are made from. */
#include <inttypes.h>

#include "ops/ops.h"

/* Returns the length of a sequence. */
static int32_t check_sequences(mk_call *call, int64_t tokens, int64_t sequences) {
    mk_check_limit(call, "counts", "sequences", sequences, 0, MOEKIT_MAX_ROWS);
    if (sequences ? tokens % sequences : tokens) {
        mk_fail(call, MOEKIT_ERROR_VALUE,
                "counts: expected a number of rows that divides the %" PRId64
                " tokens, got %" PRId64,
                tokens, sequences);
    }
    return sequences ? (int32_t)(tokens / sequences) : 0;
}

moekit_status moekit_count(const moekit_tensor *ids, const moekit_tensor *mask,
                           const moekit_tensor *counts, const moekit_context *context) {
    mk_call call;
    mk_begin(&call, context);
    mk_count_args args = {.ids = mk_check_matrix(&call, "ids", ids, MK_INTS, MK_ANY, MK_ANY)};
    mk_check_slots(&call, "ids", args.ids.rows, args.ids.cols);
    args.mask = mk_check_vector(&call, "mask", mask, MK_MASKS | MK_OPTIONAL, args.ids.rows);
    args.counts = mk_check_matrix(&call, "counts", counts,
                                  MK_TYPE(MK_I32) | MK_OUTPUT | MK_CONTIGUOUS, MK_ANY, MK_ANY);
    mk_check_limit(&call, "counts", "experts", args.counts.cols, 1, MOEKIT_MAX_EXPERTS);
    check_sequences(&call, args.ids.rows, args.counts.rows);
    mk_check_ids(&call, "ids", &args.ids, args.counts.cols);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.counts.data) kernels->count(&call, &args);
    return call.status;
}

size_t moekit_loss_workspace_size(int64_t tokens, int64_t sequences) {
    if (tokens < 1 || sequences < 1) return 0;
    return (size_t)(mk_min(tokens, MOEKIT_MAX_ROWS) + mk_min(sequences, MOEKIT_MAX_ROWS)) *
           sizeof(float);
}

enum { Z_LOSS = 0, BALANCE = 1, BACKWARD = 2 };

/* `scalar` is the loss, or its gradient when going backward. */
static moekit_status run_loss(const char *operation, unsigned form, const moekit_tensor *logits,
                              const moekit_tensor *counts, const moekit_loss_options *options,
                              const moekit_tensor *scalar, const moekit_tensor *grad_logits,
                              const moekit_context *context) {
    mk_call call;
    mk_begin_named(&call, context, operation);
    moekit_loss_options known;
    mk_read_struct(&call, "options", options, &known, sizeof known);
    mk_loss_args args = {.logits = mk_check_logits(&call, logits)};
    int64_t tokens = args.logits.rows, experts = args.logits.cols;
    if (form & BALANCE) {
        mk_check_range(&call, "score", known.score, MOEKIT_SCORE_SOFTMAX,
                       MOEKIT_SCORE_SQRT_SOFTPLUS);
        args.score = (int32_t)known.score;
        args.counts = mk_check_matrix(&call, "counts", counts, MK_INTS, MK_ANY, experts);
    }
    args.length = check_sequences(&call, tokens, form & BALANCE ? args.counts.rows : 1);
    args.sequences = args.length ? (int32_t)(tokens / args.length) : 0;
    args.mask = mk_check_vector(&call, "mask", known.mask, MK_MASKS | MK_OPTIONAL, tokens);
    if (form & BACKWARD) {
        args.grad_loss = mk_check_vector(&call, "grad_loss", scalar, MK_FLOATS, 1);
        args.grad_logits = mk_check_matrix(&call, "grad_logits", grad_logits,
                                           MK_TYPE(args.logits.type) | MK_OUTPUT, tokens, experts);
    } else {
        args.loss =
            (float *)mk_check_vector(&call, "loss", scalar, MK_TYPE(MK_F32) | MK_OUTPUT, 1).data;
    }
    args.factors = mk_check_workspace(&call, moekit_loss_workspace_size(tokens, args.sequences));
    mk_check_counts(&call, &args.counts);
    const mk_kernels *kernels = mk_backend(&call);
    if (kernels && args.factors) args.terms = args.factors + args.sequences;
    if (kernels && (args.loss || args.grad_logits.data)) kernels->loss(&call, &args);
    return call.status;
}

moekit_status moekit_balance_loss(const moekit_tensor *logits, const moekit_tensor *counts,
                                  const moekit_loss_options *options, const moekit_tensor *loss,
                                  const moekit_context *context) {
    return run_loss(__func__, BALANCE, logits, counts, options, loss, NULL, context);
}

moekit_status moekit_balance_loss_backward(const moekit_tensor *grad_loss,
                                           const moekit_tensor *logits, const moekit_tensor *counts,
                                           const moekit_loss_options *options,
                                           const moekit_tensor *grad_logits,
                                           const moekit_context *context) {
    return run_loss(__func__, BALANCE | BACKWARD, logits, counts, options, grad_loss, grad_logits,
                    context);
}

moekit_status moekit_z_loss(const moekit_tensor *logits, const moekit_loss_options *options,
                            const moekit_tensor *loss, const moekit_context *context) {
    return run_loss(__func__, Z_LOSS, logits, NULL, options, loss, NULL, context);
}

moekit_status moekit_z_loss_backward(const moekit_tensor *grad_loss, const moekit_tensor *logits,
                                     const moekit_loss_options *options,
                                     const moekit_tensor *grad_logits,
                                     const moekit_context *context) {
    return run_loss(__func__, Z_LOSS | BACKWARD, logits, NULL, options, grad_loss, grad_logits,
                    context);
}
