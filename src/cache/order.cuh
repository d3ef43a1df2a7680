/* The order of a cache's work among streams and graphs. runner.h says what these are for. */
#pragma once

#include "cache/runner.h"
#include "cuda/launch.cuh"

void mk_open_order(mk_call *call, mk_holdings *h);
void mk_close_order(mk_holdings *h);

bool mk_begin_in_order(mk_call *call, mk_holdings *h);
void mk_end_in_order(mk_call *call, mk_holdings *h);

/* The stream to fill a buffer on, and the wait for that. */
cudaStream_t mk_branch_off(mk_call *call, mk_holdings *h, int buffer, bool catches_up);
void mk_join_branch(mk_call *call, mk_holdings *h);
void mk_vacate(mk_call *call, mk_holdings *h, int buffer);
