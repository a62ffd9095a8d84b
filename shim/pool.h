// Memory that the driver caches: a stream-ordered pool, or a card's graph memory.
// A pool is charged for what it has reserved from the card, whether or not that is in use.
#pragma once

#include "claim.h"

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
};

struct pool *pool_find(CUmemoryPool handle);
struct pool *pool_numbered(uint32_t number);
struct pool *pool_add(CUmemoryPool handle, int place);
struct pool *pool_of_graphs(struct device *device);

// What the pool has reserved but not handed out.
uint64_t pool_spare(struct pool *pool);

// Reads what the pool has reserved and charges that. Returns with the lock held.
void pool_read_and_lock(struct pool *pool);

// With the lock held: whether the pool, which had `before` bytes, grew past the claim and the
// limit.
bool pool_overdrawn(const struct claim *claim, uint64_t before);

void pool_refresh(struct pool *pool);
void pool_trim(struct pool *pool);
void pools_refresh(struct device *device);

// Gives the driver back what the card's pools have cached, if that would cover `shortfall`.
void pools_trim(struct device *device, uint64_t shortfall, const struct pool *except);
