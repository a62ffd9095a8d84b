// One request for memory. Every hook that takes some goes the same way:
//
//     claim_open, claim_reserve  ->  the driver, with no lock held  ->  claim_settle or claim_fail
#pragma once

#include "pool.h"

struct claim {
    const char *call;
    uint64_t requested;

    // How much memory that is already charged the call might reuse. Called with the lock held.
    uint64_t (*reusable)(const struct claim *claim);
    struct pool *pool;
    void *context;

    // Count on that before making room, as a pool that fills the quota must still be quick. Should
    // the pool overgrow, the caller tries once more without haste.
    bool hasty;

    struct device *device;
    uint64_t most, reserved;  // what it could take, and how much of that it has reserved
};

// Whether a hook that takes memory may simply call the driver.
static inline bool unlimited(void) {
    if (member.standing != OUTSIDE) return false;
    if (!member.took_memory) member.took_memory = true;
    return true;
}

// Finds the card that pays, and has it promised if it isn't yet.
static inline CUresult claim_open(struct claim *claim, int place) {
    if (member_standing() != JOINED) return CUDA_ERROR_NOT_PERMITTED;
    CUresult result = place == ON_CURRENT_DEVICE ? cuda()->cuCtxGetDevice(&place) : CUDA_SUCCESS;
    if (!result) result = device_find(place, &claim->device);
    if (!result && !claim->device->admitted)
        result = device_admit(claim->device, claim->call, claim->requested);
    if (!result) overhead_measure_if_due(claim->device);
    return result;
}

// With the lock held: reserves `bytes` if they fit, which puts the claim in flight.
static inline bool claim_try(struct claim *claim, uint64_t bytes) {
    struct device *device = claim->device;
    struct pool *pool = claim->pool;
    if (bytes > device_room(device)) return false;
    claim->reserved = bytes;
    if (pool) {
        pool->wanted += claim->requested;
        pool->most += claim->most;
        pool_reserve(pool, pool->reserved + bytes);
    } else {
        if (bytes < claim->most) device->gaps_wanted += claim->requested;
        device_reserve(device, bytes);
    }
    device->opened += claim->most;
    device->busy++;
    return true;
}

CUresult claim_insist(struct claim *claim);

// Reserves the most that the call could take or, failing that, the least.
static inline CUresult claim_reserve(struct claim *claim, uint64_t most) {
    struct card *card = claim->device->card;
    claim->most = claim->device->limit == NO_LIMIT ? least_of(most, card->capacity) : most;
    lock();
    if (claim->requested > card->largest_request) card->largest_request = claim->requested;
    bool fits = claim_try(claim, claim->most);
    unlock();
    return fits ? CUDA_SUCCESS : claim_insist(claim);
}

// The driver refused: returns the reservation, and passes `result` on.
CUresult claim_fail(struct claim *claim, CUresult result);

static inline CUresult claim_refuse(const struct claim *claim) {
    return device_refuse(claim->device, BY_QUOTA, claim->call, claim->requested);
}

// The rest is called with the lock held.

void claim_note_recovery(const struct claim *claim);
bool claim_fits_after_all(const struct claim *claim, uint64_t taken);

static inline void claim_close(const struct claim *claim) {
    struct device *device = claim->device;
    struct pool *pool = claim->pool;
    if (pool) {
        pool->wanted -= claim->requested;
        pool->most -= claim->most;
        pool_reserve(pool, pool->reserved);
    } else {
        if (claim->reserved < claim->most) device->gaps_wanted -= claim->requested;
        device_unreserve(device, claim->reserved);
    }
    device->closed += claim->most;
    device->busy--;
}

// Swaps the reservation for what the driver took. If that is more and doesn't fit, nothing is
// charged: the caller gives the memory back and refuses.
static inline bool claim_settle(const struct claim *claim, uint64_t taken) {
    claim_close(claim);
    if (taken > claim->reserved && !claim_fits_after_all(claim, taken)) return false;
    device_charge(claim->device, taken);
    if (claim->device->refused) claim_note_recovery(claim);
    return true;
}
