// One request for memory. Every hook that takes some goes the same way:
//
//     claim_open, claim_reserve  ->  the driver, with no lock held  ->  claim_settle or claim_fail
#pragma once

#include "device.h"

struct claim {
    const char *call;
    uint64_t requested;

    // Where the call may reuse memory that is already charged: the least that it could take.
    uint64_t (*least)(const struct claim *claim);
    struct pool *pool;
    void *context;

    struct device *device;
    uint64_t reserved;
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

static inline bool claim_try(struct claim *claim, uint64_t bytes) {
    struct device *device = claim->device;
    lock();
    struct card *card = device->card;
    if (claim->requested > card->largest_request) card->largest_request = claim->requested;
    if (device->limit == NO_LIMIT) bytes = least_of(bytes, card->capacity);
    bool fits = bytes <= device_room(device);
    if (fits) {
        claim->reserved = bytes;
        device->share->reserved += bytes;
        card->reserved += bytes;
        device->claimed += bytes;
        device->busy++;
    }
    unlock();
    return fits;
}

CUresult claim_insist(struct claim *claim, uint64_t most);

// Reserves the most that the call could take or, failing that, the least.
static inline CUresult claim_reserve(struct claim *claim, uint64_t most) {
    return claim_try(claim, most) ? CUDA_SUCCESS : claim_insist(claim, most);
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
    device->share->reserved = minus(device->share->reserved, claim->reserved);
    device->card->reserved = minus(device->card->reserved, claim->reserved);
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
