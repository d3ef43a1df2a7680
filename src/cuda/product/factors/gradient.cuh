#pragma once

#include "core/factors.h"

/* For 16-bit rows, and a projection that has a gradient alongside. */
void mk_project_with_gradient(mk_call *call, const mk_projection &p);
