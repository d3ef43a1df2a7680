/* The main loops that choose.cu picks from. For 16-bit rows, sm90, sm80 and the lone token's add
 * the same terms in the same order, 16 inputs at a time, so on one card they give the same bits. */
#pragma once

#include "cuda/product/schedule.cuh"

/* Hopper, for 16-bit operands in whole aligned 16-byte pieces. */
bool mk_sm90_takes(const mk_product &p);
void mk_sm90_product(mk_call *call, const mk_product &p);
bool mk_sm90_takes(const mk_weight_gradient &g);
void mk_sm90_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Hopper, for any packed weights. This and the next leave the source to the caller to check: it is
 * in such pieces, and not gathered. */
bool mk_sm90_unpacking_takes(const mk_product &p);
void mk_sm90_unpacking_product(mk_call *call, const mk_product &p);

/* Hopper, for weights with a decoder whose inputs are contiguous. It can gather shorter runs. */
enum { MK_LONGEST_GATHERED_RUN = 64 };
int mk_sm90_decoding_run_limit(const mk_call *call, const mk_product &p);
bool mk_sm90_decoding_takes(const mk_product &p);
void mk_sm90_decoding_product(mk_call *call, const mk_product &p);

/* Hopper, for 4-bit weights with a decoder, where that `pays`. It may round its rows to FP8. */
bool mk_sm90_nibbles_takes(const mk_product &p);
bool mk_sm90_nibbles_may_round(const mk_product &p);
/* The bit of its faster form, or 0 if sm90/decoding is faster than both. */
unsigned mk_sm90_nibbles_pays(const mk_call *call, const mk_product &p);
int mk_sm90_nibbles_run_limit(const mk_product &p, bool rounds);
void mk_sm90_nibbles_product(mk_call *call, const mk_product &p, bool rounds);

/* Hopper, for rows and weights that are both FP8. */
bool mk_sm90_fp8_takes(const mk_product &p, const mk_fp8_rows &source);
void mk_sm90_fp8_product(mk_call *call, const mk_product &p);

/* Any card, for any 16-bit operands. */
void mk_sm80_product(mk_call *call, const mk_product &p);
void mk_sm80_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, for 16-bit rows and any packed weights: the first if their inputs are contiguous. */
bool mk_sm80_strips_takes(const mk_product &p);
void mk_sm80_strips_product(mk_call *call, const mk_product &p);
bool mk_sm80_unpacking_takes(const mk_product &p);
void mk_sm80_unpacking_product(mk_call *call, const mk_product &p);
/* Any card, for a few 16-bit rows an expert, and blocks that hold their scales. */
bool mk_sm80_streams_takes(const mk_call *call, const mk_product &p);
void mk_sm80_streams_product(mk_call *call, const mk_product &p);

/* Any card, for 16-bit rows and the formats that it names. */
bool mk_sm80_decoding_takes(const mk_product &p);
void mk_sm80_decoding_product(mk_call *call, const mk_product &p);

static inline mk_matrix mk_first_matrix(const mk_weights &w) {
    return {w.data, w.outputs, w.inputs, w.output_stride, mk_traits(w.format).code};
}

/* As in a router's product. */
static inline bool mk_is_one_matrix_of_floats(const mk_product &p) {
    return mk_is_one_group(p.groups) && p.epilogue == MK_STORE && !p.more.data &&
           !p.term.rows.data && !p.weights.by_outputs && !mk_is_packed(p.weights.format);
}

static inline bool mk_is_one_plain_matrix(const mk_product &p) {
    return mk_is_one_matrix_of_floats(p) && mk_first_matrix(p.weights).type == p.source.matrix.type;
}

/* Any card, for 16-bit rows times one matrix with few outputs. Its bits are its own, and the same
 * in any batch. */
bool mk_few_outputs_takes(const mk_call *call, const mk_product &p);
void mk_few_outputs_product(mk_call *call, const mk_product &p);

/* The same for float32 rows. */
bool mk_float32_few_outputs_takes(const mk_call *call, const mk_product &p);
void mk_float32_few_outputs_product(mk_call *call, const mk_product &p);

/* Any card, for a few rows of one expert with few outputs. Its bits are its own. */
bool mk_few_rows_takes(const mk_product &p);
void mk_few_rows_product(mk_call *call, const mk_product &p);

/* Any card, for one 16-bit token, and weights whose lines are whole, aligned 16-byte pieces. */
bool mk_lone_token_has_room(const mk_product &p); /* by the sizes alone */
bool mk_lone_token_takes(const mk_product &p);
bool mk_lone_token_combines(const mk_call *call, const mk_product &p);
void mk_lone_token_product(mk_call *call, const mk_product &p);

/* Any card, for 16-bit rows and the float32 gradient of a factor, whose outputs are its rank. */
void mk_factor_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, for float32 rows. */
void mk_float32_product(mk_call *call, const mk_product &p);
void mk_float32_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, any rows and any weights, slowly. */
void mk_general_product(mk_call *call, const mk_product &p);
