#include "pool.h"

#include <stdlib.h>

// The step that NVIDIA's pools are known for. A pool seen to grow by less corrects it.
#define USUAL_STEP (32 * MIB)

static PER_PROCESS struct pool *_Atomic pools;

#define EACH_POOL(pool) for (struct pool *pool = pools; pool; pool = pool->next)

struct pool *pool_find(CUmemoryPool handle) {
    EACH_POOL (pool)
        if (pool->handle == handle && handle && !pool->destroyed) return pool;
    return NULL;
}

struct pool *pool_numbered(uint32_t number) {
    struct pool *pool = pools;
    while (pool->number != number) pool = pool->next;
    return pool;
}

static struct pool *find_graphs(int ordinal) {
    EACH_POOL (pool)
        if (!pool->handle && pool->place == ordinal && !pool->destroyed) return pool;
    return NULL;
}

static struct pool *find_unused(void) {
    EACH_POOL (pool)
        if (pool->destroyed && !pool->charged && !pool->live && !pool->most && !pool->readers)
            return pool;
    struct pool *pool = calloc(1, sizeof *pool);
    if (pool) {
        pool->destroyed = true;
        pool->next = pools;
        pool->number = pool->next ? pool->next->number + 1 : 0;
        pools = pool;
    }
    return pool;
}

struct pool *pool_add(CUmemoryPool handle, int place) {
    lock();
    struct pool *pool = handle ? pool_find(handle) : find_graphs(place);
    if (!pool && (pool = find_unused())) {
        pool->handle = handle;
        pool->place = place;
        pool->device = NULL;
        pool->step = USUAL_STEP;
        pool->overgrown = false;
        pool->version++;
        pool->destroyed = false;
    }
    unlock();
    return pool;
}

struct pool *pool_of_graphs(struct device *device) {
    struct pool *pool = find_graphs(device->ordinal);
    if (!pool) pool = pool_add(NULL, device->ordinal);
    if (pool && !pool->device) pool->device = device;
    return pool;
}

// A destroyed pool can't be asked. It keeps its memory until its last allocation is freed.
static uint64_t reserved_now(struct pool *pool) {
    cuuint64_t bytes = pool->charged;
    if (pool->destroyed) return pool->live ? bytes : 0;
    if (pool->handle)
        cuda()->cuMemPoolGetAttribute(pool->handle, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
    else
        cuda()->cuDeviceGetGraphMemAttribute(pool->place, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                                             &bytes);
    return bytes;
}

// Growth comes out of the reservation. What the pool releases goes back in, as a request in flight
// may have counted on it.
static void resize(struct pool *pool, uint64_t bytes) {
    uint64_t allowed = pool->charged + pool->reserved;
    if (bytes > pool->charged)
        device_charge(pool->device, bytes - pool->charged);
    else
        device_refund(pool->device, pool->charged - bytes);
    pool->charged = bytes;
    pool_reserve(pool, minus(allowed, bytes));
    while (bytes % pool->step) pool->step /= 2;
}

void pool_read_and_lock(struct pool *pool) {
    uint64_t bytes;
    for (;; unlock()) {
        uint64_t version = pool->version;
        bytes = reserved_now(pool);
        lock();
        if (version == pool->version || bytes == pool->charged) break;
    }
    store(pool->version, pool->version + 1);
    bool unreserved = bytes > pool->charged + pool->reserved;
    if (bytes != pool->charged) resize(pool, bytes);
    if (!unreserved && !pool->overgrown) return;
    hold_reap(&member.hold);
    const struct card *card = pool->device->card;
    pool->overgrown = plus(card->used, card->reserved) > pool->device->limit;
}

void pool_refresh(struct pool *pool) {
    pool->readers++;
    if (pool->device) {
        pool_read_and_lock(pool);
        unlock();
    }
    pool->readers--;
}

void pool_trim(struct pool *pool) {
    pool->readers++;
    if (!pool->handle)
        cuda()->cuDeviceGraphMemTrim(pool->place);
    else if (!pool->destroyed)
        cuda()->cuMemPoolTrimTo(pool->handle, 0);
    pool->readers--;
    pool_refresh(pool);
}

void pools_refresh(struct device *device) {
    EACH_POOL (pool)
        if (pool->charged && pool->device == device)
            (pool->overgrown ? pool_trim : pool_refresh)(pool);
}

void pools_trim(struct device *device, uint64_t shortfall, const struct pool *except) {
    uint64_t spare = 0;
    EACH_POOL (pool)
        if (pool->device == device && pool != except) spare += pool_spare(pool);
    if (spare < shortfall) return;
    EACH_POOL (pool)
        if (pool->device == device && pool != except && pool_spare(pool)) pool_trim(pool);
}
