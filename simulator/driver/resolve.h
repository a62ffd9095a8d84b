/* Tables that generate.py makes from the headers. */
#pragma once

#include <stdbool.h>

struct form {
    const char *name; /* without a version or stream suffix */
    int version;
    bool per_thread;
    void *address;
};

extern const struct form forms[]; /* oldest first, ending with a NULL name */
