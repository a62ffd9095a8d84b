/* Creating pools, choosing the current one, and their attributes. */
#include "pool.h"

static struct place {
    struct pool *default_pool, *current;
} places[MAX_CARDS + 1][CU_MEM_ALLOCATION_TYPE_MANAGED + 1]; /* by ordinal, then the host's */

static struct place *place_of(struct device *device, CUmemAllocationType type) {
    struct place *place = &places[device ? device->ordinal : MAX_CARDS][type];
    if (!place->default_pool) {
        CUmemPoolProps properties = {.allocType = type, .location.type = CU_MEM_LOCATION_TYPE_HOST};
        if (device)
            properties.location = (CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, device->ordinal};
        place->default_pool = place->current = pool_new(device, properties);
        place->default_pool->is_default = true;
    }
    return place;
}

static CUresult locate(const CUmemLocation *location, CUmemAllocationType type,
                       struct device **device) {
    VALID(location);
    VALID(type == CU_MEM_ALLOCATION_TYPE_PINNED ||
          (type == CU_MEM_ALLOCATION_TYPE_MANAGED && driver_version >= 13000));
    return device_at(*location, device);
}

struct pool *pool_current(struct device *device) {
    return place_of(device, CU_MEM_ALLOCATION_TYPE_PINNED)->current;
}

CUresult cuMemPoolCreate(CUmemoryPool *handle, const CUmemPoolProps *properties) {
    ENTER();
    VALID(handle && properties);
    struct device *device;
    TRY(locate(&properties->location, properties->allocType, &device));
    REQUIRE(!properties->handleTypes, CUDA_ERROR_NOT_SUPPORTED);
    ANSWER(handle, (CUmemoryPool)pool_new(device, *properties));
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
    ENTER();
    POOL(pool, handle);
    VALID(!pool->is_default);
    struct place *place = place_of(pool->device, pool->properties.allocType);
    if (place->current == pool) place->current = place->default_pool;
    pool->destroyed = true;
    if (!pool->used) object_delete(pool);
    return CUDA_SUCCESS;
}

static CUresult get_pool(CUmemoryPool *handle, const CUmemLocation *location,
                         CUmemAllocationType type, bool current) {
    ENTER();
    VALID(handle);
    struct device *device;
    TRY(locate(location, type, &device));
    struct place *place = place_of(device, type);
    ANSWER(handle, (CUmemoryPool)(current ? place->current : place->default_pool));
}

CUresult cuMemGetDefaultMemPool(CUmemoryPool *pool, CUmemLocation *location,
                                CUmemAllocationType type) {
    return get_pool(pool, location, type, false);
}

CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    return get_pool(pool, location, type, true);
}

CUresult cuMemSetMemPool(CUmemLocation *location, CUmemAllocationType type, CUmemoryPool handle) {
    ENTER();
    POOL(pool, handle);
    struct device *device;
    TRY(locate(location, type, &device));
    VALID(pool->device == device && pool->properties.allocType == type);
    ANSWER(&place_of(device, type)->current, pool);
}

#define PINNED_ON(ordinal) \
    &(CUmemLocation){CU_MEM_LOCATION_TYPE_DEVICE, ordinal}, CU_MEM_ALLOCATION_TYPE_PINNED

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    return cuMemGetDefaultMemPool(pool, PINNED_ON(ordinal));
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice ordinal) {
    return cuMemGetMemPool(pool, PINNED_ON(ordinal));
}

CUresult cuDeviceSetMemPool(CUdevice ordinal, CUmemoryPool pool) {
    return cuMemSetMemPool(PINNED_ON(ordinal), pool);
}

/* Attributes */

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER();
    POOL(pool, handle);
    VALID(value);
    switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
        ANSWER((int *)value, pool->reuse[attribute]);
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: ANSWER((cuuint64_t *)value, pool->threshold);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: ANSWER((cuuint64_t *)value, pool->reserved);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: ANSWER((cuuint64_t *)value, pool->reserved_high);
    case CU_MEMPOOL_ATTR_USED_MEM_CURRENT: ANSWER((cuuint64_t *)value, pool->used);
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: ANSWER((cuuint64_t *)value, pool->used_high);
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void *value) {
    ENTER();
    POOL(pool, handle);
    VALID(value);
    switch (attribute) {
    case CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC:
    case CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES:
        ANSWER(&pool->reuse[attribute], *(int *)value);
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: ANSWER(&pool->threshold, *(cuuint64_t *)value);
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
        VALID(*(cuuint64_t *)value == 0);
        ANSWER(&pool->reserved_high, pool->reserved);
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
        VALID(*(cuuint64_t *)value == 0);
        ANSWER(&pool->used_high, pool->used);
    default: return CUDA_ERROR_INVALID_VALUE;
    }
}
