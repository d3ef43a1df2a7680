/* moekit: the token path of Mixture-of-Experts layers. Start reading at core.h. */
#ifndef MOEKIT_H
#define MOEKIT_H

#include "moekit/activation.h"
#include "moekit/balance.h"
#include "moekit/cache.h"
#include "moekit/core.h"
#include "moekit/dense.h"
#include "moekit/ep.h"
#include "moekit/ep_ffn.h"
#include "moekit/ffn.h"
#include "moekit/fp8.h"
#include "moekit/grouped.h"
#include "moekit/layer.h"
#include "moekit/plan.h"
#include "moekit/route.h"
#include "moekit/rows.h"
#include "moekit/weights.h"

#endif
