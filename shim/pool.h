// Memory that the driver caches: a stream-ordered pool, or a card's graph memory.
// A pool is charged for what it has reserved from the card, whether or not that is in use.
#pragma once

#include "device.h"

struct pool {
    struct pool *next;  // pools are reused but never freed, so the list is read with no lock
    uint32_t number;
    _Atomic(CUmemoryPool) handle;  // null for graph memory
    _Atomic int place;
    struct device *_Atomic device;  // set at its first allocation
    _Atomic bool destroyed;
    _Atomic unsigned readers;  // of `handle`, which must outlive them

    // Changed under the lock.
    _Atomic uint64_t charged;
    _Atomic uint64_t step;     // it grows by multiples of this
    _Atomic uint64_t version;  // of `charged`, so that an old reading never replaces a newer one
    _Atomic uint64_t live;     // bytes allocated; for graph memory, those that outlive graphs
    _Atomic bool overgrown;    // past the limit: it hands out nothing until a trim succeeds

    // Under the lock. Any of its requests in flight may take its spare memory or make it grow, so
    // they share one reservation: `reserved`, which is never above the `most` that they could take.
    uint64_t wanted, most, reserved;
};

struct pool *pool_find(CUmemoryPool handle);
struct pool *pool_numbered(uint32_t number);
struct pool *pool_add(CUmemoryPool handle, int place);
struct pool *pool_of_graphs(struct device *device);

// What the pool is charged for but has not handed out.
static inline uint64_t pool_spare(const struct pool *pool) {
    return pool->destroyed ? 0 : minus(pool->charged, pool->live);
}

// With the lock held: sets its reservation to `bytes`, or to as much of that as it could use.
static inline void pool_reserve(struct pool *pool, uint64_t bytes) {
    device_unreserve(pool->device, pool->reserved);
    device_reserve(pool->device, pool->reserved = least_of(bytes, pool->most));
}

// Reads the pool's size from the driver and charges that. Returns with the lock held.
void pool_read_and_lock(struct pool *pool);

void pool_refresh(struct pool *pool);
void pool_trim(struct pool *pool);
void pools_refresh(struct device *device);

// Gives the driver back what the card's pools had cached when they were last read, if that would
// cover `shortfall`.
void pools_trim(struct device *device, uint64_t shortfall, const struct pool *except);
