#pragma once

#include "driver.h"

struct pool {
    struct object object; /* in the list of all pools */
    struct device *device;
    CUmemPoolProps properties;
    bool is_default, destroyed;
    struct heap heap;
    struct list unseen;
    size_t needed; /* by the steps in use */
    cuuint64_t reserved, reserved_high, used, used_high, threshold;
    int reuse[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES + 1];
};

#define POOL(name, handle)                                \
    OBJECT(pool, name, handle, CUDA_ERROR_INVALID_VALUE); \
    VALID(!name->destroyed)

struct pool *pool_new(struct device *, CUmemPoolProps);
struct pool *pool_current(struct device *);
