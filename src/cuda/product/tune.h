#pragma once
#include <stdio.h>
#include <stdlib.h>
static inline int mk_tune(const char *name, int usual) {
#ifdef MK_TUNING
    char variable[64];
    snprintf(variable, sizeof variable, "MK_%s", name);
    const char *value = getenv(variable);
    return value ? atoi(value) : usual;
#else
    (void)name;
    return usual;
#endif
}
