/* The main loops that choose.cu picks from. For 16-bit rows, sm90 and sm80 add the same terms in
 * the same order, 16 inputs at a time, so on one card they give the same bits. */
#pragma once

#include "cuda/product/schedule.cuh"

/* Hopper, for operands in whole aligned 16-byte pieces. */
bool mk_sm90_takes(const mk_product &p);
void mk_sm90_product(mk_call *call, const mk_product &p);
bool mk_sm90_takes(const mk_weight_gradient &g);
void mk_sm90_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, for any 16-bit rows. */
void mk_sm80_product(mk_call *call, const mk_product &p);
void mk_sm80_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, for 16-bit rows and most weights with scales. */
bool mk_sm80_groups_takes(const mk_product &p);
void mk_sm80_groups_product(mk_call *call, const mk_product &p);

/* Any card, for float32 rows. */
void mk_float32_product(mk_call *call, const mk_product &p);
void mk_float32_weight_gradient(mk_call *call, const mk_weight_gradient &g);

/* Any card, any rows and any weights, slowly. */
void mk_general_product(mk_call *call, const mk_product &p);
