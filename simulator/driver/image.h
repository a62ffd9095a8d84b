#pragma once

#include <stddef.h>

/* The memory that a cubin, a fat binary or PTX text will need. */
struct image {
    size_t bytes;       /* its code and global variables */
    size_t stack_bytes; /* for each thread, once one of its kernels is launched */
};

struct image image_measure(const void *code);
